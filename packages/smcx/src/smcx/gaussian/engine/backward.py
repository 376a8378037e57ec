"""The smoother and the likelihood's gradient, by one pass backwards over the filter's tape.

It carries the score r of later emissions by the state, and their information N (de Jong, 1989). The
derivatives are products of those two (Koopman and Shephard, 1992). While there is a regression, r
has a further column for each of its sources, and a product sums over all the columns.

The usual smoothed covariance, P - P N P, cancels wherever later data tell much more than earlier.
So r is written as N times the state's error plus a noise, which makes that a sum of squares.
"""

import math

import numpy as np
from numpy.typing import NDArray

from smcx.gaussian.engine import layout as at
from smcx.gaussian.engine import regression
from smcx.gaussian.engine.covariances import factorize, whiten
from smcx.gaussian.engine.forward import report
from smcx.gaussian.engine.instructions import kernel, take
from smcx.gaussian.engine.layout import Floats, Results, Terms
from smcx.gaussian.engine.matrices import (
    FINER,
    apply,
    combine,
    congruence,
    copy,
    fill,
    is_near,
    list_nonzeros,
    multiply,
    pop,
    symmetrize,
    transpose,
)


@kernel
def _unmerge(size: int, width: int, count: int, work: Floats) -> None:
    """Undo the filter's merge of its LOADINGS: update MIXING, and condition r and N on it."""
    loadings, span = take(work, at.LOADINGS, count, size), width + count
    information, noise = take(work, at.INFORMATION, size, size), take(work, at.NOISE, size, size)
    seen, turned = take(work, at.TOTAL, count, size), take(work, at.A, size, count)
    left, spent = take(work, at.B, count, count), take(work, at.C, count, count)
    inverse, root = take(work, at.SMOOTHED, count, count), take(work, at.CROSS, count, count)
    multiply(seen, 0.0, 1.0, loadings, information)
    transpose(turned, loadings)
    fill(left, 1.0)
    multiply(left, 1.0, -1.0, seen, turned)
    combine(spent, 0.0, 1.0, left)
    for j in range(count):
        work[at.LISTS, at.KINDS, j], work[at.LISTS, at.EMISSION_SIZES, j] = at.RANDOM, 0.0
    whiten(inverse, spent, False, work)
    multiply(root, 0.0, 1.0, inverse, left)

    mixing, change = take(work, at.MIXING, count, span), take(work, at.A, count, span)
    multiply(take(work, at.A, count, width), 0.0, 1.0, loadings, take(work, at.SCORES, size, width))
    scores = take(work, at.C, count, size)
    multiply(scores, 0.0, 1.0, inverse, seen)
    for j in range(count):
        for n in range(count):
            change[n, width + j] = root[j, n]
        for i in range(size):
            work[at.SCORES, i, width + j] = -scores[j, i]
    regression.mix(take(work, at.B, count, span), mixing, change)
    combine(mixing, 0.0, 1.0, take(work, at.B, count, span))
    multiply(information, 1.0, 1.0, scores.T, scores)

    widening, half = take(work, at.A, size, size), take(work, at.B, size, size)
    multiply(seen, 0.0, 1.0, inverse, loadings)
    fill(widening, 1.0)
    multiply(widening, 1.0, 1.0, seen.T, scores)
    multiply(half, 0.0, 1.0, noise, widening)
    multiply(noise, 0.0, 1.0, widening.T, half)


@kernel
def _pass_emission(matrix: Floats, own: float, gains: Floats, work: Floats) -> None:
    """matrix = L' matrix L + own H'H, where L = I - gains' H, for the whitened design H.

    CROSS gets gains @ matrix as it was, and A gets own H - CROSS @ L.
    """
    count, size = gains.shape
    design, cross = take(work, at.WHITE_DESIGN, count, size), take(work, at.CROSS, count, size)
    rest = take(work, at.A, count, size)
    multiply(cross, 0.0, 1.0, gains, matrix)
    multiply(matrix, 1.0, -1.0, cross.T, design)
    combine(rest, 0.0, own, design)
    multiply(rest, 1.0, -1.0, gains, matrix)
    multiply(matrix, 1.0, 1.0, design.T, rest)


@kernel
def _smooth_covariance(filtered: Floats, work: Floats) -> None:
    size = len(filtered)
    missed, half = take(work, at.A, size, size), take(work, at.B, size, size)
    total = take(work, at.C, size, size)
    fill(missed, 1.0)
    multiply(missed, 1.0, -1.0, take(work, at.INFORMATION, size, size), filtered)
    multiply(half, 0.0, 1.0, filtered, missed)
    multiply(total, 0.0, 1.0, missed.T, half)
    multiply(half, 0.0, 1.0, take(work, at.NOISE, size, size), filtered)
    multiply(total, 1.0, 1.0, filtered, half)
    symmetrize(take(work, at.SMOOTHED, size, size), total, take(work, at.ZERO, size, size))
    # After a huge shock, the filtered covariance multiplies the rounding of the noise twice. That
    # rounding is left from later times, when the information had not yet cancelled.
    roots = work[at.LISTS, at.ROOTS]
    for i in range(size):
        roots[i] = max(roots[i], math.sqrt(abs(work[at.INFORMATION, i, i])))
    for i in range(size):
        reach = 0.0
        for j in range(size):
            reach += abs(filtered[i, j]) * roots[j]
        slack = 1e-5 * abs(work[at.SMOOTHED, i, i]) + 1e-12 * FINER * abs(filtered[i, i])
        work[at.LISTS, at.IS_UNRESOLVED, 0] += 1e-16 * FINER * reach * reach > slack


