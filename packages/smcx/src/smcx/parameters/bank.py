"""A particle filter for each of many parameter vectors, run by one compiled function."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.random import Generator

from sequince.arrays.arguments import require_callable, require_memory
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError, DensityError
from sequince.storage.rechecking import keep_outside
from smcx import likelihood
from smcx.display import brief
from smcx.parameters import pytrees
from smcx.parameters.cores import Cores
from smcx.particle import filters, loop, plans
from smcx.particle.feynman_kac import Criterion
from smcx.particle.loop import Observation, Progress
from smcx.particle.plans import Filter
from smcx.particle.posterior import ParticleFilterRecord
from smcx.particle.resampling import ResamplingFn
from smcx.tracing import keys
from smcx.tracing.precision import has_float32, is_finite_unchecked, with_series
from smcx.tracing.returns import log_density
from smcx.tracing.staging import (
    Callback,
    PyTree,
    compiled,
    has_fast_draws,
    num_bytes,
    row_spec,
    stage,
)

ModelFn: TypeAlias = Callable[[PyTree], Sequence[plans.Sampler]]
"""From parameters to the callbacks of a filter, in order."""

FEWEST_PARTICLES = 128
MOST_PARTICLES = 2**13
"""The limits on a number of state particles that is chosen for the caller."""

_MODELS: dict[Filter, plans.Builder] = {
    filters.bootstrap_filter: plans.bootstrap,
    filters.auxiliary_filter: plans.auxiliary,
    filters.guided_filter: plans.guided,
}
_MOST_UNDEFINED = 4096
_NOISE_PAIRS = 100
_UPPER_QUARTILE = 1.1503
"""That of the absolute value of a standard normal draw."""


def _model_of(filter_fn: Filter) -> plans.Builder:
    if not callable(filter_fn) or filter_fn not in _MODELS:
        raise ArgumentError(
            "filter_fn must be smcx.bootstrap_filter, smcx.auxiliary_filter or "
            f"smcx.guided_filter; got {filter_fn!r}."
        )
    return _MODELS[filter_fn]


def require_callbacks(demand: str, callbacks: object, filter_fn: Filter) -> None:
    names = plans.argument_names(_model_of(filter_fn))
    if not isinstance(callbacks, tuple | list) or len(callbacks) != len(names):
        raise ArgumentError(
            f"{demand} the callbacks of {filter_fn.__name__}, ({', '.join(names)}); "
            f"got {callbacks!r:.200}."
        )


class Filters(NamedTuple):
    """A row for each parameter vector. All but `cloud` are NumPy arrays, and floats are float64."""

    positions: HostArray
    log_prior: HostArray
    earlier: HostArray
    """The log likelihood of all the emissions so far but the last."""
    latest: HostArray
    """The log likelihood of the last emission, given the earlier ones."""
    is_undefined: HostArray
    """Whether the filter gave NaN, which counts as zero likelihood. See `overflow`."""
    cloud: dict[str, PyTree]
    """The leaves of the last "particles", their "log_weights" and their "ess"."""

    def log_likelihood(self, power: float = 1.0) -> HostArray:
        """With the last emission's factor raised to `power`."""
        return self.earlier + power * self.latest

    def log_density(self, power: float = 1.0) -> HostArray:
        """The unnormalised log posterior."""
        return self.log_prior + self.log_likelihood(power)

    def take(self, indices: HostArray | slice) -> Self:
        return jax.tree.map(lambda rows: np.asarray(rows)[indices], self)

    def where(self, mask: HostArray, others: Self) -> Self:
        """These rows where `mask` holds, and the others elsewhere."""

        def choose(ours: HostArray, theirs: HostArray) -> HostArray:
            chosen = np.array(theirs)
            chosen[mask] = np.asarray(ours)[mask]
            return chosen

        return jax.tree.map(choose, self, others) if mask.any() else others


