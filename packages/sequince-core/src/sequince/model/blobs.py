"""Derived quantities that a density returns beside its value."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sequince.arrays import backend
from sequince.arrays.types import HostArray
from sequince.errors import DensityError
from sequince.model.densities import as_real_array

_PLAIN_NUMBERS = frozenset({float, np.float64, int, bool, np.bool_})


def split_blob(returned: Any, name: str, axis: int = 0) -> tuple[Any, Any]:
    """A value, and a copy of its blob. Several blobs are stacked along `axis`, 1 for a batch.

    Where the value is -inf, the blob is None, whatever was returned in its place.
    """
    value, *parts = returned if isinstance(returned, tuple) and returned else (returned,)
    is_plain = type(value) in _PLAIN_NUMBERS
    if value == -math.inf if is_plain else np.all(value == -math.inf):
        return value, None
    if not parts:
        raise DensityError(
            f"With blobs, {name} must return a tuple (value, blob); got {returned!r:.200}."
        )
    # The general checks below cost several times as much as a cheap density.
    if is_plain and _PLAIN_NUMBERS.issuperset(map(type, parts)):
        return value, parts if parts[1:] else parts[0]
    if len(parts) == 1 and type(parts[0]) is np.ndarray and parts[0].dtype == float:
        return value, parts[0].copy()
    if parts[0] is None:
        return value, None
    like = backend.widen(value) if axis and backend.is_array(value) else np.empty(0)
    parts = [as_real_array(part, like, f"{name}, as its blob,") for part in parts]
    if len({part.shape for part in parts}) > 1:
        raise DensityError("Several blobs must share one shape; otherwise, join them in an array.")
    return value, backend.namespace(like).stack(parts, axis=axis) if parts[1:] else parts[0]


def stack_blobs(blobs: Sequence[Any]) -> HostArray | None:
    """One row for each point, with NaN where its blob is None; or None if they all are."""
    if (example := next((blob for blob in blobs if blob is not None), None)) is None:
        return None
    absent = np.full(np.shape(example), np.nan)
    try:
        return np.array([absent if blob is None else blob for blob in blobs], float)
    except ValueError:
        shapes = sorted({np.shape(blob) for blob in blobs if blob is not None})
        raise DensityError(f"Every point's blob must have the same shape; got {shapes}.") from None
