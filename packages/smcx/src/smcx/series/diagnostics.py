"""The usual tests of residuals (Durbin and Koopman, 2012, section 2.12)."""

import math
from typing import NamedTuple

import numpy as np

from sequince.arrays.types import HostArray


class Test(NamedTuple):
    statistic: float
    p_value: float


@np.errstate(all="ignore")
def residual_tests(residuals: HostArray, lags: int, num_fitted: int) -> dict[str, Test]:
    """Of standardised `residuals`, with NaN at gaps, after `num_fitted` parameters shaped them."""
    from scipy.special import chdtrc, fdtr

    is_seen = ~np.isnan(residuals)
    seen, count = residuals[is_seen], int(is_seen.sum())
    centred, weights = np.where(is_seen, residuals - seen.mean(), 0), is_seen.astype(float)
    squares = centred @ centred
    terms = [
        (centred[lag:] @ centred[:-lag] / squares) ** 2 / pairs
        for lag in range(1, lags + 1)
        if (pairs := weights[lag:] @ weights[:-lag])
    ]
    box = count * (count + 2) * math.fsum(terms)
    third, fourth = (
        (centred**power).sum() / count / (squares / count) ** (power / 2) for power in (3, 4)
    )
    bera = count * (third**2 / 6 + (fourth - 3) ** 2 / 24)
    part = round(count / 3)
    ratio = (seen[count - part :] ** 2).sum() / (seen[:part] ** 2).sum()
    return {
        "ljung_box": Test(box, float(chdtrc(max(len(terms) - num_fitted, 1), box))),
        "jarque_bera": Test(float(bera), float(chdtrc(2, bera))),
        "heteroskedasticity": Test(
            float(ratio), float(2 * fdtr(part, part, min(ratio, 1 / ratio)))
        ),
    }
