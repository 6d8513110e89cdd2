"""A pytest plugin that makes the engine's extensions unimportable, and skips the tests that call one."""

import sys

import pytest

EXTENSIONS = ["truncation", "integration", "sampling", "batching", "display", "explanation", "fitting"]


class ExtensionImported(BaseException):
    """It is no `ImportError`, so that no handler in the engine can hide it."""


class ExtensionBlocker:
    def find_spec(self, name, path, target=None):
        if name.removeprefix("gricean.inference.") in EXTENSIONS and name.startswith("gricean."):
            raise ExtensionImported(name)


def pytest_configure():
    sys.meta_path.insert(0, ExtensionBlocker())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ExtensionImported as error:
        pytest.skip(f"needs {error}")
