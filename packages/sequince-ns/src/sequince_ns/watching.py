"""What `sample` tells of itself while it runs, and its clock."""

import math
import time
from dataclasses import dataclass

from sequince.model.constraints import Share
from sequince.progress import Reporter
from sequince.smc import SMCResult
from sequince_ns import tuning
from sequince_ns.integration.rounds import Goal
from sequince_ns.nested.schedules import METADATA_KEY
from sequince_ns.state import State


class OutOfTime(BaseException):
    """`max_seconds` have passed. It is no `Exception`, so that nothing takes it for a failure."""


@dataclass
class Watch:
    """Keeps the latest state, and reports on it."""

    reporter: Reporter
    state: State
    goal: Goal | None
    max_calls: float
    deadline: float
    """By `time.monotonic`."""
    share: Share

    def note(self, state: State) -> None:
        self.state, rounds = state, state.rounds
        if not self.reporter.is_heard:
            return
        if rounds.has_draws:
            log_evidence, error = self.share.divide(rounds.log_evidence, rounds.error)
            self.reporter.describe(log_evidence=log_evidence, log_evidence_error=error)
        elif state.first is not None and not state.searched and not state.is_scouted:
            so_far = (
                float(state.first.context.metadata[METADATA_KEY]["log_evidence"]) - self.share.log
            )
            self.reporter.describe(log_evidence=so_far if so_far > -math.inf else None)
        self.reporter.total = min(state.all_calls + self._calls_to_come(state), self.max_calls)

    def require_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime

    def _calls_to_come(self, state: State) -> float:
        """A forecast, which cannot know of modes that are yet to be found."""
        if state.first is None or (state.is_scouted and not state.rounds.has_draws):
            return math.inf
        search = state.latest
        calls = 0.0 if search is None or search.complete else _rest_of(search)
        if state.is_rugged and state.num_searches + (search is not None):
            made = state.num_searches + (search is not None)
            calls += (state.all_calls + calls) / made * max(tuning.AGREEING_SEARCHES - made, 0)
        elif state.is_scouted and not (state.num_searches or state.references or search):
            return math.inf
        if self.goal is None:
            return calls
        if not state.rounds.has_draws:
            return calls + 2 * self.goal.effective_samples + tuning.FIRST_ROUND
        more = max(state.rounds.shortfall(self.goal) - 1, 0) * state.round_calls
        return calls + min(more, max(self.goal.max_calls - state.round_calls, 0))


def _rest_of(search: SMCResult) -> float:
    """The calls that a search has still to make, if its peak is like a normal distribution's.

    The rise of the threshold then halves every d/2 levels, and is log 2 in the posterior's bulk.
    """
    book, ndim = search.context.metadata[METADATA_KEY], search.state.ndim
    rise = float(book["threshold"]) - float(book["previous_threshold"])
    if not 0 < rise < math.inf:
        return math.inf
    levels = max(ndim / 2 * math.log2(rise / math.log(2)) + 5 + ndim / 2, 1)
    return levels * float(search.context.likelihood_calls)
