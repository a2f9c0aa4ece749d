"""The emulator catches faults planted in the real kernels."""

import functools
import re
import types

import numpy as np
import pytest

import jaxcompact
from jaxcompact._core.plans import TILE
from tests.support.emulator.machine import Machine
from tests.support.emulator.ptx import Fault
from tests.support.emulator.schedule import Schedule, Scheduler
from tests.support.reference import assert_same, flat_indices, random_mask

pytestmark = pytest.mark.gpu
LENGTH, SIZE = 3 * TILE + 1013, 2 * TILE - 5
MASK = random_mask(LENGTH, 0.9)


@functools.cache
def _program(emulate):
    return emulate(lambda mask: jaxcompact.findall(mask, size=SIZE), MASK, algorithm="scan_scatter")


@pytest.fixture
def run_edited(emulate):
    def run(name, pattern, replacement, which=None, mask=MASK):
        """Replaces match number `which` of `pattern` in one kernel, or all matches."""

        def edit(kernel):
            if kernel.name != f"jaxcompact_{name}":
                return kernel.ptx
            ptx, matches = kernel.ptx, list(re.finditer(pattern, kernel.ptx))
            assert matches
            for match in reversed(matches) if which is None else [matches[which]]:
                ptx = ptx[: match.start()] + match.expand(replacement) + ptx[match.end() :]
            return ptx

        return _program(emulate)(mask, edit=edit)

    return run


def test_an_edit_that_changes_nothing_passes(run_edited):
    assert_same(run_edited("scatter", r"bar\.sync", r"\g<0>"), flat_indices(MASK, SIZE))


# Counted from the end, because Mosaic GPU starts each kernel with barriers of its own.
@pytest.mark.parametrize(
    "name, which",
    [("tile_count", -1), ("tile_count", -2), ("scatter", -1), ("scatter", -2)],
)
def test_a_removed_barrier(run_edited, name, which):
    with pytest.raises(Fault, match="race"):
        run_edited(name, r"bar\.sync", "// bar.sync", which)


def test_a_removed_barrier_in_a_scan(emulate):
    x = np.ones(1001, np.int32)
    with pytest.raises(Fault, match="race"):
        emulate(jaxcompact.cumsum, x)(x, edit=lambda k: k.ptx.replace("bar.sync", "// bar.sync"))


@functools.cache
def _counting_sort(emulate):
    keys = np.random.default_rng(0).integers(0, 9, 1001, np.int32)
    program = emulate(lambda keys: jaxcompact.group_by(keys, num_groups=9).indices, keys)
    return functools.partial(program, keys)


def _without(text, name, which):
    """An edit that removes occurrence number `which` of `text` from one kernel."""

    def edit(kernel):
        if kernel.name != f"jaxcompact_{name}":
            return kernel.ptx
        start = [match.start() for match in re.finditer(re.escape(text), kernel.ptx)][which]
        return f"{kernel.ptx[:start]}// {kernel.ptx[start:]}"

    return edit


@pytest.mark.parametrize("which", [0, 1, 2])
def test_a_removed_barrier_of_a_warp(emulate, which):
    with pytest.raises(Fault, match="race"):
        _counting_sort(emulate)(edit=_without("bar.warp.sync", "group_scatter", which))


@pytest.mark.parametrize("which", [-1, -2])
def test_a_removed_barrier_around_atomic_additions(emulate, which):
    with pytest.raises(Fault, match="race"):
        _counting_sort(emulate)(edit=_without("bar.sync", "group_count", which))


def test_a_prefetch_out_of_bounds(emulate):
    x, further = (
        np.ones(20_001, np.int32),
        lambda k: re.sub(r"(prefetch.*)\+0\]", r"\1+128]", k.ptx),
    )
    with pytest.raises(Fault, match="out of bounds"):
        emulate(jaxcompact.cumsum, x)(x, edit=further)


def test_a_warps_barrier_does_not_order_other_warps(emulate):
    x, weaken = (
        np.ones(1001, np.int32),
        lambda k: re.sub(r"bar\.sync\s+0", "bar.warp.sync -1", k.ptx),
    )
    with pytest.raises(Fault, match="race"):
        emulate(jaxcompact.cumsum, x)(x, edit=weaken)


