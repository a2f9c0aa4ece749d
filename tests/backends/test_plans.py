"""One plan is chosen for each call, it is the one that runs, and `explain` describes it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from jaxcompact._compaction.scatter import Scatter
from jaxcompact._compaction.tile_count import TileCount
from jaxcompact._core.options import Options, current_options
from jaxcompact._core.plans import Backend, Hazard, Plan, Refusal
from jaxcompact._explain import choices_of
from jaxcompact._scans.block_scan import SumCounts
from jaxcompact._scans.description import BlockScan
from tests.support.choices import backends_of, last_path
from tests.support.cpu_executables import compile_on_cpu, has_loop
from tests.support.emulator import compiler
from tests.support.emulator.program import SM
from tests.support.meshes import make_mesh, shard
from tests.support.reference import assert_same, flat_indices, random_mask

MASK = random_mask(20_011, 0.5)
find = functools.partial(jaxcompact.findall, size=9000)


def plan_from_one(call):
    return Plan(lambda call: [x + 1 for x in call.portable_plan().run(call)], "from 1")


class NewBackend(Backend):
    """It has a scatter of its own, which adds 1 to each index, and it refuses every scan."""

    name, platform, hardware = "new", "cpu", "a CPU"

    def __init__(self, refusal):
        refusals = dict.fromkeys([SumCounts, BlockScan], lambda call: refusal)
        self.planners = {TileCount: TileCount.portable_plan, Scatter: plan_from_one, **refusals}


def on_the_cpu(x):
    return jax.device_put(x, jax.devices("cpu")[0])


def test_a_backend_needs_only_its_entry_in_the_list():
    candidates = NewBackend(Refusal("no")), *Options().backends
    with current_options(Options(simd=True, candidates=candidates)):
        assert_same(find(on_the_cpu(MASK)), flat_indices(MASK, 9000) + 1)
        choices = choices_of(find, on_the_cpu(MASK))
    assert [choice.backend for choice in choices] == ["new", "simd", "new"]
    assert choices[1].misses == (Refusal("no"),) and choices[2].form == "from 1"


def test_only_a_hazard_overrides_the_options():
    class WithLookback(NewBackend):
        algorithms = frozenset({"lookback"})

    def scan(refusal):
        with current_options(Options(algorithm="lookback", candidates=(WithLookback(refusal),))):
            return backends_of(jaxcompact.cumsum, on_the_cpu(MASK))

    assert scan(Hazard("it would go wrong")) == {"portable"}
    with pytest.raises(ValueError, match=r"algorithm='lookback'.*it has no scan"):
        scan(Refusal("it has no scan"))


def test_the_tile_is_a_value_that_is_passed_in():
    tiles = lambda: choices_of(find, on_the_cpu(MASK))[1].shape
    with current_options(Options(tile=4096)):
        assert tiles() == "int32[5]"
        assert_same(find(MASK), flat_indices(MASK, 9000))
    assert tiles() == "int32[3]"


@pytest.mark.cpu
@pytest.mark.parametrize(
    "length, size, form",
    [
        (100, 50, "one fusion"),
        (9000, 99, "loop, one hit per iteration"),
        (9000, 900, "loop, 8 hits per iteration"),
        (9000, 9000, "loop, a byte's hits per iteration"),
    ],
)
@pytest.mark.usefixtures("native_loops")
def test_explain_names_the_cpus_scatter(length, size, form):
    masks = on_the_cpu(np.zeros((99, length), bool))
    find = jax.vmap(functools.partial(jaxcompact.findall, size=size))
    assert last_path(find, masks) == ("cpu", form)
    assert has_loop(compile_on_cpu(find, masks)) == ("loop" in form)


@pytest.mark.cpu
@pytest.mark.usefixtures("native_loops")
def test_the_plan_is_made_for_one_devices_shard():
    """The whole array has enough slices for vectors, but a shard has too few."""
    x = shard(make_mesh(8), np.zeros((1024, 32), np.float32), None, "i")
    whole = on_the_cpu(np.asarray(x))
    assert last_path(jaxcompact.cumlogsumexp, whole) == ("cpu", "loop")
    assert last_path(jaxcompact.cumlogsumexp, x) == ("cpu", "chunks")


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape, algorithm, form, launches",
    [
        ((9, 1), "auto", "nothing to scan", 0),
        ((9, 20), "auto", "several rows in a warp, one pass", 1),
        ((1, 20_000), "scan_scatter", "a block for each row or tile, 3 passes", 3),
        ((1, 20_000), "auto", "a block for each row or tile, one pass with look-back", 1),
        ((1, 2000), "lookback", "a block for each row or tile, one pass", 1),
    ],
    ids=str,
)
def test_explain_names_the_gpus_passes(emulate, shape, algorithm, form, launches):
    x, scan = np.ones(shape, np.int32), functools.partial(jaxcompact.cumsum, axis=1)
    with compiler.target(SM) as device, jaxcompact.options(algorithm=algorithm):
        assert last_path(scan, compiler.placed_on(device, x)) == ("gpu", form)
    program = emulate(scan, x, algorithm=algorithm)
    assert_same(program(x), x.cumsum(1, jnp.int32))
    assert len(program.launched) == launches
