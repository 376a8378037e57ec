"""The logarithm of a gamma variable and the logit of a beta variable, as maps of a standard normal.

Most other priors are a change of variables away from one of the two. JAX has neither quantile
function, so with fixed shape parameters SciPy's are tabulated. With parameters that depend on other
sites, a distribution with heavier tails stands in, and the densities' ratio joins the likelihood.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, log_ndtr
from scipy import interpolate, special

from sequince.arrays.types import HostArray
from sequince.model.transforms import LOG_ROOT_TWO_PI

Array: TypeAlias = Any
"""A JAX or NumPy array, or a number."""

FURTHEST = 37.0
"""Beyond this z, a normal's tail underflows."""
_KNOTS = np.linspace(-np.arcsinh(FURTHEST), np.arcsinh(FURTHEST), 513)
"""In arcsinh z."""
_LOG_NEAR_ZERO, _LOGIT_NEAR_ONE = -600.0, 30.0
"""Beyond these, a variable has too few digits left to give back its logarithm or its logit."""


class Law(NamedTuple):
    """A distribution, as a map from independent standard normal coordinates.

    The map gives NaN where the distribution's parameters are not valid.
    """

    from_normal: Callable[[Array], Any]
    log_weight: Callable[[Any], Array] | None = None
    """If the map only stands in for the distribution: the log of the true density over its own."""
    normal_shape: tuple[int, ...] | None = None
    """None means that each element has one coordinate, and rises with it."""
    is_discrete: bool = False
    is_flat: bool = False
    """It is uniform between fixed bounds."""
    to_normal: Callable[[Any], Array] | None = None
    is_hierarchical: bool = False
    """Its scale or its shape depends on other sites."""
    is_standard: bool = False
    """It is on the whole real line, with a fixed location and scale."""

    def mapped(
        self, forward: Callable[[Any], Any], inverse: Callable[[Any], Any] | None = None
    ) -> "Law":
        """The law of `forward(x)`. Stand-ins and centring need the inverse."""
        weigh: Any = self.log_weight
        back: Any = inverse
        undo: Any = self.to_normal
        return self._replace(
            from_normal=lambda z: forward(self.from_normal(z)),
            log_weight=weigh and (lambda x: weigh(back(x))),
            is_flat=False,
            is_standard=False,
            to_normal=undo and back and (lambda x: undo(back(x))),
        )

    def where(self, is_valid: Array) -> "Law":
        """With NaN where its scale or its shape is not valid."""
        return self._replace(
            from_normal=lambda z: jnp.where(is_valid, self.from_normal(z), np.nan),
            is_hierarchical=self.is_hierarchical or not is_fixed(is_valid),
        )


def is_fixed(*parameters: Any) -> bool:
    """Whether they depend on no site. Models are traced with their constants evaluated at once."""
    return not any(isinstance(parameter, jax.core.Tracer) for parameter in parameters)


def as_float64(parameter: Any) -> Array:
    return np.asarray(parameter, float) if is_fixed(parameter) else parameter.astype(float)


def log_gamma(a: Array) -> Law:
    if is_fixed(a):
        return _tabulated(_log_gamma_quantiles, a)
    law = stand_in(*_moments(a), lambda y: a * y - jnp.exp(y) - gammaln(a), _LOG_NEAR_ZERO, a)
    return law.where(a > 0)


def logit_beta(a: Array, b: Array) -> Law:
    if is_fixed(a, b):
        return _tabulated(_logit_beta_quantiles, a, b)

    def log_density(y: Array) -> Array:
        log_beta = gammaln(a) + gammaln(b) - gammaln(a + b)
        return -a * jax.nn.softplus(-y) - b * jax.nn.softplus(y) - log_beta

    (centre_a, spread_a), (centre_b, spread_b) = _moments(a), _moments(b)
    centre, spread = centre_a - centre_b, jnp.hypot(spread_a, spread_b)
    law = stand_in(centre, spread, log_density, _LOG_NEAR_ZERO, a, _LOGIT_NEAR_ONE, b)
    return law.where((a > 0) & (b > 0))


def _moments(a: Array) -> tuple[Array, Array]:
    """The mode of a gamma variable's logarithm, and roughly its standard deviation."""
    return jnp.log(a), jnp.sqrt(1 / (a + 0.5) + 1 / a**2)


