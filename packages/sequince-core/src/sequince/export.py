"""Results as the objects of ArviZ, anesthetic and GetDist.

The functions take anything with `as_samples()`. A `Result` has them as methods too.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from sequince.arrays.arguments import choose
from sequince.arrays.extras import import_extra
from sequince.arrays.types import HostArray, Seed
from sequince.errors import ArgumentError
from sequince.statistics.names import as_names, element_names, variables
from sequince.statistics.samples import Sampled, samples_of

# ArviZ would read a statistic named "log_likelihood" as that of each observation.
_ARVIZ_STATISTICS = {"log_likelihood": "total_log_likelihood"}
_ANESTHETIC_COLUMNS = ("logL", "logL_birth", "logP", "nlive", "weights", "chain")
# GetDist sets a label as a formula, and its files give "#" and "!" other meanings.
_AS_TEXT_IN_A_FORMULA = str.maketrans(
    {symbol: "\\" + symbol for symbol in "_$%{} "}
    | {symbol: f"{{{symbol}}}" for symbol in "-+*=<>:,"}
    | {"\\": r"{\backslash}", "~": r"{\sim}", "#": r"{\sharp}"}
    | dict(zip("^!'`\"", "ˆǃ’‘”", strict=True))
)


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
    dims, coords = (samples.annotations.get(key, {}) for key in ("dims", "coords"))
    dates = samples.annotations.get("dates", ())
    coords = coords | {axis: np.array(coords[axis], "datetime64[us]") for axis in dates}

    def dataset(arrays: dict[str, Any], steps: slice) -> Any:
        labelled = {}
        for name, array in arrays.items():
            array = np.swapaxes(array[steps] if is_chain else array[:, None], 0, 1)
            # A copy of a long chain would take twenty times as long as all the rest.
            array.flags.writeable = not is_chain
            inner = dims.get(name) or [f"{name}_dim_{axis}" for axis in range(array.ndim - 2)]
            labelled[name.replace("/", "∕")] = ("chain", "draw", *inner), array
        data = xarray.Dataset(labelled, attrs={"inference_library": "sequince", **samples.figures})
        return data.assign_coords(
            {dim: coords.get(dim, np.arange(length)) for dim, length in data.sizes.items()}
        )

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


def to_getdist(
    result: Sampled,
    *,
    names: Any = None,
    labels: Mapping[str, str] | None = None,
    ranges: Mapping[str, Sequence[Any]] | None = None,
) -> Any:
    """The samples for GetDist, without burn-in and with any blobs as derived parameters.

    GetDist forbids white space, "*" and "?" in a name, so they become "_". Its `loglikes` are minus
    the log density if the samples have one, and otherwise minus the log likelihood.

    Args:
        result: A sampler's result, or `Samples`.
        names: New names for the parameters.
        labels: By name, LaTeX without dollar signs. By default a name is drawn as it is spelled.
        ranges: By name, the prior's hard edges `(low, high)`, with None for an open end; or
            `(low, high, True)` if the ends meet. They replace those that the result knows.

    Returns:
        A `getdist.MCSamples`, with the evidence in `properties.params`. Its `saveAsText(root)`
        writes files for `getdist.loadMCSamples`.

    Examples:
        >>> import sequince as sq
        >>> samples = sq.Samples([[1.0], [2.0], [4.0]], names=["mass"], weights=[1, 1, 2])
        >>> float(sq.export.to_getdist(samples, ranges={"mass": (0, None)}).mean("mass"))
        2.75
    """
    getdist, given = import_extra("getdist", "getdist"), samples_of(result, names)
    samples, num_chains = given.pooled(), given.values.shape[1] if given.is_chain else 1
    known, size = samples.statistics, len(samples.values)
    # GetDist finds autocorrelations from consecutive rows, so each chain's go together.
    rows = np.arange(size).reshape(-1, num_chains).T.ravel()
    blobs = known.get("blobs", np.empty((size, 0)))
    texts = *samples.names, *element_names("blobs", blobs.shape[1:])
    tags = as_names([re.sub(r"[\s*?]", "_", text) or "_" for text in texts], len(texts))
    tag_of = dict(zip(texts, tags, strict=True))
    formulas = {tag: _as_formula(text) for text, tag in tag_of.items()}
    formulas |= {choose("labels", name, tag_of): each for name, each in (labels or {}).items()}
    turning, bounds = (samples.annotations.get(key, ()) for key in ("periodic", "bounds"))
    edges: dict[str, Any] = {
        tags[column]: (*ends, bool(column in turning and np.isfinite(ends).all()))
        for column, ends in enumerate(bounds)
    }
    edges |= {choose("ranges", name, tag_of): each for name, each in (ranges or {}).items()}
    log_values = known.get("lp", known.get("log_likelihood"))
    # It would print that it has removed no burn-in.
    with redirect_stdout(None):
        exported = getdist.MCSamples(
            samples=np.hstack([samples.values, blobs.reshape(size, -1)])[rows],
            weights=samples.weights,
            loglikes=None if log_values is None else -log_values[rows].astype(float),
            names=[tag + "*" * (column >= len(samples.names)) for column, tag in enumerate(tags)],
            labels=list(formulas.values()),
            ranges=edges,
            sampler="mcmc" if given.is_chain else "uncorrelated",
        )
    if given.is_chain:
        exported.chain_offsets = np.arange(0, size + 1, size // num_chains)
    exported.precision = "%.16e"  # For its files, in which an offset would take all nine digits.
    exported.properties.params.update(samples.figures, sampler=exported.sampler, burn_removed=True)
    return exported


def _as_formula(text: str) -> str:
    return r"\mathrm{" + re.sub(r"\s", " ", text).translate(_AS_TEXT_IN_A_FORMULA) + "}"


def _refuse_reserved(names: Iterable[str], reserved: tuple[str, ...], library: str) -> None:
    if taken := [name for name in names if name in reserved]:
        raise ArgumentError(f"{library} keeps the names {taken} for itself. Pass others as names=.")
