"""Every public function of JAX's that reaches a taken primitive gives what it gave before."""

import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, jet

from devtools.stock_calls import NO_LIMITS, STOCK, draw_array, draw_dtype, installed, is_as_accurate
from jaxcompact._core.choice import recording_choices
from jaxcompact._core.jax_compat import FAST_INTEGER_SORTS
from tests.support.backends import forcing
from tests.support.meshes import mesh_named, shard
from tests.support.reference import assert_same_bits, random_bits
from tests.support.tiers import quick_first

ROWS = np.random.default_rng(0).integers(-40, 40, (4, 600)).astype(np.float32)


@pytest.fixture(autouse=True)
def as_users_have_jax():
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        yield


def before_and_after(run, backend="simd"):
    """Also returns the names of the calls that were taken over."""
    before = run()
    with installed(NO_LIMITS), forcing(backend), recording_choices() as choices:
        after = run()
    return before, after, {c.primitive for c in choices if c.backend == "jaxcompact"}


def check_random_call(name, seed, backend):
    stock, rng = STOCK[name], np.random.default_rng([seed, zlib.crc32(name.encode())])
    dtype = draw_dtype(rng, stock)
    shape = (1201,) if stock.is_flat else [(1201,), (7, 301), (130, 3, 40)][rng.integers(3)]
    x = draw_array(rng, rng.choice(["random", "few-valued"]), shape, dtype)
    axis, size = int(np.argmax(shape)), int(rng.integers(1, 1200))
    call = lambda x: stock.call(x, axis, size)
    with jax.enable_x64(dtype.itemsize == 8):
        before, after, taken = before_and_after(lambda: jax.jit(call)(x), backend)
    assert is_as_accurate(call, [x], before, after, stock.rounds)
    return taken or dtype == np.int8  # XLA keeps a sort of bytes.


# These are built on something else, or have only unstable sorts with payloads, on some JAX.
MAY_BE_LEFT = {"add.accumulate", "sort_complex", "searchsorted", "isin", "BCOO.sum_duplicates"}


@pytest.mark.simd
@pytest.mark.parametrize(
    "name", quick_first(STOCK, ["median", "partition", "compress", "cumsum", "BCOO.fromdense"])
)
def test_a_random_call(name):
    assert check_random_call(name, 0, "simd") or name in MAY_BE_LEFT


@pytest.mark.cpu
@pytest.mark.parametrize(
    "name", quick_first(["argsort", "top_k", "extract", "cummax", "nonzero", "median"], ["nonzero"])
)
def test_without_the_vector_kernels(name):
    assert check_random_call(name, 1, "xla")


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["simd", "xla"])
@pytest.mark.parametrize("name", STOCK)
def test_more_random_calls(name, backend):
    for seed in 2, 3:
        check_random_call(name, seed, backend)


