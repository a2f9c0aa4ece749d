"""findall under JAX's transformations, on every backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcompact
from jaxcompact._core.jax_compat import jaxpr_of, pe
from jaxcompact._core.plans import TILE
from tests.support.modes import MODES
from tests.support.reference import assert_same, flat_indices, random_mask
from tests.support.tiers import SLOW, on_compacting_backends, quick_first

pytestmark = pytest.mark.usefixtures("checking_leaks")
ROWS, LENGTH, SIZE = 3, TILE + 811, TILE
MASKS = random_mask((ROWS, LENGTH), np.array([[0.2], [0.95], [0.01]]))
FILLS = np.int32([-1, -2, -3])
VALUES = np.random.default_rng(1).integers(-9, 9, (ROWS, LENGTH)).astype(np.float32)


def find(mask, fill):
    return jaxcompact.findall(mask, size=SIZE, fill_value=fill)


def nested(masks, fills):
    return jax.vmap(jax.vmap(find, (None, 0)), (0, None))(masks, fills)


def while_loop(masks, fills):
    step = lambda s: (s[0] + 1, s[1].at[s[0]].set(find(masks[s[0]], fills[s[0]])))
    return lax.while_loop(lambda s: s[0] < ROWS, step, (0, jnp.zeros((ROWS, SIZE), int)))[1]


def either(mask, fill):
    return lax.cond(fill == -2, lambda: find(~mask, fill), lambda: find(mask, fill))


EXPECTED = flat_indices(MASKS, SIZE, FILLS)
EXPECTED_EITHER = flat_indices(MASKS ^ (FILLS == -2)[:, None], SIZE, FILLS)
TRANSFORMED = {
    "vmap over axis 1": (lambda m, f: jax.vmap(find, (1, 0), 1)(m.T, f), EXPECTED.T),
    "vmap of the mask": (
        lambda m, f: jax.vmap(find, (0, None))(m, f[0]),
        flat_indices(MASKS, SIZE, -1),
    ),
    "vmap of the fill": (
        lambda m, f: jax.vmap(find, (None, 0))(m[0], f),
        flat_indices(MASKS[[0, 0, 0]], SIZE, FILLS),
    ),
    "nested vmap": (nested, flat_indices(np.stack([MASKS] * ROWS, 1), SIZE, FILLS)),
    "scan": (lambda m, f: lax.map(lambda row: find(*row), (m, f)), EXPECTED),
    "while": (while_loop, EXPECTED),
    "cond": (lambda m, f: lax.map(lambda row: either(*row), (m, f)), EXPECTED_EITHER),
    "vmap of cond": (jax.vmap(either), EXPECTED_EITHER),
}


@pytest.mark.parametrize("name", quick_first(TRANSFORMED, ["vmap over axis 1", "scan"]))
@on_compacting_backends(gpu=SLOW)
def test_batching_and_control_flow(build, name):
    fn, expected = TRANSFORMED[name]
    assert_same(build(fn, MASKS, FILLS)(MASKS, FILLS), expected)


def loss(x):
    found = jaxcompact.flatnonzero(jnp.maximum(x, 0), size=SIZE, fill_value=LENGTH)
    return (x.at[found].get(mode="fill", fill_value=0) ** 2).sum()


def scanned_loss(x):
    return lax.scan(lambda total, row: (total + loss(row), None), np.float32(0), x)[0]


GRADIENTS = {
    "vmap of grad": jax.vmap(jax.grad(loss)),
    "grad of remat": jax.grad(lambda x: jax.vmap(jax.checkpoint(loss))(x).sum()),
    "grad of scan": jax.grad(scanned_loss),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GRADIENTS)
@on_compacting_backends(gpu=SLOW)
def test_gradient_of_surrounding_code(build, name):
    assert_same(build(GRADIENTS[name], VALUES)(VALUES), 2 * np.maximum(VALUES, 0))


@pytest.mark.slow
def test_eager_vmap_and_grad(live_backend):
    assert_same(nested(MASKS, FILLS), TRANSFORMED["nested vmap"][1])
    assert_same(jax.grad(loss)(VALUES[0]), 2 * np.maximum(VALUES[0], 0))


def test_indices_have_no_tangent():
    tangent = np.zeros(LENGTH, jax.dtypes.float0)
    found, derivative = jax.jvp(functools.partial(find, fill=-1), (MASKS[0],), (tangent,))
    assert_same(found, EXPECTED[0])
    assert derivative.dtype == jax.dtypes.float0


def test_a_batch_binds_each_primitive_once():
    text = str(pe.dce_jaxpr(jaxpr_of(jax.make_jaxpr(nested)(MASKS, FILLS)), [True])[0])
    for name in "tile_count", "block_scan", "scatter":
        assert text.count(f"jaxcompact_{name}[") == 1
    assert "while" not in text and " scan[" not in text


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_eager_calls_in_mode(live_backend, mode):
    x = jnp.asarray(VALUES)
    with MODES[mode]():
        padded = jaxcompact.argwhere(x, size=VALUES.size, fill_value=-1)
        exact = jaxcompact.findall(lambda v: v > 2, x)
    hits = np.argwhere(VALUES).astype(np.int32)
    assert_same(padded, np.pad(hits, ((0, VALUES.size - len(hits)), (0, 0)), constant_values=-1))
    assert_same(exact, np.flatnonzero(VALUES > 2).astype(np.int32))


def test_a_constant_mask_at_compile_time(live_backend):
    @jax.jit
    def gather(x):
        with jax.ensure_compile_time_eval():
            found = jaxcompact.findall(MASKS[0, :777])
        return x[found]

    assert_same(gather(VALUES[0]), VALUES[0, :777][MASKS[0, :777]])


def test_lowering_after_the_exit_from_x64():
    with jax.enable_x64(True):
        traced = jax.jit(lambda mask: find(mask, 0).astype(jnp.int32)).trace(MASKS[0])
    assert_same(traced.lower().compile()(MASKS[0]), flat_indices(MASKS[0], SIZE))
