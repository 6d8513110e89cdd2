"""Snapshots that copy data: of arrays, data frames, random number generators, iterators and streams."""

import array
import gc
import io
import itertools
import operator
import os
import pickle
import random
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self, cast

import numpy as np

from ..diagnostics.errors import ModelError
from .snapshots import (
    ContextVariableSnapshot,
    DictSnapshot,
    SequenceSnapshot,
    SetSnapshot,
    Snapshot,
    restore_snapshots,
)

if TYPE_CHECKING:
    import pandas as pd


class ArraySnapshot(Snapshot[np.ndarray, np.ndarray]):
    def read_state(self) -> np.ndarray:
        return np.array(self.target, order="C")

    def restore_state(self) -> None:
        np.asarray(self.target)[...] = self.saved

    def is_unchanged(self) -> bool:
        current, saved = np.asarray(self.target), self.saved
        if current.dtype.kind == "f" and current.itemsize <= 8 and current.size > 2**12:
            # As integers, NaNs are equal too, and a large array need not be copied.
            return np.array_equal(current.view(f"i{current.itemsize}"), saved.view(f"i{saved.itemsize}"))
        return current.tobytes() == saved.tobytes()

    def get_references(self) -> Iterable[object]:
        return self.saved.flat if self.saved.dtype == object else ()


class ArrayGroupSnapshot(Snapshot[dict[int, np.ndarray], list[bytes]]):
    """Many writeable arrays without objects, by id. They are copied and compared without a Python loop."""

    def read_state(self) -> list[bytes]:
        vars(self).pop("members", None)  # `refresh_state` starts from a copy of this snapshot.
        return [*map(np.ndarray.tobytes, self.target.values())]

    def is_unchanged(self) -> bool:
        return all(map(operator.eq, map(np.ndarray.tobytes, self.target.values()), self.saved, strict=True))

    def restore_state(self) -> None:
        restore_snapshots(self.members)

    def may_be_mutated(self, writes: Collection[str]) -> bool:
        return any(hasattr(np.ndarray, method) for method in writes)

    @cached_property
    def members(self) -> list[ArraySnapshot]:
        """The same state as a snapshot of each array, for code that may mutate one of them."""
        return [
            ArraySnapshot(target, np.frombuffer(data, target.dtype).reshape(target.shape))
            for target, data in zip(self.target.values(), self.saved, strict=True)
        ]


class FrameSnapshot(Snapshot["pd.DataFrame", "pd.DataFrame"]):
    """A table or column of pandas or xarray. Only pandas objects can be restored."""

    def read_state(self) -> "pd.DataFrame":
        self.is_restorable = hasattr(self.target, "iloc")
        self.buffers = _get_buffers(self.target) if self.is_restorable else []
        return self.target.copy(deep=True)

    def restore_state(self) -> None:
        # Writing in place keeps the frame a view of the arrays and frames that share its memory.
        current_buffers = _get_buffers(self.target) if self.buffers else []
        saved_buffers = _get_buffers(self.saved) if self.buffers else []
        for buffer, current, saved in zip(self.buffers, current_buffers, saved_buffers, strict=False):
            if np.may_share_memory(buffer, current) and buffer.tobytes() != saved.tobytes():
                buffer.flags.writeable = True
                buffer[...] = saved
        if self.is_unchanged():
            return
        if not self.is_restorable:
            super().restore_state()
        self.target.__init__(self.saved.copy(deep=True))

    def is_unchanged(self) -> bool:
        return self.target.equals(self.saved)

    def get_references(self) -> Iterable[object]:
        if self.is_restorable and all(buffer.dtype != object for buffer in self.buffers):
            return ()
        columns = [column for column in _get_numpy_columns(self.target) if column.dtype == object]
        return [cell for column in columns for cell in np.ravel(column)]


def _get_numpy_columns(frame: "pd.DataFrame") -> "list[pd.Series | pd.DataFrame]":
    columns = [column for _, column in frame.items()] if hasattr(frame, "columns") else [frame]
    return [column for column in columns if isinstance(getattr(column, "dtype", None), np.dtype)]


def _get_buffers(frame: "pd.DataFrame") -> list[np.ndarray]:
    return [np.asarray(column).view() for column in _get_numpy_columns(frame)]


class OpaqueSnapshot(Snapshot):
    """An object whose changes can be detected but not undone."""

    is_restorable = False

    def read_state(self) -> object:
        return pickle.dumps(self.target)


class RandomStateSnapshot(OpaqueSnapshot):
    is_consumable = True

    def read_state(self) -> object:
        if isinstance(self.target, random.Random):
            return self.target.getstate()
        if isinstance(self.target, np.random.RandomState):
            state = self.target.get_state()
            return [part.tobytes() if isinstance(part, np.ndarray) else part for part in state]
        return super().read_state()


class _IteratorState(NamedTuple):
    text: str
    length_hint: int
    referents: list[object]


class IteratorSnapshot(Snapshot[Iterator[object], _IteratorState]):
    """The position of an iterator, as far as that can be observed."""

    is_restorable = False
    is_consumable = True

    def read_state(self) -> _IteratorState:
        target = self.target
        return _IteratorState(repr(target), operator.length_hint(target), gc.get_referents(target))

    def get_references(self) -> Iterable[object]:
        groups = [referent if type(referent) is tuple else [referent] for referent in self.saved.referents]
        return [referent for group in groups for referent in group if isinstance(referent, Iterator)]

    def may_be_mutated(self, writes: Collection[str]) -> bool:
        # An underlying stream is restored after each execution, which makes the iterator inconsistent.
        reads_stream = any(isinstance(referent, io.IOBase) for referent in self.saved.referents)
        return reads_stream or super().may_be_mutated(writes)

    def is_unchanged(self) -> bool:
        current, saved = self.read_state(), self.saved
        return current[:2] == saved[:2] and [*map(id, current.referents)] == [*map(id, saved.referents)]


