"""The kernel that packs flags into words, and counts them tile by tile."""

import dataclasses

import numpy as np

from jaxcompact._backends.simd import lang
from jaxcompact._backends.simd.compaction.masks import FlagPacker, MaskRecord, words_of_row
from jaxcompact._backends.simd.kernel import Kernel, Task
from jaxcompact._backends.simd.lang import Buffer
from jaxcompact._compaction.tile_count import WORD
from jaxcompact._operators.program import Program


class TileCountRecord(lang.Record):
    counts: Buffer


@dataclasses.dataclass(frozen=True)
class TileCountKernel(Kernel):
    """A work item is a tile. It writes the tile's count, and its words in the `MaskRecord`."""

    count_dtype: np.dtype
    test: Program | None = None  # the predicate, unless the flags are a mask's bytes

    def emit(self, task: Task) -> None:
        test = task.read_constants(self.test) if self.test else None
        packer = FlagPacker(task, mask := task.read(MaskRecord), test)
        counts = task.read(TileCountRecord).counts.view(self.count_dtype)
        _count_rows_of_one_word(task, mask, packer, counts)
        with task.for_each_row(mask.row_tiles) as (row, start, stop):
            words, row_counts = words_of_row(mask, row), counts[row * mask.row_tiles :]
            with lang.for_(start, stop) as tile:
                last = lang.minimum((tile + 1) * mask.tile_words, mask.row_words)
                row_counts[tile] = packer.pack_range(row, tile * mask.tile_words, last, words)


def _count_rows_of_one_word(
    task: Task, mask: MaskRecord, packer: FlagPacker, counts: Buffer
) -> None:
    """Takes such rows off the task, as they need less setup. The last ones could read too far."""
    safe_stop = lang.minimum(task.stop, mask.rows - WORD // mask.row_flags)
    stop = lang.select(mask.row_flags <= WORD, lang.maximum(task.start, safe_stop), task.start)
    with lang.for_(task.start, stop) as row:
        bits = lang.low_bits(packer.pack(row, 0), mask.row_flags)
        mask.words.view(np.uint32)[row], counts[row] = bits, lang.popcount(bits)
    task.start = stop
