"""Formulas: their coding against R's rules, and their density against models that are written by hand."""

import re

import formulae
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from gricean.inference import (
    Choice,
    FitWarning,
    ModelError,
    encode_labels,
    infer,
    predictions,
    sample_linear_predictor,
)
from gricean.inference.batching.repeats import find_equal_rows
from gricean.inference.fitting.formulas.design import Design, build_contrasts
from gricean.inference.fitting.formulas.terms import parse_formula
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import stats

TRIALS = pd.MultiIndex.from_product(
    [["p2", "p1", "p3"], ["low", "high", "mid"], ["u", "v"], [7, 8]], names=["participant", "a", "b", "item"]
).to_frame(index=False)
TRIALS["x"] = np.random.default_rng(0).uniform(1, 3, len(TRIALS))


def build_matrix(right_side, data=TRIALS):
    formula = parse_formula(f"y ~ {right_side}")
    design = Design(formula, data, {})
    matrix = design.build_matrix(formula.terms)
    return pd.DataFrame(matrix.values[design.row_codes], columns=matrix.labels)


def trace_predictor(formula, data=TRIALS, priors=None):
    return handlers.trace(handlers.seed(sample_linear_predictor, 0)).get_trace(formula, data, priors)


@pytest.mark.parametrize(
    ("right_side", "expected"),
    [
        ("1", "Intercept"),
        ("a * b", "Intercept; a[low]; a[mid]; b[v]; a[low]:b[v]; a[mid]:b[v]"),
        ("b:x + x + b", "Intercept; x; b[v]; b[v]:x"),
        ("0 + b + a", "b[u]; b[v]; a[low]; a[mid]"),
        ("x + b - 1", "x; b[u]; b[v]"),
        ("-1 + b:x", "b[u]:x; b[v]:x"),
        ("b / x", "Intercept; b[v]; b[u]:x; b[v]:x"),
        ("a / b", "Intercept; a[low]; a[mid]; a[high]:b[v]; a[low]:b[v]; a[mid]:b[v]"),
        ("b * x - x:b", "Intercept; b[v]; x"),
        ("(b + x + item)^2", "Intercept; b[v]; x; item; b[v]:x; b[v]:item; x:item"),
        ("b + (x - b)", "Intercept; b[v]; x"),
        ("x + (b - 1)", "x; b[u]; b[v]"),
        ("as.factor(item)", "Intercept; item[8]"),
        ("factor(item) + scale(x)", "Intercept; item[8]; scale(x)"),
        ("C(a, reference='mid')", "Intercept; a[high]; a[low]"),
        ("C(item, reference=8)", "Intercept; item[7]"),
        ("C(a, contr.sum)", "Intercept; a[sum high]; a[sum low]"),
        ("C(a, sdif)", "Intercept; a[low - high]; a[mid - low]"),
    ],
)
def test_terms_expand_as_in_r(right_side, expected):
    assert "; ".join(build_matrix(right_side)) == expected


@pytest.mark.parametrize(
    "right_side", ["a * b * x", "0 + a + b", "a + a:x", "0 + a:b", "center(x) * b", "b + b:a + x"]
)
def test_columns_equal_those_of_formulae(right_side):
    expected = formulae.design_matrices(right_side, TRIALS).common.as_dataframe()
    pd.testing.assert_frame_equal(build_matrix(right_side), expected.astype(float), check_like=True)


def test_contrast_coefficients_have_their_textbook_meanings():
    means = np.array([1.0, 2.0, 6.0])

    def solve_coefficients(kind):
        return np.linalg.solve(np.c_[np.ones(3), build_contrasts(kind, ["a", "b", "c"])[1]], means)

    np.testing.assert_allclose(solve_coefficients("treatment"), [1, 1, 5])
    np.testing.assert_allclose(solve_coefficients("sum"), [3, -2, -1])
    np.testing.assert_allclose(solve_coefficients("sdif"), [3, 1, 4])
    np.testing.assert_allclose(solve_coefficients("helmert"), [3, (2 - 1) / 2, (6 - 1.5) / 3])
    np.testing.assert_allclose(solve_coefficients("poly"), [3, 5 / np.sqrt(2), 3 / np.sqrt(6)])


