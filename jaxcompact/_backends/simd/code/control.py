"""Functions, branches and loops."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir

from jaxcompact._backends.simd.code.integers import (
    INT64,
    Condition,
    Int,
    IntLike,
    Variable,
    builder,
    current_builder,
    value_of,
)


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
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().value, body, after)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(after)


@contextlib.contextmanager
def for_(start: IntLike, stop: IntLike, step: IntLike = 1) -> Iterator[Int]:
    """Like a loop over `range`."""
    counter = Variable(start)
    with while_(lambda: counter < stop):
        yield counter.now()
        counter += step
