"""The loop under every particle filter: it aligns data and keys, and keeps the results."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from sequince.arguments import require_memory
from sequince.errors import DensityError
from smcx import keys, likelihood
from smcx.data import Array
from smcx.returns import as_arrays
from smcx.staging import Callback, PyTree, compiled, is_plain_call, num_bytes, stage


class ParticleFilterRecord(NamedTuple):
    """The weighted particles at one time."""

    particles: PyTree
    """Leaves of shape (num_particles, ...)."""
    log_weights: Array
    """Normalised, shape (num_particles,)."""
    ancestors: Array
    """Each particle's index in the previous cloud."""
    log_evidence_increment: Array


class ParticleFilterPosterior(NamedTuple):
    """A run's records, stacked over time. Without history, the clouds have only the last time."""

    marginal_loglik: Array
    filtered_particles: PyTree
    filtered_log_weights: Array
    ancestors: Array
    ess: Array
    log_evidence_increments: Array
    summaries: PyTree = None
    """What `summary_fn` returned at each time."""

    @property
    def collapse_step(self) -> Array:
        """The first time at which every weight was zero, or -1 if there was none."""
        return likelihood.collapse_step(self.log_evidence_increments)


SummaryFn: TypeAlias = Callable[[ParticleFilterRecord], PyTree]


class Observation(NamedTuple):
    """The data of one time."""

    time: Array
    emission: Array
    input: Array
    stand_in: Array
    """The emission, or a nearby one if it is missing, on which callbacks stay finite."""
    is_missing: Array


class Progress(NamedTuple):
    """All that passes from one time to the next."""

    private: PyTree
    record: ParticleFilterRecord
    ess: Array


class Kernel(Protocol):
    """A PyTree that makes each time's record. It returns anything private to carry, and that."""

    def start(self, words: Array, now: Observation) -> tuple[PyTree, ParticleFilterRecord]: ...

    def advance(
        self, words: Array, now: Observation, before: Progress
    ) -> tuple[PyTree, ParticleFilterRecord]: ...


def run(
    key: Any,
    kernel: Kernel,
    record: ParticleFilterRecord,
    emissions: Array,
    inputs: Array,
    store_history: bool,
    summary_fn: SummaryFn | None,
) -> ParticleFilterPosterior:
    """Run a kernel whose records have the shapes of `record`."""
    summary = (
        None if summary_fn is None else stage("summary_fn", summary_fn, record, check=as_arrays)
    )
    length = len(emissions)
    require_memory(
        num_bytes(record) * (3 + length * bool(store_history))
        + length * num_bytes(summary and summary.output),
        f"Filtering {length:,} steps with {record.log_weights.shape[0]:,} particles",
        "Use fewer particles, or store_history=False with a summary_fn.",
    )
    posterior = _scan(
        keys.as_key(key), kernel, summary, emissions, inputs, store_history=bool(store_history)
    )
    if is_plain_call():
        increments = posterior.log_evidence_increments
        if (step := likelihood.first_invalid_step(increments)) is not None:
            raise DensityError(
                f"A log density was NaN or +inf at step {step}, where the emission is "
                f"{emissions[step].tolist()}. It must be finite, or -inf for zero probability, for "
                "every particle. A row that is only partly NaN is the callback's to handle."
            )
        likelihood.warn_of_collapse(increments, "every particle has zero weight")
    return posterior


def _observations(emissions: Array, inputs: Array) -> Observation:
    times = jnp.arange(len(emissions), dtype=jnp.int32)
    is_missing = jnp.isnan(emissions).reshape(len(emissions), -1).all(axis=1)
    first_seen = jnp.argmin(is_missing).astype(jnp.int32)
    nearby = emissions[lax.cummax(jnp.where(is_missing, first_seen, times))]
    stand_in = jnp.where(is_missing.all(), jnp.zeros_like(nearby), nearby)
    return Observation(times, emissions, inputs, stand_in, is_missing)


def _progress(private: PyTree, record: ParticleFilterRecord) -> Progress:
    ess = 1 / jnp.exp(2 * record.log_weights).sum()
    return Progress(private, record, jnp.clip(ess, 1, len(record.log_weights)))


@compiled("store_history")
def _scan(
    key: Array,
    kernel: Kernel,
    summary: Callback | None,
    emissions: Array,
    inputs: Array,
    *,
    store_history: bool,
) -> ParticleFilterPosterior:
    observations = _observations(emissions, inputs)
    words = jax.vmap(keys.derive, (None, 0))(keys.root(key), observations.time)

    def kept(progress: Progress) -> PyTree:
        record = progress.record
        increment = record.log_evidence_increment
        ess = jnp.where(increment == -jnp.inf, 0, progress.ess)
        return record[:3] if store_history else None, ess, increment, summary and summary(record)

    def step(carry: tuple[Progress, PyTree], now: Observation) -> tuple[Any, None]:
        progress = _progress(*kernel.advance(words[now.time], now, carry[0]))

        def write(rows: Array, row: Array) -> Array:
            return lax.dynamic_update_index_in_dim(
                rows, row, now.time, 0, allow_negative_indices=False
            )

        return (progress, jax.tree.map(write, carry[1], kept(progress))), None

    first = jax.tree.map(lambda rows: rows[0], observations)
    progress = _progress(*kernel.start(words[0], first))
    # Writing into whole histories saves the copy that joining time zero to the rest would make.
    history = jax.tree.map(lambda row: lax.broadcast(row, (len(emissions),)), kept(progress))
    later = jax.tree.map(lambda rows: rows[1:], observations)
    (progress, (clouds, ess, increments, summaries)), _ = lax.scan(step, (progress, history), later)
    particles, log_weights, ancestors = clouds or jax.tree.map(
        lambda a: a[None], progress.record[:3]
    )
    return ParticleFilterPosterior(
        increments.sum(), particles, log_weights, ancestors, ess, increments, summaries
    )
