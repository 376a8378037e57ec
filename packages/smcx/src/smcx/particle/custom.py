"""A particle filter from the caller's own algorithm."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sequince.errors import ArgumentError
from smcx.data import ArrayLike
from smcx.particle import gradients, loop
from smcx.particle.loop import Observation, Progress, SummaryFn
from smcx.particle.posterior import ParticleFilterPosterior, ParticleFilterRecord
from smcx.tracing.keys import Seed, stage_sampler
from smcx.tracing.returns import as_state, cloud_of, matching
from smcx.tracing.staging import Callback, PyTree, describe


def run_particle_filter(
    key: Seed,
    initialize: Callable[..., tuple[PyTree, ParticleFilterRecord]],
    step: Callable[..., tuple[PyTree, ParticleFilterRecord]],
    emissions: ArrayLike,
    *,
    inputs: ArrayLike = None,
    store_history: bool = True,
    summary_fn: SummaryFn | None = None,
) -> ParticleFilterPosterior:
    """Run a particle filter of your own.

    The callbacks must normalise the weights, keep the ancestors in range and handle gaps. With
    `inputs`, they take that time's row before the key. The other arguments are those of
    `bootstrap_filter`.

    Args:
        initialize: `(time, emission, key)` to `(carry, ParticleFilterRecord)` at time zero.
        step: `(carry, time, emission, key)` to the same at each later time. The carry is any PyTree
            of fixed structure, shapes and dtypes.

    Returns:
        The records stacked over time, with their ESS and log likelihood.

    Examples:
        >>> import jax.numpy as jnp, jax.random as jr, smcx
        >>> def step(carry, time, emission, key):
        ...     cloud = jr.normal(key, (100,))
        ...     log_weights, total = smcx.log_normalize(-0.5 * (emission[0] - cloud) ** 2)
        ...     increment = total - jnp.log(100)
        ...     return (), smcx.ParticleFilterRecord(cloud, log_weights, jnp.arange(100), increment)
        >>> initialize = lambda *given: step((), *given)
        >>> smcx.run_particle_filter(0, initialize, step, [0.1, 0.4]).ess.shape
        (2,)
    """
    return loop.run(key, plan(initialize, step), emissions, inputs, store_history, summary_fn)


def plan(initialize: Callable[..., PyTree], step: Callable[..., PyTree]) -> loop.Plan:
    def stage(emission: PyTree, input_t: PyTree) -> tuple[loop.Algorithm, ParticleFilterRecord]:
        data = jax.ShapeDtypeStruct((), jnp.int32), emission, input_t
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
        return _Custom(first, later), first.output[1]

    return stage


class _Custom(NamedTuple):
    initialize: Callback
    step: Callback

    def start(self, words: Array, now: Observation) -> tuple[PyTree, ParticleFilterRecord]:
        return self.initialize(words, now.time, now.emission, now.input)

    def advance(
        self, words: Array, now: Observation, before: Progress
    ) -> tuple[PyTree, ParticleFilterRecord]:
        remedy = (
            "Use a built-in filter, or resample by stop_gradient(weights) and add "
            "log_w - stop_gradient(log_w) of each ancestor to its offspring's log weight."
        )
        given = before.private, now.time, now.emission, now.input
        return gradients.sample("step", remedy, self.step, words, *given)

    def noise(self, progress: Progress) -> tuple[None, None]:
        return None, None


def _checked(name: str, returned: object) -> tuple[PyTree, ParticleFilterRecord]:
    returned = as_state(name, returned)
    match returned:
        case (carry, ParticleFilterRecord(particles, weights, ancestors, increment) as record):
            if (
                all(isinstance(part, Array) for part in record[1:])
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
