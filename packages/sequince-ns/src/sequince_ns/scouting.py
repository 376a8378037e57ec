"""Following up the modes that exploration touched and then lost.

A mode with a small share of the volume has few particles, and they can all be discarded before its
peak shows. The best of them is then an outpost, far from every better particle, or a bump, too high
for where it lies. From such a lead a normal distribution climbs by tempered importance sampling,
until it either rejoins the known particles or settles on a peak, which it then samples.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sequince import weights
from sequince.arrays.backend import Array, Key
from sequince.model.priors import log_standard_normal
from sequince.model.transforms import Transform
from sequince.smc.context import StepContext
from sequince.smc.state import ParticleState
from sequince.statistics.covariance import cholesky
from sequince.steps.base import StepResult
from sequince_ns.ground import Ground
from sequince_ns.nested.shells import Shells
from sequince_ns.stages import PosteriorStep

_MOST_GENERATIONS = 150
_KEPT_ESS = 0.3
_NEGLIGIBLE = -8.0
"""The log of a share of the evidence."""
_BUMP_LEEWAY = 0.5
"""A bump may start among known particles, so it has rejoined them only at this part of its gap."""


class Mode(NamedTuple):
    """Weighted samples of one part of the posterior, and the evidence in it."""

    particles: Array
    shares: Array
    log_likelihoods: Array
    log_mass: float


@dataclass(frozen=True, eq=False)
class Scout(PosteriorStep):
    """Finds the leads, then follows one at each call, until outposts have wasted `max_calls`."""

    transform: Transform
    max_calls: int
    shells: Shells = field(compare=False)

    @cached_property
    def _known(self) -> tuple[Array, Array]:
        """The shells' particles and their log likelihoods, from worst to best."""
        particles, _, log_likelihoods = self.shells.posterior()
        order = np.argsort(log_likelihoods, kind="stable")
        return particles[order], log_likelihoods[order]

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        bijection = self.transform.fit(state.particles, state.weights)
        ground = Ground(*self._known, bijection, self.target, context)
        if (book := context.metadata.get("scouting")) is None:
            bumps = ground.bumps()
            leads = [*bumps, *ground.outposts(self.max_calls // 8)]
            book = {"leads": leads, "num_bumps": len(bumps), "wasted": ground.calls, "modes": []}
        else:
            row, *leads = book["leads"]
            is_bump = context.step_index <= book.get("num_bumps", 0)
            peaks = [mode.particles for mode in modes_found(context)]
            mode = _climb(ground, row, peaks, key, is_bump=is_bump)
            book = book | {"leads": leads}
            if mode and mode.log_mass > self.shells.log_evidence + _NEGLIGIBLE:
                book["modes"] = [*book["modes"], tuple(mode)]
            elif not is_bump:
                book["wasted"] += ground.calls
        context = context.with_metadata(scouting=book).count_calls(ground.calls)
        return state, context.request_stop(not leads or book["wasted"] >= self.max_calls), key, None


def modes_found(context: StepContext) -> list[Mode]:
    return [Mode(*mode) for mode in context.metadata["scouting"]["modes"]]


def _climb(ground: Ground, row: int, peaks: list[Array], key: Key, *, is_bump: bool) -> Mode | None:
    """The peak above a known particle, unless the way up rejoins known ground or `peaks`."""
    (mean,) = ground.known(row, 1)
    first_gap, _, factor = ground.bearing(mean, ground.heights[row], peaks)
    if first_gap <= (0 if is_bump else 1):
        return None
    rejoining_gap = first_gap * (_BUMP_LEEWAY if is_bump else 1)
    ndim = len(mean)
    factor, size, num_settled = factor / (6 * math.sqrt(ndim)), 20 + 6 * ndim, 0
    is_on_hill = False
    for _ in range(_MOST_GENERATIONS):
        noise = key.standard_normal((size, ndim))
        positions = mean + noise @ factor.T
        points, log_posterior = ground.evaluate(positions)
        log_weights = log_posterior - log_standard_normal(noise) + np.log(np.diag(factor)).sum()
        kept = log_weights > -math.inf
        # The hill may be far narrower than the gap. The first steps shrink until they fit on it.
        is_on_hill = is_on_hill or np.mean(points.log_likelihood >= ground.heights[row]) > 0.1
        if not is_on_hill or np.count_nonzero(kept) <= ndim:
            factor = factor / 3
            continue
        power = weights.temperature_increment(
            np.zeros(size), log_weights, np.float64(1), _KEPT_ESS, conditional=False
        )
        shares = weights.normalize(power * log_weights)
        best = np.argmax(points.log_likelihood)
        # Measured from the old mean, the spread grows along a slope and does not collapse.
        spread = 0.5 * (np.eye(ndim) + (noise.T * shares) @ noise)
        num_settled += power > 0.7 and np.trace(spread) < ndim + 0.3
        gap, is_cut_off, _ = ground.bearing(positions[best], points.log_likelihood[best], peaks)
        # On another hill, known ground recedes as it rises.
        if not is_cut_off and (gap < rejoining_gap or num_settled == 3):
            return None
        if num_settled == 3:
            log_mass = float(weights.logsumexp(log_weights)) - math.log(size)
            return Mode(points.particles[kept], shares[kept], points.log_likelihood[kept], log_mass)
        mean, factor = shares @ positions, factor @ cholesky(spread)
    return None
