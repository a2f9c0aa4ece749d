"""jax.export, with static and symbolic shapes."""

import jax
import numpy as np
import pytest
from jax import export

import jaxcompact
from tests.support.reference import assert_same, counts, flat_indices, pad_to, random_mask

EVERYWHERE = ["cpu", "cuda", "rocm", "tpu"]
find_rows = jax.jit(
    jax.vmap(lambda mask: jaxcompact.findall(mask, size=5000, fill_value=-1, return_count=True))
)


def masks_of(shape):
    return jax.ShapeDtypeStruct(export.symbolic_shape(shape), bool)


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec, shapes",
    [("b, 9001", [(3, 9001)]), ("b, n", [(1, 1), (2, 64), (3, 9001)]), ("3, 9001", [(3, 9001)])],
)
def test_one_program_for_all_platforms(spec, shapes):
    exported = export.export(find_rows, platforms=EVERYWHERE)(masks_of(spec))
    assert "stablehlo.while" not in exported.mlir_module()
    for masks in (random_mask(shape, 0.6) for shape in shapes):
        assert_same(exported.call(masks), (flat_indices(masks, 5000, -1), counts(masks)))


def test_symbolic_size_and_coordinates():
    fn = jax.jit(lambda mask: jaxcompact.argwhere(mask, size=mask.size, fill_value=(-1, -2)))
    exported = export.export(fn)(masks_of("a, b"))
    mask = random_mask((7, 45), 0.5)
    expected = pad_to(np.argwhere(mask).astype(np.int32), mask.size, (-1, -2))
    assert_same(exported.call(mask), expected)


def test_symbolic_predicate():
    x = np.arange(50, dtype=np.float32)
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("n"), x.dtype)
    find = lambda predicate: jax.jit(lambda x: jaxcompact.findall(predicate, x, size=2))
    assert_same(export.export(find(lambda v: v > 7))(spec).call(x), np.int32([8, 9]))
    assert_same(export.export(find(lambda v: v > v.mean()))(spec).call(x), np.int32([25, 26]))


@pytest.mark.usefixtures("native_loops")
def test_an_export_for_the_cpu_keeps_its_native_loops():
    exported = export.export(find_rows, platforms=["cpu"])(masks_of("3, 9001"))
    masks = jax.device_put(random_mask((3, 9001), 0.6), jax.devices("cpu")[0])
    assert "xla_cpu_small_call" in jax.jit(exported.call).lower(masks).compile().as_text()
    assert_same(exported.call(masks)[0], flat_indices(np.asarray(masks), 5000, -1))


@pytest.mark.parametrize("platform", EVERYWHERE[1:])
def test_an_export_for_an_accelerator_has_neither_kernels_nor_loops(platform):
    module = export.export(find_rows, platforms=[platform])(masks_of("3, 9001")).mlir_module()
    assert "mosaic" not in module and "stablehlo.while" not in module


def test_kernels_cannot_be_forced_into_an_export():
    with jaxcompact.options(backend="pallas"), pytest.raises(ValueError, match="exported program"):
        export.export(find_rows, platforms=["cuda"])(masks_of("3, 9001"))


def test_symbolic_fill_and_a_size_that_may_be_zero():
    def fn(mask, x):
        found = jaxcompact.findall(mask, size=9, fill_value=mask.size)
        return found, jaxcompact.compress(mask, x, size=mask.size // 2)

    mask, x, spec = random_mask(12, 0.4), np.arange(12, dtype=np.int32), masks_of("n")
    exported = export.export(jax.jit(fn))(spec, spec.update(dtype=x.dtype))
    assert_same(exported.call(mask, x), (flat_indices(mask, 9, 12), flat_indices(mask, 6)))
