"""ARIMA as a block of a state-space model.

The states are Harvey's form of the ARMA process, then its mean, then the past values that undo the
differences. Polynomials in the lag are rows of coefficients, from the constant term up.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from sequince.arrays.types import HostArray
from smcx.series.blocks import MEAN, MOVE, SHOCK, START, Block

_COSINES = np.cos(np.pi * np.array([1, 2, 3, 4]) / 5)
"""Of the frequencies at which a search starts with a pair of complex roots."""


def differences(order: Sequence[int], seasonal: Sequence[int]) -> HostArray:
    """The polynomial that makes the series stationary."""
    polynomial = np.ones(1)
    for lag in [1] * order[1] + [seasonal[3]] * seasonal[1]:
        polynomial = np.convolve(polynomial, [1, *[0] * (lag - 1), -1])
    return polynomial


def arima(
    label: str, order: Sequence[int], seasonal: Sequence[int], has_constant: bool, series: HostArray
) -> Block:
    """Its parameters are the AR and then the MA terms, any constant, and a variance."""
    (p, _, q), (seasonal_p, _, seasonal_q, period) = order, seasonal
    counts = {"ar": p, "seasonal_ar": seasonal_p, "ma": q, "seasonal_ma": seasonal_q}
    ends = list(itertools.accumulate(counts.values(), initial=0))
    ar, seasonal_ar, ma, seasonal_ma = itertools.starmap(slice, itertools.pairwise(ends))
    size = max(p + period * seasonal_p, q + period * seasonal_q + 1)
    has_ar, undone = bool(p + seasonal_p), differences(order, seasonal)
    ar_product, ma_product = _Product(p, seasonal_p, period), _Product(q, seasonal_q, period)
    stationary = _Stationary(size)

    changes = np.convolve(series, undone, "valid")
    changes = changes[~np.isnan(changes)]
    centre, spread = (changes.mean(), changes.std()) if len(changes) > 1 else (0, 0)
    spread = spread or float(np.std(series[~np.isnan(series)]))

    def parameters(coordinates: HostArray) -> HostArray:
        params = coordinates.copy()
        for part in (ar, seasonal_ar):
            if part.stop > part.start:
                params[:, part] = _from_partial(np.tanh(coordinates[:, part]))
        if has_constant:
            params[:, -2] = centre + spread * coordinates[:, -2]
        params[:, -1] **= 2
        return params

    shocked, moved = ma_product.lags, ar_product.lags[1:]

    def entries(params: HostArray) -> HostArray:
        average = ma_product(params[:, ma], params[:, seasonal_ma])
        padded, variance = stationary.padded(average, shocked), params[:, -1:]
        parts = [variance * (average[:, :, None] * average[:, None]).reshape(len(params), -1)]
        if has_ar:
            regressive = ar_product(-params[:, ar], -params[:, seasonal_ar])
            start = stationary(padded, stationary.padded(regressive, ar_product.lags))
            parts.append(-regressive[:, 1:])
        else:
            start = stationary(padded)
        parts.append(variance * start.reshape(len(params), -1))
        return np.concatenate([*parts, params[:, ends[-1] : -1]], axis=1)

    def canonical(coordinates: HostArray) -> HostArray:
        """MA roots inside the unit circle give the likelihood of their reciprocals."""
        coordinates = coordinates.copy()
        for part in (ma, seasonal_ma):
            if np.abs(coordinates[part]).sum() > 1:
                roots = np.roots([1, *coordinates[part]])
                sizes = np.maximum(np.abs(roots), 1)
                coordinates[part] = np.poly(roots / sizes**2)[1:].real
                coordinates[-1] *= sizes.prod()
        return coordinates

    def starts(_: HostArray) -> HostArray:
        plain = np.append(np.zeros(ends[-1] + has_constant), 1)
        deviations = changes - centre * has_constant
        rows = [regressive := plain.copy()]
        for part, lag in ((ar, 1), (seasonal_ar, period)):
            if part.stop > part.start:
                regressive[part] = np.arctanh(_partial(deviations, lag, part.stop - part.start))
        # Other maxima lie where AR roots almost cancel MA roots, or an MA root is near one.
        for left, right in ((ar, ma), (seasonal_ar, seasonal_ma)):
            degree = min(left.stop - left.start, right.stop - right.start, 2)
            factors = [[1], [-1], *([2 * cosine, -1] for cosine in _COSINES if degree == 2)]
            for factor in factors[: len(factors) if degree else int(right.stop > right.start)]:
                rows.append(row := regressive.copy())
                powers = np.arange(1, len(factor) + 1)
                row[left], row[right][: len(factor)] = 0, -(0.85**powers) * factor
                if degree:
                    first, *second = 0.9**powers * factor
                    row[left][: len(factor)] = np.arctanh([first / (1 - sum(second)), *second])
        return np.array(rows)

    total = size + has_constant + len(undone) - 1
    loading = np.concatenate([np.eye(1, size)[0], [1] * has_constant, -undone[1:]])
    transition = np.zeros((total, total))
    transition[:size, :size] = np.eye(size, k=1)
    if has_constant:
        transition[size, size] = 1
    if (first_lag := size + has_constant) < total:
        transition[first_lag:, first_lag:] = np.eye(total - first_lag, k=-1)
        transition[first_lag] = loading
    prefix = "" if label == "arima" else f"{label}_"
    terms = [f"{kind}{lag + 1}" for kind, count in counts.items() for lag in range(count)]
    names = [*(prefix + name for name in terms + ["constant"] * has_constant), f"{label}_variance"]
    is_variance = [False] * (len(names) - 1) + [True]
    return Block(
        names=names,
        slots=[
            *((SHOCK, row, column) for row in shocked for column in shocked),
            *((MOVE, lag - 1, 0) for lag in moved),
            *((START, row, column) for row in range(size) for column in range(size)),
            *[(MEAN, 0, size)] * has_constant,
        ],
        entries=entries,
        parameters=parameters,
        starts=starts,
        is_valid=lambda params: (
            (params[:, -1] >= 0)
            & _is_stationary(params[:, ar])
            & _is_stationary(params[:, seasonal_ar])
        ),
        is_variance=is_variance,
        has_edge=is_variance,
        canonical=canonical,
        transition=transition,
        loading=loading,
        is_diffuse=[state >= first_lag for state in range(total)],
        is_differenced=True,
        shown={label: loading},
    )


class _Product:
    """Multiplies a polynomial by a seasonal one. Both are given without their leading one."""

    def __init__(self, count: int, seasonal_count: int, period: int) -> None:
        lags = np.add.outer(np.arange(count + 1), period * np.arange(seasonal_count + 1)).ravel()
        self.lags = sorted(set(lags.tolist()))
        self._sums = np.equal.outer(lags, self.lags).astype(float)

    def __call__(self, plain: HostArray, seasonal: HostArray) -> HostArray:
        """The coefficients at `lags`."""
        ones = np.ones((len(plain), 1))
        plain = np.concatenate([ones, plain], axis=1)
        if not seasonal.size:
            return plain
        products = plain[:, :, None] * np.concatenate([ones, seasonal], axis=1)[:, None]
        return products.reshape(len(plain), -1) @ self._sums


class _Stationary:
    """The stationary covariance of Harvey's states, for shocks of unit variance.

    Let x be the AR process that the MA polynomial is applied to. The states are the last values of
    x times the Bezout matrix of the two polynomials, and Yule and Walker's equations give the
    autocovariances of x. So the cost is cubic in the size, however near a root is to one.
    """

    def __init__(self, size: int) -> None:
        # A negative index reads the zeros at the end of a padded polynomial.
        rows, columns = np.indices((size + 1, size + 1))
        self._size, self._earlier = size, rows - columns
        self._later = np.where(columns > 0, rows + columns, -1)
        self._sum, self._lag = (rows + columns)[:-1, :-1], (columns - rows)[:-1, :-1]
        self._impulse = np.eye(size + 1, 1)

    def padded(self, coefficients: HostArray, lags: list[int]) -> HostArray:
        polynomial = np.zeros((len(coefficients), 2 * self._size + 2), coefficients.dtype)
        polynomial[:, lags] = coefficients
        return polynomial

    def __call__(self, ma: HostArray, ar: HostArray | None = None) -> HostArray:
        bezout = ma.take(self._sum, 1)
        if ar is None:
            return bezout @ bezout
        bezout = bezout @ ar.take(self._lag, 1)
        bezout -= ar.take(self._sum + 1, 1) @ ma.take(self._lag - 1, 1)
        equations = ar.take(self._earlier, 1) + ar.take(self._later, 1)
        try:
            covariances = np.linalg.solve(equations, self._impulse)[..., 0]
        except np.linalg.LinAlgError:
            # A root has rounded to one. Only its own row is lost.
            rows = zip(ma[:, None], ar[:, None], strict=True)
            return np.concatenate([self(*row) for row in rows]) if len(ma) > 1 else np.nan * bezout
        found = bezout @ covariances.take(np.abs(self._lag), 1) @ bezout.mT
        return (found + found.mT) / 2


def _from_partial(partial: HostArray) -> HostArray:
    """AR coefficients from partial autocorrelations, which are stationary exactly in (-1, 1)."""
    for lag in range(1, partial.shape[1]):
        partial[:, :lag] -= partial[:, lag, None] * partial[:, lag - 1 :: -1]
    return partial


def _is_stationary(coefficients: HostArray) -> HostArray:
    is_inside = np.ones(len(coefficients), bool)
    while coefficients.shape[1]:
        rest, last = coefficients[:, :-1], coefficients[:, -1:]
        is_inside &= np.abs(last[:, 0]) < 1
        coefficients = (rest + last * rest[:, ::-1]) / (1 - last**2)
    return is_inside


def _partial(deviations: HostArray, lag: int, count: int) -> list[float]:
    """Burg's estimates of the first partial autocorrelations, at multiples of `lag`."""
    ahead, behind, found = deviations, deviations, []
    for _ in range(count):
        ahead, behind = ahead[lag:], behind[:-lag]
        partial = 2 * (ahead @ behind) / (ahead @ ahead + behind @ behind or 1)
        ahead, behind = ahead - partial * behind, behind - partial * ahead
        found.append(min(max(partial, -0.98), 0.98))
    return found
