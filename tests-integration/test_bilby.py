"""Both samplers as bilby runs them, against exact answers."""

import math
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy import integrate, special, stats

import sequince
from sequince.errors import ArgumentError, CheckpointError, DensityError, ReliabilityWarning

bilby = pytest.importorskip("bilby")
prior = bilby.core.prior
pytestmark = [
    pytest.mark.bilby,
    # bilby takes the log of its own constraints, and of priors at their edges.
    pytest.mark.filterwarnings("ignore::RuntimeWarning:bilby"),
]

QUICK = {
    "sequince": {"effective_samples": 1000, "num_particles": 300},
    "ensemble": {"effective_samples": 1000, "search_draws": 1000},
}
NOISE = -7.0


@pytest.fixture(autouse=True)
def quick_start(monkeypatch, tmp_path):
    """bilby takes a second to list the installed packages, at every run."""
    monkeypatch.setattr(bilby.core.sampler, "loaded_modules_dict", dict)
    monkeypatch.setattr(bilby.core.sampler, "env_package_list", lambda as_dataframe: {})
    monkeypatch.chdir(tmp_path)
    bilby.core.utils.random.seed(0)


class Model(bilby.Likelihood):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, 0

    def noise_log_likelihood(self):
        return NOISE

    def log_likelihood(self, parameters):
        return self.log_likelihood_ratio(parameters) + NOISE

    def log_likelihood_ratio(self, parameters):
        self.calls += 1
        return self.function(**parameters)


def bell(x, y):
    return -((x - 1) ** 2 + y**2) / 2


BELL_LOG_BAYES_FACTOR = math.log(2 * math.pi / 400)


def run(likelihood, sampler="sequince", priors=None, **options):
    priors = priors or {name: prior.Uniform(-10, 10) for name in "xy"}
    options = QUICK[sampler] | {"save": False, "verbose": False} | options
    return bilby.run_sampler(likelihood, priors, sampler=sampler, **options)


def assert_evidence(result, exact):
    assert abs(result.log_bayes_factor - exact) < 4 * result.log_evidence_err < 0.25


def up_to_a(reference, a, slack):
    # `max` takes no arrays, as in many of the conditions that users write.
    return {"minimum": 0, "maximum": (max(a, 0) if np.isscalar(a) else a) + slack}


def with_total(sample):
    return sample | {"total": sample["a"] + sample["b"]}


@pytest.mark.parametrize("sampler", QUICK)
def test_every_kind_of_prior_gives_the_exact_answer_in_a_complete_result(sampler):
    def peak(a, b):
        return -((a - 0.6) ** 2 + (b - 0.3) ** 2) / 0.08

    def log_ratio(a, b, phase, slack):
        assert slack == 0.25
        assert a + b < 1
        return peak(a, b) + 3 * math.cos(phase)

    def integral(f):
        def highest(a):
            return min(a + 0.25, 1 - a)

        return integrate.dblquad(lambda b, a: f(a, b) / (a + 0.25), 0, 1, 0, highest)[0]

    entries = {
        "b": prior.ConditionalUniform(up_to_a, minimum=0, maximum=2),
        "a": prior.Uniform(0, 1),
        "phase": prior.Uniform(0, 2 * math.pi, boundary="periodic"),
        "slack": 0.25,
        "total": prior.Constraint(0, 1),
    }
    priors = prior.ConditionalPriorDict(entries, conversion_function=with_total)
    likelihood = Model(log_ratio)
    result = run(likelihood, sampler, priors, seed=0, save="json", plot=True)

    allowed, mass = integral(lambda a, b: 1), integral(lambda a, b: math.exp(peak(a, b)))
    assert 1 / priors.normalize_constraint_factor(("b", "a", "phase")) == pytest.approx(
        allowed, rel=0.01
    )
    exact = math.log(mass / allowed * special.i0(3))
    assert_evidence(result, exact)
    assert result.log_evidence == pytest.approx(result.log_bayes_factor + NOISE)

    def mean(f):
        return integral(lambda a, b: f(a, b) * math.exp(peak(a, b))) / mass

    posterior, mean_cosine = result.posterior, special.i1(3) / special.i0(3)
    assert len(posterior) >= 1000
    for values, expected in [
        (posterior.a, mean(lambda a, b: a)),
        (posterior.b, mean(lambda a, b: b)),
        (np.cos(posterior.phase), mean_cosine),
        (np.sin(posterior.phase), 0),
    ]:
        assert abs(values.mean() - expected) < 4 * math.sqrt(2) * stats.sem(values)
    error = math.hypot(stats.sem(posterior.log_likelihood), result.log_evidence_err)
    assert abs(result.information_gain - (mean(peak) + 3 * mean_cosine - exact)) < 4 * error
    expected = peak(posterior.a, posterior.b) + 3 * np.cos(posterior.phase)
    np.testing.assert_allclose(posterior.log_likelihood, expected, atol=1e-12)
    assert np.isfinite(posterior.log_prior).all()
    assert (posterior.slack == 0.25).all()
    # bilby makes 102 calls of its own first.
    assert result.num_likelihood_evaluations == likelihood.calls - 102
    assert result.sampling_time > 0

    assert {"label_corner.png", "label_diagnostics.png"} == {
        path.name for path in Path("outdir").glob("*.png")
    }
    expected = bilby.core.sampler.get_sampler_class(sampler).get_expected_outputs("outdir", "label")
    assert expected == ([], [f"outdir/{sampler}_label/"])
    assert sequince.load(Path(expected[1][0], "run")).log_evidence == result.log_bayes_factor


