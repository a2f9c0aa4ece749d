"""The vector kernels' tuning parameters."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class SimdTuning:
    # LLVM's name of the processor to compile for, such as "haswell". The default is the host.
    cpu: str | None = None

    # Calls of up to this size stay with XLA, which can compile a loop around them to native code.
    few_elements: int = 768
    flags_per_searched_element: int = 16  # XLA's loop skips so many in the time that it moves one.
    # On rows of up to this many flags XLA's single fusion wins, as it needs no setup for a row.
    tiny_row: int = 7
    # Where XLA gathers the values, that fusion serves rows of up to this many flags.
    short_gathered_row: int = 128
    # On rows of up to this many flags that share a mask, the gather wins: it needs only one search.
    few_shared_flags: int = 32
    # So it does from this many shared flags per slot on, where searching is most of the work.
    shared_flags_per_slot: int = 16
    # XLA's gather moves wider rows as fast as a kernel, so storing computed ones first only costs.
    widest_stored_bytes: int = 32
    # XLA's expand computes its values as it goes. A kernel has them stored, up to this many bytes.
    most_computed_bytes: int = 10**6
    # XLA expands wider elements half as fast, but up to 3 times as fast where it fuses the result.
    widest_expanded_bytes: int = 32

    # Shorter rows are faster in the loops made for them, which need packed words and write no
    # coordinates.
    shortest_long_row: int = 512

    # A smaller scan stays with XLA, whose loop starts sooner.
    few_scanned_elements: int = 8192
    # Along an axis of up to this length XLA fuses a scan with the work around it.
    tiny_axis: int = 3
    # With one carried leaf, XLA's single fusion wins up to this length of a last axis, and up to
    # half of it on any other.
    short_axis: int = 16
    # Slices side by side must fill this share of a vector. Otherwise they are copied, and XLA wins.
    least_filled_lanes: float = 1
    # With the first of these side by side, XLA's loop runs a cheap operator as fast as memory
    # allows. Threads gain on it only from the second on.
    streamed_slices: tuple[int, int] = (64, 4096)
    # A matrix that is only read, as in A @ h + b, costs more to sort into lanes than to multiply,
    # and stretches would need its products. So with more such scalars, it takes many slices to win.
    most_only_read: int = 8
    many_slices: int = 128
    # Pairs of (carried scalars, the slices that it takes to win with more than those). A 4 x 4
    # product is too costly to compute twice, as stretches do, and a larger one spills registers.
    slices_for_carried: tuple[tuple[int, int], ...] = ((12, 16), (16, 128))
    # A shorter axis is never cut into stretches.
    least_cut_length: int = 512
    # XLA's loop overlaps this many slices. Unless threads share them, cutting them gains nothing.
    overlapped_slices: int = 3
    # From this many scalars on, a scan with few vectors of slices is cut so that threads share it.
    least_threaded_scalars: int = 1 << 19
    least_vectors: int = 2
    most_stretches: int = 128
    # A scan that moves less is in the L2 cache, where prefetching only costs instructions.
    least_prefetched_bytes: int = 2 << 20

    # Inside a vector an operator runs five times for each element. With more steps than this, or on
    # shorter rows, it is faster to give each lane a slice.
    most_steps_in_vectors: int = 7
    least_vector_row: int = 17
    # Threads share a long row in pieces of this size, which stay in a small L2 cache.
    scanned_piece_bytes: int = 1 << 17

    # A reduction reads a tile of rows once for each vector of columns, so it must stay in a cache.
    segment_tile_bytes: int = 1 << 16
    # XLA's loop reads wider rows from end to end, and so as fast as memory allows.
    most_segment_columns: int = 48
    # XLA's fusion wins on a batch whose members have fewer segments, of up to this mean length.
    few_segments: int = 128
    tiny_segment: int = 32

    # A smaller sort stays with XLA.
    few_sorted_keys: int = 256
    # From this many groups on, a counting sort misses the cache so often that a quicksort wins.
    least_sorted_groups: int = 1 << 16
    # A bucket of a long row has about this many bytes, and a chunk twice as many.
    sorted_piece_bytes: int = 1 << 17
    # With more, each chunk's share of a bucket would be too short to copy quickly.
    most_sorted_pieces: int = 256
    # A bucket's size is then within 18% of the mean, as one standard deviation.
    oversampling: int = 32
    # Among many rows, one is cut only if it doesn't fit the L2 cache.
    longest_whole_row_bytes: int = 1 << 20
    # Sorting a byte costs about as much as moving this many.
    sorted_byte_cost: int = 16

    many_rows: int = 16  # So many keep the threads busy, even if no task shares a row with another.
    # The bytes that one task reads and writes: some 20 µs, so the threads finish close together.
    task_bytes: int = 1 << 19
    # A smaller call is one task. On two cores, waking a thread for it cost more than it saved.
    least_shared_bytes: int = 3 << 20
    # Setting up a row costs about as much as moving this many bytes.
    row_cost_bytes: int = 64
    # From this size on, glibc maps fresh memory for a result, and page faults outweigh the kernel.
    least_huge_page_bytes: int = 32 << 20
