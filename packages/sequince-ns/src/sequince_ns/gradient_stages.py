"""The steps of `sample` for many parameters: fit each peak, then anneal from the fits."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sequince import weights
from sequince.arrays.types import HostArray
from sequince.model.gradients import ValueAndGradient
from sequince.model.priors import log_standard_normal
from sequince.proposals.mean_field import LogPosterior, Peak, are_apart, fit_peak
from sequince_ns.budget import Budget
from sequince_ns.gradients.annealing import anneal, first_schedule, improved, shortfall
from sequince_ns.gradients.references import Reference, bounds_of, with_bend, with_correlations
from sequince_ns.integration.rounds import Goal, Round, Rounds
from sequince_ns.likelihood import Likelihood, OutOfCalls, Sample
from sequince_ns.nested.shells import Shells
from sequince_ns.state import Stage, State

QUIET_CLIMBS = 6
"""Climbing stops once so many in a row have found no new peak."""
MOST_PEAKS = 8
"""With more, the likelihood is rugged, and is left to the searches."""
_DEEPEST_PEAK = 30.0
"""In nats below the best."""
_LEAD_WIDTH = 1e-5
"""A climb from one of the user's points starts this narrow, since the point may mark a spike."""
_TUNING_DRAWS, _FEWEST_DRAWS = 96, 500
_FURTHEST = 37.0
"""Beyond this z, a prior's quantiles underflow."""


