"""What users stored with a released version still loads.

The files in `released` were written with JAX 0.10.2. Each format has a function's result, pickled
from the host, and the function, exported for the CPU. Never write them anew.
"""

import abc
import inspect
import pathlib
import pickle

import jax
import numpy as np
import pytest

import jaxcompact
from devtools.processes import python
from tests.support.reference import assert_same

RELEASED = pathlib.Path(__file__).with_name("released")
X = np.float32([4, 0, 7, 0.5])
KEPT = jaxcompact.Compacted({"x": np.float32([4, 7, -1])}, np.int32([0, 2, 4]), np.int32(2))


def keep(x):
    return jaxcompact.compact(x > 1, {"x": x}, size=3, fill_value=-1)


KEYS = np.int32([2, 2, 0, 1, 1])


def every_result(x):
    return (
        jaxcompact.compact(x > 0, {"k": x}, size=4, fill_value=-1),
        jaxcompact.group_by(x, {"k": x}, num_groups=3),
        jaxcompact.run_lengths(x, size=4),
    )


def _as_stored(cls, values, *others):
    return cls(values, *map(np.int32, others))


RESULTS = (
    _as_stored(jaxcompact.Compacted, {"k": np.int32([2, 2, 1, 1])}, [0, 1, 3, 4], 4),
    _as_stored(
        jaxcompact.Grouped,
        {"k": np.int32([0, 1, 1, 2, 2])},
        *([2, 3, 4, 0, 1], [3, 4, 0, 1, 2], [1, 2, 2], [0, 1, 3, 5]),
    ),
    _as_stored(
        jaxcompact.Runs, np.int32([2, 0, 1, 0]), [0, 2, 3, 5], [2, 1, 2, 0], [0, 0, 1, 2, 2], 3
    ),
)
CLASSES = [name for name in jaxcompact.__all__ if name[0].isupper()]


@pytest.mark.parametrize("name, expected", [("compacted", KEPT), ("results", RESULTS)])
def test_a_released_pickle_loads(name, expected):
    assert_same(pickle.loads((RELEASED / f"{name}.pickle").read_bytes()), expected)


@pytest.mark.slow
def test_it_loads_in_a_process_that_has_not_imported_the_package():
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).valid)"
    assert python("-c", code, RELEASED / "compacted.pickle") == "[ True  True False]\n"


@pytest.mark.parametrize("name, x, expected", [("compact", X, KEPT), ("results", KEYS, RESULTS)])
def test_a_released_export_runs(name, x, expected):
    exported = jax.export.deserialize(bytearray((RELEASED / f"{name}.exported").read_bytes()))
    assert_same(exported.call(jax.device_put(x, jax.devices("cpu")[0])), expected)


def test_a_new_pickle_names_no_private_module():
    results = jax.device_get((keep(X), every_result(KEYS)))
    stored = pickle.dumps((results, jax.tree.structure(results)))
    assert b"jaxcompact._" not in stored
    loaded, structure = pickle.loads(stored)
    assert_same(loaded, (KEPT, RESULTS))
    assert structure == jax.tree.structure(results)


@pytest.mark.parametrize("name", jaxcompact.__all__)
def test_every_public_name_pickles_under_the_package_and_has_its_source(name):
    public = getattr(jaxcompact, name)
    stored = pickle.dumps(public)
    assert b"jaxcompact._" not in stored and pickle.loads(stored) is public
    assert f"{'class' if name in CLASSES else 'def'} {name}(" in inspect.getsource(public)


class Subclass(jaxcompact.Compacted, abc.ABC):
    pass


def test_a_users_subclass_pickles_as_itself():
    assert pickle.loads(pickle.dumps(Subclass(1, 2, 3))) == Subclass(1, 2, 3)
