"""Running until there are enough effective samples, in bounded memory.

When to look and when to thin depend only on the number of sweeps, so a resumed run does the same.
"""

import math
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


def shortfall(chain: Chain, effective_samples: int) -> float:
    """About how many times as long the chain must be to meet the goal; inf if it is unreliable."""
    if chain.logdensities.size < effective_samples or (diagnostics := diagnose(chain)).warnings:
        return math.inf
    size = diagnostics.effective_sample_size.min()
    # The tails cost twice as much to look at, so they wait for the means.
    size = size if size < effective_samples else least_sample_size(chain, diagnostics)
    return float(effective_samples / size) if size else math.inf
