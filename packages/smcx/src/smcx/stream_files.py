"""What a saved stream holds. Its names are fixed, whatever the code calls the same things."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sequince.storage.files import PathLike
from sequince.storage.folders import CheckpointFolder
from smcx import likelihood

KIND = "smcx stream"

# Format 1 named each array by its path in the code of the time. The longest match counts.
_FORMAT_1_NAMES = {
    ".is_first": "is_first",
    ".mean": "mean",
    ".factor.": "covariance_",
    ".watch.anchor.": "steady_",
    ".watch.steps": "steady_steps",
    ".observed": "observed",
    ".regression.": "diffuse_",
    ".words": "random_words",
    ".progress.private": "carried",
    ".progress.record.particles": "particles",
    ".progress.record.": "",
    ".progress.ess": "ess",
    ".last_seen": "last_emission",
}
_FORMAT_1_FILTERS_NAMES = {
    ".progress.private.families": "families",
    ".progress.private.family_errors": "family_errors",
    ".progress.private.variance": "loglik_variance",
}
_FORMAT_1_LIU_WEST_NAMES = {
    ".progress.record.particles.state": "particles",
    ".progress.record.particles.params": "params",
}


@dataclass
class SavedStream:
    """Where a stream has got to. `sequince.load` returns one, and `Stream.restore` goes on."""

    filter: str
    num_steps: int
    state: dict[str, Any] = field(repr=False)
    """The filter's arrays by name. Those of a caller's PyTree have their paths appended."""
    total: tuple[Any, Any] | None = field(repr=False)
    first_rows: tuple[Any, Any] | None = field(repr=False)
    leading_gaps: tuple[Any, Any] | None = field(repr=False)
    recent_dates: Any = field(repr=False)
    may_be_narrow: bool = field(default=False, repr=False)
    """Format 1 ran particle filters in float32 by default, whatever the data."""
    rejections_in_a_row: int = field(default=0, repr=False)
    """How many of the latest emissions a gate has rejected."""

    @property
    def marginal_loglik(self) -> float:
        """The log likelihood of every emission so far."""
        return 0.0 if self.total is None else float(likelihood.value_of(self.total))

    log_evidence = marginal_loglik

    @classmethod
    def read(cls, folder: CheckpointFolder) -> "SavedStream":
        saved = cls(**folder.read_head(from_format_1=_from_format_1))
        if "loglik_variance" in saved.state and "shifts" not in saved.state:
            # Earlier files of particle filters lack the check of the error bar.
            saved.state.pop("takeover", None)
            saved.state["shifts"] = np.zeros(len(saved.state["families"]), np.int32)
            saved.state["tail_variance"] = np.zeros_like(saved.state["loglik_variance"])
        if "steady_steps" in saved.state:
            saved.state = _from_factored_filter(saved.state, saved.filter == "Kalman filter")
        return saved


def load(path: PathLike) -> SavedStream:
    return SavedStream.read(CheckpointFolder(path, KIND))


def _from_format_1(head: dict[str, Any]) -> dict[str, Any]:
    names = dict(_FORMAT_1_NAMES)
    if head["filter"] != "custom particle filter":
        names |= _FORMAT_1_FILTERS_NAMES
    if head["filter"] == "liu_west filter":
        names |= _FORMAT_1_LIU_WEST_NAMES

    def renamed(path: str) -> str:
        prefix = max(filter(path.startswith, names), key=len, default="")
        return names.get(prefix, "") + path.removeprefix(prefix)

    state = {renamed(path): np.asarray(array) for path, array in head.pop("carry").items()}
    return head | {"state": state, "recent_dates": None, "may_be_narrow": "random_words" in state}


def _from_factored_filter(state: dict[str, Any], is_linear: bool) -> dict[str, Any]:
    """The first Gaussian streams all held factors, and a watch for a steady state."""
    if not is_linear:
        names = "is_first", "mean", "covariance_loadings", "covariance_variances"
        return {name: state[name] for name in names}
    wide = {name: np.asarray(array, float) for name, array in state.items()}
    found, size = dense_form(wide), len(wide["mean"])
    found |= {"mean": wide["mean"], "diffuse_log_volume": wide.get("diffuse_log_volume", 0.0)}
    count = len(wide["diffuse_values"]) if np.any(wide.get("diffuse_effects", 0)) else 0
    for name in ("effects", "slopes", "values", "weights", "norms", "units"):
        whole = np.zeros((size, size) if name in ("effects", "slopes") else size)
        if count:
            part = wide[f"diffuse_{name}"]
            whole[tuple(map(slice, part.shape))] = part
        found[f"diffuse_{name}"] = whole
    if state["mean"].dtype == np.float32:
        found["diffuse_weights"][found["diffuse_weights"] <= 1e-21] = 1e-140
    # A count of -1 says that the covariance may still hold a vague prior.
    return found | {"diffuse_count": float(count or found["covariance_loadings"][0, 0] - 1)}


def dense_form(state: dict[str, Any]) -> dict[str, Any]:
    """A factor's covariance, and the factor too if that would lose half its digits, or zeros."""
    loadings, variances = state["covariance_loadings"], state["covariance_variances"]
    covariance = loadings.T * variances @ loadings
    is_needed = np.any((variances > 0) & (variances < 1e-8 * np.diag(covariance)))
    return {
        "covariance": (covariance + covariance.T) / 2,
        "scales": np.diag(covariance),
        "covariance_loadings": is_needed * loadings,
        "covariance_variances": is_needed * variances,
    }
