"""One search: nested sampling from a large sample of the prior."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, TypeAlias

import numpy as np
from scipy import special
from scipy.stats import qmc

from sequince import SequentialMonteCarlo, weights
from sequince.arrays.arguments import require_memory
from sequince.arrays.types import Array, HostArray
from sequince.errors import CheckpointError
from sequince.model.priors import log_standard_normal
from sequince.smc import ParticleState, Points, SMCResult, Step, StepContext
from sequince.steps.mutation import AdaptiveMutation
from sequince.steps.resampling import Resample
from sequince_ns import tuning
from sequince_ns.likelihood import Likelihood, OutOfCalls, Sample, joined
from sequince_ns.nested.schedules import QuantileThresholdSchedule
from sequince_ns.nested.steps import LikelihoodConstrainedPrior, ShellSelection, SurvivorWeighting
from sequince_ns.proposal.coordinates import Coordinates, require_within_reach
from sequince_ns.search.landscape import NOTABLE_NOISE, measure_noise, scan_axes
from sequince_ns.search.moves import RuggedMoves
from sequince_ns.search.replenishing import FOUND_RUGGED, SPARSE, Replenish

Method: TypeAlias = Literal["chains", "draws", "moves", "none"]
"""How a level replaces its discarded particles: by Markov chains that mix, as specified; by draws
from a fit, for a smooth likelihood; or by a few moves, for a rugged one. With none, the first
level is the last."""

_INITIAL_DRAWS_PER_SURVIVOR = 16
_MOST_INITIAL_DRAWS = 1_000_000
_MOST_FRUITLESS_DRAWS = 200_000
SWEEP_BATCH = 4096
CUT_SHORT = "cut_short"
"""An entry of the metadata, which ends the search."""
THINNED_ABOVE = 30
"""The number of parameters above which light shells are thinned."""
_THIN_SHELL, _LIGHT_SHELL = 50, -7.0
"""The particles that such a shell keeps, and the log of its share of the live evidence."""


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
        limit: float = math.inf,
    ) -> SMCResult:
        """Start from draws of the prior, or go on with an unfinished search.

        A level that would take the count of calls past `limit` is given up, and ends the search.
        """

        def check(state: ParticleState, context: StepContext, run: SMCResult) -> None:
            if not run.complete:
                after_level(run)
            live = Sample.of(state)
            require_within_reach(self.likelihood.prior, live.points)
            if self.noise > NOTABLE_NOISE:
                measure_noise(self.likelihood, live)
            # The depth is not known beforehand. What the shells keep is later copied twice.
            require_memory(
                24 * sum(each["shell"]["particles"].size for each in run.records("shell")),
                f"A run of {run.num_iterations} levels in {state.ndim} dimensions",
                "Use fewer particles, or a narrower prior.",
            )

        selection, *steps = self._steps()
        smc = SequentialMonteCarlo([selection, *steps], callbacks=[check])
        likelihood, earlier = self.likelihood, self.likelihood.limit
        likelihood.limit = min(limit, earlier)
        try:
            if isinstance(start, SMCResult):
                run = smc.run(runtime=start, warn=False)
            else:
                log_prior = log_standard_normal(start.points)
                state = ParticleState(start.points).with_points(
                    Points(start.points, log_prior, start[1])
                )
                run = smc.run(state.replace(cache_owner=selection.target), rng=rng, warn=False)
        except OutOfCalls:
            # Resuming checks a few points, and a budget holds far more than those back.
            likelihood.limit, last = math.inf, smc.last_result or start
            assert isinstance(last, SMCResult)
            last = replace(last, context=last.context.with_metadata(**{CUT_SHORT: True}))
            run = smc.run(runtime=last, warn=False)
        finally:
            likelihood.limit = earlier
        # The other steps would advise settings that `sample` does not have.
        return replace(run, warnings=tuple(selection.diagnose(run)))

    def unstarted(self) -> SMCResult:
        steps, centre = self._steps(), np.zeros((2, self.likelihood.prior.ndim))
        points = Points(centre, log_standard_normal(centre), np.zeros(2))
        state = ParticleState(centre).with_points(points).replace(cache_owner=steps[0].target)
        return SequentialMonteCarlo(steps).run(state, rng=0, num_steps=0, warn=False)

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
        selection = _ThinningSelection(
            LikelihoodConstrainedPrior(log_standard_normal, self.likelihood),
            _Halve(self.size, self.first_kept) if self.method != "none" else _stop,
            evidence_tolerance=tuning.TOLERANCE if self.method == "moves" else 0.01,
            log_likelihood_upper_bound=self.upper_bound,
        )
        if self.method == "none":
            return (selection,)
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
        fewest = self.size if self.method == "none" else fewest
        batches: list[Sample] = []
        floor, num_on_floor = math.inf, 0
        while True:
            # One large batch keeps many workers busy.
            shape = size if batches else fewest, self.likelihood.prior.ndim
            batches.append(self.likelihood.at(rng.standard_normal(shape)))
            if (values := batches[-1].log_likelihoods).min() < floor:
                floor, num_on_floor = values.min(), 0
            num_on_floor += int(np.count_nonzero(values == floor))
            num_drawn = fewest + size * (len(batches) - 1)
            if (num_found := num_drawn - num_on_floor) > 0:
                is_enough = num_found >= size / 8 or num_drawn >= _MOST_INITIAL_DRAWS
            else:
                is_enough = num_drawn >= _MOST_FRUITLESS_DRAWS
            if is_enough or self.likelihood.calls_left < max(size, num_drawn):
                return joined(*batches)


@dataclass(frozen=True, eq=False)
class _ThinningSelection(ShellSelection):
    """With many parameters, a shell that holds next to nothing keeps only its best few particles.

    Such a search has hundreds of levels, of which only the last few dozen matter.
    """

    saved_name: ClassVar[str] = "ShellSelection"

    def _shell(
        self, state: ParticleState, context: StepContext, mask: Array, lower: Array, upper: Array
    ) -> dict[str, Array]:
        shell = super()._shell(state, context, mask, lower, upper)
        log_live = weights.logsumexp(state.log_weights + state.log_likelihood)
        if state.ndim <= THINNED_ABOVE or not shell["log_expectation"] < log_live + _LIGHT_SHELL:
            return shell
        rows = np.argsort(shell["log_shares"])[-_THIN_SHELL:]
        kept = {name: shell[name][rows] for name in ("particles", "log_likelihood", "log_shares")}
        return shell | kept


def _stop(log_likelihoods: Array, state: ParticleState, context: StepContext) -> float:
    return math.inf


@dataclass(frozen=True)
class _Halve:
    """Keeps `first_kept` of the large initial sample, and then half, until too few are left."""

    size: int
    first_kept: int
    saved_name: ClassVar[str] = "Halve"

    def __call__(
        self, log_likelihoods: Array, state: ParticleState, context: StepContext
    ) -> float | Array:
        is_over = context.metadata.get(FOUND_RUGGED) or context.metadata.get(CUT_SHORT)
        if is_over or state.num_particles < SPARSE * self.size:
            return math.inf
        discarded = 0.5 if context.step_index else 1 - self.first_kept / state.num_particles
        return QuantileThresholdSchedule(discarded)(log_likelihoods, state, context)


def sweep_prior(likelihood: Likelihood, size: int, rng: np.random.Generator) -> Sample:
    """At least `size` scrambled Sobol points, which leave fewer holes than random draws do."""
    sobol = qmc.Sobol(likelihood.prior.ndim, rng=rng)
    # Sobol points lie on a grid that includes zero, so each goes to the middle of its cell.
    cubes = (sobol.random(SWEEP_BATCH) + 2.0**-31 for _ in range(0, size, SWEEP_BATCH))
    return joined(*(likelihood.at(special.ndtri(cube)) for cube in cubes))
