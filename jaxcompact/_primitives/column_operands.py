"""The operands of a primitive that moves several columns by one mask.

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

from jaxcompact._backends.masks import Column, Counted, Flags
from jaxcompact._core.types import x64_if_needed
from jaxcompact._dispatch.options import Options
from jaxcompact._operators.program import Program
from jaxcompact._primitives.tile_count import count_separately


class ResultKind(enum.IntEnum):
    """Each value is the number of operands that such a result has to itself."""

    TOTAL = 0
    INDICES = 1  # a fill
    VALUES = 2  # the values, and their fill


class OperandLayout(NamedTuple):
    kinds: tuple[ResultKind, ...]
    test: Program | None  # the predicate that computes the flags, if there is one


@dataclasses.dataclass(frozen=True)
class Operands:
    words: Any
    ends: Any
    flags: Sequence[Any]  # the tested array and its scalars, or nothing
    by_result: Sequence[Sequence[Any]]  # each result's own operands; see `ResultKind`
    test: Program | None

    @classmethod
    def from_list(cls, layout: OperandLayout, entries: Sequence[Any]) -> "Operands":
        words, ends, *rest = entries
        remaining = iter(rest)
        flags = list(itertools.islice(remaining, len(rest) - sum(layout.kinds)))
        by_result = [list(itertools.islice(remaining, kind)) for kind in layout.kinds]
        return cls(words, ends, flags, by_result, layout.test)

    def as_list(self) -> list[Any]:
        return [self.words, self.ends, *self.flags, *itertools.chain(*self.by_result)]

    @property
    def layout(self) -> OperandLayout:
        return OperandLayout(tuple(ResultKind(len(own)) for own in self.by_result), self.test)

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
        return dataclasses.replace(self, by_result=list(itertools.compress(self.by_result, kept)))

    def counted_separately(self, options: Options, axes: "Operands | None" = None) -> "Operands":
        """Replaces the flags by a separate count of them. Under vmap, `axes` has the batch axes."""
        if not self.flags:
            return self
        count = functools.partial(count_separately, options=options)
        if axes and any(axis is not None for axis in axes.flags):
            count = jax.vmap(count, (axes.counted.flags,))
        with x64_if_needed(self.ends.dtype):
            words, ends, _ = count(self.counted.flags)  # type: ignore[arg-type]
        return Operands(words, ends.astype(self.ends.dtype), (), self.by_result, None)

    def reached_by(self, is_marked: Callable[[Any], bool]) -> list[bool]:
        """For each result, whether it depends on a marked entry. The words stand for the flags."""
        by_the_mask = is_marked(self.words) or is_marked(self.ends)
        return [by_the_mask or any(map(is_marked, own)) for own in self.by_result]
