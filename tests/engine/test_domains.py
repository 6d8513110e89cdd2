"""Turning a list into a `Domain` never changes a result, and the documented uses stay vectorized."""

import copy
import dataclasses
import enum
import functools
import json
import math
import operator
import pickle
import re
from collections import Counter, defaultdict, namedtuple
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from gricean.inference import Choice, Domain, LimitError, ModelError, infer, predictions, require, tabulate
from gricean.inference.enumeration import enumerator
from numpyro import deterministic, factor, sample

WORDS = ["none", "some", "all", "some"]
WORLDS = [(0, 2), (1, 2), (2, 2)]
Pair = namedtuple("Pair", "first second")


class Color(enum.Enum):
    RED, GREEN = 1, 2


@dataclasses.dataclass(frozen=True)
class Record:
    word: object
    count: object = 0


class Box:
    def __init__(self, content):
        self.content = content


@pytest.fixture
def executions(monkeypatch):
    """The number of executions of each model, including those that a fallback discards."""
    counts, run_execution = Counter(), enumerator.run_execution

    def count_execution(execution):
        counts[execution.enumerator.call.name] += 1
        return run_execution(execution)

    monkeypatch.setattr(enumerator, "run_execution", count_execution)
    return counts


def assert_same_distribution(actual, expected):
    """Compare the possible values with their types, their probabilities, and the evidence."""

    def list_probs(choice):
        columns = zip(choice.values, np.asarray(choice.probs).T, strict=True)
        return sorted((repr(value), np.round(probs, 10).tolist()) for value, probs in columns if probs.any())

    assert list_probs(actual) == list_probs(expected)
    np.testing.assert_allclose(actual.log_evidence, expected.log_evidence, atol=1e-12)


def assert_matches_lists(build):
    """Check that `build(sequence, decorator)` gives the same distribution with and without vectorization."""
    actual = build(Domain, tabulate)
    assert_same_distribution(actual, build(list, lambda function: function))
    return actual


def is_true(word, world):
    count, total = world
    return {"none": count == 0, "some": count > 0, "all": count == total}[word]


def build_agents(sequence, decorator):
    words, worlds, meaning = sequence(WORDS), sequence(WORLDS), decorator(is_true)

    @infer
    def literal_listener(word):
        world = sample("world", Choice(worlds, [1, 2, 3]))
        require(meaning(word, world))
        return world

    @infer
    def speaker(world, alpha):
        word = sample("word", Choice(words))
        factor("utility", alpha * literal_listener(word).log_prob(world) - (word == "all"))
        return word

    @infer
    def listener(word, alpha):
        world = sample("world", Choice(worlds))
        sample("heard", speaker(world, alpha), obs=word)
        return world

    return speaker, listener


def test_nested_models_run_once_each(executions):
    _, listener = build_agents(Domain, tabulate)
    actual = listener("some", 2.0)
    assert executions == {"listener": 1, "speaker": 1, "literal_listener": 1}
    assert_same_distribution(actual, build_agents(list, lambda function: function)[1]("some", 2.0))


def match_pattern(value):
    match value:
        case (first, _):
            return first
        case {"a": item}:
            return item
    return "other"


def match_class(value):
    match value:
        case str():
            return "text"
        case Record(word=word):
            return word
    return "other"


def catch_everything(value):
    try:
        return len(value)
    except BaseException:
        return -1


@functools.singledispatch
def describe_type(value):
    return "other"


