"""Times an example's two versions side by side."""

import statistics
import time

import jax


def print_times(ours, theirs, *args, rounds=5):
    """Calls the two jitted functions in turn. The first round compiles, and is left out."""
    times = {ours: [], theirs: []}
    for _ in range(rounds + 1):
        for fn, seconds in times.items():
            start = time.perf_counter()
            jax.block_until_ready(fn(*args))
            seconds.append(time.perf_counter() - start)
    fast, usual = (1e3 * statistics.median(seconds[1:]) for seconds in times.values())
    device = jax.devices()[0].device_kind
    print(f"jaxcompact {fast:.2f} ms, jnp {usual:.2f} ms on {device}: {usual / fast:.1f}x")