class Bank:
    """The caller's model and data, as a function of flat parameter vectors."""

    def __init__(
        self,
        model_fn: ModelFn,
        log_prior_fn: plans.LogDensity,
        example: PyTree,
        num_filters: int,
        data: tuple[HostArray, HostArray | None],
        filter_fn: Filter,
        resampling_fn: ResamplingFn | str,
        threshold: Criterion | float,
    ) -> None:
        require_callable("model_fn", model_fn)
        require_callable("log_prior_fn", log_prior_fn)
        self._model = _model_of(filter_fn)
        self.params = partial(pytrees.unflatten, example)
        size = len(pytrees.flatten(example))
        self._position = position = jax.ShapeDtypeStruct((size,), jnp.result_type(float))
        prior = stage(
            "log_prior_fn", lambda x: log_prior_fn(self.params(x)), position, check=log_density
        )
        # Constants that stayed on the host would be copied at every call.
        self.log_prior = jax.device_put(prior)
        self._model_fn, self._filter_fn, self._resampling = (
            model_fn,
            filter_fn,
            (resampling_fn, threshold),
        )
        self.data = {"emissions": data[0], "inputs": data[1]}
        self.length, self.num_filters, self.num_particles = len(data[0]), num_filters, 0
        self.undefined: HostArray = np.empty((0, size))
        """The latest positions at which a filter gave NaN."""
        self._staged_for = 0, True
        self.is_watched = False
        self.outside: HostArray = self.undefined
        self.extremes: HostArray = self.undefined
        """If watched, it keeps some positions of zero density, and the most extreme of the rest."""

    def resize(self, num_particles: int) -> None:
        """Prepare to run filters with this many particles."""
        if (num_particles, has_fast_draws.value) == self._staged_for:
            return

        def prepare(*series: jax.Array) -> tuple[Callback, Observation]:
            def kernel_at(position: HostArray) -> loop.Algorithm:
                callbacks = self._model_fn(self.params(position))
                require_callbacks("model_fn must return", callbacks, self._filter_fn)
                plan = plans.built_in(
                    self._model, tuple(callbacks), num_particles, *self._resampling
                )
                kernel, self._record = plan(*row_spec(series))
                return kernel

            # A kernel is a PyTree, so the function that builds it can itself be staged.
            return jax.device_put(stage("model_fn", kernel_at, self._position)), _observe(*series)

        self.kernel_at, self.observations = with_series(prepare, *self.data.values())
        self.state = row_spec(self._record.particles)
        require_memory(
            8 * self.num_filters * num_bytes(self._record),
            f"Running {self.num_filters:,} filters of {num_particles:,} particles",
            "Use fewer.",
            like="jax",
        )
        cloud = _cloud(Progress(None, self._record, self._record.log_evidence_increment))
        blank = jax.tree.map(lambda a: np.zeros((self.num_filters, *a.shape), a.dtype), cloud)
        self._blank, self.num_particles = jax.device_put(blank), num_particles
        self._staged_for = num_particles, has_fast_draws.value
        # One thread must compile the new size alone.
        self._cores = Cores()

    def run(self, rng: Generator | None, positions: HostArray, stop: int) -> Filters:
        """New filters over the first `stop` emissions, for at most `num_filters` positions.

        Without `rng`, every filter has the same fixed random numbers.
        """
        if not (spare := self.num_filters - len(positions)):
            return self._run(rng, positions, self._blank, 0, stop)
        # Another number of rows would compile again. Rows of NaN are skipped.
        padded = np.vstack([positions, np.full((spare, positions.shape[1]), np.nan)])
        return self._run(rng, padded, self._blank, 0, stop).take(slice(len(positions)))

    def advance(self, rng: Generator, before: Filters, time: int) -> Filters:
        """The same filters, after the emission at `time`."""
        so_far = before.log_likelihood()
        after = self._run(rng, before.positions, before.cloud, time, time + 1, so_far > -np.inf)
        return after._replace(earlier=so_far)

    def _run(
        self,
        rng: Generator | None,
        positions: HostArray,
        cloud: PyTree,
        start: int,
        stop: int,
        is_alive: HostArray | bool = True,
    ) -> Filters:
        with np.errstate(over="ignore"):
            positions = positions.astype(self._position.dtype)
        shape = len(positions), 2
        words = (
            rng.integers(2**32, size=shape, dtype=np.uint32) if rng else np.ones(shape, np.uint32)
        )
        is_needed = np.asarray(np.isfinite(positions).all(axis=1) & is_alive)
        span = np.array([start, stop], np.int32)
        run = partial(_run_each, self.kernel_at, self.log_prior, self.observations, span)
        figures, cloud = self._cores.share(
            lambda own: run((positions, words, own, cloud)), is_needed
        )
        log_prior, earlier, error, latest = np.asarray(figures, float).T
        if not (is_valid := log_prior < np.inf).all():
            params = brief(self.params(positions[is_valid.argmin()]))
            raise DensityError(
                f"log_prior_fn was NaN or +inf at params = {params}. It must be finite, or -inf "
                "outside the prior."
            )
        positions, earlier = positions.astype(float), earlier + error
        if (is_undefined := ~(np.maximum(earlier, latest) < np.inf)).any():
            self.undefined = np.vstack([self.undefined, positions[is_undefined]])[-_MOST_UNDEFINED:]
            earlier, latest = np.where(is_undefined, -np.inf, [earlier, latest])
        if self.is_watched:
            points, values = positions[is_needed], (earlier + latest)[is_needed]
            self.outside = keep_outside(self.outside, points, values)
            if len(inside := np.vstack([self.extremes, points[values > -np.inf]])):
                self.extremes = inside[np.union1d(inside.argmin(axis=0), inside.argmax(axis=0))]
        return Filters(positions, log_prior, earlier, latest, is_undefined, cloud)

    def noise(self, rng: Generator, positions: HostArray, stop: int) -> float:
        """The typical variance of the log likelihood at these positions, from pairs of runs."""
        positions, gaps = rng.permutation(positions)[:_NOISE_PAIRS], []
        for _ in range(math.ceil(_NOISE_PAIRS / len(positions))):
            first, second = (self.run(rng, positions, stop).log_likelihood() for _ in range(2))
            with np.errstate(invalid="ignore"):
                gaps.append(np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf))
        deviation = float(np.quantile(gaps, 0.75, method="nearest")) / _UPPER_QUARTILE
        return deviation * deviation / 2

    def particles_for(self, variance: float) -> int:
        """The power of two that would bring this variance near one, within limits."""
        wanted = self.num_particles * np.clip(variance, 1 / 16, 16)
        return int(np.clip(2 ** round(math.log2(wanted)), FEWEST_PARTICLES, MOST_PARTICLES))

    def draw_states(self, rng: Generator, current: Filters) -> list[HostArray]:
        """The leaves of one of each filter's last particles, drawn by weight."""
        running = np.exp(np.asarray(current.cloud["log_weights"], float)).cumsum(axis=1)
        marks = running[:, -1:] * rng.random((len(running), 1))
        chosen = np.arange(len(running)), (running > marks).argmax(axis=1)
        return [np.asarray(leaf)[chosen] for leaf in current.cloud["particles"]]

    def is_unresolved(self, position: HostArray) -> bool:
        """Whether the filter gave NaN here because float32 cannot resolve the model's noise."""

        def again() -> float:
            return np.nan if self.run(None, position[None], self.length).is_undefined[0] else 0.0

        is_narrow = has_float32((self.kernel_at, self._record, self._position))
        return is_narrow and is_finite_unchecked(again)


