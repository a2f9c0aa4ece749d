"""Calls on which one design or another has lost by far. `--known` races them."""

import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcompact
from benchmarks.harness.race import OURS
from benchmarks.hunt.compactions import group_job
from benchmarks.hunt.jobs import Job
from benchmarks.hunt.scans import scan_job
from benchmarks.hunt.surroundings import (
    after_a_product,
    in_a_loop,
    under_vmap,
    with_its_gradient,
    wrapped,
)

_OTHER = "our other spelling"


def _concatenated_mask(rng, length=1 << 22):
    both = lambda mask: jnp.concatenate([~mask, mask])
    spellings = {
        OURS: lambda mask: jaxcompact.flatnonzero(both(mask), size=length),
        _OTHER: lambda m: jaxcompact.flatnonzero(lax.optimization_barrier(both(m)), size=length),
    }
    label = f"flatnonzero of a concatenation of two masks of {length}"
    return Job(label, spellings, lambda: [rng.random(length) < 0.5], _OTHER)


def _sparse_updates(rng, length=10**6, size=2500, steps=10):
    def by_indices(mask, rows, into):
        (indices,) = jaxcompact.nonzero(mask, size=size, fill_value=length)
        return into.at[indices].set(rows, mode="drop")

    def looped(update):
        step = lambda x, inputs: (update(*inputs, into=x), None)
        return lambda masks, rows, x: lax.scan(step, x, (masks, rows))[0]

    def arrays():
        values = (rng.random(shape, np.float32) for shape in ((steps, size), length))
        return [rng.random((steps, length)) < 0.002, *values]

    spellings = {OURS: looped(jaxcompact.expand), _OTHER: looped(by_indices)}
    return Job(f"expand of 0.2% into {length}; in a loop of {steps}", spellings, arrays, _OTHER)


def _scaled_recurrences(rng, batch_axis):
    """Under vmap, the products with a shared factor move the batch axis to the front."""
    job = scan_job(rng, "linear_recurrence", "float32", (128,), 0)
    arrays = lambda: [*job.arrays(), np.ones(128, np.float32)]
    wrap = lambda fn: lambda a, b, c: fn(a * c, b * c)
    scaled = wrapped(job, "both scaled", wrap, arrays=arrays)
    return under_vmap(scaled, 1024, (batch_axis, batch_axis, None))


def _sums_of_top_logits(rng, shape=(8, 128256), k=50):
    of_the_top = lambda cumsum: lambda x: cumsum(lax.top_k(x, k)[0], axis=-1)
    spellings = {OURS: of_the_top(jaxcompact.cumsum), "jnp": of_the_top(jnp.cumsum)}
    arrays = lambda: [rng.random(shape, np.float32)]
    return Job(f"cumsum of the top {k} of {shape}", spellings, arrays, "jnp", rounds=True)


def _few_copies(rng, mean, slices=1 << 18):
    copies = lambda repeat: lambda x, counts: repeat(x, counts, total_repeat_length=mean * slices)
    spellings = {OURS: copies(jaxcompact.repeat), "jnp": copies(jnp.repeat)}
    arrays = lambda: [rng.random(slices, np.float32), np.int32(rng.poisson(mean, slices))]
    return Job(f"repeat of {slices} slices, about {mean} times each", spellings, arrays, "jnp")


def known_cliffs(rng):
    def scan(name, shape, axis=0, dtype="float32"):
        return scan_job(rng, name, dtype, shape, axis)

    return [
        with_its_gradient(scan("linear_recurrence", (8, 16384))),
        with_its_gradient(scan("four leaves", (8, 16384))),
        with_its_gradient(scan("cumprod", (54, 397, 12), 2)),
        under_vmap(after_a_product(scan("linear_recurrence", (128,))), 1024, (1, 1)),
        *(_scaled_recurrences(rng, axis) for axis in (1, 0)),
        scan("linear_recurrence", (16384, 31), dtype="complex64"),
        with_its_gradient(scan("affine maps", (65536, 4, 4))),
        scan("affine maps", (65536, 4, 4)),
        scan("argmax", (1 << 21,)),
        scan("variance", (1 << 21,)),
        scan("cumlogsumexp", (1 << 18,)),
        in_a_loop(group_job(rng, 8, 2000), 500),
        _concatenated_mask(rng),
        _sparse_updates(rng),
        _sums_of_top_logits(rng),
        *(with_its_gradient(_few_copies(rng, mean)) for mean in (1, 3)),
    ]
