"""A call of each default path, and the programs around them that XLA treats in its own way."""

import functools

from benchmarks.harness.peers import describe_machine, on_gpu
from devtools.device_checks import gradients, in_loops, on_slices, roundings
from jaxcompact._explain import choices_of
from jaxcompact._selfcheck.operations import checks

_LEFT_TO_XLA = {"sort", "argsort", "sort_by", "lexsort", "top_k"}


def failure(name, error):
    text = " ".join(str(error).split())
    return {"check": name, "passed": False, "detail": f"{type(error).__name__}: {text[:300]}"}


def jobs(_):
    named = {"machine": lambda: [describe_machine([])]}
    for check in [
        *checks(),
        *on_slices(),
        *in_loops(),
        *gradients(),
        *(roundings() if on_gpu() else ()),
    ]:
        name = f"{check.name}, {'x'.join(map(str, check.arguments[0].shape))}"
        named[name] = functools.partial(run_check, name, check)
    return named


def run_check(name, check):
    problem = check.problem()
    detail = problem or _paths(check)
    # A pass on the portable path would say nothing about the kernels.
    has_kernels = on_gpu() and check.name not in _LEFT_TO_XLA
    passed = problem is None and ("gpu" in detail or not has_kernels)
    return [{"check": name, "passed": passed, "detail": detail}]


def _paths(check):
    return ", ".join(sorted({choice.backend for choice in choices_of(check.run, *check.arguments)}))
