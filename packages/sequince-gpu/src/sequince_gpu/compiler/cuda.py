"""Portable kernels as CUDA source. Every use of the experimental `cupyx.jit` is in this file."""

import ast
import inspect
import io
import math
import re
import textwrap
import tokenize
from functools import cache, reduce
from itertools import pairwise
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from sequince.errors import ArgumentError
from sequince.kernels import Kernel, fingerprint, helpers_of, substituted
from sequince.kernels.random import multiply_wide
from sequince_gpu.compiler.definitions import define
from sequince_gpu.errors import TranslationError
from sequince_gpu.runtime import import_cupy

ENTRY = "launch_items"

# Without fused multiply-adds the arithmetic rounds as the CPU's does. NDEBUG removes a check that
# CuPy makes of the strides whenever a kernel takes a row, and that empty arrays need not pass.
_OPTIONS = ("--fmad=false", "-DNDEBUG")

_WRAPPER = """\
#include <cupy/carray.cuh>
#include <cupy/math_constants.h>
{division}
{code}
extern "C" __global__ void {entry}(long long size{parameters}) {{
  long long item = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (item < size) {name}(item{arguments});
}}
"""

# CuPy floors the rounded quotient, so that its 1.0 // 0.1 is 10. NumPy starts from the exact
# remainder, and gets 9.
_DIVISION = """\
template <typename T> __device__ T float_remainder(T x, T y) {
  T rest = fmod(x, y);
  return rest == 0 ? copysign(rest, y) : (rest < 0) == (y < 0) ? rest : rest + y;
}
template <typename T> __device__ T float_quotient(T x, T y) {
  T rest = fmod(x, y), near = (x - rest) / y - (rest != 0 && (rest < 0) != (y < 0));
  if (y == 0) return x / y;
  return near == 0 ? copysign(near, x / y) : floor(near) + (near - floor(near) > 0.5);
}
template <typename X, typename Y> __device__ auto quotient(X x, Y y) { return _floor_divide(x, y); }
__device__ float quotient(float x, float y) { return float_quotient(x, y); }
__device__ double quotient(double x, double y) { return float_quotient(x, y); }"""

_EDITS = {
    "return in0 - _floor_divide(in0, in1) * in1;": "return float_remainder<out0_type>(in0, in1);",
    "(_floor_divide(": "(quotient(",
    # No kernel takes float16, whose header is slow to compile.
    '#include "cupy/float16.cuh"\n': "",
}


class ArgumentType(NamedTuple):
    """What a compiled kernel depends on. `ndim` is None for a number."""

    dtype: Any
    ndim: int | None = None
    contiguous: bool = True
    small: bool = True
    """Whether every offset in bytes fits in 32 bits."""


class Source(NamedTuple):
    code: str
    name: str
    options: tuple[str, ...]


def type_of(argument: Any) -> ArgumentType:
    """The type of a NumPy scalar, or of an array of NumPy or CuPy."""
    if argument.dtype.kind not in "biuf" or argument.dtype == np.float16:
        raise ArgumentError(
            f"A kernel takes Booleans, integers, float32 and float64; got {argument.dtype}."
        )
    if isinstance(argument, np.generic):
        return ArgumentType(argument.dtype)
    if max(argument.shape[:-1], default=0) >= 2**31:
        raise ArgumentError(f"CuPy indexes rows with 32 bits; got shape {argument.shape}.")
    contiguous = argument.flags.c_contiguous
    small = contiguous and argument.nbytes < 2**31
    return ArgumentType(argument.dtype, argument.ndim, contiguous, small)


def translate(kernel: Kernel, types: tuple[ArgumentType, ...]) -> Source:
    """A CUDA kernel that takes the number of work items, then arguments of these types."""
    if not isinstance(kernel, FunctionType):
        raise ArgumentError(f"A kernel must be a plain Python function; got {kernel!r}.")
    return _translate(kernel, fingerprint(kernel), types)


@cache
def _translate(kernel: Kernel, _version: str, types: tuple[ArgumentType, ...]) -> Source:
    import_cupy()
    from cupyx.jit import _compile, _cuda_types

    c_types = [
        _cuda_types.Scalar(kind.dtype) if kind.ndim is None else _cuda_types.CArray(*kind)
        for kind in (ArgumentType(np.int64), *types)
    ]
    function = _device_functions(kernel)[kernel]._func
    try:
        result = _compile.transpile(function, ["__device__"], "numpy", c_types, None)
    except Exception as error:
        raise _locate(error, kernel) from error
    code = _WRAPPER.format(
        division=_DIVISION,
        code=reduce(lambda text, edit: text.replace(*edit), _EDITS.items(), result.code),
        entry=ENTRY,
        name=result.func_name,
        parameters="".join(f", {kind} a{index}" for index, kind in enumerate(c_types[1:])),
        arguments="".join(f", a{index}" for index in range(len(types))),
    )
    return Source(code, ENTRY, (*result.options, *_OPTIONS))


