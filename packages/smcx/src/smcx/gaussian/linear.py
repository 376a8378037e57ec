"""The Kalman filter, smoother, forecast and stream."""

from typing import Any

import jax.numpy as jnp

from sequince.errors import ArgumentError
from smcx.data import ArrayLike
from smcx.gaussian import dispatch, tasks
from smcx.gaussian.arguments import Fields, Terms
from smcx.gaussian.posterior import (
    GaussianFilterPosterior,
    GaussianForecast,
    GaussianSmootherPosterior,
)
from smcx.gaussian.zero_variances import guarded
from smcx.streaming import Stream
from smcx.tracing.keys import Seed
from smcx.tracing.staging import compiled


def kalman_filter(
    initial_mean: ArrayLike,
    initial_covariance: ArrayLike,
    transition_matrix: ArrayLike,
    transition_covariance: ArrayLike,
    observation_matrix: ArrayLike,
    observation_covariance: ArrayLike,
    emissions: ArrayLike,
    *,
    transition_bias: ArrayLike = None,
    observation_bias: ArrayLike = None,
    transition_input_matrix: ArrayLike = None,
    observation_input_matrix: ArrayLike = None,
    inputs: ArrayLike = None,
    diffuse: ArrayLike = False,
    parallel: bool = False,
) -> GaussianFilterPosterior:
    """Filter a linear Gaussian model exactly (Kalman, 1960).

    The model is x[t] = F x[t-1] + b + B u[t] + N(0, Q) and y[t] = H x[t] + c + D u[t] + N(0, R),
    with d states, m emissions and T times. To vary, a transition term gets a first axis of length T
    - 1, and an observation term one of length T. Axes of length one may be left out, and any
    covariance may be singular.

    Args:
        initial_mean: Of the state at the first emission, shape (d,).
        initial_covariance: Shape (d, d).
        transition_matrix: F, shape (d, d).
        transition_covariance: Q, shape (d, d).
        observation_matrix: H, shape (m, d).
        observation_covariance: R, shape (m, m).
        emissions: y, shape (T, m). NaN marks a missing entry. Dated rows are put on their calendar.
        transition_bias: b, shape (d,).
        observation_bias: c, shape (m,).
        transition_input_matrix: B, shape (d, k).
        observation_input_matrix: D, shape (m, k).
        inputs: u, shape (T, k). Row t reaches the emission at t and the transition into t.
        diffuse: True, or a mask of shape (d,), for states with no prior information. Their rows and
            columns of `initial_covariance` are ignored.
        parallel: Whether to work on all times at once, which suits accelerators.

    Returns:
        The log likelihood, and the predicted and filtered moments at each time.

    Examples:
        >>> import smcx
        >>> filtered = smcx.kalman_filter(0, 1, 1, 1, 1, 1, [1.0, None, 3.0])
        >>> filtered.filtered_means[:, 0].round(2)
        array([0.5 , 0.5 , 2.29])
    """
    return tasks.filtered(_run, locals())


def kalman_smoother(
    initial_mean: ArrayLike,
    initial_covariance: ArrayLike,
    transition_matrix: ArrayLike,
    transition_covariance: ArrayLike,
    observation_matrix: ArrayLike,
    observation_covariance: ArrayLike,
    emissions: ArrayLike,
    *,
    transition_bias: ArrayLike = None,
    observation_bias: ArrayLike = None,
    transition_input_matrix: ArrayLike = None,
    observation_input_matrix: ArrayLike = None,
    inputs: ArrayLike = None,
    diffuse: ArrayLike = False,
    parallel: bool = False,
    key: Seed | None = None,
    num_paths: int | None = None,
) -> GaussianSmootherPosterior:
    """Run `kalman_filter`, and also condition every state on all the emissions.

    It takes the arguments of `kalman_filter`, and two more.

    Args:
        key: For drawing whole paths from the posterior. A JAX key, an integer or a NumPy generator.
        num_paths: How many to draw, by default one.

    Returns:
        The filter's fields, the smoothed moments, and any `paths` of shape (T, num_paths, d).

    Examples:
        >>> import smcx
        >>> smoothed = smcx.kalman_smoother(0, 1, 1, 1, 1, 1, [1.0, 2.0])
        >>> smoothed.smoothed_means[:, 0].round(2)
        array([0.8, 1.4])
    """
    return tasks.smoothed(_run, locals())


