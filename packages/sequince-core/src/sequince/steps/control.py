"""Steps that stop a run, or that decide when and how often other steps run."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, TypeAlias

import acai

from sequince.arrays import backend
from sequince.arrays.arguments import require_callable, require_count
from sequince.arrays.types import Array, Key
from sequince.errors import ArgumentError
from sequince.smc import Metadata, ParticleState, SMCConfig, SMCResult, StepContext
from sequince.steps.base import SMCStep, Step, StepResult, as_step

Predicate: TypeAlias = Callable[[ParticleState, StepContext], Array]


def apply_functional_if(
    predicate: Array, apply: Step, state: ParticleState, context: StepContext, key: Key
) -> StepResult:
    """`apply(state, context, key)` if the scalar `predicate` holds; otherwise nothing changes.

    Returns:
        `(state, context, key, output)`. The output of a skipped call is None, except on JAX. There
        it has the usual structure, with zeros for arrays, so `apply` is traced even if skipped.

    Examples:
        >>> import sequince as sq
        >>> from sequince import steps
        >>> resample = steps.Resample()
        >>> def resample_if_uneven(state, context, key):
        ...     return steps.apply_functional_if(state.ess < 1, resample, state, context, key)
        >>> smc = sq.SequentialMonteCarlo([resample_if_uneven])
        >>> smc.run(sq.ParticleState([0, 1]), rng=0, num_steps=1).outputs
        [(None,)]
    """
    _require_scalar(predicate)
    carry, is_staged = (state, context, key), backend.is_traced(predicate)
    # With the value at hand, acai.cond would only compile the branch again at every call.
    if not is_staged and predicate:
        return apply(*carry)
    if backend.library(state.particles) != "jax":
        return *carry, None
    import jax

    slot, templates = object(), []

    # One trace serves both the branch and its placeholder. Leaves such as text go round it.
    @jax.jit
    def applied(held: tuple[Any, ...]) -> tuple[Any, list[Array]]:
        *after, output = apply(*held)
        templates.append(jax.tree.map(lambda x: slot if backend.is_array(x) else x, output))
        return tuple(after), list(filter(backend.is_array, jax.tree.leaves(output)))

    arrays = [jax.numpy.zeros_like(array) for array in applied.eval_shape(carry)[1]]
    if is_staged:
        carry, arrays = acai.cond(predicate, applied, lambda h: (h, arrays), carry, xp=jax.numpy)
    return *carry, jax.tree.map(lambda x: arrays.pop(0) if x is slot else x, templates[-1])


def _require_scalar(predicate: Array) -> None:
    if getattr(predicate, "shape", ()) != ():
        raise ArgumentError(f"A predicate must be a scalar; got shape {tuple(predicate.shape)}.")


def apply_if(
    predicate: Array, apply: Step, state: ParticleState, context: StepContext, key: Key
) -> StepResult:
    """`apply_functional_if` under the functional driver, and a plain `if` under the eager one."""
    if context.functional or backend.is_traced(predicate):
        return apply_functional_if(predicate, apply, state, context, key)
    _require_scalar(predicate)
    return apply(state, context, key) if predicate else (state, context, key, None)


@dataclass(frozen=True, eq=False)
class StopIf(SMCStep):
    """Ends the run when `predicate(state, context)` holds.

    The rest of the iteration still runs, unless `immediate` is set.

    Examples:
        >>> import sequince as sq
        >>> from sequince import steps
        >>> double = steps.Propagate(lambda x, context, key: (2 * x, 0.0, key))
        >>> stop = steps.StopIf(lambda state, context: state.particles[0, 0] > 9)
        >>> smc = sq.SequentialMonteCarlo([double, stop])
        >>> smc.run(sq.ParticleState([1.0]), rng=0).state.particles
        array([[16.]])
    """

    predicate: Predicate
    _: KW_ONLY
    immediate: bool = False

    def __post_init__(self) -> None:
        require_callable("predicate", self.predicate)

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        holds = backend.flag(self.predicate(state, context), state.particles)
        _require_scalar(holds)
        request = context.request_stop_immediately if self.immediate else context.request_stop
        return state, request(holds), key, None


class Wrapper(SMCStep):
    """A step made of other steps, to which it passes every hook."""

    @abstractmethod
    def wrapped(self) -> Sequence[Step]:
        """The steps inside. It is called once, on construction, so it may check the settings."""

    @cached_property
    def inner(self) -> tuple[SMCStep, ...]:
        return tuple(map(as_step, self.wrapped()))

    def __post_init__(self) -> None:
        if not self.inner:
            raise ArgumentError("steps must hold at least one step.")

    def contains(self, kind: type) -> bool:
        """Whether a step of this class is inside, at any depth."""
        nested = (step.contains(kind) for step in self.inner if isinstance(step, Wrapper))
        return any(isinstance(step, kind) for step in self.inner) or any(nested)

    def validate_functional_configuration(self, config: SMCConfig, state: ParticleState) -> None:
        for step in self.inner:
            step.validate_functional_configuration(config, state)

    def initialize_functional_metadata(self, state: ParticleState, metadata: Metadata) -> Metadata:
        for step in self.inner:
            metadata = dict(step.initialize_functional_metadata(state, metadata))
        return metadata

    def initialize_functional_state_and_context(
        self, state: ParticleState, context: StepContext
    ) -> tuple[ParticleState, StepContext]:
        for step in self.inner:
            state, context = step.initialize_functional_state_and_context(state, context)
        return state, context

    def validate_functional_state_and_context(
        self, state: ParticleState, context: StepContext
    ) -> None:
        for step in self.inner:
            step.validate_functional_state_and_context(state, context)

    def status(self, context: StepContext) -> dict[str, float]:
        return {name: value for step in self.inner for name, value in step.status(context).items()}

    def diagnose(self, result: SMCResult) -> Iterable[str]:
        return [doubt for step in self.inner for doubt in step.diagnose(result)]


@dataclass(frozen=True, eq=False)
class Group(Wrapper):
    """Runs `steps` in order, until one asks to stop immediately. The output has one entry each.

    Examples:
        >>> import sequince as sq
        >>> from sequince import steps
        >>> double = steps.Propagate(lambda x, context, key: (2 * x, 0.0, key))
        >>> smc = sq.SequentialMonteCarlo([steps.Group([double, double])])
        >>> smc.run(sq.ParticleState([1.0]), rng=0, num_steps=1).state.particles
        array([[4.]])
    """

    steps: Sequence[Step]

    def wrapped(self) -> Sequence[Step]:
        return self.steps

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        outputs, xp = [], backend.namespace(state.particles)
        for step in self.inner:
            goes_on = xp.logical_not(context.stop_immediately)
            state, context, key, output = apply_if(goes_on, step, state, context, key)
            outputs.append(output)
        return state, context, key, tuple(outputs)


@dataclass(frozen=True, eq=False)
class Repeat(Wrapper):
    """Runs `step` `times` times in each iteration. The output has one entry for each time.

    Examples:
        >>> import sequince as sq
        >>> from sequince import steps
        >>> double = steps.Propagate(lambda x, context, key: (2 * x, 0.0, key))
        >>> smc = sq.SequentialMonteCarlo([steps.Repeat(double, times=3)])
        >>> smc.run(sq.ParticleState([1.0]), rng=0, num_steps=1).state.particles
        array([[8.]])
    """

    step: Step
    times: int

    def wrapped(self) -> Sequence[Step]:
        require_count("times", self.times)
        return [self.step]

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        return Group(self.inner * int(self.times))(state, context, key)


@dataclass(frozen=True, eq=False)
class When(Wrapper):
    """Runs `step` when `predicate(state, context)` holds.

    Examples:
        >>> import sequince as sq
        >>> from sequince import steps
        >>> double = steps.Propagate(lambda x, context, key: (2 * x, 0.0, key))
        >>> smc = sq.SequentialMonteCarlo([steps.When(lambda s, c: c.step_index < 2, double)])
        >>> smc.run(sq.ParticleState([1.0]), rng=0, num_steps=9).state.particles
        array([[4.]])
    """

    predicate: Predicate
    step: Step

    def wrapped(self) -> Sequence[Step]:
        require_callable("predicate", self.predicate)
        return [self.step]

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        return apply_if(self.predicate(state, context), self.inner[0], state, context, key)


@dataclass(frozen=True, eq=False)
class Every(Wrapper):
    """Runs `step` in iterations `offset`, `offset + period`, and so on, counting from zero.

    Examples:
        >>> import sequince as sq
        >>> from sequince import steps
        >>> double = steps.Propagate(lambda x, context, key: (2 * x, 0.0, key))
        >>> smc = sq.SequentialMonteCarlo([steps.Every(2, double)])
        >>> smc.run(sq.ParticleState([1.0]), rng=0, num_steps=5).state.particles
        array([[8.]])
    """

    period: int
    step: Step
    offset: int = 0

    def wrapped(self) -> Sequence[Step]:
        require_count("period", self.period)
        require_count("offset", self.offset, minimum=0)
        return [self.step]

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        since = context.step_index - int(self.offset)
        is_due = (since >= 0) & (since % int(self.period) == 0)
        return apply_if(is_due, self.inner[0], state, context, key)
