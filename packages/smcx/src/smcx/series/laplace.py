"""The likelihood of counts or heavy-tailed data: a Gaussian approximation, and its correction.

Each observation's log density is replaced by a parabola in the signal, which is a Gaussian
pseudo-observation that the Kalman engine can take (Durbin and Koopman, 1997). Laplace's method fits
the parabolas at the mode. Here their slope and curvature are averaged over the signal's remaining
spread (Opper and Archambeau, 2009), which matters for small counts and for Student's t. It also
makes the approximate likelihood a stationary lower bound, so its gradient is the engine's.

Importance sampling from the approximation then corrects it. The variance of a product of all the
weights grows exponentially with the length. But what a parabola leaves out is of third order, so it
hardly correlates over time. So each block's weight is averaged given only the block before it.
"""

import itertools
import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from sequince.arrays.types import HostArray
from smcx.gaussian import engine
from smcx.series.families import Family
from smcx.series.likelihood import GaussianLikelihood, last_state, signal_of
from smcx.series.observations import Observations
from smcx.series.system import System

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(20)
_RULES = (_WEIGHTS / _WEIGHTS.sum() * [_NODES**0, _NODES, _NODES**2 - 1]).T
"""By Stein's lemma, values at the nodes give a function's mean, mean slope and mean curvature."""
_MOST_ITERATIONS = 200
_NUMBERS_AT_ONCE = 2**20
_BLOCK = 32
"""Observations whose weights are multiplied. Blocks that do not touch count as independent."""


class Approximation(NamedTuple):
    """For each model of a batch. The pseudo-observations have a column for each time."""

    bound: HostArray
    gaussian_value: HostArray
    by_entries: HostArray
    pseudo: HostArray
    pseudo_variances: HostArray
    other_means: HostArray
    """With their variances, the signal at each observation, given all the others."""
    other_variances: HostArray


