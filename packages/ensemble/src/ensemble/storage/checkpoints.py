"""Saving an ensemble so that it resumes to the same bits, and the chain that grows beside it.

A checkpoint is a `sequince.storage.folders.CheckpointFolder` of kind "ensemble". Its head is what
`export_state` returns, with an entry "run" that is None unless `run` wrote it, and then "warm_up"
too. Each segment holds the fields of `History` for some consecutive recorded sweeps.
"""

from typing import Any

import numpy as np

from ensemble.engine.kernels.sweep import MOVE, SWEEP
from ensemble.engine.workspace import History
from ensemble.evaluation.densities import Density
from ensemble.evaluation.executors import Executor
from ensemble.generators import Philox, Threefry
from ensemble.moves import Move, MoveMixture, as_mixture, describe, rebuild
from ensemble.results import NamedChain
from ensemble.sampler import as_chain, build_state, seek
from ensemble.state import EnsembleState, require_state
from sequince.arrays.arguments import require_memory
from sequince.arrays.backend import to_numpy
from sequince.errors import CheckpointError
from sequince.storage.files import PathLike
from sequince.storage.folders import CheckpointFolder

KIND = "ensemble"
_SAVED_ARRAYS = (
    "positions",
    "logdensities",
    "blobs",
    "accepted",
    "candidates",
    "candidate_logdensities",
    "acceptance_probabilities",
    "walker_ids",
    "attempts",
    "acceptances",
)
_GENERATORS = {"Philox": Philox, "Threefry": Threefry}
_POINTS_CHECKED = 8


def export_state(state: EnsembleState) -> dict[str, Any]:
    """A copy of all that a state is, but for its density and executor, as plain host data."""
    work, rng = require_state(state), state.rng
    return {
        "arrays": {name: np.array(to_numpy(getattr(work, name))) for name in _SAVED_ARRAYS},
        "blob_shape": state.blob_shape,
        "sweep_count": int(work.status[SWEEP]),
        "move_index": int(work.status[MOVE]),
        "generator": [type(rng).__name__, rng.seed, rng.address],
        "mixture": describe(state.mixture),
        "origin": state.origin,
    }


def restore_state(
    saved: dict[str, Any], logdensity: Any, move: Any, executor: Executor | None, like: Any
) -> EnsembleState:
    """The inverse of `export_state`, on the device of `like`."""
    arrays, shape = saved["arrays"], saved["blob_shape"]
    name, seed, address = saved["generator"]
    blobs = None if shape is None else arrays["blobs"].reshape(len(arrays["blobs"]), *shape)
    state = build_state(
        _GENERATORS[name](seed, address),
        Density(logdensity, shape is not None),
        as_mixture(move),
        executor,
        like,
        arrays["positions"],
        arrays["walker_ids"],
        (arrays["logdensities"], blobs),
    )
    for name in _SAVED_ARRAYS:
        getattr(state.work, name)[...] = state.device.asarray(arrays[name])
    state.work.status[MOVE] = saved["move_index"]
    state.origin = saved["origin"]
    seek(state, saved["sweep_count"])
    return state


def save(state: EnsembleState, path: PathLike) -> None:
    """Write a checkpoint folder for `load`. It may replace an earlier save of the same ensemble."""
    head, folder = export_state(state), CheckpointFolder(path, KIND)
    if folder.exists():
        old = folder.read_head()
        same = all(old[key] == head[key] for key in ("generator", "mixture", "origin"))
        if old["run"] is not None or not same or old["sweep_count"] > head["sweep_count"]:
            raise CheckpointError(
                f"{folder.path} holds a chain, another ensemble or a later state, which saving "
                "there would lose. Give a new path."
            )
    folder.write(head | {"run": None})


def load(
    path: PathLike,
    logdensity: Any,
    *,
    move: Move | MoveMixture | None = None,
    executor: Executor | None = None,
    like: Any = None,
) -> EnsembleState:
    """The state that `save` or `run` wrote, on the device of the array `like` (default: the CPU).

    A few walkers are evaluated again, and a changed density is an error. Only custom moves need
    `move`.
    """
    folder = CheckpointFolder(path, KIND)
    return resume(folder, folder.read_head(), logdensity, move, executor, like)


def resume(
    folder: CheckpointFolder, head: Any, logdensity: Any, move: Any, executor: Any, like: Any
) -> EnsembleState:
    mixture = rebuild(head["mixture"]) if move is None else as_mixture(move)
    require_same(folder, "move", head["mixture"], describe(mixture))
    state = restore_state(head, logdensity, mixture, executor, like)
    _require_same_density(folder, state, head["arrays"])
    return state


def require_same(folder: CheckpointFolder, name: str, saved: Any, given: Any) -> None:
    if saved != given:
        raise CheckpointError(
            f"{folder.path} was made with {name} {saved!r}, not {given!r}. Resume with the same "
            "settings, or give a new path."
        )


def _require_same_density(folder: CheckpointFolder, state: EnsembleState, arrays: Any) -> None:
    # Walkers from the lowest density to the highest show a change in the tails or in the bulk.
    ranked = np.argsort(arrays["logdensities"])
    walkers = np.unique(ranked[np.linspace(0, len(ranked) - 1, _POINTS_CHECKED).astype(int)])
    points, stored = arrays["positions"][walkers], arrays["logdensities"][walkers]
    values, _ = state.evaluate(points)
    # The scalar and batched forms may round differently, in whichever precision they work in.
    with np.errstate(over="ignore"):
        narrow = (stored.astype(np.float32) == stored).all() or points.dtype == np.float32
    relative, absolute = (4e-6, 1e-4) if narrow else (1e-12, 1e-8)
    if not (close := np.isclose(values, stored, relative, absolute)).all():
        row = int(np.argmin(close))
        raise CheckpointError(
            f"The log density has changed since {folder.path} was written: at "
            f"{points[row].tolist()} it was {stored[row]}, and is now {values[row]}. Use the same "
            "density, or give a new path."
        )


def read_chain(path: PathLike) -> NamedChain:
    """The sweeps that `run` has saved so far. It is safe to call while the run goes on."""
    folder = CheckpointFolder(path, KIND)
    head = folder.read_head()
    arrays, rows = head["arrays"], head["sweep_count"] // require_run(folder, head)["thin"]
    latest = [arrays[name] for name in History._fields[:-1]] + [np.int64(0)]
    require_memory(
        rows * sum(array.nbytes for array in latest),
        f"The chain at {folder.path}",
        "Read it on a larger machine, or one segment file at a time.",
    )
    history = History(*(np.empty((rows, *array.shape), array.dtype) for array in latest))
    read_history(folder, history, np.asarray)
    chain = as_chain(history, arrays["walker_ids"], head["blob_shape"])
    return NamedChain(**vars(chain), **head["run"])


def require_run(folder: CheckpointFolder, head: Any) -> dict[str, Any]:
    if head["run"] is None:
        raise CheckpointError(f"{folder.path} holds a state and no chain. Open it with load.")
    return head["run"]


def read_history(folder: CheckpointFolder, history: History, place: Any) -> None:
    """Fill the first rows of `history`. `place` moves a host array to its device."""
    row = 0
    for segment in folder.segments():
        count = len(segment["move_indices"])
        for name, array in history._asdict().items():
            array[row : row + count] = place(segment[name])
        row += count