@kernel
def _has_settled(matrix: Floats, last: Floats, work: Floats) -> bool:
    """Whether `matrix` is near its `last` value, which it then replaces."""
    scales = work[at.LISTS, at.SPARE]
    for i in range(len(matrix)):
        scales[i] = matrix[i, i]
    has_settled = is_near(matrix, last, scales)
    combine(last, 0.0, 1.0, matrix)
    return has_settled


@kernel
def _deliver(term: Floats, time: int, total: Floats, columns: NDArray[np.intp]) -> None:
    """Hand over the derivative at `time`. That of a fixed term adds up until time zero."""
    if time < len(term):
        for i in range(len(total)):
            for j in range(total.shape[1]):
                term[time, i, j if total.shape[1] == term.shape[2] else columns[j]] = total[i, j]
        fill(total, 0.0)


@kernel
def run(
    terms: Terms,
    index: int,
    shape: tuple[int, int, int],
    out: Results,
    slopes: Terms,
    regressed: int,
    effects: int,
    columns: NDArray[np.intp],
    state: Floats,
    work: Floats,
    tape: Floats,
    top: int,
) -> None:
    """Fill the smoothed fields of `out`, or if it has none, the `slopes` of model `index`.

    The first `regressed` steps had a regression, of this many `effects`.
    """
    moves, looks = take(terms.transition_matrix, index), take(terms.observation_matrix, index)
    shocks = take(terms.transition_covariance, index)
    errors = take(terms.observation_covariance, index)
    (width, length, count), size, chosen = shape, looks.shape[2], len(columns)
    is_sloped, is_smoothed = len(slopes.initial_mean) > 0, len(out.smoothed_covariances) > 0
    information, noise = take(work, at.INFORMATION, size, size), take(work, at.NOISE, size, size)
    whitening, gains = take(work, at.WHITENING, count, count), take(work, at.GAINS, count, size)
    design, white = take(work, at.DESIGN, count, size), take(work, at.WHITE_DESIGN, count, size)
    shock, error = take(work, at.SHOCKS, size, size), take(work, at.ERRORS, count, count)
    kept, spare = take(work, at.KEPT, size, chosen), take(work, at.A, size, size)
    by_move, by_shocks = take(work, at.BY_MOVE, size, chosen), take(work, at.BY_SHOCKS, size, size)
    by_look, by_errors = (
        take(work, at.BY_LOOK, count, chosen),
        take(work, at.BY_ERRORS, count, count),
    )
    mixing, move = take(work, at.MIXING, effects, width + effects), spare
    for total in (information, noise, by_move, by_shocks, by_look, by_errors):
        fill(total, 0.0)
    fill(take(work, at.SCORES, size, width + effects), 0.0)
    for i in range(size):
        work[at.LISTS, at.ROOTS, i] = 0.0
    if regressed == length:
        regression.solve(mixing, state)
        if is_sloped:
            regression.orthogonalize(mixing, state[at.VECTORS], True)
    list_nonzeros(work[at.TIES], shock)
    is_changed, is_steady = True, False

    for time in range(length - 1, -1, -1):
        is_last, span = time == length - 1, width + effects * (time < regressed)
        if time == regressed - 1 and not is_last:
            _unmerge(size, width, effects, work)
        if is_changed:
            top, is_steady = pop(tape, pop(tape, pop(tape, top, kept), gains), whitening), False
            if is_last or len(looks) > 1:
                copy(design, take(looks, time))
            multiply(white, 0.0, 1.0, whitening, design)
        was_changed, is_changed, top = is_changed, tape[0, top - 1] != 0, top - 1
        given, means = take(work, at.AHEAD, size, span), take(work, at.MIXED, size, span)
        surprises = take(work, at.INNOVATIONS, count, span)
        if time < regressed:
            if chosen:
                top = pop(tape, top, given)
                regression.mix(means, given, mixing)
            top = pop(tape, top, take(work, at.A, count, span))
            regression.mix(surprises, take(work, at.A, count, span), mixing)
            top = pop(tape, top, take(work, at.LISTS, 1, size))
        else:
            top = pop(tape, pop(tape, top, means) if chosen else top, surprises)

        # Back through the transition out of this time.
        scores, later = take(work, at.SCORES, size, span), take(work, at.LATER_SCORES, size, span)
        if not is_last:
            if time == length - 2 or len(moves) > 1:
                move = take(moves, time)
                list_nonzeros(work[at.MOVES], move.T)
            combine(later, 0.0, 1.0, scores)
            apply(scores, move.T, work[at.MOVES], later)
        for j in range(chosen if chosen < size else 0):
            for n in range(span):
                means[j, n] = means[columns[j], n]
        multiply(take(work, at.MIXED, chosen, span), 1.0, 1.0, kept.T, scores)
        states = take(work, at.STATES, span, chosen)
        if is_sloped and chosen:
            transpose(states, take(work, at.MIXED, chosen, span))
        if is_sloped and not is_last:
            transpose(take(work, at.A, span, size), later)
            multiply(by_shocks, 1.0, 0.5, later, take(work, at.A, span, size))
            combine(by_shocks, 1.0, -0.5, information)
            _deliver(slopes.transition_covariance[index], time, by_shocks, columns)
            drift = take(slopes.transition_bias[index], time)
            for i in range(size):
                drift[0, i] += later[i, 0]
            if chosen:
                multiply(by_move, 1.0, 1.0, later, states)
                multiply(take(work, at.A, size, chosen), 0.0, 1.0, move, kept)
                multiply(by_move, 1.0, -1.0, information, take(work, at.A, size, chosen))
                _deliver(slopes.transition_matrix[index], time, by_move, columns)

        is_due = (is_sloped or is_smoothed) and not is_steady
        if is_due and not is_last:
            zero = take(work, at.ZERO, size, size)
            if is_smoothed:
                if len(shocks) > 1:
                    factorize(shock, shocks[time], work)
                    list_nonzeros(work[at.TIES], shock)
                apply(spare, shock, work[at.TIES], information)
                multiply(noise, 1.0, 1.0, information, spare)
                congruence(noise, move.T, noise, zero, work)
            congruence(information, move.T, information, zero, work)
            if not is_changed:
                is_steady = _has_settled(
                    information, take(work, at.LAST_INFORMATION, size, size), work
                )
                is_steady &= _has_settled(noise, take(work, at.LAST_NOISE, size, size), work)
                is_steady &= not was_changed
        if not is_sloped:
            smoothed = take(work, at.SMOOTHED, size, size)
            if is_due:
                _smooth_covariance(kept, work)
            if is_smoothed and time < regressed:
                regression.add_uncertainty(smoothed, given, effects, state, work)
                smoothed = take(work, at.TOTAL, size, size)
            report(out.smoothed_means, out.smoothed_covariances, time, means, smoothed)

        # Back through this time's emission.
        multiply(surprises, 1.0, -1.0, gains, scores)
        multiply(scores, 1.0, 1.0, white.T, surprises)
        if is_due and is_smoothed:
            _pass_emission(noise, 0.0, gains, work)
        if is_due:
            _pass_emission(information, 1.0, gains, work)
        if is_due and is_smoothed:
            if len(errors) > 1:
                copy(error, errors[time])
            loads, half = take(work, at.B, count, size), take(work, at.C, count, size)
            multiply(loads, 0.0, 1.0, whitening.T, take(work, at.A, count, size))
            multiply(half, 0.0, 1.0, error, loads)
            multiply(noise, 1.0, 1.0, loads.T, half)
        if is_sloped:
            cross, inner = take(work, at.CROSS, count, size), take(work, at.B, count, count)
            for i in range(count):
                for j in range(i + 1):
                    entry = -1.0 if i == j else 0.0
                    for n in range(span):
                        entry += surprises[i, n] * surprises[j, n]
                    for n in range(size):
                        entry -= cross[i, n] * gains[j, n]
                    inner[i, j] = inner[j, i] = entry
            multiply(take(work, at.A, count, count), 0.0, 1.0, inner, whitening)
            multiply(by_errors, 1.0, 0.5, whitening.T, take(work, at.A, count, count))
            _deliver(slopes.observation_covariance[index], time, by_errors, columns)
            bias = take(slopes.observation_bias[index], time)
            for i in range(count):
                for j in range(i + 1):
                    bias[0, j] += whitening[i, j] * surprises[i, 0]
            if chosen:
                inner = take(work, at.B, count, chosen)
                multiply(inner, 0.0, 1.0, cross, kept)
                multiply(inner, 1.0, 1.0, surprises, states)
                for i in range(count):
                    for j in range(chosen):
                        inner[i, j] -= gains[i, columns[j]]
                multiply(by_look, 1.0, 1.0, whitening.T, inner)
                _deliver(slopes.observation_matrix[index], time, by_look, columns)

    if is_sloped:
        scores = take(work, at.SCORES, size, 1 + effects)
        transpose(take(work, at.A, 1 + effects, size), scores)
        multiply(information, -0.5, 0.5, scores, take(work, at.A, 1 + effects, size))
        _deliver(slopes.initial_covariance[index], 0, information, columns)
        copy(slopes.initial_mean[index, 0], take(work, at.A, 1, size))
