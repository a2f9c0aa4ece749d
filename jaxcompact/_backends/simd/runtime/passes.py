"""The few optimisations that the kernels need.

Their loops are vectorised already, so LLVM's default pipeline would mostly add build time. It is
also a risk: in LLVM 22 its pass VectorCombine aborts the process on some of our vectors of flags.
"""

import llvmlite.binding as llvm

# The LLVM passes to run, by llvmlite's names. SROA turns stack variables into registers, and loop
# rotation leaves a loop with only one branch per iteration.
_CLEAN_UP = "instruction_combine", "simplify_cfg"
_PASSES = "constant_merge", "sroa", *_CLEAN_UP, "loop_rotate", *_CLEAN_UP
# The legacy pass manager's names for these passes. In llvmlite 0.44, only that manager has SROA.
_LEGACY_NAMES = {
    "instruction_combine": "instruction_combining",
    "simplify_cfg": "cfg_simplification",
}


def run_passes(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    if hasattr(llvm, "create_module_pass_manager"):
        with llvm.create_module_pass_manager() as passes:
            machine.add_analysis_passes(passes)
            for name in _PASSES:
                getattr(passes, f"add_{_LEGACY_NAMES.get(name, name)}_pass")()
            passes.run(module)
        return
    with (
        llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        for name in _PASSES:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, builder)
