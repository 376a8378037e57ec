"""The Kalman filter, smoother, forecast and stream."""

import sys
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from sequince.errors import ArgumentError
from smcx.data import Array, ArrayLike
from smcx.gaussian import failures, on_host, tasks
from smcx.gaussian.arguments import Fields, Terms, namespace, with_inputs_folded
from smcx.gaussian.posterior import (
    GaussianFilterPosterior,
    GaussianForecast,
    GaussianSmootherPosterior,
)
from smcx.gaussian.streams import LinearStream, require_used_inputs
from smcx.streaming import Stream
from smcx.tracing.calls import is_jax_array, is_plain_call

if TYPE_CHECKING:
    from smcx.tracing.keys import Seed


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
    gate: float | None = None,
    parallel: bool = False,
) -> GaussianFilterPosterior:
    """Filter a linear Gaussian model exactly (Kalman, 1960).

    The model is x[t] = F x[t-1] + b + B u[t] + N(0, Q) and y[t] = H x[t] + c + D u[t] + N(0, R),
    with d states, m emissions and T times. To vary, a transition term gets a first axis of length T
    - 1, and an observation term one of length T. A term may also be a function of that time's
    input. Axes of length one may be left out, and any covariance may be singular.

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
        gate: The probability of keeping a sound emission, such as 0.999. One that is further from
            its prediction is taken as missing, and marked in the result's `rejected`.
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
    gate: float | None = None,
    parallel: bool = False,
    key: "Seed | None" = None,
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
    gate: float | None = None,
) -> Stream:
    """Make a `kalman_filter` that is fed its emissions and inputs as they arrive.

    It takes the filter's other arguments. Terms that vary are given here from time zero, or as
    functions of the input, or to `update` one step at a time.

    Returns:
        A stream, whose `update` and `extend` return the filter's result for the new times.

    Examples:
        >>> import smcx
        >>> stream = smcx.kalman_stream(0, 1, 1, 1, 1, 1)
        >>> stream.update(1.0).filtered_means
        array([[0.5]])
    """
    return LinearStream("Kalman filter", locals())


def _run(given: dict[str, Any], terms: Terms, task: tasks.Task, unchecked: str) -> Fields:
    require_used_inputs(given, terms)
    if task.parallel and task.mask is not None:
        raise ArgumentError(
            "parallel=True needs a proper prior. Drop it, or give the diffuse states a variance."
        )
    folded, extras = with_inputs_folded(terms, not task.is_forecast), {}
    if task.limits is not None:
        marks, emissions = _outliers(folded, task), terms["emissions"]
        extras["rejected"], xp = marks > 0, namespace(marks, emissions)
        # An infinite emission makes every result NaN.
        emissions = xp.where(xp.isnan(marks[:, None]), np.inf, emissions)
        folded["emissions"] = xp.where(marks[:, None] > 0, np.nan, emissions)
    needs_scan = task.parallel or task.num_paths > 0
    if is_plain_call() and not needs_scan:
        fields = on_host.solve(folded, task, unchecked)
        # A valid model may need the digits that the scan's factors keep.
        if needs_scan := np.isnan(fields["marginal_loglik"]):
            failures.require_valid(terms)
    if needs_scan or not is_plain_call():
        fields = _with_jax(folded, task, unchecked, needs_scan or task.is_forecast)
    elif (
        is_jax_array(given.get("emissions"))
        and given["emissions"].dtype == terms["emissions"].dtype
    ):
        fields = sys.modules["jax"].device_put(fields)
    return fields | extras | (_emission_moments(folded, fields) if task.is_forecast else {})


def _outliers(terms: Terms, task: tasks.Task) -> Array:
    if is_plain_call():
        return on_host.outliers(terms, task.mask, task.limits)
    from smcx.gaussian import callbacks

    return callbacks.outliers(terms, task.mask, task.limits)


def _with_jax(terms: Terms, task: tasks.Task, unchecked: str, needs_scan: bool) -> Fields:
    from smcx.gaussian import callbacks
    from smcx.gaussian.scan import linear
    from smcx.tracing import precision

    solve = linear.solve if needs_scan or not callbacks.can_call() else callbacks.solve
    with precision.is_checked(not unchecked):
        run = partial(solve, terms, replace(task, limits=None))
        return precision.in_precision(run, terms["emissions"])


def _emission_moments(terms: Terms, fields: Fields) -> Fields:
    """From the predicted states, among which a diffuse one's variance may be infinite."""
    means, states = fields["predicted_means"], fields["predicted_covariances"]
    xp, count = namespace(means), terms["emissions"].shape[1]
    means, states = xp.asarray(means), xp.asarray(states)
    design = xp.broadcast_to(terms["observation_matrix"], (len(means), count, means.shape[1]))
    is_infinite = xp.isinf(states)
    is_free = ((design != 0) & is_infinite.diagonal(0, 1, 2)[:, None]).any(axis=2)
    exactly = {} if xp is np else {"precision": "highest"}
    spread = xp.matmul(
        xp.matmul(design, xp.where(is_infinite, 0, states), **exactly), design.mT, **exactly
    )
    spread = (spread + spread.mT) / 2 + xp.broadcast_to(
        terms["observation_covariance"], spread.shape
    )
    means = (design * means[:, None]).sum(axis=2)
    return {
        "observation_means": means
        + xp.broadcast_to(terms.get("observation_bias", xp.zeros_like(means)), means.shape),
        "observation_covariances": xp.where(
            is_free[..., None] & np.eye(count, dtype=bool)[None], np.inf, spread
        ),
    }
