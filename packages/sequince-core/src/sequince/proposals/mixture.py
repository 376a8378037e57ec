"""A mixture of ellipsoids fitted to a population, to propose from.

In the whitened coordinates of a component, the direction is uniform and the radius has

    P(radius < r) = (1 + r^-p)^(-k/p),    so the density is ∝ r^(k-d) (1 + r^p)^-(1 + k/p).

With k = d and p = 2 this is a Student-t, and as p grows it becomes a uniform ball, which is what
nested sampling's targets resemble. A smaller k adds mass at the centre, as a normal distribution
needs in many dimensions. The tails are always a power law, and a radius takes one uniform draw.

Points are columns here, shape (d, n): NumPy is several times faster along a long last axis.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sequince.arrays import backend
from sequince.arrays.types import Array
from sequince.statistics.covariance import cholesky

Components: TypeAlias = dict[str, Any]
"""A fit, which the next starts from. See `from_moments`."""

_MOST_COMPONENTS = 24
_POINTS_PER_COMPONENT = 20
_FIT_DEGREES_OF_FREEDOM = 10.0
_INNER_SHARE = 0.45
"""The part of the variance of log r that the inner tail is given, if a flat centre has less."""
_EVEN_SHARE = 0.3
_LOOK_AHEAD = 0.35
_STARVED = 0.15
"""A component with less than this part of an equal share is spare."""
_SHARED = 0.8
"""A component whose points give it less than this responsibility overlaps another."""


class Mixture(NamedTuple):
    weights: Array
    means: Array
    factors: Array
    whiteners: Array
    log_peaks: Array
    """The log of each component's weight over its volume."""
    sharpness: Array | float = 2.0
    """p."""
    inner_power: Array | float = 1.0
    """k."""

    def whiten(self, points: Array) -> Array:
        """(d, n) points in the coordinates of every component, shape (K, d, n)."""
        return _transform(self.whiteners, points) - self.whiteners @ self.means[:, :, None]

    def unwhiten(self, whitened: Array) -> Array:
        """(d, n) whitened points mapped back through every component, shape (K, d, n)."""
        return _transform(self.factors, whitened) + self.means[:, :, None]

    def log_terms(self, whitened: Array) -> Array:
        """Each component's term of the density, shape (K, n), times the unit ball's volume."""
        ndim, power = whitened.shape[1], self.inner_power
        log_radii = 0.5 * _log_squared_radii(whitened)
        falloff = (1 + power / self.sharpness) * _softplus(self.sharpness * log_radii)
        return self.log_peaks[:, None] + (power - ndim) * log_radii - falloff

    def radius_quantile(self, log_radius: Array) -> Array:
        xp = backend.namespace(log_radius)
        return xp.exp(-self.inner_power / self.sharpness * _softplus(-self.sharpness * log_radius))

    def radius(self, quantile: Array) -> Array:
        xp = backend.namespace(quantile)
        eps = float(xp.finfo(quantile.dtype).eps)
        exponent = -self.sharpness / self.inner_power * xp.log(quantile * (1 - 2 * eps) + eps)
        return xp.exp(-(exponent + xp.log(-xp.expm1(-exponent))) / self.sharpness)


def responsibilities(log_terms: Array) -> tuple[Array, Array]:
    """Each component's share of each point, shape (K, n), and the log of the mixture's density."""
    xp = backend.namespace(log_terms)
    peak = xp.max(log_terms, axis=0)
    terms = xp.exp(log_terms - peak)
    total = backend.sum_rows(terms)
    return terms / total, peak + xp.log(total)


