"""The backward pass, which carries each state's sources to the time before: as moments to smooth,
or as draws to sample whole paths."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from smcx.gaussian.scan import diffuse
from smcx.gaussian.scan.derivatives import Scoring
from smcx.gaussian.scan.factors import Factor, congruent, factorize, root, symmetric
from smcx.gaussian.scan.loops import product
from smcx.gaussian.scan.update import BackwardKernel, Update


class BackwardStep(NamedTuple):
    """What the backward pass needs from one step.

    The state is mean + sources @ loadings, and the previous sources are shift + sources @ slopes +
    noise.
    """

    mean: Array
    shift: Array
    slopes: Array
    variances: Array
    packed: Array
    """The covariance of the noise, with the loadings in place of its mirrored half."""
    effects: tuple[Array, Array, Array] | None = None
    """Those of the diffuse coefficients on the mean and on the shift, and the state's scales."""
    scoring: Scoring | None = None
    """For derivatives, in place of `packed`. The shift and slopes are then those of a score."""

    @classmethod
    def of(
        cls, update: Update, backward: BackwardKernel, mean: Array, residual: Array
    ) -> "BackwardStep":
        (loadings, variances, *_), (gain, slopes, noise) = update.filtered, backward
        shift = product(residual, gain)
        if isinstance(noise, Scoring):
            return cls(mean, shift, slopes, jnp.zeros_like(mean), slopes[:0], scoring=noise)
        packed = jnp.where(_above_diagonal(loadings), loadings, noise)
        return cls(mean, shift, slopes, variances, packed)

    def loadings(self) -> Array:
        if self.scoring:
            return product(self.scoring.filtered.covariance, self.scoring.filtered.loadings)
        identity = jnp.eye(len(self.slopes), dtype=self.slopes.dtype)
        return jnp.where(_above_diagonal(identity), self.packed, identity)

    def noise(self) -> Array:
        return jnp.where(_above_diagonal(self.slopes), self.packed.T, self.packed)


def _above_diagonal(matrix: Array) -> Array:
    return ~jnp.tri(len(matrix), dtype=bool)


def smooth(
    backwards: BackwardStep, regression: diffuse.Regression | None = None
) -> dict[str, Array]:
    """The smoothed fields."""
    sources = regression and regression.sources()

    def step(carry: tuple[Any, ...], backward: BackwardStep) -> tuple[Any, Any]:
        (shift, shifts, moments), loadings = carry, backward.loadings()
        if backward.scoring:
            moments, covariance = backward.scoring.back(*moments)
        else:
            covariance = symmetric(congruent(moments, loadings))
            moments = backward.noise() + congruent(moments, backward.slopes)
        mean = backward.mean + product(shift, loadings)
        shift = backward.shift + product(shift, backward.slopes)
        if regression is not None and sources is not None and backward.effects:
            on_mean, on_shift, scales = backward.effects
            given = mean, covariance, on_mean + product(shifts, loadings), scales
            mean, covariance = diffuse.average(regression, sources, *given)
            shifts = on_shift + product(shifts, backward.slopes)
        return (shift, shifts, moments), (mean, covariance)

    moments = jnp.diag(backwards.variances[-1])
    shifts = regression and jnp.zeros_like(regression.effects)
    last: Any = (
        jnp.zeros_like(moments[0]),
        shifts,
        (moments, moments) if backwards.scoring else moments,
    )
    means, covariances = lax.scan(step, last, backwards, reverse=True)[1]
    return {"smoothed_means": means, "smoothed_covariances": covariances}


def draw_paths(
    key: Array,
    count: int,
    backwards: BackwardStep,
    regression: diffuse.Regression | None,
    fields: Any,
) -> Array:
    """`count` paths from the posterior whose smoothed `fields` are given. See `smooth`.

    Each is the smoothed mean plus a deviation, which runs backwards as the moments do.
    """
    keys = jax.random.split(key, len(backwards.mean) + 2)

    def draw(key: Array, factor: Factor) -> Array:
        normals = jax.random.normal(key, (count, len(factor.variances)), factor.variances.dtype)
        return product(normals, root(factor))

    if regression is not None:
        coefficients = draw(keys[-2], Factor(regression.sources(), regression.variances()))

    def step(sources: Array, entry: tuple[Any, ...]) -> tuple[Array, Array]:
        key, backward = entry
        deviations = product(sources, backward.loadings())
        sources = product(sources, backward.slopes) + draw(key, factorize(backward.noise())[0])
        if regression is not None:
            deviations += product(coefficients, backward.effects[0])
            sources += product(coefficients, backward.effects[1])
        return sources, deviations

    identity = jnp.eye(backwards.mean.shape[1], dtype=backwards.mean.dtype)
    last = draw(keys[-1], Factor(identity, backwards.variances[-1]))
    deviations = lax.scan(step, last, (keys[:-2], backwards), reverse=True)[1]
    is_determined = jnp.isfinite(jnp.diagonal(fields["smoothed_covariances"], 0, 1, 2))
    return jnp.where(is_determined, fields["smoothed_means"], jnp.nan)[:, None] + deviations
