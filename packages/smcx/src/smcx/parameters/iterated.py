"""Maximum likelihood for a model that can only be simulated, by iterated filtering."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from sequince import random
from sequince.arrays.arguments import choose, require_count
from sequince.arrays.types import HostArray, Seed
from sequince.errors import ArgumentError, CollapseError
from sequince.progress import ProgressCallback, Reporter
from sequince.results import Curves, announced
from smcx.data import ArrayLike, as_data
from smcx.display import brief
from smcx.parameters import overflow, profiles, pytrees
from smcx.parameters.bank import Bank, ModelFn
from smcx.parameters.estimating import LikelihoodEstimate
from smcx.parameters.posteriors import Saved
from smcx.parameters.swarm import Climber, Swarm
from smcx.particle.filters import bootstrap_filter
from smcx.particle.plans import Filter
from smcx.tracing.precision import in_precision
from smcx.tracing.staging import PyTree, require_plain_call

_SEARCH_PARTICLES = 1024
_COOLING_PASSES, _PROFILE_PASSES = 40, 15
_NUM_FILTERS = 16
_TOLERABLE_VARIANCE = 4.0
_LEVEL = 2.0
"""Log likelihoods that are closer than this, beyond their noise, count as one maximum."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class IteratedFilterResult(Saved):
    """The maximum that `iterated_filter` finds. It prints as a table.

    `result[name]` is one estimate, and `sequince.plots.diagnostics(result)` plots the convergence.

    Examples:
        >>> import smcx
        >>> smcx.IteratedFilterResult.kind
        'iterated filter result'
    """

    kind = "iterated filter result"

    params: PyTree
    """The best of the starts, in the structure of `initial_params`."""
    names: tuple[str, ...]
    log_likelihood: float
    """At `params`, from filters that had no part in choosing them."""
    log_likelihood_error: float
    num_particles: int
    ends: HostArray
    """For each start, its log likelihood and then its estimate, shape (starts, 1 + p)."""
    history: HostArray
    """The same after each pass, shape (passes, starts, 1 + p), and NaN once a start has ended.
    These log likelihoods are those of the model with wandering parameters."""
    intervals: dict[str, tuple[float, float]]
    """The 95% interval of each profiled parameter."""
    profiles: dict[str, HostArray]
    """For each profiled parameter, rows of a value and the most log likelihood that it allows."""

    def __getitem__(self, name: str) -> float:
        estimates = pytrees.flatten(self.params).tolist()
        return choose("name", name, dict(zip(self.names, estimates, strict=True)))

    def table(self) -> str:
        """Each parameter's estimate, its range over the starts and any interval, as text."""
        rows = [["", "estimate", "the starts ended at", "95% interval" if self.intervals else ""]]
        for name, ends in zip(self.names, self.ends.T[1:], strict=True):
            spans = (ends.min(), ends.max()), self.intervals.get(name, ())
            # An estimate far from zero needs more digits.
            width = np.ptp(np.concatenate(spans)) or np.inf
            digits = int(np.clip(3 + np.log10(max(abs(self[name]) / width, 1)), 4, 16))
            texts = (" to ".join(f"{end:.{digits}g}" for end in span) for span in spans)
            rows.append([name, f"{self[name]:.{digits}g}", *texts])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def run_curves(self) -> Curves:
        """A line for each start, for `sequince.plots.diagnostics`."""
        panels = zip(("log likelihood", *self.names), self.history.transpose(2, 0, 1), strict=True)
        return Curves("pass", np.arange(1, len(self.history) + 1), dict(panels))

    def __repr__(self) -> str:
        value = f"{self.log_likelihood:.2f} ± {self.log_likelihood_error:.2f}"
        lines = f"IteratedFilterResult: log likelihood {value}", self.table()
        return "\n".join([*lines, *(f"Warning: {text}" for text in self.warnings)])


