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

    The sampler's term is the normalised log density q(y|x). The weight is multiplied by
    γ(x, y) / (γ(x) q(y|x)), where γ is the target, so the normalising constant becomes that of the
    larger model. The target's functions must therefore accept particles of each width, and
    γ(x, y) must be zero wherever γ(x) is.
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
