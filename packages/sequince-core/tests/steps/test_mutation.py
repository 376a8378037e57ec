import numpy as np
import pytest
import scipy.stats

from sequince import (
    AffineTransform,
    ArgumentError,
    BoundedTransform,
    ParticleState,
    PeriodicTransform,
    Posterior,
    ReliabilityWarning,
    SequentialMonteCarlo,
    make_standard_bayesian_smc,
    random,
)
from sequince.arrays import backend
from sequince.steps import (
    AdaptGaussianProposal,
    AdaptiveMutation,
    BlackJAXMutation,
    EmceeMutation,
    ErynMutation,
    Group,
    MetropolisHastings,
    MiniPCNMutation,
    RandomWalk,
    UseTarget,
)
from sequince.testing import KnownTarget, assert_invariant

TARGETS = [KnownTarget(5), KnownTarget(5, skewed=True)]


def shrinking_proposal(hastings_factor):
    def proposal(x, context, key):
        noise, key = random.normal(key, x.shape, x)
        y = 0.8 * x + 0.4 * noise
        backward = (x - 0.8 * y) / 0.4
        return y, hastings_factor * 0.5 * (noise**2 - backward**2).sum(axis=1), key

    return proposal


def pipeline(step, target):
    half = lambda x: target.log_density(x) / 2  # noqa: E731
    return SequentialMonteCarlo([UseTarget(Posterior(half, half)), step])


def mover(step, target, dtype=float):
    smc = pipeline(step, target)
    return lambda x, seed: (
        smc.run(ParticleState(x.astype(dtype)), rng=seed, num_steps=1).state.particles
    )


KERNELS = {
    "adaptive": AdaptiveMutation,
    "adaptive block": lambda: AdaptiveMutation(block=[3, 1], num_steps=4),
    "adaptive periodic": lambda: AdaptiveMutation(
        transform=PeriodicTransform({0: (-9, 30)}), num_steps=4
    ),
    "random walk": lambda: RandomWalk(num_steps=5),
    "fixed walk": lambda: RandomWalk([0.3] * 5, num_steps=5),
    "bounded walk": lambda: RandomWalk(
        0.003, transform=BoundedTransform(-9, [30] * 3 + [np.inf] * 2), num_steps=9
    ),
    "adapted walk": lambda: Group([AdaptGaussianProposal(), RandomWalk("adapted", num_steps=5)]),
    "metropolis": lambda: MetropolisHastings(shrinking_proposal(1), num_steps=5),
    "metropolis blocks": lambda: Group(
        [
            MetropolisHastings(shrinking_proposal(1), block=b, num_steps=3)
            for b in ([0, 4], [1, 2, 3])
        ]
    ),
    "minipcn t": lambda: MiniPCNMutation(num_steps=4),
    "minipcn normal": lambda: MiniPCNMutation("pcn", num_steps=4),
    "emcee": lambda: EmceeMutation(num_steps=4),
    "eryn": lambda: ErynMutation(num_steps=4),
}


@pytest.mark.parametrize("target", TARGETS, ids=["normal", "skewed"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.eryn] * (name == "eryn")) for name in KERNELS]
)
def test_every_kernel_is_invariant(name, target):
    assert_invariant(mover(KERNELS[name](), target), target)


@pytest.mark.parametrize("target", TARGETS, ids=["normal", "skewed"])
def test_half_a_hastings_term_fails_the_same_test(target):
    wrong = MetropolisHastings(shrinking_proposal(0.5), num_steps=5)
    with pytest.raises(AssertionError, match="not invariant"):
        assert_invariant(mover(wrong, target), target)


@pytest.mark.parametrize(
    ("ndim", "scale", "dtype"),
    [(1, 1.0, float), (20, 1.0, float), (3, 1e-25, np.float32), (3, 1e100, float)],
)
def test_the_default_is_invariant_in_other_sizes_and_units(ndim, scale, dtype):
    target = KnownTarget(ndim, skewed=True, scale=scale)
    assert_invariant(mover(AdaptiveMutation(num_steps=6), target, dtype), target)


@pytest.mark.parametrize(
    "make",
    [
        lambda: BlackJAXMutation("random-walk", transform=AffineTransform(), num_steps=5),
        *(
            pytest.param(
                lambda name=name: BlackJAXMutation(name, num_steps=3),
                marks=pytest.mark.slow,
                id=name,
            )
            for name in ("mala", "hmc", "nuts")
        ),
        pytest.param(lambda: MiniPCNMutation(num_steps=4), marks=pytest.mark.slow, id="minipcn"),
        pytest.param(AdaptiveMutation, marks=pytest.mark.slow),
    ],
)
def test_compiled_kernels_are_invariant(make):
    import jax

    target = TARGETS[1]
    with jax.enable_x64(True):
        smc = pipeline(make(), target)
        iteration = jax.jit(smc.functional_iteration)

        def move(x, seed):
            state = ParticleState(jax.numpy.asarray(x))
            result, _ = smc.run_functional(
                state, random_state=seed, num_steps=1, iteration=iteration
            )
            cached = 2 * result.state.log_likelihood
            assert np.allclose(cached, target.log_density(result.state.particles))
            return result.state.particles

        assert_invariant(move, target)


