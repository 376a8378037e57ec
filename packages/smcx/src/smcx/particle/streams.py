"""The particle filters, fed as data arrive.

Each function takes the arguments of its filter, without `emissions` and `inputs`, and returns a
`Stream` that gives the bits of that filter's one pass with the same key. Its results hold NumPy
arrays.
"""

import inspect
from collections.abc import Callable, Hashable

import jax
import numpy as np

from sequince.errors import ArgumentError
from smcx.data import Array
from smcx.particle import custom, filters, loop, plans
from smcx.particle.lineage import Lineage
from smcx.particle.loop import Carry, Plan, SummaryFn
from smcx.particle.models import StateAndParams
from smcx.particle.posterior import LiuWestPosterior, ParticleFilterPosterior
from smcx.streaming import Stream
from smcx.tracing import keys
from smcx.tracing.keys import Seed
from smcx.tracing.precision import with_series
from smcx.tracing.staging import PyTree, row_spec

_LEAST_CAPACITY = 2
"""With room for only one row, XLA would lift work out of the loop, and round it differently."""


def _streamed(
    filter_fn: Callable[..., object], model: plans.Builder, example: str
) -> Callable[..., Stream]:
    """The stream function of a built-in filter. The model takes the filter's names for things."""
    whole, name = inspect.signature(filter_fn), f"{model.__name__}_stream"
    kept = [each for each in whole.parameters.values() if each.name not in ("emissions", "inputs")]
    signature = inspect.Signature(kept, return_annotation=Stream)

    def make(*args: object, **options: object) -> Stream:
        if unknown := options.keys() - signature.parameters.keys():
            raise ArgumentError(
                f"{name} has no option {', '.join(unknown)}. It takes those of its filter, except "
                "that emissions and inputs go to update or extend."
            )
        (bound := signature.bind(*args, **options)).apply_defaults()
        given = bound.arguments
        callbacks = tuple(given[each] for each in plans.argument_names(model))
        resampling = given["resampling_fn"], given["resampling_threshold"]
        plan = plans.built_in(model, callbacks, given["num_particles"], *resampling)
        feeder = _Feeder(given["key"], plan, given["store_history"], given["summary_fn"])

        def advance(*chunk: PyTree) -> tuple[Carry, ParticleFilterPosterior | LiuWestPosterior]:
            carry, result = feeder.advance(*chunk)
            return carry, LiuWestPosterior.of(result) if model is plans.liu_west else result

        return Stream(f"{model.__name__} filter", feeder.start, advance, _restart, parts=_parts)

    make.__name__ = make.__qualname__ = name
    make.__doc__ = f"""Make a `{filter_fn.__name__}` that is fed its data as they arrive.

    It takes the arguments of that filter, without `emissions` and `inputs`.

    Returns:
        A stream, whose `update` and `extend` return the filter's result for the new times.

    Examples:
        >>> import jax.random as jr, smcx
        >>> initial = lambda key, count: jr.normal(key, (count,))
        >>> move = lambda key, state, *_: state + jr.normal(key)
        >>> log_near = lambda value, centre, *_: -0.5 * (value - centre) ** 2
        >>> stream = smcx.{name}(0, {example}, 500)
        >>> stream.update(0.1).filtered_particles.shape
        (1, 500)
    """
    make.__dict__["__signature__"] = signature
    return make


bootstrap_stream = _streamed(filters.bootstrap_filter, plans.bootstrap, "initial, move, log_near")
auxiliary_stream = _streamed(
    filters.auxiliary_filter, plans.auxiliary, "initial, move, log_near, log_near"
)
guided_stream = _streamed(
    filters.guided_filter,
    plans.guided,
    "initial, move, lambda y, *x: log_near(*x), log_near, log_near",
)
liu_west_stream = _streamed(
    filters.liu_west_filter, plans.liu_west, "initial, move, log_near, log_near, initial"
)


def particle_stream(
    key: Seed,
    initialize: Callable[..., PyTree],
    step: Callable[..., PyTree],
    *,
    store_history: bool = True,
    summary_fn: SummaryFn | None = None,
) -> Stream:
    """Make a `run_particle_filter` that is fed its data as they arrive.

    It takes the arguments of that filter, without `emissions` and `inputs`.

    Returns:
        A stream, whose `update` and `extend` return the filter's result for the new times.

    Examples:
        >>> import jax.numpy as jnp, jax.random as jr, smcx
        >>> def step(carry, time, emission, key):
        ...     cloud = jr.normal(key, (100,))
        ...     log_weights, total = smcx.log_normalize(-0.5 * (emission[0] - cloud) ** 2)
        ...     increment = total - jnp.log(100)
        ...     return (), smcx.ParticleFilterRecord(cloud, log_weights, jnp.arange(100), increment)
        >>> initialize = lambda *given: step((), *given)
        >>> smcx.particle_stream(0, initialize, step).update(0.1).ess.shape
        (1,)
    """
    feeder = _Feeder(key, custom.plan(initialize, step), store_history, summary_fn)
    return Stream("custom particle filter", feeder.start, feeder.advance, _restart, parts=_parts)


