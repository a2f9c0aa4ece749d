"""The kernel variants that users reach, and what each takes of an sm_90 multiprocessor.

They are only compiled. A kernel's code depends on its algorithm, the form of its rows, the number
and width of its columns, and its operator, so those are varied.
"""

import functools

import jax
import jax.numpy as jnp

import jaxcompact
from tests.support.emulator import compiler
from tests.support.emulator.program import SM
from tests.support.scan_reference import affine_maps, first_argmax

# The algorithm and the shape for each form. Most lengths are odd, which takes more code.
_MASKS = {
    "long row": ("auto", (3, 10_000_003)),
    "summed counts": ("auto", (3, 8_000_003)),
    "look-back": ("lookback", (3, 100_003)),
    "a block per row": ("auto", (99, 5003)),
    "short rows": ("auto", (999, 301)),
}
_KEYS = {"long row": ("auto", (3, 100_003)), "short rows": _MASKS["short rows"]}
_SCANS = {
    "rows in a warp": ("auto", (9999, 21)),
    "a warp per row": ("auto", (999, 251)),
    "a block per row": ("auto", (99, 8189)),
    "3 passes": ("scan_scatter", (3, 10_000_003)),
    "outer axis, 3 passes": ("scan_scatter", (3, 9999, 65)),
    "look-back": ("lookback", (3, 10_000_003)),
    "look-back in vectors": ("lookback", (3, 1 << 23)),
    "outer axis, look-back": ("lookback", (3, 99_999, 65)),
}
_SCANS_OF_ARRAYS = {
    "a block per row": ("auto", (99, 511)),
    **{form: _SCANS[form] for form in ("3 passes", "outer axis, 3 passes", "look-back")},
}
_SEGMENTS = {"scalars": ("auto", (3, 100_003)), "rows": ("auto", (3, 9999, 65))}


def _size(mask):
    return 2 * mask.size // 3


def _values(mask, *leaves):
    return jaxcompact.compact(mask, leaves, size=_size(mask)).values


def _values_and_indices(mask, *leaves):
    return jaxcompact.compact(mask, leaves, size=_size(mask))


def _expand(mask, *leaves):
    return jaxcompact.expand(mask, [x[: _size(mask)] for x in leaves])


def _between(x):
    return jaxcompact.findall(lambda v: (v > 0.1) & (v * v < 0.5), x, size=_size(x))


def _values_between(x):
    return jaxcompact.compact(lambda v: (v > 0.1) & (v * v < 0.5), x, size=_size(x))


def _recurrence(*pair):
    return jaxcompact.associative_scan(lambda f, g: (f[0] * g[0], g[0] * f[1] + g[1]), pair)


def _sums(*leaves):
    return jaxcompact.associative_scan(lambda f, g: tuple(map(jnp.add, f, g)), leaves)


def _products(x):
    return jaxcompact.associative_scan(jnp.matmul, x)


def _affine_states(*pair):
    return jaxcompact.associative_scan(affine_maps, pair)[1]


def _by_segments(fn):
    def reduce(*leaves):
        return jaxcompact.segment_reduce(fn, leaves, leaves[0].ravel()[:999].astype(int), init=0)

    return reduce


def _group_by(num_groups):
    return functools.partial(jaxcompact.group_by, num_groups=num_groups)


# Each call takes one row of arrays with these dtypes.
_COMPACTIONS = {
    "indices": (lambda mask: jaxcompact.findall(mask, size=_size(mask)), ["bool"]),
    "predicate": (_between, ["float32"]),
    "64-bit predicate": (_between, ["float64"]),
    "values": (_values, ["bool", "float32"]),
    "compact by a predicate": (_values_between, ["float32"]),
    "8-bit values": (_values, ["bool", "int8"]),
    "values and indices": (_values_and_indices, ["bool", "float32"]),
    "64-bit values and indices": (_values_and_indices, ["bool", "float64"]),
    "3 leaves and indices": (_values_and_indices, ["bool", *["float32"] * 3]),
    "16 leaves": (_values, ["bool", *["float32"] * 16]),
    "16 64-bit leaves": (_values, ["bool", *["float64"] * 16]),
    "expand": (_expand, ["bool", "float32"]),
    "expand of 2 64-bit leaves": (_expand, ["bool", *["float64"] * 2]),
    "expand of 16 leaves": (_expand, ["bool", *["float32"] * 16]),
}
_OPERATORS = {
    "cumsum": (functools.partial(jaxcompact.cumsum, axis=0), ["float32"]),
    "64-bit exclusive cumsum": (
        functools.partial(jaxcompact.cumsum, axis=0, reverse=True, exclusive=True),
        ["int64"],
    ),
    "16-bit cummax": (functools.partial(jaxcompact.cummax, axis=0), ["bfloat16"]),
    "cumlogsumexp": (functools.partial(jaxcompact.cumlogsumexp, axis=0), ["float32"]),
    "recurrence": (_recurrence, ["float32"] * 2),
    "complex recurrence": (_recurrence, ["complex64"] * 2),
    "linear_recurrence": (jaxcompact.linear_recurrence, ["float32"] * 2),
    "8 sums": (_sums, ["int32"] * 8),
}
# These have the shape of one element in place of a dtype, which is float32.
SMALL_ARRAYS = {
    "2 x 2 with a vector": (_affine_states, [(2, 2), (2,)]),
    "3 x 3": (_products, [(3, 3)]),
    "3 x 3 with a vector": (_affine_states, [(3, 3), (3,)]),
}
_REDUCTIONS = {
    "segment sums": (_by_segments(lambda f, g: (f[0] + g[0],)), ["float32"]),
    "64-bit segment argmax": (_by_segments(first_argmax), ["float64", "int64"]),
}
_GROUPINGS = {
    "partition": (_group_by(2), ["bool"]),
    "group_by, 7 groups": (_group_by(7), ["int32"]),
    "group_by, 127 groups": (_group_by(127), ["int32"]),
    "64-bit group_by, 256 groups": (_group_by(256), ["int64"]),
}

SCANS = {*_OPERATORS, *SMALL_ARRAYS}
VARIANTS = {
    (call, form): (*calls[call], *forms[form])
    for calls, forms in (
        (_COMPACTIONS, _MASKS),
        (_OPERATORS, _SCANS),
        (SMALL_ARRAYS, _SCANS_OF_ARRAYS),
        (_GROUPINGS, _KEYS),
        (_REDUCTIONS, _SEGMENTS),
    )
    for call in calls
    for form in forms
}


def kernels(call, form):
    fn, dtypes, algorithm, shape = VARIANTS[call, form]
    if call in _OPERATORS and form.endswith("per row"):  # Rows of larger elements must be shorter.
        words = sum(max(1, jnp.dtype(dtype).itemsize // 4) for dtype in dtypes)
        shape = shape[0], shape[1] // words
    types = [(each, "float32") if call in SMALL_ARRAYS else ((), each) for each in dtypes]
    args = [jax.ShapeDtypeStruct((*shape, *element), jnp.dtype(d)) for element, d in types]
    with jax.enable_x64("64-bit" in call), jaxcompact.options("pallas", algorithm):
        return compiler.compile_for(SM, jax.vmap(fn), *args).kernels
