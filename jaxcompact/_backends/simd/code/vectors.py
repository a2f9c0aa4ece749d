"""Vectors of integers. LLVM fits them to the processor's registers."""

from llvmlite import ir

from jaxcompact._backends.simd.code.integers import Int, IntLike, builder
from jaxcompact._backends.simd.code.memory import narrowed, pointer

_LANE_NUMBER = ir.IntType(32)


def _vector_type(lanes: int, lane_bytes: int) -> ir.VectorType:
    return ir.VectorType(ir.IntType(8 * lane_bytes), lanes)


class Vector:
    def __init__(self, value: ir.Value) -> None:
        self.value = value
        self.lanes: int = value.type.count
        self.lane_bytes: int = value.type.element.width // 8

    @classmethod
    def load(cls, address: Int, lanes: int, lane_bytes: int) -> "Vector":
        return cls(builder().load(pointer(address, _vector_type(lanes, lane_bytes)), align=1))

    @classmethod
    def full(cls, x: IntLike, lanes: int, lane_bytes: int) -> "Vector":
        zeros = _vector_type(lanes, lane_bytes)(None)
        first = builder().insert_element(zeros, narrowed(x, lane_bytes), _LANE_NUMBER(0))
        all_from_first = ir.VectorType(_LANE_NUMBER, lanes)(None)
        return cls(builder().shuffle_vector(first, zeros, all_from_first))

    def store(self, address: Int) -> None:
        builder().store(self.value, pointer(address, self.value.type), align=1)

    def __add__(self, other: "Vector") -> "Vector":
        return Vector(builder().add(self.value, other.value))

    def __and__(self, other: "Vector") -> "Vector":
        return Vector(builder().and_(self.value, other.value))

    def widened(self, lane_bytes: int) -> "Vector":
        """The same signed numbers, in lanes at least as wide."""
        if lane_bytes == self.lane_bytes:
            return self
        return Vector(builder().sext(self.value, _vector_type(self.lanes, lane_bytes)))

    def view(self, lane_bytes: int) -> "Vector":
        """The same bytes, reinterpreted as lanes of another width."""
        lanes = self.lanes * self.lane_bytes // lane_bytes
        return Vector(builder().bitcast(self.value, _vector_type(lanes, lane_bytes)))

    def take(self, lanes: "Vector") -> "Vector":
        """`self[lanes]`. LLVM's IR has no variable permute, but its code generators spot this."""
        taken = self.value.type(None)
        for lane in map(_LANE_NUMBER, range(self.lanes)):
            source = builder().extract_element(lanes.value, lane)
            element = builder().extract_element(self.value, source)
            taken = builder().insert_element(taken, element, lane)
        return Vector(taken)

    def where_below(self, limit: "Vector", if_below: "Vector", otherwise: "Vector") -> "Vector":
        """Selects by `self < limit`, compared as unsigned, so a negative lane is not below."""
        is_below = builder().icmp_unsigned("<", self.value, limit.value)
        return Vector(builder().select(is_below, if_below.value, otherwise.value))
