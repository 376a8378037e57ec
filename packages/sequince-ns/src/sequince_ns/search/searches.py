"""One search: nested sampling from a large sample of the prior."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, TypeAlias

import numpy as np
from scipy import special
from scipy.stats import qmc

from sequince import SequentialMonteCarlo
from sequince.arrays.arguments import require_memory
from sequince.arrays.types import Array, HostArray
from sequince.errors import CheckpointError
from sequince.model.priors import log_standard_normal
from sequince.smc import ParticleState, Points, SMCResult, Step, StepContext
from sequince.steps.mutation import AdaptiveMutation
from sequince.steps.resampling import Resample
from sequince_ns import tuning
from sequince_ns.likelihood import Likelihood, Sample, joined
from sequince_ns.nested.schedules import QuantileThresholdSchedule
from sequince_ns.nested.steps import LikelihoodConstrainedPrior, ShellSelection, SurvivorWeighting
from sequince_ns.proposal.coordinates import Coordinates, require_within_reach
from sequince_ns.search.landscape import NOTABLE_NOISE, measure_noise, scan_axes
from sequince_ns.search.moves import RuggedMoves
from sequince_ns.search.replenishing import FOUND_RUGGED, SPARSE, Replenish

Method: TypeAlias = Literal["chains", "draws", "moves"]
"""How a level replaces its discarded particles: by Markov chains that mix, as specified; by draws
from a fit, for a smooth likelihood; or by a few moves, for a rugged one."""

_INITIAL_DRAWS_PER_SURVIVOR = 16
_MOST_INITIAL_DRAWS = 1_000_000
_MOST_FRUITLESS_DRAWS = 200_000
_SWEEP_BATCH = 4096


@dataclass(frozen=True)
class Search:
    likelihood: Likelihood
    coordinates: Coordinates
    upper_bound: float | None
    method: Method
    size: int
    noise: float
    swaps: list[HostArray]

    @property
    def first_kept(self) -> int:
        return self.size if self.method == "chains" else self.size // 2

    def run(
        self,
        start: Sample | SMCResult,
        rng: np.random.Generator,
        after_level: Callable[[SMCResult], None],
    ) -> SMCResult:
        """Start from draws of the prior, or go on with an unfinished search."""

        def check(state: ParticleState, context: StepContext, run: SMCResult) -> None:
            if not run.complete:
                after_level(run)
            live = Sample.of(state)
            require_within_reach(self.likelihood.prior, live.points)
            if self.noise > NOTABLE_NOISE:
                measure_noise(self.likelihood, live)
            # The depth is not known beforehand. Each level keeps half, which is later copied twice.
            require_memory(
                12 * run.num_iterations * state.num_particles * state.ndim,
                f"A run of {run.num_iterations} levels in {state.ndim} dimensions",
                "Use fewer particles, or a narrower prior.",
            )

        selection, *steps = self._steps()
        smc = SequentialMonteCarlo([selection, *steps], callbacks=[check])
        if isinstance(start, SMCResult):
            run = smc.run(runtime=start, warn=False)
        else:
            points = Points(start.points, log_standard_normal(start.points), start.log_likelihoods)
            state = ParticleState(start.points).with_points(points)
            run = smc.run(state.replace(cache_owner=selection.target), rng=rng, warn=False)
        # The other steps would advise settings that `sample` does not have.
        return replace(run, warnings=tuple(selection.diagnose(run)))

    def require_made(self, run: SMCResult) -> None:
        """Refuse a saved run that had other settings."""
        try:
            SequentialMonteCarlo(self._steps()).resume_from(run)
        except CheckpointError as error:
            raise CheckpointError(
                "The checkpoint was made with other settings. Keep num_particles, periodic, "
                "log_likelihood_upper_bound, the kinds of prior, and whether precision is None; "
                "or give a new path."
            ) from error

    def _steps(self) -> tuple[ShellSelection, *tuple[Step, ...]]:
        selection = ShellSelection(
            LikelihoodConstrainedPrior(log_standard_normal, self.likelihood),
            _Halve(self.size, self.first_kept),
            evidence_tolerance=tuning.TOLERANCE if self.method == "moves" else 0.01,
            log_likelihood_upper_bound=self.upper_bound,
        )
        correlation = 0.25 if self.method == "chains" else 0.5
        chains = AdaptiveMutation(transform=self.coordinates.for_chains, correlation=correlation)
        if self.method == "draws":
            transform = self.coordinates.for_replenishing
            return selection, Replenish(
                self.size, transform, chains, self.upper_bound is None, self._scan
            )
        mutation = chains if self.method == "chains" else RuggedMoves()
        return selection, SurvivorWeighting(), Resample(num_particles=self.size), mutation

    def _scan(self, live: Sample, rng: np.random.Generator) -> tuple[bool, int]:
        """Fringes can lie within too small a part of the prior for a scan of all of it to show."""
        # A swap of whole blocks of parameters marks a mixture, whose every mode has many copies.
        if sum(np.count_nonzero(swap != np.sort(swap)) > 2 for swap in self.swaps) > 1:
            return True, 0
        before = self.likelihood.num_calls
        is_rugged, _ = scan_axes(self.likelihood, live.best().points, self.noise, rng, live.points)
        return is_rugged, self.likelihood.num_calls - before

    def draw_start(self, rng: np.random.Generator) -> Sample:
        """Draws from the prior, many more than the first level keeps.

        Sixteen times as many replace the first four levels, for about as many likelihood calls and
        with no fit that could miss a mode. If the likelihood is flat almost everywhere, drawing
        goes on until enough points are off the plateau.
        """
        size = self.first_kept
        fewest = max(min(_INITIAL_DRAWS_PER_SURVIVOR * size, _MOST_INITIAL_DRAWS), 2 * size)
        batches: list[Sample] = []
        floor, num_on_floor = math.inf, 0
        while True:
            batches.append(
                self.likelihood.at(rng.standard_normal((size, self.likelihood.prior.ndim)))
            )
            if (values := batches[-1].log_likelihoods).min() < floor:
                floor, num_on_floor = values.min(), 0
            num_on_floor += int(np.count_nonzero(values == floor))
            num_drawn = size * len(batches)
            if (num_found := num_drawn - num_on_floor) > 0:
                is_enough = num_found >= size / 8 or num_drawn >= _MOST_INITIAL_DRAWS
            else:
                is_enough = num_drawn >= _MOST_FRUITLESS_DRAWS
            if is_enough and num_drawn >= fewest:
                return joined(*batches)


@dataclass(frozen=True)
class _Halve:
    """Keeps `first_kept` of the large initial sample, and then half, until too few are left."""

    size: int
    first_kept: int
    saved_name: ClassVar[str] = "Halve"

    def __call__(
        self, log_likelihoods: Array, state: ParticleState, context: StepContext
    ) -> float | Array:
        if state.num_particles < SPARSE * self.size or context.metadata.get(FOUND_RUGGED):
            return math.inf
        discarded = 0.5 if context.step_index else 1 - self.first_kept / state.num_particles
        return QuantileThresholdSchedule(discarded)(log_likelihoods, state, context)


def sweep_prior(likelihood: Likelihood, size: int, rng: np.random.Generator) -> Sample:
    """At least `size` scrambled Sobol points, which leave fewer holes than random draws do."""
    sobol = qmc.Sobol(likelihood.prior.ndim, rng=rng)
    # Sobol points lie on a grid that includes zero, so each goes to the middle of its cell.
    cubes = (sobol.random(_SWEEP_BATCH) + 2.0**-31 for _ in range(0, size, _SWEEP_BATCH))
    return joined(*(likelihood.at(special.ndtri(cube)) for cube in cubes))
