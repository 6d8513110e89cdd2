"""Maps a function over the batch dimensions of an operation's inputs, one chunk at a time.

A flat input has a single batch dimension, whose size is 1 if the input is constant over the batch.
"""

from collections.abc import Callable, Iterable, Sequence
from math import ceil, prod

import numpy as np
from jax import lax

from ..ir.ops import Array, Backend


def get_batch_shape(backend: Backend, inputs: Sequence[Array]) -> tuple[int, ...]:
    return np.broadcast_shapes(*[array.shape[: backend.rank] for array in inputs])


def get_batch_size(flat_inputs: Sequence[Array]) -> int:
    return max(map(len, flat_inputs))


def select_batch(flat_inputs: Iterable[Array], indices: Array) -> list[Array]:
    return [array if len(array) == 1 else array[indices] for array in flat_inputs]


def map_chunks(
    backend: Backend, function: Callable[[list[Array]], Array], inputs: Sequence[Array], max_chunk_size: int
) -> Array:
    """Apply `function`, which maps flat inputs to a vector for each batch element, to the whole batch."""
    batch_shape = get_batch_shape(backend, inputs)
    batch_size = prod(batch_shape)

    def flatten_batch(array: Array) -> Array:
        event_shape = array.shape[backend.rank :]
        if prod(array.shape[: backend.rank]) == 1:
            return array.reshape(1, *event_shape)
        return backend.xp.broadcast_to(array, batch_shape + event_shape).reshape(batch_size, *event_shape)

    def run_chunk(indices: Array) -> Array:
        return function(select_batch(flat_inputs, indices))

    flat_inputs, chunk_count = [*map(flatten_batch, inputs)], ceil(batch_size / max_chunk_size)
    if chunk_count == 1:
        return function(flat_inputs).reshape(*batch_shape, -1)
    # JAX needs chunks of equal size, so the last chunk is padded with the final element.
    padded_size = chunk_count * ceil(batch_size / chunk_count)
    chunks = np.minimum(np.arange(padded_size), batch_size - 1).reshape(chunk_count, -1)
    results = np.stack([*map(run_chunk, chunks)]) if backend.xp is np else lax.map(run_chunk, chunks)
    return results.reshape(padded_size, -1)[:batch_size].reshape(*batch_shape, -1)
