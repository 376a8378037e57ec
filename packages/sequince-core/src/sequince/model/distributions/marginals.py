"""One-dimensional distributions, each applied to a block of columns at once."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sequince.arrays import backend
from sequince.arrays.types import AnyArray, Array, HostArray
from sequince.model.distributions.base import Distribution, on_host
from sequince.model.transforms import LOG_ROOT_TWO_PI

_UNTABULATED_TAIL = 1e-5


class Marginal(Distribution):
    """Each column has a coordinate of its own."""

    def pull_back(self, z: HostArray, x: HostArray, gradient: HostArray) -> HostArray:
        return gradient * np.exp(-0.5 * z * z - LOG_ROOT_TWO_PI - self.log_density(x))


class Family(Marginal):
    """One of SciPy's classic families, which is never frozen: that takes half a millisecond.

    Args:
        family: Such as `scipy.stats.gamma`.
        parameters: Its shape parameters, `loc` and `scale`. Each has shape (column,) or (point,
            column), and a last axis of length 1 serves all columns.
        shape: That of one point's value.
    """

    def __init__(self, family: Any, parameters: Sequence[HostArray], shape: tuple[int, ...]):
        self.family, self.parameters, self.shape = family, parameters, shape
        *self._shapes, self._loc, scale = parameters
        self._scale = np.where(scale >= 0, scale, np.nan)
        self.is_discrete = hasattr(family, "pmf")

    @functools.cached_property
    @np.errstate(invalid="ignore")
    def support(self) -> tuple[Any, Any]:  # type: ignore[override]
        low, high = self.family.support(*self._shapes)
        # A scale that has underflowed to zero must not make NaN of an infinite end.
        scale = np.maximum(self._scale, 1e-300)
        return self._loc + scale * low, self._loc + scale * high

    @functools.cached_property
    def _open_support(self) -> tuple[Any, Any]:
        return self.support if self.is_discrete else _just_inside(*self.support)

    def log_density(self, x: Array) -> Array:
        method = self.family.logpmf if self.is_discrete else self.family.logpdf
        return backend.asarray(method(*self._standardised(x)) - np.log(self._scale), x)

    @np.errstate(over="ignore", divide="ignore", invalid="ignore")
    def from_normal(self, z: Array) -> Array:
        x = self._loc + self._scale * self._standard(on_host(z))
        lower, upper = self._open_support
        return backend.asarray(np.minimum(np.maximum(x, lower), upper), z)

    def to_normal(self, x: Array) -> Array:
        arguments = self._standardised(x)
        return backend.asarray(probit(self.family.cdf(*arguments), self.family.sf(*arguments)), x)

    def _standardised(self, x: Array) -> list[HostArray]:
        return [(on_host(x) - self._loc) / self._scale, *self._shapes]

    def _standard(self, z: HostArray) -> HostArray:
        family, shapes = self.family, self._shapes
        if (direct := _direct_quantiles().get(type(family))) is not None:
            return direct(z, *shapes)
        if not self._tables:
            return by_tails(family.ppf, family.isf, z, *shapes, is_discrete=self.is_discrete)
        blocks = np.split(z, len(self._tables), axis=1)
        return np.hstack([*map(Frozen.from_normal, self._tables, blocks)])

    @functools.cached_property
    def _tables(self) -> list["Frozen"]:
        """If SciPy's quantiles are slow and the shape parameters fixed: one, or one a column."""
        is_fixed = all(each.ndim == 1 for each in self._shapes)
        if not (is_fixed and searches_for_quantiles(self.family)) or np.isnan(self.support).any():
            return []
        columns = np.broadcast_arrays(np.zeros(1), *self._shapes)
        return [_tabulated(self.family, *each[1:]) for each in zip(*columns, strict=True)]


class Normal(Family):
    """Like `Uniform`, it works in every array library and under `jax.jit`."""

    def log_density(self, x: Array) -> Array:
        log_scale = backend.asarray(np.log(self._scale), x)
        return -0.5 * self.to_normal(x) ** 2 - (log_scale + LOG_ROOT_TWO_PI)

    def from_normal(self, z: Array) -> Array:
        return _beside(self._loc, z) + _beside(self._scale, z) * z

    def to_normal(self, x: Array) -> Array:
        return (x - _beside(self._loc, x)) / _beside(self._scale, x)

    def pull_back(self, z: HostArray, x: HostArray, gradient: HostArray) -> HostArray:
        return gradient * self._scale


