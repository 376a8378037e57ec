"""Particle marginal Metropolis-Hastings."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from sequince.arrays.arguments import require_count, require_memory
from sequince.errors import ArgumentError, CollapseError, ReliabilityWarning
from sequince.progress import progress_bar
from sequince.statistics.autocorrelation import summed_autocovariance
from smcx.data import Array, ArrayLike, as_array
from smcx.display import brief
from smcx.parameters import overflow
from smcx.parameters.bank import FEWEST_PARTICLES, Bank
from smcx.parameters.posteriors import PMMHPosterior
from smcx.parameters.warm_up import warm_up
from smcx.particle.feynman_kac import Criterion
from smcx.particle.filters import bootstrap_filter
from smcx.particle.resampling import ResamplingFn, systematic
from smcx.tracing.staging import PyTree, num_bytes, require_plain_call

_FEWEST_EFFECTIVE = 100


def pmmh(
    key: jax.Array,
    model_fn: Callable[[PyTree], tuple[Callable[..., Any], ...]],
    log_prior_fn: Callable[[PyTree], Any],
    initial_params: PyTree,
    emissions: ArrayLike,
    num_samples: int = 1000,
    *,
    num_chains: int = 4,
    num_warmup: int | None = None,
    num_particles: int | None = None,
    inputs: ArrayLike = None,
    filter_fn: Callable[..., Any] = bootstrap_filter,
    resampling_fn: ResamplingFn | str = systematic,
    resampling_threshold: float | Criterion = 0.5,
    progress: bool = True,
) -> PMMHPosterior:
    """Sample the posterior of a PyTree of real parameters, with `num_samples` in each chain.

    `model_fn(params)` returns the callbacks of `filter_fn`, in order. `log_prior_fn(params)` is
    -inf wherever the model is not defined. The chains start at `initial_params`, and tune their
    proposals and, unless it is given, `num_particles` during `num_warmup` steps that are not kept.
    """
    require_plain_call("pmmh tunes itself on the host")
    length = require_count("num_samples", num_samples)
    count = require_count("num_chains", num_chains)
    example = _as_params(initial_params)
    point = np.asarray(ravel_pytree(example)[0], float)
    if num_warmup is None:
        num_warmup = (1200 + 200 * len(point)) // min(count, 4)
    num_warmup = require_count("num_warmup", num_warmup, minimum=32)
    filtering = emissions, inputs, filter_fn, resampling_fn, resampling_threshold
    bank = Bank(key, model_fn, log_prior_fn, example, *filtering)
    bank.resize(count, FEWEST_PARTICLES if num_particles is None else num_particles)
    start = np.tile(point, (count, 1))
    first = bank.run(start, bank.length)
    if first.log_prior[0] == -np.inf:
        raise ArgumentError(f"log_prior_fn is -inf at initial_params = {brief(example)}.")
    if first.is_undefined.all():
        raise overflow.undefined_at(bank, point)
    # Python's own objects take most of the room for each step.
    size = 3 * (start.nbytes + num_bytes(bank.draw_states(first))) + 1000
    require_memory(length * size, f"Keeping {length:,} samples of each chain", "Ask for fewer.")

    with progress_bar(progress, unit="steps", total=num_warmup + length) as bar:
        chains, fit, mixture = warm_up(bank, start, num_warmup, resize=not num_particles, bar=bar)
        if (chains.log_likelihood() == -np.inf).any():
            raise CollapseError(
                "A chain found no parameters at which the filter kept any weight. Start nearer to "
                "the data, or use more particles or a guided filter."
            )
        spread = fit.points.std(axis=0)
        overflow.require_harmless(bank, chains, spread)
        variance, draws = bank.noise(chains.positions, bank.length), []
        for _ in range(length):
            chains, moved = mixture.move(bank, chains, [fit], bank.length)
            draws.append(
                (chains.positions, chains.log_likelihood(), bank.draw_states(chains), moved)
            )
            bar.update()
    overflow.require_harmless(bank, chains, spread)
    positions, logliks, states, moved = jax.tree.map(lambda *rows: np.stack(rows, 1), *draws)
    sizes = _effective_sizes(positions)
    _warn(sizes.min(), bank.noise_problems(variance))
    return PMMHPosterior(
        params=bank.params(positions),
        log_likelihoods=jnp.asarray(logliks),
        final_states=jax.tree.map(jnp.asarray, states),
        ess=bank.params(sizes),
        acceptance_rates=jnp.asarray(moved.mean(axis=1)),
        num_particles=bank.num_particles,
        loglik_variance=variance,
    )


def _as_params(params: PyTree) -> PyTree:
    def convert(leaf: ArrayLike) -> Array:
        return jnp.asarray(as_array("Each leaf of initial_params", leaf), float)

    params = jax.tree.map(convert, params)
    flat = ravel_pytree(params)[0]
    if flat.size == 0 or not np.isfinite(flat).all():
        raise ArgumentError(f"initial_params must hold finite numbers; got {brief(params)}.")
    return params


def _effective_sizes(positions: Array) -> Array:
    """For each parameter of (chain, step, parameter). Chains that stay apart lower it."""
    count, length, _ = positions.shape
    deviations = (positions - positions.mean(axis=(0, 1))).transpose(2, 0, 1)
    variances = np.square(deviations).mean(axis=(1, 2))
    totals = np.maximum(summed_autocovariance(deviations), variances)
    has_moved = np.ptp(positions, axis=(0, 1)) > 0
    return count * length * np.divide(variances, totals, where=has_moved, out=np.zeros_like(totals))


def _warn(ess: float, problems: list[str]) -> None:
    if ess < _FEWEST_EFFECTIVE:
        problems.append(
            f"One parameter has only {ess:.0f} effective samples. Raise num_samples and "
            "num_warmup, or use smc2 if the posterior may have several modes."
        )
    if problems:
        warnings.warn(" ".join(problems), ReliabilityWarning, stacklevel=3)
