"""Packed keys in memory and in registers, and their conversion from and to a call's arrays.

A packed key has one or two *limbs*. Those lie in arrays of their own, and compare in order.
"""

import dataclasses
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.kernel import Task, processor
from jaxcompact._backends.simd.lang import Buffer, Int, IntLike, Vector

Packed = list[Vector]  # packed keys in registers: a vector for each limb

_SCRATCH_BYTES = 1 << 18  # A thread sorts up to this much in scratch: half of a small L2 cache.
# The golden ratio's fractional part, in 16 bits. Its multiples, modulo 1, are spread evenly.
_GOLDEN_RATIO = 40503


class PackedType(NamedTuple):
    dtype: np.dtype  # of a limb
    limbs: Annotated[int, (1, 2)] = 1

    @property
    def bytes(self) -> int:
        return self.dtype.itemsize * self.limbs

    @property
    def most_in_scratch(self) -> int:
        """The most packed keys that a kernel sorts in its scratch memory."""
        return _SCRATCH_BYTES // self.bytes

    @property
    def lanes(self) -> int:
        return processor().register_bytes // self.dtype.itemsize


@dataclasses.dataclass(eq=False)
class PackedArray:
    """Points at packed keys. As with a `Buffer`, `keys[i:]` points at key i."""

    kind: PackedType
    memory: Buffer
    limb_stride: IntLike  # the elements from a key's first limb to its second

    @classmethod
    def on_stack(cls, kind: PackedType, count: int) -> "PackedArray":
        return cls(kind, lang.on_stack(count * kind.limbs, kind.dtype), count)

    def __getitem__(self, start: slice) -> "PackedArray":
        return PackedArray(self.kind, self.limbs[0][start], self.limb_stride)

    @property
    def limbs(self) -> list[Buffer]:
        first = self.memory.view(self.kind.dtype)
        return [
            first[limb * self.limb_stride :] if limb else first for limb in range(self.kind.limbs)
        ]

    def load(self, index: IntLike, lanes: int | None = None, mask: Vector | None = None) -> Packed:
        """A whole register by default. A lane whose `mask` is false holds the greatest key."""
        greatest = np.iinfo(self.kind.dtype).max
        return [x.load(index, lanes or self.kind.lanes, mask, greatest) for x in self.limbs]

    def store(self, index: IntLike, keys: Packed, mask: Vector | None = None) -> None:
        for buffer, limb in zip(self.limbs, keys, strict=True):
            buffer.store(index, limb, mask)

    def copy_from(self, source: "PackedArray", count: IntLike) -> None:
        for target, limb in zip(self.limbs, source.limbs, strict=True):
            target.copy_from(limb, count)


def is_less(a: Packed, b: Packed) -> Vector:
    less = a[0] < b[0]
    return less | ((a[0] == b[0]) & is_less(a[1:], b[1:])) if a[1:] else less


class SortType(NamedTuple):
    """What a sort reads and writes."""

    key_dtype: np.dtype
    index_dtype: np.dtype | None  # None if no indices are wanted
    stores_keys: bool
    is_top_k: bool = False  # whether the largest keys come first, and floats order by their bits

    @property
    def key_bits(self) -> np.dtype:
        return np.dtype(f"int{8 * self.key_dtype.itemsize}")

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.key_dtype, jnp.floating))

    @property
    def packed(self) -> PackedType:
        """A key of up to 32 bits and its index are the two halves of one limb."""
        if self.index_dtype is None:
            return PackedType(np.promote_types(self.key_bits, np.int32))
        return PackedType(np.dtype(np.int64), 2 if self.key_dtype.itemsize == 8 else 1)

    @property
    def alters_keys(self) -> bool:
        """Packing gives all zeros one form, and all NaNs, so a sort's keys may need restoring."""
        return self.stores_keys and self.is_float and not self.is_top_k

    def of_keys_alone(self) -> "SortType":
        """For a kernel that packs no indices, so that all sorts of one dtype share its build."""
        return self._replace(index_dtype=None, stores_keys=True)


class SortRecord(lang.Record):
    """The first record of every kernel that sorts. A kernel ignores buffers that it doesn't use."""

    rows: Int
    length: Int
    kept: Int  # how many of a row's first keys are wanted, once it is sorted
    chunks: Int  # how many chunks each row is cut into, for the threads
    least_nonzero: Int  # Floats whose magnitude, as bits, is below this sort as 0: it flushes them.
    keys: Buffer
    sorted_keys: Buffer
    indices: Buffer
    altered: Buffer  # for each chunk, whether it has a zero or a NaN that must be restored
    spare: Buffer  # room for packed keys that don't fit the scratch memory
    spare_limb_stride: Int


