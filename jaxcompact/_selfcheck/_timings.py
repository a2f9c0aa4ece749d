"""A few calls, timed beside JAX's own."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxcompact

_ROUNDS = 5


def timing_table() -> list[str]:
    length = 1_000_000 if jax.default_backend() == "cpu" else 16_000_000
    x = np.random.default_rng(0).random(length, np.float32)
    mask, size = x < 0.5, length // 2
    calls: dict[str, tuple[Callable[..., Any], tuple[np.ndarray, ...]]] = {
        "nonzero": (lambda module, mask: module.nonzero(mask, size=size), (mask,)),
        "nonzero, rows of 1,000": (
            lambda module, masks: jax.vmap(functools.partial(module.nonzero, size=500))(masks),
            (mask.reshape(-1, 1000),),
        ),
        "compress": (lambda module, mask, x: module.compress(mask, x, size=size), (mask, x)),
        "cumsum": (lambda module, x: module.cumsum(x), (x,)),
    }
    lines = [
        f"Median ms of {_ROUNDS} jitted calls on {length:,} elements, half of them selected.",
        f"{'':<24}{'jaxcompact':>10}{'jnp':>10}{'speed-up':>10}",
    ]
    for name, (call, arguments) in calls.items():
        contenders = [jax.jit(functools.partial(call, module)) for module in (jaxcompact, jnp)]
        ours, theirs = _milliseconds(contenders, jax.device_put(arguments))
        lines.append(f"{name:<24}{ours:>10.3f}{theirs:>10.3f}{theirs / ours:>9.1f}x")
    return lines


def _milliseconds(contenders: Sequence[Callable[..., Any]], arguments: Any) -> list[float]:
    def clock(contender: Callable[..., Any]) -> float:
        start = time.perf_counter()
        jax.block_until_ready(contender(*arguments))
        return 1e3 * (time.perf_counter() - start)

    _compiling, *rounds = ([*map(clock, contenders)] for _ in range(_ROUNDS + 1))
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
