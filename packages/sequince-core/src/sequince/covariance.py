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


def student_t_moments(points: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The location, scatter and degrees of freedom that match the points' first four moments."""
    xp = backend.namespace(points)
    ndim = points.shape[1]
    mean, covariance = weighted_moments(points, weights)
    whitened = xp.linalg.inv(cholesky(covariance)) @ (points - mean).T
    kurtosis = weights @ backend.sum_rows(whitened * whitened) ** 2 / (ndim * (ndim + 2))
    # The kurtosis is (ν - 2)/(ν - 4). Light tails are given ν = 50.
    dof = 4 + 2 / xp.clip(kurtosis - 1, 2 / 46, None)
    return mean, covariance * ((dof - 2) / dof), dof
