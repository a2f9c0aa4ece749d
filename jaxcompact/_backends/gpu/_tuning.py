"""The numbers that tuning may change. The tile itself is `layout.TILE`."""

# Slots that a thread prepares before it stores them, so that their loads overlap.
SLOTS_PER_STEP = 4
# Columns that one launch moves. Its parameters must fit in 4 KiB.
COLUMNS_PER_LAUNCH = 16
# The most output slots that one block writes.
SLOTS_PER_BLOCK = 16384

# The scan of the tiles' counts runs one block per row.
SCAN_ITEMS_PER_THREAD = 8
SCAN_MAX_THREADS = 1024
