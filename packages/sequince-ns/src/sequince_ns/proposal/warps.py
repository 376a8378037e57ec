"""Coordinates in which a curved ridge, a funnel or a long-tailed peak is closer to an ellipsoid.

Each remedy is a bijection fitted by regression. One is used only if a normal distribution then
fits the particles clearly better, so a target that has none of these shapes is left alone.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sequince.arrays.types import Array, HostArray
from sequince.model.transforms import Bijection, Transform, compose
from sequince.statistics.covariance import cholesky, weighted_moments
from sequince_ns.proposal.bijections import host_bijection, on_host
from sequince_ns.proposal.ridges import Ridge, follow_ridge
from sequince_ns.proposal.tails import even_tails, unskew

_MOST_REMEDIES = 3
_WORTHWHILE = 0.15
"""What a remedy must gain, in nats."""
_CURVED, _THIN = 0.3, 1.0
"""What a ridge's polynomials must gain for it to be worth a `Bend`, and to serve as a remedy."""
_LEAST_EFFECT = 0.05
_FUNNEL_REACH = 4.0
"""A funnel stops widening or narrowing this many standard deviations from its middle."""


@dataclass(frozen=True)
class Warp(Transform):
    """Standardises the particles, and then applies the best remedy until none is worthwhile."""

    saved_name: ClassVar[str] = "Untangle"

    def fit(self, particles: Array, weights: Array) -> Bijection:
        particles, weights = np.asarray(particles), np.asarray(weights)
        chosen: list[Bijection] = []
        for _ in range(_MOST_REMEDIES):
            standardise = _standardise(particles, weights)
            scaled, _ = on_host(standardise.forward)(particles)
            remedies = _unbend, _unfunnel, unskew, even_tails, _follow_thin_ridge
            found = [remedy(scaled, weights) for remedy in remedies]
            candidates = [compose([standardise, each]) for each in found if each is not None]
            misfits = [misfit(each, particles, weights) for each in candidates]
            if (
                min(misfits, default=math.inf)
                > misfit(standardise, particles, weights) - _WORTHWHILE
            ):
                break
            chosen.append(candidates[int(np.argmin(misfits))])
            particles, _ = on_host(chosen[-1].forward)(particles)
        return compose(chosen)


def misfit(bijection: Bijection, particles: HostArray, weights: HostArray) -> float:
    """The particles' mean log loss, up to a constant, under a normal in the new coordinates."""
    mapped, log_volume = bijection.forward(particles)
    factor = cholesky(weighted_moments(mapped, weights)[1])
    return float(np.log(np.diag(factor)).sum() + weights @ log_volume)


def ridge_inputs(particles: HostArray, weights: HostArray) -> list[int]:
    """The columns that say where on a ridge a point is, if the ridge is more than a parabola."""
    scaled, _ = on_host(_standardise(particles, weights).forward)(particles)
    ridge = _beyond_parabolas(scaled, weights, _CURVED)
    return ridge.inputs if ridge else []


def _follow_thin_ridge(scaled: HostArray, weights: HostArray) -> Bijection | None:
    ridge = _beyond_parabolas(scaled, weights, _THIN)
    return ridge.bijection if ridge else None


def _beyond_parabolas(scaled: HostArray, weights: HostArray, least_gain: float) -> Ridge | None:
    """Parabolas go on more truly past the known points, so a polynomial must fit clearly better."""
    if (ridge := follow_ridge(scaled, weights, least_gain)) and (plain := _unbend(scaled, weights)):
        gain = misfit(plain, scaled, weights) - misfit(ridge.bijection, scaled, weights)
        return ridge if gain > least_gain else None
    return ridge


def _standardise(particles: HostArray, weights: HostArray) -> Bijection:
    mean, covariance = weighted_moments(particles, weights)
    spread = np.sqrt(np.diag(covariance)) + 1e-300
    log_volume = np.log(spread).sum()
    return host_bijection(
        lambda x: ((x - mean) / spread, np.full(len(x), log_volume)),
        lambda scaled: (mean + spread * scaled, np.full(len(scaled), log_volume)),
    )


def _unbend(scaled: HostArray, weights: HostArray) -> Bijection | None:
    """Each column less its regression on the columns before it and on their squares."""
    ndim = scaled.shape[1]
    reach = 1.2 * np.abs(scaled).max(axis=0)

    def features(x: HostArray) -> HostArray:
        return np.hstack([x, _square(x, reach)])

    _, moments = weighted_moments(features(scaled), weights)
    # A square that explains nothing gains about a tenth of the second term by chance.
    least_share = 2 * _LEAST_EFFECT + 10 * float(weights @ weights)
    if not (involved := _involved_columns(moments, least_share)):
        return None
    order = _best_order(moments, involved) + [k for k in range(ndim) if k not in involved]
    slopes = np.zeros((ndim, 2 * ndim))
    for place, column in enumerate(order[1:], 1):
        rows = order[:place] + _useful_squares(moments, column, order[:place], least_share)
        lower = cholesky(moments[np.ix_(rows, rows)])
        slopes[column, rows] = np.linalg.solve(lower @ lower.T, moments[rows, column])
    if not slopes[:, ndim:].any():
        return None

    def inverse(residuals: HostArray) -> tuple[HostArray, HostArray]:
        known = np.zeros((2 * ndim, len(residuals)))
        for column in order:
            known[column] = residuals[:, column] + slopes[column] @ known
            known[column + ndim] = _square(known[column], reach[column])
        return known[:ndim].T, np.zeros(len(residuals))

    return host_bijection(lambda x: (x - features(x) @ slopes.T, np.zeros(len(x))), inverse)


