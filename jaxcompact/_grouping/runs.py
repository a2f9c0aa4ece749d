"""`run_lengths`: run-length encoding, by compacting the first row of each run of equal rows."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._compaction.exact_size import at_exact_size
from jaxcompact._compaction.selection import (
    Fills,
    Selection,
    count_selected,
    row_bytes_of,
    scatter_selected,
)
from jaxcompact._core import checks
from jaxcompact._core.exact import move_exactly
from jaxcompact._core.fills import check_fills, check_leaves
from jaxcompact._core.known import computing_known
from jaxcompact._core.producers import inlined_jit
from jaxcompact._core.results import Result, Values, overflows, real_rows, result_pytree
from jaxcompact._core.types import index_dtype, is_true, view
from jaxcompact._grouping.group_by import offsets_from
from jaxcompact._scans.cumulative import cumsum

_NAME = "run_lengths"


@result_pytree
@dataclasses.dataclass(frozen=True)
class Runs(Result, Generic[Values]):
    """The runs of equal neighbours in an array.

    It is a pytree, so it passes through jit and vmap. Its properties allow for leading batch axes.

    Attributes:
        values: each run's first row, padded with the fill. It has the structure of the keys.
        starts: each run's first position, padded with the array's length.
        lengths: each run's length, padded with 0. It is true also if later runs were dropped.
        ids: each element's run, not clipped to `size`.
        count: the number of runs, not clipped to `size`.

    Example:
        >>> runs = jaxcompact.run_lengths(jnp.array([7, 7, 2, 2, 2, 7]), size=2)
        >>> print(runs.lengths, runs.ids, runs.count, runs.overflowed)
        [2 3] [0 0 1 1 1 2] 3 True
    """

    values: Values
    starts: Array
    lengths: Array
    ids: Array
    count: Array

    @property
    def offsets(self) -> Array:
        """0, and then each run's end, as `segment_reduce` takes them. Padding is an empty run."""
        return _offsets_of(self.starts, self.lengths)

    @property
    def valid(self) -> Array:
        """Which runs are real, not padding."""
        return real_rows(self.starts, self.count)

    @property
    def overflowed(self) -> Array:
        """Whether runs were dropped because `size` was too small."""
        return overflows(self.starts, self.count)


@jax.jit
def _offsets_of(starts: Array, lengths: Array) -> Array:
    return offsets_from(starts + lengths)


def run_lengths(keys: Values, *, size: int | None = None, fill_value: Any = 0) -> Runs[Values]:
    """The runs of equal neighbours. Of sorted keys, those are the unique values and their counts.

    Args:
        keys: an array of numbers or booleans, or a pytree of those with one leading length.
            Neighbouring rows belong to one run if every element of every leaf is equal. NaN equals
            NaN, and 0.0 equals -0.0.
        size: the static number of runs in the result, needed if `keys` is traced, as under jit and
            vmap. The first `size` runs are kept. Without it the number is exact.
        fill_value: what pads the values, as in `compact`.

    Example:
        >>> runs = jaxcompact.run_lengths(jnp.array([4, 4, 9, 9, 9]), size=3, fill_value=-1)
        >>> print(runs.values, runs.starts, runs.lengths)
        [ 4  9 -1] [0 2 5] [2 3 0]
        >>> print(jaxcompact.run_lengths(jnp.array([[1, 2], [1, 2], [1, 3], [1, 2]])).lengths)
        [2 1 1]
    """
    size, (labelled, tree) = checks.check_size(_NAME, size), _check_keys(keys)
    leaves, fills = [x for _, x in labelled], check_fills(_NAME, fill_value, keys, labelled, 1)
    if size is not None:
        subject = f"size is {size}, and finding where its last run ends takes one more"
        checks.check_indexable(_NAME, subject, size + 1)
    with computing_known(leaves) if size is None else contextlib.nullcontext():
        is_start = _starts_a_run(list(map(_as_exact_bits, leaves)))
    if size is None:
        run = lambda selection, size: find_runs(selection, leaves, None, size)[0]
        row_bytes = row_bytes_of(leaves, 1) + 2 * index_dtype().itemsize
        (values, starts, lengths), count = at_exact_size(_NAME, run, is_start, row_bytes)
    else:
        (values, starts, lengths), count = find_runs(is_start, leaves, fills, size)
    return Runs(tree.unflatten(values), starts, lengths, _run_numbers(is_start), count)


