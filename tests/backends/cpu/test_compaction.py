"""Compaction on the CPU: its forms, and its memory."""

import functools

import jax
import numpy as np
import pytest

import jaxcompact
from tests.support.backends import build_cpu
from tests.support.choices import misses_of
from tests.support.cpu_executables import compile_on_cpu, has_loop
from tests.support.reference import assert_same, flat_indices, varied_masks

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize("size", [1024, 4_000_000])
@pytest.mark.usefixtures("native_loops")
def test_scratch_is_small_and_holds_no_copy_of_the_result(size):
    mask = jax.ShapeDtypeStruct((4_000_003,), bool)
    compiled = compile_on_cpu(lambda mask: jaxcompact.nonzero(mask, size=size), mask)
    assert compiled.memory_analysis().temp_size_in_bytes <= mask.size


@pytest.mark.parametrize(
    "length, size", [(7, 3), (7, 64), (32, 32), (33, 40), (97, 50), (128, 200)]
)
def test_short_rows_take_no_loop(length, size):
    find = jax.vmap(functools.partial(jaxcompact.flatnonzero, size=size, fill_value=-7))
    run = build_cpu(find)
    for masks in varied_masks((301, length)):
        assert_same(run(masks), flat_indices(masks, size, -7))
    assert not has_loop(compile_on_cpu(find, masks))


def test_no_loop_where_xla_would_interpret_it(no_native_loops):
    find = functools.partial(jaxcompact.flatnonzero, size=9000)
    *_, mask = varied_masks((20_011,))
    compiled = compile_on_cpu(find, mask)
    assert not has_loop(compiled)
    assert_same(compiled(mask), flat_indices(mask, 9000))
    assert jax.__version__ in misses_of(find, mask)


@pytest.mark.usefixtures("on_the_cpu")
def test_only_a_mask_of_three_axes_or_more_is_flattened_before_it_is_packed():
    find = jax.jit(lambda x: jaxcompact.flatnonzero(x > 0.99, size=999))
    x = np.random.default_rng(0).random((80, 40, 25), np.float32)
    barriers = lambda x: find.lower(x).as_text().count("optimization_barrier")
    assert barriers(x) - 1 == barriers(x.reshape(80, -1)) == barriers(x.ravel())
    assert_same(find(x), flat_indices(x.ravel() > 0.99, 999))
