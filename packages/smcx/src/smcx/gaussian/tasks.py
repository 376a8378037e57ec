"""Filtering, smoothing, forecasting and streaming, for any Gaussian method.

Each function takes the method, and the arguments that the public function was `given`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

import jax
import numpy as np

from sequince.arrays.arguments import require_count, require_memory
from sequince.arrays.conversion import dates_of
from sequince.errors import ArgumentError
from smcx import likelihood
from smcx.data import Array, Timeline, as_array
from smcx.gaussian import arguments, recursion, smoothing
from smcx.gaussian.arguments import Fields, Terms, namespace
from smcx.gaussian.posterior import (
    GaussianFilterPosterior,
    GaussianForecast,
    GaussianSmootherPosterior,
)
from smcx.gaussian.update import SMOOTHED, is_smoothing
from smcx.streaming import Stream
from smcx.tracing import keys
from smcx.tracing.precision import in_precision
from smcx.tracing.staging import compiled, is_plain_call

_FILTERED = frozenset(GaussianFilterPosterior._fields[1:])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Task:
    """What a method is to do with its terms."""

    wanted: frozenset[str] = field(metadata={"static": True})
    """The fields that its loop must return."""
    directions: Array = None
    """A row for each diffuse state, which picks it out."""
    carry: recursion.Carry | None = None
    count: Array = None
    """The number of rows that are not padding. Under a transformation it is None, for all."""
    key: Array = None
    num_paths: int = field(default=0, metadata={"static": True})

    @property
    def is_forecast(self) -> bool:
        return "observation_means" in self.wanted

    def begin(self, terms: Terms) -> tuple[recursion.Carry, arguments.Model]:
        carry, model = recursion.begin(terms, self.carry, self.directions)
        # A forecast's prior is the state a step before its first time.
        return carry._replace(is_first=carry.is_first & (not self.is_forecast)), model

    def finish(self, fields: Fields) -> Fields:
        """Add the fields that follow from the loop's."""
        backwards = fields.pop("backwards", None)
        if self.num_paths:
            regression = fields["carry"].regression
            fields["paths"] = smoothing.draw_paths(
                self.key, self.num_paths, backwards, regression, fields
            )
        if self.carry is None:
            fields.pop("carry", None)
        return fields | {"marginal_loglik": likelihood.total(fields["log_evidence_increments"])}


Method: TypeAlias = Callable[[dict[str, Any], Terms, Task], Fields]


def filtered(method: Method, given: dict[str, Any]) -> GaussianFilterPosterior:
    return GaussianFilterPosterior(**_in_one_pass(method, given, Task(_FILTERED)))


def smoothed(method: Method, given: dict[str, Any]) -> GaussianSmootherPosterior:
    task = Task(_FILTERED | SMOOTHED)
    if given["key"] is not None:
        count = require_count("num_paths", 1 if given["num_paths"] is None else given["num_paths"])
        task = Task(
            task.wanted | {"backwards", "carry"},
            key=keys.as_key(given["key"]),
            num_paths=count,
        )
    elif given["num_paths"] is not None:
        raise ArgumentError("num_paths needs a key to draw with, such as key=jax.random.key(0).")
    return GaussianSmootherPosterior(**_in_one_pass(method, given, task))


def _in_one_pass(method: Method, given: dict[str, Any], task: Task) -> Fields:
    given = arguments.on_timeline(given)
    terms = arguments.gather(given, given["emissions"], given["inputs"])
    terms, directions = _with_diffuse(given, _from_time_zero(terms))
    # A plain call takes the loop that a stream takes, for the same bits.
    count = np.int32(len(terms["emissions"])) if is_plain_call() else None
    return _evaluate(method, given, terms, replace(task, directions=directions, count=count))


def _evaluate(
    method: Method, given: dict[str, Any], terms: Terms, task: Task, start: int = 0
) -> Fields:
    # Under a transformation, the caller may read so few fields that little is stored.
    if is_plain_call():
        _require_room(terms, task, bool(given.get("parallel")))
    return arguments.evaluate(lambda terms: method(given, terms, task), given, terms, start)


def _require_room(terms: Terms, task: Task, is_parallel: bool) -> None:
    (length, count), size = terms["emissions"].shape, len(terms["initial_mean"])
    per_step = (6 if is_smoothing(task.wanted) else 2) * size * (size + 1) + 2 * count
    remedy = "Feed a stream the series in pieces."
    if is_parallel:
        per_step, remedy = 8 * per_step + 4 * count * (count + size), "Drop parallel=True."
    if task.is_forecast:
        per_step, remedy = per_step + count**2, "Ask for fewer steps."
    if task.num_paths > size:
        remedy = "Draw fewer paths at once."
    require_memory(
        terms["emissions"].dtype.itemsize * length * (per_step + 2 * size * task.num_paths),
        f"Filtering {length:,} steps of {size:,} states and {count:,} emissions",
        remedy,
        like="jax",
    )


def _from_time_zero(terms: Terms) -> Terms:
    """Without D nothing reads the first inputs, which a lagged series leaves empty."""
    if "transition_input_matrix" not in terms or "observation_input_matrix" in terms:
        return terms
    rows = terms["inputs"]
    return terms | {"inputs": namespace(rows).where(np.arange(len(rows))[:, None] == 0, 0, rows)}


