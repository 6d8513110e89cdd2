"""Running a model's function once, and converting its outcome to an `ExecutionResult`."""

import math
from contextvars import copy_context

import jax
import numpyro

from .._compat import BOOL_INVERSION_MESSAGE
from ..diagnostics.errors import PROGRAMMING_ERRORS, SAMPLING_ADVICE, LimitError, ModelError
from ..diagnostics.source_locations import extend_model_traceback, get_raising_frame
from ..distributions.labels import VectorizedLabel, concretize_label, split_label
from ..distributions.values import is_flat_value, iterate_leaves
from ..ir.graph import ConcretizationRequired
from ..ir.user_code import running_code
from ..memoization.snapshots import restore_snapshots
from ..sum_product.log_weights import LOG_ZERO, multiply_weights
from .aggregation import summarize_result
from .choice_points import make_replay_error
from .counters import name_accumulating_argument
from .execution import Execution, ExecutionRejected
from .results import ExecutionResult, Failed, NeedsConcreteValues, Rejected, Returned, Truncated
from .trampoline import CALLS_PER_STACK

_MIN_UNBOUNDED_DEPTH = 8
"""A `RecursionError` after more choice points than this is attributed to a recursion on random choices."""
_REJECTED_RESULT = Rejected()
_TRACER_CONVERSION_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.TracerArrayConversionError,
)


def run_execution(execution: Execution) -> ExecutionResult:
    """Run the function, undo its side effects, and convert the control-flow exceptions to a result."""
    graph, enumerator = execution.graph, execution.enumerator
    try:
        try:
            result = _call_function(execution)
        except ExecutionRejected:
            result = _summarize_rejection(execution)
        except Exception as error:
            result = _classify_error(_translate_error(error), execution)
    except ConcretizationRequired as request:
        return NeedsConcreteValues(request.axes + graph.required_axes, request)
    # A bare `except` in the model may have caught either exception.
    is_pending = graph.required_axes or enumerator.context.fallback.non_vectorizable_points
    if is_pending and type(result) is not NeedsConcreteValues:
        return NeedsConcreteValues(graph.required_axes, None)
    return result if execution.truncated_site_name is None else Truncated(execution.truncated_site_name)


def _call_function(execution: Execution) -> Returned:
    enumerator = execution.enumerator
    call, site_check, snapshots = enumerator.call, enumerator.hidden_site_check, enumerator.snapshots
    if site_check:
        site_check.start_execution()
    try:
        running_code.is_user = True
        try:
            value = copy_context().run(call.function, *call.args, **call.kwargs)
        except ExecutionRejected:
            if site_check:
                site_check.observe_site("")
            raise
        finally:
            running_code.is_user = False
        if site_check:
            site_check.observe_site("")
        return _summarize_return(value, execution)
    except KeyboardInterrupt:
        # As elsewhere in Python, an interrupt undoes no side effect. Only the arguments are restored.
        snapshots = [snapshot for snapshot in snapshots if any(snapshot.target is arg for arg in call.args)]
        raise
    finally:
        if execution.value_snapshots:
            snapshots = [*snapshots, *reversed(execution.value_snapshots)]
        changed_snapshots = restore_snapshots(snapshots) if snapshots else ()
        if site_check:
            enumerator.context.state.update_function_caches(changed_snapshots, is_nested_call=False)


def _summarize_return(value: object, execution: Execution) -> Returned:
    enumerator, graph = execution.enumerator, execution.graph
    context = enumerator.context
    if graph.error_mask_message:
        execution.add_error_masks("return", value)
    if graph.has_variables:
        for _, leaf in iterate_leaves(value):
            # A piecewise measure cannot hold labels that vary with a caller's sites.
            if type(leaf) is VectorizedLabel and not set(split_label(leaf)[1].axes) <= set(execution.axes):
                concretize_label(leaf)
        value = context.eliminator.resolve_return_value(value, execution)
    if execution.depth < len(enumerator.choice_points):
        raise make_replay_error(f"ended before site {enumerator.choice_points[execution.depth].name!r}")
    if execution.log_weight == LOG_ZERO and (execution.prunes or value is None):
        raise ExecutionRejected
    if value is None:
        raise ModelError(
            "The model returned None. Is a `return` missing? A model must return a value in every execution. "
            'For "nothing", use a label such as "silence", since NumPyro reads obs=None as "not observed".'
        )
    if execution.invalid_factors and graph.is_eager and enumerator.policy.validates_weights:
        execution.check_invalid_factors()
    weighted_value = value, execution.log_weight, execution.log_factors, execution.axes
    if execution.latent_variables:
        result = context.eliminator.summarize_result(*weighted_value, execution.latent_variables)
    else:
        result = summarize_result(*weighted_value)
    if (enumerator.snapshots or execution.value_snapshots) and not is_flat_value(value):
        shared_snapshots = enumerator.snapshots + execution.value_snapshots
        context.state.environment.check_result(result.template, shared_snapshots)
    return result


