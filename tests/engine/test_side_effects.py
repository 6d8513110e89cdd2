"""A mutation of any object that a model can reach is rolled back after the execution, or raises."""

import array
import bisect
import functools
import heapq
import itertools
import logging
import pickle
import random
import sys
from collections import ChainMap, Counter, OrderedDict, UserList, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from gricean.inference import Choice, ModelError, infer, require
from gricean.inference.memoization.environment import Environment
from numpyro import factor, sample
from pytest import approx
from scipy.sparse import lil_matrix


class PlainObject:
    def __init__(self):
        self.n = 0


class Slotted:
    __slots__ = ("n",)

    def __init__(self):
        self.n = 0


@dataclass
class Record:
    n: int = 0


@dataclass
class CustomInitRecord:
    def __init__(self):
        self.n = 0


def create_array_with_view():
    whole = np.zeros((300, 300))
    return {"whole": whole, "row": whole[7]}


# Each holder's factory, and the code that sets and gets a number in it. The initial number is 0.
HOLDERS = {
    "list": (lambda: [0], "h[0] = n", "h[0]"),
    "long list": (lambda: [0] * 5000, "h[4321] = n", "h[4321]"),
    "deep list": (lambda: [[({"a": [[0]]},)]], "h[0][0][0]['a'][0][0] = n", "h[0][0][0]['a'][0][0]"),
    "length": (list, "h.clear(); h.extend([1] * n)", "len(h)"),
    "set": (set, "g = h; g.clear(); g |= set(range(n))", "len(h)"),
    "Counter": (Counter, "h['a'] = n", "h['a']"),
    "OrderedDict": (lambda: OrderedDict(a=0), "h.update(a=n)", "h['a']"),
    "defaultdict": (lambda: defaultdict(int), "h.default_factory = lambda: n; h.clear()", "h['a']"),
    "deque": (lambda: deque([0], 1), "h.append(n)", "h[0]"),
    "UserList": (lambda: UserList([0]), "h[0] = n", "h[0]"),
    "ChainMap": (lambda: ChainMap({}, {"a": 0}), "h['a'] = n", "h['a']"),
    "array": (lambda: np.zeros(3), "g = h; g += n - h[0]", "int(h[1])"),
    "large array": (lambda: np.zeros((300, 300)), "h[200, 100] = n", "int(h[200, 100])"),
    "view": (create_array_with_view, "h['row'][3] = n", "int(h['whole'][7, 3])"),
    "ufunc": (lambda: np.zeros(3), "np.add(0, n, out=h)", "int(h[1])"),
    "array of lists": (lambda: np.fromiter([[0], []], object), "h[0][0] = n", "h[0][0]"),
    "object": (PlainObject, "h.n = n", "h.n"),
    "setattr": (PlainObject, "setattr(h, 'n', n)", "h.n"),
    "new attribute": (PlainObject, "h.other = n", "getattr(h, 'other', 0)"),
    "slots": (Slotted, "h.n = n", "h.n"),
    "dataclass": (Record, "h.n = n", "h.n"),
    "dataclass with its own init": (CustomInitRecord, "h.n = n", "h.n"),
    "namespace": (lambda: SimpleNamespace(n=0), "h.n = n", "h.n"),
    "class": (lambda: type("Settings", (), {"n": 0}), "h.n = n", "h.n"),
    "module": (lambda: vars(x := ModuleType("settings")).update(n=0) or x, "h.n = n", "h.n"),
    "DataFrame": (lambda: pd.DataFrame({"n": [0]}), "h.loc[0, 'n'] = n", "int(h.loc[0, 'n'])"),
    "Series": (lambda: pd.Series([0]), "h.iloc[0] = n", "int(h.iloc[0])"),
    "sparse matrix": (lambda: lil_matrix((2, 2)), "h[0, 1] = n", "int(h[0, 1])"),
    "read by name": (PlainObject, "h.n = n", "__import__('operator').attrgetter('n')(h)"),
}
UNRESTORABLE_HOLDERS = {"array.array": (lambda: array.array("i", [0]), "h[0] = n", "h[0]")}
SCOPE_TEMPLATES = {
    "argument": "{body}\nresult = model(holder)",
    "global": "h = holder\n{body}\nresult = model()",
    "closure": "def make(h):\n{indented}\n    return model\nresult = make(holder)()",
}
BETWEEN_EXECUTIONS = """
def put({h}n): {put}
@infer
def model({h}):
    n = sample("n", Choice(kind([1, 2, 3, 0]))) + {get}
    put({h}int(n))
    return {get}
"""
BETWEEN_CALLS = """
def put({h}n): {put}
@infer
def inner({h}):
    return sample("x", Choice([{get}]))
@infer
def model({h}):
    n = int(sample("n", Choice(kind([1, 2, 3, 0]))))
    put({h}n)
    found = inner({h}).mean
    put({h}0)
    return int(found + 10 * inner({h}).mean)
"""


