"""Reading matrices and trials, and the predict-referent command."""

import io
import json
import sys

import numpy as np
import pandas as pd
import pytest
from gricean.models import predict_referent, read_matrix
from gricean.models.command import main
from gricean.models.referents.files import delimited
from numpy.testing import assert_allclose

VALUES = [[0.5, 2.0], [1e-20, 0.0]]
MATRIX = ",ball,toy\nball,1,0\nwug,1,1\n"


@pytest.fixture
def write_file(tmp_path):
    def write(text, name="matrix.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Return a function that runs predict-referent, and returns its exit value, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gricean", "predict-referent", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "text",
    [
        '"","cup","a dog"\n"NA",0.5,2\n"007",1e-20,0\n',
        '"";"cup";"a dog"\n"NA";0,5;2\n"007";1e-20;0\n',
        '"cup" "a dog"\n"NA" 0.5 2\n"007" 1e-20 0\n',
        '"cup" "a dog"\n"NA" 0,5 2\n"007" 1e-20 0\n',
        '"cup"\t"a dog"\n"NA"\t0.5\t2\n"007"\t1e-20\t0\n',
        "word,cup,a dog\nNA,0.5,2.0\n007,1e-20,0.0",
        '\ufeffWord,cup,a dog\r\nNA,"0,5",2\r\n007,"1,00E-20",0\r\n',
        "sep=;\nMy matrix, second try;;\n;;\n;cup;a dog;\nNA;0,5;2;\n\n007;1E-20;0;\n;;\n",
        "# saved today\n, cup , a dog\nNA, 0.5, 2\n007, 1e-20, FALSE\n",
        ",,,\n,,cup,a dog\n,NA,0.5,2\n,007,1e-20,0\n",
        'Pilot study matrix\n      "cup"  "a dog"\n"NA"    0.5  2\n"007" 1e-20  0\n',
    ],
)
def test_dialects_give_one_matrix(text, write_file):
    m = read_matrix(write_file(text))
    assert (m.index.tolist(), m.columns.tolist()) == (["NA", "007"], ["cup", "a dog"])
    assert m.to_numpy().tolist() == VALUES


@pytest.mark.parametrize(
    "text",
    [
        '"","V1","V2"\n"1",0.5,2\n"2",1e-20,0\n',
        '"V1","V2"\n0.5,2\n1e-20,0\n',
        '"1","2"\n0.5,2\n1e-20,0\n',
        '"1" "2"\n"1" 0.5 2\n"2" 1e-20 0\n',
        "word,1,2\n1,0.5,2\n2,1e-20,0\n",
        "5.0e-01 2.0e+00\n1.0e-20 0.0e+00\n",
        "0,5;2\n1e-20;0\n",
        "sep=;\n0,5;2\n1e-20;0\n",
        "# saved today\n0.5,2\n1e-20,0\n",
    ],
)
def test_an_axis_without_labels_counts_from_one(text, write_file):
    m = read_matrix(write_file(text))
    assert m.index.tolist() == m.columns.tolist() == ["1", "2"]
    assert m.to_numpy().tolist() == VALUES


@pytest.mark.parametrize(
    "text", ['"say \\"hi\\" now" "a;b"\n"x" 1 2\n', '"","say ""hi"" now","a;b"\n"x",1,2\n']
)
def test_quotes_in_labels(text, write_file):
    assert read_matrix(write_file(text)).columns.tolist() == ['say "hi" now', "a;b"]


def test_files_exported_by_r(human_data):
    directory = human_data / "word_learning" / "r_exports"
    expected = json.loads((directory / "matrices.json").read_text(encoding="utf-8"))
    paths = list(directory.glob("*.write_*"))
    assert paths
    for path in paths:
        m, entry = read_matrix(path), expected[path.name.split(".")[0]]
        assert_allclose(m, entry["values"], rtol=1e-14)
        assert m.index.tolist() == (entry["words"] or ["1", "2"])
        assert m.columns.tolist() == (entry["objects"] or ["1", "2", "3"])


