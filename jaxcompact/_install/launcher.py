"""Runs a program as Python would, and calls `install` as soon as the program has imported JAX.

    python launcher.py [--explain] script.py [args]
    python launcher.py [--explain] -m module [args]

`python -m jaxcompact` runs this file by its path. It imports only the standard library at first, so
that the program can set JAX's environment variables before JAX reads them.
"""

import atexit
import builtins
import importlib
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_FOLDER_WITH_THE_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


class InstallAfterImport:
    """An import hook for `sys.meta_path`, which waits for JAX or jaxcompact to be imported."""

    def __init__(self, explains: bool) -> None:
        self._explains = explains
        self._unfinished_imports = 0
        self._has_begun_to_install = False
        self._choices: list[Any] | None = None

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        # Import the jaxcompact that this file belongs to, whatever is on the program's sys.path.
        if name == "jaxcompact":
            spec = PathFinder.find_spec(name, [_FOLDER_WITH_THE_PACKAGE])
        elif name == "jax":
            others = (finder for finder in sys.meta_path if finder is not self)
            spec = next(filter(None, (x.find_spec(name, path, target) for x in others)), None)
        else:
            return None
        if spec is not None:
            self._install_after(spec.loader)
        return spec

    def _install_after(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            self._unfinished_imports += 1
            try:
                execute(module)
            finally:
                self._unfinished_imports -= 1
            # Install only after the outermost import, since jaxcompact itself imports JAX before it
            # has defined `install`.
            if not self._unfinished_imports:
                self.install()

        loader.exec_module = exec_module

    def install(self) -> None:
        if self._has_begun_to_install:
            return
        self._has_begun_to_install = True
        importlib.import_module("jaxcompact").install()
        if self._explains:
            self._choices = importlib.import_module("jaxcompact._core.choice").record_everything()

    def print_choices(self) -> None:
        if self._choices is None:
            table = "The program did not import JAX."
        else:
            format_choices = importlib.import_module("jaxcompact._explain").format_choices
            table = format_choices(list(dict.fromkeys(self._choices)))
        print(table, file=sys.stderr)


def run_as_main(program: Sequence[str]) -> None:
    """Does what `python *program` does.

    runpy's public functions would put the old `__main__` back when the program's last line has
    run, though its threads and exit handlers may still need their own.
    """
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    if program[0] == "-m":
        sys.argv[:] = ["-m", *program[2:]]
        _put_first_on_path(os.getcwd())
        run_module(program[1])
        return
    sys.argv[:] = program
    path = os.path.join(os.getcwd(), program[0])
    if pkgutil.get_importer(path):  # a folder or a zip file with a __main__.py
        sys.path.insert(0, path)
        run_module("__main__", alter_argv=False)
        return
    _put_first_on_path(os.path.dirname(os.path.realpath(path)))
    loader = SourceFileLoader("__main__", path)
    main.__file__, main.__loader__ = path, loader
    exec(loader.source_to_code(loader.get_data(path), path), vars(main))


def _put_first_on_path(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path.insert(0, folder)


def launch(arguments: Sequence[str]) -> None:
    if not sys.flags.safe_path:
        del sys.path[0]  # Python put this file's folder there, but the program must not see it.
    explains = arguments[0] == "--explain"
    hook = InstallAfterImport(explains)
    sys.meta_path.insert(0, hook)
    if explains:
        # atexit runs handlers in reverse, so the table prints after the program's own handlers.
        atexit.register(hook.print_choices)
    if "jax" in sys.modules:  # A sitecustomize module may have imported JAX already.
        hook.install()
    run_as_main(arguments[1:] if explains else arguments)


if __name__ == "__main__":
    launch(sys.argv[1:])
