"""An error in a model is reported with its source line, the stack of model calls, and a suggested fix."""

import code
import inspect
import itertools
import math
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, Domain, LimitError, ModelError, infer, limits, require
from numpyro import factor, sample

parametrize_kind = pytest.mark.parametrize("kind", [list, np.array], ids=["list", "array"])
FAULTY_MODELS = []


def register_faulty_model(*words):
    """Register a faulty model, whose line marked `# here` is to be reported along with these patterns."""

    def register(function):
        FAULTY_MODELS.append(pytest.param(function, words, id=function.__name__))
        return function

    return register


def format_error(error):
    return "\n".join([str(error), *getattr(error, "__notes__", [])])


def capture_error(model, *args, expected=ModelError, **kwargs):
    with pytest.raises(expected) as exception_info:
        model(*args, **kwargs)
    return format_error(exception_info.value)


def assert_shows_line(message, function):
    lines, first_line_number = inspect.getsourcelines(function)
    [(number, line)] = [
        (n, line) for n, line in enumerate(lines, first_line_number) if line.endswith("# here\n")
    ]
    assert f"test_errors.py, line {number}" in message
    assert line.strip() in message


def assert_explanation_matches(message, *patterns):
    explanation = message.split("\n  in ")[0]
    for pattern in patterns:
        assert re.search(pattern, explanation), f"{pattern!r} is missing from:\n{message}"


def nest_in_three_callers(model, kind):
    @infer
    def speaker(state):
        return sample("said", model("some", kind))

    @infer
    def listener(utterance):
        state = sample("state", Choice(kind([1, 2])))
        return sample("heard", speaker(state))

    @infer
    def judge(topic):
        return sample("verdict", listener("all"))

    return judge


@infer
def coin():
    return sample("side", Choice(["heads", "tails"]))


def assert_next_call_succeeds():
    assert coin().prob("heads") == 0.5
    with numpyro.handlers.trace() as trace, numpyro.handlers.seed(rng_seed=0):
        sample("outside", dist.Bernoulli(0.5))
    assert list(trace) == ["outside"]


@register_faulty_model("'shares'", "Dirichlet", "fit")
def site_with_many_dimensions(word, kind):
    strength = sample("strength", Choice(kind([1, 2])))
    return sample("shares", dist.Dirichlet(strength * np.ones(9)))  # here


@register_faulty_model("'height'", "==", "noise")
def continuous_value_tested_for_equality(word, kind):
    mean = sample("mean", Choice(kind([1, 2])))
    return sample("height", dist.Normal(mean, 1)) == 2  # here


@register_faulty_model("'x'", "name")
def repeated_site_name(word, kind):
    first = sample("x", Choice(kind([1, 2])))
    return first + sample("x", Choice(kind([1, 2])))  # here


@register_faulty_model("'evidence'", "name")
def repeated_factor_name_in_a_loop(word, kind):
    x = sample("x", Choice(kind([1, 2])))
    for weight in [1.0, 2.0]:
        factor("evidence", weight * x)  # here
    return x


@register_faulty_model("None", "obs=None|label|instead")
def none_as_a_value(word, kind):
    x = sample("x", Choice(kind([1, 2])))
    return x, sample("word", Choice(["some", None]))  # here


@register_faulty_model("empty|no values|at least one")
def empty_support(word, kind):
    return sample("x", Choice(kind([])))  # here


@register_faulty_model("empty|no values|at least one")
def support_that_is_empty_on_one_path(word, kind):
    n = sample("n", Choice(kind([2, 0])))
    return sample("x", Choice(range(n)))  # here


@register_faulty_model("negative", "logits")
def negative_weight(word, kind):
    return sample("x", Choice(kind([1, 2]), [1.0, -0.5]))  # here


@register_faulty_model("negative")
def weight_that_is_negative_on_one_path(word, kind):
    p = sample("p", Choice(kind([0.5, 1.5])))
    return sample("x", Choice(kind([1, 2]), [p, 1 - p]))  # here


@register_faulty_model("negative|between 0 and 1")
def rate_above_one_on_one_path(word, kind):
    p = sample("p", Choice(kind([0.5, 1.5])))
    return sample("x", dist.Bernoulli(p))  # here


@register_faulty_model("NaN")
def nan_among_the_weights(word, kind):
    return sample("x", Choice(kind([1, 2]), [1.0, math.nan]))  # here


@register_faulty_model("3 values", "2 weights")
def too_few_weights(word, kind):
    return sample("x", Choice(kind([1, 2, 3]), [0.5, 0.5]))  # here


