"""The arguments of `sample`, checked and put in the form that its loop takes."""

import math
from collections.abc import Callable
from typing import Any, Literal

from sequince.arrays.arguments import (
    require_between,
    require_callable,
    require_count,
    require_memory,
)
from sequince.errors import ArgumentError
from sequince.model.priors import Prior
from sequince.model.vectorizing import jax_density_of
from sequince.steps.mutation import AdaptiveMutation
from sequince.storage.files import PathLike
from sequince_ns import tuning
from sequince_ns.budget import FEWEST_ROUND_CALLS, Budget, fewest_calls
from sequince_ns.integration.rounds import Goal


def as_goal(precision: float | None, effective_samples: int, refinement_calls: int) -> Goal | None:
    if precision is None:
        return None
    return Goal(
        require_between("precision", precision, 0),
        require_count("effective_samples", effective_samples),
        require_count("max_refinement_calls", refinement_calls, FEWEST_ROUND_CALLS),
    )


def as_seconds(max_seconds: float | None, checkpoint: PathLike | None) -> float:
    if max_seconds is None:
        return math.inf
    if checkpoint is None:
        raise ArgumentError("max_seconds needs a checkpoint, for the run to go on from.")
    return require_between("max_seconds", max_seconds, 0)


def as_budget(max_calls: int | None, ndim: int, goal: Goal | None) -> Budget:
    if max_calls is None:
        return Budget()
    if goal is None:
        raise ArgumentError(
            "max_calls needs a precision: nested sampling alone cannot keep to one."
        )
    return Budget(
        require_count(f"With {ndim} parameters, max_calls", max_calls, fewest_calls(ndim))
    )


def takes_gradients(
    log_likelihood: Callable[[Any], Any],
    gradient: Callable[[Any], Any] | Literal[False] | None,
    prior: Prior,
    *,
    is_periodic: bool,
) -> bool:
    """With few parameters the searches are quick, and they find more modes than climbs do."""
    has_many = prior.ndim > tuning.MANY_PARAMETERS
    if gradient is False or (gradient is None and jax_density_of(log_likelihood) is None):
        return False
    if gradient is not None:
        require_callable("gradient", gradient)
        if not prior.is_differentiable:
            raise ArgumentError(
                "gradient needs a prior of continuous SciPy distributions, but "
                f"{prior.why_no_density}."
            )
        if has_many and prior.constraint:
            raise ArgumentError(
                "gradient cannot follow the edge of a constraint. Build that into the prior, with "
                "sequince.ordered or with entries that depend on others; or leave out gradient."
            )
        if has_many and is_periodic:
            raise ArgumentError(
                "gradient cannot follow a periodic parameter across its ends. Leave out periodic, "
                "and put those ends far from the posterior; or leave out gradient."
            )
    if not has_many or is_periodic or prior.constraint or not prior.is_differentiable:
        return False
    require_memory(80 * prior.ndim**2, f"{prior.ndim:,} parameters", "Use fewer.")
    return True


def population_size(num_particles: int | None, ndim: int, *, is_refined: bool) -> int:
    # With no climbs from lost leads, 1,000 particles lose a small mode in one run of 15.
    default = max(1000, ndim * min(ndim, 50)) if is_refined else max(2000, 50 * ndim)
    fewest = AdaptiveMutation.fewest_particles(ndim)
    size = (
        default if num_particles is None else require_count("num_particles", num_particles, fewest)
    )
    require_memory(8 * size * (60 * ndim + 100), f"num_particles={size:,}", "Use fewer particles.")
    return size
