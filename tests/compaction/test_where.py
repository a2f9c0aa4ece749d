"""where is a drop-in for jax.numpy's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from tests.support.choices import primitives_of
from tests.support.reference import assert_same, random_mask

MASK = random_mask((9, 11), 0.5)


@pytest.mark.parametrize(
    "keywords",
    [{}, {"size": 7}, {"size": 99, "fill_value": -1}, {"size": 99, "fill_value": (1, 2)}],
)
@pytest.mark.slow
def test_a_condition_alone(keywords):
    with jax.numpy_dtype_promotion("standard"):
        expected = jnp.where(MASK, **keywords)
    assert_same(jaxcompact.where(MASK, **keywords), expected)
    assert "scatter" in primitives_of(jaxcompact.where, MASK, **keywords)


def test_a_choice_between_two_arrays():
    x = np.arange(99, dtype=np.float32).reshape(9, 11)
    assert_same(jaxcompact.where(MASK, x, -1), np.where(MASK, x, np.float32(-1)))


@pytest.mark.parametrize(
    "args, keywords, message",
    [
        ((MASK, 1), {}, "pass both x and y"),
        ((MASK, None, 1), {}, "pass both x and y"),
        ((MASK, 1, 2), {"size": 3}, "size and fill_value pad indices"),
        ((MASK, 1, 2), {"fill_value": 3}, "size and fill_value pad indices"),
        ((True,), {}, r"condition must have at least one axis.*atleast_1d\(condition\)"),
    ],
)
def test_bad_arguments(args, keywords, message):
    with pytest.raises(ValueError, match=f"where: {message}"):
        jaxcompact.where(*args, **keywords)
