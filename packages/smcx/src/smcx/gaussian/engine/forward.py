"""The filter, for one model and any number of series that have the same gaps."""

import math

import numpy as np
from numpy.typing import NDArray

from smcx.gaussian.engine import layout as at
from smcx.gaussian.engine import regression
from smcx.gaussian.engine.covariances import UNRESOLVED, add_sizes, condition, factorize
from smcx.gaussian.engine.instructions import kernel, take
from smcx.gaussian.engine.layout import Floats, Results, Terms
from smcx.gaussian.engine.matrices import (
    FINER,
    apply,
    bound,
    combine,
    congruence,
    copy,
    is_near,
    list_nonzeros,
    multiply,
    push,
)

FAILED, TAPE_FULL = -1, -2
_MOST_MERGED = 100.0
"""How many times a state's variance the regression may make it, for a merge to cost no accuracy."""


@kernel
def report(means: Floats, covariances: Floats, time: int, mean: Floats, covariance: Floats) -> None:
    for n in range(len(means)):
        for i in range(len(mean)):
            means[n, time, i] = mean[i, n]
    if len(covariances):
        copy(take(covariances[0], time), covariance)


@kernel
def _push_update(
    tape: Floats, top: int, count: int, covariance: Floats, columns: NDArray[np.intp], work: Floats
) -> int:
    size = len(covariance)
    kept = covariance if len(columns) == size else take(work, at.KEPT, size, len(columns))
    for j in range(len(columns) if len(columns) < size else 0):
        for i in range(size):
            kept[i, j] = covariance[i, columns[j]]
    top = push(tape, top, take(work, at.WHITENING, count, count))
    return push(tape, push(tape, top, take(work, at.GAINS, count, size)), kept)


@kernel
def _test_ties(
    increments: Floats, emissions: Floats, design: Floats, residuals: Floats, work: Floats
) -> None:
    """Rule out each series that contradicts what the model is certain of."""
    count, size = design.shape
    for i in range(count):
        for n in range(len(emissions) if work[at.LISTS, at.KINDS, i] == at.CERTAIN else 0):
            miss = terms = 0.0
            for j in range(i + 1):
                tie = work[at.TIES, i, j]
                if tie:
                    miss += tie * residuals[j, n]
                    terms += abs(tie * emissions[n, j])
                    for k in range(size):
                        terms += abs(tie * design[j, k] * work[at.AHEAD, k, n])
            if abs(miss) > 1.5e-8 * terms:
                # A miss this small may come from a variance that was lost in rounding.
                is_clear = miss * miss > UNRESOLVED * work[at.LISTS, at.EMISSION_SIZES, i]
                work[at.LISTS, at.IS_UNRESOLVED, 0] += not is_clear
                increments[n] = -math.inf if is_clear else math.nan


@kernel
def _regress(width: int, errors: Floats, state: Floats, work: Floats) -> int:
    """Absorb a time's INNOVATIONS, standardise them anew, and add to the increments in SUMS.

    Returns the number of coefficients that are still undetermined.
    """
    (count, effects), vectors = errors.shape, state[at.VECTORS]
    free = regression.count_free(vectors, effects)
    for i in range(count):
        if work[at.LISTS, at.KINDS, i] == at.RANDOM:
            row = work[at.INNOVATIONS, i, : width + effects]
            weight, growth = regression.absorb(row, errors[i], width, state)
            was, free = free, regression.count_free(vectors, effects) if free else 0
            for n in range(width):
                work[at.SUMS, 0, n] -= 0.5 * (weight * row[n] * row[n] + growth)
                row[n] *= math.sqrt(weight) if free == was else math.nan
    return free


