"""The scan of the tiles' counts, at lengths that only huge masks would reach."""

import jax
import numpy as np
import pytest

from jaxcompact._primitives import block_scan
from tests.reference import assert_same


@pytest.mark.parametrize(
    "shape, dtype, largest",
    [((3, 700), np.int32, 8192), ((20_011,), np.int32, 8192), ((2, 8193), np.int64, 2**40)],
)
def test_matches_cumsum(build, shape, dtype, largest):
    counts = np.random.default_rng(0).integers(0, largest, shape, dtype)
    with jax.enable_x64(dtype == np.int64):
        assert_same(build(block_scan, counts)(counts), counts.cumsum(-1, dtype))
