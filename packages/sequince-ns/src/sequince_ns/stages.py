"""The steps of `sample`. Each takes the state and a generator, and returns the next state."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from sequince.arrays.types import HostArray
from sequince.errors import DensityError
from sequince.smc import SMCResult
from sequince.statistics import resamplers
from sequince.steps.mutation import AdaptiveMutation
from sequince_ns import tuning
from sequince_ns.budget import Budget
from sequince_ns.integration.bending import bent
from sequince_ns.integration.growing import Grower, pruned
from sequince_ns.integration.parts import Proposal
from sequince_ns.integration.rounds import Goal, Rounds
from sequince_ns.likelihood import Likelihood, OutOfCalls, Sample, Weighted, joined
from sequince_ns.nested.shells import Shells
from sequince_ns.proposal.coordinates import Coordinates, require_within_precision
from sequince_ns.search.ascent import sample_around
from sequince_ns.search.climbing import tempered
from sequince_ns.search.harmonics import harmonics
from sequince_ns.search.landscape import NOISE_CALLS, NOTABLE_NOISE, measure_noise, scan_axes
from sequince_ns.search.leads import bumps, cut_off
from sequince_ns.search.replenishing import FOUND_RUGGED
from sequince_ns.search.scouting import scout_peaks
from sequince_ns.search.searches import CUT_SHORT, SWEEP_BATCH, Search, sweep_prior
from sequince_ns.search.symmetry import find_swaps
from sequince_ns.state import State

_KEPT_OF_A_SEARCH = 3000
_LARGEST_SWEEP = 2**22
_SCOUTS_LEADS = 12
_CLIMBING_SHARE, _SWAPS_SHARE = 0.48, 0.01
_AMPLE_CALLS = 10_000
"""For each parameter. With fewer left, leads are climbed one at a time, by the cheaper method."""


@dataclass(frozen=True)
class Stages:
    likelihood: Likelihood
    coordinates: Coordinates
    upper_bound: float | None
    num_particles: int
    goal: Goal | None
    """None for nested sampling alone."""
    budget: Budget
    leads: HostArray
    """The user's starting points, which may have no rows."""
    save: Callable[[State], None]

    def plan(self, state: State) -> Search:
        """The search that is under way, or else the next."""
        size = self.num_particles
        if self.goal is not None and state.is_rugged:
            size = int(size * tuning.FIRST_POPULATION * tuning.GROWTH**state.num_searches)
            size = max(size, AdaptiveMutation.fewest_particles(self.likelihood.prior.ndim))
        return Search(
            self.likelihood,
            self.coordinates,
            self.upper_bound,
            "chains" if self.goal is None else "moves" if state.is_rugged else "draws",
            min(size, state.most_particles or size),
            state.noise,
            state.swaps,
        )

    def unstarted(self, state: State) -> State:
        """With a first search that has no levels, for a result from before there was any."""
        return replace(state, first=self.plan(state).unstarted())

    def scout(self, state: State, rng: np.random.Generator) -> State:
        """A few draws of the prior, in place of a first search."""
        search = replace(self.plan(state), method="none", size=self.budget.first_draws)
        # With leads, there is no need to draw on and on in search of the support.
        self.likelihood.limit = self.budget.for_searching(0) / (3 if len(self.leads) else 1)
        start = search.draw_start(rng)
        self.likelihood.limit = self.budget.for_exploring
        state = replace(state, prior_draws=start.size)
        return self._scouted(state, joined(start, self._lead_above(start)), rng)

    def _scouted(self, state: State, start: Sample, rng: np.random.Generator) -> State:
        try:
            first = replace(self.plan(state), method="none").run(start, rng, lambda _: None)
        except DensityError as error:
            error.add_note("Give a point of finite likelihood as start, or raise max_calls.")
            raise
        return self._surveyed(replace(state, first=first, is_scouted=True), start, rng, scans=False)

    def _lead_above(self, draws: Sample) -> Sample:
        """Where all the draws lie on one plateau, the best of the leads if that is higher."""
        best = self.likelihood.at(self.leads[: 0 if draws.num_above_floor else None]).best()
        return best.take(best.log_likelihoods > draws.log_likelihoods[0])

    def _climb(self, leads: Sample, state: State, rng: np.random.Generator) -> State:
        """From the best of the scout's draws and `leads`, and then from the next best."""
        assert state.first is not None
        shells = Shells(state.first)
        drawn, log_mass = Sample(*shells.posterior()[::2]), shells.log_evidence
        state = replace(state, searched=(drawn,))
        with suppress(OutOfCalls):
            most = _SWAPS_SHARE * self.budget.max_calls
            state = replace(state, swaps=find_swaps(self.likelihood, drawn.best(4), most))
        grower = replace(self._grower(state, rng), search=0)
        leads = joined(leads.best(leads.size), drawn.best(_SCOUTS_LEADS))
        calls = _CLIMBING_SHARE * self.budget.max_calls
        scouted = scout_peaks(self.likelihood, leads, calls, state.noise, rng)
        proposal = state.proposal
        # Rounds cannot do without a fit to the highest peak, so it may take some of their calls.
        self.likelihood.limit = (3 * self.budget.for_exploring + self.budget.max_calls) / 4
        with suppress(OutOfCalls):
            for summit in scouted.summits:
                for found in sample_around(self.likelihood, summit, rng):
                    proposal = grower.add(proposal, found, 0.3)
        # The draws themselves show mass that lies nowhere near a peak, as in a funnel.
        shares = tempered(drawn.log_likelihoods[None])[0][0]
        if not proposal.parts or log_mass > proposal.log_evidence - 3:
            proposal = grower.add(proposal, Weighted(drawn, shares, log_mass))
        return replace(
            state,
            proposal=proposal,
            num_climbs=scouted.num_climbs,
            is_rugged=scouted.is_rugged,
            has_valleys=scouted.has_valleys,
        )

    def follow(self, state: State, rng: np.random.Generator) -> State:
        """Climb from those of the user's points that no known mode explains."""
        state = replace(state, followed=self.leads)
        leads = Sample(self.leads[:0], np.empty(0))
        with suppress(OutOfCalls):
            leads = self.likelihood.at(self.leads)
        leads = leads.take(leads.log_likelihoods > -math.inf)
        if not state.searched:
            return self._climb(leads, state, rng)
        grower, proposal = replace(self._grower(state, rng), search=0), state.proposal
        with suppress(OutOfCalls):
            while leads.size:
                near = proposal.nearest(leads.points)
                is_neglected = proposal.neglect(leads) > math.log(tuning.NEGLECT)
                others = cut_off(self.likelihood, leads.take(~is_neglected), near[~is_neglected])
                leads = joined(leads.take(is_neglected), others)
                leads = leads.best(leads.size)
                proposal = grower.climb_from(proposal, leads.take(slice(1)))
                leads = leads.take(slice(1, None))
        return _grown(state, proposal)

    def search(self, state: State, rng: np.random.Generator) -> State:
        start: Sample | SMCResult | None = state.latest
        if start is None:
            try:
                state, start = self._started(state, rng)
            except OutOfCalls:
                return replace(state, spent=self.budget.max_calls)
            # Climbs may reach a support that is too small for a search to get a foothold on.
            given_up = replace(state, spent=self.budget.max_calls)
            if state.is_scouted and start.num_above_floor <= start.points.shape[1]:
                return given_up
            if not state.searched and (lead := self._lead_above(start)).size:
                few = start.take(slice(self.budget.first_draws))
                return self._scouted(given_up, joined(few, lead), rng)
        # A search may take several jobs, so its own count stands for the calls that this one saw.
        before = (
            self.likelihood.num_calls - start.size if isinstance(start, Sample) else state.num_calls
        )

        self.likelihood.num_spared = 0 if isinstance(start, Sample) else state.num_spared

        def with_run(run: SMCResult) -> State:
            counted = replace(state, num_calls=before, num_spared=self.likelihood.num_spared)
            return replace(counted, later=run) if state.searched else replace(counted, first=run)

        limit = self.budget.for_searching(before)
        run = self.plan(state).run(start, rng, lambda run: self.save(with_run(run)), limit)
        if not run.context.metadata.get(CUT_SHORT):
            checks = NOISE_CALLS * run.num_iterations if state.noise > NOTABLE_NOISE else 0
            made = run.num_likelihood_calls - self.likelihood.num_spared
            self.likelihood.num_calls = before + made + checks
        return with_run(run)

    def _started(self, state: State, rng: np.random.Generator) -> tuple[State, Sample]:
        state = replace(state, most_particles=None)
        if state.searched:
            size = self.budget.affordable(state, self.plan(state).size)
            state = replace(state, most_particles=size)
        start = self.plan(state).draw_start(rng)
        state = replace(state, prior_draws=state.prior_draws + start.size)
        if not state.num_searches:
            was_rugged = state.is_rugged
            state = self._surveyed(state, start, rng, scans=self.goal is not None)
            if state.searched and state.is_rugged and not was_rugged:
                size = self.budget.affordable(state, self.plan(state).size)
                state = replace(state, most_particles=size or state.most_particles)
        return state, start

    def _surveyed(
        self, state: State, start: Sample, rng: np.random.Generator, *, scans: bool
    ) -> State:
        if start.log_likelihoods.min() == start.log_likelihoods.max():
            return replace(state, is_constant=not state.searched or state.is_constant)
        state = replace(state, noise=measure_noise(self.likelihood, start), is_constant=False)
        if not scans:
            return state
        rugged, _ = scan_axes(self.likelihood, start.best(2).points, state.noise, rng)
        swaps = find_swaps(self.likelihood, start.best(4))
        return replace(state, is_rugged=rugged or state.is_rugged, swaps=swaps)

    def take_in(self, state: State, rng: np.random.Generator) -> State:
        """Give the proposal the modes that the latest search leads to."""
        assert state.latest is not None
        prior, shells = self.likelihood.prior, Shells(state.latest)
        points, shares, values = shells.posterior()
        require_within_precision(prior, points, shares)
        dead = Sample(points, values)
        if state.latest.context.metadata.get(FOUND_RUGGED):
            state = replace(state, is_rugged=True)
        rows = np.unique(resamplers.systematic(rng, shares**0.3, _KEPT_OF_A_SEARCH)[0])
        state = replace(state, searched=(*state.searched, joined(dead.best(), dead.take(rows))))
        grower, found = self._grower(state, rng), Weighted(dead, shares, shells.log_evidence)
        proposal = state.proposal
        if state.is_rugged:
            # A peak and the noise around it are too unlike to share one part.
            with suppress(OutOfCalls):
                proposal = grower.climb_from(proposal, dead.best())
            proposal = grower.add(proposal, found)
            with suppress(OutOfCalls):
                state, proposal = self._with_harmonics(state, proposal, grower)
        elif proposal.parts:
            proposal = grower.add(proposal, found)
        else:
            # The shells of a first search are no sign that it missed anything.
            proposal = replace(grower, search=0).add(proposal, found)
            plain = self.coordinates.for_chains
            parts = tuple(bent(part, plain, self.likelihood, rng) for part in proposal.parts)
            proposal = replace(proposal, parts=parts)
        with suppress(OutOfCalls):
            if not state.is_rugged:
                proposal = grower.climb_from(proposal, bumps(dead, prior.flat_columns))
                bulk = np.quantile(values, 0.01, weights=shares, method="inverted_cdf")
                proposal = grower.reopen(proposal, dead, bulk)
                # Peaks may show only once the other parameters are near their best values.
                rugged, scans = scan_axes(self.likelihood, dead.best().points, state.noise, rng)
                state, dead = replace(state, is_rugged=rugged), joined(dead, scans)
            proposal = grower.follow(proposal, dead)
            if size := self._sweep_size(state):
                swept, grower = sweep_prior(self.likelihood, size, rng), replace(grower, search=0)
                state = replace(state, prior_draws=state.prior_draws + swept.size)
                proposal = grower.climb_from(proposal, bumps(swept, prior.flat_columns))
                proposal = grower.follow(proposal, swept)
        largest = max(state.largest_search, state.most_particles or self.num_particles)
        return replace(_grown(state, proposal), later=None, round_calls=0, largest_search=largest)

    def _with_harmonics(
        self, state: State, proposal: Proposal, grower: Grower
    ) -> tuple[State, Proposal]:
        """Climb from multiples of the latest search's best period, and credit it with the peaks."""
        *earlier, reached = state.searched
        leads = harmonics(self.likelihood, reached.best().points[0], state.noise, grower.rng)
        peaks = replace(grower, num_leads=tuning.HARMONIC_LEADS).peaks_above(proposal, leads)
        reached = joined(reached, *(peak.sample.best() for peak in peaks))
        return replace(state, searched=(*earlier, reached)), grower.add_peaks(proposal, peaks)

    def _sweep_size(self, state: State) -> int:
        """Only many draws find a narrow mode to which no slope leads. A batch makes them cheap."""
        ndim, is_batched = self.likelihood.prior.ndim, self.likelihood.evaluator.density.is_batched
        if state.is_rugged or state.num_searches > 1 or ndim > tuning.SWEEP_DIMENSIONS:
            return 0
        size = min(self.num_particles * min(2 ** (ndim + 4), 512), _LARGEST_SWEEP)
        # The sweep comes in whole batches.
        return is_batched * int(max(min(size, 0.7 * self.likelihood.calls_left - SWEEP_BATCH), 0))

    def integrate(self, size: int, state: State, rng: np.random.Generator) -> State:
        """One round of importance sampling."""
        assert self.goal is not None
        before, self.likelihood.limit = self.likelihood.num_calls, self.budget.max_calls
        proposal = state.proposal.refitted(self.coordinates.for_refining)
        rounds, proposal = state.rounds.extended(proposal, self.likelihood, size, rng)
        # A part that is there already costs less than a new one.
        proposal = pruned(proposal, tuning.NEGLIGIBLE * self.goal.precision / 5)
        calls = state.round_calls + self.likelihood.num_calls - before
        state = replace(state, rounds=rounds, proposal=proposal, round_calls=calls)
        # A new mode restarts the estimate, which needs calls to be left.
        self.likelihood.limit = self.budget.for_exploring
        if calls <= self.goal.max_calls / 2:
            with suppress(OutOfCalls):
                heavy = rounds.rounds[-1].heavy_draws()
                return _grown(state, self._grower(state, rng).follow(state.proposal, heavy))
        return state

    def _grower(self, state: State, rng: np.random.Generator) -> Grower:
        assert self.goal is not None
        tolerated = tuning.NEGLECT
        if state.num_searches > tuning.AGREEING_SEARCHES and state.rounds.has_draws:
            # Where no fit is efficient, as with a faint last planet, most of the mass has high
            # weights. Each search would then seem to find all of it anew.
            efficiency = np.median([each.efficiency for each in state.rounds.rounds])
            tolerated = np.clip(10 / efficiency, tolerated, 100 * tolerated)
        return Grower(
            self.likelihood,
            self.coordinates.for_refining,
            state.swaps,
            len(state.searched),
            tuning.RUGGED_LEADS if state.is_rugged else tuning.SMOOTH_LEADS,
            tuning.NEGLIGIBLE * self.goal.precision,
            rng,
            self.likelihood.calls_left < _AMPLE_CALLS * self.likelihood.prior.ndim,
            tolerated,
            state.noise,
        )

    def collect_blobs(self, state: State, rng: np.random.Generator) -> State:
        """Call the likelihood again at the shells' particles, since their chains keep no blobs."""
        assert state.first is not None
        points = Shells(state.first).posterior()[0]
        blobs = self.likelihood.with_blobs(points)[1]
        return replace(state, shell_blobs=np.full(len(points), np.nan) if blobs is None else blobs)


def _grown(state: State, proposal: Proposal) -> State:
    """With a larger proposal. Rounds that lacked a mode of any weight no longer count."""
    if state.rounds.has_draws:
        added = proposal.log_evidence - state.proposal.log_evidence
        is_same = len(proposal.group) == len(state.proposal.group)
        if not (is_same and added < min(state.rounds.error / 3, tuning.NEW_MASS)):
            state = replace(state, rounds=Rounds())
    return replace(state, proposal=proposal)
