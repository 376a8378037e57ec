"""The linear filter and smoother on all times at once (Särkkä and García-Fernández, 2021).

Stretches of time combine associatively, so one prefix scan finds every filtered covariance. Given
those, the ordinary updates are independent of each other, and the means and the backward pass are
affine recursions, which are prefix scans too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from smcx.gaussian.arguments import Fields
from smcx.gaussian.scan import recursion, smoothing
from smcx.gaussian.scan.elimination import triangularize
from smcx.gaussian.scan.factors import Factor, congruent, root, symmetric
from smcx.gaussian.scan.loops import product
from smcx.gaussian.scan.recursion import Carry, Now
from smcx.gaussian.scan.rules import anywhere
from smcx.gaussian.scan.terms import Model
from smcx.gaussian.scan.update import Spread, Update, condition

_BLOCK = 16


def solve(carry: Carry, model: Model, wanted: frozenset[str]) -> Fields:
    """What `recursion.recur` returns."""
    rows = model.varying
    is_first = jnp.arange(len(rows["observed"])) == 0
    updates, is_exact = scan_updates(carry.factor, model, wanted)

    def in_sequence(previous: Factor, entry: tuple[Now, Array]) -> tuple[Factor, Update]:
        update = recursion.update_at(previous, model.fixed | entry[0], entry[1], wanted=wanted)
        return update.filtered, update

    updates = lax.cond(
        anywhere(~is_exact.all()),
        lambda _: lax.scan(in_sequence, carry.factor, (rows, is_first))[1],
        lambda scanned: scanned,
        updates,
    )

    def filtered(update: Update, mean: Array, row: Now, is_first: Array) -> tuple[Fields, Array]:
        return recursion.fields_at(update, mean, model.fixed | row, is_first)

    def affine(update: Update, row: Now, is_first: Array) -> _Affine:
        shift = filtered(update, jnp.where(is_first, carry.mean, 0), row, is_first)[0]
        return _Affine(shift["filtered_means"], _effects(update, model.fixed | row, is_first)[0])

    means = _prefixes(_Affine.then, jax.vmap(affine)(updates, rows, is_first)).shift
    fields, residuals = jax.vmap(filtered)(updates, _delayed(carry.mean, means), rows, is_first)
    fields["carry"] = carry
    if updates.backward:
        backwards = jax.vmap(smoothing.BackwardStep.of)(
            updates, updates.backward, fields["filtered_means"], residuals
        )
        fields |= _smooth(backwards) | {"backwards": backwards}
    return {name: fields[name] for name in wanted}


class _Affine(NamedTuple):
    """x -> shift + x @ slopes + noise of this covariance."""

    shift: Array
    slopes: Array
    noise: Array | None = None

    def then(self, later: "_Affine") -> "_Affine":
        return _Affine(
            later.shift + product(self.shift, later.slopes),
            product(self.slopes, later.slopes),
            None
            if self.noise is None or later.noise is None
            else later.noise + congruent(self.noise, later.slopes),
        )


class _Stretch(NamedTuple):
    """Some steps, given the state x before them and their emissions, apart from all shifts."""

    slopes: Array
    noise: Factor
    """The last state is x @ slopes + noise."""
    information: Factor
    """The precision that the emissions lend to x."""

    def then(self, later: "_Stretch") -> "_Stretch":
        design, state = root(later.information), Spread.of(self.noise)
        ones = jnp.ones_like(self.noise.variances)
        emission = state.mapped(design).plus(Spread(Factor(jnp.diag(ones), ones), ones))
        update = condition(state, emission, ones > 0, frozenset())
        slopes, information = _through(update, self.slopes, design)
        return _Stretch(
            product(slopes, later.slopes),
            _compact(
                Spread.of(update.filtered).mapped(later.slopes.T).plus(Spread.of(later.noise))
            ),
            _compact(Spread.of(self.information.plus(information))),
        )


def _compact(spread: Spread) -> Factor:
    return triangularize(spread.factor, spread.errors())[0]


def _through(update: Update, slopes: Array, observation: Array) -> tuple[Array, Factor]:
    """The `slopes` of a mean on some x after an update, and what that tells of x."""
    changes, count = product(product(slopes, observation.T), update.gain), len(observation)
    return slopes - changes[:, count:], Factor(changes[:, :count].T, update.inverse_deviations**2)


def _effects(update: Update, now: Now, is_first: Array) -> tuple[Array, Factor]:
    slopes = jnp.where(is_first, 0, now["transition_matrix"].T)
    return _through(update, slopes, now["observation_matrix"])


def scan_updates(prior: Factor, model: Model, wanted: frozenset[str]) -> tuple[Update, Array]:
    """Each step's update, and whether it leads to the factor that the scan gave the next step.

    It may not: given one state, later ones can be certain or unstable where the filter's are not.
    """

    def update_at(
        previous: Factor, row: Now, is_first: Array, wanted: frozenset[str] = wanted
    ) -> Update:
        return recursion.update_at(previous, model.fixed | row, is_first, wanted=wanted)

    def stretch(row: Now, is_first: Array) -> _Stretch:
        known = prior._replace(variances=jnp.where(is_first, prior.variances, 0))
        update = update_at(known, row, is_first, wanted=frozenset())
        slopes, information = _effects(update, model.fixed | row, is_first)
        return _Stretch(slopes, update.filtered, _compact(Spread.of(information)))

    is_first = jnp.arange(len(model.varying["observed"])) == 0
    factors = _prefixes(_Stretch.then, jax.vmap(stretch)(model.varying, is_first)).noise
    updates = jax.vmap(update_at)(_delayed(prior, factors), model.varying, is_first)
    return updates, jax.vmap(_agrees)(factors, updates)


def _agrees(factor: Factor, update: Update) -> Array:
    tolerance = float(jnp.finfo(factor.variances.dtype).eps) ** 0.65
    slack = tolerance * update.filtered.deviations() + Spread(factor, update.magnitudes).errors()
    return jnp.all(jnp.abs(root(factor) - root(update.filtered)) <= slack[None])


def _smooth(backwards: smoothing.BackwardStep) -> Fields:
    steps = _Affine(
        backwards.shift,
        backwards.slopes,
        jax.vmap(smoothing.BackwardStep.noise)(backwards),
    )
    last = _Affine(
        jnp.zeros_like(backwards.shift[0]),
        jnp.zeros_like(backwards.slopes[0]),
        jnp.diag(backwards.variances[-1]),
    )
    flip = partial(jax.tree.map, partial(jnp.flip, axis=0))
    sources = flip(_prefixes(_Affine.then, _delayed(last, flip(steps))))
    loadings = jax.vmap(smoothing.BackwardStep.loadings)(backwards)
    return {
        "smoothed_means": backwards.mean + jax.vmap(product)(sources.shift, loadings),
        "smoothed_covariances": symmetric(jax.vmap(congruent)(sources.noise, loadings)),
    }


def _delayed(first: Any, rows: Any) -> Any:
    return jax.tree.map(lambda head, tail: jnp.concatenate([head[None], tail[:-1]]), first, rows)


def _prefixes(combine: Callable[[Any, Any], Any], rows: Any) -> Any:
    """`lax.associative_scan`, with three copies of `combine` to compile instead of 2 log₂ T.

    It runs through blocks of fixed length side by side, and joins their totals by doubling.
    """
    length = len(jax.tree.leaves(rows)[0])
    blocks, times = jnp.arange(-(-length // _BLOCK)), jnp.arange(length)

    def at(tree: Any, indices: Array) -> Any:
        return jax.tree.map(lambda leaf: jnp.take(leaf, indices, axis=0, mode="clip"), tree)

    @jax.vmap
    def join(is_joined: Array, earlier: Any, later: Any) -> Any:
        return jax.tree.map(partial(jnp.where, is_joined), combine(earlier, later), later)

    def lengthen(totals: Any, offset: Array) -> tuple[Any, Any]:
        indices = blocks * _BLOCK + offset
        return (join((offset > 0) & (indices < length), totals, at(rows, indices)),) * 2

    def double(totals: Any, reach: Array) -> tuple[Any, None]:
        return join(blocks >= reach, at(totals, blocks - reach), totals), None

    totals, within = lax.scan(lengthen, at(rows, blocks * _BLOCK), jnp.arange(_BLOCK))
    totals, _ = lax.scan(double, totals, 2 ** jnp.arange((len(blocks) - 1).bit_length()))
    within = jax.tree.map(lambda leaf: leaf[times % _BLOCK, times // _BLOCK], within)
    return join(times >= _BLOCK, at(totals, times // _BLOCK - 1), within)
