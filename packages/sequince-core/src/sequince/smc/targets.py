"""The sequences of distributions that a pipeline moves through."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from sequince.arrays import backend
from sequince.arrays.arguments import require_callable
from sequince.arrays.conversion import as_float_array
from sequince.arrays.types import AnyArray, Array, HostArray
from sequince.errors import ArgumentError, ConfigurationError, DensityError
from sequince.model.densities import LogDensity, as_real_array, call_density
from sequince.smc.calls import call_likelihood, is_recording, note_outside, recheck
from sequince.smc.context import StepContext
from sequince.smc.state import ParticleState, Points

_PROPOSAL_PROBES = 8
_LEAST_PLAUSIBLE_CONSTANT = -1e6


@dataclass(frozen=True, eq=False)
class Target(ABC):
    """A prior and a likelihood, and a rule that combines them. Subclasses write `log_density`.

    Args:
        log_prior: From a batch of points, shape (n, d), to their log densities, shape (n,).
        log_likelihood: The same. It is never given a point of zero prior.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> class Flattened(sq.Target):
        ...     def log_density(self, points, context):
        ...         return points.log_prior + points.log_likelihood / 10
        >>> target = Flattened(sq.Prior([stats.norm()]), lambda x: -1.5 * x[:, 0] ** 2)
        >>> smc = sq.SequentialMonteCarlo([sq.steps.UseTarget(target), sq.steps.RandomWalk(1.0)])
    """

    log_prior: LogDensity
    log_likelihood: LogDensity

    is_hard_constraint: ClassVar[bool] = False
    """Whether the density is always either the prior's or zero. A move can then be rejected on
    the prior alone, without a likelihood call."""

    def __post_init__(self) -> None:
        if isinstance(self.log_prior, dict | list):
            raise ArgumentError("log_prior must be callable. Pass sequince.Prior(entries).")
        require_callable("log_prior", self.log_prior)
        require_callable("log_likelihood", self.log_likelihood)

    @abstractmethod
    def log_density(self, points: Points, context: StepContext) -> Array:
        """The current unnormalised log density, from values already computed."""

    def evidence_refusal(self, context: StepContext) -> str | None:
        """Why this target's particles and normalising constant never stand for a posterior."""
        return None

    def shortfall(self, context: StepContext) -> str | None:
        """How far the run is from the posterior, or None if it has arrived."""
        return None

    def prior_at(self, particles: Array) -> Array:
        values = call_density(self.log_prior, backend.private_copy(particles), "log_prior")
        return note_outside("log_prior", particles, values)

    def likelihood_at(
        self, particles: Array, mask: Array, context: StepContext
    ) -> tuple[Array, Array]:
        """The log likelihood where `mask` holds, -inf elsewhere, and the number of calls."""
        likelihood = partial(call_likelihood, self.log_likelihood)
        values, calls = backend.evaluate_where(likelihood, particles, mask)
        return note_outside("log_likelihood", particles, values, mask), calls

    def evaluate(self, particles: Array, context: StepContext) -> tuple[Points, Array]:
        """Both densities, and the number of calls. The likelihood skips points of zero prior."""
        log_prior = self.prior_at(particles)
        log_likelihood, calls = self.likelihood_at(particles, log_prior > -math.inf, context)
        return Points(particles, log_prior, log_likelihood), calls

    def cached(
        self, state: ParticleState, context: StepContext
    ) -> tuple[ParticleState, StepContext]:
        """`state` with this target's density values, evaluated only if it lacks them."""
        if state.cache_owner is self:
            return state, context
        if state.cache_owner is not None and backend.is_traced(state.particles):
            raise ConfigurationError(
                "The state's cached densities belong to another target. "
                "Call smc.initialize_functional before calling the iteration."
            )
        points, calls = self.evaluate(state.particles, context)
        return state.with_points(points).replace(cache_owner=self), context.count_calls(calls)

    def prepare(
        self, state: ParticleState, context: StepContext
    ) -> tuple[ParticleState, StepContext]:
        """Make this the context's target and fill the cache, for a new run or a resumed one."""
        if context.target not in (None, self):
            raise ConfigurationError("A pipeline has one target, and these steps name two.")
        context = context.replace(target=self)
        if state.cache_owner is SAVED_CACHE:
            self._recheck(state, context)
            return state.replace(cache_owner=self), context
        if state.cache_owner is self:
            # The caller has made these calls already, and the result rests on them.
            context = context.count_calls(state.num_particles)
        state, context = self.cached(state, context)
        if not backend.is_traced(state.log_likelihood):
            self._check_start(state, context)
            if context.functional and is_recording():
                # Compiled proposals are never seen, so these stand for the ones outside the prior.
                centre = backend.namespace(state.particles).mean(state.particles, axis=0)
                self.prior_at(centre + 1.5 * (state.particles - centre))
        return state, context

    def _check_start(self, state: ParticleState, context: StepContext) -> None:
        xp = backend.namespace(state.particles)
        weighted = state.log_weights > -math.inf
        outside = weighted & (self.log_start_density(state.points) == -math.inf)
        if xp.any(outside):
            example = backend.to_numpy(state.particles)[backend.to_numpy(outside)][0].tolist()
            raise ArgumentError(
                f"{int(backend.count(outside))} initial particles, such as {example}, have zero "
                "density under the distribution that they should be drawn from."
            )
        best = float(xp.max(xp.where(weighted, state.log_likelihood, -math.inf)))
        # One huge negative value everywhere is a stand-in for zero, such as -1e300.
        if best < _LEAST_PLAUSIBLE_CONSTANT and xp.all(~weighted | (state.log_likelihood == best)):
            raise DensityError(
                f"No draw had finite likelihood: log_likelihood is {best} at all "
                f"{state.num_particles:,} initial particles. Use more, or a narrower prior."
            )

    def log_start_density(self, points: Points) -> Array:
        """The log density that the initial particles are drawn from."""
        return points.log_prior

    def _recheck(self, state: ParticleState, context: StepContext) -> None:
        def likelihood(particles: Array) -> Array:
            return self.evaluate(particles, context)[0].log_likelihood

        recheck("log_prior", self.prior_at, state.particles, state.log_prior)
        recheck("log_likelihood", likelihood, state.particles, state.log_likelihood)


