"""A sweep of every rung at once, as portable kernels: propose, accept, measure and swap.

Arrays have axes (rung, walker, ...), or (item, ...) with an item for each walker of each rung.
Positions are in coordinates where the prior is a standard normal, and a walker's blob begins with
its log likelihood. `clock[0]` is the number of the sweep.

Only every second walker may take a DE step, with companions from the rest, whose own moves need no
companion. So one half is in effect updated before the other, and yet a sweep is a single batch.
"""

from typing import Any

import numpy as np

from ensemble.arrays import Array
from ensemble.engine.kernels.proposals import crank_nicolson, differential
from ensemble.engine.kernels.sweep import BLOCKS_PER_SWEEP, GROUP_PURPOSE, WALKER_PURPOSE, lane_of
from sequince.kernels.random import below, gamma, normal_pair, random_words, uniform
from sequince.proposals.scaling import OPTIMAL_SCALE

FREEDOM = 10.0
"""The degrees of freedom of each component of a rung's mixture."""
_LEAST_STEP = 0.3
# Where a walker is on its round trip.
UNSEEN, COOLING, WARMING = range(3)
# Rows of a sweep's measures.
REJECTION, FORWARD, BACKWARD, JUMPED, NUM_MEASURES = range(5)


def propose(
    item: int,
    clock: Array,
    stream: Array,
    positions: Array,
    jump_shares: Array,
    weights: Array,
    log_peaks: Array,
    fits: Array,
    shares: Array,
    noise: Array,
    proposals: Array,
    thresholds: Array,
    jumps: Array,
) -> None:
    """Write a proposal, and the rise in β × log likelihood above which it is accepted."""
    nwalkers, ndim = np.int64(positions.shape[1]), np.int64(positions.shape[2])
    rung, walker = item // nwalkers, item % nwalkers
    x, y, scratch, own = positions[rung, walker], proposals[item], noise[item], shares[item]
    lane, block = lane_of(WALKER_PURPOSE, item), clock[0] * BLOCKS_PER_SWEEP
    w0, w1, w2, w3 = random_words(stream, lane, block)
    half, term = (clock[0] >> 1) & 1, np.float64(0.0)
    jumps[rung, walker] = uniform(w1) < jump_shares[rung]
    if rung == 0:
        _draw_normals(stream, lane, block + 1, y)
    elif (walker & 1) != half and not jumps[rung, walker]:
        others = (nwalkers + 1 - half) >> 1
        one, two = below(w2, others), below(w2 * np.uint64(others), others - 1)
        two += 1 if two >= one else 0
        # Most steps are near the best for a Gaussian, and a few are short enough for a curve.
        factor = OPTIMAL_SCALE / np.sqrt(2.0 * ndim) * np.exp(-3.0 * uniform(w3) ** 3)
        differential(x, y, positions[rung, 2 * one + half], positions[rung, 2 * two + half], factor)
    else:
        _draw_normals(stream, lane, block + 1, scratch[0])
        term = _log_mixture(x, log_peaks[rung], fits[rung], scratch[1], own)
        if jumps[rung, walker]:
            # A whole step from a component's centre is an independent draw from it.
            fit = fits[rung, _pick(weights[rung], uniform(w2))]
            variate = gamma(stream, lane, block + 1 + ndim, FREEDOM / 2)
            crank_nicolson(fit[ndim], y, fit, scratch, 1.0, FREEDOM, variate)
        else:
            # Choosing the component by its share of x makes this reversible for the mixture too.
            fit = fits[rung, _pick(own, uniform(w2))]
            variate = gamma(stream, lane, block + 1 + ndim, (FREEDOM + ndim) / 2)
            step = (_LEAST_STEP / np.sqrt(np.float64(ndim))) ** uniform(w3)
            crank_nicolson(x, y, fit, scratch, step, FREEDOM, variate)
        term -= _log_mixture(y, log_peaks[rung], fits[rung], scratch[1], own)
    for axis in range(ndim):
        term += 0.5 * (x[axis] - y[axis]) * (x[axis] + y[axis])
    thresholds[item] = np.log(uniform(w0)) - term


def _draw_normals(stream: Array, lane: Any, block: Any, out: Array) -> None:
    last = int(out.size) - 1
    for pair in range((last >> 1) + 1):
        w0, w1, _w2, _w3 = random_words(stream, lane, block + pair)
        first, second = normal_pair(w0, w1)
        out[min(2 * pair + 1, last)], out[2 * pair] = second, first


