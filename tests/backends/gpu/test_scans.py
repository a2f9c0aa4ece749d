"""What the scan kernels cost, and which operators they refuse."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from jaxcompact._core.options import Options, current_options
from jaxcompact._explain import choices_of
from tests.support.emulator import compiler
from tests.support.emulator.program import SM
from tests.support.reference import assert_same
from tests.support.scan_reference import compose, odd_maps, serial_scan

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def own_barriers(kernel):
    """Mosaic GPU puts one or two of its own before the kernel's first load."""
    return kernel.ptx[kernel.ptx.index("ld.global") :].count("bar.sync")


@pytest.mark.parametrize(
    "shape, axis, launches, barriers, most_traffic",
    [
        ((2048, 32), 1, 1, 0, 1.05),
        ((128, 512), 1, 1, 3, 1.05),
        ((64, 1024), 1, 1, 3, 1.05),
        ((16, 64, 64), 1, 1, 0, 1.05),
        ((2, 80_000), 1, 3, 3, 1.55),
    ],
    ids=str,
)
def test_launches_barriers_and_traffic(emulate, shape, axis, launches, barriers, most_traffic):
    x = np.random.default_rng(0).integers(-99, 99, shape).astype(np.float32)
    program = emulate(functools.partial(jaxcompact.cumsum, axis=axis), x, algorithm="scan_scatter")
    assert_same(program(x), x.cumsum(axis))
    # XLA adds no kernel of its own, such as a transpose.
    assert len(program.launched) == program.compiled.launches == launches
    assert max(map(own_barriers, program.compiled.kernels)) == barriers
    ratio = program.traffic["sector_bytes"] / (2 * x.nbytes)
    print(f"traffic of a scan of {shape}: {ratio:.3f} times the minimum")
    assert 1 <= ratio <= most_traffic


