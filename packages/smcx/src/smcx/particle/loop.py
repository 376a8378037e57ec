"""The loop under every particle filter: it aligns data and keys, and keeps the results."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sequince.arrays.types import HostArray
from sequince.errors import DensityError
from smcx import likelihood
from smcx.data import ArrayLike, as_data
from smcx.particle.posterior import ParticleFilterPosterior, ParticleFilterRecord
from smcx.tracing import keys, precision
from smcx.tracing.precision import with_series
from smcx.tracing.returns import as_arrays
from smcx.tracing.staging import (
    Callback,
    PyTree,
    compiled,
    is_plain_call,
    num_bytes,
    require_room,
    row_spec,
    stage,
)

SummaryFn: TypeAlias = Callable[[ParticleFilterRecord], PyTree]


class Observation(NamedTuple):
    """The data of one time, or with a leading axis, of several."""

    time: Array
    emission: Array
    input: Array | None
    stand_in: Array
    """The emission, or a nearby one if it is missing, on which callbacks stay finite."""
    is_missing: Array


class Progress(NamedTuple):
    """All that passes from one time to the next."""

    private: PyTree
    record: ParticleFilterRecord
    ess: Array


class Algorithm(Protocol):
    """A PyTree of callbacks. Each method returns what it alone carries on, and a record."""

    def start(self, words: Array, now: Observation) -> tuple[PyTree, ParticleFilterRecord]: ...

    def advance(
        self, words: Array, now: Observation, before: Progress
    ) -> tuple[PyTree, ParticleFilterRecord]: ...

    def noise(self, progress: Progress) -> tuple[Array, Array] | tuple[None, None]:
        """The variance of the log likelihood so far and its tail variance, if it knows them."""


Plan: TypeAlias = Callable[[PyTree, PyTree], tuple[Algorithm, ParticleFilterRecord]]
"""From the shapes of an emission and an input (or None), to an algorithm and a record's shapes."""


class Carry(NamedTuple):
    """What a later chunk of data starts from."""

    words: Array
    progress: Progress
    last_seen: Array | HostArray
    """The last emission that was not missing, or NaN."""


def run(
    key: keys.Seed,
    plan: Plan,
    emissions: ArrayLike,
    inputs: ArrayLike,
    store_history: bool,
    summary_fn: SummaryFn | None,
) -> ParticleFilterPosterior:
    """Filter a whole series."""

    def run_on(emissions: Array, inputs: Array | None) -> ParticleFilterPosterior:
        algorithm, record = plan(row_spec(emissions), row_spec(inputs))
        summary = stage_summary(summary_fn, record)
        # XLA would unroll a loop of one turn, which then rounds differently from a stream's.
        stop = jnp.int32(2) if len(emissions) == 2 and is_plain_call() else None
        given = root_key, algorithm, summary, emissions, inputs, stop
        require_records_fit(record, summary, len(emissions), store_history, given)
        return _whole(*given, store_history=bool(store_history))

    root_key, series = keys.as_key(key), as_data(emissions, inputs)
    posterior = with_series(run_on, *series)
    if is_plain_call():
        check(posterior, series[0], lambda: with_series(run_on, *series))
    return posterior


def stage_summary(summary_fn: SummaryFn | None, record: ParticleFilterRecord) -> Callback | None:
    return None if summary_fn is None else stage("summary_fn", summary_fn, record, check=as_arrays)


def require_records_fit(
    record: PyTree, summary: Callback | None, length: int, store_history: bool, given: PyTree = ()
) -> None:
    require_room(
        num_bytes(record) * (4 + length * bool(store_history))
        + length * num_bytes(summary and summary.output),
        f"Filtering {length:,} steps with {record.log_weights.shape[0]:,} particles",
        "Use fewer particles, or store_history=False with a summary_fn.",
        given,
    )


def check(
    result: ParticleFilterPosterior,
    emissions: Array,
    again: Callable[[], ParticleFilterPosterior],
    start: int = 0,
) -> None:
    """Report a failure in a result that begins at time `start`, which can be made `again`."""
    increments = np.asarray(result.log_evidence_increments)
    if np.isfinite(increments).all():
        return
    if (row := likelihood.first_invalid_step(increments)) is not None:
        if np.isnan(increments[row]) and precision.is_finite_unchecked(
            lambda: again().log_evidence_increments[row]
        ):
            raise precision.unresolved_error(f"at step {start + row}")
        raise DensityError(
            f"A log density was NaN or +inf at step {start + row}, where the emission is "
            f"{emissions[row].tolist()}. It must be finite, or -inf for zero probability, for "
            "every particle. A row that is only partly NaN is the callback's to handle. The cause "
            "may also be a sampler with an invalid parameter, such as a negative rate."
        )
    likelihood.warn_of_collapse(increments, "every particle has zero weight", start)


