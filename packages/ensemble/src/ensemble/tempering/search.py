"""Looking for modes that the cold chain lacks.

In many dimensions a narrow mode has next to no share of the hot rungs, so round trips can be many
and still miss it. Between rounds, prior draws therefore compete with others that are as far from
the known modes. The highest climb, and compete again. A point on the slope of a known mode is no
higher than its rivals, and one on the slope of another is.
"""

import math
from collections.abc import Callable

import numpy as np

from ensemble.tempering.likelihood import BATCH, Likelihood, log_density
from ensemble.tempering.peaks import Peaks
from sequince.arrays.types import HostArray
from sequince.model.priors import Prior
from sequince.statistics.covariance import cholesky

_FIRST_RIVALS, _RIVALS, _FINALISTS, _MOST_PASSES = 32, 6, 12, 8
_FIRST_STEP, _GROWTH, _RETREAT = 0.1, 2.0, -0.4


def search(
    evaluate: Likelihood,
    peaks: Peaks,
    cold: tuple[HostArray, HostArray],
    size: int,
    rng: np.random.Generator,
) -> Peaks:
    """`peaks`, with those that are found from `size` draws.

    `cold` is the positions and blobs of samples from the cold chain.
    """
    # The best of the cold chain leads to any mode that only the swaps have found.
    best = log_density(*cold).argmax()
    ndim, starts = evaluate.prior.ndim, [np.r_[cold[0][best], cold[1][best]][None]]
    prior_itself = Peaks(np.zeros((1, ndim)), np.eye(ndim)[None], np.zeros(1))
    predict = _prediction(peaks if len(peaks.means) else prior_itself, evaluate.prior)

    def winners(blobs: HostArray, rivals: int) -> HostArray:
        order = np.argsort(predict(blobs[:, evaluate.columns]), kind="stable")
        count = max(len(order) // rivals, min(_FINALISTS, len(order)))
        groups = order[np.linspace(0, len(order) - 1, count * -(-len(order) // count), dtype=int)]
        groups = groups.reshape(count, -1)
        return groups[np.arange(count), blobs[groups, 0].argmax(axis=1)]

    for count in np.diff(np.linspace(0, size, math.ceil(size / BATCH) + 1, dtype=int)):
        draws = rng.standard_normal((count, ndim))
        # Most priors are wider than they need be, so half of the draws keep to the middle.
        draws[::2] /= 2
        rows = np.hstack([draws, blobs := evaluate(draws)])[winners(blobs, _FIRST_RIVALS)]
        starts.append(rows[rows[:, ndim] > -np.inf])
    points, blobs = np.hsplit(np.vstack(starts), [ndim])
    steps, passes = rng.choice([-_FIRST_STEP, _FIRST_STEP], points.shape), 2
    while len(points) > _FINALISTS:
        _climb(evaluate, points, blobs, steps, passes)
        kept, passes = winners(blobs, _RIVALS), min(2 * passes, _MOST_PASSES)
        points, blobs, steps = points[kept], blobs[kept], steps[kept]
    _climb(evaluate, points, blobs, steps, _MOST_PASSES)
    order = np.argsort(-log_density(points, blobs), kind="stable")
    return peaks.including(evaluate, points[order], steps[order])


def _climb(
    evaluate: Likelihood, points: HostArray, blobs: HostArray, steps: HostArray, passes: int
) -> None:
    """Try a step along each coordinate in turn. Each has its own, since widths differ widely."""
    for axis in [*range(points.shape[1])] * passes:
        trials = points.copy()
        trials[:, axis] += steps[:, axis]
        found = evaluate(trials)
        better = log_density(trials, found) > log_density(points, blobs)
        points[better], blobs[better] = trials[better], found[better]
        steps[:, axis] = np.clip(steps[:, axis] * np.where(better, _GROWTH, _RETREAT), -1, 1)


def _prediction(peaks: Peaks, prior: Prior) -> Callable[[HostArray], HostArray]:
    """From parameters to the height that the peaks would give them, were each a Gaussian in the
    parameters. The prior's map would distort far distances."""
    centres, axes = peaks.means[:, None], peaks.factors.mT
    ahead, behind = (
        prior.from_normal(np.concatenate(ends)).reshape(*axes.shape[:2], -1)
        for ends in (centres + axes, centres - axes)
    )
    # A parameter may not change, if it is discrete.
    units = np.where((spans := abs(ahead - behind).max(axis=(0, 1))) > 0, spans, 1)
    covariances = (axes := (ahead - behind) / (2 * units)).mT @ axes
    # Derived columns, and those of a simplex, add no direction of their own.
    variances = np.linalg.diagonal(covariances)
    widening = (variances == 0) + 1e-4 * variances * (len(prior.names) > prior.ndim)
    covariances += np.eye(len(prior.names)) * widening[:, None]
    known = Peaks(prior.from_normal(peaks.means) / units, cholesky(covariances), peaks.heights)
    return lambda x: (peaks.heights[:, None] - known.squared_distances(x / units) / 2).max(axis=0)
