import time

import numpy as np
import pytest

from sequince import CheckpointError
from sequince.storage.rechecking import keep_outside, require_unchanged

POINTS = np.random.default_rng(0).normal(size=(200, 3))


def normal(x):
    return -0.5 * (x * x).sum(axis=1)


def noisy(rng, scale, shift=0.0):
    return lambda x: normal(x) + shift + scale * rng.normal(size=len(x))


@pytest.mark.parametrize("scale", [0, 1e-6, 1e-3, 1])
def test_noise_is_no_change_but_a_shift_beyond_it_is(scale):
    rng = np.random.default_rng(1)
    for _ in range(100):
        saved = noisy(rng, scale)(POINTS)
        require_unchanged("f", noisy(rng, scale), POINTS, saved)
        with pytest.raises(CheckpointError, match="f has changed"):
            require_unchanged("f", noisy(rng, scale, 1e-4 + 50 * scale), POINTS, saved)


def test_rounding_in_float32_is_no_change():
    saved = (1e4 * normal(POINTS)).astype(np.float32).astype(float)
    require_unchanged("f", lambda x: 1e4 * normal(x), POINTS, saved)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_no_longer_finite_is_a_change(value):
    with pytest.raises(CheckpointError, match=f"is now {value}"):
        require_unchanged("f", lambda x: np.full(len(x), value), POINTS, normal(POINTS))


@pytest.mark.parametrize("coordinate", range(10))
@pytest.mark.parametrize("bound", [0.9, 2])
def test_moving_one_bound_among_many_is_a_change(coordinate, bound):
    def box(upper):
        return lambda x: np.where(((x > 0) & (x < upper)).all(axis=1), -x.sum(axis=1), -np.inf)

    rng, upper, outside = np.random.default_rng(coordinate), np.ones(10), None
    for _ in range(20):
        points = rng.uniform(-0.1, 1.1, (500, 10))
        values = box(1)(points)
        outside = keep_outside(outside, points, values)
    assert len(outside) <= 52
    saved = points[values > -np.inf], values[values > -np.inf], outside
    require_unchanged("f", box(upper), *saved)
    upper[coordinate] = bound
    with pytest.raises(CheckpointError, match="-inf"):
        require_unchanged("f", box(upper), *saved)


def test_a_very_slow_density_is_checked_at_three_points(monkeypatch):
    calls = []
    monkeypatch.setattr(time, "monotonic", lambda: 600.0 * len(calls))
    require_unchanged("f", lambda x: calls.extend(x) or normal(x), POINTS, normal(POINTS))
    assert len(calls) == 3
