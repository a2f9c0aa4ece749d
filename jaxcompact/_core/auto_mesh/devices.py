"""Tells a lowering rule whether its call is on an auto mesh."""

from typing import NamedTuple

from jaxcompact._core.jax_compat import mlir
from jaxcompact._core.types import mesh_of, shard_count


class AutoDevices(NamedTuple):
    """The devices over which XLA, and not JAX, splits a call's arrays."""

    number: int
    are_all: bool  # whether these are all the mesh's devices; false inside a partial shard_map

    @classmethod
    def of(cls, ctx: mlir.LoweringRuleContext) -> "AutoDevices":
        mesh = mesh_of(ctx.avals_in)
        if not (mesh.manual_axes or mesh.explicit_axes):
            return cls(getattr(ctx.module_context.axis_context, "num_devices", 1), True)
        if shard_count(mesh, mesh.auto_axes) == 1:
            return cls(1, True)
        number = shard_count(mesh, (*mesh.auto_axes, *mesh.explicit_axes))
        return cls(number, shard_count(mesh, mesh.manual_axes) == 1)
