"""Numbers of 32 digits, on which the same engine runs the models that strain float64.

Each is the sum of two floats, the second under half a unit in the last place of the first (Dekker,
1971). NumPy holds the pair as a complex number. The names at the end replace those of
`instructions`, one number at a time.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.extending import lower_cast, overload

from smcx.gaussian.engine.instructions import OPTIONS, instruction, kernel, new_type

_NARROW = types.Number, types.Boolean
NUMBER = new_type(
    "Wide",
    ir.ArrayType(ir.DoubleType(), 2),
    can_convert_from=lambda _, __, other: Conversion.safe if isinstance(other, _NARROW) else None,
)
LANES, FINER = 1, 1e-15


@lower_cast(types.Number, NUMBER)  # type: ignore[untyped-decorator]
@lower_cast(types.Boolean, NUMBER)  # type: ignore[untyped-decorator]
def _widened(context: Any, builder: Any, kind: Any, _: Any, value: Any) -> Any:
    high = context.cast(builder, value, kind, types.float64)
    return cgutils.pack_array(builder, [high, high.type(0)])


_pair = instruction(NUMBER)(lambda builder, *parts: cgutils.pack_array(builder, parts))
_unpacked = instruction(types.UniTuple(types.float64, 2))(lambda builder, number: number)
_fma = instruction(types.float64)(lambda builder, *terms: builder.fma(*terms))


def _parts(number: Any) -> Any:
    """The high and low parts of a number of any type."""


@overload(_parts, jit_options=OPTIONS, strict=False)  # type: ignore[untyped-decorator]
def _typed_parts(kind: Any) -> Any:
    return (lambda x: _unpacked(x)) if kind == NUMBER else (lambda x: (1.0 * x, 0.0))


def _define(*functions: Callable[..., Any]) -> Callable[[Any], None]:
    """Give these functions a meaning where any argument is wide."""

    def register(meaning: Any) -> None:
        for function in functions:
            options = {"jit_options": OPTIONS, "strict": False}
            overload(function, **options)(lambda *kinds: meaning if NUMBER in kinds else None)

    return register


@kernel
def _sum(high: float, low: float) -> Any:
    # The error of an infinite result is NaN.
    total = high + low if math.isfinite(high) and math.isfinite(low) else high
    return _pair(total, low - (total - high) if math.isfinite(total + low) else 0.0)


@_define(operator.add, operator.iadd)
def _add(first: Any, second: Any) -> Any:
    (a, small_a), (b, small_b) = _parts(first), _parts(second)
    kept = (a + b) - a
    return _sum(a + b, (a - ((a + b) - kept)) + (b - kept) + (small_a + small_b))


@_define(operator.mul, operator.imul)
def _multiply(first: Any, second: Any) -> Any:
    (a, small_a), (b, small_b) = _parts(first), _parts(second)
    return _sum(a * b, _fma(a, b, -(a * b)) + (a * small_b + small_a * b))


@_define(operator.truediv)
def _divide(first: Any, second: Any) -> Any:
    guess = _parts(first)[0] / _parts(second)[0]
    return _sum(guess, _parts(first - repeated(guess) * second)[0] / _parts(second)[0])


@_define(math.sqrt)
def _root(number: Any) -> Any:
    guess = math.sqrt(_parts(number)[0])
    return _sum(guess, _parts(number - repeated(guess) * guess)[0] / (2 * guess))


_define(operator.neg)(lambda x: _pair(-_parts(x)[0], -_parts(x)[1]))
_define(operator.sub, operator.isub)(lambda x, y: x + -repeated(y))
_define(abs)(lambda x: -x if x < 0.0 else x)
_define(min)(lambda x, y: y if y < x else x)
_define(max)(lambda x, y: y if y > x else x)


def _by_high_part(function: Callable[..., Any]) -> Any:
    return lambda x: function(_parts(x)[0])


def _by_high_parts(function: Callable[..., Any]) -> Any:
    return lambda x, y: function(_parts(x)[0], _parts(y)[0])


_each: Any
for _each in (int, bool, operator.not_, math.isnan, math.isfinite, math.log, math.log2):
    _define(_each)(_by_high_part(_each))
for _each in (operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt):
    _define(_each)(_by_high_parts(_each))


@kernel
def repeated(number: Any) -> Any:
    return _pair(_parts(number)[0], _parts(number)[1])


@kernel
def load(matrix: Any, row: int, column: int) -> Any:
    return matrix[row, column]


@kernel
def store(matrix: Any, row: int, column: int, number: Any) -> None:
    matrix[row, column] = number


@kernel
def fused(first: Any, second: Any, addend: Any) -> Any:
    return first * second + addend


@kernel
def transpose_block(out: Any, source: Any, row: int, column: int) -> None:
    out[column, row] = source[row, column]
