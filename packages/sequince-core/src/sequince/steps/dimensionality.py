"""Growing the particles, one group of coordinates at a time."""

from dataclasses import dataclass

from sequince.arrays import backend
from sequince.arrays.arguments import require_callable
from sequince.arrays.types import Key
from sequince.errors import DensityError
from sequince.smc import ParticleState, StepContext
from sequince.steps.base import HostStep, StepResult, record
from sequince.steps.proposal import Proposal, propose, relocate


@dataclass(frozen=True, eq=False)
class AppendCoordinates(HostStep):
    """Extends each particle x with new coordinates y, drawn by `sampler`.

    The weight is multiplied by γ(x, y) / (γ(x) q(y|x)), where γ is the target, so the normalising
    constant becomes that of the larger model. The target's functions must therefore accept
    particles of each width, and γ(x, y) must be zero wherever γ(x) is.

    Args:
        sampler: From `(particles, context, key)` to `(y, log q(y|x), key)`, with shapes (n, k) and
            (n,). q must be normalised.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> from sequince import steps
        >>> def normal(x):
        ...     return stats.norm.logpdf(x).sum(axis=1)
        >>> def sampler(x, context, key):
        ...     y, key = sq.random.normal(key, (len(x), 1), like=x)
        ...     return y, normal(y), key
        >>> target = steps.UseTarget(sq.Posterior(normal, normal))
        >>> smc = sq.SequentialMonteCarlo([target, steps.AppendCoordinates(sampler)])
        >>> smc.run(sq.ParticleState([0.0, 1.0]), rng=0, num_steps=2).history("ndim")
        [2, 3]
    """

    sampler: Proposal

    def __post_init__(self) -> None:
        require_callable("sampler", self.sampler)

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        xp = backend.namespace(state.particles)
        values, log_density, key = propose(
            self.sampler, state.particles, context, key, same_width=False
        )
        if not xp.all(xp.isfinite(log_density)):
            raise DensityError("The sampler gave zero density to one of its own draws.")
        state, context = relocate(
            state, context, xp.concat([state.particles, values], axis=1), self
        )
        return state.reweighted(-log_density), context, key, record(state, ndim=state.ndim)
