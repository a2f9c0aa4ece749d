"""The language that the kernels are written in. Its operations append LLVM instructions.

Python runs a kernel's code once, to emit it. So Python's own `if` and `for` choose and unroll at
that time, while `if_` and `for_` branch and loop when the kernel runs. Every operator on the
language's values either emits what it means in Python and NumPy, or raises TypeError.
"""

from jaxcompact._backends.simd.lang.control import *
from jaxcompact._backends.simd.lang.memory import *
from jaxcompact._backends.simd.lang.operators import Emitter as Emitter
from jaxcompact._backends.simd.lang.records import *
from jaxcompact._backends.simd.lang.scalars import *
from jaxcompact._backends.simd.lang.shuffles import *
from jaxcompact._backends.simd.lang.vectors import *
