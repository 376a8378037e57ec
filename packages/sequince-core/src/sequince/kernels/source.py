"""What a kernel is made of: the helpers that it calls and the constants that it reads.

A compiler fixes both in the machine code, so every cache is keyed by their `fingerprint`.
"""

import hashlib
import operator
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

# Each back end has its own versions of these modules' functions.
_LIBRARIES = "math", "numpy", "numba", "scipy"


def outside_names(function: Callable[..., object]) -> dict[str, Any]:
    """The globals and closure variables that `function` reads, by name.

    Examples:
        >>> from sequince.kernels import outside_names
        >>> scale = 2.0
        >>> outside_names(lambda x: scale * x)
        {'scale': 2.0}
    """
    return {name: get() for name, get in _getters(function)}


def helpers_of(kernel: Callable[..., object]) -> list[FunctionType]:
    """`kernel`, then each plain function that it calls, directly or not, as `f()` or `module.f()`.

    Examples:
        >>> from sequince.kernels import helpers_of, random
        >>> [function.__name__ for function in helpers_of(random.below)]
        ['below', 'multiply_wide']
    """
    found: list[Any] = [kernel]
    for function in found:
        for value in (get() for get in _reads(function)):
            if isinstance(value, FunctionType) and value not in found:
                found.append(value)
    return found


def fingerprint(kernel: Callable[..., object]) -> str:
    """A key for compile caches, which changes with the code or constants of `kernel` or a helper.

    It is quick enough to ask for at each launch, and the same in every process unless the kernel
    calls a function that Numba has compiled.

    Examples:
        >>> from sequince.kernels import fingerprint
        >>> fingerprint(lambda x: x + 1) == fingerprint(lambda x: x + 2)
        False
    """
    return _version_of(kernel).fingerprint()


def calls_numba(kernel: Callable[..., object]) -> bool:
    """Whether `kernel` calls a function that its author compiled, whose constants Numba fixed."""
    return any(hasattr(get(), "py_func") for f in helpers_of(kernel) for get in _reads(f))


def substituted(function: FunctionType, substitute: Callable[[Any], Any]) -> dict[str, Any]:
    """`outside_names(function)`, with `substitute` applied to each helper, constant and library.

    A module of the user's becomes a new one, which holds the substitutes of what is read from it.

    Examples:
        >>> from sequince.kernels import substituted
        >>> scale = 2.0
        >>> substituted(lambda x: scale * x, str)
        {'scale': '2.0'}
    """

    def visit(value: Any, owners: tuple[Any, ...]) -> Any:
        if not (attributes := _attributes(value, function.__code__, owners)):
            return substitute(value)
        module = ModuleType(getattr(value, "__name__", "namespace"))
        vars(module).update({name: visit(get(), (*owners, value)) for name, get in attributes})
        return module if isinstance(value, ModuleType) else value

    return {name: visit(value, ()) for name, value in outside_names(function).items()}


_Getter = Callable[[], Any]


def _getters(function: Any) -> list[tuple[str, _Getter]]:
    code, scope = function.__code__, function.__globals__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    return [(name, partial(scope.get, name)) for name in _names(code) if name in scope] + [
        (name, partial(getattr, cell, "cell_contents")) for name, cell in cells
    ]


def _names(code: CodeType) -> list[str]:
    inner = (_names(part) for part in code.co_consts if isinstance(part, CodeType))
    return sorted(set(code.co_names).union(*inner))


def _attributes(value: Any, code: CodeType, owners: tuple[Any, ...]) -> list[tuple[str, _Getter]]:
    """The attributes that `code` may read from a module, a class or an object of settings."""
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    if isinstance(value, FunctionType) or str(home).partition(".")[0] in _LIBRARIES:
        return []
    if any(value is owner for owner in owners):
        return []
    held = getattr(value, "__dict__", {})
    return [(name, partial(held.get, name)) for name in _names(code) if name in held]


def _reads(function: Any) -> Iterator[_Getter]:
    """A function that looks it up again, for each outside value and attribute that is read."""

    def visit(getters: list[tuple[str, _Getter]], owners: tuple[Any, ...]) -> Iterator[_Getter]:
        for _, get in getters:
            yield get
            yield from visit(_attributes(get(), function.__code__, owners), (*owners, get()))

    return visit(_getters(function), ())


class _Version:
    """A kernel's fingerprint, which is computed again only if something that it read is new."""

    def __init__(self, kernel: Callable[..., object]) -> None:
        self._kernel = kernel
        self._latest = self._read()

    def fingerprint(self) -> str:
        getters, values, has_arrays, digest = self._latest
        if has_arrays or not all(map(operator.is_, map(operator.call, getters), values)):
            *_, digest = self._latest = self._read()
        return digest

    def _read(self) -> tuple[list[_Getter], list[Any], bool, str]:
        getters: list[_Getter] = []
        for function in helpers_of(self._kernel):
            getters += [partial(getattr, function, part) for part in ("__code__", "__defaults__")]
            getters += _reads(function)
        values = [get() for get in getters]
        digest = hashlib.sha256(repr(_describe(tuple(values))).encode()).hexdigest()[:20]
        return getters, values, _has_arrays(tuple(values)), digest


_version_of = lru_cache(1024)(_Version)


def _has_arrays(value: Any) -> bool:
    """An array can change and stay the same object."""
    if isinstance(value, tuple):
        return any(map(_has_arrays, value))
    return isinstance(value, np.ndarray)


def _describe(value: Any) -> Any:
    match value:
        case CodeType():
            return value.co_code, value.co_names, _describe(value.co_consts)
        case tuple():
            return getattr(value, "_fields", ()), [_describe(part) for part in value]
        case np.ndarray():
            return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).digest()
    if hasattr(value, "py_func"):
        return value.__name__, id(value)
    return getattr(value, "__name__", None) or repr(value)
