"""`@infer(samples=...)`: its estimates against closed forms, its errors, and unsupported queries."""

import functools
import io
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from gricean.inference import (
    Choice,
    Domain,
    LimitError,
    ModelError,
    infer,
    limits,
    optimize,
    require,
    tabulate,
)
from gricean.inference.enumeration import progress
from gricean.inference.options import Tuning, use_tuning
from numpyro import factor, sample
from scipy import stats

WORDS = Domain([f"word {index}" for index in range(30)])


def flip(prob):
    return sample(None, dist.Bernoulli(prob))


@infer(samples=100)
def sample_normal(mean):
    return sample("x", dist.Normal(mean, 1))


def count_heads(minimum, prob=0.5):
    """With 2**14 executions, a few hundred samples cover none of them."""
    heads = sum(flip(prob) for _ in range(14))
    require(heads >= minimum)
    return heads


def observe_normal(observation, prior_mean=0.0):
    """The posterior is normal, with mean (observation + prior_mean) / 2 and variance 1 / 2."""
    mean = sample("mean", dist.Normal(prior_mean, 1))
    sample("observation", dist.Normal(mean, 1), obs=observation)
    return mean


def assert_within_error(estimate, expected, error):
    assert 0 < error < 0.1
    assert abs(estimate - expected) <= 4 * error


class TestCoverage:
    @pytest.mark.parametrize("options", [np.arange(4), range(4)], ids=["array", "list"])
    def test_budget_that_covers_every_execution_is_exact(self, options):
        def choose_pair():
            number, label = sample("number", Choice(options)), sample("label", Choice(["a", "b"], [1, 3]))
            require(number > 0)
            return number, label

        result = infer(choose_pair, samples=16)()
        assert result.prob((2, "b")) == pytest.approx(1 / 4, abs=1e-14)
        assert result.log_evidence == pytest.approx(math.log(3 / 4))
        assert (result.error, result.effective_sample_size) == (0, np.inf)
        assert result.log_prob((0, "a")) == -np.inf
        assert result.with_lapse(0.8).prob((0, "a")) == pytest.approx(0.1)
        assert "sampled" not in repr(result)

    def test_error_is_positive_if_a_rare_execution_was_missed(self):
        result = infer(lambda: flip(1e-9), samples=1000)()
        assert result.prob(1) == 0
        assert result.error == pytest.approx(1 / 1000)

    @pytest.mark.parametrize("method", ["importance", "mcmc"])
    @pytest.mark.parametrize("sample_count", [1, 3])
    def test_model_without_conditions_is_simulated(self, method, sample_count):
        result = infer(lambda: sample("x", dist.Normal(0, 1)), samples=sample_count, method=method)()
        assert result.probs.tolist() == pytest.approx([1 / sample_count] * sample_count)
        assert result.log_evidence == pytest.approx(0)

    def test_covered_impossible_model_is_reported_as_impossible(self):
        with pytest.raises(ModelError, match="impossible"):
            infer(lambda: require(flip(0.5) > 1) or 0, samples=10)()


class TestDeterminism:
    def test_seed_determines_the_result(self):
        means = [float(infer(count_heads, samples=100, seed=seed)(5).mean) for seed in (1, 1, 2)]
        assert means[0] == means[1] != means[2]

    @pytest.mark.slow
    @pytest.mark.parametrize("method", ["importance", "mcmc"])
    def test_vectorization_does_not_change_the_result(self, method):
        def mix_sites():
            scale, noise = sample("scale", Choice([1.0, 2.0])), sample("noise", dist.Normal(0, 1))
            count = sample("count", dist.Categorical(np.array([0.2, 0.3, 0.5])))
            total = noise * scale if noise > 0.3 else noise + sample("extra", dist.Uniform(0, 1))
            factor("tilt", -0.1 * (total - count) ** 2)
            return total + [1, 5, 7][count]

        means = []
        for min_size, max_size in [(12, 2**14), (2, 50), (10**9, 10**9)]:
            min_sizes = {"min_vectorized_particles": min_size, "min_vectorized_jax_particles": min_size}
            with use_tuning(Tuning(**min_sizes, max_vectorized_particles=max_size)):
                sample_count = 200 if method == "importance" else 2000
                if method == "importance" or min_size > 2:
                    means.append(float(infer(mix_sites, samples=sample_count, method=method)().mean))
        assert means == pytest.approx([means[0]] * len(means), rel=1e-12)

    def test_result_does_not_depend_on_the_row_or_the_caller(self):
        model = infer(count_heads, samples=300)

        @infer
        def list_means():
            minimum = sample("minimum", Choice(np.array([4, 7])))
            return model(minimum).mean

        direct, batch = [model(4), model(7)], model.over({"minimum": np.array([7, 4, 7])})
        means = [float(result.mean) for result in direct]
        assert list_means().values == pytest.approx(means)
        assert batch.mean.tolist() == pytest.approx([means[1], means[0], means[1]])
        assert batch.error[1] == pytest.approx(direct[0].error)
        assert batch[0].error == pytest.approx(direct[1].error)
        assert batch.effective_sample_size[0] == direct[1].effective_sample_size


