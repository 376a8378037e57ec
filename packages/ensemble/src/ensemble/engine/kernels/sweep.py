"""The stages of a sweep: choose a move, draw the groups, then propose and accept in each group.

Walkers are dealt into *slots* anew each sweep, and a group is the slots from `start` to `stop`.
`order[slot]` is where that walker is stored. Slots depend on the walkers' IDs alone.

A draw's counter is (sweep and block, address, address, purpose and walker ID).
"""

from typing import Any

import numpy as np

from ensemble.arrays import Array
from ensemble.engine.kernels.fit import outside
from ensemble.engine.kernels.proposals import crank_nicolson, differential, snooker, stay, stretch
from sequince.kernels.random import (
    COUNTER,
    Word,
    below,
    gamma,
    normal_pair,
    permute,
    random_words,
    uniform,
)

# Kinds of move.
STRETCH, DIFFERENTIAL, SNOOKER, FITTED, CUSTOM = range(5)
# Columns of the table of moves. A move's own settings start at SETTINGS.
KIND, NUM_GROUPS, THRESHOLD, SETTINGS, NUM_COLUMNS = 0, 1, 2, 3, 7
FREEDOM, SHRINKAGE, INFLATION = SETTINGS + 1, SETTINGS + 2, SETTINGS + 3
# Entries of the status array.
SWEEP, MOVE, START, STOP, INVALID, FAULT, HALTED, NUM_STATUS = range(8)

# Purpose 1 is left for the caller's own mixture.
MIXTURE_PURPOSE, GROUP_PURPOSE, WALKER_PURPOSE, CUSTOM_PURPOSE, NUM_PURPOSES = 2, 3, 4, 5, 8
BLOCKS_PER_SWEEP = 2**24


def lane_of(purpose: int, identity: Any) -> Word:
    """The counter's last word, from a purpose and a walker ID. -1 is the whole ensemble's ID."""
    return (np.uint64(purpose + 1) << np.uint64(32)) + np.uint64(identity + 1)


def choose_move(ahead: int, sweep: int, period: int, moves: Array, stream: Array) -> Any:
    """The move of the sweep `ahead` after the next, which is number `sweep`.

    `period` is the length of a cyclic schedule, or 0 for a random one.
    """
    level = np.float64(0.0)
    if period > 0:
        level = np.float64((sweep + ahead) % period)
    elif len(moves) > 1:
        block = (ahead + 1) * BLOCKS_PER_SWEEP
        word, _w1, _w2, _w3 = random_words(stream, lane_of(MIXTURE_PURPOSE, -1), block)
        level = np.float64(uniform(word))
    move = 0
    while level >= moves[move, THRESHOLD]:
        move += 1
    return move


def choose_moves(
    ahead: int,
    status: Array,
    period: int,
    moves: Array,
    stream: Array,
    out: Array,
) -> None:
    out[ahead] = choose_move(ahead, status[SWEEP], period, moves, stream)


def begin_sweep(_item: int, move: int, status: Array, stream: Array, keys: Array) -> None:
    """Advance the stream and draw the keys of the groups, as one work item."""
    # A device runs on after a bad density value. Halting keeps the evidence for the host to read.
    if status[FAULT] != 0:
        status[HALTED] = 1
        return
    status[SWEEP] += 1
    status[MOVE] = move
    stream[COUNTER] += np.uint64(BLOCKS_PER_SWEEP)
    k0, k1, k2, k3 = random_words(stream, lane_of(GROUP_PURPOSE, -1), 0)
    keys[0], keys[1], keys[2], keys[3] = k0, k1, k2, k3


def deal(slot: int, column_bits: int, keys: Array, by_id: Array, order: Array) -> None:
    size = int(order.size)
    order[slot] = by_id[permute(slot, size, column_bits, keys[0], keys[1], keys[2], keys[3])]


def draw(
    item: int,
    block: int,
    start: int,
    stream: Array,
    order: Array,
    walker_ids: Array,
    words: Array,
) -> None:
    """Four random words for each walker. In a loop of their own, a CPU overlaps these draws."""
    lane = lane_of(WALKER_PURPOSE, walker_ids[order[start + item]])
    w0, w1, w2, w3 = random_words(stream, lane, block)
    row = words[block, item]
    row[0], row[1], row[2], row[3] = w0, w1, w2, w3


def draw_normals(item: int, words: Array, noise: Array) -> None:
    """A pair of normals from each pair of words but the first, which decides acceptance."""
    ndim = int(noise.shape[2])
    for pair in range((ndim + 1) >> 1):
        block, column = (pair + 1) >> 1, ((pair + 1) & 1) << 1
        first, second = normal_pair(words[block, item, column], words[block, item, column + 1])
        noise[item, 0, min(2 * pair + 1, ndim - 1)], noise[item, 0, 2 * pair] = second, first


def draw_gamma(
    item: int,
    block: int,
    shape: float,
    start: int,
    stream: Array,
    order: Array,
    walker_ids: Array,
    log_hastings: Array,
) -> None:
    """A Student t's gamma variate, which waits in `log_hastings` for the proposal."""
    lane = lane_of(WALKER_PURPOSE, walker_ids[order[start + item]])
    log_hastings[item] = gamma(stream, lane, block, shape)


