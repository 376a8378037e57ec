"""The arguments of the Gaussian filters: their precision, their shapes and their values.

Values are checked in compiled code, which turns every result of a bad model into NaN. A plain call
that sees NaN then goes back to find the argument at fault.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from sequince.errors import ArgumentError
from smcx.data import Array, ArrayLike, Timeline, as_array, as_inputs, as_series, in_date_order
from smcx.gaussian.factors import Factor, factorize, symmetric
from smcx.gaussian.rules import pinned
from smcx.likelihood import first_invalid_step, warn_of_collapse
from smcx.tracing import precision
from smcx.tracing.staging import compiled, is_plain_call

Terms: TypeAlias = dict[str, Array]
"""A filter's array arguments by name. Those that vary in time have an extra leading axis."""
Fields: TypeAlias = dict[str, Any]
"""The parts of a result by name."""


def gather(
    given: Mapping[str, Any],
    emissions: ArrayLike,
    inputs: ArrayLike,
    span: Literal["series", "future", "any", "none"] = "series",
) -> Terms:
    """The model's arrays among `given`, and the data, in their full shapes and one dtype.

    Terms that vary in time span the series, or a future with a transition into its first time too,
    or any length; or none may vary.
    """
    terms = {"emissions": _as_table("emissions", as_series("emissions", emissions))}
    length, count = terms["emissions"].shape
    if inputs is not None:
        terms["inputs"] = as_inputs(inputs, length)
    arrays = model_arrays(given)
    size = max(arrays["initial_mean"].size, 1)
    basis = f" initial_mean has size {size}, and emissions have shape {(length, count)}."
    for name, array in arrays.items():
        stage, _, kind = name.partition("_")
        rows = count if stage == "observation" else size
        shape: tuple[int, ...] = (rows,)
        if kind == "input_matrix":
            if inputs is None:
                raise ArgumentError(f"{name} needs inputs, with a row for each emission.")
            shape = rows, _as_table("inputs", terms["inputs"]).shape[1]
        elif kind in ("matrix", "covariance"):
            shape = rows, (size if kind == "matrix" else rows)
        times = length - (stage == "transition" and span == "series")
        if span == "any" and array.ndim:
            times = len(array)
        options = [shape] if stage == "initial" or span == "none" else [shape, (times, *shape)]
        terms[name] = with_shape(name, array, options, "" if span == "none" else basis)
    is_narrow = terms["emissions"].dtype == np.float32 and not any(
        _needs_float64(given[name], terms[name]) for name in arrays
    )
    dtype = np.dtype(np.float32 if is_narrow else float)
    if not is_plain_call():
        dtype = jax.dtypes.canonicalize_dtype(dtype)
    return {name: _cast(term, dtype) for name, term in terms.items()}


def timeline(
    given: Mapping[str, Any], emissions: ArrayLike, inputs: ArrayLike, **options: Any
) -> Timeline:
    """That of the emissions. A linear model's inputs need not reach its transition."""
    inputs_move = "transition_matrix" not in given or given["transition_input_matrix"] is not None
    return Timeline.of(emissions, inputs, inputs_move=inputs_move, **options)


def varying_terms(given: Mapping[str, Any], emissions: ArrayLike, inputs: ArrayLike) -> Terms:
    """The model's terms that have a time axis, of whatever length."""
    rows = as_series("emissions", emissions)[:1], None
    if inputs is not None:
        rows = rows[0], as_series("inputs", inputs)[:1]
    terms = gather(given, *rows, "any")
    return {name: terms[name] for name in model_arrays(given) if is_varying(name, terms[name])}


def on_timeline(given: dict[str, Any]) -> dict[str, Any]:
    """A filter's arguments, with pandas data and the terms that vary placed on one timeline."""
    emissions, inputs = given["emissions"], given["inputs"]
    if not any(hasattr(part, "iloc") or hasattr(part, "indexes") for part in (emissions, inputs)):
        return given
    varying = varying_terms(given, emissions, inputs)
    # A transition for each row already says how far apart the rows are.
    lengths = [len(term) for name, term in varying.items() if name.startswith("transition")]
    times = timeline(given, emissions, inputs, is_fixed=len(emissions) - 1 not in lengths)
    changes = dict(zip(("emissions", "inputs"), times.data(emissions, inputs), strict=True))
    for name in varying:
        if name.startswith("observation") and times.labels is not None:
            changes[name] = times.matched(name, given[name], as_array(name, given[name]))
        elif times.recent is not None:
            changes[name] = in_date_order(name, given[name])
    return given | changes


