"""Two of `warps`'s remedies, which reshape standardised columns one by one."""

import math

import numpy as np
from scipy import special

from sequince.arrays.types import HostArray
from sequince.model.transforms import Bijection
from sequince.statistics.covariance import cholesky, weighted_moments
from sequince_ns.proposal.bijections import host_bijection

_LEVELS = (np.arange(64) + 0.5) / 64
_KNEES, _WIDTHS = np.reshape(
    np.meshgrid(np.sinh(np.linspace(-2.1, 2.1, 13)), 4 * 0.6 ** np.arange(9)), (2, -1)
)
"""The shapes of tails that are tried, in the spread of a column's middle half."""
_NEARLY_NORMAL = 0.02
_NEARLY_NORMAL_RADII = 1.6


def unskew(scaled: HostArray, weights: HostArray) -> Bijection | None:
    """(exp(λx) - 1)/λ for each skewed column, which adds about 3λ to its skewness."""
    skews = weights @ (scaled * scaled * scaled)
    # A greater skew comes from a far group of points, which this would flatten against its edge.
    least = _least_skew(weights)
    columns = np.flatnonzero((least < np.abs(skews)) & (np.abs(skews) < 1.6))
    if not len(columns):
        return None
    rates = -skews[columns] / 3

    def forward(x: HostArray) -> tuple[HostArray, HostArray]:
        even, exponents = x.copy(), np.minimum(rates * x[:, columns], 100)
        even[:, columns] = np.expm1(exponents) / rates
        return even, -exponents.sum(axis=1)

    def inverse(even: HostArray) -> tuple[HostArray, HostArray]:
        x, grown = even.copy(), rates * even[:, columns]
        exponents = np.log1p(np.where(grown > -1, grown, 0))
        x[:, columns] = exponents / rates
        return x, np.where((grown > -1).all(axis=1), -exponents.sum(axis=1), -math.inf)

    return host_bijection(forward, inverse)


def even_tails(scaled: HostArray, weights: HostArray) -> Bijection | None:
    """asinh((x - knee)/width), for each skewed or long-tailed column that this makes normal."""
    squares = scaled * scaled
    skews, kurtoses = weights @ (squares * scaled), weights @ (squares * squares) - 3
    least = _least_skew(weights)
    columns = np.flatnonzero((np.abs(skews) > least) | (kurtoses > 2 * least))
    if not len(columns):
        return None
    marks = np.quantile(scaled[:, columns], _LEVELS, axis=0, weights=weights, method="inverted_cdf")
    lower, middle, upper = np.quantile(marks, [0.25, 0.5, 0.75], axis=0)
    unit = (upper - lower) / 1.35 + 1e-12
    knees, widths = middle + np.outer(_KNEES, unit), np.outer(_WIDTHS, unit)
    left = _abnormality(np.arcsinh((marks - knees[:, None]) / widths[:, None]))
    # A column that stays far from normal holds several modes, which this would only distort.
    (helped,) = np.nonzero(left.min(axis=0) < np.minimum(_abnormality(marks) / 2, _NEARLY_NORMAL))
    if not len(helped):
        return None
    best = left.argmin(axis=0)[helped], helped
    columns, knee, width = columns[helped], knees[best], widths[best]

    def log_volume(even: HostArray) -> HostArray:
        return np.log(width * np.cosh(even)).sum(axis=1)

    def forward(x: HostArray) -> tuple[HostArray, HostArray]:
        even = x.copy()
        even[:, columns] = np.arcsinh((x[:, columns] - knee) / width)
        return even, log_volume(even[:, columns])

    def inverse(even: HostArray) -> tuple[HostArray, HostArray]:
        x, near = even.copy(), np.clip(even[:, columns], -50, 50)
        x[:, columns] = knee + width * np.sinh(near)
        return x, np.where((near == even[:, columns]).all(axis=1), log_volume(near), -math.inf)

    # Tails that come from one shared scale are an ellipsoid's, which this would cut short.
    if _radial_kurtosis(forward(scaled)[0], weights) > _NEARLY_NORMAL_RADII:
        return None
    return host_bijection(forward, inverse)


def _radial_kurtosis(points: HostArray, weights: HostArray) -> float:
    """The variance of the squared Mahalanobis distance, over a normal distribution's."""
    mean, covariance = weighted_moments(points, weights)
    squares = (np.linalg.solve(cholesky(covariance), (points - mean).T) ** 2).sum(axis=0)
    return float(weights @ (squares - len(mean)) ** 2 / (2 * len(mean)))


def _abnormality(marks: HostArray) -> HostArray:
    """One less the squared correlation of (..., level, column) quantiles with a normal's."""
    scores, centred = special.ndtri(_LEVELS), marks - marks.mean(axis=-2, keepdims=True)
    return 1 - (scores @ centred) ** 2 / (scores @ scores * (centred**2).sum(axis=-2) + 1e-300)


def _least_skew(weights: HostArray) -> float:
    """A skewness that is worth a remedy, and over three standard errors."""
    return max(0.2, 8 * math.sqrt(weights @ weights))
