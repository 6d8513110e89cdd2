"""Cost scales with the number of distinct states. Expected values come from dynamic programming."""

import tracemalloc
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, LimitError, ModelError, infer, limits, require
from numpyro import factor, sample
from quick_jit import quick_jit
from scipy.special import expit
from scipy.stats import binom, multinomial


@pytest.mark.parametrize("by_hand", [False, True])
def test_beliefs_that_differ_by_rounding_share_cache_entry(kind, by_hand):
    calls = []

    @infer
    def posterior(belief, seen):
        bias = sample("bias", belief)
        sample("seen", dist.Bernoulli(bias), obs=seen)
        return bias

    def updated(belief, seen):
        result = posterior(belief, seen)
        return Choice(kind([0.7, 0.3]), np.asarray(result.probs)) if by_hand else result

    @infer
    def certainty(belief, left):
        calls.append(left)
        if left == 0:
            return max(belief.probs)
        return certainty(
            updated(belief, sample("seen", Choice([0, 1], [1 - belief.mean, belief.mean]))), left - 1
        ).mean

    heads = np.arange(15)
    expected = np.maximum(binom.pmf(heads, 14, 0.7), binom.pmf(heads, 14, 0.3)).sum() / 2
    assert certainty(Choice(kind([0.7, 0.3])), 14).mean == pytest.approx(expected, abs=1e-10)
    assert len(calls) < 500


def test_distinguishable_results_have_separate_cache_entries():
    @infer
    def kept(options, allowed, bonus=0.0):
        x = sample("x", Choice(options))
        require(x in allowed)
        factor("bonus", bonus)
        return x

    @infer
    def described(choice):
        return repr(choice.values), float(choice.log_evidence), len(choice.with_lapse(0.1).values)

    variants = [([1, 2], [1, 2]), ([2, 1], [1, 2]), ([1.0, 2.0], [1, 2]), ([1, 2], [1, 2], 1.0)]
    variants += [([1, 2, 3], [1, 2], np.log(1.5))]
    descriptions = infer(lambda: sample("told", described(kept(*variants[sample("v", Choice(range(5)))]))))()
    assert len(descriptions.values) == 5


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_transition_table_takes_one_execution_per_step(wrap):
    table, calls = (np.arange(200)[:, None] * [1, 3, 7] + [1, 0, 2]) % 200, []

    @infer
    def value(state, left, discount):
        calls.append(left)
        if left == 0:
            return 0.0
        after = jnp.asarray(table)[state, sample("move", Choice(np.arange(3)))]
        return (after % 5 == 0) + discount * value(after, left - 1, discount).mean

    start = infer(lambda discount: value(sample("start", Choice(np.arange(200))), 30, discount).mean)
    expected = np.zeros(200)
    for _ in range(30):
        expected = (table % 5 == 0).mean(1) + 0.9 * expected[table].mean(1)
    assert wrap(lambda discount: start(discount).mean)(0.9) == pytest.approx(expected.mean(), abs=1e-10)
    assert len(calls) == 31


def test_computed_argument_is_correlated_with_its_source_sites():
    @infer
    def inner(total, first, python):
        x = sample("x", Choice(np.arange(3)))
        require(x < [1, 2, 3][total] if python else x <= total)
        return x + first()

    @infer
    def outer(python):
        a, b = sample("a", Choice(np.arange(4))), sample("b", Choice(np.arange(5), np.arange(1, 6)))
        return sample("y", inner((a + b) % 3, lambda: a, python))

    expected = sum((b + 1) / 60 * (a + (a + b) % 3 / 2) for a in range(4) for b in range(5))
    assert [outer(False).mean, outer(True).mean] == pytest.approx([expected] * 2, abs=1e-12)


