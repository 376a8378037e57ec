"""A likelihood of named entries, or of data too, as the function of flat points that is sampled."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sequince.arrays.arguments import require_callable
from sequince.arrays.conversion import as_host_array
from sequince.errors import ArgumentError, DensityError
from sequince.model.batched import BatchedLogDensity, Vectorized
from sequince.model.layout import Layout
from sequince.model.priors import Prior
from sequince.model.vectorizing import jax_density_of, vectorize_jax


@dataclass(frozen=True)
class _Bound:
    function: Callable[..., Any]
    layout: Layout | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, x: Any) -> Any:
        if (layout := self.layout) is None:
            return self.function(x, *self.args, **self.kwargs)
        entries = layout.of_point(x) if x.ndim == 1 else layout.of_batch(x)
        return self.function(entries, *self.args, **self.kwargs)


class _BoundGradient(_Bound):
    """A gradient by name is a dict too. It need not hold the fixed entries."""

    def __call__(self, x: Any) -> Any:
        returned = super().__call__(x)
        if self.layout is None or not isinstance(returned, Mapping):
            return returned
        flat = np.zeros(x.shape)
        for name, at in self.layout.columns.items():
            if name in self.layout.fixed:
                continue
            shape = x.shape[:-1] + np.shape(at)
            if name not in returned or np.shape(returned[name]) != shape:
                found = f"shape {np.shape(returned[name])}" if name in returned else "nothing"
                raise DensityError(f"gradient returned {found} for {name!r}; expected {shape}.")
            flat[..., at] = as_host_array(returned[name], f"The gradient by {name!r}")
        return flat


class Binding:
    """How the user's functions are called: a sampler's `named`, `args` and `kwargs`."""

    def __init__(self, prior: Prior, named: bool, args: Any, kwargs: Any) -> None:
        # An array would be taken apart into its rows.
        if not isinstance(args, tuple | list):
            raise ArgumentError(
                f"args must be a tuple, such as args=(data,); got {type(args).__name__}."
            )
        if not isinstance(kwargs, Mapping | None):
            raise ArgumentError(f"kwargs must be a dict; got {type(kwargs).__name__}.")
        self._settings = prior.layout if named else None, tuple(args), dict(kwargs or {})

    def likelihood(self, function: Any) -> Any:
        """`function` in the same form, for one point or for a batch, but of flat points alone."""
        require_callable("log_likelihood", function)
        if not any(self._settings):
            return function
        bound = _Bound(function, *self._settings)
        if not isinstance(function, BatchedLogDensity):
            return bound
        if (traced := jax_density_of(function)) is not None:
            return vectorize_jax(replace(bound, function=traced.function))
        if type(function) is BatchedLogDensity and isinstance(function.batch, Vectorized):
            return function.from_vectorized(replace(bound, function=function.batch.function))
        raise ArgumentError(
            f"log_likelihood is a {type(function).__name__}, which takes flat points and nothing "
            "else. Leave out named, args and kwargs; the result has the entries' names anyway."
        )

    def gradient(self, function: Any) -> Any:
        is_bound = any(self._settings) and callable(function)
        return _BoundGradient(function, *self._settings) if is_bound else function
