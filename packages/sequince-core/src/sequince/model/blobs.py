"""Derived quantities that a density returns beside its value."""

from typing import Any

import numpy as np

from sequince.arrays import backend
from sequince.errors import DensityError
from sequince.model.densities import as_real_array


def split_blob(returned: Any, name: str, axis: int = 0) -> tuple[Any, Any]:
    """A value, and a copy of its blob. Several blobs are stacked along `axis`, 1 for a batch.

    Where the value is -inf, the blob may be left out, and is then None.
    """
    if not isinstance(returned, tuple) or len(returned) < 2:
        if np.all(returned == -np.inf):
            return returned, None
        raise DensityError(
            f"With blobs, {name} must return a tuple (value, blob); got {returned!r:.200}."
        )
    value = returned[0].copy() if isinstance(returned[0], np.ndarray) else returned[0]
    if returned[1] is None:
        return value, None
    like = backend.widen(value) if axis and backend.is_array(value) else np.empty(0)
    parts = [as_real_array(part, like, f"{name}, as its blob,") for part in returned[1:]]
    if len({part.shape for part in parts}) > 1:
        raise DensityError("Several blobs must share one shape; otherwise, join them in an array.")
    return value, backend.namespace(like).stack(parts, axis=axis) if parts[1:] else parts[0]


def stack_blobs(blobs: list[Any], name: str) -> np.ndarray:
    """One row for each point, with NaN where it has no blob."""
    if len(shapes := {np.shape(blob) for blob in blobs if blob is not None}) > 1:
        raise DensityError(f"The blobs of {name} must share one shape; got {sorted(shapes)}.")
    absent = np.full(shapes.pop() if shapes else (), np.nan)
    return np.array([absent if blob is None else blob for blob in blobs])
