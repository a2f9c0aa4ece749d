"""What XLA makes of the CPU path."""

import re

import jax
import pytest

import jaxcompact
from tests.emulator.compiler import placed_on


def compile_on_cpu(fn, *args):
    return jax.jit(fn).lower(*placed_on(jax.devices("cpu")[0], args)).compile()


def interpreted_loops(compiled):
    """The `while` instructions that the entry computation reaches through no native call."""
    text = compiled.as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) .*?\{\n(.*?)^\}", text, re.M | re.S))
    pending, loops = re.findall(r"^ENTRY (%\S+)", text, re.M), []
    while pending:
        for line in bodies[pending.pop()].splitlines():
            if " call(" in line and 'xla_cpu_small_call="true"' in line:
                continue
            if " while(" in line:
                loops.append(line)
            pending += re.findall(r"(?:body|to_apply)=(%[\w.-]+)", line)
    return loops


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "shape, size",
    [((1, 1_000_003), 500_000), ((4096, 1000), 900), ((50_000, 32), 32), ((3, 99_999), 9999)],
    ids=str,
)
def test_loops_compile_to_native_code(shape, size, x64):
    with jax.enable_x64(x64):
        find = jax.vmap(lambda mask: jaxcompact.nonzero(mask, size=size))
        compiled = compile_on_cpu(find, jax.ShapeDtypeStruct(shape, bool))
    assert " while(" in compiled.as_text()
    assert not interpreted_loops(compiled)


def test_an_interpreted_loop_would_be_noticed():
    sorts = lambda x: jax.lax.fori_loop(0, 99, lambda _, x: jax.lax.sort(x * x), x)
    assert interpreted_loops(compile_on_cpu(sorts, jax.ShapeDtypeStruct((9999,), "float32")))


@pytest.mark.parametrize("size", [1024, 4_000_000])
def test_scratch_is_small_and_holds_no_copy_of_the_result(size):
    mask = jax.ShapeDtypeStruct((4_000_003,), bool)
    compiled = compile_on_cpu(lambda mask: jaxcompact.nonzero(mask, size=size), mask)
    assert compiled.memory_analysis().temp_size_in_bytes <= mask.size
