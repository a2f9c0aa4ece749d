"""The sizes that the hardware fixes, and the tunable parameters of the GPU kernels."""

import dataclasses

import numpy as np

WARP = 32  # threads
WARPGROUP = 128  # Mosaic GPU makes blocks of whole groups of this many threads.
VECTOR_BYTES = 16  # the widest load of one thread
VECTOR_LENGTH = VECTOR_BYTES // 4  # the 32-bit values in a 16-byte vector
CACHE_LINE_BYTES = 128  # also the width of shared memory's 32 banks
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
    # keeps those elements in shared memory, where an H100's multiprocessor has room for 10 tiles.
    lookback_staged_tile: int = 4608
    # The elements of that tile that a thread loads, or stores, at once.
    staged_loads_in_flight: int = 18
    staged_stores_at_once: int = 9
    # The longest that a warp sleeps between polls while look-back waits for an earlier tile's
    # total. On an H100, 0 (never sleep) is as fast, and 1,024 is 2% slower.
    longest_pause_ns: int = 256
    # In a mask row of up to this many tiles, each block sums the earlier tiles' hit counts itself
    # (at most 8 loads per thread), which saves launching a scan of the counts.
    most_tiles_to_sum: int = 1024
    # The most 16-byte loads that a thread has in flight while it reads flags.
    most_vectors_in_flight: int = 5

    # The 32-bit registers per thread that hold elements, when a warp or a thread scans a slice.
    scan_registers_per_thread: int = 8
    # The 32-bit values that a thread of a scan copies to or from shared memory at once.
    scan_registers_in_flight: int = 32
    scan_tile_threads: int = 128
    # The most 32-bit values of a tile per thread. With 128 threads they take 30 KiB of shared
    # memory, so that an H100's multiprocessor holds seven blocks, and a T4's two.
    scan_values_per_thread: int = 60
    # A scan shortens its tiles to have this many blocks, which is about what an H100 runs at once.
    scan_blocks_wanted: int = 900
    # "auto" looks back only if an element has at most this many 32-bit values. With 9, an H100 took
    # 13% longer than in three passes.
    scan_most_lookback_values: int = 4
    scan_most_row_threads: int = 512  # the most threads of a block that scans a whole row
    # With at least this many adjacent slices, a scan gives each slice its own thread, since the
    # threads' reads then fill 32-byte memory sectors.
    scan_least_columns: int = 8
    # The least and the greatest length of a tile, in a scan that gives each tile one thread.
    scan_serial_tiles: tuple[int, int] = (64, 1024)
    # The thread count that a scan with one thread per tile aims for. An H100 runs 270,336 at once.
    scan_threads_wanted: int = 1 << 18
    # The most 32-bit values that a lane polls at once, in look-back along an outer axis.
    scan_polled_values: int = 3

    segment_threads: int = 256  # per block, in a reduction of segments
    segment_registers_in_flight: int = 32  # the 32-bit values of rows that a thread loads at once
    segment_values_per_thread: int = 31  # the most 32-bit values of a tile per thread

    # The counting sort refuses more groups than this. With more, a tile's keys of one group would
    # fill too few memory sectors, and its counts would rival the keys in size.
    most_groups: int = 256
    # A counting sort's threads per block, and keys per thread. Their product is a tile of 4,096
    # keys, so that with 64 groups a block stores an average of 256 contiguous bytes per group.
    group_threads: int = 256
    group_keys_per_thread: int = 16
    group_keys_at_once: int = 4  # the keys per thread in one iteration of a counting sort's loops
    # The counting sort refuses more rows than this if they are shorter than `group_threads`. Each
    # row would leave its block partly idle, and an H100 runs only about this many blocks at once.
    most_short_group_rows: int = 512

    def __post_init__(self) -> None:
        for at_once in self.staged_loads_in_flight, self.staged_stores_at_once:
            assert self.lookback_staged_tile % (at_once * WARPGROUP) == 0, "a part would be skipped"
