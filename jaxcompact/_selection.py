"""A counted mask, which every compaction starts from, and moving arrays by one."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._arguments import is_key
from jaxcompact._backends.layout import Column, Counted, Flags, index_dtype
from jaxcompact._backends.programs import Program, Step
from jaxcompact._leaves import Leaf
from jaxcompact._primitives import broadcast_sharded, mesh_of, scan_counts, tile_count


def select(mask: Array | Flags) -> Counted:
    """Counts the selected elements, in row-major order. Call it under jit."""
    flags = mask if isinstance(mask, Flags) else _nonzero_elements(mask)
    flags = Flags(jnp.ravel(flags.x), tuple(x.reshape(()) for x in flags.scalars), flags.test)
    if flags.x.size == 0:  # One false flag spares every backend the empty case.
        flags = Flags(jnp.pad(flags.as_bytes(), (0, 1)))
    words, counts = tile_count(flags)
    return Counted(words, scan_counts(counts), flags)


@jax.jit
def count_first(mask: Array | Flags) -> tuple[Counted, Array]:
    """`select` and the total, for a caller that reads the total before it moves anything."""
    counted = select(mask)._replace(flags=None)
    return counted, counted.total


def _nonzero_elements(x: Array) -> Flags:
    if x.dtype in (jnp.bool_, jnp.int8, jnp.uint8):
        return Flags(x)
    zero = Step(x.dtype, constant=np.zeros((), x.dtype).tobytes())
    return Flags(x, (), Program((x.dtype,), (zero, Step(np.dtype(bool), lax.ne_p, (0, 1))), (2,)))


def move_leaves(
    move: Callable[..., list[Array]],
    counted: Counted,
    leaves: Sequence[Leaf],
    size: int,
    index_fill: int | None = None,
) -> list[Array]:
    """Scatters or expands leaves along their first axis.

    With `index_fill`, the indices and the total follow them.
    """
    columns = [_to_column(*leaf) for leaf in leaves]
    if index_fill is None:
        moved = move(counted, columns, size)
    else:
        indices = Column(None, jnp.asarray(index_fill, index_dtype()))
        moved = move(counted, [*columns, indices], size, total=True)
    for k, (values, _) in enumerate(leaves):
        if is_key(values):
            moved[k] = jax.random.wrap_key_data(moved[k], impl=jax.random.key_impl(values))
    return moved


def _to_column(values: Array, fill: Array | None) -> Column:
    if is_key(values):
        values = jax.random.key_data(values)
        fill = None if fill is None else jax.random.key_data(fill)
    fill = jnp.zeros((), values.dtype) if fill is None else fill.astype(values.dtype)
    mesh, spec = mesh_of([jax.typeof(values), jax.typeof(fill)]), jax.typeof(values).sharding.spec
    return Column(values, broadcast_sharded(fill, values.shape[1:], mesh, spec[1:]))