class TestSites:
    @pytest.mark.parametrize(
        "create_distribution",
        [
            lambda: dist.Gamma(0.3, 2.0),
            lambda: dist.Beta(2.0, 0.5),
            lambda: dist.Dirichlet(np.arange(1.0, 8)),
            lambda: dist.Dirichlet(np.full(5, 0.001)),
            lambda: dist.MultivariateNormal(np.array([1.0, -1.0]), np.array([[1.0, 0.8], [0.8, 2.0]])),
            lambda: dist.Normal(np.array([1.0, 2.0]), 3).expand((3, 2)),
            lambda: dist.HalfNormal(2.0),
            lambda: dist.Exponential(4.0),
            lambda: dist.StudentT(12.0, 1.0, 2.0),
            lambda: dist.LogNormal(0, 0.3),
            lambda: dist.Laplace(1, 2),
            lambda: dist.Poisson(0.4),
            lambda: dist.Poisson(250.0),
            lambda: dist.Geometric(0.3),
            lambda: dist.Binomial(10, 0.3),
            lambda: dist.Bernoulli(np.array([0.2, 0.7])),
            lambda: dist.Gumbel(1.0, 2.0),
            lambda: dist.MixtureSameFamily(
                dist.Categorical(np.array([0.3, 0.7])), dist.Normal(np.array([0.0, 4.0]), 1)
            ),
        ],
    )
    def test_draws_have_the_moments_of_their_distribution(self, create_distribution):
        distribution = create_distribution()
        mean, variance = np.asarray(distribution.mean), np.asarray(distribution.variance)
        result = infer(lambda: sample("x", create_distribution()), samples=8000)()
        assert (abs(result.mean - mean) <= 4 * np.sqrt(variance / 8000)).all()
        assert np.allclose(result.expectation(lambda x: (x - mean) ** 2), variance, rtol=0.12)

    def test_domain_sites_are_vectorized(self):
        executions, get_length = [], tabulate(lambda word: len(word))

        @infer(samples=2000)
        def choose_words():
            executions.append(None)
            words = [sample(None, Choice(WORDS)) for _ in range(3)]
            require(get_length(words[0]) == 6)
            require(words[0] != words[1])
            return words[0]

        result = choose_words()
        assert_within_error(result.prob("word 3"), 0.1, result.error)
        assert len(executions) < 5

    def test_branch_on_a_continuous_draw_splits_the_particles(self):
        executions = []

        @infer(samples=5000)
        def classify():
            executions.append(None)
            x = sample("x", dist.Normal(0, 1))
            return "high" if x + sample("y", dist.Normal(0, 1)) > 1 else "low"

        result = classify()
        assert_within_error(result.prob("high"), stats.norm.sf(0.5**0.5), result.error)
        assert len(executions) == 3

    def test_python_functions_receive_single_draws(self):
        result = infer(lambda: math.exp(sample("x", dist.Uniform(0, 1))), samples=300)()
        assert result.mean == pytest.approx(math.e - 1, abs=0.01)

    def test_returned_closure_holds_a_single_draw(self):
        def create_adder():
            number = sample("number", Choice(np.arange(500)))
            return lambda: number

        assert infer(create_adder, samples=50)().expectation(lambda add: add()) == pytest.approx(250, abs=40)

    def test_scaled_finite_site_is_tempered(self):
        def choose_tempered():
            with numpyro.handlers.scale(scale=2.0):
                return flip(0.25)

        assert infer(choose_tempered, samples=100)().prob(1) == pytest.approx(0.1)

    def test_exact_agents_are_memoized_across_particles(self):
        calls = []

        @infer
        def speaker(state):
            calls.append(state)
            return state

        @infer(samples=200)
        def listener():
            states = [sample(None, Choice(["a", "b"])) for _ in range(12)]
            sample("heard", speaker(states[-1]), obs="a")
            return states[0]

        listener()
        assert sorted(calls) == ["a", "b"]

    @pytest.mark.parametrize(
        ("create_distribution", "message"),
        [
            (lambda: dist.Normal(0, -1.0), "NaN"),
            (lambda: dist.Poisson(-1.0), "NaN"),
            (lambda: dist.Bernoulli(sample("p", dist.Uniform(0, 2))), "NaN"),
            (lambda: dist.ImproperUniform(dist.constraints.real, (), ()), "no sampler"),
        ],
    )
    def test_invalid_site_is_an_error(self, create_distribution, message):
        with pytest.raises(ModelError, match=message):
            infer(lambda: sample("x", create_distribution()), samples=100)()

    def test_invalid_weight_is_not_dropped_under_jit(self):
        model = infer(lambda: factor("log", jnp.log(sample("x", dist.Normal(2, 1)))) or 0, samples=500)
        with pytest.raises(ModelError, match="NaN"):
            jax.jit(lambda: model().mean)()

    def test_infinite_loop_raises(self, monkeypatch):
        def loop_forever():
            while sample(None, Choice([1, 2])):
                pass

        monkeypatch.setattr(limits, "sites", 50)
        with pytest.raises(LimitError, match="loop or recursion"):
            infer(loop_forever, samples=10)()


