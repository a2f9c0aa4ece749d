"""Compaction along an axis that is sharded on an explicit mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxcompact
from devtools.hlo import collectives, peak_bytes
from devtools.sharded_calls import compile_call
from jaxcompact._core.plans import TILE
from tests.support.backends import forcing
from tests.support.choices import backends_of
from tests.support.meshes import make_mesh, shard, spec
from tests.support.reference import (
    assert_same,
    assert_same_bits,
    compacted,
    counts,
    expanded,
    flat_indices,
    pad_to,
    random_bits,
    random_mask,
    varied_masks,
)

LAYOUTS = {
    "four": (functools.partial(make_mesh, 4), "i"),
    "eight": (functools.partial(make_mesh, 8), "i"),
    "two axes": (functools.partial(make_mesh, 2, 4), ("j", "i")),
    "one of two axes": (functools.partial(make_mesh, 2, 4), "j"),
    "beside an auto axis": (
        functools.partial(make_mesh, 4, 2, kinds=(AxisType.Explicit, AxisType.Auto)),
        "i",
    ),
}
LENGTH = 8 * (TILE + 13)
MASK, X = random_mask(40, 0.5), np.arange(40, dtype=np.float32)


def masks():
    yield from varied_masks((LENGTH,))
    eighth = np.arange(LENGTH) // (LENGTH // 8)
    yield from (random_mask(LENGTH, 0.5) & (eighth == k) for k in (0, 5, 7))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", pytest.param("simd", marks=pytest.mark.simd)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_indices_and_values_there_and_back(layout, backend):
    (make, names), size, x = LAYOUTS[layout], 30_001, random_bits((LENGTH,), "float32")

    @jax.jit
    def run(mask, x):
        kept = jaxcompact.compact(mask, x, size=size, fill_value=-0.0)
        return kept, jaxcompact.expand(mask, kept.values, fill_value=7)

    for mask in masks():
        with forcing(backend):
            kept, spread = run(*shard(make(), (mask, x), names))
        assert_same((kept.indices, kept.count), (flat_indices(mask, size, LENGTH), counts(mask)))
        assert_same_bits(kept.values, compacted(mask, x, size, -0.0))
        assert_same_bits(spread, expanded(mask, x[mask][:size], 7))
    assert spec(kept.values) == spec(kept.indices) == (None,) and spec(spread) == (names,)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [4, 8])
@pytest.mark.parametrize("length", [800, 80_000])
def test_devices_exchange_their_totals_and_the_output(devices, length):
    for name in "nonzero", "compress":
        compiled = compile_call(name, jaxcompact, devices, length, size=500)
        assert collectives(compiled) == [4 * devices, 4 * 500]


def test_expand_and_the_gradient_exchange_no_more():
    args = shard(make_mesh(4), (random_mask(LENGTH, 0.5), np.ones(LENGTH, np.float32)), "i")
    loss = lambda mask, x: (jaxcompact.compress(mask, x, size=500) ** 2).sum()
    assert collectives(jax.jit(jax.grad(loss, 1)).lower(*args).compile()) == [16, 2000]
    spread = jax.jit(lambda mask: jaxcompact.expand(mask, jnp.arange(500)))
    assert collectives(spread.lower(args[0]).compile()) == [16]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nonzero", "compress", "cumsum"])
def test_memory_falls_with_the_number_of_devices(name):
    two, eight = (peak_bytes(compile_call(name, jaxcompact, k, 1 << 22, 99)) for k in (2, 8))
    assert eight < 0.26 * two


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_coordinates_predicates_and_exact_sizes(x64):
    host = np.random.default_rng(0).integers(0, 3, (8, 5, 7)).astype(np.float32)
    with jax.enable_x64(x64):
        x, index = shard(make_mesh(2, 4), host, ("i", "j")), jax.dtypes.canonicalize_dtype(int)
        rows = np.argwhere(host).astype(index)
        assert_same(jaxcompact.nonzero(x), tuple(rows.T))
        padded = jaxcompact.argwhere(x, size=300, fill_value=(7, -8, 9))
        assert_same(padded, pad_to(rows, 300, (7, -8, 9)))
        found = jaxcompact.findall(lambda v: v > 1, x, size=9, return_count=True)
        assert_same(found, (flat_indices(host.ravel() > 1, 9), counts(host.ravel() > 1)))
        assert_same(jaxcompact.extract(x, x), host[host != 0])
        assert_same(jaxcompact.compact(x, x).values, host[host != 0])


@pytest.mark.slow
def test_every_kind_of_leaf_keeps_its_bits():
    dtypes = [bool, jnp.int4, np.int8, jnp.bfloat16, jnp.float8_e4m3fn, np.complex64, np.float64]
    leaves, data = [random_bits((40, 2), dtype) for dtype in dtypes], random_bits((40, 2), "uint32")
    with jax.enable_x64(True):
        mask, arrays, keys = shard(
            make_mesh(4), (MASK, leaves, jax.random.wrap_key_data(data)), "i"
        )
        kept, kept_keys = jaxcompact.compact(mask, (arrays, keys), size=30).values
    assert_same_bits(kept, [compacted(MASK, x, 30, 0) for x in leaves])
    assert_same(jax.random.key_data(kept_keys), compacted(MASK, data, 30, 0))


@pytest.mark.parametrize("sharded", ["condition", "array"])
def test_a_replicated_argument_is_cut_to_match(sharded):
    mesh, a = make_mesh(4, 2), np.stack([X, -X])
    condition = shard(mesh, MASK, "i") if sharded == "condition" else MASK[:33]
    array = shard(mesh, a, "j", "i" if sharded == "array" else None)
    kept = jaxcompact.compress(condition, array, axis=1, size=25, fill_value=-1)
    assert_same(kept, pad_to(np.compress(condition, a, 1).T, 25, -1).T)
    assert spec(kept) == ("j", None)


@pytest.mark.slow
@pytest.mark.parametrize("length, size", [(0, 3), (40, 0), (8, 99)])
def test_empty_and_tiny(length, size):
    mask, x = shard(make_mesh(8), (MASK[:length], X[:length]), "i")
    kept = jaxcompact.compact(mask, x, size=size, fill_value=-1)
    assert_same(kept.values, compacted(MASK[:length], X[:length], size, -1))
    assert_same(jaxcompact.expand(mask, kept.values), (X * MASK)[:length] * bool(size))


@pytest.mark.slow
def test_exact_sizes_with_a_replicated_mask_or_no_hits():
    mesh, rows = make_mesh(2, 2), np.stack([X, -X], 1)
    x, none = shard(mesh, rows, "i", "j"), shard(mesh, MASK & False, "i")
    assert_same(jaxcompact.compress(MASK, x, axis=0), rows[MASK])
    assert_same(jaxcompact.compact(MASK, x).values, rows[MASK])
    assert_same(jaxcompact.expand(none, jaxcompact.compact(none, x).values), 0 * rows)
    weak = shard(mesh, jnp.full((40, 2), 2.0), None, "j")
    assert_same(jaxcompact.compress(MASK, weak, axis=0), 2 + 0 * rows[MASK])


@pytest.mark.slow
def test_vmap_over_another_sharded_axis():
    host, fills = random_mask((6, 40), 0.5), -np.arange(6, dtype=np.int32)
    find = jax.vmap(lambda mask, fill: jaxcompact.findall(mask, size=22, fill_value=fill))
    mesh = make_mesh(2, 4)
    found = jax.jit(find)(shard(mesh, host, "i", "j"), shard(mesh, fills, "i"))
    assert_same(found, flat_indices(host, 22, fills))
    assert spec(found) == ("i", None)


@pytest.mark.slow
@pytest.mark.parametrize("size", [9, 30])
def test_derivatives_match_the_unsharded_ones(size):
    def there_and_back(mask, x, fill):
        kept = jaxcompact.compress(mask, x, size=size, fill_value=fill)
        return kept, jaxcompact.expand(mask, kept, fill_value=fill)

    def derivatives(mask, x):
        linear = functools.partial(there_and_back, mask)
        loss = lambda *args: sum((y**2).sum() for y in linear(*args))
        args = x, jnp.float32(2)
        transposed = jax.linear_transpose(linear, *args)(linear(*args))
        return jax.jvp(jax.grad(loss, (0, 1)), args, args), transposed

    mesh = make_mesh(4)
    expected = jax.jit(derivatives)(MASK, X)
    with jax.set_mesh(mesh):
        found = jax.jit(derivatives)(*shard(mesh, (MASK, X), "i"))
    assert_same(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["spec", "current mesh", "named"])
def test_out_sharding(how):
    mesh = make_mesh(4)
    mask, x = shard(mesh, (MASK, X), "i") if how == "spec" else (MASK, X)
    keywords = {"out_sharding": NamedSharding(mesh, jax.P("i")) if how == "named" else jax.P("i")}
    find = functools.partial(jaxcompact.nonzero, size=12, **keywords)
    with jax.set_mesh(mesh if how == "current mesh" else None):
        kept = jaxcompact.compact(mask, x, size=12, **keywords)
        results = [
            kept.values,
            (find if how == "named" else jax.jit(find))(mask)[0],
            jaxcompact.extract(mask, x, size=12, **keywords),
        ]
        spread = jaxcompact.expand(mask, kept.values, **keywords)
    assert {spec(y) for y in (*results, kept.indices, spread)} == {("i",)}
    assert all(np.array_equal(y, X[MASK][:12]) for y in results)
    assert_same(spread, expanded(MASK, X[MASK][:12], 0))


def test_shardings_that_cannot_be_served():
    mesh = make_mesh(2, 4)
    grid = shard(mesh, random_mask((8, 8), 0.5), "i", "j")
    with pytest.raises(
        ValueError, match=r"only the first.*jax.reshard\(a, jax.P\(\('i', 'j'\), None"
    ):
        jaxcompact.nonzero(grid, size=3)
    mask = shard(mesh, MASK, "i")
    for x in shard(mesh, X, "j"), shard(mesh, np.stack([X, X], 1), None, "i"):
        with pytest.raises(ValueError, match="reshard to shard both alike"):
            jaxcompact.compact(mask, x, size=3)
    with pytest.raises(ValueError, match="reshard to shard both alike"):
        jaxcompact.expand(mask, shard(mesh, np.ones((8, 4)), None, "i"))
    with pytest.raises(ValueError, match=r"jax.reshard\(a, jax.P\(None, None"):
        jaxcompact.nonzero(shard(mesh, MASK[None], None, "j"), size=3)
    with pytest.raises(ValueError, match="sharded condition must have 39 entries"):
        jaxcompact.compress(mask, X[1:], size=3)
    with pytest.raises(ValueError, match="a multiple of 4"):
        jaxcompact.findall(mask, size=6, out_sharding=jax.P("j"))
    with pytest.raises(ValueError, match="out_sharding must name explicit axes"):
        jaxcompact.findall(MASK, size=6, out_sharding=jax.P("j"))
    with pytest.raises(TypeError, match="out_sharding must be a PartitionSpec"):
        jaxcompact.findall(mask, size=6, out_sharding="i")


@pytest.mark.cpu
def test_each_shard_takes_the_tuned_path():
    find = functools.partial(jaxcompact.findall, size=99)
    assert backends_of(find, shard(make_mesh(4), MASK, "i")) == {"cpu"}
