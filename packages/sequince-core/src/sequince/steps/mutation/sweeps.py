"""How many sweeps a mutation makes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias, TypeVar

from sequince.arrays import backend
from sequince.arrays.arguments import require_between, require_count
from sequince.arrays.types import Array, Key
from sequince.statistics.covariance import cholesky, weighted_moments
from sequince.steps.mutation.base import Mutation, Reference
from sequince.steps.mutation.chains import Chains

Carried = TypeVar("Carried")
Sweep: TypeAlias = Callable[[Chains, Carried, Key], tuple[Chains, Carried, Key]]
"""One move of every chain. The second argument is whatever else the mutation carries."""

_RANK_PIVOTS = 8
_PATIENCE = 4
_PASSES_AFTER_COLLAPSE = 20


@dataclass(frozen=True, eq=False)
class SweepingMutation(Mutation):
    """A mutation that repeats one sweep over the particles, by default until they have mixed.

    Args:
        num_steps: A fixed number of sweeps.
        max_steps: The most sweeps, by default 100 + 20d. Reaching it puts a warning on the result.
        correlation: The particles have mixed when the rank of their likelihood has at most this
            correlation with its start, and their position at most its square root.
        transform: The coordinates to propose in: a transform, "affine", or None for the user's.
        block: The columns that move; by default, all.
    """

    num_steps: int | None = field(default=None, kw_only=True)
    max_steps: int | None = field(default=None, kw_only=True)
    correlation: float = field(default=0.25, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("correlation", self.correlation, 0, 1)
        for name in ("num_steps", "max_steps"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))

    def num_passes(self, particles: Array) -> Array:
        size, ndim = particles.shape
        if self.num_steps is not None:
            return super().num_passes(particles)
        # Copies of a few points give no scale to propose or to measure mixing by. Each fit is then
        # a little wider than the last, until the particles fill the target.
        is_collapsed = count_different(particles) < min(2 * ndim + 8, size // 8)
        return 1 + backend.integer(is_collapsed, particles) * _PASSES_AFTER_COLLAPSE

    def sweeps_per_test(self, ndim: int) -> int:
        """How many sweeps are made between tests for mixing."""
        return 1

    def repeat(
        self,
        sweep: Sweep[Carried],
        chains: Chains,
        carried: Carried,
        key: Key,
        reference: Reference,
        mixing: "Mixing | None" = None,
    ) -> tuple[Chains, Carried, Key]:
        """Run the sweeps. By default, distance is measured against the reference's covariance."""
        like = chains.position
        if backend.is_traced(like):
            from sequince.arrays.xla.rewriting import call_rewritten

            # The draws stay, so that a key gives the same run under both drivers.
            sweep = partial(call_rewritten, sweep, draws=False)

        def sweep_until(
            stop: Array | int, start: tuple[Chains, Carried, Key]
        ) -> tuple[Chains, Carried, Key]:
            return backend.while_loop(
                lambda held: held[0].sweeps < stop, lambda held: sweep(*held), start, like
            )

        if self.num_steps is not None:
            return sweep_until(self.num_steps, (chains, carried, key))
        xp, ndim = backend.namespace(like), like.shape[1]
        limit, stride = self.max_steps or 100 + 20 * ndim, self.sweeps_per_test(ndim)
        most = min(_PATIENCE * (ndim + 1), limit)
        patience = backend.integer(backend.asarray(most * reference.importance, like), like)
        is_unmixed = (mixing or Mixing(chains, reference)).is_unmixed

        def sweep_and_test(held: tuple[Chains, Carried, Key]) -> tuple[Chains, Carried, Key]:
            if stride == 1:
                chains, carried, key = sweep(*held)
            else:
                stop = xp.minimum(held[0].sweeps + stride, backend.integer(limit, like))
                chains, carried, key = sweep_until(stop, held)
            unmixed = is_unmixed(chains, self.correlation, patience)
            return chains._replace(unmixed=unmixed), carried, key

        return backend.while_loop(
            lambda held: held[0].unmixed & (held[0].sweeps < limit),
            sweep_and_test,
            (chains._replace(unmixed=backend.flag(True, like)), carried, key),
            like,
        )


def count_different(position: Array) -> Array:
    """The number of different rows, given that copies lie side by side."""
    return backend.count(position[1:, 0] != position[:-1, 0]) + 1


class Mixing:
    """Measures how far chains have come, in likelihood rank and in space.

    Both measures are squared changes, on a scale where independent draws average one.
    """

    def __init__(self, start: Chains, reference: Reference, whitener: Array | None = None) -> None:
        self._xp = xp = backend.namespace(start.position)
        _, covariance = weighted_moments(reference.position, reference.weights)
        factor = cholesky(covariance)
        whitener = xp.linalg.inv(factor) if whitener is None else whitener
        self._whitener = whitener / math.sqrt(2 * whitener.shape[0])
        self._coordinate_scales = 0.5**0.5 / xp.sqrt(xp.sum(factor * factor, axis=1, keepdims=True))
        # Counting the pivots below a value gives a coarse rank without a sort.
        stride = max(reference.weights.shape[0] // _RANK_PIVOTS, 1)
        self._pivots = reference.log_likelihood[::stride][:, None]
        self._start, self._start_ranks = start, self._ranks(start)
        # Without resampling, some particles lie outside the target and may never move.
        inside = xp.astype(start.log_density > -math.inf, factor.dtype) + 1e-30
        self._shares = inside / xp.sum(inside)
        deviations = self._start_ranks - self._shares @ self._start_ranks
        self._rank_spread = 2 * (self._shares @ (deviations * deviations))

    def _ranks(self, chains: Chains) -> Array:
        is_above = chains.points.log_likelihood > self._pivots
        return backend.sum_rows(self._xp.astype(is_above, self._pivots.dtype))

    def _changes(self, before: Chains, after: Chains) -> tuple[Array, Array]:
        """For each chain, the whitened distance, shape (n,), and each coordinate's, (d, n)."""
        xp, ndim = self._xp, self._whitener.shape[0]
        steps = (after.position - before.position).T
        whitened = self._whitener @ steps
        # The caps keep a few long jumps from standing in for the chains that stayed put.
        return (
            xp.minimum(backend.sum_rows(whitened * whitened), backend.asarray(1 + 2 / ndim, steps)),
            xp.minimum(xp.abs(steps) * self._coordinate_scales, backend.asarray(2.0, steps)) ** 2,
        )

    def gain(self, before: Chains, after: Chains) -> Array:
        """What one sweep did for each chain."""
        change = self._ranks(after) - self._ranks(before)
        whitened, by_coordinate = self._changes(before, after)
        return (
            whitened
            + backend.sum_rows(by_coordinate) / by_coordinate.shape[0]
            + change * change / (self._rank_spread + 1)
        )

    def is_unmixed(self, chains: Chains, correlation: float, patience: Array) -> Array:
        change = self._ranks(chains) - self._start_ranks
        # The slack is for a flat likelihood, whose ranks never change.
        ranks_remain = (
            self._shares @ (change * change) + 1e-4 < (1 - correlation) * self._rank_spread
        )
        whitened, by_coordinate = self._changes(self._start, chains)
        least = self._xp.minimum(
            whitened @ self._shares, self._xp.min(by_coordinate @ self._shares)
        )
        return ranks_remain | (
            (least < 1 - min(math.sqrt(correlation), 0.5)) & (chains.sweeps < patience)
        )
