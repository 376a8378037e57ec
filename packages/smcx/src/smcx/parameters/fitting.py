"""Maximum likelihood over a PyTree of parameters."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sequince.arrays.arguments import require_callable, require_memory
from sequince.errors import ArgumentError, ConfigurationError, ReliabilityWarning
from smcx.data import Array, as_array
from smcx.display import brief, summarized
from smcx.parameters.maximizing import maximize
from smcx.tracing.returns import as_arrays
from smcx.tracing.staging import Callback, PyTree, describe, is_plain_call, spec, stage

_MOST_DIFFERENCED = 24
"""Up to this many parameters, differences of the compiled function beat its reverse-mode gradient,
which takes none of the Kalman filter's shortcuts and four times as long to compile."""
_BATCH = 32


@summarized
class FitResult(NamedTuple):
    """A maximum of a log likelihood."""

    params: PyTree
    log_likelihood: float
    standard_errors: PyTree
    """From the curvature at the maximum. They are NaN on the edge of the valid region, and infinite
    where the data do not determine a parameter."""
    converged: bool


def fit(log_likelihood_fn: Callable[[PyTree], Any], initial_params: PyTree) -> FitResult:
    """Climb from `initial_params` to a maximum of `log_likelihood_fn(params)`, in float64.

    The function must work under `jax.jit`. Parameters may have any units, and need no transform:
    where they are invalid it may return NaN or -inf, as the filters do for a negative variance.
    """
    if not is_plain_call():
        raise ConfigurationError("fit cannot run under jit, grad or vmap. Call it plainly.")
    require_callable("log_likelihood_fn", log_likelihood_fn)
    given, structure = jax.tree.flatten(initial_params)
    leaves = [np.asarray(as_array("initial_params", leaf), float) for leaf in given]
    start = np.concatenate([np.empty(0), *(leaf.ravel() for leaf in leaves)])
    if not start.size or not np.isfinite(start).all():
        raise ArgumentError(
            f"initial_params must hold finite numbers; got {brief(initial_params)}."
        )
    require_memory(
        80 * start.size**2, f"The curvature of {start.size:,} parameters", "Fit fewer at once."
    )
    ends = np.cumsum([leaf.size for leaf in leaves])

    def unravel(point: Array, label: Callable[[Any, Array], Any] = _labelled) -> PyTree:
        parts = zip(leaves, ends, strict=True)
        arrays = [point[end - leaf.size : end].reshape(leaf.shape)[()] for leaf, end in parts]
        return jax.tree.unflatten(structure, map(label, given, arrays))

    def of_point(point: Array) -> Any:
        try:
            return log_likelihood_fn(unravel(point, lambda _, array: array))
        except (TypeError, AttributeError, IndexError):
            # A function may read a Series by name, which a traced array cannot offer.
            if not any(hasattr(leaf, "axes") for leaf in given):
                raise
            return log_likelihood_fn(unravel(point))

    with jax.enable_x64(True):
        function = stage("log_likelihood_fn", of_point, spec(start), check=_one_number)
        function = jax.device_put(function)
        room = np.empty((_BATCH, start.size))

        def values(points: Array) -> Array:
            """One call takes many points, since it costs as much to start as a small filter."""
            if (count := len(points)) > _BATCH:
                firsts = range(0, count, _BATCH)
                return np.concatenate([values(points[first:][:_BATCH]) for first in firsts])
            room[:count] = points
            return np.asarray(_values(function, room, count))[:count]

        if not np.isfinite(first := values(start[None])[0]):
            # Called plainly, a filter names the argument at fault.
            of_point(start)
            raise ArgumentError(
                f"log_likelihood_fn is {first} at initial_params, {brief(initial_params)}. Start "
                "where it is finite."
            )
        gradient = _gradient(function) if start.size > _MOST_DIFFERENCED else None
        point, value, errors = maximize(values, gradient, start, float(jnp.finfo(first.dtype).eps))
    if errors is None:
        warnings.warn(
            f"fit found no maximum, and stopped at {brief(unravel(point))}. The likelihood "
            "may be unbounded or not smooth, or greatest on an edge that depends on several "
            "parameters. Such an edge goes away if you fit a Cholesky factor or a ratio instead.",
            ReliabilityWarning,
            stacklevel=2,
        )
    standard_errors = unravel(np.full(start.size, np.nan) if errors is None else errors)
    return FitResult(unravel(point), value, standard_errors, errors is not None)


def _labelled(like: Any, array: Array) -> Any:
    """`array` with the labels of `like`, if that is a pandas object."""
    if not hasattr(like, "axes"):
        return array
    if isinstance(array, jax.core.Tracer):
        entries, array = array, np.empty(array.shape, object)
        for index in np.ndindex(array.shape):
            array[index] = entries[index]
    return type(like)(array, *like.axes)


def _one_number(name: str, returned: Any) -> Array:
    value = as_arrays(name, returned)
    if not isinstance(value, jax.Array) or value.size != 1 or value.dtype.kind != "f":
        raise ArgumentError(
            f"{name} must return one number, such as a result's marginal_loglik; got "
            f"{describe(value):.200}."
        )
    return value.reshape(())


def _gradient(function: Callback) -> Callable[[Array], Array]:
    # It is compiled anew, since callbacks that are equal may differ in their custom derivatives.
    slope = jax.jit(jax.grad(lambda point: function(point)))
    return lambda point: np.asarray(slope(point))


@jax.jit
def _values(function: Callback, points: Array, count: int) -> Array:
    # JAX prunes unread results inside a scan, but not inside a loop of traced length.
    def value(entry: tuple[Array, Array]) -> Array:
        blank = jnp.zeros((), function.output.dtype)
        return lax.cond(entry[0] < count, lambda point: function(point), lambda _: blank, entry[1])

    return lax.map(value, (jnp.arange(len(points)), points))