# One block takes a row of up to 6,144 pairs.
@pytest.mark.parametrize("reverse, exclusive", [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(
    "shape", [(3, 300), (1, 1001), (1, 2502), (2, 4096), (1, 9003), (2, 9004), (3, 5001)], ids=str
)
def test_tiles_in_vectors_and_not(emulate, shape, reverse, exclusive):
    maps, keywords = odd_maps(shape), {"reverse": reverse, "exclusive": exclusive, "init": (3, 5)}
    scan = functools.partial(jaxcompact.associative_scan, compose, axis=1, **keywords)
    program = emulate(scan, maps)
    assert_same(program(maps), serial_scan(compose, maps, 1, **keywords))
    is_aligned = shape[1] % 4 == 0 or (shape[0] == 1 and not reverse)
    ptx = program.runs[-1][0].ptx
    assert ("st.global.v4" in ptx) == is_aligned
    assert ("ld.global.v4" in ptx) == (is_aligned and not exclusive)


@pytest.mark.parametrize(
    "fn, dtype, leaves, reason",
    [
        (jnp.arctan2, "float32", 1, "can't lower the operator's 'atan2' on float32"),
        (lambda a, b: a + b.astype(int).astype(b.dtype), "float32", 1, "'convert_element_type'"),
        (jnp.maximum, "float8_e5m2", 1, "no arithmetic on float8_e5m2"),
        (jnp.add, "int32", 13, "too large for a thread's registers"),
    ],
)
def test_an_operator_without_a_kernel_takes_the_portable_path(emulate, fn, dtype, leaves, reason):
    elems = (np.ones(99, jnp.dtype(dtype)),) * leaves
    scan = functools.partial(jaxcompact.associative_scan, lambda f, g: tuple(map(fn, f, g)))
    with compiler.target(SM) as device:
        (choice,) = choices_of(scan, compiler.placed_on(device, elems))
    assert choice.backend == "portable" and reason in choice.misses[0].reason
    with pytest.raises(ValueError, match=reason):
        emulate(scan, elems)


def test_more_elements_than_int32_can_number_compile_without_spills(emulate):
    program = emulate(jaxcompact.cummax, jax.ShapeDtypeStruct((2**31 + 5,), np.int8))
    assert max(kernel.blocks for kernel in program.compiled.kernels) == -(
        -(2**31 + 5) // (128 * 60)
    )
    assert not any(kernel.spill_bytes for kernel in program.compiled.kernels)


@pytest.mark.parametrize(
    "a_shape, b_shape",
    [((64, 1024), (64, 1024)), ((16, 64, 64), (16, 64, 64)), ((1024,), (64, 1024))],
    ids=str,
)
def test_a_recurrence_reads_its_inputs_and_writes_only_its_states(emulate, a_shape, b_shape):
    a, b = np.ones(a_shape, np.float32), np.ones(b_shape, np.float32)
    run = lambda a, b: jaxcompact.linear_recurrence(a, b, 1, init=0)
    as_written = lambda a, b: jaxcompact.associative_scan(compose, (a, b), axis=1)[1]
    for fn in [run, as_written] if a_shape == b_shape else [run]:
        program = emulate(fn, a, b)
        assert_same(program(a, b), b.cumsum(1))
        (call,) = program.compiled.calls.values()
        assert call.outputs == [b.nbytes] and call.inputs[0] == a.nbytes
        # The emulator has no cache, so it counts a shared decay for each row that reads it.
        assert program.traffic["sector_bytes"] <= 1.05 * 3 * b.nbytes


def test_the_gradient_of_a_recurrence_takes_two_kernels_and_no_tree(emulate):
    gradient = jax.grad(lambda a, b: (jaxcompact.linear_recurrence(a, b, 1) ** 2).sum(), (0, 1))
    x = np.ones((8, 1024), np.float32)
    for algorithm in "auto", "lookback":
        compiled = emulate(gradient, x, x, algorithm=algorithm).compiled
        assert len(compiled.kernels) == 2 and compiled.launches <= 6


def test_a_derivative_looks_back_too(emulate):
    x = np.random.default_rng(0).permutation(20_003).astype(np.float32)
    gradient = jax.grad(lambda x: jaxcompact.cummax(x)[-1])
    program = emulate(gradient, x, algorithm="lookback")
    assert_same(program(x), np.float32(x == x.max()))
    assert program.launched == ["jaxcompact_block_scan"] * 2


@pytest.mark.parametrize(
    "magnitude",
    [
        abs,
        lambda x: jnp.maximum(x, -x),
        lambda x: jnp.where(x > 0, x, 0 - x),
        lambda x: jnp.maximum(x, x * -1),
    ],
)
def test_no_maximum_of_integers_sees_a_negation(emulate, magnitude):
    """ptxas 13.0 would drop it. The emulator runs the PTX, so it can't show that."""
    x = np.random.default_rng(0).integers(-99, 100, (5, 256), np.int32)
    largest = lambda a, b: jnp.maximum(magnitude(a), magnitude(b))
    program = emulate(functools.partial(jaxcompact.associative_scan, largest), x)
    assert_same(program(x)[1:], np.maximum.accumulate(abs(x))[1:])
    (kernel,) = program.compiled.kernels
    negated = re.findall(r"neg\.s32\s+(%r\d+)", kernel.ptx)
    assert not any(re.search(rf"max\.s32.*{name}\b", kernel.ptx) for name in negated)


def test_a_tree_of_large_matrices_transposes_them_only_at_its_ends(emulate):
    """With a transpose before each product, XLA aborts on JAX 0.11.2."""
    scan = functools.partial(jaxcompact.associative_scan, jnp.matmul, axis=2)
    compiled = compiler.compile_for(SM, scan, np.ones((5, 3, 16, 8, 8), np.float32))
    assert compiled.lowered.as_text().count("stablehlo.transpose") == 2


def test_only_a_derivative_may_do_without_look_back():
    x = jax.device_put(np.arange(99, dtype=np.int32), jax.devices("cpu")[0])
    with current_options(Options(algorithm="lookback").for_derivatives()):
        assert_same(jaxcompact.cumsum(x), np.cumsum(x))