def iterated_filter(
    key: Seed,
    model_fn: ModelFn,
    initial_params: PyTree,
    emissions: ArrayLike,
    *,
    starts: int | Sequence[PyTree] = 4,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    profile: bool | str | Sequence[str] = False,
    num_particles: int | None = None,
    inputs: ArrayLike = None,
    filter_fn: Filter = bootstrap_filter,
    progress: bool = True,
    callback: ProgressCallback | None = None,
) -> IteratedFilterResult:
    """Find the parameters of greatest likelihood by IF2 (Ionides et al., 2015).

    It needs no derivatives and no tuning. It cannot run under `jit`.

    Args:
        key: An integer, a NumPy `Generator` or a JAX key.
        model_fn: From a PyTree of real parameters to the callbacks of `filter_fn`, in order. Where
            the parameters are invalid, the log density may be NaN.
        initial_params: The first start, in any units.
        emissions: Shape (T,) or (T, ...), with NaN for gaps.
        starts: The number of starts, of which the others are scattered round the first. Or a list
            of the other starts.
        bounds: For any parameter's name, its `(lower, upper)` limits, with None for no limit.
        profile: The names of the parameters to find 95% intervals for, or True for all.
        num_particles: By default, enough to keep the noise in the log likelihood low.
        inputs: Shape (T,) or (T, ...), as for the filter.
        filter_fn: `bootstrap_filter`, `auxiliary_filter` or `guided_filter`.
        progress: Show a bar on a terminal, and elsewhere log a long run.
        callback: A function that is given a `sequince.Progress` now and then.

    Returns:
        The best `params`, their `log_likelihood`, any `intervals`, and the path of each start.

    Examples:
        >>> import jax.random as jr, smcx
        >>> from jax.scipy.stats import norm
        >>> def model(params):
        ...     return (
        ...         lambda key, count: jr.normal(key, (count,)),
        ...         lambda key, state: jr.normal(key),
        ...         lambda emission, state: norm.logpdf(emission[0], params["mean"] + state),
        ...     )
        >>> found = smcx.iterated_filter(0, model, {"mean": 0}, [1, 3, 2], profile=True)
        >>> round(found["mean"]), [round(end) for end in found.intervals["mean"]]
        (2, [0, 4])
    """
    require_plain_call("iterated_filter tunes itself on the host")
    rng = np.random.default_rng(random.as_seed(key, "key"))
    size = (
        None if num_particles is None else require_count("num_particles", num_particles, minimum=2)
    )
    (example, point), names = pytrees.as_start(initial_params), pytrees.names(initial_params)
    axes = {name: axis for axis, name in enumerate(names)}
    wanted = names if profile is True else profile or ()
    if isinstance(wanted, str) or not isinstance(wanted, Iterable):
        wanted = [wanted]
    profiled = {name: choose("profile", name, axes) for name in wanted}
    limits = _as_limits(bounds or {}, axes, point)
    points, data = _as_starts(rng, starts, point, names, limits), as_data(emissions, inputs)

    def run() -> IteratedFilterResult:
        options = model_fn, lambda _: 0.0, example, _NUM_FILTERS, data, filter_fn, "systematic", 0.5
        single, bank = Bank(*options), Bank(*options)
        single.resize(1)
        bank.resize(size or _SEARCH_PARTICLES)

        def estimate(point: HostArray) -> LikelihoodEstimate:
            filters = bank.run(rng, np.tile(point, (_NUM_FILTERS, 1)), bank.length)
            return LikelihoodEstimate.of(filters.log_likelihood(), bank.num_particles)

        bar.describe(stage="searching")
        climber = Climber(single, limits, bank.num_particles, rng, bar)
        steps = np.minimum(np.where(point == 0, 0.1, 0.1 * abs(point)), np.ptp(limits, axis=0) / 4)
        searches, loose = zip(
            *(climber.search(Swarm.at(p, np.diag(steps**2))) for p in points), strict=True
        )
        rough = max((estimate(s.estimate) for swarms in searches for s in swarms), key=float)
        if size is None and (variance := _variance(rough)) > 0.5:
            bank.resize(bank.particles_for(4 * variance))
        bar.describe(stage="cooling")
        climber = climber._replace(num_particles=bank.num_particles)
        rivals = [[climber.cool(swarm, _COOLING_PASSES) for swarm in swarms] for swarms in searches]
        heights = [[float(estimate(swarm.estimate)) for swarm in swarms] for swarms in rivals]
        cooled = [swarms[np.argmax(own)] for swarms, own in zip(rivals, heights, strict=True)]
        ends = np.c_[list(map(max, heights)), [swarm.estimate for swarm in cooled]]
        best = cooled[winner := ends[:, 0].argmax()]
        top = _require_alive(bank, best.estimate, estimate(best.estimate))
        bar.describe(stage="profiling")
        curves = {
            name: _profile(climber, best, rivals[winner], axis, float(top), estimate)
            for name, axis in profiled.items()
        }
        history = np.full((max(len(swarm.history) for swarm in cooled), *ends.shape), np.nan)
        for start, swarm in enumerate(cooled):
            history[: len(swarm.history), start] = swarm.history
        found = IteratedFilterResult(
            params=bank.params(best.estimate),
            names=names,
            log_likelihood=float(top),
            log_likelihood_error=top.log_evidence_error,
            num_particles=bank.num_particles,
            ends=ends,
            history=history,
            intervals={
                n: profiles.interval(curves[n], float(top), limits[:, axes[n]]) for n in curves
            },
            profiles=curves,
        )
        return replace(found, warnings=tuple(_warnings(found, _variance(top), loose[winner])))

    with Reporter(progress, callback, unit="passes") as bar:
        return announced(in_precision(run, data))


