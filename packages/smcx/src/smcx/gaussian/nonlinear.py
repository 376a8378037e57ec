"""The extended and unscented Kalman filters, for

x[t] = f(x[t-1], u[t]) + N(0, Q),    y[t] = h(x[t], u[t]) + N(0, R).

Each replaces f and h by a linear function of the state's sources, and hands that to the update
that the linear filter uses.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sequince.arguments import require_between
from smcx.data import Array, ArrayLike
from smcx.gaussian import arguments
from smcx.gaussian.arguments import Terms, from_time_zero
from smcx.gaussian.factors import Factor, divide, resolution
from smcx.gaussian.posterior import GaussianFilterPosterior
from smcx.gaussian.update import Spread, condition, correct, triangularize
from smcx.staging import Callback, compiled, row_spec, spec, stage


def extended_kalman_filter(
    initial_mean: ArrayLike,
    initial_covariance: ArrayLike,
    transition_mean_fn: Callable[..., Any],
    transition_jacobian_fn: Callable[..., Any],
    transition_covariance: ArrayLike,
    observation_mean_fn: Callable[..., Any],
    observation_jacobian_fn: Callable[..., Any],
    observation_covariance: ArrayLike,
    emissions: ArrayLike,
    *,
    inputs: ArrayLike = None,
    residual_fn: Callable[[Array, Array], Array] | None = None,
) -> GaussianFilterPosterior:
    """Filter by linearising the model at the current mean.

    The four callbacks take `(state)`, or `(state, input_t)` if there are `inputs`. Jacobians have
    a row for each output. `residual_fn(emission, predicted)` replaces the difference of the two;
    see `angular_residual`. The arrays are as in `kalman_filter`.
    """
    terms = _gather(locals())

    def run() -> GaussianFilterPosterior:
        transition = _Tangent(
            _stage("transition_mean_fn", transition_mean_fn, terms),
            _stage("transition_jacobian_fn", transition_jacobian_fn, terms),
        )
        observation = _Tangent(
            _stage("observation_mean_fn", observation_mean_fn, terms),
            _stage("observation_jacobian_fn", observation_jacobian_fn, terms),
        )
        return _filter(terms, transition, observation, _stage_residual(residual_fn, terms))

    return arguments.evaluate(run, terms, matrices=2)


def unscented_kalman_filter(
    initial_mean: ArrayLike,
    initial_covariance: ArrayLike,
    transition_mean_fn: Callable[..., Any],
    transition_covariance: ArrayLike,
    observation_mean_fn: Callable[..., Any],
    observation_covariance: ArrayLike,
    emissions: ArrayLike,
    *,
    alpha: float = 1.0,
    beta: float = 2.0,
    kappa: float = 0.0,
    inputs: ArrayLike = None,
    residual_fn: Callable[[Array, Array], Array] | None = None,
) -> GaussianFilterPosterior:
    """Filter with scaled sigma points, which need no Jacobians.

    The 2d + 1 points lie along the columns of the lower Cholesky factor, at alpha √(d + kappa)
    times their length, and are drawn again after each prediction. The other arguments are those
    of `extended_kalman_filter`.
    """
    terms = _gather(locals())
    size = len(terms["initial_mean"])
    alpha, beta = _setting("alpha", alpha, 0), _setting("beta", beta, -math.inf)
    reach = alpha * (size + _setting("kappa", kappa, -size)) ** 0.5

    def run() -> GaussianFilterPosterior:
        rule = [jnp.asarray(value, terms["emissions"].dtype) for value in (reach, beta - alpha**2)]
        transition = _SigmaPoints(_stage("transition_mean_fn", transition_mean_fn, terms), *rule)
        observation = _SigmaPoints(_stage("observation_mean_fn", observation_mean_fn, terms), *rule)
        return _filter(terms, transition, observation, _stage_residual(residual_fn, terms))

    return arguments.evaluate(run, terms, matrices=2)


def angular_residual(emission: Array, predicted: Array) -> Array:
    """The difference of angles in radians, wrapped into [-π, π]. It serves as a `residual_fn`."""
    difference = emission - predicted
    return difference - 2 * math.pi * jnp.round(difference / (2 * math.pi))


def _setting(name: str, value: Any, low: float) -> Any:
    if isinstance(value, jax.core.Tracer):
        return jnp.where(value > low, value, jnp.nan)
    return require_between(name, value, low)


def _gather(given: dict[str, Any]) -> Terms:
    arrays = {name: given[name] for name in given if name.endswith(("_mean", "_covariance"))}
    return arguments.gather(arrays, given["emissions"], given["inputs"])


def _stage(name: str, function: Callable[..., Any], terms: Terms) -> Callback:
    state = spec(terms["initial_mean"])
    shape = state.shape if name.startswith("transition") else terms["emissions"].shape[1:]
    check = _shaped(shape + state.shape if "jacobian" in name else shape, state.dtype)
    return stage(name, function, state, row_spec(terms.get("inputs")), check=check)


def _stage_residual(function: Callable[..., Any] | None, terms: Terms) -> Callback | None:
    if function is None:
        return None
    row = row_spec(terms["emissions"])
    return stage("residual_fn", function, row, row, check=_shaped(row.shape, row.dtype))


def _shaped(shape: tuple[int, ...], dtype: Any) -> Callable[[str, Any], Array]:
    def check(name: str, returned: Any) -> Array:
        return arguments.with_shape(f"What {name} returns", jnp.asarray(returned, dtype), [shape])

    return check


Difference = Callable[[Array, Array], Array]


class _Tangent(NamedTuple):
    function: Callback
    jacobian: Callback

    def align(self, state: Spread) -> Spread:
        return state

    def push(
        self, mean: Array, state: Spread, noise: Factor, input_t: Array, subtract: Difference
    ) -> tuple[Array, Spread, Array]:
        """The mean and spread of function(state) + noise, and the size of the mean's terms."""
        value, jacobian = self.function(mean, input_t), self.jacobian(mean, input_t)
        size = jnp.abs(value) + (jnp.abs(jacobian) * jnp.abs(mean)[None]).sum(axis=1)
        return value, state.mapped(jacobian, noise), size


