"""The kernel that reduces segments stays inside its buffers, and writes only its own work items."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

from jaxcompact._backends.simd import SimdBackend
from jaxcompact._grouping.segments import SegmentReduce
from jaxcompact._operators.reader import operator_from
from tests.support.backends import SMALL_TASKS
from tests.support.grouping_reference import reduced, varied_offsets
from tests.support.reference import assert_same, assert_same_bits, rowwise
from tests.support.scan_reference import compose, odd_maps
from tests.support.simd.guarded import running_guarded
from tests.support.tiers import SIMD_CPUS

pytestmark = [pytest.mark.simd, pytest.mark.slow, pytest.mark.posix]


def run(call, **tuning):
    backend = SimdBackend(dataclasses.replace(SMALL_TASKS, **tuning))
    return tuple(map(np.asarray, backend.plan(call).run(call)))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
@pytest.mark.parametrize("cpu", SIMD_CPUS)
def test_against_an_inaccessible_page(cpu, dtype):
    rng = np.random.default_rng(0)
    shapes = [(1, 1, 1), (17, 9, 1), (1000, 400, 1), (3001, 20, 1), (130, 9, 9), (300, 70, 33)]
    for rows, segments, columns in shapes:
        offsets = np.stack(list(varied_offsets(rows, segments)))[:-1].astype(
            dtype if dtype == np.int64 else np.int32
        )
        maps = odd_maps((len(offsets), rows, columns), dtype)
        inits = odd_maps((len(offsets), 1, columns), dtype, seed=1)
        expected = rowwise(
            lambda a, b, offsets, *init: reduced(compose, (a, b), offsets, init),
            *maps,
            offsets,
            *inits,
        )
        for side in "start", "end":
            with running_guarded(cpu, side), jax.enable_x64(True):
                operator = operator_from(lambda *pair: list(compose(*pair)), [np.dtype(dtype)] * 2)
                call = SegmentReduce(operator, maps, inits, offsets, axis=1)
                found = run(call, cpu=cpu, task_bytes=int(rng.choice([1, 1 << 30])))
            assert_same(found, expected)


def test_the_bits_do_not_depend_on_the_tasks():
    x = np.random.default_rng(0).standard_normal((1, 20_011), np.float32)
    operator = operator_from(lambda a, b: [a[0] + b[0]], [x.dtype])
    for offsets in list(varied_offsets(x.size, 900))[:-1]:
        call = SegmentReduce(operator, [x], [x[:, :1]], offsets[None], axis=1)
        assert_same_bits(run(call, task_bytes=1), run(call, task_bytes=1 << 30))


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_offsets_of_junk_do_no_harm(side, dtype):
    """A branch that `vmap` has made unconditional may be run on residuals that nothing wrote."""
    rng = np.random.default_rng(0)
    for columns, limit in itertools.product([1, 9], [4000, np.iinfo(dtype).max]):
        x = np.ones((2, 3001, columns), np.int32)
        offsets = rng.integers(-limit, limit, (2, 400), dtype)
        with running_guarded(None, side), jax.enable_x64(True):
            add = operator_from(lambda a, b: [a[0] + b[0]], [x.dtype])
            (found,) = run(SegmentReduce(add, [x], [x[:, :1]], offsets, axis=1))
        assert found.shape == (2, 399, columns)
