"""How the folders beside this file were written, by the release with format version 1 (6ee33d5).

Run it with that release alone. The tests import the densities and settings from here.
"""

import contextlib
import itertools
import warnings
from pathlib import Path

import numpy as np

import ensemble

FOLDER = Path(__file__).parent
START = np.random.default_rng(0).standard_normal((8, 2))
FAR_START = 1e4 + 1e-3 * START
RUN = {"seed": 3, "thin": 2, "names": ["mass", "1e3"], "blobs": True}


def density(x):
    return (-0.5 * x @ x, 2 * x) if x[0] > -1.5 else -np.inf


def plain_density(x):
    return -0.5 * (x * x).sum(axis=-1)


class Jitter(ensemble.CustomMove):
    def propose(self, rng, walkers, others):
        return walkers + others.std(axis=0) * rng.standard_normal(walkers.shape), 0.0


def state_of_every_built_in_move():
    moves = [
        ensemble.StretchMove(scale=3),
        ensemble.DEMove(gamma0=0.5),
        ensemble.DESnookerMove(),
        ensemble.GaussianReplacementMove(shrinkage=None),
        ensemble.CrankNicolsonMove(step=0.5),
    ]
    mixture = ensemble.MoveMixture(moves, [2, 1, 1, 1, 1], schedule="cycle")
    options = {"move": mixture, "walker_ids": range(80, 0, -10), "blobs": True}
    return ensemble.step(
        ensemble.initialize(ensemble.Threefry(7, (4,)), density, START, **options), 8
    )


def state_of_a_custom_move():
    start = START.astype(np.float32)
    return ensemble.step(ensemble.initialize(1, plain_density, start, move=Jitter()), 5)


def interrupted(function, calls):
    counter = itertools.count()

    def wrapper(x):
        if next(counter) == calls:
            raise KeyboardInterrupt
        return function(x)

    return wrapper


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    ensemble.save(state_of_every_built_in_move(), FOLDER / "state")
    ensemble.save(state_of_a_custom_move(), FOLDER / "custom-state")
    ensemble.run(density, START, 30, checkpoint=FOLDER / "finished", **RUN)
    with contextlib.suppress(KeyboardInterrupt):
        ensemble.run(interrupted(density, 150), START, 30, checkpoint=FOLDER / "unfinished", **RUN)
    # This one stops while its warm-up makes only DE sweeps.
    ensemble.run(plain_density, FAR_START, 40, seed=0, thin=5, checkpoint=FOLDER / "travelling")
