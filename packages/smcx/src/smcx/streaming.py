"""Feeding any filter its data piece by piece, and saving where it has got to."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeAlias

import jax
import numpy as np

from sequince.errors import ArgumentError, CheckpointError
from sequince.storage.files import PathLike
from sequince.storage.folders import CheckpointFolder
from smcx import likelihood
from smcx.data import Array, ArrayLike, as_array, as_inputs, as_series
from smcx.display import brief
from smcx.tracing.staging import PyTree, require_plain_call

Start: TypeAlias = Callable[[Array, Array], PyTree]
"""From one row of emissions and of inputs (or None), each with its time axis, to the carry before
any data. The rows are there for their shapes and dtypes."""
Advance: TypeAlias = Callable[[PyTree, int, Array, Array], tuple[PyTree, Any]]
"""From the carry, the time of a chunk's first row, and its emissions and inputs (or None), to the
next carry, of the same shapes and dtypes, and a result that has `log_evidence_increments`."""
Foresee: TypeAlias = Callable[[PyTree, Array], PyTree]
"""For a filter whose leading gaps depend on its first emission: the carry that knows of it."""

_FOLDER_KIND = "smcx stream"


class Stream:
    """A filter that waits for data. However they are split, the results have the same bits.

    Functions such as `bootstrap_stream` make one. A call that raises leaves it as it was.
    """

    def __init__(
        self, name: str, start: Start, advance: Advance, foresee: Foresee | None = None
    ) -> None:
        self._name, self._start, self._advance, self._foresee = name, start, advance, foresee
        self._leading_gaps: tuple[Array, Array] | None = None
        self._folders: dict[Path, CheckpointFolder] = {}
        self._first_rows: tuple[Array, Array] | None = None
        self._total: tuple[Array, Array] | None = None
        self.carry: PyTree = None
        """All that the filter remembers, or None before the first emission."""
        self.num_steps = 0
        """The number of emissions so far."""

    @property
    def marginal_loglik(self) -> Array:
        """The log likelihood of every emission so far."""
        return 0.0 if self._total is None else likelihood.value_of(self._total)

    def update(self, emission: ArrayLike, input_t: ArrayLike = None) -> Any:
        """Filter one emission. The result is that of `extend`, with one time."""
        rows = None if input_t is None else as_array("input_t", input_t)[None]
        emission = as_array("emission", np.nan if emission is None else emission)
        if emission.ndim == 0 and self._first_rows is not None and np.isnan(emission):
            emission = np.full(self._first_rows[0].shape[1:], emission)
        return self.extend(emission[None], rows)

    def extend(self, emissions: ArrayLike, inputs: ArrayLike = None) -> Any:
        """Filter a chunk, with a row for each time, and return the filter's result for it."""
        require_plain_call("A stream changes as it is fed")
        emissions = as_series("emissions", emissions)
        inputs = as_inputs(inputs, len(emissions))
        first_rows, carry = self._first_rows, self.carry
        if first_rows is None:
            first_rows = jax.tree.map(lambda rows: np.array(rows[:1]), (emissions, inputs))
            carry = self._start(*first_rows)
        _require_like("emissions", emissions, first_rows[0])
        _require_like("inputs", inputs, first_rows[1])
        gaps, total = None, self._total
        if self._foresee is not None and (self._leading_gaps or not self.num_steps):
            is_seen = ~np.isnan(emissions).reshape(len(emissions), -1).all(axis=1)
            chunks = [chunk for chunk in (self._leading_gaps, (emissions, inputs)) if chunk]
            if not is_seen.any():
                gaps = jax.tree.map(lambda *parts: np.concatenate(parts), *chunks)
            elif self._leading_gaps:
                # One pass would have had this emission from the start, so the gaps are run again.
                carry = self._foresee(carry, emissions[is_seen.argmax()])
                carry, _, total = self._filter(carry, 0, None, *self._leading_gaps)
        self.carry, result, self._total = self._filter(
            carry, self.num_steps, total, emissions, inputs
        )
        self._first_rows, self._leading_gaps = first_rows, gaps
        self.num_steps += len(emissions)
        return result

    def _filter(self, carry: PyTree, time: int, total: Any, *chunk: Array) -> tuple[Any, Any, Any]:
        carry, result = self._advance(carry, time, *chunk)
        increments = np.asarray(result.log_evidence_increments)
        return carry, result, likelihood.accumulate(increments, total)

    def save(self, path: PathLike) -> None:
        """Write a checkpoint folder, atomically. One that another stream wrote is refused."""
        folder = CheckpointFolder(path, _FOLDER_KIND)
        if folder.exists() and folder.path not in self._folders:
            raise CheckpointError(
                f"{folder.path} already holds a checkpoint. Continue from it with "
                "stream.restore(path), or use a new path."
            )
        folder = self._folders.get(folder.path, folder) if folder.exists() else folder
        folder.write(
            {
                "filter": self._name,
                "num_steps": self.num_steps,
                "first_rows": self._first_rows,
                "total": self._total,
                "leading_gaps": self._leading_gaps,
                "carry": {name: np.asarray(leaf) for name, leaf in _named(self.carry).items()},
            }
        )
        self._folders[folder.path] = folder

    def restore(self, path: PathLike) -> Self:
        """Take up the state that `save` wrote, random numbers included, and return this stream.

        The model is code, which is not saved: make the stream as before. Its values may differ.
        """
        folder = CheckpointFolder(path, _FOLDER_KIND)
        saved = folder.read_head()
        if saved["filter"] != self._name:
            raise CheckpointError(
                f"{folder.path} holds the state of a {saved['filter']}; this is a {self._name}."
            )
        try:
            blank = saved["first_rows"] and self._start(*saved["first_rows"])
        except (ArgumentError, TypeError, IndexError) as error:
            raise CheckpointError(f"{folder.path} is from another model: {error}") from error
        expected = _named(blank)
        for name in expected | saved["carry"]:
            ours, theirs = (_form(part.get(name)) for part in (expected, saved["carry"]))
            if ours != theirs:
                raise CheckpointError(
                    f"{folder.path} is from a model of another shape or precision: its state{name} "
                    f"is {theirs}, and this stream's is {ours}."
                )
        leaves = [saved["carry"][name] for name in expected]
        self.carry = jax.tree.unflatten(jax.tree.structure(blank), leaves)
        self._first_rows, self._total = saved["first_rows"], saved["total"]
        self.num_steps, self._leading_gaps = saved["num_steps"], saved.get("leading_gaps")
        self._folders[folder.path] = folder
        return self

    def __repr__(self) -> str:
        return (
            f"Stream({self._name}, num_steps={self.num_steps}, "
            f"marginal_loglik={brief(self.marginal_loglik)})"
        )


def _require_like(name: str, rows: Array, first: Array) -> None:
    given, expected = (
        "None" if part is None else f"rows of shape {part.shape[1:]}" for part in (rows, first)
    )
    if given != expected:
        hint = "update takes one time, and extend takes several."
        if first is not None and np.isnan(first).all():
            hint += " A stream that starts with a gap needs a NaN for each entry of that row."
        raise ArgumentError(
            f"{name} must be {expected}, as at this stream's first step; got {given}. {hint}"
        )


def _named(carry: PyTree) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(carry)}


def _form(leaf: Any) -> str:
    return "absent" if leaf is None else f"{np.asarray(leaf).dtype} of shape {np.shape(leaf)}"
