"""One of two processes that share a mesh: python -m tests.sharding.two_processes PORT NUMBER"""

import sys

import jax
import numpy as np
from jax.sharding import AxisType

import jaxcompact
from tests.support.reference import assert_same, compacted, random_mask


def main(port, number):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=number,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=60,
    )
    for kind in AxisType.Explicit, AxisType.Auto:
        check(jax.make_mesh((4,), ("i",), (kind,)))


def check(mesh):
    sharding = jax.NamedSharding(mesh, jax.P("i"))
    spread = lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
    mask = random_mask(40_004, 0.5)
    x = np.random.default_rng(1).integers(-99, 99, mask.size, np.int32)

    assert_same(jaxcompact.findall(spread(mask)), np.flatnonzero(mask).astype(np.int32))
    kept = jaxcompact.compact(spread(mask), spread(x), size=15_000, fill_value=-1)
    assert_same(kept.values, compacted(mask, x, 15_000, -1))
    mine = jaxcompact.cumsum(spread(x)).addressable_shards
    for part in mine:
        assert_same(part.data, x.cumsum(dtype=np.int32)[part.index])
    print(f"{len(mine)} of {jax.device_count()} shards are right")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
