"""Turns LLVM's IR into machine code."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import llvmlite.binding as llvm
from llvmlite import ir

from jaxcompact._backends.simd.kernel import Processor
from jaxcompact._backends.simd.runtime.passes import run_passes

# Named x86 targets without AVX2, and with AVX-512 VBMI2. `_features_of` gives all others AVX2.
_WITHOUT_AVX2 = ("x86-64", "x86-64-v2")
_WITH_VBMI2 = ("icelake-server", "znver4")
# Keeps every execution engine alive, since an engine owns its machine code, which one of XLA's
# threads may still be running when Python exits.
_ENGINES: list[llvm.ExecutionEngine] = []


def _processor(features: Sequence[str]) -> Processor:
    register_bytes = 64 if "+avx512f" in features else 32 if "+avx2" in features else 16
    return Processor(register_bytes, has_vbmi2="+avx512vbmi2" in features)


class Compiler:
    """Compiles for the host by default, or for LLVM's `cpu`, which may have another `triple`."""

    def __init__(
        self, cpu: str | None = None, triple: str | None = None, features: str = ""
    ) -> None:
        """`features` adds to those of `cpu`, as in "+avx2,+fma"."""
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        self._target = llvm.Target.from_triple(triple or llvm.get_process_triple())
        # Query the host's features, as a virtual machine may lack some that the CPU name implies.
        listed = features if cpu else llvm.get_host_cpu_features().flatten()
        self._machine = self._target.create_target_machine(
            cpu or llvm.get_host_cpu_name(), listed, opt=2, jit=True
        )
        self.processor = _processor([*listed.split(","), *(self._features_of(cpu) if cpu else ())])

    def _features_of(self, cpu: str) -> list[str]:
        if self._target.name != "x86-64" or cpu in _WITHOUT_AVX2:
            return []
        return ["+avx2", "+avx512f", "+avx512vbmi2"] if cpu in _WITH_VBMI2 else ["+avx2"]

    def load(self, module: ir.Module, names: Sequence[str]) -> list[int]:
        """Compiles `module` into this process, and returns the addresses of the symbols `names`.

        Only the machine code is kept. No two modules of one compiler may define the same name.
        """
        with self._optimised(module) as optimised:
            code = self._machine.emit_object(optimised)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        return [self._engine.get_global_value_address(name) for name in names]

    def assembly(self, module: ir.Module) -> str:
        with self._optimised(module) as optimised:
            return str(self._machine.emit_assembly(optimised))

    @functools.cached_property
    def _engine(self) -> llvm.ExecutionEngine:
        empty = llvm.parse_assembly("", llvm.create_context())
        _ENGINES.append(engine := llvm.create_mcjit_compiler(empty, self._machine))
        return engine

    @contextlib.contextmanager
    def _optimised(self, module: ir.Module) -> Iterator[llvm.ModuleRef]:
        module.triple, module.data_layout = self._target.triple, str(self._machine.target_data)
        # A separate LLVM context isolates this from Numba, which may compile in another thread.
        with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
            parsed.verify()
            run_passes(parsed, self._machine)
            yield parsed
