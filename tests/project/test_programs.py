"""The examples and the documentation's code all run."""

import doctest
import re
import subprocess

import jax
import jax.numpy as jnp
import pytest

import jaxcompact
from devtools.processes import ROOT, python


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, line",
    [
        ("primes", "664,579 primes below 10,000,000; the last is 9,999,991"),
        ("neighbour_list", "regrowing to"),
        ("nearest_neighbours", "codes matched NumPy"),
        ("dense_to_sparse", "of 4,000,000 weights kept"),
        ("breadth_first_search", "frontiers matched SciPy"),
        ("min_gru", "The loss fell from"),
        ("advantages", "Advantages of 65,536 steps"),
        ("particle_filter", "matched the Kalman filter"),
        ("coo_to_csr", "rows matched NumPy"),
        ("roc_auc", "scores matched NumPy"),
        ("voxel_downsampling", "voxels matched NumPy"),
        ("unedited_statistics", "matched stock JAX"),
        ("token_routing", "of 65,536 tokens dropped"),
    ],
)
def test_example_checks_itself_and_is_timed(name, line):
    output = python(ROOT / f"examples/{name}.py")
    assert line in output and " ms, jnp " in output


def test_import_starts_no_backend_loads_no_kernels_and_prints_nothing():
    # JAX refuses this setting once a backend has started.
    code = """import sys, jax, jaxcompact
jax.config.update("jax_num_cpu_devices", 3)
print([name for name in sys.modules if "mosaic.gpu" in name], end="")"""
    assert python("-c", code, stderr=subprocess.STDOUT) == "[]"


def test_the_api_page_matches_the_docstrings():
    assert python(ROOT / "docs/make_api.py") == (ROOT / "docs/api.md").read_text("utf-8")


def check_examples(text, name, names):
    test = doctest.DocTestParser().get_doctest(text, names, name, name, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("name", jaxcompact.__all__)
@pytest.mark.usefixtures("on_the_cpu")
def test_docstring_examples(name):
    names = {"jax": jax, "jnp": jnp, "jaxcompact": jaxcompact}
    check_examples(getattr(jaxcompact, name).__doc__, name, names)


PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}


# The examples of the API page are those of the docstrings.
@pytest.mark.parametrize("page", [k for k in PAGES if ">>>" in PAGES[k] and k != "docs/api.md"])
@pytest.mark.usefixtures("native_loops")
def test_manual_examples(page, request):
    request.addfinalizer(jaxcompact.uninstall)
    with jax.default_device(jax.devices("cpu")[0]):
        check_examples(PAGES[page].replace("```", ""), page, {})


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
