"""The operands and JAX rules shared by scatter and expand, which move several arrays by one mask.

Each array that moves is a column. The columns don't depend on each other, so a rule (JVP, vmap,
partial evaluation) binds the primitive for just the results that it affects. The parameter
`copied_axes` lists the batch axes along which vmap has broadcast one mask.

JAX hands each rule a flat list: of operands, or of their types, tangents or batch axes. `Operands`
names the entries of such a list, and `OperandLayout` is the parameter that tells them apart.
"""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcompact._compaction.tile_count import Counted, Flags, count_separately
from jaxcompact._core import rules
from jaxcompact._core.auto_mesh.splits import WORKING, Labels
from jaxcompact._core.broadcasts import also_sharded_like
from jaxcompact._core.jax_compat import ShapedArray, ad, pe, register_batching, register_jet
from jaxcompact._core.options import Options
from jaxcompact._core.plans import Call
from jaxcompact._core.primitive import PlannedPrimitive
from jaxcompact._core.producers import Producer, memory_order
from jaxcompact._core.rules import Narrowed, Series
from jaxcompact._core.types import (
    is_symbolic,
    result_type,
    varying_axes,
    without_axis,
    x64_if_needed,
)
from jaxcompact._operators.program import Program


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


class MaskAxis(NamedTuple):
    """An axis of the mask before it was flattened. A coordinate is `index // stride % length`."""

    stride: int
    length: int | None  # None for the mask's first axis, whose coordinate needs no modulo


@dataclasses.dataclass(frozen=True)
class ColumnCall(Call):
    """A call that moves columns by a mask, and returns `size` rows for each column."""

    counted: Counted
    columns: Sequence[Column]
    size: int
    copied_axes: tuple[int, ...] = ()  # the batch axes along which vmap has broadcast one mask
    # Whether the caller transposes the values before this call and the results after it. XLA can
    # fuse those transposes into a gather, but not into a custom kernel.
    is_transposed: bool = False
    # Whether the array to move is the one that the predicate tests, so a kernel can load it once.
    moves_tested: bool = False
    # Whether the columns' values are in memory already. If they aren't, XLA can fuse the operation
    # that computes them into a gather, and so compute only the gathered elements.
    values_are_stored: bool = True
    # Whether this is a backward pass, and a gather is among the operations that compute its values.
    moves_gathered_cotangents: bool = False
    flags_are_stored: bool = True  # whether the mask (or predicate's input) is in memory already
    # Whether the values are a transpose of an array in memory, as under vmap along a later axis.
    values_are_reordered: bool = False
    with_total: bool = False  # whether a scatter returns the number of set flags after the columns
    mask_axes: tuple[MaskAxis, ...] = ()  # if results are coordinates, the mask axis of each one

    @property
    def should_store_values(self) -> bool:
        """Whether a backward pass should store the cotangents that it gathers most rows of.

        If they come from a gather themselves, XLA would fuse both into one loop that it can't
        vectorise. The forward pass has stored arrays as large, so this adds little memory.
        """
        rows = (c.rows(len(self.counted.batch)) for c in self.columns if c.values is not None)
        is_dense = lambda length: not is_symbolic(length + self.size) and length <= 2 * self.size
        return self.moves_gathered_cotangents and all(map(is_dense, rows))


class ResultKind(enum.IntEnum):
    """A kind of result of scatter or expand, numbered by how many operands only it reads."""

    TOTAL = 0
    INDICES = 1  # A result that holds the hits' indices reads one operand: its fill.
    VALUES = 2  # A result that holds moved values reads two operands: the array and its fill.


class OperandLayout(NamedTuple):
    kinds: tuple[ResultKind, ...]
    test: Program | None  # the predicate that computes the flags, if there is one
    # If not empty, result k holds the hits' coordinates along the mask's axis `mask_axes[k]`.
    mask_axes: tuple[MaskAxis, ...] = ()


