"""bilby's `PriorDict` as a `Prior`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from bilby.core.prior import ConditionalPriorDict, JointPrior, MultivariateGaussianDist, PriorDict

from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from sequince.model.priors import Prior


def from_prior_dict(priors: PriorDict, names: Sequence[str], fixed: Mapping[str, Any]) -> Prior:
    """The prior of the parameters `names`, cut by any `Constraint` and normalised again.

    Args:
        fixed: The values of the others, on which conditions and constraints may depend.
    """
    is_standard = type(priors).rescale in (PriorDict.rescale, ConditionalPriorDict.rescale)
    rescale = (
        partial(_rescale, priors, names, fixed)
        if is_standard
        else partial(np.apply_along_axis, lambda u: np.hstack(priors.rescale(names, u)), 1)
    )
    cube = np.random.default_rng(0).uniform(size=(16, len(names)))
    first, second = rescale(cube), rescale(cube)
    if (is_random := ~np.isclose(first, second, 0, 0, equal_nan=True).all(axis=0)).any():
        raise ArgumentError(
            f"The prior of {names[int(is_random.argmax())]} draws random numbers in its rescale "
            "method, which must map each point of the unit cube to one value. Use one that does."
        )
    if (is_improper := ~np.isfinite(first).any(axis=0)).any():
        raise ArgumentError(
            f"The prior of {names[int(is_improper.argmax())]} has no finite values, so the "
            "evidence would be undefined. Give it finite bounds."
        )

    def is_allowed(columns: Mapping[str, HostArray]) -> HostArray:
        size = len(columns[names[0]])
        sample = dict(columns) | {name: np.full(size, value) for name, value in fixed.items()}
        return np.asarray(priors.evaluate_constraints(sample), dtype=bool)

    constraint = is_allowed if priors.constraint_keys else None
    return Prior.from_transform(
        rescale, len(names), names=names, vectorized=True, constraint=constraint
    )


def _rescale(
    priors: PriorDict, names: Sequence[str], fixed: Mapping[str, Any], cube: HostArray
) -> HostArray:
    """`priors.rescale` for a batch, which bilby's own cannot take if there are joint priors."""
    quantiles, values = dict(zip(names, cube.T, strict=True)), dict(fixed)
    # As in bilby, a condition holds only in a ConditionalPriorDict.
    conditional = getattr(priors, "conditional_keys", [])
    for name in [name for name in names if name not in conditional] + conditional:
        prior = priors[name]
        if name in values or name not in quantiles:
            continue
        if isinstance(prior, JointPrior):
            joint = np.column_stack([quantiles[each] for each in prior.dist.names])
            values |= zip(prior.dist.names, _rescale_joint(prior.dist, joint).T, strict=True)
        elif name in conditional:
            # bilby's samplers give a condition one point at a time, and users write for that.
            given = {each: values[each] for each in prior.required_variables}
            values[name] = np.vectorize(prior.rescale, [float])(quantiles[name], **given)
        else:
            values[name] = prior.rescale(quantiles[name])
    return np.column_stack([values[name] for name in names])


def _rescale_joint(distribution: Any, cube: HostArray) -> HostArray:
    if not isinstance(distribution, MultivariateGaussianDist):
        return distribution.rescale(cube).reshape(cube.shape)
    # bilby picks a mixture's mode at random. Here each has its share of the first coordinate.
    edges, points = np.append(0, distribution.cumweights), np.empty_like(cube)
    modes = np.searchsorted(edges[1:-1], cube[:, 0])
    for mode in np.unique(modes):
        part = cube[modes == mode]
        part[:, 0] = (part[:, 0] - edges[mode]) / (edges[mode + 1] - edges[mode])
        # bilby's formula is infinite within rounding of the cube's faces.
        points[modes == mode] = distribution.rescale(part.clip(2e-16, 1 - 2e-16), mode=mode)
    return points
