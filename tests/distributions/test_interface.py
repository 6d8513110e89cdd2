"""`Choice` exposes its documented members, and wraps any `Measure` without being mutated by queries."""

import inspect

import numpyro
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, infer
from gricean.inference.distributions.choice import get_measure
from gricean.inference.distributions.counts import Counts
from gricean.inference.distributions.measure import Measure

DOCUMENTED_MEMBERS = {
    *("from_rows", "best", "values", "probs", "logits", "prob", "log_prob", "marginal", "expectation"),
    *("mean", "variance", "mode", "entropy", "sample", "cdf", "icdf", "error", "effective_sample_size"),
    *("log_evidence", "with_lapse", "counts", "to_frame", "to_xarray", "plot", "plot_marginals"),
}


def get_public_names(target):
    return {name for name in dir(target) if not name.startswith("_")}


@infer
def finite_model():
    return {"side": numpyro.sample("side", Choice([0, 1]))}


@infer
def continuous_model():
    return {"side": numpyro.sample("side", dist.Normal(0, 1))}


MODELS = pytest.mark.parametrize("model", [finite_model, continuous_model], ids=["finite", "continuous"])


@MODELS
def test_public_members_are_the_documented_ones_and_numpyros(model):
    choice = model()
    assert type(choice) is Choice
    assert get_public_names(choice) == DOCUMENTED_MEMBERS | get_public_names(dist.Distribution)
    assert all(vars(Choice)[name].__doc__ for name in DOCUMENTED_MEMBERS)


@pytest.mark.parametrize("cls", [Choice, Counts])
def test_public_members_have_docstrings(cls):
    members = {name: vars(cls)[name] for name in get_public_names(cls) & vars(cls).keys()}
    described = {
        name: member
        for name, member in members.items()
        if inspect.isfunction(member) or isinstance(member, (property, classmethod))
    }
    assert [name for name, member in described.items() if not member.__doc__] == []


@MODELS
def test_results_implement_the_measure_protocol(model):
    required = get_public_names(Measure) | Measure.__annotations__.keys()
    assert required - set(dir(get_measure(model()))) == set()


def test_queries_do_not_mutate_a_choice():
    choice = finite_model()
    attributes = dict(vars(choice))

    @infer
    def query_model():
        return choice.marginal("side").mean + choice.log_evidence

    assert query_model().mean == pytest.approx(0.5)
    assert choice.log_evidence == pytest.approx(0.0)
    assert vars(choice) == attributes
