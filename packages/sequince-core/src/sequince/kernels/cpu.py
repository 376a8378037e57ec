"""The CPU back end, which compiles kernels with Numba and keeps them on disk."""

import contextlib
import functools
import hashlib
import math
import operator
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from llvmlite import ir  # type: ignore[import-untyped, unused-ignore]
from numba.extending import intrinsic, overload
from numpy.typing import DTypeLike

from sequince.arrays.arguments import require_memory
from sequince.arrays.types import Array, HostArray
from sequince.errors import ArgumentError
from sequince.kernels.backends import Kernel
from sequince.kernels.random import multiply_wide
from sequince.kernels.source import calls_numba, fingerprint, substituted

# Kernels allocate nothing, so they do without reference counts, which cost more than a proposal.
# There is no fast-math: fusing or reordering operations would make results depend on the CPU.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}

_CONTAINERS = numba.types.Array, numba.types.BaseTuple

# Numba's floor_divide floors the rounded quotient, so that 1.0 by 0.1 is 10. Its // is NumPy's.
_NUMPY = ModuleType("numpy")
vars(_NUMPY).update(vars(np), floor_divide=operator.floordiv)
_STAND_INS: dict[int, object] = {id(np): _NUMPY, id(np.floor_divide): operator.floordiv}

_helpers: dict[tuple[FunctionType, str], FunctionType] = {}
_loops: dict[tuple[Any, ...], Callable[..., Any]] = {}


class CPUBackend:
    """Runs the work items one after another, on NumPy arrays."""

    def asarray(self, array: Array) -> HostArray:
        return np.asarray(array)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> HostArray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        require_memory(size, f"An array of shape {shape}", "Ask for less.")
        return np.empty(shape, dtype)

    def prepare(self, kernel: Kernel, size: int, *arguments: object) -> Callable[[], object]:
        if not isinstance(kernel, FunctionType):
            raise ArgumentError(f"A kernel must be a plain Python function; got {kernel!r}.")
        # Numba takes longer to find the types than a small launch takes to run.
        key = kernel, fingerprint(kernel), *map(_kind_of, arguments)
        if (loop := _loops.get(key)) is None:
            loop = _loops[key] = compile_for(_loop_over(kernel), size, arguments)
        return functools.partial(loop, size, arguments)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    def active(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()


def _kind_of(argument: Any) -> Any:
    if type(argument) is np.ndarray:
        return argument.dtype, argument.ndim, argument.flags.num
    with contextlib.suppress(ValueError):  # Compiling will fail too, and say why.
        return numba.typeof(argument)


_kernel: Kernel


def _each_item(size: int, arguments: tuple[object, ...]) -> None:
    for item in range(size):
        _kernel(item, *arguments)  # noqa: F821


def _loop_over(kernel: Kernel) -> FunctionType:
    # A closure would do, but Numba pickles its contents into the key of its cache.
    loop = FunctionType(_each_item.__code__, {"__name__": __name__, "_kernel": kernel})
    loop.__qualname__ = kernel.__qualname__
    return loop


def compile_for(function: Callable[..., Any], *arguments: object) -> Callable[..., Any]:
    """`function` and its helpers as machine code, for arguments of exactly these types.

    The result does not check its arguments' types, and does not keep its arrays alive.
    """
    try:
        return _compile(function, fingerprint(function), tuple(map(numba.typeof, arguments)))
    except (numba.core.errors.NumbaError, ValueError) as error:
        raise ArgumentError(
            f"{function.__qualname__} cannot be compiled as a kernel for these arguments. {error}"
        ) from error


@functools.cache
def _compile(function: FunctionType, version: str, signature: Any) -> Callable[..., Any]:
    # Numba's cache misses edits to helpers in other files, and two processes that add different
    # signatures to one entry can swap them. A name for each version and signature avoids both.
    entry = hashlib.sha256(f"{version}{signature}{_OPTIONS}".encode()).hexdigest()[:20]
    return compile_cached(_frozen(function, entry), signature, _OPTIONS, not calls_numba(function))


def compile_cached(
    function: Callable[..., Any], signature: Any, options: dict[str, Any], cache: bool = True
) -> Callable[..., Any]:
    """`function` as machine code for one signature, through Numba's disk cache if that works."""
    # With nowhere to write, Numba raises RuntimeError; on a full disk, OSError.
    with contextlib.suppress(RuntimeError, OSError):
        compiled = numba.njit(cache=cache, **options)(function)
        try:
            return compiled.compile(signature)
        except numba.core.errors.NumbaError:
            raise
        except Exception:
            # A crash or a full disk can leave a cache file empty or garbled. This resets the entry.
            compiled.recompile()
            return compiled.compile(signature)
    return numba.njit(**options)(function).compile(signature)


def _frozen(function: FunctionType, version: str, callers: tuple[object, ...] = ()) -> FunctionType:
    """A copy that calls today's helpers. Numba compiles a function once, whatever changes after."""

    def substitute(value: Any) -> Any:
        if not isinstance(value, FunctionType) or value is multiply_wide:
            return _STAND_INS.get(id(value), value)
        if value in (chain := (*callers, function)):
            raise ValueError(f"{value.__name__} calls itself.")
        if (key := (value, fingerprint(value))) not in _helpers:
            _helpers[key] = _registered(_frozen(value, key[1], chain))
        return _helpers[key]

    code, outside = function.__code__, substituted(function, substitute)
    scope = outside | {"__name__": function.__module__}
    cells = tuple(CellType(outside[name]) for name in code.co_freevars)
    copy = FunctionType(code, scope, argdefs=function.__defaults__, closure=cells)
    # The linker would merge two versions of a helper that had one name.
    copy.__qualname__ = f"{function.__qualname__.rpartition('.')[2].strip('<>')}_{version}"
    return copy


def _registered(helper: FunctionType) -> FunctionType:
    # A call copies about ten words for each array, so helpers that take arrays are inlined.
    def with_arrays(*types: object) -> FunctionType | None:
        return helper if any(isinstance(kind, _CONTAINERS) for kind in types) else None

    def without_arrays(*types: object) -> FunctionType | None:
        return None if with_arrays(*types) else helper

    overload(helper, jit_options=_OPTIONS | {"forceinline": True}, strict=False)(with_arrays)
    overload(helper, jit_options=_OPTIONS, strict=False)(without_arrays)
    return helper


def _wide_multiply(typing_context: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, factors: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(factor, wide) for factor in factors))
        halves = [builder.lshr(product, wide(64)), product]
        words = [builder.trunc(half, ir.IntType(64)) for half in halves]
        return context.make_tuple(builder, signature.return_type, words)

    return numba.types.UniTuple(numba.uint64, 2)(numba.uint64, numba.uint64), generate


_one_instruction = intrinsic(_wide_multiply)
overload(multiply_wide, jit_options=_OPTIONS, strict=False)(
    lambda left, right: lambda left, right: _one_instruction(left, right)
)
