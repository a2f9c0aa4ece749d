"""The tests can be collected on macOS and Windows, and those that need Linux or POSIX skip there.

Both systems are only simulated, by a child process that has lost what Windows lacks. That includes
all that macOS lacks.
"""

import re

import pytest

from devtools.processes import python

PYTEST_ON_WINDOWS = """
import ctypes, mmap, os, shutil, signal, sys, types

# These choose their own code by the system, so they must see the real one.
import hypothesis.strategies, jax, llvmlite.binding, pytest, scipy.sparse, unittest.mock

for name in "fcntl", "grp", "pty", "pwd", "resource", "termios":
    sys.modules[name] = None
lost = {
    os: ("sched_", "sysconf", "fork", "killpg", "setsid", "uname", "getuid", "getpg", "wait4"),
    mmap: ("PROT_", "MAP_", "MADV_"),
    signal: ("SIGKILL", "SIGALRM", "SIGHUP", "SIGUSR", "SIGSTOP", "pthread_", "alarm", "setitimer"),
}
for module, prefixes in lost.items():
    for name in [name for name in vars(module) if name.startswith(prefixes)]:
        delattr(module, name)

def refuse(event, arguments):
    if event == "ctypes.dlopen" and arguments[0] is None:
        raise TypeError("Windows has no CDLL(None)")
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(arguments[0])

class OnWindows:
    def pytest_sessionstart(self):
        shutil.sys = types.SimpleNamespace(**vars(sys))  # Or it would call Windows's own API.
        sys.platform = "win32"

sys.addaudithook(refuse)
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]], [OnWindows()]))
"""
# Windows doesn't read text as UTF-8 by default either.
NO_UTF_8 = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


@pytest.mark.slow
@pytest.mark.linux
def test_every_file_is_collected_and_tests_that_need_more_skip_with_a_reason():
    options = "-rs", "-m", "linux or posix"
    output = python("-c", PYTEST_ON_WINDOWS, *options, PYTEST_ADDOPTS="", **NO_UTF_8)
    assert re.match(r"\d+ skipped, \d+ deselected", output.splitlines()[-1]), output
    assert "it needs Linux" in output and "it needs a POSIX system" in output
