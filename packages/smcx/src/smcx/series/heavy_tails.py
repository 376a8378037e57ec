"""The likelihood under Student's t noise, which is normal given a random precision at each time.

A signal that may or may not follow an outlier is far from Gaussian, so draws from the approximation
miss much of it. Here the precisions are drawn instead, and the engine integrates out the signal.
The approximation only says what the other observations predict for each one.
"""

import numpy as np

from sequince.arrays.types import HostArray
from smcx.gaussian import engine
from smcx.series.families import log_gamma
from smcx.series.laplace import Approximation, LaplaceLikelihood

_USUAL, _OUTLYING = np.linspace(0, 1, 65), np.linspace(0, 1, 24, endpoint=False)
"""The edges of cells in log precision: across its prior, and on down to an outlier's."""
_SIGNALS_PER_DRAW = 16
"""For a forecast. A draw of the precisions costs a whole filter."""


class HeavyTailedLikelihood(LaplaceLikelihood):
    draws_signals = False

    def _sample(
        self,
        entries: HostArray,
        found: Approximation,
        count: int,
        rng: np.random.Generator,
        steps: int,
    ) -> tuple[HostArray, HostArray]:
        model, ((scale, freedom),) = self.system.model(entries[None])
        repeats, seen = _SIGNALS_PER_DRAW if steps else 1, self.is_seen

        def log_prior(logs: HostArray) -> HostArray:
            half = freedom / 2
            return half * (np.log(half) + logs - np.exp(logs)) - log_gamma(half)

        squares = (self._y - found.other_means)[:, None] ** 2
        reach = 6 * np.sqrt(2 / freedom) + 12 / freedom
        low = np.log(freedom / (freedom + squares / scale)) - 1.001 * reach
        usual = np.broadcast_to(_USUAL * (np.log1p(reach) + reach) - reach, (len(low), len(_USUAL)))
        edges = np.hstack([low - _OUTLYING * (low + reach), usual])
        middles, widths = (edges[:, 1:] + edges[:, :-1]) / 2, np.diff(edges)
        variances = found.other_variances[:, None] + scale * np.exp(-middles)
        heights = log_prior(middles) - (np.log(variances) + squares / variances) / 2
        heights -= heights.max(axis=1, keepdims=True)
        masses = np.insert((np.exp(heights) * widths).cumsum(axis=1), 0, 0, axis=1)
        heights -= np.log(masses[:, -1:])

        signals, logs, emissions = [], [], self.data.values[None, :, None]
        for pairs in self._in_batches(
            -(-count // (2 * repeats)), self.system.size * steps + len(seen) * bool(steps)
        ):
            shares = rng.random((pairs, 1, len(edges)))
            shares = np.hstack([shares, 1 - shares]).reshape(2 * pairs, -1) * masses[:, -1]
            drawn, proposals = np.empty((2, *shares.shape))
            for time, (own, mass) in enumerate(zip(shares.T, masses, strict=True)):
                drawn[:, time] = np.interp(own, mass, edges[time])
                proposals[:, time] = heights[time, mass[1:-1].searchsorted(own)]
            noises = np.ones((len(drawn), len(seen), 1, 1))
            noises[:, seen, 0, 0] = scale * np.exp(-drawn)
            batch, name = model._replace(observation_covariance=noises), "log_evidence_increments"
            increments = engine.moments(batch, emissions, [name])[name][:, seen]
            each = np.nan_to_num(increments, nan=-np.inf) + log_prior(drawn) - proposals
            logs.append(self._by_block(each, 0).repeat(repeats, axis=0))
            if steps:
                means, spreads = np.repeat(self._ahead(batch, emissions, steps), repeats, axis=1)
                signals.append(rng.normal(means, np.sqrt(spreads)))
        return np.concatenate(signals) if steps else np.empty(0), np.concatenate(logs)
