"""The arguments of the Gaussian filters: their precision, their shapes and their times."""

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from types import ModuleType
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from sequince.errors import ArgumentError
from smcx.data import Array, ArrayLike, Timeline, as_array, as_inputs, as_series, in_date_order
from smcx.tracing.calls import is_plain_call, is_traced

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
    for name, function in model_functions(given).items():
        skipped = name.startswith("transition") and span == "series"
        arrays[name] = at_inputs(name, function, terms.get("inputs"), skipped)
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
        if callable(given[name]):
            # Its values have a time axis, even where they could pass for one fixed term.
            options = options[-1:]
        terms[name] = with_shape(name, array, options, "" if span == "none" else basis)
    is_narrow = terms["emissions"].dtype == np.float32 and not any(
        _needs_float64(given[name], terms[name]) for name in arrays
    )
    dtype = np.dtype(np.float32 if is_narrow else float)
    if not is_plain_call():
        dtype = sys.modules["jax"].dtypes.canonicalize_dtype(dtype)
    return {name: _cast(term, dtype) for name, term in terms.items()}


def timeline(
    given: Mapping[str, Any], emissions: ArrayLike, inputs: ArrayLike, **options: Any
) -> Timeline:
    """That of the emissions. A linear model's inputs need not reach its transition."""
    inputs_move = "transition_matrix" not in given or given["transition_input_matrix"] is not None
    inputs_move |= any(name.startswith("transition") for name in model_functions(given))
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
        and not _is_function(name, value)
        and (value is not None or not name.endswith(("bias", "input_matrix")))
    }


def model_functions(given: Mapping[str, Any]) -> dict[str, Callable[[Array], ArrayLike]]:
    """The terms that are given as functions of the input."""
    return {name: value for name, value in given.items() if _is_function(name, value)}


def _is_function(name: str, value: object) -> bool:
    is_term = name.endswith(("_covariance", "_matrix", "_bias")) and not name.startswith("initial")
    return is_term and callable(value)


def at_inputs(
    name: str, function: Callable[[Array], ArrayLike], inputs: Array, skipped: int
) -> Array:
    """A term for each row of `inputs` after the first `skipped`."""
    if inputs is None:
        raise ArgumentError(f"{name} is a function, so it needs inputs to be called on.")
    # A term that no step reads must still have its shape.
    rows, jax = inputs[min(skipped, len(inputs) - 1) :], sys.modules.get("jax")
    if jax and not is_plain_call():
        values = jax.vmap(lambda row: as_array(name, function(row)))(rows)
    else:
        with jax.enable_x64(True) if jax else nullcontext():
            values = as_array(
                f"What {name} returns", [function(row) for row in np.asarray(rows, float)]
            )
    return values[: len(inputs) - skipped]


def is_varying(name: str, term: Array) -> bool:
    """Whether a term in its full shape has a time axis."""
    return term.ndim > (2 if name.endswith(("matrix", "covariance")) else 1)


def namespace(*arrays: Array) -> ModuleType:
    """NumPy where possible, because JAX would narrow float64."""
    return sys.modules["jax.numpy"] if any(map(is_traced, arrays)) else np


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


def _cast(array: Array, dtype: DTypeLike) -> Array:
    return array.astype(dtype) if is_traced(array) else np.asarray(array, dtype)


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


def with_inputs_folded(terms: Terms, is_start: bool) -> Terms:
    """A linear model's terms, with the effects of its inputs in its biases."""
    folded = {name: term for name, term in terms.items() if "input" not in name}
    for stage, skipped in (("transition", int(is_start)), ("observation", 0)):
        if (matrix := terms.get(f"{stage}_input_matrix")) is not None:
            # A library's product could round a row differently in a stream and in one pass.
            matrix = matrix if matrix.ndim == 3 else matrix[None]
            bias = (matrix * terms["inputs"][skipped:, None]).sum(axis=-1)
            if (own := terms.get(f"{stage}_bias")) is not None:
                bias = bias + (own if own.ndim == 2 else own[None])
            folded[f"{stage}_bias"] = bias
    return folded


def is_half_turn_residue(transition: Array) -> Array:
    """The entries that are the sin π of a seasonal model's last harmonic.

    Small entries count, since units may explain them. But these are rounding, and would let the
    emissions determine a diffuse state that they never see.
    """
    xp, diagonal = namespace(transition), transition.diagonal(0, -2, -1)[..., None]
    # jax.numpy may have taken that sine in float32, whatever the matrix has become since.
    narrow, own = (float(np.finfo(dtype).eps) for dtype in (np.float32, transition.dtype))
    is_slight = abs(transition) <= 16 * xp.maximum(-narrow * diagonal, own * diagonal)
    return is_slight & is_slight.mT & (transition == -transition.mT)
