"""The exceptions and warnings of every Sequince library."""


class SequinceError(Exception):
    """Base of all our exceptions. Each also derives from the built-in that fits."""


class ArgumentError(SequinceError, ValueError):
    """An argument has a value, shape or type that cannot work."""


class ConfigurationError(SequinceError, ValueError):
    """The pieces of a pipeline do not fit each other, or do not fit the driver."""


class DensityError(SequinceError, ValueError):
    """A user's log density returned something unusable."""


class CollapseError(SequinceError, ArithmeticError):
    """No particle has any weight left."""


class ResultError(SequinceError, RuntimeError):
    """A result was asked for something that it does not hold."""


class CheckpointError(SequinceError, ValueError):
    """A saved file is damaged, foreign, or from a different run. The file is left as it was."""


class MemoryLimitError(SequinceError, MemoryError):
    """A request needs more memory than the machine, the job or the GPU has."""


class WorkerError(SequinceError, RuntimeError):
    """A pool's worker died, or cannot do its work."""


class MissingDependencyError(SequinceError, ImportError):
    """An optional package is not installed."""


class SequinceWarning(UserWarning):
    """Base of all our warnings."""


class ReliabilityWarning(SequinceWarning):
    """A run finished, but its diagnostics cast doubt on the result."""
