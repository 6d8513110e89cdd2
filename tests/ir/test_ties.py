"""The offsets that separate tied comparisons depend only on the model and its arguments."""

import jax
import numpyro
import numpyro.distributions as dist
import pytest
from gricean.inference import infer


@infer
def exceeds_both(first_threshold, second_threshold):
    value = numpyro.sample("value", dist.Uniform(0.0, 1.0))
    return (value > first_threshold) & (value > second_threshold)


@pytest.mark.slow
def test_tie_offsets_do_not_depend_on_earlier_calls():
    def compute_prob():
        # Each new function is traced again, with other node ids and with the caches of earlier calls.
        return float(jax.jit(lambda *thresholds: exceeds_both(*thresholds).prob(True))(0.25, 0.25))

    first_prob = compute_prob()
    exceeds_both(0.5, 0.75)
    assert compute_prob() == first_prob
    assert first_prob != 0.75 and first_prob == pytest.approx(0.75, abs=1e-9)
