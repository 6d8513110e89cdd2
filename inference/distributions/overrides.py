"""Detects user code in a distribution's class, which invalidates the shortcuts for its library base class."""

from functools import lru_cache
from typing import TypeGuard

_LIBRARY_PREFIXES = ("numpyro.distributions.", __name__.rsplit(".", 2)[0] + ".")
_DENSITY_INDEPENDENT_ATTRIBUTES = frozenset(
    [
        *("arg_constraints", "reparametrized_params", "pytree_data_fields", "pytree_aux_fields"),
        *("tree_flatten", "tree_unflatten", "infer_shapes", "_arg_names", "_validate_args"),
        *("mean", "variance", "mode", "entropy"),
    ]
)


def is_library_class(cls: type) -> bool:
    """Return whether `cls` is defined by NumPyro or by the inference package."""
    return cls.__module__.startswith(_LIBRARY_PREFIXES)


def find_defining_class(cls: type, name: str) -> type:
    """Return the class from which `cls` inherits the attribute `name`."""
    return next(base for base in cls.__mro__ if name in vars(base))


@lru_cache(maxsize=1024)
def find_overrides(cls: type) -> frozenset[str]:
    """Return the attributes of library classes that `cls` replaces, and that may change the distribution."""
    inherited_names = {name for base in cls.__mro__ if is_library_class(base) for name in vars(base)}
    names = [name for name in inherited_names - _DENSITY_INDEPENDENT_ATTRIBUTES if not name.startswith("__")]
    return frozenset(name for name in names if not is_library_class(find_defining_class(cls, name)))


def is_unmodified[T](instance: object, cls: type[T]) -> TypeGuard[T]:
    """Return whether `instance` is an instance of `cls` whose class has no `find_overrides` attributes."""
    return isinstance(instance, cls) and not find_overrides(type(instance))
