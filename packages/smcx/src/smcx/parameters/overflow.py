"""Telling overflow far from the posterior from a model that is undefined inside it.

A sampler tries wild parameters, where sound code gives NaN: a normal density does, once its scale
has underflowed to zero. So a filter that gives NaN counts as having zero likelihood. That changes
nothing if the posterior has died away before the NaN begins, and is an error otherwise.
"""

import numpy as np
from numpy.random import Generator

from sequince.arrays.types import HostArray
from sequince.errors import DensityError, SequinceError
from smcx.display import brief
from smcx.parameters.bank import Bank, Filters
from smcx.tracing.precision import unresolved_error

_NEGLIGIBLE = 10.0
"""How far the log posterior must fall below its typical value."""
_MOST_CHECKED = 8
_HALVINGS = 12
_USE_PRIOR = "Wherever the model is not defined, log_prior_fn must return -inf."


def require_harmless(rng: Generator, bank: Bank, typical: Filters, spread: HostArray) -> None:
    """Bisect from the `typical` rows to the nearest NaNs so far, looking for a negligible density.

    `spread` is the posterior's scale in each coordinate.
    """
    undefined = bank.undefined
    level = np.median(typical.log_density()) - _NEGLIGIBLE
    offsets = (undefined - np.median(typical.positions, axis=0)) / np.where(spread > 0, spread, 1)
    nearest = np.argsort(np.abs(offsets).max(axis=1))[: min(len(typical.positions), _MOST_CHECKED)]
    inner, outer = rng.permutation(typical.positions)[: len(nearest)], undefined[nearest]
    for _ in range(_HALVINGS):
        if not len(inner):
            return
        middle = bank.run(rng, (inner + outer) / 2, bank.length)
        is_suspect = middle.is_undefined | (middle.log_density() > level)
        outer = np.where(middle.is_undefined[:, None], middle.positions, outer)[is_suspect]
        inner = np.where(middle.is_undefined[:, None], inner, middle.positions)[is_suspect]
    if len(outer):
        raise undefined_at(bank, outer[0])


def undefined_at(bank: Bank, position: HostArray, remedy: str = _USE_PRIOR) -> SequinceError:
    where = f"at params = {brief(bank.params(position))}"
    if bank.is_unresolved(position):
        return unresolved_error(where)
    return DensityError(f"A log density of the model was NaN or +inf {where}. {remedy}")
