"""Draws a sort, and spells it with jaxcompact and with jax.numpy."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcompact
from benchmarks.harness.race import OURS
from benchmarks.hunt.jobs import Job, log_uniform, pick, shape_of

SPREADS = "uniform", "normal", "few-valued", "sorted"
_FEW = 16  # the distinct keys of a few-valued array
_DTYPES = "float32", "float32", "int32", "int32", "float64", "bfloat16", "int8"


def draw_keys(rng, spread, shape, dtype):
    scale = np.iinfo(dtype).max / 8 if jnp.issubdtype(dtype, jnp.integer) else 1
    if spread == "few-valued":
        return rng.choice(draw_keys(rng, "uniform", _FEW, dtype), shape)
    keys = scale * (rng.standard_normal(shape) if spread == "normal" else rng.random(shape))
    return (np.sort(keys) if spread == "sorted" else keys).astype(dtype)


def _by_key(module, keys, values):
    if module is jaxcompact:
        return jaxcompact.sort_by(keys, values)
    return lax.sort((keys, values), num_keys=1)


def draw_sort(rng, elements):
    name = pick(rng, ["sort", "argsort", "lexsort", "unique", "sort_by"])
    dtype, spread = jnp.dtype(pick(rng, _DTYPES)), pick(rng, SPREADS)
    shape = shape_of(rng, elements, 1 if name in ("unique", "sort_by") else pick(rng, [1, 2, 3]))
    axis, descending = int(rng.integers(len(shape))), bool(rng.random() < 0.25)
    size = log_uniform(rng, 1, elements)
    call = {
        "sort": lambda m, x: m.sort(x, axis, descending=descending),
        "argsort": lambda m, x: m.argsort(x, axis, descending=descending),
        "lexsort": lambda m, *keys: m.lexsort(keys, axis),
        "unique": lambda m, x: m.unique(
            x, return_inverse=descending, return_counts=True, size=size
        ),
        "sort_by": _by_key,
    }[name]
    count = 2 if name in ("lexsort", "sort_by") else 1
    arrays = lambda: [draw_keys(rng, spread, shape, dtype) for _ in range(count)]
    spellings = {OURS: functools.partial(call, jaxcompact), "jnp": functools.partial(call, jnp)}
    return Job(f"{name} of {spread} {dtype}{list(shape)}, axis {axis}", spellings, arrays, "jnp")
