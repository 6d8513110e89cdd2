"""The gallery against WebPPL's answers for the textbook's programs, and its gradients against differences."""

import inspect
import pkgutil
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import reference
from gricean.models import textbook
from gricean.models.textbook import (
    gradable_adjectives,
    hyperbole,
    lexical_uncertainty,
    plural_predication,
    politeness,
    reference_game_bda,
)
from jax.flatten_util import ravel_pytree
from quick_jit import quick_jit

MODELS = [module.name for module in pkgutil.iter_modules(textbook.__path__) if module.name[0] != "_"]
REFERENCES = {name: reference(f"textbook/{name}") for name in MODELS}
AGENTS = {
    "L0": "literal_listener",
    "S1": "speaker",
    "L1": "pragmatic_listener",
    "S2": "pragmatic_speaker",
    "S1_LU": "speaker",
    "L1_LU": "pragmatic_listener",
    "S1_LEC": "choosing_speaker",
    "L1_LEC": "choice_listener",
}


def get_agent(model, name):
    return getattr(import_module(f"{textbook.__name__}.{model}"), AGENTS.get(name, name))


def from_json(value):
    return tuple(value) if isinstance(value, list) else value


def test_the_gallery_has_fifteen_models():
    assert len(MODELS) == 15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "query"),
    [
        pytest.param(model, query, id=f"{model}-{query['agent']}-{number}")
        for model in MODELS
        for number, query in enumerate(REFERENCES[model]["queries"])
    ],
)
def test_query_matches_webppl(model, query):
    agent = get_agent(model, query["agent"])
    # A stored query lists every changed parameter of the model, also those that only higher agents have.
    params = {k: v for k, v in query["params"].items() if k in inspect.signature(agent).parameters}
    answer = agent(**query["args"], **params)
    if "value" in query:
        assert answer == pytest.approx(query["value"], rel=0, abs=1e-9)
        return
    fields = query["variables"]
    if isinstance(answer.values[0], dict):
        answer = answer.marginal(*fields)
    rows = [[*map(from_json, row)] for row in query["support"]]
    values = [row[0] if len(fields) == 1 else dict(zip(fields, row, strict=True)) for row in rows]
    # The stored probabilities sum to 1, so nothing is left for any other value.
    np.testing.assert_allclose([answer.prob(value) for value in values], query["probs"], rtol=0, atol=1e-9)
    assert np.sum(answer.probs) == pytest.approx(1, abs=1e-9)


@pytest.mark.parametrize("model", MODELS)
def test_parameters_have_the_textbooks_defaults(model):
    defaults = REFERENCES[model]["defaults"]
    checked_names = set()
    for name in {query["agent"] for query in REFERENCES[model]["queries"]}:
        for parameter in inspect.signature(get_agent(model, name)).parameters.values():
            if parameter.name in defaults:
                assert parameter.default == from_json(defaults[parameter.name])
                checked_names.add(parameter.name)
    assert checked_names == set(defaults)


def test_price_priors_are_the_textbooks():
    for item, data in REFERENCES["gradable_adjectives"]["data"].items():
        prior = gradable_adjectives.prior(item)
        assert prior.values == data["prices"]
        np.testing.assert_allclose(prior.probs, data["weights"], rtol=1e-12)


COSTS = {"cost_or": 0.3, "cost_both": 0.15}
GRADIENTS = [
    (
        "generics",
        "S1",
        [0.51],
        {"potential": 0.3, "mean": 0.5, "concentration": 10.0, "alpha": 2.0, "cost_generic": 1.2},
    ),
    ("gradable_adjectives", "L1", ["expensive", "laptop"], {"alpha": 2.0, "cost": 1.0}),
    ("hyperbole", "L1", [10000], {"alpha": 1.5, "precise_cost": 1.0}),
    ("irony", "L1", ["terrible"], {"alpha": 1.5, "state_prior": [1.0, 5.0, 4.0]}),
    ("lexical_uncertainty", "L1_LU", ["Anne or Bob"], {"alpha": 3.0, **COSTS}),
    ("lexical_uncertainty", "L1_LEC", ["Anne or Bob"], {"alpha": 3.0, **COSTS}),
    ("metaphor", "L1", ["whale"], {"alpha": 3.0, "goal_prior": [2.0, 1.0, 3.0]}),
    ("plural_predication", "L1", ["heavy", True], {"alpha": 3.0, "sigma": 1.5, "p_collective": 0.8}),
    ("plural_predication", "L1", ["heavy", False], {"alpha": 3.0, "sigma": 1.5, "p_collective": 0.8}),
    (
        "politeness",
        "S2",
        [0, 0.5],
        {"weights": {"inf": 0.3, "soc": 0.1, "pres": 0.6}, "alpha1": 4.0, "alpha2": 3.0, "cost_not": 0.35},
    ),
    (
        "reference_game",
        "L1",
        ["blue"],
        {"alpha": 2.0, "cost": {"blue": 0.5, "green": 0.2, "square": 0.1, "circle": 1.0}},
    ),
    ("reference_game_bda", "loglik_production", [], {"alpha": 2.5, "c": 0.1}),
    ("reference_game_bda", "loglik_comprehension", [], {"alpha": 2.5, "c": 0.1}),
    ("scalar_access", "L1", ["some", (True, True, False)], {"alpha": 2.0, "base_rate": 0.7}),
    (
        "scalar_implicature",
        "L1",
        ["some"],
        {"alpha": 2.0, "cost": {"all": 2.0, "some": 0.5, "none": 1.0}, "state_prior": [1.0, 2.0, 3.0, 4.0]},
    ),
    ("scalar_knowledge", "L1", ["some"], {"alpha": 2.0, "base_rate": 0.7}),
    (
        "scope_ambiguity",
        "S2",
        [2],
        {
            "alpha": 2.0,
            "state_prior": [1.0, 1.0, 2.0, 7.0],
            "scope_prior": [7.0, 3.0],
            "qud_prior": [1.0, 4.0, 2.0],
        },
    ),
    ("white_lies", "L1", ["good"], {"alpha": 3.0, "value_scale": 1.25}),
]


