"""A pytest plugin, loaded by pyproject.toml, that cuts what the tests spend outside their checks.

Its settings are environment variables, so that workers and the tests' own programs inherit them.
"""

import gc
import os
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest

BYTECODE = Path(__file__).parents[2] / ".pytest_cache/bytecode"

# Container images often forbid bytecode files, and then each process takes seconds to import JAX
# and SciPy from source. These files go into one folder, so the rest of the disk stays clean.
if sys.dont_write_bytecode:
    sys.dont_write_bytecode = False
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix = str(BYTECODE)


def pytest_addoption(parser):
    parser.addoption("--full-xla", action="store_true", help="compile as XLA does for users")


def pytest_load_initial_conftests(early_config):
    """NumPy and JAX read these settings on import, which a conftest.py may be the first to do."""
    # Each worker has a core, so threads inside it would only contend.
    for name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS":
        os.environ.setdefault(name, "1")
    # Most tests run a compiled function once, on a few numbers. This compiles four times as fast.
    if not early_config.known_args_namespace.full_xla:
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
        flags = "--xla_cpu_parallel_codegen_split_count=1"
        # Later versions have only the slower emitters, and abort on a flag that they do not know.
        if any(found.version.startswith("0.10.") for found in distributions(name="jaxlib")):
            flags += " --xla_cpu_use_fusion_emitters=false"
        os.environ["XLA_FLAGS"] = flags


def pytest_configure(config):
    # Hypothesis looks for what refers to its generator, and cannot see objects that are frozen.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random` was passed")
    # Each worker starts on its own half of the tests, so that two do not compile the same kernels.
    if config.getoption("dist", None) == "load":
        config.option.dist = "worksteal"


def pytest_collection_finish():
    # What has been imported stays, and the garbage collector need not walk it again and again.
    gc.freeze()


@pytest.fixture(autouse=True)
def _optimization(request):
    """A test that is marked `optimized` runs its compiled code long enough to repay the cost."""
    if not request.node.get_closest_marker("optimized") or request.config.getoption("full_xla"):
        yield
        return
    import jax

    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
