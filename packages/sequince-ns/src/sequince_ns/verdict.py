"""The findings of a finished loop, with every reason to doubt them."""

import math
from dataclasses import replace

import numpy as np

from sequince import weights
from sequince.errors import DensityError
from sequince.statistics import resamplers
from sequince_ns import tuning
from sequince_ns.gradient_stages import memberships
from sequince_ns.integration.census import Census
from sequince_ns.likelihood import Likelihood, Sample, Weighted, joined
from sequince_ns.loop import Loop, shortfall
from sequince_ns.nested.shells import Shells
from sequince_ns.proposal.coordinates import require_within_precision
from sequince_ns.results.findings import PARTIAL, Findings, Mode, SearchReport, WeightedSamples
from sequince_ns.search.searches import THINNED_ABOVE
from sequince_ns.state import State

_NEGLIGIBLE_SHARE = 1e-3
_MOST_UNCONFIRMED = 0.1
_FEWEST_SAMPLES, _LEAST_EFFICIENCY = 30, 0.1
_LEAST_EFFICIENCY_OF_A_LONG_RUN = 0.01
_SAMPLES_SO_FAR = 1000


def findings_of(state: State, loop: Loop) -> Findings:
    return _under_the_prior(_of_finished(state, loop), loop.stages.likelihood)


def _under_the_prior(findings: Findings, likelihood: Likelihood) -> Findings:
    """The loop takes a constraint for a zero of the likelihood, and so has not normalised it."""
    share = likelihood.share
    log_evidence, error = share.divide(findings.log_evidence, findings.log_evidence_error)
    return replace(
        findings,
        log_evidence=log_evidence,
        log_evidence_error=error,
        shells_suffice=findings.shells_suffice and not share.log,
        annotations=likelihood.annotations,
        share=(share.log, share.error),
    )


def _of_finished(state: State, loop: Loop) -> Findings:
    assert state.first is not None
    likelihood = loop.stages.likelihood
    warnings = [] if state.is_scouted else list(state.first.warnings)
    if state.is_constant:
        warnings.append(
            f"log_likelihood was {float(state.first.state.log_likelihood[0]):.6g} at all "
            f"{state.prior_draws:,} draws of the prior, so it is taken to be constant. If that "
            "value stands for a broken constraint, build the constraint into the prior."
        )
    if not (state.searched or state.references):
        return _of_shells(state, likelihood, warnings)
    rounds = state.rounds
    if not rounds.has_draws:
        raise DensityError(
            "No fresh draw had a finite likelihood, though the search's points did. The support "
            "may have no volume, as when a parameter must equal another exactly."
        )
    require_within_precision(likelihood.prior, _draws(state).points, rounds.shares)
    report, doubt = _report(state, loop), _doubt(state, loop)
    unconfirmed = sum(mode.mass for mode in report.modes if mode.num_searches < 2)
    if state.num_searches == tuning.MOST_SEARCHES and unconfirmed > _MOST_UNCONFIRMED:
        warnings.append(
            f"After {report.num_searches} searches, {unconfirmed:.0%} of the evidence lies in "
            "modes that only one of them found, so others were probably missed. Raise "
            "num_particles, or narrow the prior."
        )
    elif _is_underexplored(state, loop, report):
        warnings.append(
            "The likelihood shows signs of several peaks or a curved ridge, and max_calls allowed "
            "too little search. The evidence may be far too low. Raise max_calls."
        )
    if state.searched and loop.has_new_leads(state):
        warnings.append("max_calls left too few calls to climb from start. Raise max_calls.")
    return replace(
        _of_rounds(state, likelihood),
        log_evidence_error=max(rounds.error, shortfall(state)),
        warnings=(*warnings, doubt) if doubt else tuple(warnings),
        doubt=doubt,
        search=report,
        shells_suffice=not state.is_scouted and _has_one_part(state) and report.num_labellings == 1,
    )


def findings_so_far(state: State, likelihood: Likelihood) -> Findings:
    """Those of a run that is under way. Before any round, they are rough."""
    if state.rounds.has_draws:
        findings = _of_rounds(state, likelihood)
    else:
        found = _mass_so_far(state)
        log_masses = np.concatenate(
            [np.log(each.weights + 1e-300) + each.log_mass for each in found]
        )
        log_shares, so_far = weights.log_normalize(log_masses)
        rows, _ = resamplers.systematic(
            np.random.default_rng(0), np.exp(log_shares), _SAMPLES_SO_FAR
        )
        points, values = joined(*(each.sample for each in found)).take(rows)
        shares = np.full(len(rows), 1 / len(rows))
        posterior = WeightedSamples(likelihood.parameters(points), shares, values)
        log_evidence = float(so_far) if state.first and state.first.num_iterations else -math.inf
        findings = Findings(log_evidence, math.inf, 0, likelihood.prior.names, posterior, ())
    return replace(
        _under_the_prior(findings, likelihood),
        num_likelihood_calls=state.all_calls,
        warnings=(PARTIAL,),
        is_partial=True,
    )


