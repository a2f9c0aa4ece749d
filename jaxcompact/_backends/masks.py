"""The arrays passed between compaction's steps. All backends share them, and so can be mixed.

words:  uint32; bit b of word w is element 32 w + b. Bits past the mask's end are 0.
counts: the number of set bits in each tile, which has TILE elements by default.
ends:   the inclusive prefix sum of counts. The last entry is the total.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._core.broadcasts import broadcast_alike
from jaxcompact._core.lengths import ceil_div
from jaxcompact._operators.program import Program

WORD = 32
# The best length for a block of GPU threads: docs/performance.md compares half and twice as many.
TILE = 8192


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flags:
    """The elements of `x` for which `test(element, *scalars)` holds.

    Without a test, `x` holds bytes, and a nonzero byte is set. Each scalar broadcasts to the batch.
    """

    x: Array
    scalars: tuple[Array, ...] = ()
    test: Program | None = dataclasses.field(default=None, metadata={"static": True})
    # Whether `x` is also the only array of values that is moved by these flags.
    is_moved: bool = dataclasses.field(default=False, metadata={"static": True})

    def as_bytes(self) -> Array:
        if self.test is None:
            return self.x
        scalars = [jnp.broadcast_to(scalar[..., None], self.x.shape) for scalar in self.scalars]
        (holds,) = self.test.on_arrays([self.x, *scalars])
        return broadcast_alike(holds, self.x)[0]


class Counted(NamedTuple):
    """A packed and counted mask. If `flags` is given too, a backend may count those instead."""

    words: Array
    ends: Array
    flags: Flags | None = None

    @property
    def total(self) -> Array:
        return jax.lax.index_in_dim(self.ends, self.ends.shape[-1] - 1, -1, keepdims=False)

    @property
    def batch(self) -> tuple[int, ...]:
        return self.words.shape[:-1]


class Column(NamedTuple):
    """An array to move, of shape (*batch, rows, *row), and its fill, of shape (*batch, *row).

    The fill's batch axes may have length 1. If `values` is None, the column stands for the row
    indices, in the fill's dtype.
    """

    values: Array | None
    fill: Array

    def rows(self, batch_axes: int) -> int:
        """The number of rows of `values`."""
        assert self.values is not None
        return self.values.shape[batch_axes]

    def fills(self, batch: tuple[int, ...]) -> Array:
        """The fill, broadcast to the batch shape."""
        return jnp.broadcast_to(self.fill, batch + self.fill.shape[len(batch) :])


def word_count(length: int) -> int:
    return ceil_div(length, WORD)
