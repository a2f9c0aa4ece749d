"""Turns IR into machine code."""

from collections.abc import Sequence

import llvmlite.binding as llvm
from llvmlite import ir

# LLVM's names of the x86 processors without AVX2 that a `SimdTuning` may ask for.
_WITHOUT_AVX2 = ("x86-64", "x86-64-v2")


class Compiler:
    """Compiles for the host by default, or for LLVM's `cpu`, which may have another `triple`."""

    def __init__(self, cpu: str | None = None, triple: str | None = None) -> None:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        self._target = llvm.Target.from_triple(triple or llvm.get_process_triple())
        self._cpu = cpu or llvm.get_host_cpu_name()
        # A virtual machine may lack some features that the processor's name implies.
        self._features = "" if cpu else llvm.get_host_cpu_features().flatten()
        if cpu is None:
            features = self._features.split(",")
            self.register_bytes = (
                64 if "+avx512f" in features else 32 if "+avx2" in features else 16
            )
        else:
            has_avx2 = self._target.name == "x86-64" and cpu not in _WITHOUT_AVX2
            self.register_bytes = 32 if has_avx2 else 16

    def load(self, module: ir.Module, names: Sequence[str]) -> list[int]:
        """Compiles `module` into this process, and returns the addresses of the symbols `names`."""
        machine = self._machine()
        engine = llvm.create_mcjit_compiler(self._optimised(module, machine), machine)
        engine.finalize_object()
        addresses = [engine.get_global_value_address(name) for name in names]
        engine.detach()  # Never free the code: a helper thread may still run it when Python exits.
        return addresses

    def assembly(self, module: ir.Module) -> str:
        machine = self._machine()
        return str(machine.emit_assembly(self._optimised(module, machine)))

    def _machine(self) -> llvm.TargetMachine:
        """Creates a new target machine each time, since an engine becomes its owner."""
        return self._target.create_target_machine(self._cpu, self._features, opt=2, jit=True)

    def _optimised(self, module: ir.Module, machine: llvm.TargetMachine) -> llvm.ModuleRef:
        module.triple, module.data_layout = self._target.triple, str(machine.target_data)
        # A separate LLVM context isolates this from Numba, which may compile in another thread.
        parsed = llvm.parse_assembly(str(module), llvm.create_context())
        parsed.verify()
        settings = llvm.create_pipeline_tuning_options(speed_level=2)
        # The hot loops are vectorised already, so these passes would only add compile time.
        settings.loop_unrolling = settings.loop_vectorization = settings.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, settings)
        passes.getModulePassManager().run(parsed, passes)
        return parsed
