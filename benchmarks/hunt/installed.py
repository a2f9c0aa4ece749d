"""Draws an unedited call of JAX's own, to race it installed against stock."""

import numpy as np

from benchmarks.harness.race import OURS, jitted
from benchmarks.hunt.jobs import Job, log_uniform, pick, shape_of
from devtools.stock_calls import STOCK, draw_array, draw_dtype, installed, is_as_accurate
from jaxcompact._core.options import current_options

STOCK_JAX = "stock"


def draw_stock_call(rng, elements):
    stock = STOCK[name := pick(rng, STOCK)]
    dtype, spread = draw_dtype(rng, stock), pick(rng, ["random", "random", "few-valued", "sorted"])
    shape = shape_of(rng, elements, 1 if stock.is_flat else pick(rng, [1, 1, 2, 3]))
    axis, size = int(rng.integers(len(shape))), log_uniform(rng, 1, np.prod(shape))
    call = lambda x: stock.call(x, axis, size)
    label = f"{name} of {spread} {dtype}{list(shape)}, axis {axis}, size {size}"
    arrays = lambda: [draw_array(rng, spread, shape, dtype)]
    return Job(label, dict.fromkeys([OURS, STOCK_JAX], call), arrays, STOCK_JAX, stock.rounds)


def compiled_both_ways(job, arrays, options):
    """Stock comes first. An executable stays as it was compiled."""
    stock = jitted(job.spellings[STOCK_JAX], *arrays)
    with installed(), current_options(options):
        return {STOCK_JAX: stock, OURS: jitted(job.spellings[OURS], *arrays)}


def is_unchanged(job, arrays, before, after):
    return is_as_accurate(job.spellings[STOCK_JAX], arrays, before, after, job.rounds)
