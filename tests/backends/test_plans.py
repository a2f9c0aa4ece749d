"""One plan is chosen for each call, it is the one that runs, and `explain` describes it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from jaxcompact._backends.interface import Hazard, Plan, Refusal
from jaxcompact._backends.portable.backend import PortableBackend
from jaxcompact._dispatch.options import Options, current_options
from tests.support.cpu_executables import compile_on_cpu, has_loop
from tests.support.emulator import compiler
from tests.support.emulator.program import SM
from tests.support.meshes import make_mesh, shard
from tests.support.reference import assert_same, flat_indices, random_mask

MASK = random_mask(20_011, 0.5)
find = functools.partial(jaxcompact.findall, size=9000)


class NewBackend(PortableBackend):
    """It has a scatter of its own, which adds 1 to each index, and it refuses every scan."""

    name, merit, platform, hardware = "new", "it is being tried", "cpu", "a CPU"

    def __init__(self, refusal):
        self.refusal = refusal

    def plan_block_scan(self, call):
        return self.refusal

    def plan_scatter(self, call):
        portable = super().plan_scatter(call)
        return Plan(lambda call: [x + 1 for x in portable.run(call)], ["it counts from 1"])


def on_the_cpu(x):
    return jax.device_put(x, jax.devices("cpu")[0])


def test_a_backend_needs_only_its_entry_in_the_list():
    with current_options(Options(candidates=(NewBackend(Refusal("no")), *Options().candidates))):
        assert_same(find(on_the_cpu(MASK)), flat_indices(MASK, 9000) + 1)
        count, scan, scatter = jaxcompact.explain(find, on_the_cpu(MASK)).splitlines()
    assert count.endswith(": new, because it is being tried")
    assert ": cpu, because" in scan  # the next in the list
    assert scatter.endswith(": new, because it is being tried; it counts from 1")


def test_only_a_hazard_overrides_the_options():
    class WithLookback(NewBackend):
        algorithms = frozenset({"lookback"})

    def scan(refusal):
        with current_options(Options(algorithm="lookback", candidates=(WithLookback(refusal),))):
            return jaxcompact.explain(jaxcompact.cumsum, on_the_cpu(MASK))

    assert ": portable, because it would go wrong" in scan(Hazard("it would go wrong"))
    with pytest.raises(ValueError, match=r"algorithm='lookback'.*it has no scan"):
        scan(Refusal("it has no scan"))


def test_the_tile_is_a_value_that_is_passed_in():
    tiles = lambda: jaxcompact.explain(find, on_the_cpu(MASK)).splitlines()[1].split(":")[0]
    with current_options(Options(tile=4096)):
        assert tiles() == "jaxcompact_block_scan on int32[5]"
        assert_same(find(MASK), flat_indices(MASK, 9000))
    assert tiles() == "jaxcompact_block_scan on int32[3]"


@pytest.mark.cpu
@pytest.mark.parametrize(
    "length, size, remark",
    [
        (100, 50, "it takes one fusion"),
        (9000, 99, "a loop that stores one hit at each step"),
        (9000, 900, "a loop that stores 8 hits at each step"),
        (9000, 9000, "a loop that stores a byte's hits at each step"),
    ],
)
def test_explain_names_the_cpus_scatter(length, size, remark):
    masks = on_the_cpu(np.zeros((99, length), bool))
    find = jax.vmap(functools.partial(jaxcompact.findall, size=size))
    assert jaxcompact.explain(find, masks).endswith(remark)
    assert has_loop(compile_on_cpu(find, masks)) == ("loop" in remark)


@pytest.mark.cpu
def test_the_plan_is_made_for_one_devices_shard():
    """The whole array has enough slices for vectors, but a shard has too few."""
    x = shard(make_mesh(8), np.zeros((1024, 32), np.float32), None, "i")
    whole = on_the_cpu(np.asarray(x))
    assert "stretches" not in jaxcompact.explain(jaxcompact.cumlogsumexp, whole)
    assert "stretches" in jaxcompact.explain(jaxcompact.cumlogsumexp, x)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape, algorithm, remark, launches",
    [
        ((9, 1), "auto", "an axis of length 1 takes no kernel", 0),
        ((9, 20), "auto", "several rows in a warp, in one pass", 1),
        ((1, 20_000), "auto", "a block for each row or tile, in 3 passes", 3),
        ((1, 20_000), "lookback", "in one pass, and its tiles look back", 1),
        ((1, 2000), "lookback", "a block for each row or tile, in one pass", 1),
    ],
    ids=str,
)
def test_explain_names_the_gpus_passes(emulate, shape, algorithm, remark, launches):
    x, scan = np.ones(shape, np.int32), functools.partial(jaxcompact.cumsum, axis=1)
    with compiler.target(SM) as device, jaxcompact.options(algorithm=algorithm):
        assert jaxcompact.explain(scan, compiler.placed_on(device, x)).endswith(remark)
    program = emulate(scan, x, algorithm=algorithm)
    assert_same(program(x), x.cumsum(1, jnp.int32))
    assert len(program.launched) == launches
