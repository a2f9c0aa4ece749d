"""options steers the choice of backend, and explain reports it."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from jaxcompact._explain import choices_of
from tests.support.backends import forcing
from tests.support.reference import assert_same

MASK = np.arange(20_000) % 3 == 0
pytestmark = pytest.mark.usefixtures("on_the_cpu")


def find(mask):
    return jaxcompact.findall(mask, size=2)


@pytest.mark.parametrize("keywords", [{"backend": "portable"}, {"algorithm": None}], ids=str)
def test_unknown_option(keywords):
    with pytest.raises(ValueError, match=f"options: {next(iter(keywords))} must be one of"):
        jaxcompact.options(**keywords)


@pytest.mark.parametrize(
    "keywords, reason",
    [
        ({"backend": "pallas"}, "need an NVIDIA GPU or a TPU, and the platform is cpu"),
        ({"algorithm": "lookback"}, "algorithm='lookback'.*only the GPU kernels have it"),
    ],
)
def test_a_choice_that_cannot_be_honoured_raises_even_after_a_cached_call(keywords, reason):
    jitted = jax.jit(find)
    jitted(MASK)
    with jaxcompact.options(**keywords), pytest.raises(ValueError, match=reason):
        jitted(MASK)
    assert_same(jitted(MASK), np.int32([0, 3]))


def test_choices_that_can_be_honoured():
    with jaxcompact.options(backend="xla", algorithm="scan_scatter"):
        assert_same(find(MASK), np.int32([0, 3]))


def test_options_are_read_when_tracing_not_when_lowering():
    with jaxcompact.options(backend="pallas"):
        traced = jax.jit(find).trace(MASK)
    with pytest.raises(ValueError, match="backend='pallas'"):
        traced.lower()


def test_options_do_not_reach_other_threads():
    results = []
    thread = threading.Thread(target=lambda: results.append(find(MASK)))
    with jaxcompact.options(algorithm="lookback"):
        thread.start()
        thread.join()
    assert_same(results, [np.int32([0, 3])])


@pytest.mark.parametrize("fn", [find, jax.jit(find), jaxcompact.nonzero])
@pytest.mark.usefixtures("native_loops")
def test_explain_is_a_table_with_no_notes_on_the_fastest_path(fn):
    with jaxcompact.options(backend="xla"):
        fn(MASK)  # A cached compilation must not hide the choices.
        header, *rows = (line.split() for line in jaxcompact.explain(fn, MASK).splitlines())
    assert header == ["primitive", "shape", "backend", "form"]
    steps = "tile_count", "block_scan", "scatter"
    assert [(row[0], row[2]) for row in rows] == [(f"jaxcompact_{step}", "cpu") for step in steps]
    assert [row[1] for row in rows[:2]] == ["bool[20000]", "int32[3]"]


def test_a_reason_that_several_steps_share_is_one_note():
    with forcing("portable"):
        _, *rows, note = jaxcompact.explain(find, MASK).splitlines()
        (miss,) = choices_of(find, MASK)[0].misses
    assert len(rows) == 3 and all(row.endswith(" [1]") for row in rows)
    assert note.startswith("[1] ") and miss.reason in note and note.endswith(miss.advice)


def test_explain_gives_a_recurrence_the_shape_of_its_states():
    a, b = np.ones(64, np.float32), np.ones((2048, 64), np.float32)
    (choice,) = choices_of(jaxcompact.linear_recurrence, a, b)
    assert choice.shape == "float32[2048,64]"


def test_explain_takes_shapes_pytrees_and_static_arguments():
    fn = lambda data, size: jax.vmap(lambda m: jaxcompact.findall(m, size=size))(data["masks"])
    *_, scatter = choices_of(fn, {"masks": jax.ShapeDtypeStruct((4, 9), bool)}, 0)
    assert (scatter.shape, scatter.backend, scatter.misses) == ("bool[4,9]", "portable", ())


def test_explain_leaves_no_assumed_size_in_a_cache():
    jitted = jax.jit(jaxcompact.findall)
    jaxcompact.explain(jitted, MASK)
    with pytest.raises(jax.errors.ConcretizationTypeError):
        jitted(MASK)


def test_explain_without_a_primitive_or_a_function():
    assert jaxcompact.explain(jnp.sum, MASK) == "No result depends on a jaxcompact primitive."
    with pytest.raises(TypeError, match="fn must be a function"):
        jaxcompact.explain(MASK)


def test_explain_takes_keywords_and_traces_their_arrays():
    report = jaxcompact.explain(jaxcompact.nonzero, MASK, size=3)
    assert "jaxcompact_scatter" in report
    assert (
        jaxcompact.explain(jaxcompact.nonzero, a=jax.ShapeDtypeStruct(MASK.shape, bool), size=3)
        == report
    )


@pytest.mark.parametrize(
    "inner, expected",
    [
        ({"simd": False}, ("xla", "scan_scatter")),
        ({"simd": False, "backend": "auto"}, ("auto", "auto")),
        ({"algorithm": "scan_scatter"}, ("auto", "scan_scatter")),
        ({}, ("auto", "auto")),
    ],
    ids=str,
)
def test_only_simd_leaves_the_outer_choice_as_it_is(inner, expected):
    with jaxcompact.options("xla", "scan_scatter"), jaxcompact.options(**inner):
        program = str(jax.make_jaxpr(lambda x: jaxcompact.cumsum(x))(np.ones(9, np.int32)))
    assert "backend={!r}, algorithm={!r}".format(*expected) in program
