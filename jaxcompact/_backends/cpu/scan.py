"""Chooses the form of a scan: a serial loop, unless the axis is short or a loop would be slow."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._backends.cpu import native
from jaxcompact._backends.cpu.scan_call import CpuScan
from jaxcompact._backends.cpu.serial_scan import Loop
from jaxcompact._backends.cpu.wide_scans import LONGEST_CHUNK, Chunks, OneFusion
from jaxcompact._core.jax_compat import WIDE_LOOPS
from jaxcompact._core.plans import NextIsBest, Plan, Refusal
from jaxcompact._operators.operator import independent_groups
from jaxcompact._operators.precision import needs_compensation, why_it_may_stall, why_not_widened
from jaxcompact._operators.program import CHEAP, TRANSCENDENTAL
from jaxcompact._scans.description import BlockScan, not_scalar


class Transposed(NamedTuple):
    """Scans along the first axis of a copy whose slices are adjacent, for XLA to vectorise."""

    form: Loop | OneFusion

    @property
    def description(self) -> str:
        return f"{self.form.description} on a transposed copy"

    def run(self, scan: CpuScan) -> list[Array]:
        axis, results = scan.direction.axis, self.form.run(scan.as_columns())
        shape = scan.length, *(scan.shape[k] for k in scan.batch_axes)
        return [jnp.moveaxis(y.reshape(shape), 0, axis) for y in results]


ScanForm = Loop | Transposed | Chunks | OneFusion

# These thresholds choose a scan's form. Each is roughly a break-even point, measured on two cores
# of an AMD EPYC with AVX2. `python -m benchmarks.hunt` draws cases on both sides of each.
_TINY_AXIS = 4  # Up to this length, associative_scan beats a loop, which must pre-fill its outputs.
_SHORT_AXIS = 16  # Up to this length, one fusion beats a loop for a cheap operator on a last axis.
_NARROW_ROW = 3  # Up to this many adjacent slices, that fusion is faster on a transposed copy.
_OVERLAPPING_SLICES = 4  # A loop scans this many slices at once, to hide the operator's latency.
_VECTOR_SLICES = 16  # From this many slices on, XLA vectorises a transcendental function.
_LONGEST_TRANSCENDENTAL_LOOP = 512  # On a longer axis, chunks beat a loop of exp, log and the like.
_WIDE_ITERATION = 256  # From this many elements per iteration on, interpreting a loop costs little.

_FEW_ELEMENTS = 1 << 15  # Only a larger scan gains from forms that XLA runs on several threads.

# Before JAX 0.12.2, XLA compiles only small loop bodies to native code. So `_first_native_loop`
# tries these numbers of slices per iteration in turn, until the body is small enough.
_NARROW_TILES = 8, 4, 1


def plan_scan(call: BlockScan) -> Plan[Any] | Refusal:
    scan = CpuScan.of(call)
    if refusal := _check_a_tree_is_no_better(scan):
        return refusal
    forms = list(map(_choose_form, _independent_scans(scan.with_half_floats_widened())))
    in_chunks = [form for form in forms if isinstance(form, Chunks)]
    if in_chunks and scan.operator.is_product:  # Refuse: a chunk's product may over- or underflow.
        return in_chunks[0].miss or NextIsBest("a tree keeps the products in range")

    def run(call: BlockScan) -> list[Array]:
        results = _run(CpuScan.of(call).with_half_floats_widened(), forms)
        return [y.astype(call.leaves[k].dtype) for k, y in zip(call.kept, results, strict=True)]

    misses = [form.miss for form in in_chunks if form.miss]
    if not call.is_scalar:
        misses.append(not_scalar(call.why_not_scalar))
    return Plan(run, " and ".join(dict.fromkeys(form.description for form in forms)), misses)


def _check_a_tree_is_no_better(scan: CpuScan) -> Refusal | None:
    operator = scan.operator
    if any(jax.dtypes.itemsize_bits(d) < 8 for d in operator.dtypes if d != np.bool_):
        return Refusal("XLA packs dtypes of under 8 bits", "Cast the leaves to 8 bits.")
    if scan.length <= _TINY_AXIS and _is_large(scan) and not _suits_one_fusion(scan):
        return NextIsBest("a tree is as fast on so short an axis")
    if operator.has_half_floats and (why := why_not_widened(operator)):
        return Refusal(f"half floats would stall in a loop, and {why}", "Scan in float32.")
    return None


def _is_large(scan: CpuScan) -> bool:
    return math.prod(scan.shape) > _FEW_ELEMENTS


def _independent_scans(scan: CpuScan) -> list[CpuScan]:
    """Results that share no carried leaf get loops of their own, which XLA may run at once."""
    if not _is_large(scan):
        return [scan]
    groups = independent_groups(scan.kept, scan.operator.leaves_carried)
    return [dataclasses.replace(scan, kept=tuple(group)) for group in groups]


def _run(scan: CpuScan, forms: Sequence[ScanForm]) -> list[Array]:
    results: dict[int, Array] = {}
    for each, form in zip(_independent_scans(scan), forms, strict=True):
        results.update(zip(each.kept, form.run(each), strict=True))
    return [results[k] for k in scan.kept]


def _scan_within_chunks(scan: CpuScan) -> list[Array]:
    """An inner scan of `Chunks`. Chunking it again just for SIMD isn't worth the compile time."""
    forms = [_choose_form(each, needs_vectors=False) for each in _independent_scans(scan)]
    return _run(scan, forms)


