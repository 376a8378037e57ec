"""Handing a sampler's PyTree of parameters to the core's tables, exports and plots."""

from typing import Any

import jax
import numpy as np

from sequince import Samples
from sequince.results import Result
from smcx.data import Array
from smcx.tracing.staging import PyTree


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


class WeightedParameters(Result):
    """The table and exports of a result that has weighted `particles` and an evidence."""

    def as_samples(self: Any, *, partial: bool = False) -> Samples:
        figures = {
            "log_evidence": float(self.marginal_loglik),
            "log_evidence_error": float(self.marginal_loglik_variance) ** 0.5,
        }
        return Samples(*columns(self.particles, 1), np.exp(self.log_weights), figures=figures)
