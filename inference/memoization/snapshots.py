"""The `Snapshot` interface, and snapshots of containers, attributes and variables, which hold references."""

import operator
import threading
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import copy
from types import CellType
from typing import Final, Self

from ..diagnostics.errors import ModelError
from ..distributions.introspection import get_cell_contents, get_instance_attributes

_UNSET = object()


class Snapshot[Target = object, State = object]:
    """The state of `target` when the snapshot was taken. A subclass defines at least `read_state`."""

    variable_name: str | None = None
    is_restorable = True
    is_consumable = False
    """Whether any use changes the target irreversibly. A model that succeeded then cannot depend on it."""

    def __init__(self, target: Target, saved: State | None = None) -> None:
        self.target: Final = target
        self.saved: Final = self.read_state() if saved is None else saved

    def read_state(self) -> State:
        raise NotImplementedError

    def is_unchanged(self) -> bool:
        return self.read_state() == self.saved

    def restore_state(self) -> None:
        """Write the saved state back, or raise a `ModelError` if that is impossible."""
        raise ModelError(
            f"The model changed a {type(self.target).__name__} that it did not create, so its executions "
            "cannot all start from the same state. Work on a copy, and let all randomness come from "
            "numpyro.sample."
        )

    def get_references(self) -> Iterable[object]:
        """Return the objects in the saved state."""
        return ()

    def may_be_mutated(self, writes: Collection[str]) -> bool:
        """Whether one of `writes`, the `operations` of a `WriteSet`, applies to the target."""
        return any(hasattr(type(self.target), method) for method in writes)

    def refresh_state(self) -> Self:
        """Return a snapshot of the current state, or `self` if the target is unchanged."""
        if self.is_unchanged():
            return self
        current = copy(self)
        Snapshot.__init__(current, self.target)
        return current


class _ReferenceSnapshot[Target](Snapshot[Target, tuple[object, ...]]):
    """A snapshot whose state is a tuple of objects, which are compared by identity."""

    def is_unchanged(self) -> bool:
        current, saved = self.read_state(), self.saved
        return len(current) == len(saved) and all(map(operator.is_, current, saved, strict=True))

    def get_references(self) -> Iterable[object]:
        return self.saved


class SequenceSnapshot(_ReferenceSnapshot[list[object] | deque[object]]):
    def read_state(self) -> tuple[object, ...]:
        return tuple(self.target)

    def restore_state(self) -> None:
        self.target.clear()
        self.target.extend(self.saved)


class SetSnapshot(_ReferenceSnapshot[set[object]]):
    def read_state(self) -> tuple[object, ...]:
        return tuple(self.target)

    def restore_state(self) -> None:
        self.target.clear()
        self.target.update(self.saved)

    def is_unchanged(self) -> bool:
        return len(self.target) == len(self.saved) and self.target.issuperset(self.saved)


