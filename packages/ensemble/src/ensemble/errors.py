"""The exception that only this library raises."""

from sequince.errors import SequinceError


class InvalidStateError(SequinceError, RuntimeError):
    """A sweep of this ensemble failed part of the way, or is still under way.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> state = ensemble.initialize(0, lambda x: 1 / 0, start, logdensities=np.zeros(16))
        >>> try:
        ...     ensemble.step(state)
        ... except ZeroDivisionError:
        ...     print(state)
        EnsembleState(16 walkers, 2 coordinates, invalid)
    """
