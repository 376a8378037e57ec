"""The loop of the extended and unscented filters.

Each replaces the model's functions by linear ones of the state's sources, and hands those to the
update that the linear filter uses.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from sequince.arguments import require_between
from smcx.data import Array
from smcx.gaussian import arguments, recursion, smoothing
from smcx.gaussian.arguments import Fields, Terms
from smcx.gaussian.factors import Factor, congruent, divide, uncoupled
from smcx.gaussian.kernel import loop, product
from smcx.gaussian.tasks import Task
from smcx.gaussian.update import Link, Spread, Update, condition, correct, triangularize
from smcx.gaussian.zero_variances import guarded
from smcx.staging import Callback, compiled, row_spec, spec, stage


def solve(given: dict[str, Any], terms: Terms, task: Task) -> Fields:
    """Run the filter whose callbacks and settings are among the `given` arguments."""

    def linearization(stage: str) -> _Tangent | _SigmaPoints:
        function = _stage(f"{stage}_mean_fn", given, terms)
        if "alpha" not in given:
            return _Tangent(function, _stage(f"{stage}_jacobian_fn", given, terms))
        size, dtype = len(terms["initial_mean"]), terms["emissions"].dtype
        alpha, beta = _setting("alpha", given, 0), _setting("beta", given, -math.inf)
        reach = alpha * (size + _setting("kappa", given, -size)) ** 0.5
        return _SigmaPoints(
            function, jnp.asarray(reach, dtype), jnp.asarray(beta - alpha**2, dtype)
        )

    subtract, row = given["residual_fn"], row_spec(terms["emissions"])
    if subtract is not None:
        subtract = stage("residual_fn", subtract, row, row, check=_shaped(row.shape, row.dtype))
    return _solve(terms, task, linearization("transition"), linearization("observation"), subtract)


def _setting(name: str, given: dict[str, Any], low: float) -> Any:
    value = given[name]
    if isinstance(value, jax.core.Tracer):
        return jnp.where(value > low, value, jnp.nan)
    return require_between(name, value, low)


def _stage(name: str, given: dict[str, Any], terms: Terms) -> Callback:
    state = spec(terms["initial_mean"])
    shape = state.shape if name.startswith("transition") else terms["emissions"].shape[1:]
    check = _shaped(shape + state.shape if "jacobian" in name else shape, state.dtype)
    return stage(name, given[name], state, row_spec(terms.get("inputs")), check=check)


def _shaped(shape: tuple[int, ...], dtype: Any) -> Callable[[str, Any], Array]:
    def check(name: str, returned: Any) -> Array:
        return arguments.with_shape(f"What {name} returns", jnp.asarray(returned, dtype), [shape])

    return check


Difference: TypeAlias = Callable[[Array, Array], Array]
Step: TypeAlias = tuple[Update, *tuple[Any, ...]]


class _Tangent(NamedTuple):
    function: Callback
    jacobian: Callback

    def condition(self, state: Spread, link: bool, then: Callable[[Spread], Step]) -> Step:
        return then(state)

    def push(
        self, mean: Array, state: Spread, noise: Factor, input_t: Array, subtract: Difference
    ) -> tuple[Array, Spread, Array]:
        """The mean and spread of function(state) + noise, and the size of the mean's terms."""
        value, jacobian = self.function(mean, input_t), self.jacobian(mean, input_t)
        size = jnp.abs(value) + (jnp.abs(jacobian) * jnp.abs(mean)[None]).sum(axis=1)
        return value, state.mapped(jacobian, noise), size


