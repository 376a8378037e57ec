"""Nested sampling in one call."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from sequince import random
from sequince.arrays.types import Seed
from sequince.errors import ArgumentError
from sequince.model.binding import Binding
from sequince.model.constraints import ALLOWED_SHARE
from sequince.model.evaluation import BatchEvaluator
from sequince.model.gradients import differentiate
from sequince.model.pools import Pool
from sequince.model.priors import Prior, as_prior
from sequince.model.runs import running
from sequince.progress import ProgressCallback, Reporter
from sequince.results import announced
from sequince.storage.files import PathLike
from sequince_ns import arguments
from sequince_ns.checkpoints import Checkpoint
from sequince_ns.gradient_stages import GradientStages
from sequince_ns.integration.rounds import Rounds
from sequince_ns.likelihood import Likelihood
from sequince_ns.loop import Loop
from sequince_ns.proposal.coordinates import periodic_coordinates, proposal_coordinates
from sequince_ns.results.findings import FINDINGS, IN_NORMAL_COORDINATES
from sequince_ns.results.run import NestedSamplingSMCResult
from sequince_ns.search.starts import as_leads
from sequince_ns.stages import Stages
from sequince_ns.state import State
from sequince_ns.verdict import findings_of, findings_so_far
from sequince_ns.watching import OutOfTime, Watch

_GRADIENT_CHECK_CALLS = 45


def sample(
    log_likelihood: Callable[..., Any],
    prior: Prior | Iterable[Any] | Mapping[Any, Any],
    *,
    seed: Seed,
    precision: float | None = 0.01,
    effective_samples: int = 4000,
    max_refinement_calls: int = 1_000_000,
    max_calls: int | None = None,
    max_seconds: float | None = None,
    start: Any = None,
    gradient: Callable[..., Any] | Literal[False] | None = None,
    num_particles: int | None = None,
    vectorized: bool = False,
    named: bool = False,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    blobs: bool = False,
    periodic: Iterable[int | str] = (),
    log_likelihood_upper_bound: float | None = None,
    pool: Pool | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
    callback: ProgressCallback | None = None,
) -> NestedSamplingSMCResult:
    """Compute the evidence and the posterior of a model.

    Nested sampling searches for the posterior's modes, and importance sampling then measures them.
    A smooth likelihood needs one search. A rugged one, such as that of a period, gets more until
    they agree on the highest peak and add nothing new.

    Args:
        log_likelihood: A function of one parameter vector, or with `vectorized` of an (n, d) batch.
        prior: A `Prior`, or the dict or list of entries for one, such as SciPy distributions.
        seed: An integer or a NumPy generator. It fixes the result, whatever the pool and however
            often the run resumes.
        precision: The standard error of log Z to reach. None gives nested sampling alone.
        effective_samples: The least effective sample size to reach.
        max_refinement_calls: The calls of importance sampling after which it settles for less.
        max_calls: A budget for the whole run, which is planned to make the most of it. A small one
            means direct climbs in place of searches.
        max_seconds: After this long, save the checkpoint and return the result so far.
        start: Points that are known to be good: an array (n, d), a dict or a data frame by name, or
            an earlier result or chain. They only guide the search.
        gradient: That of `log_likelihood`, as a function like it. With over 40 parameters it takes
            the place of the searches. `vectorize_jax` brings its own, which False turns off.
        num_particles: More particles make every search larger, and a mode less likely to be missed.
        vectorized: The likelihood takes a batch. With few parameters it is then taken to be cheap,
            and is called at up to half a million more points in search of narrow modes.
        named: The likelihood takes a dict of the prior's entries, each in its own shape.
        args: Further arguments for the likelihood and its gradient, such as data.
        kwargs: Likewise, by keyword.
        blobs: The likelihood returns its value and then derived quantities, which are kept.
        periodic: The names or indices of parameters whose two ends meet, such as angles.
        log_likelihood_upper_bound: If known, a search goes on until no peak that high could matter.
        pool: Anything with a `map` method, whose workers share the likelihood calls.
        checkpoint: A folder to save the run in. If it holds a run already, that run continues.
        progress: Show a bar on a terminal, and elsewhere log a long run.
        callback: A function that is given a `sequince.Progress` now and then.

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
    prior, seed = as_prior(prior, log_likelihood), random.as_seed(seed, "seed")
    binding = Binding(prior, named, args, kwargs)
    log_likelihood, gradient = binding.likelihood(log_likelihood), binding.gradient(gradient)
    goal = arguments.as_goal(precision, effective_samples, max_refinement_calls)
    deadline = time.monotonic() + arguments.as_seconds(max_seconds, checkpoint)
    budget = arguments.as_budget(max_calls, prior.ndim, goal)
    if goal is None and (start is not None or gradient):
        raise ArgumentError("start and gradient need a precision, and it is None.")
    leads = np.empty((0, prior.ndim)) if start is None else as_leads(start, prior)
    size = arguments.population_size(num_particles, prior.ndim, is_refined=goal is not None)
    turning = periodic_coordinates(periodic, prior)
    coordinates = proposal_coordinates(prior, turning)
    share = prior.allowed_share(seed, goal.precision if goal else 0.03)
    goal = goal and goal._replace(precision=share.leaves(goal.precision))
    columns = [prior.names.index(prior.coordinate_names[axis]) for axis in turning]
    annotations = prior.annotations | {"periodic": columns}
    calling: dict[str, Any] = {"vectorized": vectorized, "pool": pool, "blobs": blobs}
    likelihood = Likelihood(BatchEvaluator(log_likelihood, **calling), prior, share, annotations)
    settings = {"seed": seed, "number of parameters": prior.ndim, ALLOWED_SHARE: share.rough}
    saved = Checkpoint(checkpoint, likelihood, settings)

    def save(state: State) -> None:
        saved.update(state)
        watch.note(state)
        watch.require_time()

    with running(), saved.held():
        state = saved.restore(coordinates.for_refining) or State.start(prior.ndim)
        with_gradients = None
        if goal is not None and arguments.takes_gradients(
            log_likelihood, gradient, prior, is_periodic=coordinates.is_periodic
        ):
            state = state if state.first else replace(state, num_calls=_GRADIENT_CHECK_CALLS)
            # Near the prior's centre, a likelihood is least likely to overflow.
            near_centre = np.random.default_rng(seed).normal(0, 0.5, (6, prior.ndim))
            check_at = prior.from_normal(near_centre)
            if both := differentiate(
                log_likelihood, gradient or None, check_at=check_at, **calling
            ):
                with_gradients = GradientStages(likelihood, both, goal, budget)
        stages = Stages(
            likelihood, coordinates, log_likelihood_upper_bound, size, goal, budget, leads, save
        )
        loop = Loop(stages, seed, with_gradients)
        if blobs and any(each.blobs is None and each.draws.size for each in state.rounds.rounds):
            state = replace(state, rounds=Rounds(), round_calls=0)
        loop.require_resumable(state)
        with Reporter(progress, callback, unit="calls", initial=state.all_calls) as reporter:
            watch = Watch(reporter, state, goal, budget.max_calls, deadline, share)
            watch.note(state)
            likelihood.report, likelihood.at_rest = reporter.update, watch.require_time
            try:
                state = loop.run(state, lambda stage: reporter.describe(stage=stage))
            except OutOfTime:
                state = watch.state if watch.state.first else stages.unstarted(state)
                findings = findings_so_far(state, likelihood)
                findings = replace(findings, num_likelihood_calls=likelihood.num_calls)
            else:
                findings = findings_of(state, loop)
                saved.finish(state, findings)
    assert state.first is not None
    entries = {IN_NORMAL_COORDINATES: True, FINDINGS: findings.to_tree()}
    run = replace(state.first, context=state.first.context.with_metadata(**entries))
    return announced(NestedSamplingSMCResult(run, prior=prior))
