"""Checks on the arguments of public functions."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

from sequince.arrays.memory import Place, memory_limit
from sequince.errors import ArgumentError, MemoryLimitError

T = TypeVar("T")

_ALWAYS_FITS = 2**17


def require_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int. A whole float such as `1e4` is accepted."""
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not is_whole or value < minimum:
        raise ArgumentError(f"{name} must be a whole number, at least {minimum}; got {value!r}.")
    return int(value)


def require_between(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, closed: bool = False
) -> float:
    """Return `value` as a float in (low, high), or in [low, high] if `closed`."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if low < number < high or (closed and number in (low, high)):
            return number
    interval = f"[{low:g}, {high:g}]" if closed else f"({low:g}, {high:g})"
    raise ArgumentError(f"{name} must be a number in {interval}; got {value!r}.")


def require_callable(name: str, value: Any) -> None:
    """Refuse what cannot be called."""
    if not callable(value):
        raise ArgumentError(f"{name} must be callable; got {type(value).__name__}.")


def choose(name: str, value: Any, options: Mapping[str, T]) -> T:
    """Look up a named option."""
    if isinstance(value, str) and value in options:
        return options[value]
    raise ArgumentError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")


def require_memory(num_bytes: float, request: str, remedy: str, like: Place = None) -> None:
    """Refuse a request that cannot fit, before the operating system kills the process for it.

    Args:
        num_bytes: The size of the request.
        request: What is asked for, as the subject of a sentence.
        remedy: A sentence that says what to do.
        like: An array on the device that must hold it, or "jax" for JAX's default device.
    """
    # Asking for the limits takes microseconds, which would show in small calls.
    if num_bytes > _ALWAYS_FITS and num_bytes > (limit := memory_limit(like))[0]:
        raise MemoryLimitError(
            f"{request} needs about {num_bytes / 2**30:,.1f} GiB of memory, and {limit[1]} "
            f"{limit[0] / 2**30:,.1f} GiB. {remedy}"
        )