describe_type.register(str, lambda value: "text")
MIXED = [
    "a",
    (1, 2),
    {"a": 3},
    Record("b"),
    2,
    2.0,
    True,
    Color.RED,
    frozenset("c"),
    [4],
    len,
    Fraction(1, 2),
]
USES = {
    "hash": (WORDS, lambda x: {"none": 0}.get(x, 1)),
    "set": (WORDS, lambda x: x in {"all"}),
    "in": (WORDS, lambda x: (x in WORDS[:2], "o" in x)),
    "bool": (["", "a"], lambda x: 1 if x else 2),
    "len": (WORDS, len),
    "iteration": (WORLDS, lambda x: [*x]),
    "attribute": (WORDS, lambda x: x.upper()),
    "attribute named like ours": (WORLDS, lambda x: x.index(2)),
    "indexing": (WORLDS, lambda x: x[0]),
    "index": ([0, 2], lambda x: WORDS[x]),
    "array index": ([0, 2], lambda x: jnp.arange(5.0)[x]),
    "formatting": (WORDS, lambda x: (f"{x:>5}", str(x), repr([x]), "%s" % x)),  # noqa: UP031
    "arithmetic": ([1, 2.5, Fraction(1, 3)], lambda x: 1 - x * 2),
    "concatenation": (WORDS, lambda x: "no " + x),
    "ordering": (WORDS, lambda x: (x < "p", min(x, "p"))),
    "reflected equality": (MIXED, lambda x: (2 == x, (1, 2) != x, Record("b") == x)),  # noqa: SIM300
    "equality in a tuple": (WORDS, lambda x: (x, 1) == ("some", 1)),
    "equality with NaN": ([math.nan, 1.0], lambda x: x == x),
    "equality with NumPy": ([1, 2], lambda x: bool(np.float64(1) == x)),
    "isinstance": (MIXED, lambda x: isinstance(x, (str, dict))),
    "isinstance of a number": (MIXED, lambda x: isinstance(x, int)),
    "type": (MIXED, lambda x: type(x) is str),
    "callable": (MIXED, lambda x: callable(x)),
    "hasattr": (MIXED, lambda x: hasattr(x, "word")),
    "is": (list(Color), lambda x: x is Color.RED),
    "is True": ([1, True], lambda x: x is True),
    "id": (MIXED, lambda x: id(x) == id(MIXED[2])),
    "operator.is_": (list(Color), lambda x: operator.is_(x, Color.RED)),
    "match": (MIXED, match_pattern),
    "match class": (MIXED, match_class),
    "singledispatch": (MIXED, describe_type),
    "is_dataclass": (MIXED, dataclasses.is_dataclass),
    "except": (MIXED, catch_everything),
    "call": ([len, max], lambda x: x([3, 4])),
    "closure": (WORDS, lambda x: infer(lambda: x)().mode),
    "object": (WORDS, lambda x: infer(lambda box: box.content)(Box(x)).prob("some")),
    "NumPy": (WORDS, lambda x: np.array([x, "b"]).tolist()),
    "ufunc": ([1, 4], lambda x: float(np.sqrt(x))),
    "pandas": (["a", math.nan], pd.isna),
    "C function": (WORDS, lambda x: ("-".join([x, x]), "none".startswith(x), bool(re.match("s", x)))),
    "math": ([1, 4], math.sqrt),
    "json": (WORDS, json.dumps),
    "copy": (WORDS, lambda x: (copy.copy(x), copy.deepcopy([x]), pickle.loads(pickle.dumps(x)))),
    "parameter": ([0.2, 0.6], lambda x: sample("flip", dist.Bernoulli(x))),
    "observation": ([0, 1], lambda x: sample("flip", dist.Bernoulli(0.2), obs=x)),
    "option": (WORDS, lambda x: sample("other", Choice([x, "none"]))),
    "options": ([["a"], ["a", "b", "b"], ("c", 1)], lambda x: sample("other", Choice(x))),
    "weighted options": ([["a", "b"], ["c", "a"]], lambda x: sample("other", Choice(x, [1, 3]))),
    "equal options": ([[1, "a"], [1.0, "b"]], lambda x: repr(sample("other", Choice(x)))),
    "return": (MIXED, lambda x: x),
    "return rounded": ([0.3, 0.1 + 0.2, 0.5], lambda x: x),
    "return arrays": ([np.zeros(2), np.ones(2), jnp.ones(2)], lambda x: x),
    "return containers": (WORDS, lambda x: {"a": Pair(x, [x == "all"]), "b": Record(x)}),
    "return with an array": (WORDS, lambda x: (sample("count", Choice(np.arange(3))), x)),
}


