"""Tuning particle Metropolis-Hastings from one point, with no knowledge of scales.

Single coordinates move first, with steps that grow or shrink until they fit. Then the chains run
in windows of growing length, each with a proposal fitted to the last. Between windows the number of
particles is set so that the log likelihood has a variance near one, which is about the most
efficient (Doucet, Pitt, Deligiannidis and Kohn, 2015).
"""

from typing import Any

import numpy as np

from sequince.statistics.covariance import cholesky
from smcx.data import Array
from smcx.parameters.bank import Bank, Filters
from smcx.parameters.moves import Fit, Mixture, decide

_SEARCH_SWEEPS = 30
_WINDOWS = np.array([1, 1, 1, 1, 2, 2, 3, 5]) / 16
_RESIZE_BEFORE = (0, 4, 6)
_REGROUP_BEFORE = (1, 2, 3, 4)


def warm_up(
    bank: Bank, start: Array, length: int, *, resize: bool, bar: Any
) -> tuple[Filters, Fit, Mixture]:
    """The chains after about `length` steps from the rows of `start`, and how to move them."""
    positions, steps = _search(bank, start)
    (count, size), mixture = positions.shape, Mixture()
    guesses = positions.mean(axis=0) + steps * bank.rng.standard_normal((20 * size, size))
    fit, levels = Fit.of(guesses), np.zeros(count)
    for window, span in enumerate(np.diff(np.round(length * _WINDOWS.cumsum()), prepend=0)):
        if window in _REGROUP_BEFORE:
            # A chain that is still on its way in would spoil the fit for the others.
            is_behind = levels < levels.max() - (5 + size)
            positions = np.where(is_behind[:, None], positions[levels.argmax()], positions)
        if resize and window in _RESIZE_BEFORE:
            _resize(bank, positions, may_shrink=window > 0)
        # A new estimate frees any chain that a lucky one had stuck.
        chains = bank.run(positions, bank.length)
        visited, heights, num_moves = [], [], 0
        for _ in range(int(span)):
            chains, moved = mixture.move(bank, chains, [fit], bank.length)
            visited.append(chains.positions)
            heights.append(chains.log_density())
            num_moves += moved.sum()
            bar.update()
        positions, levels = chains.positions, np.median(heights, axis=0)
        found = Fit.of(np.concatenate(visited))
        # With few moves to go by, keep the last shape, and shrink it since it was too bold.
        trust = num_moves / (num_moves + 2 * size + 2)
        new, old = (each.factor @ each.factor.T for each in (found, fit))
        fit = found._replace(factor=cholesky(trust * new + (1 - trust) * old / 4))
        mixture.adapt()
    return chains, fit, mixture


def _search(bank: Bank, positions: Array) -> tuple[Array, Array]:
    """Climb one coordinate at a time. Return the positions, and each coordinate's step."""
    log_steps = np.log(np.where(positions[0] == 0, 0.1, 0.1 * np.abs(positions[0])))
    count, size = positions.shape
    for sweep in range(_SEARCH_SWEEPS):
        for axis in range(size):
            shifted = positions.copy()
            shifted[:, axis] += np.exp(log_steps[axis]) * bank.rng.standard_normal(count)
            # Far from the mode the estimates are so noisy that a chain would stick to a kept one.
            current, proposed = bank.run(positions, bank.length), bank.run(shifted, bank.length)
            moved = decide(bank.rng, current, proposed)
            positions = np.where(moved[:, None], proposed.positions, positions)
            heights: Array = np.where(moved, proposed.log_density(), current.log_density())
            if heights.max() > -np.inf:
                positions[heights == -np.inf] = positions[heights.argmax()]
                share = moved.mean()
            else:
                # With no likelihood to go by, the steps grow to the prior's scale to look for some.
                share = np.mean(proposed.log_prior > current.log_prior - 1)
            # Noise alone accepts half or more of short steps, so the aim must be well below that.
            gain = 3.0 if sweep < 0.8 * _SEARCH_SWEEPS else 1.0
            log_steps[axis] += gain * (share - 0.3)
    return positions, np.exp(log_steps) / 4


def _resize(bank: Bank, positions: Array, *, may_shrink: bool) -> None:
    variance = bank.noise(positions, bank.length)
    # Each new size compiles again, so a near miss is left alone.
    if variance > 1.5 or (may_shrink and variance < 0.3):
        bank.resize(len(positions), bank.particles_for(variance))
