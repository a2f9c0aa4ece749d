"""Launches a Mosaic GPU kernel whose body is written per thread."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxcompact._backends.gpu.block.collectives import Block
from jaxcompact._backends.gpu.block.lookback import Chain, Trees
from jaxcompact._backends.gpu.thread.intrinsics import thread_index
from jaxcompact._backends.gpu.thread.pointer import Pointer
from jaxcompact._backends.gpu.tuning import WARP, WARPGROUP

_PARAMS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane,
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
)


def launch(
    body: Callable[..., None],
    inputs: Any,
    outputs: Any,
    *,
    name: str,
    blocks: int,
    threads: int = WARPGROUP,
    shared: Mapping[str, tuple[int, DTypeLike]],
    trees: Trees | None = None,
) -> Any:
    """Runs `body(block, inputs, outputs, **shared)`, with a `Pointer` in place of each buffer.

    `inputs` is a pytree of arrays, and `outputs` a pytree of `jax.ShapeDtypeStruct`s that
    describes the result. `shared` maps each shared-memory array to its length and dtype. With
    `trees`, blocks are numbered in the order in which they start, and can use look-back.
    """
    arrays, out_types = jax.tree.leaves(inputs), jax.tree.leaves(outputs)

    def run(buffers: Sequence[Any], **scratch: Any) -> None:
        # Enable x64 for int64 offsets into large buffers. Kernels spell out all other dtypes.
        with jax.enable_x64(True):
            block = Block(lax.axis_index("block"), thread_index(), threads // WARP)
            pointers = list(map(Pointer, buffers))
            named = {key: Pointer(ref) for key, ref in scratch.items()}
            if trees:
                chain = Chain(pointers.pop(0), trees)
                ticket = chain.take_ticket(block.thread, named.pop("ticket"))
                block = dataclasses.replace(block, index=ticket, chain=chain)
            tree = jax.tree.structure((inputs, outputs))
            body(block, *jax.tree.unflatten(tree, pointers), **named)

    if trees:
        shared = {**shared, "ticket": (1, jnp.int32)}

    # Allocate shared memory with `run_scoped`, as `pl.kernel` takes no scratch after JAX 0.10.
    # `plgpu.kernel` can't replace it: on JAX 0.10 it rejects the mutable ref that look-back needs.
    def entry(*buffers: Any) -> None:
        scratch = {k: plgpu.SMEM((length,), dtype) for k, (length, dtype) in shared.items()}
        if not scratch:  # Skip `run_scoped`, since it costs a barrier.
            return run(buffers)
        pl.run_scoped(lambda **refs: run(buffers, **refs), collective_axes="warpgroup", **scratch)

    name = f"jaxcompact_{name}"
    mesh = plgpu.Mesh(
        grid=(blocks,),
        grid_names=("block",),
        num_threads=threads // WARPGROUP,
        thread_name="warpgroup",
        kernel_name=name,
    )
    # Under shard_map, Pallas requires each result to declare the mesh axes over which it varies.
    # Declare no axes, since the jaxcompact primitive that calls the kernel declares the real ones.
    out_types = [x.update(manual_axis_type=jax.sharding.ManualAxisType()) for x in out_types]
    kernel = pl.kernel(entry, out_types, mesh=mesh, compiler_params=_PARAMS, name=name)
    arrays = _in_own_buffers(arrays)
    if trees:
        results = _with_state(kernel, trees.new_state(), arrays, out_types)
    else:
        results = kernel(*arrays)
    return jax.tree.unflatten(jax.tree.structure(outputs), _in_own_buffers(results))


def _with_state(
    kernel: Callable[..., Any], state: Array, arrays: Sequence[Array], out_types: Sequence[Any]
) -> list[Array]:
    """Passes `kernel` look-back's mutable state, which XLA zeroes for each call, even in a loop."""

    def run(refs: Any) -> None:
        state, outs = refs
        for out, result in zip(outs, kernel(state, *arrays), strict=True):
            out[...] = result

    blanks = [lax.empty(x.shape, x.dtype) for x in out_types]
    (state,) = _in_own_buffers([state])
    return pl.run_state(run)((state, blanks))[1]


def _in_own_buffers(arrays: Sequence[Array]) -> list[Array]:
    """Gives each array a buffer of its own, since Mosaic GPU needs them aligned to 256 bytes.

    Without an optimisation barrier, XLA would pass a slice or an update's target as an offset into
    the larger array. Each array gets its own barrier, as XLA warns about one over several results.
    """
    return [lax.optimization_barrier(x) for x in arrays]
