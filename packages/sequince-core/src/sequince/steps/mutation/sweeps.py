"""How many sweeps a mutation makes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from sequince import backend
from sequince.arguments import require_count
from sequince.backend import Array, Key
from sequince.covariance import cholesky, weighted_moments
from sequince.steps.mutation.base import Mutation, Reference
from sequince.steps.mutation.chains import Chains

Sweep: TypeAlias = Callable[[Chains, Any, Key], tuple[Chains, Any, Key]]
"""One move of every chain. The second argument is whatever else the kernel carries."""

_RANK_PIVOTS = 8
_RANK_CORRELATION = 0.25
_TRAVEL = 0.5
_PATIENCE = 4


@dataclass(frozen=True, eq=False)
class SweepingMutation(Mutation):
    """A mutation that repeats one sweep `num_steps` times, or by default until it has mixed.

    The chains have mixed when the rank of the likelihood has a correlation below 0.25 with its
    start, and they have gone half the squared distance between independent draws. Separate modes
    can put that distance out of reach, so it is waived after 4(d + 1) sweeps. Reaching `max_steps`
    (by default 100 + 20d) with the ranks still correlated puts a warning on the result.
    """

    num_steps: int | None = field(default=None, kw_only=True)
    max_steps: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("num_steps", "max_steps"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))

    def repeat(
        self,
        sweep: Sweep,
        chains: Chains,
        carried: Any,
        key: Key,
        reference: Reference,
        whitener: Array = None,
    ) -> tuple[Chains, Any, Key]:
        """Run the sweeps. Distance is measured after multiplying by `whitener`, of shape (d, d)."""
        like = chains.position
        if self.num_steps is not None:
            return backend.while_loop(
                lambda held: held[0].sweeps < self.num_steps,
                lambda held: sweep(*held),
                (chains, carried, key),
                like,
            )
        limit = self.max_steps or 100 + 20 * like.shape[1]
        is_unmixed = _mixing_test(chains, reference, whitener, limit)

        def checked_sweep(held: tuple[Chains, Any, Key]) -> tuple[Chains, Any, Key]:
            chains, carried, key = sweep(*held)
            return chains._replace(unmixed=is_unmixed(chains)), carried, key

        return backend.while_loop(
            lambda held: held[0].unmixed & (held[0].sweeps < limit),
            checked_sweep,
            (chains._replace(unmixed=backend.flag(True, like)), carried, key),
            like,
        )


def travel(displacements: Array, whitener: Array) -> Array:
    """Squared lengths of (n, d) displacements, on a scale where independent draws average one.

    They are capped, so that a few long jumps cannot stand in for the chains that stayed put.
    """
    xp = backend.namespace(displacements)
    ndim = displacements.shape[1]
    whitened = whitener @ displacements.T
    squares = backend.full(ndim, 0.5 / ndim, whitened) @ (whitened * whitened)
    return xp.minimum(squares, backend.asarray(1 + 2 / ndim, squares))


def _mixing_test(
    start: Chains, reference: Reference, whitener: Array, limit: int
) -> Callable[[Chains], Array]:
    xp = backend.namespace(start.position)
    size, ndim = start.position.shape
    if whitener is None:
        _, covariance = weighted_moments(reference.position, reference.weights)
        whitener = xp.linalg.inv(cholesky(covariance))
    # Counting the pivots below a value gives a coarse rank without a sort.
    pivots = reference.log_likelihood[:: max(reference.weights.shape[0] // _RANK_PIVOTS, 1)]
    each_pivot, each_chain = xp.ones_like(pivots), backend.full(size, 1 / size, pivots)

    def ranks(chains: Chains) -> Array:
        return each_pivot @ xp.astype(chains.points.log_likelihood > pivots[:, None], pivots.dtype)

    first_ranks = ranks(start)
    # The slack is for a flat likelihood, whose ranks can never change.
    needed_change = 2 * (1 - _RANK_CORRELATION) * xp.var(first_ranks) - 1e-6
    patience = min(_PATIENCE * (ndim + 1), limit)

    def is_unmixed(chains: Chains) -> Array:
        change = ranks(chains) - first_ranks
        has_travelled = each_chain @ travel(chains.position - start.position, whitener) > _TRAVEL
        has_settled = has_travelled | (chains.sweeps >= patience)
        return ~(has_settled & (change @ change / size > needed_change))

    return is_unmixed
