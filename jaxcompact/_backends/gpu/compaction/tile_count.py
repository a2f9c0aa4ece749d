"""The kernel that tests, packs and counts flags. The other kernels may do so by its steps."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxcompact._backends.gpu.block.launch import launch
from jaxcompact._backends.gpu.block.steps import Block
from jaxcompact._backends.gpu.compaction.tiles import BlockExtent, RowRanks, Tiling, rank_words
from jaxcompact._backends.gpu.compaction_plans import CompactionPlan
from jaxcompact._backends.gpu.thread.integers import clamp_to_int32, divide, to_int64
from jaxcompact._backends.gpu.thread.intrinsics import (
    ballot,
    barrier,
    from_words,
    rolled_loop,
    select,
    shuffle,
)
from jaxcompact._backends.gpu.thread.operators import holds, load_leaf, widen_leaf
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import VECTOR_BYTES, GpuTuning
from jaxcompact._compaction.tile_count import WORD, Flags, word_count
from jaxcompact._core.types import ceil_div, log2

# A part is the 16 flags in one uint16 of shared memory. Loading one needs `itemsize` vectors.
_PART = VECTOR_BYTES
_SPARE_PARTS = 2  # An unaligned tile spans one more part, and its last word may read another.


def tile_count(plan: CompactionPlan, flags: Flags, dtype: DTypeLike) -> list[Array]:
    """Returns the packed words, and each tile's count in `dtype`."""
    *batch, length = flags.x.shape
    reader = FlagReader(plan.flags_to_read(flags), plan.tuning)
    words_type = jax.ShapeDtypeStruct((*batch, word_count(length)), jnp.uint32)
    tiling = Tiling.of(words_type.shape, plan.tile, reader.most_rows)
    counts_type = jax.ShapeDtypeStruct((*batch, tiling.tiles), dtype)

    def body(
        block: Block,
        inputs: Sequence[Pointer],
        outputs: Sequence[Pointer],
        *,
        bits: Pointer,
        totals: Pointer,
        ranks: Pointer,
    ) -> None:
        words_out, counts = outputs
        extent, positions = tiling.extent(block), tiling.positions(block)
        words = reader.load_words(block, tiling, extent, inputs, bits)
        for position, word in zip(positions, words, strict=True):
            (words_out + extent.first_word).store(position, word, position < extent.words)
        word_ends, total = rank_words(block, words, totals)
        if not tiling.groups_rows:
            counts.store(block.index, total.astype(counts.register_dtype), block.thread == 0)
            return
        rows = RowRanks(ranks, tiling.row_words)
        rows.publish(block, word_ends)
        barrier()
        rows.store_counts(positions, extent, counts)

    return launch(
        body,
        reader.buffers,
        [words_type, counts_type],
        name="tile_count",
        blocks=tiling.blocks,
        shared=reader.shared(tiling) | tiling.shared,
    )


