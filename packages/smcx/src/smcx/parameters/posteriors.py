"""What `pmmh` and `smc2` return."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sequince import Samples
from sequince.plots import Curves
from sequince.results import Result
from smcx.data import Array
from smcx.display import summarized
from smcx.parameters import exporting
from smcx.tracing.staging import PyTree


class _PMMHFields(NamedTuple):
    params: PyTree
    """Leaves of shape (num_chains, num_samples, ...)."""
    log_likelihoods: Array
    """The estimate that each sample was accepted with."""
    final_states: PyTree
    """For each sample, a draw of the state at the last emission."""
    ess: PyTree
    """Each parameter's effective sample size, over all the chains."""
    acceptance_rates: Array
    num_particles: int
    loglik_variance: float
    """The variance of one filter's log likelihood, at typical parameters."""


@summarized
class PMMHPosterior(_PMMHFields, Result):
    """Markov chains over the parameters. Warm-up is not among them."""

    @property
    def particles(self) -> PyTree:
        """The chains end to end, for the weighted summaries."""
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), self.params)

    @property
    def log_weights(self) -> Array:
        size = self.log_likelihoods.size
        return jnp.full(size, -math.log(size), self.log_likelihoods.dtype)

    def as_samples(self, *, partial: bool = False) -> Samples:
        """The chains, as the core's exports and plots read them."""
        values, names = exporting.columns(self.params, 2)
        statistics = {"log_likelihood": np.asarray(self.log_likelihoods).T}
        return Samples(values.swapaxes(0, 1), names, statistics=statistics)

    def run_curves(self) -> Curves:
        """The figures for `sequince.plots.diagnostics`. A long wait marks a stuck chain."""
        heights = np.asarray(self.log_likelihoods)
        steps, values = np.arange(heights.shape[1]), exporting.columns(self.params, 2)[0]
        has_moved = np.diff(values, axis=1, prepend=values[:, :1]).any(axis=-1)
        panels = {
            "mean\nlog likelihood": heights.mean(axis=0),
            "acceptance rate\nso far": has_moved.mean(axis=0).cumsum() / np.maximum(steps, 1),
            "longest wait\nfor a move": steps - np.maximum.accumulate(steps * has_moved, 1).min(0),
        }
        return Curves("recorded step", steps, panels)

    def table(self) -> str:
        """The mean, standard deviation, quantiles and ESS of each parameter, as text."""
        return self.as_samples().table(ESS=[f"{n:.0f}" for n in exporting.columns(self.ess, 0)[0]])


class _SMC2Fields(NamedTuple):
    params: PyTree
    """Leaves of shape (num_samples, ...)."""
    log_weights: Array
    marginal_loglik: Array
    """The log evidence, with states and parameters both integrated out."""
    marginal_loglik_variance: Array
    """Its Monte Carlo variance, estimated from this run alone."""
    log_evidence_increments: Array
    final_states: PyTree
    """For each sample, a draw of the state at the last emission."""
    ess: Array
    """The parameters' least ESS at each time, before any resampling."""
    acceptance_rates: Array
    """One for each resampling."""
    num_particles: int
    loglik_variance: float
    """The variance of one filter's log likelihood, at typical parameters."""


@summarized
class SMC2Posterior(_SMC2Fields, exporting.WeightedParameters):
    """Weighted parameters given all the emissions, and the evidence."""

    @property
    def particles(self) -> PyTree:
        """`params`, for the weighted summaries."""
        return self.params
