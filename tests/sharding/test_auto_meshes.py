"""The tuned backends on a mesh whose shardings XLA decides."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxcompact
from devtools.hlo import collectives
from devtools.random_shardings import NAMES, draw_call
from devtools.sharded_calls import BATCHED_CALLS, CALLS, batch_of
from jaxcompact._core.auto_mesh import callback
from jaxcompact._core.auto_mesh.splits import WORKING, Split
from tests.support.choices import backends_of
from tests.support.meshes import auto_mesh, mesh_named, shard, shard_batch
from tests.support.reference import assert_same, flat_indices, random_mask
from tests.support.tiers import DEFAULT, SLOW, SWEEP, quick_first

TUNED = {"cpu", "simd"}
HAS_GSPMD = jax.__version_info__ < (0, 12)


def compiled(fn, *args):
    return jax.jit(fn).lower(*args).compile()


def assert_close(found, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4), found, expected)


@contextlib.contextmanager
def partitioned_by_gspmd():
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        yield
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


PARTITIONERS = [contextlib.nullcontext, *[partitioned_by_gspmd] * HAS_GSPMD]


def seeds(default, slow, sweep):
    tiers = [DEFAULT] * default + [SLOW] * slow + [SWEEP] * sweep
    return [pytest.param(seed, marks=tier) for seed, tier in enumerate(tiers)]


def check_random_call(seed):
    rng = np.random.default_rng(seed)
    name = NAMES[3 * seed % len(NAMES)]  # The first few seeds reach every family.
    call = draw_call(rng, name, elements=rng.choice([300, 40_000]))
    found = jax.tree.leaves(jax.jit(call.fn)(*call.args))
    for result, expected in zip(found, call.in_numpy(), strict=True):
        np.testing.assert_array_equal(result, expected, call.label)


@pytest.mark.parametrize("seed", seeds(7, 53, 540))
def test_random_shardings(seed):
    with jaxcompact.options(simd=seed % 7 != 0):
        check_random_call(seed)


@pytest.mark.cpu
@pytest.mark.skipif(not HAS_GSPMD, reason="this JAX has only Shardy")
@pytest.mark.parametrize("seed", seeds(7, 0, 193))
def test_random_shardings_with_the_older_partitioner(seed):
    with partitioned_by_gspmd():
        check_random_call(seed)


def test_a_split_that_would_leave_shards_out_is_dropped():
    pairs, halves = np.arange(4) % 2, np.arange(4) // 2
    proposals = [("rows", pairs), ("columns", 1 - pairs), ("apart", pairs), (WORKING, halves)]
    split = Split.following(4, [("rows", "columns", WORKING), ("apart",)], proposals)
    assert list(split.indices) == ["rows", "apart", WORKING]
    assert split.groups(WORKING).tolist() == [[0, 2], [1, 3]]


@pytest.mark.parametrize("name", quick_first(BATCHED_CALLS, ["compress"]))
def test_a_sharded_batch_keeps_the_kernels_and_needs_no_communication(name):
    fn, arrays = BATCHED_CALLS[name], batch_of(4, 20_000)
    args = shard_batch(auto_mesh(2), *arrays)
    program = compiled(fn, *args)
    assert "jaxcompact_simd" in program.as_text() and not collectives(program)
    assert_close(program(*args), jax.jit(fn)(*arrays))


def in_a_loop(fn):
    return lambda x: lax.scan(lambda x, _: (fn(x) / 9999, None), x, length=2)[0]


def over_one_manual_axis(fn):
    specs = {"in_specs": P("j"), "out_specs": P("j")}
    return jax.shard_map(fn, mesh=auto_mesh(2, 2), axis_names={"j"}, **specs)


SURROUNDINGS = {
    "scan": in_a_loop,
    "cond": lambda fn: lambda x: lax.cond(lax.optimization_barrier(True), fn, jnp.sin, x),
    "remat": lambda fn: jax.grad(lambda x: (jax.checkpoint(fn)(x) ** 2).sum()),
    "shard_map over one axis": over_one_manual_axis,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SURROUNDINGS)
def test_calls_inside_other_operations(name):
    _, x, _ = batch_of(8, 20_000)
    running_sums = jax.vmap(
        lambda x: jaxcompact.cumsum(jaxcompact.compress(x > 0.5, x, size=len(x)))
    )
    fn, sharded = SURROUNDINGS[name](running_sums), shard(auto_mesh(2, 2), x, ("j", "i"))
    program = compiled(fn, sharded)
    assert backends_of(fn, sharded) <= TUNED and not collectives(program)
    assert_close(program(sharded), jax.jit(running_sums if "shard_map" in name else fn)(x))


@pytest.mark.cpu
@pytest.mark.parametrize("partitioner", PARTITIONERS)
def test_a_working_axis_inside_a_shard_map_over_another_axis(partitioner):
    x = np.random.default_rng(0).integers(0, 9, (2, 1000), np.int32)
    fn = over_one_manual_axis(functools.partial(jaxcompact.cumsum, axis=1))
    with partitioner():
        assert_same(jax.jit(fn)(shard(auto_mesh(2, 2), x, "j", "i")), x.cumsum(1, x.dtype))


ALONG_THE_AXIS = {
    **{name: functools.partial(call, jaxcompact, 100) for name, call in CALLS.items()},
    "an uneven reverse sum": lambda mask, x: jaxcompact.cumsum(x[:-1], reverse=True).max(),
    "an uneven compress": lambda mask, x: jaxcompact.compress(mask[:-1], x[:-1], size=100),
    "a recurrence": lambda mask, x: jaxcompact.linear_recurrence(x, x, reverse=True),
    "its gradient": lambda mask, x: jax.grad(lambda x: jaxcompact.linear_recurrence(x, x).sum())(x),
    "expand": lambda mask, x: x + jaxcompact.expand(mask, jnp.arange(100.0)),
}


@pytest.mark.parametrize("name", quick_first(ALONG_THE_AXIS, ["cumsum"]))
def test_a_sharded_working_axis_is_not_gathered(name):
    fn, arrays = ALONG_THE_AXIS[name], [x[0] for x in batch_of(1, 80_000)[:2]]
    args = shard_batch(auto_mesh(4), *arrays)
    program = compiled(fn, *args)
    assert 0 < sum(collectives(program)) < 500 and "jaxcompact_simd" in program.as_text()
    assert_close(program(*args), jax.jit(fn)(*arrays))


def test_the_padding_of_an_uneven_batch_is_cleared():
    """XLA leaves anything there, and a kernel trusts its offsets."""
    padded, whole = np.full((2, 2, 5), 99, np.int32), jax.ShapeDtypeStruct((3, 5), np.int32)
    call = callback.SplitCall("", [whole], [(0, None)], (), True, lambda _, xs, __: xs, bool)
    on_one = functools.partial(callback._on_one_device, call, Split(2, {0: np.arange(2)}), ())
    (cleared,) = jax.vmap(on_one, axis_name=callback.DEVICES)(padded)
    assert cleared.reshape(4, 5).tolist() == [[99] * 5] * 3 + [[0] * 5]


@pytest.mark.slow
def test_a_sort_along_a_sharded_axis_shares_its_batch_out():
    _, x, _ = batch_of(8, 4000)
    program = compiled(jaxcompact.sort, sharded := shard(auto_mesh(4), x, None, "i"))
    assert "all-gather" not in program.as_text() and "jaxcompact_simd" in program.as_text()
    assert_same(program(sharded), np.sort(x))


@pytest.mark.cpu
def test_the_padding_of_uneven_counts_is_not_repeated():
    rng, sharding = np.random.default_rng(0), jax.NamedSharding(auto_mesh(4), P("i"))
    x, counts = rng.random(645, np.float32), rng.integers(0, 3, 645, np.int32)

    @jax.jit
    def with_gradient(*args):
        x, counts = lax.with_sharding_constraint(args, sharding)
        repeat = functools.partial(jaxcompact.repeat, total_repeat_length=int(total))
        copies, pull_back = jax.vjp(lambda x: repeat(x, counts), x)
        return copies, *pull_back(lax.with_sharding_constraint(copies + 1, sharding))

    total = counts.sum()
    assert_close(with_gradient(x, counts), (x.repeat(counts), (x + 1) * counts))


@pytest.mark.slow
def test_an_operand_that_lies_on_one_device():
    masks = random_mask((4, 9000), 0.5)
    via_host = lambda x: jax.pure_callback(lambda x: x, x, x)
    find = jax.vmap(functools.partial(jaxcompact.flatnonzero, size=99))
    found = jax.jit(lambda x: find(via_host(x)))(*shard_batch(auto_mesh(2), masks))
    assert_same(found, flat_indices(masks, 99))


@pytest.mark.parametrize("reverse", quick_first([False, True], [False]))
@pytest.mark.parametrize("name", ["explicit", "auto", "mixed"])
def test_a_sum_of_weights_never_decreases_and_is_flat_across_zeros(name, reverse):
    rng, mesh = np.random.default_rng(0), mesh_named(name)
    weights = (rng.random((64, 4000)) ** 9 * (rng.random((64, 4000)) < 0.5)).astype(np.float32)
    scan = jax.jit(functools.partial(jaxcompact.cumsum, axis=1, reverse=reverse))
    sharded = shard(mesh, weights, None, mesh.axis_names)
    onwards = np.s_[:, :: -1 if reverse else 1]
    steps = np.diff(np.asarray(scan(sharded))[onwards])
    assert (steps >= 0).all() and not steps[weights[onwards][:, 1:] == 0].any()
    np.testing.assert_allclose(steps, weights[onwards][:, 1:], atol=1e-4)