@kernel
def run(
    terms: Terms,
    index: int,
    emissions: Floats,
    out: Results,
    start: int,
    resolution: float,
    columns: NDArray[np.intp],
    state: Floats,
    work: Floats,
    tape: Floats,
) -> tuple[int, int]:
    """Go on from `state`, which is that of `start` steps.

    Unless it is empty, `tape` gets what the backward pass needs, with these `columns` of each
    covariance. Returns its top or a failure, and the number of steps that had a regression.
    """
    moves, looks = take(terms.transition_matrix, index), take(terms.observation_matrix, index)
    shocks = take(terms.transition_covariance, index)
    errors = take(terms.observation_covariance, index)
    drifts, biases = take(terms.transition_bias, index), take(terms.observation_bias, index)
    (width, length, count), size, vectors = emissions.shape, looks.shape[2], state[at.VECTORS]
    covariance, predicted = (
        take(state, at.COVARIANCE, size, size),
        take(work, at.PREDICTED, size, size),
    )
    total = take(work, at.TOTAL, size, size)
    shock, error = take(work, at.SHOCKS, size, size), take(work, at.ERRORS, count, count)
    whitening, gains = take(work, at.WHITENING, count, count), take(work, at.GAINS, count, size)
    sizes, kinds, sums = work[at.LISTS, at.STATE_SIZES], work[at.LISTS, at.KINDS], work[at.SUMS]
    scales = work[at.LISTS, at.SPARE]
    is_fixed = max(len(moves), len(shocks), len(looks), len(errors)) == 1
    reports = len(out.predicted_means) + len(out.predicted_covariances) > 0
    reports |= len(out.filtered_means) + len(out.filtered_covariances) > 0
    records, is_detailed = tape.shape[1] > 0, len(out.log_evidence_increments) > 0
    effects = int(vectors[at.COUNTS, 0])
    free = measured = regression.count_free(vectors, effects)
    is_steady = is_singular = False
    top = regressed = 0
    log_scale, move = 0.0, total
    for n in range(width):
        sums[1, n] = sums[2, n] = 0.0

    for time in range(length):
        # The prior is already the state at time zero, so no transition leads into it.
        step, look = time - (start == 0), take(looks, time)
        if step == 0 or (step > 0 and len(moves) > 1):
            move = take(moves, step)
            list_nonzeros(work[at.MOVES], move)
        is_new = step == 0 or (step > 0 and len(shocks) > 1)
        if is_new and factorize(shock, take(shocks, step), work) < 0:
            return FAILED, 0
        if time == 0 or len(looks) > 1:
            list_nonzeros(work[at.LOOKS], look)
        if time == 0 or len(errors) > 1:
            rank = factorize(error, take(errors, time), work)
            if rank < 0:
                return FAILED, 0
            is_singular = rank < count
        for i in range(count):
            is_steady &= math.isnan(emissions[0, time, i]) == (kinds[i] == at.MISSING)
        if records and top + 2 * (size + count) * (size + count + width + 9) > tape.shape[1]:
            return TAPE_FULL, 0
        if records and time and not is_steady:
            top = _push_update(tape, top, count, covariance, columns, work)

        span = width + effects
        means, ahead = take(state, at.MEANS, size, span), take(work, at.AHEAD, size, span)
        if step < 0:
            combine(ahead, 0.0, 1.0, means)
            combine(predicted, 0.0, 1.0, covariance)
            for i in range(size):
                sizes[i] = vectors[at.SCALES, i]
        else:
            apply(ahead, move, work[at.MOVES], means)
            for i in range(size):
                drift = drifts[min(step, len(drifts) - 1), 0, i]
                if drift:
                    for n in range(width):
                        ahead[i, n] += drift
            if not is_steady:
                congruence(predicted, move, covariance, shock, work)
                add_sizes(sizes, move, work[at.MOVES], vectors[at.SCALES], shock)

        mixing, mixed = take(work, at.MIXING, effects, span), take(work, at.MIXED, size, span)
        # Testing for a merge costs as much as several steps.
        is_merged = effects > 0 and not free and (start + time) % 8 == 7
        if is_merged or (effects and reports):
            regression.solve(mixing, state)
            regression.mix(mixed, ahead, mixing)
            regression.add_uncertainty(predicted, ahead, effects, state, work)
            for i in range(size):
                is_merged &= (
                    total[i, i] <= _MOST_MERGED * predicted[i, i] + 1e-13 * FINER * sizes[i]
                )
        if is_merged:
            effects = vectors[at.COUNTS, 0] = 0
            means, ahead = take(state, at.MEANS, size, width), take(work, at.AHEAD, size, width)
            combine(ahead, 0.0, 1.0, take(work, at.MIXED, size, width))
            for i in range(size):
                sizes[i] += total[i, i] - predicted[i, i]
            combine(predicted, 0.0, 1.0, total)
        if reports:
            mean, spread = (mixed, total) if effects else (ahead, predicted)
            if is_steady and len(out.predicted_covariances):
                spread = out.predicted_covariances[0, time - 1]
            report(out.predicted_means, out.predicted_covariances, time, mean, spread)

        is_changed = not is_steady
        if is_changed:
            is_gap = True
            for i in range(count):
                kinds[i] = at.MISSING if math.isnan(emissions[0, time, i]) else at.RANDOM
                is_gap &= kinds[i] == at.MISSING
            log_scale = condition(predicted, look, is_singular, work)
            # Keeping the covariance that a steady update came from lets a stream make it again.
            if step >= 0 and not is_merged and is_near(predicted, covariance, scales):
                is_steady = is_fixed and not effects
            else:
                covariance, predicted = predicted, covariance
                for i in range(size):
                    # Lost digits show at the next emission, so a gap must not hide them.
                    held = min(sizes[i], vectors[at.SCALES, i]) if is_gap else 0.0
                    vectors[at.SCALES, i] = max(scales[i], held)

        span = width + effects
        residuals, innovations = (
            take(work, at.A, count, span),
            take(work, at.INNOVATIONS, count, span),
        )
        apply(residuals, look, work[at.LOOKS], ahead)
        for n in range(width):
            sums[0, n] = log_scale
        for i in range(count):
            bias = biases[min(time, len(biases) - 1), 0, i]
            for n in range(width):
                expected, emission = residuals[i, n] + bias, emissions[n, time, i]
                # Even a gap must show a bad model, whose NaN survives the zero that whitens it.
                residuals[i, n] = expected if kinds[i] == at.MISSING else expected - emission
                if resolution * abs(emission) * whitening[i, i] > 1:
                    sums[0, n] = math.nan
        multiply(innovations, 0.0, -1.0, whitening, residuals)
        if is_singular:
            _test_ties(sums[0], emissions[:, time], look, residuals, work)
        bounds = take(work, at.C, count, effects)
        if free:
            first, second = take(work, at.A, count, size), take(work, at.B, count, size)
            bound(first, whitening, look)
            if step >= 0:
                bound(second, first, move)
            bound(bounds, second if step >= 0 else first, means[:, width:])
        combine(means, 0.0, 1.0, ahead)
        multiply(means, 1.0, 1.0, gains.T, innovations)
        for i in range(size if effects else 0):
            for n in range(width, span):
                if abs(means[i, n]) <= 5e-14 * abs(ahead[i, n]):
                    means[i, n] = 0.0
        if records:
            top = push(tape, top, take(work, at.LISTS, 1, size if effects else 0))
            top = push(tape, top, innovations)
            top = push(tape, top, means) if len(columns) else top
            tape[0, top], top = is_changed, top + 1

        if effects:
            regressed, free = time + 1, _regress(width, bounds, state, work)
            if free < measured and (is_detailed or not free or time == length - 1):
                regression.solve(mixing, state)
                log_volume = regression.orthogonalize(mixing, vectors, False)
                for n in range(width):
                    sums[0, n] -= 0.5 * (log_volume - vectors[at.COUNTS, 1])
                vectors[at.COUNTS, 1], measured = log_volume, free
            if reports:
                regression.solve(mixing, state)
                regression.mix(mixed, means, mixing)
                regression.add_uncertainty(covariance, means, effects, state, work)
        for i in range(0 if effects else count):
            for n in range(width):
                sums[0, n] -= 0.5 * innovations[i, n] * innovations[i, n]
        for n in range(width):
            # Knuth's two-sum, as in `smcx.likelihood`.
            before, increment = sums[1, n], sums[0, n]
            sums[1, n] = after = before + increment
            sums[2, n] += (before - (after - (after - before))) + (increment - (after - before))
        if reports:
            mean, spread = (mixed, total) if effects else (means, covariance)
            report(out.filtered_means, out.filtered_covariances, time, mean, spread)
        for n in range(len(out.log_evidence_increments)):
            out.log_evidence_increments[n, time] = sums[0, n]
        for n in range(len(out.standardized_innovations)):
            for i in range(count):
                entry = innovations[i, n] if kinds[i] == at.RANDOM else math.nan
                out.standardized_innovations[n, time, i] = entry

    combine(take(state, at.COVARIANCE, size, size), 0.0, 1.0, covariance)
    for n in range(width):
        out.marginal_loglik[n] = sums[1, n] + (sums[2, n] if math.isfinite(sums[1, n]) else 0.0)
        for i in range(size):
            out.marginal_loglik[n] += 0.0 * state[at.MEANS, i, n] + 0.0 * covariance[i, i]
    return _push_update(tape, top, count, covariance, columns, work) if records else 0, regressed
