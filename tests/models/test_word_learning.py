"""The RSA tables, scoring, conditions and counting learners."""

import jax
import numpy as np
import pandas as pd
import pytest
from conftest import reference
from gricean.models import predict_referent
from gricean.models import word_learning as wl
from numpy.testing import assert_allclose
from word_learning_cases import make_matrix, make_params

RSA, SCORING, LEARNERS = (reference(f"word_learning/{name}") for name in ("rsa", "scoring", "learners"))
EXAMPLES = {"example_ambiguous": wl.ambiguous_example, "example_unambiguous": wl.unambiguous_example}
TRAINING = pd.DataFrame({"words": ["1 2", "1 10", "10 2 2"], "objects": ["2 1", "1 10", "2 10"]})


@pytest.fixture(scope="module")
def human_conditions(human_data):
    return wl.read_conditions(human_data / "word_learning")


def make_learner(case):
    learner_class = {"baseline": wl.Baseline, "bayesian_decay": wl.BayesianDecay}[case["model"]]
    return learner_class(**case["params"], reps=case.get("reps", 1))


@pytest.mark.slow
@pytest.mark.parametrize("case", make_params(RSA["cases"]))
def test_listener_and_speaker_tables(case, single_precision):
    m = make_matrix(RSA["matrices"][case["matrix"]])
    for agent, name in [(wl.rsa_listener, "listener"), (wl.rsa_speaker, "speaker")]:
        table = agent(m, case["prior"], **case["args"])
        assert table.index.equals(m.index) and table.columns.equals(m.columns)
        assert_allclose(table, case["expected"][name], rtol=1e-9, atol=1e-300)


@pytest.mark.slow
@pytest.mark.parametrize("case", make_params(SCORING["get_perf"]))
def test_get_perf(case, single_precision):
    performance = wl.get_perf(make_matrix(SCORING["matrices"][case["matrix"]]), **case["args"])
    assert_allclose(performance, case["expected"], rtol=1e-9)


@pytest.mark.parametrize("case", make_params(SCORING["mafc_test"]))
def test_forced_choice(case, single_precision):
    m = make_matrix(SCORING["matrices"][case["matrix"]])
    test = pd.DataFrame(case["test"]).rename(
        columns={"words": "word", "objects": "candidates", "correct": "target"}
    )
    if isinstance(case["test"]["words"][0], int):
        m = m.set_axis(range(1, m.shape[0] + 1)).set_axis(range(1, m.shape[1] + 1), axis=1)
    assert_allclose(
        wl.forced_choice(m, test, **case["args"]), np.array(case["expected"], dtype=float), rtol=1e-9
    )


@pytest.mark.parametrize("case", LEARNERS["runs"], ids=lambda case: f"{case['condition']}-{case['model']}")
def test_learners(case, request, single_precision):
    name = case["condition"]
    condition = EXAMPLES[name]() if name in EXAMPLES else request.getfixturevalue("human_conditions")[name]
    result = wl.run(make_learner(case), {name: condition})
    for m in (make_learner(case).learn(condition), result.matrices[name]):
        assert list(map(str, m.index)) == case["matrix"]["words"]
        assert list(map(str, m.columns)) == case["matrix"]["objects"]
        assert_allclose(m, case["matrix"]["values"], rtol=1e-9)
    assert_allclose(result.performance["performance"], case["perf"], rtol=1e-9)
    assert result.sse == pytest.approx(case["sse"], rel=0, abs=1e-9)


@pytest.mark.parametrize("case", LEARNERS["all_conditions"], ids=lambda case: case["model"])
def test_sse_over_the_human_conditions(case, human_conditions):
    result = wl.run(make_learner(case), human_conditions)
    assert result.sse_by_condition.to_dict() == pytest.approx(case["sse_by_condition"], rel=0, abs=1e-9)
    assert result.sse == pytest.approx(case["sse"], rel=0, abs=1e-9)
    assert result.unweighted_sse == pytest.approx(case["unweighted_sse"], rel=0, abs=1e-9)


