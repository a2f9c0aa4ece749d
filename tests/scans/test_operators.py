"""Operators as people write them take the fast path, and so do their gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, jet

import jaxcompact
from jaxcompact._core.jax_compat import WIDE_LOOPS
from tests.support.choices import backends_of, misses_of
from tests.support.compilations import counting_compilations
from tests.support.cpu_executables import compile_on_cpu
from tests.support.meshes import make_mesh, shard
from tests.support.reference import assert_same
from tests.support.scan_reference import compose, serial_scan, three_leaves
from tests.support.tiers import SLOW, on_backends, quick_first

T, D = 70, 9
RNG = np.random.default_rng(0)
DECAY, X = (
    RNG.uniform(0.5, 1, (T, D)).astype(np.float32),
    RNG.normal(size=(T, D)).astype(np.float32),
)
DONE = (RNG.random((T, 1)) < 0.1).astype(np.float32)


@jax.vmap
def reset_aware(earlier, later):
    (a_i, b_i, c_i), (a_j, b_j, c_j) = earlier, later
    goes_on = 1 - c_j
    return (
        a_j * a_i * goes_on + a_j * c_j,
        (a_j * b_i + b_j) * goes_on + b_j * c_j,
        c_i * goes_on + c_j,
    )


def log_of_sum(a, b):
    return jnp.logaddexp(a, b)


@jax.custom_jvp
def with_half_the_slope(x):
    return x


with_half_the_slope.defjvps(lambda tangent, *_: tangent / 2)

# Each is a function of a module with an `associative_scan`, and its arguments.
CASES = {
    "a decay for each position": (
        lambda m, a, b: m.associative_scan(compose, (a, b)),
        DECAY[:, :1],
        X,
    ),
    "a flag of one axis": (
        lambda m, flags, x: m.associative_scan(
            lambda f, g: (f[0] | g[0], jnp.where(g[0][:, None], g[1], f[1] + g[1])), (flags > 0, x)
        )[1],
        DONE[:, 0],
        X,
    ),
    "1 - done": (
        lambda m, a, b: m.associative_scan(reset_aware, (a, b, DONE[:, 0]), reverse=True),
        DECAY,
        X,
    ),
    "a subtraction": (lambda m, x: m.associative_scan(lambda a, b: a + b - a * b, x), 1 - DECAY),
    "logaddexp": (lambda m, x: m.associative_scan(log_of_sum, x), np.round(X)),
    "hypot": (lambda m, x: m.associative_scan(jnp.hypot, x), X),
    "a traced scalar": (
        lambda m, x, c: m.associative_scan(lambda a, b: a + b + c * a * b, x),
        1 - DECAY,
        np.float32(-0.3),
    ),
    "a traced row": (
        lambda m, x, c: m.associative_scan(lambda a, b: a + b - c[None] * a * b, x),
        1 - DECAY,
        DECAY[0],
    ),
    "a traced scalar, and logaddexp": (
        lambda m, x, c: m.associative_scan(
            lambda f, g: (jnp.logaddexp(f[0], g[0]), f[1] + g[1] + c), (x, x)
        ),
        X,
        np.float32(0.5),
    ),
    "complex pairs": (
        lambda m, a, b: m.associative_scan(compose, (a, b)),
        np.complex64(DECAY * np.exp(1j * X)),
        np.complex64(X + 1j * DECAY),
    ),
    "three leaves": (lambda m, *xs: m.associative_scan(three_leaves, xs), DECAY, X, X[::-1]),
}


def with_gradient(fn, module, *args):
    results, pull_back = jax.vjp(functools.partial(fn, module), *args)
    return results, pull_back(results)


def assert_close(found, expected):
    def check(a, b):
        np.testing.assert_allclose(a, b, 1e-3, 1e-4 * abs(b).max(), strict=True)

    jax.tree.map(check, jax.device_get(found), jax.device_get(expected))


@pytest.mark.parametrize("case", quick_first(CASES, ["a decay for each position"]))
@on_backends(gpu=SLOW)
def test_values_and_gradients(build, case):
    fn, *args = CASES[case]
    ours, theirs = (functools.partial(with_gradient, fn, module) for module in (jaxcompact, lax))
    assert_close(build(ours, *args)(*args), jax.jit(theirs)(*args))


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("case", CASES)
def test_explain_shows_the_recurrences_of_a_gradient(case):
    fn, *args = CASES[case]
    args = jax.device_put(args, jax.devices("cpu")[0])
    assert backends_of(functools.partial(with_gradient, fn, jaxcompact), *args) == {"cpu"}


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("a_shape", [(2048, 1, 1), (1, 1, 128), (2048, 4, 1)], ids=str)
def test_a_broadcast_is_not_stored(a_shape):
    a, b = (jax.ShapeDtypeStruct(shape, np.float32) for shape in (a_shape, (2048, 4, 128)))
    scratch = lambda fn: (
        compile_on_cpu(fn, a, b).memory_analysis().temp_size_in_bytes / (4 * b.size)
    )
    assert scratch(jaxcompact.linear_recurrence) < 0.1
    gradient = jax.grad(lambda a, b: (jaxcompact.linear_recurrence(a, b) ** 2).sum(), (0, 1))
    assert scratch(gradient) <= 3.01


@pytest.mark.slow
@pytest.mark.parametrize("names", [("i", None), (None, "i")], ids=["axis", "batch"])
@pytest.mark.parametrize("case", ["a traced row", "logaddexp", "a decay for each position"])
def test_eagerly_on_a_mesh(case, names):
    fn, *args = CASES[case]
    args = [x[:8, :8] if x.ndim == 2 else x[:8] for x in args]
    place = lambda x: shard(make_mesh(4), x, *names) if x.shape == (8, 8) else jnp.asarray(x)
    sharded = list(map(place, args))
    assert_close(with_gradient(fn, jaxcompact, *sharded), with_gradient(fn, lax, *args))
    fn(jaxcompact, *sharded)
    with counting_compilations() as compilations:
        fn(jaxcompact, *sharded)
    assert not compilations


def test_a_users_own_derivative_is_kept():
    add = lambda a, b: a + with_half_the_slope(b)
    gradient = jax.grad(lambda x: jaxcompact.associative_scan(add, x)[-1])
    assert_same(gradient(np.ones(3, np.float32)), np.float32([1, 0.5, 0.5]))


surrogate = jax.custom_jvp(lambda value, _: value)
surrogate.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
COLUMN = jnp.array([[1.0], [0.0], [1.0]])
ODD_DERIVATIVES = {
    "a surrogate": (
        lambda f, g: (f[0] + g[0], surrogate(f[1] + g[1], f[0] + g[0])),
        (X[:3], X[3:6]),
    ),
    "a reshaped slope": (
        lambda a, b: a * jnp.exp2(COLUMN).reshape(1, 3) + with_half_the_slope(b),
        X[:2, :3],
    ),
    "half floats": (log_of_sum, jnp.linspace(0.5, 1.2, 300).astype(jnp.bfloat16)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ODD_DERIVATIVES)
def test_odd_derivatives_are_those_of_lax(name):
    fn, elems = ODD_DERIVATIVES[name]
    scan = lambda module, elems: module.associative_scan(fn, elems)
    found, expected = (with_gradient(scan, module, elems) for module in (jaxcompact, lax))
    assert_close(*jax.tree.map(np.float32, (found, expected)))


def test_logaddexp_itself_keeps_the_count():
    last = lambda x: jaxcompact.associative_scan(jnp.logaddexp, x)[-1]
    assert_same(jax.grad(last)(np.full(64, -1e9, np.float32)), np.full(64, 1 / 64, np.float32))


@pytest.mark.slow
def test_eager_calls_with_a_new_scalar_or_a_new_function_compile_nothing():
    def calls(scale):
        tempered = lambda a, b: log_of_sum(a * scale, b * scale) / scale
        products = jax.checkpoint(lambda x: jaxcompact.associative_scan(jnp.matmul, x))
        return jaxcompact.associative_scan(tempered, X), products(X.reshape(T, 3, 3))

    first, second = jax.device_put(np.float32([2, 3]))
    calls(first)
    with counting_compilations() as compilations:
        found, _ = calls(second)
    assert not compilations
    assert_close(found, np.logaddexp.accumulate(3 * X) / 3)


@pytest.mark.slow
def test_a_matrix_operator_may_close_over_a_key():
    key, x = jax.random.key(0), X[:4, :4].reshape(4, 2, 2)
    fn = lambda a, b: a @ jax.random.uniform(key, (2, 2)) @ b
    found = jax.jit(functools.partial(jaxcompact.associative_scan, fn))(x)
    assert_close(found, lax.associative_scan(fn, x))


@pytest.mark.usefixtures("on_the_cpu")
def test_a_constant_that_varies_along_the_axis_is_no_scalar():
    add = lambda a, b: a + b + 0 * np.ones(len(a), np.float32)
    assert "closes over" in misses_of(jaxcompact.associative_scan, add, X[0])


def matrices(*shape):
    """Unit triangular, so that their products are exact in integers and never vanish."""
    return np.triu(RNG.integers(-2, 3, shape, np.int32), 1) + np.eye(shape[-1], dtype=np.int32)


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize(
    "shape",
    [(103, 5, 5), (100, 5, 5), (99, 3, 3), (33, 17, 17)],
    ids=str,
)
@pytest.mark.parametrize("mode", [{}, {"reverse": True, "exclusive": True, "init": 1}], ids=str)
def test_matrix_products_take_loops_on_a_cpu(shape, mode):
    x = jax.device_put(matrices(*shape), jax.devices("cpu")[0])
    scan = functools.partial(jaxcompact.associative_scan, jnp.matmul, **mode)
    assert backends_of(scan, x) == {"cpu"}
    assert_same(jax.jit(scan)(x), serial_scan(np.matmul, np.asarray(x), **mode))


@pytest.mark.cpu
def test_the_code_for_matrix_products_does_not_grow_with_the_length():
    def products(length):
        x = jax.ShapeDtypeStruct((length, 5, 5), np.float32)
        scan = jax.jit(functools.partial(jaxcompact.associative_scan, jnp.matmul))
        return scan.trace(x).lower(lowering_platforms=("cpu",)).as_text().count("\n")

    # An older XLA would interpret the loop, so a longer axis takes another level of chunks.
    assert products(1_000_000) <= (1 if WIDE_LOOPS else 2) * products(10_000)


@pytest.mark.slow
def test_matrix_products_under_transformations():
    x, twos = np.float32(matrices(2, 40, 2, 2)), np.float32([2, 3])

    def scan(module, x, scale=1.0):
        return module.associative_scan(lambda a, b: (scale * a) @ b / scale, x)

    def step(f, g):
        return g[0] @ f[0], g[0] @ f[1] + g[1]

    def transformed(module):
        jitted = jax.jit(functools.partial(scan, module))
        linear = jax.jit(lambda a, b: module.associative_scan(step, (a, b))[1])
        return (
            jax.jit(jax.vmap(jitted, (1, 0), 1))(x.swapaxes(0, 1), twos),
            jax.vmap(jitted, (None, 0))(x[0], twos),
            jax.grad(lambda x, scale: (jitted(x, scale) ** 2).sum(), 0)(x[0], twos[0]),
            jet.jet(jitted, (x[0],), ((x[1],),)),
            jax.linear_transpose(functools.partial(linear, x[0]), x[1])(x[1]),
        )

    assert_close(transformed(jaxcompact), transformed(lax))
    checked = checkify.checkify(jax.jit(functools.partial(scan, jaxcompact)), checkify.float_checks)
    assert checked(x[0])[0].get() is None and "nan generated" in checked(x[0], 0.0)[0].get()
