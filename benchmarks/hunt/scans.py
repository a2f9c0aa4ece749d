"""Draws a scan, and spells it with jaxcompact, with lax's tree and with lax.scan."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcompact
from benchmarks.harness.race import OURS
from benchmarks.hunt.jobs import Job, numbers, pick, shape_of

SERIAL = "lax.scan"
REALS = ("float32", "float32", "float32", "bfloat16", "float64")
NUMBERS = (*REALS, "int32", "complex64")


class Kind(NamedTuple):
    combine: Callable  # of two sequences of leaves
    leaves: Callable  # of a generator, a shape and a dtype
    identity: tuple  # where lax.scan starts; a matrix is this multiple of the unit matrix
    dtypes: tuple[str, ...] = REALS
    used: tuple[int, ...] | None = None  # the results that the caller takes; by default all
    sides: tuple[int, ...] = ()  # Its elements are matrices, with one of these sides.


def _plain(count):
    return lambda rng, shape, dtype: [numbers(rng, shape, dtype) for _ in range(count)]


def _near_one(rng, shape, dtype):
    """Factors whose products neither overflow nor vanish."""
    signs = rng.choice([-1, 1], shape)
    if jnp.issubdtype(dtype, jnp.floating):
        return [(signs * np.exp(rng.normal(0, 1e-4, shape))).astype(dtype)]
    return [signs.astype(dtype)]


def _decay_and_drive(rng, shape, dtype):
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    decay = rng.choice([-1, 1], shape) if is_integer else rng.uniform(0.5, 1, shape)
    return [decay.astype(dtype), numbers(rng, shape, dtype)]


def _two_decays_and_drives(*form):
    return _decay_and_drive(*form) + _decay_and_drive(*form)


def _values_and_labels(rng, shape, dtype):
    return [numbers(rng, shape, dtype), numbers(rng, shape, "int32")]


def _samples(rng, shape, dtype):
    return [np.ones(shape, dtype), numbers(rng, shape, dtype), np.zeros(shape, dtype)]


def _rotations(rng, shape, dtype):
    """Signed permutations, whose products are exact."""
    *batch, side, _ = shape
    pool = np.eye(side)[np.argsort(rng.random((64, side)))] * rng.choice([-1, 1], (64, side, 1))
    return [pool.astype(dtype)[rng.integers(64, size=batch)]]


def _matrices_and_vectors(rng, shape, dtype):
    decays = (0.9 * _rotations(rng, shape, dtype)[0]).astype(dtype)
    return [decays, numbers(rng, shape[:-1], dtype)]


def _unit_quaternions(rng, shape, dtype):
    return list(np.moveaxis(np.eye(4, dtype=dtype)[rng.integers(4, size=shape)], -1, 0))


def compose(f, g):
    return f[0] * g[0], g[0] * f[1] + g[1]


def _two_recurrences(f, g):
    return *compose(f[:2], g[:2]), *compose(f[2:], g[2:])


def _argmax(a, b):
    return [jnp.where(b[0] > a[0], y, x) for x, y in zip(a, b, strict=True)]


def _welford(a, b):
    count, gap = a[0] + b[0], b[1] - a[1]
    return count, a[1] + gap * b[0] / count, a[2] + b[2] + gap * gap * a[0] * b[0] / count


def _weighted_mean(a, b):
    """Its guard decides on a rounded sum, so it can't be computed in wider floats."""
    weight = a[0] + b[0]
    return weight, (a[0] * a[1] + b[0] * b[1]) / jnp.where(weight > 0, weight, 1)


def _online_softmax(a, b):
    peak = jnp.maximum(a[0], b[0])
    return peak, a[1] * jnp.exp(a[0] - peak) + b[1] * jnp.exp(b[0] - peak)


def _quaternion_product(p, q):
    (a, b, c, d), (e, f, g, h) = p, q
    return (
        a * e - b * f - c * g - d * h,
        a * f + b * e + c * h - d * g,
        a * g - b * h + c * e + d * f,
        a * h + b * g - c * f + d * e,
    )


def _affine_maps(f, g):
    return g[0] @ f[0], (g[0] @ f[1][..., None])[..., 0] + g[1]


def _latest(prefers):
    """A maximum or a minimum whose gradient at a tie goes to the later element, as ours does."""
    return lambda a, b: [jnp.where(prefers(b[0], a[0]), b[0], a[0])]


