"""Code inspection only selects a slower execution, so no result depends on the syntax of a model."""

import contextvars
import functools
import importlib.util
import itertools
import operator
import random
import re
import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import test_random_programs as programs
import test_side_effects as side_effects
from gricean.inference import Choice, ModelError, infer
from gricean.inference.distributions.callbacks import TypeTest
from gricean.inference.memoization import inspection
from gricean.inference.memoization.summaries import ANY_METHOD, CodeSummary, Write
from numpyro import factor, sample
from pytest import approx
from scipy.special import expit

CONSERVATIVE_SUMMARY = CodeSummary(
    writes=frozenset([Write(None, ANY_METHOD)]),
    may_reflect=True,
    may_read_any_variable=True,
    may_copy=True,
    may_test_identity=True,
    type_test=TypeTest(True, "anywhere"),
)


@pytest.fixture
def without_inspection(monkeypatch):
    """Make inspection return the most conservative summary. Only pytest's modules count as installed."""
    monkeypatch.setattr(inspection, "summarize_function", lambda function: CONSERVATIVE_SUMMARY)
    monkeypatch.setattr(inspection, "summarize_library_function", lambda function: CONSERVATIVE_SUMMARY)
    monkeypatch.setattr(inspection, "is_installed", lambda name: "pytest" in name)


@pytest.mark.parametrize("seed", range(15))
def test_random_programs_keep_their_probabilities_without_inspection(seed, without_inspection):
    programs.test_direct_calls_agree_with_brute_force(seed, tuning=None)


@pytest.mark.parametrize("name", side_effects.HOLDERS)
def test_mutations_are_rolled_back_without_inspection(name, without_inspection):
    side_effects.test_mutation_is_local_to_its_execution(name, "global", side_effects.BETWEEN_CALLS, np.array)


def test_log_is_rolled_back_without_inspection(without_inspection):
    scope = {"sample": sample, "Choice": Choice, "log": []}
    exec("def model():\n log.append(1)\n return sample('x', Choice([0, 1], [1, 3]))", scope)
    assert infer(scope["model"])().mean == approx(0.75) and scope["log"] == []


def test_only_inspection_reads_bytecode_and_only_errors_read_frames():
    root = Path(__file__).parents[2] / "inference"
    sources = {path.name: path.read_text(encoding="utf-8") for path in root.rglob("*.py")}
    bytecode = {name for name, text in sources.items() if re.search(r"import dis\b|co_consts|co_names", text)}
    frames = {name for name, text in sources.items() if re.search("_getframe|currentframe|walk_stack", text)}
    assert (bytecode, frames) == ({"inspection.py"}, {"source_locations.py"})


def test_label_does_not_disable_index_check():
    costs = jnp.array([0.0, 1.0, 2.0])

    @infer
    def model(word):
        index = sample("index", Choice(np.arange(1, 4)))
        factor("cost", -costs[index] * (word == "clip"))
        return index

    with pytest.raises(ModelError, match=r"jnp\.clip"):
        model("clip")


