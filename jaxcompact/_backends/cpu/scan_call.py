"""A scan, with what the CPU's forms need to know of it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._core.broadcasts import length_along
from jaxcompact._core.jax_compat import ShapedArray
from jaxcompact._operators.directions import Combine, Direction, start_from_init
from jaxcompact._operators.outline import outline_of
from jaxcompact._operators.precision import (
    LONGEST_SINGLE_PRECISION_LOOP,
    half_float_widening,
    why_not_widened,
)
from jaxcompact._scans.description import BlockScan


@dataclasses.dataclass(frozen=True)
class CpuScan(BlockScan):
    """A `BlockScan` with its batch axes. Its floats may be wider than those of the user's call."""

    # The axes whose slices are independent, so that a loop may process them separately.
    batch_axes: tuple[int, ...] = ()

    @classmethod
    def of(cls, call: BlockScan) -> "CpuScan":
        others = (axis for axis in range(len(call.shape)) if axis != call.direction.axis)
        return cls(**vars(call), batch_axes=tuple(others if call.is_scalar else ()))

    @property
    def length(self) -> int:
        return length_along(self.leaves, self.direction.axis)

    @property
    def carried(self) -> list[int]:
        return self.operator.leaves_carried(self.kept)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the largest leaf that a loop carries."""
        return max((self.leaves[k].shape for k in self.carried), key=math.prod)

    @property
    def could_stall(self) -> bool:
        """Whether a serial float32 sum could grow so large that further terms round away."""
        return self.length > LONGEST_SINGLE_PRECISION_LOOP

    @property
    def is_float_sum(self) -> bool:
        return self.operator.is_sum and jnp.issubdtype(self.operator.dtypes[0], jnp.floating)

    def combine(self, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        if self.is_scalar:
            return self.operator.by_steps(left, right)
        widened = None if why_not_widened(outline_of(self.body)) else self.operator
        # `self.body` was traced without the batch axes, so vmap it over them. They precede `axis`.
        unbatched = Direction(self.direction.axis - len(self.batch_axes))
        by_body = dataclasses.replace(self, direction=unbatched).by_body
        combine: Combine = functools.partial(by_body, widened=widened)
        for axis in reversed(self.batch_axes):
            combine = jax.vmap(combine, axis, axis)
        return combine(left, right)

    def with_half_floats_widened(self) -> "CpuScan":
        """Widens up front: in a loop, XLA would convert a whole half-float array per iteration."""
        widen = half_float_widening(self.operator)
        leaves, inits = ([_cast(x, widen(x.dtype)) for x in xs] for xs in (self.leaves, self.inits))
        operator = self.operator.widened(widen)
        return dataclasses.replace(self, operator=operator, leaves=leaves, inits=inits)

    def without_inits(self) -> "CpuScan":
        """An equivalent inclusive scan, with the inits folded into the leaves."""
        leaves = start_from_init(self.combine, self.leaves, self.inits, self.direction)
        inclusive = self.direction._replace(exclusive=False)
        return dataclasses.replace(self, leaves=leaves, inits=[], direction=inclusive)

    def has_columns(self) -> bool:
        """Whether the batch axes can merge: each leaf must span all the slices or just one."""
        slices = lambda x: math.prod(x.shape[k] for k in self.batch_axes)
        most = math.prod(self.shape) // self.length
        return self.is_scalar and all(slices(x) in (1, most) for x in self.leaves)

    def as_columns(self) -> "CpuScan":
        """The same scan with each leaf reshaped to a matrix, in which each slice is a column."""
        axis = self.direction.axis

        def matrix(x: Any) -> Any:
            shape = x.shape[axis], x.size // x.shape[axis]
            if isinstance(x, ShapedArray):
                return ShapedArray(shape, x.dtype)
            return jnp.moveaxis(x, axis, 0).reshape(shape)

        columns = jax.tree.map(matrix, self)
        down = self.direction._replace(axis=0)
        return dataclasses.replace(columns, direction=down, batch_axes=(1,))

    def flushed(self, leaves: Sequence[Array]) -> list[Array]:
        """Zeroes a float sum's subnormals, as XLA's additions do. Else a cumsum could decrease."""
        if not self.is_float_sum:
            return list(leaves)
        return [jnp.where(abs(x) < jnp.finfo(x.dtype).tiny, x * 0, x) for x in leaves]


# CpuScan is a pytree so that `compiles_natively` can pass one to a jitted `Loop.run`.
_ARRAYS = "leaves", "inits", "closed_over"
_OTHERS = [field.name for field in dataclasses.fields(CpuScan) if field.name not in _ARRAYS]
jax.tree_util.register_dataclass(CpuScan, _ARRAYS, _OTHERS)


def _cast(x: Any, dtype: np.dtype) -> Any:
    """`astype` for an array, or for the ShapedArray that stands for one during planning."""
    return x.update(dtype=dtype) if isinstance(x, ShapedArray) else x.astype(dtype)
