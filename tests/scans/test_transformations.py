"""Scans under differentiation and JAX's other transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jaxcompact
from devtools.hlo import collectives
from tests.support.meshes import MESHES, mesh_named, shard_batch
from tests.support.modes import MODES
from tests.support.reference import assert_same, rowwise
from tests.support.scan_reference import compose, serial_scan
from tests.support.tiers import SLOW, on_backends

pytestmark = pytest.mark.usefixtures("checking_leaks")
X = np.random.default_rng(0).uniform(0.5, 1.5, (5, 2))
DIFFERENTIABLE = {
    "cumsum": lambda x: jaxcompact.cumsum(x, 0, reverse=True, exclusive=True) ** 2,
    "cumprod": lambda x: jaxcompact.cumprod(x, 0, exclusive=True),
    "cummax": lambda x: jaxcompact.cummax(x) ** 2,
    "cumlogsumexp": lambda x: jaxcompact.cumlogsumexp(x, reverse=True),
    "init of a sum": lambda x: jaxcompact.associative_scan(jnp.add, x, init=x[0]) ** 2,
    "recurrence": lambda x: jaxcompact.associative_scan(compose, (x, x * x), init=(x[1], 2.0)),
    "closure": lambda x: jaxcompact.associative_scan(lambda a, b: a * b * x[0, 0], x),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_against_finite_differences(name):
    with jax.enable_x64(True):
        check_grads(jax.jit(DIFFERENTIABLE[name]), (X,), order=1)
        check_grads(jax.jit(jax.jacrev(DIFFERENTIABLE[name])), (X,), order=1, modes=["fwd"])


def test_the_gradient_of_cumprod_is_right_at_zeros():
    gradient = jax.grad(lambda x: jaxcompact.cumprod(x).sum())(np.float32([2, 0, 3, 0, 5]))
    assert_same(gradient, np.float32([1, 8, 0, 0, 0]))


@pytest.mark.parametrize("exclusive", [False, True])
def test_cumsum_transposes_to_itself_reversed(exclusive):
    x = np.arange(40, dtype=np.float32)
    transposed = jax.linear_transpose(functools.partial(jaxcompact.cumsum, exclusive=exclusive), x)
    assert_same(transposed(x), (jaxcompact.cumsum(x, reverse=True, exclusive=exclusive),))
    text = str(jax.make_jaxpr(transposed)(x))
    assert text.count("jaxcompact_block_scan[") == 1 and "reverse=True" in text


def test_other_scans_refuse_linear_transpose():
    with pytest.raises(NotImplementedError):
        jax.linear_transpose(jaxcompact.cummax, np.ones(3, np.float32))(np.ones(3, np.float32))


def test_gradient_beside_an_integer_leaf():
    fn = lambda a, b: (jnp.maximum(a[0], b[0]), jnp.where(a[0] >= b[0], a[1], b[1]))
    loss = lambda x: jaxcompact.associative_scan(fn, (x, jnp.arange(4)))[0].sum()
    assert_same(jax.grad(loss)(np.float32([2, 1, 3, 0])), np.float32([2, 0, 2, 0]))


RNG = np.random.default_rng(0)
SIGNS, DRIVES = np.float32(RNG.choice([-1, 1], (4, 40))), np.float32(RNG.integers(-9, 9, (4, 40)))
STARTS = np.float32([1, 2, 3, 4])
ARGS = SIGNS, DRIVES, STARTS


def model(signs, drives, start):
    states = jaxcompact.associative_scan(compose, (signs, drives), init=(1, start))[1]
    return jaxcompact.cumsum(states, exclusive=True)


def reference(signs, drives, start):
    states = serial_scan(compose, (signs, drives), init=(1, start))[1]
    return states.cumsum() - states


def gradient(fn):
    return jax.grad(lambda *args: fn(*args).sum(), 2)


EXPECTED = rowwise(reference, *ARGS)
EXPECTED_GRADIENT = rowwise(reference, SIGNS, 0 * DRIVES, np.ones_like(STARTS)).sum(1)
TRANSFORMED = {
    "vmap over axis 1": (lambda a, b, s: jax.vmap(model, (1, 1, 0), 1)(a.T, b.T, s).T, EXPECTED),
    "vmap of init": (
        lambda a, b, s: jax.vmap(model, (None, None, 0))(a[0], b[0], s),
        rowwise(reference, SIGNS[[0] * 4], DRIVES[[0] * 4], STARTS),
    ),
    "grad of remat": (gradient(jax.vmap(jax.checkpoint(model))), EXPECTED_GRADIENT),
    "grad of scan": (gradient(lambda *a: lax.map(lambda row: model(*row), a)), EXPECTED_GRADIENT),
}


@pytest.mark.parametrize("name", TRANSFORMED)
@on_backends(gpu=SLOW)
def test_transformation(build, name):
    fn, expected = TRANSFORMED[name]
    assert_same(build(fn, *ARGS)(*ARGS), expected)


@pytest.mark.parametrize("mode", MODES)
def test_eager_calls_in_mode(mode):
    args = jax.device_put([x[0] for x in ARGS])
    with MODES[mode]():
        found = model(*args)
    assert_same(found, EXPECTED[0])


@pytest.mark.parametrize("name", MESHES)
def test_a_sharded_batch_needs_no_communication(name):
    args = shard_batch(mesh_named(name), *ARGS)
    along_rows = lambda a, b, s: jaxcompact.cummax(b, 1, exclusive=True)
    compiled = jax.jit(lambda *a: (jax.vmap(model)(*a), along_rows(*a))).lower(*args).compile()
    highest = serial_scan(np.maximum, DRIVES, 1, init=-np.inf, exclusive=True)
    assert_same(compiled(*args), (EXPECTED, highest))
    assert not collectives(compiled)


def test_shard_map(live_backend):
    fn = jax.shard_map(jax.vmap(model), mesh=mesh_named("auto"), in_specs=P("i"), out_specs=P("i"))
    assert_same(jax.jit(fn)(*ARGS), EXPECTED)


def test_flattening_an_array_that_is_sharded_along_a_later_axis_is_refused():
    (drives,) = shard_batch(mesh_named("explicit"), DRIVES)
    with pytest.raises(ValueError, match="only the first may be sharded"):
        jaxcompact.cumsum(drives.T)


def test_export_with_symbolic_shapes():
    b, n = export.symbolic_shape("b, n")
    specs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((b, n), (b, n), (b,))]
    exported = export.export(jax.jit(jax.vmap(model)), platforms=["cpu", "cuda", "tpu"])(*specs)
    assert_same(exported.call(*ARGS), EXPECTED)


def two_operators(scan, x):
    total = 0
    for c in 0.5, 2.0:  # Both closures share the variable.
        total += scan(lambda a, b: a + b + c * a * b, x).sum()  # noqa: B023
    return total


LIKE_LAX = {
    "late binding": two_operators,
    "stop_gradient": lambda scan, x: scan(lambda a, b: lax.stop_gradient(a) + b, x).sum(),
    "infinite value": lambda scan, x: scan(compose, (jnp.full(4, 0.5), x.at[1].add(jnp.inf)))[
        1
    ].sum(),
}


@pytest.mark.parametrize("name", LIKE_LAX)
def test_derivatives_match_lax(name):
    derivative = lambda scan: jax.jacfwd(jax.jit(functools.partial(LIKE_LAX[name], scan)))(STARTS)
    assert_same(derivative(jaxcompact.associative_scan), derivative(lax.associative_scan))


def test_half_float_derivatives_accumulate_in_float32():
    gradient = jax.grad(lambda x: jaxcompact.cumprod(x)[-1])(np.float16([512, 512, 2**-9, 2**-9]))
    assert_same(gradient, np.float16([2**-9, 2**-9, 512, 512]))


def test_gradient_in_shard_map_beside_a_leaf_that_does_not_vary():
    def gradient_with(scan):
        local = lambda b: scan(compose, (jnp.ones(40, np.float32), b))[1]
        fn = jax.shard_map(local, mesh=mesh_named("auto"), in_specs=P("i"), out_specs=P("i"))
        return jax.jit(jax.grad(lambda b: fn(b).sum()))(DRIVES.ravel())

    expected = np.tile(np.arange(40, 0, -1, dtype=np.float32), 4)
    assert_same(gradient_with(jaxcompact.associative_scan), expected)


def test_the_value_beside_a_gradient_is_a_plain_calls():
    x = np.float32([0, 1, 1e30, 1e30] + [1] * 28)  # A tree multiplies 0 by infinity here.
    last = lambda x: jaxcompact.cumprod(x)[-1]
    assert_same(jax.value_and_grad(last)(x)[0], last(x))
