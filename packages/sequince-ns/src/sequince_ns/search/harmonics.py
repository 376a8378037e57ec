"""Leads at multiples and fractions of a period.

Half or twice a signal's period explains part of it, and makes a peak that a search reaches about as
often as the true one. No move leads from one to the other, since the phase must change as well.
"""

import numpy as np
from scipy import special
from scipy.optimize import elementwise

from sequince.arrays.types import HostArray
from sequince_ns.likelihood import Likelihood, Sample
from sequince_ns.search.landscape import lines_through, rough_axes

_RATIOS = np.array([1 / 3, 1 / 2, 2, 3])
_PHASES = 64
_REACH = 5.0
"""In standard deviations of the prior's normal coordinates."""


def harmonics(
    likelihood: Likelihood, peak: HostArray, noise: float, rng: np.random.Generator
) -> Sample:
    """The best point found at each multiple of each parameter that may be a period, best first.

    Which parameter is the phase is not known either, so each of the others is scanned in turn.
    """
    ndim, points, values = len(peak), [], []
    for axis in rough_axes(likelihood, peak, noise, rng):
        others = np.delete(np.arange(ndim), axis)
        for origin in _multiples(likelihood, peak, axis):
            places = special.ndtri((np.arange(_PHASES) + rng.uniform(0.25, 0.75)) / _PHASES)
            lines = lines_through(origin[None], others, places[None])
            best = likelihood.at(np.vstack([origin, *lines])).best()
            points.append(best.points[0])
            values.append(best.log_likelihoods[0])
    found = Sample(np.reshape(points, (-1, ndim)), np.array(values))
    return found.best(int(np.sum(found.log_likelihoods > -np.inf)))


def _multiples(likelihood: Likelihood, peak: HostArray, axis: int) -> HostArray:
    """Copies of `peak` in which one parameter, or the number whose logarithm it is, is scaled."""

    def copies(places: HostArray) -> HostArray:
        return np.where(np.arange(len(peak)) == axis, places.reshape(-1, 1), peak)

    def excess(places: HostArray, wanted: HostArray) -> HostArray:
        return likelihood.parameters(copies(places))[:, axis].reshape(places.shape) - wanted

    value = likelihood.parameters(peak[None])[0, axis]
    wanted = np.concatenate([value * _RATIOS, value + np.log(_RATIOS), value + np.log10(_RATIOS)])
    roots = elementwise.find_root(excess, (-_REACH, _REACH), args=(wanted,))
    return copies(roots.x[roots.success])
