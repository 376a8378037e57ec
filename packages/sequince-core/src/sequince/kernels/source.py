"""What a kernel is made of: the helpers that it calls and the constants that it reads."""

import hashlib
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np


def outside_names(function: Any) -> dict[str, Any]:
    """The globals and closure variables that `function` reads."""
    code, scope = function.__code__, function.__globals__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    return {name: scope[name] for name in code.co_names if name in scope} | {
        name: cell.cell_contents for name, cell in cells
    }


def helpers_of(kernel: Any) -> list[Any]:
    """`kernel`, then each plain function that it calls by name, directly or not."""
    found = [kernel]
    for function in found:
        for value in outside_names(function).values():
            if isinstance(value, FunctionType) and value not in found:
                found.append(value)
    return found


def fingerprint(kernel: Any) -> str:
    """A key for compile caches. It changes with the code and constants of any helper."""
    parts = []
    for function in helpers_of(kernel):
        attributes = function.__code__.co_names
        parts += [_describe(function.__code__, ()), _describe(function.__defaults__, ())]
        parts += [_describe(value, attributes) for value in outside_names(function).values()]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _describe(value: Any, attributes: tuple[str, ...]) -> Any:
    match value:
        case CodeType():
            return value.co_code, value.co_names, _describe(value.co_consts, ())
        case tuple():
            return [_describe(part, attributes) for part in value]
        case np.ndarray():
            return value.dtype.str, value.shape, value.tobytes()
        case ModuleType():
            read = [vars(value)[name] for name in attributes if name in vars(value)]
            return value.__name__, [_describe(part, ()) for part in read]
    if callable(value):
        compiled_from = getattr(value, "py_func", None)
        return fingerprint(compiled_from) if compiled_from else getattr(value, "__name__", "")
    return repr(value)
