"""All the entries of a prior, as one map from normal coordinates to flat points."""

import bisect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sequince.arrays import backend
from sequince.arrays.arguments import require_memory
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from sequince.model.distributions.base import STEP, Distribution, Fixed, on_host
from sequince.model.distributions.dependent import Dependent
from sequince.model.distributions.marginals import Family, Marginal, searches_for_quantiles
from sequince.model.distributions.reading import merged, read
from sequince.model.layout import Layout
from sequince.statistics.names import element_names

_TRIAL_DRAWS = 256
_FAR = 6.0
"""Beyond this z, invalid parameters are put down to rounding, and a nearer point stands in. Its
own prior probability is so much greater that the copy adds nothing to an evidence."""


class _Block(NamedTuple):
    distribution: Any
    coordinates: Any
    columns: Any
    """Like `coordinates`, a slice if they are consecutive, and else an array."""


class Entries:
    """Independent entries are worked a family at a time, and then the dependent ones in order.

    Args:
        labelled: Each entry's key, name and value, in the order in which they were written.
        order: The names of the columns, if they are to be in another order.
    """

    def __init__(self, labelled: Sequence[tuple[Any, str, Any]], order: Sequence[str] = ()) -> None:
        found, self._trial = _read_all(labelled)
        elements = {name: element_names(name, each.shape) for name, each in found.items()}
        place = {name: index for index, name in enumerate(order)}
        self.names: list[str] = []
        self.coordinate_names: list[str] = []
        spans = {}
        for name in sorted(found, key=lambda name: place.get(elements[name][0], 0)):
            coordinates = len(self.coordinate_names) + np.arange(found[name].ndim)
            spans[name] = coordinates, len(self.names) + np.arange(found[name].size)
            self.names += elements[name]
            self.coordinate_names += elements[name][: found[name].ndim]
        columns = {name: _shaped(spans[name][1], found[name].shape) for name in spans}
        self.layout = Layout(columns, self._trial.integers, self._trial.fixed)
        self.bounds = np.tile([-math.inf, math.inf], (len(self.names), 1))
        self.flat_columns = tuple(int(at) for n in spans if found[n].is_flat for at in spans[n][0])
        self.with_atoms = [n for n, each in found.items() if _has_atoms(each)]
        self.with_no_volume = [n for n, each in found.items() if each.ndim < each.size]
        self._dependent, families = [], {}  # type: ignore[var-annotated]
        for name, each in found.items():
            if isinstance(each, Dependent):
                each.parents = self.layout.only(each.parents.columns)
                self._dependent.append((name, _Block(each, *map(_index, spans[name]))))
                continue
            self.bounds[spans[name][1], 0], self.bounds[spans[name][1], 1] = each.support
            can_merge = isinstance(each, Family) and not searches_for_quantiles(each.family)
            family = families.setdefault(each.family if can_merge else name, [])
            # In the order of the columns, so that a lone family needs no rearranging.
            bisect.insort(family, name, key=lambda name: spans[name][1][0])
        self._independent = [
            _Block(
                merged([found[name] for name in names]) if names[1:] else found[names[0]],
                *(_index(np.concatenate([spans[name][i] for name in names])) for i in (0, 1)),
            )
            for names in families.values()
        ]
        self._is_portable = not self._dependent and all(
            isinstance(block.distribution, Marginal | Fixed) for block in self._independent
        )

    def _elsewhere(self, values: Any, method: str) -> Any:
        """A method of the prior on arrays that are not NumPy's float64, on their own device."""
        if not self._is_portable:
            return backend.asarray(getattr(self, method)(on_host(values)), values)
        xp, parts, places = backend.namespace(values), [], []
        for distribution, *spans in self._independent:
            taken, made = (np.r_[at] for at in spans[:: 1 if method == "from_normal" else -1])
            if len(self._independent) > 1:
                block = xp.take(values, backend.from_numpy(taken, values), axis=1)
            else:
                block = values
            parts.append(getattr(distribution, method)(block))
            places.append(made)
        whole = xp.concat(parts, axis=1) if parts[1:] else parts[0]
        if method == "log_density":
            return whole @ backend.full(whole.shape[1], 1.0, whole)
        order = backend.from_numpy(np.argsort(np.concatenate(places)), values)
        return xp.take(whole, order, axis=1) if parts[1:] else whole

    def from_normal(self, normal: Any, was_far: Any = False) -> Any:
        if not _is_plain(normal):
            return self._elsewhere(normal, "from_normal")
        if not self._dependent and len(self._independent) == 1:
            return self._independent[0].distribution.from_normal(normal)
        points = np.empty((len(normal), len(self.names)))
        for distribution, coordinates, columns in self._independent:
            points[:, columns] = distribution.from_normal(normal[:, coordinates])
        with np.errstate(all="ignore"):
            for name, (entry, coordinates, columns) in self._dependent:
                points[:, columns] = values = entry.from_normal(normal[:, coordinates], points)
                if not np.isfinite(values).all():
                    is_bad = ~np.isfinite(values).all(axis=1)
                    reach = np.abs(normal).max(axis=1)
                    is_far = ((reach > _FAR) | was_far) & (reach > 0.1) & (reach < math.inf)
                    if (is_bad & ~is_far).any():
                        raise _invalid(name, entry, points[is_bad & ~is_far][0])
                    return self.from_normal(normal / (1 + is_bad[:, None]), was_far | is_bad)
        return points

    @np.errstate(all="ignore")
    def to_normal(self, points: Any) -> Any:
        """Fixed and derived columns are not read."""
        if not _is_plain(points):
            return self._elsewhere(points, "to_normal")
        points, normal = points.copy(), np.zeros((len(points), len(self.coordinate_names)))

        def invert(found: Distribution, rows: Any, coordinates: Any, columns: Any) -> None:
            x, z = points[:, columns], normal[:, coordinates]
            z[rows, : found.ndim] = found.to_normal(x[rows])
            normal[:, coordinates] = z
            if not found.ndim:
                x[rows] = found.from_normal(z[rows, :0])
                points[:, columns] = x

        for distribution, *spans in self._independent:
            invert(distribution, slice(None), *spans)
        for _, (entry, *spans) in self._dependent:
            for rows, found in entry.given(points):
                invert(found, rows, *spans)
        return normal

    @np.errstate(all="ignore")
    def log_density(self, points: Any) -> Any:
        if not _is_plain(points):
            return self._elsewhere(points, "log_density")
        total = np.zeros(len(points))
        for distribution, _, columns in self._independent:
            terms = distribution.log_density(points[:, columns])
            total += terms @ np.ones(terms.shape[1])
        for name, (entry, _, columns) in self._dependent:
            # A function is never called where its parents cannot be.
            inside = np.flatnonzero(total > -math.inf)
            for rows, found in entry.given(points[inside]):
                if not entry.has_atoms and (found.is_discrete or found.ndim < found.size):
                    raise ArgumentError(f"prior[{name!r}] has no density at some points.")
                total[inside[rows]] += found.log_density(points[inside[rows], columns]).sum(axis=1)
            total[inside] = np.nan_to_num(total[inside], nan=-math.inf, neginf=-math.inf)
        return total

    def pull_back(self, normal: HostArray, points: HostArray, gradient: HostArray) -> HostArray:
        """A dependent entry passes its gradient on to its parents by finite differences."""
        pulled = np.zeros_like(normal)
        if self._dependent:
            # These steps keep each column within its support, and suit its units.
            nudges = STEP * (1 + np.cos(np.arange(normal.shape[1])) / 2)
            gradient, steps = gradient.copy(), self.from_normal(normal + nudges) - points
        for _, (entry, coordinates, columns) in reversed(self._dependent):
            z, x, own = normal[:, coordinates], points[:, columns], gradient[:, columns]
            for rows, found in entry.given(points) if entry.ndim else ():
                at = rows, slice(found.ndim)
                pulled[:, coordinates][at] = found.pull_back(z[at], x[rows], own[rows])
            moved = points.copy()
            for name, parent in entry.parents.columns.items():
                for column in () if name in self.layout.fixed else np.ravel(parent):
                    moved[:, column] += steps[:, column]
                    slopes = np.vecdot(entry.from_normal(z, moved) - x, own) / steps[:, column]
                    gradient[:, column] += np.where(np.isfinite(slopes), slopes, 0)
                    moved[:, column] = points[:, column]
        for distribution, coordinates, columns in self._independent:
            pulled[:, coordinates] = distribution.pull_back(
                normal[:, coordinates], points[:, columns], gradient[:, columns]
            )
        return pulled


