"""What kind of likelihood this is: smooth or rugged, exact or noisy."""

import math

import numpy as np
from scipy import special

from sequince.arrays.types import HostArray
from sequince.errors import DensityError
from sequince_ns import tuning
from sequince_ns.likelihood import Likelihood, Sample

_COARSE_SCAN, _FINE_SCAN = 32, 256
_LEAST_STEP = 0.01
"""In nats. Ripples smaller than this, such as those of rounding, hide no peak."""
NOISE_CALLS = 16
NOTABLE_NOISE = 0.1
"""With more noise than this, in nats, it is measured again at every level."""
_MOST_NOISE = 1.5
"""In nats. Noise of s nats multiplies the calls of importance sampling by exp(s²)."""


def scan_axes(
    likelihood: Likelihood,
    points: HostArray,
    noise: float,
    rng: np.random.Generator,
    across: HostArray | None = None,
) -> tuple[bool, Sample]:
    """Whether the likelihood has many peaks along an axis through any of `points`; and the scans.

    Each axis is scanned coarsely, and the roughest again in finer steps. A scan spans the prior, or
    else the range of the points `across`.
    """
    ndim = points.shape[1]
    origins, axes = np.repeat(points, ndim, axis=0), np.tile(np.arange(ndim), len(points))

    def lines(rows: HostArray, size: int) -> HostArray:
        cells = _cells(len(rows), size, rng)
        if across is None:
            places = special.ndtri(cells)
        else:
            places = (
                across.min(axis=0)[axes[rows]] + np.ptp(across, axis=0)[axes[rows]] * cells.T
            ).T
        return lines_through(origins[rows], axes[rows], places)

    turns, scans = _sharp_turns(likelihood, lines(np.arange(len(axes)), _COARSE_SCAN), noise)
    if turns.max() < tuning.RUGGED_TURNS / 3:
        return False, scans
    (fine,), _ = _sharp_turns(likelihood, lines(np.argsort(-turns)[:1], _FINE_SCAN), noise)
    return bool(fine >= tuning.RUGGED_TURNS), scans


def rough_axes(
    likelihood: Likelihood, point: HostArray, noise: float, rng: np.random.Generator
) -> HostArray:
    """The axes through `point` on which a coarse scan of the prior meets several peaks."""
    places = special.ndtri(_cells(1, _COARSE_SCAN, rng))
    lines = lines_through(point[None], np.arange(len(point)), places)
    return np.flatnonzero(_sharp_turns(likelihood, lines, noise)[0] >= tuning.RUGGED_TURNS / 3)


def lines_through(origins: HostArray, axes: HostArray, places: HostArray) -> HostArray:
    """Shape (line, place, d): each origin, with the coordinate on its axis set to each place."""
    is_moved = axes[:, None, None] == np.arange(origins.shape[1])
    return np.where(is_moved, places[..., None], origins[:, None])


def _cells(count: int, size: int, rng: np.random.Generator) -> HostArray:
    return (np.arange(size) + rng.uniform(0.25, 0.75, (count, size))) / size


def _sharp_turns(
    likelihood: Likelihood, lines: HostArray, noise: float
) -> tuple[HostArray, Sample]:
    """Count the peaks and troughs on each line that are more than a wiggle on a slope.

    Steps are measured in ranks, so that neither the units nor one huge value matter.
    """
    values = np.maximum(likelihood(lines), -1e300)
    steps = np.diff(np.argsort(np.argsort(values, kind="stable")))
    steps[np.abs(np.diff(values)) < _LEAST_STEP + 5 * noise] = 0
    before, after = steps[:, :-1], steps[:, 1:]
    is_turn = (before * after < 0) & (np.abs(after - before) > lines.shape[1] / 10)
    return is_turn.sum(axis=1), Sample(np.concatenate(lines), values.ravel())


def measure_noise(likelihood: Likelihood, known: Sample) -> float:
    """The standard deviation of the log likelihood between calls, at the best of `known`.

    Noise that swamps the differences among those points is an error: a search would go on for
    ever, selecting luckier and luckier calls.
    """
    order = np.argsort(-known.log_likelihoods)
    first, second = likelihood(np.stack([known.points[order[: NOISE_CALLS // 2]]] * 2))
    is_finite = np.minimum(first, second) > -1e100
    gaps = first[is_finite] - second[is_finite]
    noise = math.sqrt(gaps @ gaps / max(2 * len(gaps), 1))
    best, middle = known.log_likelihoods[order[[0, len(order) // 2]]]
    if noise > _MOST_NOISE and best - middle < 3 * noise:
        point = likelihood.parameters(known.points[order[:1]])[0]
        raise DensityError(
            f"log_likelihood is noisy: called twice at the same points near {point.tolist()}, it "
            f"varies with a standard deviation of about {noise:.2g}. sample needs that to be "
            f"under {_MOST_NOISE}. Fix its random seed, or average more simulations in each call."
        )
    return noise
