"""Analyses of nested models in several threads at once."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, fit, infer, marginal_likelihood, optimize, predictions, recover
from gricean.inference.fitting.sampling import limit_blas_threads
from numpyro import sample
from pytest import approx
from scipy.special import betaln
from threadpoolctl import threadpool_info, threadpool_limits


@infer
def speaker(p):
    return sample("word", Choice(["a", "b"], [p, 1 - p]))


@infer
def imitator(p):
    return sample("word", speaker(p))


def analysis(responses):
    sample("said", imitator(sample("p", dist.Uniform())), obs=responses)


def get_blas_limits():
    return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]


def run_study(count):
    responses = ["a"] * count + ["b"] * (40 - count)
    posterior = fit(analysis, responses, draws=500, warmup=150, chains=2)
    runs = recover(analysis, [None] * 400, params={"p": count / 40}, runs=2, draws=400, warmup=150)
    return [
        optimize(analysis, responses, starts=1).params["p"],
        float(posterior["posterior"]["p"].mean()),
        (predictions(analysis, posterior, responses)["value"] == "a").mean(),
        runs["estimate"].mean(),
        marginal_likelihood(analysis, posterior, responses).log_evidence,
    ]


@pytest.fixture
def blas_limits():
    with threadpool_limits(2, "blas"):
        yield get_blas_limits()


@pytest.mark.slow
def test_concurrent_studies_are_independent_and_change_no_global_state(blas_limits):
    run_study(20)  # Libraries add warning filters when they are first imported.
    filters, config = list(warnings.filters), dict(jax.config.values)
    with ThreadPoolExecutor(2) as pool:
        for count, results in zip((10, 30), pool.map(run_study, (10, 30)), strict=True):
            assert results == approx([count / 40] * 4 + [betaln(count + 1, 41 - count)], abs=0.05)
    assert (list(warnings.filters), dict(jax.config.values)) == (filters, config)
    assert get_blas_limits() == blas_limits


def test_the_last_of_overlapping_fits_restores_the_blas_limit(blas_limits):
    first, second = limit_blas_threads(), limit_blas_threads()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert set(get_blas_limits()) <= {1}
    second.__exit__(None, None, None)
    assert get_blas_limits() == blas_limits