def _as_limits(
    bounds: Mapping[str, tuple[float | None, float | None]], axes: dict[str, int], point: HostArray
) -> HostArray:
    limits = np.repeat([[-np.inf], [np.inf]], len(point), axis=1)
    if not isinstance(bounds, Mapping) or any(
        np.array(pair).shape != (2,) or any(isinstance(end, str) for end in pair)
        for pair in bounds.values()
    ):
        raise ArgumentError(f"bounds must map names to numbers (lower, upper); got {bounds!r}.")
    for name, (lower, upper) in bounds.items():
        axis = choose("A name in bounds", name, axes)
        ends = -np.inf if lower is None else lower, np.inf if upper is None else upper
        if not (ends[0] <= point[axis] <= ends[1] and ends[0] < ends[1]):
            raise ArgumentError(
                f"The bounds of {name} must be a range that holds its start, {point[axis]:g}; got "
                f"{bounds[name]}. To fix a parameter, close over it in model_fn."
            )
        limits[:, axis] = ends
    return limits


def _as_starts(
    rng: Generator,
    starts: int | Sequence[PyTree],
    point: HostArray,
    names: tuple[str, ...],
    limits: HostArray,
) -> HostArray:
    if isinstance(starts, list | tuple):
        if wrong := [start for start in starts if pytrees.names(start) != names]:
            raise ArgumentError(
                f"Each of starts must be like initial_params; got {brief(wrong[0])}."
            )
        others = [pytrees.as_start(start)[1] for start in starts]
    else:
        noise = rng.normal(0, 0.4, (require_count("starts", starts) - 1, len(point)))
        others = list(np.where(point == 0, noise, point * np.exp(noise)))
    return np.clip([point, *others], *limits)


def _variance(estimate: LikelihoodEstimate) -> float:
    """That of one filter's log likelihood."""
    logs = estimate.replicates
    return float(logs.var(ddof=1)) if np.isfinite(logs).all() else np.inf


def _require_alive(bank: Bank, point: HostArray, top: LikelihoodEstimate) -> LikelihoodEstimate:
    if top.log_evidence > -np.inf:
        return top
    if (bank.undefined == point).all(axis=1).any():
        raise overflow.undefined_at(bank, point, "Start where it is defined, and give bounds.")
    raise CollapseError(
        "No start found parameters at which the filter kept any weight. Start nearer to the data, "
        "or use more particles or a guided filter."
    )


def _profile(
    climber: Climber,
    best: Swarm,
    swarms: list[Swarm],
    axis: int,
    top: float,
    estimate: Callable[[HostArray], LikelihoodEstimate],
) -> HostArray:
    """Hold one parameter at each of several values, and climb in the others from each swarm."""

    def climb(swarm: Swarm, value: float) -> float:
        centre, column = swarm.estimate, swarm.covariance[axis]
        slopes, is_free = column / column[axis], np.arange(len(centre)) != axis
        point = np.where(is_free, centre + slopes * (value - centre[axis]), value)
        if is_free.any():
            given = (swarm.covariance - np.outer(slopes, column)) * np.outer(is_free, is_free)
            start = Swarm.at(point.clip(*climber.bounds), given)
            point = climber.cool(start, _PROFILE_PASSES).estimate
        return float(estimate(point))

    def height(value: float) -> float:
        return max(climb(swarm, value) for swarm in swarms)

    scale = 0.7 * np.sqrt(best.covariance[axis, axis])
    return profiles.explore(height, (best.estimate[axis], top), scale, climber.bounds[:, axis])


def _warnings(found: IteratedFilterResult, variance: float, is_loose: HostArray) -> Iterator[str]:
    margin, heights = _LEVEL + 3 * found.log_likelihood_error, np.sort(found.ends[:, 0])
    if variance > _TOLERABLE_VARIANCE:
        yield (
            f"The log likelihood has a variance of {variance:.3g} with {found.num_particles:,} "
            "particles, so the maximum is rough and its value may be too low. Raise num_particles."
        )
    if is_loose.any():
        yield (
            f"The search never settled in {', '.join(np.array(found.names)[is_loose])}. The data "
            "may not determine that, or the maximum may be further on. Give bounds, or start again "
            "from this result."
        )
    if len(heights) > 1 and heights[-2] < heights[-1] - margin:
        yield "Only one start reached this height, so there may be a higher maximum. Add starts."
    for name, rows in found.profiles.items():
        if rows[:, 1].max() > found.log_likelihood + margin:
            value = rows[rows[:, 1].argmax(), 0]
            yield f"The likelihood is higher at {name} = {value:g}. Start again from there."
