"""What `run` and `read_chain` return."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from ensemble.diagnostics import Diagnostics
from ensemble.sampler import Chain
from ensemble.state import EnsembleState
from sequince.arguments import choose, require_count
from sequince.backend import Array, to_numpy
from sequince.errors import ArgumentError


@dataclass(frozen=True, eq=False, repr=False)
class NamedChain(Chain):
    """A chain from `run`, with its parameters' names and the sweeps between its rows."""

    names: tuple[str, ...]
    thin: int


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
        table = [["", "mean", "sd", "5%", "95%", "tau", "ESS"]]
        columns = to_numpy(self.samples()).T, self.autocorrelation_time, self.effective_sample_size
        for name, values, time, size in zip(self.names, *columns, strict=True):
            table.append([name, *_describe(values), f"{time:.1f}", f"{size:.0f}"])
        first, *widths = (max(map(len, column)) + 2 for column in zip(*table, strict=True))
        lines = [f"{nsweeps} recorded sweeps of {nwalkers} walkers; burn-in {self.burn_in}"]
        lines += [row[0].ljust(first) + "".join(map(str.rjust, row[1:], widths)) for row in table]
        for move, rate in zip(self.state.mixture.moves, self.acceptance_rates, strict=True):
            lines.append(f"{rate:4.0%} accepted: {move}")
        return "\n".join([*lines, *self.problems])


def _describe(values: Array) -> list[str]:
    """The mean, standard deviation and two quantiles, with enough digits to resolve the spread."""
    unit = np.abs(values).max() or 1.0
    mean, spread = np.mean(values / unit), np.std(values / unit)
    digits = min(3 + math.ceil(-math.log10(spread)), 17) if spread > 0 else 17
    low, high = np.quantile(values, [0.05, 0.95])
    figures = (mean * unit, digits), (spread * unit, 3), (low, digits), (high, digits)
    return [f"{figure:.{count}g}" for figure, count in figures]


def as_names(names: Any, initial: Any, ndim: int) -> tuple[str, ...]:
    """`names`, or else a data frame's columns, or else x0, x1 and so on."""
    if names is None:
        names = getattr(initial, "columns", [f"x{index}" for index in range(ndim)])
    texts = tuple(map(str, names if np.iterable(names) and not isinstance(names, str) else [names]))
    if len(texts) != ndim or max(Counter(texts).values()) > 1:
        raise ArgumentError(f"names must be {ndim} distinct names; got {names!r}.")
    return texts
