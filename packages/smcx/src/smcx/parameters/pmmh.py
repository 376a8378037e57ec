"""Particle marginal Metropolis-Hastings."""

import time
from dataclasses import dataclass, field, replace
from typing import Any, cast

import jax
import numpy as np

from sequince import ParticleState, SMCResult, StepContext, random, read_checkpoint
from sequince.arrays.arguments import require_count, require_memory
from sequince.arrays.types import HostArray, Key, Seed
from sequince.errors import ArgumentError, CollapseError, MemoryLimitError, ResultError
from sequince.progress import ProgressCallback, Reporter
from sequince.results import announced
from sequince.statistics.autocorrelation import summed_autocovariance
from sequince.steps import SMCStep, StepResult
from sequince.storage.files import PathLike
from smcx.data import ArrayLike, as_data
from smcx.display import brief
from smcx.parameters import overflow, pytrees, warm_up
from smcx.parameters.bank import FEWEST_PARTICLES, Bank, ModelFn
from smcx.parameters.pipelines import run_pipeline
from smcx.parameters.posteriors import PMMHPosterior, noise_warnings
from smcx.parameters.warm_up import Chains
from smcx.particle.feynman_kac import Criterion
from smcx.particle.filters import bootstrap_filter
from smcx.particle.plans import Filter, LogDensity
from smcx.particle.resampling import ResamplingFn, systematic
from smcx.tracing.precision import in_precision
from smcx.tracing.staging import PyTree, num_bytes, require_plain_call

_BLOCK_STEPS, _BLOCK_SECONDS = 32, 1.0
_FEWEST_EFFECTIVE, _WANTED_EFFECTIVE = 100, 400
_FIRST_LENGTH, _MOST_LENGTH = 1000, 20_000
_KIND = "PMMH checkpoint"


