"""Reporting a run through the `logging` module."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from sequince.arrays.arguments import require_count
from sequince.arrays.types import Key
from sequince.smc import ParticleState, StepContext
from sequince.steps.base import HostStep, Step, StepResult, as_step


@dataclass(frozen=True, eq=False)
class LogStep(HostStep):
    """Logs the effective sample size and the status of other steps.

    It needs the host. Under the functional driver, log from a callback instead.

    Args:
        frequency: The number of iterations between messages.
        watched: The steps whose `status` is logged.
        logger: Where the messages go.
        level: Their level.

    Examples:
        >>> import logging, sys
        >>> import sequince as sq
        >>> logger = logging.Logger("example")
        >>> logger.addHandler(logging.StreamHandler(sys.stdout))
        >>> smc = sq.SequentialMonteCarlo([sq.steps.LogStep(logger=logger)])
        >>> result = smc.run(sq.ParticleState([0, 1]), rng=0, num_steps=1)
        iteration 0: ess=2
    """

    frequency: int = 1
    watched: Sequence[Step] = field(default=(), compare=False)
    logger: logging.Logger = field(default=logging.getLogger("sequince"), compare=False)
    level: int = field(default=logging.INFO, compare=False)

    def __post_init__(self) -> None:
        require_count("frequency", self.frequency)

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        index = int(context.step_index)
        if index % self.frequency == 0 and self.logger.isEnabledFor(self.level):
            figures = {"ess": float(state.ess)}
            for step in self.watched:
                figures |= as_step(step).status(context)
            listed = ", ".join(f"{name}={value:.6g}" for name, value in figures.items())
            self.logger.log(self.level, "iteration %d: %s", index, listed)
        return state, context, key, None


def logging_steps(logging_frequency: int, watched: Sequence[Step]) -> list[Step]:
    """The steps that a factory's `logging_frequency` stands for: none if it is zero."""
    frequency = require_count("logging_frequency", logging_frequency, minimum=0)
    return [LogStep(frequency, watched)] if frequency else []
