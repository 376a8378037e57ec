"""Means, covariances and their factors, for fitting proposals to a population."""

from typing import Any

from sequince.arrays import backend
from sequince.arrays.types import AnyArray


def weighted_moments(points: AnyArray, weights: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The mean and covariance of (n, d) points, under weights that sum to one."""
    # Measured from one of them, copies of a point have a covariance of exactly zero.
    offsets: Any = points - points[0, :]
    shift: Any = weights @ offsets
    centred = offsets - shift
    return shift + points[0, :], (centred.T * weights) @ centred


def cholesky(covariances: AnyArray) -> AnyArray:
    """Lower factors of (..., d, d) covariances, which may be singular.

    Each variance is raised in proportion, by the rounding error of a long sum.
    """
    xp = backend.namespace(covariances)
    ndim = covariances.shape[-1]
    limits = xp.finfo(covariances.dtype)
    lift = (
        covariances * max(32 * (ndim + 2) * float(limits.eps), 1e-12)
        + float(limits.smallest_normal) ** 0.9
    )
    return xp.linalg.cholesky(covariances + lift * backend.identity(ndim, covariances))


def student_t_moments(points: AnyArray, weights: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The location, scatter and degrees of freedom that match the points' first four moments."""
    xp = backend.namespace(points)
    ndim = points.shape[1]
    mean, covariance = weighted_moments(points, weights)
    whitened = xp.linalg.inv(cholesky(covariance)) @ (points - mean).T
    kurtosis = weights @ backend.sum_rows(whitened * whitened) ** 2 / (ndim * (ndim + 2))
    # The kurtosis is (ν - 2)/(ν - 4). Light tails are given ν = 50.
    dof = 4 + 2 / xp.clip(kurtosis - 1, 2 / 46, None)
    return mean, covariance * ((dof - 2) / dof), dof
