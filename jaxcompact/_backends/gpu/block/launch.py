"""Launches a Mosaic GPU kernel whose body is written per thread."""

import functools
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
from jaxcompact._backends.gpu.tuning import CACHE_LINE_BYTES, WARP, WARPGROUP
from jaxcompact._core.types import round_up

_SharedArray = tuple[int, DTypeLike]  # its length and dtype
Shared = Mapping[str, _SharedArray | list[_SharedArray]]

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
    shared: Shared,
    trees: Trees | None = None,
) -> Any:
    """Runs `body(block, inputs, outputs, **shared)`, with a `Pointer` in place of each buffer.

    `inputs` is a pytree of arrays, and `outputs` a pytree of `jax.ShapeDtypeStruct`s that
    describes the result. `shared` has the length and dtype of each shared-memory array. With
    `trees`, a block can use look-back, once it has called `Block.in_starting_order`.
    """
    arrays, out_types = jax.tree.leaves(inputs), jax.tree.leaves(outputs)
    shared = {**shared, "ticket": (1, jnp.int32)} if trees else shared
    shared_bytes, layout = _lay_out(shared)

    def run(buffers: Sequence[Any], *allocation: Any) -> None:
        # Enable x64 for int64 offsets into large buffers. Kernels spell out all other dtypes.
        with jax.enable_x64(True):
            pointers = list(map(Pointer, buffers))
            named = _each_array(lambda *place: Pointer(*allocation, *place), layout)
            chain = Chain(pointers.pop(0), trees, named.pop("ticket")) if trees else None
            block = Block(lax.axis_index("block"), thread_index(), threads // WARP, chain)
            tree = jax.tree.structure((inputs, outputs))
            body(block, *jax.tree.unflatten(tree, pointers), **named)

    # Allocate shared memory with `run_scoped`, as `pl.kernel` takes no scratch after JAX 0.10.
    # `plgpu.kernel` can't replace it: on JAX 0.10 it rejects the mutable ref that look-back needs.
    def entry(*buffers: Any) -> None:
        if not shared:  # Skip `run_scoped`, since it costs a barrier.
            return run(buffers)
        allocation = plgpu.SMEM((shared_bytes,), jnp.uint8)
        pl.run_scoped(functools.partial(run, buffers), allocation, collective_axes="warpgroup")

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


def _lay_out(shared: Shared) -> tuple[int, dict[str, Any]]:
    """The bytes of one allocation for all shared arrays, and each one's first element and dtype.

    Mosaic GPU would round each array of its own up to 1 KiB, so that fewer blocks could run.
    """
    size = 0

    def place(length: int, kind: DTypeLike) -> tuple[int, jnp.dtype]:
        nonlocal size
        start, dtype = size, jnp.dtype(kind)
        size += round_up(length * dtype.itemsize, CACHE_LINE_BYTES)  # so each starts at bank 0
        return start // dtype.itemsize, dtype

    layout = _each_array(place, shared)
    return size, layout


def _each_array(fn: Callable[..., Any], shared: Mapping[str, Any]) -> dict[str, Any]:
    is_array = lambda x: isinstance(x, tuple)
    return jax.tree.map(lambda array: fn(*array), dict(shared), is_leaf=is_array)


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
