"""options steers the choice of backend, and explain reports it."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcompact
from tests.support.reference import assert_same

MASK = np.arange(20_000) % 3 == 0


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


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
def test_explain_names_each_primitive_its_path_and_the_reason(fn):
    fn(MASK)  # A cached compilation must not hide the choices.
    lines = jaxcompact.explain(fn, MASK).splitlines()
    steps = ["tile_count on bool[20000]", "block_scan on int32[3]", "scatter on uint32[625]"]
    assert [line.split(":")[0] for line in lines] == [f"jaxcompact_{step}" for step in steps]
    assert all(": cpu, because it is tuned for XLA on a CPU" in line for line in lines)


def test_explain_takes_shapes_pytrees_and_static_arguments():
    fn = lambda data, size: jax.vmap(lambda m: jaxcompact.findall(m, size=size))(data["masks"])
    text = jaxcompact.explain(fn, {"masks": jax.ShapeDtypeStruct((4, 9), bool)}, 0)
    assert "scatter on uint32[4,1]: portable, because an array is empty" in text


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
