"""Distributions of a vector whose elements depend on each other.

SciPy's special functions are imported on use, to keep `import sequince` quick.
"""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from sequince.arrays.types import HostArray
from sequince.errors import ConfigurationError
from sequince.model.distributions.base import STEP, Distribution
from sequince.model.distributions.marginals import beta_quantiles, probit
from sequince.model.transforms import LOG_ROOT_TWO_PI

_TINY = 1e-300


class MultivariateNormal(Distribution):
    """`mean` has shape (k,) or (point, k), and `covariance` (k, k) or (point, k, k)."""

    def __init__(self, mean: HostArray, covariance: HostArray) -> None:
        self.shape, self._mean, self.factor = mean.shape[-1:], mean, _cholesky(covariance)

    def from_normal(self, z: HostArray) -> HostArray:
        return self._mean + _times(self.factor, z)

    def to_normal(self, x: HostArray) -> HostArray:
        return _times(np.linalg.inv(self.factor), x - self._mean)

    def log_density(self, x: HostArray) -> HostArray:
        white = MultivariateNormal.to_normal(self, x)
        return self._log_of_white(white) - np.log(np.linalg.diagonal(self.factor))

    def _log_of_white(self, white: HostArray) -> HostArray:
        return -0.5 * white**2 - LOG_ROOT_TWO_PI

    def pull_back(self, z: HostArray, x: HostArray, gradient: HostArray) -> HostArray:
        return _times(self.factor.mT, gradient)


class MultivariateT(MultivariateNormal):
    """z keeps its direction, and its length goes to the same quantile of the t's length.

    For white t variates y, |y|² / (|y|² + ν) follows Beta(k/2, ν/2). `freedom`, which is ν, has
    shape (1,) or (point, 1).
    """

    def __init__(self, mean: HostArray, covariance: HostArray, freedom: HostArray) -> None:
        super().__init__(mean, covariance)
        self._freedom = np.where(freedom > 0, np.minimum(freedom, 1e9), np.nan)

    def _stretched(self, z: HostArray) -> HostArray:
        from scipy import special

        half, squares = self.size / 2, _squares(z)
        tails = special.gammainc(half, squares / 2), special.gammaincc(half, squares / 2)
        share, rest = beta_quantiles(half, self._freedom / 2, *tails)
        return z / np.sqrt(squares) * np.sqrt(self._freedom * share / rest)

    def from_normal(self, z: HostArray) -> HostArray:
        return super().from_normal(self._stretched(z))

    def to_normal(self, x: HostArray) -> HostArray:
        from scipy import special

        half, squares = self.size / 2, _squares(white := super().to_normal(x))
        below, above = _beta_tails(half, self._freedom / 2, squares, self._freedom)
        from_ends = special.gammaincinv(half, below), special.gammainccinv(half, above)
        return white / np.sqrt(squares) * np.sqrt(2 * np.where(below < above, *from_ends))

    def _log_of_white(self, white: HostArray) -> HostArray:
        from scipy import special

        half, freedom = self.size / 2, self._freedom
        scale = (
            math.lgamma(half) - special.betaln(half, freedom / 2) - half * np.log(np.pi * freedom)
        )
        return (scale - (half + freedom / 2) * np.log1p(_squares(white) / freedom)) / self.size

    def pull_back(self, z: HostArray, x: HostArray, gradient: HostArray) -> HostArray:
        # A radial map has a symmetric Jacobian, so one difference gives the whole product.
        white = super().pull_back(z, x, gradient)
        step = STEP / np.sqrt(_squares(white))
        return (self._stretched(z + step * white) - self._stretched(z)) / step


