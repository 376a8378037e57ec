"""What a translation read from outside its function, and whether any of that has changed."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from sequince.arrays import backend

_LIBRARIES = "numpy", "scipy"
_PLAIN = frozenset({bool, int, float, str, type(None), range})


class Inputs:
    """Each look-up of a variable, an attribute or an item, with a summary of what it gave."""

    def __init__(self) -> None:
        self._reads: dict[Hashable, tuple[Callable[[], Any], object]] = {}
        self.objects: list[object] = []
        """All that was read, with what it contains. Keeping it stops an id from being reused."""

    def read(self, look_up: Callable[..., Any], owner: object, key: object = None) -> Any:
        """`look_up(owner, key)`, which `have_changed` will repeat."""
        value = look_up(owner, key)
        # Data that was read is summarised whole, and what was computed from it follows from that.
        is_data = isinstance(owner, np.ndarray | np.generic | tuple | list) or _is_pandas(owner)
        is_library = isinstance(owner, ModuleType) and owner.__name__.startswith(_LIBRARIES)
        if not (is_data or is_library or (place := (look_up, id(owner), repr(key))) in self._reads):
            self._reads[place] = partial(look_up, owner, key), _summary(value, self.objects)
        return value

    def have_changed(self) -> bool:
        try:
            return any(_summary(again(), []) != before for again, before in self._reads.values())
        except (LookupError, AttributeError, ValueError):
            return True  # The next translation says what is missing.


def _is_pandas(value: object) -> bool:
    return hasattr(type(value), "iloc")


def _summary(value: Any, objects: list[object]) -> object:
    """Something that compares equal for as long as `value` means the same to a density."""
    if type(value) in _PLAIN or isinstance(value, np.generic):
        return repr(value)
    objects.append(value)
    parts: Any
    match value:
        case ModuleType():
            return id(value)
        case np.ma.MaskedArray():
            parts = value.data, value.mask
        case np.ndarray() if not value.dtype.hasobject:
            return type(value), value.dtype, value.shape, value.strides, value.tobytes("A")
        case FunctionType():
            defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
            return value, value.__code__, [_summary(part, objects) for part in defaults]
        case np.ndarray() | Sequence():
            parts = value.tolist() if isinstance(value, np.ndarray) else value
            if _PLAIN.issuperset(map(type, parts)):
                return type(value), tuple(parts)
        case dict():
            parts = [list(value)]
        case MethodType():
            parts = value.__func__, value.__self__
        case partial():
            parts = value.func, value.args, list(value.keywords.items())
        case _ if _is_pandas(value):
            columns = [column for _, column in value.items()] if value.ndim > 1 else [value]
            dtypes = [column.dtype.name for column in columns]
            parts = [dtypes, *map(np.asarray, (*value.axes, *columns))]
        case _ if backend.is_array(value):
            parts = [backend.to_numpy(value)]
        case _ if hasattr(type(value), "__array__") and hasattr(type(value), "shape"):
            parts = [np.asarray(value)]
        case _:
            return id(value)
    identity = id(value) if isinstance(value, dict) else type(value)
    return identity, [_summary(part, objects) for part in parts]
