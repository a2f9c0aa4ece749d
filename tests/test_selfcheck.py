"""`python -m jaxcompact` passes a sound device, and fails one with a planted fault."""

import jax
import pytest

import jaxcompact
from jaxcompact import _selfcheck
from jaxcompact._backends import cpu, portable
from tests.backends import forcing
from tests.processes import python


@pytest.mark.sweep  # CI runs the command in each clean install.
def test_a_sound_device_passes():
    output = python("-m", "jaxcompact")
    assert f"jax {jax.__version__}" in output and ", because " in output and "speed-up" in output
    assert output.endswith("All checks passed.\n")


def test_every_operation_is_checked():
    checked = {check.name.split()[0] for check in _selfcheck.checks()}
    assert checked == set(jaxcompact.__all__) - {"Compacted", "explain", "options"}


@pytest.fixture
def only_nonzero(monkeypatch):
    first = _selfcheck.checks()[:1]
    monkeypatch.setattr(_selfcheck, "checks", lambda: first)
    jax.clear_caches()
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    jax.clear_caches()


def off_by_one(scatter):
    return lambda *args, **kwargs: [x.at[8200].add(1) for x in scatter(*args, **kwargs)]


def refusing(_):
    def scatter(*_, **__):
        raise RuntimeError("no such instruction")

    return scatter


@pytest.mark.parametrize(
    "fault, line", [(off_by_one, "first at 8200"), (refusing, "ERROR RuntimeError: no such")]
)
def test_a_fault_fails_with_the_options_that_avoid_it(
    only_nonzero, monkeypatch, capsys, fault, line
):
    monkeypatch.setattr(portable, "scatter", fault(portable.scatter))
    with forcing("portable"):  # It stands in for the kernels, as a path that "xla" leaves.
        assert _selfcheck.main([]) == 1
    output = capsys.readouterr().out
    assert line in output and 'with jaxcompact.options(backend="xla"):' in output


def test_a_fault_that_no_option_avoids(only_nonzero, monkeypatch, capsys):
    monkeypatch.setattr(cpu, "scatter", off_by_one(cpu.scatter))
    assert _selfcheck.main([]) == 1
    assert (
        "No option avoids it. Use JAX's own functions in place of nonzero"
        in capsys.readouterr().out
    )
