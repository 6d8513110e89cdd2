import itertools
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from conftest import reference
from gricean.models import comparison_class as cc
from gricean.models import rsa
from gricean.models.command import main
from scipy.stats import norm

SETTINGS = reference("comparison_class")["settings"]
parametrize_settings = pytest.mark.parametrize(
    "setting", SETTINGS, ids=[setting["name"] for setting in SETTINGS]
)


def get_mean_and_sd(normal):
    return normal["mu"], normal["sigma"]


@pytest.fixture(params=["double", "single"])
def tolerance(request):
    if request.param == "single":
        request.getfixturevalue("single_precision")
    return {"double": 1e-9, "single": 1e-5}[request.param]


@pytest.mark.slow
@parametrize_settings
def test_agents_match_webppl(setting, tolerance):
    def assert_close(actual, expected):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)

    people, alpha = get_mean_and_sd(setting["superordinate"]), setting["alpha"]
    grid = cc.height_grid(setting["bin_param"], people)
    assert_close(grid, setting["states"])
    for word, thresholds in cc.thresholds(grid).items():
        assert_close(thresholds, setting["thresholds"][word])
    for case in setting["L1"]:
        posterior = cc.pragmatic_listener(
            case["utterance"], get_mean_and_sd(case["subordinate"]), alpha, people, grid
        )
        assert_close(posterior.marginal("comparison_class").prob("superordinate"), case["p_superordinate"])
        assert_close(posterior.marginal("height").mean, case["expected_height"])
        for c, joint in case["joint"].items():
            assert_close(
                [posterior.prob({"comparison_class": c, "height": h}) for h in setting["states"]], joint
            )
    for case in setting.get("L0", []):
        game = cc.game(case["thresholds"], get_mean_and_sd(case["comparison_class"]), alpha, grid)
        assert_close(rsa.literal_listener(case["utterance"], game).probs, case["probs"])
    for case in setting.get("S1", []):
        utterance_distribution = rsa.speaker(
            case["state"], cc.game(case["thresholds"], get_mean_and_sd(case["comparison_class"]), alpha, grid)
        )
        assert_close(
            [utterance_distribution.prob(word) for word in case["probs"]], list(case["probs"].values())
        )


@parametrize_settings
def test_compiled_predictions_match_webppl(setting, tolerance):
    categories = {str(case["subordinate"]): get_mean_and_sd(case["subordinate"]) for case in setting["L1"]}
    table = cc.predict(
        setting["alpha"], setting["bin_param"], get_mean_and_sd(setting["superordinate"]), categories
    )
    table = table.set_index(["category", "utterance"])
    for case in setting["L1"]:
        for column, actual in table.loc[str(case["subordinate"]), case["utterance"]].items():
            assert actual == pytest.approx(case[column], abs=tolerance, rel=0)


def compute_reference_predictions(bins, mean, sd, alpha=5):
    """P(superordinate) and the expected height after "tall", summed over class, thresholds and height."""
    heights = np.arange(-3, 3 - 1e-9, 1 / bins)
    joint = np.zeros((2, len(heights)))
    for row, prior in zip(joint, [norm.pdf(heights, mean, sd), norm.pdf(heights)], strict=True):
        for low, high in itertools.product(heights - 0.5 / bins, heights + 0.5 / bins):
            literal = prior * np.array([heights > low, heights < high, heights < np.inf])
            utility = (literal / literal.sum(axis=1, keepdims=True)) ** alpha
            row += norm.pdf(heights, mean, sd) * utility[0] / utility.sum(axis=0)
    return joint[1].sum() / joint.sum(), joint.sum(axis=0) @ heights / joint.sum()


@pytest.mark.parametrize("bins", [2.3, 0.5, 0.1])
def test_bins_may_be_any_positive_number(bins, run):
    code, stdout_text = run("--bins", str(bins), "--format", "json")
    tall = json.loads(stdout_text)[0]
    assert code == 0
    np.testing.assert_allclose(
        [tall["p_superordinate"], tall["expected_height"]], compute_reference_predictions(bins, 1, 0.5)
    )


def test_fractional_bins_match_webppl():
    tall = cc.predict(bins=2.3).iloc[0]
    assert tall["p_superordinate"] == pytest.approx(0.5801488658182415, abs=1e-9)
    assert tall["expected_height"] == pytest.approx(1.1119142874855348, abs=1e-9)


