"""A particle filter from the caller's own kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sequince.errors import ArgumentError
from smcx.data import Array, ArrayLike, as_inputs, as_series, with_series
from smcx.keys import stage_sampler
from smcx.particle import loop
from smcx.particle.loop import (
    Observation,
    ParticleFilterPosterior,
    ParticleFilterRecord,
    Progress,
    SummaryFn,
)
from smcx.returns import as_arrays, cloud_of, matching
from smcx.staging import Callback, PyTree, describe, row_spec


def run_particle_filter(
    key: jax.Array,
    initialize: Callable[..., tuple[PyTree, ParticleFilterRecord]],
    step: Callable[..., tuple[PyTree, ParticleFilterRecord]],
    emissions: ArrayLike,
    *,
    inputs: ArrayLike = None,
    store_history: bool = True,
    summary_fn: SummaryFn | None = None,
) -> ParticleFilterPosterior:
    """Run `initialize(time, emission, key)`, then `step(carry, time, emission, key)` at each time.

    Each returns `(carry, ParticleFilterRecord)`. With `inputs`, `input_t` comes before the key. The
    carry is any PyTree of fixed structure, shapes and dtypes. Normalising the weights, keeping the
    ancestors in range and handling missing emissions are up to the callbacks.
    """

    def run(emissions: Array, inputs: Array) -> ParticleFilterPosterior:
        data = jax.ShapeDtypeStruct((), jnp.int32), row_spec(emissions), row_spec(inputs)
        first = stage_sampler("initialize", initialize, *data, key_last=True, check=_checked)
        unchanged = matching(first.output, "what initialize returned")
        later = stage_sampler(
            "step",
            step,
            first.output[0],
            *data,
            key_last=True,
            check=lambda name, returned: unchanged(name, _checked(name, returned)),
        )
        kernel, record = _Custom(first, later), first.output[1]
        return loop.run(key, kernel, record, emissions, inputs, store_history, summary_fn)

    series = as_series("emissions", emissions)
    return with_series(run, series, as_inputs(inputs, len(series)))


class _Custom(NamedTuple):
    initialize: Callback
    step: Callback

    def start(self, words: Array, now: Observation) -> tuple[PyTree, ParticleFilterRecord]:
        return self.initialize(words, now.time, now.emission, now.input)

    def advance(
        self, words: Array, now: Observation, before: Progress
    ) -> tuple[PyTree, ParticleFilterRecord]:
        return self.step(words, before.private, now.time, now.emission, now.input)


def _checked(name: str, returned: Any) -> tuple[PyTree, ParticleFilterRecord]:
    returned = as_arrays(name, returned)
    match returned:
        case (carry, ParticleFilterRecord(particles, weights, ancestors, increment) as record):
            if (
                all(isinstance(part, jax.Array) for part in record[1:])
                and (weights.ndim, ancestors.shape, increment.shape) == (1, weights.shape, ())
                and (weights.dtype.kind, ancestors.dtype.kind in "iu") == ("f", True)
            ):
                cloud_of(len(weights))(f"For the record's particles, {name}", particles)
                return carry, record._replace(
                    ancestors=ancestors.astype(jnp.int32),
                    log_evidence_increment=increment.astype(weights.dtype),
                )
    raise ArgumentError(
        f"{name} must return (carry, ParticleFilterRecord), with floating log_weights and integer "
        f"ancestors of shape (num_particles,), and an increment of shape (); "
        f"got {describe(returned)}."
    )
