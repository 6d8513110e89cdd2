"""A direct call on small or medium arrays compiles nothing, and gives the results of plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, infer
from gricean.models import comparison_class
from jax import lax
from jax.scipy import special
from quick_jit import quick_jit

GRID = np.array([0.1, 0.2, 0.3, 0.4])
MATRIX = np.arange(16.0).reshape(4, 4)
OPERATIONS = {
    "interp": lambda index, vector: jnp.interp(vector, GRID, GRID**2),
    "digitize": lambda index, vector: jnp.digitize(vector, GRID),
    "loop past the end": lambda index, vector: lax.fori_loop(0, 6, lambda i, total: total + vector[i], 0.0),
    "matmul": lambda index, vector: vector @ (MATRIX * index),
    "cumsum": lambda index, vector: jnp.cumsum(vector[::-1]),
    "argsort": lambda index, vector: jnp.argsort(jnp.sin(40 * vector)) + jnp.argmax(vector),
    "take": lambda index, vector: jnp.take(vector, index) * jnp.roll(vector, index),
    "set": lambda index, vector: vector.at[index].set(1.0),
    "add": lambda index, vector: jnp.asarray(MATRIX).at[:, index].add(vector)[1],
    "normal cdf": lambda index, vector: dist.Normal(vector).cdf(1.0),
    "categorical": lambda index, vector: dist.Categorical(logits=vector).log_prob(index),
    "betaln": lambda index, vector: special.betaln(vector, 20 * vector),
}


@pytest.fixture
def compiled_names():
    """The names of the programs that XLA compiles during a test."""
    names = []

    def record_event(event, duration, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.mark.parametrize("name", OPERATIONS)
def test_common_operation_is_not_compiled(name, compiled_names):
    def compute_score(index, scale):
        return jnp.sum(OPERATIONS[name](index, GRID * scale) * GRID)

    indices, scales = np.arange(4), np.array([0.3, 0.9, 1.7])

    @infer
    def model():
        index, scale = numpyro.sample("index", Choice(indices)), numpyro.sample("scale", Choice(scales))
        numpyro.factor("score", compute_score(index, scale))
        return index

    probs = model().probs
    assert compiled_names == []
    scores = quick_jit(jax.vmap(jax.vmap(compute_score, (None, 0)), (0, None)))(indices, scales)
    assert compiled_names
    np.testing.assert_allclose(probs, np.exp(scores).sum(1) / np.exp(scores).sum(), rtol=1e-12)


def test_comparison_class_predictions_are_not_compiled(compiled_names):
    assert comparison_class.predict().p_superordinate[0] == pytest.approx(0.5809, abs=1e-4)
    assert compiled_names == []


def test_medium_model_with_jax_table_is_not_compiled(compiled_names):
    table = np.random.default_rng(0).normal(size=(700, 700))
    scores = jax.device_put(table)

    @infer
    def model():
        row, column = (numpyro.sample(name, Choice(np.arange(700))) for name in ("row", "column"))
        numpyro.factor("score", 2 * scores[row, column])
        return row

    probs = model().probs
    assert compiled_names == []
    np.testing.assert_allclose(probs, np.exp(2 * table).sum(1) / np.exp(2 * table).sum(), rtol=1e-12)
