"""Takes over `jnp.nonzero`, and so `flatnonzero`, `argwhere` and `where`.

JAX expands `nonzero` into other primitives before the platform is known. So `nonzero_p` is bound in
its place, and that primitive's lowering rule chooses between JAX's implementation and ours.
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
from jaxcompact._core import jax_compat
from jaxcompact._core.broadcasts import over_batch
from jaxcompact._core.choice import Site, is_recording
from jaxcompact._core.jax_compat import ShapedArray, ad, core, mlir, without_dead_code, xla
from jaxcompact._core.known import is_known
from jaxcompact._core.plans import Call, in_a_plan
from jaxcompact._core.rules import constant_jet, constant_jvp, drop_unused_results, narrow_wanted
from jaxcompact._core.types import index_dtype, is_symbolic, spec_of, under_jit
from jaxcompact._install import limits, takeover
from jaxcompact._install.takeover import JaxCall


class Search(NamedTuple):
    """The static parameters of `nonzero_p`, whose operands are an array and any fills per axis."""

    # JAX's implementation of nonzero, called as `code(array, *fills, **keywords)`.
    code: Callable[..., Sequence[Array]]
    keywords: tuple[tuple[str, Any], ...]  # `code`'s static keywords, which include `size`
    rank: int  # how many trailing axes are searched; any others are batch axes
    x64: bool
    # Fill values that are Python integers. They are kept here and not as operands, so that JAX's
    # own implementation still sees them as literals.
    literal_fills: tuple[int, ...]
    vmaps: tuple[tuple[int | None, ...], ...] = ()  # the `in_axes` of each vmap, innermost first

    def mapped(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return functools.reduce(jax.vmap, self.vmaps, fn)

    def by_jax(self, *operands: Array) -> Sequence[Array]:
        search = lambda *operands: self.code(*operands, *self.literal_fills, **dict(self.keywords))
        with jax.enable_x64(self.x64):
            return self.mapped(search)(*operands)


def standing_in_for(function: Callable[..., Sequence[Array]]) -> Callable[..., Sequence[Array]]:
    """Wraps JAX's implementation of `jnp.nonzero`, so that it binds `nonzero_p` where it can."""
    wrap = _wrap_expansion if jax_compat.NONZERO_IS_A_PRIMITIVE else _wrap_public_function
    return functools.wraps(function)(wrap(function))


def _wrap_expansion(function: Callable[..., Sequence[Array]]) -> Callable[..., Sequence[Array]]:
    """For a JAX with a nonzero primitive: wraps its expansion, whose arguments JAX has checked."""

    def code(a: Array, *fills: Any, **keywords: Any) -> Sequence[Array]:
        typed = (np.asarray(x, keywords["out_dtype"]) if type(x) is int else x for x in fills)
        return function(a, *typed, **keywords)

    def expand(a: Any, *fills: Any, **keywords: Any) -> Sequence[Array]:
        if keywords.keys() != {"size", "axes", "out_dtype"}:
            takeover.warn_of_a_change(JaxSearch.name, f"it takes {sorted(keywords)}")
            return function(a, *fills, **keywords)
        rank = len(keywords["axes"])
        are_last = tuple(keywords["axes"]) == tuple(range(np.ndim(a) - rank, np.ndim(a)))
        if not (are_last and _can_stand_in(a, fills, keywords["size"], rank, may_grow=False)):
            return function(a, *fills, **keywords)
        is_literal = lambda x: not isinstance(x, Array) and np.ndim(x) == 0
        return _bind(code, keywords, rank, a, [int(x) if is_literal(x) else x for x in fills])

    return expand


def _wrap_public_function(
    function: Callable[..., Sequence[Array]],
) -> Callable[..., Sequence[Array]]:
    """For a JAX without a nonzero primitive: wraps `jnp.nonzero`, which still refuses bad calls."""

    def code(a: Array, *fills: Any, size: int) -> Sequence[Array]:
        return function(a, size=size, fill_value=fills or None)

    def nonzero(a: Any, *, size: Any = None, fill_value: Any = None) -> Sequence[Array]:
        if isinstance(a, Array | np.ndarray) and isinstance(size, int | np.integer | None):
            fills = fill_value if isinstance(fill_value, tuple) else (fill_value,) * a.ndim
            fills = () if fill_value is None else fills
            are_scalars = all(getattr(x, "ndim", 0) == 0 for x in fills)
            are_valid = are_scalars and (fill_value is None or len(fills) == a.ndim)
            # A traced call may be larger than it looks (`may_grow`), since vmap hides batch axes.
            is_traced = under_jit() or not is_known(a)
            has_a_size = size is not None or not is_traced
            may_grow = is_traced or not is_known(fills)
            if are_valid and has_a_size and _can_stand_in(a, fills, size, a.ndim, may_grow):
                if size is None:
                    size = (a if a.dtype == jnp.bool_ else jnp.asarray(a) != 0).sum()
                return _bind(code, {"size": int(size)}, a.ndim, a, fills)
        return function(a, size=size, fill_value=fill_value)

    return nonzero


