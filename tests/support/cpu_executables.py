"""Compiles for the CPU, and reads what XLA emitted."""

import jax

from tests.support.emulator.compiler import placed_on


def compile_on_cpu(fn, *args):
    return jax.jit(fn).lower(*placed_on(jax.devices("cpu")[0], args)).compile()


def has_loop(compiled):
    return " while(" in compiled.as_text()
