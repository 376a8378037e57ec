"""The exceptions of this package."""

import linecache

from sequince.errors import ArgumentError, SequinceError


class NoDeviceError(SequinceError, RuntimeError):
    """CUDA was asked for, and CuPy finds no usable GPU."""


class TranslationError(ArgumentError):
    """Python that cannot be turned into a kernel, or whose kernel gives other values."""

    @classmethod
    def at(cls, filename: str, line: int, reason: str) -> "TranslationError":
        text = linecache.getline(filename, line).strip()
        return cls(f'Cannot translate "{filename}", line {line}: {reason}\n    {text}')
