"""The sizes that the kernels work in."""

from jaxcompact._core.types import ceil_div

LANES, SUBLANES = 128, 8  # the shape of a vector register
TILE = LANES * LANES  # the elements compacted at once: 128 x 128, the shape of the matrix unit
# Rows up to this long use `pack_short_rows`, several to a block. Longer rows are cut into tiles.
LONGEST_SHORT_ROW = TILE // 2
MOST_TILES_PER_BLOCK = 4
# The most columns that one kernel moves. Each uses up to 1.5 MiB of VMEM, and a TPU v4 has 16 MiB.
COLUMNS_PER_LAUNCH = 4
# A scatter with more input blocks is refused: each has an offset in SMEM, which holds only 1 MiB.
MOST_BLOCKS = 1 << 17


def block_length(length: int) -> int:
    """The elements in one input block of a long row: a power-of-two number of tiles."""
    tiles = ceil_div(length, TILE)
    return TILE * min(1 << (tiles - 1).bit_length(), MOST_TILES_PER_BLOCK)
