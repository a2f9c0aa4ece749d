"""Chooses the plan for one call of a primitive while JAX lowers it, and tells `explain`."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxcompact._core.jax_compat import devices_of_lowering, mlir
from jaxcompact._core.options import Options
from jaxcompact._core.plans import Backend, Call, Decomposition, Hazard, NextIsBest, Plan, Refusal
from jaxcompact._core.types import is_symbolic

_PORTABLE = "portable"  # what `explain` prints in place of a backend


class Site(NamedTuple):
    """The platforms, devices and array types for which a call is being lowered."""

    platforms: tuple[str, ...]
    devices: Sequence[Any] | None  # None for an export, whose devices are unknown
    types: Sequence[Any]  # the operands' types and then the results', before any sharding
    obstacle: Refusal | None = None  # why no kernel can run on the call's auto mesh, or None

    @classmethod
    def of(cls, ctx: mlir.LoweringRuleContext) -> "Site":
        platforms = tuple(ctx.platforms or ctx.module_context.platforms)
        return cls(platforms, devices_of_lowering(ctx), [*ctx.avals_in, *ctx.avals_out])


class Found(NamedTuple):
    plan: Plan[Any]
    backend: str
    refusals: list[Refusal]  # why each backend that was asked earlier had no plan


def choose_plan(name: str, call: Call, site: Site, options: Options) -> Plan[Any]:
    """Finds the plan for the primitive `name`, and tells `explain`."""
    plan, backend, refusals = find_plan(call, site, options)
    if not isinstance(plan, Decomposition):
        record(name, site.types, backend, plan.form, [*refusals, *plan.misses])
    return plan


def find_plan(call: Call, site: Site, options: Options) -> Found:
    """The first plan that a backend has, or else the portable one, if the options allow that."""
    refusals = [] if is_empty(site) else ask_backends(call, site, options)
    if isinstance(refusals, Found):
        return refusals
    plan = call.portable_plan()
    if refusals and not isinstance(plan, Decomposition):
        check_fallback_is_allowed(options, refusals[-1])
    return Found(plan, _PORTABLE, refusals)


def ask_backends(call: Call, site: Site, options: Options) -> Found | list[Refusal]:
    """The first plan that a tuned backend has, or else the reasons why none has one."""
    if refusals := _check_site(site, options):
        return refusals
    refusals = _why_others_are_off(call, site, options)
    for backend in _backends_for(site, options):
        answer = backend.plan_on(site.devices, call, options.switches)
        if isinstance(answer, Plan):
            return Found(answer, backend.name, refusals)
        refusals.append(answer)
    return refusals


def is_empty(site: Site) -> bool:
    """Whether an operand or a result has no elements. Such a call needs no tuned backend."""
    return any(0 in aval.shape for aval in site.types)


def ready_backends(site: Site, options: Options) -> list[str]:
    """Loads the backends now, for a plan that is chosen later. Returns the usable ones' names."""
    if is_empty(site) or site.devices is None or _check_site(site, options):
        return []
    backends = _backends_for(site, options)
    return [b.name for b in backends if not b.get_ready(site.devices, options.switches)]


def note_tree(name: str, x: Array, refusal: Refusal) -> None:
    """Tells `explain`, while tracing, that `lax.associative_scan` runs in place of `name`."""
    record(name, [jax.typeof(x)], _PORTABLE, "tree", [refusal])


def _backends_for(site: Site, options: Options) -> list[Backend]:
    return [b for b in options.backends if b.platform in site.platforms and options.allow(b)]


def _why_others_are_off(call: Call, site: Site, options: Options) -> list[Refusal]:
    """Hints on enabling backends. Only `explain` asks, so normal calls never run disabled code."""
    here = [b for b in options.backends if b.platform in site.platforms and is_recording()]
    answers = (b.why_off(call, options.switches) for b in here if not options.allow(b))
    return list(filter(None, answers))


def _check_site(site: Site, options: Options) -> list[Refusal]:
    """Why no tuned backend can serve this site. They need static shapes and one device's arrays."""
    if any(is_symbolic(length) for aval in site.types for length in aval.shape):
        return [Refusal("a shape is symbolic", "Export the function with static shapes.")]
    if len(site.platforms) > 1:
        return [Refusal("the program is lowered for several platforms", "Export it for each.")]
    if site.obstacle:
        return [site.obstacle]
    if _backends_for(site, options):
        return []
    if options.backend == "xla" or not options.backends:
        return [Refusal("the options rule out the kernels", "Use backend='auto'.")]
    wanted = " or ".join(dict.fromkeys(b.hardware for b in options.backends if options.allow(b)))
    return [Refusal(f"the tuned backends need {wanted}, and the platform is {site.platforms[0]}")]


def check_fallback_is_allowed(options: Options, refusal: Refusal) -> None:
    if isinstance(refusal, Hazard):
        return
    option, reason = "backend", f"{refusal.reason}. {refusal.advice}".rstrip(". ")
    if options.backend != "pallas":
        if not options.insists_on_algorithm or options.algorithm in Backend.algorithms:
            return
        option, reason = "algorithm", f"only the GPU kernels have it ({reason})"
    setting = f"{option}={getattr(options, option)!r}"
    raise ValueError(f"options({setting}) can't be honoured: {reason}. Use {option}='auto'.")


class Choice(NamedTuple):
    primitive: str
    shape: str  # the dtype and shape of the call's largest array
    backend: str
    form: str
    misses: tuple[Refusal, ...]  # why faster paths don't apply


_log: contextvars.ContextVar[list[Choice]] = contextvars.ContextVar("choices")
_log_of_the_process: list[Choice] | None = None


@contextlib.contextmanager
def recording_choices() -> Iterator[list[Choice]]:
    choices: list[Choice] = []
    token = _log.set(choices)
    try:
        yield choices
    finally:
        _log.reset(token)


def record_everything() -> list[Choice]:
    """Returns a list that collects all later choices in any thread, except under `explain`."""
    global _log_of_the_process
    _log_of_the_process = []
    return _log_of_the_process


def is_recording() -> bool:
    return _log.get(_log_of_the_process) is not None


def record(
    primitive: str, types: Sequence[Any], backend: str, form: str, refusals: Sequence[Refusal]
) -> None:
    if (choices := _log.get(_log_of_the_process)) is not None:
        largest = max(reversed(types), key=lambda aval: 0 if is_symbolic(aval.size) else aval.size)
        misses = dict.fromkeys(r for r in refusals if not isinstance(r, NextIsBest))
        choices.append(Choice(primitive, largest.str_short(), backend, form, tuple(misses)))
