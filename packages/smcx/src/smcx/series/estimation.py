"""Maximum likelihood for a model of one series."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from smcx.parameters.maximizing import Maximum, climb, differenced, finish
from smcx.series.families import FAMILIES
from smcx.series.heavy_tails import HeavyTailedLikelihood
from smcx.series.laplace import LaplaceLikelihood
from smcx.series.likelihood import GaussianLikelihood, Specification
from smcx.series.observations import Observations
from smcx.series.system import System, with_jacobians

DRAWS = 256
_SEARCH_DRAWS = 1024
"""Of the signal under counts. A draw for Student's t costs more, and tells more."""
_SAMPLING_NOISE = 5e-4
"""It ends a climb on sampled values within a fourteenth of a standard error."""
_TOLERABLE_ERROR = 0.25
_TOLERABLE_CORRECTION = 0.02
"""For each observation. Beyond it the weights have tails that their own spread does not show."""
_SLACK = 0.05
"""The gradient of the approximation is not quite exact where a parabola had to be given a bend."""


class Estimate(NamedTuple):
    """Plain data, for a file or a pool."""

    names: tuple[str, ...]
    values: HostArray
    errors: HostArray
    converged: bool
    log_likelihood: float = math.nan
    log_likelihood_error: float = 0.0
    num_observations: int = 0
    correction: float = 0.0
    """What importance sampling added to the approximation's log likelihood."""

    def on(self, likelihood: GaussianLikelihood, used: int, start_terms: float) -> "Estimate":
        """With the likelihood of these data, whose `start` is given."""
        entries = likelihood.system.entries(self.values[None])
        value, error = likelihood.with_errors(entries)
        is_drawn = likelihood.draws_signals and error
        return self._replace(
            correction=(value - likelihood.gradient(entries)[0]).item() if is_drawn else 0.0,
            log_likelihood=value.item() - start_terms,
            log_likelihood_error=error.item(),
            num_observations=int(likelihood.is_seen.sum()) - used,
        )

    @property
    def warnings(self) -> tuple[str, ...]:
        doubts = []
        if not self.converged:
            doubts.append(
                "The search could not prove that it ended at a maximum, so there are no standard "
                "errors. The model may have more parameters than the data can tell apart."
            )
        is_poor = self.correction > _TOLERABLE_CORRECTION * self.num_observations
        if is_poor or self.log_likelihood_error > _TOLERABLE_ERROR:
            doubts.append(
                "A few draws carry the importance sampling, so the log likelihood may be several "
                "units too low, and the estimates a standard error or two off. The Gaussian "
                "approximation suits these data poorly."
            )
        return tuple(doubts)


def likelihood_of(
    model: Specification, data: Observations, family: str, draws: int = DRAWS
) -> GaussianLikelihood:
    system = System(model._blocks(data, distribution := FAMILIES[family]))
    if distribution is None:
        return GaussianLikelihood(system, data)
    kind = LaplaceLikelihood if distribution.is_count else HeavyTailedLikelihood
    return kind(system, data, distribution, draws)


def smallest_likelihood(
    model: Specification, data: Observations, family: str, draws: int = DRAWS
) -> GaussianLikelihood:
    """The same likelihood as `likelihood_of`, from as few states and rows as will give it."""
    data = data.trimmed()
    if np.isnan(data.values).all():
        raise ArgumentError("y has no observations: all its values are missing.")
    if FAMILIES[family] is None:
        model, data = model._reduced(data)
    return likelihood_of(model, data, family, draws)


