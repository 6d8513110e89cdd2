"""Runs a program with JAX: whole or in chunks of rows, and differentiated in reverse or forward mode."""

from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ..options import get_tuning
from .fusion import find_barrier_instructions
from .loops import Loop, find_loops
from .program import Instruction, Program, load_operand, run_instruction, shard_batch

type _Buffers = MutableMapping[int, jax.Array]
type _Postprocess = Callable[[jax.Array], jax.Array]


@partial(jax.jit, static_argnums=(0, 2))
def run_program(
    program: Program, arguments: list[jax.Array], postprocess: _Postprocess | None = None
) -> list[jax.Array]:
    """Return the outputs of `program`. `postprocess` maps the result of each arithmetic instruction."""
    buffers = {-1 - index: argument for index, argument in enumerate(arguments)}
    _Interpreter(program, postprocess).run_instructions(buffers)
    outputs = [load_operand(operand, buffers).reshape(shape) for operand, shape in program.outputs]
    # The log-probability of an impossible value has derivative 0.
    return [shard_batch(jnp.where(jnp.isinf(array), lax.stop_gradient(array), array)) for array in outputs]


class _Interpreter:
    def __init__(self, program: Program, postprocess: _Postprocess | None) -> None:
        self._instructions, self._postprocess = program.instructions, postprocess
        self._chunked_indices = _find_chunked_instructions(program)
        self._barrier_indices = find_barrier_instructions(program)
        self._loops = {} if self._chunked_indices else {loop.start: loop for loop in find_loops(program)}

    def run_instructions(self, buffers: _Buffers) -> None:
        index = 0
        while index < len(self._instructions):
            loop = self._loops.get(index)
            if loop:
                self._run_loop(loop, buffers)
            elif index not in self._chunked_indices:
                buffers[index] = self._compute_buffer(index, buffers)
            index += loop.period * loop.iteration_count if loop else 1

    def _compute_buffer(self, index: int, buffers: _Buffers) -> jax.Array:
        instruction = self._instructions[index]
        if self._chunked_indices.isdisjoint(instruction.buffer_ids):
            inputs = [load_operand(operand, buffers) for operand in instruction.operands]
            result = run_instruction(instruction, index, inputs)
        else:
            result = _run_in_chunks(self._instructions, index, self._chunked_indices, buffers)
        if self._postprocess and not instruction.op.is_data_movement:
            result = self._postprocess(result)
        return lax.optimization_barrier(result) if index in self._barrier_indices else result

    def _run_loop(self, loop: Loop, buffers: _Buffers) -> None:
        """Scan over the second iteration's instructions, which read the carry by first-iteration ids."""
        start, period, iteration_count, initial_buffer_ids = loop

        def run_iteration(carry: dict[int, jax.Array], _: None) -> tuple[dict[int, jax.Array], None]:
            scope = ChainMap(dict(carry), buffers)
            for index in range(start + period, start + 2 * period):
                scope[index] = self._compute_buffer(index, scope)
            return {index: scope[index + period] for index in carry}, None

        # Reverse mode would store the large arrays of every iteration, which are faster to recompute.
        body, max_size = self._instructions[start : start + period], get_tuning().max_residual_elements
        if any(operand.size > max_size for instruction in body for operand in instruction.operands):
            run_iteration = jax.checkpoint(run_iteration, prevent_cse=False)
        initial_carry = {}
        for index, buffer_id in initial_buffer_ids.items():
            shape, dtype = self._instructions[index].shape, self._instructions[index].dtype
            initial_carry[index] = jnp.zeros(shape, dtype) if buffer_id is None else buffers[buffer_id]
        final_carry, _ = lax.scan(run_iteration, initial_carry, length=iteration_count)
        for index, array in final_carry.items():
            buffers[index + period * (iteration_count - 1)] = array


def _find_chunked_instructions(program: Program) -> set[int]:
    """Return the indices of the oversized instructions whose consumers all read every row, in order.

    Their results are never stored, so that memory does not grow with the row count. Each consumer recomputes
    them in chunks of rows, and does so again for the gradient.
    """
    max_size, indices = get_tuning().max_stored_elements, set[int]()
    for index, (op, operands, _, _, shape, _) in enumerate(program.instructions):
        if shape[0] > 1 and prod(shape) > max_size and not op.creates_row_axis:
            indices.add(index)
        for operand in operands:
            is_whole_buffer = len(operand.buffer_ids) == 1 and operand.selection is None
            if not is_whole_buffer or operand.batch_shape != shape[:1] or op.creates_row_axis:
                indices.difference_update(operand.buffer_ids)
    return indices.difference(program.output_buffer_ids)


