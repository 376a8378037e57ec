import numpy as np
import pytest

from sequince import ArgumentError, ParticleState, SequentialMonteCarlo, StepContext, random
from sequince.arrays import backend
from sequince.steps import Every, Group, Repeat, StopIf, When, apply_functional_if, record


def add(amount):
    def step(state, context, key):
        _, key = random.uniform(key, (), state.particles)
        moved = state.replace(particles=state.particles + amount)
        return moved, context, key, record(state, total=moved.particles[0, 0], label="add")

    return step


def test_only_the_selected_branch_runs(xp):
    state = ParticleState(xp.zeros(2))
    context = StepContext.start(state.particles)
    key = random.key_for_iteration(random.start_stream(0, state.particles), 0, state.particles)
    skipped = apply_functional_if(xp.asarray(False), add(1), state, context, key)
    assert all(
        after is before for after, before in zip(skipped, (state, context, key), strict=False)
    )
    assert (skipped[3] is None) == (backend.library(state.particles) != "jax")
    assert (
        float(apply_functional_if(xp.asarray(True), add(1), state, context, key)[3]["total"]) == 1
    )
    with pytest.raises(ArgumentError, match="scalar"):
        apply_functional_if(xp.asarray([True, False]), add(1), state, context, key)


def test_a_skipped_jax_output_has_zeros_and_keeps_static_fields(jnp):
    import jax

    state, key = ParticleState(jnp.ones(2)), jax.random.key(0)
    context = StepContext.start(state.particles)

    def skip(predicate):
        after, _, next_key, output = apply_functional_if(predicate, add(1), state, context, key)
        assert output.pop("label") == "add"
        return after, next_key, output

    for call in (skip, jax.jit(skip)):
        after, next_key, output = call(jnp.asarray(False))
        assert after.particles.tolist() == [[1], [1]]
        assert next_key == key
        assert output == {"executed": False, "total": 0}
        assert call(jnp.asarray(True))[2] == {"executed": True, "total": 2}


def test_a_skipped_jax_branch_is_still_traced(jnp):
    def on_host(state, context, key):
        return state, context, key, float(state.particles[0, 0])

    state = ParticleState(jnp.ones(2))
    with pytest.raises(TypeError):
        apply_functional_if(False, on_host, state, StepContext.start(state.particles), None)


@pytest.fixture(params=["eager", "functional", "compiled"])
def run(request):
    def run(steps, **options):
        smc = SequentialMonteCarlo(steps)
        if request.param == "eager":
            return smc.run(ParticleState(np.zeros(2)), rng=0, **options)
        import jax

        state = ParticleState(request.getfixturevalue("jnp").zeros(2))
        iteration = jax.jit(smc.functional_iteration) if request.param == "compiled" else None
        return smc.run_functional(state, random_state=0, iteration=iteration, **options)[0]

    return run


def quiet(step):
    def unlabelled(state, context, key):
        state, context, key, output = step(state, context, key)
        return state, context, key, {name: output[name] for name in ("executed", "total")}

    return unlabelled


ONE, TEN = quiet(add(1)), quiet(add(10))


def reached(value):
    return lambda state, context: state.particles[0, 0] >= value


@pytest.mark.parametrize(
    ("steps", "totals", "complete"),
    [
        ([ONE, StopIf(reached(12)), TEN], [1, 11, 12, 22], True),
        ([ONE, StopIf(reached(12), immediate=True), TEN], [1, 11, 12], True),
        ([ONE, lambda s, c, k: (s, c.request_stop_immediately(), k, None), TEN], [1], True),
        ([Every(2, ONE, offset=1)], [1, 2], False),
        ([Repeat(ONE, 2), StopIf(reached(4))], [1, 2, 3, 4], True),
        (
            [Repeat(Group([ONE, StopIf(reached(4), immediate=True)]), 3), Every(9, TEN, 8)],
            [1, 2, 3, 4],
            True,
        ),
        ([ONE, When(reached(3), TEN)], [1, 2, 3, 13, 14, 24], False),
    ],
)
def test_control_steps_act_alike_under_every_driver(run, steps, totals, complete):
    result = run(steps, num_steps=4)
    assert result.history("total") == totals
    assert float(result.state.particles[0, 0]) == totals[-1]
    assert result.complete == complete


def test_weights_are_normalised_after_an_immediate_stop(run):
    def stop(state, context, key):
        return state.reweighted(2.0), context.request_stop_immediately(), key, None

    result = run([stop, ONE])
    assert np.exp(result.state.log_weights).sum() == pytest.approx(1)
    assert result.log_normalizing_constant() == pytest.approx(2)
