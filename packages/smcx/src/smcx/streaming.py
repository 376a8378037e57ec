"""Feeding any filter its data piece by piece, and saving where it has got to."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np

from sequince.errors import ArgumentError, CheckpointError
from sequince.storage.files import PathLike
from sequince.storage.folders import CheckpointFolder
from smcx import likelihood
from smcx.data import Array, ArrayLike, Timeline, as_array
from smcx.display import brief
from smcx.stream_files import KIND, SavedStream
from smcx.tracing.calls import require_plain_call

PyTree: TypeAlias = Any
Start: TypeAlias = Callable[[Array, Array], PyTree]
"""From one row of emissions and of inputs (or None), each with its time axis, to the carry before
any data. The rows are there for their shapes and dtypes."""
Advance: TypeAlias = Callable[..., tuple[PyTree, Any]]
"""From the carry, the time of a chunk's first row, and its emissions and inputs (or None), to the
next carry, of the same shapes and dtypes, and a result that has `log_evidence_increments`. The
terms that `update` was given come as keywords."""
Restart: TypeAlias = Callable[[PyTree, PyTree, Array], PyTree]
"""For a filter whose leading gaps depend on its first emission. From a new carry, the one after
those gaps (or None) and that emission, to the carry with which to run the gaps again."""


class Stream:
    """A filter that waits for data. However they are split, the results have the same bits.

    Functions such as `kalman_stream` and `bootstrap_stream` make one. A call that raises leaves it
    as it was.

    Examples:
        >>> import smcx
        >>> stream = smcx.kalman_stream(0, 1, 1, 1, 1, 1)
        >>> first_two = stream.extend([1.0, None])
        >>> stream.save("walk")
        >>> stream = smcx.kalman_stream(0, 1, 1, 1, 1, 1).restore("walk")
        >>> stream.update(3.0).filtered_means.round(2)
        array([[2.29]])
        >>> stream.num_steps
        3
    """

    def __init__(
        self,
        name: str,
        start: Start,
        advance: Advance,
        restart: Restart | None = None,
        *,
        parts: Callable[[PyTree], dict[str, PyTree]] = lambda carry: {"": carry},
        timeline: Callable[..., Timeline] = Timeline.of,
        row_shape: tuple[int, ...] | None = None,
    ) -> None:
        self._start, self._advance, self._restart = start, advance, restart
        self._parts, self._timeline, self._row_shape = parts, timeline, row_shape
        self._folders: dict[Path, CheckpointFolder] = {}
        self._past = SavedStream(name, 0, {}, None, None, None, None)
        self.carry: PyTree = None
        """All that the filter remembers, or None before the first emission."""

    @property
    def num_steps(self) -> int:
        """The number of times so far, gaps included."""
        return self._past.num_steps

    @property
    def marginal_loglik(self) -> float:
        """The log likelihood of every emission so far."""
        return self._past.marginal_loglik

    log_evidence = marginal_loglik

    def update(self, emission: ArrayLike, input_t: ArrayLike = None, **terms: ArrayLike) -> Any:
        """Filter one time.

        Args:
            emission: One row of emissions. None or NaN is a gap.
            input_t: That time's inputs, if the model has any.
            **terms: For a Gaussian filter, matrices, covariances and biases for this step alone, by
                the filter's names. The transition is the one that leads into this emission.

        Returns:
            The result of `extend`, with one time.
        """
        inputs = None if input_t is None else _as_rows("input_t", input_t)
        return self._feed(_as_rows("emission", emission), inputs, None, terms)

    def extend(self, emissions: ArrayLike, inputs: ArrayLike = None) -> Any:
        """Filter several times.

        Args:
            emissions: Shape (T, ...). Dates, if any, must follow those of the last call.
            inputs: Shape (T, ...), if the model has any.

        Returns:
            The filter's result for these times, and for any periods absent before them. It is None
            for leading gaps, if the callbacks cannot be traced until a row has shown its shape.
        """
        timeline = self._timeline(emissions, inputs, after=self._past.recent_dates)
        return self._feed(*timeline.data(emissions, inputs), timeline.recent, {})

    def _feed(
        self, emissions: Array, inputs: Array, dates: Array, terms: dict[str, ArrayLike]
    ) -> Any:
        require_plain_call("A stream changes as it is fed")
        past, carry, result = self._past, self.carry, None
        shape = self._row_shape if past.first_rows is None else past.first_rows[0].shape[1:]
        is_bare_gap = emissions.shape[1:] == (1,) and all(map(math.isnan, emissions[:, 0]))
        if is_bare_gap and shape is not None:
            emissions = np.full((len(emissions), *shape), np.nan, emissions.dtype)
        if past.first_rows is None or past.leading_gaps is not None:
            past, carry = self._begin(emissions, inputs, is_bare_gap)
        assert past.first_rows is not None
        _require_like("emissions", emissions, past.first_rows[0])
        _require_like("inputs", inputs, past.first_rows[1])
        if carry is not None:
            carry, result = self._advance(carry, past.num_steps, emissions, inputs, **terms)
            past.total = _added(result, past.total)
        past.num_steps, past.recent_dates = past.num_steps + len(emissions), dates
        self._past, self.carry = past, carry
        return result

    def _begin(self, emissions: Array, inputs: Array, is_bare_gap: bool) -> tuple[Any, PyTree]:
        """The past and the carry before a chunk, when no emission has been seen yet."""
        past, gaps = self._past, self._past.leading_gaps
        first_rows = np.array(emissions[:1]), None if inputs is None else np.array(inputs[:1])
        if self._restart is None:
            return replace(past, first_rows=first_rows), self._start(*first_rows)
        is_seen = ~np.isnan(emissions).reshape(len(emissions), -1).all(axis=1)
        if gaps is None and is_seen.any():
            return replace(past, first_rows=first_rows), self._start(*first_rows)
        if gaps is not None:
            _require_like("inputs", inputs, gaps[1])
            dtype = emissions.dtype if emissions.dtype.kind == "f" else float
            gaps = np.full((len(gaps[0]), *emissions.shape[1:]), np.nan, dtype), gaps[1]
            first_rows = first_rows[0].astype(dtype), first_rows[1]
        if not is_seen.any():
            chunks = [chunk for chunk in (gaps, (emissions, inputs)) if chunk]
            seen, given = zip(*chunks, strict=True)
            so_far = np.concatenate(seen), None if inputs is None else np.concatenate(given)
            past = replace(past, leading_gaps=so_far)
            if self.carry is not None and first_rows[0].shape == past.first_rows[0].shape:  # type: ignore[index]
                return past, self.carry
        else:
            past = replace(past, leading_gaps=None)
        past = replace(past, first_rows=first_rows)
        try:
            carry = self._start(*first_rows)
        except (TypeError, ValueError, IndexError):
            if not is_bare_gap:
                raise
            return past, None
        if gaps is None:
            return past, carry
        # One pass would have had this emission from the start, so the gaps are run again.
        carry = self._restart(carry, self.carry, emissions[is_seen.argmax()])
        carry, result = self._advance(carry, 0, *gaps)
        return replace(past, total=_added(result, None)), carry

    def save(self, path: PathLike) -> None:
        """Write a checkpoint folder at `path`, atomically. One from another stream is refused."""
        folder = CheckpointFolder(path, KIND)
        if folder.exists() and folder.path not in self._folders:
            raise CheckpointError(
                f"{folder.path} already holds a checkpoint. Continue from it with "
                "stream.restore(path), or use a new path."
            )
        folder = self._folders.get(folder.path, folder) if folder.exists() else folder
        state = {name: np.asarray(leaf) for name, leaf in self._arrays(self.carry).items()}
        folder.write(vars(replace(self._past, state=state)))
        self._folders[folder.path] = folder

    def restore(self, path: PathLike) -> Self:
        """Take up the state that `save` wrote at `path`, random numbers included.

        The model is code, which is not saved: make the stream as before. Its values may differ.

        Returns:
            This stream.
        """
        folder = CheckpointFolder(path, KIND)
        saved = SavedStream.read(folder)
        if saved.filter != self._past.filter:
            raise CheckpointError(
                f"{folder.path} holds the state of a {saved.filter}; this is a {self._past.filter}."
            )
        try:
            blank = self._start(*saved.first_rows) if saved.first_rows and saved.state else None
        except (ArgumentError, TypeError, IndexError) as error:
            raise CheckpointError(f"{folder.path} is from another model: {error}") from error
        expected, state = self._arrays(blank), dict(saved.state)
        for name in expected | state:
            if saved.may_be_narrow and name in expected and name in state:
                wide = np.asarray(expected[name]).dtype
                state[name] = state[name].astype(wide if wide.itemsize == 8 else state[name].dtype)
            ours, theirs = (_form(part.get(name)) for part in (expected, state))
            if ours != theirs:
                raise CheckpointError(
                    f"{folder.path} is from a model of another shape or precision: its {name} is "
                    f"{theirs}, and this stream's is {ours}."
                )
        self.carry = None if blank is None else self._rebuilt(blank, state)
        self._past = replace(saved, state={}, may_be_narrow=False)
        self._folders[folder.path] = folder
        return self

    def _arrays(self, carry: PyTree) -> dict[str, Array]:
        return {} if carry is None else self._named(carry)

    def _named(self, carry: PyTree) -> dict[str, Array]:
        """The carry's arrays under the names that files use."""
        import jax

        return {
            name + jax.tree_util.keystr(path): leaf
            for name, part in self._parts(carry).items()
            for path, leaf in jax.tree.leaves_with_path(part)
        }

    def _rebuilt(self, blank: PyTree, state: dict[str, Array]) -> PyTree:
        """The inverse of `_named`, given a carry of the same form."""
        import jax

        structure = jax.tree.structure(blank)
        places = self._named(jax.tree.unflatten(structure, range(len(jax.tree.leaves(blank)))))
        return jax.tree.unflatten(
            structure, [state[n] for n in sorted(places, key=places.__getitem__)]
        )

    def __repr__(self) -> str:
        return (
            f"Stream({self._past.filter}, num_steps={self.num_steps}, "
            f"marginal_loglik={brief(self.marginal_loglik)})"
        )


def _as_rows(name: str, row: ArrayLike) -> Array:
    array = as_array(name, np.nan if row is None else row)
    return array[None] if array.ndim else array[None, None]


def _added(result: Any, total: tuple[Array, Array] | None) -> tuple[Array, Array]:
    return likelihood.accumulate(np.asarray(result.log_evidence_increments), total)


def _require_like(name: str, rows: Array, first: Array) -> None:
    if rows is not first and (rows is None or first is None or rows.shape[1:] != first.shape[1:]):
        given, expected = (
            "None" if part is None else f"rows of shape {part.shape[1:]}" for part in (rows, first)
        )
        raise ArgumentError(
            f"{name} must be {expected}, as at this stream's first step; got {given}. update takes "
            "one time, and extend takes several."
        )


def _form(leaf: Any) -> str:
    return "absent" if leaf is None else f"{np.asarray(leaf).dtype} of shape {np.shape(leaf)}"
