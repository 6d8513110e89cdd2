"""Three analyses of real data. The full-length fits are in benchmarks/fits.py."""

import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from conftest import reference
from gricean.inference import fit, marginal_likelihood, optimize
from gricean.models import predict_referents, rsa
from gricean.models import warm_for_winter as warm
from gricean.models import word_learning as wl
from gricean.models.textbook import reference_game_bda as bda
from pytest import approx

with warnings.catch_warnings(action="ignore"):
    import arviz as az

GAME, WARM = reference("textbook/reference_game_bda"), reference("warm_for_winter")
COUNTS = pd.read_csv(Path(__file__).parents[2] / "data" / "warm_for_winter_counts.csv")


@pytest.mark.slow
@pytest.mark.parametrize("exact", GAME["quadrature"][:2], ids=["salience", "uniform"])
def test_the_reference_games_posterior_matches_quadrature(exact):
    posterior = fit(bda.analysis, progress=False, **exact["params"])
    errors = az.mcse(posterior)
    for name in ("alpha", "c"):
        draws = posterior["posterior"][name]
        assert draws.mean().item() == approx(exact[f"{name}_mean"], abs=3 * errors[name].item())
        assert draws.std().item() == approx(exact[f"{name}_sd"], rel=0.1)
    actual = marginal_likelihood(bda.analysis, posterior, **exact["params"])
    assert (
        abs(actual.log_evidence - bda.grid_posterior(200, **exact["params"]).log_evidence)
        < 3 * actual.error
        < 0.02
    )


def test_the_bayes_factor_comes_from_the_evidence_on_a_grid():
    assert bda.bayes_factor() == approx(GAME["bayes_factor_uniform_over_salience"], rel=1e-3)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("case", [*WARM["cases"], WARM["standalone_examples"]])
def test_warm_for_winter_agents_match_webppl(case):
    case_parameters, phi = case["parameters"], case["class_prior_subordinate"]
    category, alpha = (case_parameters["mu"], case_parameters["sigma"]), case_parameters["alpha_inference"]
    scale = warm.Scale(np.array(case["grid"]), case["threshold_offset"]) if "grid" in case else warm.SCALE
    for word in warm.ADJECTIVES:
        if "slope" in case_parameters:
            shared = warm.Shared(
                alpha,
                case_parameters["alpha_endorsement"],
                [case_parameters["intercept"]] * 2,
                case_parameters["slope"],
            )
            latent = {"mean": case_parameters["mu"], "sd": case_parameters["sigma"], "basic": 0}
            listener, speaker = shared.agents(
                word,
                latent,
                np.log(case_parameters["subordinate_freq"] / case_parameters["superordinate_freq"]),
            )
            assert_close(
                warm.literal_alternative(word, category, phi).prob("subordinate"),
                case["literal_model_subordinate"][word],
            )
        else:
            listener = warm.pragmatic_listener(word, category, alpha, phi, scale)
            speaker = warm.endorser(word, category, case_parameters["alpha_endorsement"], scale)
        assert_close(listener.prob("subordinate"), case["listener_subordinate"][word])
        assert_close(speaker.prob(word), case["endorsement"][word])
    for c, prior in case.get("degree_prior", {}).items():
        game = scale.game(category if c == "subordinate" else warm.SUPERORDINATE, alpha)
        assert_close(game.prior.probs, prior)
        assert_close(
            rsa.literal_listener.over({"utterance": game.utterances}, game=game).probs,
            case["literal_listener"][c],
        )
        assert_close(rsa.speaker.over({"state": scale.degrees}, game=game).probs, case["speaker"][c])


def test_the_literal_alternative_matches_its_plot():
    plot = WARM["literal_model_plot"]
    scale = warm.Scale(np.array(plot["grid"]), plot["threshold_offset"], plot["truth_noise"])
    for case in plot["cases"]:
        for word, expected in case["literal_model_subordinate"].items():
            category = case["parameters"]["mu"], case["parameters"]["sigma"]
            assert_close(warm.literal_alternative(word, category, scale=scale).prob("subordinate"), expected)


