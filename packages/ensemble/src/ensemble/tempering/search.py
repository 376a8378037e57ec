"""Looking for modes that the cold chain lacks.

In many dimensions a narrow mode has next to no share of the hot rungs, so round trips can be many
and still miss it. Between rounds, points therefore climb from afar. Those that are high for their
distance from the known modes climb on, and the rest are dropped.
"""

from collections.abc import Callable

import numpy as np

from ensemble.tempering.ladder import log_density
from sequince.arrays.types import HostArray

_KEPT_SHARE, _FINALISTS, _LAST_STEPS_PER_DIMENSION = 4, 16, 30
_GROWTH, _DECAY = 1.5, 1.5**-0.25
"""A climber's step is then steady when one in five succeeds."""


def calls_per_start(ndim: int) -> float:
    """About what `new_peaks` costs, as a quarter go on to each stage of twice the length."""
    return 1 + ndim / 2


def new_peaks(
    evaluate: Callable[[HostArray], HostArray],
    known: dict[str, HostArray],
    points: HostArray,
    centres: HostArray,
    rng: np.random.Generator,
) -> tuple[HostArray, HostArray]:
    """The points and blobs at which climbs end outside the known modes, the highest first.

    Args:
        evaluate: From points to their blobs: the log likelihood, and then the parameters.
        known: The modes, fitted to the parameters. The prior's map would distort far distances.
        points: Where the climbs start, shape (n, d).
        centres: Points in the known modes. The distance to the nearest sets a first step.
        rng: The source of the steps.
    """
    ndim, blobs = points.shape[1], evaluate(points)
    nearest = np.min([np.linalg.norm(points - centre, axis=1) for centre in centres], axis=0)
    steps, nsteps = nearest / (2 * ndim + 4), ndim
    while len(points) > _FINALISTS:
        scores = _ranks(blobs[:, 0]) + _ranks(_squared_distances(known, blobs[:, 1:]))
        order = np.argsort(np.where(blobs[:, 0] > -np.inf, -scores, 1), kind="stable")
        kept = order[: max(len(points) // _KEPT_SHARE, _FINALISTS)]
        points, blobs, steps = points[kept], blobs[kept], steps[kept]
        for _ in range(nsteps if len(kept) > _FINALISTS else _LAST_STEPS_PER_DIMENSION * ndim):
            trials = points + steps[:, None] * rng.standard_normal(points.shape)
            found = evaluate(trials)
            better = log_density(1.0, trials, found) > log_density(1.0, points, blobs)
            points[better], blobs[better] = trials[better], found[better]
            steps *= np.where(better, _GROWTH, _DECAY)
        nsteps *= 2
    is_new = (_squared_distances(known, blobs[:, 1:]) > 5 * ndim + 25) & (blobs[:, 0] > -np.inf)
    rows = np.flatnonzero(is_new)[np.argsort(-blobs[is_new, 0], kind="stable")]
    return points[rows], blobs[rows]


def _ranks(values: HostArray) -> HostArray:
    return np.argsort(np.argsort(values, kind="stable"))


def _squared_distances(modes: dict[str, HostArray], points: HostArray) -> HostArray:
    """The Mahalanobis distance to the nearest component."""
    units = np.sqrt(modes["covariances"].diagonal(axis1=1, axis2=2))
    correlations = modes["covariances"] / units[:, None] / units[..., None]
    precisions, nearest = np.linalg.pinv(correlations, hermitian=True), np.inf
    for mean, unit, precision in zip(modes["means"], units, precisions, strict=True):
        offsets = (points - mean) / unit
        nearest = np.minimum(nearest, np.einsum("ni,ni->n", offsets @ precision, offsets))
    return np.asarray(nearest)
