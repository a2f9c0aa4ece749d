"""Runs a program that was compiled for a GPU.

XLA:CPU executes the very module that the GPU compiler was given, control flow included. Each
Pallas call in it becomes a call into the emulator, on XLA's own buffers.
"""

import collections
import concurrent.futures
import ctypes
import dataclasses
import functools
import re

import jax
import numpy as np
from jax.extend import backend

from tests.support.emulator import compiler, ffi
from tests.support.emulator.machine import run_kernel
from tests.support.emulator.memory import is_state

SM = 90
_KERNEL_CONFIG = re.compile(r'mhlo\.backend_config = \{(?:"[^"]*"|[^"{}])*\}')


class EmulatedProgram:
    """`fn`, compiled for the shapes of `args` and callable on NumPy arrays.

    Pass `fn` its large arrays. JAX 0.12.1 turns those that it closes over into hidden arguments.
    """

    def __init__(self, fn, *args, sm=SM):
        self.compiled = compiler.compile_for(sm, fn, *args)
        self._device = jax.devices("cpu")[0]
        module = compiler.KERNEL_CALL.sub(self._redirect, self.compiled.lowered.as_text())
        options = backend.get_compile_options(1, 1)
        self._executable = self._device.client.compile_and_load(module, [self._device], options)

    def __call__(self, *args, edit=lambda kernel: kernel.ptx, **settings):
        """`edit` gives the PTX to run for each kernel, and `settings` go to `run_kernel`.

        Sets `runs`, each launch's kernel and counts.
        """
        self._edit, self._settings, self._errors, self.runs = edit, settings, [], []
        # Arguments that the program doesn't use have no sharding, and are not passed.
        shardings = jax.tree.structure(args).flatten_up_to(
            self.compiled.executable.input_shardings[0]
        )
        used = [x for x, s in zip(jax.tree.leaves(args), shardings, strict=True) if s is not None]
        arrays = jax.device_put(used, self._device)
        # XLA's threads flush subnormals, and so would one that they started.
        with concurrent.futures.ThreadPoolExecutor(1) as self._thread:
            self._thread.submit(int).result()  # This starts it.
            results = [np.asarray(result) for result in self._executable.execute(arrays)]
        if self._errors:
            raise self._errors[0]
        return self.compiled.lowered.out_tree.unflatten(results)

    @property
    def launched(self):
        return [kernel.name for kernel, _ in self.runs]

    @property
    def traffic(self):
        return sum((counts for _, counts in self.runs), collections.Counter())

    def _redirect(self, match):
        target = ffi.register(functools.partial(self._launch, compiler.kernel_hash(match[0])))
        call = _KERNEL_CONFIG.sub("mhlo.backend_config = {}", match[0])
        return call.replace("mosaic_gpu_v2", target)

    def _launch(self, kernel_hash, input_addresses, output_addresses):
        # An exception can't cross XLA, so it is kept for the caller.
        try:
            call = self.compiled.calls[kernel_hash]
            inputs = _views(input_addresses, call.inputs)
            outputs = _views(output_addresses, call.outputs)
            for output in outputs:
                if not is_state(output, inputs, outputs):
                    output[:] = 0  # After a fault, the rest of the program must not meet junk.
            kernel = dataclasses.replace(call.kernel, ptx=self._edit(call.kernel))
            run = self._thread.submit(run_kernel, kernel, inputs, outputs, **self._settings)
            self.runs.append((kernel, run.result()))
        except Exception as error:
            self._errors.append(error)


def _views(addresses, sizes):
    pairs = zip(addresses, sizes, strict=True)
    return [np.frombuffer((ctypes.c_char * n).from_address(at), np.uint8) for at, n in pairs]
