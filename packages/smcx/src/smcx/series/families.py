"""Distributions of an observation given the signal, which is the sum of the components.

Arrays broadcast against each other. `own` holds a family's parameters along its first axis.
"""

from abc import ABC, abstractmethod
from importlib import import_module
from typing import ClassVar

import numpy as np

from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from smcx.series.blocks import FAMILY, Block

_LEAST = 1e-6
"""The Poisson and normal limits are approached this closely. Nearer, log gamma loses its digits."""
_LARGEST_COUNT = 1e18


class Family(ABC):
    is_count: ClassVar[bool] = True

    def block(self) -> Block:
        """Its parameters."""
        return Block(names=[], slots=[])

    def check(self, y: HostArray, sizes: HostArray) -> None:
        """Refuse observations that it cannot give."""
        if (is_bad := (y < 0) | (y % 1 != 0)).any():
            raise ArgumentError(f"y must hold counts: 0, 1, 2 and so on; got {_first(y[is_bad])}.")
        self.check_sizes(sizes)

    def check_sizes(self, sizes: HostArray) -> None:
        if (sizes <= 0).any():
            raise ArgumentError(
                f"exposure must be positive; got {sizes.min():g}. Mark a time with no exposure by "
                "NaN in y."
            )

    def guess(self, y: HostArray, sizes: HostArray) -> HostArray:
        """The signal that each observation suggests by itself."""
        return np.log((y + 0.5) / sizes)

    def precision(self, y: HostArray, sizes: HostArray, own: HostArray) -> HostArray:
        """Roughly that of the `guess`."""
        return 1 / (1 / (y + 0.5) + own[0])

    def least_precision(self, own: HostArray) -> HostArray | float:
        return 1e-4

    def mean(self, signal: HostArray, sizes: HostArray) -> HostArray:
        return sizes * np.exp(signal)

    @abstractmethod
    def log_density(
        self, y: HostArray, signal: HostArray, sizes: HostArray, own: HostArray
    ) -> HostArray: ...

    @abstractmethod
    def draw(
        self, rng: np.random.Generator, signal: HostArray, sizes: HostArray, own: HostArray
    ) -> HostArray: ...


class Poisson(Family):
    def log_density(
        self, y: HostArray, signal: HostArray, sizes: HostArray, own: HostArray
    ) -> HostArray:
        # Measured from its peak, the part that varies keeps its digits at any count.
        peak = np.maximum(y, 1)
        excess = signal + np.log(sizes / peak)
        height = y * np.log(peak) - peak - log_gamma(y + 1)
        return y * excess - peak * np.expm1(excess) + height - _wall(excess)

    def draw(
        self, rng: np.random.Generator, signal: HostArray, sizes: HostArray, own: HostArray
    ) -> HostArray:
        return rng.poisson(np.minimum(self.mean(signal, sizes), _LARGEST_COUNT))


class NegativeBinomial(Family):
    """The variance is mean + dispersion × mean²."""

    def block(self) -> Block:
        return Block(
            names=["dispersion"],
            slots=[(FAMILY, 0, 0)],
            entries=lambda params: params + _LEAST,
            parameters=lambda coordinates: 0.3 * coordinates**2,
        )

    def log_density(
        self, y: HostArray, signal: HostArray, sizes: HostArray, own: HostArray
    ) -> HostArray:
        shape = 1 / own[0]
        odds = signal + np.log(sizes / shape)
        ways = -import_module("scipy.special").betaln(shape, y + 1) - np.log(shape + y)
        terms = y * np.logaddexp(0, -odds) + shape * np.logaddexp(0, odds)
        return ways - terms - _wall(signal + np.log(sizes))

    def draw(
        self, rng: np.random.Generator, signal: HostArray, sizes: HostArray, own: HostArray
    ) -> HostArray:
        rates = rng.gamma(1 / own[0], own[0] * self.mean(signal, sizes))
        return rng.poisson(np.minimum(rates, _LARGEST_COUNT))


