"""Starting and resuming the core's runner, which drives `pmmh`, `smc2` and `temper`."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from sequince import CheckpointWriter, ParticleState, SequentialMonteCarlo, SMCResult, StepContext
from sequince.arrays.types import HostArray, Key
from sequince.errors import CheckpointError
from sequince.progress import ProgressCallback
from sequince.steps import SMCStep, Step, StepResult
from sequince.storage.files import PathLike
from sequince.storage.pacing import Pacer
from sequince.storage.rechecking import require_unchanged
from smcx.parameters.bank import Bank
from smcx.tracing.staging import PyTree, compiled, has_fast_draws

_MOST_TYPICAL = 4


def run_pipeline(
    steps: Sequence[Step],
    start: Callable[[], tuple[ParticleState, dict[str, Any]]],
    settings: dict[str, Any],
    checkpoint: PathLike | None,
    kind: str,
    bank: Bank | None = None,
    *,
    progress: bool = False,
    callback: ProgressCallback | None = None,
    earlier: SMCResult | None = None,
) -> SMCResult:
    """Run from the state and metadata that `start` gives, or from the checkpoint or `earlier`.

    `settings` are the arguments that must not change between the two; one of them is the "key". Nor
    may the data and model of any `bank`.
    """
    writers = [] if checkpoint is None else [CheckpointWriter(checkpoint, kind=kind)]
    if writers and bank:
        bank.is_watched, steps = True, [*steps, _WatchModel(bank)]
        settings = settings | {name: _checksum(part) for name, part in bank.data.items()}
    smc = SequentialMonteCarlo(steps, checkpoint_writers=writers)
    run = partial(smc.run, progress=progress, callback=callback, warn=False)
    if earlier is not None and not writers:
        return run(runtime=earlier)
    if not (writers and writers[0].exists()):
        state, metadata = start()
        metadata |= {"settings": settings}
        return run(state, rng=settings["key"], metadata=metadata)
    saved = smc.resume_from(writers[0])
    before = saved.context.metadata["settings"]
    if changed := [name for name in settings if before[name] != settings[name]]:
        raise CheckpointError(
            f"{writers[0].path} was written with another value of {' and '.join(changed)}. Resume "
            "with the same arguments, or give a new path."
        )
    return run(runtime=saved)


def _checksum(data: HostArray | None) -> int | None:
    """Of the shape and values, whatever their dtype and whichever bits mark their gaps."""
    if data is None:
        return None
    values = np.where(np.isnan(data), np.nan, np.asarray(data, float))
    return zlib.crc32(str(values.shape).encode() + values.tobytes())


@dataclass(frozen=True, eq=False)
class _WatchModel(SMCStep):
    """Keeps the log posterior at a few points in the metadata, and checks it on resuming.

    Fixed random numbers make a filter's estimate a function of the parameters.
    """

    saved_name = "WatchModel"

    bank: Bank = field(compare=False)
    pacer: Pacer = field(compare=False, default_factory=Pacer)

    def initialize_functional_state_and_context(
        self, state: ParticleState, context: StepContext
    ) -> tuple[ParticleState, StepContext]:
        if "model" not in context.metadata:
            return state, self._noted(state, context)
        saved, name = context.metadata["model"], "The model (its callbacks, prior or filter)"
        # Both kinds of draw have the same law, so a run that is checked by one goes on by either.
        with has_fast_draws(bool(saved.get("has_fast_draws"))):
            self.bank.resize(saved["num_particles"])
            require_unchanged(name, self._log_posterior, saved["points"], saved["values"])
        self.bank.resize(saved["num_particles"])
        return state, context

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        return state, self._noted(state, context), key, None

    def _noted(self, state: ParticleState, context: StepContext) -> StepContext:
        if self.pacer.due() or context.stop_requested:
            with self.pacer.saving():
                # The extremes show a support that has narrowed, and the outside one that is wider.
                edges = self.bank.extremes, self.bank.outside
                points = np.vstack([state.particles[:_MOST_TYPICAL], *edges])
                model = {"points": points, "values": self._log_posterior(points)}
            method = {"num_particles": self.bank.num_particles, "has_fast_draws": True}
            context = context.with_metadata(model=model | method)
        return context

    def _log_posterior(self, points: HostArray) -> HostArray:
        bank = self.bank
        blocks = np.split(points, range(bank.num_filters, len(points), bank.num_filters))
        return np.concatenate([bank.run(None, rows, bank.length).log_density() for rows in blocks])


def draw(sampler: Callable[..., PyTree], rng: np.random.Generator) -> PyTree:
    """Call a staged sampler with a key from `rng`."""
    return call(sampler, rng.integers(2**32, size=2, dtype=np.uint32))


@compiled()
def call(callback: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Compile and call a function that is a PyTree, as a `Callback` is."""
    return callback(*arguments)