@pytest.mark.parametrize("name", USES)
def test_each_use_matches_list_result(name):
    values, use = USES[name]

    def build(sequence, _):
        options = sequence(values)
        return infer(lambda: use(sample("x", Choice(options, range(1, len(values) + 1)))))()

    assert_matches_lists(build)


QUERIES = {
    "sample": lambda result: sample("inner", result),
    "prob": lambda result: jnp.round(result.prob(("b", 1)), 9),
    "values": lambda result: len(set(result.values)),
    "mode": lambda result: result.mode,
    "entropy": lambda result: result.entropy(),
    "expectation": lambda result: result.expectation(lambda value: value[1]),
    "vectorized expectation": lambda result: jnp.round(
        result.expectation(lambda value: value == ("b", 1)), 9
    ),
    "marginal": lambda result: result.marginal(0).prob("a"),
    "lapse": lambda result: result.with_lapse(0.5).prob(("b", 1)),
    "lapse with options": lambda result: result.with_lapse(0.5, [("z", 0)]).prob(("b", 1)),
}


@pytest.mark.parametrize("name", QUERIES)
@pytest.mark.parametrize("is_returned", [False, True])
def test_queries_on_values_that_vary_with_the_caller(name, is_returned):
    def build(sequence, _):
        lists = sequence([[("a", 1), ("b", 1), ("b", 1)], [("b", 1), ("c", 2)], [("d", 3)]])
        select = infer(lambda options: sample("option", Choice(options))) if is_returned else Choice
        return infer(lambda: QUERIES[name](select(sample("options", Choice(lists)))))()

    assert_matches_lists(build)


NUMBERS, RECORDS = ["none", 1, 4, 6], ["none", {"x": 1}, {"x": 4}, {"y": 6}]
PARTIAL_QUERIES = {
    "mean": (NUMBERS, lambda result: result.mean, 3),
    "variance": (NUMBERS, lambda result: result.variance, 2),
    "cdf": (NUMBERS, lambda result: result.cdf(2), 1 / 3),
    "icdf": (NUMBERS, lambda result: result.icdf(0.5), 4),
    "function": (NUMBERS, lambda result: result.marginal(lambda count: count + 1).prob(5), 2 / 3),
    "field": (RECORDS, lambda result: result.marginal("x").prob(4), 2 / 3),
    "lapse": (RECORDS, lambda result: result.marginal("x").with_lapse(1.0).prob(4), 1 / 2),
    "field of a field": ([(value,) for value in NUMBERS], lambda result: result.marginal(0).variance, 2),
    "lengths": ([(0, 0, 0), (1, 0), (4, 0), (6,)], lambda result: result.variance[0], 2),
}


def select_value(values, accepted_indices, weight):
    value = sample("value", Choice(values, jnp.array([1, 1, weight, 1])))
    require(jnp.array(accepted_indices)[values.index(value)])
    return value


@pytest.mark.parametrize("name", PARTIAL_QUERIES)
def test_query_may_be_undefined_for_a_rejected_value(name):
    values, query, expected = PARTIAL_QUERIES[name]
    model, domain, is_accepted = infer(select_value), Domain(values), [False, True, True, False]

    @infer
    def call_where_defined():
        accepts_first = sample("accepts first", Choice(np.arange(2))) == 1
        require(~accepts_first)
        return query(model(domain, [accepts_first, *is_accepted[1:]], 2.0))

    assert query(model(domain, is_accepted, 2.0)) == pytest.approx(expected)
    assert call_where_defined().mean == pytest.approx(expected)


