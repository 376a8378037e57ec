"""What `run` returns."""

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
class Result(Chain, Diagnostics):
    """A chain with its diagnostics, and the state from which it can go on."""

    names: tuple[str, ...]
    thin: int
    acceptance_rates: Array
    """For each move, over every sweep; NaN for a move that was never chosen."""
    state: EnsembleState

    def samples(self, discard: int | None = None) -> Array:
        """Positions after `discard` recorded sweeps (by default, burn-in), shape (n, d)."""
        first = self.burn_in if discard is None else require_count("discard", discard, 0)
        return self.positions[first:].reshape(-1, len(self.names))

    def __getitem__(self, name: str) -> Array:
        """The samples of one parameter."""
        return self.samples()[:, choose("name", name, {n: i for i, n in enumerate(self.names)})]

    def summary(self) -> str:
        """A table of the parameters, then the moves' acceptance rates and any problems."""
        nsweeps, nwalkers, _ = self.positions.shape
        width = max(map(len, self.names))
        titles = "mean", "sd", "5%", "95%", "tau", "ESS"
        lines = [
            f"{nsweeps} recorded sweeps of {nwalkers} walkers; burn-in {self.burn_in}",
            " " * width + "".join(f"{title:>12}" for title in titles),
        ]
        samples = to_numpy(self.samples()).astype(float)
        columns = (
            samples.mean(axis=0),
            samples.std(axis=0),
            *np.quantile(samples, [0.05, 0.95], axis=0),
            self.autocorrelation_time.round(1),
            self.effective_sample_size.round(),
        )
        for name, *figures in zip(self.names, *columns, strict=True):
            lines.append(name.ljust(width) + "".join(f" {figure:11.5g}" for figure in figures))
        for move, rate in zip(self.state.mixture.moves, self.acceptance_rates, strict=True):
            lines.append(f"{rate:4.0%} accepted: {move}")
        return "\n".join([*lines, *self.problems])


def as_names(names: Any, initial: Any, ndim: int) -> tuple[str, ...]:
    """`names`, or else a data frame's columns, or else x0, x1 and so on."""
    if names is None:
        names = getattr(initial, "columns", [f"x{index}" for index in range(ndim)])
    texts = tuple(map(str, names if np.iterable(names) and not isinstance(names, str) else [names]))
    if len(texts) != ndim or max(Counter(texts).values()) > 1:
        raise ArgumentError(f"names must be {ndim} distinct names; got {names!r}.")
    return texts