def pmmh(
    key: Seed,
    model_fn: ModelFn,
    log_prior_fn: LogDensity,
    initial_params: PyTree,
    emissions: ArrayLike,
    num_samples: int | None = None,
    *,
    num_chains: int = 4,
    num_warmup: int | None = None,
    num_particles: int | None = None,
    inputs: ArrayLike = None,
    filter_fn: Filter = bootstrap_filter,
    resampling_fn: ResamplingFn | str = systematic,
    resampling_threshold: float | Criterion = 0.5,
    checkpoint: PathLike | None = None,
    progress: bool = True,
    callback: ProgressCallback | None = None,
) -> PMMHPosterior:
    """Sample the posterior of a state-space model's parameters, with chains that tune themselves.

    The method is particle marginal Metropolis-Hastings (Andrieu, Doucet and Holenstein, 2010). It
    cannot run under `jit`.

    Args:
        key: An integer, a NumPy `Generator` or a JAX key.
        model_fn: From a PyTree of real parameters to the callbacks of `filter_fn`, in order.
        log_prior_fn: From the parameters to one number. It is -inf where the model is not defined.
        initial_params: Where every chain starts.
        emissions: Shape (T,) or (T, ...), with NaN for gaps.
        num_samples: The length of each chain, after warm-up. By default 1,000, or as many more, up
            to 20,000, as give every parameter 400 effective samples.
        num_chains: The number of chains.
        num_warmup: Tuning steps, which are not kept. By default 300, and 50 for each parameter.
        num_particles: State particles in each filter. By default, enough to keep its noise low.
        inputs: Shape (T,) or (T, ...), as for the filter.
        filter_fn: `bootstrap_filter`, `auxiliary_filter` or `guided_filter`.
        resampling_fn: As for the filter.
        resampling_threshold: As for the filter.
        checkpoint: A folder to save the run in. The same call goes on from it, and one with a
            larger `num_samples` lengthens the chains.
        progress: Show a bar on a terminal, and elsewhere log a long run.
        callback: A function that is given a `sequince.Progress` now and then.

    Returns:
        The chains. The leaves of `params` have shape (num_chains, num_samples, ...).

    Examples:
        >>> import jax.random as jr, smcx
        >>> from jax.scipy.stats import norm
        >>> def model(params):
        ...     return (
        ...         lambda key, count: jr.normal(key, (count,)),
        ...         lambda key, state: jr.normal(key),
        ...         lambda emission, state: norm.logpdf(emission[0], params["mean"] + state),
        ...     )
        >>> chains = smcx.pmmh(0, model, lambda p: norm.logpdf(p["mean"]), {"mean": 0}, [1, 2, 2])
        >>> chains.params["mean"].shape, round(float(chains["mean"].mean()), 1)
        ((4, 1000), 1.0)
    """
    require_plain_call("pmmh tunes itself on the host")
    seed = random.as_seed(key, "key")
    least = _FIRST_LENGTH if num_samples is None else require_count("num_samples", num_samples)
    most = _MOST_LENGTH if num_samples is None else least
    count = require_count("num_chains", num_chains)
    size = None if num_particles is None else require_count("num_particles", num_particles)
    example, point = pytrees.as_start(initial_params)
    if num_warmup is None:
        num_warmup = (1200 + 200 * len(point)) // min(count, 4)
    edges = warm_up.schedule(require_count("num_warmup", num_warmup, minimum=32), len(point))
    data = as_data(emissions, inputs)
    settings = {"key": seed, "names": pytrees.names(initial_params), "num_warmup": edges}
    settings |= {"initial_params": point.tolist(), "num_chains": count, "num_particles": size}

    def sample() -> PMMHPosterior:
        options = filter_fn, resampling_fn, resampling_threshold
        bank = Bank(model_fn, log_prior_fn, example, count, data, *options)
        bank.resize(size or FEWEST_PARTICLES)
        row_bytes = 3 * count * (point.nbytes + num_bytes(bank.state) + 9)

        def start() -> tuple[ParticleState, dict[str, Any]]:
            chains, state = _start(bank, point), jax.tree.map(lambda _: 0, bank.state)
            metadata = {"chains": chains.to_plain(), "examples": pytrees.to_plain((example, state))}
            return ParticleState(chains.filters.positions), metadata

        def require_room(length: int) -> None:
            request = f"Keeping {length:,} samples of each chain"
            require_memory(length * row_bytes, request, "Ask for fewer.")

        found, length = None, least
        require_room(length)
        with Reporter(progress, callback, unit="steps") as bar:
            while True:
                bar.total = end = edges[-1] + length
                steps = [_Sample(bank, end, bar)]
                found = run_pipeline(steps, start, settings, checkpoint, _KIND, bank, earlier=found)
                chains = _posterior(found, example, bank.state, length)
                shortfall = _WANTED_EFFECTIVE / max(pytrees.flatten(chains.ess).min(), 1)
                # Chains that barely move would not get there, and their warning says so.
                if shortfall <= 1 or length == most or shortfall * length > 4 * most:
                    return chains
                length = min(round(length * np.clip(shortfall, 1.1, 1.5)), most)
                try:
                    require_room(length)
                except MemoryLimitError:
                    return chains

    return announced(in_precision(sample, data))


def load_checkpoint(path: PathLike) -> PMMHPosterior:
    """The samples that a run has saved so far."""
    found = read_checkpoint(path)
    if not any(found.records("moved")):
        raise ResultError(f"The chains in {path} are still warming up, and have no samples yet.")
    chains = _posterior(found, *pytrees.from_plain(found.context.metadata["examples"]))
    if found.complete:
        return chains
    doubt = f"The run is not finished: each chain has {chains.log_likelihoods.shape[1]:,} samples."
    return replace(chains, complete=False, warnings=(doubt, *chains.warnings))


def _start(bank: Bank, point: HostArray) -> Chains:
    filters, params = (
        bank.run(None, np.tile(point, (bank.num_filters, 1)), bank.length),
        bank.params(point),
    )
    if filters.log_prior[0] == -np.inf:
        raise ArgumentError(f"log_prior_fn is -inf at initial_params = {brief(params)}.")
    if filters.is_undefined.all():
        raise overflow.undefined_at(bank, point)
    return warm_up.start(filters, bank.num_particles)


