"""Every NumPy rule gives the result of its JAX primitive, for each dtype, edge value and parameter form."""

import inspect
import itertools
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gricean.inference import infer
from gricean.inference.ir import numpy_rules
from jax import lax
from quick_jit import quick_jit

DTYPES = [
    np.dtype(getattr(jnp, name))
    for name in [
        *("bool", "int4", "int8", "int16", "int32", "int64", "uint4", "uint8", "uint16", "uint32", "uint64"),
        *("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64"),
        *("complex64", "complex128"),
    ]
]


def make_edge_values(dtype):
    """Subnormal numbers are left out: XLA flushes them to 0, and the rules keep them."""
    if dtype.kind == "b":
        return np.array([False, True] * 6)
    if jnp.issubdtype(dtype, jnp.integer):
        low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
        return np.array(
            [max(x, low) for x in [0, 1, 2, 3, 7, -1, -2, -7, low, low + 1, high - 1, high]], dtype
        )
    high = float(jnp.finfo(dtype).max)
    values = [0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 2.5, -3, 1e-3, 7, -7.25, 300, 2.0**31, 2.0**63, high, -high]
    with np.errstate(all="ignore"):
        return np.array([*values, math.inf, -math.inf, math.nan]).astype(dtype)


def make_unary_calls(function, x):
    return [(function, x)]


def make_binary_calls(function, x):
    return [(function, np.repeat(x, len(x)), np.tile(x, len(x)))]


def make_reduction_calls(function, x):
    pairs, cube = np.stack([np.repeat(x, len(x)), np.tile(x, len(x))], -1), x[:12].reshape(2, 3, 2)
    forms = [(pairs, (1,)), (cube, (2, 0)), (cube, ()), (cube[:0], (0,)), (cube[:0], (1,))]
    return [(partial(function, axes=axes), array) for array, axes in forms]


WINDOWS = [
    # The dimension numbers, the window's sizes, the indices and the shape of the gathered array.
    (((), (0, 1, 2), (2, 0, 1)), (1, 1, 1), [[1, 0, 2], [0, 1, 3], [-1, 0, 0], [1, 0, 2]], (4,)),
    (((0, 2), (0,), (1,)), (1, 2, 2), [[1], [2], [0]], (2, 3, 2)),
    (((1,), (1,), (1,), (2,), (1,)), (2, 1, 1), [[[0], [5]], [[2], [1]], [[1], [1]]], (3, 2, 2)),
]
MODES = [lax.GatherScatterMode.CLIP, lax.GatherScatterMode.FILL_OR_DROP]


def make_gather_calls(cube):
    return [
        (
            partial(
                lax.gather, dimension_numbers=lax.GatherDimensionNumbers(*dims), slice_sizes=sizes, mode=mode
            ),
            cube,
            np.array(indices),
        )
        for dims, sizes, indices, _ in WINDOWS
        for mode in MODES
    ]


def make_scatter_calls(function, cube):
    return [
        (
            partial(function, dimension_numbers=lax.ScatterDimensionNumbers(*dims), mode=mode),
            cube,
            np.array(indices),
            np.resize(cube[::-1], shape),
        )
        for dims, _, indices, shape in WINDOWS
        for mode in MODES
        if cube.dtype in (bool, np.int32, np.float64)
    ]


