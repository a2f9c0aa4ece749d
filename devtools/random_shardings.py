"""Random calls on random meshes, each with NumPy's answer.

A call maps a function of rows over a batch. Each operand gets a sharding of its own.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxcompact

_MESH_SHAPES = (2,), (4,), (8,), (2, 2), (2, 4), (4, 2), (2, 2, 2)
_GROUPS = 7


def _padded(rows, size):
    return np.concatenate([rows, np.zeros((size, *rows.shape[1:]), rows.dtype)])[:size]


def _in_turn(step, rows):
    results = [rows[0]]
    for row in rows[1:]:
        results.append(step(results[-1], row))
    return np.array(results)


def _recurrence(decay, drive):
    compose = lambda before, row: (0, row[0] * before[1] + row[1])
    return _in_turn(compose, np.stack([decay, drive], 1).astype(float))[:, 1]


def _recurrence_gradient(decay, drive):
    """That of the sum of the states."""
    to_drive = _recurrence(np.roll(decay, -1)[::-1], np.ones_like(drive))[::-1]
    return to_drive * np.pad(_recurrence(decay, drive)[:-1], (1, 0)), to_drive


def _sums_with_resets(x, resets):
    before = x.cumsum() - x
    return before - before[np.maximum.accumulate(resets * np.arange(len(x)))]


def _expanded(mask, rows):
    ranks = mask.cumsum() - 1
    return np.where(mask & (ranks < len(rows)), rows[ranks.clip(0, len(rows) - 1)], 0)


def _gradient(fn):
    return lambda *args: jax.grad(lambda last: (fn(*args[:-1], last) ** 2).sum())(args[-1])


def _calls(size):
    """For each name: the kinds of its operands, the call on one row, and the same in NumPy."""
    j, compress = jaxcompact, functools.partial(jaxcompact.compress, size=size)
    total = lambda fn: lambda *args: fn(*args).sum()
    return {
        "nonzero": (
            "mask",
            lambda m: j.flatnonzero(m, size=size, return_count=True),
            lambda m: (_padded(np.flatnonzero(m), size), m.sum()),
        ),
        "findall": (
            "floats",
            lambda x: j.findall(lambda v: v < x[0], x, size=size),
            lambda x: _padded(np.flatnonzero(x < x[0]), size),
        ),
        "coordinates": (
            "rows",
            lambda x: j.nonzero(x > 7, size=size),
            lambda x: [_padded(axis, size) for axis in np.nonzero(x > 7)],
        ),
        "count": (
            "floats",
            lambda x: j.findall(lambda v: v <= 0, x, size=1, return_count=True)[1],
            lambda x: (x <= 0).sum(),
        ),
        "compress": ("mask floats", compress, lambda m, x: _padded(x[m], size)),
        "compact rows": (
            "mask rows integers",
            lambda m, *values: j.compact(m, values, size=size).values,
            lambda m, *values: [_padded(x[m], size) for x in values],
        ),
        "gradient of compress": (
            "mask floats",
            _gradient(compress),
            lambda m, x: 2 * x * (m & (m.cumsum() <= size)),
        ),
        "expand": (
            "mask floats",
            lambda m, x: j.expand(m, x[:size]),
            lambda m, x: _expanded(m, x[:size]),
        ),
        "cumsum": ("floats", j.cumsum, np.cumsum),
        "reverse cumsum of rows": (
            "rows",
            lambda x: j.cumsum(x, 0, reverse=True),
            lambda x: x[::-1].cumsum(0)[::-1],
        ),
        "exclusive cumsum with resets": (
            "floats mask",
            lambda x, m: j.cumsum(x, exclusive=True, resets=m),
            _sums_with_resets,
        ),
        "reverse cummax": (
            "integers",
            lambda x: j.cummax(x, reverse=True),
            lambda x: np.maximum.accumulate(x[::-1])[::-1],
        ),
        "cumprod": ("signs", j.cumprod, np.cumprod),
        "recurrence": ("signs floats", j.linear_recurrence, _recurrence),
        "gradient of a recurrence": (
            "signs floats",
            jax.grad(total(j.linear_recurrence), (0, 1)),
            _recurrence_gradient,
        ),
        "matrix products": (
            "matrices",
            lambda x: j.associative_scan(jnp.matmul, x),
            lambda x: _in_turn(np.matmul, x),
        ),
        "segment_reduce": (
            "floats offsets",
            lambda x, at: j.segment_reduce(jnp.add, x, at, init=0),
            lambda x, at: np.diff(np.pad(x.cumsum(), (1, 0))[at]),
        ),
        "repeat": (
            "floats integers",
            lambda x, k: j.repeat(x, k % 2 + 1, total_repeat_length=size),
            lambda x, k: x.repeat(k % 2 + 1)[:size],
        ),
        "group_by": (
            "integers",
            lambda k: j.group_by(k % _GROUPS, num_groups=_GROUPS).indices,
            lambda k: np.argsort(k % _GROUPS, stable=True),
        ),
        "run_lengths": (
            "mask",
            lambda m: j.run_lengths(m, size=size).starts[:1],
            lambda m: np.zeros(1),
        ),
        "argsort": ("floats", j.argsort, lambda x: np.argsort(x, stable=True)),
        "sort": ("integers", j.sort, np.sort),
    }


NAMES = list(_calls(1))


def _draw_operand(rng, kind, batch, length):
    """Floats are small whole numbers, so that their sums are exact however they are grouped."""
    shape = batch, length
    whole = lambda *shape: rng.integers(-9, 10, shape).astype(np.float32)
    draw = {
        "mask": lambda: rng.random(shape) < rng.choice([0.02, 0.5, 0.9]),
        "floats": lambda: whole(*shape),
        "rows": lambda: whole(*shape, 4),
        "signs": lambda: rng.choice(np.float32([-1, 1]), shape),
        "integers": lambda: rng.integers(0, 1 << 20, shape, np.int32),
        "matrices": lambda: rng.integers(-9, 10, (*shape, 2, 2), np.int32) | np.eye(2, dtype="i"),
        "offsets": lambda: np.sort(rng.integers(0, length, (batch, 1 + length // 9 | 3), np.int32)),
    }
    return draw[kind]()


@dataclasses.dataclass(frozen=True)
class ShardedCall:
    label: str
    fn: Callable
    args: list
    in_numpy: Callable  # gives the leaves of the result


def draw_call(rng, name, elements, most_devices=8):
    """`elements` is roughly the size of the largest operand."""
    shapes = [shape for shape in _MESH_SHAPES if math.prod(shape) <= most_devices]
    shape = shapes[rng.integers(len(shapes))]
    # The batch of every operand is sharded over an explicit axis, as JAX demands.
    explicit = "i" if len(shape) > 1 and rng.random() < 0.3 else None
    axes = "ijk"[: len(shape)]
    kinds = [AxisType.Explicit if axis == explicit else AxisType.Auto for axis in axes]
    devices = rng.permutation(jax.devices("cpu")[: math.prod(shape)]).reshape(shape)
    mesh = Mesh(devices, tuple(axes), tuple(kinds))

    batch = int(rng.choice([1, 3, 8, 16, 50])) * (shape[0] if explicit else 1)
    length = max(8, int(elements * rng.uniform(0.5, 1)) // batch)
    length = length if rng.random() < 0.3 else length // 8 * 8
    size = max(1, int(length * rng.choice([0.01, 0.2, 1])))
    operand_kinds, of_row, in_numpy = _calls(size)[name]
    arrays = [_draw_operand(rng, kind, batch, length) for kind in operand_kinds.split()]

    def draw_spec(x):
        spec = [[explicit] if explicit and k == 0 else [] for k in range(x.ndim)]
        for axis in rng.permutation(mesh.auto_axes).tolist():
            if rng.random() < 0.75:
                spec[rng.integers(x.ndim)].append(axis)
        return list(map(tuple, spec))

    specs = list(map(draw_spec, arrays))
    args, constraints = zip(*map(functools.partial(_place, mesh), arrays, specs), strict=True)

    def fn(*args):
        return jax.vmap(of_row)(*map(operator.call, constraints, args))

    def expected():
        rows = [jax.tree.leaves(in_numpy(*row)) for row in zip(*arrays, strict=True)]
        return list(map(np.stack, zip(*rows, strict=True)))

    operands = ", ".join(f"{x.shape} {jax.P(*spec)}" for x, spec in zip(arrays, specs, strict=True))
    label = f"{name}, size {size}, mesh {shape}{' mixed' * bool(explicit)}: {operands}"
    return ShardedCall(label, fn, list(args), expected)


def _place(mesh, x, spec):
    """JAX shards an argument only evenly. An uneven sharding takes a constraint inside the call."""
    counts = [math.prod(mesh.shape[axis] for axis in axes) for axes in spec]
    if not np.mod(x.shape, counts).any():
        return jax.device_put(x, NamedSharding(mesh, jax.P(*spec))), lambda x: x
    explicit = jax.P(mesh.explicit_axes)
    constrain = lambda x: jax.lax.with_sharding_constraint(x, jax.P(*spec))
    if axes := mesh.explicit_axes:
        constrain = jax.sharding.auto_axes(constrain, axes=axes, out_sharding=explicit)

    def unevenly(x):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return constrain(x)

    return jax.device_put(x, NamedSharding(mesh, explicit)), unevenly
