"""The kernel that tests, packs and counts flags. Fused kernels reuse its `FlagReader`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxcompact._backends.gpu.block.collectives import Block
from jaxcompact._backends.gpu.block.launch import Shared, launch
from jaxcompact._backends.gpu.compaction.tiles import BlockExtent, RowRanks, Tiling, rank_words
from jaxcompact._backends.gpu.compaction_plans import CompactionPlan
from jaxcompact._backends.gpu.thread.integers import clamp_to_int32, divide, from_limbs, to_int64
from jaxcompact._backends.gpu.thread.intrinsics import ballot, barrier, rolled_loop, select, shuffle
from jaxcompact._backends.gpu.thread.operators import holds, load_leaf, widen_leaf
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import VECTOR_BYTES, GpuTuning
from jaxcompact._compaction.tile_count import WORD, Flags, word_count
from jaxcompact._core.types import ceil_div, log2

# The flags in a "half", which is half a word. `FlagReader` packs each half into one uint16 of
# shared memory. A half's 16 elements fill whole 16-byte loads, whatever their dtype.
_HALF = VECTOR_BYTES
# The extra uint16s in `FlagReader`'s shared array of packed flags. An unaligned tile spans one more
# uint16 than an aligned tile, and `_cut_word` may read one more after that.
_SPARE_HALVES = 2


def tile_count(plan: CompactionPlan, flags: Flags, dtype: DTypeLike) -> list[Array]:
    """Returns the packed words, and each tile's count in `dtype`."""
    *batch, length = flags.x.shape
    reader = FlagReader(plan.flags_to_read(flags), plan.tuning)
    words_type = jax.ShapeDtypeStruct((*batch, word_count(length)), jnp.uint32)
    tiling = Tiling.of(words_type.shape, plan.tile, reader.most_rows)
    counts_type = jax.ShapeDtypeStruct((*batch, tiling.tiles), dtype)

    def body(block: Block, inputs: Any, outputs: Any, **shared: Pointer) -> None:
        words_out, counts = outputs
        extent, positions = tiling.extent(block), tiling.positions(block)
        words = reader.load_words(block, tiling, extent, inputs, shared)
        for position, word in zip(positions, words, strict=True):
            (words_out + extent.first_word).store(position, word, position < extent.words)
        word_ends, total = rank_words(block, words, shared["totals"])
        if not tiling.groups_rows:
            counts.store(block.index, total.astype(counts.register_dtype), block.thread == 0)
            return
        rows = RowRanks(shared["ranks"], tiling.row_words)
        rows.publish(block, word_ends)
        barrier()
        rows.store_counts(positions, extent, counts)

    return launch(
        body,
        reader.buffers,
        [words_type, counts_type],
        name="tile_count",
        blocks=tiling.blocks,
        shared={**reader.shared(tiling), **tiling.shared},
    )


