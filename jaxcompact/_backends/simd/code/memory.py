"""Loads and stores. Only the atomic ones need an aligned address."""

from llvmlite import ir

from jaxcompact._backends.simd.code.integers import INT64, Int, IntLike, builder, on_stack, value_of

BYTE = ir.IntType(8)
_CACHE_LINE = 64


def pointer(address: Int, kind: ir.Type) -> ir.Value:
    return builder().inttoptr(address.value, kind.as_pointer())


def narrowed(x: IntLike, size: int) -> ir.Value:
    """The lowest `size` bytes."""
    return builder().trunc(value_of(x), ir.IntType(8 * size))


def load(address: Int, size: int = 8) -> Int:
    """An unsigned integer of `size` bytes."""
    loaded = builder().load(pointer(address, ir.IntType(8 * size)), align=1)
    return Int(builder().zext(loaded, INT64))


def store(address: Int, x: IntLike, size: int = 8) -> None:
    builder().store(narrowed(x, size), pointer(address, ir.IntType(8 * size)), align=1)


def copy(to: Int, source: Int, size: IntLike) -> None:
    """A small, constant size becomes a load and a store, and any other a call of memcpy."""
    pointers = [pointer(to, BYTE), pointer(source, BYTE)]
    memcpy = builder().module.declare_intrinsic("llvm.memcpy", [*(p.type for p in pointers), INT64])
    is_volatile = ir.IntType(1)(False)
    builder().call(memcpy, [*pointers, value_of(size), is_volatile])


def prefetch(address: Int, size: int) -> None:
    """Asks for `size` bytes in the L2 cache. An invalid address is ignored."""
    int32, line = ir.IntType(32), BYTE.as_pointer()
    signature = ir.FunctionType(ir.VoidType(), [line, int32, int32, int32])
    intrinsic = builder().module.declare_intrinsic("llvm.prefetch", [line], signature)
    for_reading, in_level_2, is_data = int32(0), int32(2), int32(1)
    for offset in range(0, size, _CACHE_LINE):
        arguments = pointer(address + offset, BYTE), for_reading, in_level_2, is_data
        builder().call(intrinsic, arguments)


def atomic_add(address: Int, amount: IntLike) -> Int:
    """Returns the new value. Stores that other threads made before their adds are then visible."""
    before = builder().atomic_rmw("add", pointer(address, INT64), value_of(amount), "acq_rel")
    return Int(before) + amount


def constant(data: bytes) -> Int:
    """The address of a copy of `data`."""
    module, kind = builder().module, ir.ArrayType(BYTE, len(data))
    variable = ir.GlobalVariable(module, kind, module.get_unique_name("constant"))
    variable.initializer = kind(bytearray(data))
    variable.global_constant, variable.linkage, variable.align = True, "private", _CACHE_LINE
    variable.unnamed_addr = True  # LLVM then merges equal constants.
    return Int(builder().ptrtoint(variable, INT64))


def zeros_on_stack(size: int) -> Int:
    """The address of `size` bytes, which last until the function returns."""
    kind = ir.ArrayType(INT64, -(-size // 8))
    cell = on_stack(kind)
    builder().store(kind(None), cell)
    return Int(builder().ptrtoint(cell, INT64))


def room_on_stack(size: int) -> Int:
    """The address of `size` uninitialised bytes, which start at a cache line."""
    cell = on_stack(ir.ArrayType(BYTE, size))
    cell.align = _CACHE_LINE
    return Int(builder().ptrtoint(cell, INT64))
