"""The laws of arrays whose elements depend on each other. `shape` is that of the whole array."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import log_ndtr
from scipy import special

from sequince.arrays.types import HostArray
from sequince.frameworks.quantiles import Array, Law, is_fixed, logit_beta, stand_in
from sequince.frameworks.scalars import TINY, located, normal_from_log_cdf

Shape = tuple[int, ...]


def sized(law: Law, shape: Shape) -> Law:
    """The law of an array of this shape, ready for a map that mixes its elements."""
    return law._replace(normal_shape=shape) if law.normal_shape is None else law


def paired(first: Law, second: Law) -> Law:
    """The law of two independent arrays, each of which is `sized`."""
    shapes: list[Any] = [first.normal_shape, second.normal_shape]
    sizes, laws = [math.prod(shape) for shape in shapes], (first, second)

    def from_normal(z: Array) -> list[Array]:
        parts = zip(laws, jnp.split(z, sizes[:1]), shapes, strict=True)
        return [law.from_normal(part.reshape(shape)) for law, part, shape in parts]

    def log_weight(pair: Any) -> Array:
        parts = zip(laws, pair, strict=True)
        return sum(law.log_weight(part).sum() for law, part in parts if law.log_weight)

    def to_normal(pair: Any) -> Array:
        parts: Any = zip(laws, pair, strict=True)
        return jnp.concatenate([law.to_normal(part).ravel() for law, part in parts])

    return Law(
        from_normal,
        log_weight if first.log_weight or second.log_weight else None,
        (sum(sizes),),
        first.is_discrete or second.is_discrete,
        to_normal=to_normal if first.to_normal and second.to_normal else None,
        is_hierarchical=first.is_hierarchical or second.is_hierarchical,
    )


def multivariate_normal(loc: Array, factor: Array, shape: Shape) -> Law:
    solve = jnp.vectorize(partial(solve_triangular, lower=True), signature="(n,n),(n)->(n)")
    return Law(
        lambda z: loc + jnp.einsum("...ij,...j->...i", factor, z),
        normal_shape=shape,
        to_normal=lambda x: solve(factor, x - loc),
        is_hierarchical=not is_fixed(factor),
    )


def zero_sum_normal(scale: Array, num_axes: int, shape: Shape) -> Law:
    def from_normal(z: Array) -> Array:
        for axis in range(-num_axes, 0):
            # A Householder reflection, which takes the last axis to the direction of all ones.
            total, root = z.sum(axis, keepdims=True), math.sqrt(shape[axis])
            z = jnp.concatenate([z - total / (root**2 + root), -total / root], axis)
        return z

    def to_normal(x: Array) -> Array:
        # The map is orthogonal, so its transpose undoes it.
        return jax.linear_transpose(from_normal, np.zeros(free))(x)[0]

    free = (*shape[:-num_axes], *(length - 1 for length in shape[-num_axes:]))
    return located(Law(from_normal, normal_shape=free, to_normal=to_normal), 0.0, scale)


def dirichlet(concentration: Array, shape: Shape) -> Law:
    """By breaking a stick: each share of what is left is a beta variable."""

    def after(values: Array) -> Array:
        return values[..., :0:-1].cumsum(axis=-1)[..., ::-1]

    def from_logits(logits: Array) -> Array:
        edge = jnp.zeros((*shape[:-1], 1))
        left = jnp.concatenate([edge, jax.nn.log_sigmoid(-logits).cumsum(axis=-1)], axis=-1)
        taken = jnp.concatenate([jax.nn.log_sigmoid(logits), edge], axis=-1)
        return jnp.maximum(jnp.exp(left + taken), TINY)

    sticks = logit_beta(concentration[..., :-1], after(concentration))
    return sized(sticks, (*shape[:-1], shape[-1] - 1)).mapped(
        from_logits, lambda x: jnp.log(x[..., :-1]) - jnp.log(after(x))
    )


def lkj_cholesky(concentration: Array, shape: Shape) -> Law:
    """From independent partial correlations (Lewandowski, Kurowicka and Joe, 2009)."""
    size = shape[-1]
    rows, columns = np.tril_indices(size, -1)

    def from_logits(logits: Array) -> Array:
        halves = jnp.zeros(shape).at[..., rows, columns].set(logits / 2)
        # The log of √(1 - r²), for r = tanh(half).
        shrinking = math.log(2) - jnp.logaddexp(halves, -halves)
        left = jnp.exp(shrinking.cumsum(axis=-1) - shrinking)
        return left * (jnp.tanh(halves) + np.eye(size))

    def to_logits(factor: Array) -> Array:
        squares = jnp.cumsum(factor[..., ::-1] ** 2, axis=-1)[..., ::-1]
        return 2 * jnp.arcsinh(factor[..., rows, columns] / squares[..., rows, columns + 1] ** 0.5)

    a = concentration[..., None] + (size - 2 - columns) / 2
    return sized(logit_beta(a, a), (*shape[:-2], len(rows))).mapped(from_logits, to_logits)


def random_walk(start: Law, steps: Law, shape: Shape) -> Law:
    """Along the last axis. The laws of the start and of the steps have time as their first axis."""
    both = paired(sized(start, (1, *shape[:-1])), sized(steps, (shape[-1] - 1, *shape[:-1])))
    return both.mapped(
        lambda pair: jnp.moveaxis(jnp.concatenate(pair).cumsum(axis=0), 0, -1),
        lambda x: jnp.split(jnp.diff(jnp.moveaxis(x, -1, 0), axis=0, prepend=0), [1]),
    )


def autoregression(start: Law, noise: Law, constant: Array, slopes: Array, shape: Shape) -> Law:
    """Along the last axis. `slopes[..., 0]` is that of the latest value."""
    order = slopes.shape[-1]

    def step(latest: Array, shock: Array) -> tuple[Array, Array]:
        value = constant + (slopes[..., ::-1] * latest).sum(axis=-1) + shock
        return jnp.concatenate([latest[..., 1:], value[..., None]], axis=-1), value

    def run(pair: Any) -> Array:
        _, later = jax.lax.scan(step, pair[0], jnp.moveaxis(pair[1], -1, 0))
        return jnp.concatenate([pair[0], jnp.moveaxis(later, 0, -1)], axis=-1)

    def undo(x: Array) -> tuple[Array, Array]:
        lagged = (slopes[..., k, None] * x[..., order - 1 - k : -1 - k] for k in range(order))
        return x[..., :order], x[..., order:] - constant[..., None] - sum(lagged)

    start = sized(start, (*shape[:-1], order))
    both = paired(start, sized(noise, (*shape[:-1], shape[-1] - order)))
    return both.mapped(run, undo)


def order_statistics(law: Law, shape: Shape) -> Law:
    """Sorted draws of one scalar law, along the last axis, with no kink in the map."""

    def from_normal(z: Array) -> Array:
        # Each is the least of those that remain, given that they exceed the one before.
        log_above = jnp.cumsum(log_ndtr(-z) / np.arange(shape[-1], 0, -1), axis=-1)
        return law.from_normal(-normal_from_log_cdf(log_above))

    return Law(from_normal, law.log_weight, shape, law.is_discrete)


def log_chance_of_order(law: Law, shape: Shape, *, is_rising: bool) -> float:
    """Of independent draws of an exact scalar law with fixed parameters, along the last axis."""
    z = np.linspace(-12, 12, 12_001) * (1 if is_rising else -1)
    quantiles = np.broadcast_to(law.from_normal(z.reshape(-1, *[1] * len(shape))), (len(z), *shape))
    quantiles = quantiles.reshape(len(z), -1, shape[-1]) * (1 if is_rising else -1)
    levels, total = special.ndtr(np.linspace(-12, 12, len(z))), 0.0
    for row in np.moveaxis(quantiles, 0, -1):
        # The chance that the draws so far are in order, and that the last is below each quantile.
        chances = levels
        for before, current in pairwise(row):
            given = np.interp(current, before, chances)
            chances = np.append(0, np.cumsum((given[1:] + given[:-1]) / 2 * np.diff(levels)))
        total += np.log(chances[-1])
    return float(total)


def is_alike(parameter: Array) -> bool:
    """Whether it is the same all along the last axis."""
    if parameter.shape[-1:] in ((), (1,)):
        return True
    return is_fixed(parameter) and bool((parameter == parameter[..., :1]).all())


class Density(NamedTuple):
    """A distribution with no law here. Its framework maps it to unconstrained coordinates."""

    free_shape: Shape
    constrain: Callable[[Array], Array]
    unconstrain: Callable[[Array], Array]
    log_density: Callable[[Array], Array]
    """In those coordinates."""

    def standing_in(self, centre: HostArray, spread: HostArray) -> Law:
        """A law with tails as heavy as a Cauchy distribution's, around the middle of this one."""
        inner = stand_in(np.zeros(()), np.array(0.85), lambda y: jnp.logaddexp(y, -y) - math.log(2))

        def log_weight(x: Array) -> Array:
            free = self.unconstrain(x)
            volumes = inner.log_weight(jnp.arcsinh((free - centre) / spread))  # type: ignore[misc]
            return self.log_density(free).sum() + (volumes + jnp.log(spread)).sum()

        def from_normal(z: Array) -> Array:
            return self.constrain(
                centre + spread * jnp.sinh(jnp.clip(inner.from_normal(z), -99, 99))
            )

        return Law(from_normal, log_weight, self.free_shape)
