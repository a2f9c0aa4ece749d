"""The array libraries to race against, on the device that JAX uses."""

import dataclasses
import importlib
import importlib.util
import os
import pathlib
import platform
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Peer:
    name: str
    module: Any
    put: Callable  # a NumPy array onto the device
    get: Callable  # and back
    wait: Callable  # for all queued work


NUMPY = Peer("numpy", np, np.asarray, np.asarray, lambda: None)


def on_gpu():
    return jax.default_backend() == "gpu"


def installed_peers():
    """NumPy, and PyTorch and CuPy if they are installed and can use JAX's kind of device."""
    peers = [NUMPY]
    if importlib.util.find_spec("torch"):
        torch = importlib.import_module("torch")
        if not on_gpu() or torch.cuda.is_available():
            put = lambda x: torch.from_numpy(x).to("cuda" if on_gpu() else "cpu")
            wait = torch.cuda.synchronize if on_gpu() else NUMPY.wait
            peers.append(Peer("torch", torch, put, lambda x: x.cpu().numpy(), wait))
    if on_gpu() and importlib.util.find_spec("cupy"):
        cupy = importlib.import_module("cupy")
        wait = cupy.cuda.runtime.deviceSynchronize
        peers.append(Peer("cupy", cupy, cupy.asarray, cupy.asnumpy, wait))
    return peers


def describe_machine(peers):
    info = pathlib.Path("/proc/cpuinfo")
    model = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return {
        "device": jax.devices()[0].device_kind,
        "host": f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores",
        "jax": jax.__version__,
        **{peer.name: peer.module.__version__ for peer in peers},
    }