@pytest.mark.parametrize("name", ["mean", "variance", "cdf", "icdf", "function", "field"])
def test_traced_query_is_nan_only_if_it_is_undefined_for_a_possible_value(name):
    values, query, expected = PARTIAL_QUERIES[name]
    model, domain = infer(select_value), Domain(values)
    compute = jax.jit(lambda accepts_first: query(model(domain, [accepts_first, True, True, False], 2.0)))
    assert compute(False) == pytest.approx(expected)
    assert np.isnan(compute(True))
    with pytest.raises((ModelError, TypeError)):
        query(model(domain, [True, True, True, False], 2.0))


def test_nested_results_and_priors_stay_vectorized(executions):
    def build(sequence, decorator):
        prior, shorten = Choice(sequence(WORDS), [1, 2, 3, 4]), decorator(lambda word, count: word[:count])

        @infer
        def extend(word):
            return {"prefix": shorten(word, count=sample("count", Choice(np.arange(1, 4))))}

        @infer
        def create_pair():
            return sample("first", prior), sample("second", prior)

        @infer
        def model():
            first, second = sample("pair", create_pair())
            require(first != second)
            return sample("prefix", extend(first)), second

        executions.clear()
        result = model()
        assert sequence is list or executions == {"model": 1, "create_pair": 1, "extend": 1}
        return result

    assert_matches_lists(build)


def test_mutated_values_are_restored():
    def build(sequence, decorator):
        lexica = [{"word": 1}, {"word": 2}]
        options, look_up = sequence(lexica), decorator(lambda lexicon: lexicon["word"])

        @infer
        def model():
            lexicon, other = sample("lexicon", Choice(options)), sample("other", Choice(options))
            lexica[0]["word"] += sample("step", Choice([0, 5]))
            other["word"] *= 10
            return lexicon, look_up(lexicon)

        result = model()
        assert lexica == [{"word": 1}, {"word": 2}]
        return result

    assert_matches_lists(build)


def test_a_domain_in_a_model_has_the_objects_of_each_execution():
    @infer
    def model():
        boxes = [Box(0), Box(1)]
        box = sample("box", Choice(Domain(boxes), [1, 3]))
        return sample("coin", Choice("heads tails".split())), box == boxes[0]  # noqa: SIM905

    assert model().probs.tolist() == pytest.approx([1 / 8, 3 / 8] * 2)


def test_a_domain_of_new_containers_is_replayed_after_a_fallback():
    assert_matches_lists(
        lambda sequence, _: infer(lambda: sample("x", Choice(sequence([{"a": 1}, {"a": 2}])))["a"])()
    )


@pytest.mark.parametrize("predicate", [callable, pd.api.types.is_scalar])
def test_an_aliased_type_test_sees_plain_values(predicate):
    assert_matches_lists(lambda sequence, _: infer(lambda: predicate(sample("x", Choice(sequence(MIXED)))))())


def remove_word(words, word):
    words -= {word}
    return len(words)


def extend_content(box, word):
    box.content += word
    return box.content


MUTATIONS = {
    "set": (lambda: [{"some", "all"}, {"all"}], remove_word),
    "attribute": (lambda: [Box("a"), Box("b")], extend_content),
    "defaultdict": (
        lambda: [defaultdict(int, all=1), defaultdict(int)],
        lambda counts, word: counts[word] + len(counts),
    ),
}


@pytest.mark.parametrize("name", MUTATIONS)
@pytest.mark.parametrize("source", ["outside", "inside", "nested model"])
def test_a_tabulated_function_that_mutates_an_argument_falls_back(name, source):
    create_values, function = MUTATIONS[name]

    def build(sequence, decorator):
        values, words, mutate = sequence(create_values()), sequence(WORDS), decorator(function)
        create_prior = {
            "outside": lambda: Choice(values),
            "inside": lambda: Choice(sequence(create_values())),
            "nested model": infer(lambda: sample("value", Choice(values))),
        }[source]
        return infer(lambda: mutate(sample("x", create_prior()), sample("word", Choice(words))))()

    assert_matches_lists(build)


