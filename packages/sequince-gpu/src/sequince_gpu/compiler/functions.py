"""The functions that a density may call on values that depend on its point."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg, special

from sequince_gpu.compiler import routines
from sequince_gpu.compiler.elementwise import (
    add,
    as_array,
    as_float,
    as_integer,
    as_view,
    bitwise,
    both,
    broadcast,
    clip,
    divide,
    either,
    floor_divide,
    formula,
    maximum,
    minimum,
    multiply,
    power,
    remainder,
    square,
    subtract,
    where,
)
from sequince_gpu.compiler.indexing import (
    concatenate,
    difference,
    enumerate_rows,
    ravel,
    rows_of,
    zip_rows,
)
from sequince_gpu.compiler.program import BOOL, FLOAT, INT, Number, Program
from sequince_gpu.compiler.reductions import (
    all_of,
    any_of,
    cumsum,
    extreme,
    largest,
    matmul,
    mean,
    reduction,
    smallest,
    solver,
    total_of,
)

_logaddexp = formula(
    "{0} + 0.6931471805599453 if {0} == {1} else "
    "({0} if {0} > {1} else {1}) + simd.log1p(simd.exp(-np.abs({0} - {1})))"
)


def _norm(program: Program, values: Any) -> Any:
    return FUNCTIONS[np.sqrt](program, total_of(program, square(program, values)))


def _full_like(program: Program, values: Any, value: Any) -> Any:
    def fill(like: Number, number: Number) -> Number:
        return program.let(number.cast(like.kind), like.kind)

    return broadcast(program, fill, values, value)


def _inlined(routine: Callable[..., Any]) -> Callable[..., Any]:
    return lambda program, *arguments, **named: program.inline(routine, arguments, named)


def _of_each(routine: Callable[..., Any]) -> Callable[..., Any]:
    return lambda program, *arrays: broadcast(
        program, lambda *numbers: program.inline(routine, numbers, {}), *arrays
    )


def _interp(program: Program, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    table = as_array(program, xp), as_array(program, fp), left, right
    return broadcast(program, lambda at: program.inline(routines.interp, (at, *table), {}), x)


_SAME_IN_MATH = "expm1 log2 log10 sqrt tan sinh cosh tanh asin acos atan"
_COMPARISONS = {
    np.less: "<",
    np.less_equal: "<=",
    np.greater: ">",
    np.greater_equal: ">=",
    np.equal: "==",
    np.not_equal: "!=",
}

_SOLVERS = np.linalg.solve, linalg.solve, linalg.solve_triangular, linalg.cho_solve
_ROUTINES_OF_ARRAYS = np.polyval, np.var, np.std, np.outer
_ROUTINES_OF_NUMBERS = np.sign, special.betaln, special.ndtr, special.log_ndtr

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(module, name): formula(f"np.{getattr(np, name).__name__}({{0}})")
        for module in (np, math)
        for name in _SAME_IN_MATH.split()
    },
    **{
        getattr(module, name): formula(f"simd.{name}({{0}})")
        for module in (np, math)
        for name in ("exp", "log", "log1p", "sin", "cos")
    },
    **{ufunc: formula(f"{{0}} {sign} {{1}}", INT, BOOL) for ufunc, sign in _COMPARISONS.items()},
    **dict.fromkeys((np.atan2, math.atan2), formula("np.arctan2({0}, {1})")),
    **dict.fromkeys((np.hypot, math.hypot), formula("np.hypot({0}, {1})")),
    **dict.fromkeys((math.lgamma, special.gammaln), formula("math.lgamma({0})")),
    **dict.fromkeys((math.erf, special.erf), formula("math.erf({0})")),
    **dict.fromkeys((math.erfc, special.erfc), formula("math.erfc({0})")),
    **dict.fromkeys((np.isfinite, math.isfinite), formula("np.abs({0}) < np.inf", result=BOOL)),
    **dict.fromkeys((np.isinf, math.isinf), formula("np.abs({0}) == np.inf", result=BOOL)),
    **dict.fromkeys((np.isnan, math.isnan), formula("{0} != {0}", result=BOOL)),
    **dict.fromkeys((abs, np.abs, np.fabs, math.fabs), formula("np.abs({0})", INT)),
    **dict.fromkeys((pow, np.power, math.pow), power),
    **dict.fromkeys((float, np.float64), as_float),
    **dict.fromkeys((int, np.int64), as_integer),
    **dict.fromkeys((np.dot, np.matmul), matmul),
    **dict.fromkeys((all, np.all), all_of),
    **dict.fromkeys((any, np.any), any_of),
    **dict.fromkeys((np.prod, math.prod), reduction(multiply, 1, INT)),
    **{solve: solver(solve) for solve in _SOLVERS},
    **{f: _inlined(getattr(routines, f.__name__)) for f in _ROUTINES_OF_ARRAYS},
    **{f: _of_each(getattr(routines, f.__name__)) for f in _ROUTINES_OF_NUMBERS},
    np.add: add,
    np.subtract: subtract,
    np.multiply: multiply,
    np.divide: divide,
    np.floor_divide: floor_divide,
    np.remainder: remainder,
    np.negative: formula("-{0}", INT),
    np.positive: formula("{0}", INT),
    np.square: square,
    np.floor: formula("np.floor({0})"),
    np.ceil: formula("np.ceil({0})"),
    np.logaddexp: _logaddexp,
    special.expit: formula("1.0 / (1.0 + simd.exp(-{0}))"),
    special.xlogy: formula("0.0 if ({0} == 0) & ({1} == {1}) else {0} * simd.log({1})"),
    special.logsumexp: reduction(_logaddexp, -math.inf, FLOAT),
    np.bitwise_and: both,
    np.bitwise_or: either,
    np.bitwise_xor: bitwise("{0} != {1}"),
    np.invert: bitwise("not {0}"),
    np.logical_and: formula("({0} != 0) & ({1} != 0)", INT, BOOL),
    np.logical_or: formula("({0} != 0) | ({1} != 0)", INT, BOOL),
    np.logical_not: formula("{0} == 0", INT, BOOL),
    np.minimum: minimum,
    np.maximum: maximum,
    np.clip: clip,
    np.where: where,
    np.sum: total_of,
    np.mean: mean,
    np.max: largest,
    np.min: smallest,
    np.diff: difference,
    np.cumsum: cumsum,
    np.linalg.norm: _norm,
    np.array: as_array,
    np.copy: as_array,
    np.asarray: as_view,
    np.ravel: ravel,
    np.concatenate: concatenate,
    np.shape: lambda program, values: program.as_lazy(values).shape,
    np.full_like: _full_like,
    np.zeros_like: partial(_full_like, value=0),
    np.ones_like: partial(_full_like, value=1),
    np.interp: _interp,
    sum: lambda program, values: total_of(program, values, 0),
    # Unlike NumPy's, these keep the first argument if either is NaN.
    max: extreme(formula("{1} if {1} > {0} else {0}", BOOL), largest),
    min: extreme(formula("{1} if {1} < {0} else {0}", BOOL), smallest),
    len: lambda program, values: rows_of(program, values).shape[0],
    zip: zip_rows,
    enumerate: enumerate_rows,
}
