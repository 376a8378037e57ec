"""The distribution that a stable linear model settles to."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from sequince.errors import ArgumentError
from smcx.data import Array, ArrayLike, as_array
from smcx.gaussian import arguments, failures
from smcx.gaussian.arguments import Terms
from smcx.gaussian.scan.factors import congruent, factorize, symmetric
from smcx.gaussian.scan.loops import product
from smcx.gaussian.scan.terms import poison
from smcx.tracing.precision import in_precision
from smcx.tracing.staging import compiled, is_plain_call


def stationary_start(
    transition_matrix: ArrayLike,
    transition_covariance: ArrayLike,
    *,
    transition_bias: ArrayLike = None,
    diffuse: ArrayLike = False,
) -> tuple[Array, Array]:
    """The distribution that x -> F x + b + N(0, Q) settles to, for use as a filter's prior.

    A model that is not stable is an error, or under a transformation, NaN.

    Args:
        transition_matrix: F, shape (d, d).
        transition_covariance: Q, shape (d, d).
        transition_bias: b, shape (d,).
        diffuse: A mask of the states to leave out, such as a trend beside a cycle. They get zeros.

    Returns:
        The mean, shape (d,), and the covariance, shape (d, d).

    Examples:
        >>> import smcx
        >>> mean, covariance = smcx.stationary_start(0.5, 0.75, transition_bias=1)
        >>> print(mean.round(6), covariance.round(6))
        [2.] [[1.]]
    """
    given = {"transition_matrix": transition_matrix, "transition_covariance": transition_covariance}
    given["transition_bias"] = transition_bias
    matrix = as_array("transition_matrix", transition_matrix)
    size = matrix.shape[-1] if matrix.ndim else 1
    # The emissions set a filter's precision, which here falls to the matrix.
    dtype = getattr(transition_matrix, "dtype", None)
    emissions = np.zeros(1, np.float32 if dtype == np.float32 else float)
    terms = arguments.gather(given | {"initial_mean": [0] * size}, emissions, None, "none")
    mask = arguments.as_mask(diffuse, size)
    is_kept = np.ones(size, bool) if mask is None else ~mask
    mean, covariance = in_precision(lambda: _settle(terms, is_kept), terms["emissions"])
    if is_plain_call() and np.isnan(np.asarray(covariance)).any():
        failures.require_valid(terms)
        matrix = np.asarray(terms["transition_matrix"])[is_kept]
        if matrix[:, ~is_kept].any():
            raise ArgumentError("A state that a diffuse state drives must be marked diffuse too.")
        radius = np.abs(np.linalg.eigvals(matrix[:, is_kept])).max()
        raise ArgumentError(
            f"transition_matrix has an eigenvalue of size {radius:.7g}, and a stationary start "
            "needs all below 1. Mark the states that wander in diffuse."
        )
    return mean, covariance


@compiled()
def _settle(terms: Terms, is_kept: Array) -> tuple[Array, Array]:
    """Sum the series by doubling, which needs no inverse and so does not depend on units."""
    matrix, noise = terms["transition_matrix"], terms["transition_covariance"]
    is_pair = is_kept[:, None] & is_kept[None]
    is_valid = factorize(noise)[1] & jnp.all((matrix == 0) | is_pair | ~is_kept[:, None])

    def double(held: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], None]:
        power, mean, covariance = held
        covariance = symmetric(covariance + congruent(covariance, power))
        return (product(power, power), mean + product(mean, power), covariance), None

    bias: Array = terms.get("transition_bias", terms["initial_mean"])
    bias = jnp.where(is_kept, bias, 0)
    start = jnp.where(is_pair, matrix.T, 0), bias, jnp.where(is_pair, noise, 0)
    # Enough doublings that a stable power vanishes, and too few for rounding to shrink a unit root.
    (power, mean, covariance), _ = lax.scan(double, start, length=jnp.finfo(bias.dtype).nmant)
    is_valid &= (power == 0).all() & jnp.isfinite(mean).all()
    return mean * poison(is_valid, mean), covariance * poison(is_valid, mean)
