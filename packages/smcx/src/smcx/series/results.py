"""A fitted model: its estimates, forecasts, components and residuals."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any, ClassVar

import numpy as np

from sequince import random
from sequince.arrays.arguments import choose, require_between, require_count, require_memory
from sequince.arrays.types import HostArray, Seed
from sequince.errors import ArgumentError
from sequince.results import announced
from sequince.statistics.samples import Sampled, samples_of, weighted_quantiles
from sequince.storage.files import PathLike, write_tree
from smcx.data import ArrayLike
from smcx.display import estimates_table
from smcx.series import diagnostics, plotting
from smcx.series.estimation import Estimate, estimate, likelihood_of, smallest_likelihood
from smcx.series.likelihood import GaussianLikelihood, Specification, last_state, signal_of
from smcx.series.observations import Observations, Table

_FORECAST_DRAWS = 20_000
_POSTERIOR_DRAWS = 200


def sizes_for(family: str, trials: ArrayLike, exposure: ArrayLike) -> ArrayLike:
    """Whichever of the two the family takes."""
    if trials is not None and family != "binomial":
        raise ArgumentError(f'trials goes with family="binomial"; got family={family!r}.')
    if exposure is not None and family not in ("poisson", "negative_binomial"):
        raise ArgumentError(
            f"exposure goes with Poisson or negative binomial counts, not {family}."
        )
    return exposure if trials is None else trials


@dataclass(frozen=True, eq=False, repr=False)
class SeriesFit:
    """What `Model.fit` returns. It prints as a table, and `fitted[name]` is one estimate.

    Results by time are data frames on the dates of a pandas series, and otherwise NumPy record
    arrays with the same columns.

    Examples:
        >>> from smcx import series
        >>> fitted = series.Level().fit([1, 2, 4, 3, 5])
        >>> round(fitted["level_variance"], 3), round(fitted.log_likelihood, 3)
        (2.5, -8.427)
        >>> fitted.forecast(2)["upper"].round(1)
        array([8.1, 9.4])
        >>> fitted.update([6]).forecast(1)["mean"]
        array([6.])
    """

    kind: ClassVar[str] = "series fit"

    model: Specification
    """The `Model` that was fitted."""
    family: str
    _data: Observations
    _estimate: Estimate

    @property
    def names(self) -> tuple[str, ...]:
        """The model's parameters, and then any fixed regression coefficients."""
        return tuple(self._by_name)

    @property
    def params(self) -> dict[str, float]:
        """The estimates, by name."""
        return {name: value for name, (value, _) in self._by_name.items()}

    @property
    def standard_errors(self) -> dict[str, float]:
        """NaN on the edge of a parameter's range, and inf where the data do not determine it."""
        return {name: error for name, (_, error) in self._by_name.items()}

    @property
    def log_likelihood(self) -> float:
        """Of `num_observations` observations, given those that fix the starting state."""
        return self._estimate.log_likelihood

    @property
    def log_likelihood_error(self) -> float:
        """Its Monte Carlo error, which is zero for the Gaussian family."""
        return self._estimate.log_likelihood_error

    @property
    def num_observations(self) -> int:
        """Likelihoods, AIC and BIC compare only between fits that agree on this."""
        return self._estimate.num_observations

    @property
    def aic(self) -> float:
        """Akaike's criterion. Lower is better."""
        return 2 * len(self._estimate.names) - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """Schwarz's criterion. Lower is better."""
        return math.log(self.num_observations) * len(self._estimate.names) - 2 * self.log_likelihood

    @property
    def converged(self) -> bool:
        """Whether the estimates were shown to be a local maximum."""
        return self._estimate.converged

    @property
    def warnings(self) -> tuple[str, ...]:
        """Each reason to doubt the fit, as a sentence."""
        return self._estimate.warnings

    def __getitem__(self, name: str) -> float:
        return choose("name", name, self.params)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def table(self) -> str:
        """The estimate and standard error of each parameter, as text."""
        return estimates_table(self.names, *zip(*self._by_name.values(), strict=True))

    def __repr__(self) -> str:
        error = f" ± {self.log_likelihood_error:.2g}" if self.log_likelihood_error else ""
        return (
            f"{self.model}, {self.family}{'' if self.converged else ', NOT converged'}\n"
            f"{self.num_observations} observations, log likelihood {self.log_likelihood:.4f}"
            f"{error}, AIC {self.aic:.2f}, BIC {self.bic:.2f}\n{self.table()}"
        )

    @np.errstate(all="ignore")
    def forecast(
        self,
        steps: int,
        inputs: ArrayLike = None,
        *,
        level: float = 0.95,
        posterior: Sampled | None = None,
        trials: ArrayLike = None,
        exposure: ArrayLike = None,
        seed: Seed = 0,
    ) -> Table:
        """The `mean`, `lower` and `upper` of each of the next observations.

        Args:
            steps: How many.
            inputs: Their regressors, shape (steps, k), if the model has any.
            level: The probability between `lower` and `upper`. For counts those are counts, and
                hold at least this much.
            posterior: A sampler's result for this model's `log_likelihood`. The forecast then
                averages over it, in place of using the estimates.
            trials: As for `fit`. They may be left out if they have never changed.
            exposure: Likewise.
            seed: For forecasts that are simulated: with a posterior, or another family.
        """
        steps = require_count("steps", steps)
        tail = (1 - require_between("level", level, 0, 1)) / 2
        is_simulated = posterior is not None or self.family != "gaussian"
        size = steps * (48 * _FORECAST_DRAWS if is_simulated else 64)
        require_memory(size, f"A forecast of {steps:,} steps", "Ask for fewer.")
        future = self._data.future(steps, inputs, self._sizes(trials, exposure))
        likelihood = likelihood_of(self.model, self._data.joined(future), self.family)
        if is_simulated:
            rng = random.as_generator(seed)
            points = self._estimate.values[None]
            points = points if posterior is None else self._draws(posterior, rng)
            each = [
                likelihood.predictions(entries[None], steps, _FORECAST_DRAWS // len(points), rng)
                for entries in likelihood.system.entries(points)
            ]
            means, draws, weights = map(np.concatenate, zip(*each, strict=True))
            mean = np.average(means, axis=0, weights=weights)
            lower, upper = weighted_quantiles(draws, weights, [tail, 1 - tail])
        else:
            mean, variance = likelihood.predicted(self._entries(likelihood), steps)
            reach = -NormalDist().inv_cdf(tail) * np.sqrt(variance)
            lower, upper = mean - reach, mean + reach
        return future.table({"mean": mean, "lower": lower, "upper": upper})

    def components(self, *, standard_errors: bool = False) -> Table:
        """Each component at each time, given all the data; or else their `standard_errors`.

        For counts they are on the scale of the log mean, or of the log odds.
        """
        return self._data.table(self._components(standard_errors))

    def residuals(self) -> ArrayLike:
        """The errors one step ahead, which are standard normal if the model is right.

        They are NaN at gaps, and at the observations that fix the starting state.
        """
        return self._data.table({"residual": self._residuals})["residual"]

    def residual_tests(self, lags: int | None = None) -> dict[str, diagnostics.Test]:
        """The `statistic` and `p_value` of "ljung_box", "jarque_bera" and "heteroskedasticity".

        A small p-value is a sign of autocorrelation over the first `lags`, of errors that are not
        normal, or of a variance that differs between the first and last thirds.
        """
        shaping = max(sum(not name.endswith("constant") for name in self._estimate.names) - 1, 0)
        usual = max(min(24, self.num_observations // 5), shaping + 3)
        lags = usual if lags is None else require_count("lags", lags)
        return diagnostics.residual_tests(self._residuals, min(lags, len(self._residuals)), shaping)

    def plot(self, forecast: Table | int | None = None) -> Any:
        """A pyplot figure of the data, the components with 95% bands, and the residuals.

        Args:
            forecast: What `forecast` returned, or a number of steps, to draw after the data.
        """
        forecast = (
            self.forecast(int(forecast)) if isinstance(forecast, int | np.integer) else forecast
        )
        parts = self._components(False), self._components(True)
        return plotting.plot(self._data, *parts, self._residuals, forecast)

    @np.errstate(all="ignore")
    def update(
        self,
        new_rows: ArrayLike,
        inputs: ArrayLike = None,
        *,
        refit: bool = False,
        trials: ArrayLike = None,
        exposure: ArrayLike = None,
    ) -> "SeriesFit":
        """A fit that has also seen later observations. This one stays as it is.

        Args:
            new_rows: A number or a series. Rows without dates follow on directly.
            inputs: Their regressors, if the model has any.
            refit: Estimate the parameters again. By default they are kept.
            trials: As for `forecast`.
            exposure: Likewise.
        """
        data = self._data.extended(new_rows, inputs, self._sizes(trials, exposure))
        if refit:
            found = estimate(self.model, data, self.family)
        else:
            likelihood = smallest_likelihood(self.model, data, self.family)
            found = self._estimate.on(likelihood, *likelihood.start())
        return announced(replace(self, _data=data, _estimate=found))

    def save(self, path: PathLike) -> None:
        """Write the model, data and estimates to one HDF5 file, which `sequince.load` opens."""
        tree = {"model": self.model._to_tree(), "family": self.family, "data": self._data.to_tree()}
        write_tree(path, self.kind, tree | {"estimate": self._estimate._asdict()})

    def _entries(self, likelihood: GaussianLikelihood) -> HostArray:
        return likelihood.system.entries(self._estimate.values[None])

    def _sizes(self, trials: ArrayLike, exposure: ArrayLike) -> ArrayLike:
        if (sizes := sizes_for(self.family, trials, exposure)) is not None:
            return sizes
        if np.ptp(past := self._data.sizes[~np.isnan(self._data.values)]):
            raise ArgumentError(
                "The trials or exposure have varied, so give those of the new rows."
            )
        return past[0]

    def _draws(self, posterior: Sampled, rng: np.random.Generator) -> HostArray:
        samples, names = samples_of(posterior), self._estimate.names
        if set(samples.names) != set(names):
            raise ArgumentError(f"posterior must be over {names}; got {samples.names}.")
        columns = [samples.names.index(name) for name in names]
        points = samples.resampled(_POSTERIOR_DRAWS, rng).values[:, columns]
        if not likelihood_of(self.model, self._data, self.family).system.is_valid(points).all():
            raise ArgumentError("posterior holds parameters that this model cannot take.")
        return points

    @cached_property
    @np.errstate(all="ignore")
    def _by_name(self) -> dict[str, tuple[float, float]]:
        names, values, errors = self._estimate[:3]
        found = dict(zip(names, zip(values.tolist(), errors.tolist(), strict=True), strict=True))
        if self._data.input_names:
            likelihood = likelihood_of(self.model, self._data, self.family)
            system = likelihood.system
            (means,), (covariance,) = last_state(*likelihood.gaussian(self._entries(likelihood)))
            errors = np.sqrt(covariance.diagonal())
            for block, states in zip(system.blocks, system.states, strict=True):
                pairs = zip(means[states].tolist(), errors[states].tolist(), strict=True)
                found.update(zip(block.coefficients, pairs, strict=False))
        return found

    @cached_property
    @np.errstate(all="ignore")
    def _residuals(self) -> HostArray:
        likelihood = likelihood_of(self.model, self._data, self.family)
        return likelihood.residuals(self._entries(likelihood))

    @np.errstate(all="ignore")
    def _components(self, are_errors: bool) -> dict[str, HostArray]:
        likelihood = likelihood_of(self.model, self._data, self.family)
        system, columns = likelihood.system, {}
        names = ["smoothed_means", *["smoothed_covariances"] * are_errors]
        found = likelihood.moments(self._entries(likelihood), *names)

        def weighted(loading: HostArray) -> HostArray:
            if are_errors:
                return np.sqrt(signal_of(found, "smoothed", loading).variances)
            return (found["smoothed_means"][0] * loading).sum(axis=1)

        for block, states in zip(system.blocks, system.states, strict=True):
            for name, weights in block.shown.items():
                loading = np.zeros((*weights.shape[:-1], system.size))
                loading[..., states] = weights
                columns[name] = weighted(loading)
        if "noise_variance" in system.names and "noise" not in columns:
            signal = weighted(system.loading)
            rest = signal if are_errors else self._data.values - signal
            columns["noise"] = np.where(likelihood.is_seen, rest, np.nan)
        return columns
