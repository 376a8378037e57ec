"""Opening whatever a Sequince library has saved."""

from operator import attrgetter
from pathlib import Path
from typing import Any

from sequince.arrays.extras import import_optional
from sequince.errors import CheckpointError
from sequince.smc.checkpoints import read_checkpoint
from sequince.storage.files import PathLike, read_header
from sequince.storage.folders import HEAD

# For each kind of file or folder: the module, and its function of the path that reads one.
_LOADERS = {
    "samples": "sequince.results:SavedResult.load",
    "SMC result": "sequince:SMCResult.load",
    "SMC checkpoint": "sequince.loading:_open_pipeline_checkpoint",
    "nested sampling checkpoint": "sequince_ns:results.run.open_checkpoint",
    "nested sampling result": "sequince_ns:NestedSamplingSMCResult.load",
    "ensemble": "ensemble.storage.checkpoints:open_folder",
    "ensemble result": "ensemble:Result.load",
    "ensemble tempering": "ensemble.tempering.checkpoints:open_folder",
    "ensemble tempering result": "ensemble:TemperedResult.load",
    "fit result": "smcx:FitResult.load",
    "likelihood estimate": "smcx:LikelihoodEstimate.load",
    "iterated filter result": "smcx:IteratedFilterResult.load",
    "series fit": "smcx.series.components:load_fit",
    "PMMH result": "smcx:PMMHPosterior.load",
    "PMMH checkpoint": "smcx.parameters.pmmh:load_checkpoint",
    "SMC2 result": "smcx:SMC2Posterior.load",
    "SMC2 checkpoint": "smcx.parameters.smc2:load_checkpoint",
    "tempering result": "smcx:TemperedPosterior.load",
    "tempering checkpoint": "smcx.parameters.tempering:load_checkpoint",
    "smcx stream": "smcx.stream_files:load",
}


def load(path: PathLike) -> Any:
    """Open a saved result or a checkpoint folder of any Sequince library, without the model.

    Args:
        path: A file that a result's `save` wrote, or a checkpoint folder. Its run may be going on.

    Returns:
        The result that was saved, or the run so far, as NumPy arrays.

    Examples:
        >>> import tempfile, numpy as np, sequince
        >>> def log_normal(x): return -0.5 * (x**2).sum(axis=1)
        >>> smc, _, _ = sequince.make_standard_bayesian_smc(log_normal, log_normal)
        >>> start = sequince.ParticleState(np.random.default_rng(0).normal(size=(200, 2)))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     smc.run(start, rng=0).save(f"{folder}/result.h5")
        ...     sequince.load(f"{folder}/result.h5").state.num_particles
        200
    """
    path = Path(path).expanduser()
    if path.is_dir() and not (path / HEAD).exists():
        raise CheckpointError(f"There is no checkpoint at {path}: it has no {HEAD}.")
    kind = read_header(path / HEAD if path.is_dir() else path)["kind"]
    if path.name == HEAD or kind.endswith(" segment"):
        raise CheckpointError(f"{path} is part of a checkpoint. Load its folder, {path.parent}.")
    if kind not in _LOADERS:
        raise CheckpointError(
            f"{path} holds {kind!r} data, which this release cannot load. Upgrade sequince-core."
        )
    return _load_as(kind, path)


def _open_pipeline_checkpoint(path: PathLike) -> Any:
    run = read_checkpoint(path)
    # In format 1, sequince_ns.sample wrote folders of this kind, which only this entry sets apart.
    is_of_sample = "in_normal_coordinates" in run.context.metadata
    return _load_as("nested sampling checkpoint", path) if is_of_sample else run


def _load_as(kind: str, path: PathLike) -> Any:
    module, function = _LOADERS[kind].split(":")
    package = module.partition(".")[0].replace("_", "-")
    return attrgetter(function)(import_optional(module, "sequince-core", package))(path)
