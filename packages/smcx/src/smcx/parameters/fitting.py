"""Maximum likelihood over a PyTree of parameters."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sequince.arrays.arguments import choose, require_callable, require_memory
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from sequince.results import announced
from smcx.display import brief, estimates_table
from smcx.parameters import pytrees
from smcx.parameters.posteriors import STATIC, Saved
from smcx.parameters.probing import maximize
from smcx.tracing import precision, staging
from smcx.tracing.returns import as_arrays
from smcx.tracing.staging import Callback, PyTree, compiled, describe, stage

_BATCH = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FitResult(Saved):
    """The maximum that `fit` finds. It prints as a table, and `result[name]` is one estimate.

    Examples:
        >>> import smcx
        >>> found = smcx.fit(lambda params: -2 * (params["mean"] - 3) ** 2, {"mean": 0})
        >>> found.names, round(found["mean"], 4), found.warnings
        (('mean',), 3.0, ())
    """

    kind = "fit result"

    params: PyTree
    """NumPy float64, in the structure of `initial_params`."""
    log_likelihood: float
    standard_errors: PyTree
    """From the curvature at the maximum. They are NaN on the edge of the valid region, and infinite
    where the data do not determine a parameter."""
    converged: bool = field(metadata=STATIC)
    """Whether the point was shown to be a local maximum."""
    names: tuple[str, ...] = field(metadata=STATIC)
    """The name of each parameter, from its place in the PyTree."""

    def __getitem__(self, name: str) -> float:
        estimates = pytrees.flatten(self.params).tolist()
        return choose("name", name, dict(zip(self.names, estimates, strict=True)))

    def table(self) -> str:
        """The estimate and standard error of each parameter, as text."""
        columns = pytrees.flatten(self.params), pytrees.flatten(self.standard_errors)
        return estimates_table(self.names, *columns)

    def __repr__(self) -> str:
        verdict = "converged" if self.converged else "NOT converged"
        return f"FitResult: log likelihood {self.log_likelihood:.10g}, {verdict}\n{self.table()}"


def fit(log_likelihood_fn: Callable[[PyTree], Any], initial_params: PyTree) -> FitResult:
    """Climb from `initial_params` to a maximum of `log_likelihood_fn(params)`, in float64.

    Args:
        log_likelihood_fn: From the parameters to one number. It must work under `jax.jit`. Where
            they are invalid it may return NaN or -inf, as the filters do for a negative variance.
        initial_params: A PyTree of numbers, arrays or pandas objects, in any units.

    Returns:
        The `params` and their `standard_errors`, both in the structure of `initial_params`.

    Examples:
        >>> import jax.numpy as jnp, numpy as np, smcx
        >>> data = np.array([1.0, 2, 3, 6])
        >>> def normal(p):
        ...     squares = (data - p["mean"]) ** 2
        ...     return -jnp.sum(squares / p["variance"] + jnp.log(p["variance"])) / 2
        >>> print(smcx.fit(normal, {"mean": 0, "variance": 1}))
        FitResult: log likelihood -4.5055..., converged
                     estimate  standard error
        mean                3          0.9354
        variance          3.5           2.475
    """
    staging.require_plain_call("fit searches on the host")
    require_callable("log_likelihood_fn", log_likelihood_fn)
    example, start = pytrees.as_start(initial_params)
    require_memory(
        80 * start.size**2, f"The curvature of {start.size:,} parameters", "Fit fewer at once."
    )

    def labelled(point: Any) -> PyTree:
        return jax.tree.map(_labelled, initial_params, pytrees.unflatten(example, point))

    def of_point(point: Any) -> Any:
        try:
            return log_likelihood_fn(pytrees.unflatten(example, point))
        except (TypeError, AttributeError, IndexError):
            # A function may read a Series by name, which a traced array cannot offer.
            if not any(hasattr(leaf, "axes") for leaf in jax.tree.leaves(initial_params)):
                raise
            return log_likelihood_fn(labelled(point))

    point, value, errors = precision.in_precision(
        lambda: _search(of_point, start, brief(initial_params))
    )
    doubt = (
        f"fit found no maximum, and stopped at {brief(labelled(point))}. The likelihood may be "
        "unbounded or not smooth, or greatest on an edge that depends on several parameters. Such "
        "an edge goes away if you fit a Cholesky factor or a ratio instead."
    )
    return announced(
        FitResult(
            params=labelled(point),
            names=pytrees.names(initial_params),
            log_likelihood=value,
            standard_errors=labelled(np.full(start.size, np.nan) if errors is None else errors),
            converged=errors is not None,
            warnings=(doubt,) if errors is None else (),
        )
    )


def _search(
    of_point: Callable[[Any], Any], start: HostArray, start_text: str
) -> tuple[HostArray, float, HostArray | None]:
    """Compile the function and `maximize` it, refusing one whose maximum would mean nothing."""
    dtypes = []

    def value_of(point: jax.Array) -> jax.Array:
        value = _one_number("log_likelihood_fn", of_point(point))
        dtypes.append(value.dtype)
        return value

    def with_gradient(point: jax.Array) -> jax.Array:
        value, gradient = jax.value_and_grad(value_of)(point)
        return jnp.append(value.astype(float), gradient)

    try:
        function = stage("log_likelihood_fn", with_gradient, staging.spec(start))
    except Exception:
        # JAX cannot differentiate a while loop or a callback. Any other fault is raised again here.
        function = stage("log_likelihood_fn", lambda x: value_of(x)[None], staging.spec(start))
    function = jax.device_put(function)
    room, is_constant = np.empty((_BATCH, start.size)), True

    def values(points: HostArray, function: Callback = function) -> HostArray:
        """One call takes many points, since it costs as much to start as a small filter."""
        if (count := len(points)) > _BATCH:
            firsts = range(0, count, _BATCH)
            return np.concatenate([values(points[first:][:_BATCH]) for first in firsts])
        room[:count] = points
        return np.asarray(_values(function, room, count))[:count]

    def watched(points: HostArray) -> tuple[HostArray, HostArray]:
        nonlocal is_constant
        both = values(points).astype(float)
        found = both[:, 0]
        is_constant = is_constant and np.allclose(found[np.isfinite(found)], first, 1e-12, 0)
        return found, both[:, -start.size :]

    if not np.isfinite(first := values(start[None])[0, 0]):
        # Called plainly, a filter names the argument at fault.
        of_point(start)
        raise ArgumentError(
            f"log_likelihood_fn is {first} at initial_params, {start_text}. Start where it "
            "is finite."
        )
    has_gradient = function.output.size > 1
    point, value, errors = maximize(watched, start, float(jnp.finfo(dtypes[0]).eps), has_gradient)
    if is_constant:
        raise ArgumentError(
            f"log_likelihood_fn is {first} wherever it is finite, so there is nothing to fit. "
            "Check that the data are not all missing, and that the function uses its argument."
        )
    if precision.has_float32(function):
        after = values(point[None], precision.nudged(function))[:, 0].astype(float)
        if precision.is_unresolved(jnp.array([value]), jnp.asarray(after), jnp.ones(1)):
            raise precision.unresolved_error("at the maximum")
    return point, value, errors


def _labelled(like: Any, array: Any) -> Any:
    """`array` with the labels of `like`, if that is a pandas object."""
    if not hasattr(like, "axes"):
        return array
    if isinstance(array, jax.core.Tracer):
        entries, array = array, np.empty(array.shape, object)
        for index in np.ndindex(array.shape):
            array[index] = entries[index]
    return type(like)(array, *like.axes)


def _one_number(name: str, returned: Any) -> jax.Array:
    value = as_arrays(name, returned)
    if not isinstance(value, jax.Array) or value.size != 1 or value.dtype.kind != "f":
        raise ArgumentError(
            f"{name} must return one number, such as a result's marginal_loglik; got "
            f"{describe(value):.200}."
        )
    return value.reshape(())


@compiled()
def _values(function: Callback, points: HostArray, count: int) -> jax.Array:
    # JAX prunes unread results inside a scan, but not inside a loop of traced length.
    def value(entry: tuple[jax.Array, jax.Array]) -> jax.Array:
        blank = jnp.zeros(function.output.shape, function.output.dtype)
        return lax.cond(entry[0] < count, lambda point: function(point), lambda _: blank, entry[1])

    return lax.map(value, (jnp.arange(len(points)), points))
