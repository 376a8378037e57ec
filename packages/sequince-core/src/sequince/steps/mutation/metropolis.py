"""Metropolis-Hastings with a Gaussian random walk, or with the user's own proposal."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from sequince import random
from sequince.arrays import backend
from sequince.arrays.arguments import require_between, require_callable
from sequince.arrays.conversion import as_host_array
from sequince.arrays.types import Array, HostArray, Key
from sequince.errors import ArgumentError, ConfigurationError
from sequince.proposals.scaling import random_walk_scale
from sequince.statistics.covariance import cholesky, weighted_moments
from sequince.steps.base import HostStep
from sequince.steps.mutation.base import Reference
from sequince.steps.mutation.chains import Chains, Moved, Space
from sequince.steps.mutation.sweeps import SweepingMutation
from sequince.steps.proposal import GAUSSIAN_PROPOSAL, Proposal, propose


@dataclass(frozen=True, eq=False)
class MetropolisHastings(HostStep, SweepingMutation):
    """Accepts or rejects what a function of yours proposes. It needs the host.

    It also takes `num_steps`, `max_steps`, `correlation`, `transform` and `block`, as
    `sequince.steps.mutation.SweepingMutation` describes.

    Args:
        proposal: From `(x, context, key)` to `(y, log q(x|y) - log q(y|x), key)`, with shapes
            (n, d) and (n,). It sees the transformed coordinates of the block.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> from sequince import steps
        >>> prior = sq.Prior([stats.norm()])
        >>> target = sq.TemperedPosterior(prior, lambda x: -1.5 * x[:, 0] ** 2)
        >>> def walk(x, context, key):
        ...     noise, key = sq.random.normal(key, x.shape, like=x)
        ...     return x + noise, 0.0, key
        >>> mutation = steps.MetropolisHastings(walk)
        >>> tempering = [steps.AdaptiveTempering(target), steps.Resample()]
        >>> smc = sq.SequentialMonteCarlo([*tempering, mutation])
        >>> state = sq.ParticleState(prior.sample(4000, rng=0))
        >>> round(smc.run(state, rng=0).log_evidence(), 1)  # Z is 1/2.
        -0.7
    """

    proposal: Proposal

    def __post_init__(self) -> None:
        super().__post_init__()
        require_callable("proposal", self.proposal)

    def move(self, chains: Chains, space: Space, reference: Reference, key: Key) -> Moved:
        def sweep(chains: Chains, nothing: None, key: Key) -> tuple[Chains, None, Key]:
            proposed, log_hastings, key = propose(
                self.proposal, chains.position, space.context, key
            )
            chains, _, key = space.metropolis(chains, proposed, log_hastings, key)
            return chains, None, key

        chains, _, key = self.repeat(sweep, chains, None, key, reference)
        return chains, {}, key


@dataclass(frozen=True, eq=False)
class RandomWalk(SweepingMutation):
    """Metropolis steps from a normal distribution with covariance `scale`² × `covariance`.

    It also takes `num_steps`, `max_steps`, `correlation`, `transform` and `block`, as
    `sequince.steps.mutation.SweepingMutation` describes.

    Args:
        covariance: "particles" for that of the other half, "adapted" for what
            `AdaptGaussianProposal` has tuned, or a fixed variance, vector of variances or matrix.
        scale: By default 2.38/√d for "particles", and otherwise one.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> from sequince import steps
        >>> prior = sq.Prior([stats.norm()])
        >>> target = sq.TemperedPosterior(prior, lambda x: -1.5 * x[:, 0] ** 2)
        >>> mutation = steps.RandomWalk(num_steps=10)
        >>> tempering = [steps.AdaptiveTempering(target), steps.Resample()]
        >>> smc = sq.SequentialMonteCarlo([*tempering, mutation])
        >>> state = sq.ParticleState(prior.sample(4000, rng=0))
        >>> round(smc.run(state, rng=0).log_evidence(), 1)  # Z is 1/2.
        -0.7
    """

    covariance: Any = "particles"
    scale: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scale is not None:
            require_between("scale", self.scale, 0)
        if not isinstance(self.covariance, str):
            self.__dict__["covariance"] = _checked_covariance(self.covariance)
        elif self.covariance not in ("particles", "adapted"):
            raise ArgumentError(
                f'covariance must be "particles", "adapted" or numbers; got {self.covariance!r}.'
            )
        if self._uses("adapted") and not (self.transform is None and self.block is None):
            raise ArgumentError('covariance="adapted" takes neither a transform nor a block.')

    def _uses(self, source: str) -> bool:
        return isinstance(self.covariance, str) and self.covariance == source

    @property
    def fits_particles(self) -> bool:
        return self._uses("particles") or super().fits_particles

    def sweeps_per_test(self, ndim: int) -> int:
        # A test costs more than one of these sweeps, and about 2d of them are needed.
        return min(1 + ndim // 2, 8)

    def move(self, chains: Chains, space: Space, reference: Reference, key: Key) -> Moved:
        factor = self._factor(space, reference)

        def sweep(chains: Chains, nothing: None, key: Key) -> tuple[Chains, None, Key]:
            # XLA vectorises the draws only if their last axis is long.
            noise, key = random.walk_noise(key, chains.position.shape[::-1], factor)
            steps = noise.T @ factor.T
            chains, _, key = space.metropolis(chains, chains.position + steps, 0.0, key)
            return chains, None, key

        chains, _, key = self.repeat(sweep, chains, None, key, reference)
        if not self._uses("adapted"):
            return chains, {}, key
        rate = chains.acceptance / backend.namespace(factor).astype(chains.sweeps, factor.dtype)
        tuning = space.context.metadata[GAUSSIAN_PROPOSAL] | {"acceptance_rate": rate}
        return chains, {GAUSSIAN_PROPOSAL: tuning}, key

    def _factor(self, space: Space, reference: Reference) -> Array:
        ndim = reference.position.shape[1]
        if self._uses("particles"):
            _, covariance = weighted_moments(reference.position, reference.weights)
            return (self.scale or random_walk_scale(ndim)) * cholesky(covariance)
        if self._uses("adapted"):
            if (tuning := space.context.metadata.get(GAUSSIAN_PROPOSAL)) is None:
                raise ConfigurationError(
                    'covariance="adapted" needs an AdaptGaussianProposal step.'
                )
            return (self.scale or 1.0) * tuning["scale"] * tuning["factor"]
        if self.covariance.shape[:1] not in ((), (ndim,)):
            raise ArgumentError(
                f"covariance has shape {self.covariance.shape}, and {ndim} coordinates are moved."
            )
        matrix = self.covariance if self.covariance.ndim == 2 else self.covariance * np.eye(ndim)
        return backend.asarray((self.scale or 1.0) * np.linalg.cholesky(matrix), reference.position)


def _checked_covariance(values: object) -> HostArray:
    covariance = as_host_array(values, "covariance")
    square = covariance if covariance.ndim > 1 else np.diag(np.atleast_1d(covariance))
    with contextlib.suppress(np.linalg.LinAlgError):
        is_definite = square.ndim == 2 and np.isfinite(np.linalg.cholesky(square)).all()
        if is_definite and np.allclose(square, square.T, atol=0):
            return covariance
    raise ArgumentError(
        f"covariance must be symmetric and positive definite; got {covariance.tolist()}."
    )