class Binomial(Family):
    def check(self, y: HostArray, sizes: HostArray) -> None:
        super().check(y, sizes)
        if (is_bad := y > sizes).any():
            raise ArgumentError(
                f"y has {_first(y[is_bad])} successes in {_first(sizes[is_bad])} trials. Give the "
                "number of trials as trials=."
            )

    def check_sizes(self, sizes: HostArray) -> None:
        if (is_bad := (sizes < 1) | (sizes % 1 != 0)).any():
            raise ArgumentError(
                f"trials must be whole numbers, at least 1; got {_first(sizes[is_bad])}. Mark a "
                "time with no trials by NaN in y."
            )

    def guess(self, y: HostArray, sizes: HostArray) -> HostArray:
        return np.log((y + 0.5) / (sizes - y + 0.5))

    def precision(self, y: HostArray, sizes: HostArray, own: HostArray) -> HostArray:
        return (y + 0.5) * (sizes - y + 0.5) / (sizes + 1)

    def mean(self, signal: HostArray, sizes: HostArray) -> HostArray:
        return sizes * np.exp(-np.logaddexp(0, -signal))

    def log_density(
        self, y: HostArray, signal: HostArray, sizes: HostArray, own: HostArray
    ) -> HostArray:
        ways = log_gamma(sizes + 1) - log_gamma(y + 1) - log_gamma(sizes - y + 1)
        return ways + y * signal - sizes * np.logaddexp(0, signal) - _wall(-abs(signal)) / sizes

    def draw(
        self, rng: np.random.Generator, signal: HostArray, sizes: HostArray, own: HostArray
    ) -> HostArray:
        return rng.binomial(sizes.astype(int), self.mean(signal, np.ones(1)))


class StudentT(Family):
    """The noise is t, and its `noise_variance` is the square of the scale."""

    is_count = False

    def block(self) -> Block:
        def parameters(coordinates: HostArray) -> HostArray:
            scale, tails = coordinates.T
            return np.array([scale**2, 1 / (_LEAST + tails**2)]).T

        return Block(
            names=["noise_variance", "degrees_of_freedom"],
            slots=[(FAMILY, 0, 0), (FAMILY, 0, 1)],
            parameters=parameters,
            starts=lambda series: [[1, 0.45]],
            is_valid=lambda params: (params > 0).all(axis=1),
            is_variance=[True, False],
            has_edge=[False, True],
        )

    def check(self, y: HostArray, sizes: HostArray) -> None:
        pass

    def guess(self, y: HostArray, sizes: HostArray) -> HostArray:
        return y

    def precision(self, y: HostArray, sizes: HostArray, own: HostArray) -> HostArray:
        # A value far from its neighbours' median starts out as an outlier.
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(y, 2, "reflect"), 5)
        return (own[1] + 1) / (own[0] * own[1] + (y - np.median(windows, axis=1)) ** 2)

    def least_precision(self, own: HostArray) -> HostArray:
        return 1e-3 / own[0]

    def mean(self, signal: HostArray, sizes: HostArray) -> HostArray:
        return signal

    def log_density(
        self, y: HostArray, signal: HostArray, sizes: HostArray, own: HostArray
    ) -> HostArray:
        spread, freedom = own[0] * own[1], own[1]
        peak = -import_module("scipy.special").betaln(freedom / 2, 0.5) - np.log(spread) / 2
        return peak - (freedom + 1) / 2 * np.log1p((y - signal) ** 2 / spread)

    def draw(
        self, rng: np.random.Generator, signal: HostArray, sizes: HostArray, own: HostArray
    ) -> HostArray:
        return signal + np.sqrt(own[0]) * rng.standard_t(own[1], signal.shape)


FAMILIES: dict[str, Family | None] = {
    "gaussian": None,
    "poisson": Poisson(),
    "negative_binomial": NegativeBinomial(),
    "binomial": Binomial(),
    "student_t": StudentT(),
}


def _first(values: HostArray) -> str:
    """With all its digits, or a number that is nearly whole would look right."""
    return str(values[0]).removesuffix(".0")


def _wall(log_mean: HostArray) -> HostArray:
    """Keeps an expected count above about 1e-9. A season of zeros would drive it to no end."""
    return np.exp(-21 - log_mean)


def log_gamma(values: HostArray) -> HostArray:
    return import_module("scipy.special").gammaln(values)
