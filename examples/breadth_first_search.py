"""Finds each node's distance from a source in a sparse graph, one frontier after another.

It is checked against SciPy: pip install scipy
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import shortest_path
from timing import print_times

import jaxcompact

SIDE, UNSEEN = 300, -1
MOST_NODES, MOST_EDGES = 4 * SIDE, 16 * SIDE  # in one frontier


def search(module, row_starts, neighbours, source):
    """The graph is in CSR form. `module` is jaxcompact or jax.numpy, whose calls are the same."""
    nodes = row_starts.size - 1

    def visit_next_frontier(state):
        distances, level, _, overflowed = state
        is_frontier = distances == level
        # The padding is a node past the end, which has no edges.
        (frontier,) = module.nonzero(is_frontier, size=MOST_NODES, fill_value=nodes)
        firsts = row_starts[frontier]
        degrees = row_starts.at[frontier + 1].get(mode="clip") - firsts

        # Lay the frontier's ranges of edges end to end, one edge in each slot.
        ends, slots = module.cumsum(degrees), jnp.arange(MOST_EDGES)
        shifts = module.repeat(firsts - (ends - degrees), degrees, total_repeat_length=MOST_EDGES)
        reached = jnp.where(slots < ends[-1], neighbours[slots + shifts], source)

        is_new = distances[reached] == UNSEEN
        distances = distances.at[jnp.where(is_new, reached, nodes)].set(level + 1, mode="drop")
        overflowed |= (frontier[-1] < nodes) | (ends[-1] > MOST_EDGES)
        return distances, level + 1, is_new.any(), overflowed

    start = jnp.full(nodes, UNSEEN).at[source].set(0), 0, True, False
    distances, *_, overflowed = jax.lax.while_loop(lambda s: s[2], visit_next_frontier, start)
    return distances, overflowed


def grid_with_gaps(rng):
    """A square grid that has lost a fifth of its edges, so that some nodes can't be reached."""
    numbers = np.arange(SIDE * SIDE).reshape(SIDE, SIDE)
    sides = (numbers[:-1], numbers[1:]), (numbers[:, :-1], numbers[:, 1:])
    edges = np.concatenate([np.stack([a.ravel(), b.ravel()]) for a, b in sides], axis=1)
    kept = edges[:, rng.random(edges.shape[1]) < 0.8]
    graph = sparse.csr_array((np.ones(kept.shape[1]), tuple(kept)), shape=(numbers.size,) * 2)
    return graph + graph.T


def main():
    graph, source = grid_with_gaps(np.random.default_rng(0)), SIDE * SIDE // 2 + SIDE // 2
    arguments = jnp.asarray(graph.indptr), jnp.asarray(graph.indices), source
    ours, usual = (jax.jit(functools.partial(search, module)) for module in (jaxcompact, jnp))

    expected = shortest_path(graph, unweighted=True, indices=source)
    for distances, overflowed in ours(*arguments), usual(*arguments):
        assert not overflowed
        np.testing.assert_array_equal(distances, np.where(np.isinf(expected), UNSEEN, expected))
    print(f"{(distances != UNSEEN).sum():,} nodes in {distances.max() + 1} frontiers matched SciPy")
    print_times(ours, usual, *arguments)


if __name__ == "__main__":
    main()