class _SigmaPoints(NamedTuple):
    function: Callback
    reach: Array
    central_weight: Array

    def condition(self, state: Spread, link: bool, then: Callable[[Spread], Step]) -> Step:
        """`then` of the state over the sources of its lower Cholesky factor."""
        loadings, size = state.factor.loadings, len(state.magnitudes)
        if link:
            loadings = jnp.hstack([loadings, jnp.eye(len(loadings), size, dtype=loadings.dtype)])
        aligned, slopes, rest = triangularize(
            state.factor._replace(loadings=loadings), state.errors()
        )
        update, *others = then(state._replace(factor=aligned))
        if update.link is not None:
            gain, inner, noise = update.link
            noise = congruent(noise, slopes) + rest.covariance()
            update = update._replace(
                link=Link(product(gain, slopes), product(inner, slopes), noise)
            )
        return update, *others

    def push(
        self, mean: Array, state: Spread, noise: Factor, input_t: Array, subtract: Difference
    ) -> tuple[Array, Spread, Array]:
        loadings, variances, _ = state.factor
        is_random = variances[:, None] != 0
        lengths = jnp.where(
            is_random, self.reach * jnp.sqrt(jnp.where(is_random, variances[:, None], 1)), 0
        )
        offsets = lengths * loadings
        points = mean[None] + jnp.concatenate([jnp.zeros_like(offsets[:1]), offsets, -offsets])
        values = jax.vmap(self.function, (0, None))(points, input_t)
        # Measuring from the central point spares a small alpha its huge weights of both signs.
        ahead, behind = jnp.split(jax.vmap(subtract, (0, None))(values[1:], values[0]), 2)
        bends = (ahead + behind) / (2 * self.reach)
        shift = bends.sum(axis=0) / self.reach
        weights = jnp.append(jnp.ones_like(variances), self.central_weight)
        curvature = Factor(jnp.concatenate([bends, shift[None]]), weights)
        slopes = divide(ahead - behind, 2 * lengths, is_random)
        factor = Factor(slopes, variances).plus(curvature).plus(noise)
        size = lax.stop_gradient(jnp.abs(values).max(axis=0))
        return values[0] + shift, Spread(factor, factor.deviations()), size


@compiled()
def _solve(
    terms: Terms,
    task: Task,
    transition: _Tangent | _SigmaPoints,
    observation: _Tangent | _SigmaPoints,
    residual_fn: Callback | None,
) -> Fields:
    carry, model = recursion.begin(terms, task.carry, None)
    subtract, link = residual_fn or jnp.subtract, smoothing.needs_trails(task.wanted)
    is_unscented = isinstance(transition, _SigmaPoints)
    if task.count is not None:
        carry, model = uncoupled((carry, model))
    elif link or is_unscented:
        carry = uncoupled(carry)

    def step(held: tuple[Any, ...], row: recursion.Now) -> tuple[Any, Any]:
        (is_first, mean, factor), now = held, model.fixed | row
        input_t, observed = now.get("inputs"), now["observed"]

        def predict() -> tuple[Array, Spread]:
            noise = now["transition_covariance"]
            return transition.push(mean, Spread.of(factor), noise, input_t, jnp.subtract)[:2]

        def start() -> tuple[Array, Spread]:
            # Both branches must have as many sources.
            like = jax.eval_shape(predict)[1].factor
            loadings = jnp.zeros((like.variances.size - len(mean), len(mean)), mean.dtype)
            couplings = None if like.couplings is None else jnp.diag(loadings[:, 0])
            return mean, Spread.of(factor.plus(Factor(loadings, loadings[:, 0], couplings)))

        def observe(state: Spread) -> Step:
            noise = now["observation_covariance"]
            expected, spread, size = observation.push(predicted, state, noise, input_t, subtract)
            return condition(state, spread, observed, link=link), expected, spread, size

        predicted, state = lax.cond(is_first, start, predict)
        update, expected, spread, size = observation.condition(state, link, observe)
        emission = jnp.where(observed, now["emissions"], expected)
        residual = jnp.where(observed, subtract(emission, expected), 0)
        fields = correct(update, predicted, residual, lambda: size)
        mean = fields["filtered_means"]
        # A callback that has returned NaN at a missing emission must not go unnoticed.
        is_valid = jnp.isfinite(mean).all()
        if task.is_forecast:
            fields["observation_means"] = expected
            fields["observation_covariances"] = spread.factor.covariance()
            is_valid &= jnp.isfinite(fields["observation_covariances"].sum() + expected).all()
        fields["log_evidence_increments"] *= arguments.poison(is_valid, mean)
        trail = update.link and smoothing.Trail.of(update, update.link, mean, residual)
        return (jnp.asarray(False), mean, update.filtered), (fields, trail)

    first = carry.is_first & (not task.is_forecast), carry.mean, carry.factor
    (is_first, mean, factor), (fields, trails) = loop(step, first, model.varying, task.count)
    fields["carry"] = carry._replace(is_first=is_first, mean=mean, factor=factor)
    if link:
        fields |= smoothing.smooth(trails) | {"trails": trails}
    fields = task.finish(fields)
    return guarded(fields, terms, reads_prior=is_unscented) if link or is_unscented else fields
