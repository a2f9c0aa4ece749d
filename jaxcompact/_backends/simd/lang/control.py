"""Functions, calls, branches and loops."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxcompact._backends.simd.lang import scalars
from jaxcompact._backends.simd.lang.emitting import IrValue, builder, current_builder, ir
from jaxcompact._backends.simd.lang.memory import Buffer, byte_pointer
from jaxcompact._backends.simd.lang.scalars import Condition, Int, IntLike, Variable
from jaxcompact._backends.simd.lang.vectors import Vector, first_lanes

# `_hoist_invariants` may move these instructions out of a loop, as none touches memory or traps.
_ON_INTEGERS = "add", "sub", "mul", "shl", "lshr", "ashr", "and", "or", "icmp", "zext", "trunc"
_HOISTABLE = frozenset({*_ON_INTEGERS, "select", "bitcast", "shufflevector", "getelementptr"})


@contextlib.contextmanager
def function(
    module: Any, name: str, parameters: Sequence[type] = (), is_hot: bool = True
) -> Iterator[list[Any]]:
    """Defines a function of `Int`s and `Buffer`s, and yields those. It returns 0 by default.

    LLVM optimises only a function that `is_hot`, which takes most of the time to build it.
    """
    types = [byte_pointer() if kind is Buffer else ir.IntType(64) for kind in parameters]
    defined = ir.Function(module, ir.FunctionType(ir.IntType(64), types), name)
    for attribute in ("nounwind",) if is_hot else ("nounwind", "noinline", "optnone"):
        defined.attributes.add(attribute)
    entry, body = defined.append_basic_block("entry"), defined.append_basic_block()
    ir.IRBuilder(entry).branch(body)
    token = current_builder.set(ir.IRBuilder(body))
    builder().loop_exits, builder().last_if = [], None  # the state that `break_` and `else_` read
    try:
        yield [kind(argument) for kind, argument in zip(parameters, defined.args, strict=True)]
        builder().ret(scalars.int_value(0))
    finally:
        current_builder.reset(token)


def return_(result: IntLike = 0) -> None:
    builder().ret(scalars.int_value(result))
    builder().position_at_end(builder().append_basic_block())  # Code after a return needs a block.


def address_of(name: str) -> Int:
    """The address of a function or a global variable of the current module."""
    return Int(builder().ptrtoint(builder().module.get_global(name), ir.IntType(64)))


def call(callee: str | IntLike, *arguments: IntLike | Buffer) -> Int:
    """Calls the function at an address, or one by its name in this module or in the C library."""
    values = [x.value if isinstance(x, Buffer) else scalars.int_value(x) for x in arguments]
    module, signature = builder().module, ir.FunctionType(ir.IntType(64), [x.type for x in values])
    if isinstance(callee, str):
        target = module.globals.get(callee) or ir.Function(module, signature, callee)
    else:
        target = builder().inttoptr(scalars.int_value(callee), signature.as_pointer())
    return Int(builder().call(target, values))


@contextlib.contextmanager
def if_(condition: Condition) -> Iterator[None]:
    body, after = builder().append_basic_block(), builder().append_basic_block()
    builder().cbranch(scalars.condition_value(condition), body, after)
    builder().position_at_end(body)
    yield
    builder().last_if = builder().branch(after)
    builder().position_at_end(after)


@contextlib.contextmanager
def else_() -> Iterator[None]:
    """The other branch of the `if_` that has just ended."""
    end_of_if, body = builder().last_if, builder().block
    if end_of_if is None or end_of_if.operands[0] is not body or body.instructions:
        raise TypeError("else_ must come directly after an if_")
    end_of_if.replace_usage(body, after := builder().append_basic_block())
    yield
    builder().branch(after)
    builder().position_at_end(after)
    builder().last_if = None


@contextlib.contextmanager
def while_(condition: Callable[[], Condition]) -> Iterator[None]:
    """`condition` is a function, so that its code is emitted inside the loop."""
    preheader, blocks = builder().block, builder().function.blocks
    after, first = builder().append_basic_block(), len(blocks)
    test, body = builder().append_basic_block(), builder().append_basic_block()
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(scalars.condition_value(condition()), body, after)
    builder().position_at_end(body)
    builder().loop_exits.append(after)
    yield
    builder().loop_exits.pop()
    builder().branch(test)
    _hoist_invariants(blocks[first:], preheader)
    builder().position_at_end(after)


@contextlib.contextmanager
def for_(start: IntLike, stop: IntLike, stride: IntLike = 1) -> Iterator[Int]:
    """Like a loop over `range`, with a positive stride."""
    if isinstance(stride, int) and stride <= 0:
        raise TypeError("for_ counts up; use while_ to count down")
    counter, end, increment = Variable(start), scalars.as_int(stop), scalars.as_int(stride)
    with while_(lambda: counter < end):
        yield counter.now()
        counter += increment


def break_() -> None:
    """Leaves the innermost `while_`, `for_` or `for_each_vector`."""
    if not builder().loop_exits:
        raise TypeError("break_ must be inside a while_ or a for_")
    builder().branch(builder().loop_exits[-1])
    builder().position_at_end(builder().append_basic_block())  # Code after a break needs a block.


def for_each_vector(
    count: Int, dtype: np.dtype, lanes: int, visit: Callable[[Int, Vector | None], None]
) -> None:
    """Calls `visit(index, mask)` for `count` elements. Only a last, partial vector has a mask."""
    after = builder().append_basic_block()

    def visit_with_exit(index: Int, mask: Vector | None) -> None:
        builder().loop_exits.append(after)  # A `break_` in `visit` skips the partial vector too.
        visit(index, mask)
        builder().loop_exits.pop()

    with for_(0, whole := count - count % lanes, lanes) as index:
        visit_with_exit(index, None)
    with if_(whole < count):
        visit_with_exit(whole, first_lanes(count - whole, dtype, lanes))
    builder().branch(after)
    builder().position_at_end(after)


def binary_search(count: IntLike, is_before: Callable[[Int], Condition]) -> Int:
    """The first index below `count` for which `is_before` is false, or else `count`."""
    low, high = Variable(0), Variable(count)
    with while_(lambda: low < high):
        middle = (low + high) // 2
        goes_up = is_before(middle)
        low.set(scalars.select(goes_up, middle + 1, low))
        high.set(scalars.select(goes_up, high, middle))
    return low.now()


def _hoist_invariants(loop: Sequence[IrValue], preheader: IrValue) -> None:
    """Loop-invariant code motion, which newer llvmlites offer only within the default pipeline."""
    inside = {id(instruction) for block in loop for instruction in block.instructions}
    for block in loop:
        staying = []
        for instruction in block.instructions:
            is_invariant = inside.isdisjoint(map(id, instruction.operands))
            if instruction.opname in _HOISTABLE and is_invariant:
                inside.remove(id(instruction))
                instruction.parent = preheader
                preheader.instructions.insert(-1, instruction)  # before the preheader's branch
            else:
                staying.append(instruction)
        block.instructions[:] = staying
