"""Collects what `explain` prints."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

_log: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("choices", default=None)


@contextlib.contextmanager
def recording_choices() -> Iterator[list[str]]:
    """Collects one line for each choice made in the block."""
    lines: list[str] = []
    token = _log.set(lines)
    try:
        yield lines
    finally:
        _log.reset(token)


def record(name: str, aval: Any, path: str, reason: str) -> None:
    if (lines := _log.get()) is not None:
        lines.append(f"{name} on {aval.str_short()}: {path}, because {reason}")


def remark(text: str) -> None:
    """Adds to what `explain` says of the latest choice."""
    if lines := _log.get():
        lines[-1] += f"; {text}"
