"""Replaces JAX's lowering rules by ours, for as long as `install` or `explain` needs them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

from jaxcompact._core.jax_compat import wrap_lowering, wrap_nonzero
from jaxcompact._install import takeover
from jaxcompact._install.scans import SCANS, JaxScan
from jaxcompact._install.searches import JaxSearch, standing_in_for
from jaxcompact._install.selections import JaxApproxTopK, JaxTopK
from jaxcompact._install.sorts import JaxSort

Undo = Callable[[], None]

lock = threading.RLock()
_holders = 0
_undoing = contextlib.ExitStack()


def _lowering_by(name: str, describe: Callable[..., takeover.JaxCall]) -> Callable[[], Undo]:
    return functools.partial(wrap_lowering, name, functools.partial(takeover.lower, describe))


_HOOKS: dict[str, Callable[[], Undo]] = {
    JaxSort.name: _lowering_by("sort", JaxSort),
    JaxTopK.name: _lowering_by("top_k", JaxTopK),
    JaxApproxTopK.name: _lowering_by("approx_top_k", JaxApproxTopK),
    JaxSearch.name: functools.partial(wrap_nonzero, standing_in_for),
    **{f"lax.{s.value}": _lowering_by(s.value, functools.partial(JaxScan, s)) for s in SCANS},
}


def hold() -> None:
    global _holders
    with lock:
        _holders += 1
        if _holders > 1:
            return
        for name, hook in _HOOKS.items():
            try:
                _undoing.callback(hook())
            except (AttributeError, ImportError, TypeError) as error:
                takeover.warn_of_a_change(name, f"{type(error).__name__}: {error}")


def release() -> None:
    global _holders
    with lock:
        _holders -= 1
        if _holders == 0:
            _undoing.close()


@contextlib.contextmanager
def held() -> Iterator[None]:
    hold()
    try:
        yield
    finally:
        release()