def _square(scaled: HostArray, reach: HostArray) -> HostArray:
    """x² - 1, which goes on as a straight line beyond `reach`, so that a chain cannot overflow."""
    size = np.abs(scaled)
    near = np.minimum(size, reach)
    return near * (2 * size - near) - 1


def _involved_columns(moments: HostArray, least_share: float) -> list[int]:
    """Those that depend on another's square, given all the other columns, or the reverse."""
    ndim = len(moments) // 2
    lower = cholesky(moments)
    whitener = np.linalg.inv(lower[:ndim, :ndim])
    explained = (lower[ndim:, :ndim] @ whitener) ** 2 / (whitener**2).sum(axis=0)
    left = (lower[ndim:, ndim:] ** 2).sum(axis=1, keepdims=True)
    depends = (explained > least_share / 2 * (explained + left)) & ~np.eye(ndim, dtype=bool)
    return np.flatnonzero((depends | depends.T).any(axis=0)).tolist()


def _best_order(moments: HostArray, columns: list[int]) -> list[int]:
    """Insert each column where the residuals of all so far have the least volume."""
    ndim, order = len(moments) // 2, columns[:1]
    for column in columns[1:]:
        orders = np.array([[*order[:k], column, *order[k:]] for k in range(len(order), -1, -1)])
        # With each column followed by its square, a Cholesky factor holds every residual's spread.
        rows = np.stack([orders, orders + ndim], axis=2).reshape(len(orders), -1)
        factors = cholesky(moments[rows[:, :, None], rows[:, None, :]])
        volumes = np.log(np.linalg.diagonal(factors)[:, ::2]).sum(axis=1)
        order = orders[np.argmin(volumes)].tolist()
    return order


def _useful_squares(
    moments: HostArray, column: int, earlier: list[int], least_share: float
) -> list[int]:
    """The rows of those squares that each explain `least_share` of what is left of `column`."""
    squares = [index + len(moments) // 2 for index in earlier]
    rows = [*earlier, *squares, column]
    lower = cholesky(moments[np.ix_(rows, rows)])[len(earlier) :, len(earlier) :]
    # Given the earlier columns themselves, this is the covariance of their squares and `column`.
    left = lower @ lower.T
    floor = 1e-9 * np.diag(left)[:-1]
    chosen: list[int] = []
    while True:
        explained = left[-1, :-1] ** 2 / (np.diag(left)[:-1] + floor)
        explained[chosen] = 0
        best = int(np.argmax(explained))
        if not explained[best] > least_share * abs(left[-1, -1]):
            return [squares[index] for index in chosen]
        chosen.append(best)
        left = left - np.outer(left[best], left[best]) / left[best, best]


def _unfunnel(scaled: HostArray, weights: HostArray) -> Bijection | None:
    """The other columns' residuals, over a spread that grows exponentially with one column."""
    whitener = np.linalg.inv(cholesky(weighted_moments(scaled, weights)[1]))
    rates = _growth_rates(scaled, scaled @ whitener.T @ whitener, weights)
    np.fill_diagonal(rates, 0)
    driver = int(np.argmax((rates**2).sum(axis=1)))
    growth, order = rates[driver], np.roll(np.arange(len(rates)), -driver)

    def level(x: HostArray) -> HostArray:
        return np.clip(x[:, driver], -_FUNNEL_REACH, _FUNNEL_REACH)

    for _ in range(2):
        if not growth.any():
            return None
        # The axis has to be found to within the width of the neck, so the neck counts for more.
        leverage = weights * np.exp(-2 * np.average(growth, weights=growth**2) * level(scaled))
        centre, moments = weighted_moments(scaled[:, order], leverage / leverage.sum())
        factor = cholesky(moments)
        whitener = np.linalg.inv(factor)
        residuals = (scaled[:, order] - centre) @ whitener.T
        growth = np.append(0, _growth_rates(scaled[:, [driver]], residuals[:, 1:], weights))

    def stretch(x: HostArray, sign: int) -> tuple[HostArray, HostArray]:
        residuals = (x[:, order] - centre) @ whitener.T * np.exp(sign * np.outer(level(x), growth))
        return np.roll(centre + residuals @ factor.T, driver, axis=1), level(x) * growth.sum()

    return host_bijection(lambda x: stretch(x, -1), lambda x: stretch(x, 1))


def _growth_rates(drivers: HostArray, residuals: HostArray, weights: HostArray) -> HostArray:
    """How fast the log size of each residual grows with each driver; zero if that is in doubt."""
    sizes = np.log(np.abs(residuals) + 1e-6 * (weights @ np.abs(residuals)) + 1e-300)
    sizes -= weights @ sizes
    rates = (drivers.T * weights) @ sizes
    errors = np.sqrt((drivers.T * weights) ** 2 @ sizes**2)
    return np.where(np.abs(rates) > np.maximum(3.5 * errors, _LEAST_EFFECT), rates, 0)
