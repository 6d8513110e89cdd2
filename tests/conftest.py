import gc
import json
import os
import sys
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pytest
from gricean.inference import Choice, infer, require
from gricean.inference.options import use_tuning
from numpyro import sample
from tunings import TUNINGS

matplotlib.use("Agg")
gc.set_threshold(200_000)  # JAX's caches make each collection slow.


def pytest_runtest_setup(item):
    """Small fits spend their time generating machine code. Dask's workers keep XLA's defaults."""
    fits = item.path.parent.name == "fitting" or item.path.stem == "test_docs"
    jax.config.update("jax_disable_most_optimizations", fits and item.path.stem != "test_simulation")


def reference(name):
    """Answers computed by other programs; see tests/reference/README.md."""
    return json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text(encoding="utf-8"))


@pytest.fixture
def single_precision():
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", True)


@pytest.fixture(params=TUNINGS)
def tuning(request):
    """Run a test with the default size thresholds, and at both extremes."""
    with use_tuning(TUNINGS[request.param]):
        yield


@pytest.fixture(scope="session")
def human_data():
    """The directory of human data, which the project may not distribute."""
    if "GRICEAN_DATA" not in os.environ:
        pytest.skip("GRICEAN_DATA does not name the folder of human data")
    return Path(os.environ["GRICEAN_DATA"])


@pytest.fixture(params=[list, np.array], ids=["list", "array"])
def kind(request):
    return request.param


@pytest.fixture
def pick(kind):
    return lambda name, values, weights=None: sample(name, Choice(kind(values), weights))


@pytest.fixture
def flip(pick):
    return lambda name, p: pick(name, [0, 1], [1 - p, p])


@pytest.fixture
def at_least(pick):
    """Weights (1, p, 1) on 0, 1, 2, with the values below `floor` rejected."""

    @infer
    def at_least(floor, p):
        x = pick("x", [0, 1, 2], [1, p, 1])
        require(x >= floor)
        return x

    return at_least


@pytest.fixture
def terminal(capsys, monkeypatch):
    """Captured output whose standard error claims to be a terminal, so that progress bars appear."""
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda self: True, raising=False)
    return capsys