def kalman_forecast(
    posterior: GaussianFilterPosterior | GaussianSmootherPosterior,
    transition_matrix: ArrayLike,
    transition_covariance: ArrayLike,
    observation_matrix: ArrayLike,
    observation_covariance: ArrayLike,
    num_steps: int,
    *,
    transition_bias: ArrayLike = None,
    observation_bias: ArrayLike = None,
    transition_input_matrix: ArrayLike = None,
    observation_input_matrix: ArrayLike = None,
    inputs: ArrayLike = None,
) -> GaussianForecast:
    """Forecast the states and emissions of a linear Gaussian model.

    The model's terms are those of `kalman_filter`. One that varies has a row for each future time.

    Args:
        posterior: The result of a Gaussian filter or smoother, whose last time is the start.
        num_steps: The horizon h.
        inputs: Shape (h, k).

    Returns:
        The moments of the next h states and emissions, which also give intervals.

    Examples:
        >>> import smcx
        >>> filtered = smcx.kalman_filter(0, 1, 1, 1, 1, 1, [1.0])
        >>> smcx.kalman_forecast(filtered, 0.5, 1, 1, 1, 1).state_means
        array([[0.25]])
    """
    return tasks.forecast(_run, locals())


def kalman_stream(
    initial_mean: ArrayLike,
    initial_covariance: ArrayLike,
    transition_matrix: ArrayLike,
    transition_covariance: ArrayLike,
    observation_matrix: ArrayLike,
    observation_covariance: ArrayLike,
    *,
    transition_bias: ArrayLike = None,
    observation_bias: ArrayLike = None,
    transition_input_matrix: ArrayLike = None,
    observation_input_matrix: ArrayLike = None,
    diffuse: ArrayLike = False,
) -> Stream:
    """Make a `kalman_filter` that is fed its emissions and inputs as they arrive.

    It takes the filter's other arguments. Terms that vary are given here, from time zero, for as
    far as the stream will run.

    Returns:
        A stream, whose `update` and `extend` return the filter's result for the new times.

    Examples:
        >>> import smcx
        >>> stream = smcx.kalman_stream(0, 1, 1, 1, 1, 1)
        >>> stream.update(1.0).filtered_means
        array([[0.5]])
    """
    return tasks.stream("Kalman filter", _run, locals())


def _run(given: dict[str, Any], terms: Terms, task: tasks.Task) -> Fields:
    if "inputs" in terms and not any(name.endswith("input_matrix") for name in terms):
        raise ArgumentError(
            "inputs would have no effect. Pass transition_input_matrix or observation_input_matrix."
        )
    parallel = bool(given.get("parallel"))
    if parallel and task.directions is not None:
        raise ArgumentError(
            "parallel=True needs a proper prior. Drop it, or give the diffuse states a variance."
        )
    return _solve(terms, task, parallel=parallel)


@compiled("parallel")
def _solve(terms: Terms, task: tasks.Task, *, parallel: bool) -> Fields:
    carry, model = task.begin(terms)
    if parallel:
        fields = dispatch.solve_in_parallel(carry, model, task.wanted)
    else:
        fields = dispatch.solve(carry, model, task.count, task.wanted)
    # A bad model has a mean of NaN, which reaches no increment whose emission is missing.
    is_bad = jnp.isnan(carry.mean[0])
    fields["log_evidence_increments"] = jnp.where(
        is_bad, jnp.nan, fields["log_evidence_increments"]
    )
    fields = task.finish(fields)
    return guarded(fields, terms, is_drawn=True) if task.num_paths else fields
