"""What `pmmh`, `smc2` and `temper` return, and how a result is saved."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import jax
import numpy as np

from sequince import Result, Samples
from sequince.arrays.types import HostArray
from sequince.results import Curves
from sequince.storage.files import PathLike, read_tree, write_tree
from smcx.display import summarized
from smcx.parameters import pytrees
from smcx.tracing.staging import PyTree

_TOLERABLE_VARIANCE = 4.0
"""Above this variance of the log likelihood, a pseudo-marginal chain starts to stick."""
STATIC = {"static": True}
"""The metadata of a field that JAX does not treat as an array."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Saved:
    """A result whose fields all go into its file."""

    kind: ClassVar[str]
    warnings: tuple[str, ...] = field(default=(), metadata=STATIC)
    """Each reason to doubt the result, as a sentence."""

    def save(self, path: PathLike) -> None:
        """Write one HDF5 file, which `sequince.load` opens without the model."""
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__ if name != "kind"}
        write_tree(path, self.kind, {name: pytrees.to_plain(part) for name, part in fields.items()})

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Open a file that `save` wrote."""
        fields = read_tree(path, cls.kind)
        return cls(**{name: pytrees.from_plain(part) for name, part in fields.items()})


def noise_warnings(variance: float, num_particles: int) -> list[str]:
    """A sentence, if this variance of the log likelihood is too high."""
    if variance <= _TOLERABLE_VARIANCE:
        return []
    return [
        f"The log likelihood has a variance of {variance:.3g} with {num_particles:,} particles, so "
        "the parameters may stick. Raise num_particles, or use a guided filter."
    ]


@summarized
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PMMHPosterior(Saved, Result):
    """The Markov chains of `pmmh`, without their warm-up. It is a `sequince.Result`.

    Examples:
        >>> import numpy as np, smcx
        >>> rho = np.array([[0.1, 0.3], [0.2, 0.4]])
        >>> chains = smcx.PMMHPosterior(
        ...     params={"rho": rho}, log_likelihoods=-rho, final_states=None, ess={"rho": 4.0},
        ...     acceptance_rates=np.ones(2), num_particles=128, loglik_variance=1.0, names=("rho",),
        ... )
        >>> chains.particles
        {'rho': array([0.1, 0.3, 0.2, 0.4])}
    """

    kind = "PMMH result"

    params: PyTree
    """Leaves of shape (num_chains, num_samples, ...)."""
    log_likelihoods: HostArray
    """The estimate that each sample was accepted with, shape (num_chains, num_samples)."""
    final_states: PyTree
    """For each sample, a draw of the state at the last emission."""
    ess: PyTree
    """Each parameter's effective sample size, over all the chains."""
    acceptance_rates: HostArray
    """One for each chain."""
    num_particles: int = field(metadata=STATIC)
    loglik_variance: float
    """The variance of one filter's log likelihood, at typical parameters."""
    names: tuple[str, ...] = field(metadata=STATIC)
    complete: bool = field(default=True, metadata=STATIC)
    """False if it was read from the checkpoint of a run that had not finished."""

    @property
    def particles(self) -> PyTree:
        """The chains end to end, for the weighted summaries."""
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), self.params)

    @property
    def log_weights(self) -> HostArray:
        """Equal weights for `particles`."""
        size = self.log_likelihoods.size
        return np.full(size, -math.log(size), self.log_likelihoods.dtype)

    def as_samples(self, *, partial: bool = False) -> Samples:
        """The chains, as the core's exports and plots read them."""
        values = pytrees.flatten(self.params, 2).swapaxes(0, 1)
        return Samples(values, self.names, statistics={"log_likelihood": self.log_likelihoods.T})

    def run_curves(self) -> Curves:
        """The figures for `sequince.plots.diagnostics`. A long wait marks a stuck chain."""
        values = pytrees.flatten(self.params, 2)
        steps = np.arange(values.shape[1])
        has_moved = np.diff(values, axis=1, prepend=values[:, :1]).any(axis=-1)
        panels = {
            "mean\nlog likelihood": self.log_likelihoods.mean(axis=0),
            "acceptance rate\nso far": has_moved.mean(axis=0).cumsum() / np.maximum(steps, 1),
            "longest wait\nfor a move": steps - np.maximum.accumulate(steps * has_moved, 1).min(0),
        }
        return Curves("recorded step", steps, panels)

    def table(self, *, partial: bool = False) -> str:
        """The mean, standard deviation, quantiles and ESS of each parameter, as text."""
        return self.as_samples().table(ESS=[f"{size:.0f}" for size in pytrees.flatten(self.ess)])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Weighted(Saved, Result):
    """Weighted `particles`, and an evidence."""

    log_weights: HostArray
    """Normalised, with one for each particle."""
    marginal_loglik: float
    """The log evidence."""
    marginal_loglik_variance: float
    """Its Monte Carlo variance, estimated from this run alone."""
    names: tuple[str, ...] = field(metadata=STATIC)

    @property
    def log_evidence(self) -> float:
        """`marginal_loglik`, under the name that every sampler uses."""
        return float(self.marginal_loglik)

    @property
    def log_evidence_error(self) -> float:
        """The standard error of `log_evidence`."""
        return math.sqrt(self.marginal_loglik_variance)

    def as_samples(self: Any, *, partial: bool = False) -> Samples:
        """The weighted particles, as the core's exports and plots read them."""
        figures = {name: getattr(self, name) for name in ("log_evidence", "log_evidence_error")}
        values = pytrees.flatten(self.particles, 1)
        return Samples(values, self.names, np.exp(self.log_weights), figures=figures)


