"""Saving an ensemble so that it resumes to the same bits, and the chain that grows beside it.

A checkpoint is a `CheckpointFolder` of kind "ensemble". Its head is what `EnsembleState.export`
returns, with an entry "run" that is None unless `run` wrote it, and then "warm_up", "thin" and
"complete" too. Each segment holds the fields of `History` for some consecutive recorded sweeps, and
their numbers. The head's "thin" says which of those still count, as a run may thin as it goes.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ensemble.arrays import Array
from ensemble.engine.workspace import History
from ensemble.evaluation.evaluators import LogDensity
from ensemble.evaluation.executors import Executor
from ensemble.moves import Move, MoveMixture, as_mixture, describe, rebuild
from ensemble.results import Chain, NamedChain, as_chain
from ensemble.state import EnsembleState, Gradient, require_state, restore_state
from sequince.arrays.arguments import require_memory
from sequince.arrays.backend import to_numpy
from sequince.errors import CheckpointError
from sequince.model.runs import running
from sequince.storage.files import PathLike
from sequince.storage.folders import CheckpointFolder
from sequince.storage.rechecking import require_unchanged

Head: TypeAlias = dict[str, Any]

KIND = "ensemble"
_MOST_POINTS_TO_CHOOSE_FROM = 2**16


def save(state: EnsembleState, path: PathLike) -> None:
    """Write an ensemble to a checkpoint folder, for `load`.

    Args:
        state: The ensemble.
        path: A new folder, or one that holds an earlier save of the same ensemble.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> state = ensemble.initialize(0, logdensity, start)
        >>> ensemble.save(state, "state")
        >>> ensemble.save(ensemble.step(state, 10), "state")
    """
    require_state(state)
    head = state.export()
    with CheckpointFolder(path, KIND) as folder:
        if folder.exists():
            old = _read_head(folder)
            same = all(old[key] == head[key] for key in ("generator", "mixture", "origin"))
            same &= np.array_equal(old["periods"], head["periods"])
            if old["run"] is not None or not same or old["sweep_count"] > head["sweep_count"]:
                raise CheckpointError(
                    f"{folder.path} holds a chain, another ensemble or a later state, which saving "
                    "there would lose. Give a new path."
                )
        folder.write(head | {"run": None})


@running()
def load(
    path: PathLike,
    logdensity: LogDensity,
    *,
    move: Move | MoveMixture | None = None,
    executor: Executor | None = None,
    like: object = None,
    gradient: Gradient | None = None,
) -> EnsembleState:
    """Open the ensemble that `save` or `run` wrote.

    Args:
        path: The checkpoint folder.
        logdensity: The same density. It is evaluated at a few saved points, inside and outside its
            support, and a change is an error.
        move: The same move or mixture. It is needed only if a move is custom.
        executor: Where the density is evaluated; by default, `SerialExecutor()`.
        like: An array on the device to load onto; by default, the CPU.
        gradient: The same gradient, if the ensemble had one.

    Returns:
        A state that makes the same sweeps as the one that was saved.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> ensemble.save(ensemble.step(ensemble.initialize(0, logdensity, start), 10), "state")
        >>> ensemble.load("state", logdensity)
        EnsembleState(16 walkers, 2 coordinates, 10 sweeps)
    """
    folder = CheckpointFolder(path, KIND)
    state = resume(folder, _read_head(folder), logdensity, move, executor, like, gradient)
    _require_same_density(state, state.work.positions[None], state.work.logdensities[None])
    return state


def read_chain(path: PathLike) -> NamedChain:
    """Read the sweeps that `run` has saved so far. It is safe while the run goes on.

    Args:
        path: The folder that `run` was given as `checkpoint`.

    Returns:
        The chain, in NumPy arrays, with its `names` and `thin`.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> _ = ensemble.run(logdensity, start, 1000, seed=0, checkpoint="run")
        >>> ensemble.read_chain("run")
        NamedChain(1000 sweeps, 16 walkers, 2 coordinates)
    """
    folder = CheckpointFolder(path, KIND)
    head = _read_head(folder)
    names = _require_run(folder, head)["names"]
    rows, latest = head["sweep_count"] // head["thin"], _latest_sweep(head)
    require_memory(
        rows * sum(array.nbytes for array in latest),
        f"The chain at {folder.path}",
        "Read it on a larger machine, or one segment file at a time.",
    )
    history = History(*(np.empty((rows, *row.shape[1:]), row.dtype) for row in latest))
    _read_history(folder, head, history, np.asarray)
    chain = as_chain(history, head["arrays"]["walker_ids"], head["blob_shape"])
    about = {name: head[name] for name in ("thin", "complete")}
    last_fetch = (head["warm_up"] or {}).get("last_fetch", 0)
    return NamedChain(**vars(chain), **about, names=names, last_fetch=last_fetch)


def open_folder(path: PathLike) -> Chain:
    """What `sequince.load` returns: a run's chain, or a saved state as a chain of one sweep."""
    head = _read_head(CheckpointFolder(path, KIND))
    if head["run"] is not None:
        return read_chain(path)
    return as_chain(_latest_sweep(head), head["arrays"]["walker_ids"], head["blob_shape"])


