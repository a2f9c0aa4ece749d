"""`install()`: replaces the lowering of JAX's own sorts, scans and searches by jaxcompact's.

`hooks` swaps the lowering rules. `takeover` is the new rule: it decides from `limits` and the
backends' plans whether to take a call over, and otherwise calls JAX's own rule. `sorts`, `scans`
and `searches` describe each JAX primitive to it. `launcher` runs a script after `install`.
"""

from typing import Any

import jax

from jaxcompact._install import hooks, takeover


def install() -> None:
    """Makes JAX's own sorts, scans and searches compile to jaxcompact's, in the whole process.

    On a CPU it takes over `lax.sort`, `lax.cumsum` and its four relatives, and `jnp.nonzero`, and
    so all that is built on those, such as `jnp.median` and `random.permutation`. On an NVIDIA GPU
    it takes over `jnp.nonzero`. It takes only the calls that it speeds up, and `explain` tells
    which. Float scans may round otherwise, and all other results keep their bits.

    It clears JAX's caches, so functions that have run before are compiled anew. A second call does
    nothing.

    Example:
        >>> jaxcompact.install()
        >>> print(jnp.median(jnp.arange(100_001.0)))
        50000.0
        >>> jaxcompact.uninstall()
    """
    _switch(True)


def uninstall() -> None:
    """Undoes `install`, also for functions that have run since. A second call does nothing.

    Example:
        >>> jaxcompact.uninstall()
        >>> "waiting for install()" in jaxcompact.explain(jnp.sort, jnp.zeros(100_000))
        True
    """
    _switch(False)


def _switch(is_on: bool) -> None:
    with hooks.lock:
        if takeover.is_installed != is_on:
            (hooks.hold if is_on else hooks.release)()
            takeover.is_installed = is_on
            jax.clear_caches()


def load_ipython_extension(_shell: Any) -> None:
    """`%load_ext jaxcompact` calls this."""
    install()


def unload_ipython_extension(_shell: Any) -> None:
    uninstall()
