"""Reading the results and the rounds that were saved in format version 1."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sequince import read_checkpoint
from sequince.smc import SMCResult
from sequince.storage.files import PathLike
from sequince.storage.folders import HEAD, JOURNAL
from sequince_ns.integration.rounds import Round, Rounds
from sequince_ns.likelihood import Sample
from sequince_ns.nested.shells import LARGEST_GAP, Shells
from sequince_ns.results.findings import (
    FINDINGS,
    IN_NORMAL_COORDINATES,
    PARTIAL,
    Findings,
    WeightedSamples,
)


def rounds_of(refinement: SMCResult) -> Rounds:
    """The rounds were the iterations of a pipeline, whose weights included their credits."""
    rounds = []
    summaries = refinement.context.metadata["refinement"]["rounds"]
    for summary, record in zip(summaries, refinement.records("draws"), strict=True):
        size, credit = summary["size"], summary["credit"]
        draws = Sample(record["draws"], record["log_likelihood"])
        log_weights = record["log_weights"] - math.log(credit / size)
        rounds.append(Round(draws, log_weights, record.get("blobs"), size, credit))
    return Rounds(tuple(rounds))


def later_stages(path: PathLike) -> tuple[int, SMCResult | None]:
    """The calls after the first search, and the refinement that counts. Each had a subfolder."""
    stages = {
        head.parent.name: read_checkpoint(head.parent)
        for head in Path(path).glob(f"*/{HEAD}")
        if head.parent.name != JOURNAL
    }
    calls = sum(run.num_likelihood_calls for run in stages.values())
    # A second refinement followed one that was doubted. Otherwise the longest is the most precise.
    refinements = [
        (name.startswith("second-"), run.num_likelihood_calls, name)
        for name, run in stages.items()
        if "refinement" in name and run.num_iterations
    ]
    return calls, stages[max(refinements)[2]] if refinements else None


def with_findings(first: SMCResult, path: PathLike) -> SMCResult:
    """A folder's first search, with the figures of its refinement. It holds no parameters."""
    (calls, refinement), shells = later_stages(path), Shells(first)
    if refinement is None:
        return first
    figures = shells.log_evidence, shells.error, 0, first.names
    findings = Findings(*figures, None, first.warnings).to_tree()
    findings |= _refined(findings, shells, refinement)
    findings["num_likelihood_calls"] = first.num_likelihood_calls + calls
    if not refinement.complete:
        findings |= {"is_partial": True, "warnings": (PARTIAL,)}
    return replace(first, context=first.context.with_metadata(**{FINDINGS: findings}))


def migrate_result(tree: dict[str, Any]) -> dict[str, Any]:
    """A saved result in today's form, with the figures that it gave when it was saved."""
    run = SMCResult.from_tree(tree["run"])
    shell_posterior, posterior = tree["posteriors"] or (None, None)
    if posterior is not None and IN_NORMAL_COORDINATES in run.context.metadata:
        shells, calls = Shells(run), tree["other_calls"] + run.num_likelihood_calls
        findings = Findings(
            shells.log_evidence,
            shells.error,
            calls,
            tree["names"],
            WeightedSamples(*posterior),
            run.warnings,
        ).to_tree()
        if tree["refinement"]:
            findings |= _refined(findings, shells, SMCResult.from_tree(tree["refinement"]))
        tree["run"]["context"]["metadata"][FINDINGS] = findings
    samples = None if shell_posterior is None else shell_posterior[0]
    return {"run": tree["run"], "names": tree["names"], "shell_samples": samples}


def _refined(findings: dict[str, Any], shells: Shells, refinement: SMCResult) -> dict[str, Any]:
    """Rounds that had a heavy tail, or that were far from the shells, gave way to the shells."""
    rounds = rounds_of(refinement)
    scouted = np.array(refinement.context.metadata["scouted_log_masses"], float)
    most = np.logaddexp.reduce([*scouted + 1, shells.log_evidence])
    gap = max(shells.log_evidence - rounds.log_evidence, rounds.log_evidence - most)
    changes = {
        "num_likelihood_calls": findings["num_likelihood_calls"] + refinement.num_likelihood_calls,
        "tail_index": rounds.tail_index,
        "shells_suffice": not (scouted > rounds.log_evidence + math.log(1e-3)).any(),
    }
    if gap <= LARGEST_GAP * math.hypot(rounds.error, shells.error) and not rounds.has_heavy_tail:
        return changes | {"log_evidence": rounds.log_evidence, "log_evidence_error": rounds.error}
    doubt = (
        f"Importance sampling gave log Z = {rounds.log_evidence:.3f} ± {rounds.error:.3f}, which "
        "was not trusted. The result is the shells', with an error bar that spans both."
    )
    error = max(shells.error, abs(rounds.log_evidence - shells.log_evidence))
    warnings = (*findings["warnings"], doubt)
    return changes | {"log_evidence_error": error, "doubt": doubt, "warnings": warnings}