SAVED_CACHE: Any = "saved"
"""The `cache_owner` of a restored state, until a target has confirmed the values."""


def current_target(context: StepContext, step: object) -> Target:
    if not isinstance(context.target, Target):
        raise ConfigurationError(
            f"{type(step).__name__} needs a target. Add a weighting step that has one, such as "
            "AdaptiveTempering(target), or the step UseTarget(target)."
        )
    return context.target


@dataclass(frozen=True, eq=False)
class Posterior(Target):
    """Prior times likelihood, the same at every iteration.

    Args:
        log_prior: From a batch of points, shape (n, d), to their log densities, shape (n,).
        log_likelihood: The same. It is never given a point of zero prior.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> from sequince import steps
        >>> prior = sq.Prior([stats.norm()])
        >>> target = sq.Posterior(prior, lambda x: -1.5 * x[:, 0] ** 2)
        >>> smc = sq.SequentialMonteCarlo([steps.UseTarget(target), steps.RandomWalk(num_steps=50)])
        >>> state = sq.ParticleState(prior.sample(4000, rng=0))
        >>> round(float(smc.run(state, rng=0, num_steps=1)["x0"].std()), 1)
        0.5
    """

    def log_density(self, points: Points, context: StepContext) -> Array:
        return points.log_prior + points.log_likelihood


@dataclass(frozen=True, eq=False)
class TemperedPosterior(Target):
    """q^(1-β) (prior × likelihood)^β, with β in `context.metadata["temperature"]`.

    Args:
        log_prior: From a batch of points, shape (n, d), to their log densities, shape (n,).
        log_likelihood: The same. It is never given a point of zero prior.
        log_proposal: The normalised log density q of the initial particles. By default, the prior.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> from sequince import steps
        >>> prior = sq.Prior([stats.norm()])
        >>> target = sq.TemperedPosterior(prior, lambda x: -1.5 * x[:, 0] ** 2)
        >>> smc = sq.SequentialMonteCarlo([steps.FixedTempering(target, [1.0])])
        >>> state = sq.ParticleState(prior.sample(4000, rng=0))
        >>> round(smc.run(state, rng=0).log_evidence(), 1)  # Z is 1/2.
        -0.7
    """

    log_proposal: LogDensity | None = None

    def log_start_density(self, points: Points) -> Array:
        if self.log_proposal is None:
            return points.log_prior
        sent = backend.private_copy(points.particles)
        values = call_density(self.log_proposal, sent, "log_proposal")
        return note_outside("log_proposal", points.particles, values)

    def prepare(
        self, state: ParticleState, context: StepContext
    ) -> tuple[ParticleState, StepContext]:
        state, context = super().prepare(state, context)
        if self.log_proposal is None:
            return state, context

        def start_density(particles: Array) -> Array:
            return self.log_start_density(Points(particles, None, None))  # type: ignore[arg-type]

        if saved := context.metadata.get("proposal_probe"):
            recheck("log_proposal", start_density, *saved)
            return state, context
        # The particles do not carry this density, so a few values are kept to check it by.
        probes = state.particles[: min(_PROPOSAL_PROBES, state.num_particles), :]
        return state, context.with_metadata(proposal_probe=(probes, start_density(probes)))

    def path(self, points: Points) -> tuple[Array, Array]:
        """The log density at β = 0, and its derivative in β."""
        start = self.log_start_density(points)
        if self.log_proposal is None:
            return start, points.log_likelihood
        xp = backend.namespace(start)
        covered = start > -math.inf
        log_ratio = points.log_prior + points.log_likelihood - xp.where(covered, start, 0.0)
        return start, xp.where(covered, log_ratio, -math.inf)

    def log_density(self, points: Points, context: StepContext) -> Array:
        start, slope = self.path(points)
        return start + power(slope, context.metadata["temperature"])

    def shortfall(self, context: StepContext) -> str | None:
        temperature = float(context.metadata["temperature"])
        reason = f"Tempering stopped at temperature {temperature:.3g}, short of the posterior"
        return None if temperature == 1 else reason


