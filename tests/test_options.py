import jax
import numpy as np
import pytest
from gricean.inference import Choice, ModelError, infer
from gricean.inference.options import Options, Tuning, get_tuning, use_tuning
from numpyro import factor, sample


@pytest.mark.parametrize("tolerance", [0, 1, 1e-11, -1e-5, np.nan, "1e-5", None])
def test_invalid_tolerance_is_rejected(tolerance):
    with pytest.raises(ModelError, match="tolerance must be a number"):
        Options(tolerance)


def test_tolerance_is_converted_to_a_python_float():
    assert type(Options(np.float32(0.25)).tolerance) is float


def test_use_tuning_applies_to_existing_options_and_is_restored():
    options, default, tuning = Options(), get_tuning(), Tuning(max_stored_terms=0)
    with use_tuning(tuning):
        assert options.tuning is tuning
    assert options.tuning is default


def test_compiled_programs_are_not_reused_under_another_tuning():
    @infer
    def model(alpha):
        index = sample("index", Choice(np.arange(64)))
        factor("utility", alpha * index)
        return index

    def has_barrier():
        return "optimization_barrier" in str(jax.make_jaxpr(lambda alpha: model(alpha).logits)(1.0))

    assert has_barrier()
    with use_tuning(Tuning(max_barrier_elements=0)):
        assert not has_barrier()
    assert has_barrier()
