"""What the public classes share: they are pytrees, and are stored under their public names."""

import abc
import copyreg
import pkgutil
import sys
from typing import Any, TypeVar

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


@jax.jit
def real_rows(indices: Array, count: Array) -> Array:
    slots = lax.iota(count.dtype, indices.shape[-1])
    return lax.expand_dims(slots, range(count.ndim)) < jnp.expand_dims(count, -1)


@jax.jit
def overflows(indices: Array, count: Array) -> Array:
    return count > indices.shape[-1]


def keep_pickles_loading(package_name: str) -> None:
    """Makes new pickles of functions name the package itself, and lets the oldest results load."""
    package = sys.modules[package_name]
    for name in package.__all__:
        # Leave classes alone: their metaclass already pickles them under their public names.
        if not isinstance(public := getattr(package, name), type):
            public.__module__ = package_name
    # Alias `jaxcompact._compacted` to the package, since old pickles look for their classes there.
    sys.modules[f"{package_name}._compacted"] = package
