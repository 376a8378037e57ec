"""The log likelihood of a model to a given precision, from as many filters as that takes.

The mean of independent filters' likelihoods is unbiased. Its standard error can be believed only
if no rare run would dominate the mean, so the particles grow until each filter is quiet enough.
"""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sequince import random, weights
from sequince.arrays.arguments import require_between, require_count
from sequince.arrays.types import HostArray, Seed
from sequince.errors import ArgumentError, ReliabilityWarning
from sequince.progress import ProgressCallback, Reporter
from sequince.results import announced
from smcx.data import ArrayLike
from smcx.parameters.bank import require_callbacks
from smcx.parameters.posteriors import Saved
from smcx.particle.feynman_kac import Criterion
from smcx.particle.filters import bootstrap_filter
from smcx.particle.plans import Filter, Sampler
from smcx.particle.posterior import misses_tail
from smcx.particle.resampling import ResamplingFn, systematic
from smcx.tracing.staging import require_plain_call

_FIRST_PARTICLES = 1024
_FIRST_RUNS, _FEWEST_RUNS, _MOST_RUNS = 4, 16, 256
_MOST_VARIANCE, _MOST_IN_DOUBT = 1.0, 0.25
_TRACING_SECONDS = 0.1
"""A quicker filter may spend most of its time on tracing, which says nothing of a larger one."""


class _Run(NamedTuple):
    log_likelihood: float
    variance: float
    misses_tail: bool
    collapse_step: int
    seconds: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LikelihoodEstimate(Saved):
    """What `log_likelihood` finds. `float` gives the estimate.

    Examples:
        >>> import numpy as np, smcx
        >>> smcx.LikelihoodEstimate.of(np.log([0.3, 0.5]), 1024)
        log likelihood -0.92 ± 0.25, from 2 filters of 1,024 particles
    """

    kind = "likelihood estimate"

    log_evidence: float
    """The log of the filters' mean likelihood. It is also called `marginal_loglik`."""
    log_evidence_error: float
    """Its standard error."""
    num_particles: int
    replicates: HostArray
    """The log likelihood of each filter."""

    @classmethod
    def of(
        cls,
        replicates: HostArray,
        num_particles: int,
        least: float = 0.0,
        doubts: Sequence[str] = (),
    ) -> "LikelihoodEstimate":
        """From filters whose likelihoods have a relative variance of at `least` this much."""
        count = len(replicates)
        log_shares, total = weights.log_normalize(replicates)
        variance = max(float(np.var(count * np.exp(log_shares), ddof=1)), least)
        return cls(
            log_evidence=float(total) - math.log(count),
            log_evidence_error=math.sqrt(variance / count) if total > -np.inf else math.inf,
            num_particles=num_particles,
            replicates=replicates,
            warnings=tuple(doubts),
        )

    @property
    def marginal_loglik(self) -> float:
        """`log_evidence`, under the name that the filters use."""
        return self.log_evidence

    def __float__(self) -> float:
        return float(self.log_evidence)

    def __repr__(self) -> str:
        error = self.log_evidence_error
        digits = 1 - math.floor(math.log10(error)) if 1e-9 < error < 1 else 2
        first = (
            f"log likelihood {self.log_evidence:.{digits}f} ± {error:.{digits}f}, from "
            f"{len(self.replicates):,} filters of {self.num_particles:,} particles"
        )
        return "\n".join([first, *(f"Warning: {text}" for text in self.warnings)])


