"""`sample` as a sampler of Cobaya, which finds it through `sequince_ns.get_cobaya_class`.

Cobaya's posterior is L π₀ πₑ, where π₀ is the product of the parameters' own priors and πₑ that of
the external priors, which need not be normalised. `sample` is given π₀ as its prior, so

    Z = ∫ L πₑ dπ₀ / ∫ πₑ dπ₀

takes two runs. The second integral calls no theory and no likelihood.
"""

import math
import re
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from cobaya import mpi
from cobaya.collection import SampleCollection
from cobaya.conventions import Extension
from cobaya.log import LoggedError
from cobaya.sampler import Sampler
from cobaya.yaml import yaml_dump_file

from sequince.arrays.types import HostArray
from sequince.errors import DensityError, ReliabilityWarning
from sequince.model.pools import Pool
from sequince.random import as_seed
from sequince_ns import arguments
from sequince_ns.front_door import sample
from sequince_ns.results.run import NestedSamplingSMCResult

_FOLDER = "sequince"
_REFERENCE_DRAWS, _REFERENCE_TRIES = 4, 10_000
_NORMALIZATION_PRECISION = 0.0025
_LEAST_WEIGHT = 1e-15
"""Beside the largest. Lighter rows add nothing, and `post` would call the theory on each."""
_OPTIONS = "precision", "effective_samples", "max_refinement_calls", "max_calls", "max_seconds"


