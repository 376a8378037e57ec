"""Nested sampling in one call."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from sequince import random
from sequince.arrays.arguments import require_between, require_count, require_memory
from sequince.arrays.types import Seed
from sequince.errors import ReliabilityWarning
from sequince.model.evaluation import BatchEvaluator
from sequince.model.pools import Pool
from sequince.model.priors import Prior
from sequince.model.runs import running
from sequince.progress import Reporter
from sequince.steps.mutation import AdaptiveMutation
from sequince.storage.files import PathLike
from sequince_ns.checkpoints import Checkpoint
from sequince_ns.integration.rounds import Goal, Rounds
from sequince_ns.likelihood import Likelihood
from sequince_ns.loop import Loop
from sequince_ns.proposal.coordinates import proposal_coordinates
from sequince_ns.results.findings import FINDINGS, IN_NORMAL_COORDINATES
from sequince_ns.results.run import NestedSamplingSMCResult
from sequince_ns.state import State
from sequince_ns.verdict import findings_of

_FEWEST_CALLS = 1000
"""With a smaller budget, the rounds could not show their own error or tail."""


def sample(
    log_likelihood: Callable[[Any], Any],
    prior: Prior | Iterable[Any] | Mapping[Any, Any],
    *,
    seed: Seed,
    precision: float | None = 0.01,
    effective_samples: int = 4000,
    max_refinement_calls: int = 1_000_000,
    num_particles: int | None = None,
    vectorized: bool = False,
    blobs: bool = False,
    periodic: Iterable[int | str] = (),
    log_likelihood_upper_bound: float | None = None,
    pool: Pool | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> NestedSamplingSMCResult:
    """Compute the evidence and the posterior of a model.

    Nested sampling searches for the posterior's modes, and importance sampling then measures them.
    A smooth likelihood needs one search. A rugged one, such as that of a period, gets more until
    they agree on the highest peak and add nothing new.

    Args:
        log_likelihood: A function of one parameter vector, or with `vectorized` of an (n, d) batch.
        prior: A list or a dict of SciPy distributions, or a `Prior`. Keys name the columns.
        seed: An integer or a NumPy generator. It fixes the result, whatever the pool and however
            often the run resumes.
        precision: The standard error of log Z to reach. None gives nested sampling alone.
        effective_samples: The least effective sample size to reach.
        max_refinement_calls: The calls of importance sampling after which it settles for less.
        num_particles: More particles make every search larger, and a mode less likely to be missed.
        vectorized: The likelihood takes a batch. With few parameters it is then taken to be cheap,
            and is called at up to half a million more points in search of narrow modes.
        blobs: The likelihood returns its value and then derived quantities, which are kept.
        periodic: The names or indices of parameters whose two ends meet, such as angles.
        log_likelihood_upper_bound: If known, a search goes on until no peak that high could matter.
        pool: Anything with a `map` method, whose workers share the likelihood calls.
        checkpoint: A folder to save the run in. If it holds a run already, that run continues.
        progress: Show a progress bar if standard error is a terminal.

    Returns:
        The evidence with its error, weighted posterior samples, and a report of the search.

    Examples:
        >>> import sequince_ns
        >>> from scipy import stats
        >>> prior = {"a": stats.uniform(-10, 20), "b": stats.uniform(-10, 20)}
        >>> result = sequince_ns.sample(lambda x: -0.5 * x @ x, prior, seed=0)
        >>> round(result.log_evidence), len(result.search.modes)
        (-4, 1)
    """
    prior = prior if isinstance(prior, Prior) else Prior(prior)
    seed, goal = random.as_seed(seed, "seed"), None
    if precision is not None:
        goal = Goal(
            require_between("precision", precision, 0),
            require_count("effective_samples", effective_samples),
            require_count("max_refinement_calls", max_refinement_calls, _FEWEST_CALLS),
        )
    size = _population_size(num_particles, prior.ndim, is_refined=goal is not None)
    coordinates = proposal_coordinates(prior, periodic)
    evaluator = BatchEvaluator(log_likelihood, vectorized=vectorized, pool=pool, blobs=blobs)
    likelihood = Likelihood(evaluator, prior)
    saved = Checkpoint(checkpoint, likelihood, {"seed": seed, "number of parameters": prior.ndim})
    loop = Loop(likelihood, coordinates, log_likelihood_upper_bound, seed, size, goal, saved.update)
    with running(), saved.held():
        state = saved.restore(coordinates.for_refining) or State.start(prior.ndim)
        loop.require_resumable(state)
        if blobs and any(each.blobs is None and each.draws.size for each in state.rounds.rounds):
            state = replace(state, rounds=Rounds(), round_calls=0)
        with Reporter(progress, unit="calls", initial=state.num_calls) as bar:
            likelihood.report = bar.update
            state = loop.run(state, lambda stage: bar.describe(stage=stage))
        findings = findings_of(state, loop)
        saved.finish(state, findings)
    for warning in findings.warnings:
        warnings.warn(warning, ReliabilityWarning, stacklevel=2)
    assert state.first is not None
    entries = {IN_NORMAL_COORDINATES: True, FINDINGS: findings.to_tree()}
    run = replace(state.first, context=state.first.context.with_metadata(**entries))
    return NestedSamplingSMCResult(run, prior=prior)


def _population_size(num_particles: int | None, ndim: int, *, is_refined: bool) -> int:
    # With no climbs from lost leads, 1,000 particles lose a small mode in one run of 15.
    default = max(1000, ndim * min(ndim, 50)) if is_refined else max(2000, 50 * ndim)
    fewest = AdaptiveMutation.fewest_particles(ndim)
    size = (
        default if num_particles is None else require_count("num_particles", num_particles, fewest)
    )
    require_memory(8 * size * (60 * ndim + 100), f"num_particles={size:,}", "Use fewer particles.")
    return size
