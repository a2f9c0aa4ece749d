"""A few calls, timed beside JAX's own."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxcompact

Race = tuple[Callable[..., Any], Callable[..., Any], Any]  # our function, JAX's, their arguments

_ROUNDS = 9
_SHORT_ROW = 8
_GROUPS = 64
# `timing_table` marks a speed-up below this as slower. It allows for timing noise of 10 to 20%.
_SLOWER = 0.8


def timed_length() -> int:
    return 1_000_000 if jax.default_backend() == "cpu" else 16_000_000


def timing_table() -> list[str]:
    length = timed_length()
    lines = [
        f"Least ms of {_ROUNDS} jitted calls on {length:,} elements, half of them selected.",
        f"{'':<24}{'jaxcompact':>10}{'JAX':>10}{'speed-up':>10}",
    ]
    slower = []
    for name, (*calls, arguments) in races(length).items():
        ours, theirs = milliseconds(list(map(jax.jit, calls)), jax.device_put(arguments))
        lines.append(f"{name:<24}{ours:>10.3f}{theirs:>10.3f}{theirs / ours:>9.1f}x")
        if theirs / ours < _SLOWER:
            lines[-1] += "  SLOWER"
            slower.append(name)
    if slower:
        lines.append(f"Slower than JAX's own: {'; '.join(slower)}. Please report this.")
    return lines


def races(length: int) -> dict[str, Race]:
    x = np.random.default_rng(0).random(length, np.float32)
    mask = x < 0.5

    def selecting(name: str, row: int, *arguments: np.ndarray) -> Race:
        ours, theirs = (
            functools.partial(getattr(module, name), size=row // 2) for module in (jaxcompact, jnp)
        )
        if row == length:
            return ours, theirs, arguments
        return jax.vmap(ours), jax.vmap(theirs), tuple(a.reshape(-1, row) for a in arguments)

    return {
        "nonzero": selecting("nonzero", length, mask),
        "nonzero, rows of 1,000": selecting("nonzero", 1000, mask),
        f"nonzero, rows of {_SHORT_ROW}": selecting("nonzero", _SHORT_ROW, mask),
        "compress": selecting("compress", length, mask, x),
        "cumsum": (jaxcompact.cumsum, jnp.cumsum, (x,)),
        "associative_scan, pairs": (
            functools.partial(jaxcompact.associative_scan, _compose),
            functools.partial(lax.associative_scan, _compose),
            ((x, x),),
        ),
        f"group_by, {_GROUPS} groups": (
            lambda keys: jaxcompact.group_by(keys, num_groups=_GROUPS).indices,
            jnp.argsort,
            ((_GROUPS * x).astype(np.int32),),
        ),
    }


def _compose(f: tuple[Array, Array], g: tuple[Array, Array]) -> tuple[Array, Array]:
    return f[0] * g[0], g[0] * f[1] + g[1]


def milliseconds(contenders: Sequence[Callable[..., Any]], arguments: Any) -> list[float]:
    def clock(contender: Callable[..., Any]) -> float:
        start = time.perf_counter()
        jax.block_until_ready(contender(*arguments))
        return 1e3 * (time.perf_counter() - start)

    # Take the fastest round: the first compiles, and the next few may be dominated by page faults.
    rounds = [[*map(clock, contenders)] for _ in range(_ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def speedup(race: Race, **options: Any) -> float:
    """The factor by which `options` speed up the jaxcompact function of `race`."""
    ours, _, arguments = race
    arguments = jax.device_put(arguments)
    without = jax.jit(ours).lower(*arguments).compile()
    with jaxcompact.options(**options):
        with_options = jax.jit(ours).lower(*arguments).compile()
    before, after = milliseconds([without, with_options], arguments)
    return before / after
