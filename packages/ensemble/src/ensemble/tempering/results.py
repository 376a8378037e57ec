"""What `temper` returns, and when that is enough."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ensemble.diagnostics import diagnose, round_up
from ensemble.engine.workspace import History
from ensemble.results import DiagnosedChain, as_chain
from ensemble.stopping import least_sample_size
from ensemble.tempering import ladder
from ensemble.tempering.kernels import REJECTION
from ensemble.tempering.likelihood import Model
from ensemble.tempering.rounds import SHORTEST_LAST_ROUND, Round
from sequince.arrays.types import HostArray
from sequince.errors import ResultError
from sequince.model.constraints import Share
from sequince.statistics.samples import Samples

_FEWEST_ROUND_TRIPS = 500


@dataclass(frozen=True, eq=False, repr=False)
class TemperedResult(DiagnosedChain):
    """The cold chain of `temper`'s last round, with the fields of `NamedChain` and `Diagnostics`.

    `logdensities` and the diagnostics are those of the coordinates in which the prior is a
    standard normal.

    Attributes:
        log_likelihoods: Shape (sweep, walker).
        log_evidence: The log of the integral of prior × likelihood.
        log_evidence_error: Its standard error.
        round_trips: How many walkers went from the prior to the posterior and back in this round.
        betas: Shape (rung,). The inverse temperatures, from 0 to 1.
        swap_rates: Shape (rung - 1,). The share of swaps accepted between neighbouring rungs.
        sweep_count: The sweeps of all rounds.
        num_likelihood_calls: The points at which the likelihood was evaluated, in all rounds.
        annotations: As in `sequince.Samples`.

    Examples:
        >>> from scipy import stats
        >>> import ensemble
        >>> result = ensemble.temper(lambda x: -x[0] ** 2, [stats.norm()], seed=0)
        >>> result.betas[[0, -1]]
        array([0., 1.])
    """

    log_likelihoods: HostArray
    log_evidence: float
    log_evidence_error: float
    round_trips: int
    betas: HostArray
    swap_rates: HostArray
    sweep_count: int
    num_likelihood_calls: int = 0
    annotations: dict[str, Any] = field(default_factory=dict, kw_only=True)
    saved_kind = "ensemble tempering result"

    def as_samples(self, *, partial: bool = False) -> Samples:
        """The samples, with each walker as a chain."""
        figures = "log_evidence", "log_evidence_error", "round_trips"
        return Samples(
            self.positions,
            self.names,
            statistics={"log_likelihood": self.log_likelihoods, "blobs": self.blobs},
            figures={name: getattr(self, name) for name in figures},
            burn_in=self.burn_in,
            annotations=self.annotations,
        )

    def samples(self) -> HostArray:
        """The positions after burn-in, shape (n, d)."""
        return self.as_samples().pooled().values

    def summary(self) -> str:
        """The evidence and the round trips, a table of the parameters, and any warnings."""
        sizes = [f"{n:.0f}" for n in self.effective_sample_size]
        # The diagnostics are those of the coordinates, which may be fewer than the columns.
        table = self.as_samples().table(**{"ESS": sizes} if len(sizes) == len(self.names) else {})
        ladder_line = f"{self.round_trips} round trips over {len(self.betas)} rungs"
        return "\n".join([self._evidence(), ladder_line, table, *self.warnings])

    def _evidence(self) -> str:
        return f"log Z = {self.log_evidence:.3f} ± {self.log_evidence_error:.3f}"

    def __repr__(self) -> str:
        return f"TemperedResult({self._evidence()}, {self._headline()})"


class Goals(NamedTuple):
    effective_samples: int
    evidence_error: float


def assess(current: Round, model: Model, goals: Goals) -> tuple[TemperedResult, float]:
    """The round so far, with a warning for each goal that it misses, and how many times as long it
    would have to be to meet them all."""
    walkers, ndim, share = current.walkers, len(model.names), Share(*model.share)
    if walkers.done < 2 * current.thin:
        raise ResultError(
            "This run has only just begun a round. Open it again later, or resume it."
        )
    history = History(*(rows[: walkers.done // current.thin] for rows in current.history))
    own = history._replace(blobs=history.blobs[..., 1 + ndim :].copy())
    chain = as_chain(own, np.arange(walkers.positions.shape[1]), model.blob_shape)
    diagnostics = diagnose(chain)
    size = least_sample_size(chain, diagnostics)
    # The hot rungs may settle later than the cold one.
    settled = min(max(diagnostics.burn_in * current.thin, walkers.done // 16), walkers.done - 2)
    measures = current.measures[settled : walkers.done]
    log_evidence, error = ladder.evidence(measures)
    doubts, goal = [], share.leaves(goals.evidence_error)
    whole = share.divide(log_evidence, error)
    if walkers.round_trips < _FEWEST_ROUND_TRIPS:
        doubts.append(
            f"Too few round trips: {walkers.round_trips} walkers went from the prior to the "
            f"posterior and back, and {_FEWEST_ROUND_TRIPS} should. Modes may be missing, or have "
            "the wrong shares."
        )
    if diagnostics.warnings or size < goals.effective_samples or not error <= goal:
        doubts.append(
            f"The run is too short: it has {size:.0f} of {goals.effective_samples} effective "
            f"samples{', which the chain is too short to confirm' * bool(diagnostics.warnings)}, "
            f"and the error of log Z is {whole[1]:.2g} for a goal of {goals.evidence_error:.2g}."
        )
    shortfall = max(
        _FEWEST_ROUND_TRIPS / max(walkers.round_trips, 1),
        goals.effective_samples / max(size, 1),
        (error / goal) ** 2,
    )
    needed = max(2 * current.sweep_count * np.clip(shortfall, 2, 8), 4 * SHORTEST_LAST_ROUND)
    advice = f"Pass nsweeps={round_up(needed)}."
    result = TemperedResult(
        **vars(replace(chain, positions=history.blobs[..., 1 : 1 + ndim].copy())),
        **vars(replace(diagnostics, warnings=tuple(f"{doubt} {advice}" for doubt in doubts))),
        names=model.names,
        thin=current.thin,
        log_likelihoods=history.blobs[..., 0].copy(),
        log_evidence=whole[0],
        log_evidence_error=whole[1],
        round_trips=walkers.round_trips,
        betas=current.betas,
        swap_rates=1 - measures[:, REJECTION].mean(axis=0),
        sweep_count=current.sweep_count,
        num_likelihood_calls=current.num_calls,
        annotations=model.annotations or {},
    )
    return result, shortfall
