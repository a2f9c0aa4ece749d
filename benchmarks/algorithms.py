"""Cases that set the algorithms and tile sizes against each other, the peers and a copy."""

import functools

import jax.numpy as jnp
import numpy as np

import jaxcompact
from benchmarks.indices import grid
from benchmarks.peers import on_gpu
from benchmarks.race import OURS, Case, Contender, from_peer, jitted
from benchmarks.tuning import SWEEP, tuned


def single_pass():
    """Look-back where it exists. Elsewhere the other algorithm stands in, under its own name."""
    return "lookback" if on_gpu() else "scan_scatter"


def cases(lengths, peers):
    peers = [peer for peer in peers if peer.name != "numpy" or not on_gpu()]
    for n in lengths:
        for label, x, selectivity in grid([n]):
            mask, below = x < selectivity, lambda v, limit=selectivity: v < limit
            found = np.flatnonzero(mask).astype(np.int32)
            yield _case("mask", label, found, peers, *_finders(found.size, lambda m: m), mask)
            yield _case("predicate", label, found, peers, *_finders(found.size, below), x)
            if selectivity == 0.5:
                keep = functools.partial(jaxcompact.compress, size=found.size)
                gather = lambda mask, x, size=found.size: x[jnp.nonzero(mask, size=size)]
                yield _case("values", label, x[mask], peers, keep, gather, _index, mask, x)
        x = _integers(n)
        add_up = lambda module, x: module.cumsum(x, 0, dtype=x.dtype)
        sums = x.cumsum(dtype=x.dtype)
        yield _case(
            "int32 cumsum", f"n={n:,}", sums, peers, jaxcompact.cumsum, jnp.cumsum, add_up, x
        )


def _integers(n):
    return np.random.default_rng(n).integers(-99, 100, n, np.int32)


def _index(_, mask, x):
    return x[mask]


def _finders(size, predicate):
    def ours(x):
        return jaxcompact.findall(*([x] if x.dtype == bool else [predicate, x]), size=size)

    def peer(module, x):
        found = module.nonzero(predicate(x))
        return (found[0] if isinstance(found, tuple) else found).reshape(-1)

    return ours, lambda x: jnp.nonzero(predicate(x), size=size)[0], peer


def _case(group, label, expected, peers, ours, with_jnp, with_peer, *args):
    moved = expected.nbytes + sum(x.nbytes for x in args)
    copy = jitted(jnp.invert, np.zeros(moved // 8, np.uint32))  # read once and written once
    contenders = {
        OURS: jitted(ours, *args),
        single_pass(): jitted(ours, *args, algorithm=single_pass()),
        "jnp": jitted(with_jnp, *args),
        "copy": Contender(copy.call, fetch=None),
    }
    for peer in peers:
        contenders[peer.name] = from_peer(peer, functools.partial(with_peer, peer.module), *args)
    return Case(group, label, expected, contenders)


def tile_cases(n):
    x = _integers(n)
    found = np.flatnonzero(x < 0)
    find = functools.partial(jaxcompact.findall, size=found.size)
    for knob, (workload, candidates) in SWEEP.items():
        scans = workload.startswith("scan")
        call, arg, expected = (jaxcompact.cumsum, x, x.cumsum()) if scans else (find, x < 0, found)
        algorithm = single_pass() if "lookback" in workload else "auto"
        contenders = {OURS: jitted(call, arg, algorithm=algorithm)}
        for value in candidates if on_gpu() or knob != "TILE" else ():
            with tuned(knob, value):
                contenders[str(value)] = jitted(call, arg, algorithm=algorithm)
        yield Case(knob, f"{algorithm}, n={n:,}", expected, contenders)
