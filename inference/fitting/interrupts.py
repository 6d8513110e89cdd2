"""Keeps a keyboard interrupt from discarding the work that is already done."""

from collections.abc import Callable


class InterruptGuard:
    """A context manager whose block a `KeyboardInterrupt` ends without propagating."""

    is_interrupted = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        self.is_interrupted |= isinstance(error, KeyboardInterrupt)
        return isinstance(error, KeyboardInterrupt)

    def run_to_completion[T](self, function: Callable[[], T]) -> T:
        """Call `function`, which must be quick and repeatable, until a call is not interrupted."""
        while True:
            with self:
                return function()
