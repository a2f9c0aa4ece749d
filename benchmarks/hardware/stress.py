"""Checks that need real timing or real addresses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxcompact
from benchmarks.hardware.checks import failure
from benchmarks.hardware.races import single_pass
from benchmarks.harness.peers import PEERS, on_gpu

_PER_CALL = 50
_REPEATED = {
    "indices and values": lambda x: jaxcompact.compact(x < 0, x, size=x.size // 2 + 99),
    "by a predicate": lambda x: jaxcompact.compact(lambda v: v < 0, x, size=x.size // 2).values,
    "scan": jaxcompact.cumsum,
    "segments": lambda x: jaxcompact.segment_reduce(
        jnp.add, x, x.size // 99 * jnp.sort(x[:999]), init=0
    ),
    # Sums of these small integers are exact, so they equal the three steps' too.
    "floats along an outer axis": lambda x: jaxcompact.cumsum(
        x[: x.size // 64 * 64].reshape(-1, 64).astype(float), axis=0
    ),
}
_VIEW_LENGTH = 100_000
# In elements. After the control come addresses that XLA refuses too, then ones that it accepts.
_VIEW_STARTS = (0, 1, 3, 4, 16, 48)


def repeat_jobs(settings):
    longest = max(settings.lengths) // 8
    same_bits = f"{single_pass()}, the same bits of a float scan"
    return {same_bits: functools.partial(_repeat_floats, same_bits, longest, settings.repeats)} | {
        (name := f"{single_pass()}, {call}, {shape}"): functools.partial(
            _repeat, name, _REPEATED[call], shape, settings.repeats
        )
        for shape in ((1, longest + 3), (7, longest // 100 + 1))
        for call in _REPEATED
    }


def _repeat(name, call, shape, repeats):
    """Runs look-back again and again, and counts the results that differ from the three steps'.

    The data changes each time, so that state left over from an earlier run would show.
    """
    x = jnp.asarray(np.random.default_rng(0).integers(-99, 100, shape, np.int32))
    count_wrong = jax.jit(functools.partial(_count_wrong, jax.vmap(call)))
    starts = range(0, repeats, _PER_CALL)
    wrong = sum(int(count_wrong(x, first)) for first in starts)
    detail = f"{wrong} of {len(starts) * _PER_CALL} runs differ"
    yield {"check": name, "passed": wrong == 0, "detail": detail}


def _repeat_floats(name, length, repeats):
    """Every sum rounds, so another grouping of the tiles would show."""
    x = jnp.asarray(np.random.default_rng(0).standard_normal(length, np.float32))
    with jaxcompact.options(algorithm=single_pass()):
        first = jaxcompact.cumsum(x)
        wrong = int(sum(jnp.any(jaxcompact.cumsum(x) != first).astype(int) for _ in range(repeats)))
    yield {"check": name, "passed": wrong == 0, "detail": f"{wrong} of {repeats} runs differ"}


def _count_wrong(call, x, first):
    def run(k, wrong):
        data = jnp.roll(x, (first + k) * 7919, axis=1)
        with jaxcompact.options(algorithm=single_pass()):
            found = call(data)
        with jaxcompact.options(algorithm="scan_scatter"):
            expected = call(data)
        same = jax.tree.leaves(jax.tree.map(jnp.array_equal, found, expected))
        return wrong + jnp.where(jnp.stack(same).all(), 0, 1)

    return jax.lax.fori_loop(0, _PER_CALL, run, 0)


def view_jobs(_):
    return {
        (name := f"DLPack views of {dtype} from {library}"): functools.partial(
            _views, name, library, dtype
        )
        for library in PEERS
        if library != "numpy" or not on_gpu()
        for dtype in ("bool", "float32")
    }


def _views(name, library, dtype):
    """Hands over slices that start at odd addresses. JAX may refuse one, but not misread it."""
    if not (peer := PEERS[library]()):
        yield {"check": name, "passed": None, "detail": f"{library} is not there for this device"}
        return
    data = np.random.default_rng(0).integers(-1, 2, _VIEW_LENGTH + max(_VIEW_STARTS)).astype(dtype)
    whole = peer.put(data)
    for start in _VIEW_STARTS:
        view, expected = (a[start : start + _VIEW_LENGTH] for a in (whole, data))
        subject = f"{name}, from element {start}"
        try:
            yield {"check": subject, **_try_view(view, expected, may_be_refused=start > 0)}
        except Exception as error:
            yield failure(subject, error)


def _try_view(view, expected, may_be_refused):
    try:
        x = jnp.from_dlpack(view)
    except Exception as error:
        return {"passed": None if may_be_refused else False, "detail": f"JAX refuses it: {error}"}
    copied = jax.device_put(x, may_alias=False)  # as the manual advises for jitted code
    found = jaxcompact.findall(x), jaxcompact.cumsum(x), jax.jit(jaxcompact.cumsum)(copied)
    wanted = np.flatnonzero(expected), expected.cumsum(), expected.cumsum()
    offset = x.unsafe_buffer_pointer() % 256
    return {"passed": all(map(np.array_equal, found, wanted)), "detail": f"{offset} bytes off"}
