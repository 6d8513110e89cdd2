"""Missing values, button indices, numbers and formula escapes in the files that the models read and write."""

import csv
import io
import json

import pandas as pd
import pytest
from gricean.models import predict_referents, read_matrix
from gricean.models import word_learning as wl
from gricean.models.command import app
from gricean.models.referents import NovelLabelWarning
from numpy.testing import assert_allclose
from typer.testing import CliRunner

MATRIX = "word,cup,dog,key\ndax,3,1,4\nwug,1,1,2\n"
NUMERIC_MATRIX = "word,0,1,2\ndax,4,3,1\n"
TRAINING = "condition,words,objects\nmassed,dax wug,cup dog\nmassed,dax,cup\n"


@pytest.fixture
def run_command(tmp_path):
    """Return a function that runs predict-referent on the text of a trials file, and returns its output."""

    def run(trials, *options, matrix=MATRIX):
        matrix_path, trials_path = tmp_path / "matrix.csv", tmp_path / "trials.csv"
        matrix_path.write_text(matrix, encoding="utf-8")
        trials_path.write_text(trials, encoding="utf-8")
        arguments = ["predict-referent", str(matrix_path), "--trials", str(trials_path), *options]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    return run


@pytest.fixture
def score_trials(run_command):
    def score(trials, *options, matrix=MATRIX):
        records = json.loads(run_command(trials, "--format", "json", *options, matrix=matrix))
        return pytest.approx([record["p_chosen"] for record in records])

    return score


@pytest.fixture
def read_condition(tmp_path):
    def read(**files):
        for name, text in ({"training_trials": TRAINING} | files).items():
            (tmp_path / f"{name}.csv").write_text(text, encoding="utf-8")
        return wl.read_conditions(tmp_path)["massed"]

    return read


def format_csv(rows):
    stream = io.StringIO()
    csv.writer(stream).writerows(rows)
    return stream.getvalue()


@pytest.mark.parametrize("missing", ["null", "undefined", "None", "[]", "NA", "NaN", "nan", "<NA>", "#N/A"])
def test_missing_response_is_skipped_and_missing_prior_is_uniform(missing, score_trials):
    trials = f"word,candidates,prior,response\ndax,cup dog,{missing},cup\nwug,cup dog,1 3,{missing}\n"
    assert score_trials(trials) == [0.75, None]


@pytest.mark.slow
def test_label_spelt_like_a_missing_value_is_scored(score_trials):
    trials = "word,candidates,chosen\nnull,None dog,None\nnull,None dog,null\n"
    assert score_trials(trials, matrix="word,None,dog\nnull,3,1\n") == [0.75, None]
    assert score_trials('word,candidates,chosen\nfep,"cup ""null""",null\n') == [0.5]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("null,cup dog,,cup", "the word cell is 'null', a missing value"),
        ("dax,NA,,cup", "the candidates cell is 'NA', a missing value"),
        ("fep,cup dog NA,,cup", "'NA' in candidates could be a missing value or a label"),
        ("dax,['cup' 'dog'],,", "is not a valid object"),
        ("dax,cup dog,,key", "chosen 'key' is not among the candidates"),
        ("dax,cup dog,,timeout", "chosen 'timeout' is not among .* leave the cell empty"),
        ("dax,cup dog,,1", "chosen '1' is not among .* --index-base"),
        ("Dax,cup dog,,cup", "the word 'Dax' is spelt 'dax' in the matrix"),
        ("dax,cup dog.,,cup", "the object 'dog.' is spelt 'dog' in the matrix"),
        ('dax,cup dog,"1,000 500",cup', "'1,000' is ambiguous"),
    ],
)
def test_invalid_trial_error_names_the_line(row, message, score_trials):
    with pytest.raises(ValueError, match=f"line 3: .*{message}"):
        score_trials(f"word,candidates,prior,chosen\ndax,cup dog,,cup\n{row}\n")


@pytest.mark.parametrize("base", [0, 1])
def test_index_base_maps_button_indices_to_candidates(base, score_trials):
    trials = f"word,candidates,response\ndax,cup dog,{base}\ndax,cup dog,null\ndax,cup dog,{base + 1}.0\n"
    assert score_trials(trials, "--index-base", str(base)) == [0.75, None, 0.25]
    with pytest.raises(ValueError, match=r"line [24]: response '[02]' is not an index from"):
        score_trials(trials, "--index-base", str(1 - base))


@pytest.mark.parametrize(
    ("candidates", "base", "as_label", "as_index"), [("2 1", "1", 0.75, 0.25), ("1 0", "0", 3 / 7, 4 / 7)]
)
def test_numeric_responses_that_could_be_indices_are_refused(
    candidates, base, as_label, as_index, score_trials
):
    response, chosen = (f"word,candidates,{name}\ndax,{candidates},1\n" for name in ("response", "chosen"))
    with pytest.raises(ValueError, match="'response' could hold labels or button indices"):
        score_trials(response, matrix=NUMERIC_MATRIX)
    assert score_trials(response, "--index-base", base, matrix=NUMERIC_MATRIX) == [as_index]
    assert score_trials(chosen, matrix=NUMERIC_MATRIX) == [as_label]


def test_numeric_responses_that_cannot_be_indices_are_labels(score_trials):
    assert score_trials("word,candidates,response\ndax,7 1,7\n", matrix="word,7,1\ndax,3,1\n") == [0.75]


def test_headings_that_differ_only_in_case_are_refused(score_trials):
    with pytest.raises(ValueError, match="two columns are named 'chosen'"):
        score_trials("word,candidates,chosen,Chosen\ndax,cup dog,cup,dog\n")


@pytest.mark.parametrize(
    "label",
    ["-ing", "=1+1", "+pl", "@home", "'em", "'-s", "''=x", "'-5", "-5", "-a b", '"x"', "a,b", "null", "'"],
)
def test_labels_round_trip_through_csv(label, run_command):
    cell = f"'{label}" if label.lstrip("'").startswith(tuple("=+-@")) else label
    matrix = format_csv([["word", cell, "cup"], [cell, 3, 1], ["dax", 1, 1]])
    candidates = '"{}" cup'.format(label.replace('"', '""'))
    trials = format_csv([["word", "candidates", "chosen"], [cell, candidates, cell]])
    output = run_command(trials, "--format", "csv", matrix=matrix)
    assert run_command(output, "--format", "csv", matrix=matrix) == output
    [record] = json.loads(run_command(output, "--format", "json", matrix=matrix))
    assert (record["word"], record["candidates"], record["chosen"]) == (label, [label, "cup"], label)
    assert record["p_chosen"] == pytest.approx(0.75)


def test_csv_output_escapes_text_and_not_numbers(run_command):
    numbers = ["-1e-05", "+2", "-0,5", "-12%", "-inf"]
    texts = ["=1+1", "-1+1", "+A1", "@SUM(A1)", "-"]
    rows = [["word", "candidates", "=note"], *(["dax", "cup dog", cell] for cell in numbers + texts)]
    table = pd.read_csv(io.StringIO(run_command(format_csv(rows), "--format", "csv")), dtype=str)
    assert table["'=note"].tolist() == numbers + [f"'{text}" for text in texts]


def test_matrix_and_condition_readers_remove_formula_escapes(tmp_path, read_condition):
    (tmp_path / "matrix.csv").write_text("word,'-ed,'em\n'-ing,'-1e-05,1\n")
    assert read_matrix(tmp_path / "matrix.csv").to_dict("index") == {"-ing": {"-ed": -1e-05, "'em": 1}}
    training = read_condition(training_trials="condition,words,objects\nmassed,'-ing -s,cup\n").training
    assert training.words.tolist() == ["-ing", "-s"]


@pytest.mark.parametrize(
    "count", ["2000", "2000.0", "2 000", "2\u202f000", "2'000", "2,000.0", "2.000,0", "2E3"]
)
def test_participant_count_is_read_in_any_unambiguous_format(count, read_condition):
    assert read_condition(conditions=f'condition,n_participants\nmassed,"{count}"\n').participants == 2000


@pytest.mark.parametrize("count", ["2,000", "2.000", "12,000"])
@pytest.mark.parametrize("separator", ",;\t")
def test_ambiguous_participant_count_is_refused(count, separator, read_condition):
    with pytest.raises(ValueError, match=f"line 2: '{count}' is ambiguous"):
        read_condition(conditions=f'condition{separator}n_participants\nmassed{separator}"{count}"\n')


@pytest.mark.parametrize("cells", [("1,000", "0,750"), ("1.000", "0.750"), ("100%", "75 %")])
def test_accuracies_share_a_decimal_mark(cells, read_condition):
    accuracy = "condition;word;accuracy\nmassed;dax;{}\nmassed;wug;{}\n".format(*cells)
    assert read_condition(accuracy=accuracy).accuracy.tolist() == [1, 0.75]


@pytest.mark.parametrize("row", ["", "spaced,", "spaced,null"])
def test_participant_counts_for_only_some_conditions_are_refused(row, read_condition):
    with pytest.raises(ValueError, match="no n_participants for condition 'spaced'"):
        read_condition(
            training_trials=f"{TRAINING}spaced,dax,cup\n",
            accuracy="condition,word,accuracy\nmassed,dax,1\nmassed,wug,1\nspaced,dax,1\n",
            conditions=f"condition,n_participants\nmassed,20\n{row}\n",
        )


