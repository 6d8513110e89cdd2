"""Progress bars, which appear in terminals and notebooks and never in a log file."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm


def is_interactive() -> bool:
    """Whether standard error is a terminal or the output of a notebook cell."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    return is_terminal or type(sys.stderr).__module__.startswith(("ipykernel", "marimo"))


def create_progress_bar(
    description: str,
    total: float | None = None,
    *,
    enabled: bool = True,
    leave: bool = False,
    delay: float = 0.0,
    bar_format: str | None = None,
) -> "tqdm":
    """Return a tqdm bar on standard error, which prints nothing unless that stream is interactive.

    Args:
        description: The text before the bar.
        total: The count at completion, or None if it is unknown.
        enabled: If false, the bar prints nothing.
        leave: Whether the bar remains visible after it is closed.
        delay: Seconds before the bar appears.
        bar_format: The layout, in tqdm's syntax.
    """
    from tqdm.auto import tqdm  # The import takes a tenth of a second in a notebook.

    disable = not (enabled and is_interactive())
    return tqdm(
        desc=description, total=total, disable=disable, leave=leave, delay=delay, bar_format=bar_format
    )