def _run_in_chunks(
    instructions: Sequence[Instruction], target_index: int, chunked_indices: set[int], buffers: _Buffers
) -> jax.Array:
    """Return the result of the instruction at `target_index`, recomputing its chunked dependencies."""
    required_indices = {target_index}
    for index in range(target_index, -1, -1):
        if index in required_indices:
            required_indices |= chunked_indices.intersection(instructions[index].buffer_ids)
    stored_inputs = {
        operand: load_operand(operand, buffers)
        for index in required_indices
        for operand in instructions[index].operands
        if operand.buffer_ids[0] not in chunked_indices
    }
    batched_operands = [operand for operand in stored_inputs if operand.batch_shape[0] > 1]

    @jax.checkpoint
    def compute_row(items: list[jax.Array]) -> jax.Array:
        row_inputs = stored_inputs | dict(zip(batched_operands, [item[None] for item in items], strict=True))
        results: dict[int, jax.Array] = {}
        for index in sorted(required_indices):
            instruction = instructions[index]._replace(shape=(1, *instructions[index].shape[1:]))
            inputs = [
                row_inputs[operand] if operand in row_inputs else results[operand.buffer_ids[0]]
                for operand in instruction.operands
            ]
            results[index] = run_instruction(instruction, index, inputs)
        return results[target_index][0]

    row_size = max(prod(instructions[index].shape[1:]) for index in required_indices)
    rows_per_chunk = max(get_tuning().max_stored_elements // 16 // row_size, 1)
    return lax.map(
        compute_row, [stored_inputs[operand] for operand in batched_operands], batch_size=rows_per_chunk
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def run_program_in_forward_mode(program: Program, arguments: list[jax.Array]) -> list[jax.Array]:
    """Like `run_program`, but use forward mode if only one scalar has a tangent, even under `jax.grad`.

    Reverse mode stores the arrays of every level, and turns each gather into a scatter. Forward mode is up to
    twice as fast on deep models. The JVP is the tangent times the derivatives, which JAX can transpose.
    """
    return run_program(program, arguments)


@partial(run_program_in_forward_mode.defjvp, symbolic_zeros=True)
def _compute_program_jvp(
    program: Program, primals: tuple[list[jax.Array]], tangents: tuple[list[jax.Array]]
) -> tuple[list[jax.Array], list[jax.Array]]:
    arguments, indexed_tangents = primals[0], enumerate(tangents[0])
    active_tangents = {index: array for index, array in indexed_tangents if type(array) is not SymbolicZero}
    active_arguments = {index: arguments[index] for index in active_tangents}
    is_scalar = sum(map(jnp.size, active_tangents.values())) == 1

    def run_with_arguments(replacements: dict[int, jax.Array]) -> list[jax.Array]:
        new_arguments = [replacements.get(index, argument) for index, argument in enumerate(arguments)]
        return run_program(program, new_arguments, _mask_overflowed_tangent if is_scalar else None)

    if not is_scalar:
        return jax.jvp(run_with_arguments, [active_arguments], [active_tangents])
    unit_tangents = jax.tree.map(jnp.ones_like, active_tangents)
    outputs, derivatives = jax.jvp(run_with_arguments, [active_arguments], [unit_tangents])
    tangent = sum(map(jnp.sum, active_tangents.values()))
    return outputs, [
        array if array.dtype == jax.dtypes.float0 else (array * tangent).astype(array.dtype)
        for array in derivatives
    ]


@jax.custom_jvp
def _mask_overflowed_tangent(array: jax.Array) -> jax.Array:
    """Return `array`, zeroing tangents of negligible log weights: they can overflow, and 0 × inf is NaN."""
    return array


@_mask_overflowed_tangent.defjvp
def _compute_masked_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (array,), (tangent,) = primals, tangents
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array, tangent
    return array, jnp.where(jnp.isfinite(tangent) & (array > jnp.finfo(array.dtype).min / 2**24), tangent, 0)
