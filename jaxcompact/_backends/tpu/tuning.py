"""The sizes that the kernels work in."""

from jaxcompact._core.types import ceil_div

LANES, SUBLANES = 128, 8  # the shape of a vector register
TILE = LANES * LANES  # the elements compacted at once: 128 x 128, the shape of the matrix unit
# Rows up to this long share a block, without padding to a tile. Longer rows are cut into tiles.
LONGEST_SHORT_ROW = TILE // 2
MOST_TILES_PER_BLOCK = 4
# The columns that one kernel moves. Each uses up to 1.5 MiB of VMEM, of which a v4 has 16.
COLUMNS_PER_LAUNCH = 4
# The most input blocks in a call. Each has an offset in SMEM, which is 1 MiB on supported chips.
MOST_BLOCKS = 1 << 17


def block_length(length: int) -> int:
    """The elements in one input block of a long row: a power-of-two number of tiles."""
    tiles = ceil_div(length, TILE)
    return TILE * min(1 << (tiles - 1).bit_length(), MOST_TILES_PER_BLOCK)
