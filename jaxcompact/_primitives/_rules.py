"""The rules that the primitives share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import ManualAxisType, PartitionSpec, use_abstract_mesh
from jax.typing import DTypeLike

from jaxcompact._options import Options, current_options
from jaxcompact._primitives._choice import choose_backend, mesh_of


def define_primitive(
    step: str,
    abstract_eval: Callable[..., list[ShapedArray]],
    arrange: Callable[[Sequence[Array]], Sequence[Any]] = tuple,
) -> core.Primitive:
    """A primitive that lowers to the chosen backend's `step(*arrange(operands), **params)`."""
    primitive = core.Primitive(f"jaxcompact_{step}")
    primitive.multiple_results = True
    # jit(bind) would recurse under disable_jit.
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(abstract_eval)
    ad.primitive_jvps[primitive] = functools.partial(_constant_jvp, primitive)
    batching.primitive_batchers[primitive] = functools.partial(batch, primitive)
    # One rule for all platforms. With one each, an export for CPU and CUDA has two identical
    # branches, which jaxlib 0.11.2 aborts on.
    mlir.register_lowering(primitive, functools.partial(_lower, primitive.name, step, arrange))
    return primitive


def bind(primitive: core.Primitive, *operands: Array, **params: Any) -> list[Array]:
    """Applies `primitive`, under the current options unless `params` has others."""
    # Inside shard_map, all operands must vary over the same mesh axes.
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    union = frozenset().union(*varying)
    matched = [
        x if axes == union else lax.pcast(x, tuple(union - axes), to="varying")
        for x, axes in zip(operands, varying, strict=True)
    ]
    return primitive.bind(*matched, **{"options": current_options.value, **params})


def result_type(operand: ShapedArray, length: int, dtype: DTypeLike, axis: int = -1) -> ShapedArray:
    """`operand` with another dtype, and another length along `axis`.

    A fresh ShapedArray would drop the sharding, and shard_map would then return one shard as if
    it were replicated.
    """
    shape = list(operand.shape)
    shape[axis] = length
    return operand.update(shape=tuple(shape), dtype=jnp.dtype(dtype), weak_type=False)


def _spec(aval: Any) -> tuple[Any, ...]:
    spec = tuple(aval.sharding.spec)
    return spec + (None,) * (aval.ndim - len(spec))


def _constant_jvp(
    primitive: core.Primitive, primals: Sequence[Array], _: Any, **params: Any
) -> tuple[list[Array], list[ad.Zero]]:
    outs = primitive.bind(*primals, **params)
    return outs, [ad.Zero(jax.typeof(out).to_tangent_aval()) for out in outs]


def batch(
    primitive: core.Primitive, operands: Sequence[Array], dims: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int]]:
    pairs = list(zip(operands, dims, strict=True))
    mapped, mapped_dim = next((jax.typeof(x), dim) for x, dim in pairs if dim is not None)
    mesh = mapped.sharding.mesh

    def to_front(x: Array, dim: int | None) -> Array:
        if dim is not None:
            return jnp.moveaxis(x, dim, 0)
        shape = (mapped.shape[mapped_dim], *x.shape)
        if not mesh.explicit_axes:
            return jnp.broadcast_to(x, shape)
        # batching.broadcast leaves the new axis unsharded if `x` has no mesh.
        with use_abstract_mesh(mesh):
            spec = PartitionSpec(_spec(mapped)[mapped_dim], *_spec(jax.typeof(x)))
            return jnp.broadcast_to(x, shape, out_sharding=spec)

    outs = primitive.bind(*(to_front(x, dim) for x, dim in pairs), **params)
    return outs, [0] * len(outs)


def _lower(
    name: str,
    step: str,
    arrange: Callable[[Sequence[Array]], Sequence[Any]],
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    options: Options,
    **params: Any,
) -> Any:
    backend = choose_backend(name, ctx, options)
    # Varying axes have been checked by now; without them, loop carries need no casts.
    avals = [aval.update(manual_axis_type=ManualAxisType()) for aval in ctx.avals_in]
    run = lambda *arrays: getattr(backend, step)(*arrange(arrays), **params)
    mesh = mesh_of(avals)
    if mesh.explicit_axes:
        run = jax.shard_map(
            run,
            mesh=mesh,
            in_specs=tuple(PartitionSpec(*_spec(aval)) for aval in avals),
            out_specs=[PartitionSpec(*_spec(aval)) for aval in ctx.avals_out],
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )
    return mlir.lower_fun(run)(ctx.replace(avals_in=avals), *operands)