def test_a_logarithm_is_centered_and_scaled():
    data = pd.DataFrame({"count": [10, 1000, 100]})
    actual = build_matrix("0 + scale(log(count)) + center(log(count)) + scale(count)", data)
    np.testing.assert_allclose(actual["scale(log(count))"], [-1, 1, 0], atol=1e-12)
    np.testing.assert_allclose(actual["center(log(count))"], np.log([0.1, 10, 1]), atol=1e-12)
    np.testing.assert_allclose(actual["scale(count)"], stats.zscore([10, 1000, 100], ddof=1))


def test_dtypes_select_the_coding():
    data = pd.DataFrame(
        {
            "ordered": pd.Categorical([3, 1, 3], [9, 3, 1]),
            "flag": [True, False, True],
            "word length": pd.Series([1, 2.5, 4], dtype=object),
            "count": pd.array([1, 2, 3], "Int64"),
        }
    )
    expected = {
        "Intercept": [1, 1, 1],
        "ordered[1]": [0, 1, 0],
        "flag[True]": [1, 0, 1],
        "word length": [1, 2.5, 4],
        "scale(count)": [-1, 0, 1],
        "log(count)": np.log([1, 2, 3]),
    }
    actual = build_matrix("ordered + flag + `word length` + scale(count) + log(count)", data)
    pd.testing.assert_frame_equal(actual, pd.DataFrame(expected, dtype=float))


@pytest.mark.slow
def test_density_and_values_equal_those_of_a_model_written_by_hand():
    rng = np.random.default_rng(1)
    beta, sd, item_sd, correlation = rng.normal(size=4), np.array([0.7, 1.3]), np.array([0.4]), -0.35
    z, item_z, responses = rng.normal(size=(3, 2)), rng.normal(size=(2, 1)), rng.normal(size=len(TRIALS))

    def analysis():
        mean = sample_linear_predictor("y ~ b * x + (1 + b | participant) + (1 | item)", TRIALS)
        numpyro.sample("response", dist.Normal(mean), obs=responses)

    is_v, x = (TRIALS["b"] == "v").to_numpy(), TRIALS["x"].to_numpy()
    covariance = np.outer(sd, sd) * [[1, correlation], [correlation, 1]]
    effects = z @ np.linalg.cholesky(covariance).T
    intercepts, slopes = effects[TRIALS["participant"].map({"p1": 0, "p2": 1, "p3": 2})].T
    mean = beta[0] + intercepts + (beta[1] + slopes) * is_v + (beta[2] + beta[3] * is_v) * x
    mean += item_sd * item_z[TRIALS["item"] - 7, 0]
    expected = stats.norm.logpdf(np.r_[responses - mean, z.ravel(), item_z.ravel(), beta[1:]]).sum()
    expected += stats.norm(0, 2.5).logpdf(beta[0]) + stats.halfnorm.logpdf(np.r_[sd, item_sd]).sum()
    expected += np.log(0.75 * (1 - correlation**2))  # LKJ(2) in two dimensions.
    values = {"y_coefficients": beta, "y_item_sd": item_sd, "y_item_z": item_z, "y_participant_sd": sd}
    values |= {"y_participant_z": z, "y_participant_correlations": np.array([correlation])}

    @jax.jit
    def evaluate_analysis(values):
        log_joint, trace = log_density(analysis, (), {}, values)
        return log_joint, trace["y_participant_effects"]["value"]

    log_joint, actual_effects = evaluate_analysis(values)
    np.testing.assert_allclose(log_joint, expected, rtol=1e-12)
    np.testing.assert_allclose(actual_effects, effects, rtol=1e-12)