def _log_mixture(point: Array, log_peaks: Array, fits: Array, white: Array, shares: Array) -> Any:
    """The log density, up to a constant. Each component's share of it goes to `shares`."""
    ndim, highest, total = np.int64(len(point)), np.float64(-np.inf), np.float64(0.0)
    for part in range(len(fits)):
        fit, square = fits[part], np.float64(0.0)
        for row in range(ndim):
            white[row] = point[row] - fit[ndim, row]
        for row in range(ndim):
            solved = white[row] * fit[ndim + 1, row]
            square += solved * solved
            for column in range(np.uint64(row + 1), np.uint64(ndim)):
                white[column] -= fit[row, column] * solved
        shares[part] = log_peaks[part] - 0.5 * (FREEDOM + ndim) * np.log(FREEDOM + square)
        highest = max(highest, shares[part])
    for part in range(len(fits)):
        shares[part] = np.exp(shares[part] - highest)
        total += shares[part]
    for part in range(len(fits)):
        shares[part] /= total
    return highest + np.log(total)


def _pick(weights: Array, level: Any) -> Any:
    part, total = np.int64(0), np.float64(weights[0])
    while total < level and part < np.int64(len(weights)) - 1:
        part += 1
        total += weights[part]
    return part


def accept(
    item: int,
    betas: Array,
    proposals: Array,
    proposal_blobs: Array,
    thresholds: Array,
    positions: Array,
    blobs: Array,
    accepted: Array,
) -> None:
    """The Metropolis-Hastings test. The prior's rung takes every draw."""
    nwalkers = np.int64(positions.shape[1])
    rung, walker = item // nwalkers, item % nwalkers
    rise = betas[rung] * (proposal_blobs[item, 0] - blobs[rung, walker, 0])
    accepted[rung, walker] = rung == 0 or rise > thresholds[item]
    if accepted[rung, walker]:
        for axis in range(positions.shape[2]):
            positions[rung, walker, axis] = proposals[item, axis]
        for axis in range(blobs.shape[2]):
            blobs[rung, walker, axis] = proposal_blobs[item, axis]


def measure(
    pair: int, betas: Array, blobs: Array, jumps: Array, accepted: Array, measures: Array
) -> None:
    """Two rungs' rate of rejected swaps, the log mean weights that take each of them halfway to
    the other, and the share of the colder one's walkers that have jumped."""
    step, rejected, counted = betas[pair + 1] - betas[pair], np.float64(0.0), np.float64(0.0)
    hot, cold, jumped = blobs[pair], blobs[pair + 1], np.float64(0.0)
    for walker in range(len(hot)):
        if jumps[pair + 1, walker] and accepted[pair + 1, walker]:
            jumped += 1.0
        # No spacing helps a prior draw of zero likelihood, so it must not attract rungs.
        if hot[walker, 0] > -np.inf:
            rejected += 1.0 - np.exp(min(step * (hot[walker, 0] - cold[walker, 0]), 0.0))
            counted += 1.0
    measures[REJECTION, pair] = rejected / max(counted, 1.0)
    measures[JUMPED, pair] = jumped / np.float64(len(hot))
    measures[FORWARD, pair] = _log_mean_power(hot, 0.5 * step)
    measures[BACKWARD, pair] = _log_mean_power(cold, -0.5 * step)


def _log_mean_power(blobs: Array, power: Any) -> Any:
    highest, total = np.float64(-1e300), np.float64(0.0)
    for walker in range(len(blobs)):
        highest = max(highest, power * blobs[walker, 0])
    for walker in range(len(blobs)):
        total += np.exp(power * blobs[walker, 0] - highest)
    return highest + np.log(total / np.float64(len(blobs)))


def swap(
    walker: int,
    clock: Array,
    stream: Array,
    betas: Array,
    positions: Array,
    blobs: Array,
    headings: Array,
    round_trips: Array,
) -> None:
    """Swap this walker between every second pair of rungs. Even and odd pairs take turns."""
    last, first = np.int64(len(betas)) - 1, clock[0] & 1
    for pair in range((last + 1 - first) >> 1):
        hot, cold = first + 2 * pair, first + 2 * pair + 1
        block = clock[0] * BLOCKS_PER_SWEEP + pair
        word, _w1, _w2, _w3 = random_words(stream, lane_of(GROUP_PURPOSE, walker), block)
        ratio = (betas[cold] - betas[hot]) * (blobs[hot, walker, 0] - blobs[cold, walker, 0])
        if np.log(uniform(word)) < ratio:
            _exchange(positions[hot, walker], positions[cold, walker])
            _exchange(blobs[hot, walker], blobs[cold, walker])
            heading = headings[hot, walker]
            headings[hot, walker] = headings[cold, walker]
            headings[cold, walker] = heading
    if headings[0, walker] == WARMING:
        round_trips[walker] += 1
    headings[0, walker] = COOLING
    if headings[last, walker] == COOLING:
        headings[last, walker] = WARMING


def _exchange(one: Array, other: Array) -> None:
    for axis in range(len(one)):
        kept = one[axis]
        one[axis] = other[axis]
        other[axis] = kept
