"""Every kernel of a compaction that has no predicate."""

from jaxcompact._backends.simd.catalogue import CHUNKS, VECTOR_WIDTHS, Kernel, KernelKind

INDEX_WIDTHS = (4, 8)


def _for_any_width(kind: KernelKind) -> list[Kernel]:
    by_vectors = [Kernel(kind, width=width) for width in VECTOR_WIDTHS]
    return [*by_vectors, *(Kernel(kind, chunk=chunk) for chunk in CHUNKS), Kernel(kind)]


KERNELS = (
    Kernel(KernelKind.TILE_COUNT),
    Kernel(KernelKind.SUM_COUNTS),
    *(Kernel(KernelKind.INDICES, width) for width in INDEX_WIDTHS),
    *(Kernel(KernelKind.COORDINATES, width) for width in INDEX_WIDTHS),
    *_for_any_width(KernelKind.SCATTER),
    *_for_any_width(KernelKind.EXPAND),
)
