"""The step size of a random walk."""

import math

OPTIMAL_SCALE = 2.38
"""The best step for a normal target in d dimensions is this over √d, in units of the target's own
spread (Roberts, Gelman and Gilks, 1997)."""


def random_walk_scale(ndim: int) -> float:
    """The factor for steps that have the target's covariance.

    The difference of two draws has twice that covariance, so differential evolution passes 2d
    (ter Braak, 2006).
    """
    return OPTIMAL_SCALE / math.sqrt(ndim)
