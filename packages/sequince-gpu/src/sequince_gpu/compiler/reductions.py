"""Reductions, running sums and matrix products, as loops. Each takes the program first."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sequince_gpu.compiler.elementwise import (
    add,
    add_in_any_order,
    array_or_number,
    both,
    divide,
    either,
    maximum,
    minimum,
    multiply,
)
from sequince_gpu.compiler.indexing import ravel
from sequince_gpu.compiler.program import (
    BOOL,
    FLOAT,
    INT,
    LONG_LOOP,
    Lazy,
    Number,
    Program,
    as_number,
    is_known,
)


def reduction(combine: Callable[..., Any], start: Any, least: int) -> Callable[..., Any]:
    def apply(program: Program, values: Any, axis: int | None = None) -> Any:
        array = program.as_lazy(values)
        ndim = len(array.shape)
        axes = range(ndim) if axis is None else [normalize_axis_index(axis, ndim)]

        def at(*kept: Any) -> Number:
            total, remaining = program.new_name(), iter(kept)
            # The total's kind is that of the elements, which is not known until one is written.
            write_before = program.reserve()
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
                    add_in_any_order if (combine, kind, is_long) == (add, FLOAT, True) else combine
                )
                program.write(f"{total} = {step(program, *operands).code}")
            write_before(f"{total} = {as_number(start).cast(kind)}")
            return Number(total, kind)

        return array_or_number(
            tuple(n for index, n in enumerate(array.shape) if index not in axes), at
        )

    return apply


total_of, largest = reduction(add, 0, INT), reduction(maximum, -math.inf, FLOAT)
smallest = reduction(minimum, math.inf, FLOAT)
all_of, any_of = reduction(both, True, BOOL), reduction(either, False, BOOL)


def mean(program: Program, values: Any, axis: int | None = None) -> Any:
    shape = program.as_lazy(values).shape
    size = math.prod(shape) if axis is None else shape[axis]
    return divide(program, total_of(program, values, axis), size)


def cumsum(program: Program, values: Any, axis: int | None = None) -> Lazy:
    """Each use keeps a running total, so reading the elements in order takes linear time."""
    array = ravel(program, values) if axis is None else program.as_lazy(values)
    along = normalize_axis_index(axis or 0, len(array.shape))
    write_first = program.reserve()

    def at(*indices: Any) -> Number:
        total, count = program.new_name(), Number(program.new_name(), INT)
        last = as_number(indices[along]).code
        # Among several rows the total of the last use may belong to another, so it starts afresh.
        write_start = program.reserve() if len(indices) > 1 else write_first
        with program.block(f"if {count.code} > {last} + 1"):
            write_restart = program.reserve()
        with program.block(f"while {count.code} <= {last}"):
            term = as_number(
                array.at(*indices[:along], program.let(count.code, INT), *indices[along + 1 :])
            )
            kind = max(INT, term.kind)
            program.write(f"{total} = {total} + {term.cast(kind)}; {count.code} += 1")
        for write in write_start, write_restart:
            write(f"{total} = {as_number(0).cast(kind)}; {count.code} = 0")
        return program.let(total, kind)

    return Lazy(array.shape, at)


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

        return total_of(program, Lazy(second.shape[:1], term))

    return array_or_number(first.shape[:-1] + second.shape[1:], at)


def solver(solve: Callable[..., Any]) -> Callable[..., Any]:
    """A linear solver whose matrix is data, as a product with the inverse."""

    def apply(program: Program, matrix: Any, values: Any, *options: Any, **named: Any) -> Any:
        if not is_known(matrix):
            raise TypeError(f"the matrix of {solve.__name__} must not depend on the point")
        identity = np.eye(program.as_lazy(values).shape[0])
        return matmul(program, solve(matrix, identity, *options, **named), values)

    return apply


def extreme(pair: Callable[..., Any], whole: Callable[..., Any]) -> Callable[..., Any]:
    def apply(program: Program, first: Any, *rest: Any) -> Any:
        return reduce(partial(pair, program), rest, first) if rest else whole(program, first, 0)

    return apply