@pytest.fixture(scope="module")
def posterior():
    return infer(observe_normal, samples=4000)(1.0)


class TestResults:
    def test_continuous_result_has_quantiles_and_evidence(self, posterior):
        assert posterior.cdf(1.0) == pytest.approx(stats.norm.cdf(0.5**0.5), abs=0.005)
        assert posterior.icdf(0.5) == pytest.approx(0.5, abs=0.01)
        assert posterior.log_evidence == pytest.approx(stats.norm.logpdf(1, 0, 2**0.5), abs=0.01)

    @pytest.mark.parametrize(
        "query", [lambda c: c.prob(0.5), lambda c: c.log_prob(0.5), Choice.entropy, lambda c: c.mode]
    )
    def test_continuous_result_has_no_density(self, posterior, query):
        with pytest.raises(ModelError, match="cdf"):
            query(posterior)

    def test_result_prints_as_an_estimate(self, posterior):
        assert "median" in repr(posterior) and f"error of up to {posterior.error:.2g} sd" in repr(posterior)
        assert "A sampled estimate" in infer(count_heads, samples=100)(3)._repr_html_()

    def test_fields_are_summarized_by_their_kind(self):
        result = infer(
            lambda: {"coin": flip(0.25), "parts": sample("parts", dist.Dirichlet(np.ones(5)))}, samples=320
        )()
        assert "coin = 1" in repr(result) and "parts, 4" in repr(result)

    def test_plot_is_close_to_the_density(self, posterior):
        points, heights = posterior.plot().lines[0].get_data()
        assert abs(heights - stats.norm.pdf(points, 0.5, 0.5**0.5)).max() < 0.03

    @pytest.mark.parametrize(("constant", "mass"), [(0, 0.3), (0.5, 0.02), (9.0, 0.95)])
    def test_plot_shows_a_point_mass_as_a_jump_of_the_cdf(self, constant, mass):
        model = infer(lambda: constant if flip(mass) else sample("x", dist.Normal(0, 1)), samples=4000)
        ax = model().plot()
        points, heights = ax.lines[0].get_data()
        assert ax.get_ylabel() == "cumulative probability"
        assert np.ptp(heights[points == constant]) == pytest.approx(mass, abs=0.002)
        expected = (1 - mass) * stats.norm.cdf(points) + mass * (points > constant)
        assert abs(heights - expected)[points != constant].max() < 0.02

    def test_plot_of_two_fields_refuses_a_point_mass(self):
        model = infer(
            lambda: (jnp.maximum(sample("x", dist.Normal()), 0), sample("y", dist.Normal())), samples=500
        )
        with pytest.raises(ModelError, match=r"point mass.*plot_marginals"):
            model().plot()

    def test_marginal_has_its_own_error(self):
        result = infer(
            lambda: {
                "coins": [flip(0.5) for _ in range(20)],
                "last": flip(0.5),
                "x": sample("x", dist.Normal(0, 1)),
            },
            samples=400,
        )()
        restored = pickle.loads(pickle.dumps(result))
        assert (
            restored.marginal("last").error == result.marginal("last").error == pytest.approx(0.025, rel=0.5)
        )
        assert result.marginal("last").prob(1) == pytest.approx(0.5, abs=0.1)

    def test_scoring_a_value_that_was_never_drawn_is_an_error(self):
        model = infer(count_heads, samples=100)
        relay = infer(lambda: sample("heads", model(0)))
        assert model(0).prob(14) == 0
        queries = [
            infer(lambda: sample("heads", model(0), obs=14)),
            infer(lambda: relay().log_prob(14)),
            lambda: model(0).counts().log_prob({14: 1}),
            lambda: model(0).with_lapse(0.1),
            lambda: optimize(
                lambda: sample("heads", model(0, sample("p", dist.Beta(9, 9))), obs=14), progress=False
            ),
        ]
        for query in queries:
            with pytest.raises(ModelError, match="never drawn"):
                query()
        assert model(0).with_lapse(0.15, options=range(15)).log_prob(14) == pytest.approx(math.log(0.01))

    def test_caller_amplifies_the_error(self):
        def create_caller(**options):
            inner = infer(count_heads, **options)

            @infer
            def choose_minimum():
                minimum = sample("minimum", Choice([5, 6]))
                factor("utility", 4 * (inner(minimum).mean - 0.3 * minimum))
                return minimum

            return choose_minimum()

        result = create_caller(samples=400)
        assert result.error > 1.3 * infer(count_heads, samples=400)(6).error
        assert_within_error(result.prob(5), create_caller().prob(5), result.error)

    def test_sampled_model_can_call_another(self):
        inner = infer(count_heads, samples=200)
        result = infer(
            lambda: sample("heads", inner(7)) + flip(0.5) + 0 * count_heads(0), samples=200, seed=1
        )()
        expected = stats.binom(14, 0.5).expect(lb=7, conditional=True) + 0.5
        assert result.mean == pytest.approx(expected, abs=0.4)
        assert 0.01 < result.error < 0.1

    def test_caller_cannot_integrate_a_sampled_model(self):
        inner = infer(count_heads, samples=100)
        with pytest.raises(ModelError, match="cannot integrate"):
            infer(lambda: inner(0, sample("prob", dist.Uniform(0.4, 0.6))).mean)()

    def test_explain_separates_the_prior_from_the_factors(self):
        model = infer(count_heads, samples=300)
        table = model.explain(7).table.set_index("value")
        assert table["probability"][8] == pytest.approx(model(7).prob(8))
        assert table["prior"][6] == pytest.approx(stats.binom.pmf(6, 14, 0.5), abs=0.06)
        assert table["require"][6] == -np.inf

    @pytest.mark.parametrize("method", ["importance", "mcmc"])
    def test_explain_bins_continuous_values(self, method):
        report = infer(observe_normal, samples=1600, method=method).explain(1.0)
        mass = report.table.loc[
            [interval.right <= 0.5 for interval in report.table["value"]], "probability"
        ].sum()
        assert mass == pytest.approx(0.5, abs=0.1)
        assert "A sampled estimate" in repr(report)

    def test_long_run_shows_progress(self, monkeypatch):
        terminal = io.StringIO()
        terminal.isatty = lambda: True
        monkeypatch.setattr("sys.stderr", terminal)
        monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
        fractions = []
        monkeypatch.setattr("tqdm.std.tqdm.update", lambda bar, fraction: fractions.append(fraction))
        infer(lambda: sum(sample(None, Choice([0, 1])) for _ in range(12)), samples=300)()
        assert (
            len(fractions) > 3 and fractions == sorted(fractions) and fractions[0] < 0.5 < fractions[-1] < 1
        )


