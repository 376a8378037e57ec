"""Nested sampling in one call."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sequince import random
from sequince.arguments import require_count, require_memory
from sequince.backend import Array
from sequince.checkpoints import CheckpointWriter
from sequince.context import StepContext
from sequince.errors import ArgumentError, CheckpointError, DensityError
from sequince.pools import BatchEvaluator, Pool
from sequince.priors import Prior, log_standard_normal
from sequince.runner import SequentialMonteCarlo
from sequince.state import ParticleState, Points
from sequince.steps.mutation import AdaptiveMutation
from sequince.steps.resampling import Resample
from sequince.storage import PathLike
from sequince.targets import Target
from sequince.transforms import (
    BoundedTransform,
    ComposedTransform,
    InverseTransform,
    PeriodicTransform,
    Transform,
)
from sequince_ns.results import NestedSamplingSMCResult
from sequince_ns.schedules import QuantileThresholdSchedule
from sequince_ns.steps import LikelihoodConstrainedPrior, ShellSelection, SurvivorWeighting

_INITIAL_DRAWS_PER_PARTICLE = 16
_MOST_INITIAL_DRAWS = 1_000_000
_MOST_FRUITLESS_DRAWS = 200_000
_AS_GOOD_AS_ZERO = -1e30


def sample(
    log_likelihood: Callable[[Any], Any],
    prior: Prior | Iterable[Any] | Mapping[Any, Any],
    *,
    seed: int | np.random.Generator,
    num_particles: int | None = None,
    vectorized: bool = False,
    periodic: Iterable[int | str] = (),
    log_likelihood_upper_bound: float | None = None,
    pool: Pool | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> NestedSamplingSMCResult:
    """Compute the evidence and the posterior of a model.

    Args:
        log_likelihood: A function of one parameter vector, or with `vectorized` of an (n, d) batch.
        prior: A list or a dict of SciPy distributions, or a `Prior`. Keys name the columns.
        seed: The same seed gives the same result, whatever the pool and however often it resumes.
        num_particles: The error falls as one over its square root. The default is 2,000, or 50
            for each parameter if that is more.
        periodic: The names or indices of parameters whose two ends meet, such as angles.
        log_likelihood_upper_bound: If known, the run goes on until no peak that high could matter.
        pool: Anything with a `map` method, whose workers share the likelihood calls.
        checkpoint: A folder to save the run in. If it holds a run already, that run continues.
        progress: Show a progress bar if standard error is a terminal.
    """
    prior = prior if isinstance(prior, Prior) else Prior(prior)
    size = max(2000, 50 * prior.ndim) if num_particles is None else num_particles
    size = require_count(
        "num_particles", size, minimum=AdaptiveMutation.fewest_particles(prior.ndim)
    )
    require_memory(
        8 * size * (60 * prior.ndim + 100), f"num_particles={size:,}", "Use fewer particles."
    )
    evaluate = BatchEvaluator(log_likelihood, vectorized=vectorized, pool=pool)
    # The particles are the prior's standard normal coordinates. A prior then needs no density or
    # inverse, so discrete parameters and unit-cube transforms work like any other.
    target = LikelihoodConstrainedPrior(
        log_standard_normal, lambda normal: evaluate(prior.from_normal(normal))
    )
    writers = [] if checkpoint is None else [CheckpointWriter(checkpoint)]
    smc = SequentialMonteCarlo(
        [
            ShellSelection(
                target, _KeepAtMost(size), log_likelihood_upper_bound=log_likelihood_upper_bound
            ),
            SurvivorWeighting(),
            Resample(num_particles=size),
            AdaptiveMutation(transform=_periodic_transform(periodic, prior)),
        ],
        checkpoint_writers=writers,
    )
    identity = {"seed": random.as_seed(seed, "seed"), "number of parameters": prior.ndim}
    if writers and writers[0].exists():
        runtime = smc.resume_from(writers[0])
        _require_same(identity, runtime.context.metadata, checkpoint)
        result = smc.run(runtime=runtime, progress=progress)
    else:
        state = _initial_state(target, size, prior.ndim, identity["seed"])
        result = smc.run(state, rng=identity["seed"], metadata=identity, progress=progress)
    return NestedSamplingSMCResult(result, prior=prior)


def _require_same(identity: dict[str, int], saved: dict[str, Any], path: Any) -> None:
    for name, value in identity.items():
        if saved.get(name) != value:
            raise CheckpointError(
                f"{path} holds a run whose {name} is {saved.get(name)}, not {value}. "
                "Give each run a checkpoint path of its own."
            )


@dataclass(frozen=True)
class _KeepAtMost:
    """Keeps half the particles, or `size` of the larger initial sample."""

    size: int

    def __call__(self, log_likelihoods: Array, state: ParticleState, context: StepContext) -> Array:
        schedule = QuantileThresholdSchedule(max(0.5, 1 - self.size / state.num_particles))
        return schedule(log_likelihoods, state, context)


def _initial_state(target: Target, size: int, ndim: int, seed: int) -> ParticleState:
    """Draws from the prior, many more than the `size` that later levels have.

    Sixteen times as many replace the first four levels, for about as many likelihood calls, with
    half the variance and no mutation. If the likelihood is flat almost everywhere, drawing goes on
    until enough points are off the plateau.
    """
    fewest = min(_INITIAL_DRAWS_PER_PARTICLE * size, _MOST_INITIAL_DRAWS)
    generator = np.random.default_rng(seed)
    batches: list[Array] = []
    values: list[Array] = []
    floor, num_on_floor = math.inf, 0
    while True:
        batches.append(generator.standard_normal((size, ndim)))
        values.append(target.log_likelihood(batches[-1]))
        if values[-1].min() < floor:
            floor, num_on_floor = values[-1].min(), 0
        num_on_floor += int(np.count_nonzero(values[-1] == floor))
        num_drawn = size * len(batches)
        if (num_found := num_drawn - num_on_floor) > 0:
            is_enough = num_found >= size / 8 or num_drawn >= _MOST_INITIAL_DRAWS
        else:
            is_enough = floor > _AS_GOOD_AS_ZERO or num_drawn >= _MOST_FRUITLESS_DRAWS
        if is_enough and num_drawn >= fewest:
            break
    if num_found == 0 and floor <= _AS_GOOD_AS_ZERO:
        raise DensityError(
            f"No draw had finite likelihood: log_likelihood is {floor} at all {num_drawn:,} draws "
            "from the prior. Narrow the prior, or raise num_particles."
        )
    state = ParticleState(np.concatenate(batches))
    points = Points(state.particles, log_standard_normal(state.particles), np.concatenate(values))
    return state.with_points(points).replace(cache_owner=target)


def _periodic_transform(periodic: Iterable[int | str], prior: Prior) -> Transform | None:
    columns = set()
    for entry in [periodic] if isinstance(periodic, str | int) else periodic:
        if entry in prior.names:
            columns.add(prior.names.index(entry))
        elif (
            isinstance(entry, int | np.integer)
            and not isinstance(entry, bool)
            and -prior.ndim <= entry < prior.ndim
        ):
            columns.add(int(entry) % prior.ndim)
        else:
            raise ArgumentError(
                f"periodic must hold names from {prior.names} or their indices; got {entry!r}."
            )
    if not columns:
        return None
    is_periodic = np.isin(np.arange(prior.ndim), list(columns))
    to_normal = BoundedTransform(
        np.where(is_periodic, 0, -math.inf), np.where(is_periodic, 1, math.inf)
    )
    turn = PeriodicTransform(dict.fromkeys(sorted(columns), (0, 1)))
    return ComposedTransform([InverseTransform(to_normal), turn, to_normal])
