"""The sorts under JAX's transformations, beside jax.numpy's."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, jet

import jaxcompact
from devtools.hlo import collectives
from tests.support.choices import choices_of
from tests.support.emulator import compiler
from tests.support.emulator.program import SM
from tests.support.meshes import mesh_named, shard
from tests.support.reference import assert_same
from tests.support.tiers import quick_first

pytestmark = pytest.mark.usefixtures("checking_leaks")

X = np.random.default_rng(0).integers(-50, 50, (4, 6, 70)).astype(np.float32)
WEIGHTS = np.arange(70, dtype=np.float32)


def every_sort(module, x):
    pair = (x % 3, x) if module is jnp else None
    by_two = jax.lax.sort(pair, num_keys=2) if pair else jaxcompact.sort_by((x % 3, x))[0]
    return (
        module.sort(x, descending=True),
        module.argsort(x),
        module.lexsort((x, x % 3)),
        module.unique(x, True, True, True, size=40),
        by_two,
    )


def check(transform, *args):
    ours, theirs = (transform(functools.partial(every_sort, m))(*args) for m in (jaxcompact, jnp))
    assert_same(ours, theirs)


def loss(fn):
    def total(x):
        floats = (y for y in jax.tree.leaves(fn(x)) if y.dtype == np.float32)
        return sum((y * y * WEIGHTS[: len(y)]).sum() for y in floats)

    return total


TRANSFORMS = {
    "nested vmap": lambda fn: jax.jit(jax.vmap(jax.vmap(fn, 1), 1)),
    "gradient": lambda fn: lambda x: jax.jit(jax.grad(loss(fn)))(x[:, 0, 0]),
    "Hessian": lambda fn: lambda x: jax.jit(jax.hessian(loss(fn)))(x[:, 0, 0]),
    "vmap of remat": lambda fn: (
        lambda x: jax.jit(jax.vmap(jax.grad(jax.checkpoint(loss(fn))), 1))(x[:, 0])
    ),
    "scan": lambda fn: lambda x: jax.lax.map(fn, x[:, 0].T),
}


@pytest.mark.parametrize("name", quick_first(TRANSFORMS, ["nested vmap", "gradient"]))
def test_values_and_derivatives_are_jnps(name):
    check(TRANSFORMS[name], X.T)


@pytest.mark.slow
def test_a_batch_may_share_one_of_the_keys():
    by_both = lambda m: jax.vmap(lambda *keys: m.lexsort(keys), (None, 0))(X[0, 0], X[1] % 2)
    assert_same(by_both(jaxcompact), by_both(jnp))


@pytest.mark.slow
def test_gradients_reach_sort_bys_values_and_descending_keys():
    def total(keys, values):
        return sum((y * WEIGHTS).sum() for y in jaxcompact.sort_by(keys, values, descending=True))

    ranks = np.float32((-X[0, 0]).argsort(stable=True).argsort())
    assert_same(jax.grad(total, (0, 1))(X[0, 0], X[0, 1]), (ranks, ranks))


@pytest.mark.slow
def test_jet_and_checkify():
    x, order = X[0, 0], X[0, 0].argsort(stable=True)
    assert_same(jet.jet(jaxcompact.sort, (x,), ([WEIGHTS],))[1], [WEIGHTS[order]])
    error, found = checkify.checkify(
        jax.jit(functools.partial(every_sort, jaxcompact)), checkify.all_checks
    )(x)
    assert error.get() is None
    assert_same(found, every_sort(jnp, x))


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["4, 70", "b, n"])
def test_export(shape):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    ours, theirs = (jax.jit(jax.vmap(functools.partial(every_sort, m))) for m in (jaxcompact, jnp))
    exported = jax.export.deserialize(jax.export.export(ours)(spec).serialize())
    assert_same(exported.call(X[:, 0]), theirs(X[:, 0]))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["explicit", "auto", "shard_map"])
def test_a_sharded_batch_needs_no_communication(how):
    mesh = mesh_named("auto" if how == "auto" else "explicit")
    fn = jax.vmap(functools.partial(every_sort, jaxcompact))
    if how == "shard_map":
        fn = jax.shard_map(fn, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    x = X.reshape(4, -1)
    with jax.set_mesh(mesh):
        compiled = jax.jit(fn).lower(shard(mesh, x, "i")).compile()
        found = compiled(shard(mesh, x, "i"))
    assert not collectives(compiled)
    assert_same(found, jax.vmap(functools.partial(every_sort, jnp))(x))


LEXSORTS = {
    "a list": lambda m, x, whole: m.lexsort([x, x % 3]),
    "stacked": lambda m, x, whole: m.lexsort(jnp.stack([x, x % 5, x % 3])),
    "one key replicated": lambda m, x, whole: m.lexsort([x % 3, whole % 2]),
    "complex": lambda m, x, whole: m.lexsort([jax.lax.complex(x % 3, x)]),
    "many keys": lambda m, x, whole: m.lexsort(jnp.stack([x, *[x % 3] * 40])),
}


@pytest.mark.parametrize("name", quick_first(LEXSORTS, ["a list"]))
@pytest.mark.parametrize("set_mesh", quick_first([True, False], [True]))
def test_lexsort_of_a_batch_on_an_explicit_mesh(name, set_mesh):
    x, mesh = X.reshape(4, -1), mesh_named("explicit")
    fn, args = functools.partial(LEXSORTS[name], jaxcompact), (shard(mesh, x, "i"), shard(mesh, x))
    with jax.set_mesh(mesh if set_mesh else None):
        compiled = jax.jit(fn).lower(*args).compile()
        found = compiled(*args)
    assert not collectives(compiled)
    assert_same(found, LEXSORTS[name](jnp, x, x))


@pytest.mark.parametrize("spec", [("i",), (None, "i")], ids=["the keys", "the sorted axis"])
def test_lexsort_says_how_to_reshard(spec):
    with pytest.raises(ValueError, match=r"lexsort: .*jax.reshard\(keys"):
        jaxcompact.lexsort(shard(mesh_named("explicit"), X.reshape(4, -1), *spec))


SHARING = {
    "values": lambda keys, shared: jaxcompact.sort_by(keys, shared),
    "a descending key": lambda keys, shared: jaxcompact.sort_by((shared, keys), descending=True),
    "a key of lexsort": lambda keys, shared: jaxcompact.lexsort([shared, keys], batch_size=1),
    "a gradient": lambda keys, shared: jax.grad(lambda y: jaxcompact.sort_by((keys, y))[0][1][0])(
        shared
    ),
    "grouped values": lambda keys, shared: jaxcompact.group_by(keys > 0, shared, num_groups=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SHARING)
def test_the_members_of_a_sharded_batch_share_an_array(name):
    x = X.reshape(4, -1)
    fn, shared = jax.vmap(SHARING[name], (0, None)), x[0].round()
    with jax.set_mesh(mesh := mesh_named("explicit")):
        compiled = jax.jit(fn).lower(shard(mesh, x, "i"), shared).compile()
        found = compiled(shard(mesh, x, "i"), shared)
    assert not collectives(compiled)
    assert_same(found, fn(x, shared))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sort", "argsort", "unique"])
def test_a_sharded_sorted_axis_behaves_as_in_jnp(name):
    x, keywords = X[0].ravel(), {"size": 9} if name == "unique" else {}
    ours, theirs = (functools.partial(getattr(m, name), **keywords) for m in (jaxcompact, jnp))
    assert_same(ours(shard(mesh_named("auto"), x, "i")), theirs(x))
    with jax.set_mesh(mesh := mesh_named("explicit")):
        with pytest.raises(Exception, match="shard") as refusal:
            theirs(shard(mesh, x, "i"))
        with pytest.raises(refusal.type):
            ours(shard(mesh, x, "i"))


def test_only_what_is_used_is_sorted():
    (choice,) = choices_of(lambda x: jaxcompact.sort_by(x, x)[0], X.ravel())
    lowered = jax.jit(lambda x: jaxcompact.sort_by(x, x)[0]).lower(X.ravel()).as_text()
    assert choice.primitive == "jaxcompact_sort" and "gather" not in lowered


ON_A_GPU = {
    "sort": lambda m, x: m.sort(x),
    "descending": lambda m, x: m.sort(x, descending=True),
    "argsort": lambda m, x: m.argsort(x),
    "descending argsort": lambda m, x: m.argsort(x, descending=True),
    "first axis": lambda m, x: m.argsort(x.reshape(-1, 2), 0),
    "lexsort": lambda m, x: m.lexsort([x]),
    "unique": lambda m, x: m.unique(x, return_inverse=True, size=9),
}


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_gpu_reaches_cub_wherever_jnp_does(emulate, dtype):
    def reaches_cub(call, module):
        return cub_calls(gpu_program(functools.partial(call, module), dtype)) > 0

    theirs = {name for name, call in ON_A_GPU.items() if reaches_cub(call, jnp)}
    assert "sort" in theirs
    assert {name for name in theirs if not reaches_cub(ON_A_GPU[name], jaxcompact)} == set()


def gpu_program(fn, *dtypes):
    """XLA needs a device to size CUB's scratch, so without one it must stop before that step."""
    arrays = [jax.ShapeDtypeStruct((1 << 20,), dtype) for dtype in dtypes]
    with compiler.target(SM) as device, jax.check_tracer_leaks(False):
        lowered = jax.jit(fn).lower(*compiler.placed_on(device, arrays))
        return lowered.compile({"xla_early_exit_with_layouts": True}).as_text()


