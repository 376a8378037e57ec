"""What the result of every sampler offers."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar, runtime_checkable

from sequince import export
from sequince.arrays.types import HostArray, Seed
from sequince.errors import ReliabilityWarning, ResultError
from sequince.statistics.names import columns_by_name, columns_of
from sequince.statistics.samples import Samples
from sequince.storage.files import PathLike, read_tree, write_tree

SAMPLES_KIND = "samples"
"""The kind of file that `Result.save` writes."""


class _Doubted(Protocol):
    @property
    def warnings(self) -> tuple[str, ...]: ...


_AnyDoubted = TypeVar("_AnyDoubted", bound=_Doubted)


def announced(result: _AnyDoubted) -> _AnyDoubted:
    """Raise the result's warnings at the line that called the sampler."""
    for doubt in result.warnings:
        warnings.warn(doubt, ReliabilityWarning, stacklevel=3)
    return result


class Result(ABC):
    """The base of every sampler's result. A subclass supplies `as_samples`, and any `warnings`.

    A run that was suspended, or read from a checkpoint midway, has not reached the posterior. Its
    methods raise `ResultError`, unless they are given `partial=True`.

    Examples:
        >>> from sequince import Result, Samples
        >>> class Grid(Result):
        ...     def as_samples(self, *, partial=False):
        ...         return Samples([[0.0], [1.0]], names=["p"], weights=[1, 3])
        >>> Grid().names
        ('p',)
        >>> Grid().draws(8).sum()
        np.float64(6.0)
    """

    @abstractmethod
    def as_samples(self, *, partial: bool = False) -> Samples:
        """The posterior samples, with their names and weights."""

    # A cached property gives way to an attribute, so a dataclass can say `names: ... = field()`.
    @cached_property
    def names(self) -> tuple[str, ...]:
        """The name of each parameter."""
        return self.as_samples(partial=True).names

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        """Each reason to doubt the result, as a sentence."""
        return ()

    def table(self, *, partial: bool = False) -> str:
        """The mean, standard deviation and quantiles of each parameter, as text."""
        return self.as_samples(partial=partial).table()

    def draws(
        self, size: int | None = None, *, seed: Seed | None = None, partial: bool = False
    ) -> HostArray:
        """Equally weighted samples in random order, shape (size, d).

        `size` defaults to the effective sample size, 1 / Σw². Each call gives other draws, unless
        `seed` is an integer.
        """
        return self.as_samples(partial=partial).resampled(size, seed).values

    def __getitem__(self, name: str) -> HostArray:
        """Equally weighted values of one parameter, shape (n,). The rows of all names match.

        The columns `theta[0]`, `theta[1]` and so on are also one array, `theta`, of shape (n, ...).
        """
        samples = self.as_samples()
        column = columns_of(name, samples.names)
        equal = samples.pooled() if samples.weights is None else samples.resampled()
        return equal.values[:, column].copy()

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in columns_by_name(self.names)

    # Python would otherwise iterate by asking for result[0], result[1] and so on.
    __iter__: ClassVar[Any] = None

    def to_arviz(
        self, *, names: Any = None, size: int | None = None, seed: Seed = 0, partial: bool = False
    ) -> Any:
        """The samples for ArviZ; see `sequince.export.to_arviz`."""
        return export.to_arviz(self.as_samples(partial=partial), names=names, size=size, seed=seed)

    def to_anesthetic(self, *, names: Any = None, partial: bool = False) -> Any:
        """The samples for anesthetic; see `sequince.export.to_anesthetic`."""
        return export.to_anesthetic(self.as_samples(partial=partial), names=names)

    def to_getdist(
        self, *, names: Any = None, labels: Any = None, ranges: Any = None, partial: bool = False
    ) -> Any:
        """The samples for GetDist; see `sequince.export.to_getdist`."""
        samples = self.as_samples(partial=partial)
        return export.to_getdist(samples, names=names, labels=labels, ranges=ranges)

    def save(self, path: PathLike) -> None:
        """Write one HDF5 file, which `sequince.load` opens without the model."""
        samples = self.as_samples()
        tree = vars(samples) | {
            name: dict(getattr(samples, name)) for name in ("figures", "annotations")
        }
        write_tree(path, SAMPLES_KIND, {"samples": tree, "warnings": tuple(self.warnings)})


@dataclass(frozen=True, eq=False)
class SavedResult(Result):
    """The samples, figures and warnings that `Result.save` wrote."""

    samples: Samples
    warnings: tuple[str, ...] = field()

    @classmethod
    def load(cls, path: PathLike) -> Self:
        tree = read_tree(path, SAMPLES_KIND)
        return cls(Samples(**tree["samples"]), tree["warnings"])

    def as_samples(self, *, partial: bool = False) -> Samples:
        return self.samples

    @property
    def log_evidence(self) -> float:
        return self._figure("log_evidence")

    @property
    def log_evidence_error(self) -> float:
        return self._figure("log_evidence_error")

    def _figure(self, name: str) -> float:
        if name not in self.samples.figures:
            raise ResultError(f"The sampler that saved this result gives no {name}.")
        return float(self.samples.figures[name])


class Curves(NamedTuple):
    """Quantities over the course of a run. A NaN breaks the line.

    Examples:
        >>> from sequince.plots import Curves
        >>> Curves("iteration", [1, 2, 3], {"loss": [9.0, 4.0, 3.5]}).x_label
        'iteration'
    """

    x_label: str
    x: Any
    panels: Mapping[str, Any]
    """By label, an array as long as `x`, which may have a column for each of several lines."""


@runtime_checkable
class Monitored(Protocol):
    """A result that `plots.diagnostics` accepts.

    Examples:
        >>> from sequince import plots
        >>> class Descent:
        ...     def run_curves(self):
        ...         return plots.Curves("iteration", [1, 2, 3], {"loss": [9.0, 4.0, 3.5]})
        >>> len(plots.diagnostics(Descent()).axes)
        1
    """

    def run_curves(self) -> Curves: ...
