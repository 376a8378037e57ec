"""The exception that only this library raises."""

from sequince.errors import SequinceError


class InvalidStateError(SequinceError, RuntimeError):
    """A sweep of this ensemble failed part of the way, or is still under way."""
