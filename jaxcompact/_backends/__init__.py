"""The backends. Each folder's `__init__.py` has a table from a call's description to its planner.

A planner answers with a plan, which is a plain function on arrays, or with a refusal. Backends know
nothing of JAX's transformations. What none of them serves takes the call's own portable plan.
"""

from jaxcompact._backends.cpu import CpuBackend
from jaxcompact._backends.gpu import GpuBackend
from jaxcompact._backends.simd import SimdBackend
from jaxcompact._backends.tpu import TpuBackend

# Among the backends for one platform, the first that has a plan serves the call.
BACKENDS = SimdBackend(), CpuBackend(), GpuBackend(), TpuBackend()
