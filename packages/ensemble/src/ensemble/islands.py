"""Showing that the region round a walker holds next to no mass.

A density shows nothing by itself, as the region may be wide or narrow. So its mass is bounded from
above, and that of the bulk from below.

- The log mass of a region is the mean log density in it plus the entropy, and no distribution has
  more entropy than the Gaussian of its covariance. Both come from *scouts*: a second ensemble that
  starts at the walker and may not come near the bulk.
- Importance sampling of the bulk is unbiased, so it is k times too high with probability under 1/k.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from ensemble.moves import default_move
from ensemble.sampler import sample
from ensemble.state import EnsembleState
from sequince.arrays.backend import to_numpy
from sequince.arrays.types import HostArray
from sequince.model.batched import BatchedLogDensity
from sequince.statistics.covariance import cholesky, weighted_moments

NEGLIGIBLE = 12.0
"""A region holds no mass if its log mass is this far below the bulk's: 6 parts in a million."""
_DRAWS, _SCOUT_SWEEPS, _MOST_STAGES, _MOST_REGIONS = 256, 50, 20, 4
_SURVEY_PURPOSE = 6
_CHORD = np.array([0.01, 0.03, 0.1, 0.25, 0.5, 0.75, 0.9])


class _Gaussian(NamedTuple):
    mean: HostArray
    factor: HostArray

    @classmethod
    def fit(cls, points: HostArray) -> Self:
        weights = np.full(len(points), 1 / len(points))
        mean, covariance = weighted_moments(points.astype(float), weights)
        return cls(mean, cholesky(covariance).T)

    def squared_distances(self, points: HostArray) -> HostArray:
        return np.square((points - self.mean) @ np.linalg.inv(self.factor)).sum(axis=1)

    @property
    def entropy(self) -> float:
        return float(np.log(math.sqrt(2 * math.pi * math.e) * abs(self.factor.diagonal())).sum())


def on_empty_islands(state: EnsembleState, suspects: HostArray, bulk: HostArray) -> HostArray:
    """Which of the `suspects` are shown to be where there is no mass. All three are masks."""
    positions, periods = to_numpy(state.work.positions), to_numpy(state.work.periods)
    ndim, empty, suspects = positions.shape[1], np.zeros_like(suspects), suspects.copy()
    if bulk.sum() <= ndim or not np.isfinite((fit := _Gaussian.fit(positions[bulk])).entropy):
        return empty
    rng = state.rng.partition(_SURVEY_PURPOSE).partition(state.sweep_count % 2**31).numpy()

    def density(points: HostArray) -> HostArray:
        angles = points[:, periods[:, 0].astype(int)]
        inside = ((angles >= periods[:, 1]) & (angles < periods[:, 2])).all(axis=1)
        values = np.full(len(points), -np.inf)
        if inside.any():
            values[inside] = state.evaluate(points[inside].astype(positions.dtype)).values
        # The chain itself may never come to these points, so a NaN among them is no error.
        return np.where(values < np.inf, values, -np.inf)

    # A walker with no valley between it and the bulk is merely slow, and scouts would be too.
    values = to_numpy(state.work.logdensities)
    top = np.flatnonzero(bulk)[values[bulk].argmax()]
    for walker in np.flatnonzero(suspects):
        along = density(positions[walker] + _CHORD[:, None] * (positions[top] - positions[walker]))
        suspects[walker] = (along < values[walker] + _CHORD * (values[top] - values[walker])).any()
    if not suspects.any():
        return empty
    draws = fit.mean + rng.standard_normal((_DRAWS, ndim)) @ fit.factor
    log_weights = density(draws) + (fit.squared_distances(draws) - ndim) / 2 + fit.entropy
    limit = np.logaddexp.reduce(log_weights) - math.log(_DRAWS) - NEGLIGIBLE
    for _ in range(_MOST_REGIONS):
        if not suspects.any():
            break
        walker = np.flatnonzero(suspects)[0]
        members = np.arange(len(positions)) == walker
        if region := _scout(state, density, fit, positions[walker], limit, rng):
            reach = ndim + 10 * math.sqrt(2 * ndim)
            members |= suspects & (region.squared_distances(positions) < reach)
            empty |= members
        suspects &= ~members
    return empty


def _scout(
    state: EnsembleState,
    density: Callable[[HostArray], HostArray],
    bulk: _Gaussian,
    point: HostArray,
    limit: float,
    rng: np.random.Generator,
) -> _Gaussian | None:
    """The region round `point`, if the bound on its log mass settles below `limit`."""
    nearest, ndim = bulk.squared_distances(point[None]) / 4, len(point)
    fenced = BatchedLogDensity.from_vectorized(
        lambda x: np.where(bulk.squared_distances(x) > nearest, density(x), -np.inf)
    )
    size = max(4 * ndim, 16)
    offsets, lowest = rng.standard_normal((size, ndim)) @ bulk.factor, fenced.scalar(point)
    lowest -= 5 + 5 * math.sqrt(ndim)
    # Scouts that started beside a narrow island would measure the sea round it.
    for scale in 1e-3, 1e-6, 1e-9:
        if np.median(fenced(start := point + scale * offsets)) > lowest:
            break
    generator, moves = type(state.rng)(int(rng.integers(2**63))), default_move(size, ndim)
    scouts = EnsembleState(
        generator,
        fenced,
        False,
        moves,
        None,
        start,
        start,
        np.arange(size),
        periods=to_numpy(state.work.periods),
    )
    highest, quiet_stages = -np.inf, 0
    for _ in range(_MOST_STAGES):
        chain = sample(scouts, _SCOUT_SWEEPS)
        inside = chain.logdensities > -np.inf
        if inside.sum() <= ndim * _SCOUT_SWEEPS:
            return None
        region = _Gaussian.fit(chain.positions[inside])
        bound = (level := chain.logdensities[inside].mean()) + region.entropy
        if not -np.inf < bound < limit or level < lowest:
            return None
        # Scouts that still spread or climb raise the bound.
        quiet_stages = quiet_stages + 1 if bound < highest + 0.5 else 0
        highest = max(highest, bound)
        if quiet_stages == 2:
            return region
    return None
