"""Emits LLVM IR from Python operators and `with` blocks, for any instruction set."""
