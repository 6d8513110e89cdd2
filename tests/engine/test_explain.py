"""`explain`, against analytic results and the results of direct calls."""

import functools
import json
import math
import pickle
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from gricean.inference import Choice, Explanation, ModelError, infer, require
from numpyro import deterministic, factor, handlers, plate, sample
from scipy.stats import norm, poisson
from test_random_programs import THETA, build_engine_model, enumerate_brute_force, generate_program

MEANING = {"none": lambda n: n == 0, "some": lambda n: n > 0, "all": lambda n: n == 3}
INF, NAN = math.inf, math.nan


@pytest.fixture
def scalar_listener(pick):
    @infer
    def literal(utterance):
        state = pick("state", [0, 1, 2, 3])
        require(MEANING[utterance](state))
        return state

    @infer
    def speaker(state, alpha):
        utterance = sample("utterance", Choice(list(MEANING)))
        deterministic("letters", len(utterance))
        factor("informative", alpha * literal(utterance).log_prob(state))
        factor("cost", -0.1 * len(utterance))
        return utterance

    @infer
    def listener(utterance, alpha=2.0):
        state = pick("state", [0, 1, 2, 3])
        sample("heard", speaker(state, alpha), obs=utterance)
        return state

    return listener


def assert_close(actual, expected, **tolerance):
    np.testing.assert_allclose(
        np.asarray(actual, float), expected, **{"rtol": 1e-9, "atol": 1e-11} | tolerance
    )


def test_each_factor_has_its_own_column(scalar_listener):
    table = scalar_listener.explain("some").find("speaker", state=3).table
    assert list(table) == ["value", "prior", "informative", "cost", "letters", "probability"]
    assert table["value"].tolist() == ["none", "some", "all"]
    some = math.exp(-0.1) / 9
    assert_close(table["prior"], [1 / 3] * 3)
    assert_close(table["informative"], [-INF, -2 * math.log(3), 0])
    assert_close(table["cost"], [NAN, -0.4, -0.3])
    assert_close(table["letters"], [4, 4, 3])
    assert_close(table["probability"], [0, some / (1 + some), 1 / (1 + some)])


def test_the_tree_has_each_agent_once(scalar_listener):
    report = scalar_listener.explain("some")
    assert isinstance(report, Explanation) and all(x.complete for x in report.agents)
    assert [x.arguments for x in report.consulted] == [{"state": n, "alpha": 2.0} for n in range(4)]
    assert [(x.level, x.model) for x in report.agents] == [
        (0, "listener"),
        *[(1, "speaker")] * 4,
        *[(2, "literal")] * 3,
    ]
    assert report.consulted[0].consulted == report.consulted[3].consulted
    assert_close(report.choice.probs, scalar_listener("some").probs)
    assert_close(report.find("literal", utterance="some").choice.prob(2), 1 / 3)
    with pytest.raises(ModelError, match=r"no such agent. It has speaker\(state=0"):
        report.find("speaker", state=7)


def test_text_names_line_that_rejected_value(scalar_listener):
    text = str(scalar_listener.explain("some"))
    assert re.search(
        r"require is at test_explain.py, line \d+: require\(MEANING\[utterance\]\(state\)\)", text
    )
    assert re.search(r"none +0.3333 +ruled out", text) and "Where the time went" in text


def test_data_frame_and_plot(scalar_listener):
    report = pickle.loads(pickle.dumps(scalar_listener.explain("some")))
    frame = report.to_frame()
    row = frame.query("call == 'speaker(state=3, alpha=2)' and value == 'all' and site == 'cost'")
    assert row[["level", "kind", "number"]].to_numpy().tolist() == [[1, "factor", -0.3]]
    assert set(frame["kind"]) == {"prior", "factor", "observation", "require", "deterministic", "probability"}
    panels = report.plot().figure.axes
    assert [x.get_title() for x in panels] == ["literal", "speaker", "listener"]
    assert_close(panels[0].images[0].get_array(), [[1, 0, 0, 0], [0, 1 / 3, 1 / 3, 1 / 3], [0, 0, 0, 1]])
    plt.close("all")


def test_a_factor_keeps_its_kind_within_a_plate_or_a_mask():
    @infer
    def model():
        x = sample("x", Choice([0, 1]))
        with plate("items", 2):
            factor("repeated", -1.0 * x)
        with handlers.mask(mask=x == 1):
            factor("masked", -3.0)
        return x

    report = model.explain()
    assert list(report.table) == ["value", "prior", "repeated", "masked", "probability"]
    assert set(report.to_frame()["kind"]) == {"prior", "factor", "probability"}
    assert_close(report.table[["repeated", "masked"]], [[0, 0], [-2, -3]])


