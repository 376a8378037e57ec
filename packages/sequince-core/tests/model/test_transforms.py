import numpy as np
import pytest
import scipy.stats as st

from sequince import (
    AffineTransform,
    ArgumentError,
    BoundedTransform,
    ComposedTransform,
    PeriodicTransform,
    Prior,
)
from sequince.arrays import backend
from sequince.model.priors import PriorTransform

BOUNDED = BoundedTransform([0, -1, -np.inf, -np.inf], [1, np.inf, 2, np.inf])
TRANSFORMS = {
    "affine": AffineTransform(),
    "bounded": BOUNDED,
    "periodic": PeriodicTransform({0: (0, 1)}),
    "composed": ComposedTransform([PeriodicTransform({0: (0, 1)}), BOUNDED, AffineTransform()]),
    "prior": PriorTransform(Prior([st.uniform(), st.norm(1, 2), st.beta(2, 3), st.expon()])),
}
POINTS = np.random.default_rng(0).beta(0.7, 0.7, (50, 4)) * 0.98 + 0.01


@pytest.mark.parametrize("name", TRANSFORMS)
def test_round_trip_and_jacobian(name, xp):
    points = xp.asarray(POINTS)
    forward, inverse = TRANSFORMS[name].fit(points, xp.asarray(np.full(50, 0.02)))
    z, log_volume = forward(points)
    back, log_volume_again = map(backend.to_numpy, inverse(z))
    assert back == pytest.approx(POINTS)
    assert log_volume_again == pytest.approx(backend.to_numpy(log_volume))
    columns = [
        backend.to_numpy(inverse(z + step)[0] - inverse(z - step)[0]) / 2e-6
        for step in map(xp.asarray, 1e-6 * np.eye(4))
    ]
    numerical = np.linalg.slogdet(np.stack(columns, axis=-1))[1]
    assert numerical == pytest.approx(log_volume_again, abs=1e-6)


def test_affine_whitens_whatever_the_units():
    points = POINTS * [1e-15, 1, 1e9, 1]
    z, _ = AffineTransform().fit(points, np.full(50, 0.02)).forward(points)
    assert np.cov(z.T, bias=True) == pytest.approx(np.eye(4), abs=1e-9)


def test_periodic_joins_a_mode_that_lies_across_the_ends():
    angles = np.random.default_rng(0).normal(0, 0.1, (500, 1)) % (2 * np.pi)
    forward, inverse = PeriodicTransform({0: (0, 2 * np.pi)}).fit(angles, np.full(500, 0.002))
    assert forward(angles)[0].std() < 0.12
    assert inverse(np.array([[-0.1], [7.0]]))[1].tolist() == [-np.inf, -np.inf]


@pytest.mark.parametrize(
    "make",
    [
        lambda: BoundedTransform(1, 0),
        lambda: BoundedTransform([0, 0], [1, 1, 1]),
        lambda: BoundedTransform([0, 0], 1).fit(POINTS, None),
        lambda: PeriodicTransform({0: (0, np.inf)}),
        lambda: PeriodicTransform({4: (0, 1)}).fit(POINTS, None),
    ],
)
def test_bad_bounds_are_refused(make):
    with pytest.raises(ArgumentError):
        make()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("num_different", [1, 2, 3])
def test_affine_survives_copies_of_a_few_points(dtype, num_different):
    for seed in range(50):
        rows = np.random.default_rng(seed).normal(3, 1, (num_different, 4)).astype(dtype)
        points, weights = (
            np.repeat(rows, 600 // num_different, axis=0),
            np.full(600, 1 / 600, dtype),
        )
        assert np.isfinite(AffineTransform().fit(points, weights).forward(points)[0]).all()
