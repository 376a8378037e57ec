from importlib.metadata import entry_points

import numpy as np
import pytest

from sequince import ParticleState, weights
from sequince.arrays import backend
from sequince.statistics import resamplers
from sequince_gpu import fused

nvrtc = pytest.mark.nvrtc


def test_only_measured_kernels_are_switched_on():
    (entry,) = entry_points(group="sequince.fused_kernels", name="cupy")
    assert entry.load() is fused.SWITCHED_ON
    assert tuple(fused.SWITCHED_ON) == fused.MEASURED_FASTER


@nvrtc
def test_the_core_offers_each_primitive_and_falls_back_when_it_is_declined(cupy, monkeypatch):
    offered = []
    for name in fused.KERNELS:
        decline = lambda *_, name=name: offered.append(name) or NotImplemented  # noqa: E731
        monkeypatch.setitem(fused.SWITCHED_ON, name, decline)
    state, rng = ParticleState([1.0, 2.0]), np.random.default_rng(0)
    assert weights.ess(weights.log_normalize(np.zeros(2))[0]) == 2
    for scheme in resamplers.systematic, resamplers.stratified:
        assert scheme(rng, np.array([0.0, 1.0]), 2)[0].tolist() == [1, 1]
    assert state.take(np.array([1])).particles.tolist() == [[2]]
    assert backend.where_rows(np.array([True]), np.ones(1), np.zeros(1)) == 1
    assert set(offered) == set(fused.KERNELS)
    monkeypatch.setitem(fused.SWITCHED_ON, "ess", lambda log_weights: "fused")
    assert weights.ess(np.zeros(2)) == "fused"


@nvrtc
def test_fused_kernels_decline_what_they_cannot_do(cupy):
    matrix, flags = cupy.asarray(np.ones((4, 3))), cupy.asarray(np.ones(4, bool))
    declined = [
        fused.log_normalize(np.zeros(3)),
        fused.log_normalize(matrix),
        fused.ess(matrix[:, 0]),
        fused.ess(matrix[0, :0]),
        fused.take_rows(matrix, flags),
        fused.where_rows(flags, matrix, matrix.astype(np.float32)),
        fused.where_rows(flags[:3], matrix, matrix),
    ]
    assert all(result is NotImplemented for result in declined)


@nvrtc
def test_fused_kernels_handle_more_tiles_than_threads_and_blocks(cupy, monkeypatch):
    monkeypatch.setattr(fused.weights, "MOST_SUMMING_BLOCKS", 3)
    shares = cupy.asarray(np.random.default_rng(0).random(530_001))
    found, _ = fused.KERNELS["systematic"](cupy.random.default_rng(1), shares, 999)
    expected, _ = resamplers.systematic(cupy.random.default_rng(1), shares, 999)
    assert found.tolist() == expected.tolist()
    assert float(fused.ess(shares)) == pytest.approx(weights.ess(shares.get()), rel=1e-13)


@nvrtc
@pytest.mark.parametrize("scheme", ["systematic", "stratified"])
@pytest.mark.parametrize("bad", [0.0, np.nan, np.inf, -1.0])
def test_resampling_never_picks_an_unusable_weight_or_leaves_the_array(cupy, scheme, bad):
    shares = np.full(5000, bad)
    resample = fused.KERNELS[scheme]
    assert resample(cupy.random.default_rng(1), cupy.asarray(shares), 9)[0].tolist() == [0] * 9
    shares[[7, 4500]] = 1, 2
    found, _ = resample(cupy.random.default_rng(1), cupy.asarray(shares), 9)
    assert found.tolist() == [7] * 3 + [4500] * 6
