"""The loop of the extended and unscented filters.

Each replaces the model's functions by linear ones, and hands those to the linear filter's update.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sequince.arrays.arguments import require_between
from smcx.data import Array
from smcx.gaussian import arguments, derivatives, recursion, smoothing
from smcx.gaussian.arguments import Fields, Model, Terms
from smcx.gaussian.kernel import loop, product
from smcx.gaussian.recursion import Carry, Now
from smcx.gaussian.rules import with_derivatives
from smcx.gaussian.tasks import Task
from smcx.gaussian.unscented import Step, Unscented
from smcx.gaussian.update import correct
from smcx.gaussian.zero_variances import guarded
from smcx.tracing.staging import Callback, compiled, row_spec, spec, stage


def solve(given: dict[str, Any], terms: Terms, task: Task) -> Fields:
    """Run the filter whose callbacks and settings are among the `given` arguments."""
    subtract, row = given["residual_fn"], row_spec(terms["emissions"])
    names = [name for name in given if name.endswith(("mean_fn", "jacobian_fn"))]
    functions = {name: _stage(name, given, terms) for name in names}
    if subtract is not None:
        subtract = stage("residual_fn", subtract, row, row, check=_shaped(row.shape, row.dtype))
    if "alpha" not in given:
        return _solve(terms, task, _Extended(**functions, residual_fn=subtract))
    size, dtype = len(terms["initial_mean"]), row.dtype
    alpha, beta = _setting("alpha", given, 0), _setting("beta", given, -math.inf)
    reach = jnp.asarray(alpha * (size + _setting("kappa", given, -size)) ** 0.5, dtype)
    weight = jnp.asarray(beta - alpha**2, dtype)
    return _solve(terms, task, Unscented(reach, weight, **functions, residual_fn=subtract))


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


class _Extended(NamedTuple):
    transition_mean_fn: Callback
    transition_jacobian_fn: Callback
    observation_mean_fn: Callback
    observation_jacobian_fn: Callback
    residual_fn: Callback | None

    def step(self, carry: Carry, now: Now, wanted: frozenset[str], shortcuts: bool) -> Step:
        first, given = carry.is_first, (carry.mean, now.get("inputs"))
        # The callbacks need not be valid at a time that no transition leads into.
        predicted, move = lax.cond(
            first,
            lambda: (carry.mean, jnp.eye(len(carry.mean), dtype=carry.mean.dtype)),
            lambda: (self.transition_mean_fn(*given), self.transition_jacobian_fn(*given)),
        )
        given = predicted, now.get("inputs")
        expected, look = self.observation_mean_fn(*given), self.observation_jacobian_fn(*given)
        now, spread = now | {"transition_matrix": move, "observation_matrix": look}, None
        update = recursion.update_at(carry.factor, now, first, wanted, shortcuts)
        if "observation_covariances" in wanted:
            spread = recursion.emission_covariance(now, update.predicted_covariance)
        size = jnp.abs(expected) + product(jnp.abs(look), jnp.abs(predicted))
        return update, predicted, expected, spread, size


@compiled()
def _solve(terms: Terms, task: Task, method: _Extended | Unscented) -> Fields:
    values = partial(_recur, count=task.count, shortcuts=True)
    # Sigma points and drawn paths move with the factors themselves.
    needs_roots = isinstance(method, Unscented) or task.num_paths > 0

    def differentiable(method: _Extended | Unscented, carry: Carry, model: Model) -> Fields:
        if needs_roots:
            return _recur(method, carry, model, task.wanted)
        loops = partial(values, lax.stop_gradient(method)), partial(_recur, method)
        return derivatives.in_two_passes(*loops, carry, model, task.wanted)

    run = with_derivatives(partial(values, wanted=task.wanted), differentiable)
    fields = task.finish(run(method, *task.begin(terms)))
    return guarded(fields, terms, is_drawn=task.num_paths > 0) if needs_roots else fields


def _recur(
    method: _Extended | Unscented,
    carry: Carry,
    model: Model,
    wanted: frozenset[str],
    count: Array = None,
    shortcuts: bool = False,
) -> Fields:
    """As `recursion.recur`."""
    subtract = method.residual_fn or jnp.subtract

    def step(carry: Carry, row: Now) -> tuple[Carry, Any]:
        now, observed = model.fixed | row, row["observed"]
        update, predicted, expected, spread, size = method.step(carry, now, wanted, shortcuts)
        emission = jnp.where(observed, now["emissions"], expected)
        residual = jnp.where(observed, subtract(emission, expected), 0)
        fields = correct(update, predicted, residual, lambda: size)
        fields |= {"observation_means": expected, "observation_covariances": spread}
        fields["update"], mean = update.for_derivatives(), fields["filtered_means"]
        # A callback that has returned NaN at a missing emission must not go unnoticed.
        is_valid = jnp.isfinite(mean).all()
        if "observation_means" in wanted:
            is_valid &= jnp.isfinite(spread.sum() + expected).all()
        fields["log_evidence_increments"] *= arguments.poison(is_valid, mean)
        backward = update.backward and smoothing.BackwardStep.of(
            update, update.backward, mean, residual
        )
        carry = carry._replace(is_first=jnp.asarray(False), mean=mean, factor=update.filtered)
        return carry, ({name: fields[name] for name in wanted & fields.keys()}, backward)

    carry, (fields, backwards) = loop(step, carry, model.varying, count)
    fields |= {"carry": carry, "backwards": backwards} | (
        smoothing.smooth(backwards) if backwards else {}
    )
    return {name: fields[name] for name in wanted}