def is_function(written: Any) -> bool:
    """SciPy's families and classes can be called too."""
    is_scipys = isinstance(written, type) or hasattr(written, "rvs") or hasattr(written, "icdf")
    return callable(written) and not is_scipys


@np.errstate(all="ignore")
def _read_all(labelled: Sequence[tuple[Any, str, Any]]) -> tuple[dict[str, Any], Layout]:
    """A function is tried on some draws of the entries before it."""
    names, rng = [name for _, name, _ in labelled], np.random.default_rng(0)
    found: dict[str, Any] = {}
    columns: dict[str, Any] = {}
    fixed: dict[str, Any] = {}
    integers, draws = frozenset[str](), np.empty((_TRIAL_DRAWS, 0))
    last = max((i for i, each in enumerate(labelled) if is_function(each[2])), default=-1)
    for index, (label, name, written) in enumerate(labelled):
        if is_function(written):
            earlier = Layout(columns, integers, fixed)
            found[name] = Dependent(label, written, earlier, names[index:], draws)
        else:
            found[name] = read(label, written)
        if isinstance(entry := found[name], Fixed):
            value = backend.to_numpy(written) if backend.is_array(written) else np.array(written)
            fixed[name] = value.copy() if value.ndim else value.item()
        if entry.is_discrete or np.asarray(fixed.get(name, 0.0)).dtype.kind in "iub":
            integers |= {name}
        if index <= last:
            columns[name] = _shaped(draws.shape[1] + np.arange(entry.size), entry.shape)
            draws = np.hstack([draws, _trial_values(name, entry, draws, rng)])
    return found, Layout(columns, integers, fixed)