@pytest.mark.parametrize(
    ("text", "option", "choice", "values"),
    [
        ("1,2\n0.5,4\n", "header", True, [[0.5, 4]]),
        ("1,2\n0.5,4\n", "header", False, [[1, 2], [0.5, 4]]),
        ("cup,dog\n1,5\n2,6\n", "row_labels", True, [[5], [6]]),
        ("cup,dog\n1,5\n2,6\n", "row_labels", False, [[1, 5], [2, 6]]),
        ("sound,cup\n2,5\n0,6\n", "row_labels", True, [[5], [6]]),
        ("cup,word\n0.5,1\n0.5,2\n", "row_labels", False, [[0.5, 1], [0.5, 2]]),
        ("item,cup,dog\n2,0.75,0.25\n0,0,1\n", "row_labels", True, [[0.75, 0.25], [0, 1]]),
        ("index,cup\n3,5\n1,6\n", "row_labels", False, [[3, 5], [1, 6]]),
        ("Label,cup\n0.5,5\n0.5,6\n", "row_labels", False, [[0.5, 5], [0.5, 6]]),
        ("word,cup\n0.5,5\n0.25,6\n", "row_labels", False, [[0.5, 5], [0.25, 6]]),
        ("word card,cup\n3,5\n1,6\n", "row_labels", False, [[3, 5], [1, 6]]),
        ('"","index","cup"\n"1",3,5\n"2",1,6\n', "row_labels", True, [[3, 5], [1, 6]]),
        ("Wort,Objekt,Gewicht\ndax,2,0.75\nwug,7,0.25\n", "row_labels", True, [[2, 0.75], [7, 0.25]]),
        ("dax,2,0.75\nwug,7,0.25\n", "row_labels", True, [[2, 0.75], [7, 0.25]]),
        ("1,1,0.5\n1,2,0.5\n2,3,1\n", "row_labels", False, [[1, 1, 0.5], [1, 2, 0.5], [2, 3, 1]]),
        (
            "w,o,n\n1,1,5\n1,2,0\n2,1,3\n2,2,4",
            "row_labels",
            False,
            [[1, 1, 5], [1, 2, 0], [2, 1, 3], [2, 2, 4]],
        ),
        ("index,3,5\ndax,1,6\n", "header", False, [[3, 5], [1, 6]]),
        ("\tcup\tdog\ndax\t1.234\t2\n", "decimal", ",", [[1234, 2]]),
        (',cup,dog\ndax,"1,234",2\n', "decimal", ".", [[1234, 2]]),
        (";cup;dog\ndax;1.234;2\n", "decimal", ".", [[1.234, 2]]),
        (";cup;dog\ndax;1.234;2\n", "decimal", ",", [[1234, 2]]),
    ],
)
def test_an_ambiguous_file_asks_for_an_option(text, option, choice, values, write_file):
    with pytest.raises(ValueError, match=f"line .*{option}="):
        read_matrix(write_file(text))
    assert read_matrix(write_file(text), **{option: choice}).to_numpy().tolist() == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n", "is empty"),
        ("PK\3\4\0\0", "Save it as CSV"),
        (",cup,dog\ndax,1,0\nwug,1,1\ndax,0,1\n", "line 4: the word 'dax' is duplicated"),
        (",cup,cup\ndax,1,0\n", "line 1: the object 'cup' is duplicated"),
        ("word,object,value\ndax,1,0.75\ndax,2,0.25\n", "line 3: the word 'dax' is duplicated"),
        (",cup,dog\ndax,1,0\nwug,1,1\nTotal,2,1\n", "'Total' is the sum"),
        (",cup,dog,Sum\ndax,1,0,1\nwug,1,1,2\n", "'Sum' is the sum"),
        ("cup,dog\n0.5,1,2\n0.25,1,2\n", "line 2: expected 2 cells but found 3"),
        ("word,cup\ndax,0,5\n", "line 2: the column of words is ambiguous"),
        (",cup,dog\n", "no rows of numbers"),
        ("word,cup,dog\n", "no rows of numbers"),
        (",cup,dog\ndax,1'5,1\n", "line 2, cell 2"),
        ("cup,dog,word\n1,NA,dax\n", "line 2, cell 2: 'NA'"),
        ("1,null\n0.5,2\n", "line 1"),
        (",cup,dog\ndax,1,NA\nwug,1,1\n", "line 2, cell 3: 'NA'"),
        (",cup,dog\ndax,,1\nwug,1,1\n", "line 2, cell 2: ''"),
        (",cup,dog\ndax,1,1\nwug,1,l\n", "line 3, cell 3: 'l'"),
        ("word,cup,dog\ndax,1\nwug,1,1\nfep,1,1\n", "line 2: expected 3 cells but found 2"),
        (",cup,dog\ndax,1,1\n,1,1\n", "line 3: this row has no word"),
    ],
)
def test_invalid_matrix_error_names_the_location(text, message, write_file):
    with pytest.raises(ValueError, match=message):
        read_matrix(write_file(text))


