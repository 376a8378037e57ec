"""One call from a likelihood and a prior to the posterior's modes and its evidence."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from ensemble.evaluation.executors import Executor, as_executor, choose_executor, make_evaluator
from ensemble.generators import CounterGenerator, as_generator
from ensemble.stopping import rows_needed
from ensemble.tempering.checkpoints import KIND, Saver
from ensemble.tempering.likelihood import Likelihood
from ensemble.tempering.results import Goals, TemperedResult, assess
from ensemble.tempering.rounds import FIRST_LENGTH, SHORTEST_LAST_ROUND, Planner, Round, Sweeper
from sequince.arrays.arguments import require_between, require_count
from sequince.arrays.types import Seed
from sequince.errors import ReliabilityWarning
from sequince.kernels import backend_for
from sequince.model.batched import BatchedLogDensity
from sequince.model.binding import Binding
from sequince.model.constraints import ALLOWED_SHARE
from sequince.model.pools import Pool
from sequince.model.priors import Prior, as_prior
from sequince.model.runs import running
from sequince.progress import ProgressCallback, Reporter
from sequince.storage.files import PathLike
from sequince.storage.folders import CheckpointFolder
from sequince.storage.journal import CallJournal

_CHECKS_PER_LENGTH = 4


@running()
def temper(
    log_likelihood: Callable[..., Any],
    prior: Prior | Iterable[Any] | Mapping[Any, Any],
    *,
    seed: Seed | CounterGenerator,
    vectorized: bool = False,
    named: bool = False,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    effective_samples: int = 4000,
    evidence_error: float = 0.03,
    nsweeps: int = 2**16,
    nwalkers: int | None = None,
    search_draws: int | None = None,
    blobs: bool = False,
    executor: Executor | None = None,
    like: object = None,
    pool: Pool | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
    callback: ProgressCallback | None = None,
) -> TemperedResult:
    """Sample a posterior that may have separate modes, and compute its evidence.

    This is non-reversible parallel tempering (Syed and others, 2022). It runs in rounds of doubling
    length, tunes its ladder between them, and stops once the latest meets the goals.

    Args:
        log_likelihood: A function from shape (d,) to a number. -inf is zero likelihood.
        prior: A `sequince.Prior`, or the dict or list of entries for one. If `log_likelihood` has
            `names`, the entries are put in their order.
        seed: An integer, a NumPy `Generator`, `Philox(seed)` or `Threefry(seed)`.
        vectorized: `log_likelihood` maps a batch of shape (n, d) to shape (n,).
        named: The likelihood takes a dict of the prior's entries, each in its own shape.
        args: Further arguments for the likelihood, such as data.
        kwargs: Likewise, by keyword.
        effective_samples: The goal for every parameter's mean and tail quantiles.
        evidence_error: The goal for the standard error of log Z.
        nsweeps: A cap on the sweeps of all rounds. No round is begun that would pass it.
        nwalkers: The walkers on each rung; by default 4d, and at least 32.
        search_draws: The prior draws from which to look for narrow modes; by default 16,000 × 2ᵈ,
            and at most 400,000. Pass fewer for a slow likelihood whose modes are all broad.
        blobs: `log_likelihood` returns `(value, blob)`, and the cold chain's blobs are kept.
        executor: Where the likelihood is evaluated; by default, on the device of `like`.
        like: An array on the device that sweeps are to run on; by default, the CPU.
        pool: Anything with a `map` method, whose workers share the calls.
        checkpoint: A folder. The run is saved there as it goes, and resumes from it if it exists.
        progress: Show a bar on a terminal, and elsewhere log a long run.
        callback: A function that is given a `sequince.Progress` now and then.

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
    prior = as_prior(prior, log_likelihood)
    rng, nsweeps = as_generator(seed, name="seed"), require_count("nsweeps", nsweeps, FIRST_LENGTH)
    nwalkers = max(4 * prior.ndim, 32) if nwalkers is None else nwalkers
    nwalkers = require_count("nwalkers", nwalkers, 4)
    draws = min(16_000 * 2**prior.ndim, 400_000) if search_draws is None else search_draws
    draws = require_count("search_draws", draws, 0)
    goals = Goals(
        require_count("effective_samples", effective_samples),
        require_between("evidence_error", evidence_error, 0),
    )
    log_likelihood = Binding(prior, named, args, kwargs).likelihood(log_likelihood)
    if vectorized and not isinstance(log_likelihood, BatchedLogDensity):
        log_likelihood = BatchedLogDensity.from_vectorized(log_likelihood)
    executor = as_executor(choose_executor(executor, pool, like), like)
    evaluator = make_evaluator(executor, log_likelihood, bool(blobs), 1, float)
    evaluator.density.name = "log_likelihood"
    evaluate = Likelihood(evaluator, prior, backend_for(like))
    planner = Planner(rng, evaluate, nwalkers, draws, rows_needed(goals[0], nwalkers))
    evaluate.share = prior.allowed_share(planner.generator(1), goals.evidence_error)
    with ExitStack() as stack:
        bar = stack.enter_context(Reporter(progress, callback, unit="sweeps"))
        saver = current = None
        if checkpoint is not None:
            folder = stack.enter_context(CheckpointFolder(checkpoint, KIND))
            settings = {"seed": rng.describe(), "nwalkers": nwalkers, "names": prior.names}
            settings |= {"blobs": bool(blobs), ALLOWED_SHARE: evaluate.share.rough}
            saver = Saver(folder, evaluate, settings, goals)
            current = saver.resume() if folder.exists() else None
            evaluator.journal = stack.enter_context(CallJournal(folder))
            stack.callback(saver.save)
        result = _run_rounds(planner, current or planner.first_round(), goals, nsweeps, bar, saver)
        if saver is not None:
            saver.finish()
    for doubt in result.warnings:
        warnings.warn(doubt, ReliabilityWarning, stacklevel=3)
    return result


def _run_rounds(
    planner: Planner, current: Round, goals: Goals, nsweeps: int, bar: Reporter, saver: Saver | None
) -> TemperedResult:
    """Decide at fixed sweeps whether to stop, go on or tune again, so that resuming is exact."""
    evaluate, sweeper = planner.evaluate, None
    bar.resume_at(current.sweep_count)
    while True:
        done, room, length = current.walkers.done, len(current.measures), current.length
        is_due = done >= length and done % (length // _CHECKS_PER_LENGTH) == 0
        is_capped = current.sweep_count >= nsweeps
        can_tune = current.sweep_count + 2 * length <= nsweeps
        must_tune = done == room
        if is_capped or (is_due and (length >= SHORTEST_LAST_ROUND or not can_tune)):
            result, shortfall = assess(current, evaluate.model, goals)
            bar.total = min(current.earlier_sweeps + done * shortfall, nsweeps)
            bar.describe(
                log_evidence=result.log_evidence, log_evidence_error=result.log_evidence_error
            )
            must_tune |= done * shortfall > room
            if is_capped or not result.warnings or (must_tune and not can_tune):
                return result
        if must_tune:
            current, sweeper = planner.next_round(current), None
        if sweeper is None:
            sweeper = Sweeper(planner.rng, evaluate, current)
            bar.describe(stage="tuning" if current.length < SHORTEST_LAST_ROUND else "sampling")
        sweeper.sweep()
        current.num_calls = evaluate.num_calls
        bar.describe(num_calls=current.num_calls)
        bar.update()
        if saver is not None:
            saver.note(current)
