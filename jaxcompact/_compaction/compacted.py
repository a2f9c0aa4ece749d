"""The result of `compact`, and what other results share with it."""

import abc
import copyreg
import dataclasses
import pkgutil
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

Values = TypeVar("Values")
SomeResult = TypeVar("SomeResult")


class _PickledByPublicName(abc.ABCMeta):
    """Pickles a class by its public name, so that the module that defines it is free to move.

    Setting `__module__` would do that too, but `inspect` finds a class's source by it.
    """


def _reduce_class(cls: type) -> Any:
    """A user's subclass is pickled under its own module, as any class is."""
    if not cls.__module__.startswith("jaxcompact."):
        return cls.__qualname__
    return pkgutil.resolve_name, (f"jaxcompact:{cls.__name__}",)


copyreg.pickle(_PickledByPublicName, _reduce_class)


class Result(metaclass=_PickledByPublicName):
    """The base of the public classes."""


def result_pytree(cls: type[SomeResult]) -> type[SomeResult]:
    """Lets a dataclass pass through JAX's transformations, and into an exported program."""
    jax.tree_util.register_dataclass(cls)
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jaxcompact.{cls.__name__}",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: (),
    )
    return cls


@result_pytree
@dataclasses.dataclass(frozen=True)
class Compacted(Result, Generic[Values]):
    """The selected rows of a pytree, where they came from, and how many there were.

    It is a pytree, so it passes through jit and vmap. Its properties allow for leading batch axes.

    Attributes:
        values: the input's structure, with `size` rows in each leaf.
        indices: each row's flat position in the mask. Padding is `mask.size`, since 0 and -1 are
            real indices in JAX.
        count: the number of selected elements, not clipped to `size`.

    Example:
        >>> result = jaxcompact.compact(jnp.array([False, True, False]), size=2)
        >>> print(result.indices, result.valid, result.overflowed)
        [1 3] [ True False] False
    """

    values: Values
    indices: Array
    count: Array

    @property
    def valid(self) -> Array:
        """Which rows are real, not padding."""
        return real_rows(self.indices, self.count)

    @property
    def overflowed(self) -> Array:
        """Whether rows were dropped because `size` was too small."""
        return overflows(self.indices, self.count)


@jax.jit
def real_rows(indices: Array, count: Array) -> Array:
    slots = lax.iota(count.dtype, indices.shape[-1])
    return lax.expand_dims(slots, range(count.ndim)) < jnp.expand_dims(count, -1)


@jax.jit
def overflows(indices: Array, count: Array) -> Array:
    return count > indices.shape[-1]