def _trial_values(name: str, entry: Any, earlier: HostArray, rng: np.random.Generator) -> HostArray:
    require_memory(24 * len(earlier) * entry.size, f"prior[{name!r}]", "Make it smaller.")
    # The later draws are wider than the prior, to reach a function's rare branches.
    widths = np.linspace(1, 2, len(earlier))[:, None]
    z = np.clip(widths * rng.standard_normal((len(earlier), entry.ndim)), -5, 5)
    if not isinstance(entry, Dependent):
        return entry.from_normal(z)
    if not (is_valid := np.isfinite(values := entry.from_normal(z, earlier)).all(axis=1)).all():
        raise _invalid(name, entry, earlier[~is_valid][0])
    return values


def _invalid(name: str, entry: Dependent, point: HostArray) -> ArgumentError:
    return ArgumentError(
        f"prior[{name!r}] has invalid parameters, or no finite value, with {entry.at(point)}. It "
        "must be valid wherever the earlier entries can be, even outside a constraint."
    )


def _has_atoms(entry: Dependent | Distribution) -> bool:
    return entry.has_atoms if isinstance(entry, Dependent) else entry.is_discrete


def _is_plain(array: Any) -> bool:
    return type(array) is np.ndarray and array.dtype == float


def _shaped(columns: HostArray, shape: tuple[int, ...]) -> Any:
    return columns.reshape(shape) if shape else int(columns[0])


def _index(indices: HostArray) -> Any:
    if not len(indices):
        return slice(0, 0)
    return slice(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices
