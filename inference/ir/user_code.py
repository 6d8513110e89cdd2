"""Tracks whether user code or engine code is running.

Only user code is replayed identically in every execution, so only its operations may add sites.
"""

import threading
from collections.abc import Callable
from functools import wraps


class _RunningCode(threading.local):
    is_user = False
    needs_python_numbers = False
    """Whether the running model has type tests that only Python numbers satisfy."""


running_code = _RunningCode()
"""Inner loops set `is_user` directly, because a decorator would add a tenth to their time."""


def is_user_code() -> bool:
    return running_code.is_user


def _wrap_function[**P, R](function: Callable[P, R], is_user: bool) -> Callable[P, R]:
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        was_user, running_code.is_user = running_code.is_user, is_user
        try:
            return function(*args, **kwargs)
        finally:
            running_code.is_user = was_user

    return call_function


def run_as_engine_code[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate an entry point of the engine that user code calls."""
    return wraps(function)(_wrap_function(function, is_user=False))


def run_as_user_code[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Wrap a user's function that the engine calls, such as the argument of `expectation`."""
    return _wrap_function(function, is_user=True)
