"""Takes over `jnp.nonzero`, and so `flatnonzero`, `argwhere` and `where`.

JAX turns it into other primitives before the platform is known. So a primitive of our own stands in
for it, whose rule then lowers either JAX's own code or ours.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._compaction.indices import find_indices
from jaxcompact._compaction.tile_count import Flags, TileCount
from jaxcompact._core.broadcasts import over_batch
from jaxcompact._core.choice import Site, is_recording
from jaxcompact._core.jax_compat import (
    NONZERO_IS_A_PRIMITIVE,
    ShapedArray,
    ad,
    core,
    devices_of_lowering,
    mlir,
    register_batching,
    register_jet,
    register_uncached_lowering,
    without_dead_code,
    xla,
)
from jaxcompact._core.known import is_known
from jaxcompact._core.plans import Call, in_a_plan
from jaxcompact._core.rules import constant_jet, constant_jvp, drop_unused_results, narrow_wanted
from jaxcompact._core.types import index_dtype, is_symbolic, spec_of, under_jit
from jaxcompact._install import limits, takeover
from jaxcompact._install.takeover import JaxCall


class Search(NamedTuple):
    """The static part of a call. Its operands are an array, and no fill or one for each axis."""

    function: Callable[..., Sequence[Array]]  # JAX's own
    keywords: tuple[tuple[str, Any], ...]  # for `function`, with the size among them
    rank: int  # The search is along so many last axes. Any others are a batch.
    x64: bool
    literal_fills: tuple[int, ...]  # in place of operands, so that JAX's code has them as literals
    vmaps: tuple[tuple[int | None, ...], ...] = ()  # the `in_axes` of each vmap, innermost first

    def mapped(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return functools.reduce(jax.vmap, self.vmaps, fn)

    def by_jax(self, *operands: Array) -> Sequence[Array]:
        keywords = dict(self.keywords)

        def search(a: Array, *fills: Array) -> Sequence[Array]:
            if NONZERO_IS_A_PRIMITIVE:
                literals = (np.asarray(x, keywords["out_dtype"]) for x in self.literal_fills)
                return self.function(a, *fills, *literals, **keywords)
            return self.function(a, fill_value=fills or self.literal_fills or None, **keywords)

        with jax.enable_x64(self.x64):
            return self.mapped(search)(*operands)


def standing_in_for(function: Callable[..., Sequence[Array]]) -> Callable[..., Sequence[Array]]:
    """Wraps the function in JAX that has the code of `jnp.nonzero`."""

    def expand(a: Any, *fills: Any, **keywords: Any) -> Sequence[Array]:
        """JAX's primitive calls this, with all of its arguments checked."""
        axes, usual = keywords.get("axes", ()), lambda: function(a, *fills, **keywords)
        if keywords.keys() != {"size", "axes", "out_dtype"}:
            takeover.warn_of_a_change(JaxSearch.name, f"it takes {sorted(keywords)}")
            return usual()
        are_last = tuple(axes) == tuple(range(np.ndim(a) - len(axes), np.ndim(a)))
        return _search(function, keywords, len(axes), a, fills) if are_last else usual()

    def nonzero(a: Any, *, size: Any = None, fill_value: Any = None) -> Sequence[Array]:
        """This is the public function of an older JAX. Bad arguments are left for it to refuse."""
        fills = () if fill_value is None else fill_value
        if isinstance(a, Array | np.ndarray) and a.dtype.kind in "biufV" and a.ndim:
            fills = fills if isinstance(fills, tuple) else (fills,) * a.ndim
            if size is None and is_known(a) and not under_jit() and _is_large(a):
                size = int(jax.device_get(jnp.count_nonzero(a)))
            if isinstance(size, int | np.integer) and (fill_value is None or len(fills) == a.ndim):
                return _search(function, {"size": int(size)}, a.ndim, a, fills)
        return function(a, size=size, fill_value=fill_value)

    return functools.wraps(function)(expand if NONZERO_IS_A_PRIMITIVE else nonzero)


def _is_large(a: Array | np.ndarray) -> bool:
    return a.size >= limits.LIMITS.least_elements


def _is_literal(fill: Any) -> bool:
    """JAX's primitive has cast its fills. An older JAX's result takes the dtype of a NumPy fill."""
    if NONZERO_IS_A_PRIMITIVE:
        return _is_integer(fill) and not isinstance(fill, Array) and np.ndim(fill) == 0
    return type(fill) is int


def _is_integer(x: Any) -> bool:
    return isinstance(x, int) or (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.integer))


