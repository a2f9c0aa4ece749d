"""Moves a batch of columns by one mask, for the backends that find indices and then gather.

A kernel that moves values itself would gain nothing: it ranks the flags while it waits for memory.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._backends.calls import ColumnCall
from jaxcompact._backends.interface import Plan
from jaxcompact._backends.masks import Column, Counted

SomeColumnCall = TypeVar("SomeColumnCall", bound=ColumnCall)


def distinct_masks(call: ColumnCall) -> int:
    """The number of masks that a plan has to search when wrapped in `searching_once`."""
    batch = enumerate(call.counted.batch)
    return math.prod(length for axis, length in batch if axis not in call.copied_axes)


def searching_once(plan: Plan[SomeColumnCall], call: SomeColumnCall) -> Plan[SomeColumnCall]:
    """Wraps `plan` so that it searches only one copy of a mask that the batch shares."""
    if not call.copied_axes or 0 in call.counted.words.shape:
        return plan
    run = functools.partial(_move_by_one_copy, plan.run)
    return Plan(run, f"{plan.form}, one search for the batch", plan.misses)


def _move_by_one_copy(
    move: Callable[[SomeColumnCall], list[Array]], call: SomeColumnCall
) -> list[Array]:
    batch = call.counted.batch
    first_copy = tuple(0 if axis in call.copied_axes else slice(None) for axis in range(len(batch)))
    mask = Counted(call.counted.words[first_copy], call.counted.ends[first_copy])

    def move_by_mask(columns: list[Column]) -> list[Array]:
        return move(dataclasses.replace(call, counted=mask, columns=columns, copied_axes=()))

    def move_one_member(columns: list[Column]) -> list[Array]:
        *others, last = columns
        if last.values is not None:
            return move_by_mask(columns)
        # A batched fill for the indices would batch the search too, so it is applied afterwards.
        moved = move_by_mask([*others, Column(None, jnp.full_like(mask.total, -1))])
        rows = moved[len(others)]
        moved[len(others)] = jnp.where(rows < 0, last.fill[..., None], rows)
        return moved

    move_all = move_one_member
    for axis in sorted(call.copied_axes):
        move_all = jax.vmap(move_all, axis, axis)
    return move_all([Column(column.values, column.fills(batch)) for column in call.columns])
