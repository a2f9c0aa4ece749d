"""The package keeps the contracts in .importlinter, and a few rules that it can't state."""

import ast
import collections
import re
import subprocess
import sys

from devtools.processes import ROOT

LINT = "from importlinter.cli import lint_imports; raise SystemExit(lint_imports(no_cache=True))"
PACKAGE = {path: path.read_text("utf-8") for path in (ROOT / "jaxcompact").rglob("*.py")}


def test_imports_keep_to_their_contracts():
    done = subprocess.run([sys.executable, "-c", LINT], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "0 broken" in done.stdout, done.stdout + done.stderr


def test_no_file_imports_a_test_file():
    """import-linter's wildcards can't match a part of a module's name."""
    for folder in "jaxcompact", "tests", "benchmarks", "devtools":
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    assert not re.search(r"\btests\b.*\btest_", ast.unparse(node)), path


def test_one_file_has_the_checks_of_jaxs_version_and_its_less_stable_parts():
    unstable = re.compile(r"jax\.(core|extend|interpreters|__version_info__)\b")
    assert [path.name for path in PACKAGE if unstable.search(PACKAGE[path])] == ["jax_compat.py"]


def test_no_two_classes_share_a_name():
    names = collections.Counter(re.findall(r"^class _?(\w+)", "".join(PACKAGE.values()), re.M))
    assert [name for name, count in names.items() if count > 1] == []