@summarized
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SMC2Posterior(_Weighted):
    """The weighted parameters and the evidence that `smc2` finds. It is a `sequince.Result`.

    Examples:
        >>> import jax.random as jr, smcx
        >>> from jax.scipy.stats import norm
        >>> def model(mean):
        ...     return (
        ...         lambda key, count: jr.normal(key, (count,)),
        ...         lambda key, state: jr.normal(key),
        ...         lambda emission, state: norm.logpdf(emission[0], mean + state),
        ...     )
        >>> cloud = smcx.smc2(0, model, norm.logpdf, lambda key, n: jr.normal(key, (n,)), [1, 2, 2])
        >>> cloud.params.shape, cloud.log_evidence_increments.shape
        ((1000,), (3,))
    """

    kind = "SMC2 result"

    params: PyTree
    """Leaves of shape (num_samples, ...)."""
    log_evidence_increments: HostArray
    """The log likelihood of each emission, given the earlier ones."""
    final_states: PyTree
    """For each sample, a draw of the state at the last emission."""
    ess: HostArray
    """The parameters' least ESS at each time, before any resampling."""
    acceptance_rates: HostArray
    """One for each resampling."""
    num_particles: int = field(metadata=STATIC)
    loglik_variance: float
    """The variance of one filter's log likelihood, at typical parameters."""

    @property
    def particles(self) -> PyTree:
        """`params`, for the weighted summaries."""
        return self.params


@summarized
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TemperedPosterior(_Weighted):
    """The particles and the evidence that `temper` finds. It is a `sequince.Result`.

    Examples:
        >>> import jax.random as jr, smcx
        >>> draw = lambda key, count: jr.normal(key, (count, 2))
        >>> cloud = smcx.temper(0, draw, lambda x: -x @ x / 2, lambda x: -4 * x @ x, 2000)
        >>> cloud.names, cloud.particles.shape, float(cloud.temperatures[-1])
        (('x0', 'x1'), (2000, 2), 1.0)
    """

    kind = "tempering result"

    particles: HostArray
    """Shape (num_particles, d)."""
    temperatures: HostArray
    """The likelihood's exponent at each stage."""
    ess: HostArray
    """At each stage, after reweighting and before resampling."""
    acceptance_rates: HostArray
    """At each stage."""

    def run_curves(self) -> Curves:
        """Each stage's figures, for `sequince.plots.diagnostics`."""
        panels = {
            "temperature": self.temperatures,
            "effective\nsample size": self.ess,
            "acceptance rate": self.acceptance_rates,
        }
        return Curves("stage", range(1, len(self.ess) + 1), panels)
