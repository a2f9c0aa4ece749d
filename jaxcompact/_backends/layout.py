"""The arrays between the steps. They are the same on every backend, so backends can be mixed.

words:  uint32; bit b of word w is element 32 w + b. Bits past the mask's end are 0.
counts: the number of set bits in each tile of TILE elements.
ends:   the inclusive prefix sum of counts. The last entry is the total.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

WORD = 32
TILE = 8192
TILE_WORDS = TILE // WORD


class Column(NamedTuple):
    """An array to move, of shape (*batch, rows, *row), and its fill, of shape (*batch, *row).

    Without `values` it stands for the row numbers themselves, in the fill's dtype.
    """

    values: Array | None
    fill: Array

    def rows(self, batch_axes: int) -> int:
        """The number of rows of `values`."""
        assert self.values is not None
        return self.values.shape[batch_axes]


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def word_count(length: int) -> int:
    return ceil_div(length, WORD)


def tile_total(length: int) -> int:
    return ceil_div(length, TILE)


def is_symbolic(length: Any) -> bool:
    return jax.export.is_symbolic_dim(length)


def index_dtype() -> np.dtype:
    """int64 under jax_enable_x64, else int32."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.int64))
