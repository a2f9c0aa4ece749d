"""Scalar code: integers, memory and control flow. Each operation appends an instruction."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, Self

from llvmlite import ir

from jaxcompact._backends.simd.code.passes import hoist_invariants

INT64 = ir.IntType(64)

current_builder: contextvars.ContextVar[ir.IRBuilder] = contextvars.ContextVar("builder")

BYTE = ir.IntType(8)
CACHE_LINE = 64


def builder() -> ir.IRBuilder:
    """The IR builder of the function that is being emitted."""
    return current_builder.get()


class Condition:
    def __init__(self, value: ir.Value) -> None:
        self.value = value

    def __and__(self, other: "Condition") -> "Condition":
        return Condition(builder().and_(self.value, other.value))

    def __or__(self, other: "Condition") -> "Condition":
        return Condition(builder().or_(self.value, other.value))

    def __invert__(self) -> "Condition":
        return Condition(builder().not_(self.value))

    def __bool__(self) -> bool:
        raise TypeError("a kernel's condition is not known yet; use if_ or while_")


class Int:
    """A signed integer of 64 bits."""

    def __init__(self, value: ir.Value) -> None:
        self._value = value

    @property
    def value(self) -> ir.Value:
        return self._value

    def __add__(self, other: "IntLike") -> "Int":
        return Int(builder().add(self.value, value_of(other)))

    def __sub__(self, other: "IntLike") -> "Int":
        return Int(builder().sub(self.value, value_of(other)))

    def __mul__(self, other: "IntLike") -> "Int":
        return Int(builder().mul(self.value, value_of(other)))

    def __floordiv__(self, other: "IntLike") -> "Int":
        """Unsigned division, so neither operand may be negative."""
        return Int(builder().udiv(self.value, value_of(other)))

    def __mod__(self, other: "IntLike") -> "Int":
        return Int(builder().urem(self.value, value_of(other)))

    def __and__(self, other: "IntLike") -> "Int":
        return Int(builder().and_(self.value, value_of(other)))

    def __or__(self, other: "IntLike") -> "Int":
        return Int(builder().or_(self.value, value_of(other)))

    def __lshift__(self, other: "IntLike") -> "Int":
        return Int(builder().shl(self.value, value_of(other)))

    def __rshift__(self, other: "IntLike") -> "Int":
        """A logical shift, which shifts zeros in."""
        return Int(builder().lshr(self.value, value_of(other)))

    def _compare(self, relation: str, other: "IntLike") -> Condition:
        return Condition(builder().icmp_signed(relation, self.value, value_of(other)))

    def __lt__(self, other: "IntLike") -> Condition:
        return self._compare("<", other)

    def __le__(self, other: "IntLike") -> Condition:
        return self._compare("<=", other)

    def __gt__(self, other: "IntLike") -> Condition:
        return self._compare(">", other)

    def __ge__(self, other: "IntLike") -> Condition:
        return self._compare(">=", other)

    def __eq__(self, other: "IntLike") -> Condition:  # type: ignore[override]
        return self._compare("==", other)

    def __ne__(self, other: "IntLike") -> Condition:  # type: ignore[override]
        return self._compare("!=", other)


IntLike = Int | int


class Variable(Int):
    """An integer that may change. Each use reads it anew."""

    def __init__(self, initial: IntLike) -> None:
        self._cell = on_stack(INT64)
        self.set(initial)

    @property
    def value(self) -> ir.Value:
        return builder().load(self._cell)

    def now(self) -> Int:
        return Int(self.value)

    def set(self, x: IntLike) -> None:
        builder().store(value_of(x), self._cell)

    def __iadd__(self, other: IntLike) -> Self:
        self.set(self + other)
        return self


def on_stack(kind: ir.Type) -> ir.Value:
    """LLVM promotes a stack slot to a register only if it is allocated in the entry block."""
    with builder().goto_entry_block():
        return builder().alloca(kind)


def value_of(x: IntLike) -> ir.Value:
    return x.value if isinstance(x, Int) else INT64(x)


def as_int(x: IntLike) -> Int:
    return Int(value_of(x))


def select(condition: Condition, if_true: IntLike, if_false: IntLike) -> Int:
    return Int(builder().select(condition.value, value_of(if_true), value_of(if_false)))


def minimum(a: Int, b: IntLike) -> Int:
    return select(a < b, a, b)


def maximum(a: Int, b: IntLike) -> Int:
    return select(a > b, a, b)


def clamp(x: Int, least: IntLike, most: IntLike) -> Int:
    return minimum(maximum(x, least), most)


def popcount(bits: Int) -> Int:
    return Int(builder().ctpop(bits.value))


def lowest_bit(bits: Int) -> Int:
    """The position of the lowest set bit, or 64 if there is none."""
    return Int(builder().cttz(bits.value, ir.IntType(1)(False)))


def without_lowest_bit(bits: Int) -> Int:
    return bits & (bits - 1)


def low_bits(bits: Int, count: IntLike) -> Int:
    """The lowest `count` bits. `count` must be under 64."""
    return bits & ((as_int(1) << count) - 1)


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
    for offset in range(0, size, CACHE_LINE):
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
    variable.global_constant, variable.linkage, variable.align = True, "private", CACHE_LINE
    variable.unnamed_addr = True  # LLVM then merges equal constants.
    return Int(builder().ptrtoint(variable, INT64))


def zeros_on_stack(size: int) -> Int:
    """The address of `size` bytes, which last until the function returns."""
    kind = ir.ArrayType(INT64, -(-size // 8))
    cell = on_stack(kind)
    builder().store(kind(None), cell)
    return Int(builder().ptrtoint(cell, INT64))


def room_on_stack(size: int) -> Int:
    """The address of `size` uninitialised bytes, which start at a cache line.

    A thread may have a small stack, so anything of more than a few KiB belongs in `Scratch`.
    """
    cell = on_stack(ir.ArrayType(BYTE, size))
    cell.align = CACHE_LINE
    return Int(builder().ptrtoint(cell, INT64))


class Scratch:
    """Memory that a kernel has to itself while it runs. It starts at a cache line."""

    def __init__(self, address: Int) -> None:
        self._address, self.size = address, 0  # The handler allocates the size that results.

    def room(self, size: int) -> Int:
        """The address of `size` uninitialised bytes, which start at a cache line."""
        offset, self.size = self.size, self.size + -(-size // CACHE_LINE) * CACHE_LINE
        return self._address + offset


def _signature(arguments: int) -> ir.FunctionType:
    """Every argument is an int64. On 64-bit processors, C passes pointers in the same registers."""
    return ir.FunctionType(INT64, [INT64] * arguments)


@contextlib.contextmanager
def function(
    module: ir.Module, name: str, arguments: int, is_hot: bool = True
) -> Iterator[list[Int]]:
    """Defines a function that returns 0 if it reaches its end, and yields its arguments.

    LLVM optimises only a function that `is_hot`. That takes most of the time to build it.
    """
    defined = ir.Function(module, _signature(arguments), name)
    for attribute in ("nounwind",) if is_hot else ("nounwind", "noinline", "optnone"):
        defined.attributes.add(attribute)
    entry, body = defined.append_basic_block("entry"), defined.append_basic_block()
    ir.IRBuilder(entry).branch(body)
    token = current_builder.set(ir.IRBuilder(body))
    try:
        yield [Int(argument) for argument in defined.args]
        if not builder().block.is_terminated:
            return_(0)
    finally:
        current_builder.reset(token)


def return_(result: IntLike) -> None:
    builder().ret(value_of(result))


def address_of(name: str) -> Int:
    """The address of a function or a global variable of the current module."""
    return Int(builder().ptrtoint(builder().module.get_global(name), INT64))


def call(name: str, *arguments: IntLike) -> Int:
    """Calls a function of this module, or else of the C library."""
    module = builder().module
    callee = module.globals.get(name) or ir.Function(module, _signature(len(arguments)), name)
    return Int(builder().call(callee, list(map(value_of, arguments))))


def call_at(address: Int, *arguments: IntLike) -> Int:
    callee = builder().inttoptr(address.value, _signature(len(arguments)).as_pointer())
    return Int(builder().call(callee, list(map(value_of, arguments))))


def if_(condition: Condition) -> contextlib.AbstractContextManager[Any]:
    return builder().if_then(condition.value)


def if_else(condition: Condition) -> contextlib.AbstractContextManager[Any]:
    """Yields two context managers, one for each branch."""
    return builder().if_else(condition.value)


@contextlib.contextmanager
def while_(condition: Callable[[], Condition]) -> Iterator[None]:
    before, blocks = builder().block, builder().function.blocks
    after, first = builder().append_basic_block(), len(blocks)
    test, body = (builder().append_basic_block() for _ in range(2))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().value, body, after)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    hoist_invariants(blocks[first:], before)
    builder().position_at_end(after)


@contextlib.contextmanager
def for_(start: IntLike, stop: IntLike, step: IntLike = 1) -> Iterator[Int]:
    """Like a loop over `range`."""
    counter = Variable(start)
    with while_(lambda: counter < stop):
        yield counter.now()
        counter += step
