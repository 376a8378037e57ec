"""Fitting one model to many series."""

import functools
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sequince.arrays.arguments import require_count
from sequince.errors import ArgumentError, SequinceError
from sequince.model.pools import Pool, require_pool
from sequince.progress import Reporter
from smcx.data import ArrayLike, Timeline
from smcx.series.estimation import Estimate, estimate
from smcx.series.likelihood import Specification
from smcx.series.observations import Observations
from smcx.series.results import SeriesFit

_SECONDS_TO_START_WORKERS = 0.4
_SECONDS_PER_TASK = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class SeriesFits(Mapping[Hashable, SeriesFit]):
    """What `Model.fit_many` returns: by name, the `SeriesFit` of each series that has one.

    Examples:
        >>> import warnings
        >>> from smcx import series
        >>> with warnings.catch_warnings(action="ignore"):
        ...     fits = series.Level().fit_many({"a": [1, 2, 4, 3], "b": [7]})
        >>> fits.forecast(1)["a"]["mean"], list(fits.failures)
        (array([3.]), ['b'])
    """

    _fits: dict[Hashable, SeriesFit]
    failures: dict[Hashable, str]
    """By name, why each other series could not be fitted."""

    def __getitem__(self, name: Hashable) -> SeriesFit:
        if name in self.failures:
            raise KeyError(f"{name!r} was not fitted. {self.failures[name]}")
        return self._fits[name]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._fits)

    def __len__(self) -> int:
        return len(self._fits)

    def __repr__(self) -> str:
        return f"SeriesFits({len(self):,} fitted, {len(self.failures):,} failed)"

    @property
    def warnings(self) -> tuple[str, ...]:
        """A sentence on the series that failed, and one on the fits that are in doubt."""
        doubts = {name: fit.warnings[0] for name, fit in self.items() if fit.warnings}
        return tuple(
            f"{len(reasons):,} of the series {what}. The first is {name!r}: {reasons[name]}"
            for reasons, what in ((self.failures, "are in failures"), (doubts, "have warnings"))
            for name in list(reasons)[:1]
        )

    def forecast(self, steps: int, inputs: ArrayLike = None, **options: Any) -> Any:
        """Each fit's `forecast`: for pandas one frame, indexed by series and date; else a dict.

        `inputs`, `trials` and `exposure` are shared, or are mappings by the name of the series.
        """
        steps, options["inputs"] = require_count("steps", steps), inputs
        parts = {key: _by_series(part, [*self, *self.failures]) for key, part in options.items()}
        each = {
            name: fit.forecast(steps, **{key: own(name) for key, own in parts.items()})
            for name, fit in self.items()
        }
        if not (each and all(hasattr(table, "iloc") for table in each.values())):
            return each
        # Names that are tuples, as from a pivot on two columns, become several levels.
        keys = (pandas := sys.modules["pandas"]).Index(list(each))
        return pandas.concat(each.values(), keys=keys, names=["series"] * (keys.nlevels == 1))


def fit_many(
    model: Specification,
    frame: Any,
    inputs: ArrayLike,
    family: str,
    sizes: ArrayLike,
    pool: Pool | None,
    progress: bool,
) -> SeriesFits:
    if pool is not None:
        require_pool(pool)
    data, failures = {}, {}
    timeline = Timeline.of(frame, inputs_move=False) if hasattr(frame, "columns") else None
    named = _named(frame)
    inputs_of, sizes_of = _by_series(inputs, named), _by_series(sizes, named)
    for name, y in named.items():
        try:
            data[name] = Observations.of(y, inputs_of(name), sizes_of(name), timeline).trimmed()
        except SequinceError as error:
            failures[name] = str(error)
    fits, names = {}, iter(data)
    unlabelled = [replace(each, labels=None) for each in data.values()]
    with Reporter(progress, unit="series", total=len(data)) as bar:
        bar.describe(stage="fitting")
        for found in _shared_out(functools.partial(_estimates, model, family), unlabelled, pool):
            for each, name in zip(found, names, strict=False):
                if isinstance(each, str):
                    failures[name] = each
                else:
                    fits[name] = SeriesFit(model, family, data[name], each)
            bar.update(len(found))
    return SeriesFits(fits, failures)


def _shared_out(work: Any, items: list[Observations], pool: Pool | None) -> Iterator[list[Any]]:
    """Results for consecutive slices. The first few, done here, show if workers would pay."""
    # The very first may have to load or compile the engine, which workers then find on disk.
    yield work(items[:1])
    done, started, each = 1, time.perf_counter(), 0.0
    while done < len(items):
        left = each * (len(items) - done)
        if each * done > _SECONDS_PER_TASK and (pool or left > 2 * _SECONDS_TO_START_WORKERS):
            break
        yield work(items[done : done + 1])
        done, each = done + 1, (time.perf_counter() - started) / done
    else:
        return
    if pool is None:
        # Unlike the standard library's, these workers need no guard in the user's script.
        import loky

        threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        pool = loky.get_reusable_executor(env=threads)
    size = max(int(_SECONDS_PER_TASK / each), 1)
    for found in pool.map(
        work, [items[first : first + size] for first in range(done, len(items), size)]
    ):
        yield found.result() if hasattr(found, "done") else found


def _estimates(
    model: Specification, family: str, chunk: Sequence[Observations]
) -> list[Estimate | str]:
    found: list[Estimate | str] = []
    for data in chunk:
        try:
            found.append(estimate(model, data, family))
        except (ValueError, ArithmeticError, SequinceError) as error:
            found.append(str(error))
    return found


def _named(frame: Any) -> dict[Hashable, ArrayLike]:
    if hasattr(frame, "columns") and not frame.columns.is_unique:
        raise ArgumentError("frame has two columns of one name. Give each series its own.")
    if isinstance(frame, Mapping) or hasattr(frame, "columns"):
        return dict(frame.items())
    if isinstance(frame, list | tuple) and all(np.iterable(y) for y in frame):
        return dict(enumerate(frame))
    if isinstance(frame, list | tuple) or np.ndim(frame) != 2:
        raise ArgumentError(
            "frame must be a data frame or 2-d array with a series in each column, or a dict or "
            f"list of series; got {type(frame).__name__}. For one series, use fit."
        )
    return dict(enumerate(frame.T))


def _by_series(given: Any, names: Iterable[Hashable]) -> Callable[[Hashable], Any]:
    """Each series' part of what was `given`. A mapping that names none of them is of columns."""
    if not isinstance(given, Mapping) or given.keys().isdisjoint(names):
        return lambda name: given

    def own(name: Hashable) -> Any:
        if name not in given:
            raise ArgumentError(
                f"The mapping of inputs, trials or exposure has nothing for {name!r}."
            )
        return given[name]

    return own
