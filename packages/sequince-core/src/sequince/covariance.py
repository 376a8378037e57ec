"""Means, covariances and their factors, for fitting proposals to a population."""

from sequince import backend
from sequince.backend import Array


def weighted_moments(points: Array, weights: Array) -> tuple[Array, Array]:
    """The mean and covariance of (n, d) points, under weights that sum to one."""
    mean = weights @ points
    centred = points - mean
    return mean, (centred.T * weights) @ centred


def cholesky(covariances: Array) -> Array:
    """Lower factors of (..., d, d) covariances, which may be singular.

    Each variance is raised by a few rounding errors of its own size, so units do not matter.
    """
    xp = backend.namespace(covariances)
    ndim = covariances.shape[-1]
    limits = xp.finfo(covariances.dtype)
    lift = covariances * (8 * (ndim + 2) * float(limits.eps)) + float(limits.smallest_normal) ** 0.9
    return xp.linalg.cholesky(covariances + lift * backend.identity(ndim, covariances))
