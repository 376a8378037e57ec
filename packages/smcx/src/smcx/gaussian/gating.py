"""Rejecting emissions that are too far from their prediction."""

import numpy as np

from sequince.arrays.arguments import require_between
from smcx.data import Array
from smcx.gaussian.arguments import Fields, namespace


def limits_of(gate: float | None, count: int) -> Array:
    """The largest squared distance that the gate admits, for each number of entries observed."""
    if gate is None:
        return None
    from scipy.special import chdtri

    share = require_between("gate, the probability of keeping a sound emission,", gate, 0, 1)
    return np.append(np.inf, chdtri(np.arange(1, count + 1), 1 - share))


def is_outlier(fields: Fields, limits: Array) -> Array:
    """For each time of a filter's `fields`. An impossible emission is an outlier too."""
    innovations = fields["standardized_innovations"]
    is_random, xp = innovations == innovations, namespace(innovations)
    distances = xp.where(is_random, innovations * innovations, 0).sum(axis=-1)
    is_far = distances > xp.asarray(limits, distances.dtype)[is_random.sum(axis=-1)]
    return is_far | (fields["log_evidence_increments"] == -np.inf)
