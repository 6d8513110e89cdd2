"""State that executions share indirectly: views of arrays, entries of `functools.cache`, and streams."""

import codecs
import csv
import functools
import gzip
import io
import json
import tempfile
from collections import OrderedDict
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from gricean.inference import Choice, ModelError, infer, require
from numpyro import sample
from pytest import approx
from scipy.sparse.linalg import aslinearoperator

VIEWS = {
    "slice": (lambda array: array[:1], lambda view: view[0]),
    "series": (lambda array: pd.Series(array, copy=False), lambda view: view.iloc[0]),
    "frame": (lambda array: pd.DataFrame(array[:, None], copy=False), lambda view: view.iloc[0, 0]),
    "data array": (xr.DataArray, lambda view: view[0]),
    "memoryview": (memoryview, lambda view: view[0]),
    "broadcast": (lambda array: np.broadcast_to(array, (3, 2)), lambda view: view[0, 0]),
    "library object": (lambda array: aslinearoperator(array[None]), lambda view: (view @ np.eye(2)[0])[0]),
}


@pytest.mark.parametrize("holder", ["variable", "attribute", "item"])
@pytest.mark.parametrize("view_name", VIEWS)
def test_a_counter_that_is_read_through_a_view_is_restored(view_name, holder):
    create_view, read_view = VIEWS[view_name]
    counts = np.zeros(2)
    view, namespace, table = create_view(counts), SimpleNamespace(counts=counts), {"key": counts}

    def add_to_variable(amount):
        counts[0] += amount

    def add_to_attribute(amount):
        namespace.counts += amount

    def add_to_item(amount):
        table["key"] += amount

    add = {"variable": add_to_variable, "attribute": add_to_attribute, "item": add_to_item}[holder]
    get_count = infer(lambda: float(read_view(view)))
    model = infer(lambda: add(sample("amount", Choice([1, 2, 4]))) or float(get_count().mean))
    assert model().values == [1, 2, 4] and counts.tolist() == [0, 0]
    counts[0] = 7
    assert read_view(view) == 7


def test_write_through_series_is_rolled_back_in_base_array():
    counts = np.zeros(2)
    writer, reader = pd.Series(counts, copy=False), pd.Series(counts, copy=False)

    @infer
    def model():
        writer.iloc[0] += sample("amount", Choice([1, 2, 4]))
        return float(reader.iloc[0])

    assert model().values == [1, 2, 4] and counts.tolist() == [0, 0]


def test_an_array_counter_without_a_reachable_view_is_kept():
    agents = OrderedDict(speaker=SimpleNamespace(counts=np.zeros(2)))
    counts, weights = agents["speaker"].counts, pd.Series([1.0, 3.0])

    @infer
    def model():
        agents["speaker"].counts += 1
        return sample("index", Choice([0, 1], weights.tolist()))

    assert model().mean == approx(0.75) and counts.tolist() == [2, 2]


@dataclass(frozen=True)
class Box:
    item: object


def test_stale_result_is_evicted_from_dependent_cache():
    settings = {"offset": 0}
    get_offset = functools.cache(lambda: settings["offset"])
    add_offset = functools.cache(lambda value: value + get_offset())

    @infer
    def model():
        settings["offset"] = sample("offset", Choice([1, 2]))
        return add_offset(10)

    assert model().values == [11, 12]


@pytest.mark.parametrize("maxsize", [None, 2])
def test_a_cache_still_serves_later_executions_and_later_callers(maxsize):
    calls = []

    @functools.lru_cache(maxsize)
    def scale(box, factor):
        calls.append(1)
        return box.item * factor

    model = infer(lambda: sample("offset", Choice([0, 1, 2])) + scale(Box(1000), float("1.5")))
    assert model().values == [1500, 1501, 1502] and scale(Box(1000), 1.5) == 1500 and len(calls) == 1
    assert [scale(Box(item), 2) for item in range(4)] == [0, 2, 4, 6]
    assert scale.cache_info().currsize == (maxsize or 5)


@pytest.fixture(
    params=["StringIO", "BytesIO", "wrapper", "text", "binary", "gzip", "codecs", "named", "spooled"]
)
def stream(request, tmp_path):
    """A stream of the lines 1, 2, 3 and 4."""
    data, path = b"1\n2\n3\n4\n", tmp_path / "lines"
    path.write_bytes(gzip.compress(data) if request.param == "gzip" else data)
    open_stream = {
        "StringIO": lambda: io.StringIO(data.decode()),
        "BytesIO": lambda: io.BytesIO(data),
        "wrapper": lambda: io.TextIOWrapper(io.BytesIO(data), encoding="utf-8"),
        "text": lambda: path.open(encoding="utf-8"),
        "binary": lambda: path.open("rb"),
        "gzip": lambda: gzip.open(path, "rt", encoding="utf-8"),  # noqa: SIM115
        "codecs": lambda: codecs.getreader("utf-8")(io.BytesIO(data)),
        "named": tempfile.NamedTemporaryFile,
        "spooled": tempfile.SpooledTemporaryFile,
    }[request.param]
    with open_stream() as opened:
        if request.param in ("named", "spooled"):
            opened.write(data)
            opened.seek(0)
        yield opened


