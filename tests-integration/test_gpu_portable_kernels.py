"""Each kernel that `KernelExecutor` launches, on the CPU back end, against plain NumPy.

A version below takes the work items and the kernel's arguments, and writes what the kernel should.
"""

import inspect
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from gpu_checks import MOVES, start
from scipy import stats

import ensemble
from ensemble.engine.kernels import sweep
from sequince.kernels import cpu
from sequince.kernels.random import permute


def words_of(stream, purpose, identities, block):
    """From NumPy's own Philox, which adds one to its counter before it draws."""
    counter = sum(int(word) << 64 * place for place, word in enumerate(stream[4:8])) + block - 1
    lanes = [((purpose + 1 << 32) + int(identity) + 1) << 192 for identity in identities]
    generators = (np.random.Philox(key=stream[:2], counter=counter + lane) for lane in lanes)
    return np.array([generator.random_raw(4) for generator in generators])


def uniform(words):
    return ((words >> np.uint64(12)) + 0.5) / 2**52


def below(words, bound):
    return (words.astype(object) * bound >> 64).astype(int)


def normals(first, second):
    angle, sign = (uniform(second) - 0.5) * np.pi / 2, np.where(second & np.uint64(2), -1, 1)
    pair = sign * np.sqrt(-2 * np.log(uniform(first))) * [np.cos(angle), np.sin(angle)]
    return np.where(second & np.uint64(1), pair[::-1], pair)


def idle(a):
    return a.positions[np.delete(a.order, np.s_[a.start : a.stop])].astype(float)


def choose_moves(items, a):
    blocks = (items + 1) * sweep.BLOCKS_PER_SWEEP
    words = [words_of(a.stream, sweep.MIXTURE_PURPOSE, [-1], int(block))[0, 0] for block in blocks]
    a.out[items] = np.searchsorted(a.moves[:, sweep.THRESHOLD], uniform(np.array(words)), "right")


def begin_sweep(items, a):
    a.status[[sweep.SWEEP, sweep.MOVE]] = a.status[sweep.SWEEP] + 1, a.move
    a.stream[4] += np.uint64(sweep.BLOCKS_PER_SWEEP)
    a.keys[:] = words_of(a.stream, sweep.GROUP_PURPOSE, [-1], 0)[0]


def deal(items, a):
    # The bijection is defined by its code, so this runs that on NumPy's own scalars.
    a.order[items] = a.by_id[[permute(i, len(a.order), a.column_bits, *a.keys) for i in items]]


def draw(items, a):
    identities = a.walker_ids[a.order[a.start + items]]
    a.words[a.block, items] = words_of(a.stream, sweep.WALKER_PURPOSE, identities, a.block)


def draw_normals(items, a):
    words = np.hstack(list(a.words[:, items]))[:, 2:]
    drawn = np.stack(list(normals(words[:, ::2], words[:, 1::2])), axis=-1)
    a.noise[items, 0] = drawn.reshape(len(items), -1)[:, : a.noise.shape[2]]


def draw_gamma(items, a):
    centre, block = a.shape - 1 / 3, a.block
    while len(items):
        identities = a.walker_ids[a.order[a.start + items]]
        words = words_of(a.stream, sweep.WALKER_PURPOSE, identities, block)
        normal = normals(words[:, 0], words[:, 1])[0]
        cube = (1 + normal / np.sqrt(9 * centre)) ** 3
        passed = np.log(uniform(words[:, 2])) < normal**2 / 2 + centre * (1 - cube + np.log(cube))
        a.log_hastings[items] = centre * cube
        items, block = items[~passed], block + 1


def sum_chunk(items, a):
    offsets, ndim = idle(a) - idle(a)[0], a.positions.shape[1]
    edges = np.arange(len(a.moments) + 1) * len(offsets) // len(a.moments)
    for chunk in items:
        part = offsets[edges[chunk] : edges[chunk + 1]]
        a.moments[chunk, : ndim + 1] = [*np.tril(part.T @ part), part.sum(axis=0)]


def add_chunks(items, a):
    a.moments[0].flat[items] = a.moments.sum(axis=0).flat[items]


def factorize(items, a):
    size, ndim = idle(a).shape
    covariance = np.cov(idle(a).T) * (1 + a.inflation * ndim / size)
    sphere = np.trace(covariance) / ndim * np.eye(ndim)
    factor = np.linalg.cholesky((1 - a.shrinkage) * covariance + a.shrinkage * sphere)
    a.fit[:] = [*factor.T, idle(a).mean(axis=0), 1 / np.diag(factor)]


def stretch(items, a, x, w):
    factor = (1 + (a.setting - 1) * uniform(w[2])) ** 2 / a.setting
    companion = idle(a)[below(w[1], len(idle(a)))]
    return companion + factor[:, None] * (x - companion), (x.shape[1] - 1) * np.log(factor)