@pytest.mark.slow
def test_partial_correlations_give_each_block_an_lkj_prior():
    formula = "y ~ 0 + (1 + a + x | participant) + (0 + b | participant)"
    priors = {"y_participant_correlations": dist.LKJ(4, 1.5)}
    partials = np.random.default_rng(2).uniform(-0.8, 0.8, 7)

    def compute_correlations(partials):
        values = {"y_participant_sd": np.ones(6), "y_participant_z": np.zeros((3, 6))}
        model = handlers.substitute(
            sample_linear_predictor, values | {"y_participant_partial_correlations": partials}
        )
        trace = handlers.trace(model).get_trace(formula, TRIALS, priors)
        correlations = trace["y_participant_correlations"]["value"]
        return correlations, (
            correlations,
            trace["y_participant_partial_correlations"]["fn"].log_prob(partials),
        )

    jacobian, (correlations, log_prior) = jax.jit(jax.jacfwd(compute_correlations, has_aux=True))(partials)
    matrix = np.eye(4)
    matrix[np.tril_indices(4, -1)] = correlations[:6]
    matrix += np.tril(matrix, -1).T
    expected = jax.jit(lambda matrix: dist.LKJ(4, 1.5).log_prob(matrix))(matrix)
    expected += stats.beta(1.5, 1.5, -1, 2).logpdf(partials[6])
    np.testing.assert_allclose(log_prior - np.linalg.slogdet(jacobian)[1], expected, rtol=1e-10)


@pytest.mark.parametrize(
    ("right_side", "expected"),
    [
        ("(x || item)", {"item_sd": (2,), "item_z": (2, 2)}),
        ("(1 | item) + (0 + x | item)", {"item_sd": (2,), "item_z": (2, 2)}),
        ("(x | item)", {"item_sd": (2,), "item_z": (2, 2), "item_correlations": (1,)}),
        ("(1 | a / item)", {"a_sd": (1,), "a_z": (3, 1), "a_item_sd": (1,), "a_item_z": (6, 1)}),
    ],
)
def test_group_effects_have_the_expected_sites(right_side, expected):
    def get_parameters():
        trace = trace_predictor(f"y ~ 0 + {right_side}")
        return {name: site["value"] for name, site in trace.items() if site["type"] == "sample"}

    assert {name[2:]: value.shape for name, value in jax.eval_shape(get_parameters).items()} == expected


def test_the_most_specific_prior_applies_with_its_own_support():
    priors = {
        "y_coefficients": dist.Normal(0, 7),
        "a": dist.StudentT(3, 0, 2),
        "a[mid]": dist.Uniform(3, 4),
        "y_item_sd[x]": dist.Exponential(5),
    }
    beta, sd = np.array([0.1, 0.2, 3.3, 0.4]), np.array([0.5, 0.6])

    @jax.jit
    def evaluate_priors():
        values = {"y_coefficients": beta, "y_item_sd": sd, "y_item_z": np.zeros((2, 2))}
        model = handlers.substitute(sample_linear_predictor, values)
        trace = handlers.trace(model).get_trace("y ~ a + x + (x || item)", TRIALS, priors)
        prior = trace["y_coefficients"]["fn"]
        constrained = dist.biject_to(prior.support)(jnp.zeros(4))
        return prior.log_prob(beta), trace["y_item_sd"]["fn"].log_prob(sd), constrained

    log_prior, sd_log_prior, constrained = evaluate_priors()
    np.testing.assert_allclose(
        log_prior, stats.norm(0, 7).logpdf([0.1, 0.4]).sum() + stats.t(3, 0, 2).logpdf(0.2)
    )
    np.testing.assert_allclose(sd_log_prior, stats.halfnorm.logpdf(0.5) + stats.expon(0, 1 / 5).logpdf(0.6))
    np.testing.assert_allclose(constrained, [0, 0, 3.5, 0])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ b + milliseconds", "'milliseconds' reaches 800"),
        ("y ~ a * b", "the coefficients ['a[mid]:b[v]'],"),
        ("y ~ x + item + milliseconds:x + scale(x)", "the coefficients ['Intercept', 'x', 'scale(x)'],"),
    ],
)
def test_unscaled_and_unidentified_coefficients_warn_once(formula, message):
    data = TRIALS.query("a != 'mid' or b != 'v'").assign(milliseconds=100 * TRIALS["item"])
    priors = {"x:milliseconds": dist.Normal(0, 0.01)} if "milliseconds:x" in formula else None
    with pytest.warns(FitWarning, match=re.escape(message)) as record:
        jax.eval_shape(lambda: [trace_predictor(formula, data, priors) and None for _ in range(2)])
    assert len(record) == 1


