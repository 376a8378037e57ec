"""The loop of `sample`: search, weigh what was found, and stop when searching adds nothing.

A search only has to touch each mode. The evidence comes from importance sampling on fresh draws,
which cannot be far too high except by rare chance, and is too low only if a mode is missing.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from sequince.smc import SMCResult
from sequince.statistics import resamplers
from sequince.steps.mutation import AdaptiveMutation
from sequince_ns import tuning
from sequince_ns.integration.census import Census, take_census
from sequince_ns.integration.growing import Grower, pruned
from sequince_ns.integration.parts import Proposal
from sequince_ns.integration.rounds import Goal, Rounds
from sequince_ns.likelihood import Likelihood, Sample, Weighted, joined
from sequince_ns.nested.shells import LARGEST_GAP, Shells
from sequince_ns.proposal.coordinates import Coordinates, require_within_precision
from sequince_ns.search.landscape import NOISE_CALLS, NOTABLE_NOISE, measure_noise, scan_axes
from sequince_ns.search.leads import bumps
from sequince_ns.search.moves import RuggedMoves
from sequince_ns.search.replenishing import FOUND_RUGGED
from sequince_ns.search.searches import Search, sweep_prior
from sequince_ns.search.symmetry import find_swaps
from sequince_ns.state import State

Stage: TypeAlias = Callable[[State, np.random.Generator], State]

_EXACT = 1e-6
"""An error so small that the likelihood must be flat, which leaves nothing to refine."""
_KEPT_OF_A_SEARCH = 3000
_LARGEST_SWEEP = 2**22


@dataclass(frozen=True)
class Loop:
    likelihood: Likelihood
    coordinates: Coordinates
    upper_bound: float | None
    seed: int
    num_particles: int
    goal: Goal | None
    """None for nested sampling alone."""
    save: Callable[[State], None]

    def require_resumable(self, state: State) -> None:
        if state.first is not None:
            was_rugged = state.first.pipeline[-2].startswith(RuggedMoves.saved_name)
            self.plan(replace(state, is_rugged=was_rugged, searched=())).require_made(state.first)

    def run(self, state: State, announce: Callable[[str], object]) -> State:
        while stage := self._next_stage(state):
            searching = f"search {len(state.searched) + 1}"
            announce(searching if stage in (self._search, self._take_in) else "integrating")
            state = stage(state, np.random.default_rng([self.seed, state.step]))
            state = replace(self._counted(state), step=state.step + 1)
            self.save(state)
        return state

    def _next_stage(self, state: State) -> Stage | None:
        if state.first is None or not (state.latest or state.first).complete:
            return self._search
        if self.goal is None or (not state.searched and self._is_flat(state.first, self.goal)):
            lacks_blobs = self.likelihood.evaluator.density.has_blobs and state.shell_blobs is None
            return self._collect_blobs if lacks_blobs else None
        if state.latest is not None:
            return self._take_in
        rough = Goal(
            max(self.goal.precision, tuning.ROUGH_PRECISION),
            0,
            min(self.goal.max_calls, tuning.ROUGH_CALLS),
        )
        next_size = partial(
            state.rounds.next_size,
            calls_made=state.round_calls,
            num_parts=len(state.proposal.parts),
        )
        # A mode that turns up late empties the rounds, after the rough budget is spent.
        if size := next_size(rough if state.rounds.has_draws else self.goal):
            return partial(self._integrate, size, self.goal)
        if len(state.searched) < tuning.MOST_SEARCHES and not self.is_settled(state):
            return self._search
        return partial(self._integrate, size, self.goal) if (size := next_size(self.goal)) else None

    def is_settled(self, state: State) -> bool:
        """Whether another search would probably add nothing."""
        proposal = state.proposal
        newest = (part for part in proposal.parts if part.search == len(state.searched))
        added = sum(math.exp(part.log_mass - proposal.log_evidence) for part in newest)
        if added > tuning.NEW_MASS or shortfall(state):
            return False
        if not state.is_rugged:
            return True
        census = self.census(state)
        return bool(
            census.num_searches[np.argmax(census.peaks.log_likelihoods)] >= tuning.AGREEING_SEARCHES
        )

    def census(self, state: State) -> Census:
        rng = np.random.default_rng([self.seed, state.step, 1])
        return take_census(state.proposal, state.searched, rng)

    @staticmethod
    def _is_flat(search: SMCResult, goal: Goal) -> bool:
        shells = Shells(search)
        shares = shells.posterior()[1]
        return shells.error < _EXACT and 1 / (shares @ shares) >= goal.effective_samples

    def plan(self, state: State) -> Search:
        search = Search(
            self.likelihood,
            self.coordinates,
            self.upper_bound,
            "chains",
            self.num_particles,
            state.noise,
            state.swaps,
        )
        if self.goal is None:
            return search
        if not state.is_rugged:
            return replace(search, method="draws")
        size = self.num_particles * tuning.FIRST_POPULATION * tuning.GROWTH ** len(state.searched)
        fewest = AdaptiveMutation.fewest_particles(self.likelihood.prior.ndim)
        return replace(search, method="moves", size=max(int(size), fewest))

    def _search(self, state: State, rng: np.random.Generator) -> State:
        start: Sample | SMCResult | None = state.latest
        if start is None:
            start = self.plan(state).draw_start(rng)
            state = replace(state, prior_draws=state.prior_draws + start.size)
            self.likelihood.take_count()  # The search counts its start.
            if state.first is None:
                state = self._counted(self._surveyed(state, start, rng))

        def with_run(run: SMCResult) -> State:
            return replace(state, later=run) if state.searched else replace(state, first=run)

        run = self.plan(state).run(start, rng, lambda run: self.save(with_run(run)))
        # A search may take several jobs, so its own count stands for the calls that this one saw.
        self.likelihood.take_count()
        checks = NOISE_CALLS * run.num_iterations if state.noise > NOTABLE_NOISE else 0
        return replace(with_run(run), num_calls=state.num_calls + run.num_likelihood_calls + checks)

    def _counted(self, state: State) -> State:
        return replace(state, num_calls=state.num_calls + self.likelihood.take_count())

    def _surveyed(self, state: State, start: Sample, rng: np.random.Generator) -> State:
        if start.log_likelihoods.min() == start.log_likelihoods.max():
            return replace(state, is_constant=True)
        state = replace(state, noise=measure_noise(self.likelihood, start))
        if self.goal is None:
            return state
        rugged, _ = scan_axes(self.likelihood, start.best(2).points, state.noise, rng)
        return replace(state, is_rugged=rugged, swaps=find_swaps(self.likelihood, start.best(4)))

    def _take_in(self, state: State, rng: np.random.Generator) -> State:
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
        if state.is_rugged:
            # A peak and the noise around it are too unlike to share one part.
            proposal = grower.climb_from(state.proposal, dead.best())
            proposal = grower.add(proposal, found)
        else:
            # The shells of a first search are no sign that it missed anything.
            first = grower if state.proposal.parts else replace(grower, search=0)
            proposal = first.add(state.proposal, found)
            proposal = grower.climb_from(proposal, bumps(dead, prior.flat_columns))
            # Peaks may show only once the other parameters are near their best values.
            rugged, scans = scan_axes(self.likelihood, dead.best().points, state.noise, rng)
            state, dead = replace(state, is_rugged=rugged), joined(dead, scans)
        proposal = grower.follow(proposal, dead)
        if size := self._sweep_size(state):
            swept, grower = sweep_prior(self.likelihood, size, rng), replace(grower, search=0)
            proposal = grower.climb_from(proposal, bumps(swept, prior.flat_columns))
            proposal = grower.follow(proposal, swept)
            state = replace(state, prior_draws=state.prior_draws + swept.size)
        return replace(_grown(state, proposal), later=None, round_calls=0)

    def _sweep_size(self, state: State) -> int:
        """Only many draws find a narrow mode to which no slope leads. A batch makes them cheap."""
        ndim, is_batched = self.likelihood.prior.ndim, self.likelihood.evaluator.density.is_batched
        if state.is_rugged or len(state.searched) > 1 or ndim > tuning.SWEEP_DIMENSIONS:
            return 0
        return is_batched * min(self.num_particles * min(2 ** (ndim + 4), 512), _LARGEST_SWEEP)

    def _integrate(self, size: int, goal: Goal, state: State, rng: np.random.Generator) -> State:
        proposal = state.proposal.refitted(self.coordinates.for_refining)
        rounds, proposal = state.rounds.extended(proposal, self.likelihood, size, rng)
        # A part that is there already costs less than a new one.
        proposal = pruned(proposal, tuning.NEGLIGIBLE * goal.precision / 5)
        calls = state.round_calls + self.likelihood.num_calls
        state = replace(state, rounds=rounds, proposal=proposal, round_calls=calls)
        if calls > goal.max_calls / 2:
            return state  # A new mode would restart the estimate, with too few calls left.
        heavy = rounds.rounds[-1].heavy_draws()
        return _grown(state, self._grower(state, rng).follow(state.proposal, heavy))

    def _grower(self, state: State, rng: np.random.Generator) -> Grower:
        leads = tuning.RUGGED_LEADS if state.is_rugged else tuning.SMOOTH_LEADS
        assert self.goal is not None
        transform, negligible = (
            self.coordinates.for_refining,
            tuning.NEGLIGIBLE * self.goal.precision,
        )
        return Grower(
            self.likelihood, transform, state.swaps, len(state.searched), leads, negligible, rng
        )

    def _collect_blobs(self, state: State, rng: np.random.Generator) -> State:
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


def shortfall(state: State) -> float:
    """How far the rounds fall below shells that can be trusted, if clearly so; otherwise zero."""
    if state.is_rugged or state.first is None or not state.rounds.has_draws:
        return 0.0
    shells = Shells(state.first)
    gap = shells.log_evidence - state.rounds.log_evidence
    return gap if gap > LARGEST_GAP * math.hypot(shells.error, state.rounds.error) else 0.0
