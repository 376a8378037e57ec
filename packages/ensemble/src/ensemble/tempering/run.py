"""One call from a likelihood and a prior to the posterior's modes and its evidence."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from ensemble.evaluation.evaluators import LogDensity
from ensemble.generators import CounterGenerator, as_generator
from ensemble.stopping import rows_needed
from ensemble.storage.checkpoints import require_same
from ensemble.tempering.results import TemperedResult, result_of
from ensemble.tempering.rounds import (
    FIRST_LENGTH,
    Evaluate,
    Round,
    Sweeper,
    cycle_of_moves,
    first_round,
    next_round,
)
from ensemble.warm_up import OUTSIDE
from sequince.arrays.arguments import require_between, require_count
from sequince.arrays.types import HostArray, Seed
from sequince.errors import CheckpointError, ReliabilityWarning
from sequince.model.evaluation import BatchEvaluator
from sequince.model.pools import Pool
from sequince.model.priors import Prior
from sequince.model.runs import running
from sequince.progress import Reporter
from sequince.storage.files import PathLike
from sequince.storage.folders import CheckpointFolder
from sequince.storage.journal import CallJournal
from sequince.storage.pacing import Pacer
from sequince.storage.rechecking import keep_outside, require_unchanged

_KIND = "ensemble tempering"
_SHORTEST_LAST_ROUND = 512


@running()
def temper(
    log_likelihood: LogDensity,
    prior: Prior | Iterable[Any] | Mapping[Any, Any],
    *,
    seed: Seed | CounterGenerator,
    vectorized: bool = False,
    effective_samples: int = 4000,
    evidence_error: float = 0.03,
    nsweeps: int = 2**15,
    nwalkers: int | None = None,
    pool: Pool | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> TemperedResult:
    """Sample a posterior that may have separate modes, and compute its evidence.

    This is non-reversible parallel tempering (Syed and others, 2022). It runs in rounds of doubling
    length, tunes its ladder between them, and stops after the first that meets the goals.

    Args:
        log_likelihood: A function from shape (d,) to a number. -inf is zero likelihood.
        prior: A list or dict of SciPy distributions, or a `sequince.Prior`.
        seed: An integer, a NumPy `Generator`, `Philox(seed)` or `Threefry(seed)`.
        vectorized: `log_likelihood` maps a batch of shape (n, d) to shape (n,).
        effective_samples: The goal for every parameter's mean and tail quantiles.
        evidence_error: The goal for the standard error of log Z.
        nsweeps: A cap on the sweeps of all rounds. No round is begun that would pass it.
        nwalkers: The walkers on each rung; by default 4d, and at least 32.
        pool: Anything with a `map` method, whose workers share the calls.
        checkpoint: A folder. The run is saved there as it goes, and resumes from it if it exists.
        progress: Show a bar, if standard error is a terminal.

    Returns:
        The last round's cold chain, with the evidence. Each of its `warnings` is issued as a
        `ReliabilityWarning`.

    Examples:
        >>> import numpy as np
        >>> from scipy import stats
        >>> import ensemble
        >>> def two_peaks(x):
        ...     return np.logaddexp(-50 * (x[:, 0] + 3) ** 2, -800 * (x[:, 0] - 3) ** 2)
        >>> prior = {"a": stats.uniform(-5, 10)}
        >>> result = ensemble.temper(two_peaks, prior, seed=0, vectorized=True)
        >>> print(f"{np.mean(result['a'] < 0):.1f} {result.log_evidence:.1f}")
        0.8 -3.5
    """
    prior, rng = (
        prior if isinstance(prior, Prior) else Prior(prior),
        as_generator(seed, name="seed"),
    )
    nwalkers = max(4 * prior.ndim, 32) if nwalkers is None else require_count("nwalkers", nwalkers)
    cycle_of_moves(nwalkers, prior.ndim).table(nwalkers, prior.ndim)  # Refuses too few walkers.
    nsweeps = require_count("nsweeps", nsweeps, FIRST_LENGTH)
    goals: dict[str, Any] = {
        "effective_samples": require_count("effective_samples", effective_samples),
        "evidence_error": require_between("evidence_error", evidence_error, 0),
    }
    settings = {"seed": rng.describe(), "nwalkers": nwalkers, "names": prior.names}
    evaluator = BatchEvaluator(log_likelihood, vectorized=vectorized, pool=pool)
    evaluate: Evaluate = partial(_blobs, evaluator.evaluate, prior)
    with ExitStack() as stack:
        saver = current = None
        if checkpoint is not None:
            folder = stack.enter_context(CheckpointFolder(checkpoint, _KIND))
            journal = stack.enter_context(CallJournal(folder))
            saver = _Saver(folder, journal, {"settings": settings, "goals": goals})
            current = saver.resume(evaluate) if folder.exists() else None
            evaluate = partial(_blobs, partial(journal.evaluate, evaluator), prior)
            stack.callback(saver.save)
        current = current or first_round(rng, evaluate, nwalkers, prior.ndim)
        bar = stack.enter_context(Reporter(progress, unit="sweeps", initial=current.sweep_count))
        while True:
            sweeper = Sweeper(rng, evaluate, current)
            while current.walkers.done < current.length:
                sweeper.sweep()
                bar.update()
                if saver is not None:
                    saver.note(current)
            is_last = current.sweep_count + 2 * current.length > nsweeps
            if is_last or current.length >= _SHORTEST_LAST_ROUND:
                result = result_of(current, prior.names, **goals)
                if is_last or not result.warnings:
                    break
            current = next_round(
                rng, evaluate, current, rows_needed(effective_samples, nwalkers) // 2
            )
        if saver is not None:
            saver.commit()
    for doubt in result.warnings:
        warnings.warn(doubt, ReliabilityWarning, stacklevel=3)
    return result


def _blobs(evaluate: Callable[[HostArray], Any], prior: Prior, points: HostArray) -> HostArray:
    parameters = prior.from_normal(points)
    values = evaluate(parameters).values
    return np.column_stack([np.where(values < OUTSIDE, -np.inf, values), parameters])


class _Saver:
    """Keeps the latest round in a folder's head. Earlier rounds are of no further use."""

    def __init__(self, folder: CheckpointFolder, journal: CallJournal, run: dict[str, Any]) -> None:
        self._folder, self._journal, self._run, self._pacer = folder, journal, run, Pacer()
        self._unsaved: Round | None = None
        self._outside: HostArray | None = None

    def resume(self, evaluate: Evaluate) -> Round:
        head = self._folder.read_head()
        for name, value in self._run["settings"].items():
            require_same(self._folder, name, head["settings"][name], value)
        current, self._outside = Round.restore(head["round"]), head["outside"]
        points, blobs = map(np.concatenate, current.walkers[:2])
        cold = current.walkers.positions[-1], current.walkers.blobs[-1]
        if not np.allclose(evaluate(cold[0])[:, 1:], cold[1][:, 1:], 1e-9, 0):
            raise CheckpointError(
                f"The prior has changed since {self._folder.path} was written. Restore it, or give "
                "a new path."
            )
        require_unchanged(
            "log_likelihood", lambda x: evaluate(x)[:, 0], points, blobs[:, 0], self._outside
        )
        return current

    def note(self, current: Round) -> None:
        self._unsaved = current
        # A round that has just begun has no chain for `sequince.load` to show.
        if current.walkers.done >= 2 * current.thin and self._pacer.due():
            self.commit()

    def commit(self) -> None:
        """Save between sweeps, when no call in the journal is still needed."""
        self.save()
        self._journal.clear()

    def save(self) -> None:
        if (current := self._unsaved) is None:
            return
        with self._pacer.saving():
            points, blobs = map(np.concatenate, current.walkers[:2])
            self._outside = keep_outside(self._outside, points, blobs[:, 0])
            self._folder.write(self._run | {"round": current.export(), "outside": self._outside})
            self._unsaved = None


def open_folder(path: PathLike) -> TemperedResult:
    """What `sequince.load` returns: the latest round, as far as it has been saved."""
    head = CheckpointFolder(path, _KIND).read_head()
    return result_of(Round.restore(head["round"]), head["settings"]["names"], **head["goals"])