def test_factor_is_averaged_over_latent_choices(pick):
    @infer
    def model():
        x, hidden = pick("x", [0, 1], [1, 3]), pick("hidden", [1, 2, 3])
        require(hidden > 1 + x)
        factor("size", jnp.log(1.0 * hidden))
        deterministic("centred", hidden - 2.5)
        deterministic("both", jnp.array([x, -hidden]))
        deterministic("log", jnp.log(1.0 * x))
        return x

    table = model.explain().table
    assert_close(table["prior"], [1 / 4, 3 / 4])
    assert_close(table[["require", "size"]], np.log([[2 / 3, 2.5], [1 / 3, 3]]))
    assert_close(table[["centred", "both[0]", "both[1]", "log"]], [[0.1, 0, -2.6, -INF], [0.5, 1, -3, 0]])
    assert_close(table["probability"], [5 / 14, 9 / 14])


def test_deterministic_labels_are_recorded():
    @infer
    def model():
        n = sample("n", Choice([1, 2, 3, 4]))
        deterministic("size", "big" if n > 1 else "small")
        return n % 2

    assert model.explain().table["size"].tolist() == [pytest.approx({"small": 0.5, "big": 0.5}), "big"]


def test_columns_keep_site_order_and_have_unique_names():
    @infer
    def model():
        n = sample("n", Choice([1, 2, 3, 4]))
        require(n != 2)
        factor("prior", -1.0 * n)
        require(n != 3)
        return {"probability": n}

    table = model.explain().table
    assert list(table) == ["value_probability", "prior", "require", "prior (2)", "require (2)", "probability"]
    assert_close(table.iloc[:, 2:5], [[0, -1, 0], [-INF, NAN, NAN], [0, -3, -INF], [0, -4, 0]])


def test_many_sites_of_one_line_share_a_column():
    @infer
    def coin(flips):
        p = sample("p", Choice(np.array([0.2, 0.5])))
        for i, x in enumerate(flips):
            sample(f"flip {i}", dist.Bernoulli(p), obs=x)
        return p

    assert_close(coin.explain([1] * 50).table["flip 0 … flip 49"], 50 * np.log([0.2, 0.5]))


def test_an_impossible_model_is_explained(pick):
    @infer
    def model():
        n = pick("n", [1, 2])
        require(n > 1)
        sample("seen", Choice([1]), obs=n)
        return n

    report = model.explain()
    assert_close(report.table[["require", "seen", "probability"]], [[-INF, NAN, 0], [0, -INF, 0]])
    assert "impossible" in report.notes[0]


def test_rejected_execution_that_raises_is_omitted_with_note():
    @infer
    def model():
        n = sample("n", Choice([0, 1, 2]))
        require(n > 0)
        return 1 / n

    report = model.explain()
    assert_close(report.table[["value", "prior"]], [[1, 1 / 3], [0.5, 1 / 3]])
    assert "a prior of 0.3333" in report.notes[0] and "require(n > 0)" in report.notes[1]


def test_draw_from_impossible_model_keeps_its_prior_mass(pick):
    @infer
    def literal(least):
        n = pick("n", [1, 2])
        require(n >= least)
        return n

    @infer
    def speaker():
        word = sample("word", Choice([1, 2, 3]))
        require(sample("guess", literal(word)) == 2)
        return word

    report = speaker.explain()
    assert_close(report.table["prior"][:2], [1 / 3, 1 / 3])
    assert "a prior of 0.3333" in report.notes[0]


def test_conditions_apply_in_the_order_of_the_code(pick):
    @infer
    def model():
        n = pick("n", range(1, 11))
        require(n <= 9)
        require(n % 2 == 0)
        return "x"

    report = model.explain()
    assert_close(report.table[["require", "require (2)"]], np.log([[0.9, 4 / 9]]))
    assert re.search(r"require \(2\) is at .*n % 2", str(report))


@pytest.mark.parametrize(
    "hide", [lambda f: lambda x: jax.vmap(f)(jnp.array([x]))[0], jax.jit, functools.cache]
)
def test_calls_inside_cache_jit_or_vmap_mark_report_incomplete(hide):
    inner = infer(lambda p: sample("coin", dist.Bernoulli(p)))
    hidden = hide(lambda p: inner(p).mean)
    report = infer(lambda: hidden(sample("p", Choice([0.2, 0.4]))) > 0).explain()
    assert not report.complete and "cache, jit or vmap" in report.notes[0]


