"""Every public function and class has an example in its docstring, and the examples run."""

import doctest
import inspect
import tempfile
from importlib import import_module

import pytest

pytestmark = pytest.mark.slow

# A module's public names are its `__all__`, or else those that it defines without an underscore.
PUBLIC_MODULES = [
    "ensemble",
    "sequince",
    "sequince.export",
    "sequince.jax",
    "sequince.kernels",
    "sequince.kernels.random",
    "sequince.plots",
    "sequince.random",
    "sequince.steps",
    "sequince.testing",
    "sequince.weights",
    "sequince_ns",
    "smcx",
    "smcx.series",
    "sequince_gpu",
]
RUN_WITH_THEIR_FRAMEWORKS = ("from_numpyro", "from_pymc")


def public_objects(module):
    defined = [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]
    for name in getattr(module, "__all__", defined):
        value = getattr(module, name)
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        is_alias = type(value).__module__ in ("typing", "types", "collections.abc")
        if callable(value) and not is_error and (inspect.isclass(value) or not is_alias):
            yield name, value


def examples_in(name, value):
    """One test for the object's own docstring, then one for each member that it defines."""
    members = vars(value).values() if inspect.isclass(value) else ()
    texts = [value.__doc__, *(getattr(member, "__doc__", None) for member in members)]
    parser = doctest.DocTestParser()
    return [
        parser.get_doctest(text if isinstance(text, str) else "", {}, name, name, 0)
        for text in texts
    ]


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_every_public_name_has_an_example(module):
    objects = dict(public_objects(import_module(module)))
    assert objects
    assert [
        name for name, value in objects.items() if not examples_in(name, value)[0].examples
    ] == []


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_the_examples_give_what_they_show(module, tmp_path, monkeypatch):
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    reports = []
    for name, value in public_objects(import_module(module)):
        if name in RUN_WITH_THEIR_FRAMEWORKS:
            continue
        for test in examples_in(f"{module}.{name}", value):
            monkeypatch.chdir(tempfile.mkdtemp(dir=tmp_path))
            runner.run(test, out=reports.append)
        plt.close("all")
    assert runner.tries
    assert not reports, "".join(reports)
