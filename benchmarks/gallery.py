"""The time of a gallery model's first answer after import: `python -m benchmarks.gallery MODULE`.

It runs the module's first doctest up to its first output. The time includes the start-up of JAX's backend.
"""

import doctest
import importlib
import io
import pkgutil
import sys
import time
from contextlib import redirect_stdout, suppress

from gricean.models import planning, textbook

from .process import ResourceLimits, emit_measurements, run_module
from .result import Result

MODEL_NAMES = [
    "rsa",
    "comparison_class",
    "warm_for_winter",
    *(f"textbook.{m.name}" for m in pkgutil.iter_modules(textbook.__path__) if not m.name.startswith("_")),
    *(f"planning.{m.name}" for m in pkgutil.iter_modules(planning.__path__)),
]


class OutputWritten(BaseException):
    """The doctest wrote to stdout."""


class InterruptingStream(io.StringIO):
    def write(self, text: str) -> int:
        raise OutputWritten


def launch_model(model_name: str, limits: ResourceLimits) -> Result:
    return Result.from_process(run_module("benchmarks.gallery", model_name, limits=limits))


def time_first_answer(model_name: str) -> float:
    module = importlib.import_module(f"gricean.models.{model_name}")
    tests = [test for test in doctest.DocTestFinder().find(module) if test.examples]
    first_test = min(tests, key=lambda test: test.lineno or 0)
    statements = [compile(example.source, model_name, "single") for example in first_test.examples]
    start_time = time.perf_counter()
    with suppress(OutputWritten), redirect_stdout(InterruptingStream()):
        for statement in statements:
            exec(statement, first_test.globs)
    return time.perf_counter() - start_time


if __name__ == "__main__":
    emit_measurements(first_seconds=time_first_answer(sys.argv[1]))
