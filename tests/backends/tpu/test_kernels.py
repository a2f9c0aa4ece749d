"""The TPU backend's own edges, its choices, and faults planted in it. All in the interpreter."""

import types
from contextvars import Context
from unittest import mock

import jax
import numpy as np
import pytest

import jaxcompact
from jaxcompact._backends import pallas
from jaxcompact._backends.tpu import TpuBackend, kernels
from jaxcompact._backends.tpu.tuning import MOST_TILES_PER_BLOCK, TILE
from jaxcompact._compaction.columns import Column
from jaxcompact._compaction.scatter import Scatter
from jaxcompact._compaction.tile_count import Counted
from jaxcompact._core.auto_mesh import callback
from jaxcompact._core.plans import Plan
from jaxcompact._selfcheck.operations import checks
from tests.support.conformance import check_rows
from tests.support.meshes import auto_mesh, make_mesh, shard
from tests.support.reference import (
    assert_same,
    assert_same_bits,
    compacted,
    random_bits,
    random_mask,
    varied_masks,
)
from tests.support.tpu import interpreter
from tests.support.tpu.interpreter import InterpretedProgram

pytestmark = pytest.mark.tpu
BLOCK = MOST_TILES_PER_BLOCK * TILE


def test_a_few_short_rows():
    check_rows(InterpretedProgram, (9, 20), 12, [random_mask((9, 20), 0.5)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape, size",
    [
        ((2, 2 * BLOCK + 77), BLOCK + 5),
        ((300, 20), 9),
        ((2, 3 * BLOCK), 3 * BLOCK),
        ((3, BLOCK + 1), 1000),
        ((9, TILE // 2), 5000),
    ],
    ids=str,
)
def test_across_input_and_output_blocks(shape, size):
    check_rows(InterpretedProgram, shape, size, varied_masks(shape))


@pytest.mark.slow
def test_values_across_blocks_without_a_size():
    mask, x = random_mask(2 * BLOCK + 77, 0.7), random_bits((2 * BLOCK + 77,), "float32")
    run = InterpretedProgram(jaxcompact.compress)
    assert_same_bits(run(mask, x), compacted(mask, x, int(mask.sum()), 0))
    assert ("jaxcompact_scatter", "tpu") in [(c.primitive, c.backend) for c in run.choices]


@pytest.mark.sweep
def test_the_self_check_passes():
    for check in checks():
        if not check.name.startswith(("cum", "assoc")):  # Scans are XLA's.
            found = jax.tree.leaves(InterpretedProgram(check.run)(*check.arguments))
            assert all(map(np.array_equal, found, jax.tree.leaves(check.expected))), check.name


def test_short_rows_are_not_padded_to_a_tile(monkeypatch):
    shapes, pad_to = [], kernels.pad_to
    monkeypatch.setattr(kernels, "pad_to", lambda x, *to: shapes.append(to) or pad_to(x, *to))
    for length in 20, 1000:
        masks = jax.ShapeDtypeStruct((4096, length), np.int8)
        jax.eval_shape(lambda masks: kernels.pack_short_rows(masks, [], True, 9), masks)
    assert [rows * width / 4096 for rows, width in shapes] == [pytest.approx(24, 0.1), 1024]


@pytest.mark.parametrize(
    "fn, x64",
    [
        (jaxcompact.cumsum, False),
        (lambda mask: jaxcompact.expand(mask, mask), False),
        (jaxcompact.findall, True),
    ],
)
def test_what_takes_the_portable_path(fn, x64):
    run, mask = InterpretedProgram(fn), random_mask(9, 0.5)
    with jax.enable_x64(x64):
        assert_same(run(mask), fn(mask))
        assert run.choices[-1].backend == "portable" and bool(run.choices[-1].misses) == x64
        with jaxcompact.options(backend="pallas"), pytest.raises(ValueError, match="honoured"):
            run(mask)


@pytest.mark.parametrize("length", [100, BLOCK])
def test_the_kernels_lower_inside_shard_map(monkeypatch, length):
    monkeypatch.setattr(TpuBackend, "check_devices", lambda *_: None)  # There is no chip.
    pallas._verdict.cache_clear()
    mesh, specs = make_mesh(4), {"in_specs": jax.P("i"), "out_specs": jax.P("i")}
    find = jax.shard_map(lambda mask: jaxcompact.findall(mask, size=8), mesh=mesh, **specs)
    traced = jax.jit(find).trace(shard(mesh, np.ones(4 * length, bool), "i"))
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_the_kernel_lowers_for_a_shard_of_an_auto_mesh(monkeypatch):
    """Without a TPU compiler to call back, the test does so itself."""
    monkeypatch.setattr(TpuBackend, "check_devices", lambda *_: None)
    pallas._verdict.cache_clear()
    monkeypatch.setattr(callback, "_rule", rule := mock.Mock(wraps=callback._rule))
    find = jax.vmap(lambda mask: jaxcompact.findall(mask, size=8))
    masks = shard(auto_mesh(4), np.ones((8, BLOCK), bool), "i")
    jax.jit(find).trace(masks).lower(lowering_platforms=("tpu",))
    (scatter,), _ = rule.call_args
    *operands, result = (
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=masks.sharding if x.size > 1 else None)
        for x in scatter.types
    )
    _, run, _, shardings = callback._partition(scatter, Context(), None, operands, [result])
    shard_of = lambda sharding, x: jax.ShapeDtypeStruct(sharding.shard_shape(x.shape), x.dtype)
    shards = map(shard_of, shardings, operands)
    text = jax.jit(run).trace(*shards).lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in text and f"2x{BLOCK}x" in text and f"8x{BLOCK}x" not in text


def test_older_chips_and_too_many_blocks(monkeypatch):
    monkeypatch.setattr(interpreter, "CHIP", types.SimpleNamespace(device_kind="TPU v2"))
    run = InterpretedProgram(jaxcompact.findall)
    assert_same(run(np.array([False, True])), np.int32([1]))
    assert all(c.backend == "portable" and "TPU v2" in c.misses[0].reason for c in run.choices)
    assert isinstance(plan_for_rows(65_536), Plan)
    assert "SMEM" in plan_for_rows(65_537).reason


def plan_for_rows(rows):
    words, ends, fill = (jax.ShapeDtypeStruct((rows, *row), np.int32) for row in ([625], [3], []))
    return TpuBackend().plan(Scatter(Counted(words, ends), [Column(None, fill)], size=9))


def dropping_the_wrapped_lanes(stage, packed, first):
    stage[kernels.pl.ds(first >> 7, 128), :] = packed


def past_the_stage(put):
    return lambda stage, packed, first: put(stage, packed, first + BLOCK)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, fault, error, message",
    [
        ("_put_on_stage", lambda _: dropping_the_wrapped_lanes, AssertionError, "Mismatched"),
        ("_put_on_stage", lambda _: lambda *_: None, AssertionError, "2147483647"),
        ("_put_on_stage", past_the_stage, Exception, "Out-of-bounds"),
        ("_ROWS_THEN_BLOCKS", lambda _: ("parallel", "parallel"), Exception, "RACE DETECTED"),
    ],
    ids=["lost lanes", "poisoned memory", "out of bounds", "race"],
)
def test_a_planted_fault_is_caught(monkeypatch, name, fault, error, message):
    monkeypatch.setattr(kernels, name, fault(getattr(kernels, name)))
    shape = (1, 2 * BLOCK + 77)
    with pytest.raises(error, match=message):
        check_rows(InterpretedProgram, shape, BLOCK, [random_mask(shape, 0.6)])
