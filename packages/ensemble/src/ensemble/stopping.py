"""Running until there are enough effective samples, in bounded memory.

When to look and when to thin depend only on the number of sweeps, so a resumed run does the same.
"""

from dataclasses import dataclass

from ensemble.diagnostics import Diagnostics, diagnose, tail_sample_size
from ensemble.engine.workspace import History
from ensemble.results import Chain

_FIRST_CHECK, _GROWTH = 100, 1.25
_FEWEST_ROWS, _POINTS_PER_SAMPLE = 1024, 16


@dataclass
class Record:
    """Room for a run's chain. Row i is for the walkers after (i + 1) × `thin` sweeps."""

    history: History
    thin: int

    @property
    def full_at(self) -> int:
        """The number of sweeps at which the last row is written."""
        return len(self.history.positions) * self.thin

    def until(self, nsweeps: int) -> History:
        return History(*(rows[: nsweeps // self.thin] for rows in self.history))

    def halve(self) -> None:
        """Drop every second row."""
        for rows in self.history:
            rows[: len(rows) // 2] = rows[1::2].copy()
        self.thin *= 2


def rows_needed(effective_samples: int, nwalkers: int) -> int:
    """So many that, halved and less the burn-in, they are still closer than the chain's memory."""
    return max(_FEWEST_ROWS, 2 * -(-_POINTS_PER_SAMPLE * effective_samples // (2 * nwalkers)))


def next_check(nsweeps: int) -> int:
    """The first check after `nsweeps` sweeps."""
    check = _FIRST_CHECK
    while check <= nsweeps:
        check = int(check * _GROWTH)
    return check


def least_sample_size(chain: Chain, diagnostics: Diagnostics) -> float:
    """The fewest effective samples of any coordinate's mean or tail quantiles."""
    tails = tail_sample_size(chain.positions, diagnostics.burn_in)
    return float(min(diagnostics.effective_sample_size.min(), tails.min()))


def is_enough(chain: Chain, effective_samples: int) -> bool:
    if chain.logdensities.size < effective_samples:
        return False
    diagnostics = diagnose(chain)
    if diagnostics.warnings or diagnostics.effective_sample_size.min() < effective_samples:
        return False
    return least_sample_size(chain, diagnostics) >= effective_samples