class TestDiagnostics:
    @pytest.mark.slow
    def test_degenerate_weights_name_mcmc_which_succeeds(self):
        with pytest.raises(ModelError, match=r'degenerate.*method="mcmc"'):
            infer(observe_normal, samples=4000)(20.0)
        result = infer(observe_normal, samples=4000, method="mcmc")(20.0)
        assert_within_error(result.mean, 10, result.error * 0.5**0.5)
        with pytest.raises(ModelError, match="does not estimate log_evidence"):
            result.log_evidence  # noqa: B018

    @pytest.mark.parametrize(("method", "message"), [("importance", "None of the"), ("mcmc", "must start")])
    def test_condition_that_no_sample_meets_is_an_error(self, method, message):
        with pytest.raises(ModelError, match=message):
            infer(lambda: require(sample("x", dist.Normal(0, 1)) > 7) or 0, samples=100, method=method)()

    def test_chains_in_separate_modes_are_an_error(self):
        @infer(samples=1600, method="mcmc")
        def choose_mode():
            x, y = sample("x", dist.Normal(0, 1)), sample("y", dist.Normal(0, 1))
            sample("product", dist.Normal(x * y, 0.01), obs=2.0)
            return x > 0

        with pytest.raises(ModelError, match="chains disagree"):
            choose_mode()

    @pytest.mark.parametrize(
        "options",
        [
            {"samples": 0},
            {"samples": 1e4},
            {"samples": True},
            {"samples": 10**12},
            {"samples": 9, "seed": -1},
            {"samples": 9, "method": "smc"},
            {"method": "mcmc"},
        ],
    )
    def test_invalid_options_raise(self, options):
        with pytest.raises(ModelError, match=[*options][-1]):
            infer(**options)

    def test_limit_error_names_samples(self, monkeypatch):
        monkeypatch.setattr(limits, "paths", 100)
        with pytest.raises(LimitError, match="samples="):
            infer(lambda: tuple(sample(None, Choice([0, 1])) for _ in range(10)))()