def _mass_so_far(state: State) -> list[Weighted]:
    if state.proposal.parts:
        return [Weighted(part.sample, part.weights, part.log_mass) for part in state.proposal.parts]
    assert state.first is not None
    found, shells, live = [], Shells(state.first), state.first.state
    if shells.log_evidence > -math.inf:
        points, shares, values = shells.posterior()
        found.append(Weighted(Sample(points, values), shares, shells.log_evidence))
    if not state.first.complete:
        log_shares, log_mean = weights.log_normalize(
            np.asarray(live.log_weights + live.log_likelihood)
        )
        log_mass = float(log_mean) + float(state.first.context.log_normalizer)
        found.append(Weighted(Sample.of(live), np.exp(log_shares), log_mass))
    return found


def _draws(state: State) -> Sample:
    return joined(*(each.draws for each in state.rounds.rounds))


def _of_rounds(state: State, likelihood: Likelihood) -> Findings:
    rounds, draws = state.rounds, _draws(state)
    blobs = [each.blobs for each in rounds.rounds if each.blobs is not None]
    has_blobs = blobs and likelihood.evaluator.density.has_blobs
    posterior = WeightedSamples(
        likelihood.parameters(draws.points),
        rounds.shares,
        draws.log_likelihoods,
        np.concatenate(blobs) if has_blobs else None,
    )
    figures = rounds.log_evidence, rounds.error, state.num_calls, likelihood.prior.names
    return Findings(*figures, posterior, (), tail_index=rounds.tail_index, shells_suffice=False)


def _has_one_part(state: State) -> bool:
    """Whether one search's shells hold all the mass. In many dimensions they are thinned."""
    least = state.proposal.log_evidence + math.log1p(-_NEGLIGIBLE_SHARE)
    is_whole = state.ndim <= THINNED_ABOVE
    return is_whole and len(state.searched) == 1 and state.proposal.parts[0].log_mass > least


def _is_underexplored(state: State, loop: Loop, report: SearchReport) -> bool:
    if loop.stages.budget.max_calls == math.inf or state.references:
        return False
    has_many = state.is_rugged or len(report.modes) > 1
    has_many |= state.has_valleys and not state.num_searches
    return has_many and state.num_searches < tuning.MOST_SEARCHES and not loop.is_settled(state)


def _of_shells(state: State, likelihood: Likelihood, warnings: list[str]) -> Findings:
    assert state.first is not None
    prior, shells = likelihood.prior, Shells(state.first)
    points, shares, values = shells.posterior()
    require_within_precision(prior, points, shares)
    if any(state.first.history("hit_sweep_limit")):
        warnings.append(
            "The Markov chains did not mix at some levels, so the evidence may be biased. Leave "
            "precision at its default, which does not need them to."
        )
    posterior = WeightedSamples(likelihood.parameters(points), shares, values, state.shell_blobs)
    return Findings(
        shells.log_evidence, shells.error, state.num_calls, prior.names, posterior, tuple(warnings)
    )


def _report(state: State, loop: Loop) -> SearchReport:
    masses, peaks, counts = _census_of_peaks(state) if state.references else loop.census(state)
    points = loop.stages.likelihood.parameters(peaks.points)
    # A mode that no search's own particles reached was found by following up one of them.
    rows = masses.tolist(), points, peaks.log_likelihoods.tolist()
    modes = tuple(map(Mode, *rows, np.maximum(counts, 1).tolist()))
    basin = -math.log(0.05) / state.prior_draws
    figures = state.num_searches, state.is_rugged, basin, len(state.proposal.group)
    return SearchReport(modes, *figures, state.num_climbs)


def _census_of_peaks(state: State) -> Census:
    draws = _draws(state)
    labels = np.zeros(draws.size, int)
    if len(state.references) > 1:
        labels = memberships(state, draws.points).argmax(axis=1)
    masses = np.bincount(labels, state.rounds.shares)
    order = np.argsort(-masses)[: np.count_nonzero(masses)]
    peaks = joined(*(draws.take(labels == mode).best() for mode in order))
    return Census(masses[order], peaks, np.array([len(state.peaks[mode][1]) for mode in order]))


def _doubt(state: State, loop: Loop) -> str | None:
    is_spent = state.num_calls > loop.stages.budget.for_exploring
    remedy = "Raise max_calls." if is_spent else "Raise max_refinement_calls."
    if state.references:
        remedy += " If the model has a funnel, write it non-centred, or pass gradient=False."
    if gap := shortfall(state):
        return (
            f"Importance sampling found {gap:.2g} nats less than nested sampling did, so it may "
            "lack a mode. The error bar spans both. Raise num_particles."
        )
    if state.rounds.has_heavy_tail:
        return (
            "The importance weights have a heavy tail (Pareto index "
            f"{state.rounds.tail_index:.2f}), so the evidence may be too low by more than its "
            f"error bar. {remedy}"
        )
    assert loop.stages.goal is not None
    has_given_up = state.rounds.error > 2 * loop.stages.goal.precision
    efficiency = _LEAST_EFFICIENCY if is_spent else _LEAST_EFFICIENCY_OF_A_LONG_RUN
    if (is_spent or has_given_up) and (
        state.rounds.ess < _FEWEST_SAMPLES + efficiency * state.rounds.size
    ):
        return (
            f"Importance sampling kept {state.rounds.ess:.0f} effective samples of "
            f"{state.rounds.size:,} draws, so it has not learnt the posterior's shape, and the "
            f"evidence may be too low by more than its error bar. {remedy}"
        )
    return None
