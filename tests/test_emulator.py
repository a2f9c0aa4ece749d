"""The emulator catches faults planted in the real kernels."""

import functools
import re

import numpy as np
import pytest

import jaxcompact
from jaxcompact._backends.layout import TILE
from tests.emulator.ptx import Fault
from tests.reference import assert_same, flat_indices, random_mask

pytestmark = pytest.mark.kernel
LENGTH, SIZE = 3 * TILE + 1013, 2 * TILE - 5
MASK = random_mask(LENGTH, 0.9)


@functools.cache
def _program(emulate):
    return emulate(lambda mask: jaxcompact.findall(mask, size=SIZE), MASK)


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
        run_edited("tile_count", r"(ld\.global\.v4.*\[%rd\d+)\]", r"\1+4]", 0)


def test_a_warp_that_parts_before_a_shuffle(run_edited):
    leave = r"mov.u32 %r9999, %tid.x; setp.eq.u32 %p9999, %r9999, 5; @%p9999 ret; \g<0>"
    with pytest.raises(Fault, match="hang"):
        run_edited("block_scan", r"shfl\.sync\.up", leave, 0)


def test_wrong_arithmetic_reaches_the_result(run_edited):
    found = run_edited("tile_count", r"\b2113665\b", "2113664")  # the multiplier that packs flags
    assert not np.array_equal(found, flat_indices(MASK, SIZE))


def test_an_unknown_instruction_is_never_skipped(run_edited):
    with pytest.raises(NotImplementedError, match="lacks brev"):
        run_edited("scatter", r"popc\.b32", "brev.b32", 0)
