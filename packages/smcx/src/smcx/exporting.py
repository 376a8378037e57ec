"""Handing a sampler's PyTree of parameters to the core's tables, exports and plots."""

from typing import Any

import jax
import numpy as np

from sequince import Samples
from smcx.data import Array
from smcx.staging import PyTree


def columns(params: PyTree, num_axes: int) -> tuple[Array, list[str]]:
    """The leaves side by side after their leading axes, and a name from each one's path."""
    parts, names = [], []
    for path, leaf in jax.tree.leaves_with_path(params):
        is_named = bool(path) and not isinstance(path[0], jax.tree_util.SequenceKey)
        stem = ("" if is_named else "x") + jax.tree_util.keystr(path, simple=True, separator=".")
        for entry in np.ndindex(leaf.shape[num_axes:]):
            index = ",".join(map(str, entry))
            names.append(stem + (f"[{index}]" if path and entry else index))
        parts.append(np.asarray(leaf).reshape(*leaf.shape[:num_axes], -1))
    return np.concatenate(parts, axis=-1), names


def weighted_samples(result: Any) -> Samples:
    """For a result with weighted `particles` and an evidence."""
    figures = {
        "log_evidence": float(result.marginal_loglik),
        "log_evidence_error": float(result.marginal_loglik_variance) ** 0.5,
    }
    return Samples(*columns(result.particles, 1), np.exp(result.log_weights), figures=figures)
