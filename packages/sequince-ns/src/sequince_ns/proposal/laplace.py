"""Laplace's method for all the coordinates but a few, the drivers, which are held."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg

from sequince.arrays.types import HostArray
from sequince.proposals.mean_field import LogPosterior, Peak
from sequince.statistics.covariance import cholesky

_MOST_NEWTON_STEPS = 12
_NUDGE = 0.3
"""The step of a finite difference, in standard deviations. It has to stand above rounding."""
_MOST_SUSPECTS, _MOST_DRIVERS = 12, 8
_STANDS_OUT = 3.0
"""A suspect has this many times the upper quartile of the blame."""
_LEAST_EFFECT = 0.5
"""By how many nats a driver's standard deviation must change the shape of the rest."""
_TRIAL_DRAWS = 24


class Laplace(NamedTuple):
    mode: HostArray
    factor: HostArray
    """The covariance's, a lower triangle."""
    log_mass: float


@dataclass(frozen=True)
class Conditional:
    """The posterior of the other coordinates, given the drivers."""

    log_posterior: LogPosterior
    is_driver: HostArray

    def at(self, drivers: HostArray, others: HostArray) -> tuple[HostArray, HostArray]:
        points = np.empty((len(others), len(self.is_driver)))
        points[:, self.is_driver], points[:, ~self.is_driver] = drivers, others
        values, slopes = self.log_posterior(points)
        return values, slopes[:, ~self.is_driver]

    def laplace(self, drivers: HostArray, mode: HostArray, factor: HostArray) -> Laplace | None:
        """By Newton's method from a first guess, or None if that fails."""
        for _ in range(_MOST_NEWTON_STEPS):
            values, slopes = self.at(drivers, np.vstack([mode, mode + _NUDGE * factor.T]))
            if not np.isfinite(values).all():
                return None
            curvature = (slopes[0] - slopes[1:]) @ factor / (2 * _NUDGE)
            # Factoring from the last row upwards makes the inverse's factor a lower triangle.
            curvature = (curvature + curvature.T)[::-1, ::-1]
            flipped, failed = linalg.lapack.dpotrf(curvature, lower=1)
            if failed:
                # Far from the ridge there may be a saddle, or rounding. This is Levenberg's step.
                shift = 1 - 2 * np.linalg.eigvalsh(curvature)[0]
                flipped = cholesky(curvature + shift * np.eye(len(mode)))
            factor = linalg.solve_triangular(flipped[::-1, ::-1], factor.T).T
            pull = slopes[0] @ factor
            if pull @ pull < 0.1 and not failed:
                log_mass = values[0] + pull @ pull / 2 + np.log(np.diag(factor)).sum()
                return Laplace(mode + factor @ pull, factor, log_mass)
            tried = mode + np.outer(0.4 ** np.arange(8), factor @ pull)
            mode = tried[np.argmax(self.at(drivers, tried)[0])]
        return None

    def effect(
        self, drivers: HostArray, fit: Laplace, nudge: HostArray, rng: np.random.Generator
    ) -> float:
        """How far the posterior departs from `fit`, if that is slid straight along the ridge."""
        sides = np.array([[-1.0], [0], [1]])
        _, slopes = self.at(drivers + sides * nudge, np.tile(fit.mode, (3, 1)))
        drift = fit.factor @ ((slopes[2] - slopes[0]) / 2 @ fit.factor)
        values, _ = self.at(drivers + sides * nudge, fit.mode + sides * drift)
        # To one standard deviation of the ridge, which is no wider than the prior.
        sides /= math.sqrt(max(values @ [-1, 2, -1], nudge @ nudge + drift @ drift))
        draws = fit.mode + rng.standard_normal((_TRIAL_DRAWS, len(drift))) @ fit.factor.T
        slid = np.array(
            [self.at(drivers + each * nudge, draws + each * drift)[0] for each in sides]
        )
        return float(np.std(slid[::2] - slid[1], axis=1).max())


def find_drivers(
    log_posterior: LogPosterior, peak: Peak, suspects: Sequence[int], rng: np.random.Generator
) -> tuple[Conditional, Laplace] | None:
    """The fewest that leave the rest nearly normal, and the fit to the rest at the peak."""
    is_driver, scales = _suspects(log_posterior, peak, rng), np.exp(peak.log_scales)
    is_driver[list(suspects)] = True
    while 0 < is_driver.sum() < len(is_driver):
        given, drivers = Conditional(log_posterior, is_driver), peak.mean[is_driver]
        if not (fit := given.laplace(drivers, peak.mean[~is_driver], np.diag(scales[~is_driver]))):
            break
        nudges = np.diag(scales[is_driver])
        effects = np.nan_to_num(
            [given.effect(drivers, fit, one, rng) for one in nudges], nan=math.inf
        )
        if min(effects) > _LEAST_EFFECT and len(effects) <= _MOST_DRIVERS:
            return given, fit
        # One at a time, since each factor of a product is harmless while the other is held.
        is_driver[np.flatnonzero(is_driver)[np.argmin(effects)]] = False
    return None


def _suspects(log_posterior: LogPosterior, peak: Peak, rng: np.random.Generator) -> HostArray:
    """The coordinates that are factors of many of the log posterior's cubic terms."""
    is_suspect = np.zeros(len(peak.mean), bool)
    for _ in range(_MOST_SUSPECTS):
        scales = np.exp(peak.log_scales) * ~is_suspect
        moves = scales * rng.choice([-0.5, 0.5], (_TRIAL_DRAWS, len(scales)))
        values, slopes = log_posterior(peak.mean + np.vstack([moves, -moves, 0 * scales]))
        even = slopes[:_TRIAL_DRAWS] + slopes[_TRIAL_DRAWS:-1] - 2 * slopes[-1]
        blame = np.abs(even).mean(axis=0) * scales
        if values.min() == -math.inf or blame.max() < _STANDS_OUT * np.quantile(blame, 0.75) + 1e-7:
            break
        is_suspect[np.argmax(blame)] = True
    return is_suspect
