"""Each test fails if JAX or NumPyro changes a private API that `_compat` depends on."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from gricean.inference import _compat
from jax.extend.core import find_top_trace
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.primitives import Messenger


def run_in_thread(function):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def test_get_current_trace_agrees_with_jax_in_each_thread():
    def check_trace():
        assert _compat.get_current_trace() is find_top_trace(())
        return _compat.get_current_trace()

    traces = [check_trace()]
    jax.make_jaxpr(lambda: traces.extend([check_trace(), run_in_thread(check_trace)]))()
    assert traces[0] is traces[2] is not traces[1]


def test_get_mask_returns_the_mask_of_a_masked_distribution():
    mask = np.array([True, False])
    np.testing.assert_array_equal(_compat.get_mask(dist.Normal(np.zeros(2)).mask(mask)), mask)


@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_is_in_support_is_elementwise():
    assert _compat.is_in_support(dist.Poisson(1.0), jnp.array([-1, 0, 2])).tolist() == [False, True, True]


def test_patch_validation_replaces_both_checks():
    validated = []
    with _compat.patch_validation(
        lambda fn, strict=True: validated.append(type(fn)), lambda fn, value: False
    ):
        dist.Normal(0.0, -1.0, validate_args=True)
        assert dist.Normal(validate_args=True).log_prob(0.0) == -np.inf
    assert validated == [dist.Normal, dist.Normal]
    with pytest.raises(ValueError, match="scale"):
        dist.Normal(0.0, -1.0, validate_args=True)


def test_patch_masked_observe_receives_the_observation_and_its_mask():
    distribution = dist.Normal()
    with _compat.patch_masked_observe(lambda *args, **kwargs: args), handlers.trace():
        assert numpyro.sample("x", distribution, obs=1.0, obs_mask=True) == ("x", distribution, 1.0, True)


def test_patch_array_indexing_wraps_indexing_in_the_current_thread():
    array = jnp.arange(3)
    with _compat.patch_array_indexing(lambda original: lambda array, index: original(array, index + 1)):
        assert array[0] == 1
        assert run_in_thread(lambda: array[0]) == 0
    assert array[0] == 0


def test_lightweight_factors_keep_their_log_prob_and_allocate_no_jax_array():
    def trace_factor():
        return handlers.trace(lambda: numpyro.factor("factor", np.array([-1.0, -2.0]))).get_trace()["factor"]

    with _compat.use_lightweight_constructors():
        site = trace_factor()
        assert type(run_in_thread(trace_factor)["fn"]) is dist.Unit
    assert isinstance(site["value"], np.ndarray)
    assert (site["fn"].batch_shape, site["fn"].event_shape) == ((2,), (0,))
    np.testing.assert_array_equal(site["fn"].log_prob(site["value"]), [-1.0, -2.0])
    assert type(trace_factor()["fn"]) is dist.Unit


@pytest.mark.parametrize(
    "construct",
    [
        lambda: dist.Bernoulli(0.25),
        lambda: dist.Normal(1, 0.5),
        dist.Normal,
        lambda: dist.Normal(loc=3.0, scale=2.0),
        lambda: dist.Categorical(np.array([0.25, 0.0, 0.75])),
    ],
)
def test_lightweight_distributions_have_the_attributes_of_numpyro_instances(construct):
    expected = construct()
    with _compat.use_lightweight_constructors():
        actual = construct()
    assert type(actual) is type(expected)
    np.testing.assert_equal(vars(actual), vars(expected))
    assert [*map(type, vars(actual).values())] == [*map(type, vars(expected).values())]


@pytest.mark.parametrize(
    "construct",
    [
        lambda: dist.Normal(0, 0),
        lambda: dist.Bernoulli(1.5),
        lambda: dist.Bernoulli(np.nan),
        lambda: dist.Categorical(np.r_[1.5, -0.5]),
    ],
)
def test_lightweight_constructors_leave_invalid_parameters_to_numpyro(construct):
    with _compat.use_lightweight_constructors(), pytest.raises(ValueError, match="invalid"):
        construct()


def test_direct_dispatch_skips_only_the_stack_below_its_handler():
    class SetValue(Messenger):
        def process_message(self, message):
            message["value"], message["stop"] = 3.0, True

        def postprocess_message(self, message):
            message["value"] += 1

    with _compat.use_direct_dispatch(SetValue), SetValue():
        assert numpyro.sample("direct", dist.Normal()) == 3
        with handlers.scope(prefix="inner"):
            assert numpyro.sample("through the stack", dist.Normal()) == 4
        assert numpyro.deterministic("other type", 0.0) == 4


@pytest.mark.slow
def test_sites_replayed_from_the_body_of_scan_are_recognized():
    flags = []

    class RecordFlags(Messenger):
        def process_message(self, site):
            if site["type"] == "sample":
                flags.append((_compat.is_in_scan_body(site), _compat.is_replayed_by_control_flow(site)))

    with handlers.seed(rng_seed=0), RecordFlags():
        numpyro.sample("outside", dist.Normal())
        scan(lambda carry, _: (numpyro.sample("inside", dist.Normal()), None), 0.0, None, length=2)
    assert flags == [(False, False), (True, True)]


def test_get_traced_operation_returns_the_producer_of_a_tracer():
    def inspect_tracers(argument):
        operation = _compat.get_traced_operation(jax.lax.split(argument, [1, 2])[1])
        assert (operation.primitive_name, operation.params["axis"], operation.output_index) == ("split", 0, 1)
        assert operation.inputs[0] is argument
        assert _compat.get_traced_operation(argument) is None

    jax.make_jaxpr(inspect_tracers)(np.zeros(3))
    assert _compat.get_traced_operation(np.zeros(3)) is None


def test_unwrap_tracer_returns_a_constant_operand():
    def inspect_tracers(argument):
        operation = _compat.get_traced_operation(jax.lax.add(argument, np.arange(3.0)))
        np.testing.assert_array_equal(_compat.unwrap_tracer(operation.inputs[1]), [np.arange(3.0)])
        assert _compat.unwrap_tracer(argument) is None

    jax.make_jaxpr(inspect_tracers)(np.zeros(3))


def test_unwrap_tracer_returns_the_primal_and_the_tangent():
    def inspect_tracer(argument):
        np.testing.assert_array_equal(_compat.unwrap_tracer(argument), [[2.0], [3.0]])

    jax.jvp(inspect_tracer, [jnp.array([2.0])], [jnp.array([3.0])])


def test_every_numpyro_module_uses_the_thread_local_handler_stack():
    modules = [module for name, module in sys.modules.items() if name.startswith("numpyro")]
    stacks = {id(vars(module)["_PYRO_STACK"]) for module in modules if "_PYRO_STACK" in vars(module)}
    assert len(stacks) == 1
    with handlers.trace() as trace:
        numpyro.deterministic("current_thread", 0)
        run_in_thread(lambda: numpyro.deterministic("other_thread", 0))
    assert list(trace) == ["current_thread"]


@pytest.mark.filterwarnings("ignore:Bitwise inversion")
def test_forbid_bool_inversion_raises_only_in_the_current_thread():
    flag, filters = True, list(warnings.filters)
    with _compat.forbid_bool_inversion():
        with pytest.raises(DeprecationWarning, match=_compat.BOOL_INVERSION_MESSAGE):
            _ = ~flag
        assert run_in_thread(lambda: ~flag) == -2
    assert warnings.filters == filters
