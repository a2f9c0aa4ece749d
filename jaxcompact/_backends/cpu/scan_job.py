"""The input of the CPU's scan forms, for operators on scalars and on arrays alike."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._backends.calls import ArrayScan, BlockScan
from jaxcompact._core.broadcasts import length_along
from jaxcompact._core.directions import Direction, start_from_init
from jaxcompact._core.jax_compat import ShapedArray
from jaxcompact._core.resets import Combine
from jaxcompact._operators.operator import Operator
from jaxcompact._operators.outline import outline_of
from jaxcompact._operators.precision import half_float_widening, why_not_widened

# A float32 sum of this many terms is still right to about a part in 10^5.
_LONGEST_SINGLE_PRECISION_LOOP = 1024


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["leaves", "inits", "closed_over"],
    meta_fields=["call", "operator", "direction", "kept", "batch_axes"],
)
@dataclasses.dataclass(frozen=True)
class ScanJob:
    """One scan. It is a pytree of its arrays, so a form's `run` can be compiled on its own."""

    leaves: Sequence[Array]
    inits: Sequence[Array]
    closed_over: Sequence[Array]  # the values that an operator on arrays closes over
    call: BlockScan | ArrayScan  # Only its operator is used.
    operator: Operator  # perhaps in wider floats than the call's
    direction: Direction
    kept: tuple[int, ...]
    # The axes whose slices are independent, so that a loop may process them separately.
    batch_axes: tuple[int, ...]

    @classmethod
    def of(cls, call: BlockScan | ArrayScan) -> "ScanJob":
        direction, kept = call.direction, call.kept
        if isinstance(call, ArrayScan):
            outline = outline_of(call.step)
            return cls(call.leaves, [], call.closed_over, call, outline, direction, kept, ())
        others = tuple(axis for axis in range(len(call.shape)) if axis != direction.axis)
        return cls(call.leaves, call.inits, [], call, call.operator, direction, kept, others)

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.call, BlockScan)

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
        """Whether the axis is too long for a serial sum in single precision."""
        return self.length > _LONGEST_SINGLE_PRECISION_LOOP

    @property
    def is_float_sum(self) -> bool:
        return self.operator.is_sum and jnp.issubdtype(self.operator.dtypes[0], jnp.floating)

    def combine(self, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        if isinstance(self.call, BlockScan):
            return self.operator.by_steps(left, right)
        call = dataclasses.replace(self.call, closed_over=self.closed_over)
        widened = None if why_not_widened(outline_of(call.step)) else self.operator
        combine: Combine = functools.partial(call.combine, widened=widened)
        for axis in reversed(self.batch_axes):
            combine = jax.vmap(combine, axis, axis)
        return combine(left, right)

    def with_half_floats_widened(self) -> "ScanJob":
        """Inside a loop, XLA would convert the whole of a half-float array at every step."""
        widen = half_float_widening(self.operator)
        leaves, inits = ([_cast(x, widen(x.dtype)) for x in xs] for xs in (self.leaves, self.inits))
        operator = self.operator.widened(widen)
        return dataclasses.replace(self, operator=operator, leaves=leaves, inits=inits)

    def without_inits(self) -> "ScanJob":
        """An inclusive scan that has the same results."""
        leaves = start_from_init(self.combine, self.leaves, self.inits, self.direction)
        inclusive = self.direction._replace(exclusive=False)
        return dataclasses.replace(self, leaves=leaves, inits=[], direction=inclusive)

    def has_columns(self) -> bool:
        """Whether the batch axes can merge: each leaf must span all the slices or just one."""
        slices = lambda x: math.prod(x.shape[k] for k in self.batch_axes)
        most = math.prod(self.shape) // self.length
        return self.is_scalar and all(slices(x) in (1, most) for x in self.leaves)

    def as_columns(self) -> "ScanJob":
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
        """Flushes a sum's subnormals to 0 as XLA's additions do, or the sum could decrease."""
        if not self.is_float_sum:
            return list(leaves)
        return [jnp.where(abs(x) < jnp.finfo(x.dtype).tiny, x * 0, x) for x in leaves]


def _cast(x: Any, dtype: np.dtype) -> Any:
    """While a scan is planned, `x` is only an array's type."""
    return x.update(dtype=dtype) if isinstance(x, ShapedArray) else x.astype(dtype)
