"""The cases and figures for scans that people train with."""

import functools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcompact
from benchmarks.harness.race import OURS, Case, jitted
from benchmarks.suites.scans import compose

_WRITTEN = "as associative_scan"


def _serial(a, b, axis):
    step = lambda h, x: (x[0] * h + x[1],) * 2
    a, b = (jnp.moveaxis(x, axis, 0) for x in (a, b))
    return jnp.moveaxis(lax.scan(step, jnp.zeros_like(b[0]), (a, b))[1], 0, axis)


RECURRENCES = {
    OURS: jaxcompact.linear_recurrence,
    _WRITTEN: lambda a, b, axis: jaxcompact.associative_scan(compose, (a, b), axis=axis)[1],
    "jnp": lambda a, b, axis: lax.associative_scan(compose, (a, b), axis=axis)[1],
    "lax.scan": _serial,
}


def shapes(settings):
    """With the default number of elements, (2^18,), (2048, 1024) and (16, 1024, 256)."""
    n = settings.scan_elements
    return [((n // 16,), 0), ((n // 2048, 1024), 0), ((16, n // 4096, 256), 1)]


def draw_pair(shape, dtype):
    rng = np.random.default_rng(0)
    phase = np.exp(1j * rng.normal(size=shape)) if dtype == np.complex64 else 1
    return [(x * phase).astype(dtype) for x in (rng.uniform(0.5, 1, shape), rng.normal(size=shape))]


def with_gradient(recurrence, axis):
    def loss(a, b):
        states = recurrence(a, b, axis)
        return (states * states.conj()).real.mean()

    return jax.value_and_grad(loss, (0, 1))


def is_close(found, expected):
    return np.allclose(found, expected, 1e-2, 1e-4 * np.abs(expected).max())


def _case(group, label, calls, *args):
    contenders = {name: jitted(call, *args) for name, call in calls.items()}
    return Case(group, label, jax.device_get(contenders["jnp"].call()), contenders, is_close)


def _segmented_sum(a, b):
    return a[0] | b[0], jnp.where(b[0], b[1], a[1] + b[1])


def cases(settings, _peers):
    for dtype in np.float32, np.complex64:
        for shape, axis in shapes(settings):
            calls = {name: with_gradient(fn, axis) for name, fn in RECURRENCES.items()}
            label = f"{np.dtype(dtype)} {shape}, axis {axis}"
            yield _case("recurrence, with its gradient", label, calls, *draw_pair(shape, dtype))
    for shape, axis in shapes(settings):
        yield from _other_scans(shape, axis)
    for length, side in (settings.scan_elements // 64, 3), (settings.scan_elements // 1024, 16):
        rotations = np.linalg.qr(np.random.default_rng(0).normal(size=(length, side, side)))[0]
        ours, theirs = (
            functools.partial(m.associative_scan, jnp.matmul) for m in (jaxcompact, lax)
        )
        label = f"{length:,} of {side} x {side}"
        yield _case("matrix products", label, {OURS: ours, "jnp": theirs}, np.float32(rotations))


def _other_scans(shape, axis):
    label, (decay, x) = f"{shape}, axis {axis}", draw_pair(shape, np.float32)
    by_tree = functools.partial(lax.associative_scan, axis=axis)
    calls = {
        OURS: functools.partial(jaxcompact.cumlogsumexp, axis=axis),
        _WRITTEN: lambda x: jaxcompact.associative_scan(
            lambda a, b: jnp.logaddexp(a, b), x, axis=axis
        ),
        "jnp": functools.partial(by_tree, jnp.logaddexp),
    }
    yield _case("cumlogsumexp", label, calls, x)
    gradients = {name: jax.grad(lambda x, f=f: (f(x) ** 2).mean()) for name, f in calls.items()}
    yield _case("its gradient", label, gradients, x)
    calls = {
        OURS: lambda resets, x: jaxcompact.cumsum(x, axis, resets=resets),
        "jnp": lambda *pair: by_tree(_segmented_sum, pair)[1],
    }
    yield _case("segmented sum", label, calls, decay < 0.505, x)


def figures(settings):
    """Of the float32 recurrence with its gradient, in either way of writing it."""
    found = {}
    for name in OURS, _WRITTEN:
        seconds, scratch = ({OURS: [], "jnp": []} for _ in range(2))
        for shape, axis in shapes(settings):
            x = jax.ShapeDtypeStruct(shape, np.float32)
            for column, recurrence in (OURS, RECURRENCES[name]), ("jnp", RECURRENCES["jnp"]):
                jax.clear_caches()
                start = time.perf_counter()
                compiled = jax.jit(with_gradient(recurrence, axis)).lower(x, x).compile()
                seconds[column].append(time.perf_counter() - start)
                scratch[column].append(compiled.memory_analysis().temp_size_in_bytes / (4 * x.size))
        way = "linear_recurrence" if name == OURS else name
        found[f"{way}: seconds to compile"] = {k: statistics.mean(v) for k, v in seconds.items()}
        found[f"{way}: most arrays of scratch"] = {k: max(v) for k, v in scratch.items()}
    return found
