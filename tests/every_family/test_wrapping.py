"""An index, a fill or an init that its dtype can't hold is an error, and doesn't wrap around."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from tests.support.reference import assert_same

BYTES = np.int8([1, 2])


@pytest.mark.parametrize(
    "dtype, longest", [("int8", 128), ("uint8", 256), ("bfloat16", 257), ("float16", 2049)]
)
@pytest.mark.parametrize("keys", ["float32", "complex64"])
def test_the_indices_of_argsort(dtype, longest, keys):
    def trace(shape, axis):
        argsort = lambda x: jaxcompact.argsort(x, axis, dtype=dtype)
        return jax.eval_shape(argsort, jax.ShapeDtypeStruct(shape, keys))

    assert trace((9999, longest), -1).dtype == dtype
    for shape, axis in ((longest + 1, 2), 0), ((1, longest + 1), None):
        with pytest.raises(ValueError, match=f"argsort: dtype {dtype} .* {longest - 1}.*wider"):
            trace(shape, axis)


def test_the_longest_axis_that_int8_can_index():
    found = jaxcompact.argsort(np.arange(128.0), descending=True, dtype=jnp.int8)
    assert_same(found, np.int8(range(127, -1, -1)))
    with pytest.raises(ValueError, match="only up to 127, but the sorted axis has 200 elements"):
        jaxcompact.argsort(jnp.arange(200.0), dtype=jnp.int8)


INDEXING = {
    "argsort": jaxcompact.argsort,
    "lexsort": lambda x: jaxcompact.lexsort([x]),
    "unique": lambda x: jaxcompact.unique(x, size=3),
    "repeat": lambda x: jaxcompact.repeat(x, 1, total_repeat_length=3),
}


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype int64")
@pytest.mark.parametrize("name", INDEXING)
def test_more_elements_than_int32_can_index(name):
    trace = lambda: jax.eval_shape(INDEXING[name], jax.ShapeDtypeStruct((2**31 + 1,), np.int8))
    with pytest.raises(ValueError, match=f"{name}: .*2147483649.*jax_enable_x64"):
        trace()
    with jax.enable_x64(True):
        trace()


PADDING = {
    "compress": lambda m, x, fill: m.compress(x > 1, x, size=2, fill_value=fill),
    "extract": lambda m, x, fill: m.extract(x > 1, x, size=2, fill_value=fill),
    "unique": lambda m, x, fill: m.unique(x, size=3, fill_value=fill),
}


@pytest.mark.parametrize("name", PADDING)
@pytest.mark.parametrize("fill", [256, -129, np.int16(300), np.int64(2**40)], ids=str)
def test_a_fill_that_would_lose_bits(name, fill):
    with pytest.raises(ValueError, match=f"{name}: the fill_value .* int8, got {fill}"):
        PADDING[name](jaxcompact, BYTES, fill)


@pytest.mark.slow
@pytest.mark.parametrize("name", PADDING)
@pytest.mark.parametrize("dtype, fill", [("uint8", -1), ("int8", 255), ("int8", 1e9)])
def test_any_other_fill_is_cast_as_in_jnp(name, dtype, fill):
    assert_same(*(PADDING[name](m, BYTES.astype(dtype), fill) for m in (jaxcompact, jnp)))


def test_the_init_of_a_recurrence():
    with pytest.raises(ValueError, match=r"linear_recurrence: the init .* int8, got 300"):
        jaxcompact.linear_recurrence(1, BYTES, init=300)
    assert_same(jaxcompact.linear_recurrence(1, BYTES, init=-128), np.int8([-127, -125]))
