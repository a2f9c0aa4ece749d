"""The sizes from which on a call is taken over. They hold for one device's shard."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Limits:
    # Below this many elements a call takes JAX well under a millisecond. A short script would
    # spend more on loading and building the kernels than it could gain.
    least_elements: int = 10_000
    least_sorted_axis: int = 4
    least_searched_axis: int = 8
    least_scanned_elements: int = 10_000
    least_scanned_axis: int = 17


LIMITS = Limits()  # Tests replace it, so that small arrays reach the kernels.
