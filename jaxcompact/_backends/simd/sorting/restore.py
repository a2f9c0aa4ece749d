"""The kernel that gives sorted zeros and NaNs their own bits back, which packing has lost."""

import dataclasses

import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.kernel import Kernel, Task
from jaxcompact._backends.simd.lang import Int, Variable
from jaxcompact._backends.simd.sorting.packed_keys import KeyPacker, SortType


@dataclasses.dataclass(frozen=True)
class SortRestoreKernel(Kernel):
    """A work item is a row. It copies the row's zeros and NaNs, in order, over the result's."""

    kind: SortType

    def emit(self, task: Task) -> None:
        packer = KeyPacker(self.kind, task)
        chunks = packer.record.chunks
        with lang.for_(task.start, task.stop) as row, lang.for_(0, chunks) as chunk:
            is_altered = packer.record.altered[row * chunks + chunk] != 0
            with lang.if_(is_altered):
                self._restore(packer, row)
                lang.break_()

    def _restore(self, packer: KeyPacker, row: Int) -> None:
        length, discarded = packer.record.length, lang.on_stack(1, self.kind.key_bits)
        result = packer.record.sorted_keys.view(self.kind.key_bits)[row * length :]

        def first_index_of(ordered: int) -> Variable:
            is_before = lambda k: (packer.ordered(result.load(k, lanes=1)) < ordered).any()
            return Variable(lang.binary_search(length, is_before))

        cursors = {ordered: first_index_of(ordered) for ordered in (0, packer.bits_of(np.nan))}
        with lang.for_(0, length) as index:
            key, target = packer.keys.load(row * length + index, lanes=1), discarded
            for ordered, cursor in cursors.items():
                matches = (packer.ordered(key) == ordered).any()
                target = result[cursor:].if_else(matches, target)
                cursor += lang.as_int(matches)
            target.store(0, key)
