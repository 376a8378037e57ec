"""Compiling a pipeline with JAX."""

from collections.abc import Mapping
from typing import Any

from sequince import random
from sequince.extras import import_extra
from sequince.observations import as_observation
from sequince.runner import Iteration, SequentialMonteCarlo
from sequince.state import ParticleState


def compile_functional_iteration(
    smc: SequentialMonteCarlo,
    state: ParticleState,
    key: Any,
    *,
    metadata: Mapping[str, Any] | None = None,
    observation: Any = None,
) -> Iteration:
    """Compile one iteration now, for `smc.run_functional(..., iteration=...)`.

    The executable serves every run of `smc` whose state, key, metadata and observations have the
    shapes and dtypes of these examples.
    """
    jax = import_extra("jax", "jax")
    state, context = smc.initialize_functional(state, metadata)
    context = context.replace(observation=as_observation(observation, state.particles))
    key = random.start_stream(key, state.particles, "key")
    return jax.jit(smc.functional_iteration).lower(state, context, key).compile()
