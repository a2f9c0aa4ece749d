"""The few optimisations that the kernels need.

Their loops are vectorised already, so LLVM's default pipeline would mostly add build time. It is
also a risk: in LLVM 22 its pass VectorCombine aborts the process on some of our vectors of flags.
"""

from collections.abc import Sequence

import llvmlite.binding as llvm
from llvmlite import ir

# In llvmlite's names. SROA turns variables into registers, and a rotated loop branches only once.
_CLEAN_UP = "instruction_combine", "simplify_cfg"
_PASSES = "constant_merge", "sroa", *_CLEAN_UP, "loop_rotate", *_CLEAN_UP
# In llvmlite 0.44 only LLVM's legacy pass manager has SROA, and it names these passes otherwise.
_LEGACY_NAMES = {
    "instruction_combine": "instruction_combining",
    "simplify_cfg": "cfg_simplification",
}
# These neither touch memory nor trap, so they may run even where the loop would not have.
_ON_INTEGERS = "add", "sub", "mul", "shl", "lshr", "and", "or", "icmp", "zext", "trunc"
_SPECULATIVE = frozenset({*_ON_INTEGERS, "select", "bitcast", "insertelement", "shufflevector"})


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


def hoist_invariants(loop: Sequence[ir.Block], preheader: ir.Block) -> None:
    """Loop-invariant code motion, which newer llvmlites offer only within the default pipeline."""
    inside = {id(instruction) for block in loop for instruction in block.instructions}
    for block in loop:
        staying = []
        for instruction in block.instructions:
            if instruction.opname in _SPECULATIVE and inside.isdisjoint(
                map(id, instruction.operands)
            ):
                inside.remove(id(instruction))
                instruction.parent = preheader
                preheader.instructions.insert(-1, instruction)  # before its branch into the loop
            else:
                staying.append(instruction)
        block.instructions[:] = staying