def test_distributions_may_be_recorded_and_returned(pick):
    inner = infer(lambda n: sample("x", Choice([0, 1], [1, n])))

    @infer
    def model():
        n = pick("n", [1, 3])
        deterministic("belief", inner(n))
        deterministic("first", inner(3))
        return n

    report = model.explain()
    assert report.table["first"].tolist() == ["Choice(1: 0.75, 0: 0.25)"] * 2 and "belief" in str(report)
    assert "0.75" in str(infer(lambda: inner(sample("n", Choice([1, 3])))).explain())


def test_column_that_cannot_be_computed_is_nan():
    @infer
    def model():
        x = sample("x", dist.Uniform(0, 1))
        deterministic("odds", x / (1 - x))
        return x > 0.25

    table = model.explain().table
    assert_close(table[["odds", "probability"]].T, [[NAN, NAN], [0.25, 0.75]], atol=1e-5)


@pytest.mark.slow
def test_vector_is_shown_by_first_element():
    table = infer(lambda: sample("p", dist.Dirichlet(np.ones(3)))).explain().table
    edges = np.clip([[x.left, x.right] for x in table["value[0]"]], 0, 1)
    assert_close(table["probability"], (1 - edges[:, 0]) ** 2 - (1 - edges[:, 1]) ** 2, atol=1e-5)


def test_sampled_agents_have_positive_posterior_probability():
    @infer
    def speaker(state):
        return (state + sample("noise", Choice(np.arange(3)))) % 300

    @infer
    def listener(heard):
        state = sample("state", Choice(np.arange(300)))
        sample("heard", speaker(state), obs=heard)
        return state

    assert {x.arguments["state"] for x in listener.explain(7).consulted} == {5, 6, 7}


def test_methods_are_distinguished_by_instance():
    class Person(str):
        @infer
        def act(self):
            return sample("act", Choice([0, 1], [1, len(self)]))

    ann, bo = Person("Ann"), Person("Bo")
    report = infer(lambda: sample("a", ann.act()) + sample("b", bo.act())).explain()
    assert [(x.arguments, x.after) for x in report.consulted] == [({"self": ann}, {}), ({"self": bo}, {})]


@pytest.mark.slow
@pytest.mark.parametrize("steps", [30, INF])
def test_rejected_executions_are_truncated(steps):
    @infer
    def model():
        n = 0
        while n < steps:
            if (flip := sample(f"flip {n}", Choice([0, 1]))) and n == 3:
                break
            require(flip == 0 and n < 3)
            n += 1
        return n

    report = model.explain()
    assert report.table[["value", "probability"]].to_numpy().tolist() == [[3, 1]] and report.notes


def test_continuous_values_are_binned():
    @infer
    def literal(theta):
        height = sample("height", dist.Normal(0, 1))
        require(height > theta)
        deterministic("above", height - theta)
        return height

    table = literal.explain(0.3).table
    low, high = pd.IntervalIndex(table["value"]).left, pd.IntervalIndex(table["value"]).right
    prior, accepted_mass = (
        norm.cdf(high) - norm.cdf(low),
        norm.cdf(np.maximum(high, 0.3)) - norm.cdf(np.maximum(low, 0.3)),
    )
    assert_close(table["prior"], prior, atol=1e-5)
    assert_close(np.exp(table["require"]), accepted_mass / prior, atol=1e-5)
    assert_close(table["probability"], accepted_mass / norm.sf(0.3), atol=1e-5)
    assert_close(table["above"].iloc[-1], norm.pdf(low[-1]) / norm.sf(low[-1]) - 0.3, atol=1e-4)


def test_agents_of_continuous_choices_have_concrete_arguments():
    @infer
    def speaker(height):
        return sample("word", Choice(["tall", "short"], logits=jnp.array([height, 0.0])))

    @infer
    def listener():
        height, count = sample("height", dist.Uniform(0, 4)), sample("count", dist.Poisson(2.0))
        sample("heard", speaker(height), obs="tall")
        return {"height": height, "count": count}

    report = listener.explain()
    assert len(report.consulted) > 3 and not report.complete
    for agent in report.consulted:
        height = agent.arguments["height"]
        assert 0 < height < 4
        assert_close(agent.table["probability"][0], 1 / (1 + math.exp(-height)))
    counts = report.marginal("count").iloc[:5]
    assert counts["count"].tolist() == [0, 1, 2, 3, 4]
    assert_close(counts["probability"], poisson(2).pmf(range(5)), atol=1e-5)