def run_template(template, place, holder, put, get, kind):
    body = template.format(h="h, " * (place == "argument"), put=put, get=get)
    scope = {"infer": infer, "sample": sample, "Choice": Choice, "np": np, "holder": holder, "kind": kind}
    exec(SCOPE_TEMPLATES[place].format(body=body, indented=body.replace("\n", "\n    ")), scope)
    return scope["result"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "template", [BETWEEN_EXECUTIONS, BETWEEN_CALLS], ids=["between paths", "between calls"]
)
@pytest.mark.parametrize("place", SCOPE_TEMPLATES)
@pytest.mark.parametrize("name", HOLDERS)
def test_mutation_is_local_to_its_execution(name, place, template, kind):
    make, put, get = HOLDERS[name]
    result = run_template(template, place, holder := make(), put, get, kind)
    assert [result.prob(n) for n in range(4)] == approx([0.25] * 4)
    assert eval(get, {"h": holder}) == 0


@pytest.mark.parametrize(
    "template", [BETWEEN_EXECUTIONS, BETWEEN_CALLS], ids=["between paths", "between calls"]
)
@pytest.mark.parametrize("name", UNRESTORABLE_HOLDERS)
def test_irreversible_mutation_raises(name, template):
    make, put, get = UNRESTORABLE_HOLDERS[name]
    try:
        result = run_template(template, "global", make(), put, get, list)
    except ModelError as error:
        assert "Work on a copy" in str(error)
    else:
        assert [result.prob(n) for n in range(4)] == approx([0.25] * 4)


def test_mutation_missed_by_static_analysis_is_detected():
    push, add = heapq.heappush, bisect.insort

    @infer
    def inner(items):
        add(items, sample("x", Choice([1, 2])))
        return len(items)

    @infer
    def model(heap):
        push(heap, sample("n", Choice([1, 2, 3])))
        return len(heap) + inner([]).mean

    assert model(heap := []).values == [2] and heap == []


def test_global_and_nonlocal_variables_are_restored():
    scope = {"infer": infer, "sample": sample, "Choice": Choice, "total": 0}
    exec("@infer\ndef model():\n global total\n total += sample('n', Choice([1, 2]))\n return total", scope)
    position = 0

    @infer
    def walk():
        nonlocal position
        position += sample("n", Choice([1, 2]))
        return position

    assert scope["model"]().mean == walk().mean == 1.5 and scope["total"] == position == 0


def test_object_stored_by_caller_in_shared_state_is_tracked():
    settings = SimpleNamespace(urn=None)
    draw = infer(lambda: sample("x", Choice([1, 2])) * 0 + settings.urn.pop())

    @infer
    def model():
        settings.urn = [5, 7]
        return draw().mean

    assert model().values == [7]


def test_loop_variable_read_by_helper_is_part_of_cache_key():
    @infer
    def looping():
        def helper():
            return sample("x", Choice(range(floor, 4)))

        listener, total = infer(lambda: helper()), 0
        for floor in (1, 2, 3):  # noqa: B007
            total += listener().prob(3)
        return total

    assert looping().mean == approx(1 / 3 + 1 / 2 + 1)