def _summarize_rejection(execution: Execution) -> Rejected:
    # With symbolic factors, a replay may detect probability 0 earlier than the first execution did.
    next_point = execution.get_next_choice_point()
    if next_point and not next_point.prefix_factor_count:
        error = make_replay_error(f"ended before site {next_point.name!r}")
        call = execution.enumerator.call
        extend_model_traceback(error, call.function, call.format_call)
        raise error
    log_weight = execution.nonfinite_log_weight
    return _REJECTED_RESULT if log_weight is None else Rejected(log_weight)


def _classify_error(error: Exception, execution: Execution) -> ExecutionResult:
    """Raise `error`, unless the execution has probability 0 or a fallback may avoid the error."""
    enumerator = execution.enumerator
    call, context = enumerator.call, enumerator.context
    is_unbounded = isinstance(error.__cause__, RecursionError) and execution.depth > _MIN_UNBOUNDED_DEPTH
    if is_unbounded and not enumerator.policy.max_depth:
        return Truncated(enumerator.choice_points[execution.depth - 1].name)
    if isinstance(error, LimitError):
        name_accumulating_argument(error, context.call_stack)
    extend_model_traceback(error, call.function, call.format_call)
    if isinstance(error, LimitError):
        # A traceback with thousands of frames would hide the message.
        raise error if len(context.call_stack) % CALLS_PER_STACK else error.with_traceback(None)
    is_programming_error = isinstance(error, PROGRAMMING_ERRORS)
    is_possible = execution.is_possible(eliminates_variables=not is_programming_error)
    if is_possible is False:
        return _REJECTED_RESULT
    may_need_scalars = error.__cause__ or not isinstance(error, ModelError)
    # If vectorization is not the cause, the error is raised again in sequential mode.
    if may_need_scalars and context.fallback.mark_non_vectorizable(context.call_stack):
        return NeedsConcreteValues(execution.graph.required_axes, error)
    if is_possible or is_programming_error:
        raise error
    context.deferred_error = error
    return Failed(error, multiply_weights([math.nan, execution.compute_log_mass()]))


def _translate_error(error: Exception) -> Exception:
    """Return a `ModelError` caused by `error` if the library's own message would mislead, or else `error`."""
    if isinstance(error, RecursionError):
        translated: ModelError = LimitError(
            "A recursion does not end, or is too deep for Python. Check that it reaches a base case. "
            f"Functions marked @infer can call each other far more deeply. {SAMPLING_ADVICE}"
        )
    elif isinstance(error, DeprecationWarning) and str(error).startswith(BOOL_INVERSION_MESSAGE):
        translated = ModelError(
            "`~` was applied to a Python bool, which gives -1 or -2. Write `not x` or jnp.logical_not(x)."
        )
    elif isinstance(error, _TRACER_CONVERSION_ERRORS):
        translated = ModelError(
            "Python needs the value of a number that is traced, as parameters are under jit and fit. Write "
            "jnp.where for `if`, & and | for `and` and `or`, and jnp functions for those of math and NumPy. "
            "For a NumPy array, write `x = x + y` in place of `x += y`."
        )
    elif isinstance(error, TypeError) and get_raising_frame(error).f_code is numpyro.sample.__code__:
        translated = ModelError(
            f"Site {get_raising_frame(error).f_locals.get('name')!r} needs a distribution. Wrap a list as "
            "Choice([...]), and call a model with its arguments, as in speaker(state)."
        )
    else:
        return error
    translated.__cause__ = error
    return translated.with_traceback(error.__traceback__)
