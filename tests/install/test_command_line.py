"""`python -m jaxcompact` and `%load_ext jaxcompact` install jaxcompact in an unedited program."""

import os
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxcompact
from devtools.processes import ROOT
from jaxcompact import __main__ as command_line
from jaxcompact import _selfcheck
from jaxcompact._install import launcher

# It imports no JAX, so a child process that runs it takes only milliseconds.
DESCRIBES_ITSELF = """
import atexit, sys

print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name)
print(type(__loader__), type(__builtins__), [name for name in dir() if name[0] != "_"])
atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
sys.exit(7)
"""
CONFIGURES_JAX = """
import os, sys

os.environ["JAX_ENABLE_X64"] = "1"
import jax.numpy as jnp
import jax

jax.config.update("jax_num_cpu_devices", 3)
print(sys.argv, sys.flags.bytes_warning, jnp.ones(1).dtype, jax.device_count())
print(jnp.sort(-jnp.arange(300_000))[0])
sys.exit(7)
"""
SAYS_IF_INSTALLED = """
import sys

print(sys.modules["jaxcompact._install.takeover"].is_installed, sys.modules["jaxcompact"].__file__)
"""


def run_python(*arguments, cwd, path=ROOT):
    variables = {**os.environ, "PYTHONPATH": str(path), "JAX_PLATFORMS": "cpu"}
    variables.pop("PYTEST_ADDOPTS", None)
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)


def test_a_script_configures_jax_and_is_taken_over(tmp_path):
    (tmp_path / "script.py").write_text(CONFIGURES_JAX)
    arguments = "-b", "-m", "jaxcompact", "--explain", "script.py", "--help", "-m"
    done = run_python(*arguments, cwd=tmp_path)
    assert done.stdout == "['script.py', '--help', '-m'] 1 float64 3\n-299999\n", done.stderr
    assert done.returncode == 7
    (row,) = (line for line in done.stderr.splitlines() if "taken over" in line)
    assert "sort" in row and "int64[300000]" in row


@pytest.mark.slow
def test_pytest_runs_installed_and_a_failure_is_our_exit_status(tmp_path):
    (tmp_path / "test_theirs.py").write_text(
        "import jax.numpy as jnp\n"
        "def test_passes(): assert jnp.median(jnp.arange(300_001.0)) == 150_000\n"
        "def test_fails(): assert False\n"
    )
    done = run_python("-m", "jaxcompact", "--explain", "-m", "pytest", "-q", cwd=tmp_path)
    assert done.returncode == 1 and "1 failed, 1 passed" in done.stdout
    assert "taken over" in done.stderr


@pytest.mark.parametrize(
    "flags, program",
    [
        ([], [os.path.join("folder", "script.py")]),
        ([], ["-m", "folder.script"]),
        ([], ["-m", "folder"]),
        ([], ["folder"]),
        (["-P"], [os.path.join("folder", "script.py")]),
        pytest.param([], ["link.py"], marks=pytest.mark.posix),
    ],
    ids=["script", "module", "package", "folder", "safe path", "link"],
)
def test_a_program_sees_what_it_would_under_plain_python(tmp_path, flags, program):
    (tmp_path / "folder").mkdir()
    for name in "script.py", "__main__.py":
        (tmp_path / "folder" / name).write_text(DESCRIBES_ITSELF)
    if program == ["link.py"]:
        (tmp_path / "link.py").symlink_to(tmp_path / "folder" / "script.py")
    plain, launched = (
        run_python(*flags, *through, *program, "--explain", "two words", cwd=tmp_path)
        for through in ([], [launcher.__file__])
    )
    assert (launched.stdout, launched.stderr, launched.returncode) == (plain.stdout, "", 7)