@dataclass(frozen=True, eq=False)
class _Sample(SMCStep):
    """Makes a few steps of the chains in the metadata, until they have made `end`.

    Its output is their draws. One step at a time would cost the runner as much as a small filter.
    """

    saved_name = "SamplePMMH"

    bank: Bank = field(compare=False)
    end: int = field(compare=False)
    bar: Reporter = field(compare=False)

    def initialize_functional_state_and_context(
        self, state: ParticleState, context: StepContext
    ) -> tuple[ParticleState, StepContext]:
        # A finished run goes on if it is asked for more.
        self.bar.resume_at(step := context.metadata["chains"]["step"])
        return state, context.replace(stop_requested=np.bool_(step >= self.end))

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        chains, draws = Chains.from_plain(context.metadata["chains"]), []
        self.bank.resize(chains.num_particles)
        stop, deadline = (
            min(chains.step + _BLOCK_STEPS, self.end),
            time.monotonic() + _BLOCK_SECONDS,
        )
        while chains.step < stop and time.monotonic() < deadline:
            chains, draw = _step(self.bank, chains, context.metadata["settings"])
            draws += [draw] if draw else []
            self.bar.describe(stage="sampling" if draw else "warming up")
            self.bar.update()
        if chains.step == self.end:
            _require_sound(cast(np.random.Generator, key), self.bank, chains)
            context = context.request_stop()
        output = jax.tree.map(lambda *rows: np.stack(rows, 1), *draws) if draws else None
        state = state.replace(particles=chains.filters.positions)
        return state, context.with_metadata(chains=chains.to_plain()), key, output


def _step(bank: Bank, chains: Chains, settings: dict[str, Any]) -> tuple[Chains, PyTree]:
    """The chains one step on, and their draw unless they are warming up."""
    # Each step has random numbers of its own, so it does not matter where the blocks end.
    rng = np.random.default_rng(np.random.SeedSequence(settings["key"], spawn_key=(chains.step,)))
    if chains.step < (edges := settings["num_warmup"])[-1]:
        may_resize = settings["num_particles"] is None
        chains = warm_up.tune(rng, bank, chains, edges, may_resize=may_resize)
        if chains.step == edges[-1] - 1:
            variance = bank.noise(rng, chains.filters.positions, bank.length)
            chains = chains._replace(loglik_variance=variance, window=np.empty(0))
            _require_sound(rng, bank, chains)
        return chains._replace(step=chains.step + 1), None
    chains, moved = warm_up.move(rng, bank, chains)
    return chains._replace(step=chains.step + 1), {
        "positions": chains.filters.positions,
        "log_likelihoods": chains.filters.log_likelihood(),
        "final_states": bank.draw_states(rng, chains.filters),
        "moved": moved,
    }


def _require_sound(rng: np.random.Generator, bank: Bank, chains: Chains) -> None:
    if (chains.filters.log_likelihood() == -np.inf).any():
        raise CollapseError(
            "A chain found no parameters at which the filter kept any weight. Start nearer to "
            "the data, or use more particles or a guided filter."
        )
    overflow.require_harmless(rng, bank, chains.filters, chains.proposal.points.std(axis=0))


def _posterior(
    found: SMCResult, example: PyTree, state: PyTree, length: int | None = None
) -> PMMHPosterior:
    draws = jax.tree.map(lambda *blocks: np.hstack(blocks)[:, :length], *found.records("moved"))
    chains, sizes = found.context.metadata["chains"], effective_sizes(draws["positions"])
    doubts = noise_warnings(chains["loglik_variance"], chains["num_particles"])
    if sizes.min() < _FEWEST_EFFECTIVE:
        doubts.append(
            f"One parameter has only {sizes.min():.0f} effective samples. Raise num_samples and "
            "num_warmup, or use smc2 if the posterior may have several modes."
        )
    return PMMHPosterior(
        params=pytrees.unflatten(example, draws["positions"]),
        names=found.context.metadata["settings"]["names"],
        log_likelihoods=draws["log_likelihoods"],
        final_states=pytrees.with_leaves(state, draws["final_states"]),
        ess=pytrees.unflatten(example, sizes),
        acceptance_rates=draws["moved"].mean(axis=1),
        num_particles=chains["num_particles"],
        loglik_variance=chains["loglik_variance"],
        warnings=tuple(doubts),
    )


def effective_sizes(positions: HostArray) -> HostArray:
    """For each parameter of (chain, step, parameter). Chains that stay apart lower it."""
    count, length, _ = positions.shape
    deviations = (positions - positions.mean(axis=(0, 1))).transpose(2, 0, 1)
    variances = np.square(deviations).mean(axis=(1, 2))
    totals = np.maximum(summed_autocovariance(deviations), variances)
    has_moved = np.ptp(positions, axis=(0, 1)) > 0
    return count * length * np.divide(variances, totals, where=has_moved, out=np.zeros_like(totals))
