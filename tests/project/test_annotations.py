"""What a type checker tells a user of the public functions."""

import pytest

from devtools.processes import ROOT

PROGRAM = """
from typing import assert_type

from jax import Array

import jaxcompact
from jaxcompact import Compacted, Grouped, Runs


def use(x: Array, state: dict[str, Array], flag: bool) -> None:
    assert_type(jaxcompact.compact(x, state, size=3).values, dict[str, Array])
    assert_type(jaxcompact.compact(x), Compacted[None])
    assert_type(jaxcompact.group_by(x, (x, x), num_groups=3), Grouped[tuple[Array, Array]])
    assert_type(jaxcompact.run_lengths(x), Runs[Array])
    assert_type(jaxcompact.segment_reduce(lambda a, b: b, state, x, init=0), dict[str, Array])
    assert_type(jaxcompact.sort_by((x, x), state), tuple[tuple[Array, Array], dict[str, Array]])
    assert_type(jaxcompact.findall(x), Array)
    assert_type(jaxcompact.findall(x, return_count=True), tuple[Array, Array])
    assert_type(jaxcompact.where(x, size=3), tuple[Array, ...])
    assert_type(jaxcompact.where(x, 1, 2), Array)
    assert_type(jaxcompact.__version__, str)
    jaxcompact.findall(x, return_count=flag)
    jaxcompact.nonzero(x, return_count=flag)
    jaxcompact.flatnonzero(x, return_count=flag)
    jaxcompact.argwhere(x, return_count=flag)
    jaxcompact.explain(jaxcompact.nonzero, x, size=3)
    jaxcompact.group_by(x)  # type: ignore[call-overload]
"""


@pytest.mark.slow
def test_a_users_program_type_checks(monkeypatch, tmp_path):
    """The ignore must be needed, so this fails too if the checker sees no types."""
    mypy = pytest.importorskip("mypy.api")
    monkeypatch.chdir(ROOT)
    (tmp_path / "program.py").write_text(PROGRAM)
    report, errors, status = mypy.run([str(tmp_path / "program.py")])
    assert status == 0, report + errors
