"""Hamiltonian trajectories whose metric comes from the other walkers (Chen, 2025).

With B the companions' offsets from their mean, over the root of their number, the dynamics are
dx = B p dt and dp = Bᵀ ∇log π dt, for a standard normal p. They are affine-invariant, and need no
inverse. The code follows the velocity v = B p, for which dv = B Bᵀ ∇log π dt.

Time is then in units of the ensemble's own spread, so one duration suits every target.

A few companions for each dimension make a poor metric. So where the mixture also fits to the
chain's history, that fit takes their place once it has proved better. A leapfrog step of time h
then drifts by sin h and kicks by tan(h/2). That is exact for a Gaussian which the fit matches, so
only the misfit limits the step. Any drift and kick keep the target, being shears.
"""

import math

import numpy as np

from ensemble.arrays import into_range
from ensemble.engine.adaptive import AdaptiveCrankNicolson, Factor
from ensemble.engine.groups import (
    Proposer,
    adaptation_gain,
    group_generator,
    split_walkers,
    write_proposals,
)
from ensemble.engine.workspace import Workspace
from sequince.arrays.backend import to_numpy
from sequince.arrays.types import HostArray
from sequince.model.gradients import ValueAndGradient

_TARGET_ACCEPTANCE, _TARGET_ESCAPES = 0.75, 0.5
_COMPANIONS_PER_DIMENSION = 8
"""More would cost time, and change the metric little."""


class Hamiltonian(Proposer):
    """Leapfrog for a whole group at once. The sweep itself evaluates and judges the end points."""

    def __init__(
        self, gradient: ValueAndGradient, ndim: int, duration: float, max_steps: int
    ) -> None:
        self._gradient, self._longest, self._max_steps = gradient, duration, max_steps
        self.learned = {"groups": 0, "step": min(ndim**-0.25, duration), "duration": duration}
        self.history: AdaptiveCrankNicolson | None = None

    def __call__(self, work: Workspace, start: int, stop: int) -> None:
        walkers, others = split_walkers(work, start, stop)
        rng, step = group_generator(work, start), self.learned["step"]
        # Rounding at random keeps the mean duration, whatever the step.
        count = min(int(self.learned["duration"] / step + rng.random()), self._max_steps)
        # Uneven steps break resonances, and short ones free walkers where the curvature is high.
        steps = step * rng.uniform(0.5, 1.5, (len(walkers), 1))
        with np.errstate(all="ignore"):
            factors = self.history.factors_for(work, start, stop) if self.history else []
            velocities, metrics = np.empty(walkers.shape), []
            for rows, factor in factors or [_companions_factor(others)]:
                velocities[rows] = rng.standard_normal((len(steps[rows]), len(factor))) @ factor
                metrics.append((rows, factor.T @ factor))
            start_of = walkers.astype(float), velocities, metrics
            shears = (np.sin(steps), np.tan(steps / 2)) if factors else (steps, steps / 2)
            ends, terms, errors = self._leapfrog(*start_of, *shears, count, to_numpy(work.periods))
            self._tune(errors, np.isnan(terms))
            write_proposals(work, ends, terms)

    def _leapfrog(
        self,
        points: HostArray,
        velocities: HostArray,
        metrics: list[Factor],
        drifts: HostArray,
        half_kicks: HostArray,
        count: int,
        periods: HostArray,
    ) -> tuple[HostArray, HostArray, HostArray]:
        """The ends; the losses of kinetic energy; and the last finite gains in the total energy.

        A trajectory that leaves the support or overflows is dropped, with a loss of NaN.
        """
        size = len(points)
        losses, errors, alive = np.zeros(size), np.full(size, np.nan), np.ones(size, bool)
        for index in range(count + 1):
            if index:
                points += drifts * velocities
                alive &= np.isfinite(points).all(axis=1)
            seen = into_range(points, periods) if len(periods) else points
            if alive.all():
                values, slopes = self._gradient(seen)
            else:
                values, slopes = np.full(size, np.nan), np.full(points.shape, np.nan)
                values[alive], slopes[alive] = self._gradient(seen[alive])
            # A half kick adds h B Bᵀ g to v, and so h g·v + h² g·B Bᵀ g / 2 to p·p / 2.
            half, pulls = half_kicks[:, 0], np.empty(slopes.shape)
            for rows, metric in metrics:
                pulls[rows] = slopes[rows] @ metric
            along, square = half * np.vecdot(slopes, velocities), half**2 * np.vecdot(slopes, pulls)
            alive &= np.isfinite(values + along + square)
            if index == 0:
                first_values = values
            else:
                np.copyto(errors, first_values - values - losses + along + square / 2, where=alive)
            kicks = 2 if 0 < index < count else 1
            losses -= kicks * along + kicks**2 * square / 2
            pulls *= kicks * half[:, None]
            velocities += pulls
        return points, np.where(alive, losses, np.nan), errors

    def _tune(self, errors: HostArray, escaped: HostArray) -> None:
        """Errors of the energy set the step. Only a shorter time helps against a boundary."""
        groups, step, duration = (self.learned[name] for name in ("groups", "step", "duration"))
        gain, known = adaptation_gain(groups), errors[np.isfinite(errors)]
        if len(known):
            step *= math.exp(gain * (np.exp(-np.maximum(known, 0)).mean() - _TARGET_ACCEPTANCE))
        duration *= math.exp(gain * (_TARGET_ESCAPES - escaped.mean()))
        duration = min(duration, self._longest)
        self.learned = {"groups": groups + 1, "step": min(step, duration), "duration": duration}


def _companions_factor(others: HostArray) -> Factor:
    others = others[: _COMPANIONS_PER_DIMENSION * others.shape[1]].astype(float)
    return slice(None), (others - others.mean(axis=0)) / math.sqrt(len(others))