@dataclasses.dataclass(frozen=True)
class Operands:
    words: Any
    ends: Any
    flags: Sequence[Any]  # the unpacked mask or tested array, then the predicate's scalars; or []
    by_result: Sequence[Sequence[Any]]  # for each result, its values and fill, if it has those
    test: Program | None
    mask_axes: tuple[MaskAxis, ...] = ()

    @classmethod
    def from_list(cls, layout: OperandLayout, entries: Sequence[Any]) -> "Operands":
        words, ends, *rest = entries
        remaining = iter(rest)
        flags = list(itertools.islice(remaining, len(rest) - sum(layout.kinds)))
        by_result = [list(itertools.islice(remaining, kind)) for kind in layout.kinds]
        return cls(words, ends, flags, by_result, layout.test, layout.mask_axes)

    def as_list(self) -> list[Any]:
        return [self.words, self.ends, *self.flags, *itertools.chain(*self.by_result)]

    @property
    def layout(self) -> OperandLayout:
        kinds = tuple(ResultKind(len(own)) for own in self.by_result)
        return OperandLayout(kinds, self.test, self.mask_axes)

    @property
    def counted(self) -> Counted:
        if not self.flags:
            return Counted(self.words, self.ends)
        x, *scalars = self.flags
        return Counted(self.words, self.ends, Flags(x, tuple(scalars), self.test))

    @property
    def columns(self) -> list[Column]:
        owns = (own for own in self.by_result if len(own) != ResultKind.TOTAL)
        return [
            Column(*own) if len(own) == ResultKind.VALUES else Column(None, *own) for own in owns
        ]

    @property
    def with_total(self) -> bool:
        return self.layout.kinds[-1] is ResultKind.TOTAL

    def only(self, kept: Sequence[bool]) -> "Operands":
        """The operands of a call that computes only the `kept` results."""
        by_result = list(itertools.compress(self.by_result, kept))
        mask_axes = tuple(itertools.compress(self.mask_axes, kept))
        return dataclasses.replace(self, by_result=by_result, mask_axes=mask_axes)

    def counted_separately(self, options: Options, axes: "Operands | None" = None) -> "Operands":
        """Replaces the flag operands by the words and ends of a tile count that is not fused.

        Under vmap, `axes` holds the batch axis of each operand.
        """
        if not self.flags:
            return self
        count = functools.partial(count_separately, options=options)
        if axes and any(axis is not None for axis in axes.flags):
            count = jax.vmap(count, (axes.counted.flags,))
        with x64_if_needed(self.ends.dtype):
            words, ends, _ = count(self.counted.flags)  # type: ignore[arg-type]
        return Operands(
            words, ends.astype(self.ends.dtype), (), self.by_result, None, self.mask_axes
        )

    def reached_by(self, is_marked: Callable[[Any], bool]) -> list[bool]:
        """For each result, whether it depends on an operand for which `is_marked` is true.

        The flags need no test of their own, since the words are computed from them.
        """
        by_the_mask = is_marked(self.words) or is_marked(self.ends)
        return [by_the_mask or any(map(is_marked, own)) for own in self.by_result]


def define_column_primitive(
    name: str, make_call: Callable[..., Call], expands: bool
) -> PlannedPrimitive:
    label_axes = functools.partial(_label_axes, expands)
    primitive = PlannedPrimitive(name, _abstract_eval, make_call, label_axes, inspect=_inspect)
    ad.primitive_jvps[primitive] = functools.partial(_jvp, primitive)
    register_batching(primitive, functools.partial(_batch, primitive))
    pe.custom_partial_eval_rules[primitive] = functools.partial(_partial_eval, primitive)
    rules.drop_unused_results(primitive, _narrow)
    register_jet(primitive, functools.partial(_jet, primitive))
    return primitive


