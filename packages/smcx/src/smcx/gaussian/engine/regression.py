"""Diffuse and vague starts, as a regression beside the ordinary filter.

The method is that of `smcx.gaussian.scan.diffuse`. Here a prior that is far wider than the noise is
split in the same way, with a finite weight, since a dense covariance would lose it in cancelling.
"""

import math

import numpy as np

from smcx.gaussian.engine import layout as at
from smcx.gaussian.engine.covariances import factorize
from smcx.gaussian.engine.instructions import kernel, take
from smcx.gaussian.engine.layout import Floats, Terms
from smcx.gaussian.engine.matrices import (
    add_row,
    bound,
    combine,
    copy,
    fill,
    list_nonzeros,
    multiply,
    transpose,
)

_FLAT, _DETERMINED = 1e-140, 1e-100
"""A diffuse coefficient's first weight, and the weight at which it is determined."""
_ROUNDING = 1e-11
"""A direction that the data never reach gathers rounding error at every step."""
_VAGUE = 1e4
"""A prior is split if its variance is this many times one that moves an emission by its noise."""


@kernel
def _largest(out: Floats, term: Floats) -> None:
    fill(out, 0.0)
    for time in range(len(term)):
        for i in range(len(out)):
            for j in range(out.shape[1]):
                out[i, j] = max(out[i, j], abs(term[time, i, j]))


@kernel
def _least_deviation(term: Floats, i: int) -> float:
    least = math.inf
    for time in range(len(term)):
        if 0 < term[time, i, i] < least:
            least = term[time, i, i]
    return math.sqrt(least) if least < math.inf else 0.0


@kernel
def _find_paths(paths: Floats, moves: Floats, looks: Floats, work: Floats) -> None:
    """The most that a unit of each state can move each emission, now or later."""
    count, size = paths.shape
    links, pattern, cycle = take(work, at.C, size, size), work[at.MOVES], 1.0
    _largest(links, moves)
    _largest(paths, looks)
    list_nonzeros(pattern, links)
    for i in range(size):
        for j in range(i + 1):
            cycle = max(cycle, links[i, j] * links[j, i])
    # Going round a cycle of states must not make a path stronger without end.
    shrink = 1 / math.sqrt(cycle)
    for row in range(count):
        for _ in range(size):
            has_grown = False
            for i in range(size):
                for listed in range(1, int(pattern[i, 0]) + 1):
                    j = int(pattern[i, listed])
                    longer = shrink * paths[row, i] * links[i, j]
                    if longer > 1.1 * paths[row, j]:
                        paths[row, j], has_grown = longer, True
            if not has_grown:
                break


@kernel
def _unit(paths: Floats, scales: Floats, j: int) -> float:
    """The least change of state j that could move some emission by its nonzero scale."""
    least = math.inf
    for i in range(len(paths)):
        if scales[i] and paths[i, j]:
            least = min(least, scales[i] / paths[i, j])
    return least


@kernel
def begin(terms: Terms, index: int, width: int, state: Floats, work: Floats) -> bool:
    """Set the state of `width` series before any data, unless the prior is not a covariance."""
    looks, flat = take(terms.observation_matrix, index), take(take(terms.diffuse, index), 0)
    _, count, size = looks.shape
    prior, covariance = take(work, at.TOTAL, size, size), take(state, at.COVARIANCE, size, size)
    means, vectors = take(state, at.MEANS, size, width + size), state[at.VECTORS]
    fill(means, 0.0)
    fill(take(state, at.SLOPES, size, width + size), 0.0)
    copy(prior, take(take(terms.initial_covariance, index), 0))
    for i in range(size):
        for j in range(width):
            means[i, j] = take(take(terms.initial_mean, index), 0)[0, i]
        for j in range(size):
            if flat[0, i] or flat[0, j]:
                prior[i, j] = 0.0
    if factorize(covariance, prior, work) < 0:
        return False

    paths, scales = take(work, at.B, count, size), work[at.SUMS]
    noises, spreads, units = scales[0], scales[1], scales[2]
    _find_paths(paths, take(terms.transition_matrix, index), looks, work)
    for i in range(count):
        noises[i] = _least_deviation(take(terms.observation_covariance, index), i)
        spreads[i] = 0.0
    for j in range(size):
        shock = _least_deviation(take(terms.transition_covariance, index), j)
        for i in range(count):
            noises[i] = max(noises[i], paths[i, j] * shock)
            spreads[i] = max(spreads[i], paths[i, j] * math.sqrt(prior[j, j]))
    for j in range(size):
        units[j] = _unit(paths, noises, j)

    # The diffuse coefficients come first, so that an undetermined one involves no vague one.
    found, log_volume = 0, 0.0
    for j in range(size):
        if flat[0, j]:
            unit = units[j] if units[j] < math.inf else _unit(paths, spreads, j)
            # Powers of two scale without rounding.
            unit = math.pow(2.0, np.rint(math.log2(unit))) if 0 < unit < math.inf else 1.0
            means[j, width + found] = vectors[at.UNITS, found] = unit
            vectors[at.WEIGHTS, found] = _FLAT
            found, log_volume = found + 1, log_volume + 2 * math.log(unit)
    sources, num_flat = take(work, at.A, size, size), found
    for i in range(size):
        pivot, ratio = work[at.LISTS, at.PIVOTS, i], 0.0
        for j in range(size):
            sources[i, j] = sources[i, j] / math.sqrt(pivot) if pivot else 0.0
            ratio = max(ratio, abs(sources[i, j]) / units[j])
        if ratio * ratio > _VAGUE:
            for j in range(size):
                sources[i, j] = means[j, width + found] = sources[i, j] / ratio
            vectors[at.WEIGHTS, found], vectors[at.UNITS, found] = 1 / (ratio * ratio - 1), 0.0
            found += 1
    if found > num_flat:
        multiply(covariance, 0.0, 1.0, sources.T, sources)
    for j in range(size):
        for n in range(num_flat):
            covariance[j, j] += means[j, width + n] * means[j, width + n]
        vectors[at.SCALES, j], vectors[at.NORMS, j] = covariance[j, j], 0.0
    vectors[at.COUNTS, 0], vectors[at.COUNTS, 1] = found, log_volume
    return True


