"""What `temper` returns, and when that is enough."""

from dataclasses import dataclass, replace

import numpy as np

from ensemble.diagnostics import Diagnostics, diagnose, round_up
from ensemble.engine.workspace import History
from ensemble.results import NamedChain, as_chain
from ensemble.stopping import least_sample_size
from ensemble.tempering import ladder
from ensemble.tempering.rounds import Round
from sequince.arrays.types import HostArray
from sequince.errors import ResultError
from sequince.statistics.samples import Samples

_FEWEST_ROUND_TRIPS = 1000


@dataclass(frozen=True, eq=False, repr=False)
class TemperedResult(NamedChain, Diagnostics):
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

    def as_samples(self, *, partial: bool = False) -> Samples:
        """The samples, with each walker as a chain."""
        figures = "log_evidence", "log_evidence_error", "round_trips"
        return Samples(
            self.positions,
            self.names,
            statistics={"log_likelihood": self.log_likelihoods},
            figures={name: getattr(self, name) for name in figures},
            burn_in=self.burn_in,
        )

    def samples(self) -> HostArray:
        """The positions after burn-in, shape (n, d)."""
        return self.as_samples().pooled().values

    def summary(self) -> str:
        """The evidence and the round trips, a table of the parameters, and any warnings."""
        table = self.as_samples().table(ESS=[f"{n:.0f}" for n in self.effective_sample_size])
        ladder_line = f"{self.round_trips} round trips over {len(self.betas)} rungs"
        return "\n".join([self._evidence(), ladder_line, table, *self.warnings])

    def _evidence(self) -> str:
        return f"log Z = {self.log_evidence:.3f} ± {self.log_evidence_error:.3f}"

    def __repr__(self) -> str:
        return f"TemperedResult({self._evidence()}, {self._headline()})"


def result_of(
    current: Round, names: tuple[str, ...], effective_samples: int, evidence_error: float
) -> TemperedResult:
    """The round so far, with a warning for each goal that it misses."""
    walkers = current.walkers
    if walkers.done < 2 * current.thin:
        raise ResultError(
            "This run has only just begun a round. Open it again later, or resume it."
        )
    history = History(*(rows[: walkers.done // current.thin] for rows in current.history))
    chain = as_chain(history, np.arange(walkers.positions.shape[1]), None)
    diagnostics = diagnose(chain)
    size = least_sample_size(chain, diagnostics)
    measures = current.measures[diagnostics.burn_in * current.thin : walkers.done]
    log_evidence, error = ladder.evidence(measures if len(measures) > 1 else current.measures[:2])
    doubts = []
    if walkers.round_trips < _FEWEST_ROUND_TRIPS:
        doubts.append(
            f"Too few round trips: {walkers.round_trips} walkers went from the prior to the "
            f"posterior and back, and {_FEWEST_ROUND_TRIPS} should. Modes may be missing, or have "
            "the wrong shares."
        )
    if diagnostics.warnings or size < effective_samples or not error <= evidence_error:
        doubts.append(
            f"The run is too short: it has {size:.0f} of {effective_samples} effective samples"
            f"{', which the chain is too short to confirm' * bool(diagnostics.warnings)}, and the "
            f"error of log Z is {error:.2g} for a goal of {evidence_error:.2g}."
        )
    advice = f"Pass nsweeps={round_up(4 * (current.sweep_count + current.length))}."
    return TemperedResult(
        **vars(replace(chain, positions=history.blobs[..., 1:].copy())),
        **vars(replace(diagnostics, warnings=tuple(f"{doubt} {advice}" for doubt in doubts))),
        names=names,
        thin=current.thin,
        log_likelihoods=history.blobs[..., 0].copy(),
        log_evidence=log_evidence,
        log_evidence_error=error,
        round_trips=walkers.round_trips,
        betas=current.betas,
        swap_rates=1 - measures[:, ladder.REJECTION].mean(axis=0),
        sweep_count=current.sweep_count,
    )
