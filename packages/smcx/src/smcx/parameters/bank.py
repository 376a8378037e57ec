"""A particle filter for each of many parameter vectors, run by one compiled function."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from sequince.arrays.arguments import require_callable, require_count, require_memory
from sequince.errors import ArgumentError, DensityError
from smcx import likelihood
from smcx.data import Array, ArrayLike, as_inputs, as_series, with_series
from smcx.display import brief
from smcx.particle import filters, loop, plans
from smcx.particle.loop import Observation, Progress
from smcx.tracing import keys
from smcx.tracing.returns import log_density
from smcx.tracing.staging import Callback, PyTree, compiled, num_bytes, row_spec, spec, stage

FEWEST_PARTICLES = 128
MOST_PARTICLES = 2**13
"""The limits on a number of state particles that is chosen for the caller."""
_TOLERABLE_VARIANCE = 4.0
"""Above this variance of the log likelihood, a pseudo-marginal chain starts to stick."""

_MODELS: dict[Any, Callable[..., Any]] = {
    filters.bootstrap_filter: plans.bootstrap,
    filters.auxiliary_filter: plans.auxiliary,
    filters.guided_filter: plans.guided,
}
_NOISE_PAIRS = 100
_UPPER_QUARTILE = 1.1503
"""That of the size of a standard normal draw."""


class Filters(NamedTuple):
    """A row for each parameter vector. All but `progress` are in float64 on the host."""

    positions: Array
    log_prior: Array
    earlier: Array
    """The log likelihood of all the emissions so far but the last."""
    latest: Array
    is_undefined: Array
    """Whether the filter gave NaN, which counts as zero likelihood. See `overflow`."""
    progress: Progress

    def log_likelihood(self, power: float = 1.0) -> Array:
        """With the last emission's factor raised to `power`."""
        return self.earlier + power * self.latest

    def log_density(self, power: float = 1.0) -> Array:
        """That of the posterior, unnormalised."""
        return self.log_prior + self.log_likelihood(power)

    def take(self, indices: Array) -> Self:
        return jax.tree.map(lambda rows: np.asarray(rows)[indices], self)

    def where(self, mask: Array, others: Self) -> Self:
        """These rows where `mask` holds, and the others elsewhere."""

        def choose(ours: Array, theirs: Array) -> Array:
            chosen = np.array(theirs)
            chosen[mask] = np.asarray(ours)[mask]
            return chosen

        return jax.tree.map(choose, self, others)


