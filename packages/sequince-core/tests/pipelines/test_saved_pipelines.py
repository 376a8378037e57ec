"""Checkpoints name their steps in ways that last, and those of format 1 still resume."""

import dataclasses
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats as st

from sequince import (
    BoundedTransform,
    CheckpointError,
    ParticleState,
    PeriodicTransform,
    Prior,
    ResultError,
    SequentialMonteCarlo,
    SMCResult,
    make_standard_bayesian_smc,
)
from sequince.steps import SMCStep

FORMAT_1 = Path(__file__).with_name("format1")
MADE = runpy.run_path(str(FORMAT_1 / "make.py"))
LOG_EVIDENCE = st.multivariate_normal(cov=np.eye(6) + 1).logpdf(MADE["DATA"])


@dataclasses.dataclass(frozen=True)
class _Renamed(SMCStep):
    label: str = "_idle"
    saved_name = "Idle"

    def __call__(self, state, context, key):
        return state, context, key, None


def assert_right(result):
    assert abs(result.log_evidence() - LOG_EVIDENCE) < 4 * result.log_evidence_error() < 0.8
    assert result.names == ("mean",)


@pytest.mark.parametrize(
    ("name", "options"), [("tempering", {}), ("assembled", {}), ("assembled", {"idle": _Renamed})]
)
def test_format_1_resumes_even_after_a_rename(tmp_path, name, options):
    smc = MADE[name](**options)
    saved = smc.resume_from(shutil.copytree(FORMAT_1 / name, tmp_path / name))
    assert saved.num_iterations == 1
    assert_right(smc.run(runtime=saved))


def test_other_settings_under_the_same_name_are_still_refused(tmp_path):
    smc = MADE["assembled"](idle=lambda: _Renamed("idle"))
    with pytest.raises(CheckpointError, match="other steps"):
        smc.resume_from(shutil.copytree(FORMAT_1 / "assembled", tmp_path / "run"))


def test_a_finished_result_of_format_1_opens():
    assert_right(SMCResult.load(FORMAT_1 / "tempering-finished.h5"))


@pytest.mark.parametrize("name", ["tempering", "assembled"])
def test_a_suspended_result_of_format_1_is_partial(name):
    result = SMCResult.load(FORMAT_1 / f"{name}-suspended.h5")
    with pytest.raises(ResultError, match="partial=True"):
        result.draws()
    assert result.draws(5, partial=True).shape == (5, 1)


SWEEPS = "block=None, num_steps=None, max_steps=None, correlation=0.25"


@pytest.mark.parametrize(
    ("transform", "saved"),
    [
        ("auto", "ComposedTransform(transforms=[PriorTransform(prior=function)])"),
        (None, "IdentityTransform()"),
        ("affine", "AffineTransform()"),
        (PeriodicTransform({0: (-9, 9)}), "PeriodicTransform(bounds={0: [-9, 9]})"),
        (BoundedTransform(-9, 9), "BoundedTransform(lower=array "),
    ],
)
def test_the_saved_names_of_the_standard_pipeline_never_change(transform, saved):
    prior = Prior([st.norm()])
    smc, _, _ = make_standard_bayesian_smc(prior, prior, particle_transform=transform)
    names = smc.run(ParticleState(prior.sample(50, 0)), rng=0, num_steps=0).pipeline
    assert names[:2] == [
        "AdaptiveTempering(target=TemperedPosterior, ess_ratio=0.7, criterion='ess')",
        "Resample(method='systematic', ess_threshold=None, num_particles=None)",
    ]
    assert names[2].startswith(f"AdaptiveMutation(transform={saved}")
    assert names[2].endswith(f", {SWEEPS})")


def test_a_saved_name_is_not_inherited():
    child = dataclasses.make_dataclass("_Child", [], bases=(_Renamed,), frozen=True)
    result = SequentialMonteCarlo([child()]).run(ParticleState([0]), rng=0, num_steps=0)
    assert result.pipeline[0] == "Child(label='_idle')"
