"""What `run` and `read_chain` return."""

from dataclasses import dataclass, field, replace

from ensemble.diagnostics import Diagnostics, diagnose
from ensemble.sampler import Chain
from ensemble.state import EnsembleState
from sequince.arrays.arguments import choose, require_count
from sequince.arrays.backend import Array
from sequince.errors import ArgumentError
from sequince.statistics.samples import Samples


@dataclass(frozen=True, eq=False, repr=False)
class NamedChain(Chain):
    """A chain from `run`, with its parameters' names and the sweeps between its rows."""

    names: tuple[str, ...] = field()
    thin: int

    def as_samples(self, *, partial: bool = False) -> Samples:
        """Each walker is a chain, with the burn-in that `diagnose` finds."""
        burn_in = (self if isinstance(self, Diagnostics) else diagnose(self)).burn_in
        return replace(super().as_samples(), names=self.names, burn_in=burn_in)


@dataclass(frozen=True, eq=False, repr=False)
class Result(NamedChain, Diagnostics):
    """A chain with its diagnostics, and the state from which it can go on."""

    acceptance_rates: Array
    """For each move, over every sweep; NaN for a move that was never chosen."""
    state: EnsembleState

    def samples(self, discard: int | None = None) -> Array:
        """Positions after `discard` recorded sweeps (by default, burn-in): (n, d) float64."""
        first = self.burn_in if discard is None else require_count("discard", discard, 0)
        if first >= len(self.positions):
            raise ArgumentError(
                f"discard must be below the {len(self.positions)} recorded sweeps; got {discard}. "
                "It counts sweeps after thinning."
            )
        # NumPy sums float32 rows one by one, which can put a mean many standard deviations out.
        return self.positions[first:].reshape(-1, len(self.names)).astype(float, copy=False)

    def __getitem__(self, name: str) -> Array:
        """The samples of one parameter."""
        return self.samples()[:, choose("name", name, {n: i for i, n in enumerate(self.names)})]

    def summary(self) -> str:
        """A table of the parameters, then the moves' acceptance rates and any problems."""
        nsweeps, nwalkers, _ = self.positions.shape
        table = self.as_samples().table(
            tau=[f"{time:.1f}" for time in self.autocorrelation_time],
            ESS=[f"{size:.0f}" for size in self.effective_sample_size],
        )
        lines = [f"{nsweeps} recorded sweeps of {nwalkers} walkers; burn-in {self.burn_in}", table]
        for move, rate in zip(self.state.mixture.moves, self.acceptance_rates, strict=True):
            lines.append(f"{rate:4.0%} accepted: {move}")
        return "\n".join([*lines, *self.problems])

    def __repr__(self) -> str:
        return f"{NamedChain.__repr__(self)[:-1]}, {self._headline()})"
