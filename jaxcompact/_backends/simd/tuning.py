"""The vector kernels' thresholds.

A threshold between two paths is set by racing them, and stays only if it gains 20% on some call.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class SimdTuning:
    # LLVM's name of the processor to compile for, such as "haswell". The default is the host.
    cpu: str | None = None

    # Leave a compaction of up to so many elements to XLA, which can fuse it into a loop around it.
    few_elements: int = 768
    # In comparing a call with `few_elements`, this many flags count as one element, since XLA
    # searches flags that much faster than it moves elements.
    flags_per_searched_element: int = 16
    # Leave rows of up to so many flags to XLA's single fusion, which needs no setup for each row.
    tiny_row: int = 7
    # If XLA gathers the values anyway, let its fusion also search rows of up to so many flags.
    short_gathered_row: int = 128
    # If a batch shares a mask of up to so many flags, search it once and use XLA's gather.
    few_shared_flags: int = 32
    # If a batch shares a mask, use XLA's gather when its length over `size` is at least this.
    shared_flags_per_slot: int = 16
    # Store computed values for a kernel only if one flag selects up to so many bytes of them.
    widest_stored_bytes: int = 32
    # Store computed values for the expand kernel only if they have up to so many bytes in all.
    most_computed_bytes: int = 10**6
    # Leave an expand of elements wider than this to XLA, which can fuse it into its consumer.
    widest_expanded_bytes: int = 32
    # Use the one-pass scatter and the kernel for coordinates only on rows of so many flags or more.
    shortest_long_row: int = 512

    # Leave a scan or a reduction of up to so many elements to XLA, whose loop starts sooner.
    few_scanned_elements: int = 8192
    # Leave a scan along an axis of up to this length to XLA, which fuses it with its neighbours.
    tiny_axis: int = 3
    # Leave a scan of one leaf to XLA up to this axis length, or half of it if the axis isn't last.
    short_axis: int = 16
    # Leave a scan to XLA unless its adjacent slices fill this share of a vector's lanes.
    least_filled_lanes: float = 1
    # The numbers of adjacent slices (least, most) on which XLA's loop runs a cheap operator best.
    streamed_slices: tuple[int, int] = (64, 4096)
    # Leave a scan to XLA if it has fewer than `many_slices` slices, and more than `most_only_read`
    # scalars per element that are read but not carried, such as the matrix in A @ h + b. The kernel
    # would spend too long transposing those scalars into its lanes.
    most_only_read: int = 8
    many_slices: int = 128
    # For each pair (scalars, slices), leave a scan to XLA if it carries more scalars and has fewer
    # slices than that. The kernel would cut it into chunks, and compute each matrix product twice.
    slices_for_carried: tuple[tuple[int, int], ...] = ((12, 16), (16, 128))
    # Leave a scan that is too small for threads to XLA, whose loop is as fast, if it has at least
    # this many slices but they don't fill half a vector.
    overlapped_slices: int = 3
    # Cut a scan of `least_threaded_scalars` or more into `most_chunks` chunks for the threads to
    # share, if its slices fill fewer vectors than `least_vectors`.
    least_threaded_scalars: int = 1 << 19
    least_vectors: int = 2
    most_chunks: int = 128

    # Scan inside vectors, where the operator runs five times for each element, only if it has up
    # to `most_steps_in_vectors` steps and the rows have at least `least_vector_row` elements.
    most_steps_in_vectors: int = 7
    least_vector_row: int = 17
    # The bytes in each chunk when threads share one row of a scan whose operator never rounds. A
    # chunk is read twice, so it should fit a small L2 cache.
    scan_chunk_bytes: int = 1 << 17

    # The bytes in a tile of a segment reduction. A tile is read once for each vector of columns, so
    # it must fit a cache.
    segment_tile_bytes: int = 1 << 16
    # Leave a reduction with more columns than this to XLA, whose loop reads each row only once.
    most_segment_columns: int = 48
    # Leave a reduction to XLA's fusion if each member of its batch has under `few_segments`
    # segments, with a mean length of up to `tiny_segment`.
    few_segments: int = 128
    tiny_segment: int = 32

    # Leave a sort of up to so many keys to XLA.
    few_sorted_keys: int = 256
    # From this many groups on, `group_by` sorts by comparison, since a counting sort's counters
    # would keep missing the cache.
    least_sorted_groups: int = 1 << 16
    # The sample sort of a long row makes buckets of about so many bytes, and chunks of twice that.
    bucket_bytes: int = 1 << 17
    # The most buckets in a sample sort. With more, each chunk's share of a bucket would be too
    # short to copy quickly.
    most_buckets: int = 256
    # Given at least `many_rows` rows, one thread sorts a whole row of up to this many bytes, which
    # fits an L2 cache. A longer row gets the sample sort.
    longest_whole_row_bytes: int = 1 << 20
    # Sorting a byte costs about as much as moving this many.
    sorted_byte_cost: int = 16

    # So many rows keep the threads busy, even if no two tasks share a row.
    many_rows: int = 16
    # The bytes that one task reads and writes: some 20 µs, so the threads finish close together.
    task_bytes: int = 1 << 19
    # A launch that moves fewer bytes is one task, since waking a thread costs more than it saves.
    least_shared_bytes: int = 3 << 20
    # Setting up a row costs about as much as moving this many bytes.
    row_cost_bytes: int = 64
    # Ask for huge pages for a result of at least this many bytes. glibc maps fresh memory for such
    # a result in each call, and huge pages take fewer page faults.
    least_huge_page_bytes: int = 32 << 20