def _check_keys(keys: Any) -> tuple[list[tuple[str, Array]], Any]:
    """Checks the keys, and returns their (label, leaf) pairs and their tree."""
    if not any(hasattr(x, "shape") for x in jax.tree.leaves(keys)):
        # Refuse a list of numbers, which would otherwise pass as a pytree of scalars.
        checks.check_numbers(_NAME, "keys", keys)
    labelled, tree = check_leaves(_NAME, "keys", keys, None)
    length = labelled[0][1].shape[0]
    checks.check_nothing_wraps(_NAME, labelled)
    checks.check_indexable(_NAME, f"keys has {length} rows", length)
    for label, x in labelled:
        checks.check_not_sharded(_NAME, label, checks.check_numbers(_NAME, label, x), [0])
        if x.shape[0] != length:
            raise ValueError(
                f"{_NAME}: {label} must have {length} rows, as {labelled[0][0]} has, got shape "
                f"{x.shape}"
            )
    return labelled, tree


def _as_exact_bits(keys: Array) -> Array:
    """Views NumPy's 64-bit floats as pairs of uint32, since JAX without x64 would round them.

    The pairs are equal exactly where the floats are, with all NaNs equal. Other keys are unchanged.
    """
    if not checks.is_too_wide(keys) or keys.dtype.kind in "iu":
        return keys
    with np.errstate(invalid="ignore"):  # Adding 0 turns -0.0 into 0.0.
        alike = np.where(np.isnan(np.asarray(keys)), np.nan, keys + 0)
    return np.ascontiguousarray(alike)[..., None].view(np.uint32)  # type: ignore[return-value]


@jax.jit
def _starts_a_run(leaves: list[Array]) -> Array:
    return flag_run_starts(leaves, _rows_differ)


def flag_run_starts(leaves: list[Array], rows_differ: Callable[[Array, Array], Array]) -> Array:
    """Flags row 0, and each row that differs from the one before it in any leaf."""
    # On a CPU, keep XLA from fusing a slice of a loop's input into the comparison, which it could
    # then not vectorise. Nor could it with a concatenation in place of the padding.
    stored = lambda x: lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)
    leaves = list(map(stored, lax.stop_gradient(leaves)))
    differ = functools.reduce(jnp.logical_or, (rows_differ(x[:-1], x[1:]) for x in leaves))
    return lax.pad(differ, True, [(leaves[0].shape[0] - differ.shape[0], 0, 0)])


def _rows_differ(before: Array, after: Array) -> Array:
    both_nan = jnp.isnan(before) & jnp.isnan(after)
    return (_differ(before, after) & ~both_nan).any(range(1, before.ndim))


def _differ(left: Array, right: Array) -> Array:
    """Floats are compared by their bits, since XLA treats every subnormal number as 0."""
    if jnp.issubdtype(left.dtype, jnp.complexfloating):
        return _differ(left.real, right.real) | _differ(left.imag, right.imag)
    if jnp.issubdtype(left.dtype, jnp.floating):
        return _bits_with_one_zero(left) != _bits_with_one_zero(right)
    if left.dtype == jnp.bool_:
        return is_true(left) != is_true(right)
    return left != right


def _bits_with_one_zero(x: Array) -> Array:
    unsigned = jnp.dtype(f"uint{jax.dtypes.itemsize_bits(x.dtype)}")
    zero, minus_zero = np.array([0.0, -0.0]).astype(x.dtype).view(unsigned)
    bits = view(x, unsigned)
    return jnp.where(bits == minus_zero, zero, bits)


@jax.jit
def _run_numbers(is_start: Array) -> Array:
    return cumsum(is_start) - 1


@functools.partial(inlined_jit, static_argnames="size")
def find_runs(is_start: Array | Selection, keys: list[Array], fills: Fills, size: int) -> Any:
    """Returns `((values, starts, lengths), count)` for the first `size` runs of `keys`."""
    selection = count_selected(is_start)
    # Find `size + 1` starts, since each run ends where the next one starts.
    firsts, starts, count = scatter_selected(
        selection, keys, fills, size + 1, selection.length, with_total=True
    )
    assert starts is not None
    firsts = [move_exactly(lambda x: x[:size], rows) for rows in firsts]
    return (firsts, starts[:size], starts[1:] - starts[:size]), count
