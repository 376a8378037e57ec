"""The backward pass, which carries each state's sources to the time before: as moments to smooth,
or as draws to sample whole paths."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from smcx.data import Array
from smcx.gaussian import diffuse
from smcx.gaussian.derivatives import Scoring
from smcx.gaussian.factors import Factor, congruent, factorize, root, symmetric
from smcx.gaussian.kernel import product, row, with_row
from smcx.gaussian.steady import Steadiness, are_moments_near
from smcx.gaussian.update import BackwardKernel, Update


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
            return cls(mean, shift, slopes, jnp.zeros_like(mean), None, scoring=noise)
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
    backwards: BackwardStep,
    regression: diffuse.Regression | None = None,
    repeats: Array = None,
) -> dict[str, Array]:
    """The smoothed fields. `repeats` marks the steps whose update is that of the step before."""
    # With repeats the covariances overwrite `packed`: fresh memory costs more than a reused step.
    in_place = repeats is not None
    sources = regression and regression.sources()

    def step(carry: tuple[Any, ...], entry: tuple[Any, ...]) -> tuple[Any, Any]:
        (shift, shifts, moments, given, steadiness, store), (time, backward, is_repeat) = (
            carry,
            entry,
        )
        if in_place:
            backward = backward._replace(packed=row(store, time))
        loadings = backward.loadings()

        def recompute() -> tuple[Any, ...]:
            earlier = backward.noise() + congruent(moments, backward.slopes)
            matrix = symmetric(congruent(moments, loadings))
            return (
                earlier,
                matrix,
                steadiness and steadiness.after_step(are_moments_near, moments, earlier),
            )

        if in_place:
            reused = moments, given, steadiness
            moments, given, steadiness = lax.cond(steadiness.is_steady, lambda: reused, recompute)
            steadiness = steadiness.kept_if(is_repeat)
        elif backward.scoring:
            moments, given = backward.scoring.back(*moments)
        else:
            moments, given, _ = recompute()
        mean, covariance = backward.mean + product(shift, loadings), given
        shift = backward.shift + product(shift, backward.slopes)
        if regression is not None:
            on_mean, on_shift, scales = backward.effects
            effects = on_mean + product(shifts, loadings)
            mean, covariance = diffuse.average(regression, sources, mean, given, effects, scales)
            shifts = on_shift + product(shifts, backward.slopes)
        if in_place:
            store = with_row(store, time, covariance)
        outputs = mean, None if in_place else covariance
        return (shift, shifts, moments, given, steadiness, store), outputs

    moments = backwards.variances[-1][None] * jnp.eye(
        backwards.mean.shape[1], dtype=backwards.mean.dtype
    )
    store, backwards = (
        (backwards.packed, backwards._replace(packed=None)) if in_place else (None, backwards)
    )
    shifts = regression and jnp.zeros_like(regression.effects)
    steadiness = Steadiness.of(moments) if in_place else None
    start = (moments, moments) if backwards.scoring else moments
    last: Any = jnp.zeros_like(backwards.mean[-1]), shifts, start, moments, steadiness, store
    entries = jnp.arange(len(backwards.mean)), backwards, repeats
    (*_, store), (means, covariances) = lax.scan(step, last, entries, reverse=True)
    return {"smoothed_means": means, "smoothed_covariances": store if in_place else covariances}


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
