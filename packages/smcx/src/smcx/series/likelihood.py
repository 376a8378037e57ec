"""A model's log likelihood on given data, for a batch of entries of its matrices.

Diffuse states use up one observation each. The likelihood is that of the other observations, given
those. So it does not depend on the units of the states or inputs, and for ARIMA it is the
likelihood of the differenced series. By the custom of structural models, each other diffuse state
adds -log(2π)/2.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from smcx.gaussian import engine
from smcx.series.blocks import Block
from smcx.series.families import Family
from smcx.series.observations import Observations
from smcx.series.system import System

_NUMBERS_AT_ONCE = 2**21


class Specification(Protocol):
    """What the rest of this package needs of a `Model`."""

    def _blocks(self, data: Observations, family: Family | None) -> list[Block]: ...
    def _reduced(self, data: Observations) -> tuple["Specification", Observations]: ...
    def _to_tree(self) -> list[Any]: ...


class Prediction(NamedTuple):
    """The mean and variance of something at each time, shape (T,)."""

    means: HostArray
    variances: HostArray


class GaussianLikelihood:
    draws_signals = False
    """Whether its values come from draws of a Gaussian approximation."""

    def __init__(self, system: System, data: Observations) -> None:
        self.system, self.data, self.is_seen = system, data, ~np.isnan(data.values)
        self.series = data.values
        """The data, on the scale of the signal."""
        self._most = 0

    def start(self) -> tuple[int, float]:
        """How many observations the diffuse states use up, and what to subtract for them."""
        if not self.system.is_diffuse.any():
            return 0, 0.0
        # Neither depends on the parameters or the values.
        system = self.system
        model = system.model(system.entries(system.parameters(self.starts()[:1], 1)))[0]
        model = model._replace(observation_covariance=np.ones((1, 1, 1)))
        names = "standardized_innovations", "log_evidence_increments"
        found = engine.moments(model, 0 * self.data.values[None, :, None], names)
        is_used = self.is_seen & ~np.isfinite(found["standardized_innovations"][0, :, 0])
        terms = float(found["log_evidence_increments"][0, is_used].sum())
        spans = zip(system.blocks, system.states, strict=True)
        kept = sum(system.is_diffuse[span].sum() for b, span in spans if not b.is_differenced)
        return int(is_used.sum()), terms + float(kept * np.log(2 * np.pi) / 2)

    def checked_start(self, spare: int) -> tuple[int, float]:
        """`start`, if the data determine the diffuse states and leave `spare` observations."""
        needed, seen = int(self.system.is_diffuse.sum()), int(self.is_seen.sum())
        if seen < needed + spare:
            raise ArgumentError(
                f"y is too short for this model: it needs {needed + spare - seen} more "
                "observations, at the least."
            )
        used, terms = self.start()
        if used < needed:
            raise ArgumentError(
                f"The data determine only {used} of the model's {needed} unknown starting values. "
                "Two parts may do one job (a Level beside a Trend, a difference or a constant "
                "input; seasons that share a frequency), an input may be all zero, or a season "
                "may never be observed."
            )
        return used, terms

    def starts(self) -> HostArray:
        """Coordinates: each block's likeliest, then each other choice of one block at a time."""
        filled, times = self.series, np.arange(len(self.series))
        if not self.is_seen.all():
            filled = np.interp(times, times[self.is_seen], filled[self.is_seen])
        rows = [first := np.ones(len(self.system.names))]
        choices = [(part, b.starts(filled)) for b, part in self.system.parts if b.starts]
        for part, (likeliest, *_) in choices:
            first[part] = likeliest
        for part, (_, *others) in choices:
            for other in others:
                rows.append(row := first.copy())
                row[part] = other
        # Variances compete to explain the same movements, so each is given a turn to lead.
        if (is_variance := self.system.is_variance).sum() > 1:
            leaders = np.eye(len(first))[is_variance]
            rows.extend(first * np.where(is_variance, 0.15 + 1.2 * leaders, 1))
        return np.array(rows)

    def gradient(self, entries: HostArray) -> tuple[HostArray, HostArray]:
        """The engine's log likelihoods, and their derivatives by the entries."""
        if len(entries) > self._most:
            self._most = max(len(entries), 2 * len(self.system.names) + 1)
            self._gradient = self.system.gradient(self.series, self._most)
        return self._gradient(entries)

    def values(self, entries: HostArray) -> HostArray:
        return engine.log_likelihood(self.system.model(entries)[0], self.series[None, :, None])

    def with_errors(self, entries: HostArray) -> tuple[HostArray, HostArray]:
        """The `values`, and their Monte Carlo errors."""
        return self.values(entries), np.zeros(len(entries))

    def gaussian(self, entries: HostArray) -> tuple[engine.Model, HostArray]:
        """The linear Gaussian model and emissions that stand for the data."""
        return self.system.model(entries)[0], self.series[None, :, None]

    def moments(self, entries: HostArray, *names: str) -> dict[str, HostArray]:
        return engine.moments(*self.gaussian(entries), names, may_widen=True)

    def predictions(
        self, entries: HostArray, steps: int, count: int, rng: np.random.Generator
    ) -> tuple[HostArray, HostArray, HostArray]:
        """For one model, `count` draws of the last rows: their means, values and weights."""
        means, variances = self.predicted(entries, steps)
        draws = means + np.sqrt(variances) * rng.standard_normal((count, steps))
        return np.broadcast_to(means, draws.shape), draws, np.full(count, 1 / count)

    def predicted(self, entries: HostArray, steps: int) -> Prediction:
        """For one model, the last rows, which are all unknown."""
        model, emissions = self.gaussian(entries)
        means, variances = self._ahead(model, emissions, steps)
        return Prediction(means[0], variances[0] + model.observation_covariance.item())

    def _ahead(self, model: engine.Model, emissions: HostArray, steps: int) -> Prediction:
        """For a batch of models, the signal in the last rows."""
        loading = np.broadcast_to(self.system.loading, (len(self.series), self.system.size))
        means, covariances = last_state(model, emissions[:, :-steps])
        future = model._replace(
            initial_mean=means,
            initial_covariance=covariances,
            observation_matrix=loading[None, -steps:, None],
            diffuse=None,
        )
        names = "predicted_means", "predicted_covariances"
        found = engine.moments(future, emissions[:, -steps:], names, is_forecast=True)
        return signal_of(found, "predicted", loading[-steps:], slice(None))

    def residuals(self, entries: HostArray) -> HostArray:
        """For one model, errors one step ahead that are standard normal if it is right."""
        return self.moments(entries, name := "standardized_innovations")[name][0, :, 0]

    def batches(self, count: int) -> Iterator[slice]:
        """Slices of `count` models, each of a modest size in memory."""
        step = max(_NUMBERS_AT_ONCE // (self.system.size**2 + 8 * len(self.series)), 1)
        return (slice(first, first + step) for first in range(0, count, step))


def last_state(model: engine.Model, emissions: HostArray) -> tuple[HostArray, HostArray]:
    """For a batch of models, the state's mean and covariance at the last of these emissions."""
    last = engine.moments(model, emissions, ["filtered_means", "last_covariance"], may_widen=True)
    return last["filtered_means"][:, -1], last["last_covariance"][:, -1]


def signal_of(
    found: dict[str, HostArray], kind: str, loading: HostArray, models: int | slice = 0
) -> Prediction:
    """A weighted sum of some `models`' states, from the `kind` of moments that were `found`."""
    means, covariances = found[f"{kind}_means"][models], found[f"{kind}_covariances"][models]
    loading = np.broadcast_to(loading, means.shape[-2:])
    # A state that is still diffuse matters only where it has a weight.
    covariances = np.where(loading[:, :, None] * loading[:, None] != 0, covariances, 0)
    variances = np.einsum("ti,...tij,tj->...t", loading, covariances, loading)
    return Prediction((means * loading).sum(axis=-1), np.maximum(variances, 0))