@dataclass(frozen=True)
class GradientStages:
    likelihood: Likelihood
    gradient: ValueAndGradient
    goal: Goal
    budget: Budget

    def suits(self, state: State) -> bool:
        has_failed = state.num_climbs >= QUIET_CLIMBS and not state.peaks
        return state.is_scouted and not (
            state.searched or has_failed or len(state.peaks) > MOST_PEAKS
        )

    def next_stage(self, state: State, leads: HostArray) -> tuple[str, Stage] | None:
        if not state.references:
            newest = max((climbs[0] for _, climbs in state.peaks), default=0)
            wanted = max(newest, min(len(leads), 2 * MOST_PEAKS)) + QUIET_CLIMBS
            cost = state.num_calls / max(state.num_climbs, 1)
            has_calls = state.num_calls + cost < self.budget.max_calls / 3
            if not state.peaks or (state.num_climbs < wanted and has_calls):
                return "climbing", partial(self._climb, leads)
            return "fitting", self._correlate
        calls = min(
            self.goal.max_calls - state.round_calls, self.budget.max_calls - state.num_calls
        )
        cost = max(len(schedule.temperatures) for _, schedule in state.references)
        if state.is_tuning:
            return "tuning", partial(self._tune, calls)
        most = int(calls // cost)
        if not state.rounds.rounds:
            size = max(_FEWEST_DRAWS, self.goal.effective_samples // 4)
            return "annealing", partial(self._anneal, min(size, most // 2))
        more = max(state.rounds.shortfall(self.goal) - 1, 0) * state.rounds.size
        size = int(min(max(1.1 * more, _FEWEST_DRAWS), 2 * state.rounds.size, most))
        return (
            ("annealing", partial(self._anneal, size)) if more and size >= _TUNING_DRAWS else None
        )

    @np.errstate(all="ignore")
    def _log_posterior(self, normal: HostArray) -> tuple[HostArray, HostArray]:
        """A trajectory that diverges reaches values that are not finite. They count as zero."""
        self.likelihood.require_calls(len(normal))
        is_sane = np.abs(normal).max(axis=1) < _FURTHEST
        normal = normal if is_sane.all() else np.where(is_sane[:, None], normal, 0)
        points, pull_back = self.likelihood.prior.from_normal_with_pullback(normal)
        values, slopes = self.gradient(points)
        self.likelihood.count(len(normal))
        values, slopes = values + log_standard_normal(normal), pull_back(slopes) - normal
        is_sane &= np.isfinite(values + slopes.sum(axis=1))
        slopes[~is_sane] = 0
        return np.where(is_sane, values, -math.inf), slopes

    def _climb(self, leads: HostArray, state: State, rng: np.random.Generator) -> State:
        assert state.first is not None
        drawn = Sample(*Shells(state.first).posterior()[::2])
        leads = leads[: 2 * MOST_PEAKS]
        starts = np.concatenate([leads, drawn.best(drawn.size).points])
        place = state.num_climbs % len(starts)
        fit = partial(fit_peak, width=_LEAD_WIDTH) if place < len(leads) else fit_peak
        number, peaks = state.num_climbs + 1, list(state.peaks)
        try:
            peak = fit(self._log_posterior, starts[place], rng)
            for row, (known, climbs) in enumerate(peaks if peak.bound > -math.inf else ()):
                if not are_apart(self._log_posterior, peak, known, rng):
                    peaks[row] = max(peak, known, key=_bound), (*climbs, number)
                    break
            else:
                peaks.append((peak, (number,)))
        except OutOfCalls:
            pass
        least = max((peak.bound for peak, _ in peaks), default=0) - _DEEPEST_PEAK
        peaks = [(peak, climbs) for peak, climbs in peaks if peak.bound > max(least, -math.inf)]
        return replace(state, peaks=tuple(peaks), num_climbs=number)

    def _correlate(self, state: State, rng: np.random.Generator) -> State:
        self.likelihood.limit = self.budget.max_calls
        calls = self.likelihood.calls_left / 3 / len(state.peaks)
        fits = [with_correlations(self._log_posterior, peak, calls, rng) for peak, _ in state.peaks]
        self.likelihood.limit = self.likelihood.num_calls + self.likelihood.calls_left / 3
        with suppress(OutOfCalls):
            for row, (peak, _) in enumerate(state.peaks):
                if not any(fit.explains(fits[row], self._log_posterior) for fit in fits[:row]):
                    fits[row] = with_bend(self._log_posterior, peak, fits[row], rng)
        self.likelihood.limit = self.budget.max_calls
        if len(fits) > 1 and any(fit.bend for fit in fits):
            state, fits = _merged(state, fits, self._log_posterior, rng)
        references = tuple((fit, first_schedule()) for fit in fits)
        return replace(state, references=references, is_tuning=True)

    def _tune(self, calls: float, state: State, rng: np.random.Generator) -> State:
        """Try each schedule on a few draws, which are then dropped."""
        self.likelihood.limit, before = self.budget.max_calls, self.likelihood.num_calls
        most_steps = max(int(calls / (4 * _FEWEST_DRAWS * len(state.references))), 1)
        references, is_tuning = [], False
        for reference, schedule in state.references:
            steps = len(schedule.temperatures) - 1
            size = int(min(_TUNING_DRAWS, calls / 4 / steps / len(state.references))) + 1
            tried = anneal(self._log_posterior, reference, schedule, size, rng)
            references.append((reference, improved(schedule, tried, most_steps)))
            is_tuning |= shortfall(schedule, tried) > 2 and steps < 0.7 * most_steps
        calls = state.round_calls + self.likelihood.num_calls - before
        return replace(state, references=tuple(references), is_tuning=is_tuning, round_calls=calls)

    def _anneal(self, size: int, state: State, rng: np.random.Generator) -> State:
        """One round. A chain may cross to another peak, so the references share its weight."""
        self.likelihood.limit, before = self.budget.max_calls, self.likelihood.num_calls
        bounds = np.array([peak.bound for peak, _ in state.peaks])
        shares = 0.7 * weights.normalize(bounds) + 0.3 / len(bounds)
        found, references = [], list(state.references)
        for row, count in enumerate(rng.multinomial(size, shares)):
            if not count:
                continue
            reference, schedule = references[row]
            annealed = anneal(self._log_posterior, reference, schedule, count, rng)
            log_weights = annealed.log_weights - math.log(shares[row])
            if len(bounds) > 1:
                log_weights += np.log(memberships(state, annealed.points)[:, row] + 1e-300)
            found.append((annealed.points, annealed.log_posteriors, log_weights))
        points, values, log_weights = map(np.concatenate, zip(*found, strict=True))
        kept = log_weights > -math.inf
        draws = Sample(points, values - log_standard_normal(points)).take(kept)
        has_blobs = self.likelihood.evaluator.density.has_blobs
        blobs = self.likelihood.with_blobs(draws.points)[1] if has_blobs else None
        rounds = Rounds((*state.rounds.rounds, Round(draws, log_weights[kept], blobs, size, size)))
        calls = state.round_calls + self.likelihood.num_calls - before
        return replace(state, rounds=rounds, round_calls=calls)


def memberships(state: State, points: HostArray) -> HostArray:
    """Each reference's share of each point, shape (point, reference)."""
    return weights.normalize(np.stack([fit.log_density(points) for fit, _ in state.references], 1))


def _merged(
    state: State, fits: list[Reference], log_posterior: LogPosterior, rng: np.random.Generator
) -> tuple[State, list[Reference]]:
    """Climbs stall at several places on one curved ridge. The best fit stands for them all."""
    bounds = bounds_of(log_posterior, fits, rng)
    climbs: dict[int, tuple[int, ...]] = {}
    for row in np.argsort(-bounds)[: np.count_nonzero(bounds >= bounds.max() - _DEEPEST_PEAK)]:
        same = next((kept for kept in climbs if fits[kept].explains(fits[row], log_posterior)), row)
        climbs[same] = tuple(sorted(climbs.get(same, ()) + state.peaks[row][1]))
    peaks = [
        (state.peaks[row][0]._replace(bound=float(bounds[row])), climbs[row]) for row in climbs
    ]
    return replace(state, peaks=tuple(peaks)), [fits[row] for row in climbs]


def _bound(peak: Peak) -> float:
    return peak.bound
