"""The shells' particles as a landscape, and the places in it that hint at a lost mode."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial import distance

from sequince.arrays.backend import Array
from sequince.model.priors import log_standard_normal
from sequince.model.transforms import Bijection
from sequince.smc.context import StepContext
from sequince.smc.state import Points
from sequince.smc.targets import Target
from sequince.statistics.covariance import cholesky, weighted_moments
from sequince_ns.proposal.regression import in_units, regress

_LAYER = 500
_USUAL = 0.9
"""The quantile of the gaps between neighbours beyond which a point stands apart."""
_PROBES = np.array([0.25, 0.5])
"""Where to look for a valley, on the way from a point to the nearest better particle."""
_MOST_OUTPOSTS = 60
_CROWD = 10
"""This many neighbours of about its height, and one for each dimension, put a point on a peak."""
_BUMP = 25.0
"""A residual this many times the median one. A lone peak seldom has one."""
_FLAT = 1e-4
"""Residuals below this are the solver's own."""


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
class Ground:
    """The known particles, from worst to best, and the likelihood, in the scout's coordinates."""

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

    def bumps(self) -> list[int]:
        """Two rows that stand far above a smooth surface through the others of about their height.

        In many dimensions this shows another mode's slopes long before they stand apart.
        """
        size, scores = max(4 * _LAYER, 2 * self.particles.shape[1] ** 2), {}
        for end in range(len(self.heights), 0, -size):
            start = max(end - size, 0)
            heights = self.heights[start : start + size]
            if (unit := heights[-1] - heights[len(heights) // 10]) > 0:
                points = np.ascontiguousarray(self.known(start, size).T)
                values = in_units(heights - heights[-1], unit)
                residuals = values - regress(points, values)(points)
                usual = np.median(np.abs(residuals)) + _FLAT
                scores[start + int(np.argmax(residuals))] = residuals.max() / usual
        rows = [row for row, score in scores.items() if score > _BUMP]
        # The highest has the least way to climb, and the clearest is the likeliest to be real.
        return sorted({max(rows), max(rows, key=scores.__getitem__)}, reverse=True) if rows else []

    def outposts(self, most: int) -> list[int]:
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
        return rows[order][np.argsort(-promise)][:_MOST_OUTPOSTS].tolist()

    def _oddness(self, first: int, end: int) -> tuple[Array, Array, Array, Array]:
        """The outposts among these rows: their scores, rows, positions and nearest particles."""
        layer, points = _Layer.of(self.known(end)), self.known(first, end - first)
        gaps = layer.gaps(points)
        least = gaps.min(axis=1)
        middle, high = np.quantile(least, [0.5, _USUAL])
        rows = np.flatnonzero(least > max(min(high, 2), 1))
        # Only the best point of a group counts, and not if the group has seen its own peak.
        start, ndim = max(first - _LAYER, 0), points.shape[1]
        peers = layer._replace(positions=self.known(start, end - start))
        is_near = peers.gaps(points[rows]) < least[rows, None] / 2
        rises = self.heights[start:end] - self.heights[first + rows, None]
        is_best = ~(is_near & (rises > 0)).any(axis=1)
        rows = rows[is_best & ((is_near & (rises > -1 - ndim / 2)).sum(axis=1) < _CROWD + ndim)]
        oddness = (least[rows] - middle) / (min(high - middle, 1) + 1e-9)
        return oddness, first + rows, points[rows], layer.positions[gaps[rows].argmin(axis=1)]

    def bearing(self, point: Array, height: float, peaks: list[Array]) -> tuple[float, bool, Array]:
        """The gap to known ground above `height`, whether it has a valley, and its ellipsoid."""
        start = min(int(np.searchsorted(self.heights, height, "right")), len(self.heights) - _LAYER)
        layer = _Layer.of(self.known(start))
        layer = layer._replace(positions=np.vstack([layer.positions, *map(self.positions, peaks)]))
        (gaps,) = layer.gaps(point[None])
        gap, nearest = gaps.min(), layer.positions[[np.argmin(gaps)]]
        level = min(height, self.heights[start])
        return gap, gap > 1 and self.valleys(point[None], nearest).min() < level, layer.factor * gap
