"""Bad input gets an error that names the argument and the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact

MASK = np.array([[True, False], [False, True]])
FUNCTIONS = [jaxcompact.nonzero, jaxcompact.flatnonzero, jaxcompact.argwhere, jaxcompact.findall]
each_function = pytest.mark.parametrize("find", FUNCTIONS, ids=lambda f: f.__name__)


@each_function
@pytest.mark.parametrize(
    "keywords, error, message",
    [
        ({"size": -1}, ValueError, "size must be 0 or more, got -1"),
        ({"size": 2.0}, TypeError, "size must be an integer or None, got 2.0"),
        ({"size": (2,)}, TypeError, "size must be an integer"),
        ({"size": 2**31}, ValueError, "size is 2147483648.*jax_enable_x64"),
        ({"fill_value": 0.5}, TypeError, "fill_value .*must be an integer, got 0.5"),
        ({"fill_value": np.float32(1)}, TypeError, "fill_value .*must be an integer, got float32"),
        ({"fill_value": [1, 2]}, TypeError, "fill_value .*must be an integer"),
        ({"fill_value": np.array([1, 2])}, ValueError, "fill_value must be a scalar"),
        ({"fill_value": (1, 2, 3)}, ValueError, "a tuple fill_value must have one entry for each"),
        ({"fill_value": 2**31}, ValueError, "fill_value must fit the int32 indices"),
    ],
)
def test_bad_keyword(find, keywords, error, message):
    with pytest.raises(error, match=f"{find.__name__}: {message}"):
        find(MASK, **{"size": 3, **keywords})


@each_function
def test_traced_size(find):
    with pytest.raises(jax.errors.ConcretizationTypeError, match="size must be static"):
        jax.jit(lambda size: find(MASK, size=size))(2)


@each_function
@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_missing_size(find, transform):
    with pytest.raises(jax.errors.ConcretizationTypeError, match="Pass a static size="):
        transform(find)(MASK)


@each_function
def test_too_many_elements_for_int32(find):
    trace = lambda shape: jax.eval_shape(
        lambda mask: find(mask, size=1), jax.ShapeDtypeStruct(shape, bool)
    )
    with pytest.raises(ValueError, match=r"has 2147483648 elements.*jax_enable_x64"):
        trace((2, 2**30))
    assert jax.tree.leaves(trace((2**31 - 1,)))[0].dtype == np.int32
    with jax.enable_x64(True):
        assert jax.tree.leaves(trace((2, 2**30)))[0].dtype == np.int64


@each_function
def test_mask_that_is_no_numeric_array(find):
    with pytest.raises(TypeError, match=r"must be an array, got list.*jnp.asarray"):
        find([True, False])
    with pytest.raises(TypeError, match="must hold booleans or numbers"):
        find(jax.random.split(jax.random.key(0)))


def test_nonzero_of_a_scalar():
    with pytest.raises(ValueError, match=r"at least one axis.*atleast_1d"):
        jaxcompact.nonzero(jnp.array(1))


@pytest.mark.parametrize("args", [(jnp.isnan,), (MASK, MASK), (MASK, jnp.isnan), (MASK, 3)])
def test_findall_in_neither_form(args):
    with pytest.raises(TypeError, match=r"findall\(predicate, x, size=...\)"):
        jaxcompact.findall(*args)


@pytest.mark.parametrize("fn", [jaxcompact.compress, jaxcompact.expand])
def test_a_predicate_in_place_of_a_mask(fn):
    with pytest.raises(TypeError, match=r"got a function.*findall\(predicate, x\)"):
        fn(jnp.isnan, jnp.ones(3))


REDUCTIONS = [
    *[(fn, "jnp.add") for fn in (jnp.sum, np.sum, sum, jnp.cumsum, jaxcompact.cumulative_sum)],
    *[(fn, "jnp.maximum") for fn in (jnp.max, jnp.amax, max, jax.lax.cummax)],
    *[(fn, "jnp.minimum") for fn in (jnp.min, min, jaxcompact.cummin)],
    (jnp.prod, "jnp.multiply"),
    (jnp.any, "jnp.logical_or"),
    (jnp.all, "jnp.logical_and"),
    (jnp.nanmax, "jnp.fmax"),
    (jax.nn.logsumexp, "jnp.logaddexp"),
    (jnp.mean, "a function such as jnp.add"),
]


@pytest.mark.parametrize("reduction, advised", REDUCTIONS)
def test_a_reduction_in_place_of_an_operator(reduction, advised):
    message = f"fn must combine two elements, but {reduction.__name__} .*Pass {advised}"
    with pytest.raises(TypeError, match=f"segment_reduce: {message}"):
        jaxcompact.segment_reduce(reduction, np.ones(3), np.int32([0, 3]), init=0)
    with pytest.raises(TypeError, match=f"associative_scan: {message}"):
        jaxcompact.associative_scan(reduction, np.ones(3))


@pytest.mark.parametrize("fn", [jax.lax.max, lambda a, axis: jnp.maximum(a, axis)])
def test_an_operator_that_only_looks_like_a_reduction(fn):
    assert jaxcompact.associative_scan(fn, np.int32([2, 1, 3])).tolist() == [2, 2, 3]