class Dirichlet(Distribution):
    """Each element but the last takes a beta-distributed share of what the earlier ones left."""

    support = 0.0, 1.0

    def __init__(self, alpha: HostArray) -> None:
        self.shape = alpha.shape[-1:]
        alpha = np.where(alpha > 0, alpha, np.nan)
        self._own, self._later = alpha[..., :-1], _sums_after(alpha)

    @property
    def ndim(self) -> int:
        return self.size - 1

    def from_normal(self, z: HostArray) -> HostArray:
        from scipy import special

        if (self._own == 1).all():
            log_rest = special.log_ndtr(-z) / self._later
            share, rest = -np.expm1(log_rest), np.exp(log_rest)
        else:
            share, rest = beta_quantiles(self._own, self._later, special.ndtr(z), special.ndtr(-z))
        x = np.ones((len(z), self.size))
        x[:, 1:] = np.cumprod(rest, axis=1)
        x[:, :-1] *= share
        return np.clip(x, _TINY, math.nextafter(1, 0))

    def to_normal(self, x: HostArray) -> HostArray:
        return probit(*_beta_tails(self._own, self._later, x[:, :-1], _sums_after(x)))

    def log_density(self, x: HostArray) -> HostArray:
        raise ConfigurationError("A simplex has no density in the space of all its elements.")


class Ordered(Distribution):
    """The order statistics of `count` independent draws of the scalar `parent`.

    Above each of them, the later ones are independent again. So the log of the probability above
    the i-th is a sum of i exponential variates, each divided by the number of draws still left.
    """

    def __init__(self, parent: Distribution, count: int) -> None:
        self.shape, self.support, self.is_discrete = (count,), parent.support, parent.is_discrete
        self.parent, self._left = parent, np.arange(count, 0, -1)

    def _sorted(self, z: HostArray) -> HostArray:
        from scipy import special

        log_above = np.cumsum(special.log_ndtr(-z) / self._left, axis=1)
        return -special.ndtri_exp(np.minimum(log_above, -_TINY))

    def from_normal(self, z: HostArray) -> HostArray:
        # Rounding in a quantile function could put close neighbours out of order.
        return np.maximum.accumulate(self.parent.from_normal(self._sorted(z)), axis=1)

    def to_normal(self, x: HostArray) -> HostArray:
        from scipy import special

        steps = np.diff(special.log_ndtr(-self.parent.to_normal(x)), axis=1, prepend=0)
        return -special.ndtri_exp(np.minimum(steps * self._left, -_TINY))

    def log_density(self, x: HostArray) -> HostArray:
        is_in_order = np.diff(x, axis=1, prepend=-math.inf) >= 0
        return np.where(is_in_order, self.parent.log_density(x) + np.log(self._left), -math.inf)

    def pull_back(self, z: HostArray, x: HostArray, gradient: HostArray) -> HostArray:
        ordered = self._sorted(z)
        by_log_above = self.parent.pull_back(ordered, x, gradient) / _hazard(ordered)
        return np.cumsum(by_log_above[:, ::-1], axis=1)[:, ::-1] * _hazard(z) / self._left


def _hazard(z: HostArray) -> HostArray:
    from scipy import special

    return np.exp(-0.5 * z * z - LOG_ROOT_TWO_PI - special.log_ndtr(-z))


def _squares(vectors: HostArray) -> HostArray:
    return np.maximum(np.vecdot(vectors, vectors)[:, None], _TINY)


def _sums_after(values: HostArray) -> HostArray:
    return np.cumsum(values[..., :0:-1], axis=-1)[..., ::-1]


def _times(matrices: HostArray, vectors: HostArray) -> HostArray:
    return vectors @ matrices.T if matrices.ndim == 2 else (matrices @ vectors[..., None])[..., 0]


def _cholesky(covariance: HostArray) -> HostArray:
    """NaN for a matrix that is not a covariance. A singular one is widened by rounding's size."""
    with suppress(np.linalg.LinAlgError):
        return np.linalg.cholesky(covariance)
    if covariance.ndim > 2:
        return np.array([_cholesky(matrix) for matrix in covariance])
    with suppress(np.linalg.LinAlgError):
        widening = 1e-14 * len(covariance) * abs(np.diag(covariance)) + _TINY
        return np.linalg.cholesky(covariance + np.diag(widening))
    return np.full_like(covariance, np.nan)


def _beta_tails(a: Any, b: Any, share: HostArray, rest: HostArray) -> tuple[Any, Any]:
    """The probabilities below and above share / (share + rest)."""
    from scipy import special

    share, rest = share / (share + rest), rest / (share + rest)
    below = np.where(share < rest, special.betainc(a, b, share), special.betaincc(b, a, rest))
    above = np.where(share < rest, special.betaincc(a, b, share), special.betainc(b, a, rest))
    return np.maximum(below, _TINY), np.maximum(above, _TINY)