def num_components(num_points: int, ndim: int) -> int:
    return min(max(num_points // (_POINTS_PER_COMPONENT * ndim), 2), _MOST_COMPONENTS)


def initial_components(points: Array, size: int) -> Components:
    """Unit ellipsoids about `size` of the (d, n) points."""
    xp = backend.namespace(points)
    ndim = points.shape[0]
    rows = np.linspace(0, points.shape[1] - 1, size).astype(int)
    weights = backend.full(size, 1 / size, points)
    means = backend.contiguous(xp.take(points.T, backend.from_numpy(rows, points), axis=0))
    covariances = xp.ones_like(weights)[:, None, None] * backend.identity(ndim, points)
    return from_moments(weights, means, covariances)


def from_moments(weights: Array, means: Array, covariances: Array) -> Components:
    """Components of shapes (K,), (K, d) and (K, d, d), before `refine` has looked at any points."""
    return {
        "weights": weights,
        "means": means,
        "covariances": covariances,
        # The responsibility that a component's points give it, and the point furthest from all.
        "isolation": backend.namespace(weights).ones_like(weights),
        "stray": means[0, :],
        "has_stray": backend.flag(False, weights),
    }


def pooled_covariance(components: Components) -> Array:
    xp = backend.namespace(components["weights"])
    return xp.sum(components["weights"][:, None, None] * components["covariances"], axis=0)


def favour_best(weights: Array, log_likelihood: Array, ndim: int) -> tuple[Array, Array]:
    """The rows from best to worst, and in that order the weights to fit them with.

    Later targets grow out of the best particles. A fit that neglects them leaves them stuck, which
    cost a quarter of a nat on a funnel, so each halving of rank gets the same extra weight.
    """
    xp, size = backend.namespace(weights), weights.shape[0]
    order = xp.argsort(-log_likelihood, stable=False)
    extra = 1 / (np.arange(size) + 0.01 * size + 1)
    # Uneven weights add noise, which a covariance with few points to each entry cannot afford.
    ahead = _LOOK_AHEAD * min(size / (10 * ndim**2), 1)
    weights = xp.take(weights, order) * ((1 - ahead) / xp.sum(weights))
    return order, weights + backend.asarray(ahead * extra / extra.sum(), weights)


def refine(
    components: Components, points: Array, weights: Array, distinct: Array | float
) -> Components:
    """One step of expectation maximisation for a Student-t mixture, which outliers cannot wreck.

    `weights` sum to one, and `distinct` is the number of different points.
    """
    xp = backend.namespace(points)
    ndim = points.shape[0]
    shares, damping, squared = _expectation(_with_unit_radius(components), points)
    remoteness = xp.min(squared, axis=0)
    # Each component keeps a trace of its last fit, which is all that an empty one has.
    trace = 0.01 / distinct
    pull = shares * damping * weights
    pulled = xp.sum(pull, axis=1) + trace
    means = (pull @ points.T + trace * components["means"]) / pulled[:, None]
    centred = points - means[:, :, None]
    scatter = (centred * pull[:, None, :]) @ xp.matrix_transpose(centred)
    # A covariance has d²/2 entries, and one with fewer points than that leans on the others'.
    few = ndim / distinct
    pooled = (xp.sum(scatter, axis=0) + few**2 * pooled_covariance(components)) / (
        xp.sum(pulled) + few**2
    )
    whitener = xp.linalg.inv(cholesky(pooled))
    spreads = xp.sum((whitener @ scatter) * whitener, axis=(1, 2)) / ndim
    # Copies of one point have no spread, so each component counts half a point at the pooled size.
    sizes = (spreads + 0.5 / distinct) / (pulled + 0.5 / distinct)
    borrowed = few * ndim / 2
    covariances = scatter + borrowed * sizes[:, None, None] * pooled
    mass = xp.sum(shares * weights, axis=1) + trace
    return {
        "weights": mass / xp.sum(mass),
        "means": means,
        "covariances": covariances / (pulled + borrowed)[:, None, None],
        "isolation": (shares * shares) @ weights / mass,
        "stray": xp.take(points, xp.argmax(remoteness)[None], axis=1)[:, 0],
        "has_stray": xp.max(remoteness) > 5 * ndim + 25,
    }


def reassign_spare(components: Components, direction: Array) -> tuple[Components, Array]:
    """Put a spare component to better use, if there is one, and say whether there was.

    A component that overlaps others goes to a stray point, which may be all that is known of a
    small mode. Failing that it takes half of the sparsest component, if that is far sparser or it
    has next to no points itself. The cut is across `direction`, a standard normal vector, drawn
    towards the longest axis.
    """
    weights, means, covariances = (components[name] for name in ("weights", "means", "covariances"))
    xp = backend.namespace(weights)
    size, ndim = means.shape
    labels = backend.arange(size, weights)
    log_volumes = xp.sum(xp.log(xp.linalg.diagonal(cholesky(covariances))), axis=1)
    sparseness = log_volumes - xp.log(weights)
    is_shared = components["isolation"] < _SHARED
    is_starved = is_shared & (weights < _STARVED / size)
    need = xp.where(is_starved, -math.inf, xp.where(is_shared, sparseness, math.inf))
    candidate = (labels == xp.argmin(need)) & is_shared
    # Cutting a component of a few points would only give two of fewer.
    room = xp.where(candidate | (weights < _STARVED / size), -math.inf, sparseness)
    to_stray = candidate & components["has_stray"]
    to_half = candidate & ~to_stray & (xp.max(room) > xp.min(need) + ndim)
    is_split = (labels == xp.argmax(room)) & xp.any(to_half)

    chosen = xp.astype(is_split, weights.dtype)
    covariance = xp.sum(xp.where(is_split[:, None, None], covariances, 0.0), axis=0)
    along = covariance @ direction
    offset = 0.8 * along / xp.sqrt(xp.where(xp.any(is_split), direction @ along, 1.0))
    signs = chosen - xp.astype(to_half, weights.dtype)
    halves = is_split | to_half
    moved = xp.where(halves[:, None], chosen @ means + signs[:, None] * offset, means)
    halved = covariance - offset[:, None] * offset
    return components | {
        "weights": xp.where(halves, chosen @ weights / 2, weights),
        "means": xp.where(to_stray[:, None], components["stray"], moved),
        "covariances": xp.where(halves[:, None, None], halved, covariances),
    }, xp.any(to_stray | to_half)


def with_radial_law(
    components: Components, points: Array, weights: Array, distinct: Array | float
) -> Mixture:
    """The mixture whose log radii have the mean and variance of the points'."""
    xp = backend.namespace(points)
    ndim = points.shape[0]
    mixture = _with_unit_radius(components)
    shares, _, squared = _expectation(mixture, points)
    shares = xp.reshape(shares * weights, (-1,))
    log_radii = 0.5 * xp.log(xp.reshape(squared, (-1,)) + 1e-3)
    mean = shares @ log_radii
    # Points that the fit has not seen lie further out, and are more scattered.
    variance = shares @ (log_radii - mean) ** 2 + 1 / distinct
    # The lines below invert these two approximately, which costs efficiency but never accuracy:
    # log r has variance 1/k² + (ψ'(1) + ψ'(1 + k/p))/p², and mean (ψ(k/p) - ψ(1))/p.
    power = 1 / xp.sqrt(xp.clip(_INNER_SHARE * variance, 1 / ndim**2, None))
    excess = xp.clip(variance - 1 / power**2, 0.1 / ndim**2, None)
    sharpness = xp.sqrt(2.2 / excess)
    sharpness = xp.clip(xp.sqrt((1.645 + 1 / (power / sharpness + 0.6)) / excess), 1.0, None)
    unit_mean = (xp.log(power / sharpness + 0.5615) + 0.5772) / sharpness - 1 / power
    scale = xp.exp(mean - unit_mean) * (1 + ndim / distinct)
    # A small mode needs more than its share of the proposals, or its few particles never move.
    evened = (1 - _EVEN_SHARE) * mixture.weights + _EVEN_SHARE / mixture.weights.shape[0]
    return mixture._replace(
        weights=evened,
        log_peaks=mixture.log_peaks
        + xp.log(evened / mixture.weights)
        - ndim * xp.log(scale)
        + xp.log(power / ndim),
        inner_power=power,
        factors=mixture.factors * scale,
        whiteners=mixture.whiteners / scale,
        sharpness=sharpness,
    )


def _with_unit_radius(components: Components) -> Mixture:
    xp = backend.namespace(components["weights"])
    weights = components["weights"] / xp.sum(components["weights"])
    factors = cholesky(components["covariances"])
    log_peaks = xp.log(weights) - xp.sum(xp.log(xp.linalg.diagonal(factors)), axis=1)
    return Mixture(weights, components["means"], factors, xp.linalg.inv(factors), log_peaks)


def _expectation(mixture: Mixture, points: Array) -> tuple[Array, Array, Array]:
    xp = backend.namespace(points)
    squared = _squared_radii(mixture.whiten(points))
    power = _FIT_DEGREES_OF_FREEDOM + points.shape[0]
    damping = power / (_FIT_DEGREES_OF_FREEDOM + squared)
    shares, _ = responsibilities(mixture.log_peaks[:, None] + power / 2 * xp.log(damping))
    return shares, damping, squared


def _transform(matrices: Array, points: Array) -> Array:
    xp = backend.namespace(points)
    size, ndim, _ = matrices.shape
    return xp.reshape(xp.reshape(matrices, (size * ndim, ndim)) @ points, (size, ndim, -1))


def _squared_radii(whitened: Array) -> Array:
    return backend.sum_rows(whitened * whitened)


def _log_squared_radii(whitened: Array) -> Array:
    return backend.namespace(whitened).log(_squared_radii(whitened) + 1e-30)


def _softplus(values: Array) -> Array:
    # NumPy's logaddexp is not vectorised, and takes five times as long.
    xp = backend.namespace(values)
    size = xp.abs(values)
    return 0.5 * (values + size) + xp.log(1 + xp.exp(-size))
