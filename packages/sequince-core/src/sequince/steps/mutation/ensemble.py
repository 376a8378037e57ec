"""An ensemble move as a mutation."""

from dataclasses import dataclass

import numpy as np

from sequince import random
from sequince.arrays import backend
from sequince.arrays.types import Key
from sequince.errors import ArgumentError
from sequince.proposals.moves import EnsembleMove, checked_proposals
from sequince.statistics import resamplers
from sequince.steps.base import HostStep
from sequince.steps.mutation.base import Reference
from sequince.steps.mutation.chains import Chains, Moved, Space
from sequince.steps.mutation.sweeps import SweepingMutation


@dataclass(frozen=True, eq=False)
class EnsembleMutation(HostStep, SweepingMutation):
    """Accepts or rejects what an ensemble move builds from the other half of the particles.

    An ensemble sampler would deal the groups at random, and so fit a particle to its own copies.
    It also takes `num_steps`, `max_steps`, `correlation`, `transform` and `block`, as
    `sequince.steps.mutation.SweepingMutation` describes.

    Args:
        proposal: An `EnsembleMove`, such as `ensemble.DEMove()`.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> from sequince import steps
        >>> prior = sq.Prior([stats.norm()])
        >>> target = sq.TemperedPosterior(prior, lambda x: -1.5 * x[:, 0] ** 2)
        >>> class Difference:
        ...     def propose(self, rng, walkers, others):
        ...         first, second = rng.choice(others, (2, len(walkers)))
        ...         return walkers + first - second, 0.0
        >>> mutation = steps.EnsembleMutation(Difference())
        >>> tempering = [steps.AdaptiveTempering(target), steps.Resample()]
        >>> smc = sq.SequentialMonteCarlo([*tempering, mutation])
        >>> state = sq.ParticleState(prior.sample(4000, rng=0))
        >>> round(smc.run(state, rng=0).log_evidence(), 1)  # Z is 1/2.
        -0.7
    """

    proposal: EnsembleMove

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.proposal, type) or not isinstance(self.proposal, EnsembleMove):
            raise ArgumentError(
                "Expected an object with propose(rng, walkers, others), such as ensemble.DEMove(); "
                f"got {self.proposal!r}."
            )

    @property
    def fits_particles(self) -> bool:
        return True

    def move(self, chains: Chains, space: Space, reference: Reference, key: Key) -> Moved:
        like = chains.position
        seed, key = random.host_seed(key, like)
        rng, shares = np.random.default_rng(seed), backend.to_numpy(reference.weights)
        # A move takes no weights, so they are resampled away.
        rows = rng.permutation(resamplers.systematic(rng, shares, len(shares))[0])
        others = backend.to_numpy(reference.position)[rows]

        def sweep(chains: Chains, nothing: None, key: Key) -> tuple[Chains, None, Key]:
            walkers = backend.to_numpy(chains.position)
            proposed, terms = checked_proposals(self.proposal, rng, walkers.copy(), others.copy())
            usable = np.isfinite(terms) & np.isfinite(proposed).all(axis=1)
            chains, _, key = space.metropolis(
                chains,
                backend.asarray(np.where(usable[:, None], proposed, walkers), like),
                backend.asarray(np.where(usable, terms, -np.inf), like),
                key,
            )
            return chains, None, key

        chains, _, key = self.repeat(sweep, chains, None, key, reference)
        return chains, {}, key
