"""The Kalman filter, smoother, forecast and stream, for

x[t] = F x[t-1] + b + B u[t] + N(0, Q),    y[t] = H x[t] + c + D u[t] + N(0, R),

with x[0] ~ N(initial_mean, initial_covariance).
"""

from typing import Any

import jax.numpy as jnp

from sequince.errors import ArgumentError
from smcx.data import Array, ArrayLike
from smcx.gaussian import dispatch, tasks
from smcx.gaussian.arguments import Fields, Terms
from smcx.gaussian.posterior import (
    GaussianFilterPosterior,
    GaussianForecast,
    GaussianSmootherPosterior,
)
from smcx.gaussian.zero_variances import guarded
from smcx.streaming import Stream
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
    """Filter a linear Gaussian model exactly.

    The prior is the state at the first of T emissions. Transition terms are fixed or T - 1 long,
    and observation terms fixed or T long. `inputs[t]` reaches the emission at t and the transition
    into t. NaN marks a missing entry of `emissions`. Any covariance may be singular.

    `diffuse` is True, or a mask over the state, for states with no prior information. Their rows
    and columns of `initial_covariance` are ignored. `parallel` works on all times at once, which
    suits accelerators.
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
    key: Array = None,
    num_paths: int | None = None,
) -> GaussianSmootherPosterior:
    """Run `kalman_filter`, and also condition every state on all the emissions.

    With a `key`, it draws `num_paths` whole paths from that posterior too.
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
    """The next `num_steps` states and emissions after the last time of `posterior`.

    `inputs`, and every term that varies, have a row for each future time.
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
    """`kalman_filter`, waiting for its emissions and inputs.

    Terms that vary are given here, from time zero, for as far as the stream will run.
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