def observe(
    emissions: Array, inputs: Array | None, start: Array | int = 0, last_seen: ArrayLike = None
) -> Observation:
    """The rows from time `start` on, with their gaps marked."""
    known = emissions if last_seen is None else jnp.concatenate([last_seen[None], emissions])
    rows, length = jnp.arange(len(known), dtype=jnp.int32), len(emissions)
    is_missing = jnp.isnan(known).reshape(len(known), -1).all(axis=1)
    first_seen = jnp.argmin(is_missing).astype(jnp.int32)
    nearby = known[lax.cummax(jnp.where(is_missing, first_seen, rows))[-length:]]
    stand_in = jnp.where(is_missing.all(), jnp.zeros_like(nearby), nearby)
    return Observation(start + rows[:length], emissions, inputs, stand_in, is_missing[-length:])


def row_of(tree: PyTree, row: Array | int) -> PyTree:
    return jax.tree.map(
        lambda rows: lax.dynamic_index_in_dim(rows, row, 0, False, allow_negative_indices=False),
        tree,
    )


def begin(algorithm: Algorithm, words: Array, observations: Observation) -> Progress:
    """Filter the first row as time zero."""
    return _progress(*algorithm.start(words, row_of(observations, 0)))


def fold(
    algorithm: Algorithm,
    words_for: Callable[[Array | int], Array],
    observations: Observation,
    rows: tuple[Array | int, Array | int],
    keep: Callable[[PyTree, Array, Progress], PyTree],
    start: tuple[Progress, PyTree],
) -> tuple[Progress, PyTree]:
    """Filter a range of rows, passing what is kept through `keep(kept, row, progress)`."""

    def fetch(row: Array | int) -> tuple[Array, Observation]:
        return words_for(row), row_of(observations, row)

    def step(row: Array, held: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
        before, kept, (words, now) = held
        progress = _progress(*algorithm.advance(words, now, before))
        # A row is fetched a step early, since XLA does not vectorise a loop that does its own.
        return progress, keep(kept, row, progress), fetch(row + 1)

    return lax.fori_loop(*rows, step, (*start, fetch(rows[0])))[:2]


def _progress(private: PyTree, record: ParticleFilterRecord) -> Progress:
    ess = 1 / jnp.exp(2 * record.log_weights).sum()
    return Progress(private, record, jnp.clip(ess, 1, len(record.log_weights)))


@compiled("store_history")
def _whole(
    key: Array,
    algorithm: Algorithm,
    summary: Callback | None,
    emissions: Array,
    inputs: Array | None,
    stop: Array | None,
    *,
    store_history: bool,
) -> ParticleFilterPosterior:
    observations = observe(emissions, inputs)
    words = jax.vmap(keys.derive, (None, 0))(keys.root(key), observations.time)
    first = begin(algorithm, words[0], observations)
    rows = (1, len(emissions)) if stop is None else (jnp.ones_like(stop), stop)
    return _recorded(algorithm, summary, words, observations, first, rows, store_history)[1]


@compiled("store_history")
def resume(
    carry: Carry,
    span: Array,
    algorithm: Algorithm,
    summary: Callback | None,
    emissions: Array,
    inputs: Array | None,
    *,
    store_history: bool,
) -> tuple[Carry, ParticleFilterPosterior]:
    """Filter from the time `span[0]`, for `span[1]` rows. Others are padding, in results too."""
    start, length = span
    observations = observe(emissions, inputs, start, carry.last_seen)
    words = jax.vmap(keys.derive, (None, 0))(carry.words, observations.time)
    first = lax.cond(
        start == 0, lambda: begin(algorithm, words[0], observations), lambda: carry.progress
    )
    rows = (start == 0).astype(length.dtype), length
    last, posterior = _recorded(algorithm, summary, words, observations, first, rows, store_history)
    is_unseen = observations.is_missing.all()
    last_seen = jnp.where(is_unseen, carry.last_seen, observations.stand_in[length - 1])
    return Carry(carry.words, last, last_seen), posterior


def _recorded(
    algorithm: Algorithm,
    summary: Callback | None,
    words: Array,
    observations: Observation,
    first: Progress,
    rows: tuple[Array | int, Array | int],
    store_history: bool,
) -> tuple[Progress, ParticleFilterPosterior]:
    def kept(progress: Progress) -> PyTree:
        record = progress.record
        increment = record.log_evidence_increment
        ess = jnp.where(increment == -jnp.inf, 0, progress.ess)
        return record[:3] if store_history else None, ess, increment, summary and summary(record)

    def keep(history: PyTree, row: Array, progress: Progress) -> PyTree:
        def write(rows: Array, new: Array) -> Array:
            return lax.dynamic_update_index_in_dim(rows, new, row, 0, allow_negative_indices=False)

        return jax.tree.map(write, history, kept(progress))

    # Writing into whole histories saves the copy that joining time zero to the rest would make.
    history = jax.tree.map(lambda row: lax.broadcast(row, (len(words),)), kept(first))
    last, (clouds, ess, increments, summaries) = fold(
        algorithm, lambda row: row_of(words, row), observations, rows, keep, (first, history)
    )
    particles, log_weights, ancestors = clouds or jax.tree.map(lambda a: a[None], last.record[:3])
    total = likelihood.total(
        jnp.where(jnp.arange(len(words), dtype=jnp.int32) < rows[1], increments, 0)
    )
    return last, ParticleFilterPosterior(
        total,
        particles,
        log_weights,
        ancestors,
        ess,
        increments,
        summaries,
        *algorithm.noise(last),
    )