@pytest.mark.parametrize(
    "name", ["minipcn t", "emcee", pytest.param("eryn", marks=pytest.mark.eryn)]
)
def test_adapters_reproduce_keep_the_cache_and_freeze_no_walker(name):
    def log_prior(x):
        return np.where(np.abs(x).max(axis=1) < 1, 0.0, -np.inf)

    evaluated = []

    def log_likelihood(x):
        evaluated.extend(map(tuple, x))
        return x[:, 0]

    smc = SequentialMonteCarlo([UseTarget(Posterior(log_prior, log_likelihood)), KERNELS[name]()])
    state = ParticleState(np.random.default_rng(0).uniform(-1, 1, (60, 2)))
    global_state = np.random.get_state()[1].copy()  # noqa: NPY002
    middle = smc.run(state, rng=0, num_steps=10)
    assert len(evaluated) == len(set(evaluated)) == middle.num_likelihood_calls
    assert np.array_equal(middle.state.log_likelihood, middle.state.particles[:, 0])
    again = smc.run(state, rng=0, num_steps=10)
    assert np.array_equal(middle.state.particles, again.state.particles)
    assert np.array_equal(global_state, np.random.get_state()[1])  # noqa: NPY002
    assert min(middle.history("acceptance_rate")) > 0.1


def test_emcees_snooker_move_is_refused():
    import emcee

    for moves in (
        emcee.moves.DESnookerMove(),
        [(emcee.moves.DEMove(), 0.8), (emcee.moves.DESnookerMove(), 0.2)],
    ):
        with pytest.raises(ArgumentError, match="Snooker"):
            EmceeMutation(moves)


def test_a_block_leaves_the_other_coordinates_alone():
    points = TARGETS[0].draw(50, 0)
    moved = mover(RandomWalk(0.1, block=[2], num_steps=30), TARGETS[0])(points, 0)
    assert (moved != points).all(axis=0).tolist() == [False, False, True, False, False]
    assert np.array_equal(np.delete(moved, 2, axis=1), np.delete(points, 2, axis=1))


def test_running_out_of_sweeps_is_a_warning_on_the_result(model):
    smc, _, _ = make_standard_bayesian_smc(
        model.log_prior,
        model.log_likelihood,
        mutation="random-walk",
        mutation_kwargs={"covariance": 1e-8, "max_steps": 3},
    )
    with pytest.warns(ReliabilityWarning, match="max_steps"):
        result = smc.run(model.state(), rng=0)
    assert "max_steps" in result.warnings[0]


def test_sorted_initial_particles_do_not_bias_the_halves():
    target = KnownTarget(1)
    move = mover(AdaptiveMutation(num_steps=2), target)
    assert_invariant(lambda x, seed: move(np.sort(x, axis=0), seed), target)


def test_the_adapted_walk_reaches_its_acceptance_rate():
    target = KnownTarget(3, skewed=True)
    step = Group([AdaptGaussianProposal(0.6), RandomWalk("adapted", num_steps=1)])
    result = pipeline(step, target).run(ParticleState(target.draw(1000, 0)), rng=0, num_steps=60)
    rates = result.history("acceptance_rate")[30:]
    assert abs(np.mean(rates) - 0.6) < 4 * scipy.stats.sem(rates) < 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mutation": "slice"}, "one of"),
        ({"mutation_kwargs": {"steps": 3}}, "takes the options"),
        ({"mutation": "metropolis"}, "proposal"),
        ({"mutation": RandomWalk(), "mutation_kwargs": {"num_steps": 1}}, "constructor"),
        ({"mutation": "random-walk", "mutation_kwargs": {"covariance": -1}}, "positive definite"),
        ({"mutation_kwargs": {"block": [0, 0]}}, "distinct"),
        ({"mutation_kwargs": {"block": [5]}}, "does not fit"),
        ({"particle_transform": "logit"}, "particle_transform"),
    ],
)
def test_bad_mutation_options_are_named(model, options, message):
    def run():
        smc, _, _ = make_standard_bayesian_smc(model.log_prior, model.log_likelihood, **options)
        smc.run(model.state(), rng=0)

    with pytest.raises(ArgumentError, match=message):
        run()


def test_a_constant_coordinate_is_refused(model):
    smc, _, _ = make_standard_bayesian_smc(model.log_prior, model.log_likelihood)
    with pytest.raises(ArgumentError, match="Coordinate 1"):
        smc.run(ParticleState(backend.to_numpy(model.state().particles) * [1, 0]), rng=0)