def test_cache_key_distinguishes_two_sites_from_one_repeated_site():
    @infer
    def agree(x, y, weights):
        return sample("noise", weights) + (x == y)

    @infer
    def compared():
        a, b = sample("a", Choice(np.arange(3))), sample("b", Choice(np.arange(3)))
        leaning = Choice(np.arange(2), jnp.array([1, a]))
        means = [
            agree(x, y, w).mean for w in (Choice([0]), leaning) for x, y in [(a, a), (a, b), (b, a), (b, b)]
        ]
        return jnp.array(means) * (a + 1)

    lean = np.arange(3) / np.arange(1, 4) @ np.arange(1, 4) / 3
    assert compared().mean == pytest.approx(np.add.outer([0, lean], [2, 2 / 3, 2 / 3, 2]).ravel(), abs=1e-12)


def test_depth_is_linear_with_two_recursive_calls():
    states, calls = np.arange(3), []

    @infer
    def deeper(x, depth):
        calls.append(depth)
        y = sample("y", Choice(states))
        if depth:
            sample("first", deeper(y, depth - 1), obs=x)
            sample("second", deeper(sample("z", Choice(states)), depth - 1), obs=y)
        factor("near", -abs(x - y))
        return y

    near = np.exp(-abs(states[:, None] - states))
    expected = near / near.sum(1, keepdims=True)
    for _ in range(40):
        expected = expected.T * expected.sum(0) * near
        expected /= expected.sum(1, keepdims=True)
    assert deeper(0, 40).probs == pytest.approx(expected[0], abs=1e-10)
    assert len(calls) == 41


def coins(p=0.3, shape=(40,)):
    return sample("coins", dist.Bernoulli(p).expand(shape))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ask", "value", "probability"),
    [
        (lambda: coins()[7], 1, 0.3),
        (lambda: coins()[-1] + coins_again(), 2, 0.15),
        (lambda: coins().sum(), 12, binom.pmf(12, 40, 0.3)),
        (lambda: (coins() == 0)[10:].sum(), 20, binom.pmf(20, 30, 0.7)),
        (lambda: (0.1 * coins()).sum() > 1.25, True, binom.sf(12, 40, 0.3)),
        (lambda: coins() @ np.repeat([1, 0], 20), 6, binom.pmf(6, 20, 0.3)),
        (lambda: coins(shape=(5, 8))[sample("word", Choice(np.arange(5))), 2], 1, 0.3),
        (lambda: (flips := coins())[1 if flips[0] else 0] + flips[2:].sum(), 0, 0.91 * 0.7**38),
        (lambda: next(i for i, coin in enumerate(coins(shape=(4, 4))[1]) if coin or i == 3), 2, 0.147),
        (lambda: coins() @ np.resize([0.5, -1.3], 40) > 9.9, True, 0.21**20),
        (lambda: coins(shape=(5, 8)).any(1).all(), True, (1 - 0.7**8) ** 5),
        (
            lambda: sample("first", Choice([0, 1])) + ("many" if coins().sum() > 12 else "few").count("m"),
            2,
            binom.sf(12, 40, 0.3) / 2,
        ),
    ],
)
def test_large_bernoulli_vector_is_evaluated_lazily(ask, value, probability):
    assert infer(ask)().prob(value) == pytest.approx(probability, abs=1e-12)


def coins_again():
    return sample("another", Choice([0, 1]))


@pytest.mark.slow
def test_element_stays_correlated_with_its_sum():
    @infer
    def first(p):
        flips = coins(p, (20,))
        require(flips.sum() == 15)
        return flips[0]

    assert first(0.3).prob(1) == pytest.approx(0.75, abs=1e-12)
    assert quick_jit(jax.grad(lambda p: first(p).log_evidence))(0.3) == pytest.approx(15 / 0.3 - 5 / 0.7)


def test_sum_with_too_many_values_raises():
    with pytest.raises(LimitError, match=r"A total of 40 choices.*whole numbers as weights"):
        infer(lambda: coins() @ np.random.default_rng(0).normal(size=40))()