def _iterate_items(keys_then_values: tuple[object, ...]) -> Iterator[tuple[object, object]]:
    return zip(keys_then_values, keys_then_values[len(keys_then_values) // 2 :], strict=False)


class DictSnapshot(_ReferenceSnapshot[dict[object, object]]):
    def read_state(self) -> tuple[object, ...]:
        return (*self.target.keys(), *self.target.values())

    def restore_state(self) -> None:
        self.target.clear()
        for key, value in _iterate_items(self.saved):
            self.target[key] = value

    def may_be_mutated(self, writes: Collection[str]) -> bool:
        return isinstance(self.target, defaultdict) or super().may_be_mutated(writes)


class AttributeSnapshot(_ReferenceSnapshot[object]):
    """The attributes of an object or class, apart from `excluded_names`."""

    def __init__(self, target: object, excluded_names: Collection[str] = ()) -> None:
        self.excluded_names = excluded_names
        super().__init__(target)

    def _get_attributes(self) -> dict[object, object]:
        items = get_instance_attributes(self.target).items()
        if isinstance(self.target, type):
            # Python and its libraries keep caches on a class, such as `__slotnames__` and `_abc_impl`.
            items = [item for item in items if not (item[0][0] == "_" and item[0].endswith(("_", "_impl")))]
        return {name: value for name, value in items if name not in self.excluded_names}

    def read_state(self) -> tuple[object, ...]:
        attributes = self._get_attributes()
        return (*attributes, *attributes.values())

    def restore_state(self) -> None:
        # The built-in methods bypass the overrides of a frozen dataclass or of a user's class.
        base = next(base for base in (type, threading.local, object) if isinstance(self.target, base))
        current, saved = self._get_attributes(), dict(_iterate_items(self.saved))
        for name in current.keys() - saved.keys():
            vars(base)["__delattr__"](self.target, name)
        for name, value in saved.items():
            if current.get(name, _UNSET) is not value:
                vars(base)["__setattr__"](self.target, name, value)

    def is_unchanged(self) -> bool:
        current = self._get_attributes()
        return 2 * len(current) == len(self.saved) and all(
            current.get(name, _UNSET) is value for name, value in _iterate_items(self.saved)
        )

    def may_be_mutated(self, writes: Collection[str]) -> bool:
        return "__setattr__" in writes


class GlobalSnapshot(_ReferenceSnapshot[dict[str, object]]):
    def __init__(self, namespace: dict[str, object], name: str) -> None:
        # Until Python 3.15 has resolved a lazy import, the imported object cannot be reached.
        if type(namespace.get(name)).__name__ == "lazy_import":
            with suppress(ImportError):
                namespace[name] = operator.methodcaller("resolve")(namespace[name])
        self.variable_name = self._key = name
        super().__init__(namespace)

    def read_state(self) -> tuple[object, ...]:
        return (self.target[self._key],) if self._key in self.target else ()

    def restore_state(self) -> None:
        if self.saved:
            (self.target[self._key],) = self.saved
        else:
            self.target.pop(self._key, None)

    def may_be_mutated(self, writes: Collection[str]) -> bool:
        return f"={self.variable_name}" in writes or "__setattr__" in writes


class CellSnapshot(_ReferenceSnapshot[CellType]):
    def __init__(self, cell: CellType, name: str) -> None:
        self.variable_name = name
        super().__init__(cell)

    def read_state(self) -> tuple[object, ...]:
        return get_cell_contents(self.target)

    def restore_state(self) -> None:
        if self.saved:
            (self.target.cell_contents,) = self.saved
        else:
            del self.target.cell_contents

    def may_be_mutated(self, writes: Collection[str]) -> bool:
        return f"={self.variable_name}" in writes


class ContextVariableSnapshot(_ReferenceSnapshot[ContextVar[object]]):
    """An execution runs in a copy of the context, which also undoes setting a variable that had no value."""

    def read_state(self) -> tuple[object, ...]:
        try:
            return (self.target.get(),)
        except LookupError:
            return ()

    def restore_state(self) -> None:
        for value in self.saved:
            self.target.set(value)


def restore_snapshots(snapshots: Iterable[Snapshot]) -> list[Snapshot]:
    """Undo all changes, and return the snapshots whose targets had changed."""
    changes = [snapshot for snapshot in snapshots if not snapshot.is_unchanged()]
    # A snapshot that is not restorable raises, so all others are restored first.
    for snapshot in sorted(changes, key=lambda snapshot: not snapshot.is_restorable) if changes else ():
        snapshot.restore_state()
    return changes


@contextmanager
def use_snapshots(snapshots: Sequence[Snapshot]) -> Iterator[None]:
    """Restore `snapshots` for the duration of the context. Later snapshots take precedence."""
    snapshots = [snapshot for snapshot in snapshots if not snapshot.is_consumable]
    current_snapshots = [snapshot.refresh_state() for snapshot in snapshots]
    try:
        for snapshot, current in zip(snapshots, current_snapshots, strict=True):
            if current is not snapshot and not (snapshot.is_restorable and current.is_restorable):
                raise ModelError(
                    f"with_lapse() must run the model again, but a {type(snapshot.target).__name__} that it "
                    "uses has changed since. Call with_lapse() where the model is called, or pass options=."
                )
            restore_snapshots([snapshot])
        yield
    finally:
        restore_snapshots(current_snapshots)
