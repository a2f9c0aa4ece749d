"""Reads arrays whose values are known while a function is traced, such as a closed-over mask."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax import Array

from jaxcompact._core.jax_compat import Tracer, core, eval_context
from jaxcompact._core.types import NO_MESH, under_jit

# Set by `explain`. A call with a traced mask and no `size` then assumes a size, and doesn't raise.
assuming_sizes = jax.make_user_context(None)


def is_known(arrays: Any) -> bool:
    """Whether none of the arrays is a tracer. Arrays closed over under jit can be concrete."""
    return not any(isinstance(x, Tracer) for x in jax.tree.leaves(arrays))


def inside_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


@contextlib.contextmanager
def computing_known(arrays: Any) -> Iterator[None]:
    """If `arrays` are concrete, runs the `with` block eagerly, even under jit."""
    with contextlib.ExitStack() as stack:
        if is_known(arrays) and under_jit():
            # Lift the transfer guard, since jit too may move closed-over arrays under any guard.
            stack.enter_context(jax.transfer_guard_host_to_device("allow"))
            stack.enter_context(eval_context())
            if inside_shard_map():
                stack.enter_context(jax.sharding.use_abstract_mesh(NO_MESH))
        yield


def read_count(name: str, count: Array) -> int:
    """Brings a scalar to the host, or raises if it is traced."""
    if assuming_sizes.value and not is_known(count):
        return 0
    hint = (
        f"{name}: the length of the result depends on the data, which jit and vmap don't allow. "
        "Pass a static size=, the most hits to keep."
    )
    # device_get is an explicit transfer, which jax.transfer_guard allows.
    return int(jax.device_get(core.concrete_or_error(None, count, hint)))