@dataclasses.dataclass(frozen=True)
class FlagReader:
    flags: Flags
    tuning: GpuTuning

    @property
    def buffers(self) -> list[Array]:
        x = self.flags.x
        return [x, *(per_row(scalar, x.shape[:-1]) for scalar in self.flags.scalars)]

    @property
    def most_rows(self) -> int:
        """The most rows per block: 1 if each row has its own scalars for the predicate."""
        return 1 if any(scalar.size > 1 for scalar in self.flags.scalars) else self.flags.x.size

    def shared(self, tiling: Tiling) -> Shared:
        """The arrays that `load_words` takes."""
        return {"bits": (tiling.tile // _HALF + _SPARE_HALVES, jnp.uint16)}

    def _is_aligned(self, tiling: Tiling) -> bool:
        return tiling.rows == 1 or tiling.rows_per_block * self.flags.x.shape[-1] % _HALF == 0

    def _skew(self, tiling: Tiling, extent: BlockExtent) -> Array:
        """How far the block's first element lies past a multiple of 16 elements."""
        if self._is_aligned(tiling):
            return jnp.int32(0)
        return ((extent.row * self.flags.x.shape[-1]) & (_HALF - 1)).astype(jnp.int32)

    def prefetch(self, block: Block, tiling: Tiling, buffers: Sequence[Pointer]) -> None:
        """Starts to bring the block's elements into the L2 cache."""
        first, count = self._elements(tiling, tiling.extent(block))
        block.prefetch(buffers[0] + first, count, tiling.tile)

    def _elements(self, tiling: Tiling, extent: BlockExtent) -> tuple[Array, Array]:
        """The index of the block's first element in the buffer, and the number of its elements."""
        length, skipped = self.flags.x.shape[-1], to_int64(extent.tile) * tiling.tile
        count = clamp_to_int32(to_int64(extent.rows) * length - skipped, tiling.tile)
        return extent.row * length + skipped, count

    def load_words(
        self,
        block: Block,
        tiling: Tiling,
        extent: BlockExtent,
        buffers: Sequence[Pointer],
        shared: Mapping[str, Pointer],
    ) -> list[Array]:
        """Returns the block's words at `tiling.positions`. Costs one barrier.

        A row may start anywhere. So the block packs the aligned vectors that cover its elements
        into a string of bits in shared memory, and each thread then extracts its words from it.
        """
        length, (first, count) = self.flags.x.shape[-1], self._elements(tiling, extent)
        aligned, skew = self._is_aligned(tiling), self._skew(tiling, extent)
        most_flags = min(tiling.tile, tiling.rows_per_block * length)
        halves = ceil_div(most_flags, _HALF) + (0 if aligned else 1)
        (x, *scalars), bits = buffers, shared["bits"]
        test = self._test(scalars, extent)
        start = first - to_int64(skew)
        _pack_halves(block, x, start, skew + count, halves, test, bits, self.tuning)
        barrier()

        words = []
        for position in tiling.positions(block):
            start = position * WORD
            end = count
            if tiling.groups_rows:
                row, column = divide(position, tiling.row_words)
                start, end = row * length + column * WORD, (row + 1) * length
            width = select(position < extent.words, jnp.minimum(end - start, WORD), 0)
            whole_halves = aligned and not (tiling.groups_rows and length % _HALF)
            words.append(_cut_word(bits, skew + start, width, whole_halves))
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


class StagingReader(FlagReader):
    """Tests a tile of a long row, and keeps its elements in shared memory, to be moved later."""

    def shared(self, tiling: Tiling) -> Shared:
        as_integers = f"int{8 * self.flags.x.dtype.itemsize}"
        return {"bits": (tiling.tile_words, jnp.uint32), "staged": (tiling.tile, as_integers)}

    def load_words(
        self,
        block: Block,
        tiling: Tiling,
        extent: BlockExtent,
        buffers: Sequence[Pointer],
        shared: Mapping[str, Pointer],
    ) -> list[Array]:
        """A warp loads 32 adjacent elements, so its ballot is their word. Costs one barrier."""
        (x, *scalars), (first, count) = buffers, self._elements(tiling, extent)
        test = self._test(scalars, extent)
        assert test is not None
        offsets = range(0, self.tuning.staged_loads_in_flight * block.threads, block.threads)

        def load_some(number: Array, _: None) -> None:
            position = number * offsets.stop + block.thread
            source, left = x + first + position, count - position
            staged, bits = shared["staged"] + position, shared["bits"] + (position >> log2(WORD))
            elements = [(source + offset).load(0, offset < left) for offset in offsets]
            for offset, element in zip(offsets, elements, strict=True):
                staged.store(offset, element)
                bits.store(offset // WORD, ballot(test(element)), block.lane == 0)

        rolled_loop(tiling.tile // offsets.stop, load_some, None)
        barrier()
        words = []
        for position in tiling.positions(block):
            width = jnp.minimum(count - position * WORD, WORD)
            words.append(_low_bits(shared["bits"].load(position, width > 0), width))
        return words


def _pack_halves(
    block: Block,
    x: Pointer,
    first: Array,
    count: Array,
    halves: int,
    test: Callable[[Array], Array] | None,
    bits: Pointer,
    tuning: GpuTuning,
) -> None:
    """Packs the `count` flags from index `first` on into at most `halves` uint16s of `bits`."""
    size, itemsize = math.prod(x.ref.shape), x.dtype.itemsize
    whole = size - size % _HALF
    # Vector loads must stop before the buffer's last `size % 16` elements. `ragged` is where those
    # elements start, relative to `first`. The clamp only makes a distant offset fit in int32.
    ragged = clamp_to_int32(whole - first, 2 * halves * _HALF)
    loadable = jnp.minimum(count, ragged)
    rounds = ceil_div(halves * itemsize, block.threads)
    iterations = ceil_div(rounds, tuning.most_vectors_in_flight)
    at_once, per_vector = ceil_div(rounds, iterations), VECTOR_BYTES // itemsize
    place = block.thread & (itemsize - 1)  # this lane's index among the lanes that pack one uint16

    def pack_vectors(number: Array, _: None) -> None:
        indices = [block.thread + (number * at_once + k) * block.threads for k in range(at_once)]
        wanted = [(index >> log2(itemsize)) * _HALF < loadable for index in indices]
        # Issue all loads before using any, so that they are in flight together.
        pairs = list(zip(indices, wanted, strict=True))
        vectors = [(x + first).load_vector(index * per_vector, where) for index, where in pairs]
        for (index, where), vector in zip(pairs, vectors, strict=True):
            half = _pack_bytes(vector) if test is None else _pack_tested(vector, itemsize, test)
            half <<= (place * per_vector).astype(jnp.uint32)
            for level in range(log2(itemsize)):
                half |= shuffle("up", half, 1 << level)
            bits.store(index >> log2(itemsize), half, where & (place == itemsize - 1))

    rolled_loop(iterations, pack_vectors, None)
    if whole < size:  # The last few elements load one by one, as a vector would overrun the buffer.
        mine = (block.thread < size - whole) & (ragged < count)
        element = (x + whole).load(block.thread, mine)
        tail = ballot(element != 0 if test is None else test(element))
        bits.store(ragged >> log2(_HALF), tail, mine & (block.thread == 0))


def _pack_tested(vector: list[Array], itemsize: int, test: Callable[[Array], Array]) -> Array:
    """Tests each element of a 16-byte vector, and packs the results into one bit each."""
    if itemsize == 8:
        elements = [from_limbs(vector[:2]), from_limbs(vector[2:])]
    else:
        width = 8 * itemsize
        elements = [(x >> k) & (2**width - 1) for x in vector for k in range(0, 32, width)]
    flags = (select(test(x), jnp.uint32(1 << k), jnp.uint32(0)) for k, x in enumerate(elements))
    return functools.reduce(jnp.bitwise_or, flags)


def _pack_bytes(vector: list[Array]) -> Array:
    """One bit for each of 16 bytes, set if the byte is not 0."""
    low, top = jnp.uint32(0x7F7F7F7F), jnp.uint32(0x80808080)
    # Adding 0x7F carries into a byte's top bit unless its other bits are all 0.
    a, b, c, d = ((((limb & low) + low) | limb) & top for limb in vector)
    # The multiplication moves bits 3, 11, 19, 27, 7, 15, 23, 31, in that order, to the top byte.
    gather = lambda first, second: (((first >> 4) | second) * 0x00204081) >> 24
    return gather(a, b) | (gather(c, d) << 8)


def _cut_word(bits: Pointer, start: Array, width: Array, whole_halves: bool) -> Array:
    """Up to 32 bits from bit `start` on, which is a multiple of 16 if `whole_halves`."""
    index, shift = start >> log2(_HALF), start & (_HALF - 1)

    def half(k: int) -> Array:
        return bits.load(index + k, (width > 0) & (_HALF * k < shift + width)).astype(jnp.uint32)

    word = half(0) | (half(1) << _HALF)
    if not whole_halves:
        shift_by = shift.astype(jnp.uint32)
        # Shift `half(2)` left in two steps, since one shift by a full 32 bits is undefined.
        word = (word >> shift_by) | ((half(2) << _HALF) << (_HALF - shift_by))
    return _low_bits(word, width)


def _low_bits(word: Array, width: Array) -> Array:
    """Clears all but the lowest `width` bits. It keeps one, so a word of no width must be 0."""
    spare = (WORD - jnp.maximum(width, 1)).astype(jnp.uint32)
    return (word << spare) >> spare
