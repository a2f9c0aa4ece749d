"""The smallest calls that `install()` takes over. Sizes are those of one device's shard."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Limits:
    # `install` leaves calls with fewer elements to JAX, which needs at most about a millisecond for
    # them. A short script would lose more by building our kernels than it could gain. To time calls
    # on both sides of each limit, run `python -m benchmarks.hunt --installed`.
    least_elements: int = 10_000
    # `install` leaves sorts along a shorter axis to XLA, whose insertion sort is faster on short
    # rows that are already in order.
    least_sorted_axis: int = 16
    # The same limit for sorting boolean keys without a payload, which XLA does very quickly.
    least_axis_of_booleans: int = 256
    # `install` leaves scans along a shorter axis to XLA, which can be as fast on those.
    least_scanned_axis: int = 9


LIMITS = Limits()  # Tests swap in lower limits, so that small arrays reach the kernels.
