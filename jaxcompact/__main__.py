"""Runs a program with JAX's own sorts, scans and searches sped up, as by `jaxcompact.install()`.

Without a script or a module, it runs the self-check. That checks jaxcompact against NumPy on JAX's
default device, and times a few calls beside JAX's. It exits with 1 if an operation fails, and says
which options avoid the failure.
"""

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from jaxcompact import _selfcheck
from jaxcompact._install import launcher

_USAGE = """python -m jaxcompact [--explain] script.py [args ...]
       python -m jaxcompact [--explain] -m module [args ...]
       python -m jaxcompact [--verbose]"""


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m jaxcompact", _USAGE, __doc__)
    parser.add_argument(
        "--explain",
        action="store_true",
        help="when the program ends, print to stderr which of its calls were taken over",
    )
    parser.add_argument(
        "--verbose", action="store_true", help="in the self-check, add each check and its paths"
    )
    own, program = _split_at_program(arguments)
    options = parser.parse_args(own)
    if not program:
        if options.explain:
            parser.error("--explain needs a program: add script.py, or -m module")
        return _selfcheck.main(options.verbose)
    if options.verbose:
        parser.error("--verbose is for the self-check: use --explain, or put it after the program")
    if program == ["-m"]:
        parser.error("-m needs the name of a module, as in -m pytest")
    if program[0] != "-m" and not os.path.exists(program[0]):
        parser.error(f"there is no script {program[0]!r}: check the path, or use -m for a module")
    # Run the program in a new interpreter, where it can still set JAX's environment variables. JAX
    # reads those only on import, and this process has imported it already.
    flags = _interpreter_flags(sys.orig_argv[: -len(arguments)])
    explain = ["--explain"] if options.explain else []
    return _hand_over_to([sys.executable, *flags, launcher.__file__, *explain, *program])


def _split_at_program(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our own options, and the program with its arguments, which argparse must not interpret."""
    for index, argument in enumerate(arguments):
        own, rest = list(arguments[:index]), arguments[index + 1 :]
        if argument == "-m" or not argument.startswith("-"):
            return own, [argument, *rest]
        if argument.startswith("-m"):
            return own, ["-m", argument.removeprefix("-m"), *rest]
    return list(arguments), []


def _interpreter_flags(command: Sequence[str]) -> list[str]:
    """The flags in a command such as `python -O -m jaxcompact`, or `python -Omjaxcompact`."""
    *flags, with_m = command[1:] if command[-1].startswith("-") else command[1:-1]
    joined_to_m = with_m.partition("m")[0]
    return flags if joined_to_m == "-" else [*flags, joined_to_m]


def _hand_over_to(command: list[str]) -> int:
    if sys.platform != "win32":
        os.execv(command[0], command)
    # On Windows, run a subprocess, since execv would return to the shell at once and lose the exit
    # status. Ctrl-C reaches both processes, so ignore it here and let the program handle it.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command)


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
