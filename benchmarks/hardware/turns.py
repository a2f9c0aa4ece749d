"""Lets several workers prepare their races at once, while each is timed alone on the device."""

import contextlib
import json
import os
import pathlib
import tempfile


@contextlib.contextmanager
def turn(alone):
    """Waits until nobody is being timed, or with `alone`, until nobody uses the device at all.

    It tells the supervisor, which would otherwise take the wait for a hang. A worker that dies
    gives up its turn, as its files are closed.
    """
    import fcntl  # Windows lacks this, and must still be able to import the module.

    path = pathlib.Path(tempfile.gettempdir()) / f"jaxcompact-hardware-{os.getuid()}.lock"
    with path.open("a+") as lock:
        print(json.dumps({"waiting": True}), flush=True)
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        print(json.dumps({"waiting": False}), flush=True)
        yield
