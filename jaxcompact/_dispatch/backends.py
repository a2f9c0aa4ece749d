"""The backends. A new one needs its folder and an entry here."""

from jaxcompact._backends.cpu.backend import CpuBackend
from jaxcompact._backends.gpu.backend import GpuBackend
from jaxcompact._backends.interface import Backend
from jaxcompact._backends.portable.backend import PortableBackend
from jaxcompact._backends.simd.backend import SimdBackend
from jaxcompact._backends.tpu.backend import TpuBackend

# Among the backends for one platform, the first that has a plan serves the call.
TUNED: tuple[Backend, ...] = (SimdBackend(), CpuBackend(), GpuBackend(), TpuBackend())
FALLBACK = PortableBackend()

ALIGNMENTS = {platform: n for backend in TUNED for platform, n in backend.alignments.items()}