def test_agents_within_an_expectation_and_a_closure():
    @infer
    def outer():
        shift = sample("shift", Choice(np.array([0, 10])))
        inner = infer(lambda n: sample("x", Choice([0, 1])) * n + shift)
        factor("mean", Choice(np.array([1, 2])).expectation(lambda n: inner(n).mean))
        return shift

    report = outer.explain()
    actual = [(x.after["shift"], x.arguments["n"], x.table["value"].tolist()) for x in report.consulted]
    assert actual == [(0, 1, [0, 1]), (0, 2, [0, 2]), (10, 1, [10, 11]), (10, 2, [10, 12])]


@pytest.mark.slow
def test_a_large_model_gives_a_short_report():
    @infer
    def agent(x, depth):
        y = sample("y", Choice(np.arange(200)))
        factor("near", -abs(x - y) / 10)
        if depth:
            sample("seen", agent(y, depth - 1), obs=x)
        return y

    report = agent.explain(5, 12)
    assert len(report.table) == 200 and len(report.agents) <= 150
    assert len(str(report).split("\n")) < 130 and len(report._repr_html_()) < 200_000


def test_the_likeliest_values_and_the_informative_agents_are_shown():
    @infer
    def speaker(state):
        return sample("word", Choice(list("abcdefgh"), np.arange(8) if state in (2, 5) else np.eye(8)[7]))

    text = str(infer(lambda: sample("said", speaker(sample("state", Choice(list(range(12))))))).explain())
    assert re.findall(r"speaker\(state=(\d+)", text) == ["2", "5", "0", "11"]

    @infer
    def scale():
        x = sample("x", Choice(np.arange(40)))
        require(x > 0)
        factor("high", x / 20)
        return x

    text = str(scale.explain())
    assert re.findall(r"^ +(\d+) ", text, re.MULTILINE) == [*map(str, range(28, 40))]
    assert "the 12 likeliest of 40 values (1 ruled out)" in text


def test_long_labels_are_distinct_and_do_not_overlap():
    states = [("unknown",) * 8 + (n,) for n in range(22)]
    speaker = infer(lambda state: sample("word", Choice(states[:8])))
    report = infer(lambda: sample("said", speaker(sample("state", Choice(states))))).explain()
    assert "(state=('unknown', 'unknown', … 21))" in str(report)
    figure = report.plot().figure
    rows, columns = figure.axes[0].get_yticklabels(), figure.axes[0].get_xticklabels()
    assert len({x.get_text() for x in rows}) == 22 and len({x.get_text() for x in columns}) == 8
    panels = [x.get_tightbbox() for x in figure.axes]
    assert all(figure.bbox.contains(*x.min) and figure.bbox.contains(*x.max) for x in panels)
    for boxes in (panels, [x.get_window_extent() for x in rows]):
        assert all(x.count_overlaps(boxes) == 1 for x in boxes)
    plt.close("all")


def test_markup_in_labels_is_escaped():
    markup = "<script>$a$ & $\\b$</script>"

    @infer
    def inner(word):
        said = sample(markup, Choice([word, "b"]))
        factor(markup + "!", 0.0 if said == "b" else -INF)  # </details><script>
        deterministic("<i>", markup)
        return said

    report = infer(lambda word: sample("x", inner(word))).explain(markup)
    html = report._repr_html_()
    assert "<script" not in html and "<i>" not in html and not re.search(r"(?<!<span>)\$", html)
    assert html.count("<details") == html.count("</details>")
    report.plot().figure.canvas.draw()
    plt.close("all")


def test_costs_count_calls_and_executions(scalar_listener, kind):
    costs = scalar_listener.explain("some").costs.set_index("model").loc[["listener", "speaker", "literal"]]
    expected = [[1, 0, 4], [4, 0, 12], [3, 9, 12]] if kind is list else [[1, 0, 1], [1, 0, 3], [3, 0, 3]]
    assert costs[["calls", "shared", "paths"]].to_numpy().tolist() == expected
    assert costs["largest_array"].max() == (0 if kind is list else 4) and (costs["seconds"] > 0).all()


FALLBACK_TRIGGERS = {
    "jnp.where": lambda x: 1.0 if x > 1 else 0.0,
    "table that it indexes": lambda x: [1.0, 2.0, 3.0][x],
    "not in a dict": lambda x: {0: 1.0, 1: 2.0, 2: 3.0}[x],
    "jnp functions": lambda x: math.exp(x),
    "math and NumPy": lambda x: norm.logpdf(x),
    "a mask": lambda x: jnp.arange(3.0)[:x].sum(),
    "its text": lambda x: len(f"{x}"),
    "gave a TypeError": lambda x: len(json.dumps(x)),
}


