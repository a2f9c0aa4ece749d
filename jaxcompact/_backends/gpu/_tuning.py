"""The numbers that tuning may change. The tile itself is `layout.TILE`."""

# Slots that a thread prepares before it stores them, so that their loads overlap.
# On an H100, 8 speed up values by up to 10%, and slow down short rows' indices as much.
INDEX_SLOTS_PER_STEP = 4
VALUE_SLOTS_PER_STEP = 8
# Columns that one launch moves. Its parameters must fit in 4 KiB.
COLUMNS_PER_LAUNCH = 16
# The most output slots that one block writes.
SLOTS_PER_BLOCK = 16384
# The flags in a block's tile under look-back, which is free of `layout.TILE`.
LOOKBACK_TILE = 8192
# The 16-byte loads of flags that a thread has in flight.
MOST_VECTORS_PER_STEP = 5

# Scans. The 32-bit registers of data that a thread holds at once:
SCAN_WORDS_PER_THREAD = 8
# A row that fits this many threads takes one block. A longer one is cut into tiles.
SCAN_MOST_THREADS = 1024
SCAN_TILE_THREADS = 512
# With this many slices side by side, a thread per slice reads whole sectors.
SCAN_LEAST_COLUMNS = 8
# Such slices are cut into tiles, within these lengths, until there are enough threads.
SCAN_SERIAL_TILES = (64, 1024)
SCAN_THREADS_WANTED = 1 << 16
