"""Random nested programs, checked against a brute-force sum that shares no code with the engine.

A program is a list of models, each of which may call the ones before it. A model is a list of statements and
an expression to return. Expressions are functions of the variables so far, of which the first is the
argument. The models share one mutable number. A callee can read it, and each execution's writes are undone.
"""

import math
import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, Domain, ModelError, infer, require, tabulate

pytestmark = pytest.mark.slow

THETA = np.array([0.7, 1.3, 0.4])


def generate_expression(rng, count):
    i, j, k = rng.randrange(count), rng.randrange(count), rng.randrange(3)
    plain = [lambda v: v[i], lambda v: v[-1], lambda v: (v[i] + v[j]) % 3, lambda v: abs(v[i] - k)]
    python_specific = [
        lambda v: (v[i] > 0) + (v[j] > k),
        lambda v: v[i] * 100 // 100,
        lambda v: 0 + (2 ** -v[i] < 0.4),
    ]
    return rng.choice(plain * 2 + python_specific)


def generate_statement(rng, count, level, may_branch=True):
    """Every statement adds one variable, so that later ones can use any."""
    kinds = ["choose", "choose", "flip", "require", "tilt", "log", "bounded", "store", "load"] + [
        "branch"
    ] * may_branch
    kind = rng.choice(kinds + ["draw", "observe", "utility", "expect"] * (level > 0))
    values = rng.choices(range(4), k=rng.randint(1, 4))
    return {
        "kind": kind,
        "values": values,
        "weights": [1.0] + [rng.choice([0.0, 0.5, 2.0]) for _ in values[1:]],
        "e": generate_expression(rng, count),
        "f": generate_expression(rng, count),
        "t": rng.randrange(3),
        "callee": rng.randrange(max(level, 1)),
        "coin": rng.random() < 0.5,
        "dtype": rng.choice([np.int64, np.int8, np.uint8]),
        "passing": rng.choice(["argument", "closure", "object"]),
        "then": generate_statement(rng, count, level, False) if kind == "branch" else None,
    }


def generate_program(seed):
    rng = random.Random(seed)
    models = []
    for level in range(3):
        body = [
            generate_statement(rng, 1, level)
            | {"kind": "choose", "values": [0, 1, 2], "weights": [1.0, 2.0, 0.5]}
        ]
        body += [generate_statement(rng, 2 + i, level) for i in range(rng.randint(1, 3))]
        first, second = generate_expression(rng, len(body) + 1), generate_expression(rng, len(body) + 1)
        pair = level == 2 and rng.random() < 0.5
        models.append((body, (lambda v, a=first, b=second: (a(v), b(v))) if pair else first))
    return models


def enumerate_brute_force(models, level, argument, theta, memory=0):
    """Return the probability of each value, and the total weight."""

    def step(s, v, memory):
        kind, e, f, t = s["kind"], s["e"](v), s["f"](v), theta[s["t"]]
        if kind == "branch":
            return step(s["then"], v, memory) if e > 0 else [(0, 1.0, memory)]
        if kind in ("store", "load"):
            return [(memory, 1.0, (memory + e) % 3 if kind == "store" else memory)]
        return [(x, weight, memory) for x, weight in list_weighted_values(s, e, f, t, memory)]

    def list_weighted_values(s, e, f, t, memory):
        kind = s["kind"]
        if kind == "bounded":
            return [(e, (e <= f + 1) / (f + 2))]
        if kind == "choose":
            weights = [w * (t + e if i == 0 else 1) for i, w in enumerate(s["weights"])]
            return [(x, w / sum(weights)) for x, w in zip(s["values"], weights, strict=True)]
        if kind == "flip":
            return [(0, 1 - (p := e / (e + t))), (1, p)]
        if kind in ("require", "tilt", "log"):
            return [(e, {"require": float(e != f or e == 1), "tilt": math.exp(t * e), "log": e**t}[kind])]
        inner, _ = enumerate_brute_force(models, s["callee"], e, theta, memory)
        if kind == "draw":
            return list(inner.items())
        if kind == "expect":
            return [(e, math.exp(sum(p * t * x for x, p in inner.items())))]
        return [(f, inner.get(f, 0.0) ** (t if kind == "utility" else 1))]

    body, result = models[level]
    executions = [([argument], 1.0, memory)]
    for s in body:
        executions = [
            ([*v, x], weight * w, m) for v, weight, old in executions for x, w, m in step(s, v, old) if w > 0
        ]
    totals = defaultdict(float)
    for v, weight, _ in executions:
        totals[result(v)] += weight
    total = sum(totals.values())
    return {x: weight / total for x, weight in totals.items()}, total


@dataclass
class Agent:
    def __init__(self, model, *arguments):
        self.model, self.arguments = model, arguments

    @infer
    def think(self):
        return numpyro.sample("thought", self.model(*self.arguments))


@tabulate
def evaluate_on_labels(function, labels):
    return function([int(label) for label in labels])


