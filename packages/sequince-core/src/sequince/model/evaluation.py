"""The one evaluator of a user's density: a point or a batch at a time, here or on a pool."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, NoReturn

import numpy as np

from sequince.arrays import backend
from sequince.arrays.arguments import require_callable
from sequince.arrays.types import Array, HostArray
from sequince.errors import DensityError
from sequince.kernels import read_only
from sequince.model.batched import BatchedLogDensity, Vectorized
from sequince.model.blobs import split_blob, stack_blobs
from sequince.model.densities import as_real_array, as_values, check_log_values, explain_failure
from sequince.model.pools import Pool, Workers

WROTE_TO_ARGUMENT = (
    "The log density wrote to its argument, which would make its value belong to another point. "
    "Work on a copy: x = x.copy()."
)
_FLOATS = frozenset({float, np.float64, np.float32})
_SECONDS_PER_PIECE, _MOST_ROWS_PER_PIECE = 0.2, 4096
_FEWEST_BATCHES, _MOST_BATCHES, _ROWS_PER_BATCH = 32, 1024, 4


class Evaluated(NamedTuple):
    """What a density returned for n points."""

    values: HostArray
    """Shape (n,)."""
    blobs: HostArray | None
    """A row for each point, NaN where it has no blob; or None if no point has one."""


def join(pieces: Sequence[Evaluated]) -> Evaluated:
    """Consecutive pieces of a batch on the host, as one."""
    if len(pieces) == 1:
        return pieces[0]
    values = np.concatenate([piece.values for piece in pieces])
    shapes = sorted({blobs.shape[1:] for _, blobs in pieces if blobs is not None})
    if not shapes:
        return Evaluated(values, None)
    if shapes[1:]:
        raise DensityError(f"Every point's blob must have the same shape; got {shapes}.")
    rows = [np.full((len(v), *shapes[0]), np.nan) if b is None else b for v, b in pieces]
    return Evaluated(values, np.concatenate(rows))


class Density:
    """A user's log density in any of its forms, called in this thread.

    It checks the types and shapes of what comes back, and leaves NaN and +inf to its caller.

    Args:
        function: A function of one point, or a `BatchedLogDensity`.
        name: The user's name for it.
        blobs: It returns its value and then its blob.
        read_only: Writing to its argument is an error. Otherwise it writes to a copy.
    """

    def __init__(
        self, function: Any, name: str, *, blobs: bool = False, read_only: bool = False
    ) -> None:
        require_callable(name, function)
        self.function, self.name, self.has_blobs, self._read_only = function, name, blobs, read_only
        self.is_batched = isinstance(function, BatchedLogDensity)
        self.scalar = function.scalar if self.is_batched else function

    def __call__(self, points: HostArray, deadline: float | None = None) -> Evaluated:
        """Evaluate `points`, shape (n, d), by the batched form if there is one."""
        if self.is_batched:
            return self.of_batch(points)
        values, blobs = self.of_each(points, deadline)
        return Evaluated(np.array(values, float), blobs)

    def of_each(
        self, points: HostArray, deadline: float | None = None
    ) -> tuple[list[float], HostArray | None]:
        """The values and blobs of NumPy `points`, one call for each.

        Once `time.monotonic()` has passed `deadline`, it returns those that it has.
        """
        # Each point is a fresh and writable array: Cython and typed Numba functions refuse
        # read-only ones, and a function that remembers its last argument must not see it change.
        sent, function, has_blobs = points.copy(), self.scalar, self.has_blobs
        values: list[float] = []
        blobs = []
        try:
            # Iterating an array to its end raises and formats an IndexError, which islice avoids.
            for point in islice(sent, len(sent)):
                value = function(point)
                if has_blobs:
                    value, blob = split_blob(value, self.name)
                    blobs.append(blob)
                values.append(value if type(value) in _FLOATS else self._as_number(value))
                if deadline and time.monotonic() > deadline:
                    break
        except Exception as error:
            self.fail(error, points[len(values)])
        if self._read_only and sent.tobytes() != points.tobytes():
            raise DensityError(WROTE_TO_ARGUMENT)
        return values, stack_blobs(blobs) if has_blobs else None

    def _as_number(self, value: Any) -> float:
        if isinstance(value, tuple):
            raise DensityError(
                f"{self.name} returned a tuple; expected one number. Return the value alone, or "
                "pass blobs=True where that is an option."
            )
        if (number := as_real_array(value, np.empty(0), self.name)).size != 1:
            raise DensityError(
                f"{self.name} returned shape {number.shape}; expected one number. Sum its terms, "
                "or if it takes a batch, pass vectorized=True."
            )
        return number.item()

    def of_batch(self, points: HostArray) -> Evaluated:
        """The values and blobs of `points` from one call, on their device and in float64."""
        sent = read_only(points) if self._read_only else backend.private_copy(points)
        values = backend.namespace(points).full_like(points[:, 0], np.nan, dtype=float)
        batch = self.function.batch
        try:
            if not isinstance(batch, Vectorized):
                blobs = batch(values, sent)
            else:
                returned, blobs = batch.function(sent), None
                if self.has_blobs:
                    returned, blobs = split_blob(returned, self.name, axis=1)
                values[...] = as_values(returned, values, self.name)
        except Exception as error:
            self.fail(error, points)
        if blobs is None or not self.has_blobs:
            return Evaluated(values, None)
        blobs = as_real_array(blobs, values, f"{self.name}, as its blob,")
        if blobs.shape[:1] != values.shape:
            raise DensityError(
                f"{self.name} returned a blob of shape {blobs.shape} for {len(values)} points; "
                "expected a row for each."
            )
        return Evaluated(values, blobs)

    def fail(self, error: Exception, argument: HostArray) -> NoReturn:
        """Raise what the function raised for `argument`, a point or a batch, and show it."""
        if self._read_only and argument.ndim == 2 and "is read-only" in str(error):
            raise DensityError(WROTE_TO_ARGUMENT) from error
        explain_failure(error, self.name, argument)

    def of_chunk(self, chunk: HostArray | list[HostArray]) -> Evaluated:
        """A worker's task: some points, or a list of batches."""
        return join([self(batch) for batch in chunk]) if isinstance(chunk, list) else self(chunk)


