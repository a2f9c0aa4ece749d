"""segment_reduce's arguments, its errors, and its results under JAX's transformations."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.experimental import checkify, jet

import jaxcompact
from devtools.hlo import collectives
from tests.support.choices import last_path, primitives_of
from tests.support.compilations import counting_compilations
from tests.support.grouping_reference import reduced
from tests.support.meshes import MESHES, make_mesh, mesh_named, shard, shard_batch
from tests.support.modes import MODES
from tests.support.reference import assert_same, rowwise
from tests.support.scan_reference import weighted_mean
from tests.support.tiers import quick_first

pytestmark = pytest.mark.usefixtures("checking_leaks")
OFFSETS = np.int32([2, 2, 5, 6, 6, 14])
X = np.random.default_rng(0).uniform(0.5, 1.5, 16).astype(np.float32)
WITH_NANS = np.where((np.arange(16) < 2) | (np.arange(16) >= 14), np.float32("nan"), X)

# One of each path. Each takes a number to close over.
OPERATORS = {
    "sum": lambda _: jnp.add,
    "product": lambda _: jnp.multiply,
    "closure": lambda t: lambda a, b: a + b + t * a * b,
    "logaddexp": lambda _: jnp.logaddexp,
    "on arrays": lambda _: lambda a, b: jnp.stack([a, b]).prod(0),
}
# Under the leak checker, the many small traces of logaddexp's derivatives take up to a minute.
QUICK_TO_TRACE = [name for name in OPERATORS if name != "logaddexp"]
each_operator = pytest.mark.parametrize("name", quick_first(OPERATORS, ["sum"]))


def add_up(x, offsets, init=0):
    return jaxcompact.segment_reduce(jnp.add, x, offsets, init=init)


def ours(name, x, init=0.5, t=0.25, offsets=OFFSETS):
    return jaxcompact.segment_reduce(OPERATORS[name](t), x, offsets, init=init)


def row_by_row(name, x, init=0.5, t=0.25):
    start = jnp.broadcast_to(jnp.asarray(init, x.dtype), x.shape[1:])
    fold = lambda a, b: functools.reduce(OPERATORS[name](t), [x[k] for k in range(a, b)], start)
    return jnp.stack(list(itertools.starmap(fold, itertools.pairwise(OFFSETS))))


def assert_close(found, expected):
    check = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6, equal_nan=False)
    jax.tree.map(check, found, expected)


def test_it_takes_the_offsets_of_group_by():
    keys, x = np.int32([2, 0, -1, 2, 0, 3]), np.int32([1, 2, 4, 8, 16, 32])
    grouped = jaxcompact.group_by(keys, x, num_groups=4)
    assert_same(add_up(grouped.values, grouped.offsets), np.int32([18, 0, 9, 32]))


@pytest.mark.parametrize("rows, offsets", [(0, [0, 0, 0]), (4, [3]), (0, [0])])
def test_no_rows_or_no_segments(rows, offsets):
    found = add_up(np.ones((rows, 2), np.float32), np.int32(offsets), init=np.float32([1, 2]))
    assert_same(found, np.tile(np.float32([1, 2]), (len(offsets) - 1, 1)))


@pytest.mark.slow
def test_empty_rows_and_an_empty_batch():
    assert add_up(np.ones((16, 0)), OFFSETS).shape == (5, 0)
    assert jax.vmap(add_up)(np.ones((0, 16)), np.ones((0, 6), np.int32)).shape == (0, 5)


BAD_OFFSETS = {
    r"must not decrease, but offsets\[2\] is 1, after 3": [0, 3, 1, 16],
    r"must lie in \[0, 16\].*offsets\[0\] is -1": [-1, 3],
    r"must lie in \[0, 16\].*offsets\[1\] is 17": [0, 17],
}


@pytest.mark.parametrize("message", BAD_OFFSETS)
@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_bad_offsets_that_can_be_read_are_named(message, array):
    offsets = array(BAD_OFFSETS[message])
    for call in add_up, lambda x, offsets: jax.jit(lambda x: add_up(x, offsets))(x):
        with pytest.raises(ValueError, match=f"segment_reduce: offsets {message}"):
            call(X, offsets)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"offsets": np.int64([0, 2**32 + 1])}, ValueError, "offsets must lie in"),
        ({"offsets": X}, TypeError, "offsets must hold integers"),
        ({"offsets": X > 1}, TypeError, "offsets must hold integers"),
        ({"offsets": [0, 1]}, TypeError, "offsets must be an array"),
        ({"offsets": OFFSETS[None]}, ValueError, "offsets must have one axis"),
        ({"offsets": OFFSETS[:0]}, ValueError, "offsets must have one axis"),
        ({"init": None}, ValueError, "init must be the result of an empty segment"),
        ({"init": X}, ValueError, r"the init for values .* a row for each segment .* \(5,\)"),
        ({"init": X[None]}, ValueError, "the init for values must be a scalar or broadcast"),
        ({"init": 0.5, "values": np.arange(16)}, ValueError, "the init for values must fit"),
        ({"values": (X, X[1:])}, ValueError, r"values\[1\] must have length 16"),
        ({"values": 1.0}, ValueError, "the shape of values must start with an axis of rows"),
        ({"fn": "sum"}, TypeError, "fn must be callable"),
        ({"fn": jnp.less}, TypeError, "fn must keep the shape and dtype of values"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=f"segment_reduce: {message}"):
        jaxcompact.segment_reduce(
            **{"fn": jnp.add, "values": X, "offsets": OFFSETS, "init": 0} | changes
        )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32"])
@pytest.mark.parametrize("name", ["sum", "closure"])
def test_offsets_of_any_integer_dtype(dtype, name):
    x, most = np.ones(300, np.float32), np.iinfo(dtype).max
    reduce = lambda offsets, t: ours(name, x, 0, t, offsets)
    assert_same(reduce(np.array([1, 100], dtype), 0.0), np.float32([99]))
    found = jax.jit(reduce)(np.array([0, 9, 5, most], dtype), 0.0)
    assert_same(found, np.float32([9, 0, min(most, 300) - 9]))


@each_operator
@pytest.mark.parametrize("jacobian", quick_first([jax.jacrev, jax.jacfwd], [jax.jacrev]))
def test_gradients_ignore_the_rows_outside(name, jacobian):
    found, expected = (
        jax.jit(jacobian(functools.partial(fn, name), (0, 1, 2)))(WITH_NANS, 0.5, 0.25)
        for fn in (ours, row_by_row)
    )
    assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_a_nan_spoils_only_the_gradient_of_its_own_segment(name):
    x, others = X.copy(), np.array([0, 2, 3, 4])
    x[4] = np.nan  # the last row of segment 1
    gradient = lambda fn, x: jax.grad(lambda x: fn(name, x)[others].sum())(x)
    kept = np.r_[:2, 5:16]
    assert_close(gradient(ours, x)[kept], gradient(row_by_row, X)[kept])


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK_TO_TRACE)
def test_second_derivatives_under_remat(name):
    hessian = lambda fn: jax.hessian(jax.checkpoint(lambda x: (fn(name, x) ** 2).sum()))
    assert_close(jax.jit(hessian(ours))(X), jax.jit(hessian(row_by_row))(X))


@pytest.mark.slow
def test_only_a_sum_has_a_linear_transpose():
    sums, pull_back = jax.vjp(functools.partial(ours, "sum"), X, X[0])
    transpose = lambda name: jax.linear_transpose(functools.partial(ours, name), X, X[0])(sums)
    assert_same(transpose("sum"), pull_back(sums))
    with pytest.raises(NotImplementedError, match="not known to be linear"):
        transpose("product")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sum", "product"])
def test_the_gradient_of_a_half_float_init_accumulates_in_float32(name):
    x, offsets = np.ones(1, jnp.bfloat16), np.zeros(513, np.int32)
    total = lambda init: ours(name, x, init, offsets=offsets).sum()
    assert jax.grad(total)(x[0]) == 512


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sum", "closure"])
def test_a_total_of_half_floats_meets_the_init_before_it_is_rounded(live_backend, name):
    x, t = np.float16([4e4, 4e4]), jnp.float16(0)
    fn = {"sum": jnp.add, "closure": lambda a, b: a + b + t}[name]
    total = lambda x: jaxcompact.segment_reduce(fn, x, np.int32([0, 2]), init=-6e4)[0]
    assert total(x) == jax.value_and_grad(total)(x)[0] == 2e4


@pytest.mark.slow
def test_a_gradient_after_its_x64_context_has_ended():
    with jax.enable_x64(True):
        sums, to_rows = jax.vjp(lambda x: add_up(x, OFFSETS), X)
        copies, to_sums = jax.vjp(lambda y: jaxcompact.repeat(y, np.diff(OFFSETS)), sums)
    assert_same(to_rows(sums)[0], np.pad(copies, 2))
    assert_close(to_sums(X[2:14])[0], sums)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sum", "product", "closure"])
def test_jet(name):
    x, t = jnp.asarray(X), jnp.float32(0.25)
    with_offsets = jax.jit(lambda x, t, offsets: ours(name, x, t=t, offsets=offsets))
    expand = lambda fn: jet.jet(fn, [x, t], [[x, -x], [t, t]])
    found = expand(lambda x, t: with_offsets(x, t, jnp.asarray(OFFSETS)))
    assert_close(found, expand(lambda x, t: row_by_row(name, x, t=t)))


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_checkify_reports_only_the_nans_in_a_segment(name):
    checked = jax.jit(checkify.checkify(functools.partial(ours, name), checkify.all_checks))
    assert checked(WITH_NANS, 0.5, 0.25, OFFSETS)[0].get() is None
    assert "nan" in checked(WITH_NANS, 0.5, 0.25, OFFSETS + 1)[0].get()


@pytest.mark.slow
def test_checkify_reports_a_division_by_zero():
    mean = lambda w: jaxcompact.segment_reduce(weighted_mean, (w, X), OFFSETS, init=(0, 0))
    checked = jax.jit(checkify.checkify(mean, checkify.div_checks))
    assert checked(X)[0].get() is None and "division by zero" in checked(0 * X)[0].get()
    of_none = lambda w: jaxcompact.segment_reduce(weighted_mean, (w, X), 0 * OFFSETS, init=(0, 0))
    assert checkify.checkify(of_none, checkify.div_checks)(0 * X)[0].get() is None


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK_TO_TRACE)
def test_nested_vmap_over_each_argument(name):
    x, inits = np.stack([X, X[::-1]], 1), np.float32([0.5, 1, 2])
    each = jax.vmap(jax.vmap(functools.partial(ours, name), (1, None)), (None, 0))
    expected = jax.vmap(jax.vmap(functools.partial(row_by_row, name), (1, None)), (None, 0))
    assert_close(jax.jit(each)(x, inits), jax.jit(expected)(x, inits))
    by_offsets = jax.vmap(lambda offsets: jax.vmap(lambda x: ours(name, x, offsets=offsets))(x.T))
    assert_close(jax.jit(by_offsets)(np.stack([OFFSETS] * 3))[2], expected(x, inits)[0])


@pytest.mark.slow
def test_inside_a_loop(live_backend):
    x, offsets = np.int32(100 * np.stack([X, -X])), np.stack([OFFSETS, OFFSETS + 2])
    expected = rowwise(lambda *row: reduced(np.add, *row, 0), x, offsets)
    assert_same(lax.map(lambda row: add_up(*row), (x, offsets)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["sum", "closure", "on arrays"])
def test_eager_calls_in_each_mode(mode, name):
    x, offsets, t = jax.device_put((X, OFFSETS, np.float32(0.25)))
    with MODES[mode]():
        found = ours(name, x, t=t, offsets=offsets)
    assert_close(found, row_by_row(name, X))


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_an_eager_call_with_new_numbers_compiles_nothing(name):
    first, second = (jax.device_put((X * k, X[k], X[k], OFFSETS + k)) for k in (1, 2))
    ours(name, *first)
    with counting_compilations() as compilations:
        ours(name, *second)
    assert not compilations


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sum", "product", "on arrays"])
def test_export_with_symbolic_shapes(name):
    rows, bounds = export.symbolic_shape("n, m + 1")
    specs = jax.ShapeDtypeStruct((rows,), np.float32), jax.ShapeDtypeStruct((bounds,), np.int32)
    reduce = jax.jit(lambda x, offsets: ours(name, x, offsets=offsets))
    exported = export.export(reduce, platforms=["cpu", "cuda", "tpu"])(*specs)
    assert_close(export.deserialize(exported.serialize()).call(X, OFFSETS), row_by_row(name, X))


@pytest.mark.slow
def test_export_of_a_gradient_with_symbolic_rows():
    gradient = jax.jit(jax.grad(lambda x, offsets: (add_up(x, offsets) ** 2).sum()))
    rows = jax.ShapeDtypeStruct(export.symbolic_shape("n"), np.float32)
    assert_close(export.export(gradient)(rows, OFFSETS).call(X, OFFSETS), gradient(X, OFFSETS))


@pytest.mark.slow
def test_sharded_offsets_or_counts_with_shared_values():
    def of_member(offsets):
        copies = jaxcompact.repeat(OFFSETS, offsets, total_repeat_length=9)
        return copies, *(ours(name, X, offsets=offsets) for name in ("sum", "logaddexp"))

    mesh, offsets = make_mesh(4), np.stack([OFFSETS + k for k in range(-1, 3)])
    with jax.set_mesh(mesh):
        found = jax.jit(jax.vmap(of_member))(shard(mesh, offsets, "i"))
    assert_close(found, jax.vmap(of_member)(offsets))


@pytest.mark.slow
@pytest.mark.parametrize("how", [*MESHES, "shard_map", "no mesh is set"])
@pytest.mark.parametrize("name", ["sum", "product", "on arrays"])
@pytest.mark.parametrize("shares_offsets", [False, True])
def test_a_sharded_batch_needs_no_communication(how, name, shares_offsets):
    def with_gradient(reduce, x):
        return reduce(x), jax.grad(lambda x: (reduce(x) ** 2).sum())(x)

    def of_member(x, offsets):
        return with_gradient(
            lambda x: ours(name, x, offsets=OFFSETS if shares_offsets else offsets), x
        )

    mesh, fn = mesh_named(how if how in MESHES else "explicit"), jax.vmap(of_member)
    if how == "shard_map":
        fn = jax.shard_map(fn, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    x = np.stack([np.roll(X, k) for k in range(4)])
    args = shard_batch(mesh, x, np.stack([OFFSETS] * 4))
    with jax.set_mesh(None if how == "no mesh is set" else mesh):
        compiled = jax.jit(fn).lower(*args).compile()
        found = compiled(*args)
    expected = jax.vmap(functools.partial(with_gradient, functools.partial(row_by_row, name)))
    assert_close(found, jax.jit(expected)(x))
    assert not collectives(compiled)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("set_mesh", [True, False])
def test_sharded_columns_eagerly(name, set_mesh):
    x, mesh = np.stack([np.roll(X, k) for k in range(4)], 1), make_mesh(4)
    with jax.set_mesh(mesh if set_mesh else None):
        found = ours(name, shard(mesh, x, None, "i"))
    assert_close(found, row_by_row(name, x))


def test_sharded_rows_say_how_to_reshard():
    with pytest.raises(ValueError, match=r"segments can't be sharded.*jax.reshard\(values"):
        add_up(shard(make_mesh(4), X, "i"), OFFSETS)


@pytest.mark.cpu
@pytest.mark.usefixtures("native_loops")
def test_a_cpu_scans_only_where_a_loop_would_not_do():
    x, offsets = np.ones(9000, np.float32), np.int32([0, 9000])
    with jax.default_device(jax.devices("cpu")[0]):
        assert last_path(add_up, x, offsets) == ("cpu", "loop")
        copies = lambda x, counts: jaxcompact.repeat(x, counts, total_repeat_length=9000).sum()
        for slices, is_reduced in (900, True), (9000, False):  # Few copies are added by a scatter.
            found = primitives_of(jax.grad(copies), x[:slices], np.ones(slices, np.int32))
            assert ("segment_reduce" in found) == is_reduced
        # This compares a rounded sum, so a loop would have to add in float32, and could stall.
        capped = lambda a, b: jnp.where(a + b > 1e9, 1e9, a + b)
        reduce = functools.partial(jaxcompact.segment_reduce, capped, init=0)
        assert primitives_of(reduce, x, offsets) == {"block_scan"}


@pytest.mark.cpu
def test_no_loop_where_xla_would_interpret_it(no_native_loops):
    assert primitives_of(add_up, X, OFFSETS) == {"block_scan"}
    assert_close(add_up(X, OFFSETS, 0.5), row_by_row("sum", X))
