"""The CPU's serial scan: native code, and its numerics."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from tests.scan_reference import compose
from tests.test_cpu_backend import compile_on_cpu, interpreted_loops
from tests.test_scans_conformance import first_argmax, packed_maps


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def three_leaves(f, g):
    return *compose(f[:2], g[:2]), f[2] + g[2] * f[0] + g[1] * g[0]


# At or near the largest operator for each number of elements per step.
OPERATORS = {
    "float sum": (jnp.add, ["float32"]),
    "float64 max": (jnp.maximum, ["float64"]),
    "half sum": (jnp.add, ["bfloat16"]),
    "packed maps": (packed_maps, ["int32"]),
    "argmax": (first_argmax, ["float32", "int32"]),
    "recurrence": (compose, ["float32"] * 2),
    "complex recurrence": (compose, ["complex64"] * 2),
    "three leaves": (three_leaves, ["float32"] * 3),
    "four leaves": (lambda f, g: (*compose(f[:2], g[:2]), *compose(f[2:], g[2:])), ["float32"] * 4),
}


@pytest.mark.parametrize("shape", [(50, 1003, 1), (5, 1003, 13), (5, 1003, 2)], ids=str)
@pytest.mark.parametrize("name", OPERATORS)
def test_loops_compile_to_native_code(name, shape):
    fn, dtypes = OPERATORS[name]
    with jax.enable_x64(dtypes == ["float64"]):
        elems = tuple(jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for dtype in dtypes)
        scan = lambda x: jaxcompact.associative_scan(fn, x if len(x) > 1 else x[0], True, 1)
        compiled = compile_on_cpu(scan, elems)
    assert " while(" in compiled.as_text()
    assert not interpreted_loops(compiled)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_cumlogsumexp_is_a_native_loop(dtype):
    with jax.enable_x64(dtype == "float64"):
        x = jax.ShapeDtypeStruct((9999,), jnp.dtype(dtype))
        compiled = compile_on_cpu(jaxcompact.cumlogsumexp, x)
    assert " while(" in compiled.as_text() and not interpreted_loops(compiled)


@pytest.mark.parametrize(
    "fn, leaves, shape, reason",
    [
        (lambda f, g: tuple(map(jnp.add, f, g)), 9, (99,), "too large for a native loop"),
        (
            lambda f, g: (jnp.log(jnp.exp(f[0]) + jnp.exp(g[0])),),
            1,
            (99,),
            "would wait on the operator's 'exp'",
        ),
        (compose, 2, (3, 2000), "cpu, because"),
    ],
)
def test_other_scans_take_no_loop_at_all(fn, leaves, shape, reason):
    elems = (np.ones(shape, np.float32),) * leaves
    scan = lambda elems: jaxcompact.associative_scan(fn, elems)
    assert reason in jaxcompact.explain(scan, elems)
    assert " while(" not in compile_on_cpu(scan, elems).as_text()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "shape, axis",
    [((100_003,), 0), ((3001, 5), 0), ((301, 200), 0), ((9000, 13), 1), ((9, 16), 1), ((99,), 0)],
    ids=str,
)
def test_a_sum_of_weights_never_decreases_and_is_flat_across_zeros(shape, axis, reverse):
    rng = np.random.default_rng(0)
    weights = np.float32(rng.random(shape) ** 20 * (rng.random(shape) < 0.7))
    sums = np.asarray(jaxcompact.cumsum(weights, axis, reverse=reverse))
    in_order = lambda x: np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    rises = np.diff(in_order(sums), axis=0)
    assert (rises >= 0).all()
    assert not rises[in_order(weights)[1:] == 0].any()


@pytest.mark.slow
def test_a_hundred_million_float32_values_stay_accurate():
    for x in np.random.default_rng(0).random(10**8, np.float32), np.full(10**8, 0.1, np.float32):
        error = np.asarray(jaxcompact.cumsum(x))[::1009] / x.cumsum(dtype=np.float64)[::1009] - 1
        assert abs(error).max() < 2e-7