class BatchEvaluator:
    """A batched log density on NumPy arrays, made from a function of one point.

    Calling it maps points of shape (n, d) to log densities of shape (n,), as pipelines expect.

    Args:
        function: The log density of one point of shape (d,), or a `BatchedLogDensity`.
        vectorized: `function` takes a batch already.
        pool: Anything with a `map` method, whose workers share the points. The values do not
            depend on the number of workers.
        blobs: `function` returns its value and then derived quantities; see `evaluate`.
        name: What errors call `function`.
        read_only: Writing to its argument is an error. Otherwise `function` writes to a copy.
        checked: NaN and +inf are errors.

    Examples:
        >>> import numpy as np
        >>> from sequince import BatchEvaluator
        >>> evaluate = BatchEvaluator(lambda x: -0.5 * x @ x)
        >>> evaluate(np.array([[1.0, 1.0], [2.0, 0.0]]))
        array([-1., -2.])
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        *,
        vectorized: bool = False,
        pool: Pool | None = None,
        blobs: bool = False,
        name: str = "log_likelihood",
        read_only: bool = False,
        checked: bool = True,
    ) -> None:
        require_callable(name, function)
        if vectorized and not isinstance(function, BatchedLogDensity):
            function = BatchedLogDensity.from_vectorized(function)
        self.density = Density(function, name, blobs=blobs, read_only=read_only)
        self._workers = None if pool is None else Workers(self.density.of_chunk, pool)
        self._checked = checked

    def __call__(self, points: Array) -> HostArray:
        points = np.asarray(points)
        return self.evaluate(points).values.astype(np.result_type(points, 0.0), copy=False)

    def evaluate(self, points: HostArray) -> Evaluated:
        """The float64 values of `points`, shape (n, d), and their blobs."""
        return join(list(self.pieces(points)) or [Evaluated(np.empty(0), None)])

    def pieces(self, points: HostArray, start: int = 0) -> Iterator[Evaluated]:
        """The values and blobs of `points[start:]` in consecutive pieces, as they are finished.

        A piece is a fraction of a second's work, or one call of the function if that is longer.
        A pool works on while a piece is being handled. Pass the whole batch with `start`, not a
        slice of it, to get the same bits from a vectorized function as when starting at 0.
        """
        for piece in self._pieces(points, start):
            if self._checked:
                check_log_values(piece.values, points[start:], self.density.name)
            start += len(piece.values)
            yield piece

    def _pieces(self, points: HostArray, start: int) -> Iterator[Evaluated]:
        if self._workers is None:
            while start < len(points):
                stop = None if self.density.is_batched else start + _MOST_ROWS_PER_PIECE
                piece = self.density(points[start:stop], time.monotonic() + _SECONDS_PER_PIECE)
                start += len(piece.values)
                yield piece
        elif self.density.is_batched:
            yield from self._workers.share(self.split(points, start))
        else:
            yield from self._workers.share(points[start:])

    @staticmethod
    def split(points: HostArray, start: int = 0) -> list[HostArray]:
        """Batches for a pool. Rounding can depend on their sizes, so those ignore the workers."""
        count = min(max(len(points) // _ROWS_PER_BATCH, _FEWEST_BATCHES), _MOST_BATCHES)
        edges = np.linspace(0, len(points), count + 1).astype(int)
        return np.split(points, np.unique(np.maximum(edges, start)))[1:-1]
