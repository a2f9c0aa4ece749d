"""The primitives, each beside its rules. Their operands' leading axes are a shared batch."""

import contextlib

from jaxcompact._primitives import scan_derivatives, segment_derivatives  # noqa: F401

# jet is experimental, and a change in it must not break `import jaxcompact`.
with contextlib.suppress(ImportError, AttributeError):
    from jaxcompact._primitives import taylor  # noqa: F401
