"""Reads a kernel's machine code, with the assembler and disassembler of the emulator extra."""

import importlib.resources
import pathlib
import re
import subprocess
import tempfile


def _tool(name):
    return importlib.resources.files("nvidia.cu13") / "bin" / name


def machine_code(kernel):
    """Its instructions and labels, in order."""
    target = re.search(r"\.target (\w+)", kernel.ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        ptx, binary = pathlib.Path(folder, "kernel.ptx"), pathlib.Path(folder, "kernel.cubin")
        ptx.write_text(kernel.ptx)
        subprocess.run([_tool("ptxas"), "-arch", target, ptx, "-o", binary], check=True)
        listing = subprocess.check_output([_tool("nvdisasm"), "-c", binary], text=True)
    lines = re.findall(r"^(\.L_\w+):|/\*[0-9a-f]{4}\*/\s+(.*?) ?;", listing, re.MULTILINE)
    return [label or instruction for label, instruction in lines]


def loop_around(code, opcode):
    """The instructions of the shortest loop that has one with this opcode."""
    jumps = ((at, re.search(r"BRA .*?(\.L_\w+)", line)) for at, line in enumerate(code))
    loops = (code[code.index(jump[1]) : at + 1] for at, jump in jumps if jump)
    loop = min((loop for loop in loops if any(opcode in line for line in loop)), key=len)
    return [line for line in loop if not line.startswith(".L_")]


def _registers(operand, count=1):
    """Those from each register that the operand names on. Uniform registers don't count."""
    return {int(first) + k for first in re.findall(r"(?<!U)R(\d+)", operand) for k in range(count)}


def loads_in_flight(code):
    """The most global loads that a thread issues before it needs one's result.

    A load of several words counts once for each.
    """
    most, pending = 0, set()
    for line in code:
        opcode, _, operands = re.sub(r"^@\S+ ", "", line).partition(" ")
        words = 4 if ".128" in opcode else 2 if ".64" in opcode else 1
        target, *sources = operands.split(", ")
        read = _registers(" ".join(sources), words if opcode.startswith("ST") else 1)
        if opcode.startswith("ST"):  # Its first operand is an address, and no target.
            read |= _registers(target)
        if read & pending:
            pending = set()
        if opcode.startswith("LDG"):
            pending |= _registers(target, words)
            most = max(most, len(pending))
    return most