@pytest.mark.slow
def test_sse_is_weighted_by_participants_where_they_are_known():
    # The baseline has an accuracy of 0.5 on each word.
    conditions = [
        wl.Condition(TRAINING, accuracy=[0.5, 0.5, 1.0], participants=30),
        wl.Condition(TRAINING, accuracy=[0.5, 0.5, 0.5], participants=10),
        wl.Condition(TRAINING, accuracy={10: 1, "2": 1, 1: 0.5}),
        wl.Condition(TRAINING, participants=99),
    ]
    result = wl.run(wl.Baseline(), conditions)
    assert_allclose(result.sse_by_condition, [0.25, 0, 0.5, np.nan], atol=1e-15)
    assert_allclose([result.sse, result.unweighted_sse], [0.25 * 30 / 40, 0.25])


@pytest.mark.slow
def test_sse_is_differentiable_under_jit():
    test = pd.DataFrame({"word": [1, 10], "candidates": ["2 1", "1 2 10"]})
    conditions = [wl.ambiguous_example(), wl.Condition(TRAINING, test, [0.6, 0.4])]

    def compute_sse(parameters):
        return wl.run(wl.BayesianDecay(*parameters), conditions).sse

    gradient, point = jax.jit(jax.grad(compute_sse)), np.array([0.6, 1.3, 0.8])
    differences = [
        (compute_sse(point + step) - compute_sse(point - step)) / 2e-6 for step in 1e-6 * np.eye(3)
    ]
    assert_allclose(gradient(point), differences, rtol=1e-6)
    assert np.isfinite(gradient(np.array([0.0, 1.0, 1.0]))).all()


@pytest.mark.slow
def test_a_traced_learner_is_differentiable_through_predict_referent():
    def compute_accuracy(alpha):
        return predict_referent(wl.BayesianDecay(alpha).learn(TRAINING), 10, [10, 1, 2])[0]

    # The answer is 1 / (1 + 2 alpha²).
    assert_allclose(jax.value_and_grad(compute_accuracy)(0.5), [2 / 3, -8 / 9])


def test_a_column_that_decay_empties_is_zero():
    training = pd.DataFrame({"words": ["a", "b", "c"], "objects": ["x", "x", "y"]})
    assert wl.BayesianDecay(alpha=0).learn(training).to_numpy().tolist() == [[0, 0], [0, 0], [0, 1]]


def test_long_training_does_not_underflow_the_test():
    # Word a's entries are 0.1 ** 401 / (1 + 0.1 ** 3) for x and 0.1 ** 402 / (1 + 0.1 ** 3) for y.
    training = pd.DataFrame(
        {"words": ["a"] * 400 + ["b", "c", "c"], "objects": ["z"] * 400 + ["x", "y", "y"]}
    )
    test = pd.DataFrame({"word": ["a"], "candidates": ["x y"], "target": ["x"]})
    performance = wl.run(wl.BayesianDecay(0.1), wl.Condition(training, test)).performance["performance"]
    assert_allclose(performance, [10 / 11], rtol=1e-9)


def test_conditions_of_new_shapes_share_a_compilation(caplog):
    wl.run(wl.BayesianDecay(0.5), wl.ambiguous_example())
    with jax.log_compiles():
        wl.run(wl.BayesianDecay(0.7), wl.Condition(TRAINING))
    assert "Compiling" not in caplog.text


def test_training_may_be_text_lists_or_long():
    lists = TRAINING.map(lambda cell: [int(item) for item in cell.split()])
    long = pd.DataFrame(
        {
            "trial": [1, 1, 2, 2, 3, 3, 3],
            "word": [1, 2, 1, 10, 10, 2, 2],
            "object": [2, 1, 1, 10, 2, 10, None],
        }
    )
    for training in (TRAINING, lists, long):
        m = wl.Baseline().learn(training)
        assert m.index.tolist() == m.columns.tolist() == [1, 2, 10]
        assert m.to_numpy().tolist() == [[2, 1, 1], [1, 2, 1], [1, 1, 2]]


