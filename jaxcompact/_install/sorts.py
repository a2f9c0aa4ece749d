"""Takes over `lax.sort`."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._compaction.tile_count import Flags, TileCount
from jaxcompact._core.choice import Site
from jaxcompact._core.jax_compat import SORT_KEEPS_BFLOAT16_NANS, without_dead_code
from jaxcompact._core.plans import Call
from jaxcompact._core.types import view
from jaxcompact._grouping.group_by import group_p
from jaxcompact._install import limits
from jaxcompact._install.takeover import JaxCall, with_xlas_nans
from jaxcompact._sorting.primitive import Sort, sort_keys, take_along

_INDEX = np.dtype(np.int32)


class JaxSort(JaxCall):
    name = "lax.sort"

    def __init__(
        self, site: Site, count: int, *, dimension: int, is_stable: bool, num_keys: int
    ) -> None:
        super().__init__(site, count)
        self.axes, self._axis, self._is_stable = [dimension], dimension, is_stable
        self._keys, self._payloads = self.types[:num_keys], self.types[num_keys:]
        self._is_partition = [x.dtype for x in self._keys] == [jnp.bool_]
        self._has_floats = any(jnp.issubdtype(x.dtype, jnp.floating) for x in self._keys)

    def why_left(self) -> str | None:
        if not self._is_stable and (self._payloads or (self._has_floats and self._keys[1:])):
            return "it is an unstable sort, and jaxcompact would order equal keys unlike XLA"
        first, *others = self.types
        if not others and first.dtype in (jnp.int8, jnp.uint8):
            return "XLA's sort of bytes is as fast"
        are_lone_booleans, sizes = self._is_partition and not others, limits.LIMITS
        least = sizes.least_axis_of_booleans if are_lone_booleans else sizes.least_sorted_axis
        return "its sorted axis is short" if first.shape[self._axis] < least else None

    def main_call(self) -> Call:
        if self._is_partition:
            return TileCount(Flags(self._keys[0]), _INDEX)
        axis, wanted = self._axis - self._keys[0].ndim, tuple(range(len(self._keys)))
        return Sort(self._keys, axis, wanted, _INDEX, payloads=self._payloads)

    def run(self, *operands: Array) -> list[Array]:
        results = self._run(*operands)
        return results if SORT_KEEPS_BFLOAT16_NANS else list(map(with_xlas_nans, results))

    def _run(self, *operands: Array) -> list[Array]:
        if self._is_partition:
            return self._partition(*operands)
        # Remove dead code, so that no kernel computes the argsort indices if nothing uses them.
        sort = functools.partial(without_dead_code, self._sort)
        if self._is_stable or not self._has_floats:
            return sort(*operands)
        by_xla = lambda keys: [lax.sort(keys, self._axis, is_stable=False)]
        return lax.cond(_equal_keys_may_differ(*operands), by_xla, sort, *operands)

    def _sort(self, *operands: Array) -> list[Array]:
        keys, payloads = operands[: len(self._keys)], operands[len(self._keys) :]
        return sort_keys(keys, self._axis, _INDEX, payloads=payloads)[0]

    def _partition(self, *operands: Array) -> list[Array]:
        rows = jnp.moveaxis(operands[0], self._axis, -1)
        (order,) = group_p.apply(rows, num_groups=2, dtype=_INDEX, wanted=("indices",))
        return [take_along(x, jnp.moveaxis(order, -1, self._axis), self._axis) for x in operands]


def _equal_keys_may_differ(keys: Array) -> Array:
    """Whether there is a -0.0, a subnormal number, or a NaN with other bits than NumPy's.

    Such keys compare equal to keys with other bits, and only XLA can reproduce the order in which
    its unstable sort leaves them.
    """
    unsigned, info = np.dtype(f"uint{8 * keys.dtype.itemsize}"), jnp.finfo(keys.dtype)
    bits_of = lambda number: np.asarray(number, keys.dtype).view(unsigned)
    bits = view(keys, unsigned)
    magnitude = bits & ~bits_of(-0.0)
    is_other_zero = (magnitude < bits_of(info.tiny)) & (bits != 0)
    return (is_other_zero | ((magnitude > bits_of(np.inf)) & (bits != bits_of(np.nan)))).any()
