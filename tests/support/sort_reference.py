"""Keys that are hard to sort, and their order by NumPy."""

import jax.numpy as jnp
import numpy as np

from tests.support.reference import random_bits


def varied_keys(shape, dtype, seed=0):
    """Arrays of one shape that between them take every branch of a sort."""
    rng, bits = np.random.default_rng(seed), random_bits(shape, dtype, seed)
    yield bits  # with NaN payloads, subnormal numbers and both zeros
    plain = np.where(bits == bits, bits, 1).astype(dtype)
    in_order = np.take_along_axis(plain, order_of(plain), -1)
    yield from (in_order, np.flip(in_order, -1).copy())
    yield rng.choice(bits.ravel()[:5], shape)
    yield np.where(rng.random(shape) < 0.97, in_order.flat[-1], plain)
    yield rng.integers(0, 100, shape).astype(dtype)
    yield np.broadcast_to(bits.flat[0], shape).copy()
    if np.dtype(dtype).kind in "iu":
        yield rng.choice(np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype), shape)


def comparable(keys, flushes_subnormals=True):
    """Numbers that NumPy orders as the keys sort. For XLA, a subnormal float32 is zero."""
    if not jnp.issubdtype(keys.dtype, jnp.floating):
        return keys if keys.dtype.kind in "iub" else keys.astype(np.int32)
    with np.errstate(invalid="ignore"):
        wide = keys.astype(np.float64 if keys.dtype == np.float64 else np.float32)
    return np.where(abs(wide) < np.finfo(wide.dtype).tiny, 0, wide) if flushes_subnormals else wide


def order_of(keys, axis=-1, flushes_subnormals=True):
    return np.argsort(comparable(keys, flushes_subnormals), axis, stable=True)


def top_k_of(keys, k, axis=-1):
    """The largest keys by IEEE 754's total order, and their indices. The first of equals wins."""
    ordered = keys
    if jnp.issubdtype(keys.dtype, jnp.floating):
        bits = keys.view(f"int{8 * keys.itemsize}")
        ordered = np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
    indices = np.take(np.argsort(~ordered, axis, stable=True), range(k), axis)
    return [np.take_along_axis(keys, indices, axis), indices.astype(np.int32)]