def _can_stand_in(a: Any, fills: Sequence[Any], size: Any, rank: int, may_grow: bool) -> bool:
    if in_a_plan.value or not (takeover.is_installed or is_recording()):
        return False
    if rank == 0 or any(map(is_symbolic, (*a.shape, size))) or not all(map(_is_integer, fills)):
        return False
    if not any(jnp.issubdtype(a.dtype, kind) for kind in (jnp.bool_, jnp.number)):
        return False
    # Leave bfloat16 to JAX. Whether XLA compares a subnormal bfloat16 as 0 depends on how it fuses
    # the comparison, so our result could differ from JAX's.
    if a.dtype == jnp.bfloat16:
        return False
    # Leave small eager calls to JAX. It runs them op by op, mostly from its compilation cache,
    # whereas `nonzero_p` would need a compilation.
    is_explained = is_recording() and under_jit()
    is_worth_it = a.size >= limits.LIMITS.least_elements or may_grow or is_explained
    return is_worth_it and not any(spec_of(jax.typeof(a))[-rank:])


def _is_integer(x: Any) -> bool:
    return isinstance(x, int) or (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.integer))


def _bind(
    code: Any, keywords: dict[str, Any], rank: int, a: Any, fills: Sequence[Any]
) -> Sequence[Array]:
    literals, fills = (tuple(fills), ()) if all(type(x) is int for x in fills) else ((), fills)
    call = Search(code, tuple(keywords.items()), rank, jax.enable_x64.value, literals)
    return tuple(nonzero_p.bind(a, *fills, call=call, wanted=tuple(range(rank))))


class JaxSearch(JaxCall):
    name = "jnp.nonzero"
    platforms = "cpu", "cuda"

    def __init__(self, site: Site, count: int, *, call: Search, wanted: tuple[int, ...]) -> None:
        super().__init__(site, count)
        self._call, self._wanted, self._results = call, wanted, site.types[count:]

    def why_left(self) -> str | None:
        are_integers = all(x.dtype.kind in "iu" for x in self._results)
        return None if are_integers else "fill_value has promoted its indices to floats"

    def main_call(self) -> Call:
        mask: Any = ShapedArray((self.types[0].size,), bool)
        return TileCount(Flags(mask), np.dtype(np.int32))

    def run(self, *operands: Array) -> list[Array]:
        def search_each(a: Array, *fills: Array) -> Any:
            batch = a.shape[: a.ndim - self._call.rank]
            literals = np.array(self._call.literal_fills, np.int64)
            of_each_row = (jnp.broadcast_to(x, batch) for x in fills or literals)
            return over_batch(self._search_one, len(batch))(a, *of_each_row)

        def search(*operands: Array) -> list[Array]:
            found = self._call.mapped(search_each)(*operands)
            pairs = zip(self._wanted, self._results, strict=True)
            return [found[k].astype(y.dtype) for k, y in pairs]

        return without_dead_code(search, *operands)

    def _search_one(self, a: Array, *fills: Array) -> Any:
        if self.site.platforms == ("cuda",):
            # `a` may be a misaligned DLPack view, which our GPU kernels refuse. A cast copies it.
            a = (a if a.dtype == jnp.bool_ else a != 0).astype(np.uint8)
        size, indices = dict(self._call.keywords)["size"], [x.astype(index_dtype()) for x in fills]
        return find_indices(a, indices or None, size, a.shape, "axes", False)[0]


def _wanted_by_jax(*operands: Array, call: Search, wanted: tuple[int, ...]) -> list[Array]:
    return without_dead_code(lambda *xs: [*map(call.by_jax(*xs).__getitem__, wanted)], *operands)


def _abstract_eval(*avals: Any, **params: Any) -> list[Any]:
    """Traces JAX's own nonzero, to get the same result types and raise the same errors."""
    return jax.make_jaxpr(functools.partial(_wanted_by_jax, **params))(*avals).out_avals


def _lower_by_jax(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    # Set `in_a_plan`, so that `install` doesn't take over the cumsums inside JAX's nonzero. An
    # export (no devices) takes nothing over, so don't set the flag for one: the flag is in JAX's
    # cache keys, and would stop those cumsums from sharing cached traces as in stock JAX.
    with in_a_plan(in_a_plan.value or jax_compat.devices_of_lowering(ctx) is not None):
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
jax_compat.register_uncached_lowering(
    nonzero_p, functools.partial(takeover.lower, JaxSearch, _lower_by_jax)
)
jax_compat.register_batching(nonzero_p, _batch)
drop_unused_results(nonzero_p, narrow_wanted)
ad.primitive_jvps[nonzero_p] = functools.partial(constant_jvp, nonzero_p)
jax_compat.register_jet(nonzero_p, functools.partial(constant_jet, nonzero_p))
