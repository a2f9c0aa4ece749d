"""A profile tells the vector kernels apart by name."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.profiler import ProfileData

import jaxcompact
from jaxcompact._backends.simd.sorting.plans import sort_rows
from jaxcompact._core.jax_compat import without_dead_code
from tests.support.backends import SMALL_TASKS, forcing

pytestmark = pytest.mark.simd

ROW = np.arange(20_000, dtype=np.float32)
LONG_SORT = {"sort_sample", "sort_split", "sort_buckets", "sort_restore"}


def compiled_for_a_cpu(fn, *args):
    with jax.default_device(jax.devices("cpu")[0]), forcing("simd"):
        return jax.jit(fn).lower(*args).compile()


@pytest.mark.parametrize(
    "fn, args, names",
    [
        (jaxcompact.sort, [ROW], LONG_SORT),
        (jaxcompact.cumsum, [ROW.astype(np.int32)], {"row_scan"}),
        (
            functools.partial(jaxcompact.cumsum, axis=0),
            [ROW.reshape(-1, 4)],
            {"scan_totals", "block_scan"},
        ),
        (
            functools.partial(jaxcompact.flatnonzero, size=ROW.size, return_count=True),
            [ROW > 9],
            {"tile_count", "sum_counts", "indices"},
        ),
        (
            functools.partial(jaxcompact.segment_reduce, jax.numpy.add, init=0),
            [ROW, np.int32([0, 5, 9000])],
            {"block_scan", "segment_tiles", "segment_reduce"},
        ),
    ],
    ids=["sort", "row", "columns", "nonzero", "segments"],
)
def test_each_launch_in_the_compiled_program_has_its_kernels_name(fn, args, names):
    launches = re.findall(r"%(\w+)\S* = .* custom-call\(", compiled_for_a_cpu(fn, *args).as_text())
    assert set(launches) == {f"jaxcompact_{name}" for name in names}


@pytest.mark.slow
def test_a_profile_shows_the_names(tmp_path):
    sort = compiled_for_a_cpu(jaxcompact.sort, ROW)
    with jax.profiler.trace(tmp_path):
        sort(ROW).block_until_ready()
    (path,) = tmp_path.rglob("*.xplane.pb")
    lines = [line for plane in ProfileData.from_file(str(path)).planes for line in plane.lines]
    events = {event.name.partition(".")[0] for line in lines for event in line.events}
    assert events >= {f"jaxcompact_{name}" for name in LONG_SORT}


def test_a_launch_keeps_its_wide_results_when_it_is_bound_again_without_x64():
    """A sort's packed keys have 64 bits, and a buffer for 32 would be overrun."""
    keys = ROW.reshape(1, -1)

    def sort(keys):
        with jax.enable_x64(True):
            return sort_rows(SMALL_TASKS, keys, np.dtype(np.int32), stores_keys=False)[1]

    with jax.enable_x64(False):
        first = jax.make_jaxpr(sort)(keys)
        again = jax.make_jaxpr(lambda keys: without_dead_code(sort, keys))(keys)
    types = lambda traced: [x.aval for eqn in traced.eqns for x in eqn.outvars]
    assert types(again) == types(first) and any(x.dtype == np.int64 for x in types(first))
