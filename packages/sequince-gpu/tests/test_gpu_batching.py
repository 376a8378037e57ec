"""A compiled density stays equal to its plain function, or says that it is not."""

import ast
import linecache
import math
import pickle
import runpy
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import special

from sequince import ParticleState, make_standard_bayesian_smc
from sequince.model.runs import running
from sequince_gpu import TranslationError, batched
from sequince_gpu.compiler.statements import translate_density

POINTS = np.random.default_rng(1).normal(size=(50, 3))
ALONG_TIME, ALONG_SPACE = xr.DataArray([1.0, 2, 4], dims="t"), xr.DataArray([3.0, 5, 6], dims="s")
WITH_A_GAP = xr.DataArray([1.0, np.nan, 4], dims="t")
MATRIX = np.arange(9.0).reshape(3, 3).view(np.matrix)
NULLABLE = pd.Series([1.0, None, 3], dtype="Float64")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sum((x[0] * ALONG_TIME - ALONG_SPACE) ** 2),
        lambda x: np.sum((WITH_A_GAP - x[0]) ** 2),
        lambda x: np.sum((x[0] * MATRIX) * MATRIX),
        lambda x: np.mean(x[0] - 9 < NULLABLE),
    ],
    ids=["xarray's dimensions", "xarray's gaps", "matrix", "nullable"],
)
def test_data_with_other_rules_is_an_error_through_every_door(function):
    density, values = batched(function), np.empty(len(POINTS))
    for attempt in (
        partial(density, POINTS),
        partial(density.scalar, POINTS[0]),
        partial(density.batch_where, values, POINTS, POINTS[:, 0] > 0),
    ):
        with pytest.raises(TranslationError, match="where the plain function"):
            attempt()


def differs_if_positive(x):
    return np.sum((x[0] * MATRIX) * MATRIX) if x[0] > 0 else -np.inf


def test_points_of_zero_density_do_not_end_the_comparison_and_each_run_starts_another():
    density = batched(differs_if_positive)
    for _ in range(10):
        assert density.scalar([-1.0]) == -np.inf
    with pytest.raises(TranslationError, match=r"at \[1.0\]"):
        density.scalar([1.0])
    density = batched(differs_if_positive)
    density(-np.ones((100, 1)))
    smc, _, metadata = make_standard_bayesian_smc(lambda x: -x[:, 0], lambda x: density(x))
    with pytest.raises(TranslationError, match="where the plain function"):
        smc.run(ParticleState(np.abs(POINTS[:, :1])), rng=0, metadata=metadata)


def test_rounding_and_the_errors_of_math_are_no_difference():
    counts = np.random.default_rng(0).poisson(1e13, 100)
    constants = special.gammaln(counts + 1)

    def cancelling(x):
        rate = 1e13 + 1e6 * x[0]
        return (
            np.sum(counts * np.log(rate))
            - 100 * rate
            - np.sum(constants)
            + 1 / (1 + math.exp(x[1]))
        )

    assert np.isfinite(batched(cancelling)(POINTS * [1, 1e4, 1])).all()


def test_buffers_that_are_used_again_are_read_again():
    density, values = batched(lambda x: x[0]), np.empty(2)
    for points in np.zeros((2, 2)), pd.DataFrame({"a": [0.0, 0.0], "b": [0, 0]}):
        for value in 1, 2:
            getattr(points, "iloc", points)[:, 0] = value
            density.batch(values, points)
            assert values.tolist() == [value, value]


class Model:
    def __init__(self):
        self.width, self.table = 1.0, {"y": [1.0, 2.0]}

    def __call__(self, x, weights):
        return self.width * x[0] + sum(self.table["y"]) + weights @ x


def test_every_change_of_an_input_is_seen():
    def function(x, default=np.zeros(1)):  # noqa: B008
        if not x[0] < settings.bound:
            return -np.inf
        return helper(x) + model(x) + data[1] * scale + frame["a"].sum() + default[0]

    data, scale, frame = np.ones(2), 1.0, pd.DataFrame({"a": [1.0, 2], "name": ["u", None]})
    settings, inner, weights = SimpleNamespace(bound=2.0), Model(), np.ones(3)
    helper, model = (lambda x: x[1]), partial(inner, weights=weights)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
    for change in (
        "data[1] = 2",
        "cells['data'].cell_contents = np.ones(3)",
        "cells['scale'].cell_contents = 2.0",
        "cells['helper'].cell_contents = np.sum",
        "settings.bound = 10.0",
        "inner.width = 3.0",
        "inner.table['y'].append(1.0)",
        "inner.table['y'] = [5.0]",
        "weights *= 2",
        "frame.loc[0, 'a'] = 7.0",
        "function.__defaults__[0][0] = 1",
    ):
        inputs = translate_density(function, 3).inputs
        assert not inputs.have_changed()
        exec(change, globals(), locals())
        assert inputs.have_changed(), change


