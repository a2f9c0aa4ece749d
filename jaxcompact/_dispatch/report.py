"""Records the choices that `explain` reports."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxcompact._backends.interface import NextIsBest, Refusal
from jaxcompact._core.lengths import is_symbolic


class Choice(NamedTuple):
    primitive: str
    shape: str  # of the call's largest array
    backend: str
    form: str
    misses: tuple[Refusal, ...]  # why faster paths don't apply


_log: contextvars.ContextVar[list[Choice] | None] = contextvars.ContextVar("choices", default=None)


@contextlib.contextmanager
def recording_choices() -> Iterator[list[Choice]]:
    choices: list[Choice] = []
    token = _log.set(choices)
    try:
        yield choices
    finally:
        _log.reset(token)


def is_recording() -> bool:
    return _log.get() is not None


def record(
    primitive: str, types: Sequence[Any], backend: str, form: str, refusals: Sequence[Refusal]
) -> None:
    if (choices := _log.get()) is not None:
        largest = max(reversed(types), key=lambda aval: 0 if is_symbolic(aval.size) else aval.size)
        misses = dict.fromkeys(r for r in refusals if not isinstance(r, NextIsBest))
        choices.append(Choice(primitive, largest.str_short(), backend, form, tuple(misses)))
