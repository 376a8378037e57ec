"""NumPy as an array API namespace, without the Python wrappers of its commonest functions.

For a few hundred particles, a wrapper takes longer than the work that it hands on.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from sequince.arrays.types import HostArray


def _reduction(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda array, axis=None, **options: ufunc.reduce(array, axis, **options)


def _clip(array: HostArray, low: float | None = None, high: float | None = None) -> HostArray:
    array = array if low is None else np.maximum(array, low)
    return array if high is None else np.minimum(array, high)


class _Namespace:
    def __init__(self) -> None:
        self.sum, self.max, self.min = map(_reduction, (np.add, np.maximum, np.minimum))
        self.any, self.all = map(_reduction, (np.logical_or, np.logical_and))
        self.clip = _clip
        self.take = lambda array, *rest, **options: array.take(*rest, **options)
        self.astype = lambda array, dtype, copy=True: array.astype(dtype, copy=copy)
        self.reshape = lambda array, shape: array.reshape(shape)

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, found := getattr(np, name))
        return found


NAMESPACE = _Namespace()
