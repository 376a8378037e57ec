"""SMC²: the evidence of a state-space model, and the posterior of its parameters."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from sequince import ParticleState, SMCResult, random, read_checkpoint
from sequince.arrays.arguments import require_count
from sequince.arrays.types import HostArray, Seed
from sequince.errors import ArgumentError
from sequince.progress import ProgressCallback
from sequince.results import announced
from sequince.steps import When
from sequince.storage.files import PathLike
from smcx.data import ArrayLike, as_data
from smcx.parameters import pytrees
from smcx.parameters.bank import FEWEST_PARTICLES, Bank, ModelFn
from smcx.parameters.pipelines import run_pipeline
from smcx.parameters.posteriors import SMC2Posterior, noise_warnings
from smcx.parameters.smc2_steps import Assimilate, ResampleMove, Supervise, is_uneven
from smcx.particle.feynman_kac import Criterion
from smcx.particle.filters import bootstrap_filter
from smcx.particle.plans import Filter, LogDensity
from smcx.particle.resampling import ResamplingFn, systematic
from smcx.tracing import keys
from smcx.tracing.precision import in_precision
from smcx.tracing.staging import PyTree, describe, require_plain_call

_KIND = "SMC2 checkpoint"
_MOST_SWEEPS = 50
"""Filters that need more are too noisy, and more state particles would cost less."""
_FEWEST_EFFECTIVE = 30
_TOLERABLE_UNDEFINED = 0.1


def smc2(
    key: Seed,
    model_fn: ModelFn,
    log_prior_fn: LogDensity,
    prior_sampler: Callable[[jax.Array, int], PyTree],
    emissions: ArrayLike,
    num_samples: int = 1000,
    *,
    num_particles: int | None = None,
    num_mcmc_steps: int | None = None,
    inputs: ArrayLike = None,
    filter_fn: Filter = bootstrap_filter,
    resampling_fn: ResamplingFn | str = systematic,
    resampling_threshold: float | Criterion = 0.5,
    checkpoint: PathLike | None = None,
    progress: bool = True,
    callback: ProgressCallback | None = None,
) -> SMC2Posterior:
    """Estimate the evidence of a state-space model, and the posterior of its parameters.

    The method is SMC² (Chopin, Jacob and Papaspiliopoulos, 2013). It cannot run under `jit`.

    Args:
        key: An integer, a NumPy `Generator` or a JAX key.
        model_fn: From a PyTree of real parameters to the callbacks of `filter_fn`, in order.
        log_prior_fn: From the parameters to one number. It is -inf where the model is not defined.
        prior_sampler: `prior_sampler(key, n)` draws from that prior, with a leading axis of n on
            each leaf. It must vary every parameter.
        emissions: Shape (T,) or (T, ...), with NaN for gaps.
        num_samples: The number of parameter particles.
        num_particles: State particles in each filter. By default, enough to keep its noise low.
        num_mcmc_steps: Moves after each resampling. By default, until the parameters decorrelate.
        inputs: Shape (T,) or (T, ...), as for the filter.
        filter_fn: `bootstrap_filter`, `auxiliary_filter` or `guided_filter`.
        resampling_fn: As for the filter.
        resampling_threshold: As for the filter.
        checkpoint: A folder to save the run in. The same call goes on from it.
        progress: Show a bar on a terminal, and elsewhere log a long run.
        callback: A function that is given a `sequince.Progress` now and then.

    Returns:
        The weighted `params`, with leaves of shape (num_samples, ...), and the `log_evidence`.

    Examples:
        >>> import jax.random as jr, smcx
        >>> from jax.scipy.stats import norm
        >>> def model(mean):
        ...     return (
        ...         lambda key, count: jr.normal(key, (count,)),
        ...         lambda key, state: jr.normal(key),
        ...         lambda emission, state: norm.logpdf(emission[0], mean + state),
        ...     )
        >>> cloud = smcx.smc2(0, model, norm.logpdf, lambda key, n: jr.normal(key, (n,)), [1, 2, 2])
        >>> abs(cloud.log_evidence + 5.255) < 4 * cloud.log_evidence_error < 0.2
        True
    """
    require_plain_call("smc2 tunes itself on the host")
    seed, count = random.as_seed(key, "key"), require_count("num_samples", num_samples)
    size = None if num_particles is None else require_count("num_particles", num_particles)
    steps = None if num_mcmc_steps is None else require_count("num_mcmc_steps", num_mcmc_steps)
    data = as_data(emissions, inputs)

    def run() -> SMC2Posterior:
        prior = keys.stage_cloud("prior_sampler", prior_sampler, count)
        if any(leaf.dtype.kind != "f" for leaf in jax.tree.leaves(prior.output)):
            raise ArgumentError(f"prior_sampler must return floats; got {describe(prior.output)}.")
        example = jax.tree.map(lambda leaf: np.zeros(leaf.shape[1:]), prior.output)
        names = pytrees.names(example)
        fewest = ResampleMove.fewest_particles(len(names))
        require_count("num_samples, for this many parameters,", count, minimum=fewest)
        options = filter_fn, resampling_fn, resampling_threshold
        bank = Bank(model_fn, log_prior_fn, example, count, data, *options)
        moves = ResampleMove(bank, num_steps=steps, max_steps=_MOST_SWEEPS)
        supervise = Supervise(bank, prior, moves, size is None)

        def start() -> tuple[ParticleState, dict[str, Any]]:
            state, context = supervise.start(np.random.default_rng(seed), size or FEWEST_PARTICLES)
            return state, context.metadata | {"example": pytrees.to_plain(example)}

        settings = {"key": seed, "names": names, "num_samples": count, "num_particles": size}
        pipeline = [Assimilate(bank), When(is_uneven, moves), supervise]
        found = run_pipeline(
            pipeline, start, settings, checkpoint, _KIND, bank, progress=progress, callback=callback
        )
        posterior = _posterior(found, example)
        # The metadata holds plain data, without the caller's own classes.
        states = pytrees.with_leaves(bank.state, jax.tree.leaves(posterior.final_states))
        return replace(posterior, final_states=states)

    return announced(in_precision(run, data))


def load_checkpoint(path: PathLike) -> SMC2Posterior | SMCResult:
    """The result of a finished run. One that is not finished comes as the core's result."""
    found = read_checkpoint(path)
    example = pytrees.from_plain(found.context.metadata["example"])
    if found.complete:
        return _posterior(found, example)
    return replace(found, saved_names=pytrees.names(example))


