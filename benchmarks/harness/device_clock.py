"""One clock for every library on a GPU: from a call's first kernel's start to its last one's end.

Gaps, memsets and copies count. The times are the GPU's own, which JAX's profiler reads from CUPTI
for all work in this process, whichever library launched it.
"""

import itertools
import pathlib
import tempfile
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Event(NamedTuple):
    start_ns: float
    end_ns: float
    name: str


class Times(NamedTuple):
    kernel_ms: float  # from the first start to the last end
    busy_ms: float  # without the gaps


def time_on_gpu(calls):
    """The `Times` of each of `calls`, which must wait for their own work."""
    # A kernel that no contender has separates the calls, so the host's clock plays no part.
    separator, one = jax.jit(jnp.cbrt), jnp.ones(1, jnp.float32)
    separator(one).block_until_ready()  # It must not compile while the profiler runs.
    options = jax.profiler.ProfileOptions()
    # Tracing the host would widen the gaps between launches.
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for call in calls:
                separator(one).block_until_ready()
                call()
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        times = between_separators(gpu_events(jax.profiler.ProfileData.from_file(str(path))))
    if len(times) != len(calls):
        raise RuntimeError(f"the profiler saw {len(times)} of {len(calls)} calls on the GPU")
    return times


def gpu_events(profile):
    """The kernels, memsets and copies of every stream, in order."""
    planes = [plane for plane in profile.planes if plane.name.startswith("/device:GPU:")]
    # A plane's other lines only sum up these.
    streams = [line for plane in planes for line in plane.lines if line.name.startswith("Stream #")]
    events = (event for stream in streams for event in stream.events)
    return sorted(Event(e.start_ns, e.start_ns + e.duration_ns, e.name) for e in events)


def between_separators(events):
    chunks = itertools.groupby(events, key=lambda event: "cbrt" in event.name)
    return [_times(list(call)) for is_separator, call in chunks if not is_separator]


def _times(events):
    span = max(event.end_ns for event in events) - events[0].start_ns
    return Times(span / 1e6, sum(event.end_ns - event.start_ns for event in events) / 1e6)
