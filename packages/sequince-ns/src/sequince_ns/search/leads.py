"""Points that hint at a mode which the proposal lacks."""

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
