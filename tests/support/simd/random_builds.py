"""Builds the vector kernels of random calls for every processor. An abort ends this process.

JAX_PLATFORMS=cpu python -m tests.support.simd.random_builds --seed 1 --calls 100

Each call is named before it is built. Where the host can run a build, its results must equal those
without the kernels. All numbers are small integers, so that no grouping changes a result.
"""

import argparse
import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

import jaxcompact
from tests.support.backends import SMALL_TASKS, forcing, using_simd
from tests.support.scan_reference import compose, first_argmax, latest, three_leaves
from tests.support.simd.targets import (
    MOST_STACK_BYTES,
    TARGETS,
    collecting_kernels,
    host_can_run,
    stack_bytes,
)

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
REALS = [*INTEGERS, "float32", "float64"]
NUMBERS = [*REALS, "complex64", "complex128"]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
ARITHMETIC = [jnp.add, jnp.subtract, jnp.maximum, jnp.minimum]
ON_INTEGERS = [jnp.multiply, jnp.bitwise_and, jnp.bitwise_xor, jax.lax.rem, jnp.right_shift]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def numbers(rng, shape, dtype):
    return rng.integers(0, 2 if dtype == "bool" else 9, shape).astype(dtype)


def signs(rng, shape, dtype):
    return rng.choice([1, -1], shape).astype(dtype)


def expression(rng, dtype, depth):
    """A random function from `dtype` to itself."""
    constant = np.asarray(rng.integers(1, 9), dtype)
    if depth == 0:
        return pick(rng, [lambda x: x, lambda x: x, lambda x: x + constant])
    left, right = (expression(rng, dtype, depth - 1) for _ in range(2))
    if rng.random() < 0.25:
        test = predicate(rng, dtype, depth - 1)
        return lambda x: jnp.where(test(x), left(x), right(x))
    step = pick(rng, ARITHMETIC + ON_INTEGERS * (dtype in INTEGERS))
    return lambda x: step(left(x), right(x))


def predicate(rng, dtype, depth):
    if depth and rng.random() < 0.5:
        left, right = (predicate(rng, dtype, depth - 1) for _ in range(2))
        join = pick(rng, [operator.and_, operator.or_, operator.xor, lambda a, b: a & ~b])
        return lambda x: join(left(x), right(x))
    # A cast changes the width of the lanes. Half the tests take floats apart as integers.
    other = pick(rng, [dtype, pick(rng, INTEGERS)])
    value, compare = expression(rng, other, depth), pick(rng, COMPARISONS)
    bound = np.asarray(rng.integers(0, 9), other)
    return lambda x: compare(value(x.astype(other)), bound)


def monoid(rng, shape, of_scalars):
    """An associative operator, and a pytree of arrays for it."""
    integer, real, number = (pick(rng, dtypes) for dtypes in (INTEGERS, REALS, NUMBERS))
    draw = functools.partial(numbers, rng, shape)
    side, on_bits = rng.integers(2, 4), [jnp.bitwise_and, jnp.bitwise_or, jnp.bitwise_xor]
    choices = [
        lambda: (jnp.add, draw(number)),
        lambda: (jnp.multiply, signs(rng, shape, number)),
        lambda: (pick(rng, [jnp.maximum, jnp.minimum]), draw(real)),
        lambda: (pick(rng, on_bits), draw(pick(rng, [integer, "bool"]))),
        lambda: (compose, (signs(rng, shape, number), draw(number))),
        lambda: (first_argmax, (draw(real), draw(pick(rng, [number, "bool"])))),
        lambda: (three_leaves, tuple(draw(integer) | 1 for _ in range(3))),
        lambda: (latest(predicate(rng, real, rng.integers(3))), draw(real)),
        lambda: (jnp.matmul, numbers(rng, (*shape, side, side), integer)),
    ]
    return pick(rng, choices[:-1] if of_scalars else choices)()


def monoids(rng, shape, of_scalars):
    """A few of them, side by side."""
    fns, trees = zip(
        *(monoid(rng, shape, of_scalars) for _ in range(pick(rng, [1, 1, 2, 3]))), strict=True
    )
    return (lambda a, b: tuple(fn(x, y) for fn, x, y in zip(fns, a, b, strict=True))), trees


def ones_for(trees):
    return jax.tree.map(lambda x: np.ones((), x.dtype), trees)