def test_running_sum_propagates_deferred_index_errors():
    table = jnp.arange(2)
    with pytest.raises(ModelError, match="out of range"):
        infer(lambda: sum(table[sample(f"i {i}", Choice(np.arange(3)))] for i in range(8)))()


TRANSITIONS = np.random.default_rng(0).integers(30, size=(30, 3))


@infer
def walk(start, steps, lean):
    """Its factors depend on the state before a move, the state after it, and both."""
    here = start
    for t in range(steps):
        move = sample(f"move {t}", Choice(np.arange(3), jnp.array([1, 2, 1 + here % 2])))
        before, here = here, jnp.asarray(TRANSITIONS)[here, move]
        factor(f"step {t}", lean * (here > before) - 0.1 * (here % 3))
    return here


def walked(steps, lean):
    """Return the weight of each final state, for each initial state."""
    here, step = np.arange(30)[:, None], np.zeros((30, 30))
    odds = np.where(np.arange(3) == 2, 1 + here % 2, [1, 2, 0]) / (4 + here % 2)
    np.add.at(step, (here, TRANSITIONS), odds * np.exp(lean * (here < TRANSITIONS) - 0.1 * (TRANSITIONS % 3)))
    return np.linalg.matrix_power(step, steps)


@pytest.mark.slow
def test_transition_table_in_loop_matches_matrix_power():
    end_weights, cells = walked(40, 0.5), np.arange(30)
    assert walk(4, 40, 0.5).prob(cells) == pytest.approx(end_weights[4] / end_weights[4].sum(), abs=1e-12)
    assert walk.over({"start": cells}, steps=40, lean=0.5).log_evidence == pytest.approx(
        np.log(end_weights.sum(1))
    )
    called = infer(lambda: walk(sample("start", Choice(cells)), 40, 0.5).mean)
    assert called().mean == pytest.approx(np.mean(end_weights @ cells / end_weights.sum(1)), abs=1e-10)
    finite_difference = np.log(walked(6, 0.500001)[4].sum() / walked(6, 0.499999)[4].sum()) / 2e-6
    assert quick_jit(jax.grad(lambda lean: walk(4, 6, lean).log_evidence))(0.5) == pytest.approx(
        finite_difference
    )


def test_loop_computes_state_and_counter_jointly():
    walls = np.arange(30) % 4 == 0

    @infer
    def bumps():
        here, count = 5, 0
        for t in range(18):
            ahead = jnp.asarray(TRANSITIONS)[here, sample(f"move {t}", Choice(np.arange(3)))]
            blocked = jnp.asarray(walls)[ahead]
            here, count = jnp.where(blocked, here, ahead), count + blocked
        return count

    expected = np.zeros(30)
    for _ in range(18):
        expected = np.where(walls[TRANSITIONS], 1 + expected[:, None], expected[TRANSITIONS]).mean(1)
    assert bumps().mean == pytest.approx(expected[5], abs=1e-10)


def test_loop_over_many_states_avoids_quadratic_arrays():
    table = (np.arange(20_000)[:, None] * [7, 11] + [1, 2]) % 20_000

    @infer
    def low():
        lookup, here = jnp.asarray(table), sample("start", Choice(np.arange(20_000), np.arange(20_000)))
        for t in range(30):
            here = lookup[here, sample(f"move {t}", Choice(np.arange(2)))]
        return here < 5000

    value = np.arange(20_000) < 5000
    for _ in range(30):
        value = value[table].mean(1)
    assert low().prob(True) == pytest.approx(np.average(value, weights=np.arange(20_000)), abs=1e-12)


def test_out_of_range_index_into_lazy_vector_raises():
    with pytest.raises((ModelError, IndexError)):
        infer(lambda: coins()[sample("place", Choice(np.array([39, 40])))])()


