"""The hook by which an installed package replaces hot primitives for CuPy arrays."""

import sys
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

ENTRY_POINTS = "sequince.fused_kernels"
"""The entry "cupy" maps the names of `fusable` functions to their replacements."""


def fusable(plain: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Offer each call to a replacement first, which may decline by returning `NotImplemented`."""

    @wraps(plain)
    def dispatch(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        if "cupy" in sys.modules and (fused := _replacements().get(plain.__name__)):
            result = fused(*arguments, **keywords)
            if result is not NotImplemented:
                return result
        return plain(*arguments, **keywords)

    return dispatch


@cache
def _replacements() -> Mapping[str, Callable[..., Any]]:
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINTS, name="cupy"):
        return entry.load()
    return {}
