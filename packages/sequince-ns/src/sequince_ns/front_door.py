"""Nested sampling in one call."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sequince import random
from sequince.arrays.arguments import require_between, require_count, require_memory
from sequince.arrays.backend import Array
from sequince.errors import ReliabilityWarning
from sequince.model.batched import BatchedLogDensity
from sequince.model.evaluation import BatchEvaluator
from sequince.model.pools import Pool
from sequince.model.priors import Prior, log_standard_normal
from sequince.smc.context import StepContext
from sequince.smc.results import SMCResult
from sequince.smc.state import ParticleState
from sequince.steps.mutation import AdaptiveMutation
from sequince.storage.files import PathLike
from sequince_ns.blobs import CollectBlobs, WithBlobs
from sequince_ns.exploration import exploration
from sequince_ns.nested.shells import Shells
from sequince_ns.nested.steps import LikelihoodConstrainedPrior
from sequince_ns.posterior_pool import starting_pool
from sequince_ns.proposal.coordinates import (
    Coordinates,
    proposal_coordinates,
    require_within_precision,
    require_within_reach,
)
from sequince_ns.refinement import FEWEST_CALLS, ImportanceRound
from sequince_ns.results.run import NestedSamplingSMCResult
from sequince_ns.scouting import Mode, Scout, modes_found
from sequince_ns.stages import PosteriorStep, RefinementTarget, Stages

_GROWTH_AFTER_DOUBT = 4
_SCOUTING_SHARE = 0.1
"""The likelihood calls that false leads may cost, over those of exploration."""
_EXACT = 1e-6
"""An error so small that the likelihood must be flat, which leaves nothing to refine."""


def sample(
    log_likelihood: Callable[[Any], Any],
    prior: Prior | Iterable[Any] | Mapping[Any, Any],
    *,
    seed: int | np.random.Generator,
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

    Nested sampling explores, scouts follow up any modes that it lost, and importance sampling
    refines. If the two estimates disagree, or the importance weights have a heavy tail, all is done
    again with Markov chains and four times the particles.

    Args:
        log_likelihood: A function of one parameter vector, or with `vectorized` of an (n, d) batch.
        prior: A list or a dict of SciPy distributions, or a `Prior`. Keys name the columns.
        seed: The same seed gives the same result, whatever the pool and however often it resumes.
        precision: The standard error of log Z to refine to. None gives nested sampling alone.
        effective_samples: The least effective sample size to refine to.
        max_refinement_calls: The likelihood calls after which a refinement settles for less.
        num_particles: More particles make it less likely that a mode is missed.
        blobs: The likelihood returns its value and then derived quantities, which are kept.
        periodic: The names or indices of parameters whose two ends meet, such as angles.
        log_likelihood_upper_bound: If known, the run goes on until no peak that high could matter.
        pool: Anything with a `map` method, whose workers share the likelihood calls.
        checkpoint: A folder to save the run in. If it holds a run already, that run continues.
        progress: Show a progress bar if standard error is a terminal.
    """
    prior = prior if isinstance(prior, Prior) else Prior(prior)
    size = _population_size(num_particles, prior.ndim, is_refined=precision is not None)
    vectorized = vectorized or isinstance(log_likelihood, BatchedLogDensity)
    evaluate = BatchEvaluator(log_likelihood, vectorized=vectorized, pool=pool, blobs=blobs)
    job = _Job(
        prior,
        # The particles are the prior's standard normal coordinates. A prior then needs no density
        # or inverse, so discrete parameters and unit-cube transforms work like any other.
        RefinementTarget(log_standard_normal, lambda normal: evaluate(prior.from_normal(normal))),
        WithBlobs(evaluate, prior) if blobs else None,
        proposal_coordinates(prior, periodic),
        log_likelihood_upper_bound,
        Stages(random.as_seed(seed, "seed"), prior.ndim, checkpoint, progress),
    )
    if precision is None:
        return job.finish(job.explore("", size, thorough=True), None)
    goals = _Goals(
        require_between("precision", precision, 0),
        require_count("effective_samples", effective_samples),
        require_count("max_refinement_calls", max_refinement_calls, FEWEST_CALLS),
    )
    explored = job.explore("", size, thorough=False)
    plain = NestedSamplingSMCResult(explored, prior=prior)
    if plain.log_evidence_error < _EXACT and plain.effective_sample_size >= effective_samples:
        return job.finish(explored, None)
    refined = job.refine(explored, goals)
    if NestedSamplingSMCResult(explored, refinement=refined).doubt:
        explored = job.explore("second-exploration", _GROWTH_AFTER_DOUBT * size, thorough=True)
        refined = job.refine(explored, goals, doubted=refined)
    return job.finish(explored, refined)


