"""The loop of `sample`: search, weigh what was found, and stop when searching adds nothing.

A search only has to touch each mode. The evidence comes from importance sampling on fresh draws,
which cannot be far too high except by rare chance, and is too low only if a mode is missing.

With a budget, direct climbs come first, and then such searches as there are calls for. With
gradients and many parameters, climbs and annealing take the place of both searches and rounds.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sequince.errors import CheckpointError
from sequince.smc import SMCResult
from sequince_ns import tuning
from sequince_ns.gradient_stages import GradientStages
from sequince_ns.integration.census import Census, take_census
from sequince_ns.integration.rounds import Goal
from sequince_ns.nested.shells import LARGEST_GAP, Shells
from sequince_ns.search.moves import RuggedMoves
from sequince_ns.stages import Stages
from sequince_ns.state import Stage, State

_EXACT = 1e-6
"""An error so small that the likelihood must be flat, which leaves nothing to refine."""


@dataclass(frozen=True)
class Loop:
    stages: Stages
    seed: int
    with_gradients: GradientStages | None

    def require_resumable(self, state: State) -> None:
        if (state.is_scouted and self.stages.goal is None) or (
            state.references and self.with_gradients is None
        ):
            raise CheckpointError(
                "The checkpoint was made with other settings. Keep the gradient, and whether "
                "precision is None; or give a new path."
            )
        if state.first is not None and not state.is_scouted:
            was_rugged = state.first.pipeline[-2].startswith(RuggedMoves.saved_name)
            as_new = replace(state, is_rugged=was_rugged, searched=(), most_particles=None)
            self.stages.plan(as_new).require_made(state.first)
        self.stages.budget.require_enough_for(state)

    def run(self, state: State, announce: Callable[[str], object]) -> State:
        likelihood = self.stages.likelihood
        while named := self._next_stage(state):
            announce(named[0])
            likelihood.num_calls = state.all_calls
            likelihood.limit = self.stages.budget.for_exploring
            state = replace(state, planned_calls=self.stages.budget.max_calls)
            state = named[1](state, np.random.default_rng([self.seed, state.step]))
            state = replace(state, step=state.step + 1, num_calls=likelihood.num_calls)
            self.stages.save(state)
        return state

    def _next_stage(self, state: State) -> tuple[str, Stage] | None:
        stages, goal = self.stages, self.stages.goal
        searching = f"search {state.num_searches + 1}"
        if state.first is None and (self.with_gradients or stages.budget.max_calls < math.inf):
            return "drawing from the prior", stages.scout
        if state.first is None or not (state.latest or state.first).complete:
            return searching, stages.search
        if self.with_gradients and self.with_gradients.suits(state):
            return self.with_gradients.next_stage(state, stages.leads)
        if state.is_scouted and not state.searched:
            return "climbing", stages.follow
        if goal is None or (not state.searched and self._is_flat(state.first, goal)):
            lacks_blobs = (
                stages.likelihood.evaluator.density.has_blobs and state.shell_blobs is None
            )
            return ("collecting blobs", stages.collect_blobs) if lacks_blobs else None
        if state.latest is not None:
            return searching, stages.take_in
        if self.has_new_leads(state) and stages.budget.allows_a_climb(state):
            return "climbing", stages.follow
        calls = min(goal.max_calls, state.round_calls + stages.budget.max_calls - state.num_calls)
        goal = goal._replace(max_calls=int(calls))
        rough = Goal(max(goal.precision, tuning.ROUGH_PRECISION), 0, min(calls, tuning.ROUGH_CALLS))
        next_size = partial(
            state.rounds.next_size,
            calls_made=state.round_calls,
            num_parts=len(state.proposal.parts),
        )
        # A mode that turns up late empties the rounds, after the rough budget is spent.
        if not (size := next_size(rough if state.rounds.has_draws else goal)):
            if self.can_search(state) and not self.is_settled(state):
                return searching, stages.search
            size = next_size(goal)
        return ("integrating", partial(stages.integrate, size)) if size else None

    def has_new_leads(self, state: State) -> bool:
        leads = self.stages.leads
        return len(leads) > 0 and not np.array_equal(leads, state.followed)

    def can_search(self, state: State) -> bool:
        budget = self.stages.budget
        has_room = state.num_searches < tuning.MOST_SEARCHES and budget.max_calls > state.spent
        return has_room and state.rounds.has_draws and self._affordable(state) > 0

    def _affordable(self, state: State) -> int:
        wanted = self.stages.plan(replace(state, most_particles=None)).size
        return self.stages.budget.affordable(state, wanted)

    def is_settled(self, state: State) -> bool:
        """Whether another search would probably add nothing."""
        proposal = state.proposal
        newest = (part for part in proposal.parts if part.search == len(state.searched))
        added = sum(math.exp(part.log_mass - proposal.log_evidence) for part in newest)
        if added > tuning.NEW_MASS or shortfall(state) or not state.num_searches:
            return False
        if not state.is_rugged:
            return not state.is_scouted or self._affordable(state) < 2 * state.largest_search
        census = self.census(state)
        return bool(
            census.num_searches[np.argmax(census.peaks.log_likelihoods)] >= tuning.AGREEING_SEARCHES
        )

    def census(self, state: State) -> Census:
        rng = np.random.default_rng([self.seed, state.step, 1])
        return take_census(state.proposal, state.searched[state.is_scouted :], rng)

    @staticmethod
    def _is_flat(search: SMCResult, goal: Goal) -> bool:
        shells = Shells(search)
        shares = shells.posterior()[1]
        return shells.error < _EXACT and 1 / (shares @ shares) >= goal.effective_samples


def shortfall(state: State) -> float:
    """How far the rounds fall below shells that can be trusted, if clearly so; otherwise zero."""
    if state.is_rugged or state.is_scouted or state.first is None or not state.rounds.has_draws:
        return 0.0
    shells = Shells(state.first)
    gap = shells.log_evidence - state.rounds.log_evidence
    return gap if gap > LARGEST_GAP * math.hypot(shells.error, state.rounds.error) else 0.0
