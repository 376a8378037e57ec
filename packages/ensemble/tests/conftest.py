import numpy as np
import pytest

import ensemble


class RandomWalk(ensemble.CustomMove):
    def propose(self, rng, walkers, others):
        noise = rng.standard_normal((len(walkers), len(others))) / len(others) ** 0.5
        return walkers + noise @ (others - others.mean(axis=0)) / walkers.shape[1] ** 0.5, 0


MOVES = {
    "stretch": ensemble.StretchMove(),
    "de": ensemble.DEMove(),
    "snooker": ensemble.DESnookerMove(),
    "gaussian": ensemble.GaussianReplacementMove(),
    "widened": ensemble.GaussianReplacementMove(shrinkage=None),
    "crank_nicolson": ensemble.CrankNicolsonMove(step=0.5, num_groups=3),
    "custom": RandomWalk(),
}


@pytest.fixture(params=MOVES.values(), ids=MOVES.keys())
def move(request):
    return request.param


@pytest.fixture
def every_move():
    return ensemble.MoveMixture(MOVES.values(), [1] * len(MOVES))


@pytest.fixture
def start():
    """An odd number of draws from a standard normal in three dimensions."""
    return np.random.default_rng(0).standard_normal((21, 3))


@pytest.fixture
def normal():
    """It has the same bits for one point and for a batch."""
    return lambda x: -0.5 * (x * x).sum(axis=-1)


@pytest.fixture
def assert_same():
    def compare(first, second):
        for left, right in zip(first, second, strict=True):
            np.testing.assert_array_equal(left, right)

    return compare
