"""The vector kernels' thresholds.

A threshold between two paths is set by racing them, and stays only if it gains 20% on some call.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class SimdTuning:
    # LLVM's name of the processor to compile for, such as "haswell". The default is the host.
    cpu: str | None = None

    # Leave a compaction of up to this many elements to XLA, which can fuse it with a caller's loop.
    few_elements: int = 768
    # In comparing a call with `few_elements`, this many flags count as one element, since XLA
    # searches flags that much faster than it moves elements.
    flags_per_searched_element: int = 16
    # Leave rows of up to this many flags to XLA's single fusion, which needs no setup for each row.
    tiny_row: int = 7
    # If XLA gathers the values anyway, let it also find the hits in rows of up to this many flags.
    short_gathered_row: int = 128
    # If a batch shares a mask of up to this many flags, search it once and use XLA's gather.
    few_shared_flags: int = 32
    # If a batch shares a mask with at least this many flags per output slot, use XLA's gather.
    shared_flags_per_slot: int = 16
    # If XLA would have to store a scatter's values just for the kernel, use the kernel only on
    # elements of up to this many bytes. XLA gathers wider ones.
    widest_stored_bytes: int = 32
    # Leave an expand to XLA if the kernel would make it store more bytes of values than this.
    most_computed_bytes: int = 10**6
    # Leave an expand of elements over this many bytes to XLA, which can fuse it into its consumer.
    widest_expanded_bytes: int = 32
    # The fewest flags per row for which the one-pass scatter and the coordinates kernel are used.
    shortest_long_row: int = 512

    # Leave a scan or a reduction of up to this many elements to XLA, whose loop starts sooner.
    few_scanned_elements: int = 8192
    # Leave a scan along an axis of up to this length to XLA, which fuses it with its neighbours.
    tiny_axis: int = 3
    # Leave a scan of one leaf to XLA up to half this axis length, or up to all of it if the axis is
    # the last one and the scan is large enough for threads.
    short_axis: int = 16
    # Leave an outer-axis scan of a cheap operator to XLA if its adjacent slices fill less than this
    # share of a vector. Half of it is enough if the operator rounds, as XLA's loop then widens it.
    least_filled_lanes: float = 1
    # Leave an outer-axis scan with a cheap operator to XLA's loop, which vectorises it too, if it
    # is too small for threads and has at least this many adjacent slices.
    least_streamed_slices: int = 64
    # Leave a scan to XLA if it has fewer than `many_slices` slices, and more than `most_only_read`
    # scalars per element that are read but not carried, such as the matrix in A @ h + b. The kernel
    # would spend too long transposing those scalars into its lanes.
    most_only_read: int = 8
    many_slices: int = 128
    # Leave a scan to XLA if, for any pair (n, m), it carries over n scalars and has under m slices.
    # The kernel would cut such a scan into chunks, and so compute each matrix product twice.
    slices_for_carried: tuple[tuple[int, int], ...] = ((12, 16), (16, 128))
    # Leave a single-threaded scan to XLA's loop, which is as fast, if it has at least this many
    # slices but too few to fill half a vector.
    overlapped_slices: int = 3
    # If a scan has at least `least_threaded_scalars` scalars, but its slices don't fill a vector,
    # cut it into up to `most_chunks` chunks for the threads to share.
    least_threaded_scalars: int = 1 << 19
    most_chunks: int = 128
    # Leave a backward pass of up to this many elements to XLA. It takes several loops and fusions
    # there, so the kernel pays sooner than for a scan.
    few_backward_elements: int = 1024
    # Run the backward pass of a cheap operator in the kernel only along an axis of at least this
    # length, if its slices lie side by side. XLA's loop is faster along a shorter one.
    least_backward_length: int = 16
    # The same for a recurrence or a product, whose scans in reverse have few steps around them.
    least_backward_product: int = 256

    # `RowScanKernel` applies the operator five times per element. Use it only for operators of up
    # to `most_steps_in_vectors` steps, on rows of at least `least_vector_row` elements.
    most_steps_in_vectors: int = 7
    least_vector_row: int = 17
    # The bytes in each chunk when the threads of a `RowScanKernel` share one row. A chunk is read
    # twice, so it should fit a small L2 cache.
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

    # Leave a sort of up to this many keys to XLA.
    few_sorted_keys: int = 256
    # From this many groups on, `group_by` sorts by comparison, since a counting sort's counters
    # would keep missing the cache.
    least_sorted_groups: int = 1 << 16
    # The bytes that a long row's sample sort aims for in each bucket. Its chunks are twice as big.
    bucket_bytes: int = 1 << 17
    # The most buckets in a sample sort. With more, each chunk's share of a bucket would be too
    # short to copy quickly.
    most_buckets: int = 256
    # In a batch of at least `many_rows` rows, one thread sorts a whole row of up to this many
    # bytes, which fits an L2 cache. A longer row is split among threads by a sample sort.
    longest_whole_row_bytes: int = 1 << 20
    # For sizing tasks: sorting one byte costs about as much as moving this many bytes.
    sorted_byte_cost: int = 16

    # Look for sorted or countable keys only in rows of at least this length.
    least_surveyed_row: int = 1 << 14
    # Use a counting sort if a row has at least this many keys for each value in their range.
    keys_per_digit: int = 4
    # For sizing tasks: a counting sort's pass over one key costs as much as moving this many bytes.
    counted_key_cost: int = 32

    # A top-k filters a row of at least `least_filtered_row` keys, if it has `keys_per_filtered_key`
    # for each that is selected. Otherwise it sorts the row, and skips the ranges that it drops.
    least_filtered_row: int = 512
    keys_per_filtered_key: int = 4
    # Threads share the filtering of a row in chunks of at least `least_chunk_bytes`, with at least
    # `chunk_keys_per_selected_key` keys for each that is selected.
    least_chunk_bytes: int = 1 << 20
    chunk_keys_per_selected_key: int = 256

    # With at least this many rows, whole rows keep all threads busy, so no row need be split.
    many_rows: int = 16
    # The bytes that one task moves. That takes some 20 µs, so the threads finish close together.
    task_bytes: int = 1 << 19
    # A launch that moves fewer bytes than this runs on one thread, as waking others costs more.
    least_shared_bytes: int = 3 << 20
    # Setting up a row costs about as much as moving this many bytes.
    row_cost_bytes: int = 64
    # Ask for huge pages for a result of at least this many bytes, as NumPy does. glibc often gives
    # such memory back to the system between calls, and huge pages then take fewer page faults.
    least_huge_page_bytes: int = 4 << 20
