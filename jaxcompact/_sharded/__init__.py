"""Compaction and scans along an axis that is sharded on an explicit mesh.

Each device is one more level of tile. The axis is cut into (shards, elements of a shard), the
primitives take the first as a batch, and the devices exchange one total each.
"""
