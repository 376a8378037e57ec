"""Feeding any filter its data piece by piece, and saving where it has got to."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeAlias

import jax
import numpy as np

from sequince.errors import ArgumentError, CheckpointError, ConfigurationError
from sequince.storage import CheckpointFolder, PathLike
from smcx import likelihood
from smcx.data import Array, ArrayLike, as_array, as_inputs, as_series
from smcx.display import brief
from smcx.staging import PyTree, is_plain_call

Start: TypeAlias = Callable[[Array, Array], PyTree]
"""From one row of emissions and of inputs (or None), each with its time axis, to the carry before
any data. The rows are there for their shapes and dtypes."""
Advance: TypeAlias = Callable[[PyTree, int, Array, Array], tuple[PyTree, Any]]
"""From the carry, the time of a chunk's first row, and its emissions and inputs (or None), to the
next carry, of the same shapes and dtypes, and a result that has `log_evidence_increments`."""

_FOLDER_KIND = "smcx stream"


class Stream:
    """A filter that waits for data. However they are split, the results have the same bits.

    Functions such as `bootstrap_stream` make one. A call that raises leaves it as it was.
    """

    def __init__(self, name: str, start: Start, advance: Advance) -> None:
        self._name, self._start, self._advance = name, start, advance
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
        if not is_plain_call():
            raise ConfigurationError(
                "A stream changes as it is fed, so it cannot run under jit, grad or vmap. "
                "Call it plainly: it compiles its own steps."
            )
        emissions = as_series("emissions", emissions)
        inputs = as_inputs(inputs, len(emissions))
        first_rows, carry = self._first_rows, self.carry
        if first_rows is None:
            first_rows = jax.tree.map(lambda rows: np.array(rows[:1]), (emissions, inputs))
            carry = self._start(*first_rows)
        _require_like("emissions", emissions, first_rows[0])
        _require_like("inputs", inputs, first_rows[1])
        carry, result = self._advance(carry, self.num_steps, emissions, inputs)
        total = likelihood.accumulate(np.asarray(result.log_evidence_increments), self._total)
        self._first_rows, self.carry, self._total = first_rows, carry, total
        self.num_steps += len(emissions)
        return result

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
        self.num_steps = saved["num_steps"]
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
