"""What is learnt of a likelihood from a few calls: its ruggedness, symmetries and nearest peaks."""

import math

import numpy as np
import pytest
import scipy.stats as st
from hypothesis import given, settings
from hypothesis import strategies as strategy

from sequince import BatchEvaluator, Prior
from sequince_ns.likelihood import Likelihood
from sequince_ns.search.climbing import climb
from sequince_ns.search.landscape import scan_axes
from sequince_ns.search.leads import dead_ends
from sequince_ns.search.symmetry import find_swaps, generated_group

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=20)


def likelihood_of(function, ndim):
    return Likelihood(BatchEvaluator(function, vectorized=True), Prior([st.norm()] * ndim))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: -1e9 * (x**2).sum(axis=1), False),
        (lambda x: np.where(x[:, 0] > 0, -np.inf, np.floor(x[:, 1])), False),
        (lambda x: 100 * np.cos(3 * x[:, 0]), False),
        (lambda x: 1e-9 * np.cos(1e5 * x[:, 0]) - x[:, 1] ** 2, False),
        (lambda x: np.cos(40 * x[:, 2]), True),
        (lambda x: np.cos(1e5 * x[:, 1]) * (x[:, 1] < -0.3) - 1e6 * x[:, 0] ** 2, True),
    ],
)
def test_ruggedness(function, expected):
    rng = np.random.default_rng(0)
    for points in rng.standard_normal((10, 2, 3)):
        assert scan_axes(likelihood_of(function, 3), points, 0.0, rng)[0] == expected


@seeded
@given(strategy.integers(1, 4), strategy.integers(0, 2), strategy.integers(0, 10**6))
def test_the_labels_of_a_mixture_in_either_layout(count, extra, seed):
    rng = np.random.default_rng(seed)
    data, layout = rng.normal(size=(12, 1, 1)), np.arange(3 * count)
    layout = np.append(
        extra + (layout.reshape(-1, 3).T.ravel() if seed % 2 else layout), np.arange(extra)
    )

    def mixture(x):
        means, log_sds, logits = np.split(x[:, layout[: 3 * count]], 3, axis=1)
        terms = logits + st.norm.logpdf(data, means, np.exp(log_sds))
        totals = np.logaddexp.reduce(terms, axis=2) - np.logaddexp.reduce(logits, axis=1)
        return totals.sum(axis=0) + x[:, layout[3 * count :]] @ np.arange(1, extra + 1)

    likelihood, group = likelihood_of(mixture, len(layout)), np.arange(len(layout))[None]
    for swap in find_swaps(likelihood, likelihood.at(rng.standard_normal((4, len(layout))))):
        group = generated_group(group, swap)
    assert len(group) == math.factorial(count)
    point = rng.standard_normal(len(layout))
    assert mixture(point[group]) == pytest.approx(mixture(point[None])[0])


@seeded
@given(strategy.integers(1, 5), strategy.integers(0, 10**6))
def test_a_climb_reaches_a_peak_of_any_widths_and_weighs_it(ndim, seed):
    rng = np.random.default_rng(seed)
    centre, widths = rng.normal(size=ndim), 10 ** rng.uniform(-6, -1, ndim)
    likelihood = likelihood_of(lambda x: st.norm.logpdf(x, centre, widths).sum(axis=1), ndim)
    (peak,) = climb(likelihood, likelihood.at(centre + 6 * widths[None]), 1, rng)
    assert (np.abs(peak.weights @ peak.sample.points - centre) < 2 * widths).all()
    assert abs(peak.log_mass - st.norm.logpdf(centre, 0, np.hypot(1, widths)).sum()) < 1


@pytest.mark.parametrize("seed", range(4))
def test_a_dead_end_is_a_point_of_another_basin_and_one_peak_has_none(seed):
    rng = np.random.default_rng(seed)
    ndim = rng.integers(2, 6)
    far = 2.5 * np.eye(ndim)[0]

    def peak(x, centre):
        return -500 * ((x - centre) ** 2).sum(axis=1)

    def ends_of(function):
        likelihood = likelihood_of(function, ndim)
        draws = rng.standard_normal((2000, ndim))
        inner = [rng.standard_normal((1000, ndim)) * spread for spread in (0.5, 0.25, 0.1)]
        return dead_ends(likelihood, likelihood.at(np.vstack([draws, *inner])), np.inf)

    assert not ends_of(lambda x: peak(x, 0)).size
    ends = ends_of(lambda x: np.logaddexp(peak(x, 0), peak(x, far)))
    assert ends.points[0, 0] > far[0] / 2
