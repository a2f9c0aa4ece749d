"""The function that is being emitted, and what all values of the language have in common."""

import contextvars
import importlib
import operator
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

IrValue = Any  # llvmlite has no type annotations.
IrType = Any
SomeExpression = TypeVar("SomeExpression", bound="Expression")


class _LazyIr:
    """Stands for `llvmlite.ir`, so that a planner can import its kernels without llvmlite."""

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, found := getattr(importlib.import_module("llvmlite.ir"), name))
        return found


ir = _LazyIr()
current_builder: contextvars.ContextVar[Any] = contextvars.ContextVar("builder")


def builder() -> Any:
    """llvmlite's IR builder for the function that is being emitted."""
    return current_builder.get()


def stack_slot(kind: IrType) -> IrValue:
    """LLVM promotes a stack slot to a register only if it is allocated in the entry block."""
    with builder().goto_entry_block():
        return builder().alloca(kind)


def call_intrinsic(name: str, result: IrType, *arguments: IrValue) -> IrValue:
    signature = ir.FunctionType(result, [x.type for x in arguments])
    return builder().call(builder().module.declare_intrinsic(name, (), signature), arguments)


def _in_place(
    operation: Callable[[Any, Any], Any],
) -> Callable[[SomeExpression, Any], SomeExpression]:
    def assign(self: SomeExpression, other: Any) -> SomeExpression:
        self.set(operation(self, other))
        return self

    return assign


class Expression:
    """A value that exists only when the kernel runs. Python's defaults would be wrong for it."""

    __array_ufunc__ = None  # A NumPy scalar on the left then defers to our reflected operator.

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"a kernel's {type(self).__name__} has no value while the kernel is emitted; "
            "use lang.if_ and lang.while_, and &, | and ~ in place of and, or and not"
        )

    def __eq__(self, other: Any) -> Any:
        raise TypeError(f"a kernel's {type(self).__name__} can't be compared")

    def set(self, value: Any) -> None:
        raise TypeError(
            f"a kernel's {type(self).__name__} can't change; write x = x + y for a new value, "
            "or start from a Variable or a VectorVariable for one that a loop or a branch updates"
        )

    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __itruediv__ = _in_place(operator.mul), _in_place(operator.truediv)
    __ifloordiv__, __imod__ = _in_place(operator.floordiv), _in_place(operator.mod)
    __iand__, __ior__ = _in_place(operator.and_), _in_place(operator.or_)
    __ilshift__, __irshift__ = _in_place(operator.lshift), _in_place(operator.rshift)
    __ixor__ = _in_place(operator.xor)
