"""The remedy of `warps` for a thin curved ridge, as in a hierarchical model with precise data.

A few columns, the inputs, say where on the ridge a point is. The others are nearly polynomials of
them. Inputs and terms are chosen one at a time, each for how much it shrinks the residuals' volume.
"""

from typing import NamedTuple

import numpy as np

from sequince.arrays.types import HostArray
from sequince.model.transforms import Bijection
from sequince.statistics.covariance import cholesky
from sequince_ns.proposal.bijections import host_bijection

Term = tuple[int, ...]
"""The columns whose product it is, in order."""

_LEAST_GAIN = 0.02
"""What each term must gain, in nats."""
_NEW_INPUT = 0.3
"""The gain of a term that needs another input counts for this share."""
_MOST_TERMS, _HIGHEST_DEGREE, _MOST_POINTS = 80, 7, 2500
_POINTS_PER_TERM = 12


class Ridge(NamedTuple):
    inputs: list[int]
    bijection: Bijection


def follow_ridge(scaled: HostArray, weights: HostArray, least_gain: float) -> Ridge | None:
    """Each column less a polynomial of the inputs before it, over a spread that follows them."""
    inputs, terms = _choose(scaled, weights, least_gain)
    if not terms:
        return None
    others = [column for column in range(scaled.shape[1]) if column not in inputs]
    low, high = 1.1 * scaled.min(axis=0), 1.1 * scaled.max(axis=0)
    steps = []
    for place, columns in enumerate([*([each] for each in inputs), others]):
        known = [term for term in terms if set(term) <= set(inputs[:place])]
        features = _products(scaled, known)
        steps.append((columns, known, *_regress(features, scaled[:, columns], known, weights)))

    def run(given: HostArray, is_forward: bool) -> tuple[HostArray, HostArray]:
        made, log_volume = given.copy(), np.zeros(len(given))
        for columns, known, slopes, factor, rates in steps:
            # Beyond the points that were fitted, a polynomial would run away.
            features = _products(np.clip(given if is_forward else made, low, high), known)
            means, log_scales = features @ slopes, features @ rates
            if is_forward:
                whitened = (given[:, columns] - means) @ np.linalg.inv(factor).T
                made[:, columns] = whitened * np.exp(-log_scales)
            else:
                made[:, columns] = means + (given[:, columns] * np.exp(log_scales)) @ factor.T
            log_volume += log_scales.sum(axis=1) + np.log(np.diag(factor)).sum()
        return made, log_volume

    return Ridge(inputs, host_bijection(lambda x: run(x, True), lambda x: run(x, False)))


def _products(x: HostArray, terms: list[Term]) -> HostArray:
    columns = np.ascontiguousarray(x.T)
    made: dict[Term, HostArray] = {(): np.ones(len(x))}

    def product(term: Term) -> HostArray:
        if term not in made:
            made[term] = product(term[:-1]) * columns[term[-1]]
        return made[term]

    return np.array([product(term) for term in terms]).T


def _choose(scaled: HostArray, weights: HostArray, least: float) -> tuple[list[int], list[Term]]:
    """The inputs and the terms, which include the constant and each input; or none of either."""
    rows = slice(None, None, len(scaled) // _MOST_POINTS + 1)
    scaled, weights = scaled[rows], weights[rows] / weights[rows].sum()
    ndim, ess, roots = scaled.shape[1], 1 / (weights @ weights), np.sqrt(weights)[:, None]
    inputs: list[int] = []
    terms: list[Term] = [()]
    basis, residuals, total = roots, roots * (scaled - weights @ scaled), 0.0
    while len(terms) < min(_MOST_TERMS, ess / _POINTS_PER_TERM) and len(inputs) < ndim - 1:
        others = [column for column in range(ndim) if column not in inputs]
        grown = {(*term, one) for term in terms if len(term) < _HIGHEST_DEGREE for one in inputs}
        pairs = [(tuple(sorted((one, new))), new) for new in others for one in (*inputs, new)]
        pairs += [(term, -1) for term in sorted({tuple(sorted(t)) for t in grown} - set(terms))]
        tried = roots * _products(scaled, [term for term, _ in pairs])
        sizes, new = np.vecdot(tried.T, tried.T), np.array([new for _, new in pairs])
        left = sizes * (1 + 1e-9) - np.square(basis.T @ tried).sum(axis=0)
        overlaps, moments = residuals.T @ tried, residuals.T @ residuals
        whitener = np.linalg.inv(cholesky(moments[np.ix_(others, others)]))
        explained = np.square(whitener @ overlaps[others]).sum(axis=0)
        # A new input's own column is no longer among those to be explained.
        own = (new >= 0) * overlaps[new, range(len(new))] ** 2 / (np.diag(moments)[new] + 1e-300)
        floor = 1e-9 * sizes + 1e-300
        gains = np.log(np.maximum(left - own, floor) / np.maximum(left - explained, floor)) / 2
        gains -= _LEAST_GAIN + len(others) / ess
        if gains[best := np.argmax(gains * np.where(new < 0, 1, _NEW_INPUT))] <= 0:
            break
        term, column = pairs[best]
        inputs += [column] * (column >= 0)
        total += gains[best]
        for each in [(column,), term][column < 0 :]:
            terms.append(each)
            vector = roots * _products(scaled, [each])
            vector -= basis @ (basis.T @ vector)
            vector /= np.linalg.norm(vector) + 1e-300
            basis, residuals = (
                np.hstack([basis, vector]),
                residuals - vector * (vector.T @ residuals),
            )
    return (inputs, terms) if total > least else ([], [])


def _regress(
    features: HostArray, columns: HostArray, terms: list[Term], weights: HostArray
) -> tuple[HostArray, HostArray, HostArray]:
    """The slopes of the columns, their residuals' factor, and the slopes of their log spreads."""
    is_linear = np.array([len(term) <= 1 for term in terms])
    rates, trust = np.zeros((len(terms), columns.shape[1])), weights
    for _ in range(2):
        roots = np.sqrt(trust / trust.sum())[:, None]
        slopes = np.linalg.lstsq(roots * features, roots * columns)[0]
        residuals = columns - features @ slopes
        factor = cholesky((roots * residuals).T @ (roots * residuals))
        sizes = np.log(np.square(residuals @ np.linalg.inv(factor).T) + 0.01) / 2
        roots = np.sqrt(weights)[:, None]
        rates[is_linear] = np.linalg.lstsq(roots * features[:, is_linear], roots * sizes)[0]
        rates[0] = 0
        # Where the ridge is thinnest, it has to be found the most exactly.
        trust = weights * np.exp(-2 * np.clip(features @ rates.mean(axis=1), -2, 2))
    return slopes, factor, rates
