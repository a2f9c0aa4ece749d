"""The sizes from which on a call is taken over. They hold for one device's shard."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Limits:
    # `python -m benchmarks.hunt --installed` draws calls on both sides of each of these.
    # With fewer elements a call takes JAX about a millisecond at most. A short script would spend
    # more on loading and building the kernels than it could gain.
    least_elements: int = 10_000
    # Along a shorter axis, XLA's insertion sort wins on keys that are in order already.
    least_sorted_axis: int = 16
    # The same for booleans that have no payload, which XLA sorts very quickly.
    least_axis_of_booleans: int = 256
    # Along a shorter axis, XLA's own scan can be as fast.
    least_scanned_axis: int = 9


LIMITS = Limits()  # Tests replace it, so that small arrays reach the kernels.
