"""Posterior samples in one form, whichever sampler made them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np

from sequince import random
from sequince.arrays import backend
from sequince.arrays.arguments import require_count, require_memory
from sequince.arrays.conversion import as_float_array, as_host_array
from sequince.arrays.types import HostArray, Seed
from sequince.errors import ArgumentError
from sequince.statistics import resamplers
from sequince.statistics.names import as_names


@dataclass(frozen=True, eq=False, repr=False)
class Samples:
    """Samples as the tables, exports and plots read them. Any array is brought to the host.

    Examples:
        >>> from sequince import Samples
        >>> samples = Samples([[1.0], [2.0], [4.0]], names=["mass"], weights=[1, 1, 6])
        >>> samples.quantiles([0.2, 0.5]).tolist()
        [[2.0], [4.0]]
    """

    values: HostArray
    """Shape (sample, parameter), or for Markov chains (step, chain, parameter)."""
    names: Any = None
    """One for each parameter; by default a data frame's columns, or x0, x1 and so on."""
    weights: HostArray | None = None
    """Shape (sample,), in any scale. None means equal, as Markov chains always are."""
    statistics: Mapping[str, Any] = field(default_factory=dict)
    """Arrays with the leading axes of `values`. The known ones are "log_likelihood" and "lp", the
    log density. An entry that is None is dropped."""
    figures: Mapping[str, float | int | str] = field(default_factory=dict)
    """Facts about the whole run, such as "log_evidence"."""
    burn_in: int = 0
    """The first steps of the chains, which only the traces show."""
    annotations: Mapping[str, Any] = field(default_factory=dict)
    """What is known of the parameters, for the exports: "bounds", of shape (parameter, 2);
    "periodic", a list of columns; and ArviZ's "dims" and "coords", with "dates", the axes whose
    labels are those of dates."""

    def __post_init__(self) -> None:
        names = getattr(self.values, "columns", None) if self.names is None else self.names
        values = backend.to_numpy(as_float_array(self.values, "values"))
        weights = None if self.weights is None else as_host_array(self.weights, "weights")
        if values.ndim not in (2, 3) or 0 in values.shape:
            raise ArgumentError(
                "values must have shape (sample, parameter) or (step, chain, parameter), and not "
                f"be empty; got shape {values.shape}."
            )
        if weights is not None and not (
            weights.shape == values.shape[:-1] == (len(values),)
            and weights.min() >= 0
            and 0 < weights.sum() < math.inf
        ):
            raise ArgumentError(
                "weights must be finite, not negative and not all zero, with one for each row of "
                f"values; got shapes {weights.shape} and {values.shape}."
            )
        self.__dict__.update(
            values=values,
            names=as_names(names, values.shape[-1]),
            weights=None if weights is None else weights / weights.sum(),
            statistics={
                name: backend.to_numpy(array) if backend.is_array(array) else np.asarray(array)
                for name, array in self.statistics.items()
                if array is not None
            },
        )

    def as_samples(self) -> "Samples":
        return self

    @property
    def is_chain(self) -> bool:
        return self.values.ndim == 3

    def pooled(self) -> "Samples":
        """The same in float64 and shape (sample, parameter), without burn-in."""

        def flat(array: HostArray) -> HostArray:
            return array[self.burn_in :].reshape(-1, *array.shape[self.values.ndim - 1 :])

        return replace(
            self,
            # NumPy sums float32 rows one by one, which can put a mean many deviations out.
            values=flat(self.values).astype(float, copy=False),
            statistics={name: flat(array) for name, array in self.statistics.items()},
            burn_in=0,
        )

    def resampled(self, size: int | None = None, seed: Seed | None = 0) -> "Samples":
        """Equally weighted samples in random order; by default, 1 / Σw² of them."""
        pooled = self.pooled()
        count, ndim = pooled.values.shape
        weights = np.full(count, 1 / count) if self.weights is None else self.weights
        size = int(1 / (weights @ weights) + 1e-6) if size is None else require_count("size", size)
        require_memory(8 * size * (ndim + 2), f"{size:,} draws", "Ask for fewer.")
        generator = random.as_generator(seed)
        rows = generator.permutation(resamplers.systematic(generator, weights, size)[0])
        statistics = {name: array[rows] for name, array in pooled.statistics.items()}
        return replace(pooled, values=pooled.values[rows], weights=None, statistics=statistics)

    def quantiles(self, levels: Any) -> HostArray:
        """Shape (level, parameter)."""
        return weighted_quantiles(self.pooled().values, self.weights, levels)

    def table(self, **columns: Any) -> str:
        """Each parameter's mean, standard deviation and quantiles, then any `columns` of text."""
        rows = [["", "mean", "sd", "2.5%", "median", "97.5%", *columns]]
        parameters = self.pooled().values.T
        for name, values, *more in zip(self.names, parameters, *columns.values(), strict=True):
            rows.append([name, *_describe(values.copy(), self.weights), *more])
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows
        )

    def __repr__(self) -> str:
        kind = "chains" if self.is_chain else "equal" if self.weights is None else "weighted"
        return f"Samples({kind}, shape {self.values.shape})"


@runtime_checkable
class Sampled(Protocol):
    """A result that the exports, the corner plot and the traces accept."""

    def as_samples(self) -> Samples: ...


def samples_of(result: Sampled, names: Any = None) -> Samples:
    """The samples of `result`, renamed if `names` is given."""
    if not isinstance(result, Sampled):
        raise ArgumentError(
            f"Expected a sampler's result; got {type(result).__name__}. "
            "Wrap plain arrays as sequince.Samples(values, names, weights)."
        )
    return result.as_samples() if names is None else replace(result.as_samples(), names=names)


def weighted_quantiles(values: HostArray, weights: HostArray | None, levels: Any) -> HostArray:
    """Along the first axis, the smallest value with at least each level of the weight up to it."""
    return np.quantile(values, levels, axis=0, weights=weights, method="inverted_cdf")


def _describe(values: HostArray, weights: HostArray | None) -> list[str]:
    """With enough digits to show three of the standard deviation, however far from zero."""
    if weights is not None:
        values, weights = values[weights > 0], weights[weights > 0]
    if values.min() == values.max():
        return [text := f"{values[0]:.15g}", "0", text, text, text]
    unit = np.abs(values).max()
    mean = np.average(values / unit, weights=weights)
    spread = math.sqrt(np.average((values / unit - mean) ** 2, weights=weights))
    digits = min(4 + int(math.log10(max(abs(mean) / spread, 1))), 17) if spread > 0 else 15
    quantiles = weighted_quantiles(values, weights, [0.025, 0.5, 0.975])
    points = [f"{point:.{digits}g}" for point in (mean * unit, *quantiles)]
    return [points[0], f"{spread * unit:.3g}", *points[1:]]