def test_a_tabulated_function_that_mutates_its_closure_falls_back():
    def build(sequence, decorator):
        @infer
        def model():
            history = []
            record = decorator(lambda word: history.append(word) or len(history))
            return record(sample("word", Choice(sequence(WORDS)))), history

        return model()

    assert_matches_lists(build)


def test_a_memoized_helper_stays_vectorized(executions):
    words, count_letters = Domain(WORDS), functools.cache(lambda word: len(set(word)))
    score = tabulate(lambda word: count_letters(word) + 1)

    @infer
    def model():
        return score(sample("word", Choice(words)))

    assert model().mean == pytest.approx(4.25) and executions["model"] == 1


@pytest.mark.parametrize("values", [WORDS, WORLDS, [{"a": 1}, {"a": 2}]])
def test_a_domain_is_a_batch_of_values_wherever_a_list_is(values):
    batch = infer(lambda value: value).over({"value": Domain(values)})
    assert batch.prob(Domain(values)).tolist() == [1] * len(values)
    assert Choice([Domain(values), Domain(values[:1])]).prob(Domain(values)) == 0.5

    def build(sequence, _):
        return infer(lambda: sample("seen", Choice(values), obs=sequence(values)) is None)()

    assert_matches_lists(build)


def test_a_domain_of_a_traced_array_has_its_gradient():
    model = infer(lambda scale: sample("x", Choice(Domain(scale * jnp.arange(3.0)))))
    assert jax.grad(lambda scale: model(scale).mean)(1.0) == pytest.approx(1)


def test_a_domain_of_vectorized_values_falls_back():
    def build(sequence, decorator):
        double = decorator(lambda value: value * 2)
        return infer(lambda: double(sample("y", Choice(sequence([sample("x", Choice(np.arange(3))), 7])))))()

    assert_matches_lists(build)


RESULTS = {
    "integers": len,
    "mixed numbers": lambda word: (-math.inf if word == "all" else len(word)) * 1.0,
    "large integers": lambda word: 2**70 + len(word),
    "arrays": lambda word: np.array([len(word), 1.0]),
    "ragged arrays": lambda word: np.ones(len(word)),
    "JAX arrays": lambda word: jnp.asarray(len(word)),
    "labels": lambda word: frozenset(word) & {"o"},
    "fractions": lambda word: Fraction(1, len(word)),
    "enums": lambda word: Color(len(word) - 2),
    "nested model": lambda word: float(infer(lambda: sample("letter", Choice(list(word))))().prob("l")),
}


@pytest.mark.parametrize("name", RESULTS)
def test_tabulated_results_are_those_of_the_plain_function(name):
    def build(sequence, decorator):
        words, function = sequence(WORDS), decorator(RESULTS[name])
        return infer(lambda: function(sample("word", Choice(words))))()

    assert_matches_lists(build)


def test_none_results_and_mutable_results():
    def build(sequence, decorator):
        words, split, look_up = sequence(WORDS), decorator(list), decorator({"all": "every"}.get)

        @infer
        def model():
            letters = split(sample("first", Choice(words)))
            letters.append(sample("suffix", Choice(["s", "d"])))
            return letters, look_up(sample("second", Choice(words))) is None

        return model()

    assert_matches_lists(build)


def test_each_combination_is_evaluated_once_on_plain_values(executions):
    calls = []

    @tabulate
    def describe(record, copied_word, count):
        calls.append((record.word, copied_word, count))
        return type(record.word) is str and isinstance(count, int) and match_pattern((count, 0)) == count

    words = Domain(WORDS[:3])

    @infer
    def model():
        word, count = sample("word", Choice(words)), sample("count", Choice(np.arange(2)))
        require(describe(Record(word), word, count))
        return sample("coin", Choice([0, 1]))

    assert model().log_evidence == pytest.approx(0) and executions["model"] == 2
    assert sorted(calls) == sorted((word, word, count) for word in words for count in (0, 1))


