"""Optional packages, imported on use."""

from importlib import import_module
from typing import Any

from sequince.errors import MissingDependencyError

# Names that the core offers on behalf of other members: name -> module.
MEMBER_EXPORTS = dict.fromkeys(
    (
        "FixedThresholdSchedule",
        "LikelihoodConstrainedPrior",
        "NestedSamplingLevel",
        "NestedSamplingSMCResult",
        "QuantileThresholdSchedule",
        "ShellSelection",
        "SurvivorWeighting",
        "WorstParticleSchedule",
        "make_nested_sampling_smc",
    ),
    "sequince_ns",
)


def import_optional(module: str, *requirements: str) -> Any:
    """Import `module`, or say how to install it.

    Each requirement is a folder under `packages/`, with any extras. The command uses paths because
    our names on PyPI belong to other projects.
    """
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        paths = " ".join(f'"./packages/{requirement}"' for requirement in requirements)
        raise MissingDependencyError(
            f"This needs {error.name}, which is not installed. "
            f"In a clone of the Sequince repository, run: pip install {paths}"
        ) from error


def import_extra(module: str, extra: str) -> Any:
    """Import a module that one of the core's extras provides."""
    return import_optional(module, f"sequince-core[{extra}]")


def member_export(name: str, asked_of: str = "sequince") -> Any:
    """Fetch one of `MEMBER_EXPORTS`. This serves as a module's `__getattr__`."""
    if name not in MEMBER_EXPORTS:
        raise AttributeError(f"module {asked_of!r} has no attribute {name!r}")
    module = MEMBER_EXPORTS[name]
    return getattr(import_optional(module, "sequince-core", module.replace("_", "-")), name)