@pytest.mark.parametrize("dtype", quick_first(["float32", "bfloat16"], ["float32"]))
def test_an_unstable_sort_keeps_xlas_order_of_zeros_and_nans(dtype):
    odd = np.random.default_rng(0).choice(
        np.array([0.0, -0.0, 1, np.nan, -np.nan], jnp.dtype(dtype)), 999
    )
    arrays = odd, random_bits((999,), jnp.dtype(dtype)), abs(odd)
    sort = jax.jit(functools.partial(jnp.sort, stable=False))
    before, after, taken = before_and_after(lambda: list(map(sort, arrays)))
    assert is_as_accurate(sort, arrays, before, after, rounds=False) and taken == {"lax.sort"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_subnormal_number_is_a_hit_just_where_it_was(dtype):
    x = np.resize([0, 1, jnp.finfo(dtype).smallest_subnormal], 999).astype(jnp.dtype(dtype))
    searches = jnp.nonzero, jax.jit(functools.partial(jnp.nonzero, size=999))
    before, after, _ = before_and_after(lambda: [search(x) for search in searches])
    assert is_as_accurate(None, [], before, after, rounds=False)


def one_of_each(x):
    """The floats are small integers, so every sum is exact."""
    hits = jnp.flatnonzero(x > 0, size=99, fill_value=x.argmin())
    return jnp.sort(x), jnp.cumsum(x), x[hits], jnp.compress(x < 0, x, size=99)


def loss(x):
    return sum((y * (jnp.arange(len(y)) % 3)).sum() for y in one_of_each(x))


def on_a_mesh(name, wrap=lambda fn: fn):
    def run(rows):
        with jax.set_mesh(mesh := mesh_named(name)):
            results = jax.jit(wrap(jax.vmap(one_of_each_unindexed)))(shard(mesh, rows, "i"))
        return [*results, *(np.array(str(y.sharding)) for y in results)]

    return run


def one_of_each_unindexed(x):
    """JAX can't gather by a sharded batch of indices unless it is told the result's sharding."""
    return jnp.sort(x), jnp.cumsum(x), *jnp.nonzero(x > 0, size=99), jnp.argsort(x > 0)


TRANSFORMS = {
    "eager": lambda rows: (
        one_of_each(rows[0]),
        jnp.where(rows > 9),
        jnp.nonzero(rows, size=5, fill_value=(7, 8)),
    ),
    "vmap": jax.jit(jax.vmap(one_of_each)),
    "nested vmap of a jit": lambda rows: jax.vmap(jax.vmap(jax.jit(one_of_each_unindexed)), 1)(
        rows.reshape(2, 2, -1)
    ),
    "vmap of the fill": jax.vmap(
        lambda row: jnp.nonzero(ROWS[0] > 0, size=500, fill_value=row.argmax())
    ),
    "gradient": jax.jit(jax.vmap(jax.grad(jax.checkpoint(loss)))),
    "scan": functools.partial(lax.map, one_of_each),
    "cond": lambda rows: lax.cond(rows[0, 0] > 99, loss, lambda x: -loss(x), rows[0]),
    "checkify": lambda rows: checkify.checkify(jax.jit(one_of_each), checkify.all_checks)(rows[0])[
        1
    ],
    "jet": lambda rows: jet.jet(
        lambda x: (
            lax.cumsum(x) * lax.convert_element_type(jnp.flatnonzero(ROWS[0], size=600), x.dtype)
        ),
        (rows[0],),
        ([rows[1]],),
    ),
    "disable_jit": lambda rows: jax.disable_jit()(one_of_each)(rows[0]),
    "a float fill": jax.jit(lambda rows: jnp.nonzero(rows > 30, size=999, fill_value=np.nan)),
    "pmap": lambda rows: jax.pmap(one_of_each, devices=jax.devices("cpu")[:4])(rows),
    "explicit mesh": on_a_mesh("explicit"),
    "shard_map": on_a_mesh("explicit", functools.partial(jax.shard_map, out_specs=jax.P("i"))),
    "auto mesh": on_a_mesh("auto"),
}


@pytest.mark.simd
@pytest.mark.parametrize("name", quick_first(TRANSFORMS, ["eager", "vmap"]))
def test_transformations_and_meshes(name):
    before, after, taken = before_and_after(lambda: TRANSFORMS[name](ROWS))
    assert is_as_accurate(None, [], before, after, rounds=False)
    assert bool(taken) == (name != "auto mesh") or name == "a float fill"


BAD_CALLS = {
    "no size under jit": jax.jit(jnp.nonzero),
    "a traced size": jax.jit(lambda x: jnp.nonzero(x, size=x.argmax())),
    "a negative size": lambda x: jnp.nonzero(x, size=-1),
    "a list": lambda x: jnp.nonzero(list(x[0])),
    "a scalar": lambda x: jnp.nonzero(x[0, 0]),
    "too few fills": lambda x: jnp.nonzero(x, size=9, fill_value=(1,)),
    "an array as the fill": lambda x: jnp.nonzero(x, size=9, fill_value=jnp.arange(9)),
    "a list as the fill": lambda x: jnp.nonzero(x, size=9, fill_value=[1]),
    "PRNG keys": lambda x: jnp.nonzero(jax.random.split(jax.random.key(0), 9), size=9),
    "a huge fill": lambda x: jnp.nonzero(x, size=9, fill_value=2**40),
}


@pytest.mark.parametrize("name", quick_first(BAD_CALLS, ["no size under jit"]))
def test_errors_stay_jaxs(name):
    def error():
        with pytest.raises(Exception) as caught:
            BAD_CALLS[name](jnp.asarray(ROWS))
        return caught.type, str(caught.value).splitlines()[0]

    before, after, _ = before_and_after(error)
    assert before == after


@pytest.mark.parametrize("dtype", quick_first(["bfloat16", "float16", "float32"], ["bfloat16"]))
@pytest.mark.parametrize("backend", [pytest.param("simd", marks=pytest.mark.simd), "xla"])
def test_a_top_k_keeps_xlas_bits_for_every_nan(dtype, backend):
    x = random_bits((3, 4000), dtype)
    x[:, 99:] = -np.inf  # The result then has NaNs and numbers alike.
    before, after, taken = before_and_after(lambda: jax.lax.top_k(x, 60), backend)
    assert_same_bits(after, before)
    assert taken or (dtype, backend, FAST_INTEGER_SORTS) == ("float32", "xla", False)


@pytest.mark.simd
def test_a_sort_keeps_xlas_bits_for_every_bfloat16_nan():
    keys, payload = random_bits((2, 4000), "bfloat16")
    before, after, taken = before_and_after(lambda: jax.lax.sort((keys, payload)))
    assert_same_bits(after, before)
    assert taken


@pytest.mark.simd
@pytest.mark.parametrize(
    "name, dtype, k, keywords, is_taken",
    [
        ("approx_max_k", "float32", 9, {}, True),
        ("approx_max_k", "float32", 1, {}, False),
        ("approx_max_k", "float32", 2, {"reduction_dimension": 0}, False),
        ("approx_max_k", "float32", 600, {}, False),
        ("approx_max_k", "float32", 9, {"aggregate_to_topk": False}, False),
        ("approx_max_k", "bfloat16", 9, {}, False),
        ("approx_min_k", "float32", 9, {}, False),
    ],
)
def test_an_approximate_top_k_is_left_where_xla_sorts_unstably(name, dtype, k, keywords, is_taken):
    select = lambda: getattr(jax.lax, name)(ROWS.astype(dtype), k, **keywords)
    before, after, taken = before_and_after(select)
    assert_same_bits(after, before)
    assert bool(taken) == is_taken
