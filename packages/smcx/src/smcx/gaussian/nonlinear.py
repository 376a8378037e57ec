"""The extended and unscented Kalman filters, with their smoothers, forecasts and streams."""

import math
from collections.abc import Callable

import jax.numpy as jnp

from smcx.data import Array, ArrayLike
from smcx.gaussian import tasks
from smcx.gaussian.posterior import (
    GaussianFilterPosterior,
    GaussianForecast,
    GaussianSmootherPosterior,
)
from smcx.gaussian.scan.linearization import solve
from smcx.gaussian.streams import NonlinearStream
from smcx.streaming import Stream
from smcx.tracing.keys import Seed

Difference = Callable[[Array, Array], Array]


def extended_kalman_filter(
    initial_mean: ArrayLike,
    initial_covariance: ArrayLike,
    transition_mean_fn: Callable[..., ArrayLike],
    transition_jacobian_fn: Callable[..., ArrayLike] | None,
    transition_covariance: ArrayLike,
    observation_mean_fn: Callable[..., ArrayLike],
    observation_jacobian_fn: Callable[..., ArrayLike] | None,
    observation_covariance: ArrayLike,
    emissions: ArrayLike,
    *,
    inputs: ArrayLike = None,
    residual_fn: Difference | None = None,
    state_residual_fn: Difference | None = None,
    gate: float | None = None,
) -> GaussianFilterPosterior:
    """Filter a nonlinear Gaussian model by linearising it at the current mean.

    The model is x[t] = f(x[t-1]) + N(0, Q) and y[t] = h(x[t]) + N(0, R), with d states, m emissions
    and T times. With `inputs`, the four functions take `(state, input_t)`.

    Args:
        initial_mean: Of the state at the first emission, shape (d,).
        initial_covariance: Shape (d, d).
        transition_mean_fn: f, from shape (d,) to (d,).
        transition_jacobian_fn: Its Jacobian, shape (d, d), with a row for each output. If it is
            None, JAX finds it.
        transition_covariance: Q, shape (d, d) or (T - 1, d, d), or a function of the input.
        observation_mean_fn: h, from shape (d,) to (m,).
        observation_jacobian_fn: Its Jacobian, shape (m, d), or None.
        observation_covariance: R, shape (m, m) or (T, m, m), or a function of the input.
        emissions: Shape (T, m), with gaps and dates as for `kalman_filter`.
        inputs: Shape (T, ...).
        residual_fn: Replaces the difference `emission - predicted`; see `angular_residual`.
        state_residual_fn: The same for two states. Sigma points need it if f wraps an angle.
        gate: As for `kalman_filter`.

    Returns:
        The approximate log likelihood, and the predicted and filtered moments at each time.

    Examples:
        >>> import jax.numpy as jnp, smcx
        >>> model = jnp.sin, None, 1, lambda x: x, None, 1
        >>> smcx.extended_kalman_filter(0, 1, *model, [1.0]).filtered_means.round(2)
        array([[0.5]])
    """
    return tasks.filtered(solve, locals())


def extended_kalman_smoother(
    initial_mean: ArrayLike,
    initial_covariance: ArrayLike,
    transition_mean_fn: Callable[..., ArrayLike],
    transition_jacobian_fn: Callable[..., ArrayLike] | None,
    transition_covariance: ArrayLike,
    observation_mean_fn: Callable[..., ArrayLike],
    observation_jacobian_fn: Callable[..., ArrayLike] | None,
    observation_covariance: ArrayLike,
    emissions: ArrayLike,
    *,
    inputs: ArrayLike = None,
    residual_fn: Difference | None = None,
    state_residual_fn: Difference | None = None,
    gate: float | None = None,
    key: Seed | None = None,
    num_paths: int | None = None,
) -> GaussianSmootherPosterior:
    """Run `extended_kalman_filter`, and smooth backwards over its linearisation.

    It takes the arguments of that filter, and two more.

    Args:
        key: For drawing whole paths from the posterior. A JAX key, an integer or a NumPy generator.
        num_paths: How many to draw, by default one.

    Returns:
        The filter's fields, the smoothed moments, and any `paths` of shape (T, num_paths, d).

    Examples:
        >>> import jax.numpy as jnp, smcx
        >>> model = jnp.sin, None, 1, lambda x: x, None, 1
        >>> smcx.extended_kalman_smoother(0, 1, *model, [1.0, 2.0]).smoothed_means.shape
        (2, 1)
    """
    return tasks.smoothed(solve, locals())


