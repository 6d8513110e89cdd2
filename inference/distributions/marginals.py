"""The fields of a distribution's values, from which a marginal selects."""

from collections.abc import Hashable, Iterator, Mapping
from inspect import isroutine

from ..diagnostics.errors import ModelError, abbreviate_value
from .columnar import ColumnarValues, get_template
from .values import ARRAY_TYPES, LIST_TYPES, get_children, is_dataclass_with_eq


def get_fields(value: object) -> Mapping[Hashable, object]:
    """Return the fields of a dict, named tuple or dataclass by name, or those of a tuple or list by index."""
    if to_dict := getattr(value, "_asdict", None):
        return to_dict()
    return value if isinstance(value, Mapping) else dict(get_children(value) or ())


def get_field_names(templates: Iterator[object]) -> list[Hashable]:
    """Return the names of the fields of the first of `templates`."""
    return [*get_fields(next(templates, None))]


def check_fields(query: object, templates: Iterator[object]) -> None:
    """Raise a `ModelError` if all `templates` have the same named fields, and those of `query` differ.

    A function is also an invalid `query`, unless some of `templates` are functions.
    """
    if isroutine(query):
        if not any(map(callable, templates)):
            raise ModelError(
                f"The function {query.__name__} is not a value of this distribution. For the probability "
                "that a function of the value is true, write marginal(function).prob(True)."
            )
        return
    mismatch = _describe_mismatch(query, next(templates, None))
    if mismatch and all(_describe_mismatch(query, template) == mismatch for template in templates):
        raise ModelError(
            f"{abbreviate_value(query)} cannot be a value of this distribution, in which every value is or "
            f"contains {mismatch}. Give all the fields, or select some with marginal()."
        )


def _describe_mismatch(query: object, value: object) -> str:
    """Describe the first record in `value` whose counterpart in `query` has different fields, if any."""
    is_dict = type(value) is dict and all(type(key) is str for key in value)
    if not (is_dict or hasattr(value, "_asdict") or is_dataclass_with_eq(type(value))):
        return ""
    if isinstance(query, (*ARRAY_TYPES, *LIST_TYPES)) or hasattr(query, "to_numpy"):
        return ""  # The query is a batch of values.
    expected, actual = get_fields(value), get_fields(query)
    if isinstance(value, tuple) and isinstance(query, tuple) and len(query) == len(value):
        actual = dict(zip(expected, query, strict=True))
    if actual.keys() != expected.keys() or is_dict != isinstance(query, Mapping):
        return f"a {type(value).__name__} with the fields {sorted(map(str, expected))}"
    return next(filter(None, (_describe_mismatch(actual[name], expected[name]) for name in expected)), "")


def select_fields(names: tuple[Hashable, ...], entry: object) -> object:
    """Return the support entry with only the fields `names`. A single name gives the field's own values."""
    template = get_template(entry)
    fields = get_fields(template)
    for name in names:
        if name not in fields:
            field_list = ", ".join(map(repr, fields))
            hint = f"The fields are {field_list}." if fields else "Return a dict to have fields."
            raise ModelError(f"marginal() was asked for {name!r}, which is not a field of the values. {hint}")
    selection = fields[names[0]] if len(names) == 1 else {name: fields[name] for name in names}
    if type(entry) is not ColumnarValues:
        return selection
    # The key paths of a named tuple contain indices, and not field names.
    names_by_key = dict(zip(dict(get_children(template) or ()), fields, strict=True))
    new_paths = {
        path: path[1:] if len(names) == 1 else (names_by_key[path[0]], *path[1:])
        for path in entry.columns
        if names_by_key[path[0]] in names
    }
    ndims = entry.ndims and {new: entry.ndims[old] for old, new in new_paths.items()}
    columns = {new: entry.columns[old] for old, new in new_paths.items()}
    return ColumnarValues(selection, columns, entry.size, ndims)
