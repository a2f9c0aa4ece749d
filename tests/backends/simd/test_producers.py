"""A plan depends on what computes the operands, since XLA can't fuse that into a kernel."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcompact
from jaxcompact._core import producers
from jaxcompact._core.jax_compat import WIDE_LOOPS
from jaxcompact._explain import choices_of
from tests.support.choices import last_path
from tests.support.cpu_executables import compile_on_cpu
from tests.support.reference import assert_same, compacted, random_mask
from tests.support.scan_reference import odd_maps
from tests.support.tiers import quick_first

pytestmark = pytest.mark.simd

Spec = jax.ShapeDtypeStruct
MASK, X = random_mask(20_000, 0.5), np.arange(20_000, dtype=np.float32)
keep = functools.partial(jaxcompact.compress, size=9000)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]), jaxcompact.options(simd=True):
        yield


def scratch(fn, *args):
    return compile_on_cpu(fn, *args).memory_analysis().temp_size_in_bytes


def in_a_while_loop(mask, x):
    step = lambda state: (state[0] + 1, state[1], keep(mask, state[1]))
    return lax.while_loop(lambda state: state[0] < 1, step, (0, x, jnp.zeros(9000)))[2]


MOVED, GATHERED = "kernel, in one pass", "kernel, then XLA's gather"
PRODUCERS = {
    "an argument": (keep, MOVED),
    "a reshape": (lambda mask, x: keep(mask, x.reshape(100, 200)), MOVED),
    "a sort, within a call": (lambda mask, x: keep(mask, jnp.sort(x)), MOVED),
    "a loop's state": (in_a_while_loop, MOVED),
    "arithmetic": (lambda mask, x: keep(mask, abs(x)), GATHERED),
    "a choice, within a call": (lambda mask, x: keep(mask, jnp.where(mask, x, 0)), GATHERED),
    "out of sight": (lambda mask, x: jax.jit(keep)(mask, abs(x)), GATHERED),
}


@pytest.mark.parametrize("name", PRODUCERS)
def test_the_kernel_moves_only_values_that_are_in_memory_anyway(name):
    fn, form = PRODUCERS[name]
    assert last_path(fn, MASK, X) == ("simd", form)
    assert_same(jax.jit(fn)(MASK, X), compacted(MASK, X, 9000, 0))


def test_calls_that_differ_only_in_their_producers_get_their_own_plans():
    both = lambda mask, x: (keep(mask, x), keep(mask, abs(x)), keep(mask, x))
    forms = [c.form for c in choices_of(both, MASK, X) if c.primitive == "jaxcompact_scatter"]
    assert forms == [MOVED, GATHERED]


@pytest.mark.parametrize("share", [20, 2])
def test_dropped_rows_of_a_table_are_never_stored(share):
    rows = 1_000_000
    lookup = lambda i, table: jaxcompact.compact(i > 950, table[i], size=rows // share).values
    assert scratch(lookup, Spec((rows,), np.int32), Spec((1000, 1024), np.float32)) < 8 * rows


def test_wide_computed_rows_are_not_stored_even_if_all_may_be_kept():
    keep_any = lambda mask, x: jaxcompact.compress(mask, abs(x), axis=0, size=len(x))
    assert scratch(keep_any, MASK, Spec((MASK.size, 64), np.float32)) < 16 * MASK.size
    assert last_path(keep_any, MASK, X) == ("simd", MOVED)


def test_columns_that_share_a_mask_are_not_transposed():
    by_columns = jax.vmap(functools.partial(jaxcompact.compress, size=400), (None, 1), 1)
    mask, x = MASK[:400], X.reshape(400, 50)
    assert scratch(by_columns, mask, x) < x.size
    assert_same(jax.jit(by_columns)(mask, x), compacted(mask, x, 400, 0))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jaxcompact.flatnonzero(x > 0, size=99),
        lambda x: jaxcompact.findall(lambda v: v > 0, jnp.exp(x), size=99),
        lambda x: jaxcompact.expand(x > 0, 2 * x),
    ],
    ids=["a mask", "a tested array", "expanded values"],
)
def test_a_computed_operand_is_not_stored(fn):
    assert scratch(fn, Spec((4_000_000,), np.float32)) < 2_000_000


def stores_a_transpose(compiled):
    """Whether any operation of the optimised program has the shape of the transposed arrays."""
    entry = compiled.as_text().partition("ENTRY")[2]
    return bool(re.search(r"\[300,70\]\{1,0\}", entry))


SCALINGS = {
    "a product": lambda x, c: x * c,
    "a choice": lambda x, c: jnp.where(x == 2, 0, x * c),
    "a reversal": lambda x, c: (x * c)[::-1],
}


@pytest.mark.parametrize("simd", [True, False])
@pytest.mark.parametrize("name", quick_first(SCALINGS, ["a product"]))
def test_a_time_major_batch_is_scanned_as_it_lies(name, simd):
    (a, b), c, scale = odd_maps((70, 300)), np.ones(70, np.int32), SCALINGS[name]

    def solve(a, b, c):
        return jaxcompact.linear_recurrence(scale(a, c), scale(b, c), reverse=True, init=3)

    batched = jax.vmap(solve, (1, 1, None), 1)
    with jaxcompact.options(simd=simd):
        assert not stores_a_transpose(compile_on_cpu(batched, a, b, c))
        found = jax.jit(batched)(a, b, c)
    assert_same(found, lax.map(lambda pair: solve(*pair, c), (a.T, b.T)).T)


@pytest.mark.parametrize("simd", [True, False])
def test_the_gradient_of_a_time_major_batch_is_not_transposed(simd):
    a, b = np.random.default_rng(0).random((2, 70, 300), np.float32)
    c = np.linspace(0.5, 1, 70, dtype=np.float32)

    def gradient(solve):
        batched = jax.vmap(lambda a, b, c: solve(a * c, b * c), (1, 1, None), 1)
        return jax.grad(lambda *arrays: (batched(*arrays) ** 2).sum(), (0, 1))

    by_a_loop = lambda a, b: lax.scan(lambda h, x: (x[0] * h + x[1],) * 2, 0.0, (a, b))[1]
    with jaxcompact.options(simd=simd):
        compiled = compile_on_cpu(gradient(jaxcompact.linear_recurrence), a, b, c)
    assert " transpose(" not in compiled.as_text()
    np.testing.assert_allclose(compiled(a, b, c), gradient(by_a_loop)(a, b, c), 1e-4)


def test_a_concatenated_mask_is_stored_for_the_kernel():
    find = lambda mask: jaxcompact.flatnonzero(jnp.concatenate([~mask, mask]), size=MASK.size)
    assert last_path(find, MASK) == ("simd", MOVED)
    assert_same(jax.jit(find)(MASK), np.int32(np.flatnonzero(np.concatenate([~MASK, MASK]))))


@pytest.mark.parametrize("simd", [True, False] if WIDE_LOOPS else [True])
def test_a_backward_pass_stores_a_cotangent_that_was_gathered(simd):
    """An older XLA fuses through the barrier that stores it without the kernels."""
    mask, x = MASK[:300], X[: 300 * 64].reshape(300, 64) / X.size
    update = lambda x: jaxcompact.expand(mask, 2 * jnp.exp(x), into=jnp.exp(x))
    by_indices = lambda x: jnp.exp(x).at[mask].set(2 * jnp.exp(x)[: mask.sum()])
    gradient = lambda fn: jax.grad(lambda x: (fn(x) ** 2).sum())
    with jaxcompact.options(simd=simd):
        compiled = compile_on_cpu(gradient(update), x)
    fusions = compiled.as_text().split("\n\n")
    assert max(len(re.findall(r"\[300,1,64\]\S* gather\(", text)) for text in fusions) == 1
    np.testing.assert_allclose(compiled(x), gradient(by_indices)(x), 1e-5)


def test_three_axes_are_put_back_in_their_order():
    x = odd_maps((20, 30, 40))[1]
    scan = lambda x: jaxcompact.cumsum(x.transpose(2, 0, 1) + 1, axis=1, exclusive=True)
    moved = x.transpose(2, 0, 1) + 1
    assert_same(jax.jit(scan)(x), moved.cumsum(1, np.int32) - moved)


@pytest.mark.parametrize("backend", quick_first(["auto", "xla"], ["auto"]))
def test_a_change_in_jaxs_bindings_costs_only_speed(monkeypatch, backend):
    def program(mask, x):
        return keep(mask, x), jaxcompact.cummax(x.reshape(100, 200).T, axis=1)

    monkeypatch.setattr(producers, "mlir", None)
    with jaxcompact.options(backend=backend):
        found = jax.jit(program)(MASK, X)
        assert last_path(lambda *args: keep(*args), MASK, X) != ("simd", MOVED)
    assert_same(found, (compacted(MASK, X, 9000, 0), X.reshape(100, 200).T))