def build_engine_model(models, sites, seed):
    """With `sites="tabulated"`, choices, arguments and nested results are strings from domains."""
    is_tabulated = sites == "tabulated"
    evaluate = evaluate_on_labels if is_tabulated else lambda function, v: function(v)
    to_label, to_number = (tabulate(str), tabulate(int)) if is_tabulated else (lambda x: x, lambda x: x)
    memory = [[0] * 300, Counter(), deque([0]), np.zeros(300, int), SimpleNamespace(n=0)][seed % 5]

    def load():
        return memory.n if seed % 5 == 4 else memory[0] + 0

    def store(x):
        if seed % 5 == 4:
            memory.n = x
        else:
            memory[0] = x

    def callee(s, e, theta):
        e = to_label(e)
        if s["passing"] == "closure":
            return infer(lambda: numpyro.sample("thought", model(s["callee"], e, theta)))()
        return (
            Agent(model, s["callee"], e, theta).think()
            if s["passing"] == "object"
            else model(s["callee"], e, theta)
        )

    def step(s, v, name, theta):
        kind, e, f, t = s["kind"], evaluate(s["e"], v), evaluate(s["f"], v), theta[s["t"]]
        arrays = {"lists": False, "arrays": True}.get(sites, s["coin"])
        if kind == "branch":
            return step(s["then"], v, name, theta) if e > 0 else 0
        if kind == "choose":
            values = np.array(s["values"], s["dtype"]) if arrays else s["values"]
            if is_tabulated or sites == "domains":
                values = Domain(map(to_label, s["values"]))
            return numpyro.sample(name, Choice(values, [t + e, *s["weights"][1:]]))
        if kind == "flip":
            return numpyro.sample(name, dist.Bernoulli(e / (e + t)) if arrays else Choice([0, 1], [t, e]))
        if kind in ("store", "load"):
            before = load()
            store((before + e) % 3 if kind == "store" else before)
            return before if seed % 5 != 3 else int(before)
        if kind == "bounded":
            if s["coin"]:
                numpyro.factor(name, dist.Uniform(-0.5, f + 1.5).log_prob(e))
            else:
                numpyro.sample(name, dist.DiscreteUniform(0, f + 1), obs=e)
        elif kind == "require":
            require((e != f) | (e == 1))
        elif kind in ("tilt", "log"):
            numpyro.factor(name, t * (e if kind == "tilt" else jnp.log(1.0 * e)))
        elif kind == "draw":
            return numpyro.sample(name, callee(s, e, theta))
        elif kind == "expect":
            numpyro.factor(name, callee(s, e, theta).expectation(lambda x: t * to_number(x)))
        elif kind == "observe":
            numpyro.sample(name, callee(s, e, theta), obs=to_label(f))
            return f
        else:
            numpyro.factor(name, t * callee(s, e, theta).log_prob(to_label(f)))
            return f
        return e

    @infer
    def model(level, argument, theta):
        body, result = models[level]
        v = [argument]
        for i, s in enumerate(body):
            v.append(step(s, v, f"site {level}.{i}", theta))
        return to_label(evaluate(result, v)) if level < 2 else evaluate(result, v)

    return model


def pair_seeds_with_tunings(**seeds_by_tuning):
    cases = [(seed, name) for name, seeds in seeds_by_tuning.items() for seed in seeds]
    return pytest.mark.parametrize(("seed", "tuning"), cases, indirect=["tuning"])


@pair_seeds_with_tunings(default=range(200), all_small=range(30), all_large=range(10))
def test_direct_calls_agree_with_brute_force(seed, tuning):
    models = generate_program(seed)
    expected, total = enumerate_brute_force(models, 2, 1, THETA)
    for sites in ("lists", "arrays", "mixed", "tabulated" if seed % 4 else "domains"):
        model = build_engine_model(models, sites, seed)
        if not expected:
            with pytest.raises(ModelError, match="impossible"):
                model(2, 1, THETA)
            continue
        actual = model(2, 1, THETA)
        assert {
            x: p for x, p in zip(actual.values, actual.probs.tolist(), strict=True) if p
        } == pytest.approx(expected)
        assert actual.log_evidence == pytest.approx(math.log(total))


@pair_seeds_with_tunings(default=range(0, 30, 2), all_small=range(30, 36), all_large=range(1, 30, 2))
def test_compiled_rows_and_gradients_agree_with_brute_force(seed, tuning):
    assert_compiled_rows_match(seed, ["lists", "arrays", "mixed"][seed % 3], [1, 0, 2, 1])


@pair_seeds_with_tunings(default=range(40, 46), all_small=range(46, 48), all_large=range(48, 50))
def test_compiled_encoded_rows_and_gradients_agree_with_brute_force(seed, tuning):
    assert_compiled_rows_match(seed, "tabulated", Domain(range(3)).encode([1, 0, 2, 1]))


def assert_compiled_rows_match(seed, sites, arguments):
    models = generate_program(seed)
    model = build_engine_model(models, sites, seed)
    values = list({x for argument in arguments for x in enumerate_brute_force(models, 2, argument, THETA)[0]})
    projection = np.random.default_rng(seed).normal(size=(len(values) + 1, len(arguments)))

    def compute_expected(theta):
        rows = [enumerate_brute_force(models, 2, argument, theta) for argument in arguments]
        return np.array([[*(probs.get(x, 0.0) for x in values), total] for probs, total in rows]).T

    def compute_actual(theta):
        rows = model.over({"argument": arguments}, level=2, theta=theta)
        table = jnp.stack([*(rows.prob(x) for x in values), jnp.exp(rows.log_evidence)])
        return (projection * table).sum(), table

    gradient, table = jax.jit(jax.grad(compute_actual, has_aux=True))(THETA)
    np.testing.assert_allclose(table, compute_expected(THETA), rtol=1e-9, atol=1e-12)
    differences = [
        (projection * (compute_expected(THETA + h) - compute_expected(THETA - h))).sum() / 2e-6
        for h in 1e-6 * np.eye(3)
    ]
    np.testing.assert_allclose(gradient, differences, rtol=1e-5, atol=1e-7)
