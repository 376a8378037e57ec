"""NumPy's elementwise operations, with broadcasting. Each takes the program first."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from sequince_gpu.compiler.program import (
    BOOL,
    FLOAT,
    INT,
    Lazy,
    Number,
    Program,
    as_number,
)


def broadcast(program: Program, function: Callable[..., Number], *operands: Any) -> Any:
    arrays = [program.as_lazy(operand) for operand in operands]
    shape = np.broadcast_shapes(*(array.shape for array in arrays))

    def element(array: Lazy, indices: tuple[Any, ...]) -> Number:
        own = zip(indices[len(shape) - len(array.shape) :], array.shape, strict=True)
        return program.named(array.at(*(0 if size == 1 else index for index, size in own)))

    return array_or_number(shape, lambda *indices: function(*(element(a, indices) for a in arrays)))


def array_or_number(
    shape: tuple[int, ...], at: Callable[..., Any], view_of: Lazy | None = None
) -> Any:
    return (
        Lazy(shape, at, memory=object() if view_of is None else view_of.memory) if shape else at()
    )


def formula(template: str, least: int = FLOAT, result: int | None = None) -> Callable[..., Any]:
    """An elementwise operation, whose operands are cast to one kind, `least` or wider."""

    def apply(program: Program, *operands: Any) -> Any:
        def of_numbers(*numbers: Number) -> Number:
            kind = max(least, *(number.kind for number in numbers))
            code = template.format(*(number.cast(kind) for number in numbers))
            return program.let(code, kind if result is None else result)

        if f"{{{len(operands) - 1}}}" not in template or f"{{{len(operands)}}}" in template:
            raise TypeError("this number of arguments is not supported")
        return broadcast(program, of_numbers, *operands)

    return apply


subtract, divide = formula("{0} - {1}", INT), formula("{0} / {1}")
minimum = formula("{0} if ({0} < {1}) | ({0} != {0}) else {1}", BOOL)
maximum = formula("{0} if ({0} > {1}) | ({0} != {0}) else {1}", BOOL)
floor_divide, remainder = formula("{0} // {1}", INT), formula("{0} % {1}", INT)
as_float = formula("{0}")
add_in_any_order = formula("simd.add({0}, {1})")


def add(program: Program, left: Any, right: Any) -> Any:
    def of_numbers(first: Number, second: Number) -> Number:
        # Two comparisons of NumPy's add as a logical or, and two of Python's as integers.
        if first.kind == second.kind == BOOL:
            raise TypeError("adding two Booleans is ambiguous; use | or int()")
        return formula("{0} + {1}", INT)(program, first, second)

    return broadcast(program, of_numbers, left, right)


def _require_64_bits(program: Program, value: str) -> None:
    program.give_up_if(f"not np.abs({value}) < {2.0**63}")


def multiply(program: Program, left: Any, right: Any) -> Any:
    def of_numbers(first: Number, second: Number) -> Number:
        # Python's integers never overflow, and a running factorial passes 64 bits at 21.
        if first.kind == second.kind == INT:
            _require_64_bits(program, f"{first.cast(FLOAT)} * {second.cast(FLOAT)}")
        return formula("{0} * {1}", INT)(program, first, second)

    return broadcast(program, of_numbers, left, right)


def square(program: Program, values: Any) -> Any:
    return broadcast(program, lambda number: multiply(program, number, number), values)


def as_integer(program: Program, values: Any) -> Any:
    def of_number(number: Number) -> Number:
        if number.kind == FLOAT:
            _require_64_bits(program, number.code)
        return program.let(number.cast(INT), INT)

    return broadcast(program, of_number, values)


def clip(program: Program, values: Any, low: Any, high: Any) -> Any:
    values = values if low is None else maximum(program, values, low)
    return values if high is None else minimum(program, values, high)


def power(program: Program, base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and exponent in (2, 3, 4):
        return formula(" * ".join(["{0}"] * int(exponent)))(program, base)
    # As a literal, an exponent such as 0.5 lets the compiler choose a quicker function.
    if isinstance(exponent, int | float) and exponent in (-1, 0.5):
        return formula(f"{{0}} ** {float(exponent)}")(program, base)

    def of_numbers(first: Number, second: Number) -> Number:
        # A power of whole numbers may serve as a count, so it must be exact.
        is_whole = FLOAT not in (first.kind, second.kind)
        return formula("{0} ** {1}" if is_whole else "simd.power({0}, {1})")(program, first, second)

    return broadcast(program, of_numbers, base, exponent)


def where(program: Program, condition: Any, chosen: Any, other: Any) -> Any:
    def of_numbers(test: Number, first: Number, second: Number) -> Number:
        kind = max(first.kind, second.kind)
        return program.let(
            f"{first.cast(kind)} if {test.cast(BOOL)} else {second.cast(kind)}", kind
        )

    return broadcast(program, of_numbers, condition, chosen, other)


def bitwise(template: str) -> Callable[..., Any]:
    def apply(program: Program, *operands: Any) -> Any:
        def of_numbers(*numbers: Number) -> Number:
            if any(number.kind != BOOL for number in numbers):
                raise TypeError("&, |, ^ and ~ are supported between comparisons only")
            return program.let(template.format(*(number.code for number in numbers)), BOOL)

        return broadcast(program, of_numbers, *operands)

    return apply


both, either = bitwise("{0} & {1}"), bitwise("{0} | {1}")


def as_array(program: Program, values: Any, dtype: Any = None) -> Any:
    """A copy, as `np.array` makes."""
    if dtype not in (None, float, np.float64):
        raise TypeError("a density computes in float64")
    return broadcast(program, as_number, values) if dtype is None else as_float(program, values)


def as_view(program: Program, values: Any, dtype: Any = None) -> Any:
    """As `as_array`, but the result may be `values` itself, as with `np.asarray`."""
    array = as_array(program, values, dtype)
    return replace(array, memory=values.memory) if isinstance(values, Lazy) else array