def extended_kalman_forecast(
    posterior: GaussianFilterPosterior | GaussianSmootherPosterior,
    transition_mean_fn: Callable[..., ArrayLike],
    transition_jacobian_fn: Callable[..., ArrayLike] | None,
    transition_covariance: ArrayLike,
    observation_mean_fn: Callable[..., ArrayLike],
    observation_jacobian_fn: Callable[..., ArrayLike] | None,
    observation_covariance: ArrayLike,
    num_steps: int,
    *,
    inputs: ArrayLike = None,
    residual_fn: Difference | None = None,
    state_residual_fn: Difference | None = None,
) -> GaussianForecast:
    """Forecast by the Gaussian approximation of `extended_kalman_filter`.

    The model is given as to that filter. A covariance that varies has a row for each future time.

    Args:
        posterior: The result of a Gaussian filter or smoother, whose last time is the start.
        num_steps: The horizon h.
        inputs: Shape (h, k).

    Returns:
        The moments of the next h states and emissions, which also give intervals.

    Examples:
        >>> import jax.numpy as jnp, smcx
        >>> model = jnp.sin, None, 1, lambda x: x, None, 1
        >>> filtered = smcx.extended_kalman_filter(0, 1, *model, [1.0])
        >>> smcx.extended_kalman_forecast(filtered, *model, 3).observation_means.shape
        (3, 1)
    """
    return tasks.forecast(solve, locals())


def extended_kalman_stream(
    initial_mean: ArrayLike,
    initial_covariance: ArrayLike,
    transition_mean_fn: Callable[..., ArrayLike],
    transition_jacobian_fn: Callable[..., ArrayLike] | None,
    transition_covariance: ArrayLike,
    observation_mean_fn: Callable[..., ArrayLike],
    observation_jacobian_fn: Callable[..., ArrayLike] | None,
    observation_covariance: ArrayLike,
    *,
    residual_fn: Difference | None = None,
    state_residual_fn: Difference | None = None,
    gate: float | None = None,
) -> Stream:
    """Make an `extended_kalman_filter` that is fed its data as they arrive.

    It takes the arguments of that filter, without `emissions` and `inputs`.

    Returns:
        A stream, whose `update` and `extend` return the filter's result for the new times.

    Examples:
        >>> import jax.numpy as jnp, smcx
        >>> model = jnp.sin, None, 1, lambda x: x, None, 1
        >>> smcx.extended_kalman_stream(0, 1, *model).update(1.0).filtered_means.round(2)
        array([[0.5]])
    """
    return NonlinearStream("extended Kalman filter", locals())


def unscented_kalman_filter(
    initial_mean: ArrayLike,
    initial_covariance: ArrayLike,
    transition_mean_fn: Callable[..., ArrayLike],
    transition_covariance: ArrayLike,
    observation_mean_fn: Callable[..., ArrayLike],
    observation_covariance: ArrayLike,
    emissions: ArrayLike,
    *,
    alpha: float = 1.0,
    beta: float = 2.0,
    kappa: float = 0.0,
    inputs: ArrayLike = None,
    residual_fn: Difference | None = None,
    state_residual_fn: Difference | None = None,
    gate: float | None = None,
) -> GaussianFilterPosterior:
    """Filter a nonlinear Gaussian model by sigma points (Wan and van der Merwe, 2000).

    It takes the arguments of `extended_kalman_filter` without the Jacobians, and three more. The 2d
    + 1 points lie along the columns of the lower Cholesky factor, at alpha √(d + kappa) times their
    length, and are drawn again after each prediction.

    Args:
        alpha: The spread of the points, above zero. A tiny one magnifies rounding, and is refused
            where that would show.
        beta: Extra weight for the central point in covariances; 2 suits a Gaussian.
        kappa: A second setting of the spread, above -d.

    Returns:
        The approximate log likelihood, and the predicted and filtered moments at each time.

    Examples:
        >>> import jax.numpy as jnp, smcx
        >>> model = jnp.sin, 1, lambda x: x, 1
        >>> smcx.unscented_kalman_filter(0, 1, *model, [1.0]).filtered_means.round(2)
        array([[0.5]])
    """
    return tasks.filtered(solve, locals())


