"""The default mutation, which tunes itself.

Each half of the population is moved with a mixture q fitted to the other half. A chain carries the
label of one component, and in every sweep makes one of three proposals:

- a fresh draw from q, which crosses between modes and decorrelates at once when q fits;
- a Crank-Nicolson step (after Cotter, Roberts, Stuart and White, 2013) inside its own component,
  which turns the direction and nudges the radius, for when q fits only roughly;
- a differential-evolution step (ter Braak, 2006), which needs no fit at all.

The first two are reversible for q, so their Hastings term is q(x)/q(y). Each proposal is used in
proportion to the squared distance that it has lately gained per likelihood call.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sequince import random
from sequince.arrays import backend
from sequince.arrays.types import Array, Key
from sequince.errors import ArgumentError
from sequince.proposals import mixture as mixtures
from sequince.proposals.mixture import Mixture
from sequince.proposals.scaling import random_walk_scale
from sequince.smc import ParticleState, StepContext
from sequince.statistics.covariance import cholesky
from sequince.steps.mutation.base import Reference
from sequince.steps.mutation.chains import Chains, Decision, Moved, Space
from sequince.steps.mutation.sweeps import Mixing, SweepingMutation, count_different

_FRESH, _LOCAL, _DIFFERENCE = range(3)
_LEAST_SHARE = 0.05
_PROPOSAL_COST = 0.3
"""What a proposal costs without its likelihood call, in likelihood calls."""
_MOST_FITTED_POINTS = 4000
_FIRST_FIT_STEPS = 5
_MOST_EXTRA_FIT_STEPS = 3


@dataclass(frozen=True, eq=False)
class AdaptiveMutation(SweepingMutation):
    """The default mutation. It fits a mixture to the particles, and needs no settings.

    It also takes `num_steps`, `max_steps`, `correlation`, `transform` and `block`, as
    `sequince.steps.mutation.SweepingMutation` describes.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> from sequince import steps
        >>> prior = sq.Prior([stats.norm()])
        >>> target = sq.TemperedPosterior(prior, lambda x: -1.5 * x[:, 0] ** 2)
        >>> mutation = steps.AdaptiveMutation()
        >>> tempering = [steps.AdaptiveTempering(target), steps.Resample()]
        >>> smc = sq.SequentialMonteCarlo([*tempering, mutation])
        >>> state = sq.ParticleState(prior.sample(4000, rng=0))
        >>> round(smc.run(state, rng=0).log_evidence(), 1)  # Z is 1/2.
        -0.7
    """

    target_acceptance: ClassVar[float] = 0.3
    """The rate that the step sizes are tuned to."""

    @property
    def fits_particles(self) -> bool:
        return True

    @property
    def _metadata_key(self) -> str:
        return "mutation" if self.block is None else f"mutation of {list(map(int, self.block))}"

    def initialize_functional_state_and_context(
        self, state: ParticleState, context: StepContext
    ) -> tuple[ParticleState, StepContext]:
        state, context = super().initialize_functional_state_and_context(state, context)
        if self._metadata_key in context.metadata:
            return state, context
        particles = state.particles
        position, _ = self._fit_bijection(particles, particles, state.weights).forward(particles)
        return state, context.with_metadata(**{self._metadata_key: _initial_tuning(position)})

    def move(self, chains: Chains, space: Space, reference: Reference, key: Key) -> Moved:
        xp = backend.namespace(chains.position)
        tuning: Any = space.context.metadata.get(self._metadata_key)
        size, ndim = chains.position.shape
        shape = (_num_components(min(size, reference.position.shape[0]), ndim), ndim)
        if tuning is None or tuning["fits"][0]["means"].shape != shape:
            # An earlier step has changed the number of particles or of coordinates.
            tuning = _initial_tuning(xp.concat([chains.position, reference.position]))
        units = tuning["units"][:, None]
        others = backend.contiguous(reference.position.T) / units
        components, mixture, key = _fit(tuning, others, reference, key)
        whitener = xp.linalg.inv(cholesky(mixtures.pooled_covariance(components))) / units.T
        mixing = Mixing(chains, reference, whitener)
        sweeper = _Sweeper(space, mixture, others, units, mixing, self.target_acceptance)
        draws, key = random.uniform(key, chains.log_density.shape, others)
        labels = sweeper.locate(backend.contiguous(chains.position.T) / units, draws)
        chains, (_, proposals), key = self.repeat(
            sweeper.sweep, chains, (labels, tuning["proposals"]), key, reference, mixing
        )
        # The halves take turns, and each starts from its own last fit.
        fits = [tuning["fits"][1], components]
        tuning = tuning | {"fits": fits, "proposals": proposals, "age": tuning["age"] + 1}
        return chains, {self._metadata_key: tuning}, key


def _num_components(half_size: int, ndim: int) -> int:
    return mixtures.num_components(min(half_size, _MOST_FITTED_POINTS), ndim)


def _initial_tuning(position: Array) -> dict[str, Any]:
    size, ndim = position.shape
    sample = position[:: math.ceil(size / _MOST_FITTED_POINTS), :]
    on_host = backend.to_numpy(sample)
    # The quartiles give a scale even to a Cauchy prior.
    lower, upper = np.quantile(on_host, [0.25, 0.75], axis=0)
    spread = np.where(upper > lower, upper - lower, np.ptp(on_host, axis=0))
    if not spread.all():
        raise ArgumentError(
            f"Coordinate {int(np.argmin(spread))} is the same in all the particles, so proposals "
            "have no scale. Draw the particles from the prior, and leave fixed values out of them."
        )
    units = backend.asarray(spread, position)
    components = mixtures.initial_components((sample / units).T, _num_components(size // 2, ndim))
    return {
        "units": units,
        "fits": [components, components],
        "age": backend.integer(0, position),
        "proposals": {
            "gain": backend.full(3, 1.0, position),
            "cost": backend.full(3, 1.0, position),
            "log_steps": backend.asarray([0.0, -0.7, -0.3], position),
        },
    }


def _fit(
    tuning: dict[str, Any], others: Array, reference: Reference, key: Key
) -> tuple[mixtures.Components, Mixture, Key]:
    xp = backend.namespace(others)
    points, weights, distinct = _training_set(others, reference)
    fewest = xp.where(tuning["age"] < 2, _FIRST_FIT_STEPS, xp.ones_like(tuning["age"]))

    def improve(held: tuple[Array, Array, Any, Key]) -> tuple[Array, Array, Any, Key]:
        done, _, components, key = held
        direction, key = random.normal(key, others.shape[:1], points)
        components, reassigned = mixtures.reassign_spare(components, direction)
        return done + 1, reassigned, mixtures.refine(components, points, weights, distinct), key

    _, _, components, key = backend.while_loop(
        lambda held: (held[0] < fewest) | (held[1] & (held[0] < fewest + _MOST_EXTRA_FIT_STEPS)),
        improve,
        (xp.zeros_like(fewest), backend.flag(False, points), tuning["fits"][0], key),
        points,
    )
    return components, mixtures.with_radial_law(components, points, weights, distinct), key


def _training_set(others: Array, reference: Reference) -> tuple[Array, Array, Array]:
    """The points to fit, their weights, and their effective sample size."""
    xp = backend.namespace(others)
    ndim, size = others.shape
    stride = math.ceil(size / max(_MOST_FITTED_POINTS, 4 * ndim**2))
    points, weights = others[:, ::stride], reference.weights[::stride] + 1e-30
    num_different = count_different(points.T)
    order, weights = mixtures.favour_best(weights, reference.log_likelihood[::stride], ndim)
    distinct = xp.minimum(xp.astype(num_different, weights.dtype), 1 / (weights @ weights))
    return xp.take(points, order, axis=1), weights, distinct


class _Labels(NamedTuple):
    """Each chain's component, its whitened position there, and the mixture's log density."""

    component: Array
    whitened: Array
    log_density: Array


class _Sweeper:
    """Makes the sweeps of one half, with a mixture fitted to the other."""

    def __init__(
        self,
        space: Space,
        mixture: Mixture,
        others: Array,
        units: Array,
        mixing: Mixing,
        target_acceptance: float,
    ) -> None:
        self._space, self._mixture, self._others = space, mixture, others
        self._units, self._mixing, self._target_acceptance = units, mixing, target_acceptance
        self._xp = xp = backend.namespace(others)
        order = backend.arange(mixture.weights.shape[0], others)
        self._running_sum = xp.astype(order[:-1, None] >= order, others.dtype)
        self._index_dtype = order.dtype
        self._companions = backend.contiguous(others.T)
        self._last_row = backend.asarray(others.shape[1] - 1, order)

    def _draw_component(self, shares: Array, draws: Array) -> Array:
        xp = self._xp
        passed = xp.astype(self._running_sum @ shares < draws, draws.dtype)
        return xp.astype(backend.sum_rows(passed), self._index_dtype)

    def locate(
        self, points: Array, draws: Array, known: Array | None = None, where: Array | None = None
    ) -> _Labels:
        """Label the points: `known` where `where` holds, and elsewhere a draw given the point."""
        whitened = self._mixture.whiten(points)
        shares, log_density = mixtures.responsibilities(self._mixture.log_terms(whitened))
        component = self._draw_component(shares, draws)
        if known is not None:
            component = self._xp.where(where, known, component)
        return _Labels(component, backend.choose_columns(whitened, component), log_density)

    def sweep(
        self, chains: Chains, carried: tuple[_Labels, dict[str, Array]], key: Key
    ) -> tuple[Chains, Any, Key]:
        xp, (labels, proposals) = self._xp, carried
        ndim, size = labels.whitened.shape
        draws, key = random.uniform(key, (4, size), self._others)
        noise, key = random.proposal_noise(key, (ndim, size), draws)
        for_kind, for_component, first, second = (draws[row, :] for row in range(4))
        shares, steps = _shares(proposals), xp.exp(proposals["log_steps"])
        is_fresh = for_kind < shares[_FRESH]
        is_difference = for_kind > 1 - shares[_DIFFERENCE]

        fresh_component = self._draw_component(self._mixture.weights[:, None], for_component)
        component = xp.where(is_fresh, fresh_component, labels.component)
        step = xp.where(is_fresh, steps[_FRESH], steps[_LOCAL])
        whitened = self._crank_nicolson(labels.whitened, step, noise, first)
        within = backend.choose_columns(self._mixture.unwhiten(whitened), component)
        across = chains.position.T / self._units + self._difference(
            steps[_DIFFERENCE], noise, first, second
        )
        proposed = xp.where(is_difference, across, within)

        found = self.locate(proposed, for_component, component, ~is_difference)
        log_hastings = xp.where(is_difference, 0.0, labels.log_density - found.log_density)
        before = chains
        chains, decision, key = self._space.metropolis(
            chains, (proposed * self._units).T, log_hastings, key
        )
        labels = _Labels(
            *(xp.where(decision.accepted, *pair) for pair in zip(found, labels, strict=True))
        )
        kinds = xp.stack([is_fresh, ~(is_fresh | is_difference), is_difference])
        gained = self._mixing.gain(before, chains)
        return (
            chains,
            (labels, _learn(proposals, kinds, decision, gained, self._target_acceptance)),
            key,
        )

    def _crank_nicolson(self, whitened: Array, step: Array, noise: Array, draws: Array) -> Array:
        """A move that preserves the component's law. A step of one forgets the start."""
        xp, ndim = self._xp, whitened.shape[0]
        radius = xp.sqrt(backend.sum_rows(whitened * whitened) + 1e-30)
        kept = xp.sqrt((1 - step * step) * ndim) / radius
        direction = kept * whitened + step * noise
        walked = self._mixture.radius_quantile(xp.log(radius)) + step * (2 * draws - 1)
        reflected = 1 - xp.abs(1 - xp.abs(walked))
        length = xp.sqrt(backend.sum_rows(direction * direction) + 1e-30)
        return direction * (self._mixture.radius(reflected) / length)

    def _difference(self, step: Array, noise: Array, first: Array, second: Array) -> Array:
        xp, (size, ndim) = self._xp, self._companions.shape
        rows = xp.astype(xp.concat([first, second]) * size, self._index_dtype)
        ends = xp.take(self._companions, xp.minimum(rows, self._last_row), axis=0).T
        differences = ends[:, : first.shape[0]] - ends[:, first.shape[0] :]
        # One step in ten is the whole difference, which carries a particle from mode to mode.
        jitter = noise[0, :]
        scale = xp.where(
            jitter > 1.28, 1.0, step * random_walk_scale(2 * ndim) * xp.exp(jitter / 2)
        )
        # Copies differ by nothing. Steps of every size then get a collapsed population moving.
        blind = xp.exp(-12 * (first * 1024 % 1))
        return xp.where(differences[0, :] == 0, blind * noise, scale * differences)


def _shares(proposals: dict[str, Array]) -> Array:
    xp = backend.namespace(proposals["gain"])
    yields = (proposals["gain"] + 1e-12) / proposals["cost"]
    preference = (yields / xp.max(yields)) ** 2
    return _LEAST_SHARE + (1 - 3 * _LEAST_SHARE) * preference / xp.sum(preference)


def _learn(
    proposals: dict[str, Array], kinds: Array, decision: Decision, gained: Array, target: float
) -> dict[str, Array]:
    xp = backend.namespace(gained)
    kinds = xp.astype(kinds, gained.dtype)
    tried = xp.sum(kinds, axis=1)
    evaluated, accepted = (kinds @ xp.astype(mask, gained.dtype) for mask in decision)
    surplus = (accepted - target * tried) / (tried + 10)
    log_steps = proposals["log_steps"] + surplus * backend.asarray([0.0, 2.0, 2.0], gained)
    return {
        "gain": 0.7 * proposals["gain"] + kinds @ gained,
        "cost": 0.7 * proposals["cost"] + evaluated + _PROPOSAL_COST * tried + 1,
        "log_steps": xp.clip(log_steps, -25.0, 0.0),
    }
