"""`per` in several tables and columns, arithmetic on its result, and values looked up in grids."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from gricean.inference import Choice, ModelError, fit, infer, optimize, per, predictions
from gricean.inference.batching.repeats import find_equal_rows
from gricean.inference.distributions.choice import get_finite_measure
from numpyro import factor, handlers, sample
from pytest import approx

FIRST = pd.DataFrame({"who": ["bo", "bo", "cy"], "task": ["a", "b", "a"], "y": [1.0, 3.0, 5.0]})
SECOND = pd.DataFrame({"who": ["cy", "ann"], "y": [7.0, 9.0]})


def two_tables(second_prior):
    centre = sample("centre", dist.Normal(0, 10))
    sample("first", dist.Normal(per(FIRST["who"], "mean", dist.Normal(centre + 1, 9))), obs=FIRST["y"])
    sample("second", dist.Normal(per(SECOND["who"], "mean", second_prior(centre))), obs=SECOND["y"])


@pytest.mark.slow
@pytest.mark.parametrize("prior", [lambda _: None, lambda centre: dist.Normal(centre + 1, 9)])
def test_parameter_is_shared_by_two_tables_with_different_labels(prior):
    estimate = optimize(two_tables, prior, use_priors=False, starts=1)
    assert estimate.params["mean"].to_dict() == approx({"ann": 9, "bo": 2, "cy": 6})
    table = predictions(two_tables, {"mean": estimate.params["mean"]}, prior, draws=1)
    assert list(table["log_prob"] + np.log(2 * np.pi) / 2) == approx([-0.5] * 4 + [0], abs=1e-6)


@pytest.mark.parametrize("prior", [lambda x: dist.Normal(x + 1, 8), lambda x: dist.Normal(x + 2, 9)])
def test_conflicting_priors_raise(prior):
    with pytest.raises(ModelError, match="two different priors for 'mean'"):
        optimize(two_tables, prior)


def test_scopes_separate_parameters_with_the_same_name():
    def model():
        for name, table in {"first": FIRST, "second": SECOND}.items():
            with handlers.scope(prefix=name):
                sample("y", dist.Normal(per(table["who"], "mean", dist.Normal())), obs=table["y"])

    estimate = optimize(model, use_priors=False, starts=1).params
    assert (estimate["first/mean"]["cy"], estimate["second/mean"]["cy"]) == approx((5, 7))


@pytest.mark.slow
def test_several_columns_give_a_parameter_for_each_combination():
    def model(trials):
        mean = per(trials[["who", "task"]], "mean", dist.Normal(0, 10))
        sample("y", dist.Normal(mean, 0.01), obs=trials["y"])

    estimate = optimize(model, FIRST, use_priors=False, starts=1).params
    assert estimate["mean"]["bo"].to_dict() == approx({"a": 1, "b": 3})
    posterior = fit(model, FIRST, draws=200, warmup=100, chains=1, progress=False)
    assert posterior["posterior"]["mean"].sel(who_task="bo, b").mean().item() == approx(3, abs=0.01)
    for values in (posterior, estimate):
        table = predictions(model, values, FIRST[::-1], draws=1)
        assert list(table["value"]) == approx([5, 3, 1], abs=0.1)


CODES = np.array([0, 1, 0, 2, 1, 0])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda w, x: w * 1.0, CODES),
        (lambda w, x: jnp.exp(x[0] + x[1] * w), CODES),
        (lambda w, x: jax.nn.softplus(jax.nn.sigmoid(w)), CODES),
        (lambda w, x: jnp.stack([w, 1 - w], -1), CODES),
        (lambda w, x: w + x[0] * np.array([0, 0, 0, 0, 0, 1]), [0, 1, 0, 2, 1, 3]),
        (lambda w, x: jnp.where(np.arange(6) < 2, w, x[np.array([0, 0, 1, 1, 1, 1])]), [0, 1, 2, 3, 4, 2]),
        (lambda w, x: jnp.cumsum(w), range(6)),
        (lambda w, x: w + w[::-1], range(6)),
        (lambda w, x: w + jnp.arange(6), range(6)),
        (lambda w, x: w.at[2].add(1), range(6)),
        (lambda w, x: jnp.concatenate([w[1:], w[:1]]), range(6)),
        (lambda w, x: (w[:, None] * w[None, :]).sum(0) + jnp.roll(w, 1), range(6)),
    ],
)
def test_only_elementwise_arithmetic_preserves_duplicate_rows(change, expected):
    row_codes = []
    jax.make_jaxpr(lambda x: row_codes.append(find_equal_rows(change(x[CODES], x))))(np.ones(3))
    assert row_codes[0].tolist() == list(expected)


@infer
def speaker(alpha):
    word = sample("word", Choice(["a", "b"]))
    factor("utility", jnp.tanh(alpha) * (word == "a"))
    return word


@pytest.mark.slow
def test_rows_are_deduplicated_after_arithmetic_with_correct_gradients():
    codes, x = np.arange(3000) % 3, np.array([0.0, 0.0, 1.0])

    def log_prob(x):
        speakers = speaker.over({"alpha": 2 * x[codes]})
        sizes.append(len(get_finite_measure(speakers).log_weights))
        return speakers.log_prob("a") @ (1.0 + codes)

    sizes = []
    expected = jax.grad(lambda x: jax.nn.log_sigmoid(jnp.tanh(2 * x[codes])) @ (1.0 + codes))(x)
    for gradient in (jax.grad(jax.jit(log_prob)), jax.jit(jax.grad(log_prob)), jax.grad(log_prob)):
        np.testing.assert_allclose(gradient(x), expected)
    assert sizes[0] == 3


@infer
def listener(word):
    degree = sample("degree", Choice(np.arange(11) / 10))
    factor("meaning", degree * (word == "tall"))
    return degree


@infer
def describer(degree):
    word = sample("word", Choice(["tall", "silence"]))
    factor("utility", listener(word).prob(degree))
    return word


@pytest.mark.slow
def test_grid_lookup_of_a_fitted_value_raises():
    def model(place):
        sample("said", describer(place(sample("degree", dist.Uniform()))), obs=["tall"] * 3)

    with pytest.raises(ModelError, match=r"(?s)fitted value is looked up.*listener\(word\).prob\(degree\)"):
        optimize(model, lambda x: x)
    assert optimize(model, lambda x: jnp.round(x, 1), starts=1).params["degree"] >= 0.95