def differential(items, a, x, w):
    others = idle(a)
    one, two = below(w[1], len(others)), below(w[1] * np.uint64(len(others)), len(others) - 1)
    factor = a.setting * (1 + a.other_setting * normals(w[2], w[3])[0])
    return x + factor[:, None] * (others[one] - others[two + (two >= one)]), 0


def snooker(items, a, x, w):
    edges = np.arange(5) * len(a.order) // 4
    arrangements = np.array([[0, 1, 2], [0, 2, 1], [1, 2, 0], [1, 0, 2], [2, 0, 1], [2, 1, 0]])
    groups = (list(edges).index(a.start) + 1 + arrangements[below(w[1], 6)].T) % 4
    slots = edges[groups] + below(
        np.array([w[1] * np.uint64(6), w[2], w[3]]), np.diff(edges)[groups]
    )
    reference, first, second = a.positions[a.order[slots]].astype(float)
    norm = partial(np.linalg.norm, axis=1)
    unit = (x - reference) / norm(x - reference)[:, None]
    y = x + a.setting * (unit * (first - second)).sum(axis=1, keepdims=True) * unit
    return y, (x.shape[1] - 1) * np.log(norm(y - reference) / norm(x - reference))


def fitted(items, a, x, w):
    factor, mean, step, freedom = a.fit[:-2].T, a.fit[-2], a.setting, a.other_setting
    noise = a.noise[items, 0] @ factor.T
    if freedom < np.inf:
        squares = (np.linalg.solve(factor, (x - mean).T) ** 2).sum(axis=0)
        noise *= np.sqrt((freedom + squares) / 2 / a.log_hastings[items])[:, None]
    y = mean + np.sqrt(1 - step**2) * (x - mean) + step * noise
    law = stats.multivariate_t(mean, factor @ factor.T, freedom)
    return y, law.logpdf(x) - law.logpdf(y)


def propose(items, a):
    x = a.positions[a.order[a.start + items]].astype(float)
    move = (stretch, differential, snooker, fitted)[a.kind]
    a.proposals[items], a.log_hastings[items] = move(items, a, x, a.words[0, items].T)
    a.valid[items], a.values[items] = True, np.nan


def decide(items, a):
    walkers = a.order[a.start + items]
    ratios = np.exp(a.values[items] - a.logdensities[walkers] + a.log_hastings[items])
    a.accepted[walkers] = uniform(a.words[0, items, 0]) < ratios
    a.acceptance_probabilities[walkers] = np.minimum(ratios, 1)
    a.candidate_logdensities[walkers] = a.values[items]


def commit(items, a):
    walkers = a.order[a.start + items]
    a.candidates[walkers] = a.proposals[items]
    items, walkers = items[a.accepted[walkers]], walkers[a.accepted[walkers]]
    a.positions[walkers], a.logdensities[walkers] = a.proposals[items], a.values[items]


def tally(items, a):
    a.counts[items] += a.accepted[items]


def without_scratch(name, arguments):
    if name == "sum_chunk":
        return arguments | {"moments": arguments["moments"][:, : arguments["moments"].shape[2] + 1]}
    return arguments | {"noise": arguments["noise"][:, 0]} if name == "propose" else arguments


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("nwalkers", [14, 10_003])
def test_each_launch_matches_numpy(monkeypatch, nwalkers, dtype):
    prepare, checked = cpu.CPUBackend.prepare, set()

    def check(device, kernel, size, arguments):
        names = list(inspect.signature(kernel).parameters)[1:]
        for count in {1, size}:
            found, expected = (
                {n: a.copy() if np.ndim(a) else a for n, a in zip(names, arguments, strict=True)}
                for _ in range(2)
            )
            prepare(device, kernel, count, *found.values())()
            with np.errstate(all="ignore"):
                globals()[kernel.__name__](np.arange(count), SimpleNamespace(**expected))
            found, expected = (without_scratch(kernel.__name__, a) for a in (found, expected))
            for name in names:
                kind, label = np.asarray(found[name]).dtype, f"{name} of {kernel.__name__}"
                if kind.kind == "f":
                    limit = 1e-6 if kind == np.float32 else 1e-9
                    np.testing.assert_allclose(
                        found[name], expected[name], limit, limit, True, label
                    )
                else:
                    np.testing.assert_array_equal(found[name], expected[name], label)
        checked.add(kernel.__name__)
        prepare(device, kernel, size, *arguments)()

    def prepare_checked(device, kernel, size, *arguments):
        return partial(check, device, kernel, size, arguments)

    monkeypatch.setattr(cpu.CPUBackend, "prepare", prepare_checked)
    density = ensemble.BatchedLogDensity.from_vectorized(lambda x: -0.5 * (x * x).sum(axis=1))
    initial = np.random.default_rng(0).normal(size=(nwalkers, 3)).astype(dtype)
    for move in MOVES.values():
        ensemble.step(start(density, initial, move), 3 if nwalkers < 100 else 1)
    assert len(checked) >= 12 + (nwalkers > 100)
