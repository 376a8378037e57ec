"""The sampler, run by the real Cobaya."""

import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy import integrate, special, stats

from sequince.errors import ArgumentError, CheckpointError, DensityError

pytestmark = pytest.mark.cobaya

LOG_NORM = math.log(0.1 * math.sqrt(2 * math.pi))
# With a ~ U(-2, 2) and b ~ N(0, 1), for measurements 0.5 ± 0.1 of a and -0.3 ± 0.1 of b.
EXACT = math.log(1 / 4) + stats.norm.logpdf(-0.3, 0, math.hypot(1, 0.1))


@pytest.fixture(autouse=True)
def cobaya(tmp_path, monkeypatch):
    import cobaya
    import getdist

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Cobaya sets its own.
    monkeypatch.setattr(getdist, "cache_dir", str(tmp_path / "cache"))
    cobaya.mpi.set_mpi_disabled()
    return cobaya


def measured(value, mean):
    return -0.5 * ((value - mean) / 0.1) ** 2 - LOG_NORM


@pytest.fixture
def calls():
    return []


@pytest.fixture
def model(calls):
    def first(a):
        calls.append(a)
        return measured(a, 0.5), {"twice": 2 * a}

    def model(*, output=None, **options):
        return {
            "likelihood": {
                "first": {"external": first, "output_params": ["twice"]},
                "second": {"external": lambda b, mean: measured(b, mean), "type": "survey"},
            },
            "params": {
                "a": {"prior": {"min": -2, "max": 2}, "latex": r"\alpha"},
                "b": {"prior": {"dist": "norm", "loc": 0, "scale": 1}},
                "mean": -0.3,
                "twice": None,
                "total": {"derived": "lambda twice, b: twice + b"},
            },
            "sampler": {"sequince_ns": {"max_calls": 1500} | options},
            "output": output,
        }

    return model


def assert_evidence(sampler, exact):
    assert abs(sampler.logZ - exact) < 4 * sampler.logZstd < 0.15


def test_the_chain_holds_what_the_calls_gave(cobaya, model, calls):
    _, sampler = cobaya.run(model())
    assert_evidence(sampler, EXACT)
    products = sampler.products()
    # Cobaya's cache spares a few.
    assert len(calls) <= products["num_likelihood_calls"] <= 1500
    assert products["warnings"] == []
    chain = products["sample"].data
    a, b = chain["a"], chain["b"]
    log_prior = math.log(1 / 4) + stats.norm.logpdf(b)
    for name, values in {
        "twice": 2 * a,
        "total": 2 * a + b,
        "chi2__first": -2 * measured(a, 0.5),
        "chi2__survey": -2 * measured(b, -0.3),
        "minuslogprior": -log_prior,
        "minuslogpost": -log_prior - measured(a, 0.5) - measured(b, -0.3),
    }.items():
        np.testing.assert_allclose(chain[name], values, atol=1e-10, err_msg=name)
    error = 0.1 / math.sqrt(sampler.result.effective_sample_size)
    np.testing.assert_allclose(products["sample"].mean(), [0.5, -0.3 / 1.01], atol=4 * error)


@pytest.mark.parametrize("output", ["chains/run", "chains/", "my chains/run (1).v2"])
def test_getdist_and_cobaya_read_the_files(cobaya, model, output):
    import getdist

    _, sampler = cobaya.run(model(output=output))
    own = sampler.products(to_getdist=True)["sample"]
    assert own.properties.params["log_evidence"] == sampler.logZ
    evidence = cobaya.yaml.yaml_load_file(sampler.output.add_suffix("logZ", "."))
    assert (evidence["logZ"], evidence["logZstd"]) == (sampler.logZ, sampler.logZstd)
    loaded = getdist.loadMCSamples(f"./{output}")
    assert (loaded.sampler, loaded.getLower("a")) == ("nested", -2)
    assert loaded.paramNames.parWithName("a").label == r"\alpha"
    for samples in loaded, cobaya.load_samples(output, to_getdist=True):
        assert samples.paramNames.parWithName("total").isDerived
        np.testing.assert_allclose(samples.mean(["a", "total"]), own.mean(["a", "total"]))


def test_post_reweights_the_chain_even_after_a_needless_skip(cobaya, model):
    info = model(output="run")
    cobaya.run(info)
    added = {"likelihood": {"third": lambda a: measured(a, 0.6)}}
    _, post = cobaya.post(info | {"post": {"suffix": "more", "skip": 0.3, "add": added}})
    chain = post.samples(combined=True)
    weights = chain["weight"] / chain["weight"].sum()
    assert abs(chain.mean()[0] - 0.55) < 4 * 0.1 * math.sqrt(weights @ weights / 2) < 0.03