def test_best_splits_probability_between_ties(kind):
    assert Choice.best(kind([1, 2, 3]), [0.3, 0.1 + 0.2, 0.3 - 1e-9]).probs.tolist() == [0.5, 0.5, 0]
    assert Choice.best(kind([1, 2, 3]), [0, 0.1 + 0.2 - 0.3, -1e9]).probs.tolist() == [0.5, 0.5, 0]
    assert Choice.best(kind([1, 2, 3]), lambda x: abs(x - 2)).probs.tolist() == [0.5, 0, 0.5]
    assert Choice.best(kind([1, 2]), np.array([[0, 1], [-np.inf, -np.inf]])).probs.tolist() == [
        [0, 1],
        [0.5, 0.5],
    ]
    with pytest.raises(ModelError, match="NaN"):
        Choice.best(kind([1, 2]), lambda x: x * np.nan)


@pytest.mark.parametrize("utility", [[1, 1, 1], lambda _: 1.0])
def test_best_counts_duplicate_value_once(kind, utility):
    assert Choice.best(kind([0, 0, 2]), utility).probs.tolist() == [0.5, 0.5]
    model = infer(lambda: sample("best", Choice.best([sample("first", Choice(kind([0, 1]))), 0, 2], utility)))
    assert model().prob(2) == pytest.approx((1 / 2 + 1 / 3) / 2)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_maximizing_planner_matches_dynamic_programming(kind, wrap):
    rewards = np.random.default_rng(0).normal(size=7)

    @infer
    def value(place, left, scale):
        def worth(move):
            after = (place + move) % 7
            return scale * jnp.asarray(rewards)[after] + (
                value(after, left - 1, scale).mean if left > 1 else 0
            )

        return worth(sample("move", Choice.best(kind([-1, 0, 2]), worth)))

    @cache
    def by_hand(place, left):
        places = [(place + move) % 7 for move in (-1, 0, 2)]
        return left and max(2 * rewards[x] + by_hand(x, left - 1) for x in places)

    assert wrap(lambda scale: value(0, 6, scale).mean)(2.0) == pytest.approx(by_hand(0, 6), abs=1e-10)


@pytest.mark.slow
def test_the_best_option_for_a_continuous_state():
    @infer
    def chosen(bias):
        x = sample("x", dist.Uniform(0, 1))
        return sample("option", Choice.best(["sure", "risky"], [bias, 2 * x]))

    assert chosen(0.5).prob("sure") == pytest.approx(0.25, abs=1e-5)
    assert quick_jit(jax.grad(lambda bias: chosen(bias).prob("sure")))(0.5) == pytest.approx(0.5, abs=1e-5)


@pytest.mark.slow
def test_long_chain_compiles_to_few_operations():
    seen = np.random.default_rng(0).integers(2, size=1100)

    @infer
    def chain(stay):
        state = sample("start", dist.Bernoulli(0.5))
        for t, signal in enumerate(seen):
            state = sample(f"state {t}", dist.Bernoulli(jnp.where(state == 1, stay, 1 - stay)))
            sample(f"seen {t}", dist.Bernoulli(jnp.where(state == 1, 0.8, 0.2)), obs=signal)
        return state

    belief, total = np.array([0.5, 0.5]), 0.0
    for signal in seen:
        belief = belief @ [[0.9, 0.1], [0.1, 0.9]] * np.where(np.arange(2) == signal, 0.8, 0.2)
        total, belief = total + np.log(belief.sum()), belief / belief.sum()
    lowered = quick_jit(lambda stay: chain(stay).log_evidence).lower(0.9)
    assert lowered.as_text().count("stablehlo.exponential") < 60
    assert lowered.compile()(0.9) == pytest.approx(total, abs=1e-8)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_values_computed_from_rows_and_sites_take_one_execution(wrap):
    calls, starts = [], np.array([0.5, 2.0, 0.5, 3.0])

    @infer
    def moved(start, step):
        calls.append(start)
        return {
            "end": abs(start + step * sample("move", Choice(np.array([-4, -1, 0]), [1, 2, 5]))),
            "kind": "walk",
        }

    def compute_summaries(step):
        result = moved.over({"start": starts}, step=step).marginal("end")
        return result.mean, result.prob(np.array([0.5, 2.0, 3.5, 2.5]))

    means, probs = wrap(compute_summaries)(1.0)
    assert means == pytest.approx(abs(starts[:, None] + [-4, -1, 0]) @ [1, 2, 5] / 8, abs=1e-12)
    assert probs == pytest.approx(np.array([7, 6, 1, 0]) / 8, abs=1e-12)
    assert len(calls) == 1