class CountSnapshot(IteratorSnapshot):
    """An `itertools.count`. One execution may advance it, since that execution reads its initial state."""

    is_initial = True

    def may_be_mutated(self, writes: Collection[str]) -> bool:
        return True

    def refresh_state(self) -> Self:
        current = super().refresh_state()
        current.is_initial &= current is self
        return current

    def restore_state(self) -> None:
        if not self.is_initial:
            super().restore_state()
        self.is_initial = False
        self.__init__(self.target)


def take_snapshot(target: object) -> Snapshot | None:
    """Return a snapshot of the items of a mutable container, or None for any other `target`."""
    match target:
        case dict():
            return DictSnapshot(target)
        case list() | deque():
            return SequenceSnapshot(target)
        case set():
            return SetSnapshot(target)
        case np.ndarray():
            return ArraySnapshot(target) if target.flags.writeable else None
        case ContextVar():
            return ContextVariableSnapshot(target)
        case random.SystemRandom():
            return None
        case random.Random() | np.random.RandomState() | np.random.Generator():
            return RandomStateSnapshot(target)
        case bytearray() | array.array():
            return OpaqueSnapshot(target)
        case itertools.count():
            return CountSnapshot(target)
        case Iterator():
            return IteratorSnapshot(target)
    is_frame = hasattr(type(target), "equals") and hasattr(type(target), "__setitem__")
    return FrameSnapshot(cast("pd.DataFrame", target)) if is_frame else None


class _StreamState(NamedTuple):
    position: int
    contents: object
    """For a file, its size and modification time."""


class StreamSnapshot(Snapshot[io.IOBase, _StreamState | None]):
    """The position and contents of a seekable stream, or None if it is closed. A file is never rewritten."""

    def read_state(self) -> _StreamState | None:
        self.is_restorable = not self.target.closed
        if self.target.closed:
            return None
        if isinstance(self.target, io.TextIOWrapper):
            _enable_tell(self.target)
        return _StreamState(self.target.tell(), _read_contents(self.target))

    def is_unchanged(self) -> bool:
        if self.saved is None or self.target.closed:
            return self.saved is None
        try:
            return (self.target.tell(), _read_contents(self.target)) == self.saved
        except OSError:  # `next` has advanced a text file, and disabled `tell`.
            return False

    def restore_state(self) -> None:
        if self.saved is None or self.target.closed:
            raise _make_stream_error(self.target, "it was closed")
        if _read_contents(self.target) != self.saved.contents:
            storage = _get_storage(self.target)
            if not isinstance(storage, (io.StringIO, io.BytesIO)):
                raise _make_stream_error(self.target, "the file was modified, and the code may read it")
            # Unlike `write`, this does not translate newlines a second time.
            _, *other_state = storage.__reduce_ex__(2)[2]
            getattr(storage, "__setstate__")((self.saved.contents, *other_state))  # noqa: B009
        self.target.seek(self.saved.position)

    def may_be_mutated(self, writes: Collection[str]) -> bool:
        return True  # Any library function may read from it.


def take_stream_snapshot(stream: io.IOBase, queries: Collection[str]) -> Snapshot | None:
    """Return a snapshot of `stream`, or None for a pipe, and for a log whose contents the code cannot read.

    `queries` are the `STREAM_QUERIES` that the code may call.
    """
    try:
        if stream.closed or not stream.seekable():
            return None
    except ValueError:  # The stream is detached from its buffer, so every use fails.
        return None
    if not stream.readable():
        return StreamSnapshot(stream) if "tell" in queries else None
    snapshot = StreamSnapshot(stream)
    if not stream.writable() or any(hasattr(_get_storage(stream), name) for name in queries):
        return snapshot
    is_at_end = not stream.read(1)
    snapshot.restore_state()
    return None if is_at_end else snapshot


def _enable_tell(stream: io.TextIOWrapper) -> None:
    """Re-enable `stream.tell`, which `next` disables, by advancing to the same position with `read`."""
    try:
        stream.tell()
    except OSError:
        buffer = cast(io.IOBase, stream.buffer)
        buffer_position = buffer.tell()
        try:
            remaining_count = len(stream.read())
        except UnicodeDecodeError as error:
            buffer.seek(buffer_position)
            raise _make_stream_error(stream, f"its unread text is not valid {error.encoding}") from None
        stream.seek(0)
        character_count = len(stream.read())
        stream.seek(0)
        stream.read(character_count - remaining_count)


def _get_storage(stream: io.IOBase) -> io.IOBase:
    """Return the stream beneath a spooled temporary file, a text layer and a buffer."""
    for name in ("_file", "buffer", "raw"):
        stream = getattr(stream, name, stream)
    return stream


def _read_contents(stream: io.IOBase) -> object:
    if stream.writable():
        stream.flush()
    storage = _get_storage(stream)
    if isinstance(storage, (io.StringIO, io.BytesIO)):
        return storage.getvalue()
    with suppress(OSError):  # A member of an archive has no file descriptor.
        status = os.fstat(storage.fileno())
        return status.st_size, status.st_mtime_ns


def _make_stream_error(stream: io.IOBase, reason: str) -> ModelError:
    name = getattr(stream, "name", None)
    description = f"the file {name!r}" if isinstance(name, str) else f"a {type(stream).__name__}"
    return ModelError(
        f"The model can reach {description}, which cannot be restored between executions: {reason}. Read "
        "the data before calling the model, or open the stream inside it. To keep a log, call only write() "
        "or print(file=...) on its variable."
    )
