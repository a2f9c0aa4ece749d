"""Checks that the arguments' shardings are supported."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec

from jaxcompact._core.types import mesh_axes, shard_count, spec_of


def check_shardings(name: str, arrays: Iterable[tuple[str, Array, Sequence[int]]]) -> None:
    """Each entry is an argument's label, its array, and the axes searched or scanned as one."""
    found: dict[Any, str] = {}
    listed = [(label, jax.typeof(x), axes) for label, x, axes in arrays if len(axes)]
    for label, aval, axes in listed:
        first, *others = (spec_of(aval)[axis] for axis in axes)
        if any(others):
            spec = [None if k in axes else names for k, names in enumerate(spec_of(aval))]
            together = sum(map(mesh_axes, (first, *others)), ())
            if aval.shape[axes[0]] % shard_count(aval.sharding.mesh, together) == 0:
                spec[axes[0]] = together
            raise ValueError(
                f"{name}: of the axes that are searched or scanned, only the first may be sharded, "
                f"so that each device holds one run of elements. But {label} is {aval}. Pass "
                f"jax.reshard({label}, jax.{PartitionSpec(*spec)}), or vmap over a sharded axis."
            )
        if first:
            found.setdefault(mesh_axes(first), label)
    for names, source in found.items():
        for label, aval, axes in listed:
            entries = [mesh_axes(entry) for entry in spec_of(aval)]
            own = entries.pop(axes[0])
            if own not in ((), names) or set(names) & set(sum(entries, ())):
                raise ValueError(
                    f"{name}: {source} is sharded over {names} along the axis that is searched or "
                    f"scanned, but {label} is {aval}. Use jax.reshard to shard both alike."
                )


def check_not_sharded(
    name: str, label: str, x: Array, axes: Sequence[int], subject: str = "the axes of the keys"
) -> None:
    """Refuses sharding along `axes`, for functions that may pair any two elements along them."""
    spec = spec_of(jax.typeof(x))
    if any(spec[axis] for axis in axes):
        whole = PartitionSpec(*(None if k in axes else names for k, names in enumerate(spec)))
        raise ValueError(
            f"{name}: {subject} can't be sharded, but {label} is {jax.typeof(x)}. Pass "
            f"jax.reshard({label}, jax.{whole}), or use shard_map or vmap for each shard apart."
        )


def check_condition_can_be_resized(name: str, condition: Array, argument: str, length: int) -> None:
    if any(spec_of(jax.typeof(condition))) and condition.size != length:
        raise ValueError(
            f"{name}: a sharded condition must have {length} entries, like {argument}, got "
            f"{condition.size}. Replicate it with jax.reshard(condition, jax.P())."
        )