def _search(
    function: Any, keywords: dict[str, Any], rank: int, a: Any, fills: Sequence[Any]
) -> Sequence[Array]:
    are_literal = all(map(_is_literal, fills))
    literals, fills = (tuple(map(int, fills)), ()) if are_literal else ((), fills)
    call = Search(function, tuple(keywords.items()), rank, jax.enable_x64.value, literals)
    is_wanted = (takeover.is_installed or is_recording()) and not in_a_plan.value
    is_static = not any(map(is_symbolic, (*np.shape(a), keywords["size"])))
    if not (is_wanted and rank and is_static and all(map(_is_integer, fills))):
        return call.by_jax(a, *fills)
    # An older JAX traces one member of a vmap, whose batch may still make the call a large one.
    may_grow = not NONZERO_IS_A_PRIMITIVE and (under_jit() or not is_known((a, fills)))
    is_left = not (_is_large(a) or may_grow or (is_recording() and under_jit()))
    if is_left or any(spec_of(jax.typeof(a))[-rank:]):
        return call.by_jax(a, *fills)
    return tuple(nonzero_p.bind(a, *fills, call=call, wanted=tuple(range(rank))))


class JaxSearch(JaxCall):
    name = "jnp.nonzero"
    platforms = "cpu", "cuda"

    def __init__(self, site: Site, count: int, *, call: Search, wanted: tuple[int, ...]) -> None:
        super().__init__(site, count)
        self._call, self._wanted, self._results = call, wanted, site.types[count:]

    def why_left(self) -> str | None:
        are_integers = all(x.dtype.kind in "iu" for x in self._results)
        return None if are_integers else "its fill has made its indices floats"

    def main_call(self) -> Call:
        mask: Any = ShapedArray((self.types[0].size,), bool)
        return TileCount(Flags(mask), np.dtype(np.int32))

    def run(self, *operands: Array) -> list[Array]:
        def search_each(a: Array, *fills: Array) -> Any:
            batch = a.shape[: a.ndim - self._call.rank]
            of_each_row = (jnp.broadcast_to(x, batch) for x in fills or self._call.literal_fills)
            return over_batch(self._search_one, len(batch))(a, *of_each_row)

        def search(*operands: Array) -> list[Array]:
            found = self._call.mapped(search_each)(*operands)
            return [
                found[k].astype(y.dtype) for k, y in zip(self._wanted, self._results, strict=True)
            ]

        return without_dead_code(search, *operands)

    def _search_one(self, a: Array, *fills: Array) -> Any:
        if self.site.platforms == ("cuda",):
            # JAX accepts an array at an address that the kernels refuse, so they read a new one.
            a = a.astype(bool).astype(np.uint8)
        size, fills = (
            dict(self._call.keywords)["size"],
            tuple(x.astype(index_dtype()) for x in fills),
        )
        return find_indices(a, fills or None, size, a.shape, "axes", False)[0]


def _wanted_by_jax(*operands: Array, call: Search, wanted: tuple[int, ...]) -> list[Array]:
    return without_dead_code(lambda *xs: [*map(call.by_jax(*xs).__getitem__, wanted)], *operands)


def _abstract_eval(*avals: Any, **params: Any) -> list[Any]:
    """Tracing JAX's own code gives its types, and raises its errors."""
    return jax.make_jaxpr(functools.partial(_wanted_by_jax, **params))(*avals).out_avals


def _lower_by_jax(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    # The scans in JAX's code are left with it. In an export they are anyway, and without this
    # setting they share their traces with the program's others, as they do in stock JAX.
    with in_a_plan(in_a_plan.value or devices_of_lowering(ctx) is not None):
        return mlir.lower_fun(_wanted_by_jax)(ctx, *operands, **params)


def _batch(
    operands: Sequence[Array], dims: Sequence[int | None], call: Search, **params: Any
) -> Any:
    mapped = call._replace(vmaps=(*call.vmaps, tuple(dims)))
    results = nonzero_p.bind(*operands, call=mapped, **params)
    return results, [0] * len(results)


nonzero_p = core.Primitive("jaxcompact_jax_nonzero")
nonzero_p.multiple_results = True
nonzero_p.def_impl(functools.partial(xla.apply_primitive, nonzero_p))
nonzero_p.def_abstract_eval(_abstract_eval)
register_uncached_lowering(nonzero_p, functools.partial(takeover.lower, JaxSearch, _lower_by_jax))
register_batching(nonzero_p, _batch)
drop_unused_results(nonzero_p, narrow_wanted)
ad.primitive_jvps[nonzero_p] = functools.partial(constant_jvp, nonzero_p)
register_jet(nonzero_p, functools.partial(constant_jet, nonzero_p))
