"""The primitive that stably sorts each row's indices by small integer keys. Not differentiable."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxcompact._backends.calls import Group
from jaxcompact._backends.groups import GROUP_RESULTS, GroupResult
from jaxcompact._core.bits import is_true
from jaxcompact._core.jax_compat import ShapedArray
from jaxcompact._core.types import index_dtype, result_type
from jaxcompact._primitives.planned import PlannedPrimitive
from jaxcompact._primitives.rules import Narrowed, batch_on_leading_axes, drop_unused_results


def group(keys: Array, num_groups: int) -> list[Array]:
    """Sorts by `keys`, and returns the arrays that `GROUP_RESULTS` names."""
    if keys.dtype == np.bool_:
        keys = is_true(keys).astype(np.uint8)
    return group_p.apply(keys, num_groups=num_groups, dtype=index_dtype(), wanted=GROUP_RESULTS)


def _abstract_eval(
    keys: ShapedArray, *, num_groups: int, dtype: np.dtype, wanted: Sequence[GroupResult], **_: Any
) -> list[ShapedArray]:
    lengths = {"counts": num_groups, "offsets": num_groups + 1}
    return [result_type(keys, lengths.get(name, keys.shape[-1]), dtype) for name in wanted]


def _narrow(used: Sequence[bool], indices: range, params: dict[str, Any]) -> Narrowed:
    return Narrowed(indices, {"wanted": tuple(itertools.compress(params["wanted"], used))})


def define_grouping_primitive(
    step: str, call: type[Group], decompose: Callable[..., list[Array]] | None = None
) -> PlannedPrimitive:
    primitive = PlannedPrimitive(step, _abstract_eval, call, decompose)
    batch_on_leading_axes(primitive)
    drop_unused_results(primitive, _narrow)
    return primitive


group_p = define_grouping_primitive("group", Group)