def _latest_sweep(head: Head) -> History:
    arrays = head["arrays"] | {"move_indices": np.array(head["move_index"], np.int64)}
    return History(*(arrays[name][None] for name in History._fields))


def _read_head(folder: CheckpointFolder) -> Head:
    # Earlier files do not say whether their run ended.
    return {"complete": True} | folder.read_head(from_format_1=_from_format_1)


def _from_format_1(head: Head) -> Head:
    """Format 1 kept no points outside the support, but its latest candidates may hold some.

    It gave -inf to those that it never evaluated too: ones that are not finite, the walker itself,
    and any of a custom move's.
    """
    arrays = head["arrays"]
    points, values = arrays["candidates"], arrays["candidate_logdensities"]
    stayed = (points == arrays["positions"]).all(axis=1)
    values[stayed] = arrays["logdensities"][stayed]
    is_built_in = head["mixture"]["moves"][head["move_index"]][1] is not None
    evaluated = np.isfinite(points).all(axis=1) & is_built_in
    thin = head["run"] and head["run"]["thin"]
    return head | {
        "thin": thin,
        "outside": points[evaluated & (values == -np.inf)],
        "periods": np.empty((0, 3)),
    }


def _read_history(
    folder: CheckpointFolder, head: Head, history: History, place: Callable[[Array], Array]
) -> None:
    """Fill the first rows of `history`. `place` moves a host array to its device."""
    thin, first_thin = head["thin"], head["run"]["thin"]
    rows = head["sweep_count"] // thin

    def kept(segment: dict[str, Array]) -> Array:
        # Format 1 has no sweep numbers, so its rows are counted as they come.
        numbers = segment.get("sweeps", first_thin * (seen + 1 + np.arange(len(segment["blobs"]))))
        return numbers % thin == 0

    row = seen = 0
    for segment in folder.segments(rows, lambda segment: int(kept(segment).sum())):
        chosen = kept(segment)
        count, seen = int(chosen.sum()), seen + len(chosen)
        for name, array in history._asdict().items():
            array[row : row + count] = place(
                segment[name] if chosen.all() else segment[name][chosen]
            )
        row += count


def resume(
    folder: CheckpointFolder,
    head: Head,
    logdensity: LogDensity,
    move: Move | MoveMixture | None,
    executor: Executor | None,
    like: object,
    gradient: Gradient | None,
) -> EnsembleState:
    """The state in `head`. Its density is still to be checked."""
    mixture = rebuild(head["mixture"]) if move is None else as_mixture(move)
    require_same(folder, "move", head["mixture"], describe(mixture))
    return restore_state(head, logdensity, mixture, executor, like, gradient)


def resume_history(
    folder: CheckpointFolder, head: Head, state: EnsembleState, history: History
) -> None:
    """Fill in the sweeps that led to a resumed state, and check its density against them."""
    rows = head["sweep_count"] // head["thin"]
    with state.device.active():
        _read_history(folder, head, history, state.device.asarray)
        _require_same_density(state, history.positions[:rows], history.logdensities[:rows])


def _require_same_density(state: EnsembleState, positions: Array, logdensities: Array) -> None:
    """Check a resumed state's density against its walkers and the latest of these saved sweeps."""
    work = state.work
    latest = slice(-max(_MOST_POINTS_TO_CHOOSE_FROM // len(work.positions), 1), None)
    points = np.vstack([*to_numpy(positions[latest]), to_numpy(work.positions)])
    values = np.append(to_numpy(logdensities[latest]), to_numpy(work.logdensities))
    require_unchanged(
        "logdensity", lambda x: state.evaluate(x).values, points, values, state.outside
    )


def read_run(folder: CheckpointFolder, given: dict[str, Any], nsweeps: int) -> Head:
    """The head of a saved run, if these arguments of `run` would continue its chain."""
    head = _read_head(folder)
    saved = _require_run(folder, head) | {
        "walkers of shape": head["arrays"]["positions"].shape,
        "blobs": head["blob_shape"] is not None,
        "seed": head["generator"],
        "periodic": head["periods"].tolist(),
    }
    for name, value in given.items():
        require_same(folder, name, saved[name], value)
    if head["sweep_count"] > nsweeps:
        raise CheckpointError(
            f"{folder.path} already holds {head['sweep_count']} sweeps, more than nsweeps="
            f"{nsweeps}. nsweeps is the total; to read what is there, use read_chain."
        )
    return head


def require_same(folder: CheckpointFolder, name: str, saved: object, given: object) -> None:
    if saved != given:
        raise CheckpointError(
            f"{folder.path} was made with {name} {saved!r}, not {given!r}. Resume with the same "
            "settings, or give a new path."
        )


def _require_run(folder: CheckpointFolder, head: Head) -> dict[str, Any]:
    if head["run"] is None:
        raise CheckpointError(f"{folder.path} holds a state and no chain. Open it with load.")
    return head["run"]
