"""The walkers between two steps, and the position in their random stream."""

import hashlib
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, TypeAlias

import numpy as np

from ensemble.generators import Philox

RandomState: TypeAlias = tuple[Any, ...]
"""What `numpy.random.get_state` returns. Its key seeds the sampler, and never changes. Its last
entry, which NumPy ignores unless the one before is 1, holds the number of sweeps made with it."""


class State:
    """The walkers after a step. It unpacks to `coords, log_prob, random_state` and any `blobs`.

    Args:
        coords: Shape (walker, d); or another state, which then gives the other three too.
        log_prob: Shape (walker,), or None to have it computed.
        blobs: Shape (walker, ...), or None.
        random_state: As from `numpy.random.get_state`, or None for the sampler's own.
        copy: Copy all four.

    Examples:
        >>> import ensemble
        >>> coords, log_prob, random_state = ensemble.State([[0.0], [1.0]], log_prob=[0.0, -0.5])
        >>> coords.shape
        (2, 1)
    """

    def __init__(
        self,
        coords: Any,
        log_prob: Any = None,
        blobs: Any = None,
        random_state: Any = None,
        copy: bool = False,
    ) -> None:
        if hasattr(coords, "log_prob") and hasattr(coords, "coords"):
            given = coords
            coords, log_prob, blobs = given.coords, given.log_prob, given.blobs
            random_state = given.random_state
        parts = np.atleast_2d(coords), log_prob, blobs, random_state
        self.coords, self.log_prob, self.blobs, self.random_state = (
            deepcopy(parts) if copy else parts
        )

    def __iter__(self) -> Iterator[Any]:
        yield from (self.coords, self.log_prob, self.random_state)
        if self.blobs is not None:
            yield self.blobs

    def __len__(self) -> int:
        return 3 + (self.blobs is not None)

    def __getitem__(self, index: int) -> Any:
        return tuple(self)[index]

    def __repr__(self) -> str:
        return "State({} walkers, {} coordinates)".format(*self.coords.shape)


def stream_of(random_state: RandomState) -> tuple[Philox, int]:
    """The generator that a NumPy state stands for, and the number of sweeps made with it."""
    _, key, position, has_spare, spare = random_state
    words = np.append(key, position).astype("<u4").tobytes()
    seed = int.from_bytes(hashlib.sha256(words).digest()[:16])
    return Philox(seed), 0 if has_spare else int(abs(spare))


def after_sweeps(random_state: RandomState, sweeps: int) -> RandomState:
    return *random_state[:3], 0, float(sweeps)
