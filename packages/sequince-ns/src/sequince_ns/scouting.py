"""Following up the modes that exploration touched and then lost.

A mode with a small share of the volume has few particles, and they can all be discarded before its
peak shows. The best of them is then far from every better particle, often beyond a valley. From
such a lead a normal distribution climbs by tempered importance sampling, until it either rejoins
the known particles or settles on a peak, whose mass and samples it then has.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import distance

from sequince import weights
from sequince.backend import Array, Key
from sequince.context import StepContext
from sequince.covariance import cholesky, weighted_moments
from sequince.priors import log_standard_normal
from sequince.state import ParticleState, Points
from sequince.steps.base import StepResult
from sequince.targets import Target
from sequince.transforms import Bijection, Transform
from sequince_ns.shells import Shells
from sequince_ns.stages import PosteriorStep

_LAYER = 500
_USUAL = 0.9
"""The quantile of the gaps between neighbours beyond which a point stands apart."""
_PROBES = np.array([0.25, 0.5])
"""Where to look for a valley, on the way from a point to the nearest better particle."""
_MOST_GENERATIONS = 150
_KEPT_ESS = 0.3
_NEGLIGIBLE = -8.0
"""The log of a share of the evidence."""
_MOST_LEADS = 60
_CROWD = 10
"""This many neighbours of about its height, and one for each dimension, put a point on a peak."""


class Mode(NamedTuple):
    """Weighted samples of one part of the posterior, and the evidence in it."""

    particles: Array
    shares: Array
    log_likelihoods: Array
    log_mass: float


@dataclass(frozen=True, eq=False)
class Scout(PosteriorStep):
    """Finds the leads, and then follows one at each call, until `max_calls` have been in vain."""

    transform: Transform
    max_calls: int
    shells: Shells = field(compare=False)

    @cached_property
    def _known(self) -> tuple[Array, Array]:
        """The shells' particles and their log likelihoods, from worst to best."""
        particles, _, log_likelihoods = self.shells.posterior()
        order = np.argsort(log_likelihoods, kind="stable")
        return particles[order], log_likelihoods[order]

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        bijection = self.transform.fit(state.particles, state.weights)
        ground = _Ground(*self._known, bijection, self.target, context)
        if (book := context.metadata.get("scouting")) is None:
            leads = ground.leads(self.max_calls // 8)
            book = {"leads": leads, "wasted": ground.calls, "modes": []}
        else:
            row, *leads = book["leads"]
            mode = _climb(ground, row, modes_found(context), key)
            if mode and mode.log_mass > self.shells.log_evidence + _NEGLIGIBLE:
                book = book | {"leads": leads, "modes": [*book["modes"], tuple(mode)]}
            else:
                book = book | {"leads": leads, "wasted": book["wasted"] + ground.calls}
        context = context.with_metadata(scouting=book).count_calls(ground.calls)
        return state, context.request_stop(not leads or book["wasted"] >= self.max_calls), key, None


def modes_found(context: StepContext) -> list[Mode]:
    return [Mode(*mode) for mode in context.metadata["scouting"]["modes"]]


class _Layer(NamedTuple):
    """Particles with similar likelihoods, and the ellipsoid of a usual gap between them."""

    positions: Array
    factor: Array

    @classmethod
    def of(cls, positions: Array) -> "_Layer":
        evenly = np.full(len(positions), 1 / len(positions))
        factor = cholesky(weighted_moments(positions, evenly)[1])
        gaps = cls(positions, factor).gaps(positions[::8])
        nearest = np.where(gaps > 0, gaps, math.inf).min(axis=1)
        return cls(positions, factor * min(np.quantile(nearest, _USUAL, method="lower"), 1e3))

    def gaps(self, points: Array) -> Array:
        """From each point to each particle, in usual gaps."""
        whitener, origin = np.linalg.inv(self.factor).T, self.positions[0]
        return distance.cdist((points - origin) @ whitener, (self.positions - origin) @ whitener)


@dataclass
class _Ground:
    """The known particles and the likelihood, in the scout's coordinates."""

    particles: Array
    heights: Array
    bijection: Bijection
    target: Target
    context: StepContext
    calls: int = 0

    def positions(self, particles: Array) -> Array:
        return self.bijection.forward(particles)[0]

    def known(self, start: int, count: int = _LAYER) -> Array:
        return self.positions(self.particles[start : start + count])

    def evaluate(self, positions: Array) -> tuple[Points, Array]:
        """The particles at `positions`, and the log of the unnormalised posterior there."""
        particles, log_volume = self.bijection.inverse(positions)
        log_prior = log_standard_normal(particles)
        # A point beyond an edge of the prior does not map back to itself.
        slips = np.abs(self.positions(particles) - positions)
        is_inside = (slips <= 1e-12 * np.abs(positions)).all(axis=1)
        values, calls = self.target.likelihood_at(particles, is_inside, self.context)
        self.calls += int(calls)
        return Points(particles, log_prior, values), log_prior + log_volume + values

    def valleys(self, points: Array, towards: Array) -> Array:
        """The likelihood at the probes between each pair, shape (n, probes)."""
        probes = points[:, None] + _PROBES[:, None] * (towards - points)[:, None]
        found, _ = self.evaluate(probes.reshape(-1, points.shape[1]))
        return found.log_likelihood.reshape(len(points), -1)

    def leads(self, most: int) -> list[int]:
        """The most promising of the `most` rows that lie oddly far from the layer above them."""
        starts = range(len(self.heights) - _LAYER, 0, -_LAYER)
        found = [self._oddness(max(start - _LAYER, 0), start) for start in starts]
        if not any(len(rows) for _, rows, _, _ in found):
            return []
        oddness, rows, points, nearest = map(np.concatenate, zip(*found, strict=True))
        order = np.argsort(-oddness)[: most + 1]
        lowest = self.valleys(points[order], nearest[order]).min(axis=1)
        is_cut_off = lowest < self.heights[rows[order]]
        # In many dimensions a small mode is a bump on the side of a large one, with no valley yet.
        promise = (oddness[order] - 1) * np.where(is_cut_off, 3, 1)
        return rows[order][np.argsort(-promise)][:_MOST_LEADS].tolist()

    def _oddness(self, first: int, end: int) -> tuple[Array, Array, Array, Array]:
        """The leads among these rows: their scores, rows, positions and nearest particles."""
        layer, points = _Layer.of(self.known(end)), self.known(first, end - first)
        gaps = layer.gaps(points)
        least = gaps.min(axis=1)
        middle, high = np.quantile(least, [0.5, _USUAL])
        rows = np.flatnonzero(least > max(min(high, 2), 1))
        # Only the best point of a group is a lead, and not if the group has seen its own peak.
        start, ndim = max(first - _LAYER, 0), points.shape[1]
        peers = layer._replace(positions=self.known(start, end - start))
        is_near = peers.gaps(points[rows]) < least[rows, None] / 2
        rises = self.heights[start:end] - self.heights[first + rows, None]
        is_best = ~(is_near & (rises > 0)).any(axis=1)
        rows = rows[is_best & ((is_near & (rises > -1 - ndim / 2)).sum(axis=1) < _CROWD + ndim)]
        oddness = (least[rows] - middle) / (min(high - middle, 1) + 1e-9)
        return oddness, first + rows, points[rows], layer.positions[gaps[rows].argmin(axis=1)]

    def bearing(self, point: Array, height: float, modes: list[Mode]) -> tuple[float, bool, Array]:
        """The gap to known ground above `height`, whether it has a valley, and its ellipsoid."""
        start = min(int(np.searchsorted(self.heights, height, "right")), len(self.heights) - _LAYER)
        layer = _Layer.of(self.known(start))
        peaks = [self.positions(mode.particles) for mode in modes]
        layer = layer._replace(positions=np.vstack([layer.positions, *peaks]))
        (gaps,) = layer.gaps(point[None])
        gap, nearest = gaps.min(), layer.positions[[np.argmin(gaps)]]
        level = min(height, self.heights[start])
        return gap, gap > 1 and self.valleys(point[None], nearest).min() < level, layer.factor * gap


def _climb(ground: _Ground, row: int, modes: list[Mode], key: Key) -> Mode | None:
    """The peak above a known particle, unless the way up rejoins known ground."""
    (mean,) = ground.known(row, 1)
    first_gap, _, factor = ground.bearing(mean, ground.heights[row], modes)
    if first_gap <= 1:
        return None
    ndim = len(mean)
    factor, size, num_settled = factor / (6 * math.sqrt(ndim)), 20 + 6 * ndim, 0
    is_on_hill = False
    for _ in range(_MOST_GENERATIONS):
        noise = key.standard_normal((size, ndim))
        positions = mean + noise @ factor.T
        points, log_posterior = ground.evaluate(positions)
        log_weights = log_posterior - log_standard_normal(noise) + np.log(np.diag(factor)).sum()
        kept = log_weights > -math.inf
        # The hill may be far narrower than the gap. The first steps shrink until they fit on it.
        is_on_hill = is_on_hill or np.mean(points.log_likelihood >= ground.heights[row]) > 0.1
        if not is_on_hill or np.count_nonzero(kept) <= ndim:
            factor = factor / 3
            continue
        power = weights.temperature_increment(
            np.zeros(size), log_weights, np.float64(1), _KEPT_ESS, conditional=False
        )
        shares = weights.normalize(power * log_weights)
        best = np.argmax(points.log_likelihood)
        # Measured from the old mean, the spread grows along a slope and does not collapse.
        spread = 0.5 * (np.eye(ndim) + (noise.T * shares) @ noise)
        num_settled += power > 0.7 and np.trace(spread) < ndim + 0.3
        gap, is_cut_off, _ = ground.bearing(positions[best], points.log_likelihood[best], modes)
        # On another hill, known ground recedes as it rises.
        if not is_cut_off and (gap < first_gap or num_settled == 3):
            return None
        if num_settled == 3:
            log_mass = float(weights.logsumexp(log_weights)) - math.log(size)
            return Mode(points.particles[kept], shares[kept], points.log_likelihood[kept], log_mass)
        mean, factor = shares @ positions, factor @ cholesky(spread)
    return None
