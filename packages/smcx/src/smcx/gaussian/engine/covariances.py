"""A step's covariances, which depend on the gaps and never on the values observed.

They are dense, so each variance is only as exact as the terms that cancelled to leave it. Those are
tracked, and a step that has too few digits left gives NaN.
"""

import math

from smcx.gaussian.engine import layout as at
from smcx.gaussian.engine.instructions import kernel, take
from smcx.gaussian.engine.layout import Floats
from smcx.gaussian.engine.matrices import (
    FINER,
    add_row,
    apply,
    column,
    combine,
    copy,
    fill,
    multiply,
    transpose,
)

# Shares of the terms that made a variance.
_RESIDUE, _CERTAIN, UNRESOLVED, _PINNED = 1e-13 * FINER, 1e-12 * FINER, 1e-10 * FINER, 1e-4


@kernel
def factorize(clean: Floats, covariance: Floats, work: Floats) -> int:
    """The rank of a covariance, or -1 if it is none, by LDL' with pivoting in any units.

    `clean` becomes the covariance without what rounding has made negative or asymmetric. A row of A
    whose entry of PIVOTS is not zero holds a source's covariances, and that entry is its variance.
    """
    size, rank = len(covariance), 0
    rest, pivots = take(work, at.A, size, size), work[at.LISTS, at.PIVOTS]
    copy(rest, covariance)
    for i in range(size):
        pivots[i] = 0.0
    while True:
        pivot, best = -1, 4.5e-16 * size
        for i in range(size):
            if not pivots[i] and rest[i, i] > best * covariance[i, i] > 0:
                pivot, best = i, rest[i, i] / covariance[i, i]
        if pivot < 0:
            break
        pivots[pivot], rank = rest[pivot, pivot], rank + 1
        for i in range(size):
            if rest[i, pivot] and not pivots[i]:
                add_row(rest, i, pivot, -rest[i, pivot] / pivots[pivot], 0, size)
    for i in range(size):
        for j in range(i + 1):
            left = 0.0 if pivots[i] or pivots[j] else rest[i, j]
            flaw = abs(left) + abs(covariance[i, j] - covariance[j, i])
            # The slack admits a singular matrix that was rounded to float32 on its way here.
            if flaw and not flaw <= 1e-5 * math.sqrt(covariance[i, i] * covariance[j, j]):
                return -1
            clean[i, j] = clean[j, i] = (covariance[i, j] + covariance[j, i]) / 2 - left
    return rank


@kernel
def add_sizes(out: Floats, matrix: Floats, pattern: Floats, sizes: Floats, noise: Floats) -> None:
    """The variances of matrix @ x + noise, if those of x were `sizes` and nothing cancelled."""
    for i in range(len(matrix)):
        total = noise[i, i]
        for listed in range(int(pattern[i, 0])):
            n = column(pattern, i, listed)
            total += matrix[i, n] * matrix[i, n] * sizes[n]
        out[i] = total


@kernel
def whiten(whitening: Floats, covariance: Floats, is_singular: bool, work: Floats) -> float:
    """Invert the Cholesky factor of the entries that are not missing, and give their log scale.

    An entry that those before it make certain has its row in TIES instead.
    """
    sizes, kinds = work[at.LISTS, at.EMISSION_SIZES], work[at.LISTS, at.KINDS]
    count, log_scale = len(covariance), 0.0
    fill(whitening, 1.0)
    for i in range(count):
        variance, scale = covariance[i, i], 0.0
        if kinds[i] != at.MISSING and is_singular and variance <= _CERTAIN * sizes[i]:
            kinds[i] = at.CERTAIN
            for j in range(count):
                work[at.TIES, i, j] = whitening[i, j]
        elif kinds[i] != at.MISSING:
            if not variance > UNRESOLVED * sizes[i]:
                work[at.LISTS, at.IS_UNRESOLVED, 0] += math.isfinite(variance + sizes[i])
                return math.nan
            scale = 1 / math.sqrt(variance)
            log_scale -= 0.5 * math.log(2 * math.pi * variance)
            for j in range(i + 1, count):
                if kinds[j] != at.MISSING and covariance[i, j]:
                    slope = -covariance[i, j] / variance
                    add_row(covariance, j, i, slope, j, count)
                    add_row(whitening, j, i, slope, 0, i + 1)
        for j in range(i + 1):
            whitening[i, j] *= scale
    return log_scale


@kernel
def condition(filtered: Floats, design: Floats, is_singular: bool, work: Floats) -> float:
    """Make a predicted covariance the `filtered` one, with WHITENING, GAINS and a log scale.

    GAINS are the covariances of the whitened innovations with the state. SPARE gets the next
    SCALES.
    """
    count, size = design.shape
    pattern = work[at.LOOKS]
    errors, whitening = take(work, at.ERRORS, count, count), take(work, at.WHITENING, count, count)
    cross, gains = take(work, at.A, count, size), take(work, at.GAINS, count, size)
    turned, emission = take(work, at.B, size, count), take(work, at.C, count, count)
    sizes, scales = work[at.LISTS, at.STATE_SIZES], work[at.LISTS, at.SPARE]
    apply(cross, design, pattern, filtered)
    transpose(turned, cross)
    apply(emission, design, pattern, turned)
    combine(emission, 1.0, 1.0, errors)
    add_sizes(work[at.LISTS, at.EMISSION_SIZES], design, pattern, sizes, errors)
    log_scale = whiten(whitening, emission, is_singular, work)
    multiply(gains, 0.0, 1.0, whitening, cross)
    for i in range(size):
        scales[i] = filtered[i, i]
    multiply(filtered, 1.0, -1.0, gains.T, gains)
    for i in range(size):
        if is_singular and filtered[i, i] <= _RESIDUE * sizes[i]:
            # Residue must go now: by the next step, nothing would show that it was part of a sum.
            scales[i] = 0.0
            for j in range(size):
                if abs(filtered[i, j]) <= _RESIDUE * math.sqrt(sizes[i] * sizes[j]) or i == j:
                    filtered[i, j] = filtered[j, i] = 0.0
    for i in range(count):
        n = int(pattern[i, 1])
        is_alone = pattern[i, 0] == 1 and work[at.LISTS, at.KINDS, i] != at.MISSING
        if is_alone and filtered[n, n] < _PINNED * scales[n]:
            # A precise sensor of one state: P H' = K R gives that row without cancelling.
            multiply(take(work, at.B, count, count), 0.0, 1.0, whitening, errors)
            multiply(take(work, at.A, 1, size), 0.0, 1.0, work[at.B, :count, i : i + 1].T, gains)
            for j in range(size):
                filtered[n, j] = filtered[j, n] = work[at.A, 0, j] / design[i, n]
            scales[n] = filtered[n, n]
    return log_scale
