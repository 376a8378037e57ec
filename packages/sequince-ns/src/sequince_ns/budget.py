"""How `max_calls` is shared between looking for modes and measuring them."""

import math
from typing import NamedTuple

import numpy as np

from sequince.errors import ArgumentError
from sequince.steps.mutation import AdaptiveMutation
from sequince_ns import tuning
from sequince_ns.state import State

FEWEST_ROUND_CALLS = 1000
"""With fewer, the rounds could not show their own error or tail."""
_FEWEST_PARTICLES = 100
_SEARCH_SHARE = 0.8
"""Of the calls left for exploring. The climbs from the search's leads need the rest."""


class Budget(NamedTuple):
    max_calls: float = math.inf

    @property
    def for_exploring(self) -> float:
        """The count of calls beyond which only importance sampling may make any."""
        calls = self.max_calls
        return calls - min(0.4 * calls, 20_000 + 0.15 * calls) if calls < math.inf else calls

    @property
    def first_draws(self) -> int:
        return int(min(self.max_calls / 30, 500))

    def for_searching(self, calls_made: int) -> float:
        return calls_made + _SEARCH_SHARE * (self.for_exploring - calls_made)

    def affordable(self, state: State, wanted: int) -> int:
        """The particles of the largest search, up to `wanted`, that would fit; or zero."""
        if self.max_calls == math.inf:
            return wanted
        ndim = state.ndim
        # A search goes as deep as the posterior's information, and a few deviations further.
        depth = state.rounds.information + 3 * math.sqrt(ndim / 2) + 3
        calls_each = 8 + depth * (1.2 * tuning.SWEEPS if state.is_rugged else 1.5)
        size = (self.for_searching(state.num_calls) - state.num_calls - 100 * ndim) / calls_each
        fewest = min(max(AdaptiveMutation.fewest_particles(ndim), _FEWEST_PARTICLES), wanted)
        return int(np.minimum(size, wanted)) if size >= fewest else 0

    def allows_a_climb(self, state: State) -> bool:
        return self.for_exploring - state.num_calls > fewest_calls(state.ndim)

    def require_enough_for(self, state: State) -> None:
        """Refuse to go on with a saved run that could not end within the budget."""
        needed: float = state.all_calls
        # A search that is under way may find a mode, which restarts the rounds.
        if state.first is not None and (state.later or not state.rounds.has_draws):
            to_finish = max(FEWEST_ROUND_CALLS, fewest_calls(state.ndim))
            needed = min(needed + to_finish, state.planned_calls)
        if needed > self.max_calls:
            raise ArgumentError(
                f"The run in the checkpoint has made {state.all_calls:,} calls, and max_calls "
                f"counts those too. Raise it to {needed:,.0f} or more."
            )


def fewest_calls(ndim: int) -> int:
    """Enough for a short climb, the curvature at its end, and rounds that can show their error."""
    return 400 + 60 * ndim + 3 * ndim**2