class KeyPacker:
    """Turns a call's keys into packed ones, and those into its results."""

    def __init__(self, kind: SortType, task: Task) -> None:
        self.kind, self.record, self._task = kind, task.read(SortRecord), task
        self.keys = self.record.keys.view(kind.key_bits)

    def chunk_start(self, chunk: Int) -> Int:
        return chunk * self.record.length // self.record.chunks

    def locate_chunk(self, item: Int) -> tuple[Int, Int, Int]:
        """For a work item that is a chunk: its row, and where in the row it starts and stops."""
        row, chunk = item // self.record.chunks, item % self.record.chunks
        return row, self.chunk_start(chunk), self.chunk_start(chunk + 1)

    def room_to_sort(self, first: Int, count: Int) -> PackedArray:
        """Scratch memory if the keys fit, since that stays cached and takes no fresh pages."""
        kind = self.kind.packed
        large = PackedArray(kind, self.record.spare, self.record.spare_limb_stride)
        fits = count <= kind.most_in_scratch
        scratch = self._task.scratch(kind.most_in_scratch * kind.limbs, kind.dtype)
        limb_stride = lang.select(fits, kind.most_in_scratch, large.limb_stride)
        return PackedArray(kind, scratch.if_else(fits, large[first:].memory), limb_stride)

    def pack_range(self, to: PackedArray, row: Int, start: Int, count: Int) -> Int:
        """Returns 1 if some key can't be recovered from its packed form, and else 0."""
        lanes, keys = to.kind.lanes, self.keys[row * self.record.length + start :]
        lost = lang.VectorVariable(Vector.full(0, self.kind.key_bits, lanes))

        def pack(k: Int, mask: Vector | None) -> None:
            to.store(k, self.pack(loaded := keys.load(k, lanes, mask), start + k), mask)
            lost.set(lost | self.lost_bits(loaded))

        lang.for_each_vector(count, to.kind.dtype, lanes, pack)
        return lang.as_int(lost.any())

    def draw_sample(self, to: PackedArray, row: Int, start: Int, length: Int, size: Int) -> None:
        """Packs one key from each of `size` equal ranges, at places that follow no short period."""
        keys = self.keys[row * self.record.length :]
        stride = (length << 16) // size  # in fixed point, with 16 bits of fraction
        with lang.for_(0, size) as k:
            jitter = lang.low_bits(k * _GOLDEN_RATIO, 16) * stride >> 16
            index = start + ((k * stride + jitter) >> 16)
            to.store(k, self.pack(keys.load(index, lanes=1), index))

    def ordered_at(self, keys: PackedArray, index: Int) -> Int:
        """What `ordered` gave for the key that has been packed at `index`."""
        shares_a_limb = self.kind.index_dtype is not None and keys.kind.limbs == 1
        return keys.limbs[0][index] >> (32 if shares_a_limb else 0)

    def unpack_range(self, source: PackedArray, first: Int, count: Int) -> None:
        unpack = lambda k, mask: self.store_results(first + k, source.load(k, mask=mask), mask)
        lang.for_each_vector(count, source.kind.dtype, source.kind.lanes, unpack)

    def pack(self, keys: Vector, first_index: IntLike) -> Packed:
        ordered = self.ordered(keys).astype(self.kind.packed.dtype)
        if self.kind.index_dtype is None:
            return [ordered]
        indices = Vector.iota(np.int64, keys.lanes) + first_index
        if self.kind.packed.limbs == 1:
            return [ordered << 32 | indices]
        return [ordered, indices]

    def store_results(self, index: Int, packed: Packed, mask: Vector | None) -> None:
        kind, keys, indices = self.kind, packed[0], packed[-1]
        if kind.index_dtype is not None:
            if kind.packed.limbs == 1:
                keys, indices = keys >> 32, indices & 0xFFFFFFFF
            indices = indices.astype(kind.index_dtype)
            self.record.indices.view(kind.index_dtype).store(index, indices, mask)
        if kind.stores_keys:
            keys = self._key_of(keys.astype(kind.key_bits))
            self.record.sorted_keys.view(kind.key_bits).store(index, keys, mask)

    def lost_bits(self, keys: Vector) -> Vector:
        return keys ^ (self._key_of(self.ordered(keys)) if self.kind.alters_keys else keys)

    def ordered(self, keys: Vector) -> Vector:
        """Signed integers in the wanted order. A sort takes all zeros as equal, and all NaNs."""
        limits = np.iinfo(self.kind.key_bits)
        if self.kind.is_top_k or not self.kind.is_float:
            ascending = self._flipped(keys)
            return ~ascending if self.kind.is_top_k else ascending
        size = keys & limits.max
        signed = (size < self.record.least_nonzero).where(0, (keys < 0).where(-size, size))
        return (size > self.bits_of(np.inf)).where(self.bits_of(np.nan), signed)

    def bits_of(self, number: Any) -> int:
        return int(np.asarray(number, self.kind.key_dtype).view(self.kind.key_bits))

    def _key_of(self, ordered: Vector) -> Vector:
        if self.kind.is_top_k or not self.kind.is_float:
            return self._flipped(~ordered if self.kind.is_top_k else ordered)
        return (ordered < 0).where(-ordered | np.iinfo(self.kind.key_bits).min, ordered)

    def _flipped(self, bits: Vector) -> Vector:
        """Turns the keys' bits into two's complement order, and back."""
        if self.kind.is_float:
            return lang.flipped_if_negative(bits)
        return bits ^ np.iinfo(self.kind.key_bits).min if self.kind.key_dtype.kind == "u" else bits
