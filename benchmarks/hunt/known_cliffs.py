"""Calls on which one design or another has lost by far. `--known` races them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcompact
from benchmarks.harness.race import OURS
from benchmarks.hunt.compactions import group_job, runs_job
from benchmarks.hunt.jobs import Job
from benchmarks.hunt.scans import SERIAL, scan_job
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
    wrap = lambda fn: lambda a, b, c: fn(*(x * lax.stop_gradient(c) for x in (a, b)))
    scaled = wrapped(job, "both scaled", wrap, arrays=arrays)
    return under_vmap(scaled, 1024, (batch_axis, batch_axis, None))


def _advantages(rng, shape=(128, 1024)):
    """As rlax has them: a function of one trajectory, mapped over a time-major batch."""

    def by_a_loop(decays, errors):
        step = lambda later, now: (now[1] + now[0] * later,) * 2
        return lax.scan(step, 0.0, (decays, errors), reverse=True)[1]

    def batched(solve):
        def estimate(rewards, discounts, values):
            return solve(0.95 * discounts, rewards + discounts * values[1:] - values[:-1])

        return jax.vmap(estimate, 1, 1)

    ours = lambda decays, errors: jaxcompact.linear_recurrence(decays, errors, reverse=True)
    spellings = {OURS: batched(ours), SERIAL: batched(by_a_loop)}
    arrays = lambda: [rng.random((shape[0] + more, shape[1]), np.float32) for more in (0, 0, 1)]
    return Job(f"time-major advantages of {shape}", spellings, arrays, SERIAL, rounds=True)


def _updated_rows(rng, shape=(2018, 64)):
    def by_scatter(mask, rows, into):
        indices = jnp.flatnonzero(mask, size=len(rows), fill_value=len(into))
        return into.at[indices].set(rows, mode="drop")

    update = lambda expand: lambda mask, x: expand(mask, 2 * jnp.exp(x), into=jnp.exp(x))
    spellings = {OURS: update(jaxcompact.expand), "scatter": update(by_scatter)}
    arrays = lambda: [rng.random(shape[0]) < 0.5, rng.random(shape, np.float32)]
    return Job(f"expand of computed rows into {shape}", spellings, arrays, "scatter")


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
        with_its_gradient(_scaled_recurrences(rng, 1)),
        _advantages(rng),
        *(scan("linear_recurrence", s, dtype="complex64") for s in ((16384, 31), (1475, 22))),
        with_its_gradient(_updated_rows(rng)),
        in_a_loop(runs_job(rng, 20_000, 0.001, 22), 50),
        _few_copies(rng, 3, 700_000),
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
