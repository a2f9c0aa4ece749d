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
    # The slots that a compaction's thread fetches before it stores any, so that the loads overlap.
    # On an H100, 8 beats 4 by up to 10% for values, and loses by as much for short rows' indices.
    index_slots_in_flight: int = 4
    value_slots_in_flight: int = 8
    short_rows_in_vectors: bool = True  # whether short rows store their indices in 16-byte vectors
    # The most columns that one kernel moves, as a kernel's parameters must fit in 4 KiB.
    columns_per_launch: int = 16
    # The most columns that one loop over the slots moves, since each column ties up registers.
    columns_per_sweep: int = 2
    # The most output slots that one block of a scatter writes.
    slots_per_block: int = 16384
    # The flags per block in a compaction with look-back. Other algorithms have their own tile size.
    lookback_tile: int = 8192
    # The flags per block when a compaction with look-back moves the array that it tests. The block
    # keeps those elements in shared memory. With 0 it doesn't, and reads the array twice.
    lookback_staged_tile: int = 4096
    # The longest that a warp sleeps between polls while look-back waits for an earlier tile's
    # total. The value is a guess that has not been benchmarked. With 0, a warp never sleeps.
    longest_pause_ns: int = 256
    # In a mask row of up to this many tiles, each block sums the earlier tiles' hit counts itself
    # (at most 8 loads per thread), which saves launching a scan of the counts.
    most_tiles_to_sum: int = 1024
    # The most 16-byte loads that a thread has in flight while it reads flags.
    most_vectors_in_flight: int = 5

    # The 32-bit registers per thread that hold elements, when a warp or a thread scans a slice.
    scan_registers_per_thread: int = 8
    # The 32-bit registers per thread that hold elements, when a whole block scans a tile.
    scan_registers_per_run: int = 16
    scan_tile_threads: int = 256
    # A row of up to this many tiles is scanned in one pass, by one block with more threads.
    scan_tiles_in_one_block: int = 2
    # With at least this many adjacent slices, a scan gives each slice its own thread, since the
    # threads' reads then fill 32-byte memory sectors.
    scan_least_columns: int = 8
    # The least and the greatest length of a tile, in a scan that gives each tile one thread.
    scan_serial_tiles: tuple[int, int] = (64, 1024)
    # The thread count that a scan with one thread per tile aims for. An H100 runs 270,336 at once.
    scan_threads_wanted: int = 1 << 18
    # The threads per block in a scan with look-back along an outer axis. Each block scans a panel:
    # one tile of several adjacent slices.
    scan_panel_threads: int = 512
    # The registers per thread for a panel's elements. At 16, some shapes fit only one block per SM.
    scan_panel_registers: int = 12
    # The radix of a panel's look-back tree. It is small, as one lane reads all siblings in turn.
    scan_panel_radix: int = 4

    # The counting sort refuses more groups than this. Every 32 groups cost one more register per
    # lane, and one more shuffle per key.
    most_groups: int = 256
    # A counting sort's threads per block, and keys per thread. Their product is a tile of 4,096
    # keys, so that with 64 groups a block stores an average of 256 contiguous bytes per group.
    group_threads: int = 256
    group_keys_per_thread: int = 16
    # Pairs of (groups, keys): with up to that many groups, a counting sort's thread has enough
    # registers to process that many keys at once.
    group_keys_at_once: tuple[tuple[int, int], ...] = ((7, 4), (127, 2), (most_groups, 1))
    # The counting sort refuses more rows than this if they are shorter than `group_threads`. Each
    # row would leave its block partly idle, and an H100 runs only about this many blocks at once.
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