def bind_columns(
    primitive: PlannedPrimitive,
    counted: Counted,
    columns: Sequence[Column],
    with_total: bool = False,
    mask_axes: tuple[MaskAxis, ...] = (),
    **params: Any,
) -> list[Array]:
    """Binds scatter or expand. Returns one result per column, then the hit count if `with_total`.

    Columns that vary over different mesh axes are bound separately, or every result would vary over
    all of those axes. Empty columns are bound separately too, since they use the portable backend.
    """
    words, ends, flags = counted
    # Shard each column's batch axes like the mask's words, since a column may be a zero tangent,
    # which JAX can create without that sharding.
    by_result = [[also_sharded_like(x, words) for x in own if x is not None] for own in columns]
    if with_total:
        by_result.append([])
    flag_operands, test = ([flags.x, *flags.scalars], flags.test) if flags else ([], None)
    groups: dict[Any, list[int]] = {}
    for k, own in enumerate(by_result):
        is_empty = any(0 in x.shape for x in own)
        groups.setdefault((varying_axes(words, *own), is_empty), []).append(k)
    every = Operands(words, ends, flag_operands, by_result, test, mask_axes)
    results: dict[int, Array] = {}
    for group in groups.values():
        operands = every.only([k in group for k in range(len(by_result))])
        outs = primitive.apply(*operands.as_list(), layout=operands.layout, **params)
        results.update(zip(group, outs, strict=True))
    return [results[k] for k in range(len(by_result))]


def _in_two_groups(
    marked: Sequence[bool],
    for_marked: Callable[[Sequence[bool]], Sequence[Any]],
    for_others: Callable[[Sequence[bool]], Sequence[Any]],
) -> list[Any]:
    """Computes the marked results by one function and the rest by another, keeping their order.

    Each function receives one boolean per result, true for the results that it must return.
    """
    others = [not mark for mark in marked]
    first = iter(for_marked(marked) if any(marked) else ())
    second = iter(for_others(others) if any(others) else ())
    return [next(first if mark else second) for mark in marked]


def _abstract_eval(
    *avals: ShapedArray, layout: OperandLayout, size: int, **_: Any
) -> list[ShapedArray]:
    types = Operands.from_list(layout, avals)

    def moved(column: Column) -> ShapedArray:
        like: Any = types.words if column.values is None else column.values
        return result_type(like, size, column.fill.dtype, axis=types.words.ndim - 1)

    results = list(map(moved, types.columns))
    return [*results, without_axis(types.ends, -1)] if types.with_total else results


def _label_axes(
    expands: bool,
    operands: Sequence[ShapedArray],
    results: Sequence[ShapedArray],
    *,
    layout: OperandLayout,
    **_: Any,
) -> list[Labels]:
    """Labels each axis of the operands and results, to tell XLA how an auto mesh may shard them.

    The mask runs along the rows of a scatter's values, but along the rows of an expand's results.
    """
    types = Operands.from_list(layout, operands)
    batch = tuple(range(types.words.ndim - 1))
    of_values, of_results = (None, WORKING) if expands else (WORKING, None)
    flags = [(*batch, WORKING), *[batch] * (len(types.flags) - 1)] if types.flags else []
    by_result, labels = [], []
    for k, own in enumerate(types.by_result):
        row = [(k, axis) for axis in range(len(batch), own[-1].ndim)] if own else []
        by_result.append([(*batch, of_values, *row), (*batch, *row)][2 - len(own) :])
        labels.append((*batch, of_results, *row) if own else batch)
    whole = (*batch, None)
    return [*Operands(whole, whole, flags, by_result, None).as_list(), *labels]


def _inspect(producers: Sequence[Producer], *, layout: OperandLayout, **_: Any) -> dict[str, Any]:
    operands = Operands.from_list(layout, producers)
    values: list[Any] = [c.values for c in operands.columns if c.values is not None]
    return {
        "values_are_stored": all(x.is_stored for x in values),
        # Only a backward pass has no flags.
        "moves_gathered_cotangents": not operands.flags and any(x.reads_a_gather for x in values),
        "flags_are_stored": all(x.is_best_stored for x in operands.flags[:1]),
        "values_are_reordered": any(memory_order([x]) for x in values),
    }


