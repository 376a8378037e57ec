"""The laws of independent scalars. Parameters are float64, and broadcast with the coordinates."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr, ndtr, ndtri

from sequince.frameworks.quantiles import Array, Law, is_fixed, log_gamma, logit_beta

TINY = 1e-300


def located(law: Law, loc: Array, scale: Array) -> Law:
    """The law of loc + scale × x. This is what takes the funnel out of a hierarchical model."""
    law = law.mapped(lambda x: loc + scale * x, lambda x: (x - loc) / scale).where(scale > 0)
    return law._replace(is_standard=is_fixed(loc, scale))


def exponentiated(law: Law, scale: Array = 1.0, power: Array = 1.0) -> Law:
    """The law of scale × exp(y) ** power, kept off zero and infinity."""
    return law.mapped(
        lambda y: scale * jnp.exp(jnp.clip(power * y, math.log(TINY), -math.log(TINY))),
        lambda x: jnp.log(x / scale) / power,
    ).where(scale > 0)


def reflected(law: Law) -> Law:
    """The law of -x."""
    negated = law.mapped(jnp.negative, jnp.negative)
    undo = negated.to_normal
    return negated._replace(
        from_normal=lambda z: negated.from_normal(-z), to_normal=undo and (lambda x: -undo(x))
    )


def normal(loc: Array, scale: Array) -> Law:
    return located(Law(lambda z: z, to_normal=lambda x: x), loc, scale)


def log_normal(loc: Array, scale: Array) -> Law:
    return exponentiated(normal(loc, scale))


def uniform(low: Array, high: Array) -> Law:
    # Rounding must not reach a bound, where a likelihood may be infinite.
    unit = Law(lambda z: jnp.clip(ndtr(z), TINY, 1 - 1e-16))
    return located(unit, low, high - low)._replace(is_flat=is_fixed(low, high))


def gamma(a: Array, scale: Array) -> Law:
    return exponentiated(log_gamma(a), scale)


def inverse_gamma(a: Array, scale: Array) -> Law:
    return exponentiated(reflected(log_gamma(a)), scale)


def weibull(power: Array, scale: Array) -> Law:
    return exponentiated(log_gamma(1.0), scale, 1 / power).where(power > 0)


def pareto(power: Array, scale: Array) -> Law:
    return exponentiated(gamma(1.0, 1 / power), scale)


def half_normal(scale: Array) -> Law:
    return exponentiated(log_gamma(0.5), math.sqrt(2) * scale, 0.5)


def half_student(df: Array, scale: Array) -> Law:
    return exponentiated(logit_beta(0.5, df / 2), df**0.5 * scale, 0.5)


def student(df: Array, loc: Array, scale: Array) -> Law:
    law = logit_beta(df / 2, df / 2).mapped(lambda y: jnp.sinh(y / 2), lambda t: 2 * jnp.arcsinh(t))
    return located(law, loc, df**0.5 * scale)


def beta(a: Array, b: Array) -> Law:
    return logit_beta(a, b).mapped(
        lambda y: jnp.clip(jax.nn.sigmoid(y), TINY, 1 - 1e-15), jax.scipy.special.logit
    )


def logistic(loc: Array, scale: Array) -> Law:
    return located(logit_beta(1.0, 1.0), loc, scale)


def gumbel(loc: Array, scale: Array) -> Law:
    return located(reflected(log_gamma(1.0)), loc, scale)


def laplace(loc: Array, scale: Array) -> Law:
    def from_normal(z: Array) -> Array:
        sign = jnp.where(z < 0, 1.0, -1.0)
        return sign * (log_ndtr(sign * z) + math.log(2))

    return located(Law(from_normal), loc, scale)


def normal_from_log_cdf(log_cdf: Array) -> Array:
    """The inverse of `log_ndtr`, also where the probability underflows."""
    rough = ndtri(jnp.exp(jnp.clip(log_cdf, -700, -1e-16)))
    # There the log is -z²/2 - log(-z √(2π)) - 1/z², which two substitutions solve to 1e-8.
    twice = -2 * jnp.minimum(log_cdf, -700)
    squared = twice - jnp.log(2 * math.pi * (twice - jnp.log(2 * math.pi * twice))) - 2 / twice
    return jnp.where(log_cdf < -700, -jnp.sqrt(squared), rough)


def truncated_normal(loc: Array, scale: Array, low: Array, high: Array) -> Law:
    def from_normal(z: Array) -> Array:
        # An infinite bound would make the gradient NaN.
        below, above = ((jnp.clip(bound, -1e50, 1e50) - loc) / scale for bound in (low, high))
        below, above = jnp.maximum(below, -1e6), jnp.minimum(above, 1e6)
        # The quantile comes from the nearer tail, which has the digits.
        under, over = ndtr(below), ndtr(-above)
        share = ndtr(z)
        is_lower = under * (1 - share) + (1 - over) * share < 0.5
        sign = jnp.where(is_lower, 1.0, -1.0)
        log_tail = jnp.logaddexp(
            log_ndtr(sign * below) + log_ndtr(-z), log_ndtr(sign * above) + log_ndtr(z)
        )
        return jnp.clip(loc + scale * sign * normal_from_log_cdf(log_tail), low, high)

    return Law(from_normal).where((scale > 0) & (low < high))


def categorical(probabilities: Array) -> Law:
    def from_normal(z: Array) -> Array:
        sums = jnp.cumsum(probabilities, axis=-1)
        return (ndtr(z)[..., None] > sums[..., :-1] / sums[..., -1:]).sum(axis=-1)

    return Law(from_normal, is_discrete=True).where((probabilities >= 0).all(axis=-1))


def bernoulli(probability: Array) -> Law:
    return categorical(jnp.stack([1 - probability, probability], axis=-1))


def integers(low: Array, high: Array) -> Law:
    """Both ends are included."""
    law = uniform(low, high + 1).mapped(lambda x: jnp.minimum(jnp.floor(x), high))
    return law._replace(is_discrete=True)


def only(law: Law, is_used: Array, shape: tuple[int, ...]) -> Law:
    """Elements that are not used stay at their medians, and need no coordinates."""
    is_used = np.broadcast_to(is_used, shape)
    places, weigh = np.nonzero(is_used.ravel())[0], law.log_weight

    def from_normal(z: Array) -> Array:
        return law.from_normal(jnp.zeros(is_used.size).at[places].set(z).reshape(shape))

    return Law(
        from_normal,
        weigh and (lambda x: jnp.where(is_used, weigh(x), 0)),
        (len(places),),
        law.is_discrete,
    )
