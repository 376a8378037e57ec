"""What `sample`, `read_chain` and `run` return."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import ClassVar, Self
from warnings import warn

import numpy as np

import sequince.results
from ensemble.arrays import Array
from ensemble.diagnostics import Diagnostics, diagnose, tail_sample_size
from ensemble.engine.workspace import History
from ensemble.state import EnsembleState
from sequince.arrays.arguments import require_count
from sequince.arrays.backend import to_numpy
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError, ReliabilityWarning
from sequince.statistics.names import columns_of
from sequince.statistics.samples import Samples
from sequince.storage.files import PathLike, read_tree, write_tree

UNFINISHED = "The run has not ended. This is the part that it had saved."


@dataclass(frozen=True, eq=False, repr=False)
class Chain(sequince.results.Result):
    """Recorded sweeps, as `sample` returns them. Its table and draws use every sweep.

    Attributes:
        positions: Shape (sweep, walker, d). The start is left out; a rejection repeats the point.
        logdensities: Shape (sweep, walker), in float64.
        accepted: Shape (sweep, walker).
        move_indices: Shape (sweep,). Which move of the mixture made each sweep.
        walker_ids: Shape (walker,).
        blobs: Shape (sweep, walker, ...), or None.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> chain = ensemble.sample(ensemble.initialize(0, logdensity, start), 100)
        >>> chain
        Chain(100 sweeps, 16 walkers, 2 coordinates)
        >>> chain["x0"].shape
        (1600,)
    """

    positions: Array
    logdensities: Array
    accepted: Array
    move_indices: Array
    walker_ids: Array
    blobs: Array | None

    def __iter__(self) -> Iterator[Array]:
        """The five arrays that every chain has, for unpacking."""
        arrays = self.positions, self.logdensities, self.accepted, self.move_indices
        return iter((*arrays, self.walker_ids))

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        """Each reason that `diagnose` finds to doubt the chain."""
        return diagnose(self).warnings

    def as_samples(self, *, partial: bool = False) -> Samples:
        """The samples on the host, with each walker as a chain."""
        statistics = {"lp": self.logdensities, "accepted": self.accepted, "blobs": self.blobs}
        return Samples(self.positions, statistics=statistics)

    def run_curves(self) -> sequince.results.Curves:
        """The median and lowest log density and the acceptance rate, in at most 200 blocks."""
        length = max(1, -(-len(self.positions) // 200))
        starts = np.arange(0, len(self.positions), length)
        values, accepted = (
            [to_numpy(rows[start : start + length]) for start in starts]
            for rows in (self.logdensities, self.accepted)
        )
        best = max((block.max() for block in values), default=0.0)
        panels = {
            "median log density, from the highest found": [np.median(b) - best for b in values],
            "lowest log density, from the highest found": [b.min() - best for b in values],
            "acceptance rate of the walkers": [block.mean() for block in accepted],
        }
        return sequince.results.Curves("recorded sweep", starts, panels)

    def __repr__(self) -> str:
        sizes = "{} sweeps, {} walkers, {} coordinates".format(*self.positions.shape)
        return f"{type(self).__name__}({sizes})"


def as_chain(history: History, walker_ids: Array, blob_shape: tuple[int, ...] | None) -> Chain:
    positions, logdensities, accepted, blobs, move_indices = history
    recorded = positions, logdensities, accepted, move_indices
    return Chain(*recorded, walker_ids, shaped_blobs(blobs, blob_shape))


def shaped_blobs(blobs: Array, shape: tuple[int, ...] | None) -> Array | None:
    """The engine keeps each blob as a flat row. This gives it the shape that the density did."""
    return None if shape is None else blobs.reshape(*blobs.shape[:-1], *shape)


@dataclass(frozen=True, eq=False, repr=False)
class NamedChain(Chain):
    """A `Chain` that `run` made, as `read_chain` returns it.

    Its table, draws and exports leave out the burn-in that `diagnose` finds. As the run may be
    unfinished, they also issue its `warnings`, unless they are given `partial=True`.

    Attributes:
        names: The name of each coordinate.
        thin: The number of sweeps from one recorded sweep to the next.
        complete: False if the run is still going on, or was interrupted.
        last_fetch: The sweep at which the warm-up last took walkers off an island, or 0.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> _ = ensemble.run(logdensity, start, 1000, seed=0, names=["a", "b"], checkpoint="run")
        >>> ensemble.read_chain("run").names
        ('a', 'b')
    """

    names: tuple[str, ...] = field()
    thin: int
    complete: bool = field(default=True, kw_only=True)
    last_fetch: int = field(default=0, kw_only=True)

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        """Each reason that `diagnose` finds to doubt the chain, and whether it is unfinished."""
        return (UNFINISHED,) * (not self.complete) + self._diagnostics.warnings

    @cached_property
    def _diagnostics(self) -> Diagnostics:
        return diagnose(self)

    def as_samples(self, *, partial: bool = False) -> Samples:
        """The samples on the host, with their names and burn-in."""
        diagnostics = self._diagnostics
        for doubt in () if partial else diagnostics.warnings:
            warn(doubt, ReliabilityWarning, stacklevel=3)
        return replace(super().as_samples(), names=self.names, burn_in=diagnostics.burn_in)


@dataclass(frozen=True, eq=False, repr=False)
class DiagnosedChain(NamedChain, Diagnostics):
    """What the results of `run` and `temper` share."""

    saved_kind: ClassVar[str]

    def save(self, path: PathLike) -> None:
        """Write one HDF5 file, which `sequince.load` opens whole, without the model."""
        parts = {part.name: getattr(self, part.name) for part in fields(self)}
        write_tree(path, self.saved_kind, {k: v for k, v in parts.items() if k != "state"})

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """What `save` wrote, in NumPy arrays."""
        return cls(**read_tree(path, cls.saved_kind))


@dataclass(frozen=True, eq=False, repr=False)
class Result(DiagnosedChain):
    """What `run` returns: the fields of `NamedChain` and of `Diagnostics`, and these.

    Attributes:
        moves: A description of each move.
        acceptance_rates: For each move, over every sweep; NaN for a move that was never chosen.
        state: The ensemble after the last sweep, which `step` and `sample` can advance. It needs
            the density, so a result from a file has None.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> result = ensemble.run(logdensity, start, 1000, seed=0, names=["a", "b"])
        >>> result.samples(discard=200).shape
        (12800, 2)
        >>> result.warnings
        ()
    """

    moves: tuple[str, ...]
    acceptance_rates: HostArray
    state: EnsembleState | None = None
    saved_kind = "ensemble result"

    @cached_property
    def tail_effective_sample_size(self) -> HostArray:
        """Shape (d,). As `effective_sample_size`, for the worse of the 5% and 95% quantiles."""
        return tail_sample_size(self.positions, self.burn_in)

    def as_samples(self, *, partial: bool = False) -> Samples:
        """The samples on the host, with their names and burn-in. `run` has warned already."""
        return replace(Chain.as_samples(self), names=self.names, burn_in=self.burn_in)

    def samples(self, discard: int | None = None) -> Array:
        """The positions after `discard` recorded sweeps (by default, `burn_in`), as one float64
        array of shape (n, d)."""
        first = self.burn_in if discard is None else require_count("discard", discard, 0)
        if first >= len(self.positions):
            raise ArgumentError(
                f"discard must be below the {len(self.positions)} recorded sweeps; got {discard}. "
                "It counts sweeps after thinning."
            )
        # NumPy sums float32 rows one by one, which can put a mean many standard deviations out.
        with self.state.device.active() if self.state else nullcontext():
            return self.positions[first:].reshape(-1, len(self.names)).astype(float, copy=False)

    def __getitem__(self, name: str) -> Array:
        """The column or array of `samples()` with this name. It stays on the chain's device."""
        return self.samples()[:, columns_of(name, self.names)]

    def summary(self) -> str:
        """A table of the parameters, then the moves' acceptance rates and any warnings."""
        nsweeps, nwalkers, _ = self.positions.shape
        table = self.as_samples().table(
            tau=[f"{time:.1f}" for time in self.autocorrelation_time],
            ESS=[f"{size:.0f}" for size in self.effective_sample_size],
        )
        lines = [f"{nsweeps} recorded sweeps of {nwalkers} walkers; burn-in {self.burn_in}", table]
        for move, rate in zip(self.moves, self.acceptance_rates, strict=True):
            lines.append(f"{rate:4.0%} accepted: {move}")
        return "\n".join([*lines, *self.warnings])

    def __repr__(self) -> str:
        return f"{NamedChain.__repr__(self)[:-1]}, {self._headline()})"