class TestGradients:
    @pytest.mark.slow
    def test_gradient_flows_through_continuous_draws(self):
        model = infer(observe_normal, samples=2000)
        assert jax.jit(jax.grad(lambda mean: model(1.0, mean).mean))(0.3) == pytest.approx(0.5, abs=0.01)

    @pytest.mark.slow
    def test_gradient_of_finite_priors_converges_despite_a_hard_condition(self):
        def count_rare(prob):
            coin, die = flip(prob), sample("die", Choice(np.arange(10_000)))
            require(coin + flip(0.5) > 0)
            return coin * die / 5000

        # The mean is 0.9999 * 2p / (1 + p).
        gradient = jax.grad(lambda prob: infer(count_rare, samples=2000)(prob).mean)(0.25)
        assert gradient == pytest.approx(2 / 1.25**2, rel=0.06)

    @pytest.mark.parametrize(
        "respond",
        [
            lambda x, theta: require(x + theta > 0) or x,
            lambda x, theta: jnp.where(x > theta, 1.0, 0.0),
            lambda x, theta: jnp.floor(x * theta),
            lambda x, theta: 1.0 if x > theta else 0.0,
            lambda x, theta: 1.0 if math.exp(x) > theta else 0.0,
        ],
    )
    def test_parameter_dependent_discontinuity_raises(self, respond):
        model = infer(lambda theta: respond(sample("x", dist.Normal(0, 1)), theta), samples=100)
        with pytest.raises(ModelError, match="gradient may be wrong"):
            jax.grad(lambda theta: model(theta).mean)(0.3)

    @pytest.mark.parametrize(
        "query",
        [
            lambda theta: sample_normal(theta).cdf(0.0),
            lambda theta: sample_normal(0.0).cdf(theta),
            lambda theta: infer(observe_normal, samples=100)(theta).icdf(0.5),
            lambda theta: sample_normal(theta).expectation(lambda x: x > 0),
            lambda theta: sample_normal(theta).expectation(lambda x: 1.0 if x > 0 else 0.0),
            lambda theta: sample_normal(0.0).expectation(lambda x: jnp.maximum(x, theta) == x),
            lambda theta: sample_normal(0.0).marginal(lambda x: x > theta).mean,
            lambda theta: infer(lambda: sample("x", sample_normal(theta)) > 0)().mean,
            lambda theta: infer(lambda: 1.0 if sample("x", sample_normal(theta)) > 0 else 0.0)().mean,
            lambda theta: infer(lambda: require(sample("x", sample_normal(0.0)) > theta) or 0)().log_evidence,
            lambda theta: infer(lambda: sample("x", sample_normal(0.0)) > theta, samples=50)().mean,
        ],
    )
    def test_discontinuity_in_query_or_caller_raises(self, query):
        with pytest.raises(ModelError, match="gradient may be wrong"):
            jax.grad(query)(0.3)

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("query", "expected"),
        [
            (lambda theta: sample_normal(theta).expectation(lambda x: x**2), 0.6),
            (lambda theta: infer(lambda: sample("x", sample_normal(theta)) ** 2)().mean, 0.6),
            (lambda theta: sample_normal(0.0).expectation(lambda x: theta * (x > 0)), 0.5),
        ],
    )
    def test_smooth_query_or_caller_is_accepted(self, query, expected):
        assert jax.grad(query)(0.3) == pytest.approx(expected, abs=0.15)

    @pytest.mark.slow
    def test_fixed_condition_and_traced_scale_are_accepted(self):
        @infer(samples=2000)
        def observe_scale(rate):
            require(sample("x", dist.Normal(0, 1)) > 0)
            scale = sample("scale", dist.Exponential(rate))
            sample("y", dist.Normal(0, scale + 1), obs=0.0)
            return scale

        def compute_mean(rate):
            return stats.expon.expect(lambda s: s / (s + 1), scale=1 / rate) / stats.expon.expect(
                lambda s: 1 / (s + 1), scale=1 / rate
            )

        expected = (compute_mean(2.001) - compute_mean(1.999)) / 0.002
        assert jax.grad(lambda rate: observe_scale(rate).mean)(2.0) == pytest.approx(expected, rel=0.12)

    @pytest.mark.parametrize(
        ("model", "message"),
        [
            (infer(observe_normal, samples=100, method="mcmc"), "concrete weights"),
            (infer(lambda rate: sample("count", dist.Poisson(rate)), samples=100), "no derivative"),
        ],
    )
    def test_unsupported_traced_models_raise(self, model, message):
        with pytest.raises(ModelError, match=message):
            jax.jit(lambda number: model(number).mean)(1.0)

    @pytest.mark.slow
    def test_degenerate_weights_are_nan_under_jit(self):
        compute_mean = jax.jit(lambda observation: infer(observe_normal, samples=500)(observation).mean)
        assert np.isfinite(compute_mean(1.0)) and np.isnan(compute_mean(20.0))


