"""Lists the kernels. They receive all shapes at run time, so these few serve every call."""

import enum
from typing import NamedTuple

VECTOR_WIDTHS = (1, 2, 4, 8)  # Elements of these widths in bytes move a vector at a time.
CHUNKS = (2, 4, 8, 16, 32)  # Other widths move as two chunks that may overlap, or else by memcpy.
INDEX_WIDTHS = (4, 8)


class KernelKind(enum.Enum):
    TILE_COUNT = "tile_count"
    SUM_COUNTS = "sum_counts"
    INDICES = "indices"
    SCATTER = "scatter"
    EXPAND = "expand"


class Kernel(NamedTuple):
    kind: KernelKind
    width: int | None = None  # the element size in bytes, if the kernel is compiled for just one
    chunk: int | None = None  # or else a chunk's bytes, for elements of over one chunk, up to two

    @classmethod
    def moving(cls, kind: KernelKind, width: int) -> "Kernel":
        """The kernel that moves elements of `width` bytes."""
        if width in VECTOR_WIDTHS:
            return cls(kind, width=width)
        return cls(kind, chunk=next((chunk for chunk in CHUNKS if width <= 2 * chunk), None))

    @property
    def name(self) -> str:
        size = self.width or (self.chunk and f"up_to_{2 * self.chunk}")
        return f"{self.kind.value}_{size}" if size else self.kind.value


def _for_any_width(kind: KernelKind) -> list[Kernel]:
    by_vectors = [Kernel(kind, width=width) for width in VECTOR_WIDTHS]
    return [*by_vectors, *(Kernel(kind, chunk=chunk) for chunk in CHUNKS), Kernel(kind)]


# A program names a kernel by its index here. An address would defeat JAX's compilation cache.
KERNELS = (
    Kernel(KernelKind.TILE_COUNT),
    Kernel(KernelKind.SUM_COUNTS),
    *(Kernel(KernelKind.INDICES, width) for width in INDEX_WIDTHS),
    *_for_any_width(KernelKind.SCATTER),
    *_for_any_width(KernelKind.EXPAND),
)
