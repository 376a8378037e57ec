"""The extended and unscented Kalman filters, with their smoothers, forecasts and streams, for

x[t] = f(x[t-1], u[t]) + N(0, Q),    y[t] = h(x[t], u[t]) + N(0, R).
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from smcx.data import Array, ArrayLike
from smcx.gaussian import tasks
from smcx.gaussian.linearization import solve
from smcx.gaussian.posterior import (
    GaussianFilterPosterior,
    GaussianForecast,
    GaussianSmootherPosterior,
)
from smcx.streaming import Stream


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
    return tasks.filtered(solve, locals())


def extended_kalman_smoother(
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
    key: Array = None,
    num_paths: int | None = None,
) -> GaussianSmootherPosterior:
    """Run `extended_kalman_filter`, and smooth as `kalman_smoother` does, on its linearisation."""
    return tasks.smoothed(solve, locals())


def extended_kalman_forecast(
    posterior: GaussianFilterPosterior | GaussianSmootherPosterior,
    transition_mean_fn: Callable[..., Any],
    transition_jacobian_fn: Callable[..., Any],
    transition_covariance: ArrayLike,
    observation_mean_fn: Callable[..., Any],
    observation_jacobian_fn: Callable[..., Any],
    observation_covariance: ArrayLike,
    num_steps: int,
    *,
    inputs: ArrayLike = None,
    residual_fn: Callable[[Array, Array], Array] | None = None,
) -> GaussianForecast:
    """`kalman_forecast`, by the approximation of `extended_kalman_filter`."""
    return tasks.forecast(solve, locals())


def extended_kalman_stream(
    initial_mean: ArrayLike,
    initial_covariance: ArrayLike,
    transition_mean_fn: Callable[..., Any],
    transition_jacobian_fn: Callable[..., Any],
    transition_covariance: ArrayLike,
    observation_mean_fn: Callable[..., Any],
    observation_jacobian_fn: Callable[..., Any],
    observation_covariance: ArrayLike,
    *,
    residual_fn: Callable[[Array, Array], Array] | None = None,
) -> Stream:
    """`extended_kalman_filter`, waiting for its emissions and inputs. See `kalman_stream`."""
    return tasks.stream("extended Kalman filter", solve, locals())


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
    return tasks.filtered(solve, locals())


def unscented_kalman_smoother(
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
    key: Array = None,
    num_paths: int | None = None,
) -> GaussianSmootherPosterior:
    """Run `unscented_kalman_filter`, and smooth as `kalman_smoother` does, on its linearisation."""
    return tasks.smoothed(solve, locals())


def unscented_kalman_forecast(
    posterior: GaussianFilterPosterior | GaussianSmootherPosterior,
    transition_mean_fn: Callable[..., Any],
    transition_covariance: ArrayLike,
    observation_mean_fn: Callable[..., Any],
    observation_covariance: ArrayLike,
    num_steps: int,
    *,
    alpha: float = 1.0,
    beta: float = 2.0,
    kappa: float = 0.0,
    inputs: ArrayLike = None,
    residual_fn: Callable[[Array, Array], Array] | None = None,
) -> GaussianForecast:
    """`kalman_forecast`, by the approximation of `unscented_kalman_filter`."""
    return tasks.forecast(solve, locals())


def unscented_kalman_stream(
    initial_mean: ArrayLike,
    initial_covariance: ArrayLike,
    transition_mean_fn: Callable[..., Any],
    transition_covariance: ArrayLike,
    observation_mean_fn: Callable[..., Any],
    observation_covariance: ArrayLike,
    *,
    alpha: float = 1.0,
    beta: float = 2.0,
    kappa: float = 0.0,
    residual_fn: Callable[[Array, Array], Array] | None = None,
) -> Stream:
    """`unscented_kalman_filter`, waiting for its emissions and inputs. See `kalman_stream`."""
    return tasks.stream("unscented Kalman filter", solve, locals())


def angular_residual(emission: Array, predicted: Array) -> Array:
    """The difference of angles in radians, wrapped into [-π, π]. It serves as a `residual_fn`."""
    difference = emission - predicted
    return difference - 2 * math.pi * jnp.round(difference / (2 * math.pi))
