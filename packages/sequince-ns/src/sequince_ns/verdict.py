"""The findings of a finished loop, with every reason to doubt them."""

import math

import numpy as np

from sequince.arrays.types import HostArray
from sequince.errors import DensityError
from sequince_ns import tuning
from sequince_ns.likelihood import joined
from sequince_ns.loop import Loop, shortfall
from sequince_ns.nested.shells import Shells
from sequince_ns.proposal.coordinates import require_within_precision
from sequince_ns.results.findings import Findings, Mode, SearchReport, WeightedSamples
from sequince_ns.state import State

_NEGLIGIBLE_SHARE = 1e-3
_MOST_UNCONFIRMED = 0.1


def findings_of(state: State, loop: Loop) -> Findings:
    assert state.first is not None
    prior, warnings = loop.likelihood.prior, list(state.first.warnings)
    if state.is_constant:
        warnings.append(
            f"log_likelihood was {float(state.first.state.log_likelihood[0]):.6g} at all "
            f"{state.prior_draws:,} draws of the prior, so it is taken to be constant. If that "
            "value stands for a broken constraint, build the constraint into the prior."
        )
    if not state.searched:
        return _of_shells(state, loop, warnings)
    rounds = state.rounds
    if not rounds.has_draws:
        raise DensityError(
            "No fresh draw had a finite likelihood, though the search's points did. The support "
            "may have no volume, as when a parameter must equal another exactly."
        )
    draws = joined(*(each.draws for each in rounds.rounds))
    require_within_precision(prior, draws.points, rounds.shares)
    samples = loop.likelihood.parameters(draws.points)
    report, doubt = _report(state, loop), _doubt(state)
    unconfirmed = sum(mode.mass for mode in report.modes if mode.num_searches < 2)
    if len(state.searched) == tuning.MOST_SEARCHES and unconfirmed > _MOST_UNCONFIRMED:
        warnings.append(
            f"After {report.num_searches} searches, {unconfirmed:.0%} of the evidence lies in "
            "modes that only one of them found, so others were probably missed. Raise "
            "num_particles, or narrow the prior."
        )
    first = state.proposal.parts[0]
    is_alone = first.log_mass > state.proposal.log_evidence + math.log1p(-_NEGLIGIBLE_SHARE)
    return Findings(
        log_evidence=rounds.log_evidence,
        log_evidence_error=max(rounds.error, shortfall(state)),
        num_likelihood_calls=state.num_calls,
        names=prior.names,
        posterior=WeightedSamples(
            samples, rounds.shares, draws.log_likelihoods, _blobs(state, loop)
        ),
        warnings=(*warnings, doubt) if doubt else tuple(warnings),
        doubt=doubt,
        tail_index=rounds.tail_index,
        search=report,
        shells_suffice=is_alone and len(state.searched) == report.num_labellings == 1,
    )


def _of_shells(state: State, loop: Loop, warnings: list[str]) -> Findings:
    assert state.first is not None
    prior, shells = loop.likelihood.prior, Shells(state.first)
    points, shares, values = shells.posterior()
    require_within_precision(prior, points, shares)
    if any(state.first.history("hit_sweep_limit")):
        warnings.append(
            "The Markov chains did not mix at some levels, so the evidence may be biased. Leave "
            "precision at its default, which does not need them to."
        )
    posterior = WeightedSamples(
        loop.likelihood.parameters(points), shares, values, state.shell_blobs
    )
    return Findings(
        shells.log_evidence, shells.error, state.num_calls, prior.names, posterior, tuple(warnings)
    )


def _report(state: State, loop: Loop) -> SearchReport:
    masses, peaks, counts = loop.census(state)
    # A mode that no search's own particles reached was found by following up one of them.
    rows = masses.tolist(), loop.likelihood.parameters(peaks.points), peaks.log_likelihoods.tolist()
    modes = tuple(map(Mode, *rows, np.maximum(counts, 1).tolist()))
    basin = -math.log(0.05) / state.prior_draws
    return SearchReport(
        modes, len(state.searched), state.is_rugged, basin, len(state.proposal.group)
    )


def _doubt(state: State) -> str | None:
    if gap := shortfall(state):
        return (
            f"Importance sampling found {gap:.2g} nats less than nested sampling did, so it may "
            "lack a mode. The error bar spans both. Raise num_particles."
        )
    if state.rounds.has_heavy_tail:
        return (
            "The importance weights have a heavy tail (Pareto index "
            f"{state.rounds.tail_index:.2f}), so the evidence may be too low by more than its "
            "error bar. Raise max_refinement_calls."
        )
    return None


def _blobs(state: State, loop: Loop) -> HostArray | None:
    blobs = [each.blobs for each in state.rounds.rounds if each.blobs is not None]
    return np.concatenate(blobs) if blobs and loop.likelihood.evaluator.density.has_blobs else None
