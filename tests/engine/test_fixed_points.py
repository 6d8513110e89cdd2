"""`find_fixed_point` against closed forms and unrolled iterations."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, ModelError, find_fixed_point, infer, optimize, require
from gricean.inference.options import Tuning, use_tuning
from gricean.models import rsa
from numpyro import factor, sample


def find_square_root(square):
    return find_fixed_point(lambda x: (x + square / x) / 2, 1)


@infer
def advance_weather(belief, persistence):
    """The order of the values differs from step to step, and the initial belief lacks some."""
    today = sample("today", belief)
    following = {"sun": "cloud", "cloud": "rain", "rain": "sun"}[today]
    stay = persistence if today == "sun" else 0.5
    return sample("tomorrow", Choice([following, today], [1 - stay, stay]))


def compute_sun_probability(persistence):
    return find_fixed_point(lambda belief: advance_weather(belief, persistence), Choice(["rain"])).prob("sun")


@pytest.mark.slow
@pytest.mark.parametrize("python_steps", [2, 1000], ids=["compiled", "python"])
def test_direct_call_stops_when_half_of_the_steps_were_small(python_steps):
    with use_tuning(Tuning(max_python_steps=python_steps)):
        result = find_fixed_point(
            lambda s: {"x": s["x"] / 2, "n": jnp.minimum(s["n"] + 1, 7)}, {"x": 1.0, "n": 0}, 2**-20
        )
        assert compute_sun_probability(0.75) == pytest.approx(0.5, abs=1e-7)
    assert result == {"x": 2**-38, "n": 7}


def find_traced_fixed_point(step, initial):
    return jax.jit(lambda state: find_fixed_point(step, state))(initial)


@pytest.fixture(params=[find_fixed_point, find_traced_fixed_point])
def find_limit(request):
    return request.param


def leave_saddle(state):
    """In both coordinates, the decay of their sum hides the growth of their difference."""
    total, difference = state[0] + state[1], state[0] - state[1]
    return (total / 2 + np.array([1, -1]) * (difference + 0.01 * difference * (1 - difference))) / 2


def leave_spiral(state):
    """The state rotates outwards until its norm reaches 1, and then jumps to a constant."""
    rotated = np.array([[0.8, -1.6], [0.4, 0.8]]) @ state
    return jnp.where(state @ state < 1, rotated, 5.0)


@pytest.mark.parametrize(
    ("step", "initial", "expected"),
    [
        (lambda x: 2 * x * (1 - x), 1e-9, 0.5),
        (lambda x: x + 0.001 * x * (1 - x), 1e-100, 1),
        (lambda x: x + (x - 0.5) * x * (1 - x), 0.5 - 1e-12, 0),
        (lambda s: (s[0] / 2, 1.5 * s[1] * (1 - s[1])), (1.0, 1e-200), (0, 1 / 3)),
        (leave_saddle, np.array([0.5 + 1e-12, 0.5]), [0.5, -0.5]),
        (leave_spiral, np.array([1e-12, 0]), [5, 5]),
    ],
)
def test_iteration_leaves_an_unstable_fixed_point(find_limit, step, initial, expected):
    np.testing.assert_allclose(find_limit(step, initial), expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("initial_logit", [-25.0, -2000.0])
def test_tiny_probability_may_grow(find_limit, initial_logit):
    def step(belief):
        return Choice(["common", "rare"], logits=belief.logits + np.array([0, 0.5]))

    limit = find_limit(step, Choice(["common", "rare"], logits=[0, initial_logit]))
    assert limit.prob("rare") == pytest.approx(1, abs=1e-8)


@pytest.mark.parametrize("distance", [1, 1e-3, 1e-6])
def test_slow_contraction_ends_within_tolerance(find_limit, distance):
    limit = find_limit(lambda x: np.array([0.5, 0.9999]) * x, np.array([1, distance]))
    assert abs(limit).max() <= 1e-8


@pytest.mark.slow
@pytest.mark.parametrize("initial", [0.0, 1.0])
def test_gradient_of_a_slow_contraction(initial):
    gradient = jax.grad(lambda limit: find_fixed_point(lambda x: 0.999 * x + 0.001 * limit, initial))(1.0)
    assert gradient == pytest.approx(1, abs=2e-8)


def test_convergence_like_the_inverse_step_count_ends_early():
    """The state after n steps is 1 / (n + 1), and the first change below 1e-8 is that of step 10,000."""
    assert find_fixed_point(lambda x: x / (1 + x), 1.0) == pytest.approx(1e-4, rel=1e-3)


@pytest.mark.slow
def test_gradient_under_a_power_law_is_that_of_the_returned_state():
    def step(belief, alpha):
        log_odds = belief.logits[1] - belief.logits[0]
        return Choice([0, 1], logits=jnp.array([jnp.logaddexp(-alpha * log_odds, 0), 0]))

    def compute_probability(alpha):
        return find_fixed_point(lambda belief: step(belief, alpha), Choice([0, 1])).prob(1)

    # The odds of 0 follow u -> u^alpha + 1, so at alpha = 1 they are n + 1 after n steps.
    value, gradient = jax.value_and_grad(compute_probability)(1.0)
    odds = np.arange(1, round(1 / float(value)) - 1)
    assert gradient == pytest.approx(-(odds @ np.log(odds)) * float(value) ** 2, rel=1e-6)


def test_step_may_be_undefined_at_the_limit(find_limit):
    def take_secant_step(state):
        old, new, square = state
        return new, new - (new**2 - square) * jnp.divide(new - old, new**2 - old**2), square

    assert find_limit(take_secant_step, (1.0, 2.0, 2.0))[1] == pytest.approx(2**0.5, abs=1e-12)


def test_long_iteration_is_compiled():
    calls = []
    result = find_fixed_point(lambda x: calls.append(x) or 0.999 * x + 1, np.zeros(2))
    assert result == pytest.approx([1000, 1000], abs=1e-4)
    assert len(calls) < 100


def test_step_may_be_untraceable_and_change_its_argument():
    def step(state):
        state[0] = 0.9 * state[0] + math.sqrt(4.0 if state[0] >= 0 else 0.0)
        return state

    initial = np.zeros(1)
    assert find_fixed_point(step, initial) == pytest.approx([20])
    assert initial[0] == 0


def test_support_may_grow_without_bound_in_a_direct_call():
    @infer
    def advance(belief):
        length = sample("length", belief)
        return sample("next", Choice([0, length + 1], [0.9, 0.1]))

    assert find_fixed_point(advance, Choice([0])).mean == pytest.approx(1 / 9)


def test_infinite_entries_are_not_divergence():
    edges = np.array([[0, 1, np.inf], [np.inf, 0, 2], [np.inf, np.inf, 0]])
    distances = find_fixed_point(lambda old: (old[:, None] + edges).min(0), np.array([np.inf, 0, np.inf]))
    assert distances.tolist() == [np.inf, 0, 2]


def test_tolerance_below_rounding_errors_is_reached(single_precision):
    assert find_fixed_point(jnp.cos, jnp.float32(1.0)) == pytest.approx(0.7390851, abs=1e-5)


@pytest.mark.parametrize(
    ("step", "initial", "message"),
    [
        (lambda x: 1 - x, 0.0, "cycles with period 2"),
        (lambda x: 3.5 * x * (1 - x), 0.3, "cycles with period 4"),
        (lambda x: (x + 1) % 50, 0, "cycles with period 50"),
        (lambda c: c.marginal(lambda n: (n + 1) % 3), Choice([0]), "cycles with period 3"),
        (lambda x: x + 1, 0.0, "did not converge in max_steps=5,000: the last step changed the state by 1"),
        (lambda x: -0.9999 * x, 1.0, "did not converge"),
        (lambda x: 2 * x, 1.0, "diverges: step 1,024"),
        (lambda x: x * np.nan, 1.0, "diverges"),
        (lambda x: None, 1.0, "structure"),
        (lambda x: "text", 1.0, "mapped 1.0 to 'text'"),
        (lambda x: np.zeros(3), np.zeros(2), "one shape"),
    ],
)
def test_failure_is_an_error_that_names_its_kind(step, initial, message):
    with pytest.raises(ModelError, match=message), np.errstate(over="ignore"):
        find_fixed_point(step, initial, max_steps=5000)


@pytest.mark.parametrize("options", [{"tolerance": -1}, {"tolerance": np.nan}, {"max_steps": 0.5}])
def test_invalid_option_is_rejected(options):
    with pytest.raises(ModelError, match=f"{next(iter(options))} must be"):
        find_fixed_point(abs, 1.0, **options)


@pytest.mark.slow
def test_failure_under_a_transformation_is_nan_in_its_own_row():
    def compute_limit(rate):
        return find_fixed_point(lambda x: rate * x + 1, 0.0, max_steps=2000)

    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(compute_limit)))(jnp.array([0.5, -1, 1, 2]))
    np.testing.assert_allclose(values, [2, np.nan, np.nan, np.nan], rtol=1e-7)
    np.testing.assert_allclose(gradients, [4, np.nan, np.nan, np.nan], rtol=1e-7)


@pytest.mark.slow
def test_derivatives_equal_those_of_the_unrolled_iteration():
    """A continuum of fixed points, so that the limit depends on the whole trajectory."""

    def step(state, rate):
        return state[0] + jnp.sin(state[0] * state[1]), rate * state[1]

    def compute_limit(inputs):
        return find_fixed_point(lambda state: step(state, inputs[2]), (inputs[0], inputs[1]), 1e-13)[0]

    def unroll(inputs):
        return jax.lax.fori_loop(0, 300, lambda _, state: step(state, inputs[2]), (inputs[0], inputs[1]))[0]

    inputs = jnp.array([0.3, 0.4, 0.8])
    np.testing.assert_allclose(jax.grad(compute_limit)(inputs), jax.grad(unroll)(inputs), rtol=1e-9)
    np.testing.assert_allclose(jax.hessian(compute_limit)(inputs), jax.hessian(unroll)(inputs), rtol=1e-9)


def test_gradient_converges_when_initial_is_the_fixed_point():
    gradient = jax.grad(lambda offset: find_fixed_point(lambda x: 0.9 * x + offset, 0.0))(0.0)
    assert gradient == pytest.approx(10)


@pytest.mark.slow
def test_step_may_capture_traced_integers_and_keys():
    def compute_limit(offsets, index, key):
        return find_fixed_point(lambda x: x / 2 + offsets[index] * jax.random.rademacher(key, ()) ** 2, 0.0)

    assert jax.jit(jax.grad(compute_limit))(jnp.ones(2), 1, jax.random.key(0)) == pytest.approx([0, 2])


@pytest.mark.slow
def test_gradient_program_does_not_grow_with_max_steps():
    def measure_program(max_steps):
        def compute_limit(rate):
            return find_fixed_point(lambda x: rate * x + 1, jnp.zeros(100), max_steps=max_steps).sum()

        return jax.jit(jax.grad(compute_limit)).lower(0.5).compile().memory_analysis().temp_size_in_bytes

    assert measure_program(10**9) == measure_program(100)


@pytest.mark.slow
def test_step_may_call_models_under_jit_and_grad():
    value, gradient = jax.jit(jax.value_and_grad(compute_sun_probability))(0.75)
    # The probability is 1 / (5 - 4 p).
    assert (value, gradient) == pytest.approx((0.5, 1.0), abs=1e-6)


@pytest.mark.slow
def test_fixed_point_inside_a_model(pick):
    @infer
    def model(scale):
        square = pick("square", [0.0, 4.0, 9.0, -1.0])
        require(square > 0)
        factor("root", jnp.log(find_square_root(scale * square)))
        return find_square_root(square)

    assert model(1.0).mean == pytest.approx(13 / 5)
    assert jax.grad(lambda scale: model(scale).log_evidence)(2.0) == pytest.approx(0.25)


def test_step_may_call_models_inside_a_model(pick):
    @infer
    def model():
        persistence = pick("persistence", [0.0, 0.75])
        factor("sun", jnp.log(compute_sun_probability(persistence)))
        return persistence

    assert model().prob(0.75) == pytest.approx(0.5 / 0.7)


def test_failure_inside_a_model_is_an_error(pick):
    def model():
        rate = pick("rate", [0.5, -1.0])
        return find_fixed_point(lambda x: rate * x + 1, 0.0, max_steps=500)

    with pytest.raises(ModelError, match="cycles with period 2"):
        infer(model)()


def test_fixed_point_of_a_continuous_site():
    mean = infer(lambda: find_square_root(sample("square", dist.Uniform(1, 4))))().mean
    assert mean == pytest.approx(14 / 9, abs=1e-5)


@pytest.mark.slow
def test_parameter_of_a_fixed_point_is_estimated():
    def analysis():
        persistence = sample("persistence", dist.Uniform(0, 1))
        belief = find_fixed_point(lambda old: advance_weather(old, persistence), Choice(["rain"]))
        sample("weather", belief, obs=["sun", "sun", "rain", "cloud"])

    estimate = optimize(analysis, starts=1, progress=False)
    assert estimate.params["persistence"] == pytest.approx(0.75, abs=1e-3)


def iterate_rsa(meaning, prior, costs, alpha):
    """Return the listener at depth 3,000, computed with probabilities. Rows are utterances."""
    weights = meaning * prior
    for _ in range(3000):
        scores = (weights / weights.sum(1, keepdims=True) * np.exp(-costs)[:, None]) ** alpha
        weights = scores / scores.sum(0) * prior
    return weights / weights.sum(1, keepdims=True)


@pytest.mark.parametrize("alpha", [0.6, 0.97, 2.5])
def test_listener_at_infinite_depth_equals_the_limit(kind, alpha):
    generator = np.random.default_rng(0)
    meaning = np.triu(generator.uniform(0.2, 1, (3, 4)))
    prior, costs = generator.uniform(0.2, 1, 4), generator.uniform(0, 1, 3)
    game = rsa.Game(
        Choice(kind(range(4)), prior), kind(range(3)), lambda u, s: meaning[u, s], alpha, lambda u: costs[u]
    )
    listeners = rsa.listener.over({"utterance": [0, 1, 2]}, game=game, depth=math.inf)
    actual = np.transpose([listeners.prob(state) for state in range(4)])
    np.testing.assert_allclose(actual, iterate_rsa(meaning, prior, costs, alpha), atol=1e-6)


@pytest.mark.slow
def test_gradient_of_the_listener_at_infinite_depth():
    """Without a cost, the literal listener is already the fixed point. One word and one state are unused."""
    extensions = {"left": "ab", "right": "bc", "never": ""}
    game = rsa.Game(
        Choice(list("abcd")), list(extensions), lambda word, state: state in extensions[word], 0.5
    )

    def compute_probability(cost):
        costly_game = replace(game, cost=lambda word: cost * (word == "left"))
        return rsa.listener("left", costly_game, math.inf).prob("b")

    meaning, costs = np.array([[1, 1, 0], [0, 1, 1]]), np.array([1e-5, 0])
    upper, lower = (iterate_rsa(meaning, 1, sign * costs, 0.5)[0, 1] for sign in (1, -1))
    value, gradient = jax.jit(jax.value_and_grad(compute_probability))(0.0)
    assert (value, gradient) == pytest.approx((1 / 3, (upper - lower) / 2e-5), abs=1e-6)


def test_infinite_depth_with_numeric_states_and_an_utterance_that_is_never_true():
    game = rsa.Game(Choice([1, 2]), [1, 2, 3], lambda minimum, count: count >= minimum, 0.5)
    expected = iterate_rsa(np.array([[1, 1], [0, 1]]), 1, np.zeros(2), 0.5)[0, 0]
    assert rsa.listener(1, game, math.inf).prob(1) == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_infinite_depth_with_a_vectorized_rationality():
    meaning = np.array([[1, 1, 0.5], [0, 1, 1]])
    game = rsa.Game(Choice([0, 1, 2]), [0, 1], lambda utterance, state: meaning[utterance, state])
    alphas = np.array([0.5, 0.8])
    listener = infer(lambda alpha: sample("state", rsa.listener(0, replace(game, alpha=alpha), math.inf)))
    expected = [iterate_rsa(meaning, 1, np.zeros(2), alpha)[0, 0] for alpha in alphas]
    np.testing.assert_allclose(listener.over({"alpha": alphas}).prob(0), expected, atol=1e-6)