def _suits_one_fusion(scan: CpuScan) -> bool:
    is_cheap = scan.operator.names <= CHEAP and all(d.kind != "c" for d in scan.operator.dtypes)
    is_last = scan.direction.axis == len(scan.shape) - 1
    # Before JAX 0.12.2 (not WIDE_LOOPS), XLA ignores OneFusion's optimisation barriers and
    # recomputes the scan's input for each position, so OneFusion suits only a tiny axis.
    longest = _TINY_AXIS if not (is_cheap and WIDE_LOOPS) else _SHORT_AXIS // (1 if is_last else 2)
    if scan.is_scalar and scan.length <= 2:  # At length 2, OneFusion repeats no work.
        return True
    return scan.is_scalar and len(scan.carried) == 1 and scan.length <= longest and _is_large(scan)


def _choose_form(scan: CpuScan, needs_vectors: bool = True) -> ScanForm:
    contiguous = math.prod(scan.shape[k] for k in scan.batch_axes if k > scan.direction.axis)
    if _suits_one_fusion(scan):
        is_narrow = 1 < contiguous <= _NARROW_ROW and scan.length > 2
        return Transposed(OneFusion()) if is_narrow and scan.has_columns() else OneFusion()
    if scan.could_stall and (why := why_it_may_stall(scan.operator)):
        return Chunks(_scan_within_chunks, Refusal(f"a float32 loop could stall, and {why}"))
    wide_loop = Loop(_WIDE_ITERATION * len(scan.carried))
    most_elements = wide_loop.elements_per_iteration(scan)
    best = Loop(max(contiguous, _OVERLAPPING_SLICES))
    if scan.operator.names & TRANSCENDENTAL:
        is_long = scan.length > _LONGEST_TRANSCENDENTAL_LOOP
        if most_elements < _VECTOR_SLICES and needs_vectors and is_long:
            return Chunks(_scan_within_chunks)  # Too few slices to vectorise, so cut them up.
        # Transpose if too few slices are adjacent in memory to fill a vector. On a short axis, ask
        # for a whole wide iteration to be adjacent, since XLA splits that among the cores.
        wanted_adjacent = most_elements if scan.length <= _SHORT_AXIS else _VECTOR_SLICES
        adjacent = scan.shape[-1] if contiguous > 1 else 1
        if adjacent < wanted_adjacent and most_elements >= _VECTOR_SLICES and scan.has_columns():
            form = _choose_form(scan.as_columns())
            return Transposed(form) if isinstance(form, Loop) else form
    if best.elements_per_iteration(scan) >= wide_loop.width:
        return best
    if not native.why_loops_are_slow() and (loop := _first_native_loop(scan, best)):
        return loop
    if most_elements >= _WIDE_ITERATION or scan.length <= LONGEST_CHUNK:
        return wide_loop
    miss = native.why_loops_are_slow() or Refusal("XLA would interpret a loop")
    return Chunks(_scan_within_chunks, miss)


def _first_native_loop(scan: CpuScan, best: Loop) -> Loop | None:
    """The first variant of `best` that is native. Asking XLA takes a compilation.

    XLA is therefore not asked about the simple loops that the tests show to be native.
    """
    is_plain = scan.is_scalar and len(scan.carried) == 1 and scan.operator.names <= CHEAP
    is_small = len(scan.leaves) == 1 and best.elements_per_iteration(scan) <= _OVERLAPPING_SLICES
    is_tested = is_plain and (WIDE_LOOPS or is_small)
    is_tested &= not needs_compensation(scan.operator, scan.length)
    if is_tested and not native.why_rules_may_differ():
        return best
    loops = [best]
    if WIDE_LOOPS and len(scan.carried) > 1:
        loops.append(best._replace(stacks_carries=True))
    if not WIDE_LOOPS and best.elements_per_iteration(scan) < _WIDE_ITERATION:
        loops += [Loop(n) for n in _NARROW_TILES if Loop(n).tile(scan) != best.tile(scan)]
    return next((loop for loop in loops if native.compiles_natively(loop.run, scan)), None)
