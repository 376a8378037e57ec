"""Results as the objects of ArviZ and anesthetic.

The functions take anything with `as_samples()`. A `Result` has them as methods too.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sequince.arrays.extras import import_extra
from sequince.arrays.types import HostArray, Seed
from sequince.errors import ArgumentError
from sequince.statistics.names import variables
from sequince.statistics.samples import Sampled, samples_of

# ArviZ would read a statistic named "log_likelihood" as that of each observation.
_ARVIZ_STATISTICS = {"log_likelihood": "total_log_likelihood"}
_ANESTHETIC_COLUMNS = ("logL", "logL_birth", "logP", "nlive", "weights", "chain")


def to_arviz(result: Sampled, *, names: Any = None, size: int | None = None, seed: Seed = 0) -> Any:
    """The samples for ArviZ.

    Markov chains keep their order, with burn-in in the warm-up groups, and are read-only views.
    ArviZ has no weights, so other samples become one chain of equally weighted draws. A "/" in a
    name, which xarray forbids, becomes the look-alike "∕". Columns such as `theta[0]` and
    `theta[1]` become one variable, `theta`, with their shape.

    Args:
        result: A sampler's result, or `Samples`.
        names: New names for the parameters.
        size: The number of draws; by default, the effective sample size.
        seed: For those draws.

    Returns:
        An `xarray.DataTree` for ArviZ 1, or an `InferenceData` for ArviZ 0.

    Examples:
        >>> import sequince as sq
        >>> samples = sq.Samples([[1.0], [2.0], [4.0]], names=["mass"], weights=[1, 1, 2])
        >>> sq.export.to_arviz(samples, size=100).posterior["mass"].shape
        (1, 100)
    """
    samples = samples_of(result, names)
    _refuse_reserved(variables(samples.names), ("chain", "draw"), "ArviZ")
    arviz, xarray = import_extra("arviz", "arviz"), import_extra("xarray", "arviz")
    is_chain = samples.is_chain and size is None
    samples = samples if is_chain else samples.resampled(size, seed)

    def dataset(arrays: dict[str, Any], steps: slice) -> Any:
        labelled = {}
        for name, array in arrays.items():
            array = np.swapaxes(array[steps] if is_chain else array[:, None], 0, 1)
            # A copy of a long chain would take twenty times as long as all the rest.
            array.flags.writeable = not is_chain
            inner = [f"{name}_dim_{axis}" for axis in range(array.ndim - 2)]
            labelled[name.replace("/", "∕")] = ("chain", "draw", *inner), array
        data = xarray.Dataset(labelled, attrs={"inference_library": "sequince", **samples.figures})
        return data.assign_coords({dim: np.arange(length) for dim, length in data.sizes.items()})

    values = samples.values.astype(float, copy=False)
    contents = {
        "posterior": {name: _pick(values, at) for name, at in variables(samples.names).items()},
        "sample_stats": {_ARVIZ_STATISTICS.get(k, k): v for k, v in samples.statistics.items()},
    }
    periods = {"": slice(samples.burn_in, None)}
    if samples.burn_in:
        periods["warmup_"] = slice(samples.burn_in)
    groups = {
        prefix + group: dataset(arrays, steps)
        for prefix, steps in periods.items()
        for group, arrays in contents.items()
        if arrays
    }
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return xarray.DataTree.from_dict(groups)


def to_anesthetic(result: Sampled, *, names: Any = None) -> Any:
    """The samples for anesthetic.

    Args:
        result: A sampler's result, or `Samples`.
        names: New names for the parameters.

    Returns:
        An `anesthetic.Samples`, or `NestedSamples` if the samples have a "log_likelihood_birth".
        Its `to_csv(path)` writes a file for `anesthetic.read_chains`.

    Examples:
        >>> import sequince as sq
        >>> samples = sq.Samples([[1.0], [2.0], [4.0]], names=["mass"], weights=[1, 1, 2])
        >>> float(sq.export.to_anesthetic(samples)["mass"].mean())
        2.75
    """
    samples = samples_of(result, names).pooled()
    _refuse_reserved(samples.names, _ANESTHETIC_COLUMNS, "anesthetic")
    anesthetic, known = import_extra("anesthetic", "anesthetic"), samples.statistics
    shared = {
        "data": samples.values.copy(),
        "columns": samples.names,
        # anesthetic hands its labels to matplotlib, which reads "$...$" as a formula.
        "labels": {name: name.replace("$", r"\$") for name in samples.names},
        "logL": known.get("log_likelihood"),
        "logzero": -np.inf,
    }
    if "log_likelihood_birth" in known:
        return anesthetic.NestedSamples(**shared, logL_birth=known["log_likelihood_birth"])
    weights = np.ones(len(samples.values), int) if samples.weights is None else samples.weights
    exported = anesthetic.Samples(**shared, weights=weights)
    if "lp" in known:
        exported["logP"] = known["lp"]
        exported.set_label("logP", "log density")
    return exported


def _pick(values: HostArray, columns: HostArray) -> HostArray:
    """`values[..., columns]`, as a view if the columns are consecutive."""
    run = slice(columns.min(), columns.max() + 1)
    if np.array_equal(columns.ravel(), np.r_[run]):
        return values[..., run].reshape(values.shape[:-1] + columns.shape)
    return values[..., columns]


def _refuse_reserved(names: Iterable[str], reserved: tuple[str, ...], library: str) -> None:
    if taken := [name for name in names if name in reserved]:
        raise ArgumentError(f"{library} keeps the names {taken} for itself. Pass others as names=.")
