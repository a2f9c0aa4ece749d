"""Tile count, a compaction's first primitive: tests elements, packs flags, counts them per tile.

The arrays between the primitives are the same on every backend, so backends can be mixed.

words:  uint32; bit b of word w is element 32 w + b. Bits past the mask's end are 0.
counts: the number of set bits in each tile, which has TILE elements by default.
ends:   the inclusive prefix sum of counts. The last entry is the total.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcompact._core.auto_mesh.splits import WORKING, Labels
from jaxcompact._core.broadcasts import broadcast_alike
from jaxcompact._core.jax_compat import ShapedArray, register_batching
from jaxcompact._core.options import Options, current_options
from jaxcompact._core.plans import Call, Plan
from jaxcompact._core.primitive import PlannedPrimitive
from jaxcompact._core.producers import Producer
from jaxcompact._core.rules import batch_at
from jaxcompact._core.types import ceil_div, index_dtype, is_symbolic, is_true, result_type
from jaxcompact._operators.program import Program
from jaxcompact._scans.block_scan import sum_counts

WORD = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flags:
    """The elements of `x` for which `test(element, *scalars)` holds.

    Without a test, `x` holds bytes, and a nonzero byte is set. Each scalar broadcasts to the batch.
    """

    x: Array
    scalars: tuple[Array, ...] = ()
    test: Program | None = dataclasses.field(default=None, metadata={"static": True})
    # Whether `x` is also the only array that the compaction moves, so a kernel can load it once.
    is_moved: bool = dataclasses.field(default=False, metadata={"static": True})

    def as_bytes(self) -> Array:
        if self.test is None:
            return self.x
        scalars = [jnp.broadcast_to(scalar[..., None], self.x.shape) for scalar in self.scalars]
        (holds,) = self.test.on_arrays([self.x, *scalars])
        return broadcast_alike(holds, self.x)[0]


class Counted(NamedTuple):
    """A mask packed into `words`, with the running count of hits at the end of each tile.

    If `flags` is given too, a single-pass kernel may count those itself and ignore the other two.
    """

    words: Array
    ends: Array
    flags: Flags | None = None

    @property
    def total(self) -> Array:
        return lax.index_in_dim(self.ends, self.ends.shape[-1] - 1, -1, keepdims=False)

    @property
    def batch(self) -> tuple[int, ...]:
        return self.words.shape[:-1]


def word_count(length: int) -> int:
    return ceil_div(length, WORD)


@dataclasses.dataclass(frozen=True)
class TileCount(Call):
    """Returns the flags packed into words, and each tile's count of set flags in `dtype`."""

    flags: Flags
    dtype: np.dtype
    # Whether `flags.x` is in memory already. If not, XLA can fuse its producer into the count.
    is_stored: bool = True
    merged_axes: int = 0  # if a reshape flattened `flags.x`, how many axes that reshape removed

    def portable_plan(self) -> Plan["TileCount"]:
        return Plan(_count_portably, "fusions")


def count_flags(flags: Flags) -> Counted:
    """Binds tile count and block scan. XLA drops both if a later kernel counts the flags itself."""
    if flags.x.shape[-1] == 0:  # Pad to one false flag, so no backend sees an empty mask.
        none = jnp.zeros_like(flags.x, bool)
        flags = Flags(jnp.pad(none, [(0, 0)] * (none.ndim - 1) + [(0, 1)]))
    dtype = index_dtype()
    params = {"test": flags.test, "is_moved": flags.is_moved, "dtype": dtype}
    words, counts = tile_count_p.apply(flags.x, *flags.scalars, **params)
    return Counted(words, sum_counts(counts, flags.is_moved), flags)


def count_separately(flags: Flags, options: Options | None = None) -> Counted:
    """Like `count_flags`, but never fused into a later kernel. For a count with several readers."""
    with current_options((options or current_options.value)._replace(algorithm="scan_scatter")):
        return count_flags(flags)._replace(flags=None)


def _make_call(
    x: Array, *scalars: Array, test: Program | None, is_moved: bool = False, **params: Any
) -> TileCount:
    return TileCount(Flags(x, scalars, test, is_moved), **params)


def _abstract_eval(
    x: ShapedArray, *_scalars: Any, dtype: np.dtype, options: Options, **_: Any
) -> list[ShapedArray]:
    length = x.shape[-1]
    return [
        result_type(x, word_count(length), jnp.uint32),
        result_type(x, ceil_div(length, options.tile), dtype),
    ]


def _label_axes(
    operands: Sequence[ShapedArray], results: Sequence[ShapedArray], **_: Any
) -> list[Labels]:
    x, *scalars = operands
    batch = tuple(range(x.ndim - 1))
    return [(*batch, WORKING), *[batch] * len(scalars), *[(*batch, None)] * len(results)]


def _batch(
    operands: Sequence[Array], dims: Sequence[int | None], *, test: Program | None, **params: Any
) -> Any:
    # If only the predicate's scalars are batched, evaluate the predicate here, since a batch of
    # boolean masks is smaller than a broadcast of the tested array.
    if dims[0] is None:
        x, *scalars = batch_at(0, operands, dims)
        operands, test = [Flags(x, tuple(scalars), test).as_bytes()], None
    else:
        operands = batch_at(0, operands, dims, broadcasting=range(1, len(operands)))
    return tile_count_p.bind(*operands, test=test, **params), [0, 0]


def _inspect(producers: Sequence[Producer], **_: Any) -> dict[str, Any]:
    return {"is_stored": producers[0].is_best_stored, "merged_axes": producers[0].merged_axes}


def _count_portably(call: TileCount) -> list[Array]:
    words = pack_words(call.flags)
    return [words, count_tiles(words, call)]


def pack_words(flags: Flags) -> Array:
    return reduce_groups(pack, is_true(flags.as_bytes()), WORD)


def count_tiles(words: Array, call: TileCount) -> Array:
    def count(tiles: Array) -> Array:
        return lax.population_count(tiles).astype(call.dtype).sum(-1, dtype=call.dtype)

    return reduce_groups(count, words, call.tile // WORD)


def pack(fields: Array, bits_each: int = 1, dtype: DTypeLike = jnp.uint32) -> Array:
    """Packs the bit fields along the last axis into one integer, the first in its lowest bits."""
    places = bits_each * lax.broadcasted_iota(dtype, fields.shape, fields.ndim - 1)
    # Shift each field into place rather than use `where(flag, bit, 0)`, which becomes a
    # data-dependent branch wherever XLA can't vectorise.
    return (fields.astype(dtype) << places).sum(-1, dtype=dtype)


def reduce_groups(reduce: Callable[[Array], Array], x: Array, width: int) -> Array:
    """Applies `reduce` to each group of `width` elements along the last axis."""
    *batch, length = x.shape
    if is_symbolic(length):
        groups = ceil_div(length, width)
        padded = jnp.pad(x, [(0, 0)] * len(batch) + [(0, groups * width - length)])
        return reduce(padded.reshape(*batch, groups, width))
    # Reduce a short last group separately. Padding that group to `width` would put a bounds check
    # in the inner loop, which doubles the time on a CPU.
    whole = length // width
    cut = whole * width
    full, rest = x[..., :cut].reshape(*batch, whole, width), x[..., None, cut:]
    return jnp.concatenate([reduce(g) for g in (full, rest) if 0 not in g.shape[-2:]], axis=-1)


tile_count_p = PlannedPrimitive(
    "tile_count", _abstract_eval, _make_call, _label_axes, inspect=_inspect
)
register_batching(tile_count_p, _batch)