class Bank:
    """The caller's model as a function of flat vectors, with the data and the random numbers."""

    def __init__(
        self,
        key: Any,
        model_fn: Callable[[PyTree], Any],
        log_prior_fn: Callable[[PyTree], Any],
        example: PyTree,
        emissions: ArrayLike,
        inputs: ArrayLike,
        filter_fn: Callable[..., Any],
        *resampling: Any,
    ) -> None:
        require_callable("model_fn", model_fn)
        require_callable("log_prior_fn", log_prior_fn)
        if not callable(filter_fn) or filter_fn not in _MODELS:
            raise ArgumentError(
                "filter_fn must be smcx.bootstrap_filter, smcx.auxiliary_filter or "
                f"smcx.guided_filter; got {filter_fn!r}."
            )
        self.rng = np.random.default_rng(np.asarray(keys.root(keys.as_key(key))))
        flat, self._unravel = ravel_pytree(example)
        self._example, self._position = example, spec(flat)
        self._log_prior = stage(
            "log_prior_fn", lambda x: log_prior_fn(self._unravel(x)), flat, check=log_density
        )
        self._model_fn, self._filter_fn, self._resampling = model_fn, filter_fn, resampling
        emissions = as_series("emissions", emissions)
        self._series = emissions, as_inputs(inputs, len(emissions))
        self.length = len(emissions)
        self.undefined: list[Array] = []
        """Batches of the positions at which a filter gave NaN."""

    def resize(self, num_filters: int, num_particles: int) -> None:
        """Prepare to run this many filters at once, each with this many particles."""
        num_particles = require_count("num_particles", num_particles)
        model = _MODELS[self._filter_fn]
        names = plans.argument_names(model)

        def prepare(*series: Array) -> tuple[Callback, Observation]:
            def kernel_at(position: Array) -> Any:
                callbacks = self._model_fn(self._unravel(position))
                if not isinstance(callbacks, tuple | list) or len(callbacks) != len(names):
                    raise ArgumentError(
                        f"model_fn must return the callbacks of {self._filter_fn.__name__}, "
                        f"({', '.join(names)}); got {callbacks!r:.200}."
                    )
                plan = plans.built_in(model, tuple(callbacks), num_particles, *self._resampling)
                kernel, self._record = plan(*row_spec(series))
                return kernel

            # A kernel is a PyTree, so the function that builds it can itself be staged.
            return stage("model_fn", kernel_at, self._position), _observe(*series)

        self._kernel_at, self._observations = with_series(prepare, *self._series)
        require_memory(
            8 * num_filters * num_bytes(self._record),
            f"Running {num_filters:,} filters of {num_particles:,} particles",
            "Use fewer.",
        )
        shapes = Progress(None, self._record, self._record.log_evidence_increment)
        blank = jax.tree.map(lambda leaf: np.zeros((num_filters, *leaf.shape), leaf.dtype), shapes)
        self._blank, self.num_particles = jax.device_put(blank), num_particles

    def run(self, positions: Array, stop: int, needed: Array = None) -> Filters:
        """New filters over the first `stop` emissions. Rows that are not `needed` get -inf."""
        return self._run(positions, self._blank, 0, stop, needed)

    def advance(self, before: Filters, time: int) -> Filters:
        """The same filters, after the emission at `time`."""
        so_far = before.log_likelihood()
        after = self._run(before.positions, before.progress, time, time + 1, so_far > -np.inf)
        return after._replace(earlier=so_far)

    def _run(
        self, positions: Array, progress: Progress, start: int, stop: int, needed: Array
    ) -> Filters:
        with np.errstate(over="ignore"):
            positions = positions.astype(self._position.dtype)
        words = self.rng.integers(2**32, size=(len(positions), 2), dtype=np.uint32)
        is_needed = np.isfinite(positions).all(axis=1) & (True if needed is None else needed)
        span = np.array([start, stop], np.int32)
        rows = positions, words, is_needed, progress
        figures, progress = _run_each(
            self._kernel_at, self._log_prior, self._observations, span, rows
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
            self.undefined.append(positions[is_undefined])
            earlier, latest = np.where(is_undefined, -np.inf, [earlier, latest])
        return Filters(positions, log_prior, earlier, latest, is_undefined, progress)

    def noise(self, positions: Array, stop: int) -> float:
        """The typical variance of the log likelihood at these positions, from pairs of runs."""
        count, gaps = len(positions), []
        needed = self.rng.permutation(count) < _NOISE_PAIRS
        for _ in range(math.ceil(_NOISE_PAIRS / count)):
            pair = [self.run(positions, stop, needed).log_likelihood()[needed] for _ in "ab"]
            with np.errstate(invalid="ignore"):
                gaps.append(np.nan_to_num(np.abs(pair[0] - pair[1]), nan=np.inf, posinf=np.inf))
        quartile = np.quantile(gaps, 0.75, method="nearest")
        deviation = float(quartile) / _UPPER_QUARTILE
        return deviation * deviation / 2

    def noise_problems(self, variance: float) -> list[str]:
        """A sentence of warning, if this variance is too high."""
        if variance <= _TOLERABLE_VARIANCE:
            return []
        return [
            f"The log likelihood has a variance of {variance:.3g} with {self.num_particles:,} "
            "particles, so the parameters may stick. Raise num_particles, or use a guided filter."
        ]

    def particles_for(self, variance: float) -> int:
        """The power of two that would bring this variance near one, within limits."""
        wanted = self.num_particles * np.clip(variance, 1 / 16, 16)
        return int(np.clip(2 ** round(math.log2(wanted)), FEWEST_PARTICLES, MOST_PARTICLES))

    def draw_states(self, current: Filters) -> PyTree:
        """One of each filter's last particles, drawn by weight."""
        particles, log_weights = current.progress.record[:2]
        running = np.exp(np.asarray(log_weights, float)).cumsum(axis=1)
        marks = running[:, -1:] * self.rng.random((len(running), 1))
        chosen = np.arange(len(running)), (running > marks).argmax(axis=1)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[chosen], particles)

    def params(self, positions: Array) -> PyTree:
        """Vectors along the last axis, as the caller's PyTree with the other axes in front."""
        leaves, structure = jax.tree.flatten(self._example)
        parts = np.split(positions, np.cumsum([leaf.size for leaf in leaves])[:-1], axis=-1)
        shaped = [
            jnp.asarray(part.reshape(positions.shape[:-1] + leaf.shape).astype(leaf.dtype))
            for part, leaf in zip(parts, leaves, strict=True)
        ]
        return jax.tree.unflatten(structure, shaped)


_observe = jax.jit(loop.observe)


@compiled()
def _run_each(
    kernel_at: Callback, log_prior: Callback, observations: Observation, span: Array, rows: Any
) -> tuple[Array, Progress]:
    start, stop = span

    def run_one(row: tuple[Array, Array, Array, Progress]) -> tuple[Array, Progress]:
        position, words, is_needed, before = row
        zero = jnp.zeros_like(before.ess)
        prior = jnp.where(is_needed, log_prior(position).astype(zero.dtype), -jnp.inf)

        def keep(held: Any, row: Array, progress: Progress) -> Any:
            return likelihood.add(*held), progress.record.log_evidence_increment

        def run() -> tuple[Array, Progress]:
            kernel = kernel_at(position)
            first = lax.cond(
                start == 0,
                lambda: loop.begin(kernel, words, observations)._replace(private=None),
                lambda: before,
            )
            latest = jnp.where(start == 0, first.record.log_evidence_increment, 0)
            times, held = (jnp.maximum(start, 1), stop), (first, ((zero, zero), latest))
            last, ((earlier, error), latest) = loop.fold(
                kernel, partial(keys.derive, words), observations, times, keep, held
            )
            return jnp.stack([prior, earlier, jnp.nan_to_num(error), latest]), last

        def skip() -> tuple[Array, Progress]:
            return jnp.stack([prior, zero, zero, zero - jnp.inf]), before

        return lax.cond(prior > -jnp.inf, run, skip)

    # A CPU gains nothing from a wider array, and in turn can skip work that is not needed.
    return lax.map(run_one, rows) if jax.default_backend() == "cpu" else jax.vmap(run_one)(rows)
