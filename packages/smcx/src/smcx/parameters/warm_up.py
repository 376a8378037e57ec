"""Tuning particle Metropolis-Hastings from one point, with no knowledge of scales.

Single coordinates move first, with steps that grow or shrink until they fit. Then the chains run
in windows of growing length, each with a proposal fitted to the last. Between windows the number of
particles is set so that the log likelihood has a variance near one, which is about the most
efficient (Doucet, Pitt, Deligiannidis and Kohn, 2015).

Each function takes the chains and returns new ones, so a checkpoint can be written at any step.
"""

import bisect
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.random import Generator

from sequince.arrays.types import HostArray
from sequince.statistics.covariance import cholesky, weighted_moments
from smcx.parameters.bank import Bank, Filters
from smcx.parameters.moves import Proposal, accept

_SEARCH_SWEEPS = 30
_WINDOWS = np.array([0, 1, 1, 1, 1, 2, 2, 3, 5]).cumsum() / 16
_RESIZE_BEFORE = (0, 4, 6)
_REGROUP_BEFORE = (1, 2, 3, 4)


class Chains(NamedTuple):
    """All that passes from one step of `pmmh` to the next."""

    filters: Filters
    num_particles: int
    proposal: Proposal
    """During the search, its factor is diagonal and holds each coordinate's step."""
    window: HostArray
    """For each step of this window and each chain: the position, log density and acceptance."""
    step: int = 0
    loglik_variance: float = 0.0

    def to_plain(self) -> dict[str, Any]:
        parts = {"filters": self.filters._asdict(), "proposal": self.proposal._asdict()}
        return self._asdict() | parts

    @classmethod
    def from_plain(cls, data: dict[str, Any]) -> Self:
        filters, proposal = Filters(**data["filters"]), Proposal(**data["proposal"])
        return cls(**data)._replace(filters=filters, proposal=proposal)


def start(filters: Filters, num_particles: int) -> Chains:
    point = filters.positions[0]
    steps = np.where(point == 0, 0.1, 0.1 * np.abs(point))
    return Chains(filters, num_particles, Proposal(point[None], point, np.diag(steps)), np.empty(0))


def schedule(num_warmup: int, num_parameters: int) -> list[int]:
    """The step at which each window begins, after the search, and then the end of warm-up."""
    return [_SEARCH_SWEEPS * num_parameters + round(num_warmup * share) for share in _WINDOWS]


def move(rng: Generator, bank: Bank, chains: Chains) -> tuple[Chains, HostArray]:
    """One Metropolis-Hastings step of each chain, and which of them moved."""
    positions, log_hastings, kinds, distances = chains.proposal.draw(rng, chains.filters.positions)
    filters, moved = accept(
        rng, chains.filters, bank.run(rng, positions, bank.length), log_hastings
    )
    proposal = chains.proposal.tallied(kinds, distances * moved)
    return chains._replace(filters=filters, proposal=proposal), moved


def tune(
    rng: Generator, bank: Bank, chains: Chains, edges: list[int], *, may_resize: bool
) -> Chains:
    """One step of warm-up. `edges` is what `schedule` returns."""
    if (step := chains.step) < edges[0]:
        return _search(rng, bank, chains)
    window = bisect.bisect(edges, step) - 1
    first, end = edges[window : window + 2]
    if step == first:
        chains = _begin_window(rng, bank, chains, window, end - first, may_resize=may_resize)
    chains, moved = move(rng, bank, chains)
    row = chains.filters.positions, chains.filters.log_density(), moved
    chains.window[step - first] = np.column_stack(row)
    return _refit(chains) if step == end - 1 else chains


def _search(rng: Generator, bank: Bank, chains: Chains) -> Chains:
    """Climb along one coordinate, and adjust its step."""
    positions, steps = chains.filters.positions, chains.proposal.factor.copy()
    sweep, axis = divmod(chains.step, len(steps))
    shifted = positions + steps[axis] * rng.standard_normal((len(positions), 1))
    # Far from the mode the estimates are so noisy that a chain would stick to a kept one.
    current, proposed = (bank.run(rng, points, bank.length) for points in (positions, shifted))
    filters, moved = accept(rng, current, proposed)
    heights = filters.log_density()
    if heights.max() > -np.inf:
        filters = filters.take(_best_for(heights == -np.inf, heights))
        share = moved.mean()
    else:
        # With no likelihood to go by, the steps grow to the prior's scale to look for some.
        share = np.mean(proposed.log_prior > current.log_prior - 1)
    # Noise alone accepts half or more of short steps, so the aim must be well below that.
    gain = 3.0 if sweep < 0.8 * _SEARCH_SWEEPS else 1.0
    steps[axis] *= np.exp(gain * (share - 0.3))
    return chains._replace(filters=filters, proposal=chains.proposal._replace(factor=steps))


def _best_for(is_replaced: HostArray, heights: HostArray) -> HostArray:
    """The index of each chain, or where `is_replaced`, that of the highest."""
    return np.where(is_replaced, heights.argmax(), np.arange(len(heights)))


def _begin_window(
    rng: Generator, bank: Bank, chains: Chains, window: int, length: int, *, may_resize: bool
) -> Chains:
    positions, proposal = chains.filters.positions, chains.proposal
    count, size = positions.shape
    if window == 0:
        mean, factor = positions.mean(axis=0), proposal.factor / 4
        proposal = Proposal(mean + rng.standard_normal((20 * size, size)) @ factor, mean, factor)
    if window in _REGROUP_BEFORE:
        # A chain that is still on its way in would spoil the fit for the others.
        levels = np.median(chains.window[..., -2], axis=0)
        positions = positions[_best_for(levels < levels.max() - (5 + size), levels)]
    if may_resize and window in _RESIZE_BEFORE:
        variance = bank.noise(rng, positions, bank.length)
        # Each new size compiles again, so a near miss is left alone.
        if variance > 1.5 or (window > 0 and variance < 0.3):
            bank.resize(bank.particles_for(variance))
    # A new estimate frees any chain that a lucky one had stuck.
    filters = bank.run(rng, positions, bank.length)
    blank = np.zeros((length, count, size + 2))
    return Chains(filters, bank.num_particles, proposal, blank, chains.step)


def _refit(chains: Chains) -> Chains:
    """Fit the proposal to the window that has just ended."""
    old, size = chains.proposal.factor, len(chains.proposal.mean)
    points, num_moves = chains.window[..., :size].reshape(-1, size), chains.window[..., -1].sum()
    mean, covariance = weighted_moments(points, np.full(len(points), 1 / len(points)))
    # With few moves to go by, keep the last shape, and shrink it since it was too bold.
    trust = num_moves / (num_moves + 2 * size + 2)
    factor = cholesky(trust * covariance + (1 - trust) * (old @ old.T) / 4)
    proposal = chains.proposal._replace(points=points.copy(), mean=mean, factor=factor)
    return chains._replace(proposal=proposal.with_new_shares())