@pytest.mark.parametrize(
    "text",
    [
        "word,object,weight\ndax,1,0.75\nwug,2,0.25\n",
        "Word;Weight;Object ID\ndax;3;0,5\nwug;1;1,5\n",
        "word,picture,association_strength\n1,1,3\n2,2,1\n",
        "word,object,count,block,subject\ndax,1,3,1,1\nwug,2,1,1,1\n",
        '"","Var1","Var2","Freq"\n"1","dax","1",3\n"2","wug","2",1\n',
        '"i","j","x"\n1,1,3\n1,2,1\n2,2,1\n',
        ",level_0,level_1,0\n0,dax,1,3\n1,wug,2,1\n",
    ],
)
def test_a_long_table_with_numeric_objects_is_refused(text, write_file):
    with pytest.raises(ValueError, match=r"line 1: .*matrix.*long table"):
        read_matrix(write_file(text))


@pytest.mark.parametrize("headings", ["word,object_1,object_2", "word,target,distractor", ",cup,dog"])
def test_a_matrix_with_two_objects_is_not_a_long_table(headings, write_file):
    assert read_matrix(write_file(f"{headings}\ndax,1,3\nwug,2,1\n")).to_numpy().tolist() == [[1, 3], [2, 1]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["bär", "€", "ÄÖÜ"])
def test_excel_encodings_are_decoded(word, encoding, write_file):
    path = write_file(f",cup,dog,ice cream\r\ndax,3,1,4\r\n{word},1,1,0\r\n", encoding=encoding)
    assert read_matrix(path).index.tolist() == ["dax", word]


def test_another_encoding_can_be_named(write_file):
    assert read_matrix(write_file(",cup\nкот,1\n", encoding="cp1251"), encoding="cp1251").index.tolist() == [
        "кот"
    ]


def test_an_accent_finds_its_label_however_it_is_stored(write_file):
    m = read_matrix(write_file(",cup,dog\nba\u0308r,3,1\n"))
    for word in ["bär", "ba\u0308r"]:
        assert_allclose(predict_referent(m, word, ["cup", "dog"]), [0.75, 0.25])


