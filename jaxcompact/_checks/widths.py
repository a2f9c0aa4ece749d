"""Guards the package's own functions against NumPy arrays of 64 bits.

Without `jax_enable_x64`, JAX cuts those to 32 bits on their way in. The drop-ins let it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcompact._core.jax_compat import Tracer


def is_too_wide(x: Any) -> bool:
    return isinstance(x, np.ndarray) and jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype


def exact_mask(mask: Any) -> Any:
    """Cut to 32 bits, 2**32 and 1e-60 would both be zero."""
    return mask != 0 if is_too_wide(mask) and mask.ndim else mask


def exact_keys(keys: Any, num_groups: int) -> Any:
    """Keys outside all groups stay outside them."""
    return keys.clip(-1 if keys.dtype.kind == "i" else 0, num_groups) if is_too_wide(keys) else keys


def has_wide_integers(arrays: Sequence[Any]) -> bool:
    return any(is_too_wide(x) and x.dtype.kind in "iu" for x in arrays)


def computed_at_full_width(name: str, call: Callable[[], Any]) -> Any:
    """For an eager call, whose sums may wrap around though its arguments don't."""

    def narrowed(x: Array) -> Array:
        if not isinstance(x, Tracer):
            check_nothing_wraps(name, [("the result", jax.device_get(x))])
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        with jax.enable_x64(True):
            return x.astype(dtype)

    with jax.enable_x64(True):
        results = call()
    return jax.tree.map(narrowed, results)


def check_nothing_wraps(
    name: str, labelled: Sequence[tuple[str, Array]], selected: Any = None
) -> None:
    """Of each array's rows it checks those that are `selected`, if that mask is on the host."""
    for label, x in labelled:
        if has_wide_integers([x]):
            rows = x[selected != 0] if isinstance(selected, np.ndarray) else x
            limits = np.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
            for extreme in int(rows.min(initial=0)), int(rows.max(initial=0)):
                if not limits.min <= extreme <= limits.max:
                    raise ValueError(
                        f"{name}: {label} holds {extreme}, which would wrap around in "
                        f"{limits.dtype}. Keep 64 bits with "
                        "jax.config.update('jax_enable_x64', True)."
                    )
