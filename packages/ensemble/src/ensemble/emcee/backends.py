"""Where `EnsembleSampler` keeps its steps: in memory, or in a file with emcee's layout."""

import atexit
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from ensemble.emcee.autocorr import integrated_time
from ensemble.emcee.state import RandomState, State
from sequince.arrays.arguments import require_memory
from sequince.arrays.types import HostArray
from sequince.errors import CheckpointError, ResultError
from sequince.storage.files import PathLike
from sequince.storage.pacing import Pacer

__all__ = ["Backend", "HDFBackend"]

_NAMES = "chain", "log_prob", "blobs"
_RANDOM_STATE = tuple(f"random_state_{index}" for index in range(5))
_MOST_UNSAVED = 2**26
_KEEP_FEWER = "Keep fewer steps with thin_by=, or pass backend=HDFBackend(path)."


class NoStepsError(ResultError, AttributeError):
    """No step is stored yet. Scripts for emcee catch this as an `AttributeError`."""


class Getters:
    """What a sampler and a back end both offer. Each takes the options of `get_value`."""

    def get_value(self, name: str, flat: bool = False, thin: int = 1, discard: int = 0) -> Any:
        raise NotImplementedError

    def get_chain(self, **options: Any) -> Any:
        """The positions, shape (step, walker, d)."""
        return self.get_value("chain", **options)

    def get_log_prob(self, **options: Any) -> Any:
        """The log densities, shape (step, walker)."""
        return self.get_value("log_prob", **options)

    def get_blobs(self, **options: Any) -> Any:
        """The blobs, shape (step, walker, ...), or None."""
        return self.get_value("blobs", **options)

    def get_autocorr_time(self, discard: int = 0, thin: int = 1, **options: Any) -> HostArray:
        """Each coordinate's, in stored steps. `options` go to `autocorr.integrated_time`."""
        return thin * integrated_time(self.get_chain(discard=discard, thin=thin), **options)


