"""SMC², after Chopin, Jacob and Papaspiliopoulos (2013).

Each parameter particle carries a filter, and is weighed by that filter's estimate of each new
emission's likelihood. When the weights grow uneven, the particles are resampled and moved by
particle Metropolis-Hastings. An emission that would leave too few of them enters by degrees, as a
rising power of its estimate, which is exact because the filters are part of the target.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sequince import weights
from sequince.arrays.arguments import require_count
from sequince.errors import ArgumentError, CollapseError, ReliabilityWarning
from sequince.progress import progress_bar
from sequince.statistics import resamplers
from sequince.steps.mutation.base import Mutation
from smcx.data import Array, ArrayLike
from smcx.display import brief
from smcx.parameters import exporting, overflow
from smcx.parameters.bank import FEWEST_PARTICLES, MOST_PARTICLES, Bank, Filters
from smcx.parameters.moves import Fit, Mixture
from smcx.parameters.posteriors import SMC2Posterior
from smcx.particle.feynman_kac import Criterion
from smcx.particle.filters import bootstrap_filter
from smcx.particle.lineage import Lineage
from smcx.particle.resampling import ResamplingFn, systematic
from smcx.tracing import keys
from smcx.tracing.staging import Callback, PyTree, compiled, describe, require_plain_call

_ESS_SHARE = 0.5
_MOST_SWEEPS = 30
_SHARE_MOVED = 0.8
_CORRELATION = 0.3
"""Moves stop at these. At 0.6 and 0.5, log Z is two error bars low with 25 parameters."""
_FEWEST_EFFECTIVE = 30
_RESTART_VARIANCE = 2.5
_TOLERABLE_UNDEFINED = 0.1


def smc2(
    key: jax.Array,
    model_fn: Callable[[PyTree], tuple[Callable[..., Any], ...]],
    log_prior_fn: Callable[[PyTree], Any],
    prior_sampler: Callable[[jax.Array, int], PyTree],
    emissions: ArrayLike,
    num_samples: int = 1000,
    *,
    num_particles: int | None = None,
    num_mcmc_steps: int | None = None,
    inputs: ArrayLike = None,
    filter_fn: Callable[..., Any] = bootstrap_filter,
    resampling_fn: ResamplingFn | str = systematic,
    resampling_threshold: float | Criterion = 0.5,
    progress: bool = True,
) -> SMC2Posterior:
    """Estimate the evidence, and the posterior of a PyTree of real parameters.

    `model_fn` and `log_prior_fn` are those of `pmmh`. `prior_sampler(key, num_samples)` draws from
    that prior, with a leading axis on each leaf. By default each filter's `num_particles` grows
    to keep the likelihood's noise low, and moves repeat until the parameters have decorrelated.
    """
    require_plain_call("smc2 tunes itself on the host")
    count = require_count("num_samples", num_samples)
    steps = None if num_mcmc_steps is None else require_count("num_mcmc_steps", num_mcmc_steps)
    prior = keys.stage_cloud("prior_sampler", prior_sampler, count)
    if any(leaf.dtype.kind != "f" for leaf in jax.tree.leaves(prior.output)):
        raise ArgumentError(f"prior_sampler must return floats; got {describe(prior.output)}.")
    example = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape[1:], float), prior.output)
    fewest = Mutation.fewest_particles(sum(leaf.size for leaf in jax.tree.leaves(example)))
    require_count("num_samples, for this many parameters,", count, minimum=fewest)
    filtering = emissions, inputs, filter_fn, resampling_fn, resampling_threshold
    bank = Bank(key, model_fn, log_prior_fn, example, *filtering)
    size = FEWEST_PARTICLES if num_particles is None else num_particles
    # Starting again is exact, where exchanging the filters of a running sampler adds noise.
    while True:
        bank.resize(count, size)
        draws = _draw(prior, bank.rng.integers(2**32, size=2, dtype=np.uint32))
        may_grow = num_particles is None and size < MOST_PARTICLES
        run = _Run(bank, np.asarray(draws, float), steps, may_grow)
        with progress_bar(progress, unit="emissions", total=bank.length) as bar:
            while run.time < bank.length and not run.is_too_noisy:
                run.assimilate()
                bar.update()
        if not run.is_too_noisy:
            return run.result()
        # The variance grows with the data, but early parameters overstate how fast.
        size = bank.particles_for(run.noise * min(bank.length / run.time, 2) / 1.5)


@compiled()
def _draw(prior: Callback, words: Array) -> Array:
    leaves = jax.tree.leaves(prior(words))
    return jnp.hstack([leaf.reshape(len(leaf), -1).astype(float) for leaf in leaves])


@dataclass
class _Run:
    """One pass over the emissions, with a fixed number of state particles."""

    bank: Bank
    draws: Array
    num_steps: int | None
    may_grow: bool
    time: int = 0
    noise: float = 0.0
    num_unmixed: int = 0
    undefined_share: float = 0.0
    mixture: Mixture = field(default_factory=Mixture)
    increments: list[float] = field(default_factory=list)
    sizes: list[float] = field(default_factory=list)
    acceptance_rates: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.filters = self.bank.run(self.draws, 1)
        if (is_outside := self.filters.log_prior == -np.inf).mean() > 0.01:
            raise ArgumentError(
                f"log_prior_fn is -inf at {is_outside.sum()} of prior_sampler's draws, such as "
                f"{brief(self.bank.params(self.draws[is_outside.argmax()]))}. They must describe "
                "the same distribution."
            )
        # Proposals fill every dimension, so their Hastings terms would be wrong for a constant.
        if (is_fixed := np.ptp(self.draws, axis=0) == 0).any():
            names = exporting.columns(self.bank.params(self.draws[0]), 0)[1]
            raise ArgumentError(
                f"prior_sampler never varies {names[is_fixed.argmax()]}. Leave a fixed value out "
                "of the parameters, and close over it in model_fn."
            )
        self.log_weights = np.full(len(self.draws), -math.log(len(self.draws)))
        self.lineage = Lineage.founded(self.log_weights)

    @property
    def is_too_noisy(self) -> bool:
        return self.may_grow and self.noise > _RESTART_VARIANCE

    def assimilate(self) -> None:
        if self.time:
            self.filters = self.bank.advance(self.filters, self.time)
        if self.time < 2:
            # The second emission is the first to follow a transition.
            self.undefined_share += self.filters.is_undefined.mean()
        self.time += 1
        power, increment, least, moves = 0.0, 0.0, math.inf, len(self.acceptance_rates)
        while power < 1:
            gains = self.filters.latest
            if (self.log_weights + gains).max() == -np.inf:
                if (is_undefined := self.filters.is_undefined).any():
                    position = self.filters.positions[is_undefined.argmax()]
                    raise overflow.undefined_at(self.bank, position)
                raise CollapseError(
                    f"Every filter had zero weight at step {self.time - 1}. Check that emission, "
                    "or use more particles, a guided filter or a wider prior."
                )
            remaining = np.float64(1 - power)
            rise = weights.temperature_increment(
                self.log_weights, gains, remaining, _ESS_SHARE, conditional=False
            )
            power = 1.0 if rise == remaining else power + float(rise)
            self.log_weights, total = weights.log_normalize(self.log_weights + rise * gains)
            increment, ess = increment + total, weights.ess(self.log_weights)
            least = min(least, ess)
            if power < 1 or ess < _ESS_SHARE * len(gains):
                self._rejuvenate(power)
        # Noise in the filters unbalances the weights too, so it cannot grow unnoticed for long.
        if self.time == self.bank.length or (self.may_grow and len(self.acceptance_rates) > moves):
            self.noise = self.bank.noise(self.filters.positions[self._choose()], self.time)
        self.increments.append(increment)
        self.sizes.append(least)

    def _choose(self) -> Array:
        """The indices of an equally weighted sample."""
        return resamplers.systematic(self.bank.rng, np.exp(self.log_weights), len(self.draws))[0]

    def _rejuvenate(self, power: float) -> None:
        ancestors, count = self._choose(), len(self.draws)
        self.lineage = self.lineage.resampled(np.exp(self.log_weights), ancestors)
        self.log_weights = np.full(count, -math.log(count))
        first = filters = self.filters.take(ancestors)
        rates, has_moved = [], np.zeros(count, bool)
        for sweep in range(self.num_steps or _MOST_SWEEPS):
            # Each half moves by a fit to the other: one that has seen a particle biases log Z.
            fits = [Fit.of(half) for half in np.array_split(filters.positions, 2)[::-1]]
            filters, moved = self.mixture.move(self.bank, filters, fits, self.time, power)
            self.mixture.adapt()
            rates.append(moved.mean())
            has_moved |= moved
            if self.num_steps is None and _has_mixed(first, filters, has_moved, sweep):
                break
        self.num_unmixed += self.num_steps is None and has_moved.mean() < 0.5
        self.filters = filters
        self.acceptance_rates.append(float(np.mean(rates)))

    def result(self) -> SMC2Posterior:
        if self.bank.undefined:
            typical = self.filters.take(self.bank.rng.permutation(self._choose()))
            overflow.require_harmless(self.bank, typical, typical.positions.std(axis=0))
        problems = self.bank.noise_problems(self.noise)
        if self.undefined_share > _TOLERABLE_UNDEFINED:
            problems.append(
                f"A log density was NaN for {self.undefined_share:.0%} of the prior's draws, which "
                "count as zero likelihood. If the model is not defined there, leave them out of "
                "the prior, or the evidence is too low."
            )
        if (least := min(self.sizes)) < min(_FEWEST_EFFECTIVE, len(self.draws) / 5):
            problems.append(
                f"Step {self.sizes.index(least)} ruled out all but {least:.0f} of the samples, so "
                "the posterior may be too narrow. Raise num_samples."
            )
        if self.num_unmixed:
            problems.append(
                f"After {self.num_unmixed} resamplings most parameters did not move. Raise "
                "num_samples, or choose parameters that are less strongly dependent."
            )
        if problems:
            warnings.warn(" ".join(problems), ReliabilityWarning, stacklevel=3)
        return SMC2Posterior(
            params=self.bank.params(self.filters.positions),
            log_weights=jnp.asarray(self.log_weights),
            marginal_loglik=jnp.asarray(math.fsum(self.increments)),
            marginal_loglik_variance=self.lineage.total_variance(np.exp(self.log_weights)),
            log_evidence_increments=jnp.asarray(np.array(self.increments)),
            final_states=jax.tree.map(jnp.asarray, self.bank.draw_states(self.filters)),
            ess=jnp.asarray(np.array(self.sizes)),
            acceptance_rates=jnp.asarray(np.array(self.acceptance_rates)),
            num_particles=self.bank.num_particles,
            loglik_variance=self.noise,
        )


def _has_mixed(first: Filters, now: Filters, has_moved: Array, sweep: int) -> bool:
    """Whether most particles have moved, and (waived in time, for separate modes) far enough."""
    travelled = np.square(now.positions - first.positions).mean(axis=0)
    # Independent draws would have travelled twice the variance.
    is_far = (travelled >= 2 * (1 - _CORRELATION) * now.positions.var(axis=0)).all()
    return bool(has_moved.mean() >= _SHARE_MOVED and (is_far or sweep >= _MOST_SWEEPS // 2))