@pytest.mark.parametrize(
    "program, message",
    [(["script.py"], "ZeroDivisionError"), (["-m", "missing"], "No module named missing")],
)
def test_a_program_that_fails_exits_with_1_and_is_still_explained(tmp_path, program, message):
    (tmp_path / "script.py").write_text("1 / 0")
    done = run_python(launcher.__file__, "--explain", *program, cwd=tmp_path)
    assert done.returncode == 1 and message in done.stderr
    assert done.stderr.endswith("The program did not import JAX.\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    "at_start_up, first_line",
    [
        ("", "import jaxcompact"),
        ("", "import importlib.util; importlib.util.find_spec('jax'); import jax"),
        ("import jax", ""),
    ],
    ids=["jaxcompact first", "after a probe", "sitecustomize"],
)
def test_any_first_import_installs_this_copy(tmp_path, at_start_up, first_line):
    (tmp_path / "jaxcompact.py").write_text("raise ImportError('this is another copy')")
    (tmp_path / "sitecustomize.py").write_text(at_start_up)
    (tmp_path / "script.py").write_text(first_line + SAYS_IF_INSTALLED)
    done = run_python(launcher.__file__, "script.py", cwd=tmp_path, path=tmp_path)
    assert done.stdout == f"True {jaxcompact.__file__}\n", done.stderr


@pytest.mark.parametrize(
    "start, flags",
    [
        ("-m jaxcompact", ""),
        ("-mjaxcompact", ""),
        ("-u -X importtime -m jaxcompact", "-u -X importtime"),
        ("-Om jaxcompact", "-O"),
        ("-W error -Bumjaxcompact", "-W error -Bu"),
    ],
)
@pytest.mark.parametrize("module", [["-m", "pytest"], ["-mpytest"]], ids=" ".join)
def test_the_new_interpreter_gets_the_flags_and_arguments(monkeypatch, start, flags, module):
    arguments = [*module, "--verbose", "--", "-m", "jaxcompact"]
    monkeypatch.setattr(sys, "orig_argv", ["python", *start.split(), *arguments])
    monkeypatch.setattr(command_line, "_hand_over_to", lambda command: command)
    program = "-m", "pytest", *arguments[-4:]
    expected = [sys.executable, *flags.split(), launcher.__file__, *program]
    assert command_line.main(arguments) == expected


def test_on_windows_it_waits_for_the_program_and_leaves_ctrl_c_to_it(monkeypatch):
    handlers = {}
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    monkeypatch.setattr(os, "execv", lambda *_: pytest.fail("execv loses the exit status"))
    monkeypatch.setattr(sys, "platform", "win32")
    assert command_line._hand_over_to([sys.executable, "-c", "raise SystemExit(7)"]) == 7
    assert handlers[signal.SIGINT](signal.SIGINT, None) is None


@pytest.mark.parametrize("arguments, verbose", [([], False), (["--verbose"], True)])
def test_without_a_program_it_runs_the_self_check(monkeypatch, arguments, verbose):
    monkeypatch.setattr(_selfcheck, "main", lambda verbose: ("checked", verbose))
    assert command_line.main(arguments) == ("checked", verbose)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--explain"], "--explain needs a program"),
        (["--verbose", "-m", "pytest"], "--verbose is for the self-check"),
        (["-m"], "-m needs the name of a module"),
        (["pytest"], "there is no script 'pytest': check the path, or use -m"),
        (["-c", "print()"], "unrecognized arguments: -c"),
    ],
)
def test_a_wrong_command_is_told_how_to_mend_it(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(command_line, "_hand_over_to", lambda _: pytest.fail("it was accepted"))
    with pytest.raises(SystemExit, match="2"):
        command_line.main(arguments)
    assert message in capsys.readouterr().err


def test_the_help_has_every_form(capsys):
    with pytest.raises(SystemExit, match="0"):
        command_line.main(["--help"])
    text = capsys.readouterr().out
    assert all(form in text for form in ("script.py", "-m module", "--explain", "self-check"))


def test_the_ipython_extension_installs_and_uninstalls():
    explain_a_sort = lambda: jaxcompact.explain(jnp.sort, jnp.zeros(300_000))
    with jax.default_device(jax.devices("cpu")[0]):
        jaxcompact.load_ipython_extension(None)
        try:
            assert "taken over" in explain_a_sort()
        finally:
            jaxcompact.unload_ipython_extension(None)
        assert "waiting for install()" in explain_a_sort()