def test_condition_file_names_may_have_any_case(read_condition):
    assert read_condition(Conditions="condition,n_participants\nmassed,20\n").participants == 20


@pytest.mark.parametrize("missing", ["NA", "NaN", "#N/A", "[]"])
def test_missing_training_cell_has_no_labels(missing, read_condition):
    training = read_condition(training_trials=f"{TRAINING}massed,dax,{missing}\n").training
    assert training.objects.tolist() == ["cup", "dog"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("massed,null,cup", "line 4: 'null' in words could be a missing value or a label"),
        ("massed,dax NA,cup", "line 4: 'NA' in words could be a missing value or a label"),
        ("NA,dax,cup", "line 4: the condition cell is 'NA'"),
        ("massed.,dax,cup", "'massed' is also spelt 'massed.'"),
    ],
)
def test_ambiguous_training_row_is_refused(row, message, read_condition):
    with pytest.raises(ValueError, match=message):
        read_condition(training_trials=f"{TRAINING}{row}\n")


def test_quoted_missing_value_is_a_training_label(read_condition):
    condition = read_condition(
        training_trials='condition,words,objects\nmassed,"""null""",cup\nmassed,null dax,cup dog\n',
        accuracy="condition,word,accuracy\nmassed,null,1\nmassed,dax,0.5\n",
    )
    assert (condition.training.words.tolist(), condition.accuracy.tolist()) == (["dax", "null"], [0.5, 1])


def test_list_syntax_in_a_dataframe_is_reported():
    with pytest.raises(ValueError, match="training row 1: 'dax,' is not a valid word"):
        wl.Baseline().learn(pd.DataFrame({"words": ["dax", "dax, wug"], "objects": ["cup", "cup dog"]}))
    m = pd.DataFrame([[3, 1]], index=["dax"], columns=["cup", "dog"])
    with pytest.warns(NovelLabelWarning, match=r"'cup,' .* Separate labels by spaces"):
        predict_referents(m, ["dax"], ["cup, dog"])


def test_training_labels_that_differ_in_case_warn():
    with pytest.warns(NovelLabelWarning, match="both 'dax' and 'Dax'") as caught:
        m = wl.Baseline().learn(pd.DataFrame({"words": ["dax", "Dax"], "objects": ["cup", "cup"]}))
    assert_allclose(m, [[1], [1]])
    assert caught[0].filename == __file__


@pytest.mark.parametrize("chosen", ["key", "null", 0])
def test_choice_analysis_refuses_a_choice_that_is_not_a_candidate(chosen):
    m = pd.DataFrame([[3, 1, 4]], index=["dax"], columns=["cup", "dog", "key"])
    columns = {
        "condition": "a",
        "word": "dax",
        "candidates": ["cup key", "cup dog"],
        "chosen": ["key", chosen],
    }
    with pytest.raises(ValueError, match=r"Row 11 has chosen=.* not among its candidates"):
        wl.choice_analysis(pd.DataFrame(columns, index=[10, 11]), {"a": m})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",Total,cup,dog\ndax,3,1,2\nwug,2,1,1\n", "'Total' is the sum"),
        (",cup,dog,Sum\ndax,0.33,0.33,0.67\nwug,0.17,0.17,0.33\n", "'Sum' is the sum"),
        (",cup,dog\ndax,0.75,0.25\nwug,0.25,0.75\nAll,0.5,0.5\n", "'All' is the mean"),
        (",cup,dog\ndax,1,0\n#NAME?,1,1\n", "line 3: .* error value"),
    ],
)
def test_margins_and_error_values_are_not_labels(tmp_path, text, message):
    (tmp_path / "matrix.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_matrix(tmp_path / "matrix.csv")


@pytest.mark.parametrize(
    "text",
    [
        ",none,some,all\nnone,1,0,0\nsome,0,1,1\nall,0,0,1\n",
        ",all,some\nall,1,0\nsome,1,1\n",
        ",cup,dog\nall,1,1\nwug,1,1\n",
        ",cup,dog\ndax,1,1\nwug,1,1\nall,1,1\n",
    ],
)
def test_all_is_an_ordinary_word(tmp_path, text):
    (tmp_path / "matrix.csv").write_text(text)
    assert "all" in read_matrix(tmp_path / "matrix.csv").index


def test_training_words_that_a_spreadsheet_evaluated_are_refused(read_condition):
    with pytest.raises(ValueError, match=r"line 4: .* error value"):
        read_condition(training_trials=TRAINING + "massed,#NAME?,cup\n")
