"""What the Gaussian filters return."""

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from sequince.arrays.arguments import require_between
from smcx.data import Array
from smcx.display import summarized
from smcx.likelihood import Evidence

_LOST_TRACK = 5


class _FilterFields(NamedTuple):
    marginal_loglik: Array
    predicted_means: Array
    predicted_covariances: Array
    filtered_means: Array
    filtered_covariances: Array
    log_evidence_increments: Array
    standardized_innovations: Array
    rejected: Array = None


class _SmootherFields(NamedTuple):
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
    rejected: Array = None


class _Gated(Evidence):
    _earlier_rejections = 0
    """How many in a row a stream had rejected before these times."""

    def _rejections_in_a_row(self: Any) -> Array:
        """Up to each time. A gap does not end a run."""
        kept = ~np.isnan(self.standardized_innovations).all(axis=-1)
        counts = self._earlier_rejections + np.cumsum(self.rejected, axis=-1)
        return counts - np.maximum.accumulate(counts * kept, axis=-1)

    @property
    def warnings(self: Any) -> tuple[str, ...]:
        """A sentence for each reason to doubt the result. Read it outside `jit`."""
        found = super().warnings
        if self.rejected is None or (longest := self._rejections_in_a_row().max()) < _LOST_TRACK:
            return found
        return *found, (
            f"The gate rejected {longest} emissions in a row, so the filter may have lost track. "
            "Widen the gate, or the transition's covariance."
        )


@summarized
class GaussianFilterPosterior(_FilterFields, _Gated):
    """The moments of d states at each of T times, before and after that time's m emissions.

    Attributes:
        marginal_loglik: The log likelihood, also called `log_evidence`.
        predicted_means: Given the earlier emissions, shape (T, d).
        predicted_covariances: Shape (T, d, d).
        filtered_means: Given that time's emission too, shape (T, d).
        filtered_covariances: Shape (T, d, d).
        log_evidence_increments: Each time's term of the log likelihood, shape (T,).
        standardized_innovations: Each entry's error of prediction from all earlier entries, over
            its standard deviation, shape (T, m). It is NaN where the entry is missing, certain, or
            spent on a diffuse state.
        rejected: With a `gate`, whether it rejected each emission, shape (T,).

    Examples:
        >>> import smcx
        >>> filtered = smcx.kalman_filter(0, 1, 1, 1, 1, 1, [1.0, 2.0, 3.0])
        >>> print(filtered.log_evidence.round(3), filtered.warnings)
        -5.232 ()
    """


@summarized
class GaussianSmootherPosterior(_SmootherFields, _Gated):
    """The fields of `GaussianFilterPosterior`, and each state given all the emissions.

    Attributes:
        smoothed_means: Shape (T, d).
        smoothed_covariances: Shape (T, d, d).
        paths: Draws from the joint posterior, shape (T, num_paths, d), if there was a key.

    Examples:
        >>> import smcx
        >>> lower, upper = smcx.kalman_smoother(0, 1, 1, 1, 1, 1, [1.0, 2.0]).state_interval(0.9)
        >>> lower.shape
        (2, 1)
    """

    def state_interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends of a central interval for each smoothed coordinate."""
        return _interval(self.smoothed_means, self.smoothed_covariances, level)


@summarized
class GaussianForecast(NamedTuple):
    """Moments at h future times, from one step ahead.

    Attributes:
        state_means: Shape (h, d).
        state_covariances: Shape (h, d, d).
        observation_means: Shape (h, m).
        observation_covariances: Shape (h, m, m).

    Examples:
        >>> import smcx
        >>> filtered = smcx.kalman_filter(0, 1, 1, 1, 1, 1, [1.0])
        >>> lower, upper = smcx.kalman_forecast(filtered, 1, 1, 1, 1, 1).observation_interval()
        >>> print(lower.round(2), upper.round(2))
        [[-2.6]] [[3.6]]
    """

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
