"""Calling a Numba-compiled density from compiled code, with no Python and no GIL between points.

The sweep loop takes the density by address, so it is compiled once and not once for each density.
"""

import functools
from typing import Any

import numba
import numpy as np
from llvmlite import ir  # type: ignore[import-untyped, unused-ignore]
from numba.extending import intrinsic, is_jitted


def compile_rows(function: Any, dtype: Any) -> Any:
    """A C function `(points, values, rows, ndim) -> success`, or None if `function` has none."""
    return _compile_rows(function, np.dtype(dtype).type) if is_jitted(function) else None


@functools.lru_cache(16)
def _compile_rows(function: Any, dtype: Any) -> Any:
    def rows(points_address: Any, values_address: Any, size: int, ndim: int) -> int:
        points = numba.carray(points_address, (size, ndim), dtype)
        flat = numba.carray(points_address, (size * ndim,), dtype)
        values = numba.carray(values_address, (size,), np.float64)
        # One copy of the whole group costs far less than a copy of each point.
        original, failed = flat.copy(), False
        try:
            for row in range(size):
                values[row] = function(points[row])
        except Exception:
            failed = True
        for index in range(len(flat)):
            failed |= flat[index] != original[index]
        if failed:
            for index in range(len(flat)):
                flat[index] = original[index]
        return 0 if failed else 1

    if function.targetoptions.get("forceobj"):
        return None
    try:
        return numba.cfunc("int64(voidptr, voidptr, int64, int64)")(rows)
    except numba.core.errors.NumbaError:
        # Calling it from Python will either work, or give a better message.
        return None


def _call(context: Any, address: Any, points: Any, values: Any, size: Any, ndim: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word, pointer = ir.IntType(64), ir.IntType(8).as_pointer()
        prototype = ir.FunctionType(word, [pointer, pointer, word, word])
        target = builder.inttoptr(arguments[0], prototype.as_pointer())
        arrays = [builder.inttoptr(argument, pointer) for argument in arguments[1:3]]
        return builder.call(target, [*arrays, *arguments[3:]])

    return numba.int64(numba.int64, numba.uintp, numba.uintp, numba.int64, numba.int64), generate


call_address = intrinsic(_call)
