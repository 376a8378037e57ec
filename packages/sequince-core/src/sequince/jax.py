"""Compiling a pipeline with JAX."""

from collections.abc import Mapping, Sequence
from typing import Any

from sequince import random
from sequince.arrays.extras import import_extra
from sequince.arrays.types import Seed
from sequince.errors import ArgumentError
from sequince.pipelines.observations import as_observation
from sequince.pipelines.runner import Iteration, SequentialMonteCarlo
from sequince.smc import ParticleState


def compile_functional_iteration(
    smc: SequentialMonteCarlo,
    state: ParticleState,
    key: Seed,
    *,
    metadata: Mapping[str, Any] | None = None,
    observation: Any = None,
    devices: Sequence[Any] | None = None,
) -> Iteration:
    """Compile one iteration now, for `smc.run_functional(..., iteration=...)`.

    Args:
        smc: The pipeline. None of its steps may need the host.
        state: An example of the particles, as JAX arrays.
        key: An example of the key, or an integer.
        metadata: An example of the run's metadata.
        observation: An example of one entry of the run's `observations`.
        devices: The particles are divided evenly among these, such as `jax.devices()`.

    Returns:
        An executable for every run of `smc` that has the examples' shapes and dtypes.

    Examples:
        >>> import jax.numpy as jnp
        >>> import sequince as sq
        >>> from sequince.jax import compile_functional_iteration
        >>> smc = sq.SequentialMonteCarlo([sq.steps.Resample()])
        >>> state = sq.ParticleState(jnp.arange(8.0))
        >>> iteration = compile_functional_iteration(smc, state, 0)
        >>> result, _ = smc.run_functional(state, random_state=0, iteration=iteration, num_steps=2)
        >>> result.num_iterations
        2
    """
    jax = import_extra("jax", "jax")
    state, context = smc.initialize_functional(state, metadata)
    context = context.replace(observation=as_observation(observation, state.particles))
    key = random.start_stream(key, state.particles, "key")
    if devices is None:
        return jax.jit(smc.functional_iteration).lower(state, context, key).compile()
    if state.num_particles % len(devices):
        raise ArgumentError(
            f"{state.num_particles} particles do not divide among {len(devices)} devices."
        )
    mesh = jax.sharding.Mesh(list(devices), "particles")
    divided, shared = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in (["particles"], []))
    by_particle = jax.tree.map(lambda _: divided, state)
    carry = (
        by_particle.replace(metadata=jax.tree.map(lambda _: shared, state.metadata)),
        shared,
        shared,
    )
    iteration = jax.jit(smc.functional_iteration, in_shardings=carry, out_shardings=(*carry, None))
    return iteration.lower(state, context, key).compile()