def unscented_kalman_smoother(
    initial_mean: ArrayLike,
    initial_covariance: ArrayLike,
    transition_mean_fn: Callable[..., ArrayLike],
    transition_covariance: ArrayLike,
    observation_mean_fn: Callable[..., ArrayLike],
    observation_covariance: ArrayLike,
    emissions: ArrayLike,
    *,
    alpha: float = 1.0,
    beta: float = 2.0,
    kappa: float = 0.0,
    inputs: ArrayLike = None,
    residual_fn: Difference | None = None,
    state_residual_fn: Difference | None = None,
    gate: float | None = None,
    key: Seed | None = None,
    num_paths: int | None = None,
) -> GaussianSmootherPosterior:
    """Run `unscented_kalman_filter`, and smooth backwards over its linearisation.

    It takes the arguments of that filter, and two more.

    Args:
        key: For drawing whole paths from the posterior. A JAX key, an integer or a NumPy generator.
        num_paths: How many to draw, by default one.

    Returns:
        The filter's fields, the smoothed moments, and any `paths` of shape (T, num_paths, d).

    Examples:
        >>> import jax.numpy as jnp, smcx
        >>> model = jnp.sin, 1, lambda x: x, 1
        >>> smcx.unscented_kalman_smoother(0, 1, *model, [1.0, 2.0]).smoothed_means.shape
        (2, 1)
    """
    return tasks.smoothed(solve, locals())


def unscented_kalman_forecast(
    posterior: GaussianFilterPosterior | GaussianSmootherPosterior,
    transition_mean_fn: Callable[..., ArrayLike],
    transition_covariance: ArrayLike,
    observation_mean_fn: Callable[..., ArrayLike],
    observation_covariance: ArrayLike,
    num_steps: int,
    *,
    alpha: float = 1.0,
    beta: float = 2.0,
    kappa: float = 0.0,
    inputs: ArrayLike = None,
    residual_fn: Difference | None = None,
    state_residual_fn: Difference | None = None,
) -> GaussianForecast:
    """Forecast by the Gaussian approximation of `unscented_kalman_filter`.

    The model is given as to that filter. A covariance that varies has a row for each future time.

    Args:
        posterior: The result of a Gaussian filter or smoother, whose last time is the start.
        num_steps: The horizon h.
        inputs: Shape (h, k).

    Returns:
        The moments of the next h states and emissions, which also give intervals.

    Examples:
        >>> import jax.numpy as jnp, smcx
        >>> model = jnp.sin, 1, lambda x: x, 1
        >>> filtered = smcx.unscented_kalman_filter(0, 1, *model, [1.0])
        >>> smcx.unscented_kalman_forecast(filtered, *model, 3).observation_means.shape
        (3, 1)
    """
    return tasks.forecast(solve, locals())


def unscented_kalman_stream(
    initial_mean: ArrayLike,
    initial_covariance: ArrayLike,
    transition_mean_fn: Callable[..., ArrayLike],
    transition_covariance: ArrayLike,
    observation_mean_fn: Callable[..., ArrayLike],
    observation_covariance: ArrayLike,
    *,
    alpha: float = 1.0,
    beta: float = 2.0,
    kappa: float = 0.0,
    residual_fn: Difference | None = None,
    state_residual_fn: Difference | None = None,
    gate: float | None = None,
) -> Stream:
    """Make an `unscented_kalman_filter` that is fed its data as they arrive.

    It takes the arguments of that filter, without `emissions` and `inputs`.

    Returns:
        A stream, whose `update` and `extend` return the filter's result for the new times.

    Examples:
        >>> import jax.numpy as jnp, smcx
        >>> model = jnp.sin, 1, lambda x: x, 1
        >>> smcx.unscented_kalman_stream(0, 1, *model).update(1.0).filtered_means.round(2)
        array([[0.5]])
    """
    return NonlinearStream("unscented Kalman filter", locals())


def angular_residual(emission: Array, predicted: Array) -> Array:
    """The difference of two angles, to serve as a `residual_fn`.

    Args:
        emission: Angles in radians.
        predicted: Angles of the same shape.

    Returns:
        Their difference, wrapped into [-π, π].

    Examples:
        >>> import smcx
        >>> print(f"{smcx.angular_residual(3.1, -3.1):.3f}")
        -0.083
    """
    difference = emission - predicted
    return difference - 2 * math.pi * jnp.round(difference / (2 * math.pi))
