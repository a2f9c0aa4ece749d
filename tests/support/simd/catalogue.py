"""The kernels of a compaction that have no predicate, for counts of int32."""

import numpy as np

from jaxcompact._backends.simd.compaction.columns import COPY_WIDTHS, VECTOR_WIDTHS, ElementSize
from jaxcompact._backends.simd.compaction.coordinates import CoordinatesKernel
from jaxcompact._backends.simd.compaction.expand import ExpandKernel
from jaxcompact._backends.simd.compaction.scatter import IndicesKernel, ScatterKernel
from jaxcompact._backends.simd.compaction.sum_counts import SumCountsKernel
from jaxcompact._backends.simd.compaction.tile_count import TileCountKernel

COUNT = np.dtype(np.int32)
INDEX_WIDTHS = (4, 8)
ONE_PASS_WIDTHS = (1, 4, 9)  # The other widths differ only in code that the counted kernels share.
SIZES = (
    *map(ElementSize, VECTOR_WIDTHS),
    *(ElementSize(copy_width=width) for width in (*COPY_WIDTHS, None)),
)

KERNELS = (
    TileCountKernel(COUNT),
    SumCountsKernel(COUNT),
    *(
        kind(ElementSize(width), count_dtype, shares_rows=shares_rows)
        for kind in (IndicesKernel, CoordinatesKernel)
        for width in INDEX_WIDTHS
        for count_dtype, shares_rows in ((COUNT, False), (None, False), (None, True))
    ),
    *(
        ScatterKernel(ElementSize.of(width), None, shares_rows=shares_rows)
        for width in ONE_PASS_WIDTHS
        for shares_rows in (False, True)
    ),
    *(kind(size, COUNT) for kind in (ScatterKernel, ExpandKernel) for size in SIZES),
)
