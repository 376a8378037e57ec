"""The Kalman filter and smoother, for

x[t] = F x[t-1] + b + B u[t] + N(0, Q),    y[t] = H x[t] + c + D u[t] + N(0, R),

with x[0] ~ N(initial_mean, initial_covariance).
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sequince.errors import ArgumentError
from smcx.data import Array, ArrayLike, as_array
from smcx.gaussian import arguments, regressors
from smcx.gaussian.arguments import Terms, from_time_zero
from smcx.gaussian.posterior import GaussianFilterPosterior, GaussianSmootherPosterior
from smcx.gaussian.recursion import Matrices, Vectors, solve
from smcx.staging import is_plain_call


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
) -> GaussianFilterPosterior:
    """Filter a linear Gaussian model exactly.

    The prior is the state at the first of T emissions. Transition terms are fixed or T - 1 long,
    and observation terms fixed or T long. `inputs[t]` reaches the emission at t and the transition
    into t. NaN marks a missing entry of `emissions`. Any covariance may be singular.

    `diffuse` is True, or a mask over the state, for states with no prior information. Their rows
    and columns of `initial_covariance` are ignored.
    """
    return GaussianFilterPosterior(*_run(**locals(), smooth=False))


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
) -> GaussianSmootherPosterior:
    """Run `kalman_filter`, and also condition every state on all the emissions."""
    return GaussianSmootherPosterior(*_run(**locals(), smooth=True))


def _run(
    emissions: ArrayLike, inputs: ArrayLike, diffuse: ArrayLike, smooth: bool, **model: ArrayLike
) -> Any:
    if inputs is not None and all(
        model[f"{stage}_input_matrix"] is None for stage in ("transition", "observation")
    ):
        raise ArgumentError(
            "inputs would have no effect. Pass transition_input_matrix or observation_input_matrix."
        )
    terms = arguments.gather(model, emissions, inputs)
    if inputs is not None and "observation_input_matrix" not in terms:
        # Nothing reads the first row, which a lagged series leaves empty.
        rows = terms["inputs"]
        terms["inputs"] = _namespace(rows).where(np.arange(len(rows))[:, None] == 0, 0, rows)
    mask = None if diffuse is False or diffuse is None else _as_mask(diffuse, terms)
    if mask is not None:
        covariance = terms["initial_covariance"]
        is_ignored = mask[:, None] | mask[None]
        terms["initial_covariance"] = _namespace(mask, covariance).where(is_ignored, 0, covariance)
    run = partial(_solve, terms, mask, smooth=smooth)
    posterior = arguments.evaluate(run, terms, matrices=6 if smooth else 2)
    has_diffuse_regressors = mask is not None and terms["observation_matrix"].ndim == 3
    if (
        smooth
        and has_diffuse_regressors
        and is_plain_call()
        and terms["transition_covariance"].any()
    ):
        regressors.warn_of_lost_digits(posterior.filtered_covariances)
    return posterior


def _namespace(*arrays: Array) -> Any:
    """NumPy where possible, because JAX would narrow float64 here."""
    return jnp if any(isinstance(array, jax.core.Tracer) for array in arrays) else np


def _as_mask(diffuse: ArrayLike, terms: Terms) -> Array:
    mask, shape = as_array("diffuse", diffuse), terms["initial_mean"].shape
    # Whole numbers are refused because [0, 1] could as well be a list of indices.
    if mask.dtype != bool or mask.shape not in ((), shape):
        raise ArgumentError(
            f"diffuse must be True, False or a Boolean mask of shape {shape}; "
            f"got {mask.dtype} of shape {mask.shape}."
        )
    return mask | np.zeros(shape, bool) if mask.ndim == 0 else mask


@partial(jax.jit, static_argnames="smooth")
def _solve(terms: Terms, diffuse: Array, *, smooth: bool) -> Any:
    mean, prior, transition_noise, observation_noise = arguments.prepare(terms)
    if diffuse is not None:
        log_units = regressors.log_units(terms["observation_matrix"], diffuse)
        orders = [prior.variances, jnp.where(diffuse, jnp.exp(2 * log_units), 0)[None]]
        prior = prior._replace(variances=jnp.concatenate(orders))
    transition = terms["transition_matrix"]
    if transition.ndim == 3:
        transition = from_time_zero(transition)
    if transition_noise.loadings.ndim == 3:
        transition_noise = jax.tree.map(from_time_zero, transition_noise)
    matrices = Matrices(
        transition, transition_noise, terms["observation_matrix"], observation_noise
    )

    emissions, inputs = terms["emissions"], terms.get("inputs")
    observed = ~jnp.isnan(emissions)
    drift = _offsets(terms, "transition", None if inputs is None else inputs[1:])
    offsets = _offsets(terms, "observation", inputs)
    vectors = Vectors(
        emissions=jnp.where(observed, emissions, 0),
        drift=None
        if drift is None
        else from_time_zero(jnp.broadcast_to(drift, (len(emissions) - 1, len(mean)))),
        offsets=None if offsets is None else jnp.broadcast_to(offsets, emissions.shape),
    )
    *moments, increments = solve(prior, matrices, observed, mean, vectors, smooth=smooth)
    if diffuse is not None:
        # The likelihood is that of a flat prior in the caller's units.
        is_seen = observed.any(axis=1)
        increments = increments.at[is_seen.argmax()].add(
            jnp.where(is_seen.any(), log_units.sum(), 0)
        )
    if smooth and diffuse is not None and matrices.observation.ndim == 3:
        moments[4:] = regressors.with_constants_held(
            moments[4],
            moments[5],
            terms["transition_matrix"],
            terms["transition_covariance"],
            vectors.drift,
        )
    # A bad model has a mean of NaN, which reaches no increment whose emission is missing.
    increments = jnp.where(jnp.isnan(mean[0]), jnp.nan, increments)
    kind: Any = GaussianSmootherPosterior if smooth else GaussianFilterPosterior
    return kind(increments.sum(), *moments[:4], increments, *moments[4:])


def _offsets(terms: Terms, stage: str, inputs: Array) -> Array:
    """The bias plus the effect of the inputs, or None if the model has neither."""
    bias, matrix = terms.get(f"{stage}_bias"), terms.get(f"{stage}_input_matrix")
    if matrix is None:
        return bias
    effect = jnp.sum((matrix if matrix.ndim == 3 else matrix[None]) * inputs[:, None], axis=2)
    return effect if bias is None else effect + jnp.atleast_2d(bias)
