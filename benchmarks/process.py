"""Run a Python module or a WebPPL program in a fresh process, under a timeout and a memory limit.

The child process reports with `emit_measurements(seconds=0.2)` in Python, or with
`emitMeasurements({seconds: 0.2})` in WebPPL. The parent reads the values:

    process = run_module("benchmarks.gallery", "rsa", limits=ResourceLimits(timeout=30))
    print(process.failure or process.measurements["first_seconds"])

Memory usage is read from /proc, so it is measured and limited only on Linux.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

REPOSITORY_ROOT = Path(__file__).parent.parent
MEASUREMENT_PREFIX = "measured: "
WEBPPL_PRELUDE = Path(__file__).with_name("prelude.wppl")

type Json = bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None


class ResourceLimits(NamedTuple):
    """The limits for one process. `timeout` is in seconds."""

    timeout: float = 60
    memory_gigabytes: float = 6


DEFAULT_LIMITS = ResourceLimits()


class ProcessResult(NamedTuple):
    stdout: str
    wall_seconds: float
    failure: str | None
    """The exceeded limit or the error, or None if the process exited with status 0."""

    @property
    def measurements(self) -> dict[str, Json]:
        """All values that the process emitted, including those emitted before a failure."""
        measurements: dict[str, Json] = {}
        for line in self.stdout.splitlines(keepends=True):
            if line.startswith(MEASUREMENT_PREFIX) and line.endswith("\n"):
                measurements |= json.loads(line.removeprefix(MEASUREMENT_PREFIX))
        return measurements


def emit_measurements(**measurements: object) -> None:
    """Send JSON-serializable values or arrays to the parent process, without buffering."""
    print(MEASUREMENT_PREFIX + _serialize_json(measurements), flush=True)


def run_module(module_name: str, *arguments: str, limits: ResourceLimits = DEFAULT_LIMITS) -> ProcessResult:
    """Run `python -m module_name arguments` in the repository root."""
    return run_process([sys.executable, "-m", module_name, *arguments], limits)


def run_webppl(
    source: str, variables: Mapping[str, object] | None = None, limits: ResourceLimits = DEFAULT_LIMITS
) -> ProcessResult:
    """Run the WebPPL program `source`, preceded by the definitions of `variables` and by `prelude.wppl`."""
    variables = {"measurementPrefix": MEASUREMENT_PREFIX, **(variables or {})}
    definitions = [f"var {name} = {_serialize_json(value)};" for name, value in variables.items()]
    with tempfile.TemporaryDirectory() as directory:
        program_path = Path(directory, "program.wppl")
        program_path.write_text("\n".join([*definitions, WEBPPL_PRELUDE.read_text("utf-8"), source]), "utf-8")
        return run_process([shutil.which("webppl") or "webppl", str(program_path)], limits)


def run_process(command: Sequence[str], limits: ResourceLimits = DEFAULT_LIMITS) -> ProcessResult:
    """Run `command` in the repository root, and kill it if it exceeds `limits`."""
    with tempfile.TemporaryFile("w+") as stdout_file, tempfile.TemporaryFile("w+") as stderr_file:
        start_time = time.perf_counter()
        with subprocess.Popen(command, stdout=stdout_file, stderr=stderr_file, cwd=REPOSITORY_ROOT) as child:
            try:
                failure = _wait_within_limits(child, limits, start_time)
            finally:
                child.kill()
            wall_seconds = time.perf_counter() - start_time
        stdout_file.seek(0)
        stderr_file.seek(0)
        stdout, stderr = stdout_file.read(), stderr_file.read()
    if child.returncode and not failure:
        # WebPPL writes its errors to stdout.
        failure = f"exited with status {child.returncode}. {_find_error_line(stderr or stdout)}".strip()
    return ProcessResult(stdout, wall_seconds, failure)


def read_resident_bytes(pid: int | str = "self", *, peak: bool = False) -> int | None:
    """Return the current or peak resident set size of process `pid`, or None if it is unavailable."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        return 1024 * int(status.split("VmHWM:" if peak else "VmRSS:")[1].split()[0])
    except OSError, IndexError:
        return None


def _wait_within_limits(
    child: subprocess.Popen[bytes], limits: ResourceLimits, start_time: float
) -> str | None:
    """Return None when `child` exits, or a description of the limit that it exceeds first."""
    while child.poll() is None:
        if time.perf_counter() - start_time > limits.timeout:
            return f"timed out after {limits.timeout:g} s"
        if (read_resident_bytes(child.pid) or 0) > limits.memory_gigabytes * 1e9:
            return f"exceeded the memory limit of {limits.memory_gigabytes:g} GB"
        time.sleep(0.01)
    return None


def _find_error_line(output: str) -> str:
    lines = re.sub(r"\x1b\[\d+m", "", output).strip().splitlines() or [""]
    return next((line for line in reversed(lines) if "Error" in line), lines[-1])[:200]


def _serialize_json(value: object) -> str:
    return json.dumps(
        value, default=lambda x: sorted(x) if isinstance(x, set | frozenset) else np.asarray(x).tolist()
    )