_SINGLE = ("float32",)
_FAR = 1e9  # beyond every element; unlike inf, it spoils no gradient
KINDS = {
    "cumsum": Kind(lambda a, b: [a[0] + b[0]], _plain(1), (0,), NUMBERS),
    "cumprod": Kind(lambda a, b: [a[0] * b[0]], _near_one, (1,), NUMBERS),
    "cummax": Kind(_latest(jnp.greater_equal), _plain(1), (-_FAR,), (*REALS, "int32")),
    "cummin": Kind(_latest(jnp.less_equal), _plain(1), (_FAR,), (*REALS, "int32")),
    "cumlogsumexp": Kind(lambda a, b: [jnp.logaddexp(a[0], b[0])], _plain(1), (-_FAR,)),
    "linear_recurrence": Kind(compose, _decay_and_drive, (1, 0), NUMBERS, used=(1,)),
    "pairs": Kind(compose, _decay_and_drive, (1, 0), NUMBERS, used=(1,)),
    "four leaves": Kind(_two_recurrences, _two_decays_and_drives, (1, 0, 1, 0)),
    "argmax": Kind(_argmax, _values_and_labels, (-_FAR, 0)),
    "variance": Kind(_welford, _samples, (0, 0, 0), ("float32", "float32", "float64")),
    "guarded mean": Kind(_weighted_mean, lambda *form: _samples(*form)[:2], (0, 0), _SINGLE, (1,)),
    "softmax": Kind(_online_softmax, lambda *form: _samples(*form)[1::-1], (-_FAR, 0), _SINGLE),
    "quaternions": Kind(_quaternion_product, _unit_quaternions, (1, 0, 0, 0), _SINGLE),
    "matrices": Kind(lambda a, b: [a[0] @ b[0]], _rotations, (1,), _SINGLE, None, (2, 3, 4, 8, 16)),
    "affine maps": Kind(_affine_maps, _matrices_and_vectors, (1, 0), _SINGLE, (1,), (2, 4, 8)),
}
_IN_LAX = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")


def draw_scan(rng, elements):
    name = pick(rng, [*KINDS, "cumsum", "linear_recurrence"])
    kind = KINDS[name]
    matrix = (pick(rng, kind.sides),) * 2 if kind.sides else ()
    shape = shape_of(rng, max(elements // math.prod(matrix), 2), rng.integers(1, 4))
    return scan_job(
        rng,
        name,
        pick(rng, kind.dtypes),
        shape + matrix,
        axis=int(rng.integers(len(shape))),
        reverse=rng.random() < 0.25,
        has_resets=name in (*_IN_LAX, "linear_recurrence") and rng.random() < 0.2,
        shares_decay=name == "linear_recurrence" and rng.random() < 0.3,
    )


def scan_job(rng, name, dtype, shape, axis, reverse=False, has_resets=False, shares_decay=False):
    kind = KINDS[name]
    combine = _segmented(kind.combine) if has_resets else kind.combine
    decay = tuple(slice(1 if shares_decay and rng.random() < 0.6 else None) for _ in shape)

    def arrays():
        first, *others = kind.leaves(rng, shape, jnp.dtype(dtype))
        return [first[decay], *others, *([rng.random(shape) < 0.02] if has_resets else [])]

    def ours(*leaves):
        resets = leaves[-1] if has_resets else None
        if name in _IN_LAX:
            return [getattr(jaxcompact, name)(leaves[0], axis, reverse=reverse, resets=resets)]
        if name == "linear_recurrence":
            a, b, *_ = leaves
            return [None, jaxcompact.linear_recurrence(a, b, axis, reverse=reverse, resets=resets)]
        return jaxcompact.associative_scan(combine, leaves, reverse, axis)

    def by_tree(*leaves):
        leaves = [_full_length(x, axis, shape[axis]) for x in leaves]
        return lax.associative_scan(lambda a, b: list(combine(a, b)), leaves, reverse, axis)

    spellings = {
        OURS: ours,
        "tree": by_tree,
        SERIAL: functools.partial(_serially, kind, combine, axis, shape[axis], reverse),
    }
    if name in _IN_LAX and not has_resets:
        spellings[f"lax.{name}"] = lambda x: [getattr(lax, name)(x, axis, reverse)]
    used = (0,) if name in _IN_LAX else kind.used
    notes = {"reversed": reverse, "with resets": has_resets, "a shared decay": shares_decay}
    label = ", ".join([f"{name} of {dtype}{list(shape)}, axis {axis}", *filter(notes.get, notes)])
    return Job(label, {k: _only(used, fn) for k, fn in spellings.items()}, arrays, SERIAL, True)


def _only(used, fn):
    return lambda *leaves: [y for k, y in enumerate(fn(*leaves)) if used is None or k in used]


def _segmented(combine):
    """Only the last result before the flags is reset. A recurrence's product then goes unread."""

    def segmented(a, b):
        *others, last = combine(a, b)
        return [*others, jnp.where(b[-1], b[-2], last), a[-1] | b[-1]]

    return segmented


def _full_length(x, axis, length):
    return jnp.broadcast_to(x, (*x.shape[:axis], length, *x.shape[axis + 1 :]))


def _serially(kind, combine, axis, length, reverse, *leaves):
    """It runs half floats as float32, since XLA would convert the whole array at every step."""
    wide = [x.astype(np.float32) if x.dtype == jnp.bfloat16 else x for x in leaves]
    rows = [jnp.moveaxis(_full_length(x, axis, length), axis, 0) for x in wide]
    start = [
        jnp.full_like(x[0], value) for x, value in zip(rows, [*kind.identity, 0], strict=False)
    ]
    if kind.sides:
        start[0] = start[0] * jnp.broadcast_to(
            jnp.eye(start[0].shape[-1], dtype=bool), start[0].shape
        )
    step = lambda carry, row: (list(combine(carry, row)),) * 2
    _, results = lax.scan(step, start, rows, reverse=reverse)
    return [jnp.moveaxis(y, 0, axis).astype(x.dtype) for x, y in zip(leaves, results, strict=True)]
