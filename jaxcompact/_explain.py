"""Reports the path that each primitive takes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxcompact._compaction.exact_size import assuming_sizes
from jaxcompact._dispatch.report import recording_choices


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    """Says which path each jaxcompact primitive in `fn` takes on these arguments, and why.

    `fn` is traced and lowered under the current `options`, but neither compiled nor run. The CPU
    backend may compile a scan's loop on its own, to see whether it is native.

    Args:
        fn: any function that `jax.jit` accepts. Its jaxcompact calls may leave out `size`.
            A known mask is then counted, and a traced one is taken to be all true. Traced counts
            for `repeat` are taken to be 1.
        *args: its arguments. Arrays and `jax.ShapeDtypeStruct`s are traced, also inside pytrees;
            anything else is passed as it is.
        **kwargs: its keyword arguments, which are treated alike. Bind one that is itself named
            `fn` with `functools.partial`.

    Returns:
        One line for each distinct call of a primitive.

    Example:
        >>> with jaxcompact.options(backend="xla"):
        ...     print(jaxcompact.explain(jaxcompact.findall, jnp.zeros(100_000, bool)))
        jaxcompact_tile_count on bool[100000]: ...
        jaxcompact_block_scan on int32[13]: ...
        jaxcompact_scatter on uint32[3125]: ...
    """
    if not callable(fn):
        raise TypeError(f"explain: fn must be a function, got {type(fn).__name__}")
    leaves, tree = jax.tree.flatten((args, kwargs))
    array_types = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, array_types)}

    # A new function each time, so that no cached lowering hides the choices.
    def call(arrays: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, (arrays.get(i, x) for i, x in enumerate(leaves)))
        return fn(*args, **kwargs)

    # A new token each time, so that inner jitted functions are traced anew as well.
    with assuming_sizes(object()), recording_choices() as lines:
        jax.jit(call).lower(arrays)
    return "\n".join(dict.fromkeys(lines)) or "No result depends on a jaxcompact primitive."
