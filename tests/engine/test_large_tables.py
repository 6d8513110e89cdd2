"""A container of many arrays costs no Python call for each array, and every mutation of one is detected."""

import cProfile
import functools
import pstats

import numpy as np
import pytest
from gricean.inference import Choice, infer, require
from gricean.inference.options import Tuning, use_tuning
from numpyro import factor, sample


def make_table(entry_count=40):
    return {index: np.full(3, 1.0 + index) for index in range(entry_count)}


@pytest.fixture(params=[2, 2**40], ids=["grouped", "separate"])
def grouping(request):
    with use_tuning(Tuning(min_grouped_references=request.param)):
        yield


@pytest.mark.parametrize("container", [dict, list, tuple])
@pytest.mark.parametrize("is_writeable", [True, False])
def test_python_calls_do_not_grow_with_the_table(container, is_writeable):
    def count_calls(entry_count):
        arrays = [np.ones(4) for _ in range(entry_count)]
        for array in arrays:
            array.flags.writeable = is_writeable
        table = dict(enumerate(arrays)) if container is dict else container(arrays)

        @infer
        def speaker(target):
            word = sample("word", Choice([0, 1, 2]))
            factor("similarity", float(table[word] @ table[target]))
            return word

        speaker(0)
        with cProfile.Profile() as profile:
            speaker(1)
        return pstats.Stats(profile).total_calls

    assert count_calls(3000) < count_calls(50) + 100


def test_mutation_between_calls_is_detected(grouping):
    table = make_table()
    model = infer(lambda: table[sample("word", Choice([0, 1]))][0])
    first = model()
    table[1][0] = 5.0
    second = model()
    table[0] = np.full(3, 7.0)
    assert [first.mean, second.mean, model().mean] == pytest.approx([1.5, 3, 6])


def add_visibly(array):
    array += 1


def add_inside_library(array):
    np.add(array, 1, array)


@pytest.mark.parametrize("increment", [add_visibly, add_inside_library])
def test_mutation_by_model_is_rolled_back(grouping, increment):
    table = make_table() | {"empty": np.zeros((0, 2)), "strided": np.arange(6).reshape(2, 3).T}
    read_entry = infer(lambda: table[3][0] + table["strided"][1, 1])

    @infer
    def model():
        for _ in range(sample("count", Choice([1, 2, 0]))):
            increment(table[3])
            increment(table["strided"])
        return read_entry().mean

    assert model().values == [10, 12, 8]
    assert table[3].tolist() == [4, 4, 4]
    assert table["strided"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_mutation_through_alias_is_rolled_back_and_clears_cache(grouping):
    table = make_table()
    alias, read_entry = table[3], functools.cache(lambda: float(table[3][0]))

    @infer
    def model():
        alias[0] += sample("step", Choice([1, 2]))
        return read_entry()

    assert model().values == [5, 6]
    assert alias[0] == 4


def test_mutation_of_base_of_read_only_rows_is_rolled_back(grouping):
    rows = list(np.zeros((40, 2)))
    for row in rows:
        row.flags.writeable = False

    @infer
    def model():
        add_inside_library(rows[0].base)
        return sample("step", Choice([0, 10])) + float(rows[7][0])

    assert model().values == [1, 11]
    assert not rows[0].base.any()


def test_lapse_uses_table_snapshot_from_call(grouping):
    table = make_table()

    @infer
    def model():
        word = sample("word", Choice([0, 1], [1, 0]))
        require(word == 0)
        return float(table[word][0])

    results = [model(), model()]
    for result, entry in zip(results, [9.0, 11.0], strict=True):
        table[1][0] = entry
        assert result.with_lapse(0.5).prob(2.0) == pytest.approx(0.25)
        assert table[1][0] == entry
