"""The scan kernels give NumPy's result, stay inside their buffers, and write only their units."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcompact._backends.simd import SimdBackend
from jaxcompact._core.jax_compat import jaxpr_of
from jaxcompact._operators.directions import Direction
from jaxcompact._operators.operator import NamedScan
from jaxcompact._operators.outline import outline_of
from jaxcompact._operators.reader import named_operator, operator_from
from jaxcompact._scans.backward_pass import BackwardPass
from jaxcompact._scans.description import BlockScan
from tests.support.backends import SMALL_TASKS
from tests.support.reference import assert_same
from tests.support.scan_reference import compose, odd_maps, serial_scan
from tests.support.simd.guarded import running_guarded
from tests.support.tiers import SIMD_CPUS, SLOW, SWEEP

pytestmark = [pytest.mark.simd, pytest.mark.posix]


def draw_shape(rng):
    """Lengths on both sides of a square, a vector, a tile, a block and a cut."""
    while True:
        lengths = [1, 2, 3, 5, 8, 15, 16, 17, 33, 70, 130, 600, 1100]
        shape = tuple(map(int, rng.choice(lengths, rng.integers(1, 5))))
        axis = int(rng.integers(len(shape)))
        if shape[axis] > 1 and math.prod(shape) <= 40_000:
            return shape, axis


def run(call, rng, cpu, **limits):
    """Plans the call with random limits, and runs it on NumPy arrays."""
    tuning = dataclasses.replace(
        SMALL_TASKS,
        cpu=cpu,
        least_threaded_scalars=int(rng.choice([1, 1 << 30])),
        task_bytes=int(rng.choice([1, 1 << 30])),
        **limits,
    )
    return [np.asarray(x) for x in SimdBackend(tuning).plan(call).run(call)]


def check_scalars(rng, cpu, dtype):
    shape, axis = draw_shape(rng)
    a, b = odd_maps(shape, dtype, seed=rng.integers(99))
    a = a[tuple(slice(1 if rng.random() < 0.3 else None) for _ in shape)]
    reverse, has_init = (rng.random(2) < 0.5).tolist()
    init = (np.ones_like(b.take(0, axis)), odd_maps(b.take(0, axis).shape, dtype)[1])
    inits = [np.ones_like(a.take([0], axis)), np.expand_dims(init[1], axis)] if has_init else []
    operator = named_operator(NamedScan.RECURRENCE, np.dtype(dtype))
    call = BlockScan(operator, [a, b], inits, Direction(axis, reverse), (1,))
    (found,) = run(call, rng, cpu, most_steps_in_vectors=0)  # so that each lane takes a slice
    maps = np.broadcast_to(a, shape), b
    with np.errstate(over="ignore"):
        expected = serial_scan(
            compose, maps, axis, reverse=reverse, init=init if has_init else None
        )
    assert_same(found, expected[1])


def check_matrices(rng, cpu, side):
    shape, axis = draw_shape(rng)
    shape = tuple(min(length, 130 if k == axis else 17) for k, length in enumerate(shape))
    x = np.triu(rng.integers(-9, 9, (*shape, side, side), np.int32), 1) + np.eye(
        side, dtype=np.int32
    )
    step = jaxpr_of(jax.make_jaxpr(lambda a, b: [a @ b])(*[x.take([0], axis)] * 2))
    direction = Direction(axis, bool(rng.random() < 0.5))
    (found,) = run(BlockScan(outline_of(step), [x], [], direction, body=step), rng, cpu)
    assert_same(found, serial_scan(np.matmul, x, axis, reverse=direction.reverse))


def later_maximum(a, b):
    """An argmax and a parity, whose leaves differ in width."""
    wins = b[0] >= a[0]
    return [jnp.where(wins, b[0], a[0]), jnp.where(wins, b[1], a[1]), a[2] ^ b[2]]


def check_rows_inside_vectors(rng, cpu):
    shape = int(rng.choice([1, 3, 40])), int(rng.choice([40, 64, 127, 1000, 2049]))
    dtypes = np.float32, np.int64, bool
    draw = lambda shape: [
        rng.integers(0, n, shape).astype(t) for n, t in zip((999, 999, 2), dtypes, strict=True)
    ]
    reverse, mode = bool(rng.random() < 0.5), rng.choice(["plain", "init", "exclusive"])
    leaves, inits = draw(shape), [] if mode == "plain" else draw((rng.choice([1, shape[0]]), 1))
    direction = Direction(1, reverse, bool(mode == "exclusive"))
    call = BlockScan(operator_from(later_maximum, dtypes), leaves, inits, direction, (1, 2))
    assert SimdBackend(SMALL_TASKS).plan(call).form == "kernel, inside vectors"
    in_numpy = lambda a, b: [
        np.maximum(a[0], b[0]),
        np.where(b[0] >= a[0], b[1], a[1]),
        a[2] ^ b[2],
    ]
    init = [np.broadcast_to(x[:, 0], shape[0]) for x in inits] or None
    expected = serial_scan(
        in_numpy, leaves, 1, reverse=reverse, init=init, exclusive=direction.exclusive
    )
    assert_same(run(call, rng, cpu), expected[1:])


def check_backward_pass(rng, cpu):
    """That of a recurrence. Small integers keep it exact."""
    shape, axis = draw_shape(rng)
    shape = (*shape[: axis + 1], int(rng.choice([16, 17, 70])))
    decays, reverse = rng.choice(np.float32([-1, 0, 1]), shape), bool(rng.random() < 0.5)
    states, cotangents = rng.integers(-9, 9, (2, *shape)).astype(np.float32)
    operator = named_operator(NamedScan.RECURRENCE, states.dtype)
    scan = BlockScan(operator, [decays, states], [], Direction(axis, reverse), (1,))
    found = run(BackwardPass(scan, scan.leaves, {1: cotangents}, (0, 1), None), rng, cpu)
    onwards = -1 if reverse else 1
    maps = np.roll(decays, -onwards, axis), cotangents
    adjoints, before = (
        serial_scan(compose, maps, axis, not reverse)[1],
        np.roll(states, onwards, axis),
    )
    np.moveaxis(before, axis, 0)[-1 if reverse else 0] = 0
    for x, y in zip(found, (adjoints * before, adjoints), strict=True):
        np.testing.assert_array_equal(x, y)


KINDS = {
    "int32": functools.partial(check_scalars, dtype=np.int32),
    "int8": functools.partial(check_scalars, dtype=np.int8),
    "int16": functools.partial(check_scalars, dtype=np.int16),
    "int64": functools.partial(check_scalars, dtype=np.int64),
    "inside vectors": check_rows_inside_vectors,
    "2 x 2": functools.partial(check_matrices, side=2),
    "3 x 3": functools.partial(check_matrices, side=3),
    "backward pass": check_backward_pass,
}


@pytest.mark.parametrize("cases", [12, pytest.param(200, marks=SWEEP)])
@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=() if k in ("int32", "inside vectors") else SLOW) for k in KINDS]
)
@pytest.mark.parametrize("cpu", SIMD_CPUS)
def test_scans_against_an_inaccessible_page(cpu, kind, cases):
    rng = np.random.default_rng([cases, list(KINDS).index(kind), len(cpu or "")])
    for side in "start", "end":
        with running_guarded(cpu, side), jax.enable_x64(True):
            for _ in range(cases // 2):
                KINDS[kind](rng, cpu)