def p_superordinate(alpha, mean, sd):
    return cc.pragmatic_listener("tall", (mean, sd), alpha).marginal("comparison_class").prob("superordinate")


@pytest.mark.slow
def test_gradients_match_finite_differences_and_stay_finite():
    gradient = jax.jit(jax.grad(lambda x: p_superordinate(*x)))
    point = np.array([5.0, 1.0, 0.5])
    differences = [
        (p_superordinate(*point + h) - p_superordinate(*point - h)) / 2e-6 for h in 1e-6 * np.eye(3)
    ]
    assert np.abs(differences).min() > 1e-3
    np.testing.assert_allclose(gradient(point), differences, rtol=1e-5)
    assert np.isfinite(gradient(np.array([1000.0, 1.0, 0.5]))).all()


def test_predictions_are_invariant_to_the_unit_of_height():
    centimetres = cc.pragmatic_listener("tall", (180, 5), superordinate=(170, 10))
    assert centimetres.marginal("comparison_class").prob("superordinate") == pytest.approx(0.5809038491258492)
    assert centimetres.marginal("height").mean == pytest.approx(170 + 11.132099583537152)


def test_symmetric_grid_gives_equal_predictions_for_tall_and_short():
    tall, short = cc.predict(categories={"soccer": (0, 0.5)}, grid=np.linspace(-3, 3, 19))["p_superordinate"]
    assert tall == pytest.approx(short, abs=1e-12)


def test_the_class_prior_multiplies_the_odds():
    even, skewed = (cc.predict(class_prior=p)["p_superordinate"] for p in (0.5, 0.75))
    np.testing.assert_allclose(skewed / (1 - skewed), 3 * even / (1 - even))


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gricean", "comparison-class", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr().out

    return run


def test_command_prints_and_plots_the_published_values(run, tmp_path):
    code, stdout_text = run("--plot", str(tmp_path / "bars.png"))
    assert code == 0
    assert all(number in stdout_text for number in ["1.11321", "0.76619", "0.580904", "0.407529"])
    assert (tmp_path / "bars.png").read_bytes().startswith(b"\x89PNG")


def test_command_writes_json_and_csv(run):
    rows = json.loads(run("--format", "json")[1])
    assert rows[0]["p_superordinate"] == pytest.approx(0.5809038491258492, abs=1e-12)
    header, first, *_ = run("--format", "csv", "--category", "=cmd=1,0.5")[1].splitlines()
    assert header == "category,utterance,p_superordinate,expected_height"
    assert first.startswith("'=cmd,tall,0.58090384912")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--category", "jockeys=-2,0"], "jockeys"),
        (["--category", "jockeys"], "NAME=MEAN,SD"),
        (["--superordinate", "0,nan"], "superordinate"),
        (["--bins", "-1"], "bins"),
        (["--bins", "0"], "bins"),
        (["--bins", "100000"], "bins"),
        (["--alpha", "nan"], "alpha"),
        (["--alpha", "1e20"], "alpha must be a number from 0 to 1e+09"),
        (["--grid", "1,1"], "grid"),
        (["--class-prior", "2"], "class_prior"),
        (["--plot", "no/such/folder.png"], "no/such/folder.png"),
    ],
)
def test_command_refuses_bad_input_in_one_line(run, arguments, named):
    message, stdout_text = run(*arguments)
    assert named in message and "\n" not in message and not stdout_text


def test_help_does_not_import_jax():
    code = "import sys, atexit; atexit.register(lambda: print('jax' in sys.modules));"
    code += "from gricean.models.command import main; main()"
    process = subprocess.run(
        [sys.executable, "-c", code, "comparison-class", "--help"], capture_output=True, text=True
    )
    assert "--alpha" in process.stdout and process.stdout.endswith("False\n")


@pytest.mark.slow
def test_continuous_predictions_match_the_paper_and_are_symmetric():
    categories = {"basketball players": (1, 0.5), "soccer players": (0, 0.5)}
    table = cc.predict(categories=categories, continuous=True)
    p, height = table["p_superordinate"].tolist(), table["expected_height"].tolist()
    assert p[:2] + height[:2] == pytest.approx([0.5850028, 0.4108378, 1.1182725, 0.7698458], abs=1e-5, rel=0)
    assert p[2] == pytest.approx(p[3], abs=1e-7)


def test_bins_and_continuous_are_mutually_exclusive():
    with pytest.raises(ValueError, match="no grid"):
        cc.predict(bins=10, continuous=True)
