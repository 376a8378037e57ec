"""Whether a particle filter's run can be trusted."""

from typing import NamedTuple

import numpy as np

from smcx.data import Array
from smcx.particle.posterior import FEWEST_EFFECTIVE, LiuWestPosterior, ParticleFilterPosterior
from smcx.particle.smoothing import require_run, trace_back


class ParticleDiagnosis(NamedTuple):
    """A run's weak points. It prints as a few lines.

    Examples:
        >>> import jax.random as jr, smcx
        >>> initial = lambda key, count: jr.normal(key, (count,))
        >>> move = lambda key, state: state + jr.normal(key)
        >>> log_near = lambda value, centre: -0.5 * (value - centre) ** 2
        >>> run = smcx.bootstrap_filter(0, initial, move, log_near, [0.1, 0.4], 500)
        >>> smcx.diagnose(run).warnings
        []
    """

    num_particles: int
    marginal_loglik: float
    marginal_loglik_error: float | None
    """The Monte Carlo standard error, which a custom algorithm lacks."""
    median_ess: float
    min_ess: float
    min_ess_step: int
    collapse_step: int
    num_ancestors: Array
    """For each time, how many particles have descendants at the end. It needs history."""
    warnings: list[str]
    """What is wrong with the filter's estimates, and what to do about it."""

    def __repr__(self) -> str:
        error = self.marginal_loglik_error
        lines = [
            f"log likelihood  {self.marginal_loglik:.2f}" + (f" ± {error:.2g}" if error else ""),
            f"ESS             median {self.median_ess:,.0f} of {self.num_particles:,}; "
            f"least {self.min_ess:,.1f}, at step {self.min_ess_step}",
        ]
        if self.num_ancestors is not None:
            lines.append(f"ancestors       {self.num_ancestors[0]:,} at step 0")
            if few := np.count_nonzero(self.num_ancestors < FEWEST_EFFECTIVE):
                lines[-1] += (
                    f"; under {FEWEST_EFFECTIVE} up to step {few - 1}, so smooth with "
                    "backward_smoother"
                )
        return "\n".join([*lines, *(f"Warning: {text}" for text in self.warnings)])


def diagnose(posterior: ParticleFilterPosterior | LiuWestPosterior) -> ParticleDiagnosis:
    """Summarise a run's noise, ESS, collapse and path degeneracy. Call it outside `jit`.

    Args:
        posterior: One run of a particle filter.

    Returns:
        A diagnosis, which prints as a few lines.

    Examples:
        >>> import jax.random as jr, smcx
        >>> initial = lambda key, count: jr.normal(key, (count,))
        >>> move = lambda key, state: state + jr.normal(key)
        >>> log_near = lambda value, centre: -0.5 * (value - centre) ** 2
        >>> run = smcx.bootstrap_filter(0, initial, move, log_near, [0.1, 0.4], 500)
        >>> smcx.diagnose(run)
        log likelihood ...
        ESS ... of 500; ...
    """
    require_run(posterior, with_history=False)
    ess, variance = np.asarray(posterior.ess), posterior.marginal_loglik_variance
    num_ancestors = None
    if len(posterior.ancestors) == len(ess):
        paths = np.asarray(trace_back(posterior.ancestors))
        num_ancestors = np.array([np.count_nonzero(np.bincount(row)) for row in paths])
    return ParticleDiagnosis(
        num_particles=posterior.ancestors.shape[1],
        marginal_loglik=float(posterior.marginal_loglik),
        marginal_loglik_error=None if variance is None else float(variance) ** 0.5,
        median_ess=float(np.median(ess)),
        min_ess=float(ess.min()),
        min_ess_step=int(ess.argmin()),
        collapse_step=int(posterior.collapse_step),
        num_ancestors=num_ancestors,
        warnings=list(posterior.warnings),
    )
