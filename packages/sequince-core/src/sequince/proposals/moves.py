"""A proposal that is built from other points: where ensemble MCMC and the SMC pipelines meet."""

from typing import Protocol, runtime_checkable

import numpy as np

from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError


@runtime_checkable
class EnsembleMove(Protocol):
    """Every move of `ensemble` is one, and any one can be the `mutation` of a pipeline.

    Examples:
        >>> from sequince import EnsembleMove
        >>> class Walk:
        ...     def propose(self, rng, walkers, others):
        ...         return walkers + others.std(axis=0) * rng.normal(size=walkers.shape), 0.0
        >>> isinstance(Walk(), EnsembleMove)
        True
    """

    def propose(
        self, rng: np.random.Generator, walkers: HostArray, others: HostArray
    ) -> tuple[HostArray, HostArray | float]:
        """Proposals for `walkers`, shape (n, d), and log q(x | y) - log q(y | x) for each.

        The arrays are NumPy's. A walker's proposal may depend on itself and on `others`, but not on
        the rest of `walkers`. A proposal or a term that is not finite is a rejection.
        """


def checked_proposals(
    move: EnsembleMove, rng: np.random.Generator, walkers: HostArray, others: HostArray
) -> tuple[HostArray, HostArray]:
    """`move.propose`, as arrays of the right shapes."""
    returned = move.propose(rng, walkers, others)
    try:
        proposals, terms = returned if isinstance(returned, tuple) else ()
        if np.shape(proposals) != walkers.shape:
            raise ValueError(f"the proposals have shape {np.shape(proposals)}")
        with np.errstate(over="ignore"):
            return np.asarray(proposals, walkers.dtype), np.full(len(walkers), terms, float)
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"{type(move).__name__}.propose must return a tuple of proposals, shape "
            f"{walkers.shape}, and log Hastings terms, shape ({len(walkers)},): {error}"
        ) from error
