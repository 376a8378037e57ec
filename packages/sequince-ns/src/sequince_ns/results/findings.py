"""What `sample` found, beyond the shells of its first search."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sequince.arrays.types import HostArray

# Entries that `sample` adds to the metadata of its first search.
IN_NORMAL_COORDINATES, STATE, FINDINGS = "in_normal_coordinates", "sample_state", "sample_findings"

PARTIAL = (
    "This is a partial result, and its evidence may be far too low. The run has not finished: "
    "call sample again with the same checkpoint."
)


class WeightedSamples(NamedTuple):
    """NumPy arrays with one row for each sample. The weights sum to one."""

    samples: HostArray
    weights: HostArray
    log_likelihoods: HostArray
    blobs: HostArray | None = None

    def __repr__(self) -> str:
        return "WeightedSamples({} samples of {} parameters)".format(*self.samples.shape)


class Mode(NamedTuple):
    """One separate peak of the posterior, together with any copies that only swap its labels.

    Examples:
        >>> import sequince_ns
        >>> from scipy import stats
        >>> result = sequince_ns.sample(lambda x: -50 * (x[0] - 1) ** 2, [stats.norm()], seed=0)
        >>> result.search.modes[0].peak.round(1)
        array([1.])
    """

    mass: float
    """Its share of the posterior."""
    peak: HostArray
    """The parameters of its best sample."""
    log_likelihood: float
    num_searches: int
    """How many of the independent searches led to it."""


class SearchReport(NamedTuple):
    """How thoroughly `sample` looked for modes. Print it for a table.

    Examples:
        >>> import sequince_ns
        >>> from scipy import stats
        >>> result = sequince_ns.sample(lambda x: -50 * (x @ x - 1) ** 2, [stats.norm()], seed=0)
        >>> len(result.search.modes), result.search.is_rugged
        (2, False)
    """

    modes: tuple[Mode, ...]
    """Heaviest first."""
    num_searches: int
    is_rugged: bool
    """Whether the likelihood has many peaks along some parameter."""
    smallest_basin: float
    """The share of the prior that the independent draws had a 95% chance to hit."""
    num_labellings: int
    """The orders of interchangeable parameters that were added to those that the searches saw."""
    num_climbs: int = 0
    """The direct climbs that came before the searches, with a budget or with gradients."""

    def __str__(self) -> str:
        kind = "rugged" if self.is_rugged else "smooth"
        climbs = f"Direct climbs: {self.num_climbs}. " if self.num_climbs else ""
        lines = [
            f"{climbs}Searches of a {kind} likelihood: {self.num_searches}. A basin of "
            f"{self.smallest_basin:.0e} of the prior would probably have been hit.",
            f"{'mass':>6}  {'found by':>8}  {'log L':>10}  peak",
        ]
        for mode in self.modes:
            peak = ", ".join(f"{value:.6g}" for value in mode.peak)
            lines.append(
                f"{mode.mass:6.4f}  {mode.num_searches:8}  {mode.log_likelihood:10.2f}  {peak}"
            )
        if self.num_labellings > 1:
            lines.append(f"Each mode stands for {self.num_labellings} orders of its labels.")
        return "\n".join(lines)


@dataclass(frozen=True)
class Findings:
    """The names of the fields are part of the file format."""

    log_evidence: float
    log_evidence_error: float
    num_likelihood_calls: int
    names: tuple[str, ...]
    posterior: WeightedSamples | None
    """None for a folder of format 1."""
    warnings: tuple[str, ...]
    doubt: str | None = None
    tail_index: float | None = None
    search: SearchReport | None = None
    shells_suffice: bool = True
    """Whether the shells are sound, and hold all the modes."""
    is_partial: bool = False
    annotations: dict[str, Any] = field(default_factory=dict)
    share: tuple[float, float] = (0.0, 0.0)
    """The log of what the prior's constraint allows, and its error. The shells know of neither."""

    def to_tree(self) -> dict[str, Any]:
        search = self.search and self.search._asdict() | {
            "modes": [mode._asdict() for mode in self.search.modes]
        }
        return vars(self) | {
            "posterior": self.posterior and self.posterior._asdict(),
            "search": search,
        }

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "Findings":
        if search := tree["search"]:
            search = SearchReport(**search | {"modes": tuple(Mode(**m) for m in search["modes"])})
        restored: dict[str, Any] = {
            "posterior": tree["posterior"] and WeightedSamples(**tree["posterior"]),
            "search": search,
        }
        return cls(**tree | restored)
