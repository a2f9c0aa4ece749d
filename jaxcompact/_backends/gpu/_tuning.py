"""The numbers that tuning may change. The tile itself is `layout.TILE`."""

# Slots that a thread prepares before it stores them, so that their loads overlap.
SLOTS_PER_STEP = 4
# Stores are aligned to this many bytes, a cache line.
STORE_ALIGNMENT = 128
# The most output slots that one block writes.
SLOTS_PER_BLOCK = 16384

# The scan of the tiles' counts runs one block per row.
SCAN_ITEMS_PER_THREAD = 8
SCAN_MAX_THREADS = 1024
