"""Compiles the kernels, and runs them for XLA.

library   registers the handler with XLA, and adds each kernel when it is first needed
compiler  turns IR into machine code
handler   is the function that XLA calls, and turns the call into a job
job       shares a job's tasks among XLA's threads
xla_api   reads XLA's structs and calls its functions, which abi describes
"""