def test_rows_with_equal_fields_and_different_state_are_distinct():
    first, second = CustomInitRecord(), CustomInitRecord()
    second.n = 1
    rows = {"x": [first, second], "d": [defaultdict(lambda: 0), defaultdict(lambda: 10)]}
    assert infer(lambda x, d: x.n + d["a"]).over(rows).mean.tolist() == [0, 11]


def test_dict_of_memoized_choices_is_reset_for_each_execution():
    strengths = {}

    def strength(who):
        if who not in strengths:
            strengths[who] = sample(who, Choice([1, 2]))
        return strengths[who]

    assert infer(lambda: strength("a") + strength("a") + strength("b"))().probs.tolist() == approx([0.25] * 4)


def test_object_returned_by_memoized_call_is_restored():
    made = infer(lambda: PlainObject())

    @infer
    def model():
        step, thing = sample("step", Choice([1, 2])), sample("thing", made())
        thing.n += step
        return thing.n

    assert model().values == [1, 2]


def test_mutated_argument_is_returned_as_copy_or_raises():
    @infer
    def step(state):
        state.n += sample("step", Choice([1, 2]))
        return state

    assert step(Record()).values == [Record(1), Record(2)]
    with pytest.raises(ModelError, match="Return a copy"):
        step(PlainObject())


def test_logs_and_counters_persist_and_do_not_disable_memoization(caplog, capsys):
    log, counts, by_depth, tally, stats = [], Counter(), defaultdict(list), {}, SimpleNamespace(n=0, bias=2)
    calls, call_counter, logger = 0, itertools.count(), logging.getLogger("test")

    class Agent:
        def __init__(self):
            self.calls, self.seen = 0, []

        @infer
        def think(self, depth):
            nonlocal calls
            calls += 1
            self.calls += 1
            self.seen.append("deep" if depth else "shallow")
            stats.n = stats.n + 1
            counts["think"] += 1
            tally["think"] = tally.get("think", 0) + 1
            by_depth[depth].append(1)
            log.append(depth)
            next(call_counter)
            logger.warning("depth %s", depth)
            print(f"call {calls}")
            if depth == 0:
                return sample("x", Choice(np.arange(2), [1, 3]))
            return self.think(depth - 1).mean / 2 + self.think(depth - 1).mean / 2

    agent = Agent()
    assert agent.think(30).mean == approx(0.75)
    found = [calls, agent.calls, len(agent.seen), stats.n, counts["think"], tally["think"], len(by_depth)]
    assert {*found, len(log), next(call_counter), len(caplog.records)} == {31}
    assert capsys.readouterr().out.splitlines()[-1] == "call 31"


def test_reading_counter_does_not_disable_memoization():
    calls, runs = 0, []

    @infer
    def agent(depth):
        nonlocal calls
        calls += 1
        runs.append(depth)
        if calls % 1000 == 0:
            print(calls)
        return agent(depth - 1).mean + agent(depth - 1).mean if depth else 1

    assert agent(30).mean == 2**30 and len(runs) == 31


class Tracer:
    def __init__(self):
        self.rows = []

    def add(self, *row):
        self.rows.append(row)

    def __len__(self):
        return len(self.rows)

    def frame(self):
        return pd.DataFrame(self.rows)


LOGGING_LINES = [
    "log.setdefault(d, []).append(u)",
    "(lambda *row: rows.append(row))(d, u)",
    "rows.extend([x for x in range(d)] if u else [])",
    "counts[u, d] += 1; print(counts[u, d], f'{rows}')",
    "log[u] = log.get(u, 0) + d",
    "seen.add((u, d))",
]
STATEFUL_LINES = [
    "tracer.add(d, u)",
    "rows.append((len(rows), u))",
    "counts[u, d] += 1; logging.debug('%d', counts[u, d])",
    "if (u, d) not in seen: seen.add((u, d))",
    "if len(rows) < 1000: rows.append(u)",
    "counts[u] += 1\n    if counts[u] % 1000 == 0: print(counts[u])",
    "if (u, d) not in memo: memo[u, d] = u + d\n    require(memo[u, d] >= 0)",
    "require(remembered(u, d) >= 0)",
    "require(costs[u, d] == 0)",
]
RECURSIVE_TEMPLATE = """
def remembered(u, d):
    if (u, d) in table:
        return table[u, d]
    value = u + d
    table[u, d] = value
    return value

@infer
def agent(s, d):
    runs.append(1)
    u = sample("u", Choice([0, 1]))
    {line}
    if d:
        factor("f", agent(u, d - 1).log_prob(s))
    return u
"""


