"""Scans a short axis in one fusion, which runs on every core."""

import jax.numpy as jnp
from jax import Array, lax

from jaxcompact._backends.cpu.scan_job import ScanJob

# Up to this length, so little work is repeated that fusing with the surrounding operations pays.
_FUSED_LENGTH = 3


class OneFusion:
    description = "one fusion"

    def run(self, job: ScanJob) -> list[Array]:
        """Every result folds its own prefix, in order. That repeats work, in vector registers."""
        job = job.without_inits()
        shape, (axis, reverse, _) = job.shape, job.direction
        # Without the barriers, XLA would also repeat whatever computes the leaves, once for each
        # position, and would repeat the whole scan in each fusion that reads it.
        barrier = lax.optimization_barrier if job.length > _FUSED_LENGTH else list
        stored = job.flushed(barrier(job.leaves))
        leaves = [jnp.broadcast_to(x, shape) for x in stored]
        position = lax.broadcasted_iota(jnp.int32, shape, axis)
        element = lambda k: [jnp.broadcast_to(lax.index_in_dim(x, k, axis), shape) for x in leaves]
        first, *rest = range(shape[axis])[:: -1 if reverse else 1]
        results = element(first)
        for k in rest:
            reached = position <= k if reverse else position >= k
            pairs = zip(job.combine(results, element(k)), results, strict=True)
            results = [lax.select(reached, longer, shorter) for longer, shorter in pairs]
        return barrier([results[k] for k in job.kept])