def _restart(new: Carry, old: Carry | None, emission: Array) -> Carry:
    """A restored stream keeps its saved random numbers."""
    last_seen = np.asarray(emission, new.last_seen.dtype)
    return new._replace(words=(old or new).words, last_seen=last_seen)


def _parts(carry: Carry) -> dict[str, PyTree]:
    """The carry under the names that files use, which must not change."""
    private, record, ess = carry.progress
    parts = {
        "random_words": carry.words,
        "particles": record.particles,
        "log_weights": record.log_weights,
        "ancestors": record.ancestors,
        "log_evidence_increment": record.log_evidence_increment,
        "ess": ess,
        "last_emission": carry.last_seen,
    }
    if isinstance(record.particles, StateAndParams):
        parts["particles"], parts["params"] = record.particles
    if not isinstance(private, Lineage):
        return parts | {"carried": private}
    names = "families", "family_errors", "shifts", "loglik_variance", "tail_variance"
    return parts | dict(zip(names, private, strict=True))


class _Feeder:
    """Stages a plan on the first data, and runs it on each chunk."""

    def __init__(
        self, key: Seed, plan: Plan, store_history: bool, summary_fn: SummaryFn | None
    ) -> None:
        self._key, self._plan, self._summary_fn = keys.as_key(key), plan, summary_fn
        self._store_history = bool(store_history)
        # A refused restore stages other shapes, which must not displace those in use.
        self._staged: dict[Hashable, tuple[PyTree, ...]] = {}

    def start(self, emissions: Array, inputs: Array) -> Carry:
        def stage(*series: Array) -> Carry:
            rows = row_spec(series)
            algorithm, record = self._plan(*rows)
            summary = loop.stage_summary(self._summary_fn, record)
            loop.require_records_fit(record, summary, _LEAST_CAPACITY, self._store_history)
            words, row = keys.root(self._key), rows[0]
            shapes = jax.eval_shape(lambda: loop.begin(algorithm, words, loop.observe(*series)))
            self._staged[_form(row, series[1])] = (
                rows,
                record,
                jax.enable_x64.value,
                *jax.device_put((algorithm, summary)),
            )
            progress = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
            unseen = np.nan if row.dtype.kind == "f" else 0
            return Carry(words, progress, np.full(row.shape, unseen, row.dtype))

        return with_series(stage, emissions, inputs)

    def advance(
        self, carry: Carry, start: int, emissions: Array, inputs: Array
    ) -> tuple[Carry, ParticleFilterPosterior]:
        rows, record, is_wide, algorithm, summary = self._staged[_form(carry.last_seen, inputs)]
        length = len(emissions)
        # Padding lets chunks of any length share a few executables.
        capacity = max(1 << (length - 1).bit_length(), _LEAST_CAPACITY)
        if capacity > _LEAST_CAPACITY:
            loop.require_records_fit(record, summary, capacity, self._store_history)
        series = _padded(capacity, emissions, rows[0]), _padded(capacity, inputs, rows[1])
        given: PyTree = carry, np.array([start, length], np.int32), algorithm, summary, *series

        def run() -> tuple[Carry, ParticleFilterPosterior]:
            # Unlike `in_precision`, this leaves the carry on the device.
            with jax.enable_x64(is_wide), jax.disable_jit(False):
                return loop.resume(*given, store_history=self._store_history)

        carry, result = run()
        result = jax.tree.map(
            lambda rows: np.asarray(rows)[slice(length) if rows.ndim else ()], result
        )
        loop.check(result, emissions, lambda: run()[1], start)
        return carry, result


def _form(emission: Array, inputs: Array) -> Hashable:
    return emission.shape, emission.dtype, None if inputs is None else inputs.shape[1:]


def _padded(capacity: int, series: Array, row: jax.ShapeDtypeStruct | None) -> Array:
    if row is None:
        return None
    series = np.asarray(series)
    if row.dtype.kind != "f":
        with np.errstate(invalid="ignore"):
            is_changed = series.astype(row.dtype) != series
        if is_changed.any():
            raise ArgumentError(
                f"This stream's callbacks take {row.dtype} data, with no gaps or fractions; got "
                f"{series[is_changed][0]}. Feed floats from the start, and index with astype(int)."
            )
    return series.take(np.arange(capacity), 0, mode="clip").astype(row.dtype, copy=False)
