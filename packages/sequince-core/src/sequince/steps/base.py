"""The interface of a step.

A step is a pure function `(state, context, key) -> (state, context, key, output)`, written against
the array API. The output is its diagnostics for this iteration: None, or arrays in dicts and
tuples. Any such callable is a step. Derive from `SMCStep` to use the hooks as well.
"""

import dataclasses
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

from sequince import weights
from sequince.arrays import backend
from sequince.arrays.arguments import require_callable
from sequince.arrays.types import Key
from sequince.errors import ArgumentError, ConfigurationError
from sequince.model.densities import check_log_values
from sequince.smc import Metadata, ParticleState, SMCConfig, SMCResult, StepContext, Target
from sequince.smc.config import Step as Step
from sequince.smc.config import StepResult as StepResult


class SMCStep(ABC):
    """A step with hooks, all of which run on the host and do nothing by default.

    Only `validate_functional_configuration` is particular to the functional driver. Both drivers
    call the two initialisation hooks, also when they resume, so keep what is already there.

    Examples:
        >>> import sequince as sq
        >>> class Cautious(sq.steps.SMCStep):
        ...     def __call__(self, state, context, key):
        ...         return state, context.request_stop(), key, None
        ...     def diagnose(self, result):
        ...         yield "Nothing moved."
        >>> smc = sq.SequentialMonteCarlo([Cautious()])
        >>> smc.run(sq.ParticleState([0.0]), rng=0, warn=False).warnings
        ('Nothing moved.',)
    """

    @abstractmethod
    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult: ...

    def validate_functional_configuration(self, config: SMCConfig, state: ParticleState) -> None:
        """Refuse settings that cannot be compiled, before any density is evaluated."""
        return

    def initialize_functional_metadata(self, state: ParticleState, metadata: Metadata) -> Metadata:
        """Return `metadata` with this step's entries, in the shapes and dtypes that they keep."""
        return metadata

    def initialize_functional_state_and_context(
        self, state: ParticleState, context: StepContext
    ) -> tuple[ParticleState, StepContext]:
        """Prepare caches, once every step has added its metadata."""
        return state, context

    def validate_functional_state_and_context(
        self, state: ParticleState, context: StepContext
    ) -> None:
        """Check values after an iteration. A compiled step cannot raise on them itself."""
        return

    def status(self, context: StepContext) -> dict[str, float]:
        """Figures for progress bars and logs."""
        return {}

    def diagnose(self, result: SMCResult) -> Iterable[str]:
        """Reasons to doubt the result, which become its warnings."""
        return ()


class HostStep(SMCStep):
    """A step that reads values on the host, and so cannot be compiled.

    Examples:
        >>> import sequince as sq
        >>> class Show(sq.steps.HostStep):
        ...     def __call__(self, state, context, key):
        ...         print(float(state.ess))
        ...         return state, context.request_stop(), key, None
        >>> result = sq.SequentialMonteCarlo([Show()]).run(sq.ParticleState([0, 1]), rng=0)
        2.0
    """

    def validate_functional_configuration(self, config: SMCConfig, state: ParticleState) -> None:
        raise ConfigurationError(
            f"{type(self).__name__} runs on the host, so the functional driver cannot use it. "
            "Use smc.run, or leave the step out."
        )