@pytest.mark.parametrize("read_line", [lambda stream: stream.readline(), lambda stream: next(iter(stream))])
def test_each_execution_reads_from_the_same_position(stream, read_line):
    read_line(stream)
    read_number = infer(lambda: int(read_line(stream)))

    @infer
    def model():
        for _ in range(sample("skipped", Choice([0, 1, 2]))):
            read_line(stream)
        return int(read_number().mean), int(read_line(stream))

    assert model().values == [(2, 2), (3, 3), (4, 4)] and int(read_line(stream)) == 2


@pytest.mark.parametrize("load", [json.load, lambda stream: next(csv.reader(stream))[0]])
def test_a_library_reads_the_same_data_in_each_execution(load):
    model = infer(lambda stream: int(load(stream)) + sample("offset", Choice([0, 1])))
    assert model(io.StringIO("10")).values == [10, 11]


def test_a_stream_that_a_nested_model_returns_is_restored():
    create_stream = infer(lambda: io.StringIO("ab"))
    model = infer(lambda: sample("stream", create_stream()).read(sample("size", Choice([1, 2]))))
    assert model().values == ["a", "ab"]


def test_contents_that_the_model_reads_back_are_restored():
    transcript = io.StringIO(newline="\r\n")
    transcript.write("start\n")

    @infer
    def model():
        transcript.write(sample("word", Choice(["some", "all"])))
        return transcript.getvalue()

    assert model().values == ["start\r\nsome", "start\r\nall"] and transcript.getvalue() == "start\r\n"


@pytest.mark.parametrize("mode", ["memory", "w", "a", "w+"])
def test_a_log_in_a_stream_is_kept(mode, tmp_path):
    path, data = tmp_path / "log", io.StringIO("5")
    with io.StringIO() if mode == "memory" else path.open(mode, encoding="utf-8") as log:

        @infer
        def write_directly():
            data.seek(0)
            number = sample("number", Choice([1, 2]))
            print(number, end="", file=log)
            log.write(data.read())
            log.flush()
            return number

        write_directly()
        infer(lambda: json.dump(sample("number", Choice([3, 4])), log) or 0)()
        log.flush()
        assert (log.getvalue() if mode == "memory" else path.read_text(encoding="utf-8")) == "152534"


def test_unrestorable_stream_raises(tmp_path):
    def append_and_read(file):
        file.write(sample("word", Choice(["some", "all"])))
        file.seek(0)
        return file.read()

    file = (tmp_path / "scratch").open("w+", encoding="utf-8")
    with file, pytest.raises(ModelError, match=r"scratch.*was modified"):
        infer(append_and_read)(file)
    with pytest.raises(ModelError, match="Work on a copy"):
        infer(lambda rows: int(next(rows)["a"]) + sample("offset", Choice([0, 1])))(
            csv.DictReader(io.StringIO("a\n1\n"))
        )
    with pytest.raises(ModelError, match="was closed"):
        infer(lambda stream: stream.close() or 0)(io.StringIO("ab"))


def test_with_lapse_reads_from_the_position_of_the_original_call():
    stream = io.StringIO("ab")

    @infer
    def model():
        letter = sample("letter", Choice(list(stream.read())))
        require(letter == "a")
        return letter

    result = model()
    stream.read()
    assert result.with_lapse(0.5).probs.tolist() == approx([0.75, 0.25]) and stream.read() == ""


def test_a_reachable_detached_stream_is_ignored():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="utf-8")
    stream.detach()
    assert infer(lambda stream: sample("index", Choice([0, 1])))(stream).mean == approx(0.5)


def test_undecodable_file_raises_and_keeps_its_position(tmp_path):
    path = tmp_path / "trials"
    lines = [f"{index}\n" for index in range(20_000)]
    path.write_bytes("".join(lines).encode() + b"\xff")
    with path.open(encoding="utf-8") as file:
        next(file)
        with pytest.raises(ModelError, match=r"trials.*not valid utf-8"):
            infer(lambda file: sample("index", Choice([0, 1])))(file)
        assert [next(file) for _ in range(5_000)] == lines[1:5_001]
