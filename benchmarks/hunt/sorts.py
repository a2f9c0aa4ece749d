"""Draws a sort, and spells it with jaxcompact and with jax.numpy."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcompact
from benchmarks.harness.race import OURS
from benchmarks.hunt.jobs import Job, log_uniform, pick, shape_of

SPREADS = "uniform", "normal", "few-valued", "rising", "falling"
_FEW = 16  # the distinct keys of a few-valued array
_DTYPES = "float32", "float32", "int32", "int32", "float64", "bfloat16", "int8"


def draw_keys(rng, spread, shape, dtype):
    scale = np.iinfo(dtype).max / 8 if jnp.issubdtype(dtype, jnp.integer) else 1
    if spread == "few-valued":
        return rng.choice(draw_keys(rng, "uniform", _FEW, dtype), shape)
    keys = scale * (rng.standard_normal(shape) if spread == "normal" else rng.random(shape))
    if spread in ("rising", "falling"):
        keys = np.sort(keys)[..., :: 1 if spread == "rising" else -1]
    return keys.astype(dtype, order="C")


def _by_key(module, keys, values):
    if module is jaxcompact:
        return jaxcompact.sort_by(keys, values)
    return lax.sort((keys, values), num_keys=1)


def draw_sort(rng, elements):
    name = pick(rng, ["sort", "argsort", "lexsort", "unique", "sort_by", "top_k", "top_k"])
    dtype, spread = jnp.dtype(pick(rng, _DTYPES)), pick(rng, SPREADS)
    shape = shape_of(rng, elements, 1 if name in ("unique", "sort_by") else pick(rng, [1, 2, 3]))
    axis, descending = int(rng.integers(len(shape))), bool(rng.random() < 0.25)
    size, k = log_uniform(rng, 1, elements), log_uniform(rng, 1, shape[axis])
    call = {
        "sort": lambda m, x: m.sort(x, axis, descending=descending),
        "argsort": lambda m, x: m.argsort(x, axis, descending=descending),
        "lexsort": lambda m, *keys: m.lexsort(keys, axis),
        "unique": lambda m, x: m.unique(
            x, return_inverse=descending, return_counts=True, size=size
        ),
        "sort_by": _by_key,
        "top_k": lambda m, x: (lax if m is jnp else m).top_k(x, k, axis=axis),
    }[name]
    count = 2 if name in ("lexsort", "sort_by") else 1
    arrays = lambda: [draw_keys(rng, spread, shape, dtype) for _ in range(count)]
    spellings = {OURS: functools.partial(call, jaxcompact), "jnp": functools.partial(call, jnp)}
    name += f" ({k})" * (name == "top_k")
    return Job(f"{name} of {spread} {dtype}{list(shape)}, axis {axis}", spellings, arrays, "jnp")
