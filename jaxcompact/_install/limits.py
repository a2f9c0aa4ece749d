"""The smallest calls that `install()` takes over. Sizes are those of one device's shard."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Limits:
    # With fewer elements, a call takes JAX about a millisecond at most, and a short script would
    # spend more on building the kernels than it could gain. To check these limits, run `python -m
    # benchmarks.hunt --installed`, which times calls on both sides of each.
    least_elements: int = 10_000
    # Along a shorter axis, XLA's insertion sort wins on keys that are in order already.
    least_sorted_axis: int = 16
    # The shortest sorted axis for boolean keys without a payload, which XLA sorts very quickly.
    least_axis_of_booleans: int = 256
    # Along a shorter axis, XLA's own scan can be as fast.
    least_scanned_axis: int = 9


LIMITS = Limits()  # Tests replace it, so that small arrays reach the kernels.
