"""Steps that move particles by importance sampling, and that tune a Gaussian proposal.

To start from something other than the prior, give `TemperedPosterior` a `log_proposal`.
"""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Protocol

from sequince.arrays import backend
from sequince.arrays.arguments import require_between, require_callable
from sequince.arrays.types import Array, Key
from sequince.errors import ArgumentError
from sequince.model.densities import as_log_values, as_real_array
from sequince.proposals.scaling import random_walk_scale
from sequince.smc import Metadata, ParticleState, StepContext, Target, current_target
from sequince.statistics.covariance import cholesky, weighted_moments
from sequince.steps.base import SMCStep, StepResult, record

GAUSSIAN_PROPOSAL = "gaussian_proposal"
"""The metadata entry that `AdaptGaussianProposal` shares with `RandomWalk`."""


class Proposal(Protocol):
    """Draws new values for each particle, using `sequince.random`.

    It returns `(values, log_terms, key)`, with shapes (n, k) and (n,). The step that takes the
    proposal says what the terms are.
    """

    def __call__(
        self, particles: Array, context: StepContext, key: Key, /
    ) -> tuple[Array, Array, Key]: ...


def propose(
    proposal: Proposal, particles: Array, context: StepContext, key: Key, *, same_width: bool = True
) -> tuple[Array, Array, Key]:
    """Call a user's proposal and check what it returns. A scalar term serves every particle."""
    returned = proposal(backend.private_copy(particles), context, key)
    if not (isinstance(returned, tuple) and len(returned) == 3):
        raise ArgumentError(
            f"A proposal must return (values, log_terms, key); got {returned!r:.200}."
        )
    xp = backend.namespace(particles)
    size, ndim = particles.shape
    values, log_terms = (as_real_array(part, particles, "The proposal") for part in returned[:2])
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim != 2 or values.shape[0] != size or (same_width and values.shape[1] != ndim):
        raise ArgumentError(
            f"The proposal returned values of shape {tuple(values.shape)}; "
            f"expected ({size}, {ndim if same_width else 'k'})."
        )
    if not backend.is_traced(values) and not xp.all(xp.isfinite(values)):
        raise ArgumentError("The proposal returned values that are not finite.")
    log_terms = xp.broadcast_to(log_terms, (size,)) if log_terms.ndim == 0 else log_terms
    return values, as_log_values(log_terms, particles, "The proposal"), returned[2]


def relocate(
    state: ParticleState, context: StepContext, particles: Array, step: SMCStep
) -> tuple[ParticleState, StepContext]:
    """Move to `particles`, and multiply each weight by the target's density ratio, new over old."""
    target = current_target(context, step)
    state, context = target.cached(state, context)
    before = target.log_density(state.points, context)
    state, context = target.cached(state.replace(particles=particles), context)
    # A particle of zero density has no weight already, and -inf minus -inf would be NaN.
    before = backend.namespace(before).where(before > -math.inf, before, math.inf)
    return state.reweighted(target.log_density(state.points, context) - before), context


@dataclass(frozen=True, eq=False)
class Propagate(SMCStep):
    """Moves each particle from x to y, and reweights it.

    Args:
        kernel: A Markov kernel K, from `(particles, context, key)` to `(y, log_terms, key)`, with
            shapes (n, d) and (n,). The terms are added to the log weights. In a particle filter
            they are log(transition × observation / proposal).
        through_target: Whether the weight also takes the ratio of the target at y and x. The term
            is then log L(x|y) - log K(y|x), for a backward kernel L (Del Moral, Doucet and Jasra,
            2006).

    Examples:
        >>> import sequince as sq
        >>> def walk(x, context, key):
        ...     noise, key = sq.random.normal(key, x.shape, like=x)
        ...     return x + noise, -0.5 * (context.observation - (x + noise)[:, 0]) ** 2, key
        >>> smc = sq.SequentialMonteCarlo([sq.steps.Propagate(walk)])
        >>> result = smc.run(sq.ParticleState([0.0] * 4000), rng=0, observations=[2.0])
        >>> round(float(result["x0"].mean()), 1)
        1.0
    """

    kernel: Proposal
    _: KW_ONLY
    through_target: bool = False

    def __post_init__(self) -> None:
        require_callable("kernel", self.kernel)

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        particles, log_terms, key = propose(self.kernel, state.particles, context, key)
        if self.through_target:
            state, context = relocate(state, context, particles, self)
        else:
            state = state.replace(particles=particles)
            if isinstance(context.target, Target):
                state, context = context.target.cached(state, context)
        return state.reweighted(log_terms), context, key, None


@dataclass(frozen=True, eq=False)
class AdaptGaussianProposal(SMCStep):
    """Tunes the proposal of `RandomWalk(covariance="adapted")` between iterations.

    The covariance is that of the weighted particles. The scale starts at 2.38/√d, and then moves
    so that the acceptance rate approaches `target_acceptance`.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> from sequince import steps
        >>> prior = sq.Prior([stats.norm()])
        >>> target = sq.TemperedPosterior(prior, lambda x: -1.5 * x[:, 0] ** 2)
        >>> mutation = steps.Group([steps.AdaptGaussianProposal(), steps.RandomWalk("adapted")])
        >>> tempering = [steps.AdaptiveTempering(target), steps.Resample()]
        >>> smc = sq.SequentialMonteCarlo([*tempering, mutation])
        >>> state = sq.ParticleState(prior.sample(4000, rng=0))
        >>> round(smc.run(state, rng=0).log_evidence(), 1)  # Z is 1/2.
        -0.7
    """

    target_acceptance: float = 0.25

    def __post_init__(self) -> None:
        require_between("target_acceptance", self.target_acceptance, 0, 1)

    def initialize_functional_metadata(self, state: ParticleState, metadata: Metadata) -> Metadata:
        fresh = {
            "scale": backend.asarray(random_walk_scale(state.ndim), state.particles),
            "factor": _covariance_factor(state),
            "acceptance_rate": backend.asarray(self.target_acceptance, state.particles),
        }
        return {GAUSSIAN_PROPOSAL: fresh} | metadata

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        before = context.metadata[GAUSSIAN_PROPOSAL]
        surplus = before["acceptance_rate"] - self.target_acceptance
        scale = before["scale"] * backend.namespace(surplus).exp(2 * surplus)
        after = {
            "scale": scale,
            "factor": _covariance_factor(state),
            # Until the walk reports a new rate, the scale stays as it is.
            "acceptance_rate": backend.asarray(self.target_acceptance, scale),
        }
        context = context.with_metadata(**{GAUSSIAN_PROPOSAL: after})
        return state, context, key, record(state, proposal_scale=scale)


def _covariance_factor(state: ParticleState) -> Array:
    return cholesky(weighted_moments(state.particles, state.weights)[1])
