"""The cases and figures for nonzero and findall."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxcompact
from benchmarks.harness.race import OURS, Case, Contender, from_peer, jitted
from jaxcompact._core.options import Options

SELECTIVITIES = (0.1, 0.5, 0.9)
ROW_LENGTH = 1000
_ONLY_PORTABLE = Options(candidates=())


def grid(lengths, selectivities=SELECTIVITIES):
    """Yields a label, uniform float32 values and the selectivity."""
    for n in lengths:
        values = np.random.default_rng(n).random(n, np.float32)
        for selectivity in selectivities:
            yield f"n={n:,} s={selectivity}", values, selectivity


def cases(settings, peers):
    for label, values, selectivity in grid(settings.lengths):
        yield _flat_case("mask", label, None, values < selectivity, peers)
    for label, values, selectivity in grid(settings.lengths):
        yield _flat_case("predicate", label, lambda v, s=selectivity: v < s, values, peers)
    for _, values, selectivity in grid([settings.rows * ROW_LENGTH]):
        label = f"{settings.rows:,} x {ROW_LENGTH:,} s={selectivity}"
        yield _batched_case(label, values.reshape(-1, ROW_LENGTH) < selectivity, peers)


def _floor(x, size):
    """Only reads the input, and writes an output as large as the real one."""
    call = lambda x: jnp.arange(size) + x.max().astype(int)
    return Contender(jitted(call, x).call, fetch=None)


def _flat_case(group, label, predicate, x, peers):
    flags = predicate or (lambda mask: mask)
    expected = np.flatnonzero(flags(x))
    if predicate:
        ours = functools.partial(jaxcompact.findall, predicate, size=expected.size)
    else:
        ours = lambda mask: jaxcompact.nonzero(mask, size=expected.size)[0]
    contenders = {
        OURS: jitted(ours, x),
        "portable": jitted(ours, x, options=_ONLY_PORTABLE),
        "jnp": jitted(lambda x: jnp.nonzero(flags(x), size=expected.size)[0], x),
        "floor": _floor(x, expected.size),
    }
    for peer in peers:
        find = lambda x, peer=peer: peer.module.nonzero(flags(x))
        contenders[peer.name] = from_peer(peer, find, x, fetch=np.ravel)
    return Case(group, label, expected, contenders)


def _batched_case(label, masks, peers):
    """The peers have no padded form, so they get the easier task of one flat list."""
    size = int(masks.sum(1).max())

    def padded(flat):
        rows = np.zeros((len(masks), size), int)
        rows[np.arange(size) < masks.sum(1)[:, None]] = np.ravel(flat) % ROW_LENGTH
        return rows

    rowwise = lambda module: jax.vmap(lambda mask: module.nonzero(mask, size=size)[0])
    contenders = {
        OURS: jitted(rowwise(jaxcompact), masks),
        "portable": jitted(rowwise(jaxcompact), masks, options=_ONLY_PORTABLE),
        "jnp": jitted(rowwise(jnp), masks),
    }
    for peer in peers:
        contenders[peer.name] = from_peer(peer, peer.module.nonzero, masks.ravel(), fetch=padded)
    return Case("vmap", label, padded(np.flatnonzero(masks)), contenders)


def figures(settings):
    n = max(settings.lengths)
    scratch = {OURS: _scratch(jaxcompact.nonzero, n), "jnp": _scratch(jnp.nonzero, n)}
    eager = {OURS: _new_count_ms(jaxcompact.findall), "jnp": _new_count_ms(jnp.flatnonzero)}
    return {
        "ms to import: jaxcompact after jax, and jax itself": _import_ms(),
        f"scratch bytes per element, n={n:,}, size=1,024": scratch,
        "ms for an eager call with a new count, n=100,000": eager,
    }


def _import_ms():
    code = """from time import perf_counter as now
start = now(); import jax
middle = now(); import jaxcompact
print(now() - middle, middle - start)"""
    with tempfile.TemporaryDirectory() as cache:  # The first run compiles bytecode, as pip does.
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        run = lambda: subprocess.check_output([sys.executable, "-c", code], env=env).split()
        _compiling, *runs = (run() for _ in range(4))
    return dict(zip((OURS, "jnp"), 1e3 * np.median(np.array(runs, float), 0), strict=True))


def _scratch(nonzero, n):
    lowered = jax.jit(lambda mask: nonzero(mask, size=1024)).lower(jax.ShapeDtypeStruct((n,), bool))
    return lowered.compile().memory_analysis().temp_size_in_bytes / n


def _new_count_ms(find, n=100_000, calls=5):
    rng = np.random.default_rng(0)
    order, times = rng.permutation(n), []
    for count in rng.choice(n, calls + 1, replace=False):
        mask = jax.block_until_ready(jnp.asarray(order < count))
        start = time.perf_counter()
        found = find(mask).block_until_ready()
        times.append(1e3 * (time.perf_counter() - start))
        np.testing.assert_array_equal(found, np.flatnonzero(order < count))
    return statistics.median(times[1:])
