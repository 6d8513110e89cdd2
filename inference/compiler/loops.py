"""Loop rerolling: finds repeated instructions, so that compile time does not grow with recursion depth."""

from collections.abc import Iterator
from typing import NamedTuple

from ..options import get_tuning
from .program import Instruction, Program


class Loop(NamedTuple):
    """Repetitions of the `period` instructions from `start`. Each iteration reads the previous one."""

    start: int
    period: int
    iteration_count: int
    initial_buffer_ids: dict[int, int | None]
    """For each loop-carried instruction of the first iteration, the buffer of its initial value, if any."""


def find_loops(program: Program) -> Iterator[Loop]:
    """Yield disjoint loops, preferring the earliest start and then the shortest period."""
    matcher, tuning = _LoopMatcher(program), get_tuning()
    signatures, start = matcher.signatures, 0
    while start < len(signatures):
        max_period = (len(signatures) - start) // tuning.min_loop_iterations
        for period in range(1, min(max_period, tuning.max_loop_instructions) + 1):
            loop = signatures[start] == signatures[start + period] and matcher.match_loop(start, period)
            if loop and loop.iteration_count >= tuning.min_loop_iterations:
                yield loop
                start += period * loop.iteration_count - 1
                break
        start += 1


def _erase_buffer_ids(instruction: Instruction) -> Instruction:
    operands = [operand._replace(buffer_ids=(len(operand.buffer_ids),)) for operand in instruction.operands]
    return instruction._replace(operands=tuple(operands))


class _LoopMatcher:
    def __init__(self, program: Program) -> None:
        self._instructions = program.instructions
        self._input_ids = [instruction.buffer_ids for instruction in program.instructions]
        self._last_uses = {buffer_id: index for index, ids in enumerate(self._input_ids) for buffer_id in ids}
        self._last_uses |= dict.fromkeys(program.output_buffer_ids, len(program.instructions))
        signature_ids: dict[Instruction, int] = {}
        self.signatures = [
            signature_ids.setdefault(_erase_buffer_ids(instruction), len(signature_ids))
            for instruction in program.instructions
        ]
        """Integers that are equal for instructions that differ only in the buffers that they read."""

    def match_loop(self, start: int, period: int) -> Loop | None:
        second_start = start + period
        if self.signatures[start:second_start] != self.signatures[second_start : second_start + period]:
            return None
        carry = self._match_carry(start, period)
        if carry is None:
            return None
        end = second_start
        while end < len(self.signatures) and self._continues_loop(end, start, period):
            end += 1
        iteration_count = (end - start) // period
        last_offset = period * (iteration_count - 1)
        live_indices = [
            index
            for index in range(start, second_start)
            if self._last_uses.get(index + last_offset, 0) >= second_start + last_offset
        ]
        return Loop(start, period, iteration_count, {**dict.fromkeys(live_indices), **carry})

    def _match_carry(self, start: int, period: int) -> dict[int, int] | None:
        """Map each loop-carried result of the first iteration to its initial buffer, or return None."""
        carry: dict[int, int] = {}
        for index in range(start, start + period):
            first_ids, second_ids = self._input_ids[index], self._input_ids[index + period]
            for first_id, second_id in zip(first_ids, second_ids, strict=True):
                if second_id == (first_id if first_id < start else first_id + period):
                    continue
                if not 0 <= first_id < start <= second_id < start + period:
                    return None
                initial, carried = self._instructions[first_id], self._instructions[second_id]
                has_same_type = (initial.shape, initial.dtype) == (carried.shape, carried.dtype)
                if not has_same_type or carry.setdefault(second_id, first_id) != first_id:
                    return None
        return carry

    def _continues_loop(self, index: int, start: int, period: int) -> bool:
        """Whether `index` repeats the second iteration, and its previous instance is unused afterwards."""
        position = (index - start) % period
        template_index, iteration_end = start + period + position, index - position + period
        shift, template_ids = index - template_index, self._input_ids[template_index]
        expected_ids = [buffer_id if buffer_id < start else buffer_id + shift for buffer_id in template_ids]
        return (
            self.signatures[index] == self.signatures[template_index]
            and self._last_uses.get(index - period, 0) < iteration_end
            and self._input_ids[index] == expected_ids
        )