def test_external_priors_are_normalised(cobaya, model):
    info = model(max_calls=math.inf)
    info["params"] |= {
        "shifted": {"value": "lambda a: a - 1", "drop": True, "derived": False},
        "unused": {"prior": {"min": 0, "max": 5}},
    }
    info["likelihood"]["one"] = None
    info["prior"] = {
        "cut": lambda b: 0.0 if b < -0.3 else -np.inf,
        "tilt": "lambda shifted: 3 - 2 * shifted**2",
    }
    _, sampler = cobaya.run(info)

    def integral(of_a, of_b):
        tilted = integrate.quad(lambda a: math.exp(3 - 2 * (a - 1) ** 2 + of_a(a)) / 4, -2, 2)[0]
        return tilted * integrate.quad(lambda b: stats.norm.pdf(b) * math.exp(of_b(b)), -6, -0.3)[0]

    whole = integral(lambda a: measured(a, 0.5), lambda b: measured(b, -0.3))
    assert_evidence(sampler, math.log(whole / integral(lambda a: 0, lambda b: 0)))
    assert abs(sampler.products()["logZ_unnormalized"] - math.log(whole)) < 4 * sampler.logZstd
    chain = sampler.samples().data
    assert chain["b"].max() < -0.3
    np.testing.assert_allclose(chain["minuslogprior__tilt"], 2 * (chain["a"] - 1) ** 2 - 3)


def test_a_periodic_peak_that_straddles_the_ends_is_one_mode(cobaya):
    info = {
        "likelihood": {"angle": lambda phi, a: 20 * math.cos(phi) + measured(a, 0.5)},
        "params": {
            "phi": {"prior": {"min": 0, "max": 2 * math.pi}, "periodic": True},
            "a": {"prior": {"min": -2, "max": 2}},
        },
        "sampler": {"sequince_ns": {"max_calls": 5000}},
    }
    _, sampler = cobaya.run(info)
    assert_evidence(sampler, math.log(special.i0(20) / 4))
    assert len(sampler.result.search.modes) == 1
    assert sampler.samples(to_getdist=True).ranges.periodic == {"phi"}


def test_ref_leads_to_a_support_that_no_draw_of_the_prior_finds(cobaya):
    def needle(a, b):
        if math.hypot(a - 300, b - 700) > 0.8:
            raise ValueError("Cobaya takes this for zero likelihood.")
        return measured(a, 300) + measured(b, 700)

    params = {
        name: {"prior": {"min": 0, "max": 1000}, "ref": {"dist": "norm", "loc": at, "scale": 0.1}}
        for name, at in [("a", 300.1), ("b", 699.9)]
    }
    sampler = {"sequince_ns": {"max_calls": 3000}}
    _, sampler = cobaya.run({"likelihood": {"n": needle}, "params": params, "sampler": sampler})
    assert_evidence(sampler, math.log(1e-6))


def test_the_prior_alone_has_an_evidence_of_one(cobaya):
    info = {
        "likelihood": {"one": None},
        "params": {"a": {"prior": {"min": 0, "max": 2}}, "half": {"derived": "lambda a: a / 2"}},
        "prior": {"step": "lambda a: 2.0 * (a > 1)"},
        "sampler": {"sequince_ns": {"max_calls": 2000}},
    }
    _, sampler = cobaya.run(info)
    assert_evidence(sampler, 0)
    np.testing.assert_array_equal(sampler.samples()["half"], sampler.samples()["a"] / 2)


def test_a_stopped_run_resumes_to_the_same_chain(cobaya, model, calls, tmp_path):
    _, whole = cobaya.run(model())
    _, stopped = cobaya.run(model(output="run", max_seconds=1e-6))
    assert (stopped.logZ, stopped.samples(), stopped.result.complete) == (None, None, False)
    assert not (tmp_path / "run.1.txt").exists()
    _, resumed = cobaya.run(model(output="run"), resume=True)
    assert resumed.logZ == whole.logZ
    assert resumed.samples().data.equals(whole.samples().data)

    calls.clear()
    _, again = cobaya.run(model(output="run"), resume=True)
    assert again.logZ == whole.logZ
    assert len(calls) < 100
    _, longer = cobaya.run(model(output="run", max_calls=3000, precision=1e-3), resume=True)
    assert longer.logZstd < whole.logZstd
    assert len(cobaya.load_samples("run", combined=True)) == len(longer.samples())


