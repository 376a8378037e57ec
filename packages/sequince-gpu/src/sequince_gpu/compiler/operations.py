"""NumPy's operations on values that depend on the point. Each takes the program first."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from scipy import special

from sequince_gpu.compiler.program import (
    BOOL,
    FLOAT,
    INT,
    LONG_LOOP,
    Lazy,
    Number,
    Program,
    as_number,
    is_array,
    is_known,
    labels_of,
)


def _broadcast(program: Program, function: Callable[..., Number], *operands: Any) -> Any:
    arrays = [program.as_lazy(operand) for operand in operands]
    shape = np.broadcast_shapes(*(array.shape for array in arrays))

    def element(array: Lazy, indices: tuple[Any, ...]) -> Number:
        own = zip(indices[len(shape) - len(array.shape) :], array.shape, strict=True)
        return program.named(array.at(*(0 if size == 1 else index for index, size in own)))

    return _array(shape, lambda *indices: function(*(element(a, indices) for a in arrays)))


def _array(shape: tuple[int, ...], at: Callable[..., Any]) -> Any:
    return Lazy(shape, at) if shape else at()


def _formula(template: str, least: int = FLOAT, result: int | None = None) -> Callable[..., Any]:
    """An elementwise operation, whose operands are cast to one kind, `least` or wider."""

    def apply(program: Program, *operands: Any) -> Any:
        def of_numbers(*numbers: Number) -> Number:
            kind = max(least, *(number.kind for number in numbers))
            code = template.format(*(number.cast(kind) for number in numbers))
            return program.let(code, kind if result is None else result)

        if f"{{{len(operands) - 1}}}" not in template or f"{{{len(operands)}}}" in template:
            raise TypeError("this number of arguments is not supported")
        return _broadcast(program, of_numbers, *operands)

    return apply


subtract, divide = _formula("{0} - {1}", INT), _formula("{0} / {1}")
_minimum = _formula("{0} if ({0} < {1}) | ({0} != {0}) else {1}", BOOL)
_maximum = _formula("{0} if ({0} > {1}) | ({0} != {0}) else {1}", BOOL)
_absolute = _formula("np.abs({0})", INT)
_as_float = _formula("{0}")
_add_in_any_order = _formula("simd.add({0}, {1})")


def add(program: Program, left: Any, right: Any) -> Any:
    def of_numbers(first: Number, second: Number) -> Number:
        # Two comparisons of NumPy's add as a logical or, and two of Python's as integers.
        if first.kind == second.kind == BOOL:
            raise TypeError("adding two Booleans is ambiguous; use | or int()")
        return _formula("{0} + {1}", INT)(program, first, second)

    return _broadcast(program, of_numbers, left, right)


def _require_64_bits(program: Program, value: str) -> None:
    program.give_up_if(f"not np.abs({value}) < {2.0**63}")


def multiply(program: Program, left: Any, right: Any) -> Any:
    def of_numbers(first: Number, second: Number) -> Number:
        # Python's integers never overflow, and a running factorial passes 64 bits at 21.
        if first.kind == second.kind == INT:
            _require_64_bits(program, f"{first.cast(FLOAT)} * {second.cast(FLOAT)}")
        return _formula("{0} * {1}", INT)(program, first, second)

    return _broadcast(program, of_numbers, left, right)


def _square(program: Program, values: Any) -> Any:
    return _broadcast(program, lambda number: multiply(program, number, number), values)


def _as_integer(program: Program, values: Any) -> Any:
    def of_number(number: Number) -> Number:
        if number.kind == FLOAT:
            _require_64_bits(program, number.code)
        return program.let(number.cast(INT), INT)

    return _broadcast(program, of_number, values)


def _clip(program: Program, values: Any, low: Any, high: Any) -> Any:
    values = values if low is None else _maximum(program, values, low)
    return values if high is None else _minimum(program, values, high)


def power(program: Program, base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and exponent in (2, 3, 4):
        return _formula(" * ".join(["{0}"] * int(exponent)))(program, base)
    return _formula("{0} ** {1}")(program, base, exponent)


def _where(program: Program, condition: Any, chosen: Any, other: Any) -> Any:
    def of_numbers(test: Number, first: Number, second: Number) -> Number:
        kind = max(first.kind, second.kind)
        return program.let(
            f"{first.cast(kind)} if {test.cast(BOOL)} else {second.cast(kind)}", kind
        )

    return _broadcast(program, of_numbers, condition, chosen, other)


def _bitwise(template: str) -> Callable[..., Any]:
    def apply(program: Program, *operands: Any) -> Any:
        def of_numbers(*numbers: Number) -> Number:
            if any(number.kind != BOOL for number in numbers):
                raise TypeError("&, |, ^ and ~ are supported between comparisons only")
            return program.let(template.format(*(number.code for number in numbers)), BOOL)

        return _broadcast(program, of_numbers, *operands)

    return apply


def _reduction(combine: Callable[..., Any], start: Any, least: int) -> Callable[..., Any]:
    def apply(program: Program, values: Any, axis: int | None = None) -> Any:
        array = program.as_lazy(values)
        ndim = len(array.shape)
        axes = range(ndim) if axis is None else [normalize_axis_index(axis, ndim)]

        def at(*kept: Any) -> Number:
            total, remaining = program.new_name(), iter(kept)
            # The total's kind is that of the elements, which is not known until one is written.
            program.write(f"{total} = ")
            first_line = len(program.lines) - 1
            with ExitStack() as loops:
                indices = [
                    loops.enter_context(program.loop(size)) if index in axes else next(remaining)
                    for index, size in enumerate(array.shape)
                ]
                element = as_number(array.at(*indices))
                kind = BOOL if least == BOOL else max(least, element.kind)
                operands = Number(total, kind), Number(element.cast(kind), kind)
                is_long = math.prod(array.shape[index] for index in axes) >= LONG_LOOP
                step = (
                    _add_in_any_order if (combine, kind, is_long) == (add, FLOAT, True) else combine
                )
                program.write(f"{total} = {step(program, *operands).code}")
            program.lines[first_line] += as_number(start).cast(kind)
            return Number(total, kind)

        return _array(tuple(n for index, n in enumerate(array.shape) if index not in axes), at)

    return apply


_sum, _largest = _reduction(add, 0, INT), _reduction(_maximum, -math.inf, FLOAT)
_smallest = _reduction(_minimum, math.inf, FLOAT)
_and, _or = _bitwise("{0} & {1}"), _bitwise("{0} | {1}")
_all, _any = _reduction(_and, True, BOOL), _reduction(_or, False, BOOL)


def _mean(program: Program, values: Any, axis: int | None = None) -> Any:
    shape = program.as_lazy(values).shape
    size = math.prod(shape) if axis is None else shape[axis]
    return divide(program, _sum(program, values, axis), size)


def _logsumexp(program: Program, values: Any, axis: int | None = None) -> Any:
    return _reduction(FUNCTIONS[np.logaddexp], -math.inf, FLOAT)(program, values, axis)


def _norm(program: Program, values: Any) -> Any:
    return FUNCTIONS[np.sqrt](program, _sum(program, _square(program, values)))


def matmul(program: Program, left: Any, right: Any) -> Any:
    first, second = program.as_lazy(left), program.as_lazy(right)
    ranks = {len(first.shape), len(second.shape)}
    if not ranks <= {1, 2} or first.shape[-1] != second.shape[0]:
        raise ValueError(f"cannot multiply shapes {first.shape} and {second.shape}")
    split = len(first.shape) - 1

    def at(*indices: Any) -> Any:
        def term(inner: Any) -> Any:
            factors = first.at(*indices[:split], inner), second.at(inner, *indices[split:])
            return multiply(program, *factors)

        return _sum(program, Lazy(second.shape[:1], term))

    return _array(first.shape[:-1] + second.shape[1:], at)


def _solve(program: Program, matrix: Any, values: Any) -> Any:
    if not is_known(matrix):
        raise TypeError("the matrix of solve must be data, and not depend on the point")
    return matmul(program, np.linalg.inv(matrix), values)


def _checked_index(program: Program, index: Any, size: int) -> Any:
    if is_known(index):
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of bounds for size {size}")
        return range(size)[index]
    if index.kind != INT:
        raise TypeError("an index must be an integer; in place of a mask, use np.where")
    program.give_up_if(f"({index.code} < {-size}) | ({index.code} >= {size})")
    return program.let(f"{index.code} + {size} if {index.code} < 0 else {index.code}", INT)


def subscript(program: Program, values: Any, key: Any) -> Any:
    """Integers, known slices, None and `...`; or one array of integers, alone."""
    if labels_of(values):
        raise TypeError("pandas looks up labels; convert the data with np.asarray")
    array = program.as_lazy(values)
    if is_array(key) and not isinstance(key, tuple):
        rows = program.as_lazy(key)
        rank, size = len(rows.shape), array.shape[0]
        return Lazy(
            rows.shape + array.shape[1:],
            lambda *at: array.at(_checked_index(program, rows.at(*at[:rank]), size), *at[rank:]),
        )
    parts = list(key) if isinstance(key, tuple) else [key]
    if any(map(is_array, parts)):
        raise TypeError("an array of indices must be the only index")
    spare = len(array.shape) - sum(part is not None and part is not ... for part in parts)
    if spare < 0:
        raise IndexError(f"too many indices for shape {array.shape}")
    gap = parts.index(...) if ... in parts else len(parts)
    parts[gap : gap + 1] = [slice(None)] * spare
    sizes = iter(array.shape)
    for position, part in enumerate(parts):
        if isinstance(part, slice):
            parts[position] = program.as_lazy(range(next(sizes))[part])
        elif part is not None:
            parts[position] = _checked_index(program, part, next(sizes))
    kept = [part for part in parts if part is None or isinstance(part, Lazy)]

    def at(*indices: Any) -> Any:
        given = (index for index, part in zip(indices, kept, strict=True) if part is not None)
        inner = (part for part in parts if part is not None)
        return array.at(*(p.at(next(given)) if isinstance(p, Lazy) else p for p in inner))

    return _array(tuple(1 if part is None else part.shape[0] for part in kept), at)


def rows_of(program: Program, values: Any) -> Lazy:
    """What iterating over `values` yields."""
    array = program.as_lazy(values)
    if not array.shape:
        raise TypeError("a number cannot be iterated over")
    return Lazy(array.shape[:1], lambda row: _array(array.shape[1:], partial(array.at, row)))


def _zip(program: Program, *sequences: Any, strict: bool = False) -> Lazy:
    columns = [rows_of(program, sequence) for sequence in sequences]
    shapes = {column.shape for column in columns}
    if strict and len(shapes) > 1:
        raise ValueError("zip's arguments differ in length")
    return Lazy(min(shapes), lambda row: tuple(column.at(row) for column in columns))


def _enumerate(program: Program, values: Any, start: int = 0) -> Lazy:
    return _zip(program, range(start, start + rows_of(program, values).shape[0]), values)


def _difference(program: Program, values: Any) -> Any:
    values = _as_array(program, values)
    later = subscript(program, values, np.s_[..., 1:])
    return subtract(program, later, subscript(program, values, np.s_[..., :-1]))


def _extreme(pair: Callable[..., Any], whole: Callable[..., Any]) -> Callable[..., Any]:
    def apply(program: Program, first: Any, *rest: Any) -> Any:
        return reduce(partial(pair, program), rest, first) if rest else whole(program, first, 0)

    return apply


def _as_array(program: Program, values: Any, dtype: Any = None) -> Any:
    if dtype not in (None, float, np.float64):
        raise TypeError("a density computes in float64")
    return _broadcast(program, as_number, values) if dtype is None else _as_float(program, values)


_SAME_IN_MATH = "expm1 log2 log10 sqrt sin cos tan sinh cosh tanh asin acos atan"
_COMPARISONS = {
    np.less: "<",
    np.less_equal: "<=",
    np.greater: ">",
    np.greater_equal: ">=",
    np.equal: "==",
    np.not_equal: "!=",
}

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(module, name): _formula(f"np.{getattr(np, name).__name__}({{0}})")
        for module in (np, math)
        for name in _SAME_IN_MATH.split()
    },
    **{
        getattr(module, name): _formula(f"simd.{name}({{0}})")
        for module in (np, math)
        for name in ("exp", "log", "log1p")
    },
    **{ufunc: _formula(f"{{0}} {sign} {{1}}", INT, BOOL) for ufunc, sign in _COMPARISONS.items()},
    **dict.fromkeys((np.atan2, math.atan2), _formula("np.arctan2({0}, {1})")),
    **dict.fromkeys((np.hypot, math.hypot), _formula("np.hypot({0}, {1})")),
    **dict.fromkeys((math.lgamma, special.gammaln), _formula("math.lgamma({0})")),
    **dict.fromkeys((math.erf, special.erf), _formula("math.erf({0})")),
    **dict.fromkeys((math.erfc, special.erfc), _formula("math.erfc({0})")),
    **dict.fromkeys((np.isfinite, math.isfinite), _formula("np.abs({0}) < np.inf", result=BOOL)),
    **dict.fromkeys((np.isinf, math.isinf), _formula("np.abs({0}) == np.inf", result=BOOL)),
    **dict.fromkeys((np.isnan, math.isnan), _formula("{0} != {0}", result=BOOL)),
    **dict.fromkeys((abs, np.abs, np.fabs, math.fabs), _absolute),
    **dict.fromkeys((pow, np.power, math.pow), power),
    **dict.fromkeys((float, np.float64), _as_float),
    **dict.fromkeys((int, np.int64), _as_integer),
    **dict.fromkeys((np.array, np.asarray), _as_array),
    **dict.fromkeys((np.dot, np.matmul), matmul),
    **dict.fromkeys((all, np.all), _all),
    **dict.fromkeys((any, np.any), _any),
    **dict.fromkeys((np.prod, math.prod), _reduction(multiply, 1, INT)),
    np.add: add,
    np.subtract: subtract,
    np.multiply: multiply,
    np.divide: divide,
    np.floor_divide: _formula("{0} // {1}", INT),
    np.remainder: _formula("{0} % {1}", INT),
    np.negative: _formula("-{0}", INT),
    np.positive: _formula("{0}", INT),
    np.square: _square,
    np.floor: _formula("np.floor({0})"),
    np.ceil: _formula("np.ceil({0})"),
    np.logaddexp: _formula(
        "{0} + 0.6931471805599453 if {0} == {1} else "
        "({0} if {0} > {1} else {1}) + simd.log1p(simd.exp(-np.abs({0} - {1})))"
    ),
    special.expit: _formula("1.0 / (1.0 + simd.exp(-{0}))"),
    special.xlogy: _formula("0.0 if ({0} == 0) & ({1} == {1}) else {0} * simd.log({1})"),
    special.logsumexp: _logsumexp,
    np.bitwise_and: _and,
    np.bitwise_or: _or,
    np.bitwise_xor: _bitwise("{0} != {1}"),
    np.invert: _bitwise("not {0}"),
    np.logical_and: _formula("({0} != 0) & ({1} != 0)", INT, BOOL),
    np.logical_or: _formula("({0} != 0) | ({1} != 0)", INT, BOOL),
    np.logical_not: _formula("{0} == 0", INT, BOOL),
    np.minimum: _minimum,
    np.maximum: _maximum,
    np.clip: _clip,
    np.where: _where,
    np.sum: _sum,
    np.mean: _mean,
    np.max: _largest,
    np.min: _smallest,
    np.diff: _difference,
    np.linalg.norm: _norm,
    np.linalg.solve: _solve,
    sum: lambda program, values: _sum(program, values, 0),
    # Unlike NumPy's, these keep the first argument if either is NaN.
    max: _extreme(_formula("{1} if {1} > {0} else {0}", BOOL), _largest),
    min: _extreme(_formula("{1} if {1} < {0} else {0}", BOOL), _smallest),
    len: lambda program, values: rows_of(program, values).shape[0],
    zip: _zip,
    enumerate: _enumerate,
}
