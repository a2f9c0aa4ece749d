"""The vector kernels' tuning parameters."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class SimdTuning:
    # LLVM's name of the processor to compile for, such as "haswell". The default is the host.
    cpu: str | None = None

    # Calls of up to this size stay with XLA, which can compile a loop around them to native code.
    few_elements: int = 768
    # On rows of up to this many flags XLA's single fusion wins, as it needs no setup for a row.
    tiny_row: int = 7
    # From this many flags per output slot on, XLA's gather wins: it computes only selected values.
    flags_per_gathered_slot: int = 32
    # On rows of up to this many flags that share a mask, the gather wins: it needs only one search.
    few_shared_flags: int = 32
    # XLA expands wider elements half as fast, but up to 3 times as fast where it fuses the result.
    widest_expanded_bytes: int = 32

    # A smaller scan stays with XLA, whose loop starts sooner.
    few_scanned_elements: int = 8192
    # Along an axis of up to this length XLA fuses a scan with the work around it.
    tiny_axis: int = 3
    # With one carried leaf, XLA's single fusion wins up to this length of a last axis, and up to
    # half of it on any other.
    short_axis: int = 16
    # With fewer slices side by side, a kernel would copy single elements, and XLA's loop wins.
    least_side_by_side: int = 8
    # A matrix that is only read, as in A @ h + b, costs more to sort into lanes than to multiply,
    # and stretches would need its products. So with more such scalars, it takes many slices to win.
    most_only_read: int = 8
    many_slices: int = 128
    # A shorter axis is never cut into stretches.
    least_cut_length: int = 512
    # From this many scalars on, a scan with few vectors of slices is cut so that threads share it.
    least_threaded_scalars: int = 1 << 19
    least_vectors: int = 2
    most_stretches: int = 128
    # A scan that moves less is in the L2 cache, where prefetching only costs instructions.
    least_prefetched_bytes: int = 2 << 20

    # A reduction reads a tile of rows once for each vector of columns, so it must stay in a cache.
    segment_tile_bytes: int = 1 << 16

    # The bytes that one task reads and writes: some 20 µs, so the threads finish close together.
    task_bytes: int = 1 << 19
    # A smaller call is one task. On two cores, waking a thread for it cost more than it saved.
    least_shared_bytes: int = 8 << 20
    # Setting up a row costs about as much as moving this many bytes.
    row_cost_bytes: int = 64
    # From this size on, glibc maps fresh memory for a result, and page faults outweigh the kernel.
    least_huge_page_bytes: int = 32 << 20