def _device_functions(kernel: Kernel) -> dict[Any, Any]:
    """For the kernel and each helper, a copy that sees CuPy as `np`, and the other copies."""
    from cupyx.jit._interface import _JitRawKernel

    originals = helpers_of(kernel)
    copies = {
        function: _JitRawKernel(
            _copy(_multiply_wide if function is multiply_wide else function), "numpy", True
        )
        for function in originals
    }
    floats = {name: _c_function(name, np.float64) for name in ("lgamma", "erf", "erfc")}
    modules = {id(np): import_cupy(), id(math): SimpleNamespace(**vars(math) | floats)}
    stand_ins = modules | {id(function): copy for function, copy in copies.items()}
    for function, copy in copies.items():
        copy._func.__globals__.update(
            substituted(function, lambda value: stand_ins.get(id(value), value)),
            _upper_half=_c_function("__umul64hi", np.uint64),
        )
    return copies


_upper_half: Any = None


def _multiply_wide(left: Any, right: Any) -> Any:
    return _upper_half(left, right), left * right


def _c_function(name: str, dtype: Any) -> Any:
    """A function of CUDA's own whose arguments and result have one type."""
    from cupyx.jit._cuda_types import Scalar
    from cupyx.jit._internal_types import BuiltinFunc, Data

    def call(_self: Any, environment: Any, *arguments: Any) -> Any:
        codes = (f"({Scalar(dtype)})({Data.init(value, environment).code})" for value in arguments)
        return Data(f"{name}({', '.join(codes)})", Scalar(dtype))

    return type(name, (BuiltinFunc,), {"call": call})()


def _copy(function: Any) -> Any:
    """`function` with globals of its own, and with names that are safe in C++."""
    filename, first = function.__code__.co_filename, function.__code__.co_firstlineno
    try:
        source = textwrap.dedent(inspect.getsource(function))
    except OSError as error:
        raise TranslationError.at(filename, first, "its source is not in a file.") from error
    if not source.startswith("def "):
        raise TranslationError.at(filename, first, "write it with def, and with no decorator.")
    for node in ast.walk(ast.parse(source)):
        # CuPy would accept this, and read memory before the array.
        if isinstance(node, ast.Subscript) and re.search(r"(^|, |\()-\d", ast.unparse(node.slice)):
            raise TranslationError.at(filename, first + node.lineno - 1, "an index is negative.")
    renamed = _rename(source, {function.__code__.co_name, *function.__code__.co_varnames})
    return define(renamed, _safe_name(function.__code__.co_name), {})


def _safe_name(name: str) -> str:
    # A name may be a C++ keyword or not ASCII, and CuPy replaces "in1" even inside "bin1".
    escaped = name.encode("ascii", "backslashreplace").decode().replace("\\", "_")
    return re.sub(r"(in|out)(\d)", r"\1_\2", escaped) + "_"


def _rename(source: str, names: set[str]) -> str:
    lines = source.splitlines(keepends=True)
    tokens = list(tokenize.generate_tokens(io.StringIO(source).readline))
    for before, token in reversed(list(pairwise(tokens))):
        if token.type == tokenize.NAME and token.string in names and before.string != ".":
            (row, start), (_, stop) = token.start, token.end
            line = lines[row - 1]
            lines[row - 1] = line[:start] + _safe_name(token.string) + line[stop:]
    return "".join(lines)


def _locate(error: Exception, kernel: Kernel) -> TranslationError:
    """CuPy appends a listing of each function, innermost first, with ">" at the fault."""
    found = re.search(r"\n\n([ >] def (\w+)\(.*?)^>", str(error), re.DOTALL | re.MULTILINE)
    named = {_safe_name(function.__code__.co_name): function for function in helpers_of(kernel)}
    if found is None or found[2] not in named:
        code, offset, reason = kernel.__code__, 0, str(error)
    else:
        code, offset = named[found[2]].__code__, found[1].count("\n")
        reason = str(error)[: found.start()]
    reason = f"{reason.rstrip('.') or 'CuPy refuses it'}. See the subset in docs/kernels.md."
    return TranslationError.at(code.co_filename, code.co_firstlineno + offset, reason)
