"""Imports point one way, and stay out of JAX's private modules."""

import ast
import graphlib

from tests.processes import ROOT

LAYERS = ["_backends", "_options", "_primitives", "_sharded", "the rest", "_selfcheck", "__main__"]


def imports():
    """Each module of the package, and what it imports."""
    for path in (ROOT / "jaxcompact").rglob("*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        nodes = list(ast.walk(ast.parse(path.read_text())))
        plain = {a.name for node in nodes if isinstance(node, ast.Import) for a in node.names}
        froms = [node for node in nodes if isinstance(node, ast.ImportFrom)]
        yield name, plain | {source(node, alias) for node in froms for alias in node.names}


def source(node, alias):
    return f"jaxcompact.{alias.name}" if node.module == "jaxcompact" else node.module


def layer(module):
    part = module.partition(".")[2].partition(".")[0]
    return LAYERS.index(part if part in LAYERS else "the rest")


def test_imports_point_down_the_layers():
    for module, imported in imports():
        assert not any(name.split(".")[:2] == ["jax", "_src"] for name in imported), module
        ours = [name for name in imported if name.startswith("jaxcompact")]
        assert all(layer(name) <= layer(module) for name in ours), module


def test_imports_form_no_cycle():
    # A package's __init__ only passes names on, so its own modules may import from it.
    graph = {m: {name for name in imported if not m.startswith(name)} for m, imported in imports()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("jaxcompact._backends.layout") < order.index("jaxcompact")
