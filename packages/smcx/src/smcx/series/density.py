"""A model's likelihood as a density that the samplers take."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sequince.arrays.arguments import require_count
from sequince.arrays.conversion import as_host_array
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from sequince.model.batched import BatchedLogDensity, Vectorized
from smcx.series.estimation import likelihood_of, smallest_likelihood
from smcx.series.likelihood import Specification
from smcx.series.observations import Observations


class SeriesDensity(BatchedLogDensity):
    """What `Model.log_likelihood` returns: a `sequince.BatchedLogDensity` with named parameters.

    Call it on points of shape (n, k) for values of shape (n,), or for one value on a point of shape
    (k,) or a mapping by name. Where parameters are invalid, the value is -inf.

    Examples:
        >>> from smcx import series
        >>> density = (series.Level() + series.Noise()).log_likelihood([1, 2, 4, 3])
        >>> density.names, density.num_observations
        (('level_variance', 'noise_variance'), 3)
        >>> density([[1, 0], [-1, 1]]).round(3)
        array([-6.676,   -inf])
    """

    names: tuple[str, ...]
    """The parameter in each column."""
    num_observations: int
    """How many observations it is the density of. Evidences compare only if these are the same."""

    def __init__(
        self, model: Specification, data: Observations, family: str, given: int, draws: int
    ) -> None:
        forms = Vectorized(self._of_rows)
        super().__init__(forms.scalar, forms)
        self._arguments = model, data, family, given, require_count("draws", draws, 2)
        self._whole = smallest_likelihood(model, data, family, draws)
        used, self._start_terms = self._whole.checked_start(spare=1)
        self.names, self._head = self._whole.system.names, None
        self.num_observations = int(self._whole.is_seen.sum()) - used
        if require_count("given", given, 0):
            head, is_seen = data.rows(slice(given)), ~np.isnan(data.values)
            fewest = int(is_seen.sum()) - self.num_observations
            if is_seen[:given].sum() < max(fewest, 1) or not is_seen[given:].any():
                raise ArgumentError(
                    f"given must take in the {fewest} observations that start this model, and "
                    f"leave some of the {is_seen.sum()}; got {given}."
                )
            self._head = likelihood_of(model, head, family, draws)
            used, terms = self._head.start()
            self._start_terms -= terms
            self.num_observations -= int(is_seen[:given].sum()) - used

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def __repr__(self) -> str:
        return f"SeriesDensity({', '.join(self.names)}; {self.num_observations} observations)"

    def __call__(self, points: Any) -> Any:
        if isinstance(points, Mapping) or hasattr(points, "iloc"):
            if missing := [name for name in self.names if name not in points]:
                raise ArgumentError(f"The parameters lack {missing}.")
            points = np.transpose([points[name] for name in self.names])
        points = as_host_array(points, "points")
        return self._of_rows(points[None]).item() if points.ndim == 1 else self._of_rows(points)

    @np.errstate(all="ignore")
    def _of_rows(self, points: HostArray) -> HostArray:
        if points.shape[1:] != (len(self.names),):
            raise ArgumentError(
                f"Points need a column for each of {self.names}; got shape {points.shape}."
            )
        whole, head, values = self._whole, self._head, np.full(len(points), -np.inf)
        valid = np.flatnonzero(whole.system.is_valid(points := np.asarray(points, float)))
        for rows in (valid[batch] for batch in whole.batches(len(valid))):
            entries = whole.system.entries(points[rows])
            values[rows] = whole.values(entries) - (0 if head is None else head.values(entries))
        return np.where(np.isfinite(values), values - self._start_terms, -np.inf)