@dataclasses.dataclass(frozen=True)
class FlagReader:
    flags: Flags
    tuning: GpuTuning
    stages: bool = False  # whether to keep the block's elements in shared memory

    @property
    def buffers(self) -> list[Array]:
        x = self.flags.x
        return [x, *(per_row(scalar, x.shape[:-1]) for scalar in self.flags.scalars)]

    @property
    def most_rows(self) -> int:
        """Rows that share a block must share their scalars."""
        return 1 if any(scalar.size > 1 for scalar in self.flags.scalars) else self.flags.x.size

    def shared(self, tiling: Tiling) -> dict[str, tuple[int, DTypeLike]]:
        arrays: dict[str, tuple[int, DTypeLike]]
        arrays = {"bits": (tiling.tile // _PART + _SPARE_PARTS, jnp.uint16)}
        if self.stages:
            room = tiling.tile + (0 if self._is_aligned(tiling) else _PART)
            arrays["staged"] = room, f"int{8 * self.flags.x.dtype.itemsize}"
        return arrays

    def staged_row(self, tiling: Tiling, extent: BlockExtent, staged: Pointer) -> Pointer:
        """Where the row would start in shared memory. Only the block's own tile is there."""
        skipped = to_int64(extent.tile) * tiling.tile
        return staged + (to_int64(self._skew(tiling, extent)) - skipped)

    def _is_aligned(self, tiling: Tiling) -> bool:
        return tiling.rows == 1 or tiling.rows_per_block * self.flags.x.shape[-1] % _PART == 0

    def _skew(self, tiling: Tiling, extent: BlockExtent) -> Array:
        """The elements between the start of an aligned part and the block's first element."""
        if self._is_aligned(tiling):
            return jnp.int32(0)
        return ((extent.row * self.flags.x.shape[-1]) & (_PART - 1)).astype(jnp.int32)

    def load_words(
        self,
        block: Block,
        tiling: Tiling,
        extent: BlockExtent,
        buffers: Sequence[Pointer],
        bits: Pointer,
        staged: Pointer | None = None,
    ) -> list[Array]:
        """Returns the block's words at `tiling.positions`. Costs one barrier.

        A row may start anywhere. So the block packs the aligned vectors that cover its elements
        into a string of bits in shared memory, and each thread then extracts its words from it.
        """
        length, skipped = self.flags.x.shape[-1], to_int64(extent.tile) * tiling.tile
        first = extent.row * length + skipped
        count = clamp_to_int32(to_int64(extent.rows) * length - skipped, tiling.tile)
        aligned, skew = self._is_aligned(tiling), self._skew(tiling, extent)
        most_flags = min(tiling.tile, tiling.rows_per_block * length)
        parts = ceil_div(most_flags, _PART) + (0 if aligned else 1)
        x, *scalars = buffers
        test = self._test(scalars, extent)
        start = first - to_int64(skew)
        _pack_parts(block, x, start, skew + count, parts, test, bits, staged, self.tuning)
        barrier()

        words = []
        for position in tiling.positions(block):
            start = position * WORD
            end = count
            if tiling.groups_rows:
                row, column = divide(position, tiling.row_words)
                start, end = row * length + column * WORD, (row + 1) * length
            width = select(position < extent.words, jnp.minimum(end - start, WORD), 0)
            whole_parts = aligned and not (tiling.groups_rows and length % _PART)
            words.append(_cut_word(bits, skew + start, width, whole_parts))
        return words

    def _test(
        self, scalars: Sequence[Pointer], extent: BlockExtent
    ) -> Callable[[Array], Array] | None:
        """The predicate as a function of an element's bits, or None if the input is a mask."""
        test, dtype = self.flags.test, self.flags.x.dtype
        if test is None:
            return None
        loaded = [load_leaf(scalar.at_row(extent.row), 0) for scalar in scalars]
        return lambda bits: holds(test, [widen_leaf(bits, dtype), *loaded])


def per_row(scalars: Array, batch: tuple[int, ...]) -> Array:
    """A buffer for `Pointer.at_row`: one value for all rows, or one for each."""
    return (scalars if scalars.size == 1 else jnp.broadcast_to(scalars, batch)).reshape(-1)


def _pack_parts(
    block: Block,
    x: Pointer,
    first: Array,
    count: Array,
    parts: int,
    test: Callable[[Array], Array] | None,
    bits: Pointer,
    staged: Pointer | None,
    tuning: GpuTuning,
) -> None:
    """Packs the `count` flags from index `first` on into `bits`, filling at most `parts` parts."""
    size, itemsize = math.prod(x.ref.shape), x.dtype.itemsize
    whole = size - size % _PART
    # The end of the buffer's last whole part. Any clamp beyond the block's flags would work.
    ragged = clamp_to_int32(whole - first, 2 * parts * _PART)
    loadable = jnp.minimum(count, ragged)
    rounds = ceil_div(parts * itemsize, block.threads)
    steps = ceil_div(rounds, tuning.most_vectors_per_step)
    per_step, per_vector = ceil_div(rounds, steps), VECTOR_BYTES // itemsize
    place = block.thread & (itemsize - 1)  # the index among the adjacent lanes that load one part

    def step(number: Array, _: None) -> None:
        indices = [block.thread + (number * per_step + k) * block.threads for k in range(per_step)]
        wanted = [(index >> log2(itemsize)) * _PART < loadable for index in indices]
        # All loads go first, so that they are in flight together.
        pairs = list(zip(indices, wanted, strict=True))
        vectors = [(x + first).load_vector(index * per_vector, where) for index, where in pairs]
        for (index, where), vector in zip(pairs, vectors, strict=True):
            if staged:
                staged.store_vector(index * per_vector, vector, where)
            part = _pack_bytes(vector) if test is None else _pack_tested(vector, itemsize, test)
            part <<= (place * per_vector).astype(jnp.uint32)
            for level in range(log2(itemsize)):
                part |= shuffle("up", part, 1 << level)
            bits.store(index >> log2(itemsize), part, where & (place == itemsize - 1))

    rolled_loop(steps, step, None)
    if whole < size:  # A vector at the buffer's ragged end would reach past it.
        mine = (block.thread < size - whole) & (ragged < count)
        element = (x + whole).load(block.thread, mine)
        if staged:
            staged.store(ragged + block.thread, element, mine)
        tail = ballot(element != 0 if test is None else test(element))
        bits.store(ragged >> log2(_PART), tail, mine & (block.thread == 0))


def _pack_tested(vector: list[Array], itemsize: int, test: Callable[[Array], Array]) -> Array:
    """Tests each element of a 16-byte vector, and packs the results into one bit each."""
    if itemsize == 8:
        elements = [from_words(vector[:2]), from_words(vector[2:])]
    else:
        width = 8 * itemsize
        elements = [(w >> k) & (2**width - 1) for w in vector for k in range(0, WORD, width)]
    flags = (select(test(x), jnp.uint32(1 << k), jnp.uint32(0)) for k, x in enumerate(elements))
    return functools.reduce(jnp.bitwise_or, flags)


def _pack_bytes(vector: list[Array]) -> Array:
    """One bit for each of 16 bytes, set if the byte is not 0."""
    low, top = jnp.uint32(0x7F7F7F7F), jnp.uint32(0x80808080)
    # Adding 0x7F carries into a byte's top bit unless its other bits are all 0.
    a, b, c, d = ((((word & low) + low) | word) & top for word in vector)
    # The product gathers bits 3, 11, 19, 27 and then 7, 15, 23, 31 in its top byte.
    gather = lambda first, second: (((first >> 4) | second) * 0x00204081) >> 24
    return gather(a, b) | (gather(c, d) << 8)


def _cut_word(bits: Pointer, start: Array, width: Array, whole_parts: bool) -> Array:
    """Up to 32 bits from bit `start` on, which is a multiple of 16 if `whole_parts`."""
    index, shift = start >> log2(_PART), start & (_PART - 1)

    def part(k: int) -> Array:
        return bits.load(index + k, (width > 0) & (_PART * k < shift + width)).astype(jnp.uint32)

    word = part(0) | (part(1) << _PART)
    if not whole_parts:
        shift_by = shift.astype(jnp.uint32)
        # Two shifts are needed, since a single shift by 32 bits is undefined.
        word = (word >> shift_by) | ((part(2) << _PART) << (_PART - shift_by))
    spare = (WORD - jnp.maximum(width, 1)).astype(jnp.uint32)
    return (word << spare) >> spare
