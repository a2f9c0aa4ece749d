"""Scans on the vector kernels, beside `x + 1`, hand-written C, serial Numba loops and lax.scan."""

import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcompact
from benchmarks.harness import c_peer
from benchmarks.harness.peers import NUMPY
from benchmarks.harness.race import OURS, Case, Contender, from_peer, jitted
from benchmarks.hunt.scans import KINDS, SERIAL
from benchmarks.suites import training
from benchmarks.suites.simd import SIMD, both_paths


def cases(settings, _peers):
    n = settings.scan_elements
    for name, ufunc in ("cumsum", np.add), ("cummax", np.maximum):
        for dtype in np.float32, np.int32:
            for length in n, 32, 1024:
                yield _named_case(name, ufunc, (n // length, length), dtype)
    for name, ufunc, length in ("cumsum", np.add, 450), ("cummax", np.maximum, 31):
        yield _named_case(name, ufunc, (n // length, length), np.float32)  # rows of odd lengths
    yield from _cases_with_numba(n)
    for shape, axis in training.shapes(settings):
        yield _gradient_case(shape, axis)


def _named_case(name, ufunc, shape, dtype):
    x = np.random.default_rng(0).integers(-999, 1000, shape).astype(dtype)  # These sum exactly.
    contenders = both_paths(functools.partial(getattr(jaxcompact, name), axis=1), x)
    contenders["x + 1"] = Contender(jitted(lambda x: x + 1, x).call, fetch=None)
    if (name, dtype, shape[0]) == ("cumsum", np.int32, 1):
        contenders |= c_peer.contenders(name, [x], x)
    label = f"{name} of {np.dtype(dtype)} {shape}"
    return Case("simd cumsum and cummax", label, ufunc.accumulate(x, 1, np.float64), contenders)


def _argmax(values, labels):
    bests, places = np.empty_like(values), np.empty_like(labels)
    best, place = values[0], labels[0]
    for k in range(len(values)):
        if values[k] > best:
            best, place = values[k], labels[k]
        bests[k], places[k] = best, place
    return bests, places


def _variance(counts, means, squares):
    """It accumulates in float64, as ours does, since float32 would stall."""
    outs = np.empty_like(counts), np.empty_like(means), np.empty_like(squares)
    out_counts, out_means, out_squares = outs
    count, mean, square = 0.0, 0.0, 0.0
    for k in range(len(counts)):
        total, gap = count + counts[k], means[k] - mean
        square += squares[k] + gap * gap * count * counts[k] / total
        count, mean = total, mean + gap * counts[k] / total
        out_counts[k], out_means[k], out_squares[k] = count, mean, square
    return outs


def _products_of(side):
    """The side is a constant, so that Numba unrolls the inner loops."""

    def products(x):
        out = np.empty_like(x)
        out[0] = x[0]
        for k in range(1, len(x)):
            for i in range(side):
                for j in range(side):
                    total = np.float32(0)
                    for m in range(side):
                        total += out[k - 1, i, m] * x[k, m, j]
                    out[k, i, j] = total
        return (out,)

    return products


def _cases_with_numba(n):
    import numba  # Only this suite needs it.

    jobs = [("argmax", (n // 2,), _argmax), ("variance", (n // 4,), _variance)]
    jobs += [
        ("matrices", (n // d, side, side), _products_of(side))
        for side, d in ((2, 16), (3, 64), (4, 64))
    ]
    for name, shape, loop in jobs:
        leaves = tuple(KINDS[name].leaves(np.random.default_rng(0), shape, np.dtype(np.float32)))
        combine = lambda a, b, name=name: tuple(KINDS[name].combine(a, b))
        contenders = both_paths(functools.partial(jaxcompact.associative_scan, combine), leaves)
        contenders["numba"] = from_peer(NUMPY, numba.njit(loop), *leaves)
        close = functools.partial(np.allclose, rtol=1e-4, atol=1e-4)
        yield Case(
            "simd operators", f"{name} of {shape}", contenders["numba"].call(), contenders, close
        )


def _gradient_case(shape, axis):
    pair = training.draw_pair(shape, np.float32)
    ours, serial = (training.with_gradient(training.RECURRENCES[k], axis) for k in (OURS, SERIAL))
    contenders = {**both_paths(ours, *pair), SERIAL: jitted(serial, *pair)}
    expected = jax.device_get(contenders[SERIAL].call())
    label = f"float32 {shape}, axis {axis}"
    return Case(
        "simd recurrence, with its gradient", label, expected, contenders, training.is_close
    )


def figures(_settings):
    """Each constant makes another operator, whose kernels are new."""
    x, seconds = (np.ones(99_999, np.float32),) * 2, {OURS: [], "jnp": []}
    for constant in range(2, 7):
        combine = lambda f, g, c=constant: (
            f[0] * g[0],
            g[0] * f[1] + g[1] + 0.0 * c * jnp.minimum(g[1], c),
        )
        for name, module in (OURS, jaxcompact), ("jnp", lax):
            scan = functools.partial(module.associative_scan, combine)
            seconds[name].append(jitted(scan, x, options=SIMD).compile_s)
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    return {"seconds to trace, build and compile a new operator on pairs, with simd": medians}
