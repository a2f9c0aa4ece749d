"""Reports the path that each primitive takes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxcompact._core.auto_mesh.callback import has_partitioning_callbacks
from jaxcompact._core.choice import Choice, recording_choices
from jaxcompact._core.known import assuming_sizes
from jaxcompact._install import hooks


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    """A table of the path that each jaxcompact primitive in `fn` takes on these arguments.

    It lists JAX's own sorts, scans and searches too, and says of each whether `install` has taken
    it over, would do so, or leaves it to JAX and why.

    `fn` is traced and lowered under the current `options`, but not run. Only on an auto mesh is it
    compiled, and the table shows the shards. A backend may compile small checks of its own.

    Args:
        fn: any function that `jax.jit` accepts. Its jaxcompact calls may leave out `size`.
            A known mask is then counted, and a traced one is taken to be all true. Traced counts
            for `repeat` are taken to be 1.
        *args: its arguments. Arrays and `jax.ShapeDtypeStruct`s are traced, also inside pytrees;
            anything else is passed as it is.
        **kwargs: its keyword arguments, which are treated alike. Bind one that is itself named
            `fn` with `functools.partial`.

    Returns:
        A row for each distinct call of a primitive, with its largest array, its backend and its
        algorithm. Where a call misses the fastest path, a note says why.

    Example:
        >>> with jaxcompact.options(backend="xla"):
        ...     print(jaxcompact.explain(jaxcompact.findall, jnp.zeros(100_000, bool), size=99))
        primitive              shape         backend...
        jaxcompact_tile_count  bool[100000]  ...
        jaxcompact_block_scan  int32[13]     ...
        jaxcompact_scatter     bool[100000]  ...
    """
    if not callable(fn):
        raise TypeError(f"explain: fn must be a function, got {type(fn).__name__}")
    # Hook JAX's lowering rules, to list its sorts and scans. Without `install`, hooks only record.
    with hooks.held():
        return format_choices(choices_of(fn, *args, **kwargs))


def choices_of(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Choice]:
    leaves, tree = jax.tree.flatten((args, kwargs))
    array_types = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, array_types)}

    # Define a new function on each call, since a lowering from jit's cache would record no choices.
    def call(arrays: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, (arrays.get(i, x) for i, x in enumerate(leaves)))
        return fn(*args, **kwargs)

    # A new object() makes inner jits retrace too, since `assuming_sizes` is in jit's cache key.
    with assuming_sizes(object()), recording_choices() as choices:
        lowered = jax.jit(call).lower(arrays)
        # Compile on an auto mesh, where plans are chosen in callbacks that XLA runs as it compiles.
        if has_partitioning_callbacks(lowered):
            lowered.compile()
    return list(dict.fromkeys(choices))


def format_choices(choices: Sequence[Choice]) -> str:
    if not choices:
        return "No result depends on a jaxcompact primitive."
    misses = list(dict.fromkeys(miss for choice in choices for miss in choice.misses))
    marks = {miss: f"[{number}]" for number, miss in enumerate(misses, 1)}
    rows = [["primitive", "shape", "backend", "form"]]
    for primitive, shape, backend, form, own in choices:
        rows.append([primitive, shape, backend, " ".join([form, *(marks[miss] for miss in own)])])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)) for row in rows]
    lines += [f"{marks[m]} Not the fastest path, as {m.reason}. {m.advice}" for m in misses]
    return "\n".join(line.rstrip() for line in lines)
