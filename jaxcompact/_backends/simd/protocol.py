"""The array of int64 in which a launch tells the handler what to run.

It has a `LaunchHeader`, and then for each kernel a `KernelHeader`, its constants and its records.
Last comes one field for each result: its size in bytes if it belongs on huge pages, or else 0.
A record names operand k as buffer k, and result k as buffer -1 - k.
"""

from jaxcompact._backends.simd.lang import Int, Record


class LaunchHeader(Record):
    """A task is a range of work items, and runs each of the kernels on that range."""

    items: Int
    items_per_task: Int
    kernels: Int
    is_conditional: Int  # If 1, nothing runs unless the last operand, a boolean, is true.


class KernelHeader(Record):
    kernel: Int  # the kernel's id, which the handler replaces by its address
    fields: Int  # the number of int64 in the constants and records that follow
