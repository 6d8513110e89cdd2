"""The `gricean` command. A subcommand imports its model only when it runs, so that help is quick."""

import atexit
import gc
import sys

import typer

from .comparison_class import run_comparison_class
from .predict_referent import run_predict_referent

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
app.command("comparison-class")(run_comparison_class)
app.command("predict-referent")(run_predict_referent)


@app.callback()
def describe_command() -> None:
    """Exact inference for models of speakers and listeners."""


def main() -> None:
    """Run the command. Bad input ends it with one line on standard error."""
    # Garbage collection of JAX's and pandas' objects, on import and on exit, takes a fifth of a short run.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    try:
        app()
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")
