"""Fast stream compaction and prefix scans for JAX."""

from jaxcompact._compaction.compacted import Compacted
from jaxcompact._compaction.compress import compress, extract
from jaxcompact._compaction.indices import argwhere, findall, flatnonzero, nonzero
from jaxcompact._compaction.values import compact, expand
from jaxcompact._compaction.where import where
from jaxcompact._dispatch.options import options
from jaxcompact._explain import explain
from jaxcompact._grouping.group_by import Grouped, group_by
from jaxcompact._grouping.repeat import repeat
from jaxcompact._grouping.runs import Runs, run_lengths
from jaxcompact._grouping.segment_reduce import segment_reduce
from jaxcompact._released import keep_pickles_loading as _keep_pickles_loading
from jaxcompact._scans.associative import associative_scan
from jaxcompact._scans.cumulative import (
    cumlogsumexp,
    cummax,
    cummin,
    cumprod,
    cumsum,
    cumulative_prod,
    cumulative_sum,
)
from jaxcompact._scans.recurrence import linear_recurrence

__version__ = "0.3.0"

__all__ = [
    "Compacted",
    "Grouped",
    "Runs",
    "argwhere",
    "associative_scan",
    "compact",
    "compress",
    "cumlogsumexp",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "expand",
    "explain",
    "extract",
    "findall",
    "flatnonzero",
    "group_by",
    "linear_recurrence",
    "nonzero",
    "options",
    "repeat",
    "run_lengths",
    "segment_reduce",
    "where",
]

_keep_pickles_loading(__name__)
