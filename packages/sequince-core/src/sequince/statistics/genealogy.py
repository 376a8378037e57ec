"""The variance of the log normalising constant, from one run.

To first order, the error of a reweighting is a sum of one term for each particle: its normalised
weight minus 1/n. Terms of unrelated particles are uncorrelated, so the variance is the sum of the
squared totals of each family, in the manner of Chan and Lai (2013). A mutation that mixes badly
leaves relatives alike, and the estimate grows to match.

Families die out under resampling. When few remain, each particle founds a new one.
"""

from sequince.arrays import backend
from sequince.arrays.backend import Array
from sequince.smc.state import ParticleState

_FEWEST_FAMILIES = 0.025
"""The effective number of families, as a fraction of the particles, at which they restart."""


def settle(state: ParticleState, weights: Array) -> tuple[ParticleState, Array]:
    """Book the reweighting since the last resampling, and return the variance that it added.

    `weights` are the state's normalised weights. The returned state is ready to be resampled.
    """
    xp = backend.namespace(weights)
    size = state.num_particles
    errors = weights - 1 / size
    totals = backend.sum_by_label(state.families, errors, size)
    own_total = xp.take(totals, state.families)
    variance = errors @ (own_total + 2 * state.family_errors)
    return state.replace(family_errors=state.family_errors + own_total), variance


def renew(state: ParticleState, *, always: bool = False) -> ParticleState:
    """Restart the families of a freshly resampled state if few remain."""
    xp = backend.namespace(state.particles)
    size = state.num_particles
    restart = backend.flag(always, state.particles)
    if not always:
        shares = backend.sum_by_label(state.families, xp.exp(state.log_weights), size)
        restart = (shares @ shares) * (_FEWEST_FAMILIES * size) > 1
    return state.replace(
        families=xp.where(restart, backend.arange(size, state.particles), state.families),
        family_errors=xp.where(restart, 0.0, state.family_errors),
    )
