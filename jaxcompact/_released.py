"""Keeps pickles loading, wherever the code that they name has moved."""

import sys

# Pickles from the first release name the private modules that the public names were in.
_FORMER_MODULES = (
    "associative",
    "compacted",
    "compress",
    "cumulative",
    "indices",
    "options",
    "values",
)


def keep_pickles_loading(package_name: str) -> None:
    """Makes new pickles name the package itself, and aliases each former module to the package."""
    package = sys.modules[package_name]
    for name in package.__all__:
        if not isinstance(public := getattr(package, name), type):  # A class's metaclass does this.
            public.__module__ = package_name
    for module in _FORMER_MODULES:
        sys.modules[f"{package_name}._{module}"] = package
