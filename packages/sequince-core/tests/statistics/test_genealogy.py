import numpy as np
import pytest

from sequince.arrays import backend
from sequince.statistics.genealogy import Genealogy


def test_the_variance_is_the_sum_of_the_families_squared_errors(xp):
    first, second = np.random.default_rng(0).normal(size=(2, 6))
    ancestors = np.array([0, 0, 1, 3, 3, 5])
    genealogy, variance = Genealogy.start(6, xp.asarray(first)).reweighted(xp.asarray(first))
    _, added = genealogy.resampled(xp.asarray(ancestors)).reweighted(xp.asarray(second))
    totals = first + np.bincount(ancestors, second)
    assert float(variance + added) == pytest.approx(totals @ totals)


@pytest.mark.parametrize(("num_parents", "restarts"), [(4, True), (10, False)])
def test_families_start_again_when_few_remain(xp, num_parents, restarts):
    ancestors = np.arange(200) * num_parents // 200
    after = Genealogy.start(200, xp.zeros(1)).resampled(xp.asarray(ancestors))
    expected = np.arange(200) if restarts else ancestors
    assert np.array_equal(backend.to_numpy(after.families), expected)
