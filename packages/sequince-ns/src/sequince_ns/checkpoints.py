"""The checkpoint folder of `sample`.

It has the form of a pipeline's checkpoint, for the first search. The rest of the state, and the
findings so far, are entries of that run's metadata.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sequince import read_checkpoint
from sequince.errors import CheckpointError
from sequince.model.constraints import where_allowed
from sequince.model.transforms import Transform
from sequince.smc import SMCResult
from sequince.storage.files import PathLike, read_header
from sequince.storage.folders import HEAD, CheckpointFolder
from sequince.storage.journal import CallJournal
from sequince.storage.pacing import Pacer
from sequince.storage.rechecking import require_unchanged
from sequince_ns.integration.parts import Part
from sequince_ns.likelihood import Likelihood, Sample, Weighted, joined
from sequince_ns.results.findings import FINDINGS, IN_NORMAL_COORDINATES, STATE, Findings
from sequince_ns.results.format_1 import later_stages, rounds_of
from sequince_ns.state import State
from sequince_ns.verdict import findings_so_far

_KIND = "nested sampling checkpoint"


class Checkpoint:
    """Saves the states that it is given, as often as is worth while.

    Args:
        path: The folder, or None to save nothing.
        settings: What a resumed run must share with the saved one, by the names that users know.
    """

    def __init__(
        self, path: PathLike | None, likelihood: Likelihood, settings: dict[str, Any]
    ) -> None:
        self._folder = None if path is None else CheckpointFolder(path, _KIND)
        self._likelihood, self._settings, self._pacer = likelihood, settings, Pacer()
        self._unsaved: State | None = None
        self._finished: State | None = None
        self._num_levels = 0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Lock the folder and record the calls. The last state is saved however the block ends."""
        if self._folder is None:
            yield
            return
        with self._folder, CallJournal(self._folder) as self._journal:
            self._likelihood.journal = self._journal
            try:
                yield
            finally:
                if self._unsaved is not None:
                    self._write(self._unsaved)

    def restore(self, transform: Transform) -> State | None:
        """The saved state, if there is one and the model has not changed."""
        if self._folder is None or not self._folder.exists():
            return None
        saved = read_checkpoint(self._folder.path)
        metadata = saved.context.metadata
        if IN_NORMAL_COORDINATES not in metadata:
            raise CheckpointError(f"{self._folder.path} is not a checkpoint of sequince_ns.sample.")
        for name, value in self._settings.items():
            if metadata.get(name, value) != value:
                raise CheckpointError(
                    f"{self._folder.path} holds a run whose {name} is {metadata[name]}, not "
                    f"{value}. Give each run a checkpoint path of its own."
                )
        self._folder.kind = read_header(self._folder.path / HEAD)["kind"]
        self._folder.read_head()
        self._num_levels = saved.num_iterations
        own = {name: part for name, part in metadata.items() if name not in (STATE, FINDINGS)}
        # The points of zero likelihood are checked here, once, and not again by the search.
        self._likelihood.outside = saved.outside.get("log_likelihood")
        first = replace(saved, context=saved.context.replace(metadata=own), outside={})
        if STATE in metadata:
            state = State.from_tree(metadata[STATE], first, transform)
        else:
            state = _state_of_format_1(first, self._folder.path, transform)
        self._require_same_model(state, first)
        # If the loop finds nothing to do, a finished folder needs no write, and may be read-only.
        is_finished = metadata.get(FINDINGS) and not metadata[FINDINGS].get("is_partial")
        self._finished = state if is_finished or STATE not in metadata else None
        return state

    def _require_same_model(self, state: State, first: SMCResult) -> None:
        likelihood = self._likelihood
        known = joined(Sample.of(first.state), *state.searched)
        require_unchanged(
            "log_likelihood or prior",
            lambda points: (
                where_allowed(
                    likelihood.prior.constraint,
                    likelihood.evaluator.evaluate,
                    likelihood.parameters(points),
                ).values
            ),
            *known,
            likelihood.outside,
        )

    def update(self, state: State) -> None:
        self._unsaved = state
        if self._folder is not None and self._pacer.due():
            self._write(state)
            self._journal.clear()

    def finish(self, state: State, findings: Findings) -> None:
        """Save the findings too, unless the folder held a finished run already."""
        if self._folder is not None and state is not self._finished:
            self._write(state, findings)
            self._journal.clear()

    def _write(self, state: State, findings: Findings | None = None) -> None:
        assert self._folder is not None
        assert state.first is not None
        entries = self._settings | {IN_NORMAL_COORDINATES: True, STATE: state.to_tree()}
        entries[FINDINGS] = (findings or findings_so_far(state, self._likelihood)).to_tree()
        run = replace(state.first, context=state.first.context.with_metadata(**entries))
        with self._pacer.saving():
            head = run.to_tree(with_outputs=False)
            head["outside"] = {"log_likelihood": self._likelihood.outside}
            self._folder.write(head, run.outputs[self._num_levels :] or None)
            self._num_levels, self._unsaved = run.num_iterations, None


def _state_of_format_1(first: SMCResult, path: Path, transform: Transform) -> State:
    calls, last = later_stages(path)
    state = replace(
        State.start(first.state.ndim),
        step=1,
        first=first,
        num_calls=calls + first.complete * first.num_likelihood_calls,
        prior_draws=first.history("live_ess")[0] if first.outputs else first.state.num_particles,
    )
    if last is None:
        return state
    rounds, pool = rounds_of(last), Sample.of(last.state)
    found = Weighted(pool, np.asarray(last.state.weights), rounds.log_evidence)
    part = Part.of(found, 0, transform, np.random.default_rng(0))
    return replace(
        state,
        proposal=replace(state.proposal, parts=(part,)),
        searched=(pool,) if last.complete else (),
        rounds=rounds,
        round_calls=last.num_likelihood_calls,
    )
