"""Steps that reweight the particles towards the next target."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from sequince import weights
from sequince.arrays import backend
from sequince.arrays.arguments import choose, require_between, require_callable, require_count
from sequince.arrays.conversion import as_host_array
from sequince.arrays.types import Array, Key
from sequince.errors import ArgumentError, CheckpointError
from sequince.model.densities import as_log_values
from sequince.smc import Metadata, ParticleState, StepContext, power
from sequince.smc.targets import SequentialPosterior, TemperedPosterior
from sequince.steps.base import SMCStep, StepResult, UseTarget, record


@dataclass(frozen=True, eq=False)
class IncrementalWeighting(SMCStep):
    """Adds `log_increment(particles, context)`, shape (n,), to the log weights.

    The function finds this iteration's datum in `context.observation`.

    Examples:
        >>> import sequince as sq
        >>> step = sq.steps.IncrementalWeighting(lambda x, context: x[:, 0] * context.observation)
        >>> smc = sq.SequentialMonteCarlo([step])
        >>> smc.run(sq.ParticleState([1.0]), rng=0, observations=[2, 3]).log_evidence()
        5.0
    """

    log_increment: Callable[[Array, StepContext], Array]

    def __post_init__(self) -> None:
        require_callable("log_increment", self.log_increment)

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        returned = self.log_increment(backend.private_copy(state.particles), context)
        state = state.reweighted(as_log_values(returned, state.particles, "log_increment"))
        return state, context, key, None


@dataclass(frozen=True, eq=False)
class Tempering(UseTarget):
    """Raises the temperature β of a `TemperedPosterior`. Subclasses say to what."""

    target: TemperedPosterior
    target_type = TemperedPosterior

    @abstractmethod
    def next_temperature(
        self, state: ParticleState, context: StepContext, log_ratios: Array
    ) -> tuple[Array, Array]:
        """The new temperature, and whether it is the last."""

    def initialize_functional_metadata(self, state: ParticleState, metadata: Metadata) -> Metadata:
        temperature = backend.asarray(metadata.get("temperature", 0.0), state.particles)
        return metadata | {"temperature": temperature}

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        state, context = self.target.cached(state, context)
        _, log_ratios = self.target.path(state.points)
        temperature, is_last = self.next_temperature(state, context, log_ratios)
        state = state.reweighted(power(log_ratios, temperature - context.metadata["temperature"]))
        context = context.with_metadata(temperature=temperature).request_stop(is_last)
        return state, context, key, record(state, temperature=temperature)

    def status(self, context: StepContext) -> dict[str, float]:
        return {"temperature": float(context.metadata["temperature"])}


@dataclass(frozen=True, eq=False)
class FixedTempering(Tempering):
    """Takes a `TemperedPosterior` through a list of temperatures, and then ends the run.

    Args:
        target: The `TemperedPosterior`.
        temperatures: An increasing list in (0, 1]. A leading zero is skipped.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> from sequince import steps
        >>> prior = sq.Prior([stats.norm()])
        >>> target = sq.TemperedPosterior(prior, lambda x: -1.5 * x[:, 0] ** 2)
        >>> moves = [steps.Resample(), steps.AdaptiveMutation()]
        >>> smc = sq.SequentialMonteCarlo([steps.FixedTempering(target, [0.3, 1]), *moves])
        >>> state = sq.ParticleState(prior.sample(4000, rng=0))
        >>> round(smc.run(state, rng=0).log_evidence(), 1)  # Z is 1/2.
        -0.7
    """

    temperatures: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        values = as_host_array(self.temperatures, "temperatures")
        # A ladder built by adding can end a rounding error short of one.
        values[np.isclose(values, 1, rtol=0, atol=1e-12)] = 1
        is_ordered = values.ndim == 1 and values.size > 0 and np.all(np.diff(values) > 0)
        if not (is_ordered and values[0] >= 0 and 0 < values[-1] <= 1):
            raise ArgumentError(
                f"temperatures must be a list that increases within [0, 1]; got {values.tolist()}."
            )
        self.__dict__["temperatures"] = values[values > 0]

    def next_temperature(
        self, state: ParticleState, context: StepContext, log_ratios: Array
    ) -> tuple[Array, Array]:
        xp = backend.namespace(log_ratios)
        ladder = backend.asarray(self.temperatures, log_ratios)
        temperature = xp.min(xp.where(ladder > context.metadata["temperature"], ladder, ladder[-1]))
        return temperature, temperature == ladder[-1]


@dataclass(frozen=True, eq=False)
class AdaptiveTempering(Tempering):
    """Raises the temperature as far as the weights allow, and ends the run when it is one.

    Args:
        target: The `TemperedPosterior`.
        ess_ratio: The part of the effective sample size that each rise keeps.
        criterion: "ess", or "cess" for the conditional effective sample size of Zhou, Johansen and
            Aston (2016), which spaces the targets evenly even when resampling is occasional.
            After a resampling the two are the same.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> from sequince import steps
        >>> prior = sq.Prior([stats.norm()])
        >>> target = sq.TemperedPosterior(prior, lambda x: -1.5 * x[:, 0] ** 2)
        >>> tempering = steps.AdaptiveTempering(target, ess_ratio=0.9)
        >>> smc = sq.SequentialMonteCarlo([tempering, steps.Resample(), steps.AdaptiveMutation()])
        >>> state = sq.ParticleState(prior.sample(4000, rng=0))
        >>> round(smc.run(state, rng=0).log_evidence(), 1)  # Z is 1/2.
        -0.7
    """

    _: KW_ONLY
    ess_ratio: float = 0.7
    criterion: Literal["ess", "cess"] = "ess"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("ess_ratio", self.ess_ratio, 0, 1)
        choose("criterion", self.criterion, dict.fromkeys(("ess", "cess")))

    def next_temperature(
        self, state: ParticleState, context: StepContext, log_ratios: Array
    ) -> tuple[Array, Array]:
        before, conditional = context.metadata["temperature"], self.criterion == "cess"
        after = next_exponent(state, log_ratios, before, self.ess_ratio, conditional=conditional)
        return after, after == 1


def next_exponent(
    state: ParticleState, log_ratios: Array, before: Array, ess_ratio: float, *, conditional: bool
) -> Array:
    """The power of exp(log_ratios), from `before` up to one, that keeps `ess_ratio` of the ESS."""
    xp = backend.namespace(log_ratios)
    limits = xp.finfo(before.dtype)
    increment = weights.temperature_increment(
        state.log_weights, log_ratios, 1 - before, ess_ratio, conditional=conditional
    )
    # If many particles have zero likelihood, a step that does nothing but drop them comes first.
    # The others may be too few to judge a real step by, until they have been mutated.
    possible = xp.sum(xp.where(log_ratios > -math.inf, state.weights, 0.0))
    increment = xp.where(possible < ess_ratio, 1e3 * float(limits.smallest_normal), increment)
    # A step too small to change the exponent would repeat for ever.
    increment = xp.maximum(increment, before * (2 * float(limits.eps)))
    return xp.where(increment >= 1 - before, 1.0, before + increment)


@dataclass(frozen=True, eq=False)
class DataTempering(UseTarget):
    """Brings in the observations a batch at a time (Chopin, 2002), and ends the run with them.

    Args:
        target: The `SequentialPosterior`.
        batch_size: The number of rows in a batch.
        ess_ratio: A batch that would keep less than this part of the conditional effective sample
            size is tempered in over several iterations. With None, each batch takes exactly one.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> from sequince import steps
        >>> prior = sq.Prior([stats.norm()])
        >>> rows = [0.3, 1.2, -0.4]
        >>> target = sq.SequentialPosterior(prior, lambda x, y: stats.norm.logpdf(y, x), rows)
        >>> smc = sq.SequentialMonteCarlo([steps.DataTempering(target, batch_size=2)])
        >>> state = sq.ParticleState(prior.sample(4000, rng=0))
        >>> smc.run(state, rng=0).history("num_observed")
        [2, 3]
    """

    target: SequentialPosterior
    target_type = SequentialPosterior
    batch_size: int = 1
    _: KW_ONLY
    ess_ratio: float | None = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("batch_size", self.batch_size)
        if self.ess_ratio is not None:
            require_between("ess_ratio", self.ess_ratio, 0, 1)

    def initialize_functional_metadata(self, state: ParticleState, metadata: Metadata) -> Metadata:
        none = backend.integer(0, state.particles)
        zero = backend.asarray(0.0, state.particles)
        return {"num_observed": none, "num_entering": none, "entering_power": zero} | metadata

    def initialize_functional_state_and_context(
        self, state: ParticleState, context: StepContext
    ) -> tuple[ParticleState, StepContext]:
        seen, total = int(context.metadata["num_observed"]), len(self.target.observations)
        if seen > total:
            raise CheckpointError(f"The run has used {seen} observations, and is given {total}.")
        if seen == int(context.metadata.get("num_available", -1)) < total:
            # The run ended with its data, and more have come since.
            context = context.replace(stop_requested=backend.flag(False, state.particles))
        context = context.with_metadata(num_available=backend.integer(total, state.particles))
        return super().initialize_functional_state_and_context(state, context)

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        state, context = self.target.cached(state, context)
        xp, size = backend.namespace(state.particles), int(self.batch_size)
        start, before = context.metadata["num_observed"], context.metadata["entering_power"]
        total = len(self.target.observations)
        stop = xp.where(
            before > 0, start + context.metadata["num_entering"], xp.clip(start + size, 0, total)
        )
        log_ratios, calls = self.target.likelihood_of_rows(
            state.particles, state.log_prior > -math.inf, start, stop, size
        )
        after = xp.ones_like(before)
        if self.ess_ratio is not None:
            after = next_exponent(state, log_ratios, before, self.ess_ratio, conditional=True)
        increments = power(log_ratios, after - before)
        state = state.reweighted(increments).replace(
            log_likelihood=state.log_likelihood + increments
        )
        seen = xp.where(after == 1, stop, start)
        context = context.count_calls(calls).with_metadata(
            num_observed=seen,
            num_entering=stop - seen,
            entering_power=xp.where(after == 1, 0.0, after),
        )
        return state, context.request_stop(seen == total), key, record(state, num_observed=seen)

    def status(self, context: StepContext) -> dict[str, float]:
        return {"num_observed": int(context.metadata["num_observed"])}
