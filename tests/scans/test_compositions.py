"""Features of the scans, composed at random, against a serial scan in plain JAX.

Most faults have been in a pair of features that no other test combined. A failure prints its case.
"""

import contextlib
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxcompact
from tests.support.meshes import make_mesh, shard
from tests.support.scan_reference import weighted_mean
from tests.support.tiers import DEFAULT, SLOW, SWEEP

LENGTH, CHANNELS = 6, 2


def tempered(t):
    return lambda f, g: [t * jnp.logaddexp(f[0] / t, g[0] / t)]


def rotations(_):
    return lambda f, g: [f[0] * g[0] - f[1] * g[1], f[0] * g[1] + f[1] * g[0]]


def matrices(_):
    return lambda f, g: [jnp.einsum("tcij,tcjk->tcik", f[0], g[0], out_sharding=_spec(g[0]))]


def _spec(x):
    sharding = jax.typeof(x).sharding
    return sharding if any(sharding.spec) else None


class Kind(NamedTuple):
    make: object  # the operator on lists of leaves, from a traced scalar
    leaves: int = 1
    identity: float | None = None  # that of a named scan
    row: tuple = ()


KINDS = {
    "cumsum": Kind(lambda _: lambda f, g: [f[0] + g[0]], identity=0),
    "cumprod": Kind(lambda _: lambda f, g: [f[0] * g[0]], identity=1),
    "cummax": Kind(lambda _: lambda f, g: [jnp.maximum(f[0], g[0])], identity=-1e30),
    "cumlogsumexp": Kind(lambda _: tempered(1.0), identity=-1e30),
    "linear_recurrence": Kind(lambda _: lambda f, g: [f[0] * g[0], g[0] * f[1] + g[1]], 2),
    "a sum": Kind(lambda _: lambda f, g: [f[0] + g[0]]),
    "a weighted mean": Kind(lambda _: lambda f, g: list(weighted_mean(f, g)), 2),
    "a tempered maximum": Kind(tempered),
    "rotations": Kind(rotations, 2),
    "matrices": Kind(matrices, row=(2, 2)),
}


class Case(NamedTuple):
    kind: str
    resets: bool
    init: bool
    reverse: bool
    exclusive: bool
    order: int  # of the derivative
    vmap: str | None  # which operand has a batch
    sharded: tuple[str, int] | None  # an operand, and its axis
    manual: bool  # whether that is by shard_map
    check: str | None


def draw_case(seed):
    rng = np.random.default_rng(seed)
    pick = lambda *choices: choices[rng.integers(len(choices))]
    kind, resets = pick(*KINDS, "linear_recurrence"), pick(False, True, True)
    is_named = KINDS[kind].identity is not None
    init = not is_named and pick(False, True)
    exclusive = (is_named or init) and kind != "linear_recurrence" and pick(False, True)
    operands = ["first", "last", *["resets"] * resets, *["init"] * init]
    operand = pick(None, *operands)
    sharded = operand and (operand, pick(0, 1) if operand != "init" else 0)
    manual = bool(sharded) and pick(False, False, True)
    check = pick(None, "leaks", "leaks" if sharded else "checkify")
    reverse, order, vmap = pick(False, True), pick(0, 1, 1, 2), pick(None, None, *operands)
    if manual and order == 2:  # JAX's own second derivative of shard_map fails the leak check.
        check = None
    return Case(kind, resets, init, reverse, exclusive, order, vmap, sharded, manual, check)


def draw_operands(case, rng):
    """Positive numbers, which every operator accepts."""
    kind = KINDS[case.kind]
    floats = lambda *shape: rng.uniform(0.5, 1.2, shape + kind.row)
    names = ["first", "last"][: kind.leaves]
    operands = {name: floats(LENGTH, CHANNELS) for name in names} | {"t": np.float64(1.5)}
    if case.resets:
        operands["resets"] = rng.random((LENGTH, CHANNELS)) < 0.3
    return operands | ({"init": floats(CHANNELS)} if case.init else {})


def _leaves(operands):
    return [operands[name] for name in ("first", "last") if name in operands]


def ours(case, operands):
    kind, leaves = KINDS[case.kind], _leaves(operands)
    modes = {"reverse": case.reverse, "resets": operands.get("resets")}
    if case.kind == "linear_recurrence":
        return jaxcompact.linear_recurrence(*leaves, init=operands.get("init"), **modes)
    modes["exclusive"] = case.exclusive
    if kind.identity is not None:
        return getattr(jaxcompact, case.kind)(*leaves, 0, **modes)
    fn = kind.make(operands["t"])
    return jaxcompact.associative_scan(fn, leaves, init=operands.get("init"), **modes)[-1]