@pytest.mark.parametrize("sampler", QUICK)
def test_a_run_that_signals_stop_resumes_to_the_same_result_and_saves_it(sampler):
    whole = run(Model(bell), sampler, label="whole")
    assert_evidence(whole, BELL_LOG_BAYES_FACTOR)
    calls = whole.num_likelihood_evaluations

    def stopping(x, y):
        if likelihood.calls == last_call:
            signal.raise_signal(number)
        return bell(x, y)

    handler = signal.getsignal(signal.SIGTERM)
    bilby.core.utils.random.seed(0)
    for number, last_call in (signal.SIGALRM, calls * 4 // 5), (signal.SIGTERM, 500):  # noqa: B007
        likelihood = Model(stopping)
        with pytest.raises(SystemExit, match="77"):
            run(likelihood, sampler, exit_code=77)
    assert signal.getsignal(signal.SIGTERM) is handler

    likelihood = Model(bell)
    resumed = run(likelihood, sampler)
    assert likelihood.calls < 0.6 * calls
    assert resumed.log_evidence == whole.log_evidence
    assert resumed.posterior.equals(whole.posterior)
    assert resumed.num_likelihood_evaluations == calls

    for extension in "json", "hdf5":
        resumed.save_to_file(extension=extension)
        read = bilby.read_in_result(f"outdir/label_result.{extension}")
        np.testing.assert_array_equal(read.posterior[["x", "y"]], resumed.samples)
        assert read.sampler_kwargs["seed"] == whole.sampler_kwargs["seed"]
        for name in "log_evidence_err", "information_gain", "num_likelihood_evaluations":
            assert getattr(read, name) == getattr(resumed, name)
    if sampler == "ensemble":
        assert read.walkers.shape[::2] == (32, 2)
        resumed.plot_walkers()
        assert Path("outdir/label_walkers.png").exists()
    else:
        weighted = read.nested_samples
        assert weighted.weights @ weighted.x == pytest.approx(1, abs=4 / math.sqrt(1000))


@pytest.mark.filterwarnings("ignore:.*parameter:FutureWarning", "ignore::DeprecationWarning")
def test_workers_and_ctrl_c_do_not_change_the_result():
    class Stateful(bilby.Likelihood):
        """The older form, which reads `self.parameters`. A worker can interrupt the whole job."""

        def __init__(self, interrupts=False):
            super().__init__()
            self.parent, self.interrupts, self.calls = os.getpid(), interrupts, 0

        def log_likelihood(self):
            self.calls += 1
            if self.interrupts and self.calls == 1000 and os.getpid() != self.parent:
                os.kill(self.parent, signal.SIGINT)
                signal.raise_signal(signal.SIGINT)
            return bell(**self.parameters)

    alone = run(Stateful(), sampling_seed=5, check_point=False)
    assert not any(Path().iterdir())
    with pytest.raises(SystemExit, match="130"):
        run(Stateful(interrupts=True), seed=5, npool=2)
    assert multiprocessing.active_children() == []
    likelihood = Stateful()
    assert run(likelihood, nthreads=2).posterior.equals(alone.posterior)
    assert likelihood.calls < 110
    with ProcessPoolExecutor(2) as pool:
        pooled = run(likelihood, seed=5, pool=pool, label="pooled", save="json")
        assert pool.submit(abs, -1).result() == 1
    assert pooled.posterior.equals(alone.posterior)


def test_another_model_or_seed_under_the_same_label_is_refused_until_resume_is_false():
    first = run(Model(bell), seed=1)
    doubled = Model(lambda x, y: 2 * bell(x, y))
    for likelihood, options in (doubled, {}), (Model(bell), {"seed": 2}):
        with pytest.raises(CheckpointError, match="resume=False"):
            run(likelihood, **options)
    assert run(Model(bell)).log_evidence == first.log_evidence
    assert_evidence(run(doubled, resume=False), BELL_LOG_BAYES_FACTOR - math.log(2))


def test_the_lowest_float_is_zero_likelihood_and_nan_is_an_error():
    def half(outside):
        return Model(lambda x, y: bell(x, y) if y > 0 else outside)

    result = run(half(np.nan_to_num(-np.inf)), use_ratio=False)
    assert_evidence(result, BELL_LOG_BAYES_FACTOR - math.log(2))
    assert math.isfinite(result.information_gain)
    with pytest.raises(DensityError, match="returned nan at"):
        run(half(np.nan), label="nan", use_ratio=True)


def test_a_doubt_is_kept_with_the_result():
    with pytest.warns(ReliabilityWarning) as caught:
        result = run(Model(lambda x, y: 0.0))
    assert str(caught[0].message) in result.meta_data["run_statistics"]["warnings"]


def draws_of(priors, size=20_000):
    from sequince.frameworks.bilby_priors import from_prior_dict

    return from_prior_dict(priors, priors.non_fixed_keys, {}).sample(size, rng=0)


@pytest.mark.parametrize("kind", ["PriorDict", "ConditionalPriorDict"])
def test_a_joint_mixture_has_its_moments_whatever_the_order_of_its_keys(kind):
    means, weights = np.array([[0.0, 5.0], [4.0, -1.0]]), np.array([0.3, 0.7])
    covariances = np.array([[[1.0, 0.8], [0.8, 2.0]], [[0.5, -0.2], [-0.2, 0.3]]])
    mixture = prior.MultivariateGaussianDist(
        ["p", "q"], nmodes=2, mus=means.tolist(), covs=list(covariances), weights=weights.tolist()
    )
    p, q = (prior.MultivariateGaussian(mixture, name) for name in "pq")
    points = draws_of(getattr(prior, kind)({"q": q, "r": prior.Uniform(0, 1), "p": p}))[:, [2, 0]]
    squares = covariances + means[:, :, None] * means[:, None]
    for values, moments in (points, means), (points[:, :, None] * points[:, None], squares):
        exact = np.tensordot(weights, moments, 1)
        assert (abs(values.mean(axis=0) - exact) < 4 * stats.sem(values)).all()


def test_a_dirichlet_prior_has_its_marginals():
    points = draws_of(prior.DirichletPriorDict(4), 2000)
    assert stats.kstest(points, stats.beta(1, 3).cdf).pvalue.min() > 1e-3


def test_a_dict_with_its_own_rescale_keeps_it():
    class Sorted(prior.PriorDict):
        def rescale(self, keys, theta):
            return sorted(super().rescale(keys, theta))

    points = draws_of(Sorted({name: prior.Uniform(0, 1) for name in "ab"}), 100)
    assert (points[:, 0] < points[:, 1]).all()


def test_an_improper_prior_is_refused_by_name():
    with pytest.raises(ArgumentError, match="prior of b has no finite values"):
        draws_of(prior.PriorDict({"a": prior.Uniform(0, 1), "b": prior.Uniform(0, np.inf)}))


def test_a_prior_that_rescales_at_random_is_refused():
    class Jittered(prior.Uniform):
        def rescale(self, val):
            return val + bilby.core.utils.random.rng.uniform(0, 0.01, np.shape(val))

    with pytest.raises(ArgumentError, match="prior of b draws random numbers"):
        draws_of(prior.PriorDict({"a": prior.Uniform(0, 1), "b": Jittered(0, 1)}))
