"""What every distribution in a prior provides."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from sequince.arrays import backend
from sequince.arrays.types import Array, HostArray
from sequince.errors import ConfigurationError

STEP = 1e-6
"""For finite differences in normal coordinates."""


class Distribution(ABC):
    """A map from `ndim` standard normal coordinates z to the columns x of an array of `shape`.

    Both have a row for each point. The parameters may have one too. Where they are invalid, x is
    NaN.
    """

    shape: tuple[int, ...] = ()
    is_discrete = False
    is_flat = False
    """Whether x is linear in its quantile."""
    support: tuple[Any, Any] = -math.inf, math.inf

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return self.size

    @abstractmethod
    def from_normal(self, z: Any) -> Any: ...

    @abstractmethod
    def to_normal(self, x: Any) -> Any: ...

    @abstractmethod
    def log_density(self, x: Any) -> Any:
        """Shape (n, any): the terms that add up to each point's."""

    def pull_back(self, z: HostArray, x: HostArray, gradient: HostArray) -> HostArray:
        """From a gradient by x to the gradient by z."""
        pulled = np.empty_like(z)
        for axis, step in enumerate(STEP * np.eye(self.ndim)):
            pulled[:, axis] = np.vecdot(self.from_normal(z + step) - x, gradient) / STEP
        return pulled


class Fixed(Distribution):
    """Values that are given, in a row or in a row for each point."""

    def __init__(self, values: HostArray, shape: tuple[int, ...]) -> None:
        self.shape, self.support = shape, (values, values)

    @property
    def ndim(self) -> int:
        return 0

    def from_normal(self, z: Any) -> Any:
        values = backend.asarray(self.support[0], z)
        return backend.namespace(z).broadcast_to(values, (z.shape[0], self.size))

    def to_normal(self, x: Any) -> Any:
        return x[:, :0]

    def log_density(self, x: Any) -> Any:
        raise ConfigurationError("A fixed value has no density.")


def on_host(array: Array) -> HostArray:
    if type(array) is np.ndarray and array.dtype == float:
        return array
    if backend.is_traced(array):
        raise ConfigurationError(
            "Only independent uniform and normal priors can be traced, as the functional driver "
            "and BlackJAX need. Write log_prior with jax.numpy or jax.scipy.stats."
        )
    return backend.to_numpy(array).astype(float)