@pytest.mark.parametrize(
    "name, bound, loosened",
    [
        ("tile_count", LENGTH - LENGTH % 16, 16),
        ("scatter", SIZE, 1),
        ("scatter", -(-LENGTH // 32), 1),
    ],
)
def test_a_loosened_bound(run_edited, name, bound, loosened):
    with pytest.raises(Fault, match=r"out of bounds|written twice"):
        run_edited(name, rf"(?<=[ \t]){bound}(?=[,;])", str(bound + loosened))


def test_a_dropped_store(run_edited):
    with pytest.raises(Fault, match="never written"):
        run_edited("scatter", r"@%p\d+ st\.global", "// st.global", 0)


def test_a_misaligned_load(run_edited):
    with pytest.raises(Fault, match="misaligned"):
        run_edited("tile_count", r"(ld\.global\.v4.*\[%rd\d+)\+0\]", r"\1+4]", 0)


def test_a_warp_that_parts_before_a_shuffle(run_edited):
    leave = r"mov.u32 %r9999, %tid.x; setp.eq.u32 %p9999, %r9999, 5; @%p9999 ret; \g<0>"
    with pytest.raises(Fault, match="hang"):
        run_edited("block_scan", r"shfl\.sync\.up", leave, 0)


def test_a_warp_that_is_split_across_two_barriers(run_edited):
    odd = "mov.u32 %r9999, %tid.x; and.b32 %r9999, %r9999, 1; setp.eq.u32 %p9999, %r9999, 1;"
    split = f"{odd} @%p9999 bra $odd; bar.sync 0; bra $even; $odd: bar.sync 0; $even: // "
    with pytest.raises(Fault, match="split across two barriers"):
        run_edited("scatter", r"bar\.sync", split, -1)


def test_wrong_arithmetic_reaches_the_result(run_edited):
    found = run_edited("tile_count", r"\b2113665\b", "2113664")  # the multiplier that packs flags
    assert not np.array_equal(found, flat_indices(MASK, SIZE))


def test_an_unknown_instruction_is_never_skipped(run_edited):
    with pytest.raises(NotImplementedError, match="lacks brev"):
        run_edited("scatter", r"popc\.b32", "brev.b32", 0)


def run_on_a_warp(code):
    """Each lane's %r0 after `code`. %p0 is true in the odd lanes."""
    odd = "mov.u32 %r9, %tid.x; and.b32 %r9, %r9, 1; setp.eq.u32 %p0, %r9, 1;"
    ptx = f".entry test() {{ {odd} {code} ret; }}"
    kernel = types.SimpleNamespace(name="test", ptx=ptx, threads=32, shared_bytes=0)
    machine = Machine(kernel, np.arange(1), None, Scheduler(Schedule(), 1), None)
    with np.errstate(all="ignore"):
        machine.run()
    return set(machine.get("%r0", "u32", np.arange(32)).tolist())


LEAST_SUBNORMAL, LARGE = "0f00000001", "0f7F000000"  # 2^-149 and 2^127


@pytest.mark.parametrize(
    "code, kept",
    [
        (f"mul.rn{{}}.f32 %r0, {LEAST_SUBNORMAL}, {LARGE};", 0x34800000),
        (f"setp.gt{{}}.f32 %p1, {LEAST_SUBNORMAL}, 0f00000000; selp.b32 %r0, 1, 0, %p1;", 1),
        (f"cvt{{}}.f64.f32 %rd0, {LEAST_SUBNORMAL}; mov.b64 {{{{%r1, %r0}}}}, %rd0;", 0x36A00000),
    ],
)
def test_ftz_flushes_inputs(code, kept):
    assert run_on_a_warp(code.format("")) == {kept} and run_on_a_warp(code.format(".ftz")) == {0}


def test_a_float64_is_rounded_once():
    # The sum is just over halfway from 1 to the next float64, by less than 64 bits can hold.
    code = "add.rn.f64 %rd0, 0d3FF0000000000000, 0d3CA0000000000001; mov.b64 {%r0, %r1}, %rd0;"
    assert run_on_a_warp(code) == {1}


@pytest.mark.parametrize(
    "instruction", ["vote.sync.ballot.b32 %r0, %p0,", "shfl.sync.idx.b32 %r0, %r9, 1, 31,"]
)
def test_the_member_mask_must_name_the_lanes_that_take_part(instruction):
    assert run_on_a_warp(f"{instruction} -1;") == {0xAAAAAAAA if "vote" in instruction else 1}
    with pytest.raises(Fault, match="missing from its own member mask"):
        run_on_a_warp(f"{instruction} 65535;")
    with pytest.raises(Fault, match="a guard keeps out lanes"):
        run_on_a_warp(f"@%p0 {instruction} -1;")