@dataclass(frozen=True, eq=False)
class UseTarget(SMCStep):
    """Makes `target` the one that mutations preserve. Weighting steps derive from this.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> from sequince import steps
        >>> target = sq.Posterior(sq.Prior([stats.norm()]), lambda x: -1.5 * x[:, 0] ** 2)
        >>> smc = sq.SequentialMonteCarlo([steps.UseTarget(target)])
        >>> smc.run(sq.ParticleState([2.0]), rng=0, num_steps=1).state.log_likelihood
        array([-6.])
    """

    target: Target
    target_type: ClassVar[type] = Target

    def __post_init__(self) -> None:
        if not isinstance(self.target, self.target_type):
            expected, given = self.target_type.__name__, type(self.target).__name__
            raise ArgumentError(f"{type(self).__name__} takes a {expected}; got {given}.")

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        return *self.target.cached(state, context), key, None

    def initialize_functional_state_and_context(
        self, state: ParticleState, context: StepContext
    ) -> tuple[ParticleState, StepContext]:
        return self.target.prepare(state, context)

    def validate_functional_state_and_context(
        self, state: ParticleState, context: StepContext
    ) -> None:
        if context.functional and state.cache_owner is not None:
            check_log_values(state.log_prior, state.particles, "log_prior")
            check_log_values(state.log_likelihood, state.particles, "log_likelihood")

    def diagnose(self, result: SMCResult) -> Iterable[str]:
        if (values := result.state.log_likelihood) is None or not result.complete:
            return
        best = backend.largest(values)
        if (step := abs(best) * float(backend.namespace(values).finfo(values.dtype).eps)) > 0.1:
            yield (
                f"The log likelihood is near {best:.3g}, where {values.dtype} has steps of about "
                f"{step:.2g}, so the result is distorted. Subtract a constant, or use float64."
            )


@dataclass(frozen=True, eq=False)
class _CallableStep(SMCStep):
    function: Step

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        returned = self.function(state, context, key)
        if not (isinstance(returned, tuple) and len(returned) == 4):
            raise ConfigurationError(
                f"The step {describe(self)} must return (state, context, key, output); "
                f"got {returned!r:.200}."
            )
        return returned


def as_step(step: Step) -> SMCStep:
    """`step` with hooks, if it is a plain callable."""
    require_callable("each step", step)
    return step if isinstance(step, SMCStep) else _CallableStep(step)


def record(state: ParticleState, **values: Any) -> dict[str, Any]:
    """A step's output: a dict of `values`, which `result.history(name)` collects.

    It also has the flag `executed`, which is false in the placeholder of a skipped step.

    Examples:
        >>> import sequince as sq
        >>> def measure(state, context, key):
        ...     return state, context, key, sq.steps.record(state, top=state.particles.max())
        >>> smc = sq.SequentialMonteCarlo([measure])
        >>> smc.run(sq.ParticleState([1, 5]), rng=0, num_steps=2).history("top")
        [5.0, 5.0]
    """
    return {"executed": backend.flag(True, state.particles), **values}


def normalize_weights(
    state: ParticleState, context: StepContext
) -> tuple[ParticleState, StepContext]:
    """Move the total of the weights into the context's normalising constant."""
    log_weights, log_total = weights.log_normalize(state.log_weights)
    context = context.replace(log_normalizer=context.log_normalizer + log_total)
    return state.replace(log_weights=log_weights), context


def describe(setting: Any) -> str:
    """A step's name and dataclass fields, as text that is the same in every process."""
    if isinstance(setting, _CallableStep):
        function = setting.function
        return getattr(function, "__name__", "").lstrip("_") or describe(function)
    if isinstance(setting, Target):
        has_proposal = getattr(setting, "log_proposal", None) is not None
        return saved_name(setting) + (" from a proposal" if has_proposal else "")
    if dataclasses.is_dataclass(setting):
        fields = (field.name for field in dataclasses.fields(setting) if field.compare)
        listed = (f"{name.lstrip('_')}={describe(getattr(setting, name))}" for name in fields)
        return f"{saved_name(setting)}({', '.join(listed)})"
    if isinstance(setting, dict):
        return "{" + ", ".join(sorted(f"{k}: {describe(v)}" for k, v in setting.items())) + "}"
    if isinstance(setting, list | tuple):
        return "[" + ", ".join(map(describe, setting)) + "]"
    if isinstance(setting, bool | str) or setting is None:
        return repr(setting)
    if isinstance(setting, Real):
        return repr(float(setting)).removesuffix(".0")
    if backend.is_array(setting):
        return f"array {hashlib.sha256(backend.to_numpy(setting).tobytes()).hexdigest()[:12]}"
    is_function = callable(setting) and not isinstance(setting, SMCStep)
    return "function" if is_function else saved_name(setting)


def saved_name(setting: object) -> str:
    """What checkpoints call a class: its own `saved_name`, which outlives a rename, or its name."""
    return vars(type(setting)).get("saved_name", type(setting).__name__.lstrip("_"))
