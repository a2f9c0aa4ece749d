"""compact and expand under JAX's transformations."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcompact
from devtools.hlo import collectives
from tests.support.meshes import MESHES, mesh_named, shard_batch
from tests.support.modes import MODES
from tests.support.reference import assert_same, compacted, expanded, random_mask, rowwise
from tests.support.tiers import SLOW, on_compacting_backends

pytestmark = pytest.mark.usefixtures("checking_leaks")
ROWS, LENGTH, SIZE = 4, 300, 150
MASKS = random_mask((ROWS, LENGTH), np.array([[0.2], [0.9], [0], [0.5]]))
VALUES = np.random.default_rng(1).integers(-9, 9, (ROWS, LENGTH)).astype(np.float32)
FILLS = np.float32([-1, -2, -3, -4])
ARGS = MASKS, VALUES, FILLS


def model(mask, x, fill):
    kept = jaxcompact.compact(mask, x, size=SIZE, fill_value=fill).values
    return kept, jaxcompact.expand(mask, 2 * kept, fill_value=fill)


def reference(mask, x, fill):
    kept = compacted(mask, x, SIZE, fill)
    return kept, expanded(mask, 2 * kept, fill)


def loss(fn):
    return lambda *args: sum((out**2).sum() for out in fn(*args))


def gradient(fn):
    return jax.grad(loss(fn), (1, 2))


def reference_gradient(mask, x, fill):
    used = expanded(mask, np.ones(SIZE, np.float32), 0)
    return 10 * x * used, 2 * fill * (SIZE + LENGTH - 2 * used.sum())


EXPECTED, EXPECTED_GRADIENT = rowwise(reference, *ARGS), rowwise(reference_gradient, *ARGS)


@pytest.mark.slow
@pytest.mark.parametrize("axes", list(itertools.product([0, None], repeat=3))[:-1], ids=str)
@on_compacting_backends(gpu=SLOW)
def test_any_mix_of_batched_arguments(build, axes):
    args = [x if axis == 0 else x[1] for x, axis in zip(ARGS, axes, strict=True)]
    stacked = [np.broadcast_to(x, full.shape) for x, full in zip(args, ARGS, strict=True)]
    assert_same(build(jax.vmap(model, axes), *args)(*args), rowwise(reference, *stacked))


def mapped(*args):
    return lax.map(lambda row: model(*row), args)


def looped(masks, values, fills):
    def step(state):
        k, outs = state
        row = model(masks[k], values[k], fills[k])
        return k + 1, jax.tree.map(lambda out, x: out.at[k].set(x), outs, row)

    return lax.while_loop(lambda s: s[0] < ROWS, step, (0, jax.tree.map(jnp.zeros_like, EXPECTED)))[
        1
    ]


def branched(mask, x, fill):
    return lax.cond(fill < 0, model, lambda mask, *rest: model(~mask, *rest), mask, x, fill)


def nested(*args):
    outs = jax.vmap(jax.vmap(model))(*(x.reshape(2, 2, *x.shape[1:]) for x in args))
    return tuple(out.reshape(ROWS, -1) for out in outs)


TRANSFORMED = {
    "vmap over axis 1": (lambda m, x, f: jax.vmap(model, (1, 1, 0))(m.T, x.T, f), EXPECTED),
    "nested vmap": (nested, EXPECTED),
    "while": (looped, EXPECTED),
    "vmap of grad": (jax.vmap(gradient(model)), EXPECTED_GRADIENT),
    "grad of remat": (gradient(jax.vmap(jax.checkpoint(model))), EXPECTED_GRADIENT),
    "grad of scan": (gradient(mapped), EXPECTED_GRADIENT),
    "grad of cond": (gradient(jax.vmap(branched)), EXPECTED_GRADIENT),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMED)
def test_transformation(live_backend, name):
    fn, expected = TRANSFORMED[name]
    assert_same(jax.jit(fn)(*ARGS), expected)


@on_compacting_backends(gpu=SLOW)
def test_gradient_of_a_loop_on_every_backend(build):
    assert_same(build(gradient(mapped), *ARGS)(*ARGS), EXPECTED_GRADIENT)


def test_what_no_batched_argument_reaches_stays_unbatched():
    def fn(x):
        kept = jaxcompact.compact(MASKS[0], (x, VALUES[0]), size=SIZE)
        return kept.values[0], (kept.values[1], kept.indices, kept.count)

    batched, (shared, indices, _) = jax.vmap(fn, out_axes=(0, None))(VALUES)
    assert_same((batched[0], indices.shape), (shared, (SIZE,)))


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_eager_calls_in_mode(mode):
    mask, x, fill = jax.device_put([arg[0] for arg in ARGS])
    with MODES[mode]():
        kept = jaxcompact.compact(mask, x, size=SIZE, fill_value=-1.0)
        results = kept.values, jaxcompact.expand(mask, kept.values), jaxcompact.extract(mask, x)
        flags = kept.valid, kept.overflowed
        gradients = jax.jit(gradient(model))(mask, x, fill)
    assert_same(results, (EXPECTED[0][0], VALUES[0] * MASKS[0], VALUES[0][MASKS[0]]))
    assert_same(flags, (np.arange(SIZE) < MASKS[0].sum(), np.False_))
    assert_same(gradients, tuple(g[0] for g in EXPECTED_GRADIENT))


@pytest.mark.slow
@pytest.mark.parametrize("set_mesh", [True, False])
@pytest.mark.parametrize("name", MESHES)
def test_a_sharded_batch_needs_no_communication(name, set_mesh):
    mesh = mesh_named(name)
    args = shard_batch(mesh, *ARGS)
    fn = jax.vmap(lambda *row: (model(*row), gradient(model)(*row)))
    with jax.set_mesh(mesh if set_mesh else None):
        compiled = jax.jit(fn).lower(*args).compile()
        assert_same(compiled(*args), (EXPECTED, EXPECTED_GRADIENT))
    assert not collectives(compiled)


@pytest.mark.slow
@pytest.mark.parametrize("varying", range(3), ids=["mask", "values", "fill"])
def test_shard_map_with_one_varying_argument(varying):
    axes = tuple(0 if k == varying else None for k in range(3))
    args = [x if axis == 0 else x[1] for x, axis in zip(ARGS, axes, strict=True)]
    in_specs = tuple(P("i") if axis == 0 else P() for axis in axes)
    batched = jax.vmap(model, axes)
    fn = jax.shard_map(batched, mesh=mesh_named("auto"), in_specs=in_specs, out_specs=P("i"))
    both = lambda fn: jax.jit(lambda *args: (fn(*args), gradient(fn)(*args)))(*args)
    assert_same(both(fn), both(batched))


@pytest.mark.parametrize("set_mesh", [True, False])
def test_rows_that_are_sharded_stay_so(set_mesh):
    mesh = mesh_named("explicit")
    wide = jax.device_put(VALUES.T, NamedSharding(mesh, P(None, "i")))
    with jax.set_mesh(mesh if set_mesh else None):
        outs = jax.jit(model)(MASKS[0], wide, FILLS)
    assert_same(outs, reference(MASKS[0], VALUES.T, FILLS))
    assert [out.sharding.spec for out in outs] == [P(None, "i")] * 2


def test_a_leaf_sharded_along_a_later_axis_of_the_mask_is_named():
    (x,) = shard_batch(mesh_named("explicit"), VALUES)
    with pytest.raises(ValueError, match=r"only the first may be sharded.*But values\['x'\] is"):
        jaxcompact.compact(MASKS.T, {"x": x.T}, size=3)


@pytest.mark.slow
def test_export_with_symbolic_shapes():
    b, n = export.symbolic_shape("b, n")
    shapes = (b, n), (b, n), (b,)
    specs = [jax.ShapeDtypeStruct(s, x.dtype) for s, x in zip(shapes, ARGS, strict=True)]

    @jax.vmap
    def fn(mask, x, fill):
        whole = jaxcompact.compress(mask, x, size=x.size)
        return model(mask, x, fill), gradient(model)(mask, x, fill), whole

    exported = export.export(jax.jit(fn), platforms=["cpu", "cuda", "tpu"])(*specs)
    whole = rowwise(lambda mask, x: compacted(mask, x, LENGTH, 0), MASKS, VALUES)
    assert_same(exported.call(*ARGS), (EXPECTED, EXPECTED_GRADIENT, whole))


def test_an_export_that_returns_compacted_can_be_serialised():
    pytest.importorskip("flatbuffers")  # JAX serialises with it.
    fn = jax.jit(lambda mask, x: jaxcompact.compact(mask, x, size=SIZE))
    restored = export.deserialize(export.export(fn)(MASKS[0], VALUES[0]).serialize())
    assert_same(restored.call(MASKS[0], VALUES[0]), fn(MASKS[0], VALUES[0]))


def test_gradient_of_a_shared_fill_on_a_sharded_batch():
    mesh = mesh_named("explicit")
    masks, values = shard_batch(mesh, MASKS, VALUES)
    spread = jax.vmap(
        lambda mask, x, fill: jaxcompact.expand(mask, x, fill_value=fill), (0, 0, None)
    )
    with jax.set_mesh(mesh):
        assert jax.grad(lambda fill: spread(masks, values, fill).sum())(1.0) == float(
            (~MASKS).sum()
        )


@pytest.mark.parametrize("sharded", ["values", "fill"])
def test_a_fill_that_is_not_sharded_like_a_row(sharded):
    put = lambda x, *spec: jax.device_put(x, NamedSharding(mesh_named("explicit"), P(*spec)))
    wide, fill = (put(VALUES.T, None, "i"), 0) if sharded == "values" else (put(VALUES.T), FILLS)
    given = put(fill, "i") if sharded == "fill" else fill
    kept = jaxcompact.compact(MASKS[0], wide, size=SIZE, fill_value=given).values
    assert_same(kept, compacted(MASKS[0], VALUES.T, SIZE, fill))


def test_indices_do_not_vary_with_the_values():
    fn = lambda mask, x: jaxcompact.compact(mask, x, size=2).indices
    specs = {"in_specs": (P(), P(None, "i")), "out_specs": P()}
    found = jax.jit(jax.shard_map(fn, mesh=mesh_named("auto"), **specs))(MASKS[0], VALUES.T)
    assert_same(found, np.flatnonzero(MASKS[0])[:2].astype(np.int32))