def test_a_standard_deviation_may_have_a_flat_positive_prior():
    priors = {"y_item_sd": dist.ImproperUniform(dist.constraints.positive, (), ())}
    values = {"y_item_sd": np.array([2.0]), "y_item_z": np.array([[0.5], [-1.0]])}
    actual, _ = log_density(sample_linear_predictor, ("y ~ 0 + (1 | item)", TRIALS, priors), {}, values)
    np.testing.assert_allclose(actual, stats.norm.logpdf([0.5, -1]).sum())


def test_repeated_rows_are_deduplicated_after_a_link_function():
    def check_rows():
        with handlers.seed(rng_seed=0):
            codes = find_equal_rows(jnp.exp(sample_linear_predictor("y ~ b + (b | participant)", TRIALS)))
        np.testing.assert_array_equal(codes, TRIALS.groupby(["participant", "b"], sort=False).ngroup())

    jax.eval_shape(check_rows)


def test_rows_in_another_order_than_the_responses_are_refused():
    @infer
    def agent(weight):
        return numpyro.sample("word", Choice(["u", "v"], [weight, 1.0]))

    def analysis():
        weight = jnp.exp(sample_linear_predictor("y ~ a", TRIALS.iloc[::-1]))
        numpyro.sample("b", agent.over({"weight": weight}), obs=TRIALS["b"])

    with pytest.raises(ModelError, match=r"The column 'a' .* has the labels"):
        jax.eval_shape(lambda: handlers.seed(encode_labels(analysis), 0)())


