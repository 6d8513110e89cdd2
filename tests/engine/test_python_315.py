"""State held in Python 3.15's lazy imports and `frozendict`."""

import builtins
import sys

import numpy as np
import pytest
from gricean.inference import Choice, infer
from numpyro import sample

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")


@pytest.mark.parametrize(
    ("line", "box"), [("from lazy_box import box", "box"), ("import lazy_box", "lazy_box.box")]
)
def test_state_behind_lazy_import_is_restored(line, box, tmp_path, monkeypatch):
    (tmp_path / "lazy_box.py").write_text("box = [0]")
    monkeypatch.syspath_prepend(tmp_path)
    scope = {}
    exec(f"lazy {line}\ndef read(): return {box}[0]\ndef add(n): {box}[0] += n", scope)
    inner, add = infer(scope["read"]), scope["add"]
    values = infer(lambda: add(sample("n", Choice([1, 2]))) or inner().mean)().values
    assert sys.modules.pop("lazy_box").box == [0] and values == [1, 2]


def test_a_frozendict_is_a_value_and_an_argument():
    frozen = builtins.frozendict
    double = infer(lambda state: 2 * state["n"])
    result = infer(lambda: frozen(n=double(frozen(n=sample("n", Choice(np.arange(3))))).mean))()
    assert result.values == [frozen(n=0), frozen(n=2), frozen(n=4)] and result.marginal("n").mean == 2


def test_state_inside_frozendict_is_restored():
    state = builtins.frozendict(box=[0])
    inner = infer(lambda: state["box"][0])

    @infer
    def outer():
        state["box"][0] += sample("n", Choice([1, 2]))
        return inner().mean

    assert outer().values == [1, 2] and state["box"] == [0]
