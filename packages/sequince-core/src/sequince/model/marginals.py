"""One-dimensional priors, each applied to a block of columns at once."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sequince.arrays import backend
from sequince.arrays.types import AnyArray, Array, HostArray
from sequince.errors import ArgumentError, ConfigurationError
from sequince.model.transforms import LOG_ROOT_TWO_PI

_UNTABULATED_TAIL = 1e-5


class Marginal(ABC):
    is_discrete = False
    is_flat = False

    @abstractmethod
    def log_density(self, x: Array) -> Array: ...

    @abstractmethod
    def from_normal(self, z: Array) -> Array: ...

    @abstractmethod
    def to_normal(self, x: Array) -> Array: ...

    def slopes(self, z: HostArray, x: HostArray) -> HostArray:
        """dx/dz, where x is `from_normal(z)`."""
        return np.exp(-0.5 * z * z - LOG_ROOT_TWO_PI - np.asarray(self.log_density(x)))


class _LocationScale(Marginal):
    def __init__(self, parameters: Sequence[tuple[float, float]]) -> None:
        self._parameters = np.array(parameters, dtype=float).T.copy()

    def _beside(self, like: Array) -> tuple[Array, Array]:
        parameters = backend.asarray(self._parameters, like)
        return parameters[:1, :], parameters[1:, :]


class _Normal(_LocationScale):
    def log_density(self, x: Array) -> Array:
        log_scale = backend.namespace(x).log(self._beside(x)[1])
        return -0.5 * self.to_normal(x) ** 2 - (log_scale + LOG_ROOT_TWO_PI)

    def from_normal(self, z: Array) -> Array:
        mean, scale = self._beside(z)
        return mean + scale * z

    def to_normal(self, x: Array) -> Array:
        mean, scale = self._beside(x)
        return (x - mean) / scale

    def slopes(self, z: HostArray, x: HostArray) -> HostArray:
        return self._parameters[1]


class _Uniform(_LocationScale):
    is_flat = True

    def log_density(self, x: Array) -> Array:
        xp = backend.namespace(x)
        lower, width = self._beside(x)
        return xp.where((x >= lower) & (x <= lower + width), -xp.log(width), -math.inf)

    def from_normal(self, z: Array) -> Array:
        xp = backend.namespace(z)
        lower, width = self._beside(z)
        ends = backend.asarray(np.array(_just_inside(*self._parameters.cumsum(axis=0))), z)
        x = lower + width * backend.special("ndtr", z)
        return xp.minimum(xp.maximum(x, ends[:1, :]), ends[1:, :])

    def to_normal(self, x: Array) -> Array:
        lower, width = self._beside(x)
        return _probit((x - lower) / width)


class _SciPy(Marginal):
    """Any SciPy distribution. Each tail is worked from its own end, where the digits are."""

    @np.errstate(divide="ignore")
    def __init__(self, distribution: Any) -> None:
        import scipy.stats

        if hasattr(distribution, "ppf"):
            family = getattr(distribution, "dist", distribution)
            self.is_discrete = isinstance(family, scipy.stats.rv_discrete)
            methods = ["logpmf" if self.is_discrete else "logpdf", "cdf", "sf", "ppf", "isf"]
        else:
            # Asking a truncated distribution for its pmf sends SciPy into endless recursion.
            median = distribution.median()
            at_median, beside = distribution.pdf([median, np.nextafter(median, math.inf)])
            self.is_discrete = bool(at_median == math.inf and beside == 0)
            methods = ["logpmf" if self.is_discrete else "logpdf", "cdf", "ccdf", "icdf", "iccdf"]
        self._log_density, self._below, self._above, self._from_below, self._from_above = (
            getattr(distribution, method) for method in methods
        )
        self._open_support = _just_inside(*distribution.support())
        self._table = (
            _QuantileTable(distribution) if _searches_for_quantiles(distribution) else None
        )

    def log_density(self, x: Array) -> Array:
        return backend.asarray(self._log_density(_on_host(x)), x)

    def from_normal(self, z: Array) -> Array:
        normal = _on_host(z)
        # SciPy's discrete quantile functions step outside the support for tails below 1e-16.
        smallest = 2e-16 if self.is_discrete else 1e-300
        tail = np.maximum(backend.special("ndtr", -np.abs(normal)), smallest)
        x = np.empty_like(normal)
        is_exact = np.full(x.shape, True) if self._table is None else tail < _UNTABULATED_TAIL
        is_low, is_high = is_exact & (normal <= 0), is_exact & ~(normal <= 0)
        x[is_low], x[is_high] = self._from_below(tail[is_low]), self._from_above(tail[is_high])
        if self._table is not None:
            x[~is_exact] = self._table(backend.special("ndtr", normal[~is_exact]))
        return backend.asarray(x if self.is_discrete else np.clip(x, *self._open_support), z)

    def to_normal(self, x: Array) -> Array:
        on_host = _on_host(x)
        below, above = self._below(on_host), self._above(on_host)
        return backend.asarray(np.where(below < above, _probit(below), -_probit(above)), x)


def _searches_for_quantiles(distribution: Any) -> bool:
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


def group_marginals(labelled: Sequence[tuple[Any, Any]]) -> list[tuple[list[int], Marginal]]:
    """Sort (label, distribution) pairs into blocks of columns that one call can handle.

    A call into SciPy costs 100 µs whatever its size, so the two commonest families bypass it.
    """
    blocks: dict[Any, list[tuple[int, Any]]] = {}
    for column, (label, distribution) in enumerate(labelled):
        kind, parameters = _classify(label, distribution)
        blocks.setdefault(kind or id(distribution), []).append((column, parameters))
    groups: list[tuple[list[int], Marginal]] = []
    for kind, members in blocks.items():
        columns, settings = map(list, zip(*members, strict=True))
        groups.append((columns, _SciPy(settings[0]) if isinstance(kind, int) else kind(settings)))
    return groups


@np.errstate(invalid="ignore")
def _classify(label: Any, distribution: Any) -> tuple[type[Marginal] | None, Any]:
    import scipy.stats

    is_distribution = hasattr(distribution, "ppf") or hasattr(distribution, "icdf")
    try:
        lower, upper = distribution.support() if is_distribution else (math.nan, math.nan)
    except TypeError:
        lower = upper = math.nan
    if np.ndim(lower) != 0 or not lower <= upper:
        raise ArgumentError(
            f"prior[{label!r}] must be a one-dimensional SciPy distribution with valid parameters, "
            f"such as scipy.stats.uniform(loc=0, scale=10); got {distribution!r}."
        )
    family = type(getattr(distribution, "dist", distribution))
    if family in (type(scipy.stats.uniform), scipy.stats.Uniform):
        return _Uniform, _proper(label, lower, upper - lower)
    if family is type(scipy.stats.vonmises):
        # SciPy repeats this density along the whole line, where it would have infinite mass.
        distribution = scipy.stats.vonmises_line(*distribution.args, **distribution.kwds)
    if family is type(scipy.stats.norm):
        return _Normal, _proper(label, distribution.mean(), distribution.std())
    if isinstance(distribution, scipy.stats.Normal):
        return _Normal, _proper(label, distribution.mean(), distribution.standard_deviation())
    _proper(label, distribution.median())
    return None, distribution


def _proper(label: Any, *parameters: float) -> tuple[float, ...]:
    if not np.isfinite(parameters).all():
        raise ArgumentError(f"prior[{label!r}] is improper, so the evidence would be undefined.")
    return parameters


def _just_inside(lower: Any, upper: Any) -> tuple[Any, Any]:
    """Quantiles can round to an end, where a density or a likelihood may be infinite or NaN."""
    return np.nextafter(lower, upper) + 1e-290, np.nextafter(upper, lower) - 1e-290


def _probit(probabilities: AnyArray) -> AnyArray:
    xp = backend.namespace(probabilities)
    limits = xp.finfo(probabilities.dtype)
    inside = xp.clip(probabilities, float(limits.smallest_normal), 1 - float(limits.eps) / 2)
    return backend.special("ndtri", inside)


def _on_host(array: Array) -> HostArray:
    if backend.is_traced(array):
        raise ConfigurationError(
            "Only uniform and normal priors can be traced, as the functional driver and BlackJAX "
            "need. Write log_prior with jax.numpy or jax.scipy.stats."
        )
    return backend.to_numpy(array).astype(float)