def power(log_values: AnyArray, exponent: Array) -> AnyArray:
    """exponent × log_values, with 0⁰ = 1."""
    return exponent * backend.namespace(log_values).where(exponent > 0, log_values, 0.0)


@dataclass(frozen=True, eq=False)
class SequentialPosterior(Target):
    """The posterior given the first `context.metadata["num_observed"]` observations.

    While `DataTempering` brings in a batch, its likelihood counts to a fractional power.

    Args:
        log_prior: From a batch of points, shape (n, d), to their log densities, shape (n,).
        log_likelihood: From the points and m rows of `observations` to a term for each point and
            row, shape (n, m).
        observations: One row for each. Rows that are all NaN are missing, and are left out.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> from sequince import steps
        >>> prior = sq.Prior([stats.norm()])
        >>> rows = [0.3, 1.2, -0.4]
        >>> target = sq.SequentialPosterior(prior, lambda x, y: stats.norm.logpdf(y, x), rows)
        >>> smc = sq.SequentialMonteCarlo([steps.DataTempering(target)])
        >>> state = sq.ParticleState(prior.sample(4000, rng=0))
        >>> round(float(smc.run(state, rng=0)["x0"].mean()), 1)
        0.3
    """

    log_likelihood: Callable[[Array, Array], Array]  # type: ignore[assignment]
    observations: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        rows = backend.to_numpy(as_float_array(self.observations, "observations"))
        if rows.ndim == 0 or np.isnan(rows).all():
            raise ArgumentError("observations must have at least one row that is not missing.")
        is_missing = np.isnan(rows).reshape(len(rows), -1).all(axis=1)
        self.__dict__["observations"] = rows[~is_missing]

    def log_density(self, points: Points, context: StepContext) -> Array:
        return points.log_prior + points.log_likelihood

    def likelihood_at(
        self, particles: Array, mask: Array, context: StepContext
    ) -> tuple[Array, Array]:
        seen, entering = context.metadata["num_observed"], context.metadata["num_entering"]
        discount = seen, context.metadata["entering_power"]
        most = len(self.observations)
        values, calls = self.likelihood_of_rows(
            particles, mask, 0 * seen, seen + entering, most, discount
        )
        return note_outside("log_likelihood", particles, values, mask), calls

    def likelihood_of_rows(
        self,
        particles: Array,
        mask: Array,
        start: Array,
        stop: Array,
        most: int,
        discount: tuple[Array, Array] | None = None,
    ) -> tuple[Array, Array]:
        """The log likelihood of the rows from `start` up to `stop`, which are at most `most`.

        `discount` is a row, and a power for the terms from that row on.
        """
        xp = backend.namespace(particles)
        if not backend.is_traced(stop) and stop == start:
            zeros = xp.zeros_like(particles[:, 0])
            return xp.where(mask, zeros, -math.inf), backend.integer(0, particles)
        # JAX would compile anew for each number of rows, so it masks the spare ones instead.
        size = most if backend.library(particles) == "jax" else int(stop - start)
        rows = xp.arange(size, dtype=stop.dtype, device=backend.device(stop)) + start
        data = xp.take(
            backend.asarray(self.observations, particles), xp.minimum(rows, stop - 1), axis=0
        )
        powers = xp.astype(rows < stop, particles.dtype)
        if discount is not None:
            powers = xp.where(rows < discount[0], powers, powers * discount[1])

        def total(batch: Array) -> Array:
            terms = as_real_array(self.log_likelihood(batch, data), batch, "log_likelihood")
            if terms.shape != (batch.shape[0], size):
                raise DensityError(
                    f"log_likelihood returned shape {tuple(terms.shape)}; expected "
                    f"{(batch.shape[0], size)}, one term for each particle and observation."
                )
            sums = xp.sum(power(terms, powers), axis=1)
            if not backend.is_traced(sums) and xp.any(xp.isnan(sums)):
                _blame_gaps(
                    backend.to_numpy(data)[backend.to_numpy(xp.all(xp.isnan(terms), axis=0))]
                )
            return sums

        likelihood = partial(call_likelihood, total, label=(start, stop, *(discount or ())))
        return backend.evaluate_where(likelihood, particles, mask)

    def shortfall(self, context: StepContext) -> str | None:
        seen, total = int(context.metadata["num_observed"]), len(self.observations)
        return None if seen == total else f"The run has used {seen} of {total} observations"


def _blame_gaps(spoiled_rows: HostArray) -> None:
    for row in spoiled_rows:
        if np.isnan(row).any():
            raise DensityError(
                f"log_likelihood returned nan for the row {row.tolist()}. Only rows that are all "
                "NaN are left out. Drop this one, or leave its gaps out of the term."
            )
