"""The evidence and the posterior, read from the shells of a run."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sequince import weights
from sequince.arrays import backend
from sequince.arrays.types import HostArray
from sequince.errors import ResultError
from sequince.smc import SMCResult

LARGEST_GAP = 4.5
"""Two estimates further apart than this many combined standard errors disagree."""


@dataclass(frozen=True)
class NestedSamplingLevel:
    """One shell: the particles with `lower_threshold < log L <= upper_threshold`.

    Examples:
        >>> from scipy import stats
        >>> from sequince import ParticleState, Prior
        >>> import sequince_ns as ns
        >>> prior, log_likelihood = Prior([stats.norm()]), lambda x: -50 * x[:, 0] ** 2
        >>> smc, _, _ = ns.make_nested_sampling_smc(prior, log_likelihood)
        >>> run = smc.run(ParticleState(prior.sample(200, rng=0)), rng=0, num_steps=2)
        >>> round(run.as_nested_sampling_result().levels()[1].log_prior_volume, 3)
        -0.693
    """

    index: int
    lower_threshold: float
    upper_threshold: float
    log_prior_volume: float
    """The prior mass above the lower threshold."""
    survival_fraction: float
    """The part of that mass which is above the upper threshold."""
    num_shell_particles: int
    num_survivors: int
    log_shell_expectation: float
    """The mean, over the mass above the lower threshold, of L inside the shell and 0 outside."""
    log_evidence_increment: float
    log_evidence: float
    """The evidence in this shell and the earlier ones."""
    terminal: bool
    particles: Any = field(default=None, repr=False, compare=False)
    """The shell's particles of nonzero likelihood, as a NumPy array, if they were stored."""
    log_likelihoods: Any = field(default=None, repr=False, compare=False)


class Shells:
    """The shells of a run so far, on the host."""

    def __init__(self, run: SMCResult) -> None:
        records = backend.map_arrays(backend.to_numpy, list(run.records("shell")))
        self._shells = [_compact(shell) for record in records for shell in _shells_of(record)]
        self._increments = np.array([s["log_evidence_increment"] for s in self._shells], float)
        self._running = np.logaddexp.accumulate(self._increments)
        self.log_evidence = float(self._running[-1]) if self._shells else -math.inf
        self.error, self.inflation = math.inf, 1.0
        if self.log_evidence > -math.inf:
            ideal, self.inflation = _evidence_variance(records, self.log_evidence)
            self.error = math.sqrt(ideal * self.inflation)

    def __len__(self) -> int:
        return len(self._shells)

    @property
    def has_particles(self) -> bool:
        return all("particles" in shell for shell in self._shells)

    def posterior(self) -> tuple[HostArray, HostArray, HostArray]:
        """The stored particles, their weights, and their log likelihoods."""
        if not self.has_particles:
            raise ResultError("The run kept no samples. Run it with store_shell_particles=True.")
        if self.log_evidence == -math.inf:
            raise ResultError("No shell has any evidence yet. Resume the run.")
        pairs = zip(weights.normalize(self._increments), self._shells, strict=True)
        shares = np.concatenate(
            [share * np.exp(s["log_shares"].astype(float)) for share, s in pairs]
        )
        return self._joined("particles"), shares / shares.sum(), self._joined("log_likelihood")

    def _joined(self, name: str) -> HostArray:
        return np.concatenate([shell[name] for shell in self._shells])

    def levels(self, samples: HostArray | None) -> list[NestedSamplingLevel]:
        """`samples` are the particles of `posterior`, in the coordinates that the user knows."""
        parts: list[Any] = [None] * len(self)
        if samples is not None:
            parts = np.split(
                samples.copy(), np.cumsum([len(s["particles"]) for s in self._shells])[:-1]
            )
        return [
            NestedSamplingLevel(
                index=index,
                lower_threshold=float(shell["lower_threshold"]),
                upper_threshold=float(shell["upper_threshold"]),
                log_prior_volume=shell["log_prior_volume"],
                survival_fraction=math.exp(shell["log_survival"]),
                num_shell_particles=int(shell["size"]),
                num_survivors=shell["num_survivors"],
                log_shell_expectation=float(self._increments[index]) - shell["log_prior_volume"],
                log_evidence_increment=float(self._increments[index]),
                log_evidence=float(self._running[index]),
                terminal=shell["num_survivors"] == 0,
                particles=parts[index],
                log_likelihoods=None if samples is None else shell["log_likelihood"].copy(),
            )
            for index, shell in enumerate(self._shells)
        ]


def _shells_of(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    log_volume, log_survival = float(record["log_prior_volume"]), float(record["log_survival"])
    yield record["shell"] | {
        "log_prior_volume": log_volume,
        "log_survival": log_survival,
        "num_survivors": int(record["num_survivors"]),
    }
    if "tail" in record and record["tail"]["valid"]:
        rest = {"log_survival": -math.inf, "num_survivors": 0}
        yield record["tail"] | rest | {"log_prior_volume": log_volume + log_survival}


def _compact(shell: dict[str, Any]) -> dict[str, Any]:
    if "mask" not in shell:
        return shell
    stored = ("particles", "log_likelihood", "log_shares")
    return shell | {name: shell[name][shell["mask"]] for name in stored}


def _evidence_variance(records: list[dict[str, Any]], log_evidence: float) -> tuple[float, float]:
    """The variance of log Z to first order: that with perfect mixing, and a factor on it.

    Each level estimates all the evidence from there on by a mean over its particles: a shell
    particle contributes its likelihood, and the survivors share the later evidence equally. With
    perfect mixing the errors of these means are independent, and their variances add. The sum is
    then scaled up by how much the genealogy says that the prior volumes exceed that ideal.
    """

    def fraction(shell: dict[str, Any]) -> float:
        return math.exp(float(shell["log_evidence_increment"]) - log_evidence)

    ideal, observed, expected, later = 0.0, 0.0, 0.0, 0.0
    variances = [0.0, *(float(record["log_volume_variance"]) for record in records)]
    for record, added in reversed(list(zip(records, np.diff(variances), strict=True))):
        size, survival = float(record["live_ess"]), math.exp(record["log_survival"])
        shells = list(_shells_of(record))
        squares = sum(fraction(shell) ** 2 * float(shell["sum_squared_shares"]) for shell in shells)
        if survival > 0:
            squares += later**2 / (survival * size)
        later += sum(map(fraction, shells))
        variance = max(squares - later**2 / size, 0.0)
        ideal += variance
        if survival > 0:
            observed += later**2 * added
            expected += later**2 * (1 - survival) / (survival * size)
    return ideal, max(float(observed / expected), 1.0) if expected > 1e-12 else 1.0
