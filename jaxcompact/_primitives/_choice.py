"""Chooses the backend for one call of a primitive, before anything is compiled."""

import contextlib
import contextvars
import importlib
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jaxcompact._backends import cpu, portable
from jaxcompact._backends.gpu import support
from jaxcompact._backends.layout import is_symbolic
from jaxcompact._options import Options

_log: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("choices", default=None)


@contextlib.contextmanager
def recording_choices() -> Iterator[list[str]]:
    """Collects one line for each choice made in the block."""
    lines: list[str] = []
    token = _log.set(lines)
    try:
        yield lines
    finally:
        _log.reset(token)


def choose_backend(name: str, ctx: mlir.LoweringRuleContext, options: Options) -> ModuleType:
    """The module whose functions implement the primitive `name` in this context."""
    path, reason = _choose(ctx, options)
    if (lines := _log.get()) is not None:
        lines.append(f"{name} on {ctx.avals_in[0].str_short()}: {path}, because {reason}")
    if path == "pallas":  # Imported late, so that a change in Pallas can't break the package.
        return importlib.import_module("jaxcompact._backends.gpu.kernels")
    return cpu if path == "cpu" else portable


def _choose(ctx: mlir.LoweringRuleContext, options: Options) -> tuple[str, str]:
    if options.algorithm == "lookback":
        raise ValueError(
            "options(algorithm='lookback') can't be honoured: no backend has a single-pass "
            "algorithm. Use 'auto' or 'scan_scatter'."
        )
    if options.backend == "portable":
        return "portable", "it was asked for"
    if 0 in _dimensions(ctx):
        return "portable", "an array is empty, which leaves nothing to run"

    platforms = tuple(ctx.platforms or ctx.module_context.platforms)
    obstacle = _obstacle_to_tuned_paths(ctx, platforms)
    if not obstacle and platforms == ("cpu",) and options.backend != "pallas":
        return "cpu", "XLA compiles its loops to native code on a CPU"
    if options.backend == "xla":
        return "portable", obstacle or "backend='xla' was asked for"

    forced = options.backend == "pallas"
    obstacle = obstacle or _obstacle_to_kernels(ctx, platforms[0], forced)
    if not obstacle:
        return "pallas", "the Mosaic GPU kernels support this GPU and this JAX"
    if forced:
        raise ValueError(
            f"options(backend='pallas') can't be honoured: {obstacle}. Use backend='auto'."
        )
    return "portable", obstacle


def mesh_of(avals: Sequence[Any]) -> AbstractMesh:
    """The operands' mesh. One that is not sharded may have an empty mesh instead."""
    return max((aval.sharding.mesh for aval in avals), key=lambda mesh: len(mesh.axis_names))


def _dimensions(ctx: mlir.LoweringRuleContext) -> list[Any]:
    avals: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    return [length for aval in avals for length in aval.shape]


def _obstacle_to_tuned_paths(
    ctx: mlir.LoweringRuleContext, platforms: tuple[str, ...]
) -> str | None:
    if any(map(is_symbolic, _dimensions(ctx))):
        return "a shape is symbolic"
    if len(platforms) > 1:
        return "the program is lowered for several platforms"
    mesh = mesh_of(ctx.avals_in)
    if mesh.manual_axes or mesh.explicit_axes:
        partitioned = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    else:
        partitioned = getattr(ctx.module_context.axis_context, "num_devices", 1) > 1
    if partitioned:
        return "XLA can't partition loops or kernels over an auto mesh, as shard_map can"
    return None


def _obstacle_to_kernels(ctx: mlir.LoweringRuleContext, platform: str, forced: bool) -> str | None:
    if platform != "cuda":
        return f"the kernels need an NVIDIA GPU, and the platform is {platform}"
    client = ctx.module_context.backend
    if ctx.module_context.lowering_parameters.for_export or client is None:
        return "the GPU that will run an exported program is unknown"
    return support.obstacle(client.devices(), forced)
