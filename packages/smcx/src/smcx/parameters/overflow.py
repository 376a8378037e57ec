"""Telling overflow far from the posterior from a model that is undefined inside it.

A sampler tries wild parameters, where sound code gives NaN: a normal density does, once its scale
has underflowed to zero. So a filter that gives NaN counts as having zero likelihood. That changes
nothing if the posterior has died away before the NaN begins, and is an error otherwise.
"""

import numpy as np

from sequince.errors import DensityError
from smcx.data import Array
from smcx.display import brief
from smcx.parameters.bank import Bank, Filters

_NEGLIGIBLE = 10.0
"""How far the log posterior must fall below its typical value."""
_MOST_CHECKED = 8
_HALVINGS = 12


def require_harmless(bank: Bank, typical: Filters, spread: Array) -> None:
    """Bisect from the `typical` rows to the nearest NaNs so far, looking for a negligible density.

    `spread` is the posterior's scale in each coordinate.
    """
    if not bank.undefined:
        return
    undefined, count = np.concatenate(bank.undefined), len(typical.positions)
    level = np.median(typical.log_density()) - _NEGLIGIBLE
    offsets = (undefined - np.median(typical.positions, axis=0)) / np.where(spread > 0, spread, 1)
    nearest = np.argsort(np.abs(offsets).max(axis=1))[: min(count, _MOST_CHECKED)]
    inner, outer = typical.positions, undefined[np.resize(nearest, count)]
    is_suspect = np.arange(count) < len(nearest)
    for _ in range(_HALVINGS):
        middle = bank.run((inner + outer) / 2, bank.length, is_suspect)
        is_suspect &= middle.is_undefined | (middle.log_density() > level)
        outer = np.where(middle.is_undefined[:, None], middle.positions, outer)
        inner = np.where(middle.is_undefined[:, None], inner, middle.positions)
    bank.undefined.clear()
    if is_suspect.any():
        raise undefined_at(bank, outer[is_suspect.argmax()])


def undefined_at(bank: Bank, position: Array) -> DensityError:
    return DensityError(
        f"A log density of the model was NaN or +inf at params = {brief(bank.params(position))}. "
        "Wherever the model is not defined, log_prior_fn must return -inf. If a number "
        "overflowed there, turn on jax_enable_x64."
    )