def scan(rng):
    shape, axis = pick(rng, [((3001,), 0), ((37, 301), 1), ((301, 37), 0), ((3, 130, 17), 1)])
    fn, trees = monoids(rng, shape, of_scalars=False)
    keywords = {"axis": axis, "reverse": rng.random() < 0.3}
    if rng.random() < 0.4:
        keywords |= {"init": ones_for(trees), "exclusive": rng.random() < 0.5}
    resets = rng.random(shape[: axis + 1]) < 0.02 if rng.random() < 0.5 else None
    call = lambda trees, resets: jaxcompact.associative_scan(fn, trees, resets=resets, **keywords)
    return call, trees, resets


def gradient(rng):
    shape, axis = pick(rng, [((37, 301), 1), ((301, 37), 0), ((1100, 17), 0), ((17, 130, 3), 1)])
    dtype, resets = pick(rng, ["float32", "float64"]), rng.random(shape[: axis + 1]) < 0.02
    fn, leaves = pick(
        rng, [(compose, 2), (first_argmax, 2), (lambda a, b: (jnp.maximum(*a, *b),), 1)]
    )
    keywords = {"axis": axis, "reverse": rng.random() < 0.3, "resets": resets}

    def call(trees, cotangents):
        scan = functools.partial(jaxcompact.associative_scan, fn, **keywords)
        return jax.vjp(scan, trees)[1](cotangents)

    return call, *(tuple(signs(rng, shape, dtype) for _ in range(leaves)) for _ in range(2))


def reduction(rng):
    fn, trees = monoids(rng, (3001, *pick(rng, [(), (), (9,), (17,)])), of_scalars=True)
    offsets = np.sort(rng.integers(0, 3001, pick(rng, [9, 700]), np.int32))
    return functools.partial(jaxcompact.segment_reduce, fn, init=ones_for(trees)), trees, offsets


def compaction(rng):
    dtype, shape = pick(rng, REALS), pick(rng, [(20_011,), (33, 601), (301, 29)])
    test, size = predicate(rng, dtype, rng.integers(4)), int(rng.integers(1, shape[-1]))
    keep = functools.partial(jaxcompact.compact, test, size=size)
    calls = [functools.partial(jaxcompact.findall, test, size=size), keep, lambda x: keep(x).values]
    call = pick(rng, calls)
    return jax.vmap(call) if shape[1:] else call, numbers(rng, shape, dtype)


def sort(rng):
    keys = numbers(rng, pick(rng, [(9001,), (9, 700), (99, 13)]), pick(rng, REALS))
    top_k = lambda x: jaxcompact.top_k(x, 9)
    return pick(rng, [jaxcompact.sort, jaxcompact.argsort, top_k]), keys


def build_everywhere(call, *args):
    """Returns how many builds there were, and how many of those ran."""
    runnable = list(filter(host_can_run, TARGETS))
    run = lambda: jax.device_get(jax.jit(lambda *args: call(*args))(*args))
    with forcing("simd"), collecting_kernels(builds=False) as kernels:
        jax.jit(lambda *args: call(*args)).lower(*args)
    if not kernels:
        return 0, 0
    for cpu in [*runnable[:1], *(cpu for cpu in TARGETS if cpu not in runnable)]:
        assert max(stack_bytes(kernel, cpu) for kernel in kernels) <= MOST_STACK_BYTES, cpu
    with forcing("xla"):
        expected = run()
    for cpu in runnable:
        with using_simd(dataclasses.replace(SMALL_TASKS, cpu=cpu)):
            jax.tree.map(
                functools.partial(np.testing.assert_array_equal, err_msg=cpu), run(), expected
            )
    return len(TARGETS), len(runnable)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first call; each has the next")
    parser.add_argument("--calls", type=int, default=100)
    settings, totals = parser.parse_args(), np.zeros(2, int)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    for seed in range(settings.seed, settings.seed + settings.calls):
        rng = np.random.default_rng(seed)
        family = pick(
            rng, [scan] * 6 + [compaction] * 3 + [reduction] * 2 + [gradient] * 2 + [sort]
        )
        print(f"--seed {seed}: {family.__name__}", flush=True)
        totals += build_everywhere(*family(rng))
        jax.clear_caches()
    print(f"{totals[0]} builds, of which {totals[1]} ran")


if __name__ == "__main__":
    main()
