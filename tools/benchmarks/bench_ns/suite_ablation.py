"""What each constant of `sample` is worth, on problems where it acts."""

import time
import warnings
from unittest import mock

import numpy as np
from bench_ns import generated
from harness import print_table
from scipy.stats import gmean

import sequince_ns
from sequince_ns import tuning

FAMILIES = {
    "tones": lambda rng: generated.tone(rng, cells=15_000, strength=rng.uniform(8, 10)),
    "narrow modes": generated.narrow_mode,
    "outlying modes": generated.outlying_modes,
    "ridges": lambda rng: generated.ridge(rng, product=0.03, error=0.03),
}
CHANGES = {
    "tones": {
        "FIRST_POPULATION": 1.0,
        "GROWTH": 1.5,
        "SWEEPS": 2,
        "MOVE_SHARES": (0, 0, 0.5, 0.5, 0),
        "TOLERANCE": 0.01,
        "AGREEING_SEARCHES": 1,
        "MOST_SEARCHES": 2,
        "RUGGED_LEADS": 2,
        "HARMONIC_LEADS": 0,
        "NEGLIGIBLE": 1.0,
        "ROUGH_CALLS": 200_000,
    },
    "narrow modes": {"SWEEP_DIMENSIONS": 0, "BUMP": np.inf, "SMOOTH_LEADS": 16, "NEW_MASS": 1.0},
    "outlying modes": {"DEAD_END": np.inf},
    "ridges": {"NEGLECT": 3.0, "OUTSKIRTS_SHARE": 1e-6, "FIRST_ROUND": 15_000},
}


def measure(problems):
    """The runs over four error bars off, the z of the rest, and the typical calls and seconds."""
    rows = []
    for seed, problem in enumerate(problems):
        started = time.process_time()
        with warnings.catch_warnings(action="ignore"):
            result = sequince_ns.sample(problem.batch, problem.prior, seed=seed, vectorized=True)
        score = (result.log_evidence - problem.log_evidence) / result.log_evidence_error
        rows.append((score, result.num_likelihood_calls, time.process_time() - started))
    scores, calls, seconds = np.transpose(rows)
    is_right = np.abs(scores) < 4
    z = np.sqrt(np.mean(scores[is_right] ** 2)) if is_right.any() else np.nan
    return [int((~is_right).sum()), z, f"{gmean(calls):,.0f}", gmean(seconds)]


def main(quick):
    count = 2 if quick else 6
    for family, make in FAMILIES.items():
        problems = [make(np.random.default_rng(seed)) for seed in range(count)]
        rows = [["None", *measure(problems)]]
        for name, value in CHANGES[family].items():
            label = f"{name} from {getattr(tuning, name)} to {value}"
            with mock.patch.object(tuning, name, value):
                rows.append([label, *measure(problems)])
        print_table(family, ["Change", f"Wrong, of {count}", "z", "Calls", "CPU s"], rows)