def propose(
    item: int,
    start: int,
    stop: int,
    kind: int,
    setting: float,
    other_setting: float,
    words: Array,
    order: Array,
    positions: Array,
    fit: Array,
    noise: Array,
    proposals: Array,
    log_hastings: Array,
    valid: Array,
    values: Array,
    status: Array,
) -> None:
    """Write the proposal of the group's `item`th walker, and whether the density may see it.

    An invalid proposal is either not finite, with a Hastings term of NaN, or the walker itself,
    with a term of -inf.
    """
    walker = order[start + item]
    x, y = positions[walker], proposals[item]
    w1, w2, w3 = words[0, item, 1], words[0, item, 2], words[0, item, 3]
    size = np.int64(len(order))
    others = size - (stop - start)
    term = log_hastings[item]  # A custom move has written its own.
    if kind == STRETCH:
        companion = order[outside(below(w1, others), start, stop)]
        term = stretch(x, y, positions[companion], setting, uniform(w2))
    elif kind == DIFFERENTIAL:
        one = below(w1, others)
        two = below(w1 * np.uint64(others), others - 1)
        two += 1 if two >= one else 0
        first, second = order[outside(one, start, stop)], order[outside(two, start, stop)]
        jitter, _spare = normal_pair(w2, w3)
        factor = setting * (1.0 + other_setting * jitter)
        term = differential(x, y, positions[first], positions[second], factor)
    elif kind == SNOOKER:
        slot0, slot1, slot2 = _one_from_each_idle_group(start, size, w1, w2, w3)
        reference, first, second = order[slot0], order[slot1], order[slot2]
        term = snooker(x, y, positions[reference], positions[first], positions[second], setting)
    elif kind == FITTED:
        term = crank_nicolson(x, y, fit, noise[item], setting, other_setting, term)
    finite = True
    for axis in range(len(y)):
        finite &= np.abs(y[axis]) < np.inf
    usable = finite & (np.abs(term) < np.inf)
    if not usable:
        status[INVALID] = 1
        term = stay(x, y) if finite else np.float64(np.nan)
    log_hastings[item] = term
    valid[item] = usable
    # An entry that a batched density forgets to fill is then an error.
    values[item] = np.nan


def _one_from_each_idle_group(
    start: int, size: Any, w1: Word, w2: Word, w3: Word
) -> tuple[Any, Any, Any]:
    active = (4 * start + 3) // size
    arrangement = below(w1, 6)
    first = arrangement >> 1
    second = (first + 1 + (arrangement & 1)) % 3
    return (
        _member(active + 1 + first, size, w1 * np.uint64(6)),
        _member(active + 1 + second, size, w2),
        _member(active + 4 - first - second, size, w3),
    )


def _member(group: Any, size: Any, word: Word) -> Any:
    start = ((group & 3) * size) >> 2
    return start + below(word, ((((group & 3) + 1) * size) >> 2) - start)


def decide(
    item: int,
    start: int,
    order: Array,
    log_hastings: Array,
    words: Array,
    valid: Array,
    values: Array,
    logdensities: Array,
    accepted: Array,
    candidate_logdensities: Array,
    acceptance_probabilities: Array,
    status: Array,
) -> None:
    """The Metropolis-Hastings test for the group's `item`th walker."""
    if status[HALTED] != 0:
        return
    walker = order[start + item]
    value = values[item] if valid[item] else -np.inf
    probability = 0.0
    if not value < np.inf:
        status[FAULT] = 1
    elif value > -np.inf:
        # The difference comes first: added to a density of -1e18, the Hastings term would vanish.
        probability = min(np.exp((value - logdensities[walker]) + log_hastings[item]), 1.0)
    accepted[walker] = uniform(words[0, item, 0]) < probability
    acceptance_probabilities[walker] = probability
    stayed = log_hastings[item] == -np.inf
    candidate_logdensities[walker] = logdensities[walker] if stayed else value


def commit(
    item: int,
    start: int,
    keep_candidates: int,
    order: Array,
    accepted: Array,
    proposals: Array,
    values: Array,
    proposal_blobs: Array,
    positions: Array,
    logdensities: Array,
    blobs: Array,
    candidates: Array,
    out_of_support: Array,
    status: Array,
) -> None:
    """Move an accepted walker. Kept apart from `decide`, its branch does not stall on an exp."""
    if status[HALTED] != 0:
        return
    walker = order[start + item]
    if keep_candidates != 0 or status[FAULT] != 0:
        for axis in range(positions.shape[1]):
            candidates[walker, axis] = proposals[item, axis]
    if accepted[walker]:
        logdensities[walker] = values[item]
        for axis in range(positions.shape[1]):
            positions[walker, axis] = proposals[item, axis]
        for axis in range(blobs.shape[1]):
            blobs[walker, axis] = proposal_blobs[item, axis]
    elif values[item] == -np.inf:
        for axis in range(positions.shape[1]):
            out_of_support[walker, axis] = proposals[item, axis]


def tally(walker: int, accepted: Array, counts: Array) -> None:
    """Each walker counts its own acceptances, so that a sweep needs no sum over the walkers."""
    if accepted[walker]:
        counts[walker] += 1


def copy_row(row: int, source: Array, target: Array) -> None:
    for axis in range(source.shape[1]):
        target[row, axis] = source[row, axis]
