"""The draws that the vector kernels find hard, and the test that they do no worse than XLA."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from benchmarks.hunt.jobs import log_uniform, pick
from benchmarks.hunt.surroundings import wrapped

_TABLE_ROWS = 64
_MOST_SCRATCH_RATIO, _SPARE_SCRATCH_BYTES = 2, 10**6


def _is_float(x):
    return jnp.issubdtype(x.dtype, jnp.inexact)


def after_a_costly_producer(rng, job):
    """Each float becomes a function of itself that takes long, and changes it little."""
    costly = lambda x: x * (1 + jnp.tanh(jnp.sin(abs(x))) / 2**20).astype(x.dtype)
    wrap = lambda fn: lambda *xs: fn(*(costly(x) if _is_float(x) else x for x in xs))
    return wrapped(job, "after a costly producer", wrap)


def after_a_lookup(rng, job):
    """The last array's rows come from a small table."""
    if not _is_float(job.arrays()[-1]):
        return job

    def arrays():
        *others, last = job.arrays()
        table = last[:_TABLE_ROWS]
        return [*others, table, rng.integers(len(table), size=len(last), dtype=np.int32)]

    wrap = lambda fn: lambda *xs: fn(*xs[:-2], xs[-2][xs[-1]])
    return wrapped(job, "after a lookup", wrap, arrays=arrays)


def with_extreme_values(rng, job):
    """A few floats become zeros, infinities or extreme magnitudes, or a long run of them does."""
    kind = pick(rng, ["zeros", "infinities", "extreme magnitudes", "growth after zeros"])

    def spoiled(x, is_first):
        flat, count = x.flatten(), log_uniform(rng, 1, x.size // 8)
        places, signs = rng.integers(x.size, size=count), rng.choice([-1, 1], count)
        if kind == "extreme magnitudes":
            flat[places] = float(jnp.finfo(x.dtype).max) ** rng.uniform(-0.9, 0.9, count)
        elif kind == "growth after zeros":
            flat[:] = 2 if is_first else 0
            flat[: x.size // 50 + 1] = 0
        else:
            flat[places] = 0 if kind == "zeros" else np.inf * signs
        return flat.reshape(x.shape)

    arrays = lambda: [spoiled(x, k == 0) if _is_float(x) else x for k, x in enumerate(job.arrays())]
    return dataclasses.replace(job, label=f"{job.label}; with {kind}", arrays=arrays)


def add_hazards(rng, job):
    if rng.random() < 0.4:
        job = with_extreme_values(rng, job)
    if rng.random() < 0.35:
        job = pick(rng, [after_a_costly_producer, after_a_lookup])(rng, job)
    return job


def is_no_worse(on, off, expected, tolerance):
    """Wherever the result without the kernels is right, the one with them must be right too."""
    if np.iscomplexobj(on):  # Beside an infinite part, the other is still only rounded.
        on, off, expected = (np.stack([x.real, x.imag]) for x in (on, off, expected))
    with np.errstate(all="ignore"):
        wanted = expected.astype(on.dtype).astype(expected.dtype)
        allowed = tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        error = lambda found: np.abs(found.astype(wanted.dtype) - wanted)
        # A result near the tolerance may fall on either side of it.
        is_right = lambda found, share: (found == wanted) | (error(found) <= share * allowed)
        return not (is_right(off, 0.1) & ~is_right(on, 1)).any()


def needs_more_scratch(on_bytes, off_bytes):
    return on_bytes > _MOST_SCRATCH_RATIO * off_bytes + _SPARE_SCRATCH_BYTES
