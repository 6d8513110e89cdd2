"""Controls which arrays XLA fuses and which it stores.

On a CPU, XLA fuses arrays of medium size badly. It duplicates a cheap operation, including its gathers, into
each consumer, and then cannot vectorize them. It also vectorizes only along the last dimension, which in a
model is often a few labels. Barriers make a large fit 20% faster, and a small model's gradient up to 50%.
"""

from collections import Counter
from collections.abc import Callable
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..ir.ops import Array
from ..options import get_tuning
from .program import Program


def find_barrier_instructions(program: Program) -> set[int]:
    """Return the indices of the medium-sized instructions whose result is read repeatedly or out of order."""
    sizes = [prod(instruction.shape) for instruction in program.instructions]
    read_counts = Counter(2 * program.output_buffer_ids)
    for instruction, size in zip(program.instructions, sizes, strict=True):
        is_elementwise = instruction.op.is_pointwise or instruction.op.is_data_movement
        for operand in instruction.operands:
            is_streamed = is_elementwise and not isinstance(operand.selection, int) and operand.size >= size
            read_counts.update(dict.fromkeys(operand.buffer_ids, 1 if is_streamed else 2))
    tuning = get_tuning()
    return {
        index
        for index, size in enumerate(sizes)
        if read_counts[index] > 1 and tuning.min_barrier_elements <= size <= tuning.max_barrier_elements
    }


def apply_without_fusion[A: Array](function: Callable[[A], A], array: A) -> A:
    """Apply an expensive pointwise `function`, such as `exp`, in a one-dimensional kernel of its own."""
    if not isinstance(array, jax.Array):
        return function(array)
    tuning = get_tuning()
    is_medium_size = tuning.min_flattened_elements <= array.size <= tuning.max_barrier_elements
    # A separate kernel takes time to compile, and XLA vectorizes a long last dimension nearly as well.
    is_large = array.size > tuning.max_flattened_elements
    if not is_medium_size or (is_large and array.shape[-1] >= tuning.min_vector_width):
        return function(array)
    return lax.optimization_barrier(function(lax.optimization_barrier(array.ravel()))).reshape(array.shape)


def get_cse_salt(instruction_index: int | None, pass_index: int) -> float:
    """Return a constant near 1 that is specific to one pass of one instruction, or 1 without an instruction.

    Common-subexpression elimination (CSE) makes XLA store an array that two passes share. Different constants
    prevent that, which makes the largest sums up to six times as fast.
    """
    return 1.0 if instruction_index is None else 1 - (instruction_index % 256 * 16 + pass_index) / 2**14


def make_kernel_parameter(constant: float | np.floating, dtype: np.dtype) -> jax.Array:
    """Return `constant` as an input of the kernels that use it. XLA compiles equal kernels only once."""
    return lax.optimization_barrier(jnp.asarray(constant, dtype))


def make_opaque_constant(constant: float | np.floating, dependency: Array) -> jax.Array:
    """Return `constant` as a function of the small array `dependency`, halved where `dependency` is −inf.

    XLA broadcasts a plain constant to a large shape once for all model calls in a program, and stores it.
    """
    is_log_zero = lax.stop_gradient(dependency) == -jnp.inf
    parameter = make_kernel_parameter(constant, dependency.dtype)
    return jnp.where(is_log_zero, parameter / 2, parameter)