@kernel
def is_free(vectors: Floats, j: int) -> bool:
    return vectors[at.WEIGHTS, j] <= _DETERMINED and vectors[at.UNITS, j] != 0


@kernel
def count_free(vectors: Floats, count: int) -> int:
    total = 0
    for j in range(count):
        total += is_free(vectors, j)
    return total


@kernel
def absorb(row: Floats, errors: Floats, width: int, state: Floats) -> tuple[float, float]:
    """Rotate in one row, without square roots (Gentleman's method), leaving its residuals.

    Returns their weight, and the growth in the log determinant of the information.
    """
    count, vectors = len(row) - width, state[at.VECTORS]
    weight = share = growth = 1.0
    for j in range(count):
        own, before, was_free = -row[width + j], vectors[at.WEIGHTS, j], is_free(vectors, j)
        if was_free:
            vectors[at.NORMS, j] += errors[j] * errors[j]
        if not own or (
            was_free and abs(own) * math.sqrt(share / vectors[at.NORMS, j]) <= _ROUNDING
        ):
            continue
        after = vectors[at.WEIGHTS, j] = before + weight * own * own
        kept, taken, slopes = before / after, weight * own / after, state[at.SLOPES, j]
        for n in range(width):
            slopes[n], row[n] = kept * slopes[n] + taken * row[n], row[n] - own * slopes[n]
        for n in range(width + j + 1, len(row)):
            slopes[n], row[n] = kept * slopes[n] - taken * row[n], row[n] + own * slopes[n]
        weight *= kept
        if not was_free:
            share, growth = share * kept, growth / kept
        elif after > _DETERMINED:
            growth *= after
    return weight, math.log(growth)


@kernel
def solve(mixing: Floats, state: Floats) -> None:
    """A row for each coefficient: its mean in each series, then its loadings on standard normals.

    In place of a normal, an undetermined direction has a flat source.
    """
    (count, columns), vectors = mixing.shape, state[at.VECTORS]
    width = columns - count
    fill(mixing, 0.0)
    for j in range(count - 1, -1, -1):
        mixing[j, width + j] = 1.0
        if not is_free(vectors, j):
            mixing[j, width + j] = 1 / math.sqrt(vectors[at.WEIGHTS, j])
            for n in range(width):
                mixing[j, n] = state[at.SLOPES, j, n]
        for n in range(j + 1, count):
            slope = state[at.SLOPES, j, width + n]
            if slope:
                add_row(mixing, j, n, -slope, 0, columns)


@kernel
def orthogonalize(mixing: Floats, vectors: Floats, every: bool) -> float:
    """Clear the flat sources, or `every` source, of the flat ones, in the caller's units.

    Returns the log of the squared volume that a unit of the flat sources has.
    """
    count, units, log_volume = len(mixing), vectors[at.UNITS], 0.0
    sources = mixing[:, mixing.shape[1] - count :]
    for j in range(count):
        length = 1.0
        for other in range(j, j + count if is_free(vectors, j) else j):
            other %= count
            if other >= j if is_free(vectors, other) else every:
                inner = 0.0
                for n in range(j + 1):
                    inner += units[n] * sources[n, j] * units[n] * sources[n, other]
                if other == j:
                    length = inner
                elif inner:
                    for n in range(j + 1):
                        sources[n, other] -= inner / length * sources[n, j]
        log_volume += math.log(length)
    return log_volume


@kernel
def mix(out: Floats, given: Floats, mixing: Floats) -> None:
    """From means given zero coefficients and their effects, to means and loadings."""
    width = given.shape[1] - len(mixing)
    multiply(out, 0.0, 1.0, given[:, width:], mixing)
    for i in range(len(given)):
        for n in range(width):
            out[i, n] += given[i, n]


@kernel
def add_uncertainty(
    covariance: Floats, given: Floats, count: int, state: Floats, work: Floats
) -> None:
    """TOTAL becomes `covariance` and that of the loadings in MIXED, which came from `given`."""
    (size, columns), vectors = given.shape, state[at.VECTORS]
    width, total = columns - count, take(work, at.TOTAL, size, size)
    loadings, signs = take(work, at.LOADINGS, count, size), take(work, at.A, count, size)
    transpose(loadings, work[at.MIXED, :size, width:columns])
    is_infinite = count_free(vectors, count) > 0
    if is_infinite:
        bound(signs, work[at.MIXING, :count, width:columns].T, given[:, width:].T)
        for j in range(count):
            for i in range(size):
                # A loading that has decayed to nothing still counts, unless it cancelled.
                scale = math.sqrt(work[at.LISTS, at.STATE_SIZES, i])
                error = min(_ROUNDING * (signs[j, i] + scale), signs[j, i] / 100)
                signs[j, i] = 0.0
                if is_free(vectors, j):
                    signs[j, i] = (loadings[j, i] > error) - 1.0 * (loadings[j, i] < -error)
                    loadings[j, i] = 0.0
    combine(total, 0.0, 1.0, covariance)
    multiply(total, 1.0, 1.0, loadings.T, loadings)
    if is_infinite:
        links = take(work, at.B, size, size)
        multiply(links, 0.0, 1.0, signs.T, signs)
        for i in range(size):
            for j in range(size):
                if links[i, j]:
                    total[i, j] = links[i, j] * math.inf
