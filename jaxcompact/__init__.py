"""Fast stream compaction and prefix scans for JAX."""

from jaxcompact._backends import BACKENDS as _BACKENDS
from jaxcompact._compaction.compress import compress, extract
from jaxcompact._compaction.indices import argwhere, findall, flatnonzero, nonzero, where
from jaxcompact._compaction.values import Compacted, compact, expand
from jaxcompact._core.options import install_backends as _install_backends
from jaxcompact._core.options import options
from jaxcompact._core.results import keep_pickles_loading as _keep_pickles_loading
from jaxcompact._explain import explain
from jaxcompact._grouping.group_by import Grouped, group_by
from jaxcompact._grouping.repeat import repeat
from jaxcompact._grouping.runs import Runs, run_lengths
from jaxcompact._grouping.segment_reduce import segment_reduce
from jaxcompact._install import install, uninstall
from jaxcompact._install import load_ipython_extension as load_ipython_extension
from jaxcompact._install import unload_ipython_extension as unload_ipython_extension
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
from jaxcompact._sorting.sorts import argsort, lexsort, sort, sort_by
from jaxcompact._sorting.top_k import top_k
from jaxcompact._sorting.unique import unique

__version__ = "0.3.0"

__all__ = [
    "Compacted",
    "Grouped",
    "Runs",
    "argsort",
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
    "install",
    "lexsort",
    "linear_recurrence",
    "nonzero",
    "options",
    "repeat",
    "run_lengths",
    "segment_reduce",
    "sort",
    "sort_by",
    "top_k",
    "uninstall",
    "unique",
    "where",
]

_install_backends(_BACKENDS)
_keep_pickles_loading(__name__)