class _Steps(Getters):
    """What the two back ends share."""

    iteration: Any
    random_state: Any

    def _read(self, name: str, rows: slice) -> Any:
        raise NotImplementedError

    def flush(self) -> None:
        """Finish storing what has been appended."""

    def get_value(self, name: str, flat: bool = False, thin: int = 1, discard: int = 0) -> Any:
        """The stored "chain", "log_prob" or "blobs".

        Args:
            name: One of those three.
            flat: Merge the axes of steps and walkers.
            thin: Take every `thin`th step.
            discard: Leave out this many at the start.
        """
        if not self.iteration:
            raise NoStepsError("No step is stored. Run the sampler first, with store=True.")
        rows = self._read(name, slice(discard + thin - 1, self.iteration, thin))
        if rows is None or not flat:
            return rows
        return rows.reshape(len(rows) * rows.shape[1], *rows.shape[2:])

    def has_blobs(self) -> bool:
        return bool(self.iteration) and self.get_blobs(discard=self.iteration) is not None

    def get_last_sample(self) -> State:
        """The latest stored step."""
        last = (self.get_value(name, discard=self.iteration - 1) for name in _NAMES)
        coords, log_prob, blobs = (rows if rows is None else rows[0] for rows in last)
        return State(coords, log_prob, blobs, self.random_state, copy=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()


class Backend(_Steps):
    """Steps in memory.

    Args:
        dtype: The type in which positions and log densities are kept.

    Examples:
        >>> import ensemble
        >>> backend = ensemble.backends.Backend()
        >>> backend.reset(16, 2)
        >>> backend.shape, backend.iteration
        ((16, 2), 0)
    """

    def __init__(self, dtype: DTypeLike | None = None) -> None:
        self.dtype, self.initialized = np.dtype(dtype), False
        self.iteration = 0
        self.random_state = None

    def reset(self, nwalkers: int, ndim: int) -> None:
        """Forget all steps, and expect walkers of this shape."""
        self.shape, self.accepted = (int(nwalkers), int(ndim)), np.zeros(int(nwalkers))
        self.initialized, self.iteration, self.random_state = True, 0, None
        self._arrays: dict[str, HostArray] = {}

    def append(
        self, steps: dict[str, HostArray], accepted: HostArray, random_state: RandomState
    ) -> None:
        """Add the rows of "chain", "log_prob" and any "blobs", and which walkers moved in each."""
        start, stop = self.iteration, self.iteration + len(steps["chain"])
        for name, rows in steps.items():
            array = self._arrays.get(name, rows[:0])
            # Blobs that were whole numbers so far may turn out to have fractions.
            dtype = np.promote_types(array.dtype, rows.dtype) if name == "blobs" else self.dtype
            if stop > len(array) or dtype != array.dtype:
                size = max(stop, start + start // 2)
                require_memory(size * rows[0].nbytes, f"A chain of {size:,} steps", _KEEP_FEWER)
                old, array = array, np.empty((size, *rows.shape[1:]), dtype)
                array[:start], self._arrays[name] = old[:start], array
            array[start:stop] = rows
        self.iteration, self.random_state = stop, random_state
        self.accepted = self.accepted + accepted.sum(axis=0)

    def _read(self, name: str, rows: slice) -> HostArray | None:
        return self._arrays[name][rows] if name in self._arrays else None

    # emcee's back end holds these as attributes, and scripts read them.
    chain = property(Getters.get_chain)
    log_prob = property(Getters.get_log_prob)
    blobs = property(Getters.get_blobs)
    nwalkers = property(lambda self: self.shape[0])
    ndim = property(lambda self: self.shape[1])


class HDFBackend(_Steps):
    """Steps in an HDF5 file. It and emcee's class of this name read and extend each other's files.

    Steps are written in batches, so a kill loses a fiftieth of the run, and 30 seconds at most.

    Args:
        filename: The file. A sampler carries on from the steps that it holds.
        name: The group within the file.
        read_only: Refuse to write.
        dtype: The type in which positions and log densities are kept.
        compression: As for h5py's `create_dataset`.
        compression_opts: Likewise.

    Examples:
        >>> import ensemble
        >>> ensemble.backends.HDFBackend("chain.h5").reset(16, 2)
        >>> ensemble.backends.HDFBackend("chain.h5", read_only=True).shape
        (16, 2)
    """

    def __init__(
        self,
        filename: PathLike,
        name: str = "mcmc",
        read_only: bool = False,
        dtype: DTypeLike | None = None,
        compression: str | None = None,
        compression_opts: object = None,
    ) -> None:
        self.filename, self.name, self.read_only = filename, name, read_only
        self.dtype, self._pacer = np.dtype(dtype), Pacer()
        self._filters = {"compression": compression, "compression_opts": compression_opts}
        self._unsaved, self._num_saved = Backend(dtype), 0

    def open(self, mode: str = "r") -> Any:
        """The `h5py.File`, with every step so far in it."""
        self.flush()
        return self._open(mode)

    def _open(self, mode: str) -> Any:
        import h5py

        if mode != "r" and self.read_only:
            raise ResultError(f"{self.filename} was opened with read_only=True.")
        return h5py.File(self.filename, mode)

    def _attributes(self) -> dict[str, Any]:
        with self.open() as file:
            return dict(file[self.name].attrs)

    @property
    def initialized(self) -> bool:
        if not Path(self.filename).is_file() or not Path(self.filename).stat().st_size:
            return False
        with self.open() as file:
            return self.name in file

    @property
    def shape(self) -> tuple[int, int]:
        attributes = self._attributes()
        return int(attributes["nwalkers"]), int(attributes["ndim"])

    @property
    def iteration(self) -> int:
        if self._unsaved.iteration:
            return self._num_saved + self._unsaved.iteration
        return int(self._attributes()["iteration"]) if self.initialized else 0

    @property
    def accepted(self) -> HostArray:
        return self._read("accepted", slice(None))

    @property
    def random_state(self) -> RandomState | None:
        attributes = self._attributes()
        return tuple(attributes[name] for name in _RANDOM_STATE if name in attributes) or None

    def _read(self, name: str, rows: slice) -> Any:
        with self.open() as file:
            return file[self.name][name][rows] if name in file[self.name] else None

    def reset(self, nwalkers: int, ndim: int) -> None:
        """Delete this group's steps, and expect walkers of this shape."""
        with self._pacer.saving(), self._open("a") as file:
            self._unsaved.reset(nwalkers, ndim)
            file.pop(self.name, None)
            group = file.create_group(self.name)
            group.attrs.update(version="3.1", nwalkers=nwalkers, ndim=ndim)
            group.attrs.update(has_blobs=False, iteration=0)
            group["accepted"] = np.zeros(nwalkers)
            self._create(group, "chain", (nwalkers, ndim), self.dtype)
            self._create(group, "log_prob", (nwalkers,), self.dtype)

    def _create(self, group: Any, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        group.create_dataset(name, (0, *shape), dtype, maxshape=(None, *shape), **self._filters)

    def append(
        self, steps: dict[str, HostArray], accepted: HostArray, random_state: RandomState
    ) -> None:
        """As `Backend.append`. The steps are written when a save is due."""
        if "blobs" in steps and (
            steps["blobs"].dtype.hasobject or steps["blobs"].dtype.kind == "U"
        ):
            raise CheckpointError(
                "An HDF5 file cannot hold blobs that are objects or Unicode. Pass a blobs_dtype of "
                "numbers and bytes, such as [('flux', float), ('label', 'S16')]."
            )
        if not self._unsaved.iteration:
            # Opening to write shows at once if the file is not to be written.
            with self._open("a") as file:
                self._num_saved = int(file[self.name].attrs["iteration"])
            self._unsaved.reset(*steps["chain"].shape[1:])
            atexit.register(self.flush)
        self._unsaved.append(steps, accepted, random_state)
        if self._pacer.due() or self._unsaved.iteration * steps["chain"][0].nbytes > _MOST_UNSAVED:
            # While another process reads the file, the steps wait.
            with suppress(BlockingIOError):
                self.flush()

    def flush(self) -> None:
        """Write the steps that are still in memory."""
        if not (unsaved := self._unsaved).iteration:
            return
        with self._pacer.saving(), self._open("a") as file:
            group, start = file[self.name], self._num_saved
            if group.attrs["iteration"] != start:
                raise CheckpointError(f"Another sampler has written to {self.filename}.")
            for name in _NAMES:
                if (rows := unsaved.get_value(name)) is not None:
                    self._write(group, name, start, rows)
            group["accepted"][...] += unsaved.accepted
            group.attrs.update(zip(_RANDOM_STATE, unsaved.random_state or (), strict=True))
            # The count comes last, so that it never covers rows that are missing.
            group.attrs.update(has_blobs="blobs" in group, iteration=start + unsaved.iteration)
            unsaved.reset(*unsaved.shape)
        atexit.unregister(self.flush)

    def _write(self, group: Any, name: str, start: int, rows: HostArray) -> None:
        if name == "blobs":
            earlier = group[name][:0] if name in group else rows[:0]
            if name not in group or not np.can_cast(rows.dtype, earlier.dtype, "same_kind"):
                # Blobs that were whole numbers so far have turned out to have fractions.
                earlier = group.pop(name)[:start] if name in group else earlier
                self._create(group, name, rows.shape[1:2], np.dtype((rows.dtype, rows.shape[2:])))
                rows, start = np.concatenate([earlier, rows]), 0
        group[name].resize(start + len(rows), axis=0)
        group[name][start:] = rows
