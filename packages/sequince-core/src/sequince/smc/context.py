"""What a run carries from step to step, besides its particles."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from sequince.arrays import backend
from sequince.arrays.records import Record
from sequince.arrays.types import Array

Metadata: TypeAlias = dict[str, Any]
"""The steps' bookkeeping: arrays, in nested dicts and tuples, under a key for each step."""


@dataclass(frozen=True, eq=False)
class StepContext(Record):
    """What a run carries from step to step, besides its particles.

    The numbers are scalar arrays of the particles' library, so that a step can be compiled.

    Examples:
        >>> import numpy as np
        >>> from sequince import StepContext
        >>> context = StepContext.start(np.zeros((10, 2))).with_metadata(scale=0.5).request_stop()
        >>> context.metadata, bool(context.stop_requested)
        ({'scale': 0.5}, True)
    """

    step_index: Array
    """The number of finished iterations."""
    metadata: Metadata
    """Change it with `with_metadata`."""
    observation: Any
    """This iteration's entry of the run's `observations`, or None."""
    log_normalizer: Array
    """The log of the mass that normalising and resampling have taken out of the weights."""
    log_normalizer_variance: Array
    likelihood_calls: Array
    """Points evaluated in this iteration. The result keeps the total, which may exceed 32 bits."""
    stop_requested: Array
    stop_immediately: Array
    target: Hashable | None
    """The `Target` that the particles represent. The pipeline's weighting step sets it."""
    functional: bool
    """Whether shapes must stay fixed, because the functional driver is in charge."""

    static_fields = ("target", "functional")

    @classmethod
    def start(
        cls, like: Array, metadata: Metadata | None = None, *, functional: bool = False
    ) -> Self:
        """The context before the first iteration, for particles such as `like`."""
        zero, no = backend.asarray(0.0, like), backend.flag(False, like)
        return cls(
            step_index=backend.integer(0, like),
            metadata=dict(metadata or {}),
            observation=None,
            log_normalizer=zero,
            log_normalizer_variance=zero,
            likelihood_calls=backend.integer(0, like),
            stop_requested=no,
            stop_immediately=no,
            target=None,
            functional=functional,
        )

    def with_metadata(self, **entries: Any) -> Self:
        """A copy with these metadata entries replaced. Earlier contexts are unaffected."""
        return self.replace(metadata=self.metadata | entries)

    def count_calls(self, calls: Array | int) -> Self:
        return self.replace(likelihood_calls=self.likelihood_calls + calls)

    def request_stop(self, when: Array | bool = True) -> Self:
        """End the run once this iteration has finished."""
        return self.replace(stop_requested=self.stop_requested | when)

    def request_stop_immediately(self, when: Array | bool = True) -> Self:
        """End the run, and skip the remaining steps of this iteration."""
        return self.request_stop(when).replace(stop_immediately=self.stop_immediately | when)
