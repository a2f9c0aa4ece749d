"""Products whose combined factor is a mantissa and a separate exponent, and so stays in range.

A parallel scan multiplies neighbouring factors before it applies them. After a 0, two huge factors
may meet first, and 0 times their infinite product is NaN. Scaling by powers of two is exact, so
wherever the plain products stay in range, these give the same bits.

Everything here is elementwise on real numbers, so that XLA and the GPU kernels share it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcompact._core.broadcasts import choose, zeroed
from jaxcompact._operators.operator import NamedScan, Operator

Parts = Sequence[Array]  # a real number, or the real and the imaginary part of a complex one

EXPONENT = np.dtype(np.int32)
_LARGEST_EXPONENT = 1 << 26  # Exponents are clipped to this, so a sum of 16 of them fits an int32.


class WideRange(NamedTuple):
    """The operator of `cumprod` or a recurrence, on "lifted" elements with a separate exponent.

    A plain element is the factor's parts, a recurrence's state's parts, and any reset flag. A
    lifted one has the factor's exponent first, and its mantissa in place of the factor.
    """

    operator: Operator
    select: Callable[[Array, Any, Any], Array] = choose

    @property
    def _width(self) -> int:
        return 2 if self.operator.dtypes[0].kind == "c" else 1

    def lift(self, plain: Sequence[Array]) -> list[Array]:
        return [*self.split(plain[: self._width]), *plain[self._width :]]

    def lower(self, lifted: Sequence[Array]) -> list[Array]:
        exponent, mantissa, others = self._unpack(lifted)
        powers = self._powers(exponent, mantissa[0].dtype)
        return [*(functools.reduce(jnp.multiply, powers, x) for x in mantissa), *others]

    def combine(self, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        exponent, mantissa, _ = self._unpack(right)
        decay = functools.partial(self._apply, exponent, mantissa)
        return self._renormalised(self._multiplied(left, right, decay))

    def total(self, run: Sequence[Sequence[Array]], before: Sequence[Array] = ()) -> list[Array]:
        """The lifted combination of up to 32 plain elements, for a fraction of `combine`'s cost.

        The state is multiplied by one factor at a time, as in a serial loop, and so needs no
        exponent. A product of 32 mantissas can't overflow, so it is renormalised only at the end.
        `before` is the lifted total of any earlier elements.
        """
        total, rest = (list(before), run) if before else (self.lift(run[0]), run[1:])
        for element in rest:
            decay = functools.partial(self._times, element[: self._width])
            total = self._multiplied(total, self.lift(element), decay)
        return self._renormalised(total) if rest else total

    def suits_plain_floats(self, plain: Sequence[Array]) -> Array:
        """Whether the factor is at most 1 in magnitude, and any state is finite.

        If all of a row's elements are so, no product of factors overflows. One that underflows has
        shrunk a state to far below that state's own rounding error, and nothing can bring it back.
        """
        factor, width = plain[: self._width], self._width
        state = plain[width : 2 * width] if self.operator.is_recurrence else []
        is_small = functools.reduce(jnp.add, (x * x for x in factor)) <= 1
        return functools.reduce(jnp.logical_and, (lax.abs(x) < np.inf for x in state), is_small)

    def transposable_combine(self, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        """`combine` that applies zero factors and resets first, so its transpose does so last."""
        exponent, mantissa, _ = self._unpack(right)
        if self.operator.has_resets:
            left = [*zeroed(right[-1], left[:-1]), left[-1]]
        return self.combine(left, [*zeroed(_is_zero(mantissa), [exponent]), *right[1:]])

    def split(self, number: Parts) -> list[Array]:
        """Splits a number into an exponent and a mantissa of about 1 to 4, differentiably."""
        info = jnp.finfo(number[0].dtype)
        integer, bias = np.dtype(f"int{info.bits}").type, info.maxexp - 1
        in_field = lambda biased_exponent: integer(biased_exponent << info.nmant)
        fields = (lax.bitcast_convert_type(x, integer) & in_field(2 * bias + 1) for x in number)
        field = functools.reduce(lambda a, b: self.select(a > b, a, b), fields)
        # Cap the exponent field, since a higher power of two would have a subnormal reciprocal.
        highest = in_field(2 * bias - 1)
        field = self.select(
            field == 0, in_field(bias), self.select(field < highest, field, highest)
        )
        reciprocal = lax.bitcast_convert_type(in_field(2 * bias) - field, info.dtype)
        return [(field >> info.nmant).astype(EXPONENT) - bias, *(x * reciprocal for x in number)]

    def add_exponents(self, a: Array, b: Array) -> Array:
        return self._clip(a + b, _LARGEST_EXPONENT)

    def _unpack(self, lifted: Sequence[Array]) -> tuple[Array, Parts, Sequence[Array]]:
        return lifted[0], lifted[1 : 1 + self._width], lifted[1 + self._width :]

    def _multiplied(
        self, left: Sequence[Array], right: Sequence[Array], decay: Callable[[Parts], list[Array]]
    ) -> list[Array]:
        """Combines lifted elements without renormalising. `decay` applies the right factor."""
        earlier_exponent, earlier, left_others = self._unpack(left)
        exponent, mantissa, right_others = self._unpack(right)
        factor = [earlier_exponent + exponent, *self._times(mantissa, earlier)]
        states = []
        if self.operator.is_recurrence:
            states = list(map(jnp.add, decay(left_others[: self._width]), right_others))
        if not self.operator.has_resets:
            return [*factor, *states]
        restart = functools.partial(self.select, right[-1])
        if not states:  # Only cumprod restarts its factor; a recurrence's is unused after a reset.
            factor = list(map(restart, right, factor))
        return [*factor, *map(restart, right_others, states), left[-1] | right[-1]]

    def _renormalised(self, lifted: Sequence[Array]) -> list[Array]:
        exponent, product, others = self._unpack(lifted)
        carried, *mantissa = self.split(product)
        return [self.add_exponents(exponent, carried), *mantissa, *others]

    def _times(self, factor: Parts, number: Parts) -> list[Array]:
        return self._cut(factor, _product(factor, number))

    def _apply(self, exponent: Array, mantissa: Parts, state: Parts) -> list[Array]:
        """`state * mantissa * 2**exponent`, without computing a power of two that overflows."""
        first, *others = self._powers(exponent, mantissa[0].dtype)
        scaled = _product([x * first for x in mantissa], state)
        return self._cut(mantissa, [functools.reduce(jnp.multiply, others, x) for x in scaled])

    def _cut(self, mantissa: Parts, product: list[Array]) -> list[Array]:
        """For `CUT_RECURRENCE`, zeroes the product where the factor is 0, even if it is NaN."""
        if self.operator.named is not NamedScan.CUT_RECURRENCE:
            return product
        return [self.select(_is_zero(mantissa), np.zeros((), x.dtype), x) for x in product]

    def _powers(self, exponent: Array, dtype: np.dtype) -> list[Array]:
        """`2**exponent` as three finite factors, clipped where any product would saturate."""
        exponent = self._clip(exponent, 5 * jnp.finfo(dtype).maxexp // 2)
        third = (exponent * 21) >> 6
        power = _power_of_two(third, dtype)
        return [power, power, _power_of_two(exponent - 2 * third, dtype)]

    def _clip(self, x: Array, bound: int) -> Array:
        """Clips `x` to +-`bound` by selects, since jet's rules for min and max fail on integers."""
        x = self.select(x > bound, np.int32(bound), x)
        return self.select(x < -bound, np.int32(-bound), x)


def real_parts(arrays: Sequence[Array]) -> list[Array]:
    return [part for x in arrays for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]


def from_real_parts(parts: Sequence[Array], dtypes: Sequence[np.dtype]) -> list[Array]:
    left = iter(parts)
    return [lax.complex(next(left), next(left)) if d.kind == "c" else next(left) for d in dtypes]


def _power_of_two(exponent: Array, dtype: np.dtype) -> Array:
    info = jnp.finfo(dtype)
    field = exponent.astype(f"int{info.bits}") + (info.maxexp - 1)
    return lax.bitcast_convert_type(field << info.nmant, dtype)


def _is_zero(number: Parts) -> Array:
    return functools.reduce(jnp.logical_and, (x == 0 for x in number))


def _product(a: Parts, b: Parts) -> list[Array]:
    if len(a) == 1:
        return [a[0] * b[0]]
    return [a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]]
