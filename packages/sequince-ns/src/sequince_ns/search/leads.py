"""Points that hint at a mode which the proposal lacks."""

import itertools
import math

import numpy as np
from scipy import special

from sequince.arrays.types import HostArray
from sequince_ns import tuning
from sequince_ns.likelihood import Likelihood, Sample
from sequince_ns.proposal.regression import in_units, regress

_LAYER = 2000
_FLAT = 1e-4
"""Residuals below this are the solver's own."""
_PROBES = np.array([0.03, 0.15, 0.4])
"""Where to look for a valley, on the way from a point to a known mode."""
_WHOLE_WAY = np.array([0.05, 0.25, 0.5, 0.75])
_AXIS_POINTS = 12
_MOST_COMPARED, _BLOCK, _ENDS_PER_BLOCK = 60_000, 400, 3


def bumps(known: Sample, flat_columns: tuple[int, ...]) -> Sample:
    """Points far above a smooth surface through the others of about their height, clearest first.

    This shows the foot of a narrow mode that is still far lower than the posterior. A lone peak
    seldom has such a point.
    """
    order = np.argsort(-known.log_likelihoods)
    size = max(_LAYER, 2 * known.points.shape[1] ** 2, known.size // 16)
    is_flat = np.isin(np.arange(known.points.shape[1]), flat_columns)
    scores = {}
    for rows in np.array_split(order, max(known.size // size, 1)):
        layer = known.take(rows)
        heights = np.maximum(layer.log_likelihoods, -1e300)
        if not 0 < (unit := heights[0] - heights[-layer.size // 10]) < 1e100:
            continue
        points = np.array(layer.points.T, order="C")
        points[is_flat] = special.ndtr(points[is_flat])
        values, stride = in_units(heights - heights[0], unit), max(size // _LAYER // 2, 1)
        residuals = values - regress(points[:, ::stride], values[::stride])(points)
        usual = np.median(np.abs(residuals[::stride])) + _FLAT
        scores[rows[np.argmax(residuals)]] = residuals.max() / usual
    found = [row for row, score in scores.items() if score > tuning.BUMP]
    return known.take(np.array(sorted(found, key=lambda row: -scores[row]), int))


def dead_ends(likelihood: Likelihood, dead: Sample, ceiling: float) -> Sample:
    """The points below `ceiling` at which a search left a basin, loneliest first.

    Either the basin went no higher, or it lost its last particle by chance. A lost mode shows in
    no other way while its points are still far below the posterior. This is nearest-better
    clustering (Preuss, 2010), among points of about the same height.
    """
    dead = dead.take(np.unique(dead.log_likelihoods, return_index=True)[1][::-1])
    dead = dead.take(slice(None, None, dead.size // _MOST_COMPARED + 1))
    num_above, found = int(np.sum(dead.log_likelihoods >= ceiling)), []
    for start in range(max(num_above, _BLOCK), dead.size, _BLOCK):
        top = max(start - 3 * _BLOCK, 0)
        better, gaps = _nearest_earlier(dead.points[top : start + _BLOCK], start - top)
        ratios = gaps / (np.median(gaps) + 1e-100)
        rows = np.argsort(-ratios)[: min(np.sum(ratios > tuning.DEAD_END), _ENDS_PER_BLOCK)]
        found += [(ratios[row], start + row, top + better[row]) for row in rows]
    rows, better = np.reshape(sorted(found, reverse=True), (-1, 3))[:, 1:].astype(int).T
    return cut_off(likelihood, dead.take(rows), dead.points[better])


def _nearest_earlier(points: HostArray, first: int) -> tuple[HostArray, HostArray]:
    """For each row from `first` on, the nearest row before it, and how many spreads away."""
    points = (points - points.mean(axis=0)) / (points.std(axis=0) + 1e-300)
    own = points[first:]
    # These lack each row's own square, which does not change their order.
    squares = -2 * own @ points.T
    squares += np.vecdot(points, points)
    squares[:, first:][~np.tri(len(own), k=-1, dtype=bool)] = math.inf
    nearest = squares.argmin(axis=1)
    return nearest, np.linalg.norm(own - points[nearest], axis=1)


def beyond_a_valley(likelihood: Likelihood, leads: Sample, towards: HostArray) -> Sample:
    """The leads from which the likelihood falls at first, on the way to their row of `towards`."""
    probes = leads.points[:, None] + _PROBES[:, None] * (towards - leads.points)[:, None]
    return leads.take(likelihood(probes).min(axis=1, initial=math.inf) < leads.log_likelihoods)


def cut_off(
    likelihood: Likelihood, leads: Sample, towards: HostArray, last: int | None = None
) -> Sample:
    """The leads from which it falls anywhere on the way, as it never does if it is log concave.

    A scale of noise makes a valley on the straight way to one peak. So there is a second way, on
    which the parameter `last` waits until the others have arrived.
    """

    def has_valley(leads: Sample, *corners: HostArray) -> HostArray:
        ends = itertools.pairwise((leads.points, *corners))
        probes = [_on_the_way(a, b, likelihood.prior.flat_columns) for a, b in ends]
        values = np.column_stack([leads.log_likelihoods, likelihood(np.hstack(probes))])
        return np.asarray((values < np.maximum.accumulate(values, axis=1) - 2).any(axis=1))

    rows = has_valley(leads, towards)
    leads, towards = leads.take(rows), towards[rows]
    if last is None:
        return leads
    corners = np.where(np.arange(towards.shape[1]) == last, leads.points, towards)
    return leads.take(has_valley(leads, corners, towards))


def _on_the_way(starts: HostArray, ends: HostArray, flat_columns: tuple[int, ...]) -> HostArray:
    """Shape (row, probe, d). The way is straight on a uniform parameter's own scale."""
    starts, ends, shares = starts[:, None], ends[:, None], _WHOLE_WAY[:, None]
    probes = starts + shares * (ends - starts)
    flat = special.ndtri((1 - shares) * special.ndtr(starts) + shares * special.ndtr(ends))
    is_flat = np.isin(np.arange(probes.shape[2]), flat_columns)
    return np.where(is_flat & np.isfinite(flat), flat, probes)


def along_axes(likelihood: Likelihood, peak: HostArray) -> tuple[Sample, int]:
    """Other peaks on the axes through `peak`; and the axis on which it stays highest."""
    ndim = len(peak)
    places = special.ndtri((np.arange(_AXIS_POINTS) + 0.5) / _AXIS_POINTS)
    lines = np.where(np.eye(ndim, dtype=bool)[:, None], places[:, None], peak)
    values = np.maximum(likelihood(lines), -1e300)
    # Walking out from the peak, a log-concave likelihood never rises.
    is_beyond = places > peak[:, None]
    onwards = np.minimum.accumulate(np.where(is_beyond, values, math.inf), axis=1)
    backwards = np.minimum.accumulate(np.where(is_beyond, math.inf, values)[:, ::-1], axis=1)[
        :, ::-1
    ]
    has_risen = values > np.minimum(onwards, backwards) + 2
    (axes,) = np.nonzero(has_risen.any(axis=1))
    rows = axes, np.where(has_risen, values, -math.inf).argmax(axis=1)[axes]
    return Sample(lines[rows], values[rows]), int(np.argmax(np.median(values, axis=1)))