@pytest.mark.parametrize("line", LOGGING_LINES + STATEFUL_LINES)
def test_logs_keep_execution_count_linear_and_read_state_is_restored(line):
    scope = globals() | {"tracer": Tracer(), "log": {}, "rows": [], "counts": Counter(), "seen": set()}
    scope |= {"memo": {}, "table": {}, "costs": defaultdict(float), "runs": []}
    exec(RECURSIVE_TEMPLATE.format(line=line), scope)
    assert scope["agent"](0, 8).prob(0) == approx(0.5)
    modified_names = [
        name for name in ["tracer", "log", "rows", "counts", "seen", "memo", "table", "costs"] if scope[name]
    ]
    if line in LOGGING_LINES:
        assert len(scope["runs"]) == 2 + 8 * 4 and len(modified_names) == 1
    else:
        assert modified_names == []


@pytest.mark.parametrize(
    "helper",
    [
        "if w not in d: d[w] = n\n    return d[w]",
        "if w in d: return d[w]\n    d[w] = n\n    return 0",
        "d[w] = d.get(w, 0) + n\n    return d[w]",
    ],
)
def test_stateful_dict_is_not_classified_as_memo(helper):
    scope = {"d": {}}
    exec(f"def use(w, n):\n    {helper}", scope)
    use = scope["use"]
    inner = infer(lambda: use("a", 0))
    outer = infer(lambda: use("a", sample("n", Choice([1, 2]))) * 0 + inner().mean)
    assert outer().values == [1, 2]


@pytest.mark.parametrize(
    "helper",
    [
        "own = {}\n    own['n'] = len(log)\n    return own['n']",
        "own = [0]\n    own[0] += len(log)\n    return own[0]",
        "n = 1\n    for _ in 'a':\n        if log[1:]: log.append(0); n = 2\n    return n",
        "n = 2\n    if log[1:]: print()\n    else: print(); n = 1\n    while 0 > n: 0\n    return n",
    ],
)
def test_list_that_is_read_is_not_classified_as_log(helper):
    scope = {"log": []}
    exec(f"def read():\n    {helper}\ndef write(n):\n    log.extend([0] * n)", scope)
    inner, write = infer(scope["read"]), scope["write"]
    outer = infer(lambda: write(sample("n", Choice([1, 2]))) or inner().mean)
    assert outer().values == [1, 2]


@pytest.mark.parametrize(
    "wrap", [enumerate, lambda x: zip(range(3), x, strict=True), lambda x: pd.Series(x).items()]
)
def test_wrapped_iterator_raises_instead_of_being_exhausted(wrap):
    @infer
    def learner(data):
        p = sample("p", Choice([0.2, 0.8]))
        for i, heads in data:
            sample(f"flip {i}", Choice([1, 0], [p, 1 - p]), obs=heads)
        return p

    with pytest.raises(ModelError, match="Work on a copy"):
        learner(wrap([1, 1, 1]))


def test_cache_does_not_leak_mutation_to_next_execution():
    prior = functools.cache(lambda: np.ones(3))

    @infer
    def changing():
        weights = prior()
        weights[sample("k", Choice([0, 1]))] *= 3
        return sample("s", Choice([0, 1, 2], weights))

    class Agent:
        @functools.cache  # noqa: B019
        def floor(self):
            return self.theta

        @functools.cached_property
        def ceiling(self):
            return self.theta + 1

        @functools.cached_property
        def mood(self):
            return sample("mood", Choice([0, 10]))

    @infer
    def stale(agent):
        agent.theta = sample("theta", Choice([1, 2]))
        return agent.floor() + agent.ceiling + agent.mood - agent.mood

    assert changing().probs.tolist() == approx([0.4, 0.4, 0.2]) and stale(Agent()).values == [3, 5]


