"""Lowers a call of a JAX primitive by jaxcompact where that is faster, else by JAX's own rule."""

import abc
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._core.auto_mesh.devices import AutoDevices
from jaxcompact._core.choice import Found, Site, ask_backends, is_empty, is_recording, record
from jaxcompact._core.jax_compat import mlir, under_compile_time_eval
from jaxcompact._core.options import Options, current_options
from jaxcompact._core.plans import Call, in_a_plan
from jaxcompact._core.primitive import lower_on_shards
from jaxcompact._core.types import (
    is_reduced_or_unreduced,
    is_symbolic,
    spec_of,
    type_of_shard,
    view,
)
from jaxcompact._install import limits
from jaxcompact._sorting.single_keys import is_plain

is_installed = False

_WAITING = "waiting for install()"
# `install` leaves calls with more elements to JAX. A sort of booleans compacts a mask of twice the
# array's length, and int32 must be able to index that mask.
_MOST_ELEMENTS = (1 << 30) - 1


class JaxCall(abc.ABC):
    """One call of a JAX primitive. A subclass's constructor takes the primitive's parameters."""

    name: str  # the JAX function's name, as `explain` prints it
    axes: Sequence[int] = ()  # the first operand's axes that must not be sharded
    platforms: ClassVar[tuple[str, ...]] = ("cpu",)  # the platforms on which `install` applies

    def __init__(self, site: Site, count: int) -> None:
        """The site's first `count` types are those of the operands."""
        self.site, self._count = site, count

    @functools.cached_property
    def types(self) -> list[Any]:
        """The operands' types, with the shapes of one device's shard."""
        return list(map(type_of_shard, self.site.types[: self._count]))

    @abc.abstractmethod
    def why_left(self) -> str | None:
        """A reason to leave the call to JAX, such as equal speed or different bits, or None."""

    @abc.abstractmethod
    def main_call(self) -> Call:
        """The jaxcompact call that does most of the work. A tuned backend must accept it."""

    @abc.abstractmethod
    def run(self, *shards: Array) -> list[Array]: ...


def lower(
    describe: Callable[..., JaxCall],
    by_jax: Callable[..., Any],
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    **params: Any,
) -> Any:
    """A lowering rule, given the constructor of a `JaxCall` and JAX's own rule."""
    if in_a_plan.value or not (is_installed or is_recording()):
        return by_jax(ctx, *operands, **params)
    site, options = Site.of(ctx), current_options.value
    try:
        call = describe(site, len(operands), **params)
    except TypeError as error:  # A later JAX has given the primitive other parameters.
        warn_of_a_change(str(ctx.primitive), str(error))
        return by_jax(ctx, *operands, **params)
    reason = _why_site_is_left(call, ctx, site) or call.why_left()
    reason = reason or _why_no_backend(call, site, options)
    if reason or not is_installed:
        record(call.name, site.types, "jax", f"left, as {reason}" if reason else _WAITING, [])
        return by_jax(ctx, *operands, **params)
    record(call.name, site.types, "jaxcompact", "taken over", [])
    # Relax options that force a backend or algorithm, since a valid JAX call must never raise.
    backend = "auto" if options.backend == "pallas" else options.backend
    lenient = options._replace(backend=backend, insists_on_algorithm=False)
    return lower_on_shards(call.run, lenient, ctx, *operands)


def _why_site_is_left(call: JaxCall, ctx: mlir.LoweringRuleContext, site: Site) -> str | None:
    if site.devices is None or len(site.platforms) > 1:
        return "it is in an export"
    if site.platforms[0] not in call.platforms:
        return f"it is not taken over on {site.platforms[0]}"
    if is_empty(site):
        return "it has an empty array"
    if under_compile_time_eval():
        return "it is under jax.ensure_compile_time_eval"
    if AutoDevices.of(ctx).number > 1:
        return "taking it over could change how XLA shards the program on an auto mesh"
    if any(is_symbolic(aval.size) or aval.size > _MOST_ELEMENTS for aval in site.types):
        return f"it may have over {_MOST_ELEMENTS:,} elements"
    if any(map(is_reduced_or_unreduced, site.types)):
        return "it has an array whose sharding is reduced or unreduced"
    if any(spec_of(site.types[0])[axis] for axis in call.axes):
        return "its axis is sharded"
    if any(aval.memory_space != jax.memory.Space.Device for aval in site.types):
        return "it has an array in the host's memory"
    if call.types[0].size < limits.LIMITS.least_elements:
        return f"it has under {limits.LIMITS.least_elements:,} elements"
    unusual = (aval.dtype for aval in site.types if not is_plain(aval.dtype))
    return next((f"it has an array of {dtype}" for dtype in unusual), None)


def _why_no_backend(call: JaxCall, site: Site, options: Options) -> str | None:
    found = ask_backends(call.main_call(), site, options)
    return None if isinstance(found, Found) else found[-1].reason


def with_xlas_nans(x: Array) -> Array:
    """XLA:CPU moves bfloat16 by way of float32, after which a NaN has only its sign left."""
    if x.dtype != jnp.bfloat16:
        return x
    bits, sign = view(x, np.uint16), np.uint16(0x8000)
    infinity, nan = np.array([np.inf, np.nan], x.dtype).view(np.uint16)
    return view(jnp.where((bits & ~sign) > infinity, bits & sign | nan, bits), x.dtype)


@functools.cache
def warn_of_a_change(name: str, cause: str) -> None:
    message = (
        f"jaxcompact: install() leaves {name} alone, since JAX {jax.__version__} has changed what "
        f"it needs ({cause}). A newer jaxcompact may take it over again."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=1)
