"""expand with `into` updates the selected rows, and leaves the others as they are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from jaxcompact._core.plans import TILE
from tests.support.choices import primitives_of
from tests.support.reference import (
    assert_same,
    assert_same_bits,
    random_bits,
    random_mask,
    varied_masks,
)
from tests.support.tiers import SLOW, on_compacting_backends

MASK = random_mask((9, 11), 0.5)


def updated(mask, rows, into):
    out = into.reshape(mask.size, *rows.shape[1:]).copy()
    positions = np.flatnonzero(mask)[: len(rows)]
    out[positions] = rows[: len(positions)]
    return out.reshape(into.shape)


@on_compacting_backends(gpu=SLOW, tpu=SLOW)
def test_leaves_with_too_few_rows_and_with_too_many(build):
    shape = (TILE + 811,)
    kinds = [
        (4200, (), "float32"),
        (2 * TILE, (), "bfloat16"),
        (4200, (2,), "int8"),
        (0, (), "bool"),
    ]
    rows = [random_bits((n, *row), jnp.dtype(dtype)) for n, row, dtype in kinds]
    into = [random_bits((*shape, *x.shape[1:]), x.dtype, seed=1) for x in rows]
    update = lambda mask, rows, into: jaxcompact.expand(mask, rows, into=into)
    run = build(update, np.zeros(shape, bool), rows, into)
    for mask in varied_masks(shape):
        expected = [updated(mask, *pair) for pair in zip(rows, into, strict=True)]
        assert_same_bits(run(mask, rows, into), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_few_rows_are_stored_in_place(live_backend, dtype):
    shape, update = (40, 251), lambda mask, rows, into: jaxcompact.expand(mask, rows, into=into)
    rows = random_bits((99, 2), jnp.dtype(dtype))
    into = random_bits((*shape, 2), rows.dtype, seed=1)
    for mask in varied_masks(shape):
        assert_same_bits(update(mask, rows, into), updated(mask, rows, into))
    scatters = lambda rows: "scatter" in primitives_of(update, mask, rows, into)
    assert scatters(rows) and not scatters(rows.repeat(50, 0))


def test_the_gradients_of_a_few_rows():
    mask, rows, into = np.arange(50) % 20 == 3, np.float32([5, 6]), np.arange(50, dtype=np.float32)
    loss = lambda rows, into: (jaxcompact.expand(mask, rows, into=into) ** 2).sum()
    assert_same(jax.grad(loss, (0, 1))(rows, into), (2 * rows, updated(mask, 0 * rows, 2 * into)))


def test_it_undoes_a_compaction():
    state = {
        "x": random_bits((9, 11, 2), "int32"),
        "key": jax.random.split(jax.random.key(0), (9, 11)),
    }
    kept = jaxcompact.compact(MASK, state, size=99).values
    found = jaxcompact.expand(MASK, {**kept, "x": -kept["x"]}, into=state)
    assert_same(found["x"], np.where(MASK[..., None], -state["x"], state["x"]))
    assert_same(*(jax.random.key_data(each["key"]) for each in (found, state)))


def test_a_replaced_nan_spoils_no_gradient():
    mask, into = np.array([True, False, True]), np.float32([np.nan, 2, 3])
    loss = lambda rows, into: (jaxcompact.expand(mask, rows, into=into) ** 2).sum()
    assert_same(
        jax.grad(loss, (0, 1))(np.float32([5]), into), (np.float32([10]), np.float32([0, 4, 6]))
    )


@pytest.mark.parametrize("count", [5, 99], ids=["a few rows", "many rows"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int16, bool])
def test_rows_are_promoted_to_the_dtype_of_into(dtype, count):
    rows, into = np.arange(count).astype(dtype), np.full(MASK.shape, 0.1, np.float32)
    expected = updated(MASK, np.float32(rows), into)
    assert_same(jaxcompact.expand(MASK, rows, into=into), expected)


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_weakly_typed_rows_take_the_dtype_of_into(transform):
    into = np.zeros(MASK.shape, jnp.bfloat16)
    found = transform(lambda: jaxcompact.expand(MASK, jnp.full(99, 2.0), into=into))()
    assert_same(found, (2 * MASK).astype(jnp.bfloat16))


ROWS, INTO = np.ones((5, 2), np.float32), np.ones((9, 11, 2), np.float32)


@pytest.mark.parametrize(
    "keywords, error, message",
    [
        ({"into": INTO, "fill_value": 1}, ValueError, "leave out fill_value"),
        ({"into": [INTO]}, ValueError, "into must have the structure of values"),
        ({"into": INTO[1:]}, ValueError, r"into must start with the mask's shape \(9, 11\)"),
        ({"into": INTO[..., :1]}, ValueError, r"into must have .*\(9, 11, 2\), got \(9, 11, 1\)"),
        ({"into": np.int32(INTO)}, TypeError, "into is int32, but its values are float32.*astype"),
        ({"into": np.float16(INTO)}, TypeError, "into is float16, but its values are float32"),
        ({"into": INTO.astype(jnp.float8_e5m2)}, TypeError, "into is float8_e5m2, but its"),
    ],
)
def test_bad_arguments(keywords, error, message):
    with pytest.raises(error, match=f"expand: .*{message}"):
        jaxcompact.expand(MASK, ROWS, **keywords)