class Sequince(Sampler):  # type: ignore[misc]
    """Evidence and posterior by `sequince_ns.sample`, whose arguments the options are.

    After a run, `logZ` and `logZstd` are the log evidence and its standard error, and `result` is
    what `sample` returned. A run that `max_seconds` has stopped has only `result`.
    """

    # Cobaya takes every public attribute of the class for an option.
    seed: int = 0
    precision: float | None = 0.01
    effective_samples: int = 4000
    max_refinement_calls: int = 1_000_000
    max_calls: int | None = None
    max_seconds: float | None = None
    num_particles: int | None = None
    progress: bool = True
    sampler_type: str = "nested"
    supports_periodic_params: bool = True

    _at_resume_prefer_new: ClassVar = [*Sampler._at_resume_prefer_new, *_OPTIONS, "progress"]
    _saved_columns: list[str] | None = None

    def validate_info(self, name: str, value: Any, annotations: dict[str, Any]) -> None:
        # Cobaya uses the seed before `initialize`.
        if name == "seed":
            as_seed(value, "seed")
        super().validate_info(name, value, annotations)

    def initialize(self) -> None:
        self.result: NestedSamplingSMCResult | None = None
        self.collection: Any = None
        self._evidence: dict[str, Any] = {"logZ": None, "logZstd": None}
        # Cobaya's own samplers write "no limit" as .inf.
        self.max_calls = None if self.max_calls == math.inf else self.max_calls
        self.max_seconds = None if self.max_seconds == math.inf else self.max_seconds
        if self.max_seconds is not None and not self.output:
            raise LoggedError(self.log, "max_seconds needs an output, for the run to go on from.")
        if not (ndim := self.model.prior.d()):
            raise LoggedError(self.log, "No parameter has a prior, so there is nothing to sample.")
        # `cobaya-run --test` gets only this far, and is run to find such mistakes.
        goal = arguments.as_goal(self.precision, self.effective_samples, self.max_refinement_calls)
        arguments.as_budget(self.max_calls, ndim, goal)
        arguments.as_seconds(self.max_seconds, _FOLDER)
        arguments.population_size(self.num_particles, ndim, is_refined=goal is not None)
        # Cobaya lets a resumed run reorder these, but the saved calls know them by position.
        columns = SampleCollection(self.model, name="1").columns
        if self._saved_columns not in (None, columns):
            raise LoggedError(
                self.log,
                f"The saved run has the columns {self._saved_columns}, and this one {columns}. "
                "Restore the parameters, priors and likelihoods in their order, or use --force.",
            )
        if self.output and mpi.is_main_process():
            # Cobaya deletes a folder only on Linux.
            if self.output.force and self._path(_FOLDER).exists():
                shutil.rmtree(self._path(_FOLDER))
            saved = {"sampler": {self.get_name(): {"_saved_columns": columns}}}
            with _replacing(Path(self.checkpoint_filename())) as path:
                yaml_dump_file(path, saved, error_if_exists=False)

    def run(self) -> None:
        self._sample()
        self.result, self.collection, self._evidence = mpi.share(
            (self.result, self.collection, self._evidence)
        )

    @mpi.sync_errors  # type: ignore[untyped-decorator]
    def _sample(self) -> None:
        with _Evaluation(self.model) as evaluation, _other_ranks() as pool:
            if not mpi.is_main_process():
                return
            start = self._reference_points()
            normalization = self._normalization(start)
            self.result = result = self._integrate(
                "posterior",
                evaluation,
                range(self.model.prior.d()),
                None if self.precision is None else start,
                seed=self.seed,
                blobs=True,
                pool=pool,
                progress=self.progress,
                num_particles=self.num_particles,
                **{name: getattr(self, name) for name in _OPTIONS},
            )
        if not result.complete:
            self.log.warning(
                "Stopped by max_seconds after %d calls. Go on with --resume.",
                result.num_likelihood_calls,
            )
            return
        self.collection, self._evidence = self._collect(result), _evidence(result, normalization)
        if self.output:
            self._write()
        if result.search:
            self.log.info("%s", result.search)
        self.log.info(
            "log(Z) = %.3f +/- %.3f, from %d calls and with %.0f effective samples",
            *(self.logZ, self.logZstd, result.num_likelihood_calls, result.effective_sample_size),
        )
        for doubt in self._evidence["warnings"]:
            self.log.warning("%s", doubt)

    def _reference_points(self) -> HostArray | None:
        infos = self.model.parameterization.sampled_params_info().values()
        if all(info.get("ref") is None for info in infos):
            return None
        rng, draw = np.random.default_rng(self.seed), self.model.prior.reference
        points = [
            draw(_REFERENCE_TRIES, warn_if_no_ref=False, random_state=rng)
            for _ in range(_REFERENCE_DRAWS)
        ]
        return np.unique(points, axis=0)

    def _normalization(self, start: HostArray | None) -> NestedSamplingSMCResult | None:
        """The integral of the external priors, over the parameters that they depend on."""
        prior, parameterization = self.model.prior, self.model.parameterization
        if not prior.external:
            return None
        inputs = parameterization.sampled_input_dependence()
        columns = [
            column
            for column, name in enumerate(prior.params)
            if prior.external_dependence & {name, *inputs[name]}
        ] or [0]
        point = np.array([distribution.median() for distribution in prior.pdf])

        def log_external_prior(values: HostArray) -> Any:
            point[columns] = values
            return sum(prior.logps_external(parameterization.to_input(point)))

        self.log.info("Normalising the external priors.")
        options = {"seed": self.seed + 1, "precision": _NORMALIZATION_PRECISION, "progress": False}
        try:
            return self._integrate("prior", log_external_prior, columns, start, **options)
        except DensityError as error:
            error.add_note(f"Here log_likelihood is the sum of the priors {list(prior.external)}.")
            raise

    def _integrate(
        self,
        name: str,
        function: Callable[[HostArray], Any],
        columns: Sequence[int],
        start: HostArray | None,
        **options: Any,
    ) -> NestedSamplingSMCResult:
        infos, own = self.model.parameterization.sampled_params_info(), self.model.prior
        prior = {own.params[column]: own.pdf[column] for column in columns}
        # The result keeps its warnings, which go to Cobaya's log.
        with warnings.catch_warnings(action="ignore", category=ReliabilityWarning):
            return sample(
                function,
                prior,
                start=None if start is None else start[:, columns],
                periodic=[each for each in prior if infos[each].get("periodic")],
                checkpoint=self._path(_FOLDER) / name if self.output else None,
                **options,
            )

    def _collect(self, result: NestedSamplingSMCResult) -> Any:
        points, weights, _, blobs = result.posterior
        assert blobs is not None
        collection = SampleCollection(
            self.model, cache_size=len(points), name="1", sample_type="nested"
        )
        priors, likelihoods, derived = _Evaluation.parts(self.model)
        rows = np.flatnonzero(weights > _LEAST_WEIGHT * weights.max())
        # In random order, the rows stay a fair sample if some are skipped as burn-in.
        for row in np.random.default_rng(self.seed).permutation(rows):
            collection.add(
                points[row],
                logpriors=blobs[row, priors],
                loglikes=blobs[row, likelihoods],
                derived=blobs[row, derived],
                weight=weights[row],
            )
        return collection

    def _write(self) -> None:
        # With the eight digits that Cobaya writes, its check of a loaded chain can fail wherever
        # the log posterior is near zero.
        table = self.collection.data
        with _replacing(Path(self.output.prepare_collection("1")[0])) as path:
            np.savetxt(path, table, "% .16e", header=" ".join(table), encoding="utf-8")
        with _replacing(self._path(Extension.evidence[1:])) as path:
            yaml_dump_file(path, self._evidence, comment="log-evidence", error_if_exists=False)

    def _path(self, suffix: str) -> Path:
        return Path(self.output.add_suffix(suffix, separator="."))

    @property
    def logZ(self) -> float | None:
        """The log evidence, with the whole prior normalised."""
        return self._evidence["logZ"]

    @property
    def logZstd(self) -> float | None:
        """The standard error of `logZ`."""
        return self._evidence["logZstd"]

    def samples(
        self, combined: bool = False, skip_samples: float = 0, to_getdist: bool = False
    ) -> Any:
        """The weighted samples, as a `SampleCollection` or with `to_getdist` as `MCSamples`.

        The other arguments are those of Cobaya's `mcmc`, and change nothing: every rank has all the
        samples, and none is burn-in.
        """
        if self.collection is None or not to_getdist:
            return self.collection
        samples = self.collection.to_getdist()
        for name, info in self.model.parameterization.sampled_params_info().items():
            if info.get("periodic"):
                samples.setRanges({name: (samples.getLower(name), samples.getUpper(name), True)})
        samples.properties.params.update(log_evidence=self.logZ, log_evidence_error=self.logZstd)
        return samples

    def products(
        self, combined: bool = False, skip_samples: float = 0, to_getdist: bool = False
    ) -> dict[str, Any]:
        """`samples()` as "sample", `result` as "result", and the entries of the .logZ file."""
        samples = self.samples(to_getdist=to_getdist)
        return {"sample": samples, "result": self.result} | self._evidence

    def get_version(self) -> str:
        return version("sequince-ns")

    @classmethod
    def output_files_regexps(
        cls, output: Any, info: Any = None, minimal: bool = False
    ) -> list[tuple[re.Pattern[str], None]]:
        own = re.compile(f"{output.prefix_regexp_str}({_FOLDER}|{Extension.evidence[1:]})$")
        return [(output.collection_regexp(), None), (own, None)]


