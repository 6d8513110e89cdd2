"""A running model changes nothing for other threads."""

import queue
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from gricean.inference import Choice, infer, optimize
from gricean.inference._compat import _HANDLER_STACK_MODULES
from numpyro import factor, handlers, sample


def run_in_thread_during_model(task):
    @infer
    def model():
        sample("x", Choice([0]))
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(task).result(timeout=30)

    return model().values[0]


def test_validation_stays_on_in_other_threads():
    def construct_invalid_normal():
        with pytest.raises(ValueError, match="scale"):
            dist.Normal(0.0, -1.0)
        return "raised"

    assert run_in_thread_during_model(construct_invalid_normal) == "raised"


def test_sites_of_other_threads_reach_their_own_handlers():
    def program():
        sample("x", dist.Normal(0, 1), obs=jnp.zeros(2), obs_mask=jnp.array([True, False]))
        factor("bonus", 1.0)

    def describe_sites():
        trace = handlers.trace(handlers.seed(program, 0)).get_trace()
        return str([(name, type(site.get("fn")), site["value"].tolist()) for name, site in trace.items()])

    assert run_in_thread_during_model(describe_sites) == describe_sites()


@pytest.mark.slow
def test_optimize_runs_in_several_threads():
    def analysis(heads):
        sample("heads", dist.Binomial(10, sample("p", dist.Beta(2, 2))), obs=heads)

    def estimate_p(heads):
        return optimize(analysis, heads, use_priors=False, starts=1, progress=False).params["p"]

    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(estimate_p, [2, 8, 3, 7])] == pytest.approx([0.2, 0.8, 0.3, 0.7], abs=1e-4)


def test_every_numpyro_module_that_binds_the_handler_stack_is_patched():
    root = Path(numpyro.__file__).parent
    modules = {
        ".".join(["numpyro", *path.relative_to(root).with_suffix("").parts])
        for path in root.rglob("*.py")
        if " _PYRO_STACK" in path.read_text(encoding="utf-8")
    }
    assert modules == set(_HANDLER_STACK_MODULES)


def test_draw_in_another_thread_is_not_attributed_to_model():
    requests = queue.SimpleQueue()
    requests.put(np.random.random)

    @infer
    def model(stimuli):
        if not requests.empty():
            pool.submit(requests.get()).result(timeout=30)
        return sample("x", Choice(stimuli.tolist()))

    with ThreadPoolExecutor(1) as pool:
        assert model(pd.Series([0, 1])).mean == 0.5
