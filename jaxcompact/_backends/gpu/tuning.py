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
    # Slots that a thread prepares before it stores them, so that their loads overlap.
    # On an H100, 8 slots move values up to 10% faster, but short rows' indices up to 10% slower.
    index_slots_in_flight: int = 4
    value_slots_in_flight: int = 8
    short_rows_in_vectors: bool = True  # whether short rows store their indices in 16-byte vectors
    # Columns that one launch moves. The kernel's parameters must fit in 4 KiB.
    columns_per_launch: int = 16
    # Columns that one sweep over the slots moves. Each keeps its pointers and fill in registers.
    columns_per_sweep: int = 2
    # The most output slots that one block writes.
    slots_per_block: int = 16384
    # The flags in a block's tile under look-back. It need not match tile count's tile.
    lookback_tile: int = 8192
    # Look-back's tile when the tested values stay in shared memory. With 0, they are read twice.
    lookback_staged_tile: int = 4096
    # The cap on look-back's polling backoff, which is an untimed guess. With 0, polls never pause.
    longest_pause_ns: int = 256
    # Up to this many tiles, a block sums earlier counts itself (8 loads a thread), saving a launch.
    most_tiles_to_sum: int = 1024
    # The 16-byte loads of flags that a thread has in flight.
    most_vectors_in_flight: int = 5

    # Scans. The 32-bit registers of data that a thread holds at once.
    scan_registers_per_thread: int = 8
    # The registers of data when a thread scans a run of consecutive items in a block's tile.
    scan_registers_per_run: int = 16
    scan_tile_threads: int = 256
    # A row of up to this many tiles is scanned in one pass, by one block with more threads.
    scan_tiles_in_one_block: int = 2
    # With this many slices side by side, a thread per slice reads whole 32-byte sectors.
    scan_least_columns: int = 8
    # With a thread per slice, the (least, most) tile length. Shorter tiles give more threads.
    scan_serial_tiles: tuple[int, int] = (64, 1024)
    scan_threads_wanted: int = 1 << 18  # An H100 has room for 270,336.
    # Look-back on an outer axis gives each block a panel: one tile of several adjacent slices.
    scan_panel_threads: int = 512
    scan_panel_registers: int = 12  # With 16, some shapes fit only one block per SM.
    scan_panel_radix: int = 4  # small, since a lane reads its look-back tree's nodes serially

    # Counting sorts. Each 32 groups cost a lane one register, and each key one more shuffle.
    most_groups: int = 256
    # Threads times keys per thread is a tile of 4,096 keys, so 64 groups store 256 bytes each.
    group_threads: int = 256
    group_keys_per_thread: int = 16
    # Pairs of (most groups, keys that a thread has enough registers to process at once).
    group_keys_at_once: tuple[tuple[int, int], ...] = ((7, 4), (127, 2), (most_groups, 1))
    # The most rows that may each underfill a block: about the blocks that an H100 runs at once.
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
