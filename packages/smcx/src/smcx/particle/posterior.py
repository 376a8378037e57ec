"""What the particle filters return."""

from typing import Any, NamedTuple, Self

import numpy as np

from sequince.arrays.types import HostArray
from smcx.data import Array
from smcx.display import summarized
from smcx.likelihood import Evidence
from smcx.tracing.staging import PyTree

FEWEST_EFFECTIVE = 20
_LARGEST_ERROR = 1.5


class ParticleFilterRecord(NamedTuple):
    """The weighted particles at one time.

    Attributes:
        particles: A PyTree with leaves of shape (N, ...).
        log_weights: Normalised, shape (N,).
        ancestors: Each particle's index in the previous cloud, shape (N,).
        log_evidence_increment: The log density of this emission given the earlier ones.

    Examples:
        >>> import numpy as np, smcx
        >>> record = smcx.ParticleFilterRecord(np.array([0, 4.0]), np.log([0.75, 0.25]), [0, 1], 0)
        >>> print(smcx.weighted_mean(record).round(6))
        1.0
    """

    particles: PyTree
    log_weights: Array
    ancestors: Array
    log_evidence_increment: Array


class _Fields(NamedTuple):
    marginal_loglik: Array
    filtered_particles: PyTree
    filtered_log_weights: Array
    ancestors: Array
    ess: Array
    log_evidence_increments: Array
    summaries: PyTree = None
    marginal_loglik_variance: Array = None
    tail_variance: Array = None


class _LiuWestFields(NamedTuple):
    marginal_loglik: Array
    filtered_particles: PyTree
    filtered_log_weights: Array
    ancestors: Array
    ess: Array
    log_evidence_increments: Array
    summaries: PyTree
    marginal_loglik_variance: Array
    tail_variance: Array
    filtered_params: Array


def misses_tail(run: "ParticleFilterPosterior") -> HostArray:
    """Whether the error bar is in doubt. The benchmark suite `error_bars` measures this rule."""
    return np.asarray(run.tail_variance) > 2.5 * np.asarray(run.marginal_loglik_variance) + 0.2


class _Estimate(Evidence):
    @property
    def log_evidence_error(self: Any) -> Array:
        """The Monte Carlo standard error of `log_evidence`. It is NaN for a custom filter."""
        variance = self.marginal_loglik_variance
        return self.marginal_loglik * np.nan if variance is None else variance**0.5

    @property
    def warnings(self: Any) -> tuple[str, ...]:
        """A sentence for each reason to doubt the run, or the worst run of a batch."""
        if failures := super().warnings:
            return failures
        found, ess, count = [], np.asarray(self.ess), self.ancestors.shape[-1]
        if ess.min() < FEWEST_EFFECTIVE:
            found.append(
                f"The ESS fell to {ess.min():.1f} at step {ess.argmin() % ess.shape[-1]}, so "
                "estimates there are rough and the error bar may be too small. Look for an "
                "outlier, or use a guided filter or more particles."
            )
        if self.tail_variance is not None and np.any(misses_tail(self)):
            found.append(
                "The data pulled the state into the cloud's tail, where there were too few "
                "particles. The log likelihood is then often several error bars too low. "
                "smcx.log_likelihood finds it with enough particles."
            )
        elif (error := np.asarray(self.log_evidence_error).max()) > _LARGEST_ERROR:
            found.append(
                f"The log likelihood is noisy, and low by about {error**2 / 2:.2g}. Some "
                f"{count * error**2:,.0f} particles would bring its error to 1."
            )
        return tuple(found)


@summarized
class ParticleFilterPosterior(_Fields, _Estimate):
    """A run of N particles over T times. Without history, the clouds have only the last time.

    Attributes:
        marginal_loglik: The estimated log likelihood, also called `log_evidence`.
        filtered_particles: A PyTree with leaves of shape (T, N, ...).
        filtered_log_weights: Normalised, shape (T, N).
        ancestors: Each particle's index in the previous cloud, shape (T, N).
        ess: The effective sample size, shape (T,).
        log_evidence_increments: Each time's term of the log likelihood, shape (T,).
        summaries: What `summary_fn` returned, stacked over time.
        marginal_loglik_variance: Its Monte Carlo variance, estimated from this run alone.
        tail_variance: A rough estimate of the same, from how far the data pull into the cloud's
            tail. `warnings` says if it is much the larger.

    Examples:
        >>> import jax.random as jr, smcx
        >>> walk = lambda key, n: jr.normal(key, (n,)), lambda key, x: x + jr.normal(key)
        >>> run = smcx.bootstrap_filter(0, *walk, lambda y, x: -(y - x) ** 2, [0.1, 0.4], 500)
        >>> run.filtered_particles.shape, run.warnings
        ((2, 500), ())
    """


@summarized
class LiuWestPosterior(_LiuWestFields, _Estimate):
    """The fields of `ParticleFilterPosterior`, and `filtered_params` of shape (T, N, p).

    Examples:
        >>> import smcx
        >>> smcx.LiuWestPosterior._fields[-1]
        'filtered_params'
    """

    @classmethod
    def of(cls, joint: ParticleFilterPosterior) -> Self:
        """The result of a run whose particles hold a state and parameters."""
        state, params = joint.filtered_particles
        return cls(*joint._replace(filtered_particles=state), params)