def serially(case, operands):
    kind, leaves = KINDS[case.kind], _leaves(operands)
    fn, start = kind.make(operands["t"]), None
    if case.init:
        start = [operands["init"][None]] * kind.leaves
    elif kind.identity is not None:
        start = [jnp.full_like(leaves[0][:1], kind.identity)]
    order, state, results = slice(None, None, -1 if case.reverse else 1), None, []
    for k in range(LENGTH)[order]:
        element = [x[k : k + 1] for x in leaves]
        anew = fn(start, element) if start else element
        before, state = (state, fn(state, element)) if state else (start, anew)
        if case.resets:
            flags = operands["resets"][k].reshape(1, -1, *[1] * len(kind.row))
            choose = functools.partial(jax.tree.map, functools.partial(jnp.where, flags))
            before, state = start and choose(start, before), choose(anew, state)
        results.append((before if case.exclusive else state)[-1])
    return jnp.concatenate(results[order])


def differentiated(fn, order):
    """Each order is the gradient of the sum of the squares of the one before."""

    def gradient(operands):
        def loss(floats):
            results = jax.tree.leaves(fn(operands | floats))
            return sum((jnp.where(y > -1e9, y, 0) ** 2).sum() for y in results)

        return jax.grad(loss)({k: x for k, x in operands.items() if k != "resets"})

    return differentiated(gradient, order - 1) if order else fn


def _named(operands, name):
    return name if name in operands else "first"


def across_devices(case, fn, mesh):
    """One operand has a copy for each device. So it varies over the mesh, and the others don't."""

    def mapped(operands):
        name = _named(operands, case.sharded[0])
        others = {k: x for k, x in operands.items() if k != name}
        copies = jax.reshard(jnp.stack([operands[name]] * 2), jax.P("i"))
        on_a_device = lambda own, others: fn(others | {name: own[0]})[None]
        specs = {"in_specs": (jax.P("i"), jax.P()), "out_specs": jax.P("i")}
        return jax.shard_map(on_a_device, mesh=mesh, **specs)(copies, others).mean(0)

    return mapped


def run(case, scan, operands, mesh=None):
    fn = functools.partial(scan, case)
    if mesh and case.manual:
        fn = across_devices(case, fn, mesh)
    elif mesh:
        name, axis = _named(operands, case.sharded[0]), case.sharded[1]
        operands = operands | {name: shard(mesh, operands[name], *[None] * axis, "i")}
    fn = differentiated(fn, case.order)
    if not case.vmap:
        return fn, operands
    name = _named(operands, case.vmap)
    scaled = lambda x, k: x ^ (k == 1) if name == "resets" else x * (1 + k / 9)
    member = lambda operands, k: fn(operands | {name: scaled(operands[name], k)})
    return lambda operands: jax.vmap(member, (None, 0))(operands, jnp.arange(3.0)), operands


_FOUND_FAULTS = 67, 83, 193, 235
# JAX's own second derivative fails on this seed's leaves of mixed shardings, in lax's tree too.
_FAILS_IN_JAX = 364
SEEDS = [
    (range(1, 4), DEFAULT),
    ([*range(4, 45), *_FOUND_FAULTS], SLOW),
    ([seed for seed in range(240, 500) if seed != _FAILS_IN_JAX], SWEEP),
]


@pytest.mark.parametrize("seed", [pytest.param(k, marks=tier) for ks, tier in SEEDS for k in ks])
def test_features_compose(seed):
    print(case := draw_case(seed))
    operands = draw_operands(case, np.random.default_rng(seed))
    mesh = make_mesh(2) if case.sharded else None
    with jax.enable_x64(True):
        reference, _ = run(case, serially, operands)
        expected = jax.jit(reference)(operands)
        fn, operands = run(case, ours, operands, mesh)
        with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
            if case.check == "checkify":
                error, found = jax.jit(checkify.checkify(fn, checkify.float_checks))(operands)
                error.throw()
            else:
                with jax.check_tracer_leaks(case.check == "leaks"):
                    found = jax.jit(fn)(operands)
    # An exclusive scan's identity may be -inf, for which the reference has a finite number.
    close = lambda x, y: np.testing.assert_allclose(np.maximum(x, -1e30), y, 1e-8, 1e-9)
    jax.tree.map(close, jax.device_get(found), jax.device_get(expected))