def log_likelihood(
    key: Seed,
    model: Sequence[Sampler],
    emissions: ArrayLike,
    precision: float = 0.1,
    *,
    inputs: ArrayLike = None,
    filter_fn: Filter = bootstrap_filter,
    resampling_fn: ResamplingFn | str = systematic,
    resampling_threshold: float | Criterion = 0.5,
    max_particles: int = 2**20,
    max_time: float = 3600.0,
    progress: bool = True,
    callback: ProgressCallback | None = None,
) -> LikelihoodEstimate:
    """Estimate a model's log likelihood, with a standard error of at most `precision`.

    It chooses the number of particles and of filters. It cannot run under `jit`.

    Args:
        key: An integer, a NumPy `Generator` or a JAX key.
        model: The callbacks of `filter_fn`, in order.
        emissions: Shape (T,) or (T, ...), with NaN for gaps.
        precision: The largest standard error wanted. Halving it takes up to four times as long.
        inputs: Shape (T,) or (T, ...), as for the filter.
        filter_fn: `bootstrap_filter`, `auxiliary_filter` or `guided_filter`.
        resampling_fn: As for the filter.
        resampling_threshold: As for the filter.
        max_particles: The most in one filter. If that is too few, the result warns.
        max_time: In seconds. A precision that would take longer is refused as soon as that is
            known, by an error that gives the time and the precision within reach.
        progress: Show a bar on a terminal, and elsewhere log a long run.
        callback: A function that is given a `sequince.Progress` now and then.

    Returns:
        The estimate as `log_evidence`, with `log_evidence_error` and `warnings`.

    Examples:
        >>> import jax.random as jr, smcx
        >>> from jax.scipy.stats import norm
        >>> walk = lambda key, n: jr.normal(key, (n,)), lambda key, x: x + jr.normal(key)
        >>> found = smcx.log_likelihood(0, (*walk, norm.logpdf), [0.1, 0.4])
        >>> round(float(found), 1), found.log_evidence_error < 0.1
        (-2.7, True)
    """
    require_plain_call("log_likelihood chooses its particles on the host")
    require_callbacks("model must hold", model, filter_fn)
    target = require_between("precision", precision, 0, math.inf)
    most = require_count("max_particles", max_particles)
    limit = require_between("max_time", max_time, 0, math.inf, closed=True)
    rng = np.random.default_rng(random.as_seed(key, "key"))
    options = {"resampling_fn": resampling_fn, "resampling_threshold": resampling_threshold}

    def run(count: int) -> _Run:
        began = time.perf_counter()
        with warnings.catch_warnings():
            # A filter that collapses is a valid estimate of zero.
            warnings.simplefilter("ignore", ReliabilityWarning)
            found = filter_fn(
                rng, *model, emissions, count, inputs=inputs, store_history=False, **options
            )
        bar.update()
        value, variance = float(found.marginal_loglik), float(found.marginal_loglik_variance)
        signs = bool(misses_tail(found)), int(found.collapse_step)
        return _Run(value, variance, *signs, time.perf_counter() - began)

    count = min(_FIRST_PARTICLES, most)
    with Reporter(progress, callback, unit="filters") as bar:
        while True:
            bar.describe(stage=f"{count:,} particles")
            found = _replicate(run, count, target, limit, may_grow=count < most)
            if isinstance(found, LikelihoodEstimate):
                return announced(found)
            count = min(found, most)


def _replicate(
    run: Callable[[int], _Run], count: int, target: float, max_time: float, *, may_grow: bool
) -> LikelihoodEstimate | int:
    """Run filters until their mean is precise, or return the larger count that they need."""
    runs: list[_Run] = []
    wanted = _FIRST_RUNS
    while True:
        runs += [run(count) for _ in range(wanted - len(runs))]
        logs, variances, doubted, collapses, seconds = np.array(runs).T
        own = float(np.median(variances))
        variance = max(logs.var(ddof=1), own) if np.isfinite(logs).all() else math.inf
        is_noisy = variance > (_MOST_IN_DOUBT if doubted.mean() > 0.25 else _MOST_VARIANCE)
        doubt = (
            f"Filters of {count:,} particles still give log likelihoods from {logs.min():.2f} to "
            f"{logs.max():.2f}, so the estimate may be too low, by more than its error. Look for "
            "an outlier or a model that fits badly, use a guided filter, or raise max_particles."
        )
        if collapses.min() >= 0:
            doubt = (
                f"No filter of {count:,} particles had weight left at step {collapses.max():.0f}. "
                "Check that the model can give that emission. If so, raise max_particles."
            )
        estimate = LikelihoodEstimate.of(logs, count, own, [doubt] if is_noisy else [])
        shortfall = 1.0 if is_noisy else min(estimate.log_evidence_error / target, 1e100)
        needed, pace = len(runs) * shortfall**2, seconds.min()
        if shortfall > 1 and needed * pace > max_time and (pace > _TRACING_SECONDS or not may_grow):
            reach = estimate.log_evidence_error * math.sqrt(len(runs) * pace / max(max_time, pace))
            raise ArgumentError(
                f"precision={target:g} needs some {needed:.3g} filters of {count:,} particles, "
                f"which would take {needed * pace:.3g} s, and max_time is {max_time:g}. Raise "
                f"that, or ask for a precision of {1.2 * reach:.2g} or more."
            )
        if may_grow and (is_noisy or needed > _MOST_RUNS):
            # Each size compiles, so one that is far too small skips the next few.
            return count * (64 if needed > 16 * _MOST_RUNS else 4)
        if len(runs) >= _FEWEST_RUNS and shortfall <= 1:
            return estimate
        wanted = 2 * len(runs) if len(runs) < _FEWEST_RUNS else math.ceil(1.1 * needed)