@register_faulty_model("3 values", "1 weight")
def one_weight_for_many_values(word, kind):
    return sample("x", Choice(kind([1, 2, 3]), [1.0]))  # here


@register_faulty_model("weights", "logits")
def both_weights_and_logits(word, kind):
    return sample("x", Choice(kind([1, 2]), [1, 1], logits=[0, 0]))  # here


@register_faulty_model("'prise'", "'price'", "'valence'")
def misspelt_field(word, kind):
    @infer
    def kettle():
        return {"price": sample("price", Choice(kind([1, 2]))), "valence": True}

    return sample("x", kettle().marginal("prise"))  # here


@register_faulty_model("field", "dict")
def field_of_plain_values(word, kind):
    return sample("x", Choice(kind([1, 2])).marginal("price"))  # here


@register_faulty_model("NaN", "'fit'")
def nan_factor(word, kind):
    x = sample("x", Choice(kind([1.0, -1.0])))
    factor("fit", jnp.log(x))  # here
    return x


@register_faulty_model("NaN", "'utility'", "temper", "expectation")
def zero_times_minus_infinity(word, kind):
    x = sample("x", Choice(kind([1, 2])))
    factor("utility", 0.0 * Choice(kind([1])).log_prob(x))  # here
    return x


@register_faulty_model("inf", "'reward'")
def infinite_factor(word, kind):
    x = sample("x", Choice(kind([1, 2])))
    factor("reward", -Choice(kind([1])).log_prob(x))  # here
    return x


@register_faulty_model("'x'", "Choice")
def list_in_place_of_a_distribution(word, kind):
    return sample("x", kind([1, 2]))  # here


@register_faulty_model("'x'", r"call|coin\(")
def model_that_was_not_called(word, kind):
    return sample("x", coin)  # here


@register_faulty_model("list")
def string_in_place_of_a_list(word, kind):
    return sample("x", Choice(word))  # here


@register_faulty_model("require", "true or false|True or False|condition")
def require_of_a_function(word, kind):
    x = sample("x", Choice(kind([1, 2])))
    require(lambda: x > 1)  # here
    return x


@register_faulty_model("require", "None")
def require_of_a_meaning_that_returns_nothing(word, kind):
    x = sample("x", Choice(kind([1, 2])))
    require({"all": x > 1}.get(word))  # here
    return x


@parametrize_kind
@pytest.mark.parametrize(("function", "words"), FAULTY_MODELS)
def test_error_has_source_line_and_explanation(function, words, kind):
    message = capture_error(infer(function), "some", kind)
    assert_explanation_matches(message, *words)
    assert_shows_line(message, function)
    assert f"{function.__name__}(word='some'" in message


@parametrize_kind
@pytest.mark.parametrize(("function", "words"), FAULTY_MODELS)
def test_nested_error_shows_every_model_call(function, words, kind):
    message = capture_error(nest_in_three_callers(infer(function), kind), "apples")
    assert_explanation_matches(message, *words)
    assert_shows_line(message, function)
    calls = [
        f"{function.__name__}(word='some'",
        "speaker(state=",
        "listener(utterance='all')",
        "judge(topic='apples')",
    ]
    assert [call for call in calls if call not in message] == []
    assert "Tracer" not in message
    assert_next_call_succeeds()


@pytest.mark.parametrize(
    "function", [site_with_many_dimensions, repeated_site_name, too_few_weights, misspelt_field]
)
def test_error_has_source_line_under_jit(function):
    judge = nest_in_three_callers(infer(function), np.array)
    assert_shows_line(capture_error(jax.jit(lambda scale: scale * judge("apples").probs), 1.0), function)


@parametrize_kind
@pytest.mark.parametrize("nested", [False, True])
def test_missing_return_raises(kind, nested):
    @infer
    def forgetful(word, kind):
        if sample("x", Choice(kind([1, 2]))) == 1:
            return "one"

    message = (
        capture_error(nest_in_three_callers(forgetful, kind), "apples")
        if nested
        else capture_error(forgetful, "some", kind)
    )
    assert_explanation_matches(message, "None", "return")
    assert "forgetful(word='some'" in message
    lines, first_line_number = inspect.getsourcelines(forgetful)
    assert any(
        f"test_errors.py, line {n}" in message
        for n in range(first_line_number, first_line_number + len(lines))
    )