@np.errstate(all="ignore")
def estimate(model: Specification, data: Observations, family: str) -> Estimate:
    draws = DRAWS if family == "student_t" else _SEARCH_DRAWS
    likelihood = smallest_likelihood(model, data, family, draws)
    names = likelihood.system.names
    used, start_terms = likelihood.checked_start(spare=len(names) + 1)
    if names:
        values, errors, converged = _search(likelihood, int(likelihood.is_seen.sum()) - used)
    elif isinstance(likelihood, LaplaceLikelihood):
        values, errors, converged = np.empty(0), np.empty(0), True
    else:
        raise ArgumentError("This model has nothing random in it. Add Noise().")
    found = Estimate(names, values, errors, converged).on(likelihood, used, start_terms)
    if not math.isfinite(found.log_likelihood):
        raise _no_likelihood()
    return found


def _search(likelihood: GaussianLikelihood, count: int) -> tuple[HostArray, HostArray, bool]:
    """The parameters, their standard errors, and whether they are a proven maximum."""
    system, series = likelihood.system, likelihood.series[likelihood.is_seen]
    is_exact, scale = not isinstance(likelihood, LaplaceLikelihood), math.sqrt(count)
    changes = np.diff(series)
    unit = float(np.abs(changes - changes.mean()).mean() or np.abs(changes).mean() or 1)
    starts, is_variance = scale * likelihood.starts(), system.is_variance
    if is_exact:
        # The slope along a common factor of all variances gives that factor's best value.
        values, slopes = system.by_coordinates(likelihood.gradient, unit, scale)(starts)
        factors = 1 + (starts * slopes) @ is_variance / count
        if not (is_usable := factors > 1e-13).any():
            raise _no_likelihood()
        values = values + count / 2 * (factors - 1 - np.log(factors))
        ranked = np.argsort(np.where(is_usable, -values, np.inf))[: is_usable.sum()]
        unit *= math.sqrt(factors[ranked[0]])
        starts = starts * np.sqrt(factors / factors[ranked[0]])[:, None] ** is_variance
        starts = starts[ranked]
    else:
        unit = float(np.quantile(np.abs(changes - np.median(changes)), 0.6) or unit) / 2
    function = system.by_coordinates(likelihood.gradient, unit, scale)
    rounding = np.finfo(float).eps * scale * np.abs(series).max() / unit
    if rounding > 1:
        raise _no_likelihood()
    noise = min(max(1e-7 if is_exact else 1e-5, rounding), 0.01)
    slack = 0 if is_exact else _SLACK

    def canonical(point: HostArray) -> HostArray:
        parts = [block.canonical(point[part] / scale) for block, part in system.parts]
        return scale * np.concatenate(parts)

    def parameters(points: HostArray) -> HostArray:
        return system.parameters(points / scale, unit)

    found = climb(function, starts, system.has_edge, noise, canonical)
    found = finish(function, found._replace(point=canonical(found.point)), noise, slack)
    if not is_exact and found.is_flat is not None:
        found = _corrected(
            lambda x: likelihood.values(system.entries(parameters(x))), found, system
        )
    found = found._replace(point=canonical(found.point))
    top = np.where(found.on_edge(system.has_edge), 0, found.point)
    (values,), (jacobian,) = parameters(top[None]), with_jacobians(parameters, top[None])[1]
    errors = found.standard_errors(jacobian.T, system.has_edge)
    return values, errors, found.is_flat is not None


def _corrected(values: Callable[[HostArray], HostArray], found: Maximum, system: System) -> Maximum:
    """Climb on from the approximation's maximum, by the `values` of importance sampling."""
    assert found.is_flat is not None
    basis = found.basis[:, ~found.is_flat] * ~found.on_edge(system.has_edge)[:, None]
    if not (size := basis.shape[1]):
        return found
    function = differenced(lambda offsets: values(found.point + offsets @ basis.T), 0.5)
    top = climb(function, np.zeros((1, size)), np.zeros(size, bool), _SAMPLING_NOISE)
    return found._replace(point=found.point + basis @ top.point)


def _no_likelihood() -> ArgumentError:
    return ArgumentError(
        "The likelihood has no maximum: the model can reproduce y exactly, as it can a constant "
        "series or a straight line."
    )
