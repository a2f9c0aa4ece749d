"""Checks that need real timing or real addresses."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxcompact
from benchmarks.algorithms import single_pass

_PER_CALL = 50


def repeated_calls(repeats, longest):
    """Runs look-back again and again, and counts the results that differ from the three steps'.

    The data changes each time, so that state left over from an earlier run would show.
    """
    calls = {
        "indices and values": lambda x: jaxcompact.compact(x < 0, x, size=x.size // 2 + 99),
        "scan": jaxcompact.cumsum,
    }
    for shape in (1, longest + 3), (7, longest // 100 + 1):
        x = jnp.asarray(np.random.default_rng(0).integers(-99, 100, shape, np.int32))
        for name, call in calls.items():
            count_wrong = jax.jit(
                lambda x, first, call=call: _count_wrong(jax.vmap(call), x, first)
            )
            starts = range(0, repeats, _PER_CALL)
            wrong = sum(int(count_wrong(x, first)) for first in starts)
            yield {
                "check": f"{single_pass()}, {name}, {shape}",
                "passed": wrong == 0,
                "detail": f"{wrong} of {len(starts) * _PER_CALL} runs differ",
            }


def _count_wrong(call, x, first):
    def run(k, wrong):
        data = jnp.roll(x, (first + k) * 7919, axis=1)
        with jaxcompact.options(algorithm=single_pass()):
            found = call(data)
        expected = call(data)
        same = jax.tree.leaves(jax.tree.map(jnp.array_equal, found, expected))
        return wrong + jnp.where(jnp.stack(same).all(), 0, 1)

    return jax.lax.fori_loop(0, _PER_CALL, run, 0)


def unaligned_views(peers):
    """Hands over slices that start at odd addresses. JAX may refuse one, but not misread it."""
    x = np.random.default_rng(0).integers(-1, 2, 100_064).astype(np.float32)
    for peer in peers:
        for data in x > 0, x:
            whole, outcomes = peer.put(data), {}
            for start in 1, 3, 4, 16, 48:
                view, expected = (a[start : start + 100_000] for a in (whole, data))
                outcomes[start] = _try_view(view, np.flatnonzero(expected))
            yield {
                "check": f"DLPack views of {data.dtype} from {peer.name}",
                "passed": set(outcomes.values()) <= {"right", "refused by JAX"},
                "detail": ", ".join(f"from {start}: {text}" for start, text in outcomes.items()),
            }


def _try_view(view, expected):
    try:
        x = jnp.from_dlpack(view)
        jax.block_until_ready(jax.jit(jnp.count_nonzero)(x))
    except Exception:
        return "refused by JAX"
    return "right" if np.array_equal(jaxcompact.findall(x), expected) else "WRONG"
