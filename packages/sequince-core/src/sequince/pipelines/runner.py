"""The runner: two drivers over the same steps."""

import itertools
import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

from sequince import random
from sequince.arrays import backend
from sequince.arrays.arguments import require_callable, require_count
from sequince.arrays.types import Array, Key, Seed
from sequince.errors import (
    ArgumentError,
    CheckpointError,
    CollapseError,
    ConfigurationError,
    DensityError,
)
from sequince.model.runs import running
from sequince.pipelines.observations import checksum, unseen_observations
from sequince.progress import ProgressCallback, Reporter
from sequince.results import announced
from sequince.smc import (
    Callback,
    CheckpointWriter,
    ParticleState,
    SMCConfig,
    SMCResult,
    StepContext,
)
from sequince.smc.checkpoints import Checkpoints, restore_checkpoint
from sequince.smc.targets import SAVED_CACHE
from sequince.steps.base import Step, StepResult, describe, normalize_weights
from sequince.steps.control import Group, StopIf
from sequince.steps.log import LogStep
from sequince.storage.files import PathLike

Iteration: TypeAlias = Callable[[ParticleState, StepContext, Key], StepResult]


class SequentialMonteCarlo:
    """Applies `steps` in order, again and again, until one of them asks to stop.

    Args:
        steps: Those of `sequince.steps`, or functions of your own.
        callbacks: Each is called as `callback(state, context, result)` after every iteration.
        checkpoint_writers: Each keeps a checkpoint folder up to date.
        auto_normalize: Whether the weights are made to sum to one after each iteration. The
            evidence is the same either way.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> from sequince import steps
        >>> prior = sq.Prior([stats.norm()])
        >>> target = sq.TemperedPosterior(prior, lambda x: -1.5 * x[:, 0] ** 2)
        >>> moves = [steps.Resample(), steps.AdaptiveMutation()]
        >>> smc = sq.SequentialMonteCarlo([steps.AdaptiveTempering(target), *moves])
        >>> state = sq.ParticleState(prior.sample(4000, rng=0))
        >>> round(smc.run(state, rng=0).log_evidence(), 1)  # Z is 1/2.
        -0.7
    """

    def __init__(
        self,
        steps: Sequence[Step],
        *,
        callbacks: Sequence[Callback] = (),
        checkpoint_writers: Sequence[CheckpointWriter] = (),
        auto_normalize: bool = True,
    ) -> None:
        self._config = SMCConfig(
            tuple(steps), tuple(callbacks), tuple(checkpoint_writers), auto_normalize
        )
        self._steps = Group(self._config.steps)
        for callback in self._config.callbacks:
            require_callable("each of callbacks", callback)
        if not all(isinstance(w, CheckpointWriter) for w in self._config.checkpoint_writers):
            raise ArgumentError(
                "checkpoint_writers must be a list such as [CheckpointWriter(path)]."
            )
        self.last_result: SMCResult | None = None
        """The last finished iteration of the latest run, kept even if that run raised."""

    @property
    def config(self) -> SMCConfig:
        return self._config

    def run(
        self,
        state: ParticleState | None = None,
        *,
        rng: Seed | None = None,
        metadata: Mapping[str, Any] | None = None,
        observations: Iterable[Any] | None = None,
        num_steps: int | None = None,
        runtime: SMCResult | None = None,
        progress: bool = False,
        callback: ProgressCallback | None = None,
        warn: bool = True,
    ) -> SMCResult:
        """Run eagerly, on the array library of the particles.

        Args:
            state: The initial particles.
            rng: An integer, a generator, or a JAX key.
            metadata: The first entries of `context.metadata`.
            observations: Iteration i sees entry i as `context.observation`, and the run ends with
                them. Give a resumed run the whole sequence again.
            num_steps: Suspend the run after this many more iterations.
            runtime: What `resume_from` returned, in place of `state` and `rng`.
            progress: Whether to show a bar on a terminal, and elsewhere to log a long run.
            callback: A function that is given a `Progress` now and then.
            warn: Whether the result's warnings are also raised as `ReliabilityWarning`.

        Returns:
            An `SMCResult`.
        """
        limit = _iteration_limit(num_steps)
        start = getattr(runtime, "state", state)
        with (
            running(),
            backend.on_device(getattr(start, "particles", None)),
            self._begin(state, rng, metadata, runtime, functional=False) as begun,
        ):
            iteration = self.functional_iteration
            result = self._drive(*begun, iteration, observations, limit, progress, callback)
        return announced(result) if warn else result

    def run_functional(
        self,
        state: ParticleState | None = None,
        *,
        random_state: Seed | None = None,
        metadata: Mapping[str, Any] | None = None,
        observations: Iterable[Any] | None = None,
        num_steps: int | None = None,
        runtime: SMCResult | None = None,
        iteration: Iteration | None = None,
        progress: bool = False,
    ) -> tuple[SMCResult, Key]:
        """Like `run`, on JAX arrays of fixed shape. Returns the result and the next key.

        `iteration` is `functional_iteration` after `jax.jit` or `compile_functional_iteration`.
        """
        limit = _iteration_limit(num_steps)
        iteration = iteration or self.functional_iteration
        with self._begin(state, random_state, metadata, runtime, functional=True) as begun:
            result = self._drive(*begun, iteration, observations, limit, progress)
        return announced(result), result.random_state

    def functional_iteration(
        self, state: ParticleState, context: StepContext, key: Key
    ) -> StepResult:
        """One pass over the steps, as a pure function. Its output has one entry for each step."""
        context = context.replace(likelihood_calls=backend.integer(0, state.particles))
        state, context, key, outputs = self._steps(state, context, key)
        if self.config.auto_normalize:
            state, context = normalize_weights(state, context)
        return state, context.replace(step_index=context.step_index + 1), key, outputs

    def initialize_functional(
        self, state: ParticleState, metadata: Mapping[str, Any] | None = None
    ) -> tuple[ParticleState, StepContext]:
        """The state and context that `functional_iteration` starts from."""
        return self._initialize(state, metadata, None, functional=True)

    def resume_from(self, checkpoint: PathLike | CheckpointWriter | SMCResult) -> SMCResult:
        """The `runtime` that continues a checkpoint folder, or a result still in memory."""
        if isinstance(checkpoint, CheckpointWriter):
            checkpoint = checkpoint.path
        saved = checkpoint if isinstance(checkpoint, SMCResult) else restore_checkpoint(checkpoint)
        for before, now in itertools.zip_longest(saved.pipeline, self._describe()):
            if before != now:
                raise CheckpointError(
                    f"The checkpoint comes from other steps: it has {before} where this pipeline "
                    f"has {now}. Use the same settings, or start a new run with another path."
                )
        if isinstance(saved.random_state, dict):
            raise CheckpointError(
                "This result was made with JAX and loaded as NumPy arrays, so it cannot go on. "
                "Resume from the path of its checkpoint folder."
            )
        return saved

    resume_functional_from = resume_from

    def _describe(self) -> list[str]:
        steps = (describe(step) for step in self._steps.inner if not isinstance(step, LogStep))
        return [*steps, f"auto_normalize={self.config.auto_normalize}"]

    def _plan(self, observations: Iterable[Any] | None) -> float:
        if observations is None:
            return math.inf if self._steps.contains(StopIf) else 0
        return len(observations) if isinstance(observations, Sized) else math.inf

    def _initialize(
        self,
        state: ParticleState,
        metadata: Mapping[str, Any] | None,
        saved_context: StepContext | None,
        *,
        functional: bool,
    ) -> tuple[ParticleState, StepContext]:
        if not isinstance(state, ParticleState):
            raise ArgumentError(
                f"state must be a ParticleState; got {type(state).__name__}. "
                "Pass ParticleState(particles), or runtime= to resume."
            )
        if functional:
            self._steps.validate_functional_configuration(self.config, state)
            if (library := backend.library(state.particles)) != "jax":
                raise ConfigurationError(
                    f"The functional driver needs JAX arrays, and the particles are {library} "
                    "arrays. Use smc.run, or convert them with jax.numpy.asarray."
                )
        entries = self._steps.initialize_functional_metadata(state, dict(metadata or {}))
        if functional:
            entries = _numeric(entries, state.particles)
        context = saved_context or StepContext.start(state.particles)
        context = context.replace(metadata=dict(entries), functional=functional, target=None)
        return self._steps.initialize_functional_state_and_context(state, context)

    @contextmanager
    def _begin(
        self,
        state: Any,
        rng: Seed | None,
        metadata: Mapping[str, Any] | None,
        runtime: SMCResult | None,
        *,
        functional: bool,
    ) -> Iterator[tuple[SMCResult, Checkpoints]]:
        saved = None if runtime is None else self.resume_from(runtime)
        with ExitStack() as stack:
            checkpoints = Checkpoints(self.config.checkpoint_writers, saved, stack)
            # The calls that check a saved model are not recorded: it may turn out to have changed.
            if saved is not None:
                result = self._continue(saved, state, functional)
            checkpoints.record_calls()
            if saved is None:
                result = self._start(state, rng, metadata, functional)
            yield result, checkpoints

    def _start(
        self, state: Any, rng: Seed | None, metadata: Mapping[str, Any] | None, functional: bool
    ) -> SMCResult:
        stream = None
        if isinstance(state, ParticleState):
            name = "random_state" if functional else "rng"
            stream = random.start_stream(rng, state.particles, name)
            if state.cache_owner is SAVED_CACHE:
                state = state.replace(particles=state.particles)
        state, context = self._initialize(state, metadata, None, functional=functional)
        calls = int(context.likelihood_calls)
        return SMCResult(state, context, stream, 0, calls, uuid.uuid4().hex, self._describe())

    def _continue(
        self, saved: SMCResult, given: ParticleState | None, functional: bool
    ) -> SMCResult:
        state = saved.state
        if given is not None and given is not state:
            raise ArgumentError("Pass state to start a run or runtime to resume one, not both.")
        if state.cache_owner is not None:
            # The same function object can have changed too, through a global or its data.
            state = state.replace(cache_owner=SAVED_CACHE)
        state, context = self._initialize(
            state, saved.context.metadata, saved.context, functional=functional
        )
        return replace(saved, state=state, context=context, output_log=saved.outputs)

    def _drive(
        self,
        result: SMCResult,
        checkpoints: Checkpoints,
        iteration: Iteration,
        observations: Iterable[Any] | None,
        limit: int | None,
        progress: bool,
        on_progress: ProgressCallback | None = None,
    ) -> SMCResult:
        result = replace(result, planned_iterations=self._plan(observations), saved_shortfall=None)
        self.last_result = result
        if result.complete:
            checkpoints.save(result, is_changed=False)
            return result
        unseen = unseen_observations(observations, result)
        suspends_at = math.inf if limit is None else result.num_iterations + limit
        try:
            checkpoints.update(result)
            done, total = result.num_iterations, result.planned_iterations
            with Reporter(
                progress, on_progress, unit="iterations", total=total, initial=done
            ) as bar:
                for observation in itertools.islice(unseen, limit):
                    result = self.last_result = self._advance(result, iteration, observation)
                    for callback in self.config.callbacks:
                        callback(result.state, result.context, result)
                    if bar.is_heard:
                        details = self._steps.status(result.context)
                        so_far = details.pop("log_evidence", float(result.context.log_normalizer))
                        calls = result.num_likelihood_calls
                        bar.describe(num_calls=calls, log_evidence=so_far, details=details)
                        bar.update()
                    checkpoints.update(result)
                    if result.complete:
                        break
            if result.num_iterations < suspends_at:
                # Only now is the length of an iterator known.
                result = replace(result, planned_iterations=result.num_iterations)
        finally:
            doubts = tuple(dict.fromkeys(self._steps.diagnose(result)))
            result = self.last_result = replace(result, warnings=doubts)
            checkpoints.save(result)
        return result

    def _advance(self, result: SMCResult, iteration: Iteration, observation: Any) -> SMCResult:
        stream, index = result.random_state, result.num_iterations
        key = random.key_for_iteration(stream, index, result.state.particles)
        context = result.context.replace(observation=observation)
        state, context, key, outputs = iteration(result.state, context, key)
        self._steps.validate_functional_state_and_context(state, context)
        log_mass = float(context.log_normalizer) + backend.largest(state.log_weights)
        if log_mass == -math.inf:
            raise CollapseError(
                f"The weights are all zero after iteration {index}. "
                "Use more particles, or smaller steps between the targets."
            )
        if not math.isfinite(log_mass):
            raise DensityError(
                f"A log weight became NaN or +inf in iteration {index}. If the run was compiled, "
                "smc.run with the same key will show the point."
            )
        result.output_log.append(outputs)
        return replace(
            result,
            state=state,
            context=context.replace(observation=None),
            random_state=stream if isinstance(stream, int) else key,
            num_iterations=index + 1,
            observations_checksum=checksum(observation, result.observations_checksum),
            num_likelihood_calls=result.num_likelihood_calls + int(context.likelihood_calls),
        )


def _iteration_limit(num_steps: int | None) -> int | None:
    return None if num_steps is None else require_count("num_steps", num_steps, minimum=0)


def _numeric(metadata: Any, like: Array, where: str = "metadata") -> Any:
    """`metadata` with every leaf an array of a definite dtype, as a compiled carry needs."""
    if isinstance(metadata, Mapping):
        return {name: _numeric(part, like, f"{where}[{name!r}]") for name, part in metadata.items()}
    if isinstance(metadata, list | tuple):
        return getattr(metadata, "_make", type(metadata))(
            [_numeric(p, like, where) for p in metadata]
        )
    for kind, convert in ((bool, backend.flag), (int, backend.integer), (float, backend.asarray)):
        if isinstance(metadata, kind):
            return convert(metadata, like)
    if metadata is None or backend.is_array(metadata):
        return metadata
    raise ConfigurationError(
        f"The functional driver needs numeric metadata; {where} is {metadata!r}."
    )
