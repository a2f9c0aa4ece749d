"""`top_k` with the vector kernels and without, beside lax, NumPy's argpartition and a maximum.

The first two return sorted values and indices. argpartition returns only indices, in any order.
"""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcompact
from benchmarks.harness.race import Case, Contender, jitted
from benchmarks.hunt.sorts import SPREADS, draw_keys
from benchmarks.suites.simd import both_paths

_DTYPES = "float32", "int32", "bfloat16"
_ROW_LENGTHS = 32, 256, 4096, 131_072


def cases(settings, _peers):
    elements = sorted(settings.lengths)[len(settings.lengths) // 2]
    batches = [(elements // length, length) for length in _ROW_LENGTHS if length < elements]
    for shape in *((n,) for n in settings.lengths), *batches:
        length = shape[-1]
        ks = sorted({k for k in (1, 10, 100, length // 20, length // 2) if 0 < 2 * k <= length})
        for k, dtype, spread in itertools.product(ks, _DTYPES, SPREADS[1:]):
            group, label = f"top_k, {dtype}, {spread}", f"{list(shape)}, k={k}"
            if re.search(settings.only, f"{group}, {label}"):
                keys = draw_keys(np.random.default_rng(0), spread, shape, jnp.dtype(dtype))
                yield _case(group, label, keys, k)


def _case(group, label, keys, k):
    contenders = both_paths(lambda x: jaxcompact.top_k(x, k), keys)
    contenders["lax"] = jitted(lambda x: lax.top_k(x, k), keys)
    if keys.dtype.kind in "fi":
        by_numpy = functools.partial(np.argpartition, keys, -k)
        contenders["argpartition"] = Contender(by_numpy, None, on_device=False)
    if k <= 100 and keys.shape[-1] >= 100_000:
        contenders["max"] = Contender(jitted(lambda x: x.max(-1), keys).call, None)
    return Case(group, label, jax.device_get(contenders["lax"].call()), contenders)


def figures(settings):
    return {}
