"""Sparing the likelihood most of the draws that a regression says would fail.

Ellipsoids fitted to the particles' positions have soft edges, so in many dimensions most of their
draws fall outside the constraint. The likelihood's values say far more about where its edge is.
A draw that is predicted to be worse than every survivor is kept only by chance, and its weight is
divided by that chance, so a wrong prediction costs variance and not bias.

Points are columns here, shape (d, n), as in `sequince.proposals.mixture`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sequince.arrays.types import HostArray
from sequince.model.transforms import Bijection
from sequince_ns.proposal.regression import in_units, regress

_FEWEST_PARAMETERS = 5
"""With fewer, few draws fail, and those are wanted for finding modes."""
_DOUBTFUL_PER_HOPEFUL = 0.3
_LEAST_CHANCE = 0.1
"""Both keep up the search for modes that the regression knows nothing of."""
_HELD_OUT = 5
"""One survivor in so many is not fitted, so that the bar allows for the errors of prediction."""


@dataclass(frozen=True)
class Surrogate:
    predict: Callable[[HostArray], HostArray]
    bar: float

    def log_chances(self, points: HostArray) -> HostArray:
        """The log probability with which each of a batch of draws is to be kept."""
        is_doubtful = self.predict(points) < self.bar
        odds = (1 + np.count_nonzero(~is_doubtful)) / (1 + np.count_nonzero(is_doubtful))
        return is_doubtful * math.log(np.clip(_DOUBTFUL_PER_HOPEFUL * odds, _LEAST_CHANCE, 1))


def fit_surrogate(
    bijection: Bijection, particles: HostArray, log_likelihoods: HostArray, num_survivors: int
) -> Surrogate | None:
    """A surrogate in the coordinates of `bijection`, from a level's survivors and its shell."""
    order = np.argsort(-log_likelihoods)[: 3 * num_survivors]
    order = order[log_likelihoods[order] > -math.inf]
    drops = log_likelihoods[order[0]] - log_likelihoods[order]
    unit = drops[num_survivors - 1]
    if particles.shape[1] < _FEWEST_PARAMETERS or not unit > 0:
        return None
    points = np.ascontiguousarray(bijection.forward(particles[order])[0].T)
    is_fitted = np.ones(len(order), bool)
    is_fitted[num_survivors - 1 :: -_HELD_OUT] = False
    predict = regress(points[:, is_fitted], in_units(-drops[is_fitted], unit))
    return Surrogate(predict, predict(points[:, :num_survivors]).min())
