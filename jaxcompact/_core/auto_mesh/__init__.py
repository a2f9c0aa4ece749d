"""Runs a primitive on each device's shards where XLA decides how arrays are sharded.

On an auto mesh no type says where an array lies, and XLA can't partition a loop or a kernel. So the
primitive becomes a custom call, and XLA calls back once it has chosen the shardings.

`splits` works out which shard of each array a device gets, `callback` is what XLA calls, and
`fingerprint` names that callback for the compilation cache. `probe` checks that XLA does call.
"""