@pytest.mark.slow
def test_the_counts_and_the_likelihood_of_all_trials_match(human_data):
    inference, endorsement = (
        pd.read_csv(human_data / "comparison_class" / f"{name}.csv")
        for name in ("class_inference", "adjective_endorsement")
    )
    pd.testing.assert_frame_equal(warm.count_trials(inference, endorsement), COUNTS)
    shared, logits = warm.Shared(1.45, 5.3, [-0.1, 1.6], 0.2), {}
    for cell in COUNTS.itertuples():
        mean = ["low", "medium", "high"].index(cell.expectation) - 1
        agents = shared.agents(
            cell.adjective, {"mean": mean, "sd": 0.5, "basic": cell.item_set % 2}, cell.log_frequency
        )
        logits[cell.item_set, cell.noun, cell.adjective] = [agent.logits.tolist() for agent in agents]
    for i, (task, trials, noun, answer) in enumerate(
        [("inference", inference, "subordinate_sg", "specific"), ("endorsement", endorsement, "NP_sg", "val")]
    ):
        rows = trials[["stim_id", noun, "adj_polarity", answer]].itertuples(index=False)
        # Summed in WebPPL's order, since the rounding error of 28,000 additions exceeds the tolerance.
        assert_close(
            np.cumsum([logits[row[:3]][i][1 - row[3]] for row in rows])[-1], WARM["log_likelihood"][task]
        )


@pytest.mark.slow
def test_marginalized_model_reaches_the_published_r_squared():
    import xarray as xr

    estimate = optimize(warm.analysis, COUNTS, starts=1)
    actual = [
        estimate.params["alpha_inference"],
        estimate.params["alpha_endorsement"],
        *estimate.deterministic["intercepts"],
        estimate.params["slope"],
    ]
    # The means and standard deviations of a long run of a hand-written version.
    assert (abs(np.subtract(actual, [1.63, 5.84, 0.05, 1.76, 0.21])) <= [0.09, 0.26, 0.03, 0.03, 0.01]).all()
    point = xr.Dataset(
        {name: (("chain", "draw"), [[x]]) for name, x in estimate.params.items()}, {"chain": [0], "draw": [0]}
    )
    cells = warm.compare_with_people({"posterior": point}, COUNTS)
    r2 = {task: rows["people"].corr(rows["model"]) ** 2 for task, rows in cells.groupby("task")}
    assert r2["inference"] >= 0.769 and r2["endorsement"] >= 0.989


@pytest.mark.slow
def test_bayesian_decay_fits_the_53_conditions(human_data):
    estimate = optimize(wl.decay_analysis, wl.read_conditions(human_data / "word_learning"), use_priors=False)
    assert estimate.deterministic["sse"] <= 0.361


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gricean.inference.FitWarning", "ignore::DeprecationWarning")
def test_literal_and_pragmatic_choices_can_be_compared(human_data):
    training, trials = (
        pd.read_csv(human_data / "word_learning" / f"{name}_benitez_2020.csv")
        for name in ("training", "choices")
    )
    matrices = {name: wl.Baseline().learn(rows) for name, rows in training.groupby("condition")}
    fits = {
        name: fit(
            wl.choice_analysis,
            trials,
            matrices,
            name == "pragmatic",
            draws=200,
            warmup=200,
            chains=2,
            progress=False,
        )
        for name in ("literal", "pragmatic")
    }
    assert set(az.compare(fits).index) == set(fits)
    for posterior in fits.values():
        terms = posterior["log_likelihood"]["observations"]
        assert terms.shape == (2, 200, 1720) and terms.sum("trial").mean() > 1720 * np.log(0.5) + 50


@pytest.mark.slow
def test_known_parameters_are_recovered_from_simulated_choices():
    rng = np.random.default_rng(0)
    matrix = rng.lognormal(0, 1.5, (12, 12))
    trials = pd.DataFrame({"condition": "only", "word": rng.integers(12, size=3000)})
    trials["candidates"] = [
        rng.choice(12, rng.integers(2, 5), replace=False).tolist() for _ in range(len(trials))
    ]
    truth = predict_referents(matrix, trials["word"], trials["candidates"], d=2.0).with_lapse(0.2)
    trials["chosen"] = np.asarray(truth.sample(jax.random.key(0)))
    posterior = fit(
        wl.choice_analysis, trials, {"only": matrix}, draws=300, warmup=200, chains=2, progress=False
    )
    for name, value in {"d": 2.0, "lapse": 0.2}.items():
        draws = posterior["posterior"][name]
        assert abs(draws.mean() - value) < 3 * draws.std() < value / 2


@pytest.mark.slow
def test_reasoning_types_match_a_manually_marginalized_fit(human_data, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks import studies

    trials = pd.read_csv(human_data / "reference_games" / "reasoning_types.csv")
    draws = fit(studies.comprehension, trials, warmup=300, chains=2, progress=False)["posterior"]
    actual = np.dstack([draws["lambda"], draws["shares"]])
    assert actual.mean((0, 1)) == approx([5.19, 0.26, 0.63, 0.11], abs=0.02)
    assert actual.std((0, 1)) == approx([0.21, 0.06, 0.07, 0.04], rel=0.2)
