"""Twenty published models, each written line for line in Gricean and in WebPPL.

Run `python -m benchmarks.ports --help`. The set `second` is held out from profiling and tuning.
"""

import importlib
import random
from pathlib import Path

from .port import Port

PROGRAM_DIRECTORY = Path(__file__).with_name("programs")
PORT_NAMES = sorted(path.stem.replace("_", "-") for path in PROGRAM_DIRECTORY.glob("[!_]*.py"))
_SHUFFLED_NAMES = random.Random(0).sample(PORT_NAMES, len(PORT_NAMES))
PORT_SETS = {"first": sorted(_SHUFFLED_NAMES[:10]), "second": sorted(_SHUFFLED_NAMES[10:])}


def load_port(name: str) -> Port:
    return importlib.import_module(f".programs.{name.replace('-', '_')}", __name__).PORT
