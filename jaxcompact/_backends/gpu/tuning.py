"""The sizes that the hardware fixes, and the tunable parameters of the GPU kernels."""

import dataclasses

import numpy as np

WARP = 32  # threads
WARPGROUP = 128  # Mosaic GPU makes blocks of whole groups of this many threads.
VECTOR_BYTES = 16  # the widest load of one thread
VECTOR_LENGTH = VECTOR_BYTES // 4  # the 32-bit values in a 16-byte vector
ALIGNMENT = 256  # Mosaic GPU checks at launch that each buffer's address is a multiple of this.


def registers_for(dtype: np.dtype) -> int:
    """A register holds 4 bytes, and a narrower value has one to itself."""
    return max(1, dtype.itemsize // 4)


@dataclasses.dataclass(frozen=True)
class GpuTuning:
    # The slots that a thread fetches before it stores any, so that their loads overlap. On an H100,
    # 8 rather than 4 moves values up to 10% faster, but short rows' indices up to 10% slower.
    index_slots_in_flight: int = 4
    value_slots_in_flight: int = 8
    short_rows_in_vectors: bool = True  # whether short rows store their indices in 16-byte vectors
    # The most columns that one kernel moves, as a kernel's parameters must fit in 4 KiB.
    columns_per_launch: int = 16
    # The most columns per loop over the slots. Each keeps its pointers and fill value in registers.
    columns_per_sweep: int = 2
    # The most output slots that one block writes.
    slots_per_block: int = 16384
    # The flags per block in a compaction with look-back. Other algorithms have their own tile size.
    lookback_tile: int = 8192
    # The flags per block in a compaction with look-back that both tests and moves an array, and
    # keeps it in shared memory in between. 0 turns that off, so the array is read twice.
    lookback_staged_tile: int = 4096
    # The longest that a warp sleeps between polls while look-back waits for an earlier tile's
    # total. The value is a guess that has not been benchmarked. With 0, a warp never sleeps.
    longest_pause_ns: int = 256
    # In a mask row of up to this many tiles, each block sums the earlier tiles' hit counts itself
    # (at most 8 loads per thread), which saves launching a scan of the counts.
    most_tiles_to_sum: int = 1024
    # The most 16-byte loads that a thread has in flight while it reads flags.
    most_vectors_in_flight: int = 5

    # The 32-bit registers that each thread of a scan fills with elements at once.
    scan_registers_per_thread: int = 8
    # The registers that a thread fills with its consecutive elements when a block scans a tile.
    scan_registers_per_run: int = 16
    scan_tile_threads: int = 256
    # A row of up to this many tiles is scanned in one pass, by one block with more threads.
    scan_tiles_in_one_block: int = 2
    # From this many adjacent slices on, each gets a thread, as reads then fill 32-byte sectors.
    scan_least_columns: int = 8
    # The (least, most) tile length when one thread scans each tile. Shorter means more threads.
    scan_serial_tiles: tuple[int, int] = (64, 1024)
    # The thread count that a scan with one thread per tile aims for. An H100 runs 270,336 at once.
    scan_threads_wanted: int = 1 << 18
    # The threads per block in a scan with look-back along an outer axis. Each block scans a panel:
    # one tile of several adjacent slices.
    scan_panel_threads: int = 512
    # A thread's registers for a panel's elements. With 16, some shapes fit only one block per SM.
    scan_panel_registers: int = 12
    # The children per node of a panel's look-back tree: few, since a lane reads them one by one.
    scan_panel_radix: int = 4

    # The most groups in a counting sort. Every 32 cost a lane one register and a key one shuffle.
    most_groups: int = 256
    # A counting sort's threads per block, and keys per thread. Their product is a tile of 4,096
    # keys, so that with 64 groups a block stores an average of 256 contiguous bytes per group.
    group_threads: int = 256
    group_keys_per_thread: int = 16
    # Pairs of (most groups, keys that a thread has enough registers to process at once).
    group_keys_at_once: tuple[tuple[int, int], ...] = ((7, 4), (127, 2), (most_groups, 1))
    # The most rows in a counting sort whose rows have fewer keys than a block has threads. Each row
    # takes a block, and this is about the number of blocks that an H100 runs at once.
    most_short_group_rows: int = 512

    def for_recurrences(self) -> "GpuTuning":
        """Halves the threads and doubles their runs, since each run's total has a costly exponent.

        A recurrence has two leaves, so its runs are then as long as those of `cumprod`.
        """
        return dataclasses.replace(
            self,
            scan_registers_per_thread=2 * self.scan_registers_per_thread,
            scan_registers_per_run=2 * self.scan_registers_per_run,
            scan_tile_threads=max(self.scan_tile_threads // 2, WARPGROUP),
        )
