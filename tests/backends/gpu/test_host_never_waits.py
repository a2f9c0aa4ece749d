"""No call makes a GPU's host wait.

XLA copies the condition of a branch or a loop to the host, and waits for it, unless it has worked
out the loop's trip count. So the compiled programs may have no other loop, and no branch.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from jaxcompact._selfcheck.operations import checks
from tests.support.backends import forcing
from tests.support.emulator import compiler
from tests.support.emulator.program import SM
from tests.support.scan_reference import compose

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("emulate")]

X = np.zeros(3001, np.float32)
OFFSETS = np.int32([0, 7, 3001])


def with_gradient(fn):
    return jax.value_and_grad(lambda x: fn(x).sum())


def exported_for_any_length(fn):
    def call(x):
        spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), x.dtype)
        return jax.export.export(jax.jit(fn), platforms=["cuda"])(spec).call(x)

    return call


def reduce_by(fn):
    return lambda x: jaxcompact.segment_reduce(fn, x, OFFSETS, init=1)


# The self-check calls every public function. These add floats, gradients and rarer forms.
OF_FLOATS = {
    "cumprod": with_gradient(jaxcompact.cumprod),
    "recurrence with resets": with_gradient(
        lambda x: jaxcompact.linear_recurrence(x, x, init=1, resets=x < 0)
    ),
    "segment product": with_gradient(reduce_by(jnp.multiply)),
    "segment maximum": with_gradient(reduce_by(jnp.maximum)),
    "cummax": with_gradient(jaxcompact.cummax),
    "cumlogsumexp": with_gradient(jaxcompact.cumlogsumexp),
    "operator": with_gradient(lambda x: jaxcompact.associative_scan(compose, (x, x))[1]),
    "repeat": with_gradient(lambda x: jaxcompact.repeat(x, np.int32(X), total_repeat_length=9999)),
    "sort": with_gradient(jaxcompact.sort),
    "top_k": lambda x: jaxcompact.top_k(x, 9),
    "many keys": lambda x: jaxcompact.lexsort(jnp.stack([x] * 5), batch_size=2),
    "symbolic cumprod": exported_for_any_length(jaxcompact.cumprod),
}


def calls():
    of_floats = {name: (fn, (X,)) for name, fn in OF_FLOATS.items()}
    return {check.name: (check.run, check.arguments) for check in checks()} | of_floats


def waits_in(fn, *args, compiles_all=False):
    """The operations at which the host would wait. Only control flow needs compiling to tell."""
    with compiler.target(SM) as device:
        lowered = jax.jit(lambda *args: fn(*args)).lower(*compiler.placed_on(device, args))
        if not (compiles_all or re.search(r"stablehlo\.(while|case|if)", lowered.as_text())):
            return []
        lines = lowered.compile().as_text().splitlines()
    found = (re.search(r" (while|conditional)\(", x) for x in lines if "known_trip_count" not in x)
    return [match[1] for match in found if match]


@pytest.mark.parametrize("backend", ["portable", "auto"])
@pytest.mark.parametrize(
    "compiles_all",  # XLA's own rewrites could add a loop too.
    [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.sweep)],
)
def test_no_public_call_waits(backend, compiles_all):
    with forcing(backend):
        waits = {n: waits_in(f, *xs, compiles_all=compiles_all) for n, (f, xs) in calls().items()}
    assert {name: found for name, found in waits.items() if found} == {}


def test_a_computed_trip_count_and_a_branch_are_found():
    halve = lambda _, x: x / 2
    assert waits_in(lambda x: jax.lax.fori_loop(0, x.argmax(), halve, x), X) == ["while"]
    assert waits_in(lambda x: jax.lax.cond(x[0] > 0, jnp.sort, jnp.sin, x), X) == ["conditional"]
    assert waits_in(functools.partial(jax.lax.fori_loop, 0, 99, halve), X) == []
