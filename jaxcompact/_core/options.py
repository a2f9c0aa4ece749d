"""The settings that steer the choice of backend."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax

from jaxcompact._core.plans import TILE, Backend, Switches

BackendOption = Literal["auto", "pallas", "xla"]
Algorithm = Literal["auto", "scan_scatter", "lookback"]

# The backends, best first. `install_backends` fills this list, to avoid an import cycle.
_installed: list[Backend] = []
ALIGNMENTS: dict[str, int] = {}  # the alignment in bytes that kernels need, by `Device.platform`


class Options(NamedTuple):
    backend: str = "auto"
    algorithm: str = "auto"
    # Whether to use the CPU's vector kernels. None means: use them if they load on a tested system.
    simd: bool | None = None
    insists_on_algorithm: bool = True
    # Only tests and benchmarks set the next two fields. `candidates` replaces the installed
    # backends, say by retuned ones or by none, and `tile` is the number of flags in a tile.
    candidates: tuple[Backend, ...] | None = None
    tile: int = TILE

    def __repr__(self) -> str:
        """A short form, since every printed jaxpr shows the options."""
        return f"Options(backend={self.backend!r}, algorithm={self.algorithm!r}, simd={self.simd})"

    def for_derivatives(self) -> "Options":
        """Lets derivatives fall back: the kernels may accept a scan but refuse its derivative."""
        return self._replace(insists_on_algorithm=False) if self.algorithm == "lookback" else self

    @property
    def backends(self) -> Sequence[Backend]:
        return _installed if self.candidates is None else self.candidates

    @property
    def switches(self) -> Switches:
        return Switches(self.backend, self.simd)

    def allow(self, backend: Backend) -> bool:
        return backend.is_enabled(self.switches) and self.algorithm in backend.algorithms


def _simd_from_environment() -> bool | None:
    setting = os.environ.get("JAXCOMPACT_SIMD", "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"JAXCOMPACT_SIMD must be 1 (on) or 0 (off), got {setting!r}")
    return setting == "1" if setting else None


# The options in force. A primitive takes them as a parameter when it is traced, since it may be
# lowered after the user's `with options(...)` block has ended.
current_options = jax.make_user_context(Options(simd=_simd_from_environment()))


def install_backends(backends: Sequence[Backend]) -> None:
    """Sets the backends, in order of preference: the first that has a plan serves a call."""
    _installed[:] = backends
    for backend in backends:
        ALIGNMENTS.update(backend.alignments)
        if current_options.value.simd:
            # Don't raise if the "simd" extra is missing, since a program on a GPU doesn't need it.
            backend.demand(must_load=False)


class _Default(str):
    """A default that prints as its text, but can be told from an explicit argument by identity."""


_NOT_GIVEN: Any = _Default("auto")


def options(
    backend: BackendOption = _NOT_GIVEN,
    algorithm: Algorithm = _NOT_GIVEN,
    *,
    simd: bool | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Context manager that forces a backend or an algorithm, or switches the CPU's vector kernels.

    The choice holds for calls traced in this thread and is part of the jit cache key. A call
    that can't honour it raises a ValueError that says why. With only `simd` given, the backend
    and the algorithm stay as they are. In any other call, each of them is "auto" unless given.

    Args:
        backend: "auto" picks the fastest path that works, "pallas" insists on the kernels
            and "xla" rules them out.
        algorithm: "scan_scatter" counts, scans and scatters. "lookback" takes a single pass,
            on NVIDIA GPUs only. "auto" picks between them, and saves launches on short rows.
        simd: False turns the vector kernels off, and None leaves them as they are. True demands
            them, and raises an ImportError if they can't load. They start on where the extra
            "simd" is installed on x86-64 Linux, or as `JAXCOMPACT_SIMD` (1 or 0) says when
            jaxcompact is imported. Only backend="auto" uses them.

    Example:
        >>> with jaxcompact.options(backend="xla"):
        ...     print(jaxcompact.findall(jnp.array([False, True, True])))
        [1 2]
    """
    given = ("backend", backend, BackendOption), ("algorithm", algorithm, Algorithm)
    for name, value, kind in given:
        if value not in get_args(kind):
            raise ValueError(f"options: {name} must be one of {get_args(kind)}, got {value!r}")
    if simd is not None and not isinstance(simd, bool):
        raise ValueError(f"options: simd must be one of (True, False, None), got {simd!r}")
    if simd:
        for each in _installed:
            each.demand(must_load=True)
    return _using(backend, algorithm, simd)


@contextlib.contextmanager
def _using(backend: str, algorithm: str, simd: bool | None) -> Iterator[None]:
    outer = current_options.value
    has_only_simd = backend is _NOT_GIVEN and algorithm is _NOT_GIVEN and simd is not None
    chosen = outer if has_only_simd else Options(backend, algorithm)
    with current_options(chosen._replace(simd=outer.simd if simd is None else simd)):
        yield
