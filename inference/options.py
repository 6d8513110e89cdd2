"""The options of a model, and the size thresholds that select between equivalent algorithms."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from numbers import Real

import jax

from .diagnostics.errors import ModelError

DEFAULT_TOLERANCE = 1e-5


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Tuning:
    """Size thresholds that affect time and memory, and never a result.

    Instances compare by identity, because the active one is hashed for each lookup in JAX's caches.
    """

    # Constant folding
    max_folded_elements: int = 2**16
    """NumPy evaluates an operation on concrete inputs immediately if it has at most this many elements."""
    folding_budget: int = 2**25
    """Folded elements that one graph retains. XLA runs later operations, and frees intermediate arrays."""
    max_folded_elements_over_budget: int = 64
    """Replaces `max_folded_elements` once `folding_budget` is exhausted."""
    max_unrolled_iterations: int = 24
    """A JAX loop over constants with at most this many iterations is folded, instead of compiled."""

    # Deduplication of values
    auxiliary_variable_threshold: int = 2**11
    """A node with more elements than this may have its axes replaced by one axis over its unique values."""
    max_auxiliary_elements: int = 2**21
    """The largest unevaluated integer node that is evaluated to find those unique values."""
    max_compared_elements: int = 2**22
    """The largest array of arguments or return values that is searched for unique rows."""
    max_widened_values: int = 2**11
    """A nested call is widened to all values of a lookup table if there are at most this many."""
    max_unmerged_values: int = 64
    """Above this count, return values that vary with a caller's sites are deduplicated."""
    max_accumulated_axes: int = 6
    """An argument with more axes than this may have accumulated them through a recursion."""
    max_accumulating_calls: int = 3
    """Accumulation is assumed if the axes belong to more than this many enclosing calls."""

    # Snapshots
    min_grouped_references: int = 32
    """The arrays in a container with at least this many references are copied and compared as one group."""

    # Compilation
    max_numpy_work: int = 2**24
    """Up to this many element operations, NumPy finishes before XLA has compiled."""
    max_copied_elements: int = 2**15
    """The largest input that is copied so that a small group of operations can be batched."""
    max_unbatched_nodes: int = 24
    """The largest group that counts as small. Batching copies inputs and prevents their fusion."""
    loop_search_threshold: int = 100
    """A batched program with more instructions than this is compared with an unbatched one with loops."""
    min_loop_iterations: int = 4
    """Fewer repetitions of a sequence of instructions remain unrolled. The minimum is 2."""
    max_loop_instructions: int = 200
    """The length of the longest loop body that is searched for."""
    max_residual_elements: int = 2**15
    """A loop with a larger operand recomputes its body in the backward pass."""
    max_stored_elements: int = 2**23
    """A larger intermediate result is computed in chunks of rows."""
    min_barrier_elements: int = 16
    """Smaller arrays get no fusion barrier, because each kernel has a fixed cost."""
    max_barrier_elements: int = 2**17
    """Larger arrays get no fusion barrier, because storing them costs more than recomputing them."""
    min_flattened_elements: int = 2**10
    """An exponential or logarithm of a smaller array gets no kernel of its own, which is slow to compile."""
    max_flattened_elements: int = 2**13
    """An exponential or logarithm of a larger array gets no kernel of its own if XLA can vectorize it."""
    min_vector_width: int = 48
    """XLA vectorizes well along a last dimension of at least this size."""

    # Fixed points
    max_python_steps: int = 64
    """An iteration that takes more steps is compiled, which costs about as much as these steps."""

    # Sums of products
    max_stored_terms: int = 2**14
    """A log-space sum with more terms recomputes them in each pass."""
    max_stored_quotients: int = 2**18
    """A linear-space sum with more quotients recomputes them in each pass."""
    min_contraction_terms: int = 2**9
    """A traced sum with at least this many terms may be computed as a matrix product."""
    max_fused_factors: int = 4
    """More factors than this are multiplied before their sum, in a separate operation."""
    min_sparse_elements: int = 257
    """A concrete factor with at least this many elements is checked for whether a lookup can replace it."""
    max_sparse_elements: int = 2**26
    """A larger factor is not evaluated for that check."""
    max_greedy_axes: int = 32
    """With more axes, the elimination order also minimizes the depth of the resulting graph."""
    negligible_sum_terms: int = 2**10
    """In the depth-minimizing order, all sums of up to this many terms have equal cost."""

    # Integration
    min_tabulated_integrals: int = 192
    """If this many inner integrals share a smooth factor, its antiderivative is tabulated."""

    # Sampling
    min_vectorized_particles: int = 12
    """Fewer particles run one at a time, because an operation on nodes costs that many on Python numbers."""
    min_vectorized_jax_particles: int = 3
    """The minimum once a single particle has needed nodes too, as it does in any `jnp` function."""
    max_vectorized_particles: int = 2**14
    """More particles run in several executions."""


# JAX adds a user context to the keys of its caches, so no compiled program outlives its tuning.
_tuning_context = jax.make_user_context(Tuning())


def get_tuning() -> Tuning:
    return _tuning_context.value


def use_tuning(tuning: Tuning) -> AbstractContextManager[None]:
    """Return a context manager that activates `tuning` in the current thread."""
    return _tuning_context(tuning)


@dataclass(frozen=True, slots=True)
class Options:
    """The validated keyword arguments of `infer`."""

    tolerance: float = DEFAULT_TOLERANCE
    """The largest accepted error of an integral or an unbounded sum."""

    def __post_init__(self) -> None:
        if not (isinstance(self.tolerance, Real) and 1e-10 <= self.tolerance < 1):
            raise ModelError(
                f"tolerance must be a number from 1e-10 up to 1, such as 1e-7, not {self.tolerance!r}."
            )
        object.__setattr__(self, "tolerance", float(self.tolerance))

    @property
    def tuning(self) -> Tuning:
        """The active thresholds, which may differ from those at the model's definition."""
        return get_tuning()