def make_calls(name, x):
    """Return tuples of a function that binds the primitive `name`, and its arguments."""
    matrix, cube = x[:6].reshape(2, 3), x[:12].reshape(2, 3, 2)
    special = {
        "integer_pow": [(partial(lax.integer_pow, y=y), x) for y in (0, 1, 2, 3, 70, -1, -2)],
        "pow": [*make_binary_calls(lax.pow, x), (lax.pow, x[:12], np.arange(-5, 7, dtype=np.int32))],
        "mul": [*make_binary_calls(lax.mul, x), (partial(lax.mul, out_dtype=np.int64), x, x)],
        "convert_element_type": [(partial(lax.convert_element_type, new_dtype=y), x) for y in DTYPES],
        "select_n": [
            (lax.select_n, np.arange(len(x)) % 2 == 0, x, x[::-1]),
            (lax.select_n, np.array(True), x, x[::-1]),
            (lax.select_n, np.arange(len(x), dtype=np.int32) % 3, x, x[::-1], np.roll(x, 1)),
        ],
        "broadcast_in_dim": [
            (partial(lax.broadcast_in_dim, shape=shape, broadcast_dimensions=dimensions), array)
            for array, shape, dimensions in [
                (matrix, (2, 4, 3), (0, 2)),
                (matrix, (3, 2), (1, 0)),
                (cube, (3, 2, 5, 2), (3, 0, 1)),
                (matrix[:1], (3, 4), (1, 0)),
                (x[0], (0, 2), ()),
            ]
        ],
        "iota": [(partial(lax.broadcasted_iota, x.dtype, (2, 300, 3), dimension),) for dimension in range(3)],
        "slice": [
            (partial(lax.slice, start_indices=(0, 1), limit_indices=limits, strides=strides), matrix)
            for limits, strides in [((2, 3), None), ((2, 3), (1, 2)), ((0, 1), (2, 1))]
        ],
        "empty": [(partial(lax.empty, (2, 3), x.dtype),)],
        "transpose": [
            (partial(lax.transpose, permutation=y), cube) for y in itertools.permutations(range(3))
        ],
        "concatenate": [
            (lambda *parts: lax.concatenate(parts, 0), matrix, matrix[:1], matrix[:0]),
            (lambda *parts: lax.concatenate(parts, 1), matrix, matrix[:, :1]),
        ],
        "stack": [(lambda *parts, y=y: jnp.stack(parts, y), matrix, matrix[::-1]) for y in (0, 1, -1)],
        "copy": [(lax.copy_p.bind, x)],
        "clamp": [(lax.clamp, *np.stack(np.meshgrid(x, x, x)).reshape(3, -1))],
        "lt_to": make_binary_calls(lax.lt_to_p.bind, x),
        "le_to": make_binary_calls(lax.le_to_p.bind, x),
        "polynomial": [(lambda y, *coefficients: lax.polynomial(y, coefficients), x[:12], *x[2:6])],
        "round": [(partial(lax.round, rounding_method=method), x) for method in lax.RoundingMethod],
        "bitcast_convert_type": [(partial(lax.bitcast_convert_type, new_dtype=y), x) for y in DTYPES],
        "rev": [(partial(lax.rev, dimensions=y), cube) for y in [(1,), (2, 0)]],
        "tile": [(partial(lax.tile, reps=(2, 1, 3)), cube)],
        "split": [(partial(lax.split, sizes=(1, 0, 2), axis=1), cube)],
        "unstack": [(partial(jnp.unstack, axis=1), cube)],
        "sort": [
            (lambda *parts, y=y: lax.sort(parts, 0, num_keys=y), np.tile(x, 2), np.repeat(x[::-1], 2))
            for y in (1, 2)
        ],
        "dot_general": [
            (partial(lax.dot_general, dimension_numbers=dimensions, preferred_element_type=y), left, right)
            for y in (None, np.float64 if x.dtype == np.float32 else x.dtype)
            for left, right, dimensions in [
                (x, x[::-1], (((), ()), ((), ()))),
                (matrix, matrix.T, (((1,), (0,)), ((), ()))),
                (cube, cube.transpose(1, 2, 0), (((1,), (0,)), ((2, 0), (1, 2)))),
            ]
        ],
        "dynamic_slice": [
            (lambda y, *starts: lax.dynamic_slice_p.bind(y, *starts, slice_sizes=(1, 2)), matrix, *starts)
            for starts in np.array([[0, 0], [1, 1], [-1, 5]])
        ],
        "gather": make_gather_calls(cube),
        "scatter": make_scatter_calls(lax.scatter, cube),
        "scatter-add": make_scatter_calls(lax.scatter_add, cube),
    }
    if name in special:
        return special[name]
    function = getattr(lax, f"bitwise_{name}" if name in ("and", "or", "xor", "not") else name)
    if name.startswith("reduce_"):
        return make_reduction_calls(function, x)
    if name.startswith("arg"):
        pairs = np.stack([np.repeat(x, len(x)), np.tile(x, len(x))])
        return [(partial(function, axis=y, index_dtype=np.int32), pairs) for y in (0, 1)]
    if name.startswith("cum"):
        return [(partial(function, axis=1, reverse=y), cube) for y in (False, True)]
    is_binary = "y" in inspect.signature(function).parameters
    return (make_binary_calls if is_binary else make_unary_calls)(function, x)