@parametrize_kind
def test_python_exception_keeps_type_and_gains_model_traceback(kind):
    def literal(word, kind):
        state = sample("state", Choice(kind([1, 2])))
        return {1: "one"}[state]  # here

    message = capture_error(nest_in_three_callers(infer(literal), kind), "apples", expected=KeyError)
    assert_shows_line(message, literal)
    assert "literal(word='some'" in message
    assert "judge(topic='apples')" in message


@parametrize_kind
@pytest.mark.parametrize("table", [[1.0, 2.0], np.array([1.0, 2.0])], ids=["list", "numpy"])
def test_out_of_range_index_is_not_clamped(kind, table):
    @infer
    def model():
        state = sample("state", Choice(kind([1, 2])))
        factor("fit", table[state])  # here
        return state

    assert_shows_line(capture_error(model, expected=(IndexError, ModelError)), model)


def test_error_points_to_line_in_helper():
    def helper():
        return sample("shares", dist.Dirichlet(np.ones(9)))  # here

    assert_shows_line(capture_error(infer(lambda: helper())), helper)


def test_a_model_without_source_still_has_a_line_number():
    namespace = {"infer": infer, "sample": sample, "dist": dist}
    console = code.InteractiveConsole(namespace)
    for line in ["@infer", "def typed(mean):", "    return sample('x', dist.Normal(mean, 1)) == 0", ""]:
        console.push(line)
    message = capture_error(namespace["typed"], 3)
    assert "typed(mean=3)" in message
    assert "<console>, line 3" in message


def test_large_arguments_are_abbreviated():
    model = infer(lambda grid, words: sample("x", dist.Normal(0, 1)) == 0)
    assert len(capture_error(model, np.arange(10_000), ["word"] * 10_000)) < 1000


@pytest.mark.parametrize(
    "label",
    [
        lambda n: f"{n} apples",
        lambda n: f"{n:d} apples",
        lambda n: str(n) + " apples",
        lambda n: "%s apples" % n,  # noqa: UP031
        lambda n: f"{n!r} apples",
        lambda n: " ".join(str([n, "apples"]).translate(str.maketrans("", "", "[],'")).split()),
        lambda n: f"{jnp.abs(n)} apples",
    ],
    ids=["f-string", "format", "str", "percent", "repr", "in a list", "computed"],
)
def test_an_array_sites_text_is_its_value_or_an_error_that_suggests_a_list(label):
    @infer
    def model():
        return label(sample("n", Choice(np.array([1, 2]))))

    try:
        values = model().values
    except ModelError as error:
        assert_explanation_matches(str(error), "list")
    else:
        assert values == ["1 apples", "2 apples"]


def test_a_tracers_text_never_becomes_a_label():
    @infer
    def model(alpha):
        return f"rate {alpha * sample('n', Choice([1, 2]))}"

    assert_explanation_matches(
        capture_error(jax.jit(lambda alpha: model(alpha).probs), 1.0), "text|string|label"
    )


@parametrize_kind
def test_branch_on_traced_parameter_raises(kind):
    @infer
    def model(threshold):
        x = sample("x", Choice(kind([1, 2])))
        return "tall" if x > threshold else "short"  # here

    message = capture_error(jax.jit(lambda t: model(t).probs), 1.5)
    assert_explanation_matches(message, r"jnp\.where")
    assert_shows_line(message, model)


def test_require_outside_model_raises():
    assert_explanation_matches(capture_error(require, True), "require", "@infer")


def test_undecorated_model_raises():
    def undecorated():
        return sample("x", Choice(["a", "b"]))

    assert_explanation_matches(capture_error(undecorated, expected=ValueError), "@infer")


def test_a_misspelt_keyword_names_the_model():
    @infer
    def speaker(state, alpha=1.0):
        return state

    message = capture_error(speaker, 1, alhpa=2.0, expected=(TypeError, ModelError))
    assert "speaker" in message
    assert "alhpa" in message


def test_a_misspelt_field_outside_a_model_lists_the_fields():
    assert_explanation_matches(
        capture_error(Choice([{"price": 1, "valence": 0}]).marginal, "prise"),
        "'prise'",
        "'price'",
        "'valence'",
    )


@pytest.mark.parametrize(
    ("values", "weights", "pattern"),
    [
        ([], None, "empty|no values|at least one"),
        ([1, None], None, "None"),
        ([1, 2], [1, -1], "negative"),
        ([1, 2], [1, math.nan], "NaN"),
        ([1, 2], [1, math.inf], "inf"),
        ([1, 2], [1, 2, 3], "3 weights"),
        ([1, 2], [0, 0], "0|zero"),
        ([1, 2], ["a", "b"], "number"),
    ],
)
def test_invalid_choice_outside_model_raises(values, weights, pattern):
    assert_explanation_matches(capture_error(Choice, values, weights), pattern)


