# ruff: noqa: NPY002
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ensemble as en
from ensemble import emcee
from sequince import ArgumentError, CheckpointError, DensityError, ReliabilityWarning


def with_blobs(x):
    return -0.5 * x @ x, x[0], int(x[1] > 0)


def make(function=with_blobs, **options):
    np.random.seed(1)
    return emcee.EnsembleSampler(21, 3, function, **options)


def assert_standard_normal(chain):
    moments = np.concatenate([chain, chain**2 - 1], axis=2)
    errors = moments.std(axis=(0, 1)) * np.sqrt(
        en.autocorrelation_time(moments) / chain[..., 0].size
    )
    assert (abs(moments.mean(axis=(0, 1))) < 4 * errors).all()
    assert errors.max() < 0.15


def test_the_back_end_has_the_attributes_of_emcees(start):
    (sampler := make()).run_mcmc(start, 7)
    backend = sampler.backend
    assert backend.chain.shape == (7, backend.nwalkers, backend.ndim) == (7, 21, 3)
    np.testing.assert_allclose(backend.log_prob, -0.5 * (backend.chain**2).sum(axis=2))
    np.testing.assert_array_equal(backend.blobs[..., 0], backend.chain[..., 0])


def test_arguments_names_and_a_density_that_edits_its_point(start):
    def density(named, mean, *, scale):
        named["rest"] -= mean
        return -0.5 * (
            ((named["first"] - mean) / scale) ** 2 + np.sum((named["rest"] / scale) ** 2)
        )

    names = {"first": 0, "rest": [1, 2]}
    sampler = make(density, args=[5], kwargs={"scale": 0.1}, parameter_names=names)
    state = sampler.run_mcmc(1e-4 * start, 400)
    sampler.reset()
    sampler.run_mcmc(state, 400)
    assert_standard_normal((sampler.get_chain() - 5) / 0.1)
    moved = (np.diff(sampler.get_chain(), axis=0, prepend=state.coords[None]) != 0).any(axis=2)
    np.testing.assert_allclose(sampler.acceptance_fraction, moved.mean(axis=0))


@pytest.mark.parametrize(
    "moves",
    [
        emcee.moves.StretchMove(3, nsplits=3),
        [(emcee.moves.DEMove(), 0.8), (en.DESnookerMove(), 0.2)],
        emcee.moves.WalkMove(3),
        emcee.moves.KDEMove(),
        [emcee.moves.GaussianMove(np.eye(3), factor=2), emcee.moves.GaussianMove(4, "sequential")],
    ],
)
def test_each_kind_of_move_keeps_the_target(start, normal, moves):
    sampler = make(normal, moves=moves, vectorize=True)
    sampler.run_mcmc(start, 400)
    assert_standard_normal(sampler.get_chain())


def test_the_chain_does_not_depend_on_how_it_is_asked_for(start):
    (whole := make()).run_mcmc(start, 60)
    np.testing.assert_array_equal(whole.get_blobs()[..., 0], whole.get_chain()[..., 0])
    with ThreadPoolExecutor(2) as pool:
        (pooled := make(pool=pool)).run_mcmc(start, 60)
    (batched := make(lambda x: [with_blobs(row) for row in x], vectorize=True)).run_mcmc(start, 60)
    stepped = make()
    for step, state in enumerate(stepped.sample(start, iterations=33)):
        np.testing.assert_array_equal(state.blobs, whole.get_blobs()[step])
    stepped.run_mcmc(None, 27)
    (thinned := make()).run_mcmc(start, 8, thin_by=7)
    for sampler, thin in (pooled, 1), (batched, 1), (stepped, 1), (thinned, 7):
        for name in "chain", "log_prob", "blobs":
            np.testing.assert_array_equal(sampler.get_value(name), whole.get_value(name, thin=thin))


@pytest.mark.parametrize(
    ("blob", "dtype", "shape"),
    [
        (lambda x: (x[0], "text"), None, (2,)),
        (lambda x: (x[0], x), None, (2,)),
        (lambda x: (x[0], b"ab"), [("x", float), ("label", "S2")], ()),
    ],
)
def test_blobs_of_any_type_follow_their_walkers_from_outside_the_support(start, blob, dtype, shape):
    sampler = make(lambda x: (-x @ x, *blob(x)) if x[0] > 0 else -np.inf, blobs_dtype=dtype)
    sampler.run_mcmc(start, 30)
    blobs = sampler.get_blobs()
    assert blobs.shape == (30, 21, *shape)
    np.testing.assert_array_equal(
        blobs["x"] if dtype else blobs[..., 0], sampler.get_chain()[..., 0]
    )