def cub_calls(program):
    return len(re.findall(r'custom_call_target="[^"]*cub', program))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    "key, payload, descending",
    [("float32", "float32", False), ("float32", "int32", True), ("int8", "bool", False)],
)
def test_a_payload_passes_through_one_call_of_cub(emulate, key, payload, descending):
    sort_by = functools.partial(jaxcompact.sort_by, descending=descending)
    program = gpu_program(sort_by, key, payload)
    assert cub_calls(program) == 1 and " gather(" not in program


@pytest.mark.gpu
@pytest.mark.slow
def test_wider_payloads_are_gathered_and_several_keys_miss_cub(emulate):
    program = gpu_program(lambda key, *values: jaxcompact.sort_by(key, values), *["float32"] * 3)
    assert cub_calls(program) == 1 and " gather(" in program
    assert cub_calls(gpu_program(lambda *keys: jaxcompact.sort_by(keys), "int32", "int32")) == 0


def test_sort_by_is_linear_in_its_values():
    keys, values = X[0, :2]
    weighted = lambda values: jnp.multiply(*jaxcompact.sort_by(keys, values))
    (found,) = jax.linear_transpose(jax.jit(weighted), values)(WEIGHTS)
    assert_same(found, keys * WEIGHTS[keys.argsort(stable=True).argsort()])


def test_keys_that_a_batch_shares_are_sorted_once():
    keys, order = X[0, 0], X[0, 0].argsort(stable=True)
    sort_rows = jax.vmap(jaxcompact.sort_by, (None, 0), (None, 0))
    assert_same(sort_rows(keys, X[1]), (keys[order], X[1][:, order]))


@pytest.mark.slow
def test_keys_stay_replicated_beside_values_that_vary():
    keys, values = X[0, 0], X[:, 1].ravel()
    specs = jax.P(), jax.P("i")
    fn = jax.shard_map(jaxcompact.sort_by, in_specs=specs, out_specs=specs)
    with jax.set_mesh(mesh := mesh_named("explicit")):
        found = jax.jit(fn)(keys, shard(mesh, values, "i"))
    order = keys.argsort(stable=True)
    assert_same(found, (keys[order], X[:, 1, order].ravel()))