class _Evaluation:
    """log(L πₑ), with all else that a row of the chain holds as its blob.

    Every rank has built its own model, which may not pickle. So within a `with` block, a copy that
    is sent to another rank stands for that rank's own.
    """

    on_this_rank: ClassVar["_Evaluation | None"] = None

    def __init__(self, model: Any) -> None:
        self._model = model

    @staticmethod
    def parts(model: Any) -> tuple[slice, slice, slice]:
        """Where a blob has the log priors, the log likelihoods and the derived parameters."""
        first, second = len(model.prior), len(model.prior) + len(model.likelihood)
        return slice(first), slice(first, second), slice(second, None)

    def __call__(self, point: HostArray) -> tuple[float, HostArray | None]:
        found = self._model.logposterior(point)
        if found.logpost == -math.inf:
            return -math.inf, None
        try:
            blob = np.array([*found.logpriors, *found.loglikes, *found.derived], float)
        except (TypeError, ValueError) as error:
            derived = found.as_dict(self._model)["derived"]
            raise LoggedError(
                self._model.log,
                f"Each prior and derived parameter must be one number; got {found.logpriors} and "
                f"{derived}. To leave a parameter out of the chain, give it 'derived: False'.",
            ) from error
        return sum(found.logpriors[1:]) + found.loglike, blob

    def __enter__(self) -> "_Evaluation":
        _Evaluation.on_this_rank = self
        return self

    def __exit__(self, *exception: object) -> None:
        _Evaluation.on_this_rank = None

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (_Evaluation, "on_this_rank")


@contextmanager
def _other_ranks() -> Iterator[Pool | None]:
    """On the first rank, a pool of the others. They work for it until it leaves the block."""
    if not mpi.more_than_one_process():
        yield None
        return
    from mpi4py.futures import MPICommExecutor

    ranks: Any = MPICommExecutor(mpi.get_mpi_comm())  # Its stubs mistake what `with` gives.
    with ranks as pool:
        try:
            yield pool
        finally:
            # After an error, the rest of a batch could take hours.
            if pool is not None:
                pool.shutdown(cancel_futures=True)


def _evidence(
    result: NestedSamplingSMCResult, normalization: NestedSamplingSMCResult | None
) -> dict[str, Any]:
    log_mass, error, doubts = 0.0, 0.0, list(result.warnings)
    if normalization is not None:
        log_mass, error = normalization.log_evidence, normalization.log_evidence_error
        # Without a search, the external priors were flat, which is no cause for doubt.
        if normalization.search:
            doubts += [f"In normalising the priors: {each}" for each in normalization.warnings]
    return {
        "logZ": float(result.log_evidence - log_mass),
        "logZstd": math.hypot(result.log_evidence_error, error),
        "logZ_unnormalized": float(result.log_evidence),
        "num_likelihood_calls": int(result.num_likelihood_calls),
        "warnings": doubts,
    }


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`. A kill leaves no half of one."""
    partial = path.with_name(f".{path.name}.partial")
    yield partial
    partial.replace(path)
