"""Times the vector kernels' sort on keys that are made against its pivots, and on them shuffled."""

import argparse
import itertools

import jax
import numpy as np

import jaxcompact
from benchmarks.harness.race import Case, jitted, race
from devtools.crafted_keys import CRAFTS

_LEAST_KEYS = 1 << 18  # Short rows come in a batch, so that the call's overhead hides nothing.


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.crafted_keys", description=__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=[300, 4096, 32_768, 131_072])
    parser.add_argument("--rounds", type=int, default=11)
    settings, rng = parser.parse_args(arguments), np.random.default_rng(0)
    for craft, dtype, length in itertools.product(CRAFTS, ["int32", "int64"], settings.lengths):
        # With 16 rows or more, the kernels sort each of up to 1 MiB whole.
        crafted = np.tile(CRAFTS[craft](length, dtype), (max(_LEAST_KEYS // length, 16), 1))
        keys = {"crafted": crafted, "shuffled": rng.permuted(crafted, axis=1)}
        with jax.enable_x64(True):
            contenders = {name: jitted(jaxcompact.sort, x) for name, x in keys.items()}
            ms = race(Case(craft, dtype, np.sort(crafted), contenders), settings.rounds)["wall_ms"]
        print(f"{craft}, {dtype}, rows of {length}: {ms['crafted'] / ms['shuffled']:.1f}x shuffled")


if __name__ == "__main__":
    main()