def test_every_model_has_a_gradient_test():
    assert {model for model, *_ in GRADIENTS} == set(MODELS)


def assert_gradient_matches_finite_differences(function, point, step=1e-5):
    value_and_grad = quick_jit(jax.value_and_grad(function))
    gradient = value_and_grad(point)[1]
    differences = [
        (value_and_grad(point + shift)[0] - value_and_grad(point - shift)[0]) / (2 * step)
        for shift in step * np.eye(len(point))
    ]
    assert np.all(np.isfinite(gradient))
    assert np.any(np.abs(gradient) > 1e-4)
    np.testing.assert_allclose(gradient, differences, rtol=1e-6, atol=1e-8)


def compute_scalar_objective(answer):
    """Return a scalar that depends on every probability of `answer`."""
    return answer.probs @ np.cos(np.arange(answer.probs.size)) if hasattr(answer, "probs") else answer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "name", "args", "params"), GRADIENTS, ids=[f"{g[0]}-{g[1]}" for g in GRADIENTS]
)
def test_gradient_matches_finite_differences(model, name, args, params):
    point, unravel = ravel_pytree(params)
    assert_gradient_matches_finite_differences(
        lambda point: compute_scalar_objective(get_agent(model, name)(*args, **unravel(point))), point
    )


@pytest.mark.slow
def test_gradient_is_finite_where_a_graded_meaning_underflows_to_zero():
    def collective(point):
        alpha, sigma = point
        posterior = plural_predication.pragmatic_listener("heavy", True, alpha, sigma)
        return posterior.marginal("collective").prob(True)

    assert_gradient_matches_finite_differences(collective, jnp.array([10.0, 0.01]))


@pytest.mark.slow
def test_grid_posterior_has_a_gradient_in_the_width_of_its_grid():
    def compute_mean_cost(point):
        return reference_game_bda.grid_posterior(6, "uniform", point[0]).marginal("c").mean

    assert_gradient_matches_finite_differences(compute_mean_cost, jnp.array([0.4]))


def normalize(weights, axis=-1):
    return weights / weights.sum(axis, keepdims=True)


def test_hyperbole_takes_other_prices():
    # A price of 20 is called 300 only under the valence question, and then half the time.
    item = hyperbole.Item(np.array([20, 300]), np.array([0.75, 0.25]), np.array([0.5, 0.5]))
    price = hyperbole.pragmatic_listener(300, item=item).marginal("price")
    assert price.prob(20) == pytest.approx(0.75 * 0.5 / (0.75 * 0.5 + 0.25 * 4.5), abs=1e-12)


def test_politeness_takes_another_scale():
    states = np.linspace(0, 3, 7)
    truth_values = np.random.default_rng(0).uniform(0.1, 1, (2, 7))
    scale = politeness.Scale(states, {"yes_good": truth_values[0], "not_good": truth_values[1]})
    literal, phi = normalize(truth_values), politeness.PHIS[:, None, None]
    utility = phi * np.log(literal.T) + (1 - phi) * (literal @ states) - [0, 0.35]
    expected = normalize(normalize(np.exp(4 * utility))[..., 1].sum(0))
    posterior = politeness.pragmatic_listener("not_good", scale=scale)
    np.testing.assert_allclose(posterior.marginal("state").prob(states), expected, rtol=1e-12)


def test_plural_predication_takes_other_weights():
    weights = np.array([1, 2, 3, 4])
    listener = plural_predication.literal_listener("each-heavy", 2, 9, False, weights=weights)
    assert listener.prob((3, 4, 3)) == pytest.approx(1 / 8, abs=1e-12)
    posterior = plural_predication.pragmatic_listener("each-heavy", True, weights=weights).marginal("state")
    assert len(posterior.values) == 64
    assert posterior.mode == (4, 4, 4)


def test_lexical_uncertainty_takes_another_language():
    words = {"rain": {"wet"}, "sun": {"dry"}}
    language = lexical_uncertainty.Language(["wet", "dry"], ["rain", "sun", "rain or sun"], {"plain": words})
    utterance_distribution = lexical_uncertainty.speaker(
        ["wet"], "plain", alpha=1.0, cost_or=0.0, language=language
    )
    assert utterance_distribution.prob("rain") == pytest.approx(2 / 3, abs=1e-12)
    posterior = lexical_uncertainty.choice_listener("sun", language=language)
    assert posterior.marginal("belief").prob(("dry",)) == pytest.approx(1, abs=1e-12)