def test_identity_test_distinguishes_equal_objects():
    scene = [{"colour": "red"}, {"colour": "red"}, {"colour": "blue"}]
    other = infer(lambda target: sample("i", Choice([i for i, x in enumerate(scene) if x is not target])))
    model = infer(lambda: sample("other", other(scene[sample("target", Choice([0, 1]))])))
    assert [model().prob(i) for i in range(3)] == approx([0.25, 0.25, 0.5])
    assert other.over({"target": scene[:2]}).prob(0).tolist() == [0, 0.5]


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random(),
        lambda: np.random.normal(),
        lambda rng=np.random.default_rng(0): rng.random(),  # noqa: B008
        lambda numbers=iter([0.0, 1.0, 2.0, 3.0]): next(numbers) + 0,  # noqa: B008
    ],
)
def test_external_randomness_raises(draw):
    @infer
    def model():
        x = sample("x", Choice([0, 1]))
        factor("noise", draw())
        return x

    with pytest.raises(ModelError, match=r"numpyro\.sample"):
        model()


def test_seeded_randomness_is_equal_in_every_execution():
    @infer
    def model():
        return sample("x", Choice([0, 1])) + np.random.default_rng(0).random() + random.Random(0).random()

    assert np.diff(model().values) == approx(1)


def create_untracked_source(values):
    """Return a function that cycles through `values`, with state that the engine does not track."""
    sys.gricean_test = itertools.cycle(values)
    return lambda: next(sys.gricean_test)


@pytest.mark.parametrize(
    "body",
    [
        lambda now: sample("x", Choice([now(), 5, 6][::-1])),
        lambda now: sample(f"x{now()}", Choice([5, 6])),
        lambda now: factor("f", 1.0 * now()) or sample("x", Choice([5, 6])),
        lambda now: sample("x", Choice([5, 6])) if now() == 0 else 7,
        lambda now: require(now() == 0) or sample("x", Choice([5, 6])),
    ],
)
def test_nondeterministic_replay_raises(body):
    with pytest.raises(ModelError, match="Run again with the same choices"):
        infer(body)(create_untracked_source([0, 1, 2]))


def test_option_order_may_differ_between_executions():
    order = create_untracked_source(itertools.permutations("abc"))
    result = infer(lambda: sample("x", Choice(words := order(), [ord(x) - 96 for x in words])))()
    assert [result.prob(x) for x in "abc"] == approx([1 / 6, 2 / 6, 3 / 6])


@pytest.mark.parametrize(
    "effect", [lambda: sample("s", Choice([1, 2])), lambda: factor("f", 1.0), lambda: require(True)]
)
def test_site_inside_cached_function_raises(effect):
    helper = functools.cache(lambda: effect())
    with pytest.raises(ModelError, match="cache"):
        infer(lambda: helper() or 0)()


def test_caches_without_skipped_sites_are_accepted():
    square = functools.cache(lambda x: x * x)
    coin = functools.cache(infer(lambda: sample("c", Choice([0, 1]))))

    @infer
    def model():
        strength = functools.cache(lambda who: sample(who, Choice([1, 2])))
        return square(strength("a")) - strength("a") + sample("coin", coin())

    assert model().mean == model().mean == approx(1.5)


def test_lapse_uses_environment_snapshot_from_call():
    @infer
    def listener(word, extra):
        thing = sample("thing", Choice(context + extra))
        require(word in thing)
        return thing

    context, extra = ["blue square"], ["green square"]
    results = [listener("blue", extra), listener.over({"word": ["blue"], "extra": [extra]})]
    context = ["blue circle", "red circle"]
    extra.append("red star")
    for result in results:
        assert result.with_lapse(0.1).probs.ravel().tolist() == approx([0.95, 0.05])
    assert context == ["blue circle", "red circle"] and extra == ["green square", "red star"]


