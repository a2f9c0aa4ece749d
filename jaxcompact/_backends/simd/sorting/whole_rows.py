"""The kernel that sorts one row after another, for rows that no two threads share."""

import dataclasses
from typing import Annotated

import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.kernel import Kernel, Task
from jaxcompact._backends.simd.sorting import quicksort
from jaxcompact._backends.simd.sorting.network import by_network
from jaxcompact._backends.simd.sorting.packed_keys import KeyPacker, SortType

SHORT_ROW_LANES = 2, 4, 8, 16, 32  # the vector lengths in which a short row is sorted whole


@dataclasses.dataclass(frozen=True)
class SortRowsKernel(Kernel):
    """A work item is a row."""

    kind: SortType
    row_lanes: Annotated[int, SHORT_ROW_LANES] | None = None

    def emit(self, task: Task) -> None:
        packer = KeyPacker(self.kind, task)
        length, kept, altered = packer.record.length, packer.record.kept, packer.record.altered
        with lang.for_(task.start, task.stop) as row:
            # Sort a short row in registers. Through memory, loads would stall on masked stores.
            if self.row_lanes:
                mask = lang.first_lanes(length, self.kind.key_bits, self.row_lanes)
                keys = packer.keys.load(row * length, self.row_lanes, mask)
                greatest = np.iinfo(self.kind.packed.dtype).max
                packed = [mask.where(limb, greatest) for limb in packer.pack(keys, 0)]
                is_kept = lang.first_lanes(kept, self.kind.key_bits, self.row_lanes)
                packer.store_results(row * kept, by_network([packed])[0], is_kept)
                altered[row] = lang.as_int(packer.lost_bits(keys).any())
            else:
                room = packer.room_to_sort(row * length, length)
                altered[row] = packer.pack_range(room, row, lang.as_int(0), length)
                quicksort.sort(room, length, 0, kept)
                packer.unpack_range(room, row * kept, kept)