def stand_in(
    centre: Array, spread: Array, log_density: Callable[[Array], Array], *ends: Any
) -> Law:
    """A law on the real line whose tails fall slower than exponentially, which bounds its weights.

    `ends` are pairs of a point and the rate at which the true density decays beyond it. All values
    beyond share one weight, the ratio of the two tails' masses.
    """

    def to_normal(y: Array) -> Array:
        return 2 * jnp.arcsinh((y - centre) / (2 * spread))

    def log_weight(y: Array) -> Array:
        log_slope = jnp.log(spread**2 + (y - centre) ** 2 / 4) / 2
        weight = log_density(y) + log_slope + to_normal(y) ** 2 / 2 + LOG_ROOT_TWO_PI
        for end, rate in zip(ends[::2], ends[1::2], strict=True):
            mass = log_density(end) - jnp.log(rate) - log_ndtr(-np.sign(end) * to_normal(end))
            weight = jnp.where(y / end > 1, mass, weight)
        return weight

    return Law(lambda z: centre + 2 * spread * jnp.sinh(z / 2), log_weight, to_normal=to_normal)


def _tabulated(quantiles: Callable[..., HostArray], *parameters: Any) -> Law:
    stacked = np.stack(np.broadcast_arrays(*parameters), axis=-1).astype(float)
    distinct, rows = np.unique(stacked.reshape(-1, len(parameters)), axis=0, return_inverse=True)
    table = np.concatenate([_spline(quantiles, *row) for row in distinct])
    pieces, step = len(_KNOTS) - 1, _KNOTS[1] - _KNOTS[0]
    first_rows = pieces * rows.reshape(stacked.shape[:-1])

    def from_normal(z: Array) -> Array:
        place = (jnp.arcsinh(jnp.clip(z, -FURTHEST, FURTHEST)) - _KNOTS[0]) / step
        piece = jnp.clip(place.astype(int), 0, pieces - 1)
        a, b, c, d = jnp.moveaxis(jnp.take(table, first_rows + piece, 0, mode="clip"), -1, 0)
        offset = (place - piece) * step
        return ((a * offset + b) * offset + c) * offset + d

    def to_normal(y: Array) -> Array:
        z = jnp.interp(y, table[:, -1], np.sinh(_KNOTS[:-1]))
        for _ in range(2):
            reached, slope = jax.jvp(from_normal, (z,), (jnp.ones_like(z),))
            z -= jnp.where(slope > 0, (reached - y) / slope, 0)
        return z

    return Law(from_normal, to_normal=to_normal if len(distinct) == 1 else None)


@lru_cache(4096)
def _spline(quantiles: Callable[..., HostArray], *parameters: float) -> HostArray:
    """Shape (piece, power), with the highest power first."""
    if not all(0 < parameter < np.inf for parameter in parameters):
        return np.full((len(_KNOTS) - 1, 4), np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        values = quantiles(np.sinh(_KNOTS), *parameters)
    # SciPy gives up on a few of the furthest quantiles, and the spline bridges them.
    known = np.isfinite(values)
    bridged = interpolate.CubicSpline(_KNOTS[known], values[known])(_KNOTS)
    return interpolate.CubicSpline(_KNOTS, bridged).c.T


def _log_gamma_quantiles(z: HostArray, a: float) -> HostArray:
    tail = special.ndtr(-abs(z))
    x = np.where(z < 0, special.gammaincinv(a, tail), special.gammainccinv(a, tail))
    near_zero = (special.log_ndtr(z) + special.gammaln(a + 1)) / a
    return np.where(near_zero < -40, near_zero, np.log(x))


def _logit_beta_quantiles(z: HostArray, a: float, b: float) -> HostArray:
    def logarithm(z: HostArray, a: float, b: float) -> HostArray:
        tail = special.ndtr(-abs(z))
        x = np.where(z < 0, special.betaincinv(a, b, tail), special.betainccinv(a, b, tail))
        near_zero = (special.log_ndtr(z) + np.log(a) + special.betaln(a, b)) / a
        return np.where(near_zero < -18 - np.log1p(b), near_zero, np.log(x))

    # Of x and 1 - x, only the smaller has all its digits. For the other, SciPy may give NaN.
    low, high = logarithm(z, a, b), logarithm(-z, b, a)
    smaller = np.where(low < -0.6, low, high)
    return np.where(low < -0.6, 1, -1) * (smaller - np.log1p(-np.exp(smaller)))