class _SigmaPoints(NamedTuple):
    function: Callback
    reach: Array
    central_weight: Array

    def align(self, state: Spread) -> Spread:
        """The state over the sources of its lower Cholesky factor."""
        errors = resolution(state.magnitudes) * state.magnitudes
        return state._replace(factor=triangularize(state.factor, errors, errors.shape[1])[0])

    def push(
        self, mean: Array, state: Spread, noise: Factor, input_t: Array, subtract: Difference
    ) -> tuple[Array, Spread, Array]:
        loadings, variances = state.factor
        is_random = variances.T != 0
        lengths = jnp.where(
            is_random, self.reach * jnp.sqrt(jnp.where(is_random, variances.T, 1)), 0
        )
        offsets = lengths * loadings
        points = mean[None] + jnp.concatenate([jnp.zeros_like(offsets[:1]), offsets, -offsets])
        values = jax.vmap(self.function, (0, None))(points, input_t)
        # Measuring from the central point spares a small alpha its huge weights of both signs.
        ahead, behind = jnp.split(jax.vmap(subtract, (0, None))(values[1:], values[0]), 2)
        bends = (ahead + behind) / (2 * self.reach)
        shift = bends.sum(axis=0) / self.reach
        weights = jnp.append(jnp.ones_like(variances[0]), self.central_weight)
        curvature = Factor(jnp.concatenate([bends, shift[None]]), weights[None])
        slopes = divide(ahead - behind, 2 * lengths, is_random)
        factor = Factor(slopes, variances).plus(curvature).plus(noise)
        size = lax.stop_gradient(jnp.abs(values).max(axis=0))
        return values[0] + shift, Spread(factor, factor.deviations()), size


@compiled()
def _filter(
    terms: Terms,
    transition: _Tangent | _SigmaPoints,
    observation: _Tangent | _SigmaPoints,
    residual_fn: Callback | None,
) -> GaussianFilterPosterior:
    mean, prior, *noises = arguments.prepare(terms)
    subtract = residual_fn or jnp.subtract
    varying = [noise if noise.loadings.ndim == 3 else None for noise in noises]
    varying[0] = jax.tree.map(from_time_zero, varying[0])

    def step(carry: tuple[Array, Factor], entry: tuple[Any, ...]) -> tuple[Any, tuple[Array, ...]]:
        (mean, factor), (time, emission, input_t, current) = carry, entry
        transition_noise, observation_noise = current[0] or noises[0], current[1] or noises[1]

        def predict() -> tuple[Array, Spread]:
            previous = Spread.of(factor)
            return transition.push(mean, previous, transition_noise, input_t, jnp.subtract)[:2]

        def start() -> tuple[Array, Spread]:
            spare = jax.eval_shape(predict)[1].factor.variances.size - len(mean)
            nothing = jnp.zeros((spare, len(mean)), mean.dtype), jnp.zeros((1, spare), mean.dtype)
            return mean, Spread.of(factor.plus(Factor(*nothing)))

        predicted, state = lax.cond(time == 0, start, predict)
        state = observation.align(state)
        expected, spread, size = observation.push(
            predicted, state, observation_noise, input_t, subtract
        )
        observed = ~jnp.isnan(emission)
        residual = jnp.where(
            observed, subtract(jnp.where(observed, emission, expected), expected), 0
        )
        update = condition(state, spread, observed)
        mean, increment = correct(update, predicted, residual, lambda: size)
        # A state that has turned NaN at a missing emission must not go unnoticed.
        increment = jnp.where(jnp.isfinite(mean).all(), increment, jnp.nan)
        moments = predicted, update.predicted_covariance, mean, update.filtered_covariance
        return (mean, update.filtered), (*moments, increment)

    emissions = terms["emissions"]
    entries = jnp.arange(len(emissions)), emissions, terms.get("inputs"), varying
    _, outputs = lax.scan(step, (mean, prior), entries)
    return GaussianFilterPosterior(outputs[-1].sum(), *outputs)
