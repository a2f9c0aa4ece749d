"""Where XLA's rules may have changed, the backend asks XLA whether its loops are native."""

import functools
import re
import warnings

import jax
import numpy as np
import pytest

import jaxcompact
from devtools.processes import python
from jaxcompact._backends.cpu import native
from jaxcompact._core import jax_compat
from tests.support.cpu_executables import compile_on_cpu, has_loop
from tests.support.reference import assert_same, flat_indices, random_mask

pytestmark = pytest.mark.cpu
MASK = random_mask(20_011, 0.4)
find = functools.partial(jaxcompact.flatnonzero, size=9000)


def every_kind_of_loop(mask):
    numbers = mask.astype(np.int32)
    grouped = jaxcompact.group_by(numbers, num_groups=3)
    repeated = jaxcompact.repeat(numbers, numbers, total_repeat_length=9000)
    return find(mask), jaxcompact.cumsum(numbers), grouped, repeated


def program():
    jax.clear_caches()
    return jax.jit(every_kind_of_loop).trace(MASK).lower(lowering_platforms=("cpu",)).as_text()


def test_a_later_version_alone_changes_no_program(request):
    tested = program()
    request.getfixturevalue("untested_jax")
    assert program() == tested and "while" in tested


def test_a_tested_jax_asks_nothing(untested_jax, monkeypatch):
    monkeypatch.setattr(jax_compat, "NEWEST_TESTED_JAX", jax.__version_info__)
    monkeypatch.setattr(native, "_compile_and_read", lambda *_: pytest.fail("XLA was asked"))
    assert "while" in program()


def _raise(_):
    raise AttributeError("no serialize")


@pytest.mark.parametrize(
    "name, fault, cause",
    [
        ("_WHILE_THUNK", re.compile(b"(no such thunk)"), "an unknown format"),
        ("interpreted_loops", _raise, "AttributeError: no serialize"),
    ],
)
def test_if_xla_cannot_tell_it_warns_once(untested_jax, monkeypatch, name, fault, cause):
    monkeypatch.setattr(native, name, fault)
    with warnings.catch_warnings(record=True, action="always") as caught:
        compiled = compile_on_cpu(find, MASK)
        jaxcompact.cumsum(MASK)
    (warning,) = caught
    assert re.search(f"newer than any tested, and XLA can't tell.*{cause}", str(warning.message))
    assert not has_loop(compiled)
    assert_same(compiled(MASK), flat_indices(MASK, 9000))


@pytest.mark.usefixtures("native_loops")
def test_it_may_be_asked_inside_any_trace(untested_jax):
    with jax.transfer_guard("disallow"), jax.disable_jit(), jax.checking_leaks():
        assert jax.eval_shape(native.why_loops_are_slow) is None


_UNDER_A_FLAG = """
import warnings, jax, numpy as np, jaxcompact
mask = np.random.default_rng(0).random(20_011) < 0.4
with warnings.catch_warnings(record=True, action="always") as caught:
    find = jax.jit(lambda mask: jaxcompact.flatnonzero(mask, size=99)).lower(mask).compile()
    assert (jaxcompact.cumsum(mask) == mask.cumsum()).all()
assert (find(mask) == np.flatnonzero(mask)[:99]).all()
print(" while(" in find.as_text(), [str(warning.message) for warning in caught])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "threshold, outcome",
    [(0, r"False \['[^']*threshold=0, and XLA interprets loops[^']*'\]"), (1 << 20, r"True \[\]")],
)
def test_a_flag_that_moves_xlas_threshold(threshold, outcome):
    flags = f"--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold={threshold}"
    printed = python("-c", _UNDER_A_FLAG, XLA_FLAGS=flags, JAX_PLATFORMS="cpu", JAXCOMPACT_SIMD="0")
    assert re.fullmatch(outcome, printed.strip())