def test_type_tests_that_escape_a_tabulated_function_see_plain_values():
    def build(sequence, decorator):
        values, get_test = sequence(["a", (1, 2)]), decorator(lambda name: {"match": match_pattern}[name])
        return infer(lambda: get_test("match")(sample("x", Choice(values))))()

    assert_matches_lists(build)


def test_a_tabulated_function_sees_plain_values_inside_objects():
    def build(sequence, decorator):
        values, is_text = sequence(["a", 1]), decorator(lambda box: type(box.content) is str)
        return infer(lambda: is_text(Box(sample("x", Choice(values)))))()

    assert_matches_lists(build)


@pytest.mark.parametrize("function", [lambda n: 6 // n, lambda n: next(iter(range(n, 0, -1)))])
def test_exceptions_propagate_only_from_possible_executions(function, executions):
    def build(sequence, decorator, excluded=0):
        numbers, divide = sequence([2, 0, 3]), decorator(function)

        @infer
        def model():
            number = sample("number", Choice(numbers))
            require(number != excluded)
            return number, divide(number)

        return model()

    build(Domain, tabulate)
    assert executions["model"] == 1
    assert_matches_lists(lambda *arguments: build(*arguments).with_lapse(0.5))
    with pytest.raises((ZeroDivisionError, StopIteration)):
        build(Domain, tabulate, excluded=2)


def test_a_model_can_catch_the_exception_of_a_tabulated_function():
    def build(sequence, decorator):
        words, look_up = sequence(WORDS), decorator({"all": 1}.__getitem__)

        @infer
        def model():
            try:
                return look_up(sample("word", Choice(words)))
            except KeyError:
                return 0

        return model()

    assert_matches_lists(build)


def test_large_tabulation_raises_before_any_call():
    numbers, calls = Domain(range(1000)), []
    add = tabulate(lambda values: calls.append(values))
    with pytest.raises(LimitError, match=r"1,000,000,000 calls.*'a' \(1,000 values\)"):
        infer(lambda: add([sample(name, Choice(numbers)) for name in "abc"]))()
    assert not calls


def test_impure_tabulated_functions_are_errors():
    words = Domain(WORDS)
    draw, scale = (
        tabulate(lambda word: sample("inner", Choice([word]))),
        tabulate(lambda word, x: len(word) * x),
    )
    with pytest.raises(ModelError, match="'inner' is inside a @tabulate function"):
        infer(lambda: draw(sample("word", Choice(words))))()
    with pytest.raises(ModelError, match="traced parameter"):
        jax.jit(lambda x: infer(lambda: scale(sample("word", Choice(words)), x))().mean)(1.0)

    def compute_mean(x):
        scale = tabulate(lambda word: len(word) * x)
        return infer(lambda: scale(sample("word", Choice(words))))().mean

    with pytest.raises(ModelError, match="traced parameter"):
        jax.jit(compute_mean)(1.0)
    assert scale("all", 2) == 6


@pytest.mark.parametrize("values", ["text", {"a": 1}, 3])
def test_invalid_domains_are_errors(values):
    with pytest.raises(ModelError, match="Domain takes a list"):
        Domain(values)


@pytest.mark.parametrize(("values", "message"), [([], "no values"), (["a", None], "None as a value")])
def test_choice_validates_a_domain_like_a_list(values, message):
    with pytest.raises(ModelError, match=message):
        infer(lambda: sample("x", Choice(Domain(values))) == "a")()


def test_a_domain_is_a_tuple():
    domain = Domain(np.array(WORDS))
    assert domain == tuple(WORDS) and domain.index("all") == 2 and type(domain[0]) is str
    assert repr(pickle.loads(pickle.dumps(domain[:2]))) == "Domain(['none', 'some'])"
    extra_words = ["a"]
    assert repr(extra_words + domain[:1] + extra_words + domain[2:3]) == "Domain(['a', 'none', 'a', 'all'])"


def test_labels_work_with_continuous_sites():
    def build(sequence, decorator):
        words, length = sequence(WORDS), decorator(len)

        @infer
        def speaker(topic):
            word = sample("word", Choice(words))
            require(sample("threshold", dist.Uniform(0, 5)) < length(word))
            return word, topic

        return infer(lambda: sample("said", speaker(sample("topic", Choice(words)))))()

    assert_matches_lists(build)


def test_recursion_on_tabulated_states():
    def build(sequence, decorator):
        moves = sequence([(0, 1), (1, 0), (0, -1)])
        step = decorator(
            lambda cell, move: tuple(max(0, min(2, a + b)) for a, b in zip(cell, move, strict=True))
        )

        @infer
        def walk(cell, steps):
            return (
                sample("end", walk(step(cell, sample("move", Choice(moves))), steps - 1)) if steps else cell
            )

        return walk((0, 0), 4)

    assert_matches_lists(build)


TRIALS = pd.DataFrame(
    {
        "world": [(2, 2), (1, 2), (2, 2), (0, 2), (2, 2)],
        "options": [
            ["some", "all"],
            ["none", "all", "some"],
            ["all", "all", "some"],
            ["none"],
            ["some", "all"],
        ],
        "said": ["all", "some", "some", "none", "some"],
    },
    index=[5, 3, 8, 1, 2],
)


def predict_trials(sequence, decorator, alpha):
    words, worlds, meaning = sequence(WORDS), sequence(WORLDS), decorator(is_true)

    @infer
    def speaker(world, options, alpha):
        word = sample("word", Choice(options))
        factor("utility", alpha * (meaning(word, world) - 0.2 * words.index(word)))
        return word

    @infer
    def editor(world, options, alpha):
        word = sample("word", speaker(world, options, alpha))
        factor("typical", speaker(sample("other", Choice(worlds)), options, alpha).log_prob(word))
        return word

    rows = TRIALS[["world", "options"]]
    if sequence is Domain:
        rows = {"world": worlds.encode(TRIALS["world"]), "options": words.encode(TRIALS["options"])}
    return editor.over(rows, alpha=alpha)


def test_encoded_rows_take_one_execution(executions):
    predict_trials(Domain, tabulate, 1.5)
    assert executions == {"editor": 1, "speaker": 2}
    actual = assert_matches_lists(functools.partial(predict_trials, alpha=1.5))
    expected = predict_trials(list, lambda function: function, 1.5)
    assert_same_distribution(actual.with_lapse(0.3), expected.with_lapse(0.3))
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame())


@pytest.mark.slow
def test_encoded_rows_have_the_gradient_of_lists():
    def compute_log_likelihood(sequence, decorator, alpha):
        return predict_trials(sequence, decorator, alpha).log_prob(TRIALS["said"].iloc[::-1]).sum()

    actual = jax.jit(jax.grad(functools.partial(compute_log_likelihood, Domain, tabulate)))(1.5)
    low, high = (compute_log_likelihood(list, lambda function: function, 1.5 + h) for h in (-1e-5, 1e-5))
    assert actual == pytest.approx(float(high - low) / 2e-5, rel=1e-6)


@pytest.mark.parametrize("use", [lambda x: x, len, lambda x: x == "all", lambda x: type(x) is str])
def test_an_encoded_column_falls_back(use):
    model, column = infer(lambda word: use(word)), Domain(WORDS).encode(WORDS)
    assert_same_distribution(model.over({"word": column[1:]}), model.over({"word": WORDS[1:]}))


def test_encode_names_an_unknown_label():
    with pytest.raises(ModelError, match=r"'sme' is not a value.*in row 1\. Did you mean 'some'"):
        Domain(WORDS).encode([["all"], ["all", "sme"]])
    with pytest.raises(ModelError, match="missing value"):
        Domain(WORDS).encode(["all", None])
    with pytest.raises(ModelError, match=r"^\(3, 2\) is not a value"):
        Domain(WORLDS).encode([(1, 2), (3, 2)])


def test_encode_takes_each_row_of_a_data_frame_as_a_list():
    column = Domain(WORDS).encode(pd.DataFrame({"left": ["all", "none"], "right": "some"}, index=[7, 3]))
    assert column.to_dict() == {7: ["all", "some"], 3: ["none", "some"]}


def test_a_table_with_as_many_numbers_as_rows_stays_vectorized(executions):
    words = Domain(range(30))

    @infer
    def speaker(options, logits):
        word = sample("word", Choice(options))
        factor("score", logits[words.index(word)])
        return word

    result = speaker.over({"options": words.encode([[0, word] for word in words])}, logits=jnp.zeros(30))
    assert result.prob(0).tolist() == pytest.approx([1] + [0.5] * 29) and executions["speaker"] < 10


def test_a_direct_call_compiles_nothing(caplog):
    with jax.log_compiles():
        assert float(build_agents(Domain, tabulate)[1]("all", 1.25).prob((2, 2))) == 1
        assert np.asarray(predict_trials(Domain, tabulate, 0.75).probs).sum() == pytest.approx(len(TRIALS))
    assert "Compiling" not in caplog.text


def test_an_impossible_observation_of_a_label_is_explained():
    words = Domain(WORDS)
    with pytest.raises(ModelError, match="impossible"):
        infer(lambda: sample("heard", Choice(["other"]), obs=sample("word", Choice(words))))()


def test_explain_shows_the_labels_of_lists():
    actual, expected = (
        build_agents(*arguments)[1].explain("some", 2.0)
        for arguments in [(Domain, tabulate), (list, lambda f: f)]
    )

    def sort_rows(explanation):
        frame = explanation.to_frame().dropna(subset="number").round(9).astype(str)
        return sorted(frame[["call", "value", "site", "number"]].to_numpy().tolist())

    assert sort_rows(actual) == sort_rows(expected)
    assert actual.costs["paths"].iloc[:3].tolist() == [1, 1, 1] and "(2, 2)" in str(actual)


def test_explain_shows_deterministic_labels():
    words, shout = Domain(WORDS[:3]), tabulate(str.upper)

    @infer
    def model():
        word = sample("word", Choice(words))
        deterministic("loud", shout(word))
        return word

    assert model.explain().table["loud"].tolist() == ["NONE", "SOME", "ALL"]


@pytest.mark.parametrize(
    ("sequence", "use", "line", "advice"),
    [
        (list, lambda word: word, "sample(", "as a Domain"),
        (Domain, lambda word: word.upper(), "word.upper()", "into a function marked with @tabulate"),
        (Domain, lambda word: type(word) is str, "type(word)", "may test a type"),
        (Domain, callable, "the function callable()", "may test a type"),
    ],
)
def test_explain_names_a_sequential_site(sequence, use, line, advice):
    words = sequence(WORDS)
    (site,) = infer(lambda: use(sample("word", Choice(words)))).explain().slow_sites.itertuples()
    assert site.site == "word" and line in site.line and advice in site.advice


@pytest.mark.slow
def test_analyses_accept_encoded_columns():
    def build_analysis(sequence, decorator):
        def analysis(trials):
            alpha = sample("alpha", dist.LogNormal(0, 1))
            predicted = predict_trials(sequence, decorator, alpha).with_lapse(0.1)
            with numpyro.plate("trial", len(trials)):
                sample("said", predicted, obs=trials["said"])

        return analysis

    actual, expected = (
        predictions(build_analysis(*arguments), {"alpha": 1.5}, TRIALS, draws=3)
        for arguments in [(Domain, tabulate), (list, lambda function: function)]
    )
    pd.testing.assert_frame_equal(actual, expected)