def _population_size(num_particles: int | None, ndim: int, *, is_refined: bool) -> int:
    # Without scouts, one run in 15 with 1,000 loses a mode with a hundredth of another's volume.
    default = max(1000, ndim * min(ndim, 50)) if is_refined else max(2000, 50 * ndim)
    fewest = AdaptiveMutation.fewest_particles(ndim)
    size = (
        default if num_particles is None else require_count("num_particles", num_particles, fewest)
    )
    require_memory(8 * size * (60 * ndim + 100), f"num_particles={size:,}", "Use fewer particles.")
    return size


class _Goals(NamedTuple):
    precision: float
    effective_samples: int
    max_calls: int


@dataclass(frozen=True)
class _Job:
    """The stages of one call of `sample`."""

    prior: Prior
    target: RefinementTarget
    with_blobs: WithBlobs | None
    coordinates: Coordinates
    upper_bound: float | None
    stages: Stages

    def explore(self, name: str, size: int, *, thorough: bool) -> SMCResult:
        target = LikelihoodConstrainedPrior(self.target.log_prior, self.target.log_likelihood)
        steps, start = exploration(
            target, size, self.prior.ndim, self.coordinates, self.upper_bound, thorough=thorough
        )
        explored = self.stages.run(name, steps, start, self._check_level)
        require_within_precision(self.prior, *Shells(explored).posterior()[:2])
        return explored

    def refine(
        self, explored: SMCResult, goals: _Goals, doubted: SMCResult | None = None
    ) -> SMCResult:
        prefix = "" if doubted is None else "second-"
        shells = Shells(explored)
        modes = self._scout(f"{prefix}scouting", explored, shells)
        rounds = ImportanceRound(
            self.target, self.coordinates.for_refining, *goals, self.with_blobs
        )
        # With the goals in the folder's name, asking for more reuses the exploration.
        name = "{}refinement-{:g}-{}-{}".format(prefix, *goals)
        return self.stages.run(
            f"{name}-blobs" if self.with_blobs else name,
            [rounds],
            lambda rng: starting_pool(shells, modes, doubted, self.target, rng),
        )

    def finish(self, explored: SMCResult, refined: SMCResult | None) -> NestedSamplingSMCResult:
        shell_blobs: Array | None = None
        plain = NestedSamplingSMCResult(explored, refinement=refined)
        if self.with_blobs is not None and (refined is None or plain.doubt):
            collect = CollectBlobs(self.target, self.with_blobs, plain.shells.posterior()[0])
            name = f"blobs-{self.stages.num_started}"
            records = self._after(explored, name, collect).records("blobs")
            shell_blobs = np.concatenate([record["blobs"] for record in records])
        result = NestedSamplingSMCResult(
            explored,
            prior=self.prior,
            refinement=refined,
            other_calls=self.stages.num_likelihood_calls - plain.num_likelihood_calls,
            shell_blobs=shell_blobs,
        )
        for doubt in result.warnings:
            warnings.warn(doubt, ReliabilityWarning, stacklevel=3)
        return result

    def _check_level(self, state: ParticleState, context: StepContext, run: SMCResult) -> None:
        require_within_reach(self.prior, state.particles)
        # The depth is not known beforehand. Each level keeps half, and scouting makes two copies.
        require_memory(
            3 * run.num_iterations * state.particles.nbytes / 2,
            f"A run of {run.num_iterations} levels in {state.ndim} dimensions",
            "Use fewer particles, or a narrower prior.",
        )

    def _scout(self, name: str, explored: SMCResult, shells: Shells) -> list[Mode]:
        allowance = int(_SCOUTING_SHARE * explored.num_likelihood_calls)
        scout = Scout(self.target, self.coordinates.for_scouting, allowance, shells)
        return modes_found(self._after(explored, name, scout).context)

    def _after(self, explored: SMCResult, name: str, step: PosteriorStep) -> SMCResult:
        # The last particles are there for a resumed run to check its likelihood against.
        state = explored.state.replace(cache_owner=self.target)
        return self.stages.run(name, [step], lambda _: (state, {}))
