"""Calls along a sharded axis, compiled for CPU devices, and calls on a batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding

import jaxcompact

CALLS = {
    "nonzero": lambda module, size, mask, x: module.nonzero(mask, size=size),
    "compress": lambda module, size, mask, x: module.compress(mask, x, size=size),
    "cumsum": lambda module, size, mask, x: module.cumsum(x),
}


def sharded_over(devices, kind):
    mesh = jax.make_mesh((devices,), ("i",), (kind,), devices=jax.devices("cpu")[:devices])
    return NamedSharding(mesh, jax.P("i"))


def compile_call(name, module, devices, length, size):
    """jnp gets an auto mesh, since on an explicit one it raises."""
    sharding = sharded_over(devices, AxisType.Auto if module is jnp else AxisType.Explicit)
    args = [jax.ShapeDtypeStruct((length,), t, sharding=sharding) for t in (bool, np.float32)]
    return jax.jit(functools.partial(CALLS[name], module, size)).lower(*args).compile()


def _recurrence_and_gradient(mask, x, offsets):
    states, pull_back = jax.vjp(jaxcompact.linear_recurrence, x, x * x)
    return states, pull_back(states)


_OF_ONE_ROW = {
    "nonzero": lambda mask, x, offsets: jaxcompact.nonzero(mask, size=len(mask) // 2),
    "compress": lambda mask, x, offsets: jaxcompact.compress(mask, x, size=len(mask) // 2),
    "cumsum": lambda mask, x, offsets: jaxcompact.cumsum(x),
    "linear_recurrence": _recurrence_and_gradient,
    "segment_reduce": lambda mask, x, at: jaxcompact.segment_reduce(jnp.add, x, at, init=0),
    "argsort": lambda mask, x, offsets: jaxcompact.argsort(x),
}
BATCHED_CALLS = {name: jax.vmap(call) for name, call in _OF_ONE_ROW.items()}


def batch_of(rows, length):
    """The arguments of the `BATCHED_CALLS`."""
    rng = np.random.default_rng(0)
    offsets = np.sort(rng.integers(0, length, (rows, length // 32), np.int32))
    return rng.random((rows, length)) < 0.4, rng.random((rows, length), np.float32), offsets
