"""Filtering, smoothing and forecasting, for any Gaussian method.

Each function takes the method, and the public function's arguments by name.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from sequince.arrays.arguments import require_count, require_memory
from sequince.errors import ArgumentError
from smcx.data import Array, as_array
from smcx.gaussian import arguments, failures, gating
from smcx.gaussian.arguments import Fields, Terms, namespace
from smcx.gaussian.posterior import (
    GaussianFilterPosterior,
    GaussianForecast,
    GaussianSmootherPosterior,
)
from smcx.tracing.calls import is_plain_call

FILTERED = frozenset(GaussianFilterPosterior._fields[1:7])
SMOOTHED = frozenset({"smoothed_means", "smoothed_covariances"})


@dataclass(frozen=True)
class Task:
    """What a method is to do with its terms."""

    wanted: frozenset[str]
    """The fields that its loop must return."""
    mask: Array = None
    """Of the diffuse states."""
    key: Array = None
    limits: Array = None
    """Those of the gate."""
    num_paths: int = 0
    parallel: bool = False

    @property
    def is_forecast(self) -> bool:
        return "observation_means" in self.wanted


Method: TypeAlias = Callable[[dict[str, Any], Terms, Task, str], Fields]
"""From the given arguments, the terms, a `Task`, and what a `Rerun` leaves unchecked."""


def filtered(method: Method, given: dict[str, Any]) -> GaussianFilterPosterior:
    return GaussianFilterPosterior(**_in_one_pass(method, given, Task(FILTERED)))


def smoothed(method: Method, given: dict[str, Any]) -> GaussianSmootherPosterior:
    task = Task(FILTERED | SMOOTHED)
    if given["key"] is not None:
        from smcx.tracing.keys import as_key

        count = require_count("num_paths", 1 if given["num_paths"] is None else given["num_paths"])
        task = Task(task.wanted | {"backwards", "carry"}, key=as_key(given["key"]), num_paths=count)
    elif given["num_paths"] is not None:
        raise ArgumentError("num_paths needs a key to draw with, such as key=jax.random.key(0).")
    return GaussianSmootherPosterior(**_in_one_pass(method, given, task))


def _in_one_pass(method: Method, given: dict[str, Any], task: Task) -> Fields:
    given = arguments.on_timeline(given)
    terms, mask = with_diffuse(given, arguments.gather(given, given["emissions"], given["inputs"]))
    limits = gating.limits_of(given["gate"], terms["emissions"].shape[1])
    task = replace(task, mask=mask, limits=limits, parallel=bool(given.get("parallel")))
    return _evaluate(method, given, terms, task)


def _evaluate(method: Method, given: dict[str, Any], terms: Terms, task: Task) -> Fields:
    def run(terms: Terms, unchecked: str = "") -> Fields:
        return method(given, terms, task, unchecked)

    # Under a transformation, the caller may read so few fields that little is stored.
    if not is_plain_call():
        return run(terms)
    _require_room(terms, task)
    failures.require_sound(fields := run(terms), run, given, terms)
    return fields


def _require_room(terms: Terms, task: Task) -> None:
    (length, count), size = terms["emissions"].shape, len(terms["initial_mean"])
    per_step = (6 if task.wanted & SMOOTHED else 2) * size * (size + 1) + 2 * count
    remedy = "Feed a stream the series in pieces."
    if task.parallel:
        per_step, remedy = 8 * per_step + 4 * count * (count + size), "Drop parallel=True."
    if task.is_forecast:
        per_step, remedy = per_step + count**2, "Ask for fewer steps."
    if task.num_paths > size:
        remedy = "Draw fewer paths at once."
    require_memory(
        terms["emissions"].dtype.itemsize * length * (per_step + 2 * size * task.num_paths),
        f"Filtering {length:,} steps of {size:,} states and {count:,} emissions",
        remedy,
        like="jax" if "jax" in sys.modules else None,
    )


def with_diffuse(given: dict[str, Any], terms: Terms) -> tuple[Terms, Array]:
    """The terms without the diffuse states' prior, and the mask of those, if there are any."""
    mask = arguments.as_mask(given.get("diffuse"), len(terms["initial_mean"]))
    if mask is None:
        return terms, None
    covariance = terms["initial_covariance"]
    covariance = namespace(mask, covariance).where(mask[:, None] | mask[None], 0, covariance)
    return terms | {"initial_covariance": covariance}, mask


def forecast(method: Method, given: dict[str, Any]) -> GaussianForecast:
    """A forecast is the filter, run on from its last moments with every emission missing."""
    posterior, length = given["posterior"], require_count("num_steps", given["num_steps"])
    if not isinstance(posterior, GaussianFilterPosterior | GaussianSmootherPosterior):
        raise ArgumentError(
            "posterior must be the result of a Gaussian filter or smoother; got "
            f"{type(posterior).__name__}."
        )
    if posterior.filtered_means.ndim != 2:
        raise ArgumentError(
            f"posterior holds a batch of shape {posterior.filtered_means.shape[:-2]}. Forecast it "
            "under jax.vmap."
        )
    mean, covariance = posterior.filtered_means[-1], posterior.filtered_covariances[-1]
    given = given | {"initial_mean": mean, "initial_covariance": covariance}
    if namespace(covariance) is np and (is_infinite := np.isinf(np.asarray(covariance))).any():
        given["diffuse"] = np.diagonal(is_infinite)
        # A state that is unknown by itself stays diffuse. What is known of a sum of them is lost.
        if "transition_matrix" not in given or np.triu(is_infinite, 1).any():
            raise ArgumentError(
                f"The emissions do not determine diffuse states {np.flatnonzero(given['diffuse'])} "
                "apart from each other. Give them a proper prior, or filter more data."
            )
    count = posterior.standardized_innovations.shape[1]
    if not callable(given["observation_covariance"]):
        noise = as_array("observation_covariance", given["observation_covariance"])
        # Several sensors may be forecast as one, but a list of variances is no series of one's.
        count = noise.shape[-1] if noise.ndim > 1 else 1 if noise.size == 1 else count
    # A view, so that too long a horizon is refused before it takes any memory.
    gaps = np.broadcast_to(mean.dtype.type(np.nan), (length, count))
    terms, mask = with_diffuse(given, arguments.gather(given, gaps, given["inputs"], "future"))
    parts = "predicted_means", "predicted_covariances", *GaussianForecast._fields[2:]
    fields = _evaluate(method, given, terms, Task(FILTERED.union(parts), mask))
    return GaussianForecast(*(fields[name] for name in parts))