@pytest.mark.parametrize("advice", FALLBACK_TRIGGERS)
@pytest.mark.parametrize("nested", [False, True])
def test_sequential_site_is_reported_with_its_cause(advice, nested):
    @infer
    def inner(x):
        return FALLBACK_TRIGGERS[advice](x) + sample("coin", Choice(np.arange(2)))

    @infer
    def model():
        x = sample("x", Choice(np.arange(3)))
        return inner(x).mean if nested else FALLBACK_TRIGGERS[advice](x)

    ((model, site, values, line, actual, _),) = model.explain().slow_sites.to_numpy()
    assert (model, site, values) == ("model", "x", 3) and f'"{advice}": lambda' in line and advice in actual


def test_a_return_value_that_causes_a_fallback_has_specific_advice():
    @infer
    def model():
        x = sample("x", Choice(np.arange(3)))
        return lambda: x

    assert "Return finite numbers" in model.explain().slow_sites["advice"].item()


def test_list_site_is_reported_as_sequential(scalar_listener, kind):
    sites = scalar_listener.explain("some").slow_sites
    assert sites["site"].tolist() == ["state", "state", "utterance"][0 if kind is list else 2 :]
    assert 'sample("utterance"' in sites["line"].iloc[-1]


def test_errors_are_those_of_a_plain_call(scalar_listener):
    with pytest.raises(KeyError):
        infer(lambda: {}[sample("x", Choice([1]))]).explain()
    with pytest.raises(ModelError, match="NaN"):
        infer(lambda: factor("f", NAN) or 1).explain()
    with pytest.raises(ModelError, match="concrete values"):
        jax.jit(lambda alpha: scalar_listener.explain("some", alpha))(1.0)


@pytest.mark.slow
def test_plain_call_does_not_import_explanation_module():
    code = "from gricean.inference import infer; import sys; infer(lambda: 1)(); print(*sys.modules)"
    assert "inference.explanation" not in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_documented_output_matches_actual_output():
    page = (Path(__file__).parents[2] / "docs" / "guides" / "explaining.md").read_text(encoding="utf-8")
    code, documented_output = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    exec(code, scope := {})
    plt.close("all")
    assert str(scope["why"]).startswith(documented_output)


@pytest.mark.parametrize("seed", range(40))
def test_columns_of_random_programs_multiply_to_probabilities(seed):
    models = generate_program(seed)
    report = build_engine_model(models, ["lists", "arrays", "mixed"][seed % 3], seed).explain(2, 1, THETA)
    table, (expected, _) = report.table, enumerate_brute_force(models, 2, 1, THETA)
    assert {x: p for x, p in zip(table["value"], table["probability"], strict=True) if p} == pytest.approx(
        expected
    )
    for agent in report.agents:
        table, evidence = agent.table, math.exp(agent.choice.log_evidence)
        assert_close(table["probability"], [agent.choice.prob(x) for x in table["value"]])
        weights = table["prior"] * np.exp(table.iloc[:, 2:-1].sum(axis=1))
        assert_close(weights, table["probability"] * weights.sum())
        assert weights.sum() == pytest.approx(evidence)


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        (xr.DataArray([1.0, 2.0], name="alpha").mean(), "1.5"),
        (xr.DataArray([1.0, 2.0]), "[1, 2]"),
        (xr.DataArray(np.zeros((2, 9))), "<array of 2 × 9>"),
        ([frozenset("cab")], "[{'a', 'b', 'c'}]"),
    ],
)
def test_title_abbreviates_xarray_values_and_sets(argument, expected):
    @infer
    def agent(setting):
        return sample("side", Choice(["a", "b"]))

    assert f"agent(setting={expected})" in str(agent.explain(argument))


def test_leaf_agents_do_not_displace_agents_that_consult_others():
    @infer
    def channel(word):
        return sample("heard", Choice([word, "noise"]))

    @infer
    def speaker(state):
        return sample("word", channel(state))

    @infer
    def listener():
        state = sample("state", Choice(["a", "b", "c"]))
        sample("heard", channel(sample("word", speaker(state))), obs="noise")
        return state

    children = re.findall(r"^├ (\S+)", str(listener.explain()), re.MULTILINE)
    assert children[:3] == [f"speaker(state={state!r})" for state in "abc"]
