"""Vector kernels for the CPU. llvmlite compiles them, and XLA calls them through its FFI.

The files at this level decide what runs, and don't import llvmlite.

backend     makes the plans
calls       describes each primitive's call to the kernels, and launch passes that to XLA
records     defines the layout of that description
catalogue   lists the kernels

Each folder builds on the one before it: `code` writes LLVM's IR, `kernels` move the data, and
`runtime` compiles them and runs them on XLA's threads.
"""