def find_rule(name, function, arguments):
    """Return the rule for a call's last result and its type, unless JAX rejects it or compiles it."""
    try:
        equations = jax.make_jaxpr(function)(*arguments).eqns
    except TypeError, ValueError:
        return None
    for equation in equations[-1:]:
        inputs, result = [x.aval for x in equation.invars], equation.outvars[-1].aval
        if equation.primitive.name == name and len(inputs) == len(arguments):
            rule = numpy_rules.find_numpy_rule(
                name, equation.params, inputs, result, len(equation.outvars) - 1
            )
            return rule and (rule, result)
    return None


RULE_NAMES = {
    *numpy_rules._UFUNCS,
    *numpy_rules._RULES_BY_PRIMITIVE,
    *numpy_rules._RULES_WITH_MULTIPLE_RESULTS,
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("name", sorted(RULE_NAMES))
def test_numpy_rule_matches_primitive(name):
    cases = [
        (function, arguments, *rule_and_aval)
        for dtype in DTYPES
        for function, *arguments in make_calls(name, make_edge_values(dtype))
        if (rule_and_aval := find_rule(name, function, arguments))
    ]
    assert cases
    compute_all = quick_jit(lambda inputs: [case[0](*x) for case, x in zip(cases, inputs, strict=True)])
    results = compute_all([arguments for _, arguments, _, _ in cases])
    for (_, arguments, rule, aval), expected, rank in [
        (case, np.asarray(jax.tree.leaves(result)[-1]), rank)
        for case, result in zip(cases, results, strict=True)
        for rank in (0, 1)
    ]:
        with np.errstate(all="ignore"):
            actual = np.asarray(rule(rank, *[np.asarray(x)[(None,) * rank] for x in arguments]), aval.dtype)
        actual = np.broadcast_to(actual, (1,) * rank + aval.shape).reshape(aval.shape)
        message = f"{name}{[x.dtype.name for x in arguments]} -> {aval}"
        if aval.dtype.kind != "f":
            np.testing.assert_array_equal(actual, expected, message)
            continue
        precision = np.finfo(aval.dtype)
        np.testing.assert_allclose(actual, expected, 64 * precision.eps, precision.tiny, err_msg=message)
        # The sign of a reduction's zero depends on the order of its terms, which XLA leaves unspecified.
        is_zero = (
            (actual == 0) & (expected == 0) & (not name.startswith(("reduce_", "cumsum", "dot_general")))
        )
        np.testing.assert_array_equal(np.signbit(actual[is_zero]), np.signbit(expected[is_zero]), message)


@pytest.mark.parametrize(
    "function",
    [
        lambda: (jnp.array([0.0, 1.0, 2.0], jnp.bfloat16) / 3).astype(float)[2],
        lambda: (jnp.array([5.0, 7.5], jnp.bfloat16) % 2).astype(float)[1],
        lambda: jnp.sum(jnp.full(3000, 0.1, jnp.float16)).astype(float),
        lambda: lax.broadcast_in_dim(jnp.arange(6.0).reshape(2, 3), (3, 2), (1, 0))[0, 1],
        lambda: jnp.max(jnp.zeros(0), initial=1.0),
        lambda: jnp.abs(jnp.sign(jnp.array(3 + 4j)) + 1),
    ],
)
def test_operation_in_model_matches_jax(function):
    assert infer(function)().mean == pytest.approx(float(quick_jit(function)()), rel=1e-12)
