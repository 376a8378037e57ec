"""What the samplers that bilby runs by name have in common. Only bilby imports them."""

import contextlib
import datetime
import inspect
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from bilby.core.sampler.base_sampler import Sampler
from bilby.core.utils import logger
from bilby.core.utils import random as bilby_random

from sequince import plots, random
from sequince.arrays.arguments import require_count
from sequince.arrays.extras import import_extra
from sequince.arrays.types import HostArray, Seed
from sequince.errors import CheckpointError
from sequince.frameworks.bilby_priors import from_prior_dict
from sequince.model.pools import Pool
from sequince.progress import Progress
from sequince.statistics.samples import Samples
from sequince.storage.folders import HEAD, CheckpointFolder
from sequince.storage.pacing import Pacer
from sequince.storage.signals import exiting_with, leave_stopping_to_parent, uninterrupted

_ZERO_LIKELIHOOD = -1e300
"""bilby's likelihoods return the lowest finite number in place of -inf."""


class BilbySampler(Sampler):  # type: ignore[misc]
    """A subclass gives `sample`, `describe`, and the arguments of `sample` in `default_kwargs`."""

    default_kwargs: ClassVar[dict[str, Any]] = {"seed": None, "progress": True}
    sampling_seed_key = "seed"

    def __init__(
        self,
        *args: Any,
        resume: bool = True,
        check_point: bool = True,
        pool: Pool | None = None,
        **kwargs: Any,
    ) -> None:
        # These stay out of `kwargs`, which bilby saves with the result.
        self.resume, self.check_point, self._pool = resume, check_point, pool
        for name in self.npool_equiv_kwargs[1:]:
            if name in kwargs:
                kwargs["npool"] = kwargs.pop(name)
        for name in "verbose", "print_progress":
            if name in kwargs:
                kwargs["progress"] = kwargs.pop(name)
        super().__init__(*args, **kwargs)

    def sample(self, *model: Any, **options: Any) -> Any:
        """Run the sampler on a log likelihood and a prior."""
        raise NotImplementedError

    def describe(self, run: Any) -> Samples:
        """Fill the fields of the result that are this sampler's own, and return its draws."""
        raise NotImplementedError

    def run_sampler(self) -> Any:
        prior = from_prior_dict(self.priors, self.search_parameter_keys, self.parameters)
        _, (folder,) = self.get_expected_outputs(self.outdir, self.label)
        jobs = _Jobs(Path(folder) if self.check_point else None)
        with (
            exiting_with(self.exit_code, self._log_interruption),
            self._workers() as pool,
            jobs.held(self.kwargs["seed"], resume=self.resume) as seed,
        ):
            self.kwargs["seed"] = seed
            options = {"pool": pool, "checkpoint": jobs.checkpoint, "callback": jobs.note}
            run = self.sample(self._log_likelihood(), prior, **self.kwargs, **options)
        self._fill_result(run, jobs.seconds)
        if self.plot:
            Path(self.outdir).mkdir(parents=True, exist_ok=True)
            figure = plots.diagnostics(run)
            figure.savefig(Path(self.outdir, f"{self.label}_diagnostics.png"))
            import_extra("matplotlib.pyplot", "plots").close(figure)
        return self.result

    _run_test = run_sampler

    def _log_likelihood(self) -> Callable[[HostArray], float]:
        """bilby's own wrapper inspects the method at every call, which can cost more than that."""
        likelihood, names, fixed = self.likelihood, self.search_parameter_keys, self.parameters
        method = likelihood.log_likelihood_ratio if self.use_ratio else likelihood.log_likelihood
        takes_parameters = "parameters" in inspect.signature(method).parameters

        def log_likelihood(point: HostArray) -> float:
            parameters = fixed | dict(zip(names, point, strict=True))
            if takes_parameters:
                value = method(parameters=parameters)
            else:
                likelihood.parameters.update(parameters)
                value = method()
            return -np.inf if value < _ZERO_LIKELIHOOD else value

        return log_likelihood

    @contextlib.contextmanager
    def _workers(self) -> Iterator[Pool | None]:
        if self._pool is not None or self.npool in (None, 1):
            yield self._pool
            return
        # bilby's own kind of pool cannot be closed once a signal has ended its workers.
        pool = ProcessPoolExecutor(
            require_count("npool", self.npool), initializer=leave_stopping_to_parent
        )
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)

    def _fill_result(self, run: Any, seconds: float) -> None:
        result, draws, samples = self.result, self.describe(run), run.as_samples().pooled()
        result.samples = draws.values
        result.log_likelihood_evaluations = draws.statistics["log_likelihood"]
        result.log_evidence, result.log_evidence_err = run.log_evidence, run.log_evidence_error
        mean = np.average(samples.statistics["log_likelihood"], weights=samples.weights)
        result.information_gain = float(mean - run.log_evidence)
        result.num_likelihood_evaluations = run.num_likelihood_calls
        result.sampling_time = datetime.timedelta(seconds=seconds)
        result.meta_data["run_statistics"] = {
            "nlikelihood": run.num_likelihood_calls,
            "neffsamples": int(np.min(run.effective_sample_size)),
            "sampling_time_s": seconds,
            "ncores": self.npool or 1,
            "warnings": " ".join(run.warnings),
        }
        for doubt in run.warnings:
            logger.warning(doubt)


class _Jobs:
    """What the jobs of one run share: the seed, which bilby's users seldom give, and their time.

    They are kept in the head of a folder, whose subfolder `run` is the sampler's checkpoint.
    """

    def __init__(self, path: Path | None) -> None:
        self._folder = None if path is None else CheckpointFolder(path, "bilby run")
        self.checkpoint = None if path is None else path / "run"
        self.seconds, self._pacer = 0.0, Pacer()

    @contextlib.contextmanager
    def held(self, seed: Seed | None, *, resume: bool) -> Iterator[int]:
        """Lock the folder, take up the run in it or clear that away, and give the seed to use."""
        self._seed = chosen = random.as_seed(bilby_random.rng if seed is None else seed, "seed")
        with self._folder or contextlib.nullcontext():
            if self._folder and self._folder.exists():
                saved = self._folder.read_head()
                if resume and self.checkpoint and any(self.checkpoint.rglob(HEAD)):
                    logger.info(f"Resuming from {self.checkpoint}")
                    self._seed, self.seconds = saved
                elif self.checkpoint and self.checkpoint.exists():
                    with uninterrupted():
                        shutil.rmtree(self.checkpoint)
            self._started = time.monotonic() - self.seconds
            self._save()
            try:
                yield self._seed if seed is None else chosen
            except CheckpointError as error:
                error.add_note("In bilby, give another label, or resume=False to start again.")
                raise
            finally:
                self._save()

    def note(self, progress: Progress) -> None:
        """The sampler's callback. A job that is killed has then recorded its time."""
        if self._pacer.due():
            self._save()

    def _save(self) -> None:
        self.seconds = time.monotonic() - self._started
        if self._folder is not None:
            with self._pacer.saving():
                self._folder.write((self._seed, self.seconds))
