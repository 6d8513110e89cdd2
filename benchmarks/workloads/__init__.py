"""The workloads. To add one, add a module to this package that defines `WORKLOAD`."""

import importlib
import pkgutil

from ..workload import Workload

WORKLOAD_NAMES = [
    module.name.replace("_", "-")
    for module in pkgutil.iter_modules(__path__)
    if not module.name.startswith("_")
]


def load_workload(name: str) -> Workload:
    """Import one workload, so that a measurement process does not import the others."""
    return importlib.import_module(f".{name.replace('-', '_')}", __name__).WORKLOAD
