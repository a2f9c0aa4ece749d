"""Puts each spelling of a job inside the same larger program."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.hunt.jobs import pick

_DISTINCT_MEMBERS = 5  # A larger batch repeats these, so that it is quick to draw.
_CANDIDATES = 16  # for each element that a top_k picks
_MOST_PICKED = 1 << 16  # Beyond this a top_k takes too long to be raced.


def wrapped(job, note, wrap, **changes):
    spellings = {name: wrap(fn) for name, fn in job.spellings.items()}
    return dataclasses.replace(job, label=f"{job.label}; {note}", spellings=spellings, **changes)


def _is_inexact(x):
    return jnp.issubdtype(x.dtype, jnp.inexact)


def after_a_concatenation(job):
    halves = lambda: [half for x in job.arrays() for half in np.array_split(x, 2)]

    def wrap(fn):
        return lambda *xs: fn(*(jnp.concatenate(xs[k : k + 2]) for k in range(0, len(xs), 2)))

    return wrapped(job, "after a concatenation", wrap, arrays=halves)


def after_a_transpose(job):
    arrays = lambda: [x.T.copy() for x in job.arrays()]
    wrap = lambda fn: lambda *xs: fn(*(x.T for x in xs))
    return wrapped(job, "after a transpose", wrap, arrays=arrays)


def after_a_product(job):
    """The first array is multiplied by ones that XLA can't see, and that a batch shares."""

    def wrap(fn):
        return lambda x, *xs: fn(x * lax.optimization_barrier(jnp.ones(x.shape, x.dtype)), *xs)

    return wrapped(job, "after a product", wrap)


def _has_an_order(x):
    return x.ndim and (jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.kind == "i")


def after_a_sort(job):
    if not _has_an_order(job.arrays()[0]):
        return job
    return wrapped(job, "after a sort", lambda fn: lambda x, *xs: fn(jnp.sort(x), *xs))


def after_a_top_k(job):
    """The first array is picked out of longer rows, as a sampler's logits are."""
    first = job.arrays()[0]
    if not _has_an_order(first) or first.size > _MOST_PICKED:
        return job

    def arrays():
        x, *others = job.arrays()
        smaller = [np.full_like(x, x.min() - abs(x.min()) - 1)] * (_CANDIDATES - 1)
        return [np.concatenate([x, *smaller], -1), *others]

    wrap = lambda fn: lambda x, *xs: fn(lax.top_k(x, first.shape[-1])[0], *xs)
    return wrapped(job, "after a top_k", wrap, arrays=arrays)


def before_a_product(job):
    wrap = lambda fn: lambda *xs: jax.tree.map(lambda y: y * 2 + 1, fn(*xs))
    return wrapped(job, "before a product", wrap)


def before_a_maximum(job):
    wrap = lambda fn: lambda *xs: jax.tree.map(lambda y: abs(jnp.atleast_1d(y)).max(0), fn(*xs))
    return wrapped(job, "before a maximum", wrap)


def with_its_gradient(job):
    """That of the sum of the squared results, in each array of floats."""

    def wrap(fn):
        def loss(floats, xs):
            results = jax.tree.leaves(fn(*(floats.get(k, x) for k, x in enumerate(xs))))
            squares = [(y * y.conj()).real for y in results if _is_inexact(y)]
            return sum(y.sum(dtype=np.float32) for y in squares)

        return lambda *xs: jax.grad(loss)({k: x for k, x in enumerate(xs) if _is_inexact(x)}, xs)

    return wrapped(job, "its gradient", wrap, rounds=True)


def can_be_differentiated(job):
    results = jax.eval_shape(job.spellings[job.reference], *job.arrays())
    return any(map(_is_inexact, jax.tree.leaves(results)))


def _batches(job, size, axes):
    members = [job.arrays() for _ in range(min(size, _DISTINCT_MEMBERS))]
    order = np.arange(size) % len(members)
    return [
        xs[0] if axis is None else np.stack(xs, axis).take(order, axis)
        for axis, *xs in zip(axes, *members, strict=True)
    ]


def under_vmap(job, size, axes):
    """The results have the batch on the same axis as the arrays, where they have so many."""
    place = max(axis for axis in axes if axis is not None)

    def wrap(fn):
        def mapped(*xs):
            results = jax.vmap(fn, axes)(*xs)
            return jax.tree.map(lambda y: jnp.moveaxis(y, 0, min(place, y.ndim - 1)), results)

        return mapped

    arrays = lambda: _batches(job, size, axes)
    return wrapped(job, f"vmap of {size} on {axes}", wrap, arrays=arrays)


def in_a_loop(job, steps):
    arrays = lambda: _batches(job, steps, [0] * len(job.arrays()))
    wrap = lambda fn: lambda *xs: lax.map(lambda row: fn(*row), xs)
    return wrapped(job, f"in a loop of {steps}", wrap, arrays=arrays)


def draw_vmap_axes(rng, job):
    """One axis for all arrays, but for some that the batch shares."""
    arrays = job.arrays()
    axis, mapped = int(rng.integers(arrays[0].ndim + 1)), rng.integers(len(arrays))
    shared = lambda k: k != mapped and rng.random() < 0.3
    return tuple(None if shared(k) else min(axis, x.ndim) for k, x in enumerate(arrays))


def surround(rng, job, batch, steps, gradient_share=0.35):
    """`batch` is the size of a vmap and `steps` the length of a loop, or 1 for none."""
    if rng.random() < 0.35:
        producers = [after_a_concatenation, after_a_transpose, after_a_product]
        job = pick(rng, [*producers, after_a_sort, after_a_top_k])(job)
    consumer = pick(rng, [before_a_product, before_a_maximum]) if rng.random() < 0.25 else None
    if consumer:
        job = consumer(job)
    if batch > 1:
        job = under_vmap(job, batch, draw_vmap_axes(rng, job))
    # Half floats tie for a maximum where the reference doesn't, which moves the gradient elsewhere.
    ties = consumer is before_a_maximum and any(x.dtype == jnp.bfloat16 for x in job.arrays())
    if rng.random() < gradient_share and not ties and can_be_differentiated(job):
        job = with_its_gradient(job)
    return in_a_loop(job, steps) if steps > 1 else job