def model_arrays(given: Mapping[str, Any]) -> Terms:
    """The model's arrays among a function's arguments. Biases and input matrices may be None."""
    return {
        name: as_array(name, value)
        for name, value in given.items()
        if name.endswith(("_mean", "_covariance", "_matrix", "_bias"))
        and (value is not None or not name.endswith(("bias", "input_matrix")))
    }


def is_varying(name: str, term: Array) -> bool:
    """Whether a term in its full shape has a time axis."""
    return term.ndim > (2 if name.endswith(("matrix", "covariance")) else 1)


def namespace(*arrays: Array) -> Any:
    """NumPy where possible, because JAX would narrow float64 outside `evaluate`."""
    return jnp if any(isinstance(array, jax.core.Tracer) for array in arrays) else np


def as_mask(diffuse: ArrayLike, size: int) -> Array:
    """Which states are diffuse, or None if none is known to be."""
    if diffuse is None or diffuse is False:
        return None
    mask = as_array("diffuse", diffuse)
    # Whole numbers are refused because [0, 1] could as well be a list of indices.
    if mask.dtype != bool or mask.shape not in ((), (size,)):
        raise ArgumentError(
            f"diffuse must be True, False or a Boolean mask of shape {(size,)}; "
            f"got {mask.dtype} of shape {mask.shape}."
        )
    mask = namespace(mask).broadcast_to(mask, (size,))
    return None if isinstance(mask, np.ndarray) and not mask.any() else mask


def _needs_float64(given: ArrayLike, term: Array) -> bool:
    """Numbers and lists follow the arrays, as in NumPy, unless they strain float32's range."""
    if hasattr(given, "dtype") or not isinstance(term, np.ndarray):
        return getattr(given, "dtype", None) == np.float64
    sizes = np.abs(term[term != 0].astype(float))
    return bool(np.any((sizes < 1e-30) | (sizes > 1e30)))


def _cast(array: Array, dtype: Any) -> Array:
    if array.dtype == dtype:
        return array
    return array.astype(dtype) if isinstance(array, jax.core.Tracer) else np.asarray(array, dtype)


def _as_table(name: str, series: Array) -> Array:
    if series.ndim != 2:
        raise ArgumentError(f"{name} must have shape (T,) or (T, size); got shape {series.shape}.")
    return series


def with_shape(name: str, array: Array, options: list[tuple[int, ...]], basis: str = "") -> Array:
    """`array` in a fixed shape or, if listed, one that varies in time. It may omit axes of one."""
    if array.shape in options:
        return array
    for option in options:
        if array.ndim < len(option) and _long_axes(array.shape) == _long_axes(option):
            return array.reshape(option)
    over_time = "".join(f", or {option} to vary in time" for option in options[1:])
    raise ArgumentError(
        f"{name} must have shape {options[0]}{over_time}; got shape {array.shape}.{basis}"
    )


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def evaluate(
    run: Callable[[Terms], Fields], given: Mapping[str, Any], terms: Terms, start: int
) -> Fields:
    """Call `run` on `terms` in their precision. Their first row is step `start`."""

    def run_on(terms: Terms) -> Fields:
        return precision.in_precision(partial(run, terms), terms["emissions"])

    fields = run_on(terms)
    if not is_plain_call():
        return fields
    if not np.isfinite(loglik := np.asarray(fields["marginal_loglik"])):
        increments = fields["log_evidence_increments"]
        _explain(terms, increments, start, lambda: run_on(terms)["log_evidence_increments"])
    elif rounded := _nudged_terms(given, terms):
        change = abs(np.asarray(run_on(terms | rounded)["marginal_loglik"]) - loglik)
        if not change <= precision.TOLERANCE * (1 + abs(loglik)) ** 0.5:
            raise precision.unresolved_error(f"in {', '.join(rounded)}")
    return fields


def _nudged_terms(given: Mapping[str, Any], terms: Terms) -> Terms:
    """The float32 means and matrices of a float64 model a step away, if that step could matter."""
    narrow = [name for name in terms if getattr(given.get(name), "dtype", None) == np.float32]
    narrow = [name for name in narrow if name.endswith(("mean", "bias", "matrix"))]
    if not narrow or terms["emissions"].dtype == np.float32:
        return {}
    blur = np.finfo(np.float32).eps * np.nan_to_num(np.abs(terms["emissions"])).max(axis=0)
    noise = np.sqrt(np.diagonal(terms["observation_covariance"], 0, -2, -1))
    if np.all(blur <= precision.TOLERANCE**2 * noise):
        return {}
    moved = {name: precision.nudged(terms[name].astype(np.float32)) for name in narrow}
    return {name: term.astype(float) for name, term in moved.items() if (term != terms[name]).any()}


