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
        probes = [a[:, None] + _WHOLE_WAY[:, None] * (b - a)[:, None] for a, b in ends]
        values = np.column_stack([leads.log_likelihoods, likelihood(np.hstack(probes))])
        return np.asarray((values < np.maximum.accumulate(values, axis=1) - 2).any(axis=1))

    rows = has_valley(leads, towards)
    leads, towards = leads.take(rows), towards[rows]
    if last is None:
        return leads
    corners = np.where(np.arange(towards.shape[1]) == last, leads.points, towards)
    return leads.take(has_valley(leads, corners, towards))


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