@pytest.mark.parametrize(
    ("text", "words", "objects"),
    [
        ('"","cup","dog"\n"r\\ed",0.75,0.25\n"ka:r\\",0,1\n', ["r\\ed", "ka:r\\"], ["cup", "dog"]),
        ('"cup" "d\\"og"\n"r\\ed" 0.75 0.25\n"ka:r\\" 0 1\n', ["r\\ed", "ka:r\\"], ["cup", 'd"og']),
        ('\tcup\tdog\n"daks\t0.75\t0.25\n"wVg\t0\t1\n', ['"daks', '"wVg'], ["cup", "dog"]),
        ('"","word","cup","dog"\n"1","dax",0.75,0.25\n"2","wug",0,1\n', ["dax", "wug"], ["cup", "dog"]),
        ('"name" "cup" "dog"\n"1" "dax" 0.75 0.25\n"2" "wug" 0 1\n', ["dax", "wug"], ["cup", "dog"]),
        ("cup,dog,word\n0.75,0.25,dax\n0,1,wug\n", ["dax", "wug"], ["cup", "dog"]),
        ('"","cup","dog","word"\n"1",0.75,0.25,"dax"\n"2",0,1,"wug"\n', ["dax", "wug"], ["cup", "dog"]),
        (",word,1,2\n0,7,0.75,0.25\n1,3,0,1\n", ["7", "3"], ["1", "2"]),
        ("Words,cup,dog\n2,0.75,0.25\n0,0,1\n", ["2", "0"], ["cup", "dog"]),
        ("item,cup,dog\ndax,0.75,0.25\nwug,0,1\n", ["dax", "wug"], ["cup", "dog"]),
        (",index,dog\ndax,0.75,0.25\nwug,0,1\n", ["dax", "wug"], ["index", "dog"]),
        ("utterance,null,none\nnone,0.75,0.25\nall,0,1\n", ["none", "all"], ["null", "none"]),
        ('"label_1","label_2"\n0.75,0.25\n0,1.0\n', ["1", "2"], ["label_1", "label_2"]),
        ("# cup,dog\n7.5e-01,2.5e-01\n0.0e+00,1.0e+00\n", ["1", "2"], ["cup", "dog"]),
        ("# Pilot\n# cup dog\n7.5e-01 2.5e-01\n0.0e+00 1.0e+00\n", ["1", "2"], ["cup", "dog"]),
        (",cup,dog\ndax,75%,25%\nall,0%,100%\n", ["dax", "all"], ["cup", "dog"]),
        (";cup;dog\ndax;75,0 %;25,0 %\nwug;0 %;100 %\n", ["dax", "wug"], ["cup", "dog"]),
        ("word,0.75,0.25\nwug,0,1\n", ["word", "wug"], ["1", "2"]),
    ],
)
def test_labels_and_numbers_are_distinguished(text, words, objects, write_file):
    m = read_matrix(write_file(text))
    assert (m.index.tolist(), m.columns.tolist()) == (words, objects)
    assert m.to_numpy().tolist() == [[0.75, 0.25], [0, 1]]


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(delimited.MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="limit is 256 MB"):
        read_matrix(tmp_path / "huge.csv")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], [0.5, 0.5]),
        (["--pragmatic"], [0.1, 0.9]),
        (["--pragmatic", "--rsa-alpha", 1, "--depth", 1, "--threshold", 1, "--d", 2], [0.25, 0.75]),
        (["--prior", "1,3"], [0.25, 0.75]),
        (["--prior", "0,5 1,5"], [0.25, 0.75]),
    ],
)
def test_command_predicts_one_trial(options, expected, write_file, run_command):
    code, out, err = run_command(write_file(MATRIX), "wug", "ball", "toy", "--format", "csv", *options)
    assert (code, err) == (0, "")
    assert_allclose(pd.read_csv(io.StringIO(out))["probability"], expected)


def test_command_notes_novel_labels_and_keeps_them_text(write_file, run_command):
    _, out, err = run_command(write_file(MATRIX), "Wug", "bal", "=1+1", "--format", "csv")
    assert "word 'Wug' is not in the matrix, so it counts as novel. Nearest: 'wug'" in err
    assert "object 'bal' is not in the matrix, so it counts as novel. Nearest: 'ball'" in err
    assert out.splitlines()[2] == "'=1+1,0.5"


@pytest.mark.parametrize(
    "trials",
    [
        "id,word,candidates,prior,chosen\n01,wug,ball toy,1 3,toy\n"
        "02,ball,toy ball new,,ball\n03,wug,toy ball,,\n",
        "Test\n\nid;Word;Candidates;Prior;Choice\n01;wug;ball  toy;0,5 1,5;toy\n"
        "02;ball;toy ball new;;ball\n;;\n03;wug;toy ball\n",
        '"id" "word" "candidates" "prior" "chosen"\n"1" "01" "wug" "ball toy" "1 3" "toy"\n'
        '"2" "02" "ball" "toy ball new" NA "ball"\n"3" "03" "wug" "toy ball" NA NA\n',
    ],
)
def test_command_scores_a_file_of_trials(trials, write_file, run_command):
    code, out, err = run_command(
        write_file(MATRIX), "--trials", write_file(trials, "trials.csv"), "--format", "json"
    )
    first, second, third = json.loads(out)
    assert (code, first["id"], second["candidates"]) == (0, "01", ["toy", "ball", "new"])
    assert_allclose([*first["probabilities"], first["p_chosen"]], [0.25, 0.75, 0.75])
    assert (second["probabilities"], second["log_likelihood"], third["p_chosen"]) == ([0, 1, 0], 0, None)
    assert f"Log-likelihood of 2 choices: {np.log(0.75):.6f}" in err