def _posterior(found: SMCResult, example: PyTree) -> SMC2Posterior:
    metadata = found.context.metadata
    attempt = replace(found, output_log=found.outputs[metadata.get("first_iteration", 0) :])
    times = np.array(attempt.history("time"))
    least_ess = np.minimum.reduceat(attempt.history("ess"), np.unique(times, return_index=True)[1])
    return SMC2Posterior(
        params=pytrees.unflatten(example, np.asarray(found.state.particles)),
        names=pytrees.names(example),
        log_weights=np.asarray(found.state.log_weights),
        marginal_loglik=np.float64(found.log_evidence()),
        marginal_loglik_variance=np.float64(found.log_evidence_error() ** 2),
        log_evidence_increments=np.bincount(times, attempt.history("increment")),
        final_states=pytrees.from_plain(metadata["final_states"]),
        ess=least_ess,
        acceptance_rates=np.array(attempt.history("acceptance_rate")),
        num_particles=metadata["num_particles"],
        loglik_variance=metadata["loglik_variance"],
        warnings=tuple(_warnings(attempt, times, least_ess)),
    )


def _warnings(attempt: SMCResult, times: HostArray, least_ess: HostArray) -> Iterator[str]:
    metadata = attempt.context.metadata
    yield from noise_warnings(metadata["loglik_variance"], metadata["num_particles"])
    # The second emission is the first to follow a transition.
    if (
        share := np.sum(attempt.history("undefined_share"), where=times < 2)
    ) > _TOLERABLE_UNDEFINED:
        yield (
            f"A log density was NaN for {share:.0%} of the prior's draws, which count as zero "
            "likelihood. If the model is not defined there, leave them out of the prior, or the "
            "evidence is too low."
        )
    if least_ess.min() < min(_FEWEST_EFFECTIVE, attempt.state.num_particles / 5):
        yield (
            f"Step {least_ess.argmin()} ruled out all but {least_ess.min():.0f} of the samples, so "
            "the posterior may be too narrow. Raise num_samples."
        )
    if stuck := sum(attempt.history("hit_sweep_limit")):
        yield (
            f"After {stuck} resamplings the parameters did not decorrelate. Raise num_samples, or "
            "choose parameters that are less strongly dependent."
        )
