"""The arrays that the engine reads and writes. Nothing here needs Numba."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]


class Model(NamedTuple):
    """A linear model's terms in their full shapes, or the derivatives by them.

    To vary, a term has an axis of time first: T - 1 long for a transition, and T for an emission.
    """

    initial_mean: Floats
    initial_covariance: Floats
    transition_matrix: Floats
    transition_covariance: Floats
    observation_matrix: Floats
    observation_covariance: Floats
    transition_bias: Floats | None = None
    observation_bias: Floats | None = None
    diffuse: NDArray[np.bool_] | None = None


class Terms(NamedTuple):
    """A `Model` as compiled code takes it: matrices, with axes of models and times in front."""

    initial_mean: Floats
    initial_covariance: Floats
    transition_matrix: Floats
    transition_covariance: Floats
    observation_matrix: Floats
    observation_covariance: Floats
    transition_bias: Floats
    observation_bias: Floats
    diffuse: Floats


class Results(NamedTuple):
    """Each has a first axis of series, or for covariances, of models. It is empty if unwanted."""

    marginal_loglik: Floats
    predicted_means: Floats
    predicted_covariances: Floats
    filtered_means: Floats
    filtered_covariances: Floats
    log_evidence_increments: Floats
    standardized_innovations: Floats
    smoothed_means: Floats
    smoothed_covariances: Floats


# All that the filter remembers is five matrices. MEANS has a column for each series, and then the
# effect of each coefficient of the regression, whose SLOPES have the same columns. FACTOR is zero
# unless the scan has left there a covariance that a dense matrix cannot hold.
COVARIANCE, MEANS, SLOPES, VECTORS, FACTOR = range(NUM_STATES := 5)
# The rows of VECTORS. SCALES are the variances whose rounding the covariance still holds, and
# COUNTS has the number of coefficients, the log volume of those that are undetermined, and the last
# step at which the state had lost no digits.
SCALES, WEIGHTS, NORMS, UNITS, COUNTS = range(5)

# The matrices of the workspace. A, B and C are scratch for any function that calls no other.
(
    A, B, C, LISTS, MOVES, LOOKS, SHOCKS, ERRORS, PREDICTED, AHEAD, WHITENING, TIES, GAINS,
    INNOVATIONS, KEPT, MIXING, MIXED, LOADINGS, TOTAL, SUMS, DESIGN, WHITE_DESIGN, SCORES,
    LATER_SCORES, INFORMATION, STATES, NOISE, LAST_INFORMATION, LAST_NOISE, CROSS,
    SMOOTHED, BY_MOVE, BY_SHOCKS, BY_LOOK, BY_ERRORS, ZERO,
) = range(NUM_SLOTS := 36)  # fmt: skip
# The rows of LISTS. The first two bound the terms of each predicted variance. The last starts with
# a flag that a valid model has lost its digits.
STATE_SIZES, EMISSION_SIZES, KINDS, PIVOTS, SPARE, ROOTS, IS_UNRESOLVED = range(7)
# The KINDS of an emission's entries.
MISSING, RANDOM, CERTAIN = 0.0, 1.0, 2.0
