"""The components that users add up, and what a sum of them can do."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any

import numpy as np

from sequince.arrays.arguments import choose, require_between, require_count, require_memory
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from sequince.model.pools import Pool
from sequince.results import announced
from sequince.storage.files import PathLike, read_tree
from smcx.data import ArrayLike
from smcx.series import arima, blocks, many
from smcx.series.blocks import Block
from smcx.series.density import SeriesDensity
from smcx.series.estimation import DRAWS, Estimate, estimate
from smcx.series.families import FAMILIES, Family
from smcx.series.observations import Observations
from smcx.series.results import SeriesFit, sizes_for


class Model:
    """A component, or a sum of them. It holds no data, and never changes.

    Examples:
        >>> from smcx import series
        >>> model = series.Trend() + series.Season(12) + series.Noise()
        >>> model, isinstance(model, series.Model)
        (Trend() + Season(period=12) + Noise(), True)
    """

    def __add__(self, other: "Model") -> "Model":
        if not isinstance(other, Model):
            return NotImplemented
        return _Sum((*self._terms, *other._terms))

    def __repr__(self) -> str:
        def shown(term: Any) -> str:
            settings = [f.name for f in fields(term) if getattr(term, f.name) != f.default]
            return (
                f"{type(term).__name__}({', '.join(f'{n}={getattr(term, n)}' for n in settings)})"
            )

        return " + ".join(map(shown, self._terms))

    def fit(
        self,
        y: ArrayLike,
        inputs: ArrayLike = None,
        *,
        family: str = "gaussian",
        trials: ArrayLike = None,
        exposure: ArrayLike = None,
    ) -> SeriesFit:
        """Estimate the parameters by maximum likelihood, from several starts.

        Args:
            y: Shape (T,): a pandas series, an array or a list. NaN and absent dates are gaps.
            inputs: The regressors of a `Regression`, shape (T, k), or a dict of columns.
            family: "gaussian", "poisson", "negative_binomial", "binomial" or "student_t". For
                counts the components add up to the log of the mean, or to the log odds.
            trials: For the binomial family, a number or one for each time. By default 1.
            exposure: For other counts, what the mean is in proportion to, such as a population.
        """
        data = _observed(y, inputs, family, trials, exposure)
        return announced(SeriesFit(self, family, data, estimate(self, data, family)))

    def fit_many(
        self,
        frame: Any,
        inputs: ArrayLike = None,
        *,
        family: str = "gaussian",
        trials: ArrayLike = None,
        exposure: ArrayLike = None,
        pool: Pool | None = None,
        progress: bool = True,
    ) -> many.SeriesFits:
        """`fit` each series. One that cannot be fitted is reported, and does not stop the rest.

        Args:
            frame: A data frame or 2-d array with a series in each column, or a dict or list of
                series. Each runs from its own first observation to its last.
            inputs: As for `fit` and shared by all, or a dict of them by the name of the series.
            family: As for `fit`.
            trials: Shared, or a dict by the name of the series.
            exposure: Likewise.
            pool: Anything with a `map` method. By default, a long job runs on all the cores.
            progress: Show a progress bar if standard error is a terminal.
        """
        choose("family", family, FAMILIES)
        sizes = sizes_for(family, trials, exposure)
        return announced(many.fit_many(self, frame, inputs, family, sizes, pool, progress))

    def log_likelihood(
        self,
        y: ArrayLike,
        inputs: ArrayLike = None,
        *,
        given: int = 0,
        family: str = "gaussian",
        trials: ArrayLike = None,
        exposure: ArrayLike = None,
        draws: int = DRAWS,
    ) -> SeriesDensity:
        """The log likelihood as a function of the parameters, for a sampler.

        Args:
            y: As for `fit`, and so are `inputs`, `family`, `trials` and `exposure`.
            given: Take this many first rows as known, and give the density of the rest. To compare
                models by evidence, give them all one value, which covers the longest start.
            draws: Those of importance sampling, for a family that is not Gaussian. The same random
                numbers serve every point, so the density is smooth.
        """
        data = _observed(y, inputs, family, trials, exposure)
        return SeriesDensity(self, data, family, require_count("given", given, 0), draws)

    @property
    def _terms(self) -> tuple["Model", ...]:
        return (self,)

    def _block(self, label: str, data: Observations, signal: HostArray) -> Block:
        raise ArgumentError("A Model is a sum of components, such as Level() + Noise().")

    def _blocks(self, data: Observations, family: Family | None) -> list[Block]:
        if data.input_names and not any(isinstance(term, Regression) for term in self._terms):
            raise ArgumentError("inputs were given, and nothing uses them. Add Regression().")
        signal = data.values if family is None else family.guess(data.values, data.sizes)
        found, counts = [], Counter[str]()
        for term in self._terms:
            counts[kind := type(term).__name__.lower()] += 1
            label = kind if counts[kind] == 1 else f"{kind}{counts[kind]}"
            if not isinstance(term, Noise):
                found.append(term._block(label, data, signal))
            elif family is None or family.is_count:
                found.append(blocks.noise(label, is_state=family is not None))
        return found if family is None else [*found, family.block()]

    def _reduced(self, data: Observations) -> tuple["Model", Observations]:
        """ARIMA with fixed regressors and no gaps is ARMA on differences, with half the states."""
        fixed = [term for term in self._terms if isinstance(term, Regression) and not term.drifting]
        term, *others = [term for term in self._terms if term not in fixed] or fixed
        if others or not isinstance(term, ARIMA) or np.isnan(data.values).any():
            return self, data
        (p, _, q), (seasonal_p, _, seasonal_q, period) = orders = term._orders
        if not 1 < len(weights := arima.differences(*orders)) < len(data.values):
            return self, data
        values, *inputs = (np.convolve(x, weights, "valid") for x in (data.values, *data.inputs.T))
        inputs_array = np.reshape(inputs, (len(inputs), len(values))).T
        seasonal = term.seasonal and (seasonal_p, 0, seasonal_q, period)
        arma = replace(term, order=(p, 0, q), seasonal=seasonal)
        differenced = Observations(values, inputs_array, data.input_names, np.ones(len(values)))
        return _Sum(tuple(arma if each is term else each for each in self._terms)), differenced

    def _to_tree(self) -> list[Any]:
        return [(type(term).__name__, dict(vars(term))) for term in self._terms]


@dataclass(frozen=True, repr=False)
class _Sum(Model):
    terms: tuple[Model, ...]

    def __post_init__(self) -> None:
        for kinds, what in (((Level, Trend), "Level or Trend"), (Noise, "Noise")):
            if sum(isinstance(term, kinds) for term in self.terms) > 1:
                raise ArgumentError(f"A model can have only one {what}; got {self}.")

    @property
    def _terms(self) -> tuple[Model, ...]:
        return self.terms


@dataclass(frozen=True, repr=False)
class Level(Model):
    """A random walk. Its parameter is `level_variance`.

    Examples:
        >>> from smcx import series
        >>> series.Level().fit([1, 2, 4, 3, 5]).forecast(1)["mean"]
        array([5.])
    """

    def _block(self, label: str, data: Observations, signal: HostArray) -> Block:
        return blocks.level(label)


@dataclass(frozen=True, repr=False)
class Trend(Model):
    """A level and its slope, both random walks, with `level_variance` and `slope_variance`.

    Args:
        damped: The slope shrinks by the factor `slope_damping` at each step, so forecasts flatten.

    Examples:
        >>> from smcx import series
        >>> series.Trend(damped=True).log_likelihood([1, 2, 4, 3, 5]).names
        ('level_variance', 'slope_variance', 'slope_damping')
    """

    damped: bool = False

    def __post_init__(self) -> None:
        vars(self)["damped"] = _flag("damped", self.damped)

    def _block(self, label: str, data: Observations, signal: HostArray) -> Block:
        return blocks.trend(self.damped)


@dataclass(frozen=True, repr=False)
class Season(Model):
    """A pattern that sums to zero over a period, and drifts by `season_variance`.

    Args:
        period: In steps. Without `harmonics` it is whole, and each step has its own effect.
        harmonics: Use this many sine waves, up to half the period, which may be any real number.

    Examples:
        >>> from smcx import series
        >>> series.Season(7) + series.Season(365.25, harmonics=3)
        Season(period=7) + Season(period=365.25, harmonics=3)
    """

    period: float
    harmonics: int | None = None

    def __post_init__(self) -> None:
        period = require_between("period", self.period, 1)
        if self.harmonics is not None:
            vars(self)["harmonics"] = require_count("harmonics", self.harmonics)
            if self.harmonics > period / 2:
                raise ArgumentError(
                    f"harmonics can be at most half the period, {period:g}; got {self.harmonics}."
                )
        elif period % 1:
            raise ArgumentError(f"A period of {period:g} is not whole, so it needs harmonics=.")
        vars(self)["period"] = period if period % 1 else int(period)
        _require_room(2 * self.harmonics if self.harmonics else period)

    def _block(self, label: str, data: Observations, signal: HostArray) -> Block:
        return blocks.season(label, self.period, self.harmonics)


@dataclass(frozen=True, repr=False)
class Cycle(Model):
    """A damped wave of unknown period: `cycle_variance`, `cycle_damping` and `cycle_period`.

    Examples:
        >>> import numpy as np
        >>> from smcx import series
        >>> y = np.sin(np.arange(90) * 2 * np.pi / 9) + np.random.default_rng(0).normal(0, 0.3, 90)
        >>> round((series.Cycle() + series.Noise()).fit(y)["cycle_period"])
        9
    """

    def _block(self, label: str, data: Observations, signal: HostArray) -> Block:
        return blocks.cycle(label)


@dataclass(frozen=True, repr=False)
class Regression(Model):
    """The `inputs` times coefficients, which take their names. It has no intercept.

    Args:
        drifting: Each coefficient is a random walk, with its own `NAME_variance`.
        columns: The names of the inputs to use; by default all. An array's are x0, x1 and so on.

    Examples:
        >>> from smcx import series
        >>> model = series.Regression() + series.Noise()
        >>> round(model.fit([2.1, 3.9, 6.0, 8.0], {"price": [1, 2, 3, 4]})["price"], 2)
        2.0
    """

    _: KW_ONLY
    drifting: bool = False
    columns: Sequence[str] | None = None

    def __post_init__(self) -> None:
        vars(self)["drifting"] = _flag("drifting", self.drifting)
        if (columns := self.columns) is not None:
            vars(self)["columns"] = tuple(map(str, np.array(columns, object, ndmin=1)))

    def _block(self, label: str, data: Observations, signal: HostArray) -> Block:
        if not (names := self.columns or data.input_names) or not data.input_names:
            raise ArgumentError("Regression() needs inputs, with a row for each time.")
        places = {name: column for column, name in enumerate(data.input_names)}
        inputs = data.inputs[:, [choose("Each of columns", name, places) for name in names]]
        return blocks.regression(label, names, inputs, self.drifting)


@dataclass(frozen=True, repr=False)
class ARIMA(Model):
    """An ARMA process in the differences: `ar1`, `ma1`, `seasonal_ar1`, ... and `arima_variance`.

    The polynomials are 1 - ar1 B - ... and 1 + ma1 B + ..., as in R and statsmodels.

    Args:
        order: (p, d, q): the numbers of AR terms, differences and MA terms.
        seasonal: (P, D, Q, period): the same, at multiples of the period.
        constant: Estimate `constant`, the mean of the differenced series. Otherwise that is zero.

    Examples:
        >>> from smcx import series
        >>> model = series.ARIMA((1, 0, 0), seasonal=(0, 0, 1, 4), constant=True)
        >>> model.log_likelihood([1, 2, 4, 3]).names
        ('ar1', 'seasonal_ma1', 'constant', 'arima_variance')
    """

    order: Sequence[int]
    seasonal: Sequence[int] | None = None
    constant: bool = False

    def __post_init__(self) -> None:
        vars(self)["order"] = _counts("order", self.order, "p, d, q")
        vars(self)["constant"] = _flag("constant", self.constant)
        if self.seasonal is not None:
            seasonal = _counts("seasonal", self.seasonal, "P, D, Q, period")
            vars(self)["seasonal"] = seasonal if any(seasonal[:3]) else None
            require_count("The seasonal period", seasonal[3], 2 * any(seasonal[:3]))
        _require_room(sum(self.order) + sum(self._orders[1][:3]) * self._orders[1][3])

    @property
    def _orders(self) -> tuple[Sequence[int], Sequence[int]]:
        return self.order, self.seasonal or (0, 0, 0, 1)

    def _block(self, label: str, data: Observations, signal: HostArray) -> Block:
        return arima.arima(label, *self._orders, self.constant, signal)


@dataclass(frozen=True, repr=False)
class Noise(Model):
    """Independent errors, with `noise_variance`. For counts they are added to the log mean.

    Examples:
        >>> from smcx import series
        >>> round(series.Noise().fit([1, -1, 3, -3])["noise_variance"], 3)
        5.0
    """


def load_fit(path: PathLike) -> SeriesFit:
    """Open a file that `SeriesFit.save` wrote."""
    tree = read_tree(path, SeriesFit.kind)
    kinds: dict[str, Any] = {
        kind.__name__: kind for kind in (Level, Trend, Season, Cycle, Regression, ARIMA, Noise)
    }
    first, *rest = (kinds[name](**settings) for name, settings in tree["model"])
    data = Observations.from_tree(tree["data"])
    return SeriesFit(sum(rest, first), tree["family"], data, Estimate(**tree["estimate"]))


def _observed(
    y: ArrayLike, inputs: ArrayLike, family: str, trials: ArrayLike, exposure: ArrayLike
) -> Observations:
    choose("family", family, FAMILIES)
    return Observations.of(y, inputs, sizes_for(family, trials, exposure))


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def _counts(name: str, given: Any, parts: str) -> tuple[int, ...]:
    if not np.iterable(given) or len(given := tuple(given)) != len(parts.split()):
        raise ArgumentError(f"{name} must be ({parts}); got {given!r}.")
    return tuple(require_count(f"Each of {name}", count, 0) for count in given)


def _require_room(states: float) -> None:
    request = f"A component of {states:,.0f} states"
    require_memory(400 * states**2, request, "Use a Season with harmonics.")
