"""What the Gaussian filters return."""

from statistics import NormalDist
from typing import NamedTuple

from sequince.arrays.arguments import require_between
from smcx.data import Array
from smcx.display import summarized


@summarized
class GaussianFilterPosterior(NamedTuple):
    """Moments of the state at each of T times, before and after that time's emission."""

    marginal_loglik: Array
    predicted_means: Array
    predicted_covariances: Array
    filtered_means: Array
    filtered_covariances: Array
    log_evidence_increments: Array
    standardized_innovations: Array
    """Each entry's error of prediction from all earlier entries, over its standard deviation. It
    is NaN where the entry is missing, certain, or spent on a diffuse state."""


@summarized
class GaussianSmootherPosterior(NamedTuple):
    """The filter's fields, and the moments of each state given all the emissions."""

    marginal_loglik: Array
    predicted_means: Array
    predicted_covariances: Array
    filtered_means: Array
    filtered_covariances: Array
    log_evidence_increments: Array
    standardized_innovations: Array
    smoothed_means: Array
    smoothed_covariances: Array
    paths: Array = None
    """Draws given all the emissions, shape (T, num_paths, d), if there was a key."""

    def state_interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends of a central interval for each smoothed coordinate."""
        return _interval(self.smoothed_means, self.smoothed_covariances, level)


@summarized
class GaussianForecast(NamedTuple):
    """Moments at future times. The first axis is the horizon, from one step ahead."""

    state_means: Array
    state_covariances: Array
    observation_means: Array
    observation_covariances: Array

    def state_interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends of a central interval for each coordinate of the state."""
        return _interval(self.state_means, self.state_covariances, level)

    def observation_interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends of a central interval for each coordinate of the emission."""
        return _interval(self.observation_means, self.observation_covariances, level)


def _interval(means: Array, covariances: Array, level: float) -> tuple[Array, Array]:
    width = -NormalDist().inv_cdf((1 - require_between("level", level, 0, 1)) / 2)
    # Rounding can leave a variance of zero just below it.
    reach = width * covariances.diagonal(0, -2, -1).clip(0) ** 0.5
    return means - reach, means + reach
