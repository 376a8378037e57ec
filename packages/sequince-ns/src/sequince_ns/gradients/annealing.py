"""Annealed importance sampling (Neal, 2001) from a reference to the posterior.

Each temperature makes one Hamiltonian step, and keeps most of the momentum (Sohl-Dickstein and
Culpepper, 2012). The step follows the reference's own motion exactly and treats only the rest of
the posterior as a force (Shahbaba and others, 2014), so it can be long in any number of dimensions.
"""

import math
from typing import NamedTuple

import numpy as np

from sequince import weights
from sequince.arrays.types import HostArray
from sequince.proposals.mean_field import LogPosterior
from sequince_ns.gradients.references import Reference

_WANTED_VARIANCE = 0.12
"""Of short draws' log weights. Along a scale parameter the weights have a heavy tail, unless the
chains have time to spread. So a few long draws do better than many short ones."""
_FEWEST_STEPS = 12
_WANTED_ACCEPTANCE = 0.85
_FRICTION = 0.5
_BLOCK = 512


class Schedule(NamedTuple):
    """It is fixed before a round's draws are made, which keeps their mean weight unbiased."""

    temperatures: HostArray
    """From 0 at the reference to 1 at the posterior. A draw costs a call for each but the last."""
    step_size: float


class Annealed(NamedTuple):
    points: HostArray
    log_posteriors: HostArray
    log_weights: HostArray
    spreads: HostArray
    """At each temperature, the standard deviation of the log of posterior over reference."""
    acceptance: float


def first_schedule() -> Schedule:
    return Schedule(np.linspace(0, 1, _FEWEST_STEPS + 1), 0.5)


def anneal(
    log_posterior: LogPosterior,
    reference: Reference,
    schedule: Schedule,
    size: int,
    rng: np.random.Generator,
) -> Annealed:
    sizes = np.diff(np.linspace(0, size, -(-size // _BLOCK) + 1).astype(int))
    blocks = [_anneal_block(log_posterior, reference, schedule, count, rng) for count in sizes]
    *columns, spreads, acceptances = zip(*blocks, strict=True)
    points, values, log_weights = map(np.concatenate, columns)
    return Annealed(points, values, log_weights, np.mean(spreads, axis=0), np.mean(acceptances))


@np.errstate(invalid="ignore", over="ignore")
def _anneal_block(
    log_posterior: LogPosterior,
    reference: Reference,
    schedule: Schedule,
    size: int,
    rng: np.random.Generator,
) -> Annealed:
    log_posterior = reference.of_straight(log_posterior)

    def excess(whitened: HostArray) -> tuple[HostArray, HostArray]:
        """The log of posterior over reference, and its gradient."""
        values, slopes = log_posterior(reference.mean + whitened @ reference.factor.T)
        return values - reference.log_density_of(whitened), slopes @ reference.factor + whitened

    def energy(position: HostArray, momentum: HostArray) -> HostArray:
        return (np.vecdot(position, position) + np.vecdot(momentum, momentum)) / 2

    position, momentum = rng.standard_normal((2, size, len(reference.mean)))
    heights, forces = excess(position)
    log_weights, spreads, acceptances = np.zeros(size), [], [_WANTED_ACCEPTANCE]
    kept = math.exp(-_FRICTION * schedule.step_size)
    for before, power in zip(schedule.temperatures, schedule.temperatures[1:], strict=False):
        log_weights += (power - before) * heights
        finite = heights[heights > -math.inf]
        spreads.append(np.ptp(np.quantile(finite, [0.02, 0.98])) / 4.1 if len(finite) else 0.0)
        if power == 1:
            break
        # Some steps are much shorter, so that no chain sticks where the posterior is stiff.
        angles = schedule.step_size * np.minimum(1.5 * rng.random((size, 1)) + 0.2, 1.0)
        cosines, sines, kicks = np.cos(angles), np.sin(angles), power * angles / 2
        kicked = momentum + kicks * forces
        moved, turned = cosines * position + sines * kicked, cosines * kicked - sines * position
        new_heights, new_forces = excess(moved)
        turned += kicks * new_forces
        gains = power * (new_heights - heights) + energy(position, momentum) - energy(moved, turned)
        is_stuck = ~(-rng.standard_exponential(size) < gains)
        acceptances.append(1 - is_stuck.mean())
        moved[is_stuck], turned[is_stuck] = position[is_stuck], -momentum[is_stuck]
        new_heights[is_stuck], new_forces[is_stuck] = heights[is_stuck], forces[is_stuck]
        position, heights, forces = moved, new_heights, new_forces
        momentum = kept * turned + math.sqrt(1 - kept**2) * rng.standard_normal(position.shape)
    points, log_volumes = reference.bent(reference.mean + position @ reference.factor.T)
    values = heights + reference.log_density_of(position) - log_volumes
    acceptance = float(np.mean(acceptances[len(acceptances) // 2 :]))
    return Annealed(points, values, log_weights, np.array(spreads), acceptance)


def shortfall(schedule: Schedule, annealed: Annealed) -> float:
    """How many times its steps the schedule needs. Only high weights matter to the evidence."""
    finite = annealed.log_weights[annealed.log_weights > -math.inf]
    if len(finite) < 2:
        return math.inf
    upper = 2 * np.mean(np.maximum(finite - np.median(finite), 0) ** 2)
    variance = max(upper, math.log(len(finite) / weights.ess(finite)))
    # Long draws have had time to spread, so the variance allowed grows as the root of their steps.
    allowed = _WANTED_VARIANCE * math.sqrt(len(schedule.temperatures) / (2 * _FEWEST_STEPS))
    return float(variance / allowed) ** (2 / 3)


def improved(schedule: Schedule, annealed: Annealed, most_steps: int) -> Schedule:
    """With temperatures that are equally far apart in thermodynamic length, and enough of them."""
    count = (len(schedule.temperatures) - 1) * np.clip(shortfall(schedule, annealed), 0.5, 4)
    spreads = annealed.spreads + 0.2 * np.median(annealed.spreads) + 1e-9
    lengths = np.append(0, np.cumsum(spreads * np.diff(schedule.temperatures)))
    count = min(max(math.ceil(count), _FEWEST_STEPS), most_steps)
    # The spreading comes last, and is slower than the lengths show.
    marks = lengths[-1] * (1 - np.linspace(1, 0, count + 1) ** 1.5)
    # The rejections grow about as the square or the cube of the step.
    growth = ((1 - _WANTED_ACCEPTANCE) / (1.001 - annealed.acceptance)) ** 0.4
    step_size = min(schedule.step_size * np.clip(growth, 0.4, 2), math.pi / 2)
    return Schedule(np.interp(marks, lengths, schedule.temperatures), float(step_size))