def test_names_and_levels_are_not_evaluated(tmp_path):
    code = f"open({str(tmp_path / 'created')!r}, 'w')"
    matrix = build_matrix(f"`{code}`", pd.DataFrame({code: ["a", code]}))
    assert list(matrix) == ["Intercept", f"{code}[{code}]"]
    with pytest.raises(ModelError, match=r"open\(\) is not supported"):
        build_matrix(code)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("formula", "changes", "priors", "message"),
    [
        ("y ~ condition", {}, None, "'condition' in the formula for 'y' is missing"),
        ("y ~ (1 | subject)", {}, None, "'subject' in the formula for 'y' is missing"),
        ("y ~ TRIALS", {}, None, "'TRIALS' in the formula for 'y' is missing"),
        (
            "y ~ a",
            {"a": TRIALS["a"].drop(4)},
            None,
            "'a' in the formula for 'y' has a missing value, nan in row 4",
        ),
        ("y ~ (1 | item)", {"item": TRIALS["item"].drop(5)}, None, "missing value, nan in row 5"),
        ("y ~ x", {"x": np.inf}, None, "has inf in row 0"),
        ("y ~ log(x)", {"x": 0.0}, None, "needs positive numbers"),
        ("y ~ scale(a)", {}, None, "has 'low' in row 0"),
        ("y ~ scale(x)", {"x": 2.0}, None, "is constant"),
        ("y ~ a", {"a": "low"}, None, "a factor needs 2 to"),
        ("y ~ C(a, reference='none')", {}, None, "no level 'none'"),
        ("y ~ C(x) * C(z)", {"z": TRIALS["x"]}, None, "more than 1,000 coefficients"),
        ("y ~ " + " * ".join(f"x{index}" for index in range(40)), {}, None, "more than 1,000 terms"),
        ("y ~ (1 | item) + (x | item)", {}, None, "'Intercept' twice"),
        ("a + b", {}, None, "needs a name for the result"),
        ("y ~ a b", {}, None, "'b' is unexpected"),
        ("y ~ a | item", {}, None, "'|' is unexpected"),
        ("y ~ `a", {}, None, "backquote"),
        ("y ~ (a", {}, None, "is invalid"),
        ("y ~ 0", {}, None, "no terms"),
        ("y ~ (0 + a) * b", {}, None, "0 and 1 outside any interaction"),
        ("y ~ (a - 1):x", {}, None, "0 and 1 outside any interaction"),
        ("y ~ log(x + 1)", {}, None, "Compute anything else as a column"),
        ("y ~ log(scale(x))", {}, None, "Compute anything else as a column"),
        ("y ~ x / 100", {}, None, "100 is not a column"),
        ("y ~ x", {"x": pd.to_timedelta(TRIALS["item"], "s")}, None, "Convert it to numbers"),
        ("y ~ x", {"x": pd.to_datetime(TRIALS["item"], utc=True)}, None, "Convert it to numbers"),
        ("y ~ x^2", {}, None, "For a square"),
        ("y ~ a * (1 | item)", {}, None, "can only be added"),
        ("y ~ (0 | item)", {}, None, "needs terms before"),
        ("y ~ C(a, other)", {}, None, "takes one of treatment"),
        ("y ~ a", {}, {"b": dist.Normal()}, "key 'b', which is no term or parameter"),
        ("y ~ a", {}, {"a": dist.Delta(1.0)}, "must be a continuous distribution"),
        ("y ~ a", {}, {"a": 1.0}, "must be a continuous distribution"),
        ("y ~ a", {}, {"a": dist.Normal(np.zeros(2))}, "distribution of one number"),
        ("y ~ (1 | item)", {}, {"y_item_sd": dist.Normal()}, "negative standard deviation"),
        ("y ~ (x | item)", {}, {"y_item_correlations": dist.Uniform()}, "dist.LKJ(2, concentration)"),
    ],
)
def test_invalid_input_raises_a_specific_message(formula, changes, priors, message):
    with pytest.raises(ModelError, match=re.escape(message)):
        jax.eval_shape(lambda: trace_predictor(formula, TRIALS.assign(**changes), priors) and None)


def predict_log_probs(formula, draws, **columns):
    def analysis(trials):
        with numpyro.handlers.scope(prefix="study"):
            mean = sample_linear_predictor(formula, trials)
        numpyro.sample("y", dist.Normal(mean), obs=np.zeros(len(trials)))

    return predictions(analysis, draws, pd.DataFrame(columns), draws=None)["log_prob"]


@pytest.mark.parametrize(
    "draws",
    [
        {"study/mu_coefficients": np.ones((4, 2))},
        xr.Dataset({"study.mu_coefficients": (("chain", "draw", "term"), np.ones((1, 4, 2)))}),
    ],
)
@pytest.mark.parametrize(
    ("term", "message"),
    [("scale(x)", "the fitted data's mean"), ("center(x)", "the fitted data's mean"), ("task", "its levels")],
)
def test_draws_without_a_coding_raise_for_data_dependent_terms(draws, term, message):
    with pytest.raises(ModelError, match=f"the draws do not store {message}"):
        predict_log_probs(f"mu ~ {term}", draws, x=[1.0, 2.0], task=["a", "b"])


def test_draws_without_a_coding_use_declared_categories_and_plain_numbers():
    draws = {"study/mu_coefficients": np.array([[1.0, 2.0, 4.0, 0.5], [0.0, 1.0, -3.0, 1.0]])}
    task = pd.Categorical(["a", "a"], ["c", "b", "a"])
    log_probs = predict_log_probs("mu ~ task + x", draws, task=task, x=[2.0, 4.0])
    np.testing.assert_allclose(log_probs, stats.norm.logpdf([6, 7, -1, 1]))


@pytest.mark.slow
def test_known_values_are_coded_from_the_rows():
    log_probs = predict_log_probs("mu ~ center(x)", {"study/mu_coefficients": np.ones(2)}, x=[2.0, 4.0])
    np.testing.assert_allclose(log_probs, stats.norm.logpdf([0, 2]))
