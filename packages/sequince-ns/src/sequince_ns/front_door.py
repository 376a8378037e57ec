"""Nested sampling in one call."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sequince import random
from sequince.arguments import require_between, require_count, require_memory
from sequince.checkpoints import CheckpointWriter, read_checkpoint
from sequince.errors import CheckpointError, ReliabilityWarning
from sequince.pools import BatchEvaluator, Pool
from sequince.priors import Prior, log_standard_normal
from sequince.results import SMCResult
from sequince.runner import SequentialMonteCarlo
from sequince.state import ParticleState
from sequince.steps.base import Step
from sequince.steps.mutation import AdaptiveMutation
from sequince.storage import PathLike
from sequince_ns.coordinates import proposal_coordinates
from sequince_ns.exploration import exploration_steps, initial_state
from sequince_ns.refinement import ImportanceRound, RefinementTarget, starting_pool
from sequince_ns.results import IN_NORMAL_COORDINATES, NestedSamplingSMCResult
from sequince_ns.shells import Shells
from sequince_ns.steps import LikelihoodConstrainedPrior

_GROWTH_AFTER_DOUBT = 4


def sample(
    log_likelihood: Callable[[Any], Any],
    prior: Prior | Iterable[Any] | Mapping[Any, Any],
    *,
    seed: int | np.random.Generator,
    precision: float | None = 0.01,
    effective_samples: int = 2000,
    max_refinement_calls: int = 1_000_000,
    num_particles: int | None = None,
    vectorized: bool = False,
    periodic: Iterable[int | str] = (),
    log_likelihood_upper_bound: float | None = None,
    pool: Pool | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> NestedSamplingSMCResult:
    """Compute the evidence and the posterior of a model.

    Nested sampling explores, and importance sampling then refines. If the two disagree, or the
    importance weights have a heavy tail, both are done again with four times the particles.

    Args:
        log_likelihood: A function of one parameter vector, or with `vectorized` of an (n, d) batch.
        prior: A list or a dict of SciPy distributions, or a `Prior`. Keys name the columns.
        seed: The same seed gives the same result, whatever the pool and however often it resumes.
        precision: The standard error of log Z to refine to. None gives nested sampling alone.
        effective_samples: The least effective sample size to refine to.
        max_refinement_calls: The likelihood calls after which a refinement settles for less.
        num_particles: More particles make it less likely that a mode is missed.
        periodic: The names or indices of parameters whose two ends meet, such as angles.
        log_likelihood_upper_bound: If known, the run goes on until no peak that high could matter.
        pool: Anything with a `map` method, whose workers share the likelihood calls.
        checkpoint: A folder to save the run in. If it holds a run already, that run continues.
        progress: Show a progress bar if standard error is a terminal.
    """
    prior = prior if isinstance(prior, Prior) else Prior(prior)
    size = _population_size(num_particles, prior.ndim)
    transform = proposal_coordinates(prior, periodic)
    evaluate = BatchEvaluator(log_likelihood, vectorized=vectorized, pool=pool)
    # The particles are the prior's standard normal coordinates. A prior then needs no density or
    # inverse, so discrete parameters and unit-cube transforms work like any other.
    densities = log_standard_normal, lambda normal: evaluate(prior.from_normal(normal))
    stages = _Stages(random.as_seed(seed, "seed"), prior.ndim, checkpoint, progress)

    def explore(name: str, size: int, *, thorough: bool) -> SMCResult:
        target = LikelihoodConstrainedPrior(*densities)
        steps = exploration_steps(
            target, size, transform, log_likelihood_upper_bound, thorough=thorough
        )
        return stages.run(
            name, steps, lambda rng: (initial_state(target, size, prior.ndim, rng), {})
        )

    if precision is None:
        return _announced(NestedSamplingSMCResult(explore("", size, thorough=True), prior=prior))
    rounds = ImportanceRound(
        RefinementTarget(*densities),
        transform,
        require_between("precision", precision, 0),
        require_count("effective_samples", effective_samples),
        require_count("max_refinement_calls", max_refinement_calls),
    )

    def refine(name: str, explored: SMCResult, other_calls: int) -> NestedSamplingSMCResult:
        # With the goals in the folder's name, asking for more reuses the exploration.
        goals = f"{rounds.precision:g}-{rounds.effective_samples}-{rounds.max_calls}"
        refined = stages.run(
            f"{name}-{goals}",
            [rounds],
            lambda rng: starting_pool(Shells(explored), rounds.target, rng),
        )
        return NestedSamplingSMCResult(
            explored, prior=prior, refinement=refined, other_calls=other_calls
        )

    result = NestedSamplingSMCResult(explore("", size, thorough=False), prior=prior)
    if (
        result.log_evidence_error > rounds.precision
        or result.effective_sample_size < rounds.effective_samples
    ):
        result = refine("refinement", result.smc_result, 0)
    if result.doubt:
        explored = explore("second-exploration", _GROWTH_AFTER_DOUBT * size, thorough=True)
        result = refine("second-refinement", explored, result.num_likelihood_calls)
    return _announced(result)


def _population_size(num_particles: int | None, ndim: int) -> int:
    # With 1,000, one run in 15 loses a mode with a hundredth of another's volume.
    default = max(2000, 50 * ndim)
    fewest = AdaptiveMutation.fewest_particles(ndim)
    size = (
        default if num_particles is None else require_count("num_particles", num_particles, fewest)
    )
    require_memory(8 * size * (60 * ndim + 100), f"num_particles={size:,}", "Use fewer particles.")
    return size


def _announced(result: NestedSamplingSMCResult) -> NestedSamplingSMCResult:
    for doubt in result.warnings:
        warnings.warn(doubt, ReliabilityWarning, stacklevel=3)
    return result


@dataclass
class _Stages:
    """Runs pipelines in turn, each with its own random stream and checkpoint subfolder."""

    seed: int
    ndim: int
    checkpoint: PathLike | None
    progress: bool
    num_started: int = 0

    def run(
        self,
        name: str,
        steps: Sequence[Step],
        start: Callable[[np.random.Generator], tuple[ParticleState, dict[str, Any]]],
    ) -> SMCResult:
        rng = np.random.default_rng([self.seed, self.num_started])
        self.num_started += 1
        writers = [] if self.checkpoint is None else [CheckpointWriter(Path(self.checkpoint, name))]
        smc = SequentialMonteCarlo(steps, checkpoint_writers=writers)
        identity = {
            "seed": self.seed,
            "number of parameters": self.ndim,
            IN_NORMAL_COORDINATES: True,
        }
        if not (writers and writers[0].exists()):
            for writer in writers:
                writer.claim("", 0)
            state, metadata = start(rng)
            return smc.run(
                state, rng=rng, metadata=metadata | identity, progress=self.progress, warn=False
            )
        saved = read_checkpoint(writers[0].path).context.metadata
        for setting, value in identity.items():
            if saved.get(setting) != value:
                raise CheckpointError(
                    f"{self.checkpoint} holds a run whose {setting} is {saved.get(setting)}, not "
                    f"{value}. Give each run a checkpoint path of its own."
                )
        return smc.run(runtime=smc.resume_from(writers[0]), progress=self.progress, warn=False)
