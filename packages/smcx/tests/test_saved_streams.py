import shutil
from pathlib import Path

import numpy as np
import pytest

import sequince
import smcx

from .format1.make_streams import SERIES, STREAMS

QUICK = "unfed", "kalman", "bootstrap"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in STREAMS]
)
def test_a_stream_of_format_1_resumes_and_saves_again(name, tmp_path):
    make, dtype, num_steps = STREAMS[name]
    folder = shutil.copytree(Path(__file__).parent / "format1" / name, tmp_path / name)
    saved, stream = sequince.load(folder), make().restore(folder)
    assert (saved.num_steps, saved.log_evidence) == (num_steps, stream.log_evidence)
    stream.save(folder)
    assert sequince.load(folder).state.keys() == saved.state.keys()
    stream = make().restore(folder)
    latest = stream.extend(np.append(SERIES[num_steps:], 0.7).astype(dtype))
    prior = 1 + (name == "custom")
    whole = np.append(SERIES, 0.7)
    exact = smcx.kalman_filter(0, prior, 1, 1, 1, 1, whole, diffuse=name == "diffuse")
    # Seven emissions, each weighed by 200 particles whose weights vary by about their mean.
    error = 0 if hasattr(latest, "filtered_means") else (7 / 200) ** 0.5
    assert stream.log_evidence == pytest.approx(exact.log_evidence, abs=1e-5 + 3 * error)
    if error:
        mean = np.ravel(
            smcx.weighted_mean(latest)["level"] if name != "custom" else smcx.weighted_mean(latest)
        )
        assert mean[-1] == pytest.approx(exact.filtered_means[-1, 0], abs=4 / 100**0.5)
