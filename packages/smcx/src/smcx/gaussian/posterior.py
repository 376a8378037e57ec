"""What the Gaussian filters return."""

from typing import NamedTuple

from smcx.data import Array


class GaussianFilterPosterior(NamedTuple):
    """Moments of the state at each of T times, before and after that time's emission."""

    marginal_loglik: Array
    predicted_means: Array
    predicted_covariances: Array
    filtered_means: Array
    filtered_covariances: Array
    log_evidence_increments: Array


class GaussianSmootherPosterior(NamedTuple):
    """The filter's fields, and the moments of each state given all the emissions."""

    marginal_loglik: Array
    predicted_means: Array
    predicted_covariances: Array
    filtered_means: Array
    filtered_covariances: Array
    log_evidence_increments: Array
    smoothed_means: Array
    smoothed_covariances: Array
