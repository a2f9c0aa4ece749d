"""A pytest plugin that runs JAX's own tests under `install`, and counts the calls taken over.

Those tests have tiny arrays, so it lowers the size limits until they reach the vector kernels. In a
checkout of JAX's repository at the installed version's tag, with this repository on PYTHONPATH:

    JAX_PLATFORMS=cpu python -P -m pytest -p devtools.jax_tests --sorts-and-scans [--stock]

JAX_NUM_GENERATED_CASES sets the number of cases of each test. With -P, Python doesn't import JAX
from the checkout. The counts are those of one process, so leave pytest-xdist off.
"""

import collections
import dataclasses

import pytest

import jaxcompact
from devtools.tunings import SMALL_TASKS, simd_options
from jaxcompact._core.choice import record_everything
from jaxcompact._core.options import current_options
from jaxcompact._install import limits

# JAX's test files, and words in the names of those tests that reach a sort, a scan or a search.
FILES = """
    ann lax lax_autodiff lax_vmap lax_numpy lax_numpy_indexing lax_numpy_reducers lax_numpy_setops
    lax_numpy_ufuncs random_lax scipy_stats sparse sparse_bcoo_bcsr
"""
WORDS = """
    sort cumsum cumprod cumulative accumulate nonzero argwhere whereone compress extract unique
    union intersect setdiff setxor median quantile percentile repeat unwrap trimzeros
    booleanindexing permutation shuffle choice rankdata testmode fromdense dense_round_trip
    sum_duplicates topk top_k partition approx
"""


def pytest_addoption(parser):
    parser.addoption("--stock", action="store_true", help="leave jaxcompact uninstalled")
    parser.addoption(
        "--sorts-and-scans",
        action="store_true",
        help="select JAX's tests that reach a sort, a scan or a search; -k narrows them further",
    )


def pytest_configure(config):
    if config.getoption("--sorts-and-scans"):
        config.args = [f"tests/{name}_test.py" for name in FILES.split()]
    if not config.getoption("--stock"):
        config.pluginmanager.register(Installed())


def pytest_collection_modifyitems(config, items):
    if config.getoption("--sorts-and-scans"):
        is_wanted = lambda item: any(word in item.name.lower() for word in WORDS.split())
        config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
        items[:] = filter(is_wanted, items)


class Installed:
    def __init__(self):
        self.choices, self.tests_taken_over = record_everything(), 0

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self):
        limits.LIMITS = limits.Limits(**dict.fromkeys(dataclasses.asdict(limits.LIMITS), 0))
        backends = simd_options(SMALL_TASKS).candidates
        jaxcompact.install()
        with current_options(current_options.value._replace(candidates=backends)):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        before = len(self.choices)
        result = yield
        self.tests_taken_over += any(c.form == "taken over" for c in self.choices[before:])
        return result

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.section("calls that were lowered")
        counts = collections.Counter((c.primitive, c.backend, c.form) for c in self.choices)
        for (primitive, backend, form), count in sorted(counts.items()):
            terminalreporter.line(f"{count:>6}  {primitive:<24}{backend:<12}{form}")
        taken = sum(choice.form == "taken over" for choice in self.choices)
        terminalreporter.line(f"{taken} calls were taken over, in {self.tests_taken_over} tests.")
