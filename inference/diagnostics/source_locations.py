"""Finds and formats the lines of user code that error messages and reports refer to."""

import functools
import linecache
import os
import sys
from collections.abc import Callable, Iterable
from traceback import walk_stack, walk_tb
from types import FrameType

import jax
import numpy as np
import numpyro

from .errors import ModelError

_LIBRARY_PATHS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *[os.path.dirname(str(package.__file__)) + os.sep for package in (jax, np, numpyro)],
    functools.__file__,
)
_MAX_TRACEBACK_ENTRIES = 8


def is_user_frame(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_LIBRARY_PATHS)


def format_source_line(frame: FrameType, line_number: int) -> str:
    source = linecache.getline(frame.f_code.co_filename, line_number).strip()
    return f"{frame.f_code.co_filename}, line {line_number}" + (f": {source}" if source else "")


def shorten_source_line(line: str) -> str:
    """Remove the directory from a formatted line, and the file name too if a notebook generated it."""
    if ", line " not in line:
        return line
    path, _, suffix = line.partition(", line ")
    file_name = os.path.basename(path)
    return f"line {suffix}" if file_name.removesuffix(".py").isdigit() else f"{file_name}, line {suffix}"


def _find_user_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    return next((format_source_line(frame, number) for frame, number in frames if is_user_frame(frame)), "")


def get_current_line() -> str:
    """Return the innermost line of user code on the stack."""
    return _find_user_line(walk_stack(sys._getframe()))


def get_current_location(library_frame_count: int) -> str:
    """Return the file name and number of the innermost line of user code. It reads no source text.

    The innermost `library_frame_count` callers are skipped, because creating a frame object is slow.
    """
    frame = sys._getframe(1 + library_frame_count)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_PATHS):
        frame = frame.f_back
    return _format_location(frame.f_code.co_filename, frame.f_lineno)


@functools.lru_cache(maxsize=4096)
def _format_location(path: str, line_number: int) -> str:
    return shorten_source_line(f"{path}, line {line_number}")


def get_raising_frame(error: BaseException) -> FrameType:
    *_, (frame, _) = walk_tb(error.__traceback__)
    return frame


def get_model_traceback(error: BaseException) -> list[str]:
    """Return the mutable list of entries that are printed below the message of `error`."""
    return error.model_traceback if isinstance(error, ModelError) else vars(error).setdefault("__notes__", [])


def extend_model_traceback(
    error: BaseException, function: Callable[..., object], describe_call: Callable[[], str]
) -> None:
    """Add an entry for the call of `function` that `error` is propagating through, with the user's line."""
    entries = get_model_traceback(error)
    if len(entries) >= _MAX_TRACEBACK_ENTRIES:
        if len(entries) == _MAX_TRACEBACK_ENTRIES:
            entries.append("  ... and further calls")
        return
    # The innermost frames belong to nested calls, which have added their own entries.
    frames = list(walk_tb(error.__traceback__))[::-1]
    nested_frame_count = vars(error).get("reported_frame_count", 0)
    vars(error)["reported_frame_count"] = len(frames)
    explicit_line = "" if entries else getattr(error, "line", "")
    line = explicit_line or _find_user_line(frames[nested_frame_count:])
    code = getattr(function, "__code__", None)
    if not line and code:
        line = f"{code.co_filename}, line {code.co_firstlineno}"
    entries.append(f"  in {describe_call()}\n    {line}")
