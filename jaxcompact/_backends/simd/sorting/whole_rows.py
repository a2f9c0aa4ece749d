"""The kernel that sorts one row after another, for rows that no two threads share."""

import dataclasses
from typing import Annotated

import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.kernel import Kernel, Task
from jaxcompact._backends.simd.sorting import quicksort
from jaxcompact._backends.simd.sorting.network import by_network
from jaxcompact._backends.simd.sorting.packed_keys import KeyPacker, SortType

SHORT_ROW_LANES = 2, 4, 8, 16, 32  # A row of up to so many keys is sorted in one vector.


@dataclasses.dataclass(frozen=True)
class SortRowsKernel(Kernel):
    """A work item is a row."""

    kind: SortType
    row_lanes: Annotated[int, SHORT_ROW_LANES] | None = None

    def emit(self, task: Task) -> None:
        packer = KeyPacker(self.kind, task)
        length, altered = packer.record.length, packer.record.altered
        with lang.for_(task.start, task.stop) as row:
            if self.row_lanes:  # In memory, a load would have to wait for a masked store.
                mask = lang.first_lanes(length, self.kind.key_bits, self.row_lanes)
                keys = packer.keys.load(row * length, self.row_lanes, mask)
                greatest = np.iinfo(self.kind.packed.dtype).max
                packed = [mask.where(limb, greatest) for limb in packer.pack(keys, 0)]
                packer.store_results(row * length, by_network([packed])[0], mask)
                altered[row] = lang.as_int(packer.lost_bits(keys).any())
            else:
                room = packer.room_to_sort(row * length, length)
                altered[row] = packer.pack_range(room, row, lang.as_int(0), length)
                quicksort.sort(room, length)
                packer.unpack_range(room, row * length, length)
