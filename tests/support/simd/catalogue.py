"""The kernels of a compaction that have no predicate."""

from jaxcompact._backends.simd.catalogue import CHUNKS, VECTOR_WIDTHS, Kernel, KernelKind

INDEX_WIDTHS = (4, 8)
ONE_PASS_WIDTHS = (1, 4, 9)  # The other widths differ only in code that the counted kernels share.


def _for_any_width(kind: KernelKind) -> list[Kernel]:
    by_vectors = [Kernel(kind, width=width) for width in VECTOR_WIDTHS]
    return [*by_vectors, *(Kernel(kind, chunk=chunk) for chunk in CHUNKS), Kernel(kind)]


KERNELS = (
    Kernel(KernelKind.TILE_COUNT),
    Kernel(KernelKind.SUM_COUNTS),
    *(
        Kernel(kind, width, packs=packs)
        for kind in (KernelKind.INDICES, KernelKind.COORDINATES)
        for width in INDEX_WIDTHS
        for packs in (False, True)
    ),
    *(Kernel.moving(KernelKind.SCATTER, width)._replace(packs=True) for width in ONE_PASS_WIDTHS),
    *_for_any_width(KernelKind.SCATTER),
    *_for_any_width(KernelKind.EXPAND),
)
