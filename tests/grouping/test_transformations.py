"""The grouping functions, and expand with `into`, under JAX's transformations."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.experimental import checkify, jet

import jaxcompact
from devtools.hlo import collectives
from tests.support.grouping_reference import grouped, random_runs, repeated, runs
from tests.support.meshes import MESHES, make_mesh, mesh_named, shard, shard_batch
from tests.support.modes import MODES
from tests.support.reference import assert_same, expanded, rowwise
from tests.support.tiers import quick_first

pytestmark = pytest.mark.usefixtures("checking_leaks")
LENGTH, GROUPS, SIZE = 150, 4, 100


def data(*batch, length=LENGTH):
    """Keys, which also serve as counts, and values."""
    shape = *batch, length
    return random_runs(shape, 2), np.float32(random_runs(shape, 2, seed=1) + 1)


def every_call(keys, x):
    return (
        jaxcompact.group_by(keys, x, num_groups=GROUPS),
        jaxcompact.group_by(keys > 1, x, num_groups=2),
        jaxcompact.run_lengths(x, size=SIZE),
        jaxcompact.repeat(x, keys, total_repeat_length=3 * SIZE),
        jaxcompact.expand(keys > 1, x[:9], into=-x),
    )


def in_numpy(keys, x):
    is_new = expanded(keys > 1, np.ones(9, bool), False)
    return (
        grouped(keys, x, GROUPS),
        grouped(keys > 1, x, 2),
        runs(x, SIZE),
        repeated(x, keys, 3 * SIZE),
        np.where(is_new, expanded(keys > 1, x[:9], 0), -x),
    )


def moved(call, keys, x):
    """All that depends on the values, in one list."""
    by_key, by_flag, found, *others = call(keys, x)
    return [by_key.values, by_flag.values, found.values, *others]


def jacobians(keys, x):
    """Each result is a copy of some values, so distinct ones show where each came from."""
    *results, updated = moved(in_numpy, keys, np.arange(1.0, x.size + 1))
    starts = runs(x, SIZE).starts
    results[2] = np.where(starts < x.size, starts + 1, 0)
    one_hot = lambda y: np.sign(y)[:, None] * (abs(y)[:, None] == np.arange(1, x.size + 1))
    return [np.float32(one_hot(y)) for y in (*results, updated)]


KEY_AXES = [(0, None), (None, 0), (0, 0), (None, None)]


@pytest.mark.parametrize("key_axes", quick_first(KEY_AXES, KEY_AXES[:1]), ids=str)
@pytest.mark.slow
def test_nested_vmap(key_axes):
    outer, inner = key_axes
    keys, x = data(2, 3)
    x = x.astype(np.float16)
    shared = keys[: 1 if outer is None else 2, : 1 if inner is None else 3]
    given = shared.reshape(*(n for n in shared.shape if n > 1))
    found = jax.jit(jax.vmap(jax.vmap(every_call, (inner, 0)), (outer, 0)))(given, x)
    each = functools.partial(rowwise, in_numpy)
    assert_same(found, rowwise(each, np.broadcast_to(shared, x.shape), x))


@pytest.mark.slow
def test_a_batch_along_the_last_axis_and_an_empty_one(live_backend):
    keys, x = data(3)
    assert_same(jax.jit(jax.vmap(every_call, 1))(keys.T, x.T), rowwise(in_numpy, keys, x))
    assert jax.jit(jax.vmap(every_call))(keys[:0], x[:0])[0].counts.shape == (0, GROUPS)


@pytest.mark.parametrize("dtype", quick_first(["float32", "bfloat16"], ["float32"]))
@pytest.mark.parametrize("jacobian", quick_first([jax.jacrev, jax.jacfwd], [jax.jacrev]))
def test_gradients_reach_the_values(jacobian, dtype):
    keys, x = data()
    found = jax.jit(jacobian(functools.partial(moved, every_call), 1))(keys, jnp.asarray(x, dtype))
    assert_same([np.float32(each) for each in found], jacobians(keys, x))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_linear_transpose(dtype):
    keys, x = data(length=20)

    def linear(x):
        by_key = jaxcompact.group_by(keys, x, num_groups=GROUPS).values
        return jaxcompact.repeat(by_key, keys), jaxcompact.expand(keys > 1, x, into=-x)

    results, pull_back = jax.vjp(linear, x.astype(dtype))
    assert_same(jax.linear_transpose(linear, x.astype(dtype))(results), pull_back(results))


@pytest.mark.slow
def test_second_derivatives_under_remat():
    keys, x = data()
    loss = jax.checkpoint(lambda x: sum((y**2).sum() for y in moved(every_call, keys, x)))
    assert_same(jax.jit(jax.hessian(loss))(x), sum(2 * j.T @ j for j in jacobians(keys, x)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jet(dtype):
    (keys, x), direction = data(), np.arange(LENGTH, dtype=np.float32)
    fn = functools.partial(jax.jit(moved, static_argnums=0), every_call, keys)
    _, series = jet.jet(fn, [jnp.asarray(x, dtype)], [[jnp.asarray(direction, dtype)]])
    assert_same(
        [np.float32(first) for (first,) in series], [j @ direction for j in jacobians(keys, x)]
    )


@pytest.mark.slow
def test_checkify_finds_no_fault():
    keys, x = data()
    error, found = jax.jit(checkify.checkify(every_call, checkify.all_checks))(keys, x)
    assert error.get() is None
    assert_same(found, in_numpy(keys, x))


@pytest.mark.slow
def test_inside_a_loop(live_backend):
    keys, x = data(3)
    assert_same(lax.map(lambda row: every_call(*row), (keys, x)), rowwise(in_numpy, keys, x))


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_eager_calls_in_each_mode(mode):
    keys, x = jax.device_put(data(length=20))
    flags, first = keys > 1, x[:9]
    with MODES[mode]():
        groups = [jaxcompact.group_by(k, x, num_groups=GROUPS) for k in (keys, flags)]
        found = jaxcompact.run_lengths(x), jaxcompact.repeat(x, keys), jaxcompact.repeat(x, 2)
        updated = jaxcompact.expand(flags, first, into=x)
    keys, x = jax.device_get((keys, x))
    assert_same(groups, [grouped(k, x, GROUPS) for k in (keys, keys > 1)])
    assert_same(found, (runs(x), x.repeat(keys), x.repeat(2)))
    x = x.copy()
    x[np.flatnonzero(keys > 1)[:9]] = x[: min(9, (keys > 1).sum())].copy()
    assert_same(updated, x)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["3, 150", "b, n"])
def test_export(shape):
    symbolic = export.symbolic_shape(shape, constraints=["n >= 9"] if "n" in shape else [])
    specs = [jax.ShapeDtypeStruct(symbolic, dtype) for dtype in (np.int32, np.float32)]
    platforms = ["cpu", "cuda", "tpu"] if "n" in shape else None
    exported = export.export(jax.jit(jax.vmap(every_call)), platforms=platforms)(*specs)
    keys, x = data(3)
    assert_same(export.deserialize(exported.serialize()).call(keys, x), rowwise(in_numpy, keys, x))


@pytest.mark.slow
def test_export_with_a_symbolic_count():
    x, fn = data()[1], jax.jit(lambda x: jaxcompact.repeat(x[:1], x.size))
    exported = export.export(fn)(jax.ShapeDtypeStruct(export.symbolic_shape("n"), x.dtype))
    assert_same(exported.call(x), x[:1].repeat(x.size))


def test_results_pickle_under_their_public_names():
    results = in_numpy(*data())[1:3]
    assert b"jaxcompact._" not in pickle.dumps(results)
    assert_same(pickle.loads(pickle.dumps(results)), results)


@pytest.mark.slow
@pytest.mark.parametrize("how", [*MESHES, "shard_map", "no mesh is set"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_sharded_batch_needs_no_communication(how, dtype):
    def with_gradient(keys, x):
        total = lambda x: sum(y.sum() for y in moved(every_call, keys, x))
        return every_call(keys, x), jax.grad(total)(x)

    def expected(keys, x):
        return in_numpy(keys, x), sum(j.sum(0) for j in jacobians(keys, x))

    mesh, fn = mesh_named(how if how in MESHES else "explicit"), jax.vmap(with_gradient)
    if how == "shard_map":
        fn = jax.shard_map(fn, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    keys, x = data(8)
    args = shard_batch(mesh, keys, x.astype(dtype))
    with jax.set_mesh(None if how == "no mesh is set" else mesh):
        compiled = jax.jit(fn).lower(*args).compile()
        found = compiled(*args)
    jax.tree.map(
        np.testing.assert_array_equal, jax.tree.map(np.float32, found), rowwise(expected, keys, x)
    )
    assert not collectives(compiled)


@pytest.mark.slow
@pytest.mark.parametrize("set_mesh", [True, False])
def test_sharded_trailing_axes_need_no_communication(set_mesh):
    def moves(keys, x):
        return (
            jaxcompact.group_by(keys, x, num_groups=GROUPS).values,
            jaxcompact.repeat(x, keys, 0, total_repeat_length=SIZE),
            jaxcompact.expand(keys > 1, x, into=x),
        )

    keys, x, mesh = data()[0], data(8)[1].T.astype(jnp.bfloat16), make_mesh(4)
    args = shard(mesh, keys), shard(mesh, x, None, "i")
    with jax.set_mesh(mesh if set_mesh else None):
        compiled = jax.jit(moves).lower(*args).compile()
        found = compiled(*args)
    assert_same(found, moves(keys, x))
    assert not collectives(compiled)


@pytest.mark.slow
def test_the_keys_axis_on_an_auto_mesh():
    keys, x = data(length=160)
    assert_same(jax.jit(every_call)(*shard_batch(mesh_named("auto"), keys, x)), in_numpy(keys, x))


def test_the_keys_axis_on_an_explicit_mesh_says_how_to_reshard():
    keys, x = data(length=160)
    sharded_keys, sharded_x = shard_batch(make_mesh(4), keys, x)
    how = r"can't be sharded, but {0} is .*jax.reshard\({0}, jax.P\w*\(None,?\)\)"
    with pytest.raises(ValueError, match=how.format("keys")):
        jaxcompact.group_by(sharded_keys, num_groups=GROUPS)
    with pytest.raises(ValueError, match=how.format("values")):
        jaxcompact.group_by(keys, sharded_x, num_groups=GROUPS)
    with pytest.raises(ValueError, match=how.format("keys")):
        jaxcompact.run_lengths(sharded_keys, size=SIZE)


@pytest.mark.slow
@pytest.mark.parametrize("sharded", ["mask", "into", "both"])
def test_into_along_a_sharded_axis(sharded):
    (keys, x), mesh = data(length=160), make_mesh(4)
    mask = shard(mesh, keys > 1, None if sharded == "into" else "i")
    into = shard(mesh, -x, None if sharded == "mask" else "i")
    assert_same(jaxcompact.expand(mask, x[:9], into=into), in_numpy(keys, x)[-1])
