"""The loop of the linear filter, and the work that it can skip.

Covariances depend on which entries were observed, and never on their values. So a fixed model
reuses its last update once that has stopped changing, and series in a batch share their updates if
they have the same gaps.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from smcx.data import Array
from smcx.gaussian import smoothing
from smcx.gaussian.factors import Factor
from smcx.gaussian.kernel import LARGEST_FUSED, SHORTEST_FUSED, as_one_kernel, product
from smcx.gaussian.steady import Watch, are_factors_near
from smcx.gaussian.update import Spread, Update, condition, correct


class Matrices(NamedTuple):
    """Each is fixed, or has a leading axis of length T."""

    transition: Array
    transition_noise: Factor
    observation: Array
    observation_noise: Factor


class Vectors(NamedTuple):
    """Each has a row for each time, or is None."""

    emissions: Array
    drift: Array
    offsets: Array


def solve(
    prior: Factor,
    matrices: Matrices,
    observed: Array,
    mean: Array,
    vectors: Vectors,
    *,
    smooth: bool,
) -> tuple[Array, ...]:
    """Means and covariances (predicted, filtered and perhaps smoothed), then the increments."""
    size, (length, count) = len(mean), observed.shape
    is_fixed = all(matrix.ndim == 2 for matrix in jax.tree.leaves(matrices))
    every_step = partial(_recur, smooth=smooth, reuse=False)
    until_steady = partial(_recur, smooth=smooth, reuse=is_fixed)

    @jax.custom_batching.custom_vmap
    def single(*arguments: Any) -> tuple[Array, ...]:
        if max(size, count) > LARGEST_FUSED or length < SHORTEST_FUSED:
            return until_steady(*arguments)
        return as_one_kernel(until_steady, *arguments)

    @single.def_vmap
    def batch(batch_size: int, is_batched: list[Any], *arguments: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
        separately = jax.vmap(every_step, axes, axis_size=batch_size)
        if any(jax.tree.leaves(is_batched[:2])):
            results = separately(*arguments)
        else:
            masks = arguments[2] if is_batched[2] else arguments[2][None]
            together: Any = jax.vmap(
                until_steady, (*axes[:2], None, *axes[3:]), axis_size=batch_size
            )
            results = lax.cond(
                jnp.all(masks == masks[:1]),
                lambda: together(*arguments[:2], masks[0], *arguments[3:]),
                lambda: separately(*arguments),
            )
        return results, (True,) * len(results)

    @jax.custom_jvp
    def values(*arguments: Any) -> tuple[Array, ...]:
        return single(*arguments)

    # A covariance can be steady while its derivative is not, so derivatives take every step.
    values.defjvp(partial(_derivative, every_step), symbolic_zeros=True)
    return values(prior, matrices, observed, mean, vectors)


def _replaced(tree: Any, changed: dict[int, Array]) -> Any:
    """`tree` with the leaves at some positions changed."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [changed.get(i, leaf) for i, leaf in enumerate(leaves)])


def _derivative(function: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    leaves = jax.tree.leaves(primals)
    moving = {
        index: tangent
        for index, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    }

    def of_moving(changed: dict[int, Array]) -> Any:
        return function(*_replaced(primals, changed))

    return jax.jvp(of_moving, ({index: leaves[index] for index in moving},), (moving,))


@partial(jax.jit, static_argnames="link")
def _update(
    previous: Factor, matrices: Matrices, observed: Array, is_first: Array, *, link: bool
) -> Update:
    noise = matrices.transition_noise
    # The prior is already the state at time zero, so the first transition changes nothing.
    identity = jnp.eye(len(previous.loadings), dtype=previous.loadings.dtype)
    state = Spread.of(previous).mapped(
        jnp.where(is_first, identity, matrices.transition),
        noise._replace(variances=jnp.where(is_first, 0, noise.variances)),
    )
    emission = state.mapped(matrices.observation, matrices.observation_noise)
    return condition(state, emission, observed, link=link)


def _recur(
    prior: Factor,
    matrices: Matrices,
    observed: Array,
    mean: Array,
    vectors: Vectors,
    *,
    smooth: bool,
    reuse: bool,
) -> tuple[Array, ...]:
    leaves = jax.tree.leaves(matrices)
    varying = {index: leaf for index, leaf in enumerate(leaves) if leaf.ndim == 3}

    def step(carry: tuple[Any, ...], entry: tuple[Any, ...]) -> tuple[tuple[Any, ...], Any]:
        (mean, last, watch, seen_last), (time, current, seen, row) = carry, entry
        model = _replaced(matrices, current)

        def recompute(last: Update, watch: Watch) -> tuple[Update, Watch]:
            update = _update(last.filtered, model, seen, time == 0, link=smooth)
            if reuse:
                watch = watch.after_step(are_factors_near, last.filtered, update.filtered)
                watch = watch.kept_if(time > 0)
            return update, watch

        is_same = None
        if reuse:
            watch = watch.kept_if(jnp.all(seen == seen_last))
            is_same = watch.is_steady
            update, watch = lax.cond(is_same, lambda *same: same, recompute, last, watch)
        else:
            update, watch = recompute(last, watch)
        predicted = jnp.where(time == 0, mean, product(mean, model.transition.T))
        predicted = predicted if row.drift is None else predicted + row.drift
        target = row.emissions if row.offsets is None else row.emissions - row.offsets
        residual = jnp.where(seen, target - product(predicted, model.observation.T), 0)

        def magnitude() -> Array:
            return jnp.abs(row.emissions) + product(
                jnp.abs(predicted), jnp.abs(model.observation).T
            )

        mean, increment = correct(update, predicted, residual, magnitude)
        moments = predicted, update.predicted_covariance, mean, update.filtered_covariance
        backward = update.link and (smoothing.Trail.of(update, update.link, residual), is_same)
        return (mean, update, watch, seen), (moments, increment, backward)

    first = _replaced(matrices, {index: leaf[0] for index, leaf in varying.items()})
    shapes = _update.eval_shape(prior, first, observed[0], jnp.asarray(True), link=smooth)
    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    start = mean, blank._replace(filtered=prior), Watch.of(prior) if reuse else None, observed[0]
    entries = jnp.arange(len(observed)), varying, observed, vectors
    _, (moments, increments, backward) = lax.scan(step, start, entries)
    smoothed = smoothing.smooth(moments[2], *backward, in_place=reuse) if smooth else ()
    return *moments, *smoothed, increments