class Uniform(Family):
    is_flat = True

    def log_density(self, x: Array) -> Array:
        xp = backend.namespace(x)
        lower, width = _beside(self._loc, x), _beside(self._scale, x)
        return xp.where((x >= lower) & (x <= lower + width), -xp.log(width), -math.inf)

    def from_normal(self, z: Array) -> Array:
        xp = backend.namespace(z)
        lower, upper = (_beside(end, z) for end in self._open_support)
        x = _beside(self._loc, z) + _beside(self._scale, z) * backend.special("ndtr", z)
        return xp.minimum(xp.maximum(x, lower), upper)

    def to_normal(self, x: Array) -> Array:
        return _probit((x - _beside(self._loc, x)) / _beside(self._scale, x))


def _beside(parameter: HostArray, like: Array) -> Any:
    if type(like) is np.ndarray and like.dtype == float:
        return parameter
    return backend.asarray(np.atleast_2d(parameter), like)


@functools.cache
def _direct_quantiles() -> dict[type, Callable[..., HostArray]]:
    """From z and the shape parameters. A call into `scipy.stats` costs 100 µs whatever its size."""
    from scipy import special, stats

    def tail(z: HostArray) -> HostArray:
        return np.maximum(special.ndtr(-np.abs(z)), 1e-300)

    def halfnorm(z: HostArray) -> HostArray:
        return math.sqrt(2) * by_tails(special.erfinv, special.erfcinv, z)

    def halfcauchy(z: HostArray) -> HostArray:
        lower = np.tan(math.pi / 2 * tail(z))
        return np.where(z < 0, lower, 1 / lower)

    def gamma(z: HostArray, a: HostArray) -> HostArray:
        return by_tails(
            lambda q, a: special.gammaincinv(a, q), lambda q, a: special.gammainccinv(a, q), z, a
        )

    def beta(z: HostArray, a: HostArray, b: HostArray) -> HostArray:
        return beta_quantiles(a, b, special.ndtr(z), special.ndtr(-z))[0]

    quantiles: dict[Any, Callable[..., HostArray]] = {
        stats.beta: beta,
        stats.cauchy: lambda z: np.sign(z) / np.tan(math.pi * tail(z)),
        stats.expon: lambda z: -special.log_ndtr(-z),
        stats.gamma: gamma,
        stats.halfcauchy: halfcauchy,
        stats.halfnorm: halfnorm,
        stats.invgamma: lambda z, a: 1 / gamma(-z, a),
        stats.laplace: lambda z: -np.sign(z) * np.log(2 * tail(z)),
        stats.lognorm: lambda z, s: np.exp(s * z),
        stats.loguniform: lambda z, a, b: np.exp(
            np.log(a) + (np.log(b) - np.log(a)) * special.ndtr(z)
        ),
    }
    return {type(family): function for family, function in quantiles.items()}


def by_tails(
    from_below: Callable[..., Any],
    from_above: Callable[..., Any],
    z: HostArray,
    *parameters: HostArray,
    is_discrete: bool = False,
) -> HostArray:
    """Quantiles, with each tail worked from its own end, where the digits are."""
    # SciPy's discrete quantile functions step outside the support for tails below 1e-16.
    tail = np.maximum(backend.special("ndtr", -np.abs(z)), 2e-16 if is_discrete else 1e-300)
    x = np.empty_like(z)
    for method, where in ((from_below, z <= 0), (from_above, ~(z <= 0))):
        if where.any():
            chosen = (
                p if p.shape == (1,) else np.broadcast_to(p, z.shape)[where] for p in parameters
            )
            x[where] = method(tail[where], *chosen)
    return x


def beta_quantiles(a: Any, b: Any, below: HostArray, above: HostArray) -> tuple[Any, Any]:
    """The quantile x with these tails, and 1 - x. The smaller is worked out, for its digits."""
    from scipy import special

    is_small = below < special.betainc(a, b, 0.5)
    a, b = np.where(is_small, a, b), np.where(is_small, b, a)
    near, far = np.where(is_small, below, above), np.where(is_small, above, below)
    small = np.empty_like(near)
    for inverse, tail, where in (
        (special.betaincinv, near, near < far),
        (special.betainccinv, far, ~(near < far)),
    ):
        # Further out, SciPy's search may give up and return NaN.
        small[where] = inverse(a[where], b[where], np.maximum(tail[where], 1e-90))
    small = np.maximum(small, 1e-300)
    return np.where(is_small, small, 1 - small), np.where(is_small, 1 - small, small)