def test_changed_data_is_read_again_between_calls_and_between_runs():
    def function(x):
        return scale * (x @ data)

    data, scale = np.ones(3), 1.0
    density = batched(function)
    assert density.scalar([1, 2, 3]) == 6
    data[:] = 2
    assert density([[1, 2, 3]]) == density.scalar([1, 2, 3]) == 12
    kernels = set()
    for scale in 0.75, 3.0, -1e-20:
        assert running(continues=True)(density)([[1, 2, 3]]) == 12 * scale
        kernels.add(translate_density(function, 3).kernel())
    assert len(kernels) == 1  # So a changed float costs no compile.


@pytest.mark.parametrize(
    "edit", ["x[0] * 2 if x[0] < 10 else 0", "x[0] + 2 if x[0] < 5 else 0", "("]
)
def test_an_edited_file_never_changes_a_function_that_was_defined_before(tmp_path, edit):
    path = tmp_path / "model.py"
    # Each case needs a function of its own, since a definition is kept once it is found.
    text = "\n" * len(edit) + f"def density(x, {'a' if '+' in edit else 'b'}=0):\n    return "
    path.write_text(f"{text}x[0] * 2 if x[0] < 5 else 0\n")
    function = runpy.run_path(str(path))["density"]
    original = path.read_text()
    path.write_text(f"{text}{edit}\n")
    with pytest.raises(TranslationError, match="has changed since density was defined"):
        translate_density(function, 1)
    path.write_text(original)
    source = translate_density(function, 1).source
    path.write_text(f"{text}{edit}\n")
    assert translate_density(function, 1).source == source


def test_a_notebook_cell_is_understood_though_it_is_compiled_in_pieces(monkeypatch):
    cell = "import numpy as np\ndef density(x):\n    a, b = x\n"
    cell += "    return np.sum([np.hypot(a, b) * v for v in x])\n"
    monkeypatch.setitem(linecache.cache, "cell.py", (0, None, cell.splitlines(True), "cell.py"))
    scope = {"__name__": "__main__"}
    for statement in ast.parse(cell).body:
        exec(compile(ast.Module([statement], []), "cell.py", "exec"), scope)
    assert "np.hypot" in translate_density(scope["density"], 2).source


def test_a_decorated_function_of_a_module_is_pickled_by_name(tmp_path, monkeypatch):
    text = "import sequince_gpu\n@sequince_gpu.batched\ndef density(x):\n    return x[0]\n"
    (tmp_path / "decorated_model.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    density = __import__("decorated_model").density
    assert pickle.loads(pickle.dumps(density)) == density


SCRIPT = """
import multiprocessing, numpy as np, sequince, sequince_gpu
from concurrent.futures import ProcessPoolExecutor

SHIFT = 0.0
def test_buffers_that_are_used_again_are_read_again():
    density, values = batched(lambda x: x[0]), np.empty(2)
    for points in np.zeros((2, 2)), pd.DataFrame({"a": [0.0, 0.0], "b": [0, 0]}):
        for value in 1, 2:
            getattr(points, "iloc", points)[:, 0] = value
            density.batch(values, points)
            assert values.tolist() == [value, value]


class Model:
    def square(self, x):
        return np.sum((x - SHIFT) ** 2)
model = Model()

@sequince_gpu.batched
def density(x):
    return -model.square(x)

def set_up():
    global SHIFT
    SHIFT = 1.0

if __name__ == "__main__":
    for initializer in None, set_up:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer) as pool:
            evaluate = sequince.BatchEvaluator(density, vectorized=True, pool=pool)
            print(evaluate(np.full((1, 2), 3.0)))
"""


@pytest.mark.slow
def test_a_density_from_a_script_works_on_a_pool(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    finished = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert finished.stdout.split() == ["[-18.]", "[-8.]"], finished.stderr
