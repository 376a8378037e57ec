"""A pytest plugin, loaded by pyproject.toml, that cuts what the tests spend outside their checks.

Its settings are environment variables, so that workers and the tests' own programs inherit them.
"""

import gc
import os
import sys
from pathlib import Path

BYTECODE = Path(__file__).parents[2] / ".pytest_cache/bytecode"

# Container images often forbid bytecode files, and then each process takes seconds to import JAX
# and SciPy from source. These files go into one folder, so the rest of the disk stays clean.
if sys.dont_write_bytecode:
    sys.dont_write_bytecode = False
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix = str(BYTECODE)


def pytest_configure(config):
    # Each worker has a core, so threads inside it would only contend.
    for name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS":
        os.environ.setdefault(name, "1")
    # Each worker starts on its own half of the tests, so that two do not compile the same kernels.
    if config.getoption("dist", None) == "load":
        config.option.dist = "worksteal"


def pytest_collection_finish():
    # What has been imported stays, and the garbage collector need not walk it again and again.
    gc.freeze()