class TestLargeModels:
    @pytest.mark.slow
    def test_tug_of_war_with_python_branches(self):
        @infer(samples=1500)
        def infer_strength():
            get_strength = functools.cache(lambda player: max(sample(None, dist.Normal(1, 1)), 0.01))

            def sample_force(team):
                return sum(
                    get_strength(player) / 2 if flip(1 / 3) else get_strength(player) for player in team
                )

            require(sample_force("ab") > sample_force("cd"))
            require(sample_force("ad") > sample_force("ce"))
            return get_strength("a")

        result = infer_strength()
        # The expected value is from rejection sampling with 4,000,000 proposals.
        assert_within_error(result.mean, 1.695, result.error * result.variance**0.5)

    def test_sentences_of_unbounded_length(self):
        def sample_words():
            word = sample(None, Choice(["chef", "soup", "stop"]))
            return [] if word == "stop" else [word, *sample_words()]

        @infer(samples=2000)
        def is_short():
            words = sample_words()
            require(words[:2] == ["chef", "soup"])
            return len(words) < 4

        result = is_short()
        assert_within_error(result.prob(True), 5 / 9, result.error)

    def test_loop_whose_length_depends_on_a_continuous_draw(self):
        @infer(samples=400)
        def infer_rate():
            rate, failure_count = sample("rate", dist.Uniform(0, 1)), 0
            while not flip(rate):
                failure_count += 1
            require(failure_count < 4)
            return rate

        result = infer_rate()
        assert_within_error(result.mean, 7 / 12, result.error * result.variance**0.5)


def test_error_does_not_depend_on_the_offset_of_the_values():
    model = infer(lambda offset: offset + sum(sample(None, dist.Normal(0, 1)) for _ in range(2)), samples=500)
    assert model(1e8).error == pytest.approx(float(model(0.0).error), rel=1e-3)


@pytest.mark.slow
def test_independent_draws_follow_the_sample_weights():
    draws = infer(observe_normal, samples=20_000)(2.0).sample(jax.random.key(0), (20_000,))
    assert (draws.mean(), draws.var()) == pytest.approx((1.0, 0.5), abs=0.03)