def _with_diffuse(given: dict[str, Any], terms: Terms) -> tuple[Terms, Array]:
    """The terms without the diffuse states' prior, and a row for each that picks it out."""
    mask = arguments.as_mask(given.get("diffuse"), len(terms["initial_mean"]))
    if mask is None:
        return terms, None
    covariance, xp = terms["initial_covariance"], namespace(mask)
    covariance = namespace(mask, covariance).where(mask[:, None] | mask[None], 0, covariance)
    directions = np.diag(mask)[mask] if xp is np else xp.diag(mask)
    return terms | {"initial_covariance": covariance}, directions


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
    noise = as_array("observation_covariance", given["observation_covariance"])
    count = posterior.standardized_innovations.shape[1]
    # Several sensors may be forecast as one, but a list of their variances is no series of one's.
    count = noise.shape[-1] if noise.ndim > 1 else 1 if noise.size == 1 else count
    # A view, so that too long a horizon is refused before it takes any memory.
    gaps = np.broadcast_to(mean.dtype.type(np.nan), (length, count))
    terms, directions = _with_diffuse(
        given, arguments.gather(given, gaps, given["inputs"], "future")
    )
    parts = "predicted_means", "predicted_covariances", *GaussianForecast._fields[2:]
    fields = _evaluate(method, given, terms, Task(_FILTERED.union(parts), directions))
    return GaussianForecast(*(fields[name] for name in parts))


def stream(name: str, method: Method, given: dict[str, Any]) -> Stream:
    # Copies, so that the model stays what it was when the stream was made.
    given = given | {
        name: np.array(array) if hasattr(given[name], "dtype") else array.tolist()
        for name, array in arguments.model_arrays(given).items()
    }

    def start(emissions: Array, inputs: Array) -> recursion.Carry:
        terms = _from_time_zero(arguments.gather(given, emissions, inputs, "any"))
        terms, directions = _with_diffuse(given, terms)
        return in_precision(partial(_begin, terms, directions), terms["emissions"])

    def advance(carry: Any, time: int, emissions: Array, inputs: Array) -> tuple[Any, Any]:
        terms = arguments.gather(given, np.asarray(emissions, carry.mean.dtype), inputs, "any")
        terms, length = _with_diffuse(given, terms)[0], len(emissions)
        terms = _chunk(terms if time else _from_time_zero(terms), time, length)
        task = Task(_FILTERED | {"carry"}, carry=carry, count=np.int32(length))
        fields = _evaluate(method, given, terms, task, time)
        carry, total = fields.pop("carry"), fields.pop("marginal_loglik")
        rows = {name: np.asarray(part)[:length] for name, part in fields.items()}
        return carry, GaussianFilterPosterior(np.asarray(total)[()], **rows)

    def timeline(emissions: Any, inputs: Any, after: Array) -> Timeline:
        is_fixed = dates_of(emissions) is None or not arguments.varying_terms(
            given, emissions, inputs
        )
        return arguments.timeline(given, emissions, inputs, is_fixed=is_fixed, after=after)

    noise = np.shape(given["observation_covariance"])
    row_shape = noise[-1:] if len(noise) > 1 else (1,)
    return Stream(name, start, advance, parts=_parts, timeline=timeline, row_shape=row_shape)


def _parts(carry: recursion.Carry) -> dict[str, Any]:
    """The carry under the names that files use, which must not change."""
    parts = {"is_first": carry.is_first, "mean": carry.mean, "observed": carry.observed}
    parts["steady_steps"] = carry.steadiness.steps
    for name, factor in (("covariance", carry.factor), ("steady", carry.steadiness.anchor)):
        if factor is not None:
            parts |= {f"{name}_loadings": factor.loadings, f"{name}_variances": factor.variances}
    if carry.regression is not None:
        names = "effects", "slopes", "values", "weights", "norms", "units", "log_volume"
        parts |= {f"diffuse_{n}": part for n, part in zip(names, carry.regression, strict=True)}
    return parts


@compiled()
def _begin(terms: Terms, directions: Array) -> recursion.Carry:
    return recursion.begin(terms, None, directions)[0]


def _chunk(terms: Terms, time: int, length: int) -> Terms:
    """The terms for `length` steps from `time`, padded to a power of two to spare compiles."""
    # XLA would lift the arithmetic on a single row out of the loop, and round it otherwise.
    steps = np.arange(max(8, 1 << (length - 1).bit_length())).clip(max=length - 1)
    chunk = dict(terms)
    for name, term in terms.items():
        if name in ("emissions", "inputs"):
            chunk[name] = np.asarray(term)[steps]
        elif arguments.is_varying(name, term):
            lag = name.startswith("transition")
            if time + length > len(term) + lag:
                raise ArgumentError(
                    f"{name} varies in time and ends at step {len(term) + lag - 1}, but these "
                    f"emissions reach step {time + length - 1}. Save the stream, and restore it "
                    "into one with longer terms."
                )
            chunk[name] = term[(time + steps - lag).clip(0)] if len(term) else term
    return chunk