@pytest.mark.slow
def test_many_contexts_take_little_memory():
    @infer
    def picked(context):
        option = sample("option", Choice([f"a{context}", f"b{context}", f"c{context}"]))
        require(option[0] != "c")
        return option

    result = picked.over({"context": [f"{i}" for i in range(3000)]})
    tracemalloc.start()
    batch_with_lapse = result.with_lapse(0.3)
    frame, text = batch_with_lapse.to_frame(), repr(batch_with_lapse)
    log_probs = batch_with_lapse.log_prob(np.array([f"c{i}" for i in range(3000)]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000 * 9000 * 4 / 2
    assert np.exp(log_probs) == pytest.approx(0.1) and len(frame) == 9000 and "3,000 rows" in text


def test_exponential_call_growth_raises_early():
    calls = []

    @infer
    def play(history, left):
        calls.append(left)
        if left == 0:
            return sum(history) % 3
        return play((*history, sample("move", Choice([0, 1]))), left - 1).mean

    with pytest.raises(LimitError, match=r"'history' of play\(\) keeps changing.*about"):
        play((), 40)
    assert len(calls) < 20_000


def test_argument_that_accumulates_axes_is_named_in_error(monkeypatch):
    @infer
    def saved(left, wealth):
        return saved(left - 1, 1.1 * wealth + sample("gain", Choice(np.arange(3)))).mean if left else wealth

    monkeypatch.setattr(limits, "elements", 10_000)
    with pytest.raises(LimitError, match=r"'wealth' of saved\(\) keeps changing"):
        saved(30, 0.0)


@pytest.mark.slow
def test_polynomial_call_growth_raises_only_above_limit():
    @infer
    def pulls(counts, left):
        if left == 0:
            return max(counts)
        arm = sample("arm", Choice(range(3)))
        return pulls(tuple(n + (i == arm) for i, n in enumerate(counts)), left - 1).mean

    splits = [(a, b, 26 - a - b) for a in range(27) for b in range(27 - a)]
    assert pulls((0, 0, 0), 26).mean == pytest.approx(
        multinomial(26, [1 / 3] * 3).pmf(splits) @ np.max(splits, 1)
    )
    with pytest.raises(LimitError, match=r"'counts' of pulls\(\) keeps changing"):
        pulls((0, 0, 0), 2000)


def test_nan_in_unreachable_state_is_ignored():
    table, gains = jnp.array([[1, 0], [2, 0], [0, 1], [3, 3]]), jnp.array([1.0, 2, 3, np.nan])

    @infer
    def ending(state, left):
        factor("gain", gains[state] * 0)
        if left == 0:
            return state
        return sample("end", ending(table[state, sample("move", Choice(np.arange(2)))], left - 1))

    step = np.eye(4)[np.asarray(table)].mean(1)
    assert ending(0, 9).prob(np.arange(4)) == pytest.approx(np.linalg.matrix_power(step, 9)[0], abs=1e-12)


def test_rejected_state_is_excluded():
    rewards = jnp.array([1.0, 0, 0.5, 2])

    @infer
    def earned(place, left):
        after = place + sample("move", Choice(np.array([-1, 1])))
        require((after >= 0) & (after < 4))
        return rewards[after] + (earned(after, left - 1).mean if left else 0)

    @infer
    def picked(place):
        choice = sample("choice", Choice([0, 1]))
        factor("worth", choice * rewards[place])
        return choice

    @infer
    def within():
        total = sample("x", Choice(np.arange(4))) + sample("y", Choice(np.arange(4)))
        require(total < 4)
        return sample("picked", picked(total))

    assert earned(0, 3).mean == pytest.approx(1.9375, abs=1e-12)
    assert within().prob(1) == pytest.approx(np.arange(1, 5) @ expit(np.array(rewards)) / 10, abs=1e-12)


def test_unmerged_equal_values_do_not_split_probability():
    moved = infer(
        lambda place: jnp.maximum(place + sample("step", Choice(np.array([-1, 0, 1]), [3, 3, 4])), 0)
    )
    assert infer(lambda: moved(sample("place", Choice(np.arange(2)))).probs.max())().mean == pytest.approx(
        0.5
    )
    assert jax.jit(lambda place: moved(place).probs)(0) == pytest.approx([0.6, 0, 0.4])


def test_impossible_model_gives_array_value_zero_probability():
    nothing = infer(lambda: require(False))
    assert infer(lambda: nothing().prob(jnp.arange(3)[1]))().mean == 0


def test_tied_mode_of_row_matches_direct_call():
    shifted = infer(lambda x: (x + sample("step", Choice(np.array([1, 0])))) % 3)
    assert shifted.over({"x": np.array([0, 1])}).mode.tolist() == [shifted(0).mode, shifted(1).mode] == [1, 2]


def test_running_sum_matches_binomial():
    walk = infer(lambda: sum(sample(f"step {i}", Choice(np.array([-1, 1]))) for i in range(40)))
    assert walk().prob(4) == pytest.approx(binom.pmf(22, 40, 0.5), abs=1e-12)


def test_vector_accepts_elementwise_factors():
    @infer
    def first():
        flips = coins()
        sample("seen", dist.Bernoulli(0.1 + 0.8 * flips), obs=np.ones(40))
        factor("worth", np.log(2) * flips)
        require(flips[20:])
        return flips[0]

    assert first().prob(1) == pytest.approx(0.54 / 0.61, abs=1e-12)
    assert first().log_evidence == pytest.approx(20 * np.log(0.61 * 0.54), abs=1e-10)


def test_states_in_a_dict_and_beliefs_from_an_array_site():
    @infer
    def walked(state, left):
        moved = {"x": state["x"] + sample("step", Choice(np.array([-1, 1])))}
        return walked(moved, left - 1).mean if left else state["x"] ** 2

    @infer
    def updated(belief, seen):
        coin = sample("coin", belief)
        sample("seen", dist.Bernoulli(0.15 + 0.7 * coin), obs=seen)
        return coin

    @infer
    def expected(belief, left):
        seen = sample("seen", dist.Bernoulli(0.15 + 0.7 * belief.prob(1)))
        return expected(updated(belief, seen), left - 1).mean if left else belief.prob(1)

    assert walked({"x": 0}, 30).mean == pytest.approx(30)
    assert expected(Choice([0, 1], [0.7, 0.3]), 30).mean == pytest.approx(0.3, abs=1e-9)


def test_out_of_range_value_rejected_by_callee_is_ignored():
    @infer
    def gained(place):
        after = place + sample("move", Choice(np.array([0, 1])))
        require(after < 2)
        return jnp.array([1.0, 5.0])[after]

    assert infer(lambda: gained(sample("place", Choice(np.arange(2)))).mean)().mean == pytest.approx(4)


def test_many_unmerged_equal_values_do_not_split_probability():
    floored = infer(lambda least: jnp.maximum(sample("n", Choice(np.arange(2100))), least))
    assert jax.jit(lambda least: floored(least).probs.max())(1049) == pytest.approx(0.5)
