"""ArviZ's prior checks, the tree depth, interrupts, refits and predictions from a dict of draws."""

import signal
import sys
import threading
import time
import warnings

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from gricean.inference import Choice, FitWarning, ModelError, fit, infer, optimize, per, predictions
from gricean.inference.fitting import chains, programs, sampling
from gricean.inference.fitting.prior_draws import PriorSampler
from gricean.inference.fitting.results import PointwiseLayout
from gricean.inference.fitting.sampling import select_common_length
from numpyro import sample
from pytest import approx
from scipy import stats

with warnings.catch_warnings(action="ignore"):
    import arviz as az

PRIOR_COUNT = 2.0


@infer
def speaker(words, p):
    return sample("word", Choice(words.split(), [p, 1 - p]))


def analysis(trials):
    p = sample("p", dist.Beta(PRIOR_COUNT, 2))
    numpyro.deterministic("odds", p / (1 - p))
    sample("said", speaker.over(trials[["words"]], p=p), obs=trials["said"])


def create_trials(success_count):
    words = ["a b", "c a"] * 20
    said = [pair.split()[index >= success_count] for index, pair in enumerate(words)]
    return pd.DataFrame({"words": words, "said": said})


def run_fit(model, *args, **options):
    return fit(model, *args, **{"draws": 1000, "warmup": 200, "chains": 2, "progress": False} | options)


def get_mean(result, name="p", group="posterior"):
    return float(result[group][name].mean())