def test_run_accepts_a_custom_learner():
    class MismatchCounter(wl.Learner):
        def associations(self, training):
            return training.counts[1]

    assert wl.run(MismatchCounter(), wl.unambiguous_example()).performance["performance"].tolist() == [
        0,
        0,
        0,
    ]


def test_conditions_are_read_from_a_spreadsheets_files(tmp_path):
    (tmp_path / "training_trials.csv").write_text("Pilot\n\nCondition;Words;Objects\n01;1 2;1 2\n01;1;1\n")
    (tmp_path / "accuracy.csv").write_text("condition;word;accuracy\n01;2;0,25\n01;1;0,75\n")
    assert wl.read_conditions(tmp_path)["01"].accuracy.tolist() == [0.75, 0.25]
    (tmp_path / "accuracy.csv").write_text("condition,word,accuracy\n01,1,high\n")
    with pytest.raises(ValueError, match=r"accuracy\.csv, line 2: 'high'"):
        wl.read_conditions(tmp_path)


def test_a_trial_that_r_saved_without_objects_has_none(tmp_path):
    (tmp_path / "training_trials.csv").write_text("condition,words,objects\na,1 2,1 2\na,2.0,NA\n")
    assert wl.Baseline().learn(wl.read_conditions(tmp_path)["a"]).to_dict() == {
        o: {1: 1, 2: 1} for o in (1, 2)
    }


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("training_trials", 'condition,words,objects\na,"1, 2",1 2\n', "line 2: '1,' is not a valid word"),
        ("training_trials", "condition,words,objects\na,1,1\n,2,2\n", "line 3: the condition cell is empty"),
        ("test_trials", "condition,word,candidates,target\na,,1 2,1\n", "line 2: the word cell is empty"),
        ("training_trials", "condition,words,objects\na,1,1\nA,2,2\n", "'a' is also spelt 'A'"),
        ("conditions", "condition,n_participants\na,10\nA,30\n", "line 3: the condition 'A' is not in"),
        ("conditions", "condition,n_participants\na,10\na,30\n", "line 3: .* second n_participants"),
        ("conditions", 'condition,n_participants\na,"1,234"\n', "participants .* whole number"),
    ],
)
def test_conditions_that_could_be_misread_are_refused(file, text, message, tmp_path):
    (tmp_path / "training_trials.csv").write_text("condition,words,objects\na,1 2,1 2\n")
    (tmp_path / "conditions.csv").write_text("Condition,N participants\na,10\n")
    (tmp_path / f"{file}.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        wl.read_conditions(tmp_path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.Condition(TRAINING[:0]), "training has no rows"),
        (lambda: wl.Condition(TRAINING[["words"]]), "needs 'words' and 'objects'"),
        (lambda: wl.Condition(TRAINING.assign(condition=[1, 1, 2])), "mixes conditions"),
        (lambda: wl.Condition(TRAINING, accuracy=[0.5]), "3 words are tested"),
        (lambda: wl.Condition(TRAINING, accuracy=[50, 50, 50]), "accuracy of word 1 is 50"),
        (lambda: wl.Condition(TRAINING, accuracy={1: 0.5}), "no entry for word 2"),
        (lambda: wl.Condition(TRAINING, pd.DataFrame({"word": [1], "candidates": ["2 10"]})), "its target"),
        (lambda: wl.BayesianDecay(-0.1), "alpha is -0.1"),
        (lambda: wl.Baseline(reps=0), "reps is 0"),
        (lambda: wl.run(wl.Baseline, wl.ambiguous_example()), "must be a learner"),
        (lambda: wl.run(wl.Baseline(), TRAINING), r"Condition\(training\)"),
        (lambda: wl.run(wl.Baseline(), wl.Condition(TRAINING)).sse, "No condition has human data"),
        (lambda: wl.rsa_speaker([[1, 0], [1, 1]], cost=[1]), "cost .* each of 2 words"),
    ],
)
def test_invalid_input_raises_a_specific_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
