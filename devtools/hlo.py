"""Reads sizes from compiled programs."""

import math
import re

import jax
from jaxlib import _jax

_COLLECTIVE = re.compile(
    r"= (.*?) (?:all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-done)?\("
)


def buffer_sizes(shapes):
    """The bytes of each array type in a piece of HLO."""
    sizes = []
    for dtype, dims in re.findall(r"(\w+)\[([\d,]*)\]", shapes):
        bits = 8 if dtype == "pred" else int(re.search(r"\d+", dtype)[0])
        sizes.append(math.prod(map(int, re.findall(r"\d+", dims))) * bits // 8)
    return sizes


def collectives(compiled):
    """The bytes of each collective's results on one device, in ascending order."""
    found = _COLLECTIVE.findall(compiled.as_text())
    return sorted(size for shapes in found for size in buffer_sizes(shapes))


def peak_bytes(compiled):
    """On one device: its shards of the arguments and results, and scratch."""
    usage = compiled.memory_analysis()
    return usage.argument_size_in_bytes + usage.output_size_in_bytes + usage.temp_size_in_bytes


def bytes_accessed(compiled):
    """By XLA's cost analysis, which JAX doesn't offer for a GPU that is only described."""
    (module,) = compiled.runtime_executable().hlo_modules()
    return _jax.hlo_module_cost_analysis(jax.devices("cpu")[0].client, module)["bytes accessed"]
