"""Finding and reporting the step at which a likelihood failed."""

import warnings

import jax.numpy as jnp
import numpy as np

from sequince.errors import ReliabilityWarning
from smcx.data import Array


def collapse_step(increments: Array) -> Array:
    """The first time whose log evidence increment is -inf, or -1 if there is none."""
    xp = np if isinstance(increments, np.ndarray) else jnp
    collapsed = increments == -np.inf
    return xp.where(collapsed.any(axis=-1), collapsed.argmax(axis=-1), -1)


def first_invalid_step(increments: Array) -> int | None:
    """The first time whose log evidence increment is NaN or +inf."""
    invalid = ~(np.asarray(increments) < np.inf)
    return int(invalid.argmax()) if invalid.any() else None


def warn_of_collapse(increments: Array, cause: str) -> None:
    if (step := collapse_step(np.asarray(increments))) >= 0:
        warnings.warn(
            f"The likelihood collapsed at step {step}: {cause}. marginal_loglik is -inf, and the "
            "estimates from that step on are not conditioned on its emission.",
            ReliabilityWarning,
            stacklevel=4,
        )
