"""The sizes that the hardware fixes, and the tunable parameters of the GPU kernels."""

import dataclasses

import numpy as np

WARP = 32  # threads
WARPGROUP = 128  # Mosaic GPU makes blocks of whole groups of this many threads.
VECTOR_BYTES = 16  # the widest load of one thread
VECTOR_WORDS = VECTOR_BYTES // 4
ALIGNMENT = 256  # Mosaic GPU checks at launch that each buffer's address is a multiple of this.


def registers_for(dtype: np.dtype) -> int:
    """A register holds 4 bytes, and a narrower value has one to itself."""
    return max(1, dtype.itemsize // 4)


@dataclasses.dataclass(frozen=True)
class GpuTuning:
    # Slots that a thread prepares before it stores them, so that their loads overlap.
    # On an H100, 8 slots move values up to 10% faster, but short rows' indices up to 10% slower.
    index_slots_per_step: int = 4
    value_slots_per_step: int = 8
    short_rows_in_vectors: bool = True  # whether short rows store their indices in 16-byte vectors
    # Columns that one launch moves. The kernel's parameters must fit in 4 KiB.
    columns_per_launch: int = 16
    # Columns that one sweep over the slots moves. Each keeps its pointers and fill in registers.
    columns_per_sweep: int = 2
    # The most output slots that one block writes.
    slots_per_block: int = 16384
    # The flags in a block's tile under look-back. It need not match tile count's tile.
    lookback_tile: int = 8192
    # Its tile where it keeps the tested values in shared memory, and 0 to read them twice instead.
    lookback_staged_tile: int = 4096
    # The cap on look-back's polling backoff, which is an untimed guess. With 0, polls never pause.
    longest_pause_ns: int = 256
    # Up to this many tiles, a block sums earlier counts itself (8 loads a thread), saving a launch.
    most_tiles_to_sum: int = 1024
    # The 16-byte loads of flags that a thread has in flight.
    most_vectors_per_step: int = 5

    # Scans. The 32-bit registers of data that a thread holds at once.
    scan_registers_per_thread: int = 8
    # The same budget when a thread holds a run of consecutive items in a block's tile.
    scan_registers_per_run: int = 16
    scan_tile_threads: int = 256
    # A row of up to this many tiles is scanned in one pass, by one block with more threads.
    scan_tiles_in_one_block: int = 2
    # With this many slices side by side, a thread per slice reads whole 32-byte sectors.
    scan_least_columns: int = 8
    # Such slices are cut into tiles, within these lengths, until there are enough threads.
    scan_serial_tiles: tuple[int, int] = (64, 1024)
    scan_threads_wanted: int = 1 << 18  # An H100 has room for 270,336.
    # Look-back scans such slices in panels. A lane reads its nodes serially, so the radix is small.
    scan_panel_threads: int = 512
    scan_panel_registers: int = 12  # With 16, some shapes leave room for only one such block.
    scan_panel_radix: int = 4

    # Counting sorts. Each 32 groups cost a lane one register, and each key one more shuffle.
    most_groups: int = 256
    # These two make a tile 4,096 keys: with 64 groups, it stores runs of about 256 bytes.
    group_threads: int = 256
    group_keys_per_thread: int = 16
    # Pairs of (most groups, keys that a thread has enough registers to process at once).
    group_keys_per_step: tuple[tuple[int, int], ...] = ((7, 4), (127, 2), (most_groups, 1))
    most_short_group_rows: int = 512  # About as many blocks as an H100 runs at once.

    def for_recurrences(self) -> "GpuTuning":
        """The same tiles in half as many runs, since each run's total has a costly exponent.

        A recurrence has two leaves, so its runs are then as long as those of `cumprod`.
        """
        return dataclasses.replace(
            self,
            scan_registers_per_thread=2 * self.scan_registers_per_thread,
            scan_registers_per_run=2 * self.scan_registers_per_run,
            scan_tile_threads=max(self.scan_tile_threads // 2, WARPGROUP),
        )
