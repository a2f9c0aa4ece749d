"""The vector kernels' tuning parameters."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class SimdTuning:
    # LLVM's name of the processor to compile for, such as "haswell". The default is the host.
    cpu: str | None = None

    # Calls of up to this size stay with XLA, which can compile a loop around them to native code.
    few_elements: int = 128
    # From this many flags per output slot on, XLA's gather wins: it computes only selected values.
    flags_per_gathered_slot: int = 32
    # On rows of up to this many flags that share a mask, the gather wins: it needs only one search.
    few_shared_flags: int = 32

    # The bytes that one task reads and writes: some 20 µs, so the threads finish close together.
    task_bytes: int = 1 << 19
    # A smaller call is one task. On two cores, waking a thread for it cost more than it saved.
    least_shared_bytes: int = 8 << 20
    # Setting up a row costs about as much as moving this many bytes.
    row_cost_bytes: int = 64
    # From this size on, glibc maps fresh memory for a result, and page faults outweigh the kernel.
    least_huge_page_bytes: int = 32 << 20
