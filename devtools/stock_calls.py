"""Random calls of every public function of JAX's that reaches a primitive which `install` takes."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import jax.scipy.stats
import numpy as np
from jax import lax
from jax.experimental import sparse

import jaxcompact
from jaxcompact._install import limits

NO_LIMITS = limits.Limits(*(0 for _ in dataclasses.fields(limits.Limits)))


@contextlib.contextmanager
def installed(sizes=None):
    """`sizes` replaces the limits from which on a call is taken over."""
    with mock.patch.object(limits, "LIMITS", sizes or limits.LIMITS):
        jaxcompact.install()
        try:
            yield
        finally:
            jaxcompact.uninstall()


class Stock(NamedTuple):
    call: Callable  # of an array, an axis and a size that is at most the array's
    kinds: str = "fi"  # those of the array's dtype that it takes: float, integer or boolean
    rounds: bool = False  # whether it has a scan of floats
    is_flat: bool = False  # whether the array must have one axis


def _key():
    return jax.random.key(0)


def _halves(x):
    return x[: len(x) // 2], x[len(x) // 2 :]


def _as_matrix(x):
    return jnp.where(x > 0, x, 0).reshape(len(x), -1)


def _sum_duplicates(x, _axis, size):
    cells = (abs(x) * 7).astype(np.int32)
    matrix = sparse.BCOO((cells, jnp.stack([cells % 31, cells[::-1] % 37], 1)), shape=(31, 37))
    return jax.tree.leaves(matrix.sum_duplicates(nse=size))


def _near_one(x):
    """Their product stays in range."""
    return (
        1 + x / (len(x.ravel()) * abs(x).max() + 1).astype(x.dtype)
        if x.dtype.kind != "i"
        else x | 1
    )


SORTS = {
    "sort": Stock(lambda x, axis, _: jnp.sort(x, axis), "fib"),
    "sort, descending, its first few": Stock(
        lambda x, axis, _: jnp.sort(x, axis, descending=True)[:9]
    ),
    "unstable sort": Stock(lambda x, axis, _: jnp.sort(x, axis, stable=False)),
    "argsort": Stock(lambda x, axis, _: jnp.argsort(x, axis), "fib"),
    "argsort, descending": Stock(lambda x, axis, _: jnp.argsort(x, axis, descending=True), "fib"),
    "lexsort": Stock(lambda x, axis, _: jnp.lexsort((x[::-1], x > 0), axis)),
    "top_k": Stock(lambda x, axis, size: lax.top_k(x, size % x.shape[axis] + 1, axis=axis), "fib"),
    "approx_max_k": Stock(
        lambda x, axis, size: lax.approx_max_k(x.astype("f"), size % x.shape[axis] // 2 + 1, axis)
    ),
    "partition": Stock(lambda x, axis, size: jnp.partition(x, size % x.shape[axis], axis)),
    "argpartition": Stock(lambda x, axis, size: jnp.argpartition(x, size % x.shape[axis], axis)),
    "sort_key_val": Stock(lambda x, axis, _: lax.sort_key_val(x, x[::-1], axis), "fib"),
    "sort_complex": Stock(lambda x, *_: jnp.sort_complex(x), "f"),
    "median": Stock(lambda x, axis, _: jnp.median(x, axis)),
    "nanmedian": Stock(lambda x, axis, _: jnp.nanmedian(x, axis), "f"),
    "percentile": Stock(lambda x, axis, _: jnp.percentile(x, jnp.array([10.0, 90.0]), axis)),
    "nanquantile": Stock(lambda x, axis, _: jnp.nanquantile(x, 0.25, axis), "f"),
    "searchsorted": Stock(
        lambda x, *_: jnp.searchsorted(jnp.sort(x), x, method="sort"), is_flat=True
    ),
    "rankdata": Stock(lambda x, axis, _: jax.scipy.stats.rankdata(x, axis=axis)),
    "mode": Stock(lambda x, axis, _: jax.scipy.stats.mode(x, axis)),
    "permutation": Stock(lambda x, axis, _: jax.random.permutation(_key(), x, axis, True), "fib"),
    "choice": Stock(lambda x, _, size: jax.random.choice(_key(), x, (size,), False), is_flat=True),
    "unique": Stock(lambda x, _, size: jnp.unique(x, True, True, True, size=size), "fib"),
    "unique_counts": Stock(lambda x, _, size: jnp.unique_counts(x, size=size)),
    "union1d": Stock(lambda x, _, size: jnp.union1d(*_halves(x), size=size), is_flat=True),
    "intersect1d": Stock(lambda x, _, size: jnp.intersect1d(*_halves(x), size=size), is_flat=True),
    "setxor1d": Stock(lambda x, _, size: jnp.setxor1d(*_halves(x), size=size), is_flat=True),
    "setdiff1d": Stock(lambda x, _, size: jnp.setdiff1d(x, x[:5], size=size), is_flat=True),
    "isin": Stock(lambda x, *_: jnp.isin(*_halves(x), method="sort"), is_flat=True),
    "compress": Stock(lambda x, _, size: jnp.compress(x > 0, x, size=size), is_flat=True),
    "extract": Stock(lambda x, _, size: jnp.extract(x > 0, x, size=size, fill_value=7)),
    "BCOO.sum_duplicates": Stock(_sum_duplicates, "i", is_flat=True),
}
SCANS = {
    "cumsum": Stock(lambda x, axis, _: jnp.cumsum(x, axis), "fib", rounds=True),
    "lax.cumsum, in reverse": Stock(lambda x, axis, _: lax.cumsum(x, axis, True), rounds=True),
    "nancumsum": Stock(lambda x, axis, _: jnp.nancumsum(x, axis), "f", rounds=True),
    "cumulative_sum": Stock(
        lambda x, axis, _: jnp.cumulative_sum(x, axis=axis, include_initial=True), rounds=True
    ),
    "add.accumulate": Stock(lambda x, axis, _: jnp.add.accumulate(x, axis), rounds=True),
    "cumprod": Stock(lambda x, axis, _: jnp.cumprod(_near_one(x), axis), rounds=True),
    "nancumprod": Stock(lambda x, axis, _: jnp.nancumprod(_near_one(x), axis), "f", rounds=True),
    "cummax": Stock(lambda x, axis, _: lax.cummax(x, axis)),
    "cummin, in reverse": Stock(lambda x, axis, _: lax.cummin(x, axis, True)),
    "cumlogsumexp": Stock(lambda x, axis, _: lax.cumlogsumexp(x, axis), "f", rounds=True),
    "unwrap": Stock(lambda x, axis, _: jnp.unwrap(x * 3, axis=axis), "f", rounds=True),
    "repeat": Stock(
        lambda x, _, size: jnp.repeat(x, (x > 0).astype(int) * 2, total_repeat_length=size),
        is_flat=True,
    ),
}
SEARCHES = {
    "nonzero": Stock(lambda x, _, size: jnp.nonzero(x, size=size), "fib"),
    "the method nonzero": Stock(lambda x, _, size: (x > 0).nonzero(size=size, fill_value=-1)),
    "flatnonzero": Stock(
        lambda x, _, size: jnp.flatnonzero(x > 0, size=size, fill_value=x.argmax())
    ),
    "argwhere": Stock(lambda x, _, size: jnp.argwhere(x, size=size, fill_value=3), "b"),
    "where": Stock(lambda x, _, size: jnp.where(x, size=size)[-1], "b"),
    "place": Stock(lambda x, *_: jnp.place(x, x > 0, x[:3], inplace=False), is_flat=True),
    "BCOO.fromdense": Stock(
        lambda x, _, size: jax.tree.leaves(sparse.BCOO.fromdense(_as_matrix(x), nse=size))
    ),
    "BCSR.fromdense": Stock(
        lambda x, _, size: jax.tree.leaves(sparse.BCSR.fromdense(_as_matrix(x), nse=size))
    ),
}
STOCK = SORTS | SCANS | SEARCHES
_DTYPES = {
    "f": ["float32", "float32", "float32", "float64", "bfloat16"],
    "i": ["int32", "int32", "int32", "int64", "int16", "int8"],
    "b": ["bool"],
}


def draw_dtype(rng, stock):
    return jnp.dtype(rng.choice(_DTYPES[rng.choice(list(stock.kinds))]))


def draw_array(rng, spread, shape, dtype):
    """Numbers of both signs. `spread` is "random", "few-valued" or "sorted"."""
    values = rng.standard_normal(math.prod(shape))
    values = rng.choice(values[:16], values.size) if spread == "few-valued" else values
    values = (np.sort(values) if spread == "sorted" else values).reshape(shape)
    if dtype == np.bool_:
        return values > rng.uniform(-1.5, 2.5)
    scale = min(np.iinfo(dtype).max / 8, 1e6) if dtype.kind == "i" else 1
    return (values * scale).astype(dtype)


def is_as_accurate(fn, arrays, before, after, rounds):
    """Whether the results have the same bits, but for floats of a call that `rounds`.

    Those may instead be about as near as before to stock JAX's result in float64.
    """
    before, after = (jax.tree.leaves(jax.device_get(x)) for x in (before, after))
    pairs = list(zip(before, after, strict=True))
    if any((a.dtype, a.shape) != (b.dtype, b.shape) for a, b in pairs):
        return False
    differing = [k for k, (a, b) in enumerate(pairs) if a.tobytes() != b.tobytes()]
    is_float = lambda x: jnp.issubdtype(x.dtype, jnp.floating)
    if not (differing and rounds and all(is_float(before[k]) for k in differing)):
        return not differing
    with jax.enable_x64(True):
        exact = jax.tree.leaves(
            jax.jit(fn)(*(x.astype(float) if is_float(x) else x for x in arrays))
        )

    def is_near(k):
        error = lambda x: np.linalg.norm(np.ravel(x.astype(float) - np.asarray(exact[k], float)))
        # In float64 the reference has rounded as stock JAX has, so it can't judge the last digits.
        digits = (
            1e-12 if before[k].dtype == np.float64 else 2 * float(jnp.finfo(before[k].dtype).eps)
        )
        return error(after[k]) <= 1.5 * error(before[k]) + digits * error(np.zeros(()))

    return all(map(is_near, differing))
