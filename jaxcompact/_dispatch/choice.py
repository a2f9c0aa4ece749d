"""Chooses the plan for one call of a primitive, while JAX lowers it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxcompact._backends.calls import Call
from jaxcompact._backends.interface import Backend, Hazard, Plan, Refusal
from jaxcompact._core.jax_compat import devices_of_lowering, mlir
from jaxcompact._core.lengths import is_symbolic
from jaxcompact._core.types import mesh_of
from jaxcompact._dispatch.backends import FALLBACK
from jaxcompact._dispatch.options import Options
from jaxcompact._dispatch.report import is_recording, record


class Site(NamedTuple):
    """Where a call will run."""

    platforms: tuple[str, ...]
    devices: Sequence[Any] | None  # None if they are unknown
    types: Sequence[Any]  # the types of the whole operands, and then of the results
    partitioned: bool = False  # by XLA, over an auto mesh

    @classmethod
    def of(cls, ctx: mlir.LoweringRuleContext) -> "Site":
        module, mesh = ctx.module_context, mesh_of(ctx.avals_in)
        if mesh.manual_axes or mesh.explicit_axes:
            partitioned = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
        else:
            partitioned = getattr(module.axis_context, "num_devices", 1) > 1
        platforms = tuple(ctx.platforms or module.platforms)
        return cls(
            platforms, devices_of_lowering(ctx), [*ctx.avals_in, *ctx.avals_out], partitioned
        )


def choose_plan(
    name: str, call: Call, site: Site, options: Options, decomposition: Plan[Any] | None = None
) -> Plan[Any]:
    """The first plan that a tuned backend has for the primitive `name`, or else the portable one.

    A `decomposition` into other primitives replaces the portable plan. Those primitives choose
    their own backends, check the options, and appear in `explain` in its place.
    """
    refusals: list[Refusal] = []
    if not any(0 in aval.shape for aval in site.types):  # An empty array leaves nothing to tune.
        refusals = _check_site(site, options)
        backends = [] if refusals else _backends_for(site, options)
        refusals += _why_others_are_off(call, site, options) if backends else []
        for backend in backends:
            answer = backend.plan_on(site.devices, call, options.switches)
            if isinstance(answer, Plan):
                record(name, site.types, backend.name, answer.form, [*refusals, *answer.misses])
                return answer
            refusals.append(answer)
        if decomposition is None:
            check_fallback_is_allowed(options, refusals[-1])
    if decomposition:
        return decomposition
    plan = FALLBACK.plan(call)
    assert isinstance(plan, Plan)
    record(name, site.types, FALLBACK.name, plan.form, refusals)
    return plan


def note_tree(name: str, x: Array, refusal: Refusal) -> None:
    """Tells `explain`, while tracing, that lax's tree replaces the primitive `name`."""
    record(name, [jax.typeof(x)], FALLBACK.name, "tree", [refusal])


def _backends_for(site: Site, options: Options) -> list[Backend]:
    return [b for b in options.candidates if options.allow(b) and b.platform in site.platforms]


def _why_others_are_off(call: Call, site: Site, options: Options) -> list[Refusal]:
    """A backend that is off is asked only for `explain`, so that off costs and risks nothing."""
    here = [b for b in options.candidates if b.platform in site.platforms and is_recording()]
    answers = (b.why_off(call, options.switches) for b in here if not options.allow(b))
    return list(filter(None, answers))


def _check_site(site: Site, options: Options) -> list[Refusal]:
    """Why no tuned backend can serve this site. They need static shapes and one device's arrays."""
    if any(is_symbolic(length) for aval in site.types for length in aval.shape):
        return [Refusal("a shape is symbolic", "Export the function with static shapes.")]
    if len(site.platforms) > 1:
        return [Refusal("the program is lowered for several platforms", "Export it for each.")]
    if site.partitioned:
        advice = "Use jax.shard_map, or an explicit mesh."
        return [Refusal("XLA can't partition loops or kernels over an auto mesh", advice)]
    if _backends_for(site, options):
        return []
    if options.backend == "xla" or not options.candidates:
        return [Refusal("the options rule out the kernels", "Use backend='auto'.")]
    wanted = " or ".join(dict.fromkeys(b.hardware for b in options.candidates if options.allow(b)))
    return [Refusal(f"the tuned backends need {wanted}, and the platform is {site.platforms[0]}")]


def check_fallback_is_allowed(options: Options, refusal: Refusal) -> None:
    reason = f"{refusal.reason}. {refusal.advice}".rstrip(". ")
    if isinstance(refusal, Hazard):
        return
    if options.backend == "pallas":
        raise _not_honoured("backend", options.backend, reason)
    if options.insists_on_algorithm and options.algorithm not in FALLBACK.algorithms:
        reason = f"only the GPU kernels have it ({reason})"
        raise _not_honoured("algorithm", options.algorithm, reason)


def _not_honoured(option: str, value: str, reason: str) -> ValueError:
    return ValueError(
        f"options({option}={value!r}) can't be honoured: {reason}. Use {option}='auto'."
    )
