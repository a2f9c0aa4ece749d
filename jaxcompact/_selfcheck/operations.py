"""A call of each public operation, on random data that crosses tile edges, and NumPy's answer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxcompact
from jaxcompact._core.plans import TILE
from jaxcompact._install import takeover

_LONG_ROW, _LONG_ROWS, _SHORT_ROWS = (5 * TILE + 1013,), (3, 2 * TILE + 811), (37, 1001)
_CALLS = 3


class Check(NamedTuple):
    name: str
    run: Callable[..., Any]
    arguments: tuple[np.ndarray, ...]
    expected: Any
    tolerance: float = 0

    def problem(self) -> str | None:
        """What is wrong with the result on the default device, or None."""
        jitted = jax.jit(self.run)
        # Call several times, since on a GPU XLA runs only the later calls as a CUDA graph. Keep all
        # results alive, so that no call reuses a buffer that already holds the right answer.
        try:
            calls = jax.device_get([jitted(*self.arguments) for _ in range(_CALLS)])
        except Exception as error:  # Any error belongs in the report, so catch them all.
            return f"ERROR {type(error).__name__}: {str(error)[:300]}"
        results, expected = map(jax.tree.leaves, (calls, [self.expected] * _CALLS))
        for got, wanted in zip(results, expected, strict=True):
            if got.shape != np.shape(wanted):
                return f"MISMATCH: shape {got.shape}, not {np.shape(wanted)}"
            wrong = np.flatnonzero(~np.isclose(got, wanted, self.tolerance, self.tolerance))
            if wrong.size:
                return f"MISMATCH in {wrong.size} of {got.size} values, first at {wrong[0]}"
        return None


class InstalledCheck(Check):
    """A check that runs under `install()`, and then restores the previous state."""

    def problem(self) -> str | None:
        was_installed = takeover.is_installed
        jaxcompact.install()
        try:
            return super().problem()
        finally:
            if not was_installed:
                jaxcompact.uninstall()


def installed_check() -> Check:
    """JAX's own sort, scan and search, on an array that is long enough to be taken over."""
    x = np.random.default_rng(0).integers(-99, 100, 32 * TILE + 1013, np.int32)
    run = lambda x: (jnp.sort(x), jnp.cumsum(x), jnp.flatnonzero(x > 0, size=x.size))
    expected = np.sort(x), x.cumsum(), _padded(np.flatnonzero(x > 0), x.size)
    return InstalledCheck("install()", run, (x,), expected)


def checks() -> list[Check]:
    rng = np.random.default_rng(0)
    families = _index_checks, _value_checks, _scan_checks, _grouping_checks, _sort_checks
    return [check for family in families for check in family(rng)]


