"""The numbers that tuning may change."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class SimdTuning:
    # LLVM's name of the processor to compile for, such as "haswell". By default it is this one.
    cpu: str | None = None

    # A call on so few stays with XLA, which can then compile a loop around it to native code.
    few_elements: int = 128
    # With this many times more flags than slots, XLA's gather wins: it computes only what it takes.
    flags_per_gathered_slot: int = 32
    # On rows of so few flags that share a mask, it wins by searching that just once.
    few_shared_flags: int = 32

    # What one task reads and writes. It takes some 20 µs, so the threads finish close together.
    task_bytes: int = 1 << 19
    # A smaller call is one task. On two cores, waking a thread cost it more than that saved.
    least_shared_bytes: int = 8 << 20
    # To start a row takes about as long as to move so many bytes.
    row_cost_bytes: int = 64
    # From here on glibc maps fresh memory for each result, whose page faults outweigh the kernel.
    least_huge_page_bytes: int = 32 << 20