_observe = compiled()(loop.observe)


def _cloud(progress: Progress) -> dict[str, PyTree]:
    particles, log_weights = progress.record[:2]
    return {
        "particles": jax.tree.leaves(particles),
        "log_weights": log_weights,
        "ess": progress.ess,
    }


@compiled()
def _run_each(
    kernel_at: Callback,
    log_prior: Callback,
    observations: Observation,
    span: HostArray,
    rows: PyTree,
) -> tuple[jax.Array, PyTree]:
    start, stop = span

    def run_one(row: tuple[jax.Array, jax.Array, jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
        position, words, is_needed, cloud = row
        zero = jnp.zeros_like(cloud["ess"])
        prior = jnp.where(is_needed, log_prior(position).astype(zero.dtype), -jnp.inf)

        def keep(held: PyTree, row: jax.Array, progress: Progress) -> PyTree:
            return likelihood.add(*held), progress.record.log_evidence_increment

        def run() -> tuple[jax.Array, PyTree]:
            kernel = kernel_at(position)

            def begin() -> Progress:
                return loop.begin(kernel, words, observations)._replace(private=None)

            def go_on() -> Progress:
                shapes, log_weights = kernel.model.initial_sampler.output, cloud["log_weights"]
                particles = pytrees.with_leaves(shapes, cloud["particles"])
                ancestors = jnp.zeros(len(log_weights), jnp.int32)
                record = ParticleFilterRecord(particles, log_weights, ancestors, zero)
                return Progress(None, record, cloud["ess"])

            first = lax.cond(start == 0, begin, go_on)
            held = first, ((zero, zero), first.record.log_evidence_increment)
            last, ((earlier, error), latest) = loop.fold(
                kernel,
                partial(keys.derive, words),
                observations,
                (jnp.maximum(start, 1), stop),
                keep,
                held,
            )
            return jnp.stack([prior, earlier, jnp.nan_to_num(error), latest]), _cloud(last)

        def skip() -> tuple[jax.Array, PyTree]:
            return jnp.stack([prior, zero, zero, zero - jnp.inf]), cloud

        return lax.cond(prior > -jnp.inf, run, skip)

    # A CPU gains nothing from a wider array, and in turn can skip work that is not needed.
    return lax.map(run_one, rows) if jax.default_backend() == "cpu" else jax.vmap(run_one)(rows)