def test_an_operator_that_never_runs_does_not_change_an_argument():
    seen = []
    infer(lambda x: seen.append(x) or f"{x}").over({"x": [0.5]})
    infer(lambda x: seen.append(x) or f"{x}" or ~x).over({"x": [0.5]})
    assert len({*map(type, seen[: len(seen) // 2])} ^ {*map(type, seen[len(seen) // 2 :])}) == 0


@pytest.mark.parametrize("directory", ["lab-code", "lab-packages", "lib/python3.14/site-packages"])
def test_the_name_of_a_directory_does_not_make_code_a_library(directory, tmp_path, monkeypatch):
    name = "helper_" + re.sub(r"\W", "_", directory)
    path = tmp_path / directory / f"{name}.py"
    path.parent.mkdir(parents=True)
    path.write_text("class Tally:\n    total = 0\n    def add(self, amount):\n        self.total += amount\n")
    spec = importlib.util.spec_from_file_location(name, path)
    monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    model = infer(lambda tally: tally.add(sample("amount", Choice([1, 2, 3]))) or tally.total)
    assert model(module.Tally()).mean == approx(2)


def test_state_in_a_module_that_the_model_imports_is_restored(tmp_path, monkeypatch):
    (tmp_path / "late_helper.py").write_text(
        "total = [0]\ndef add(n):\n    total[0] += n\n    return total[0]"
    )
    monkeypatch.syspath_prepend(tmp_path)

    @infer
    def model():
        import late_helper

        return late_helper.add(sample("n", Choice([1, 2])))

    assert model().values == [1, 2] and sys.modules.pop("late_helper").total == [0]


def create_context_variable():
    variable = contextvars.ContextVar("alpha")
    return variable.set, variable.get


def create_thread_local():
    local = threading.local()
    return functools.partial(setattr, local, "alpha"), lambda: local.alpha


def create_global(expression):
    scope = {}
    exec(f"def put(x):\n global alpha\n alpha = x\ndef get():\n return {expression}", scope)
    return scope["put"], scope["get"]


def create_stack():
    stack = []
    return stack.append, functools.partial(max, stack)


@pytest.mark.parametrize(
    "create_state",
    [
        create_context_variable,
        create_thread_local,
        create_stack,
        functools.partial(create_global, "globals()['alpha']"),
        functools.partial(create_global, "eval('alpha')"),
    ],
)
def test_indirectly_accessed_state_is_part_of_cache_key(create_state):
    set_alpha, get_alpha = create_state()

    @infer
    def speaker():
        utterance = sample("utterance", Choice([0, 1]))
        factor("utility", get_alpha() * utterance)
        return utterance

    @infer
    def observer():
        set_alpha(sample("alpha", Choice([1.0, 3.0])))
        return sample("utterance", speaker())

    assert observer().mean == approx(expit([1, 3]).mean())


def test_a_local_list_that_a_nested_model_appends_to_is_not_a_log():
    @infer
    def outer():
        history = []
        inner = infer(lambda: history.append(x := sample("x", Choice([0, 1]))) or x)
        return inner().mean + len(history)

    assert outer().values == [0.5]


@pytest.mark.parametrize("size", [None, 8])
def test_mutating_cached_result_before_nested_call_raises(size):
    load_lexicon = functools.lru_cache(size)(lambda name: {"tall": 0})
    listener = infer(lambda: load_lexicon("english")["tall"])

    @infer
    def model(is_changed):
        threshold = sample("threshold", Choice([0, 1, 2]))
        (load_lexicon("english") if is_changed else {**load_lexicon("english")})["tall"] = threshold
        return listener().mean

    assert model(False).values == [0]
    with pytest.raises(ModelError, match="which is cached"):
        model(True)


def test_a_changed_cached_result_may_be_passed_to_a_nested_model():
    load_lexicon = functools.cache(lambda: {"tall": 0})
    listener = infer(lambda lexicon: lexicon["tall"])

    @infer
    def model():
        lexicon = load_lexicon()
        lexicon["tall"] += sample("threshold", Choice([0, 1, 2]))
        return listener(lexicon).mean

    assert model().values == [0, 1, 2]


def test_cached_iterator_is_reset_for_each_execution():
    get_numbers = functools.cache(lambda: iter([1, 2, 3]))
    assert infer(lambda: sample("x", Choice([0, 10, 20])) + next(get_numbers()))().values == [1, 11, 21]


def test_a_container_among_the_values_of_a_choice_is_not_a_log():
    urn = {"red": 1}
    prior = Choice([urn])

    @infer
    def model():
        urn["red"] += sample("added", Choice([1, 2]))
        return sample("urn", prior)["red"]

    assert model().values == [2, 3] and urn == {"red": 1}


@pytest.mark.parametrize("describe", [lambda x: "{0.turns}".format(x), lambda x: f"{x}"[16:-1]])  # noqa: UP030, UP032
def test_a_counter_that_is_read_by_formatting_is_not_a_log(describe):
    dialogue = SimpleNamespace(turns=0)

    @infer
    def model():
        dialogue.turns += sample("turns", Choice([1, 2]))
        return describe(dialogue)

    assert model().values == ["1", "2"]


def test_the_mask_of_an_array_is_restored():
    scores = np.ma.array([1, 2, 4], mask=[False, False, False])

    @infer
    def model():
        scores[sample("dropped", Choice([0, 1, 2]))] = np.ma.masked
        return int(scores.sum())

    assert model().values == [6, 5, 3] and scores.sum() == 7


def test_counter_advanced_by_two_executions_raises():
    identifiers = itertools.count()

    @dataclass
    class Category:
        identifier: int = field(default_factory=lambda: next(identifiers))

    model = infer(lambda: Category().identifier + sample("x", Choice([0, 1])))
    with pytest.raises(ModelError, match="changed a count"):
        model()


@pytest.mark.parametrize(
    "draw", [lambda stimuli: stimuli.sample().iloc[0], lambda stimuli, f=random.choice: f([0, 1])]
)
def test_a_library_may_not_draw_from_a_global_generator(draw):
    with pytest.raises(ModelError, match=r"numpyro\.sample"):
        infer(lambda stimuli: int(draw(stimuli)))(pd.Series([0, 1]))


@pytest.mark.parametrize("base", [str, int, float])
def test_subclass_attributes_are_part_of_cache_key(base):
    kind = type("Word", (base,), {})
    words = [kind("1"), kind("1")]
    words[0].cost, words[1].cost = 1.0, 2.0
    get_cost = infer(lambda word: word.cost)
    assert get_cost.over({"word": words}).mean.tolist() == [1, 2]
    assert infer(lambda: get_cost(words[0]).mean + get_cost(words[1]).mean)().mean == 3


def test_a_cached_property_is_computed_once_if_nothing_changes():
    calls = []

    class Game:
        @functools.cached_property
        def weights(self):
            calls.append(1)
            return [1, 3]

    model = infer(lambda game: sample("x", Choice([0, 1], game.weights)) + sample("y", Choice([0, 1])))
    assert model(Game()).mean == approx(1.25) and calls == [1]


@pytest.mark.parametrize("size", [1, 2, None])
def test_only_sites_inside_lru_cache_raise(size):
    @functools.lru_cache(size)
    def score(n, is_hidden):
        if n < 0:
            raise ValueError(n)
        return factor("f", 1.0) if is_hidden and n == 3 else n

    @infer
    def model(is_hidden):
        for n in range(-1, 5):
            try:
                score(n, is_hidden)
            except ValueError:
                sample(f"x {n}", Choice([0, 1]))
            factor(f"g {n}", 0.0)
        return 1

    assert model(False).mean == 1
    with pytest.raises(ModelError, match="cache"):
        model(True)


class Leaf:
    pass


def match_value(x):
    match x:
        case True:
            return 10
        case int():
            return 20
        case float(number):
            return 30 + number
    return 40


def divide(x):
    try:
        return 1 / x
    except ZeroDivisionError:
        return 0


def divide_with_bare_except(x):
    try:
        return 6 // x
    except KeyError:
        return 1
    except:  # noqa: E722
        return 0


def divide_with_suppress(x):
    with __import__("contextlib").suppress(ArithmeticError):
        return 6 % x
    return -1


def count_items(x):
    try:
        return len(x.conjugate().as_integer_ratio())
    except AttributeError:
        return 0


@functools.singledispatch
def dispatch(x):
    return 0


dispatch.register(int, lambda x: 1)


class Dispatcher:
    @functools.singledispatchmethod
    def describe(self, x):
        return 0

    describe.register(int, lambda self, x: 1)

    def __enter__(self):
        pass

    def __exit__(self, kind, *_):
        return kind is not None


def divide_in_context(x):
    with Dispatcher():
        return 1 / x
    return 0


TYPE_TESTS = {
    "singledispatchmethod": lambda x: Dispatcher().describe(x),
    "context manager": divide_in_context,
    "pandas": lambda x: 0 + pd.api.types.is_number(x),
    "operator": lambda x: 0 + operator.is_(x > 0, True),
    "match": lambda x: match_value(x) + match_value(x > 1) + match_value(x / 2),
    "isinstance": lambda x: (
        isinstance(x, int) + 2 * isinstance(x > 1, bool) + 4 * isinstance(x / 2, int | str)
    ),
    "derived": lambda x: sum(
        isinstance(y, int) for y in (-x, +x, abs(x), x // 2, *divmod(x, 2), round(x / 2))
    ),
    "array class": lambda x: isinstance(x > 0, np.ndarray) + 2 * isinstance(x, Iterable),
    "type": lambda x: (type(x) is int) + 2 * (type(x > 1) == bool) + len(type(x / 2).__name__),  # noqa: E721
    "class": lambda x: 0 + (x.__class__ is int),
    "is": lambda x: 0 + ((x > 1) is True),
    "is between variables": lambda x: (lambda a, b: 0 + (a is b))(x > 0, x > 1),
    "hasattr": lambda x: 0 + hasattr(x, "__len__"),
    "getattr": lambda x: len(getattr(x, "shape", "no shape")),
    "isscalar": lambda x: 0 + np.isscalar(x),
    "except": divide,
    "bare except": divide_with_bare_except,
    "suppress": divide_with_suppress,
    "except AttributeError": count_items,
    "singledispatch": dispatch,
}


@pytest.mark.parametrize("name", TYPE_TESTS)
def test_type_tests_match_python(name):
    function, numbers = TYPE_TESTS[name], np.arange(4)
    expected = [function(n) for n in range(4)]
    assert infer(lambda: function(sample("x", Choice(numbers))))().mean == approx(np.mean(expected))
    prior = infer(lambda: sample("x", Choice(numbers)))
    assert infer(lambda: function(sample("x", prior())))().mean == approx(np.mean(expected))
    assert Choice(numbers).expectation(function) == approx(np.mean(expected))
    assert infer(lambda: Choice.best(numbers, function).prob(int(np.argmax(expected))))().mean > 0
    assert infer(lambda x: function(x)).over({"x": numbers}).mean.tolist() == approx(expected)


@pytest.mark.parametrize("kind", [list, np.array])
def test_type_tests_see_the_probabilities_of_a_nested_model_as_python_numbers(kind):
    at_least = infer(lambda floor: sample("x", Choice(kind([0, 1]))) >= floor)

    @infer
    def model():
        probability = at_least(sample("floor", Choice(kind([1, 2])))).prob(True)
        return match_value(probability > 0), divide(probability)

    assert model().values == [(10, 2), (20, 0)]


def test_a_type_test_sees_an_unbounded_count_as_an_integer():
    import numpyro.distributions as dist

    model = infer(lambda: 0 + isinstance(sample("n", dist.Poisson(3.0)), int))
    assert model().mean == approx(1, abs=1e-5)


def validate(x, leaf):
    if not isinstance(leaf, (Leaf, str)) or type(leaf) is tuple or hasattr(leaf, "children"):
        raise TypeError(f"leaf is a {type(leaf).__name__}")
    return x


def look_up(x, leaf):
    try:
        return x + {}[leaf]
    except KeyError:
        return x


@dataclass(frozen=True)
class Word:
    text: str

    def __repr__(self):
        return f"{type(self).__name__}({self.__class__.__module__})"


@pytest.mark.parametrize(
    "function",
    [
        validate,
        look_up,
        lambda x, leaf: x if x is not None and leaf is not Leaf else 0,
        lambda x, leaf: x * (Word("a") == Word("a")) * all(y for y in "ab"),
    ],
)
def test_type_tests_on_other_objects_leave_sites_vectorized(function):
    model = infer(lambda leaf: function(sample("x", Choice(np.arange(50))), leaf))
    assert model.explain(Leaf()).costs["paths"].tolist() == [1]


def test_explain_names_the_type_test():
    sites = infer(lambda: divide(sample("x", Choice(np.arange(3))))).explain().slow_sites
    assert "except ZeroDivisionError" in sites["line"].item() and "type" in sites["advice"].item()


def test_array_operations_work_with_isinstance():
    @infer
    def model():
        x = sample("x", Choice(np.arange(2)))
        return (~(x > 0)).astype(int) + isinstance(x, int) + jnp.isinf(1 / x)

    assert model().values == [3, 1]


def test_inversion_stays_logical_in_an_expectation_that_needs_values():
    assert Choice(np.arange(4)).expectation(lambda x: [5, 7][int(~(x > 0))]) == approx(5.5)


def test_inverting_python_bool_raises_and_names_type_test():
    @infer
    def model():
        is_tall = sample("x", Choice(np.arange(2))) > 0
        return ~is_tall if is_tall is True else 0

    with pytest.raises(ModelError, match=r"(?s)logical_not.*type test.*is True"):
        model()