def test_only_force_replaces_a_run(cobaya, model, tmp_path):
    _, first = cobaya.run(model(output="run"))
    neighbour = tmp_path / "run2.sequince"
    neighbour.mkdir()
    chain = (tmp_path / "run.1.txt").read_bytes()
    with pytest.raises(cobaya.LoggedError, match="Delete the previous output"):
        cobaya.run(model(output="run"))
    with pytest.raises(cobaya.LoggedError, match="not compatible"):
        cobaya.run(model(output="run", seed=1), resume=True)
    reordered = model(output="run")
    reordered["params"]["twice"] = reordered["params"].pop("twice")
    with pytest.raises(cobaya.LoggedError, match="in their order"):
        cobaya.run(reordered, resume=True)
    assert (tmp_path / "run.1.txt").read_bytes() == chain
    assert cobaya.run(model(output="run"), resume=True)[1].logZ == first.logZ
    _, second = cobaya.run(model(output="run", seed=1), force=True)
    assert second.logZ != first.logZ
    assert neighbour.exists()


def test_a_changed_likelihood_does_not_resume(cobaya, model, monkeypatch):
    cobaya.run(model(output="run"))
    monkeypatch.setitem(globals(), "LOG_NORM", 0.0)
    with pytest.raises(CheckpointError, match="has changed"):
        cobaya.run(model(output="run"), resume=True)


def test_bad_input_is_named(cobaya, model):
    with pytest.raises(cobaya.LoggedError, match="max_seconds needs an output"):
        cobaya.run(model(max_seconds=10))
    counts = "seed", "max_calls", "effective_samples", "max_refinement_calls", "num_particles"
    for name in *counts, "precision", "max_seconds":
        with pytest.raises(ArgumentError, match=f"{name} must be"):
            cobaya.run(model(output=name, **{name: -1}), test=True)
    with pytest.raises(cobaya.LoggedError, match="nothing to sample"):
        cobaya.run(model() | {"params": model()["params"] | {"a": 0, "b": 0}})
    with pytest.raises(DensityError, match=r"the priors \['odd'\]"):
        cobaya.run(model() | {"prior": {"odd": lambda a: math.nan}})
    info = model()
    info["params"]["total"] = {"derived": "lambda a, b: [a, b]"}
    with pytest.raises(cobaya.LoggedError, match=r"one number.*'total': \["):
        cobaya.run(info)
    info = model()
    info["likelihood"]["broken"] = lambda a: math.nan
    with pytest.raises(DensityError, match=r"(?i)nan"):
        cobaya.run(info)


INPUT = """
theory: {parts.Doubler: {python_path: ., stop_at_error: true}}
likelihood:
  fit:
    external: "lambda _self, b: -50 * ((_self.provider.get_param('twice') - 1) ** 2 + b**2)"
    requires: [twice]
params:
  a: {prior: {min: -2, max: 2}, ref: {dist: norm, loc: 0.5, scale: 0.1}}
  b: {prior: {min: -2, max: 2}}
  twice:
sampler: {sequince_ns: {max_calls: 1000}}
"""
THEORY = """
import os, threading, time
from pathlib import Path
from cobaya import Theory, mpi

class Doubler(Theory):
    params = {"a": None, "twice": {"derived": True}}

    def initialize(self):
        self.calls, self.unpicklable = 0, threading.Lock()

    def calculate(self, state, want_derived=True, a=None):
        self.calls += 1
        time.sleep(0.0005)
        if self.calls == 1:
            Path(f"rank{mpi.rank()}").touch()
        if self.calls == 100 and os.environ["FAILING_RANK"] == str(mpi.rank()):
            raise RuntimeError("The theory broke.")
        state["derived"] = {"twice": 2 * a}
"""


def test_three_ranks_share_the_calls_fail_together_and_match_one(tmp_path):
    (tmp_path / "x.yaml").write_text(INPUT)
    (tmp_path / "parts.py").write_text(THEORY)
    mpiexec = [shutil.which("mpiexec"), "-hosts", "127.0.0.1", "-launcher", "fork", "-n", "3"]

    def run(launcher, *flags, failing_rank=""):
        command = [*launcher, sys.executable, "-m", "cobaya", "run", "x.yaml", *flags]
        environment = os.environ | {"FAILING_RANK": failing_rank}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)

    failed = run(mpiexec, failing_rank="2")
    assert failed.returncode != 0
    assert "The theory broke." in failed.stdout + failed.stderr
    assert {path.name for path in tmp_path.glob("rank*")} == {"rank1", "rank2"}
    for finished in run(mpiexec, "--resume"), run([], "--output", "alone", "--no-mpi"):
        assert finished.returncode == 0, finished.stdout + finished.stderr
    for suffix in "1.txt", "logZ":
        assert (tmp_path / f"x.{suffix}").read_text() == (tmp_path / f"alone.{suffix}").read_text()
