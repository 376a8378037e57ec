"""The arguments of the Gaussian filters: their precision, their shapes and their values.

Values are checked in compiled code, which turns every result of a bad model into NaN. A plain call
that sees NaN then goes back to find the argument at fault.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sequince.arguments import require_memory
from sequince.errors import ArgumentError
from smcx.data import Array, ArrayLike, as_array, as_inputs, as_series
from smcx.gaussian.factors import Factor, factorize
from smcx.likelihood import first_invalid_step, warn_of_collapse
from smcx.staging import is_plain_call

Terms: TypeAlias = dict[str, Array]
"""A filter's array arguments by name. Those that vary in time have an extra leading axis."""
Posterior = TypeVar("Posterior", bound=Any)


def gather(given: Mapping[str, ArrayLike], emissions: ArrayLike, inputs: ArrayLike) -> Terms:
    """The arguments in their full shapes and one dtype. Biases and input matrices may be None."""
    terms = {"emissions": _as_table("emissions", as_series("emissions", emissions))}
    length, count = terms["emissions"].shape
    if inputs is not None:
        terms["inputs"] = as_inputs(inputs, length)
    arrays = {
        name: as_array(name, value)
        for name, value in given.items()
        if value is not None or not name.endswith(("bias", "input_matrix"))
    }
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
        times = {"initial": None, "transition": length - 1, "observation": length}[stage]
        options = [shape] if times is None else [shape, (times, *shape)]
        terms[name] = with_shape(name, array, options, basis)
    is_narrow = terms["emissions"].dtype == np.float32 and not any(
        _needs_float64(given[name], terms[name]) for name in arrays
    )
    dtype = np.dtype(np.float32 if is_narrow else float)
    if not is_plain_call():
        dtype = jax.dtypes.canonicalize_dtype(dtype)
    return {name: _cast(term, dtype) for name, term in terms.items()}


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


def evaluate(run: Callable[[], Posterior], terms: Terms, *, matrices: int) -> Posterior:
    """Call `run` in the precision of `terms`. It keeps that many `matrices` for each time."""
    emissions, size = terms["emissions"], len(terms["initial_mean"])
    if not is_plain_call():
        return run()
    require_memory(
        emissions.dtype.itemsize * len(emissions) * matrices * size * (size + 1),
        f"Filtering {len(emissions):,} steps of {size:,} states",
        "Filter the series in pieces.",
    )
    is_widened = emissions.dtype == np.float64 and not jax.enable_x64.value
    with jax.enable_x64(is_widened or jax.enable_x64.value):
        posterior = run()
        if not np.isfinite(np.asarray(posterior.marginal_loglik)):
            _explain(terms, posterior.log_evidence_increments)
    # JAX would narrow its own float64 arrays at their first use outside this function.
    return jax.tree.map(lambda array: np.asarray(array)[()], posterior) if is_widened else posterior


def _explain(terms: Terms, increments: Array) -> None:
    if (step := first_invalid_step(increments)) is None:
        return warn_of_collapse(increments, "the model, being free of noise there, rules it out")
    for name, term in terms.items():
        values = np.asarray(term)
        is_bad = np.isinf(values) if name == "emissions" else ~np.isfinite(values)
        if is_bad.any():
            where = np.argwhere(is_bad)[0].tolist()
            raise ArgumentError(
                f"{name} must be finite; entry {where} is {values[tuple(where)]}. "
                "Only emissions may have gaps, marked by NaN."
            )
        if name.endswith("covariance") and not (valid := np.asarray(_factorize(term)[1])).all():
            time = "" if valid.ndim == 0 else f"[{valid.argmin()}]"
            matrix = values if valid.ndim == 0 else values[valid.argmin()]
            raise ArgumentError(
                f"{name}{time} must be symmetric and positive semidefinite, with no negative "
                f"variance; got {np.array2string(matrix, threshold=36)}."
            )
    raise ArgumentError(
        f"The filter broke down at step {step}. A callback returned NaN or infinity, sigma points "
        f"of negative weight gave a negative variance, or the state overflowed {increments.dtype}."
    )


@jax.jit
def _factorize(covariance: Array) -> tuple[Factor, Array]:
    return (jax.vmap(factorize) if covariance.ndim == 3 else factorize)(covariance)


def prepare(terms: Terms) -> tuple[Array, Factor, Factor, Factor]:
    """The initial mean, and factors of the three covariances. They are NaN for a bad model."""
    names = ("initial_covariance", "transition_covariance", "observation_covariance")
    (prior, transition, observation), checks = zip(
        *(_factorize(terms[name]) for name in names), strict=True
    )
    is_model_valid = jnp.all(jnp.stack([check.all() for check in checks]))
    are_values_valid = is_model_valid & ~jnp.isinf(terms["emissions"]).any()
    for name, term in terms.items():
        if name != "emissions":
            are_values_valid &= jnp.isfinite(term).all()
    # The covariances must not depend on the data, or series in a batch could not share them.
    prior = prior._replace(variances=prior.variances * _poison(is_model_valid, prior.variances))
    mean = terms["initial_mean"]
    return mean * _poison(are_values_valid, mean), prior, transition, observation


def _poison(is_valid: Array, like: Array) -> Array:
    return jnp.where(is_valid, jnp.ones((), like.dtype), jnp.nan)


def from_time_zero(transition_term: Array) -> Array:
    """A term of T - 1 transitions, with a row of zeros for time zero, which has none."""
    return jnp.pad(transition_term, [(1, 0)] + [(0, 0)] * (transition_term.ndim - 1))