class Frozen(Marginal):
    """Any other SciPy distribution: one of the newer kind, or one that needs a table."""

    @np.errstate(divide="ignore")
    def __init__(self, distribution: Any) -> None:
        ends = np.broadcast_arrays(*distribution.support())
        self.shape, self.support = ends[0].shape, (ends[0].ravel(), ends[1].ravel())
        if hasattr(distribution, "ppf"):
            self.is_discrete = hasattr(getattr(distribution, "dist", distribution), "pmf")
            methods = ["logpmf" if self.is_discrete else "logpdf", "cdf", "sf", "ppf", "isf"]
        else:
            # Asking a truncated distribution for its pmf sends SciPy into endless recursion.
            median = distribution.median()
            at_median, beside = distribution.pdf([median, np.nextafter(median, math.inf)])
            self.is_discrete = bool(np.all((at_median == math.inf) & (beside == 0)))
            methods = ["logpmf" if self.is_discrete else "logpdf", "cdf", "ccdf", "icdf", "iccdf"]
        self._log_density, self._below, self._above, *self._quantiles = (
            getattr(distribution, method) for method in methods
        )
        self._table = _QuantileTable(distribution) if searches_for_quantiles(distribution) else None

    def _call(self, method: Callable[[Any], Any], values: HostArray) -> HostArray:
        return np.reshape(method(values.reshape(-1, *self.shape)), values.shape)

    def log_density(self, x: Array) -> Array:
        return backend.asarray(self._call(self._log_density, on_host(x)), x)

    def from_normal(self, z: Array) -> Array:
        normal = on_host(z)
        exact = functools.partial(by_tails, is_discrete=self.is_discrete)
        if self.shape:
            # The parameters cannot be picked out, so each tail's function sees every column.
            below, above = (functools.partial(self._call, method) for method in self._quantiles)
            low, high = exact(below, above, -abs(normal)), exact(below, above, abs(normal) + 1e-300)
            x = np.where(normal <= 0, low, high)
        elif self._table is None:
            x = exact(*self._quantiles, normal)
        else:
            x = self._table(backend.special("ndtr", normal))
            is_far = backend.special("ndtr", -np.abs(normal)) < _UNTABULATED_TAIL
            x[is_far] = exact(*self._quantiles, normal[is_far])
        return backend.asarray(
            x if self.is_discrete else np.clip(x, *_just_inside(*self.support)), z
        )

    def to_normal(self, x: Array) -> Array:
        below, above = (self._call(method, on_host(x)) for method in (self._below, self._above))
        return backend.asarray(probit(below, above), x)


@functools.lru_cache(maxsize=64)
def _tabulated(family: Any, *shapes: float) -> Frozen:
    return Frozen(family(*shapes))


def searches_for_quantiles(distribution: Any) -> bool:
    """Whether SciPy finds each quantile by a search in Python, in half a millisecond or more."""
    import scipy.stats

    family = type(getattr(distribution, "dist", distribution))
    return getattr(family, "_ppf", None) is scipy.stats.rv_continuous._ppf


@dataclass(frozen=True)
class _InUnits:
    distribution: Any
    unit: float

    def cdf(self, x: float) -> float:
        return self.distribution.cdf(x * self.unit)

    def pdf(self, x: float) -> float:
        return self.distribution.pdf(x * self.unit) * self.unit


class _QuantileTable:
    """Interpolated quantiles between the far tails, each right to 1e-10 in probability."""

    def __init__(self, distribution: Any) -> None:
        from scipy.stats.sampling import NumericalInverseHermite

        ends = distribution.ppf(_UNTABULATED_TAIL), distribution.isf(_UNTABULATED_TAIL)
        self._span = distribution.cdf(ends)
        # SciPy's table silently stops at 1e20.
        self._unit = max(map(abs, ends))
        scaled, domain = _InUnits(distribution, self._unit), np.divide(ends, self._unit)
        # Where the cdf's own rounding exceeds the resolution, the table matches it and SciPy warns.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            self._inverse = NumericalInverseHermite(scaled, domain=domain, u_resolution=1e-10)

    def __call__(self, probabilities: HostArray) -> HostArray:
        return self._unit * self._inverse.ppf(np.interp(probabilities, self._span, [0, 1]))


def _just_inside(lower: Any, upper: Any) -> tuple[Any, Any]:
    """Quantiles can round to an end, where a density or a likelihood may be infinite or NaN."""
    return np.nextafter(lower, upper) + 1e-290, np.nextafter(upper, lower) - 1e-290


def probit(below: HostArray, above: HostArray) -> HostArray:
    """The z that has these probabilities below it and above it."""
    return np.where(below < above, _probit(below), -_probit(above))


def _probit(probabilities: AnyArray) -> AnyArray:
    xp = backend.namespace(probabilities)
    limits = xp.finfo(probabilities.dtype)
    inside = xp.clip(probabilities, float(limits.smallest_normal), 1 - float(limits.eps) / 2)
    return backend.special("ndtri", inside)
