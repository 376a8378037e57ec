"""Starting and resuming the core's runner, for `smc2` and `temper`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sequince import CheckpointWriter, ParticleState, SequentialMonteCarlo, SMCResult
from sequince.steps import Step
from sequince.storage.files import PathLike
from smcx.parameters.checkpoints import require_same_settings
from smcx.tracing.staging import PyTree, compiled


def run_pipeline(
    steps: Sequence[Step],
    start: Callable[[], tuple[ParticleState, dict[str, Any]]],
    settings: dict[str, Any],
    checkpoint: PathLike | None,
    kind: str,
    *,
    progress: bool,
) -> SMCResult:
    """Run from the state and metadata that `start` gives, or go on from the checkpoint.

    `settings` are the arguments that must not change between the two. One of them is the "key".
    """
    writers = [] if checkpoint is None else [CheckpointWriter(checkpoint, kind=kind)]
    smc = SequentialMonteCarlo(steps, checkpoint_writers=writers)
    if writers and writers[0].exists():
        saved = smc.resume_from(writers[0])
        require_same_settings(saved.context.metadata["settings"], settings)
        return smc.run(runtime=saved, progress=progress, warn=False)
    state, metadata = start()
    metadata |= {"settings": settings}
    return smc.run(state, rng=settings["key"], metadata=metadata, progress=progress, warn=False)


def draw(sampler: Callable[..., PyTree], rng: np.random.Generator) -> PyTree:
    """Call a staged sampler with a key from `rng`."""
    return call(sampler, rng.integers(2**32, size=2, dtype=np.uint32))


@compiled()
def call(callback: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Compile and call a function that is a PyTree, as a `Callback` is."""
    return callback(*arguments)