# Impossible models and NaN


def at_least(floor, kind):
    x = sample("x", Choice(kind([1, 2])))
    require(x >= floor)  # here
    return x


@parametrize_kind
def test_impossible_model_raises(kind):
    message = capture_error(infer(at_least), 3, kind)
    assert_explanation_matches(message, "ruled out")
    assert_shows_line(message, at_least)
    assert "at_least(floor=3" in message


@parametrize_kind
def test_impossible_observation_names_its_site(kind):
    @infer
    def listener(word):
        state = sample("state", Choice(kind([1, 2])))
        sample("heard", Choice(["some", "all"], [1, state]), obs=word)  # here
        return state

    message = capture_error(listener, "smoe")
    assert_explanation_matches(message, "'heard'")
    assert_shows_line(message, listener)
    assert "listener(word='smoe')" in message


@parametrize_kind
def test_a_misspelt_observation_lists_the_values(kind):
    @infer
    def speaker(state):
        word = sample("word", Choice(["some", "all"]))
        require((word == "some") | (state == 1))
        return word

    @infer
    def listener(word):
        state = sample("state", Choice(kind([0, 1])))
        sample("heard", speaker(state), obs=word)
        return state

    assert_explanation_matches(
        capture_error(listener, "Al"), r"not among the values, \['some', 'all'\]", "Did you mean 'all'"
    )


@parametrize_kind
def test_an_impossible_row_is_named(kind):
    message = capture_error(infer(at_least).over, {"floor": [1, 3, 2]}, kind=kind)
    assert "floor=3" in message


def test_an_unknown_column_lists_the_arguments():
    assert_explanation_matches(
        capture_error(infer(at_least).over, {"flor": [1]}, kind=list), "'flor'", "floor"
    )


@parametrize_kind
def test_traced_impossible_model_has_zero_evidence(kind):
    def compute_log_scores(floor):
        result = infer(at_least)(floor, kind)
        return result.log_evidence, result.log_prob(1), result.log_prob(2)

    assert jax.jit(compute_log_scores)(3.0) == (-math.inf,) * 3


@parametrize_kind
def test_a_nan_weight_stays_nan_under_a_trace(kind):
    @infer
    def model(shift):
        x = sample("x", Choice(kind([1.0, 2.0])))
        factor("fit", jnp.log(x - shift))
        return x

    assert np.isnan(jax.jit(lambda shift: model(shift).prob(2.0))(1.5))
    assert_explanation_matches(capture_error(model, 1.5), "NaN", "'fit'")


# Recursion and limits


@parametrize_kind
def test_recursion_with_same_arguments_raises(kind):
    @infer
    def listener(word):
        state = sample("state", Choice(kind([1, 2])))
        sample("heard", speaker(state), obs=word)
        return state

    @infer
    def speaker(state):
        word = sample("word", Choice(kind([10, 20])))
        factor("utility", listener(word).log_prob(state))  # here
        return word

    message = capture_error(listener, 10)
    assert_explanation_matches(message, "same arguments", "depth|level")
    assert_shows_line(message, speaker)
    assert_next_call_succeeds()


@parametrize_kind
def test_infinite_model_recursion_exceeds_depth_limit(kind, monkeypatch):
    @infer
    def agent(depth):
        x = sample("x", Choice(kind([1, 2])))
        sample("other", agent(depth - 1), obs=x)  # here
        return x

    monkeypatch.setattr(limits, "depth", 300)
    message = capture_error(agent, 3, expected=LimitError)
    assert_explanation_matches(message, "300", r"limits\.depth", "base case|never end|stop")
    assert_shows_line(message, agent)
    assert len(message) < 3000
    assert_next_call_succeeds()


@parametrize_kind
@pytest.mark.parametrize("stop", [0, 1])
def test_infinite_helper_recursion_exceeds_choice_limit(kind, stop, monkeypatch):
    def failures(n=0):
        return n if sample(f"stop {n}", Choice(kind([0, 1]))) == stop else failures(n + 1)  # here

    monkeypatch.setattr(limits, "choices", 40)
    message = capture_error(infer(failures), expected=LimitError)
    assert_explanation_matches(message, "40", r"limits\.choices")
    assert_shows_line(message, failures)