@pytest.mark.parametrize("in_file", [False, True])
def test_whole_blobs_that_turn_to_fractions_are_not_cut(start, tmp_path, in_file):
    blob, backend = [1], emcee.backends.HDFBackend(tmp_path / "c.h5") if in_file else None
    sampler = make(lambda x: (0.0, *blob), backend=backend, moves=en.DEMove())
    sampler.run_mcmc(start, 2)
    blob[0] = 0.5
    sampler.run_mcmc(None, 2)
    assert sampler.get_blobs()[:, 0].tolist() == [1, 1, 0.5, 0.5]


def test_a_file_or_a_pickle_resumes_the_same_chain(start, tmp_path):
    def in_file(**options):
        backend = emcee.backends.HDFBackend(tmp_path / "c.h5", **options)
        return make(backend=backend, moves=en.DEMove())

    (whole := make(moves=en.DEMove())).run_mcmc(start, 30)
    (half := make(moves=en.DEMove())).run_mcmc(start, 12)
    for step, _ in enumerate(in_file().sample(start, iterations=99), 1):
        if step == 12:
            break
    for resumed in in_file(), pickle.loads(pickle.dumps(half)):
        resumed.run_mcmc(None, 18)
        np.testing.assert_array_equal(resumed.get_blobs(), whole.get_blobs())
        np.testing.assert_array_equal(resumed.acceptance_fraction, whole.acceptance_fraction)
    with pytest.raises(RuntimeError, match="read_only"):
        in_file(read_only=True).reset()
    with pytest.raises(DensityError, match="gives no blobs, but the stored steps have"):
        make(np.sum, backend=in_file().backend).run_mcmc(start, 1)
    assert in_file().iteration == 30


def test_an_interrupted_run_keeps_its_finished_steps(start):
    calls = []

    def density(x):
        calls.append(x)
        if len(calls) == 21 * 16 + 5:
            raise KeyboardInterrupt
        return with_blobs(x)

    (whole := make(moves=en.DEMove())).run_mcmc(start, 10, thin_by=2)
    with pytest.raises(KeyboardInterrupt):
        (sampler := make(density, moves=en.DEMove())).run_mcmc(start, 10, thin_by=2)
    assert sampler.iteration == 7
    sampler.run_mcmc(None, 3, thin_by=2)
    np.testing.assert_array_equal(sampler.get_blobs(), whole.get_blobs())


def test_emcees_own_files_moves_errors_and_estimates_mix_with_ours(start, tmp_path):
    peer, path = pytest.importorskip("emcee"), str(tmp_path / "c.h5")
    moves = [peer.moves.StretchMove(), peer.moves.WalkMove(), peer.moves.GaussianMove(0.5)]
    make(backend=emcee.backends.HDFBackend(path)).run_mcmc(start, 3)
    peer.EnsembleSampler(21, 3, with_blobs, backend=peer.backends.HDFBackend(path)).run_mcmc(
        None, 3
    )
    for library in peer, emcee:
        (sampler := make(backend=library.backends.HDFBackend(path), moves=moves)).run_mcmc(None, 9)
    theirs = peer.backends.HDFBackend(path)
    assert theirs.get_blobs().shape == (24, 21, 2)
    np.testing.assert_array_equal(theirs.get_blobs()[..., 0], sampler.get_chain()[..., 0])
    series = np.random.default_rng(0).normal(size=(300, 4, 2)).cumsum(axis=0)
    np.testing.assert_allclose(
        *(each.autocorr.integrated_time(series, tol=0) for each in (peer, emcee))
    )
    for kind in peer.autocorr.AutocorrError, emcee.autocorr.AutocorrError:
        with pytest.raises(kind, match="fewer than 50"):
            sampler.get_autocorr_time()


def test_what_cannot_work_is_refused(start, tmp_path):
    with pytest.raises(AttributeError, match="No step"):
        make().get_chain()
    for initial, message in (None, "no earlier"), (start.T, "shape"), (0 * start, "rank 0"):
        with pytest.raises(ArgumentError, match=message):
            make().run_mcmc(initial, 1)
    for density, message in (lambda x: np.nan, "returned nan at"), (lambda x: None, "one number"):
        with pytest.raises(DensityError, match=message):
            make(density).run_mcmc(start, 1)
    with pytest.raises(ArgumentError, match="parameter_names"):
        make(parameter_names=["a", "b", "a"])
    with pytest.raises(CheckpointError, match="blobs_dtype"):
        make(lambda x: (0, "a"), backend=emcee.backends.HDFBackend(tmp_path / "c")).run_mcmc(
            start, 1
        )
    with pytest.warns(ReliabilityWarning, match="21 of the walkers"):
        make(lambda x: -np.inf).run_mcmc(start, 1)
