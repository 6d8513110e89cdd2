"""Recursion that is deeper than the Python and C stacks allow, without changing a limit of the process."""

from collections.abc import Callable
from contextvars import copy_context
from typing import cast

from greenlet import getcurrent, greenlet

CALLS_PER_STACK = 16
"""The number of nested model calls that run on one stack."""


class _Worker(greenlet):
    scheduler: greenlet


def run_on_trampoline[T](task: Callable[[], T]) -> T:
    """Return `task()`, with the frames of its callers moved to the heap. Exceptions propagate as usual."""
    caller, worker = getcurrent(), _Worker(task)
    worker.gr_context = copy_context()
    # A greenlet's stack starts where it is first entered, so one shallow scheduler enters all of them.
    if isinstance(caller, _Worker):
        worker.scheduler = caller.scheduler
        return caller.scheduler.switch(worker)
    worker.scheduler = caller
    result = worker
    while isinstance(result, _Worker):
        result = result.switch()
    return cast(T, result)
