"""Permutations of the parameters that leave the likelihood as it is.

With k planets, tones or mixture components, every mode has k! copies that differ only in their
labels. A search finds one of them, and the permutations give the rest.

A permutation is an array `order`, and the image of a point is `point[order]`.
"""

import math
from collections.abc import Iterator

import numpy as np

from sequince.arrays.types import HostArray
from sequince_ns.likelihood import Likelihood, Sample

_LARGEST_GROUP = 120
_MOST_PARAMETERS = 40
"""The candidates grow faster than the square of this."""


def find_swaps(
    likelihood: Likelihood, known: Sample, most_candidates: float = math.inf
) -> list[HostArray]:
    """Symmetries at all of `known`, which take each parameter to its counterparts."""
    if not 1 < (ndim := known.points.shape[1]) <= _MOST_PARAMETERS:
        return []
    if len(candidates := np.array(list(_candidates(ndim)))) > most_candidates:
        return []
    # At any one point, a component may happen to have no effect.
    for point, value in zip(*known, strict=True):
        is_same = np.isclose(likelihood(point[candidates]), value, rtol=1e-11, atol=1e-9)
        candidates = candidates[is_same]
    orbits, swaps = np.arange(ndim), []
    for order in candidates:
        if (orbits != orbits[order]).any():
            swaps.append(order)
            for one, other in enumerate(order):
                orbits[orbits == orbits[other]] = orbits[one]
    return swaps


def _candidates(ndim: int) -> Iterator[HostArray]:
    """The swaps of two components, smallest first, in the layouts that people use.

    Components stand one after another (m1, s1, m2, s2), or kind by kind (m1, m2, s1, s2).
    """
    for size in range(1, ndim // 2 + 1):
        if size == 1:
            layouts = [(1, gap) for gap in range(1, ndim)]
        else:
            layouts = [(1, size), *((stride, 1) for stride in range(2, ndim))]
        for stride, gap in layouts:
            for first in range(ndim - gap - stride * (size - 1)):
                order, columns = np.arange(ndim), first + stride * np.arange(size)
                order[columns], order[columns + gap] = columns + gap, columns
                yield order


def generated_group(group: HostArray, swap: HostArray) -> HostArray:
    """All products of the rows of `group` and `swap`; or `group`, if they are too many."""
    orders = list(map(tuple, group))
    factors = np.vstack([group, swap])
    for order in orders:
        orders += sorted(set(map(tuple, factors[:, order])) - set(orders))
        if len(orders) > _LARGEST_GROUP:
            return group
    return np.array(orders)