def _explain(terms: Terms, increments: Array, start: int, again: Callable[[], Array]) -> None:
    if (step := first_invalid_step(increments)) is None:
        cause = "the model, being free of noise there, rules it out"
        return warn_of_collapse(increments, cause, start)
    require_valid(terms)
    if precision.is_finite_unchecked(lambda: np.asarray(again())[step]):
        alpha = " In an unscented filter, a small alpha magnifies rounding by 1 / alpha²."
        hint = "" if "transition_matrix" in terms else alpha
        raise precision.unresolved_error(f"at step {start + step}", increments.dtype, hint)
    raise ArgumentError(
        f"The filter broke down at step {start + step}. A callback returned NaN or infinity, sigma "
        "points of negative weight gave a negative variance, or the state overflowed "
        f"{increments.dtype}."
    )


def require_valid(terms: Terms) -> None:
    """Name the first term with a bad value, if there is one."""
    for name, term in terms.items():
        values = np.asarray(term)
        is_bad = np.isinf(values) if name == "emissions" else ~np.isfinite(values)
        if is_bad.any():
            where = np.argwhere(is_bad)[0].tolist()
            raise ArgumentError(
                f"{name} must be finite; entry {where} is {values[tuple(where)]}. "
                "Only emissions may have gaps, marked by NaN."
            )
        if not name.endswith("covariance"):
            continue
        valid = np.asarray(precision.in_precision(partial(_factorize, term), term)[1])
        if not valid.all():
            time = "" if valid.ndim == 0 else f"[{valid.argmin()}]"
            matrix = values if valid.ndim == 0 else values[valid.argmin()]
            raise ArgumentError(
                f"{name}{time} must be symmetric and positive semidefinite, with no negative "
                f"variance; got {np.array2string(matrix, threshold=36)}."
            )


@compiled()
def _factorize(covariance: Array) -> tuple[Factor, Array, Array]:
    """Also returns the covariance without the rounding that its factor drops."""
    if covariance.ndim == 3:
        return jax.vmap(_factorize)(covariance)
    factor, is_valid = factorize(covariance)
    return factor, is_valid, pinned(factor.covariance(), symmetric(covariance))


class Model(NamedTuple):
    """Terms, and each covariance's factor as its "noise". At one time they are `fixed | row`."""

    fixed: dict[str, Any]
    varying: dict[str, Any]
    """Each has a row for each emission. "observed" marks the entries that are not gaps."""


def prepare(terms: Terms, start: tuple[Array, Factor] | None = None) -> tuple[Array, Factor, Model]:
    """The mean and factor of `start` or the prior, which are NaN for a bad model, and the rest."""
    emissions, model = terms["emissions"], Model({}, {})
    is_model_valid, are_values_valid = jnp.asarray(True), ~jnp.isinf(emissions).any()
    for name, term in terms.items():
        parts = {name: term}
        if name != "emissions":
            are_values_valid &= jnp.isfinite(term).all()
        if name.endswith("covariance"):
            parts[name.replace("covariance", "noise")], is_valid, parts[name] = _factorize(term)
            is_model_valid &= is_valid.all()
        if not is_varying(name, term):
            model.fixed.update(parts)
        else:
            # No transition leads into the start of a series.
            model.varying.update(parts if len(term) == len(emissions) else _delayed(parts))
    model.varying["observed"] = ~jnp.isnan(emissions)
    prior = model.fixed.pop("initial_mean"), model.fixed.pop("initial_noise")
    mean, factor = start or prior
    # The covariances must not depend on the data, or series in a batch could not share them.
    factor = factor._replace(variances=factor.variances * poison(is_model_valid, mean))
    return mean * poison(is_model_valid & are_values_valid, mean), factor, model


def poison(is_valid: Array, like: Array) -> Array:
    """One or NaN. As a factor, it spoils the derivatives of a bad value too."""
    return jnp.where(is_valid, jnp.ones((), like.dtype), jnp.nan)


def _delayed(term: Any) -> Any:
    return jax.tree.map(lambda part: jnp.pad(part, [(1, 0)] + [(0, 0)] * (part.ndim - 1)), term)
