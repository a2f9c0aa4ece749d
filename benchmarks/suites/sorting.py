"""Sorts of long rows and of batches, with the vector kernels and without, beside their peers.

NumPy's and Polars's argsorts are their default ones, which need not be stable.
"""

import functools
import importlib.util
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np

import jaxcompact
from benchmarks.harness.race import OURS, Case, Contender, jitted
from benchmarks.hunt.sorts import SPREADS, draw_keys
from benchmarks.suites.simd import both_paths

DTYPES = "int8", "int16", "int32", "float32", "int64", "float64"
_ROW_LENGTHS = 8, 64, 512, 4096


def cases(settings, _peers):
    rows = [(max(min(settings.lengths) // length, 1), length) for length in _ROW_LENGTHS]
    shapes = [*((n,) for n in settings.lengths), *rows]
    names = "sort", "argsort", "unique with counts", "unique with the inverse"
    for name, shape, dtype, spread in itertools.product(names, shapes, DTYPES, SPREADS):
        group = f"{name}{' of rows' * (len(shape) > 1)}, {dtype}"
        label = f"{list(shape)}, {spread}"
        if re.search(settings.only, f"{group}, {label}") and not ("unique" in name and shape[1:]):
            with jax.enable_x64("64" in dtype):
                keys = draw_keys(np.random.default_rng(0), spread, shape, dtype)
                yield (_unique_case if "unique" in name else _sort_case)(name, group, label, keys)


def _sort_case(name, group, label, keys):
    contenders = both_paths(getattr(jaxcompact, name), keys)
    contenders["jnp"] = jitted(getattr(jnp, name), keys)
    contenders["numpy"] = Contender(functools.partial(getattr(np, name), keys), None, False)
    if keys.ndim == 1 and importlib.util.find_spec("polars"):
        series = importlib.import_module("polars").Series(keys)
        contenders["polars"] = Contender(
            series.sort if name == "sort" else series.arg_sort, None, False
        )
    return Case(group, label, jax.device_get(contenders["jnp"].call()), contenders)


def _unique_case(name, group, label, keys):
    wanted = {"return_counts" if "counts" in name else "return_inverse": True}
    expected = np.unique(keys, **wanted)
    ours, theirs = (
        functools.partial(m.unique, size=expected[0].size, **wanted) for m in (jaxcompact, jnp)
    )
    return Case(group, label, expected, {**both_paths(ours, keys), "jnp": jitted(theirs, keys)})


def figures(settings):
    keys = jax.ShapeDtypeStruct((max(settings.lengths),), np.float32)
    scratch = lambda fn: jax.jit(fn).lower(keys).compile().memory_analysis().temp_size_in_bytes
    per_key = lambda module: scratch(module.argsort) / keys.size
    return {
        "scratch bytes per key, argsort of float32": {
            OURS: per_key(jaxcompact),
            "jnp": per_key(jnp),
        }
    }