class LaplaceLikelihood(GaussianLikelihood):
    draws_signals = True

    def __init__(self, system: System, data: Observations, family: Family, draws: int) -> None:
        super().__init__(system, data)
        self.family, self._draws = family, draws
        self._y, self._sizes = data.values[self.is_seen], data.sizes[self.is_seen]
        family.check(self._y, self._sizes)
        self.series = family.guess(data.values, data.sizes)
        self._last: HostArray | None = None

    def gradient(self, entries: HostArray) -> tuple[HostArray, HostArray]:
        """Of the approximation. A search moves little, so it goes on from the last parabolas."""
        found = self._approximate(entries, self._last)
        if np.isfinite(found.bound).any():
            best, seen = np.nanargmax(found.bound), self.is_seen
            self._last = np.array([found.pseudo[best, seen], found.pseudo_variances[best, seen]])
        return found.bound, found.by_entries

    def values(self, entries: HostArray) -> HostArray:
        return self.with_errors(entries, self._draws)[0]

    def with_errors(self, entries: HostArray, draws: int = 2000) -> tuple[HostArray, HostArray]:
        """By importance sampling. All models use the same random numbers."""
        found = self._approximate(entries)
        values, errors = np.full(len(entries), -np.inf), np.zeros(len(entries))
        for row in np.flatnonzero(np.isfinite(found.bound)):
            one = Approximation(*(part[row] for part in found))
            _, logs = self._sample(entries[row], one, draws, np.random.default_rng(0), 0)
            windows, overlaps = logs[:, :-1] + logs[:, 1:], logs[:, 1:-1]
            (total, shares), (twice, their_shares) = _log_means(windows), _log_means(overlaps)
            values[row] = total - twice
            errors[row] = (shares - their_shares).std() / math.sqrt(max(len(shares) - 1, 1))
        return values, errors

    def gaussian(self, entries: HostArray) -> tuple[engine.Model, HostArray]:
        found, model = self._approximate(entries), self.system.model(entries)[0]
        model = model._replace(observation_covariance=found.pseudo_variances[..., None, None])
        return model, found.pseudo[..., None]

    def predictions(
        self, entries: HostArray, steps: int, count: int, rng: np.random.Generator
    ) -> tuple[HostArray, HostArray, HostArray]:
        self.family.check_sizes(sizes := self.data.sizes[-steps:])
        recent, found = self._recent(entries)
        signals, logs = recent._sample(entries[0], found, count, rng, steps)
        logs = logs[:, -2:].sum(axis=1)
        weights, own = np.exp(logs - logs.max()), self.system.model(entries)[1][0]
        # One draw could otherwise move a quantile by itself (Ionides, 2008).
        weights = np.minimum(weights, weights.mean() * math.sqrt(len(weights)))
        draws = self.family.draw(rng, signals, sizes, own)
        return self.family.mean(signals, sizes), draws, weights / weights.sum()

    def _recent(self, entries: HostArray) -> tuple["LaplaceLikelihood", Approximation]:
        """The last two blocks, whose weights are all that a forecast uses, and their approximation.

        They start from the state that the earlier parabolas imply, unless some of it is diffuse.
        """
        found = Approximation(*(part[0] for part in self._approximate(entries)))
        first = np.flatnonzero(self.is_seen)[recent := slice(-2 * _BLOCK, None)][0]
        noises = found.pseudo_variances[None, :, None, None]
        model = self.system.model(entries)[0]._replace(observation_covariance=noises)
        means, covariances = last_state(model, np.r_[found.pseudo[:first], np.nan][None, :, None])
        if not np.isfinite(covariances).all():
            return self, found
        system, rows = self.system.from_row(first, means, covariances), slice(first, None)
        return type(self)(system, self.data.rows(rows), self.family, self._draws), found._replace(
            pseudo=found.pseudo[rows],
            pseudo_variances=found.pseudo_variances[rows],
            other_means=found.other_means[recent],
            other_variances=found.other_variances[recent],
        )

    def residuals(self, entries: HostArray) -> HostArray:
        """Each observation's rank among draws of its prediction, as a normal score."""
        found = self.moments(entries, "predicted_means", "predicted_covariances")
        means, variances = signal_of(found, "predicted", self.system.loading)
        rng, own, count = np.random.default_rng(0), self.system.model(entries)[1][0], 2000
        residuals = np.full(len(self.series), np.nan)
        for time in np.flatnonzero(self.is_seen & np.isfinite(means + variances)):
            signals = rng.normal(means[time], math.sqrt(variances[time]), count)
            draws = self.family.draw(rng, signals, self.data.sizes[time], own)
            y = self.data.values[time]
            rank = (draws < y).sum() + rng.random() * ((draws == y).sum() + 1)
            residuals[time] = NormalDist().inv_cdf(rank / (count + 1))
        return residuals

    def _approximate(self, entries: HostArray, start: HostArray | None = None) -> Approximation:
        """Refit the parabolas to the signal that they imply, until they stay as they are."""
        model, own = self.system.model(entries)
        own, seen, shape = own.T[..., None], self.is_seen, (len(entries), len(self.series))
        y, sizes, family = self._y[:, None], self._sizes[:, None], self.family
        if start is None:
            first = self.series[seen], 1 / family.precision(self._y, self._sizes, own)
        else:
            first = start[0], start[1]
        pseudo, variances = np.full(shape, np.nan), np.ones(shape)
        pseudo[:, seen], variances[:, seen] = first
        model = model._replace(observation_bias=np.zeros((*shape, 1)))
        rates, before = np.ones((shape[0], 1)), np.zeros(1)
        for _ in range(_MOST_ITERATIONS):
            model = model._replace(observation_covariance=variances[..., None, None])
            value, by_model = engine.gradient(model, pseudo[..., None], self.system.columns)
            assert by_model.observation_bias is not None
            # The derivatives by an observation's bias and variance hold the smoothed signal.
            z, v, pull = pseudo[:, seen], variances[:, seen], by_model.observation_bias[:, seen, 0]
            information = pull**2 - 2 * by_model.observation_covariance[:, seen, 0, 0]
            mean, variance = z - v * pull, np.maximum(v - v**2 * information, 1e-8 * v)
            spread = np.sqrt(variance)
            nodes = mean[..., None] + spread[..., None] * _NODES
            level, slope, bend = np.moveaxis(
                family.log_density(y, nodes, sizes, own[..., None]) @ _RULES, -1, 0
            )
            slope, wanted = (
                slope / spread,
                np.maximum(-bend / variance, family.least_precision(own)),
            )
            misfit = np.hstack([(slope - pull) * spread, (wanted - 1 / v) * variance])
            if not ((gap := (misfit**2).sum(axis=1)) > 1e-7).any():
                break
            has_overshot = ((misfit + 0.3 * before) * before).sum(axis=1, keepdims=True) < 0
            rates, before = np.where(has_overshot, rates / 2, np.minimum(1.2 * rates, 1)), misfit
            # A parabola is trusted for a few of the signal's standard deviations only.
            precision = 1 / v + rates * (wanted - 1 / v)
            change = (rates * (slope - pull)).clip(-3 / spread, 3 / spread)
            pseudo[:, seen], variances[:, seen] = mean + (pull + change) / precision, 1 / precision
        parabolas = np.log(2 * np.pi * v) + v * pull**2 + variance / v
        bound = np.where(gap < 1e-3, value + (level + parabolas / 2).sum(axis=1), np.nan)
        by_family = np.zeros((shape[0], 2))
        for index in np.flatnonzero(own.any(axis=(1, 2))):
            step = 1e-4 * own * (np.arange(2) == index)[:, None, None]
            ahead, behind = (
                family.log_density(y, nodes, sizes, moved[..., None]) @ _RULES[:, 0]
                for moved in (own + step, own - step)
            )
            by_family[:, index] = (ahead - behind).sum(axis=1) / (2 * step[index, :, 0])
        by_entries = self.system.slopes(by_model, by_family)
        information = np.clip(information, 1e-12 / v, 1 / v)
        others = z - pull / information, 1 / information - v
        return Approximation(bound, value, by_entries, pseudo, variances, *others)

    def _sample(
        self,
        entries: HostArray,
        found: Approximation,
        count: int,
        rng: np.random.Generator,
        steps: int,
    ) -> tuple[HostArray, HostArray]:
        """Antithetic pairs of signals at the last `steps`, and each block's log weight."""
        batch, own = self.system.model(entries[None])
        batch = batch._replace(observation_covariance=found.pseudo_variances[None, :, None, None])
        model = engine.Model._make(term if term is None else term[0] for term in batch)
        times = np.flatnonzero(self.is_seen)
        z, v, length = found.pseudo[times], found.pseudo_variances[times], len(self.series)
        y, sizes = self.data.values[times], self.data.sizes[times]
        signals, logs = [], []
        for pairs in self._in_batches((count + 1) // 2, length):
            # Durbin and Koopman (2002): the errors of smoothing simulated data are those wanted.
            truth = self._simulate(model, pairs, rng)
            noise = np.sqrt(found.pseudo_variances) * rng.standard_normal(truth.shape)
            series = np.vstack([found.pseudo, np.where(self.is_seen, truth + noise, np.nan)])
            states = engine.moments(batch, series[..., None], ["smoothed_means"], shared=True)
            smoothed = np.einsum("n...i,...i->n...", states["smoothed_means"], self.system.loading)
            errors = truth - smoothed[1:]
            paths = smoothed[0] + np.stack([errors, -errors], axis=1).reshape(-1, length)
            parabolas = ((z - paths[:, times]) ** 2 / v + np.log(2 * np.pi * v)) / 2
            each = self.family.log_density(y, paths[:, times], sizes, own[0]) + parabolas
            logs.append(self._by_block(each, found.gaussian_value))
            signals.append(paths[:, length - steps :])
        return np.concatenate(signals), np.concatenate(logs)

    def _in_batches(self, count: int, vectors: int) -> list[int]:
        """Parts of `count` draws, each of which holds this many vectors of states."""
        most = max(_NUMBERS_AT_ONCE // max(vectors * self.system.size, len(self.series)), 8)
        return [min(most, count - first) for first in range(0, count, most)]

    def _by_block(self, logs: HostArray, constant: HostArray | float) -> HostArray:
        """Each block's sum. The constant comes first, so that there are always two."""
        count = logs.shape[1]
        firsts = np.linspace(0, count, -(-count // _BLOCK), endpoint=False).astype(int)
        return np.insert(np.add.reduceat(logs, firsts, axis=1), 0, constant, axis=1)

    def _simulate(self, model: engine.Model, count: int, rng: np.random.Generator) -> HostArray:
        """Signals from the model, shape (count, T). Diffuse states start anywhere."""
        size, shocked, length = self.system.size, self.system.shocked, len(self.series)
        states = np.empty((length, count, size))
        shocks = rng.standard_normal(((length - 1) * count, len(shocked)))
        root = _root(model.transition_covariance)[shocked]
        states[1:] = (shocks @ root).reshape(length - 1, count, size)
        states[0] = rng.standard_normal((count, size)) @ _root(model.initial_covariance)
        states[0] += model.initial_mean
        transition = model.transition_matrix.T.copy()
        for state, following in itertools.pairwise(states):
            following += state.dot(transition)
        return (states @ self.system.loading[..., None])[..., 0].T


def _log_means(logs: HostArray) -> tuple[float, HostArray]:
    """The sum over columns of the log of the mean weight, and each antithetic pair's part in it."""
    weights = np.exp(logs - (peaks := logs.max(axis=0)))
    means = weights.mean(axis=0)
    return (peaks + np.log(means)).sum(), (weights / means).sum(axis=1).reshape(-1, 2).mean(axis=1)


def _root(covariance: HostArray) -> HostArray:
    """The correlations' symmetric root, in the states' units. It is smooth in the parameters."""
    units = np.sqrt(np.abs(covariance.diagonal()))
    variances, axes = np.linalg.eigh(
        covariance / np.where(outer := units[:, None] * units, outer, 1)
    )
    return axes * np.sqrt(np.maximum(variances, 0)) @ axes.T * units