def _mask(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """A random mask whose density oscillates, so that some tiles are empty and some are full."""
    position = np.arange(np.prod(shape)).reshape(shape)
    return rng.random(shape) < 0.5 + 1.5 * np.sin(position / 5000)


def _padded(found: np.ndarray, size: int, fill: int = 0) -> np.ndarray:
    padding = np.full((size, *found.shape[1:]), fill, found.dtype)
    return np.concatenate([found, padding])[:size]


def _index_checks(rng: np.random.Generator) -> Iterator[Check]:
    mask = _mask(rng, _LONG_ROWS)
    rows = _padded(np.argwhere(mask), mask.size)
    yield Check("nonzero", partial(jaxcompact.nonzero, size=mask.size), (mask,), [*rows.T])
    yield Check("where", partial(jaxcompact.where, size=mask.size), (mask,), [*rows.T])
    yield Check("argwhere", partial(jaxcompact.argwhere, size=mask.size), (mask,), rows)

    x = rng.random(_LONG_ROW, np.float32)
    below = partial(jaxcompact.findall, lambda v: v < 0.25, size=2 * TILE)
    yield Check("findall (predicate)", below, (x,), _padded(np.flatnonzero(x < 0.25), 2 * TILE))
    x = x * _mask(rng, _LONG_ROW)
    first = partial(jaxcompact.flatnonzero, size=TILE + 5, return_count=True)
    yield Check("flatnonzero", first, (x,), (np.flatnonzero(x)[: TILE + 5], np.count_nonzero(x)))

    for shape in _LONG_ROWS, _SHORT_ROWS:
        masks, size = _mask(rng, shape), 2 * shape[1] // 3
        find = jax.vmap(partial(jaxcompact.findall, size=size, fill_value=-1))
        found = np.stack([_padded(np.flatnonzero(row), size, -1) for row in masks])
        yield Check("findall (vmap)", find, (masks,), found)


def _value_checks(rng: np.random.Generator) -> Iterator[Check]:
    mask, x, size = _mask(rng, _LONG_ROW), rng.random(_LONG_ROW, np.float32), 4 * TILE
    kept, narrow = _padded(x[mask], size), rng.integers(-99, 99, _LONG_ROW, np.int8)
    compress = partial(jaxcompact.compress, size=size)
    yield Check("compress", compress, (mask, x), kept)
    extract = partial(jaxcompact.extract, size=size)
    yield Check("extract", extract, (mask, narrow), _padded(narrow[mask], size))
    yield Check("expand", jaxcompact.expand, (mask, kept), x * mask)
    update = lambda mask, rows, into: jaxcompact.expand(mask, rows, into=into)
    yield Check("expand (into)", update, (mask, kept, -x), np.where(mask, x, -x))
    gradient = jax.grad(lambda mask, x: (compress(mask, x) ** 2).sum(), 1)
    yield Check("compress (gradient)", gradient, (mask, x), 2 * x * mask)

    points = rng.random((*_LONG_ROW, 3), np.float32)
    compact = lambda mask, *values: jaxcompact.compact(mask, values, size=size)
    indices = _padded(np.flatnonzero(mask), size, mask.size)
    expected = kept, _padded(points[mask], size), indices, mask.sum()
    yield Check("compact", compact, (mask, x, points), expected)


def _scan_checks(rng: np.random.Generator) -> Iterator[Check]:
    # Use small integers, whose float sums are exact in any order, so results compare exactly.
    small_integers = lambda shape, dtype: rng.integers(-99, 100, shape).astype(dtype)
    for shape, axis in (_LONG_ROWS, 1), (_SHORT_ROWS, 1), ((1001, 21), 1), ((3, 301, 37), 1):
        x = small_integers(shape, np.float32)
        yield Check("cumsum", partial(jaxcompact.cumsum, axis=axis), (x,), x.cumsum(axis))

    x = small_integers(_LONG_ROW, np.int32)
    rest = partial(jaxcompact.cumsum, reverse=True, exclusive=True)
    yield Check("cumsum (from the end)", rest, (x,), x.sum() - x.cumsum())
    yield Check("cumprod", jaxcompact.cumprod, (x | 1,), np.cumprod(x | 1, dtype=x.dtype))
    walk = x.cumsum().astype(np.float32)
    yield Check("cummax", jaxcompact.cummax, (walk,), np.maximum.accumulate(walk))
    yield Check("cummin", jaxcompact.cummin, (walk,), np.minimum.accumulate(walk))
    logs = rng.normal(size=_LONG_ROW).astype(np.float32)
    totals = np.logaddexp.accumulate(logs, dtype=np.float64)
    yield Check("cumlogsumexp", jaxcompact.cumlogsumexp, (logs,), totals, tolerance=1e-3)

    # An operator that doesn't commute: keep the latest value that is not zero.
    marks = x * (rng.random(_LONG_ROW) < 0.01)
    latest = partial(jaxcompact.associative_scan, lambda a, b: jax.lax.select(b != 0, b, a))
    source = np.maximum.accumulate(np.arange(marks.size) * (marks != 0))
    yield Check("associative_scan", latest, (marks,), marks[source])
    # Each matrix rotates by a multiple of 90 degrees, so a product rotates by the angles' sum.
    quarter, turns = np.array([[0, -1], [1, 0]], np.float32), rng.integers(0, 4, 3001)
    rotations = np.stack([np.linalg.matrix_power(quarter, k) for k in range(4)])
    products = partial(jaxcompact.associative_scan, jnp.matmul)
    expected = rotations[turns.cumsum() % 4]
    yield Check("associative_scan (matrices)", products, (rotations[turns],), expected)
    yield from _recurrence_checks(rng)


def _recurrence_checks(rng: np.random.Generator) -> Iterator[Check]:
    x = rng.integers(-99, 100, _LONG_ROW, np.int32)
    from_zero = partial(jaxcompact.cumulative_sum, include_initial=True)
    yield Check("cumulative_sum", from_zero, (x,), np.insert(x.cumsum(), 0, 0))
    odd = x | 1
    yield Check("cumulative_prod", jaxcompact.cumulative_prod, (odd,), odd.cumprod(dtype=x.dtype))
    resets = rng.random(_LONG_ROW) < 0.001
    start = np.maximum.accumulate(np.arange(x.size) * resets)
    by_segment = lambda x, resets: jaxcompact.cumsum(x, resets=resets)
    yield Check("cumsum (resets)", by_segment, (x, resets), x.cumsum() - (x.cumsum() - x)[start])

    # With decays of 1 and -1, each state is a signed sum of the inputs so far, which is exact.
    decay = rng.choice(np.array([-1, 1], np.float32), (301, 1))
    drive, signs = rng.integers(-99, 100, (301, 37)).astype(np.float32), decay.cumprod(0)
    states = signs * (signs * drive).cumsum(0)
    yield Check("linear_recurrence", jaxcompact.linear_recurrence, (decay, drive), states)
    gradient = jax.grad(lambda drive, decay: jaxcompact.linear_recurrence(decay, drive).sum())
    later_signs = signs[::-1].cumsum(0)[::-1]
    expected = np.broadcast_to(signs * later_signs, drive.shape)
    yield Check("linear_recurrence (gradient)", gradient, (drive, decay), expected)


def _grouping_checks(rng: np.random.Generator) -> Iterator[Check]:
    x = rng.random(_LONG_ROW, np.float32)
    for name, keys, groups in (
        ("group_by", rng.integers(0, 70, _LONG_ROW, np.int32), 70),
        ("group_by (booleans)", _mask(rng, _LONG_ROW), 2),
    ):
        order, counts = keys.argsort(stable=True), np.bincount(keys)
        expected = x[order], order, order.argsort(), counts, np.insert(counts.cumsum(), 0, 0)
        group = partial(jaxcompact.group_by, num_groups=groups)
        yield Check(name, group, (keys, x), expected)

    counts = rng.integers(0, 4, _LONG_ROW, np.int32)
    repeat = partial(jaxcompact.repeat, total_repeat_length=int(counts.sum()))
    yield Check("repeat", repeat, (x, counts), x.repeat(counts))
    ascending = np.sort(x).repeat(counts)
    values, starts, ids, lengths = np.unique(ascending, True, True, True)
    find_runs = partial(jaxcompact.run_lengths, size=values.size)
    yield Check("run_lengths", find_runs, (ascending,), (values, starts, lengths, ids, values.size))

    # Nine offsets span the array and 3,000 lie in its first tile, giving long and empty segments.
    ends = rng.integers(0, [x.size] * 9 + [TILE] * 3000)
    offsets = np.sort(ends).astype(np.int32)
    small_integers = rng.integers(-99, 100, x.size).astype(x.dtype)
    add_up = partial(jaxcompact.segment_reduce, jnp.add, init=0)
    sums = np.diff(np.insert(small_integers.cumsum(), 0, 0)[offsets])
    yield Check("segment_reduce", add_up, (small_integers, offsets), sums)


def _sort_checks(rng: np.random.Generator) -> Iterator[Check]:
    x = rng.standard_normal(_LONG_ROW, np.float32).round(2)
    ids, order = rng.integers(0, 99, _LONG_ROW, np.int32), x.argsort(stable=True)
    yield Check("sort", jaxcompact.sort, (x,), x[order])
    yield Check("argsort", jaxcompact.argsort, (x,), order)
    largest = (-x).argsort(stable=True)[:99]
    yield Check("top_k", partial(jaxcompact.top_k, k=99), (x,), (x[largest], largest))
    yield Check("sort_by", jaxcompact.sort_by, (x, ids), (x[order], ids[order]))
    yield Check("lexsort", lambda *keys: jaxcompact.lexsort(keys), (x, ids), np.lexsort((x, ids)))
    values, counts = np.unique(ids, return_counts=True)
    unique = partial(jaxcompact.unique, return_counts=True, size=values.size)
    yield Check("unique", unique, (ids,), (values, counts))
