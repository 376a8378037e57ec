import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sequince import ArgumentError, MemoryLimitError, Samples


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=20).filter(any), st.integers(0, 99))
def test_resampling_keeps_each_rows_share_and_its_statistics(counts, seed):
    rows = np.arange(len(counts))
    samples = Samples(rows[:, None], weights=counts, statistics={"lp": -rows})
    drawn = samples.resampled(sum(counts), seed)
    assert np.bincount(drawn.values[:, 0].astype(int), minlength=len(rows)).tolist() == counts
    assert np.array_equal(drawn.statistics["lp"], -drawn.values[:, 0])


def test_equal_weights_are_drawn_once_each():
    assert sorted(Samples(np.arange(1999)[:, None]).resampled().values[:, 0]) == list(range(1999))


def test_chains_are_pooled_without_burn_in():
    values = np.arange(24).reshape(4, 3, 2)
    pooled = Samples(values, statistics={"blobs": values[..., None]}, burn_in=3).pooled()
    assert pooled.values.tolist() == [[18, 19], [20, 21], [22, 23]]
    assert np.array_equal(pooled.statistics["blobs"], pooled.values[..., None])


@pytest.mark.parametrize(("centre", "scale"), [(0, 1), (1e9, 1e-3), (3e-200, 1e-203), (0, 1e200)])
def test_the_table_resolves_the_spread_in_any_units(centre, scale):
    values = centre + scale * np.array([[-1.0], [1.0], [3.0], [1e6]])
    row = Samples(values, ["a"], [1, 2, 1, 0]).table().splitlines()[1].split()
    mean, spread, *quantiles = map(float, row[1:])
    assert (np.array([mean, *quantiles]) - centre) / scale == pytest.approx([1, -1, 1, 3], abs=0.01)
    assert spread / scale == pytest.approx(2**0.5, abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((np.ones(3),), "shape"),
        ((np.ones((3, 2)), ["a", "a"]), "distinct names"),
        ((np.ones((3, 2)), None, [1, 1]), "one for each row"),
        ((np.ones((3, 2)), None, [1, -1, 1]), "not negative"),
        ((np.ones((3, 2)), None, [1, np.nan, 1]), "finite"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(ArgumentError, match=cause):
        Samples(*arguments)


def test_too_many_draws_are_refused():
    with pytest.raises(MemoryLimitError, match="GiB"):
        Samples(np.ones((3, 2))).resampled(10**14)