@pytest.mark.parametrize(
    "condition",
    [
        lambda s: [s > 1, s < 3],
        lambda s: (s > n for n in (1, 2)),
        lambda s: {"a": s > 1},
        lambda s: (s % 2, 1),
    ],
)
def test_require_raises_on_collection_of_conditions(condition, pick):
    with pytest.raises(ModelError, match=r"require\(all"):
        infer(lambda: require(condition(pick("s", [0, 1, 2, 3]))) or 1)()


def test_require_tests_other_collections_for_emptiness():
    @infer
    def model():
        n = sample("n", Choice([0, 1, 2]))
        require({0, 1} & {n, 5})
        require([word for word in ["a", "bb"] if len(word) > n])
        return n

    assert model().values == [0, 1]


def test_two_derivative_rules_for_one_function_are_distinct():
    def create_floor_with_derivative(slope):
        function = jax.custom_jvp(jnp.floor)
        function.defjvp(lambda x, change: (jnp.floor(*x), slope * change[0]))
        return function

    model = infer(lambda x, f: factor("f", f(x)) or 1)
    assert [
        jax.grad(lambda x, f: model(x, f).log_evidence)(0.3, create_floor_with_derivative(k))
        for k in (1.0, 2.0)
    ] == [1, 2]


@infer
def die(sides):
    return sample("face", Choice(range(sides))) + sample("other", Choice(range(20)))


class Roller:
    @infer
    def roll(self):
        return sample("face", die(3))


def test_concurrent_calls_give_correct_results():
    with ThreadPoolExecutor(4) as threads:
        means = list(threads.map(lambda sides: float(die(sides).mean), range(20, 40)))
    assert means == approx([(sides - 1) / 2 + 9.5 for sides in range(20, 40)])


def test_models_can_be_pickled():
    for _ in range(2):
        assert pickle.loads(pickle.dumps(die))(3).mean == approx(10.5)
        assert pickle.loads(pickle.dumps(Roller().roll))().mean == approx(10.5)


def test_a_counter_may_name_array_sites():
    numbers = itertools.count()
    flips = infer(lambda: sum(sample(f"flip {next(numbers)}", Choice(np.arange(2))) for _ in range(2)))
    assert flips().probs.tolist() == approx([0.25, 0.5, 0.25])


def test_random_draw_after_call_does_not_prevent_lapse():
    rng = np.random.default_rng(0)
    result = infer(lambda rng: [x := sample("x", Choice([0, 1])), require(x)][0])(rng)
    rng.random()
    assert result.with_lapse(0.5).prob(0) == approx(0.25)


def test_cache_is_invalidated_when_its_inputs_are_mutated():
    settings = {"floor": 0}
    tall = functools.cache(lambda s: s >= settings["floor"])
    listener = infer(lambda: [s := sample("s", Choice([0, 1, 2])), require(tall(s))][0])
    belief = functools.cache(lambda: listener())

    @infer
    def model():
        settings["floor"] = sample("floor", Choice([0, 1, 2]))
        return sample("s", belief())

    assert model().prob(2) == model().prob(2) == approx((1 / 3 + 1 / 2 + 1) / 3)


def test_two_caches_of_one_function_are_both_invalidated():
    setting = {"t": 0}
    first, second = (functools.cache(lambda: setting["t"]) for _ in range(2))

    @infer
    def model():
        setting["t"] = sample("t", Choice([1, 2]))
        return first(), second()

    assert model().values == [(1, 1), (2, 2)]


def test_annotations_add_no_mutable_snapshots():
    @dataclass(frozen=True)
    class Game:
        words: list[str]

    class Scale(NamedTuple):
        steps: list[int]

    def model(game: Game, scale: Scale):
        def size(word: str) -> int:
            return len(word)

        return size(game.words[0]) + scale.steps[0]

    environment = Environment()
    environment.add_roots([model, Game(["a"]), Scale([1])])
    assert len(environment.snapshots) > 2 and environment.mutable_snapshots == []
