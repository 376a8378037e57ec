"""From what a user writes for an entry to its `Distribution`."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from sequince.arrays import backend
from sequince.arrays.arguments import require_count
from sequince.arrays.conversion import as_host_array
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from sequince.model.distributions import joint, marginals
from sequince.model.distributions.base import Distribution, Fixed
from sequince.model.distributions.stand_ins import FamilyStandIn, Unfrozen
from sequince.model.pointwise import Each, aligned, gathered

FORMS = (
    "a SciPy distribution with valid parameters, such as scipy.stats.uniform(loc=0, scale=10); a "
    "multivariate_normal, multivariate_t or dirichlet; sequince.ordered(distribution, n); or a "
    "number"
)


@dataclass(frozen=True)
class _Ordering:
    distribution: Any
    count: int


def ordered(distribution: Any, n: int) -> Any:
    """An entry of a `Prior`: n independent draws of a distribution, sorted from low to high.

    It gives the components of a mixture one order, so that each mode appears once and not n! times.
    If the likelihood ignores their order, the evidence is that of the unsorted draws.

    Args:
        distribution: A SciPy distribution of one number.
        n: The length of the entry, whose shape is (n,).

    Examples:
        >>> from scipy import stats
        >>> import sequince
        >>> prior = sequince.Prior({"means": sequince.ordered(stats.uniform(0, 4), 3)})
        >>> prior.sample(10_000, rng=0).mean(axis=0).round(1)
        array([1., 2., 3.])
    """
    return _Ordering(distribution, require_count("n", n))


def parts_of(written: Any) -> Unfrozen:
    """What makes the distribution, and from which arguments. Alike entries have the same maker."""
    if type(written) is Unfrozen:
        return written
    is_value = isinstance(written, Real | Each | np.bool_) or backend.is_array(written)
    if is_value or hasattr(written, "to_numpy"):
        return Unfrozen(Fixed, (written,), {})
    if isinstance(written, _Ordering):
        inner = parts_of(written.distribution)
        return Unfrozen(_Ordering(inner.family, written.count), inner.args, inner.kwds)
    if (known := _frozen_joints().get(type(written))) is not None:
        return Unfrozen(known[0], tuple(getattr(written, name) for name in known[1]), {})
    from scipy import stats

    if type(written) is stats.Uniform:
        return Unfrozen(stats.Uniform, (), {"a": written.a, "b": written.b})
    if isinstance(written, stats.Normal):
        return Unfrozen(stats.norm, (written.mean(), written.standard_deviation()), {})
    if isinstance(
        family := getattr(written, "dist", None), stats.rv_continuous | stats.rv_discrete
    ):
        # Each frozen distribution has its own copy of its family.
        stock = getattr(stats, str(family.name), family)
        is_stock = type(stock) is type(family) and (stock.a, stock.b) == (family.a, family.b)
        return Unfrozen(stock if is_stock else family, written.args, written.kwds)
    return Unfrozen(written.family if type(written) is FamilyStandIn else written, (), {})


@functools.cache
def _frozen_joints() -> dict[type, tuple[Any, tuple[str, ...]]]:
    from scipy import stats

    attributes = {
        stats.multivariate_normal: ("mean", "cov"),
        stats.multivariate_t: ("loc", "shape", "df"),
        stats.dirichlet: ("alpha",),
    }
    return {type(family([1, 1])): (family, names) for family, names in attributes.items()}


def build(parts: Unfrozen) -> Distribution:
    """Any of the arguments may be an `Each`. What is no distribution is a TypeError."""
    family, args, kwds = parts.family, parts.args, parts.kwds
    if isinstance(family, _Ordering):
        parent = build(Unfrozen(family.distribution, args, kwds))
        if parent.shape or not parent.ndim:
            raise TypeError("ordered takes a distribution of one number")
        return joint.Ordered(parent, family.count)
    if hasattr(family, "numargs"):
        return _classic(family, *args, **kwds)
    if isinstance(family, type) or type(family) in _builders():
        builder = _builders().get(family if isinstance(family, type) else type(family))
        if builder is not None:
            return builder(*args, **kwds)
    elif hasattr(family, "ppf") or hasattr(family, "icdf"):
        return marginals.Frozen(family)
    raise TypeError("it is none of these")


@functools.cache
def _builders() -> dict[type, Callable[..., Distribution]]:
    from scipy import stats

    def normal(mean: Any = None, cov: Any = 1, allow_singular: Any = False) -> Distribution:
        return joint.MultivariateNormal(*_mean_and_covariance(mean, cov))

    def student(loc: Any = None, shape: Any = 1, df: Any = 1, allow_singular: Any = False) -> Any:
        return joint.MultivariateT(*_mean_and_covariance(loc, shape), _flat(_numbers(df), ()))

    def dirichlet(alpha: Any) -> Distribution:
        if (alpha := _numbers(alpha)).ndim != 1:
            raise TypeError("alpha must be a vector")
        return joint.Dirichlet(_flat(alpha, alpha.shape))

    def fixed(value: Any) -> Distribution:
        value = _numbers(value)
        return Fixed(_flat(value, value.shape), value.shape)

    return {
        type(stats.multivariate_normal): normal,
        type(stats.multivariate_t): student,
        type(stats.dirichlet): dirichlet,
        stats.Normal: lambda *, mu=0, sigma=1: _classic(stats.norm, mu, sigma),
        stats.Uniform: lambda *, a, b: _classic(stats.uniform, a, _numbers(b) - _numbers(a)),
        Fixed: fixed,
    }


@functools.lru_cache(maxsize=256)
def _signature(family: Any) -> tuple[Any, type[marginals.Family], list[str]]:
    from scipy import stats

    names = [*(family.shapes or "").replace(",", " ").split(), "loc", "scale"]
    kinds = {type(stats.norm): marginals.Normal, type(stats.uniform): marginals.Uniform}
    # SciPy repeats this density along the whole line, where it would have infinite mass.
    family = stats.vonmises_line if type(family) is type(stats.vonmises) else family
    is_plain = family is stats.norm or family is stats.uniform
    names = names[:-1] if hasattr(family, "pmf") else names
    return family, kinds[type(family)] if is_plain else marginals.Family, names


def _classic(family: Any, /, *args: Any, **kwds: Any) -> Distribution:
    family, kind, names = _signature(family)
    given = dict(zip(names, args, strict=False), **kwds)
    values = {"loc": 0.0, "scale": 1.0} | given
    if len(given) < len(args) + len(kwds) or not set(given) <= set(names) <= set(values):
        raise TypeError(f"{family.name} takes {', '.join(names)}")
    parameters = [_numbers(values[name]) for name in dict.fromkeys([*names, "scale"])]
    shapes = {each.shape for each in parameters} - {()}
    shape = np.broadcast_shapes(*shapes) if shapes else ()
    return kind(family, [_flat(each, shape) for each in parameters], shape)


def _numbers(value: Any) -> Any:
    if isinstance(value, Each):
        return value if value.rows.dtype == float else Each(value.rows.astype(float))
    if type(value) in (float, int):
        return np.array(value, float)
    value = gathered(value) if isinstance(value, list | tuple) else value
    return _numbers(value) if isinstance(value, Each) else as_host_array(value, "A parameter")


def _flat(value: Any, shape: tuple[int, ...]) -> HostArray:
    """As `Family` takes a parameter."""
    rows, leading = (value.rows, (len(value.rows),)) if type(value) is Each else (value, ())
    if value.shape not in ((), shape):
        rows = np.broadcast_to(aligned(value, rank=len(shape))[0], leading + shape)
    return rows.reshape(*leading, -1)


def _mean_and_covariance(mean: Any, covariance: Any) -> tuple[HostArray, HostArray]:
    """SciPy reads a number or a vector as the diagonal of the covariance."""
    covariance = _numbers(covariance)
    mean = _numbers(np.zeros(covariance.shape[:1] or 1) if mean is None else mean)
    size = math.prod(mean.shape)
    if mean.ndim > 1 or covariance.shape not in ((), (size,), (size, size)):
        raise TypeError(f"the mean has shape {mean.shape}, and the covariance {covariance.shape}")
    covariance = covariance if covariance.ndim == 2 else covariance * np.eye(size)
    return _flat(mean, mean.shape), aligned(covariance)[0]


@np.errstate(all="ignore")
def read(label: Any, written: Any) -> Distribution:
    """An entry that depends on no other."""
    try:
        found = build(parts_of(written))
        middle = found.from_normal(np.zeros((1, found.ndim)))
    except (AttributeError, TypeError, ValueError) as error:
        raise ArgumentError(_refusal(label, written, str(error))) from error
    inner = found.parent if isinstance(found, joint.Ordered) else found
    if isinstance(inner, marginals.Family):
        if np.isinf(inner.parameters[-2]).any() or np.isinf(inner.parameters[-1]).any():
            raise ArgumentError(
                f"prior[{label!r}] is improper, so the evidence would be undefined."
            )
        middle = middle if (inner.parameters[-1] > 0).all() else middle * np.nan
    if not (middle.size and (np.abs(middle) < 1e308).all()):
        raise ArgumentError(_refusal(label, written, "its values are not valid"))
    return found


def _refusal(label: Any, written: Any, cause: str) -> str:
    if isinstance(written, list | tuple):
        cause = "for a range, write scipy.stats.uniform(low, high - low)"
    return (
        f"prior[{label!r}] must be {FORMS}; or a function of earlier entries that returns one of "
        f"those. Got {written!r:.200}: {cause}."
    )


def merged(members: Sequence[marginals.Family]) -> Distribution:
    """Entries of one family as a single block, which one call handles."""
    widths = [member.size for member in members]
    parameters = [
        np.concatenate([np.broadcast_to(*pair) for pair in zip(values, widths, strict=True)])
        for values in zip(*(member.parameters for member in members), strict=True)
    ]
    parameters[:-2] = [each[:1] if (each == each[0]).all() else each for each in parameters[:-2]]
    return type(members[0])(members[0].family, parameters, (sum(widths),))
