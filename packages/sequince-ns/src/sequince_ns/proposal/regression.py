"""A smooth surface through values of the log likelihood: a quadratic plus a broken line per axis.

The quadratic's d²/2 terms are nearly orthogonal once the points are whitened. A few iterations then
fit them in n d² operations each, where a direct solution would take n d⁴.

Points are columns here, shape (d, n), as in `sequince.proposals.mixture`.
"""

from collections.abc import Callable

import numpy as np
from scipy.sparse import linalg

from sequince.arrays.types import HostArray
from sequince.statistics.covariance import cholesky, weighted_moments

_KNOTS = np.array([-1.2, -0.4, 0.4, 1.2])
"""In standard deviations."""
_SOLVER_STEPS = 10


@np.errstate(over="ignore")
def in_units(log_likelihoods: HostArray, unit: float) -> HostArray:
    """Values measured from the best, with a floor so that no cliff takes the fit over."""
    return np.maximum(log_likelihoods / unit, -10)


def regress(points: HostArray, values: HostArray) -> Callable[[HostArray], HostArray]:
    """The least-squares fit to `values`, as a function of other points."""
    ndim, size = points.shape
    mean, covariance = weighted_moments(points.T, np.full(size, 1 / size))
    whitener = np.linalg.inv(cholesky(covariance))
    knots = np.outer(_KNOTS, np.sqrt(np.diag(covariance)))[:, :, None]

    def terms(columns: HostArray) -> tuple[HostArray, HostArray]:
        centred = columns - mean[:, None]
        whitened = whitener @ centred
        squared = np.einsum("ij,ij->j", whitened, whitened)
        kinks = np.abs(centred - knots).reshape(-1, len(squared))
        return whitened, np.vstack([np.ones_like(squared), squared, whitened, kinks])

    def quadratic(form: HostArray, whitened: HostArray) -> HostArray:
        return np.einsum("ij,ij->j", form.reshape(ndim, ndim) @ whitened, whitened)

    whitened, simple = terms(points)
    inverse = np.linalg.inv(cholesky(simple @ simple.T))

    def slopes(targets: HostArray) -> HostArray:
        return inverse @ (simple @ targets) @ inverse

    def residuals(targets: HostArray) -> HostArray:
        return targets - slopes(targets) @ simple

    operator = linalg.LinearOperator(
        (size, ndim * ndim),
        matvec=lambda form: residuals(quadratic(form, whitened)),
        # The solver passes only residuals here, so they need no projection.
        rmatvec=lambda targets: (whitened * targets) @ whitened.T,
        dtype=float,
    )
    form = linalg.lsqr(operator, residuals(values), iter_lim=_SOLVER_STEPS)[0]
    coefficients = slopes(values - quadratic(form, whitened))

    def predict(columns: HostArray) -> HostArray:
        whitened, simple = terms(columns)
        return coefficients @ simple + quadratic(form, whitened)

    return predict