def _jvp(
    primitive: PlannedPrimitive,
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    layout: OperandLayout,
    **params: Any,
) -> tuple[list[Array], list[Any]]:
    # Pack and count the mask in a separate call, so the backward pass saves only the packed mask.
    of_primals = Operands.from_list(layout, primals).counted_separately(params["options"])
    of_tangents = Operands.from_list(layout, tangents)
    outs = primitive.apply(*of_primals.as_list(), layout=of_primals.layout, **params)

    def move(kept: Sequence[bool]) -> list[Array]:
        own = [list(map(ad.instantiate_zeros, own)) for own in of_tangents.only(kept).by_result]
        operands = dataclasses.replace(of_primals, by_result=own)
        return primitive.apply(*operands.as_list(), layout=operands.layout, **params)

    def zeros(kept: Sequence[bool]) -> list[ad.Zero]:
        return list(map(rules.no_tangent, itertools.compress(outs, kept)))

    return outs, _in_two_groups(of_tangents.reached_by(rules.has_tangent), move, zeros)


def _jet(
    primitive: PlannedPrimitive,
    primals: Sequence[Array],
    series: Series,
    *,
    layout: OperandLayout,
    **params: Any,
) -> tuple[Any, Series]:
    """Moves each Taylor coefficient as the values are moved. Indices and counts are constant."""
    outs = primitive.bind(*primals, layout=layout, **params)
    counted = Operands.from_list(layout, primals).counted_separately(params["options"]).counted
    orders = (Operands.from_list(layout, terms) for terms in zip(*series, strict=True))
    moved = [
        bind_columns(primitive, counted, terms.columns, terms.with_total, terms.mask_axes, **params)
        for terms in orders
    ]
    return outs, [
        terms if jnp.issubdtype(out.dtype, jnp.inexact) else rules.zero_terms(out, series)
        for out, *terms in zip(outs, *moved, strict=True)
    ]


def _batch(
    primitive: PlannedPrimitive,
    arrays: Sequence[Array],
    dims: Sequence[int | None],
    *,
    layout: OperandLayout,
    copied_axes: tuple[int, ...],
    **params: Any,
) -> tuple[list[Array], list[int | None]]:
    operands, axes = Operands.from_list(layout, arrays), Operands.from_list(layout, dims)
    copied_with_batch = tuple(axis + 1 for axis in copied_axes)
    if axes.words is None and axes.ends is None:
        copied_with_batch = (0, *copied_with_batch)
    # Pack an unbatched mask into words first, since words are cheaper to broadcast over the batch.
    if axes.flags and axes.flags[0] is None:
        operands = operands.counted_separately(params["options"], axes)
        mask_axis = 0 if any(axis is not None for axis in axes.flags) else None
        axes = Operands(mask_axis, mask_axis, (), axes.by_result, None)

    def batched(kept: Sequence[bool]) -> list[Array]:
        some, their_axes = operands.only(kept), axes.only(kept)
        indices = Operands.from_list(some.layout, range(len(some.as_list())))
        fills = [own[-1] for own in indices.by_result if own]
        scalars_and_fills = {*indices.flags[1:], *fills}
        together = rules.batch_at(0, some.as_list(), their_axes.as_list(), scalars_and_fills)
        return primitive.bind(
            *together, layout=some.layout, copied_axes=copied_with_batch, **params
        )

    def unbatched(kept: Sequence[bool]) -> list[Array]:
        some = operands.only(kept)
        return primitive.bind(
            *some.as_list(), layout=some.layout, copied_axes=copied_axes, **params
        )

    in_batch = axes.reached_by(lambda axis: axis is not None)
    return _in_two_groups(in_batch, batched, unbatched), [0 if mark else None for mark in in_batch]


def _partial_eval(
    primitive: PlannedPrimitive, trace: Any, *tracers: Any, layout: OperandLayout, **params: Any
) -> list[Any]:
    """Splits off the results with known operands, which linear_transpose needs as constants."""
    operands = Operands.from_list(layout, tracers)

    def process(kept: Sequence[bool]) -> list[Any]:
        some = operands.only(kept)
        return trace.default_process_primitive(
            primitive, some.as_list(), {**params, "layout": some.layout}
        )

    unknown = operands.reached_by(lambda x: not trace.to_jaxpr_tracer(x).pval.is_known())
    return _in_two_groups(unknown, process, process)


def _narrow(used: Sequence[bool], indices: range, params: dict[str, Any]) -> Narrowed:
    kept = Operands.from_list(params["layout"], indices).only(used)
    return Narrowed(kept.as_list(), {"layout": kept.layout})
