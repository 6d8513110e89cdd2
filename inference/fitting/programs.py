"""A bounded cache of compiled programs, so that fitting an analysis again does not compile it again.

Every fit traces its analysis, and the key is a digest of the traced program. An edited function or a changed
global therefore gives another key. The data are arguments of the program, and not part of its key.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.stages import Compiled, Lowered
from jax.typing import ArrayLike

from .._compat import get_constant_arguments

_MAX_PROGRAM_COUNT = 32


class _CacheEntry(NamedTuple):
    program: Compiled
    constants: list[ArrayLike]
    """The arrays that `program` refers to, which their owner may later change in place."""
    constants_digest: bytes


_programs: OrderedDict[Hashable, _CacheEntry] = OrderedDict()
_lock = threading.Lock()


def _compute_digest(arrays: Sequence[ArrayLike], text: str = "") -> bytes:
    digest = hashlib.sha256(text.encode())
    for array in arrays:
        is_key = isinstance(array, jax.Array) and jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(array) if is_key else array).tobytes())
    return digest.digest()


def lower_function(function: Callable[..., object], *args: object) -> Lowered:
    # Without `keep_unused`, functions that read different arguments could have the same text.
    return jax.jit(function, keep_unused=True).lower(*args)


def compute_program_key(lowered: Lowered) -> Hashable | None:
    """Return a key that determines the executable, or None if it calls Python code, which its text omits."""
    text = lowered.as_text()
    if "callback" in text:
        return None
    digest = _compute_digest(get_constant_arguments(lowered), f"{text}{jax.config.values}")
    return digest, lowered.in_tree, lowered.out_tree


def prepare_compilation(
    key: Hashable | None, lower: Callable[[], Lowered], **compiler_options: int
) -> Callable[[], Compiled]:
    """Call `lower` unless `key` is cached. Return a function that finishes compiling, in any thread."""
    with _lock:
        entry = _programs.get(key)
        if entry and _compute_digest(entry.constants) == entry.constants_digest:
            _programs.move_to_end(key)
            return lambda: entry.program
    lowered = lower()
    constants = get_constant_arguments(lowered)
    constants_digest = _compute_digest(constants)

    def compile_program() -> Compiled:
        program = lowered.compile({**compiler_options} or None)
        if key is not None:
            with _lock:
                _programs[key] = _CacheEntry(program, constants, constants_digest)
                if len(_programs) > _MAX_PROGRAM_COUNT:
                    _programs.popitem(last=False)
        return program

    return compile_program


def compile_function(function: Callable[..., object], *args: object) -> Compiled:
    """Return `function` compiled for the shapes and dtypes of `args`, from the cache if possible."""
    lowered = lower_function(function, *args)
    return prepare_compilation(compute_program_key(lowered), lambda: lowered)()


def compile_closure[T](function: Callable[..., T], *args: object) -> Callable[..., T]:
    """Like `compile_function`, with a program that is reused for other arrays in the closure."""
    traced = jax.jit(function).trace(*args)
    constants, run_jaxpr = traced.closure_convert()
    program = compile_function(lambda *args: jax.tree.leaves(run_jaxpr(*args)), constants, *args)
    return lambda *args: traced.out_tree.unflatten(program(constants, *args))
