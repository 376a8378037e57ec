"""What the samplers' checkpoints share: the same settings, data and model, or no resuming."""

import zlib
from functools import partial
from typing import Any

import numpy as np

from sequince.arrays.types import HostArray
from sequince.errors import CheckpointError
from sequince.storage.rechecking import keep_outside, require_unchanged
from smcx.parameters.bank import Bank

_MOST_TYPICAL = 4


def shared_settings(
    seed: int, names: tuple[str, ...], data: tuple[Any, Any], num_particles: int | None
) -> dict[str, Any]:
    """The arguments of `pmmh` and `smc2` that a resumed run must repeat."""
    return {
        "key": seed,
        "names": names,
        "emissions": _checksum(data[0]),
        "inputs": _checksum(data[1]),
        "num_particles": None if num_particles is None else int(num_particles),
    }


def require_same_settings(saved: dict[str, Any], given: dict[str, Any]) -> None:
    if changed := [name for name in given if saved[name] != given[name]]:
        raise CheckpointError(
            f"The checkpoint was written with another value of {' and '.join(changed)}. Resume "
            "with the same arguments, or give a new path."
        )


def _checksum(data: HostArray | None) -> int | None:
    """Of the shape and values, whatever their dtype and whichever bits mark their gaps."""
    if data is None:
        return None
    values = np.where(np.isnan(data), np.nan, np.asarray(data, float))
    return zlib.crc32(str(values.shape).encode() + values.tobytes())


def record_model(bank: Bank, visited: HostArray) -> dict[str, Any]:
    """What `restore_model` needs: the density at some `visited` points, and at some outside it."""
    # The extremes show a support that has narrowed, and the outside points one that has widened.
    rows = [*range(len(visited))[-_MOST_TYPICAL:], *visited.argmin(axis=0), *visited.argmax(axis=0)]
    points = np.vstack([visited[np.unique(rows)], bank.outside])
    return {
        "num_particles": bank.num_particles,
        "points": points,
        "log_densities": _replay(bank, points),
        "undefined": bank.undefined,
    }


def restore_model(bank: Bank, saved: dict[str, Any]) -> None:
    """Size the filters as they were, and raise `CheckpointError` if they give other values."""
    bank.resize(saved["num_particles"])
    name = "The model (model_fn, log_prior_fn or the filter's options)"
    require_unchanged(name, partial(_replay, bank), saved["points"], saved["log_densities"])
    bank.undefined = saved["undefined"]
    bank.outside = keep_outside(None, saved["points"], saved["log_densities"])


def _replay(bank: Bank, points: HostArray) -> HostArray:
    """The log posterior under one fixed stream of random numbers, which makes it a function."""
    blocks = np.split(points, range(bank.num_filters, len(points), bank.num_filters))
    return np.concatenate([bank.run(None, block, bank.length).log_density() for block in blocks])
