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

    The executable serves every run of `smc` whose state, key, metadata and observations have the
    shapes and dtypes of these examples. With `devices`, such as `jax.devices()`, the particles are
    divided evenly among them.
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
