"""`top_k` gives lax's results on every backend, and under every transformation."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, jet

import jaxcompact
from devtools.hlo import collectives
from devtools.stock_calls import installed
from tests.support.backends import forcing, runs_on_a_gpu
from tests.support.choices import choices_of
from tests.support.cpu_executables import compile_on_cpu
from tests.support.meshes import mesh_named, shard
from tests.support.reference import assert_same, assert_same_bits
from tests.support.sort_reference import top_k_of, varied_keys
from tests.support.tiers import SLOW, on_compacting_backends, quick_first

X = np.random.default_rng(0).integers(-50, 50, (4, 6, 170)).astype(np.float32)
LONG = 33_013  # Threads share a row this long, and without the kernels it takes a radix sort.
DTYPES = ["float32", "int32", "bfloat16", "uint8", "bool", "float16", "float64", "uint64"]


def check(build, shape, dtype, ks, axis=-1):
    each_k = lambda x: [jaxcompact.top_k(x, k, axis=axis) for k in ks]
    alone = lambda x: [jaxcompact.top_k(x, k, axis=axis)[number % 2] for number, k in enumerate(ks)]
    # XLA's top-k for a GPU has its own order of NaNs and zeros, which a drop-in must keep.
    by_lax = lambda x, k, axis: list(lax.top_k(x, k, axis=axis))
    reference = by_lax if runs_on_a_gpu(build) else top_k_of
    with jax.enable_x64(jnp.dtype(dtype).itemsize == 8):
        run = None
        for x in varied_keys(shape, dtype):
            if dtype == "bfloat16":  # XLA's own top-k keeps only the sign of such a NaN.
                x = np.where(x != x, np.copysign(np.nan, x).astype(dtype), x)
            run = run or build(lambda x: (each_k(x), alone(x)), x)
            expected = [reference(x, k, axis) for k in ks]
            one_each = [pair[number % 2] for number, pair in enumerate(expected)]
            assert_same_bits(run(x), (expected, one_each))


@on_compacting_backends(gpu=SLOW)
@pytest.mark.parametrize("dtype", quick_first(DTYPES[:4], ["float32"]))
def test_long_rows(build, dtype):
    check(build, (2, LONG), dtype, ks=[2, 100, LONG // 2])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES[4:])
def test_other_dtypes(build, dtype):
    check(build, (1, LONG), dtype, ks=[7, LONG])


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 9, 65, 300])
def test_short_rows_along_another_axis(build, length):
    check(build, (7, length, 11), "int32", ks=[0, 1, length // 5 + 1, length], axis=1)


@pytest.mark.parametrize("dtype", quick_first(["float32", "float8_e4m3fn"], ["float32"]))
def test_the_reference_and_lax_agree_on_nans_zeros_and_ties(live_backend, dtype):
    for x in varied_keys((3, 400), dtype):
        assert_same_bits(jaxcompact.top_k(x, 40), lax.top_k(x, 40))


BAD_OPERANDS = [(x, 1, -1) for x in (X[0, 0, 0], X * 1j, [1, 2])]
BAD_KS = [(X, k, -1) for k in (171, -1, 2.5, np.array(2.7), [3])]


@pytest.mark.parametrize("x, k, axis", [*BAD_OPERANDS, *BAD_KS, (X, 1, 3)])
def test_errors_are_laxs(x, k, axis):
    with pytest.raises(Exception) as theirs:
        lax.top_k(x, k, axis=axis)
    with pytest.raises(theirs.type):
        jaxcompact.top_k(x, k, axis=axis)


def test_k_may_be_a_known_array_but_not_a_traced_one():
    assert_same(jaxcompact.top_k(X, jnp.int32(3), axis=np.array(-1)), top_k_of(X, 3))
    with pytest.raises(TypeError, match="k must be static"):
        jax.jit(jaxcompact.top_k)(X, 3)


def test_a_weak_type_stays_and_an_unstable_call_has_the_same_values():
    assert jaxcompact.top_k(jnp.broadcast_to(1.0, (9,)), 2)[0].weak_type
    values, indices = jaxcompact.top_k(X, 9, is_stable=False)
    assert_same([values, np.take_along_axis(X, np.asarray(indices), -1)], [top_k_of(X, 9)[0]] * 2)


def loss(top_k):
    return lambda x: (top_k(x * x, 9)[0] ** 2 * np.arange(9, dtype="f")[None, None]).sum()


TRANSFORMATIONS = {
    "grad": lambda top_k: jax.grad(loss(top_k)),
    "vmap": lambda top_k: jax.vmap(lambda x: top_k(x, 3, axis=0), 1, 2),
    "jvp": lambda top_k: lambda x: jax.jvp(lambda x: top_k(x, 9)[0], (x,), (x[::-1],)),
    "second": lambda top_k: jax.grad(lambda x: jax.grad(loss(top_k))(x).sum()),
    "remat": lambda top_k: jax.grad(jax.checkpoint(loss(top_k))),
    "scan": lambda top_k: lambda x: lax.map(lambda x: top_k(x, 9), x),
    "checkify": lambda top_k: lambda x: checkify.checkify(loss(top_k), checkify.all_checks)(x)[1],
}


@pytest.mark.usefixtures("checking_leaks")
@pytest.mark.parametrize("name", quick_first(TRANSFORMATIONS, ["grad", "vmap"]))
def test_transformations(name):
    ours, theirs = (jax.jit(TRANSFORMATIONS[name](m.top_k))(X % 7) for m in (jaxcompact, lax))
    assert_same(jax.tree.leaves(ours), jax.tree.leaves(theirs))


def test_jet_selects_each_term():
    values, (term,) = jet.jet(lambda x: jaxcompact.top_k(x, 9)[0], (X,), ((X[::-1],),))
    expected, indices = top_k_of(X, 9)
    assert_same([values, term], [expected, np.take_along_axis(X[::-1], indices, -1)])


@pytest.mark.slow
def test_export_with_a_symbolic_batch_and_k():
    shape = jax.export.symbolic_shape("b, 6, 2 * k")
    half = jax.jit(lambda x: jaxcompact.top_k(x, x.shape[-1] // 2))
    exported = jax.export.export(half)(jax.ShapeDtypeStruct(shape, X.dtype))
    assert_same(exported.call(X), top_k_of(X, 85))


@pytest.mark.simd
@pytest.mark.parametrize("how", quick_first(["explicit", "auto", "shard_map"], ["explicit"]))
def test_a_sharded_batch_takes_the_kernel_and_needs_no_communication(how):
    mesh, fn = mesh_named("auto" if how == "auto" else "explicit"), lambda x: jaxcompact.top_k(x, 9)
    fn = jax.shard_map(fn, in_specs=jax.P("i"), out_specs=jax.P("i")) if how == "shard_map" else fn
    with jax.set_mesh(mesh), forcing("simd"):
        x, total = shard(mesh, X, "i"), lambda x: fn(x)[0].sum()
        assert [choice.backend for choice in choices_of(fn, x)] == ["simd"]
        assert not collectives(jax.jit(fn).lower(x).compile())
        found = jax.jit(fn)(x), jax.jit(jax.grad(total))(x)
    assert_same(found, (top_k_of(X, 9), jax.grad(lambda x: lax.top_k(x, 9)[0].sum())(X)))


@pytest.mark.cpu
@pytest.mark.parametrize("name", quick_first(["explicit", "auto"], ["explicit"]))
def test_xlas_top_k_of_blocks_can_be_partitioned(name):
    rows = X.reshape(4, -1).astype(np.int32)
    with jax.set_mesh(mesh := mesh_named(name)), jaxcompact.options(simd=False):
        assert_same(jaxcompact.top_k(shard(mesh, rows, "i"), 3), top_k_of(rows, 3))


@pytest.mark.slow
@pytest.mark.parametrize("in_shard_map", [False, True])
def test_a_reduced_sharding_is_left_to_lax(in_shard_map):
    reduced = jax.P(reduced={"i"})

    def outcome(module):
        fn = lambda x: module.top_k(x, 3)[1]
        fn = jax.shard_map(fn, in_specs=reduced, out_specs=jax.P()) if in_shard_map else fn
        try:
            return np.asarray(jax.jit(fn)(jax.device_put(np.tile(X, 9), reduced)))
        except Exception as error:  # An older lax refuses.
            return type(error).__name__

    with jax.set_mesh(mesh_named("explicit")):
        expected = outcome(lax)
        np.testing.assert_equal(outcome(jaxcompact), expected)
        with installed():
            np.testing.assert_equal(outcome(lax), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["explicit", "auto"])
def test_a_sharded_axis_behaves_as_in_lax(name):
    def outcome(module):
        try:
            return list(jax.jit(lambda x: module.top_k(x, 2, axis=0))(x))
        except Exception as error:
            return type(error).__name__

    with jax.set_mesh(mesh := mesh_named(name)):
        x = shard(mesh, X, "i")
        np.testing.assert_equal(*jax.device_get([outcome(jaxcompact), outcome(lax)]))


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", quick_first(["float32", "int32", "bfloat16"], ["int32"]))
@pytest.mark.parametrize("k", [10, 50])
def test_without_the_kernels_xla_sorts_no_whole_row_even_before_a_scan(dtype, k):
    program = lambda x: jaxcompact.cumsum(jaxcompact.top_k(x, k)[0], axis=-1)
    text = compile_on_cpu(program, np.zeros((8, 4000), dtype)).as_text()
    sorted_lengths = re.findall(r"\[8,(\d+)\]\S* sort\(", text)
    assert max(map(int, sorted_lengths), default=0) <= (k if k == 10 else 4000 // 8)
    assert sorted_lengths or '"TopK"' in text


@pytest.mark.gpu
def test_a_gpu_runs_xlas_own(emulate):
    with forcing("pallas"):
        program = emulate(functools.partial(jaxcompact.top_k, k=9), X)
    assert not program.compiled.kernels
    assert_same(program(X), top_k_of(X, 9))