@pytest.fixture
def compilations():
    """The names of the programs that are compiled, or loaded from a persistent cache, during a test."""
    names = []

    def record_event(event, duration, **metadata):
        if event.endswith("backend_compile_duration"):
            names.append(metadata["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_arviz_reads_the_prior_groups_after_saving(tmp_path):
    run_fit(analysis, create_trials(24)).to_netcdf(tmp_path / "fit.nc")
    result = az.from_netcdf(tmp_path / "fit.nc")
    prior, posterior = stats.beta(2, 2), stats.beta(26, 18)
    draws = result["prior"]["p"].to_numpy()
    assert draws.shape == (2, 1000) and stats.kstest(draws.ravel(), prior.cdf).pvalue > 0.001
    np.testing.assert_allclose(result["prior"]["odds"], draws / (1 - draws))
    np.testing.assert_allclose(result["log_prior"]["p"], prior.logpdf(result["posterior"]["p"]))
    sensitivity = az.psense_summary(result).loc["p"]
    assert sensitivity["prior"] < 0.05 < sensitivity["likelihood"]
    bayes_factor = az.bayes_factor(result, "p", 0.55)["p"].sel(bf_type="BF10")
    assert float(bayes_factor) == approx(prior.pdf(0.55) / posterior.pdf(0.55), rel=0.2)
    assert az.diagnose(result, return_diagnostics=True)[1]["treedepth"]["n_max"] == 0
    assert len(az.plot_prior_posterior(result, var_names=["p"]).get_viz("plot", "p").lines) == 2
    plt.close("all")


@pytest.mark.slow
def test_the_prior_omits_only_sites_that_cannot_be_sampled():
    class NormalWithoutSampler(dist.Normal):
        def sample(self, key, sample_shape=()):
            return np.asarray(key)

    def model():
        sample("custom", NormalWithoutSampler())
        flat = sample("flat", dist.ImproperUniform(dist.constraints.real, (), ()))
        child = sample("child", dist.Normal(flat))
        numpyro.deterministic("is_positive", jnp.where(flat > 0, 1.0, 0.0))
        parent = sample("parent", dist.Normal())
        fixed = sample("fixed", dist.Normal(parent))
        offset = per(["al", "bo"], "offset", dist.Normal(3, 1))
        sample("y", dist.Normal(child + fixed + offset), obs=np.zeros(2))

    result = run_fit(numpyro.handlers.substitute(numpyro.handlers.seed(model, 0), {"fixed": 1.0}))
    assert list(result["prior"].data_vars) == ["offset"]
    assert result["prior"]["offset"].dims == result["posterior"]["offset"].dims
    assert get_mean(result, "offset", "prior") == approx(3, abs=0.06)
    assert set(result["log_prior"].data_vars) == {"custom", "flat", "child", "parent", "fixed", "offset"}
    assert np.isfinite(az.psense_summary(result, prior_var_names=["flat"])["likelihood"]).all()
    az.plot_prior_posterior(result, var_names=["offset"])
    plt.close("all")


@pytest.mark.slow
def test_the_prior_follows_discrete_parameters():
    def model():
        kind = sample("kind", Choice(["low", "high"], [3, 1]))
        location = sample("location", dist.Normal({"low": 0, "high": 2}[kind]))
        sample("y", dist.Normal(location), obs=np.array([1.0, 2.0]))

    result = run_fit(model)
    is_high, locations = result["prior"]["kind"].to_numpy() == "high", result["prior"]["location"].to_numpy()
    assert is_high.mean() == approx(0.25, abs=0.03)
    assert [locations[~is_high].mean(), locations[is_high].mean()] == approx([0, 2], abs=0.15)
    expected = np.where(result["posterior"]["kind"] == "high", 0.25, 0.75)
    np.testing.assert_allclose(np.exp(result["log_prior"]["kind"]), expected)


@pytest.mark.parametrize("sample_shape", [(6,), (2, 3)])
def test_predictions_take_a_dict_of_draws(sample_shape):
    def model(participants):
        p = per(participants, "p", dist.Beta(2, 2)) * sample("scale", dist.Uniform())
        sample("said", speaker.over({"words": ["a b"] * 3, "p": p}), obs=["a"] * 3)

    p, scale = np.linspace(0.1, 0.9, 12).reshape(6, 2), np.linspace(0.5, 0.9, 6)
    draws = {"p": jnp.reshape(p, (*sample_shape, 2)), "scale": scale.reshape(sample_shape)}
    table = predictions(model, draws | {"_auto_latent": np.zeros((*sample_shape, 3))}, ["bo", "al", "bo"])
    np.testing.assert_allclose(np.exp(table["log_prob"]), (p[:, [1, 0, 1]] * scale[:, None]).ravel())
    assert table["chain"].nunique() == 6 // sample_shape[-1]
    with pytest.raises(ModelError, match="not the labels that were fitted"):
        predictions(model, draws, ["al", "bo", "cy"])


def test_rows_with_their_own_values_are_sampled_and_scored():
    def model():
        sample("said", speaker.over({"words": ["a b", "c a"], "p": [0.2, 1.0]}), obs=["b", "c"])

    table = predictions(model, None, draws=4000)
    shares = table.groupby("row")["value"].value_counts(normalize=True).to_dict()
    assert shares == approx({(0, "a"): 0.2, (0, "b"): 0.8, (1, "c"): 1}, abs=0.025)

    @infer
    def number(first):
        return sample("number", Choice([int(first), 9], [1, 3]))

    batch = number.over({"first": ["1", "2", "1"]})
    values = np.array([[1, 1, 9], [2, 2, 7]])
    np.testing.assert_allclose(jax.jit(batch.prob)(values), [[0.25, 0, 0.75], [0, 0.25, 0]])


def test_repeated_rows_with_many_values_are_sampled_independently():
    weights = np.array([[0, 1, 2, 0, 3, 4, 0], [5, 0, 0, 1, 0, 0, 4]])
    agent = infer(lambda kind: sample("x", Choice(np.arange(7), weights["ab".index(kind)])))
    values = np.asarray(agent.over({"kind": [*"abab"]}).sample(jax.random.key(0), (8000,)))
    shares = np.eye(7)[values].mean(0)
    np.testing.assert_allclose(shares, np.tile(weights / 10, (2, 1)), atol=0.02)
    assert not shares[np.tile(weights, (2, 1)) == 0].any()
    assert (values[:, 0] == values[:, 2]).mean() == approx(0.3, abs=0.02)


@pytest.mark.parametrize("draw_count", [2, 5])
def test_the_table_has_a_row_for_each_draw_and_trial(draw_count):
    def model(trials):
        choices = speaker.over(trials[["words"]], p=sample("p", dist.Uniform()))
        sample("said", choices.mask(np.array([True, False, True])), obs=trials["said"])

    trials = pd.DataFrame({"words": ["a b", "c a", "c a"], "said": ["a", None, "a"]}, index=[*"xyz"])
    table = predictions(model, {"p": np.arange(draw_count) % 2.0}, trials)
    rows = [
        (0, draw, "said", *cells)
        for draw in range(draw_count)
        for cells in [
            [("x", "b", "a", -np.inf), ("y", "a", None, np.nan), ("z", "a", "a", 0.0)],
            [("x", "a", "a", 0.0), ("y", "c", None, np.nan), ("z", "c", "a", -np.inf)],
        ][draw % 2]
    ]
    columns = ["chain", "draw", "site", "row", "value", "observed", "log_prob"]
    pd.testing.assert_frame_equal(table, pd.DataFrame(rows, columns=columns))


@pytest.mark.slow
def test_predictions_with_other_values_compile_nothing(compilations):
    predictions(analysis, {"p": np.full(50, 0.5)}, create_trials(24))
    compilations.clear()
    table = predictions(analysis, {"p": np.ones(50)}, create_trials(6), seed=1)
    assert compilations == []
    assert table["value"].tolist() == ["a", "c"] * 1000
    assert np.exp(table["log_prob"]).tolist() == ([1] * 6 + [0] * 34) * 50


@pytest.mark.parametrize("use_kind", [lambda kind: jnp.ones(2)[kind], lambda kind: jnp.where(kind, 1.0, 2.0)])
def test_a_discrete_parameter_is_refused_as_an_index(use_kind):
    with pytest.raises(ModelError, match="'kind' is summed out, so it may only be a column of over"):
        optimize(lambda: use_kind(per(["al", "bo"], "kind", Choice([0, 1]))))


@pytest.mark.slow
def test_reaching_the_maximum_tree_depth_warns():
    with pytest.warns(FitWarning, match="draws reached max_tree_depth=1"):
        result = run_fit(analysis, create_trials(24), max_tree_depth=1)
    assert result["sample_stats"]["n_steps"].max() == result["sample_stats"]["tree_depth"].max() == 1
    assert az.diagnose(result, return_diagnostics=True)[1]["treedepth"]["n_max"] > 0


@pytest.mark.parametrize("depth", [0, 2.5, 31])
def test_an_invalid_tree_depth_is_refused(depth):
    with pytest.raises(ModelError, match="max_tree_depth must be"):
        run_fit(analysis, create_trials(24), max_tree_depth=depth)


@pytest.fixture
def interrupt_handler():
    """Make SIGINT raise `KeyboardInterrupt`. A process that a shell starts in the background ignores it."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def interrupt_chains(monkeypatch, lengths):
    """Send SIGINT once each chain has made its number of transitions in `lengths`."""
    run_chain = chains.NutsKernel.run_chain
    barrier = threading.Barrier(
        len(lengths), lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT), timeout=60
    )

    def run_short_chain(self, index, *args):
        transitions = chains.concatenate_blocks([*run_chain(self, index, *args)])
        yield jax.tree.map(lambda rows: rows[: lengths[index]], transitions)
        barrier.wait()
        for _ in range(3000):
            time.sleep(0.01)
            yield jax.tree.map(lambda rows: rows[:0], transitions)
        raise AssertionError("The sampler did not cancel the chain.")

    monkeypatch.setattr("os.cpu_count", lambda: len(lengths))
    monkeypatch.setattr(chains.NutsKernel, "run_chain", run_short_chain)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send a signal to a thread")
def test_an_interrupt_returns_the_draws_so_far(monkeypatch, interrupt_handler):
    expected = run_fit(analysis, create_trials(24), chains=3)["posterior"]["p"][[0, 2], :600]
    interrupt_chains(monkeypatch, [900, 150, 800])
    with pytest.warns(FitWarning, match="Interrupted. The fit has 2 of 3 chains, with 600 of 1000 draws"):
        result = run_fit(analysis, create_trials(24), chains=3)
    np.testing.assert_array_equal(result["posterior"]["p"], expected)
    assert result["log_likelihood"]["said"].shape == (2, 600, 40)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send a signal to a thread")
def test_an_interrupt_during_warmup_is_raised(monkeypatch, interrupt_handler):
    interrupt_chains(monkeypatch, [200, 50])
    with pytest.raises(KeyboardInterrupt, match="during warm-up"):
        run_fit(analysis, create_trials(24))


def mixed_analysis(trials):
    p = sample("p", dist.Beta(2, 2))
    numpyro.deterministic("odds", p / (1 - p))
    sample("unused", Choice(["x", "y"]))
    words = per(trials["words"], "words", Choice(["a b c", "c b a"]))
    choices = infer(lambda words, p: sample("word", Choice(words.split(), [p, 0.5, 1 - p])))
    sample("said", choices.over({"words": words}, p=p), obs=trials["said"])


def run_short_fit(success_count=24):
    return run_fit(mixed_analysis, create_trials(success_count), draws=100, chains=1)


@pytest.fixture(scope="module")
def complete_fit():
    return run_short_fit()


def interrupt_calls(monkeypatch, owner, name, call_count=1):
    """Raise `KeyboardInterrupt` in the first `call_count` calls of the function `name` of `owner`."""
    function, interrupts = getattr(owner, name), [KeyboardInterrupt] * call_count

    def call_function(*args):
        if interrupts:
            raise interrupts.pop()
        return function(*args)

    monkeypatch.setattr(owner, name, call_function)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The chains disagree")
@pytest.mark.parametrize(
    ("owner", "name", "message", "missing_groups"),
    [
        (PointwiseLayout, "flatten_terms", "the groups log_lik", {"log_likelihood", "log_prior", "prior"}),
        (sampling, "find_discontinuities", "the convergence checks; the group prior", {"prior"}),
        (PriorSampler, "sample_values", "the group prior", {"prior"}),
    ],
)
def test_interrupts_after_sampling_keep_the_draws(
    monkeypatch, complete_fit, owner, name, message, missing_groups
):
    interrupt_calls(monkeypatch, owner, name)
    interrupt_calls(monkeypatch, sampling, "select_common_length", 2)
    interrupt_calls(monkeypatch, sampling, "build_data_tree", 2)
    with pytest.warns(FitWarning, match=f"1 of 1 chains, with 100 of 100 draws each. Missing: {message}"):
        result = run_short_fit()
    assert set(complete_fit.children) - set(result.children) == missing_groups
    for group in result.children:
        expected = complete_fit[group].to_dataset()
        if group == "posterior" and "log_likelihood" in missing_groups:
            expected = expected[["p"]].reset_coords(drop=True)
        xr.testing.assert_allclose(result[group].to_dataset(), expected, rtol=1e-12)


@pytest.mark.slow
def test_an_interrupt_before_any_discrete_draw_is_raised(monkeypatch):
    interrupt_calls(monkeypatch, PointwiseLayout, "flatten_terms")
    with pytest.raises(KeyboardInterrupt, match="before its discrete parameters"):
        run_fit(lambda: sample("y", dist.Normal(sample("x", Choice([0.0, 1.0]))), obs=0.5))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The chains disagree")
def test_a_refit_with_discrete_parameters_compiles_nothing(compilations):
    run_short_fit(24)
    compilations.clear()
    result = run_short_fit(6)
    assert compilations == []
    p = result["posterior"]["p"].to_numpy()[..., None]
    # The label "a b" has 3 responses "a" and 17 "b", and the label "c a" has 3 "c" and 17 "a".
    powers = np.array([[3, 0], [17, 3]])
    likelihoods = (p[..., None] ** powers * (1 - p[..., None]) ** powers[:, ::-1]).mean(-1)
    expected = np.log(likelihoods * [0.5**17, 1] / 1.5**20).sum(-1)
    np.testing.assert_allclose(result["log_likelihood"]["said"].sum(axis=-1), expected)


@pytest.mark.parametrize(("lengths", "expected"), [([90, 10], 90), ([90, 50], 50), ([4, 2], 2), ([-5, 1], 1)])
def test_the_common_length_keeps_the_most_draws(lengths, expected):
    assert select_common_length(lengths) == expected


@pytest.mark.slow
def test_a_refit_with_other_responses_and_options_compiles_nothing(compilations):
    run_fit(analysis, create_trials(24))
    compilations.clear()
    result = run_fit(analysis, create_trials(6), seed=1, draws=900, target_accept=0.9)
    assert compilations == []
    assert get_mean(result) == approx(8 / 44, abs=0.01)
    np.testing.assert_allclose(result["log_likelihood"]["said"][..., 6], np.log1p(-result["posterior"]["p"]))


@pytest.mark.slow
def test_refit_detects_a_changed_global(monkeypatch, compilations):
    run_fit(analysis, create_trials(24))
    monkeypatch.setitem(globals(), "PRIOR_COUNT", 60.0)
    compilations.clear()
    result = run_fit(analysis, create_trials(24))
    assert compilations
    assert [get_mean(result), get_mean(result, group="prior")] == approx([84 / 102, 60 / 62], abs=0.01)


@pytest.mark.slow
def test_refit_detects_edited_code_and_arrays_mutated_in_place():
    offsets, responses = np.zeros(3000), np.zeros(3000)

    def shift_location(location):
        return location + offsets

    def model():
        sample("y", dist.Normal(shift_location(sample("x", dist.Normal(0, 10)))), obs=responses)

    def subtract_offsets(location):
        return location - offsets

    def estimate_location():
        return get_mean(run_fit(model, draws=200), "x")

    assert estimate_location() == approx(0, abs=0.01)
    offsets[1500] = 3000
    assert estimate_location() == approx(-1, abs=0.01)
    responses += 5
    assert estimate_location() == approx(4, abs=0.01)
    shift_location.__code__ = subtract_offsets.__code__
    assert estimate_location() == approx(6, abs=0.01)


def test_programs_with_equal_operations_are_distinguished():
    def call_function(function):
        return programs.compile_function(function, 1.0, 2.0)(1.0, 2.0)

    def create_callback(value):
        return lambda x, y: jax.pure_callback(lambda: np.float64(value), jax.ShapeDtypeStruct((), float))

    assert [call_function(lambda x, y: -x), call_function(lambda x, y: -y)] == [-1, -2]
    assert [call_function(lambda x, y, name=name: {name: x}) for name in "ab"] == [{"a": 1}, {"b": 1}]
    assert [call_function(create_callback(value)) for value in (3, 4)] == [3, 4]


def test_large_constants_are_part_of_the_key_and_may_change_in_place():
    def call_with_constant(constant):
        return programs.compile_function(lambda x: (x * constant).sum(), 1.0)(1.0)

    constant = np.ones(5000)
    assert call_with_constant(constant) == 5000
    constant[2500] = 2
    assert [call_with_constant(constant), call_with_constant(np.ones(5000))] == [5001, 5000]


def test_the_least_recently_used_program_is_evicted(monkeypatch):
    def compile_sum(constant):
        return programs.compile_function(lambda x: x + constant, 0.0)

    monkeypatch.setattr(programs, "_programs", type(programs._programs)())
    monkeypatch.setattr(programs, "_MAX_PROGRAM_COUNT", 2)
    first, second = compile_sum(1), compile_sum(2)
    assert compile_sum(1) is first
    compile_sum(3)
    assert compile_sum(1) is first and compile_sum(2) is not second
