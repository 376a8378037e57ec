"""Models of any number of parameters, with unknown scales and exact evidences, written in JAX."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

LOG_SCALES = np.linspace(-6, 6, 6001)
"""A scale's logarithm has a standard normal prior."""


class Model(NamedTuple):
    log_likelihood: Any
    """Of one point."""
    prior_scales: np.ndarray
    """The priors are normal, with mean zero."""
    log_evidence: float

    @property
    def prior(self):
        return [stats.Normal(mu=0, sigma=scale) for scale in self.prior_scales]


def over_log_scale(log_values):
    step = LOG_SCALES[1] - LOG_SCALES[0]
    return float(special.logsumexp(log_values + stats.norm.logpdf(LOG_SCALES)) + np.log(step))


def log_normal(offsets, scale):
    return jnp.sum(-0.5 * (offsets / scale) ** 2 - jnp.log(scale) - 0.5 * np.log(2 * np.pi))


def linear(ndim, seed=0, *, rotated=False):
    """Correlated predictors, twice as many rows as coefficients, and unknown noise.

    If `rotated`, the coefficients are uncorrelated in the posterior, and the evidence is the same.
    """
    rng, size = np.random.default_rng(seed), ndim - 1
    design = rng.normal(size=(2 * size, size)) + rng.normal(size=(2 * size, 1))
    y = design @ rng.normal(size=size) + 0.7 * rng.normal(size=2 * size)
    if rotated:
        design = design @ np.linalg.svd(design).Vh.T
    gram, projected = design.T @ design, design.T @ y

    def log_likelihood(x):
        squares = y @ y - x[1:] @ (2 * projected - gram @ x[1:])
        return -0.5 * squares * jnp.exp(-2 * x[0]) - len(y) * (x[0] + 0.5 * np.log(2 * np.pi))

    sizes, axes = np.linalg.eigh(design @ design.T)
    spreads = np.sqrt(np.maximum(sizes, 0) + np.exp(2 * LOG_SCALES)[:, None])
    exact = over_log_scale(stats.norm.logpdf(y @ axes, 0, spreads).sum(axis=1))
    return Model(log_likelihood, np.ones(ndim), exact)


def random_effects(ndim, seed=0, *, centred, noise=1.0):
    """One reading for each group. The groups' mean and their log spread are unknown."""
    rng, size, wide = np.random.default_rng(seed), ndim - 2, 10.0
    errors = noise * rng.uniform(0.5, 1.5, size)
    y = 1 + 1.5 * rng.normal(size=size) + errors * rng.normal(size=size)

    def log_likelihood(x):
        mean, spread, own = x[0], jnp.exp(x[1]), x[2:]
        if not centred:
            return log_normal(y - mean - spread * own, errors)
        # The effects' stated prior is wide, and this takes it out again.
        return log_normal(y - own, errors) + log_normal(own - mean, spread) - log_normal(own, wide)

    variances = errors**2 + np.exp(2 * LOG_SCALES)[:, None]
    precision, pull = (1 / variances).sum(axis=1) + 1 / 25, (y / variances).sum(axis=1)
    given_spread = stats.norm.logpdf(y, 0, np.sqrt(variances)).sum(axis=1)
    exact = over_log_scale(given_spread + 0.5 * (pull**2 / precision - np.log(25 * precision)))
    return Model(log_likelihood, np.r_[5, 1, np.full(size, wide if centred else 1)], exact)


MODELS = {
    "linear": linear,
    "centred": lambda ndim, seed=0: random_effects(ndim, seed, centred=True),
    "non-centred": lambda ndim, seed=0: random_effects(ndim, seed, centred=False),
}
