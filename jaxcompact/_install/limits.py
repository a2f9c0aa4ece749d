"""The smallest calls that `install()` takes over. Sizes are those of one device's shard."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Limits:
    # The fewest elements in a call that is taken over. With fewer, JAX takes about a millisecond at
    # most, and a short script would spend more on building the kernels than it could gain. `python
    # -m benchmarks.hunt --installed` times calls on both sides of each of these limits.
    least_elements: int = 10_000
    # The shortest axis of a sort that is taken over. Along a shorter one, XLA's insertion sort wins
    # on keys that are in order already.
    least_sorted_axis: int = 16
    # The shortest sorted axis for boolean keys without a payload, which XLA sorts very quickly.
    least_axis_of_booleans: int = 256
    # The shortest axis of a scan that is taken over. Along a shorter one, XLA's can be as fast.
    least_scanned_axis: int = 9


LIMITS = Limits()  # Tests replace it, so that small arrays reach the kernels.
