"""Permutations of the parameters that leave the likelihood as it is.

With k planets, tones or mixture components, every mode has k! copies that differ only in their
labels. A search finds one of them, and the permutations give the rest.

A permutation is an array `order`, and the image of a point is `point[order]`.
"""

import math

import numpy as np

from sequince.arrays.types import HostArray
from sequince_ns.likelihood import Likelihood

_LARGEST_GROUP = 120
_BASE = 0.37
"""Any value will do but 0, at which an amplitude would hide its other parameters."""


def find_swaps(likelihood: Likelihood) -> list[HostArray]:
    """Symmetries that between them take each parameter to all those that play its part.

    Where all coordinates are equal, changing one has the same effect as changing its counterpart.
    """
    ndim = likelihood.prior.ndim
    base, *changed = likelihood(_BASE + 0.5 * np.eye(ndim + 1, ndim, -1))
    orbits, swaps = np.arange(ndim), []
    for second in range(ndim):
        for first in np.flatnonzero(_equal(np.array(changed[:second]), changed[second]))[-1:]:
            if orbits[first] == orbits[second] or _equal(changed[second], base):
                continue
            if (order := _complete(likelihood, first, second)) is not None:
                swaps.append(order)
                for one, other in enumerate(order):
                    orbits[orbits == orbits[other]] = orbits[one]
    return swaps


def _complete(likelihood: Likelihood, first: int, second: int) -> HostArray | None:
    """A symmetry that takes `first` to `second`, if there is one.

    The coordinates of a point get distinct values one at a time. Each value goes to that place in
    the image where it keeps the two likelihoods equal.
    """
    ndim = likelihood.prior.ndim
    values, order = _BASE + np.linspace(-0.9, 0.6, ndim), np.arange(ndim)
    order[[first, second]] = second, first
    if _equal(*likelihood(np.stack([values, values[order]]))):
        return order
    point, image, order = np.full(ndim, _BASE), np.full(ndim, _BASE), np.full(ndim, -1)
    point[first], image[second], order[second] = values[first], values[first], first
    queue, latest = [second, *sorted(set(range(ndim)) - {first, second})], math.nan
    for place, column in enumerate(queue):
        # A swap is its own inverse, and leaves most columns alone.
        free = np.flatnonzero(order < 0)
        free = free[np.argsort(-2 * (free == order[column]) - (free == column), kind="stable")]
        trials = np.vstack([point, np.tile(image, (len(free), 1))])
        trials[np.arange(len(trials)), [column, *free]] = values[column]
        wanted, *found = likelihood(trials)
        if _equal(wanted, latest) and place < ndim - 1:
            queue.append(column)  # It may have an effect once the others differ.
            continue
        if not (matches := _equal(np.array(found), wanted)).any():
            return None
        row = int(np.argmax(matches))
        point, image, latest, order[free[row]] = trials[0], trials[row + 1], wanted, column
    return order


def generated_group(group: HostArray, swap: HostArray) -> HostArray:
    """All products of the rows of `group` and `swap`; or `group`, if they are too many."""
    orders = list(map(tuple, group))
    factors = np.vstack([group, swap])
    for order in orders:
        orders += sorted(set(map(tuple, factors[:, order])) - set(orders))
        if len(orders) > _LARGEST_GROUP:
            return group
    return np.array(orders)


def _equal(first: HostArray | float, second: float) -> HostArray:
    return np.isclose(first, second, rtol=1e-11, atol=1e-9) & (second > -1e100)
