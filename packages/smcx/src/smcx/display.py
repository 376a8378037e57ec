"""Printing results as a line for each field, in place of their arrays."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

Result = TypeVar("Result", bound=type)

_MOST_VALUES = 4
_LONGEST_LINE = 160


def summarized(result: Result) -> Result:
    """Make a NamedTuple or dataclass print as `summary` does."""
    result.__repr__ = summary  # type: ignore[assignment, method-assign]
    return result


def summary(result: Any) -> str:
    """The fields that are set: small ones by value, and others by dtype and shape."""
    fields = result._asdict() if hasattr(result, "_asdict") else vars(result)
    shown = {n: part for n, part in fields.items() if part is not None and not n.startswith("_")}
    width = max(map(len, shown), default=0)
    lines = [f"  {name:{width}}  {brief(part)}" for name, part in shown.items()]
    return "\n".join([type(result).__name__, *lines])


def brief(tree: Any) -> str:
    """Any PyTree on one line."""
    # A program that only filters or fits series never loads JAX, unless it prints this way.
    import jax

    text = " ".join(repr(jax.tree.map(lambda leaf: _Label(_label(leaf)), tree)).split())
    return text if len(text) <= _LONGEST_LINE else f"{text[: _LONGEST_LINE - 3]}..."


def estimates_table(
    names: Sequence[str], estimates: Iterable[float], errors: Iterable[float]
) -> str:
    """A line for each parameter, with its estimate and standard error."""
    width = max(map(len, names))
    rows = [f"{'':{width}}  {'estimate':>17}  standard error"]
    for name, estimate, error in zip(names, estimates, errors, strict=True):
        # An estimate far from zero needs more digits, to show three of its error.
        ratio = abs(estimate) / error if 0 < error < np.inf else 1
        digits = int(np.clip(4 + np.log10(max(ratio, 1)), 7, 16))
        rows.append(f"{name:{width}}  {estimate:17.{digits}g}  {error:14.4g}")
    return "\n".join(rows)


class _Label(str):
    """Text that a container prints without quotes."""

    __repr__ = str.__str__


def _label(leaf: Any) -> str:
    import jax

    if isinstance(leaf, float):
        leaf = np.float64(leaf)
    if hasattr(leaf, "to_dict"):
        return brief(leaf.to_dict())
    if not hasattr(leaf, "shape") or not hasattr(leaf, "dtype"):
        return repr(leaf)
    is_readable = isinstance(leaf, np.ndarray | np.generic | jax.Array) and not (
        isinstance(leaf, jax.core.Tracer) or jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    )
    if not is_readable or len(leaf.shape) > 1 or leaf.size > _MOST_VALUES:
        return f"{leaf.dtype}[{', '.join(map(str, leaf.shape))}]"
    return np.array2string(np.asarray(leaf), formatter={"float_kind": "{:.7g}".format})