def test_infinite_helper_recursion_reaches_default_limit_before_python_limit():
    def failures(n=0):
        return n if sample(f"stop {n}", Choice([False, True], [1, 0])) else failures(n + 1)

    assert_explanation_matches(capture_error(infer(failures)), "recursion|limit")
    assert_next_call_succeeds()


def test_too_many_executions_raise_early():
    execution_counter = itertools.count()

    @infer
    def model():
        next(execution_counter)
        sizes = {"small": 2, "height": 1000, "weight": 900, "age": 800}
        return sum(sample(name, Choice(range(size))) for name, size in sizes.items()) > 5

    message = capture_error(model, expected=LimitError)
    assert_explanation_matches(message, "'height'.*'weight'.*'age'", "array", r"limits\.paths")
    assert next(execution_counter) < 50_000
    assert_next_call_succeeds()


def test_paths_limit_is_configurable(monkeypatch):
    model = infer(lambda: sample("x", Choice(range(50))) + sample("y", Choice(range(50))))
    monkeypatch.setattr(limits, "paths", 500)
    assert_explanation_matches(capture_error(model, expected=LimitError), "500", "'x'", "'y'")
    monkeypatch.setattr(limits, "paths", 5000)
    assert model().mean == pytest.approx(49)


def test_oversized_array_raises_before_allocation():
    @infer
    def model():
        x, y, z = (sample(name, Choice(np.arange(5000.0))) for name in ["height", "weight", "age"])
        factor("fit", jnp.sin(x * y * z))  # here
        return x

    message = capture_error(model, expected=LimitError)
    assert_explanation_matches(message, "'height'", "'weight'", "'age'", "5,000", r"limits\.elements")
    assert_shows_line(message, model)


def test_elements_limit_is_configurable(monkeypatch):
    model = infer(lambda: sample("x", Choice(np.arange(50))) > sample("y", Choice(np.arange(50))))
    monkeypatch.setattr(limits, "elements", 1000)
    assert_explanation_matches(capture_error(model, expected=LimitError), "1,000", "'x'", "'y'")
    monkeypatch.setattr(limits, "elements", 100_000)
    assert model().prob(True) == pytest.approx(0.49)


def test_unknown_limit_raises_attribute_error():
    with pytest.raises(AttributeError, match="path"):
        limits.path = 10


def test_a_long_enumeration_shows_progress_and_a_short_one_does_not(terminal, monkeypatch):
    @infer
    def long_model():
        return sample("x", Choice(range(60))) + sample("y", Choice(range(60)))

    coin()
    assert terminal.readouterr() == ("", "")
    clock = itertools.count(time.monotonic(), 10.0)
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    long_model()
    captured = terminal.readouterr()
    assert captured.out == ""
    assert re.search(r"long_model.*\d%", captured.err)


@pytest.mark.parametrize(
    ("heights", "advice"),
    [
        (list(range(20)), r"turn the list at 'height' in speaker\(\) into an array"),
        (Domain(range(40)), r"values of 'height' in speaker\(\) one at a time"),
        (np.arange(20), r"values of 'height' in speaker\(\) one at a time"),
        (
            [f"{n} cm" for n in range(40)],
            r"turn the list at 'height' in speaker\(\) into a Domain, with @tabulate",
        ),
    ],
)
def test_the_progress_line_names_the_list_to_turn_into_an_array(heights, advice, terminal, monkeypatch):
    @infer
    def speaker():
        word = sample("word", Choice([f"word {n}" for n in range(30)]))
        return f"{word} {sample('height', Choice(heights))}"

    clock = itertools.count(time.monotonic(), 10.0)
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    speaker()
    assert re.search(advice, terminal.readouterr().err)


@parametrize_kind
@pytest.mark.parametrize("traced", [False, True], ids=["direct", "jit"])
@pytest.mark.parametrize("depth", [0, 3, 120])
def test_call_after_interrupt_succeeds(kind, traced, depth):
    interrupts = [KeyboardInterrupt()]

    @infer
    def agent(depth, p):
        if depth > 0:
            sample("noise", Choice(kind([0, 1])))
            return sample("x", agent(depth - 1, p))
        x = sample("x", Choice(kind([0, 1]), [1 - p, p]))
        with numpyro.plate("trials", 2):
            if x == 1 and interrupts:
                raise interrupts.pop()
        return x

    def compute_probability(p):
        return agent(depth, p).prob(1)

    with pytest.raises(KeyboardInterrupt):
        (jax.jit(compute_probability) if traced else compute_probability)(0.25)
    assert_next_call_succeeds()
    assert compute_probability(0.25) == pytest.approx(0.25)