@pytest.mark.parametrize(
    "trials",
    [
        'word,candidates,chosen,note\nwug,ball toy,ball,"sorry :\\"\nball,ball toy,toy,"ok"\n',
        'word\tcandidates\tchosen\tnote\nwug\tball toy\tball\t"odd\nball\tball toy\ttoy\t"ok"\n',
        'word,candidates,chosen,note\nwug,ball toy,ball,"odd,\nvery, odd"\nball,ball toy,toy,ok\n',
        "word\tcandidates\tchosen\n1\twug\tball toy\tball\n2\tball\tball toy\ttoy\n",
        'word,candidates,chosen\nwug,"ball" toy,ball\nball,"ball" "toy",toy\n',
        f"word,candidates,chosen,mouse\nwug,ball toy,ball,{'x' * 200_000}\nball,ball toy,toy,\n",
    ],
    ids=["backslash", "open quote", "line break", "row names", "quoted candidates", "long cell"],
)
def test_command_keeps_every_trial(trials, write_file, run_command):
    _, out, _ = run_command(
        write_file(MATRIX), "--trials", write_file(trials, "trials.csv"), "--format", "json"
    )
    assert_allclose([trial["p_chosen"] for trial in json.loads(out)], [0.5, 0])


def test_command_reads_choices_that_pandas_wrote_as_floats(write_file, run_command):
    trials = pd.DataFrame({"word": [1, 1], "candidates": ["1 2", "1 2"], "chosen": [2, None]}).to_csv()
    _, out, _ = run_command(write_file(",1,2\n1,1,3\n"), "--trials", write_file(trials, "trials.csv"))
    assert out.endswith(f"Log-likelihood of 1 choices: {np.log(0.75):.6f}\n")


def test_command_refuses_a_choice_that_is_not_a_candidate(write_file, run_command):
    trials = write_file("word,candidates,chosen\nwug,ball toy,toy\nwug,ball toy,cup\n", "trials.csv")
    code, out, _ = run_command(write_file(MATRIX), "--trials", trials)
    assert "line 3: chosen 'cup' is not among the candidates" in code and not out


@pytest.mark.parametrize(
    ("arguments", "trials", "message"),
    [
        (["wug"], None, "Give either a word and its candidates"),
        (["wug", "ball", "toy", "--prior", "1 x"], None, "--prior is '1 x'"),
        (["wug", "ball", "toy", "--d", "-1"], None, "d is -1.0"),
        ([], "word,options\nwug,ball toy\n", "no column named 'candidates'"),
        ([], "word,candidates\nwug,ball,toy\n", "line 2: found 3 cells under 2 headings"),
        ([], 'word,candidates\nwug,"ball, toy"\n', "line 2: 'ball,' is not a valid object"),
        ([], "word,candidates\n,ball toy\n", "line 2: the word cell is empty"),
        (
            [],
            'word,candidates,note\nwug,ball toy,"\nwug,ball toy,"\n',
            "line 2: a quoted cell includes the next row",
        ),
        ([], "word\tcandidates\n1\t1\t2\n2\t2\t3\n", "one candidate a trial"),
        ([], "word,candidates,prior\nwug,ball toy,1 1 1\n", "line 2: prior"),
    ],
)
def test_command_reports_invalid_input(arguments, trials, message, write_file, run_command):
    extra = ["--trials", write_file(trials, "trials.csv")] if trials else []
    code, out, _ = run_command(write_file(MATRIX), *arguments, *extra)
    assert message in code and not out


def test_help_says_that_ch_dec_is_not_exported(run_command):
    assert "does not carry the learner's ch_dec" in " ".join(run_command("--help")[1].split())
