"""The vector kernels beside the CPU's XLA path, NumPy, Polars, hand-written C and a copy.

jnp takes no part: its scratch arrays would leave the others cold caches and fresh pages.
"""

import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np

import jaxcompact
from benchmarks.harness import c_peer
from benchmarks.harness.peers import NUMPY
from benchmarks.harness.race import OURS, Case, Contender, from_peer, jitted
from benchmarks.suites.indices import ROW_LENGTH, grid
from devtools.tunings import simd_options
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._core.options import Options

XLA_PATH = "XLA path"
SIMD = Options(simd=True)
_FROM_SPARSE_TO_DENSE = 0.01, 0.1, 0.5, 0.9


def both_paths(fn, *args):
    off = Options(simd=False)
    return {OURS: jitted(fn, *args, options=SIMD), XLA_PATH: jitted(fn, *args, options=off)}


def cases(settings, _peers):
    import polars  # Only this suite needs it.

    has_avx512 = c_peer.load() and c_peer.load().instructions().startswith(b"AVX-512")
    for label, x, selectivity in grid(settings.lengths, _FROM_SPARSE_TO_DENSE):
        yield _nonzero_case(label, x < selectivity, polars)
    for label, x, selectivity in grid(settings.lengths, _FROM_SPARSE_TO_DENSE):
        yield _compress_case(label, x < selectivity, x, polars)
    for label, x, selectivity in grid(settings.lengths, _FROM_SPARSE_TO_DENSE):
        for cpu in [None, "haswell"] if has_avx512 else [None]:  # Most laptops have only AVX2.
            yield from _cases_against_c_alone(label, x < selectivity, x, cpu)
    for shape in (-1, 1000), (-1, 40, 25):
        for label, x, selectivity in grid(settings.lengths, _FROM_SPARSE_TO_DENSE):
            yield _coordinates_case(
                label, (x < selectivity)[: len(x) // 1000 * 1000].reshape(shape)
            )
    for label, x, selectivity in grid(settings.lengths):
        yield _predicate_case(label, x, selectivity)
    for label, x, selectivity in grid(settings.lengths):
        yield _expand_case(label, x < selectivity, x)
    for _, x, selectivity in grid([settings.rows * ROW_LENGTH]):
        label = f"{settings.rows:,} x {ROW_LENGTH:,} s={selectivity}"
        yield _batched_case(label, x.reshape(-1, ROW_LENGTH) < selectivity)


def _copy(*arrays):
    """One core's memcpy, which reads and writes as many bytes in all as `arrays` hold."""
    source = np.ones(sum(x.nbytes for x in arrays) // 2, np.uint8)
    return Contender(functools.partial(np.copyto, source.copy(), source), None, on_device=False)


def _from_polars(fn):
    return Contender(fn, lambda series: series.to_numpy(), on_device=False)


def _nonzero_case(label, mask, polars):
    expected = np.flatnonzero(mask).astype(np.int32)
    contenders = both_paths(lambda mask: jaxcompact.nonzero(mask, size=expected.size)[0], mask)
    contenders["numpy"] = from_peer(NUMPY, np.nonzero, mask, fetch=np.ravel)
    contenders["polars"] = _from_polars(lambda: polars.Series(mask).arg_true())
    contenders |= c_peer.contenders("flatnonzero", [mask], expected)
    return Case("simd nonzero", label, expected, {**contenders, "copy": _copy(mask, expected)})


def _compress_case(label, mask, x, polars):
    expected, series = x[mask], polars.Series(x)
    contenders = both_paths(functools.partial(jaxcompact.compress, size=expected.size), mask, x)
    contenders["numpy"] = from_peer(NUMPY, np.compress, mask, x)
    contenders["polars"] = _from_polars(lambda: series.filter(polars.Series(mask)))
    contenders |= c_peer.contenders("compress", [mask, x], expected)
    return Case("simd compress", label, expected, {**contenders, "copy": _copy(mask, x, expected)})


def _cases_against_c_alone(label, mask, x, cpu):
    """With no slow contender between two calls, the arrays stay in the L3 cache if they fit."""
    tuned = simd_options(SimdTuning(cpu))
    calls = (
        ("flatnonzero", [mask], np.int32(np.flatnonzero(mask))),
        ("compress", [mask, x], x[mask]),
    )
    for name, arrays, expected in calls:
        call = getattr(jaxcompact, name)
        exact = jitted(functools.partial(call, size=expected.size), *arrays, options=tuned)
        contenders = {OURS: exact, **c_peer.contenders(name, arrays, expected, cpu or "native")}
        group = f"simd {name} for {cpu or 'the host'}"
        yield Case(f"{group}, against C alone", label, expected, contenders)
        if cpu is None:
            padded = jitted(functools.partial(call, size=2 * expected.size), *arrays, options=tuned)
            contenders = {OURS: exact, "twice the size": Contender(padded.call, fetch=None)}
            yield Case(f"{group}, padded", label, expected, contenders)


def _coordinates_case(label, mask):
    expected = tuple(axis.astype(np.int32) for axis in mask.nonzero())
    contenders = both_paths(functools.partial(jaxcompact.nonzero, size=expected[0].size), mask)
    flat = both_paths(functools.partial(jaxcompact.flatnonzero, size=expected[0].size), mask)
    contenders["one axis"] = Contender(flat[OURS].call, fetch=None)
    contenders[f"one axis, {XLA_PATH}"] = Contender(flat[XLA_PATH].call, fetch=None)
    return Case(f"simd nonzero of {mask.ndim} axes", label, expected, contenders)


def _predicate_case(label, x, selectivity):
    expected, below = np.flatnonzero(x < selectivity), lambda v: v < selectivity
    contenders = both_paths(functools.partial(jaxcompact.findall, below, size=expected.size), x)
    contenders["numpy"] = from_peer(NUMPY, lambda x: np.flatnonzero(below(x)), x)
    return Case("simd findall", label, expected, contenders)


def _expand_case(label, mask, x):
    contenders = both_paths(jaxcompact.expand, mask, x[mask])
    return Case("simd expand", label, x * mask, {**contenders, "copy": _copy(mask, x, x[mask])})


def _batched_case(label, masks):
    size = int(masks.sum(1).max())
    expected = np.zeros((len(masks), size), np.int32)
    expected[np.arange(size) < masks.sum(1)[:, None]] = masks.nonzero()[1]
    contenders = both_paths(jax.vmap(lambda mask: jaxcompact.nonzero(mask, size=size)[0]), masks)
    return Case("simd vmap", label, expected, contenders)


def figures(settings):
    """The kernels have been built by now, so this is what each further shape costs."""
    calls = {
        "nonzero": lambda module, mask, x: module.nonzero(mask, size=mask.size // 2),
        "compress": lambda module, mask, x: module.compress(mask, x, size=mask.size // 2),
    }

    def compile_ms(call, module):
        lengths = [n + extra for n in settings.lengths for extra in (1, 77)]
        arrays = ([np.zeros(n, bool), np.zeros(n, np.float32)] for n in lengths)
        fn = functools.partial(call, module)
        return 1e3 * statistics.median(jitted(fn, *a, options=SIMD).compile_s for a in arrays)

    return {
        f"ms to trace and compile {name} for a new shape, with simd": {
            OURS: compile_ms(call, jaxcompact),
            "jnp": compile_ms(call, jnp),
        }
        for name, call in calls.items()
    }
