"""A linear filter that goes on from a state: by the engine, or by the scan where that must."""

import math
from collections import deque
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from smcx.data import Array
from smcx.gaussian import engine
from smcx.gaussian.arguments import Fields, Terms
from smcx.gaussian.engine import layout as at
from smcx.stream_files import dense_form

if TYPE_CHECKING:
    from smcx.gaussian.scan.chunks import Runner

_MOST_REPEATED = 128
"""Calls that are kept, since the engine finds out only at a later emission that it lost digits."""
_EXACT_AT, _FACTORED = (at.VECTORS, at.COUNTS, 2), (at.FACTOR, 0, 0)


class Filter(engine.Filter):
    def __init__(self, model: engine.Model) -> None:
        super().__init__(model)
        self._model = {
            n: x for n, x in zip(model._fields[:-1], model, strict=False) if x is not None
        }
        self._recent: deque[tuple[Array, int, Terms]] = deque(maxlen=_MOST_REPEATED)

    def resume(
        self, state: Array, start: int, rows: Terms, resolution: float = 0.0
    ) -> tuple[Array, Fields]:
        """As `advance`, for any valid model."""
        recent = self._recent
        while recent and recent[-1][1] >= start:
            recent.pop()
        recent.append((state, start, {name: row.copy() for name, row in rows.items()}))
        after, fields = self.advance(state, start, rows, resolution)
        total = fields["marginal_loglik"]
        if math.isnan(total) or not (state[_FACTORED] or total == math.inf):
            return after, fields
        exact = [i for i, (held, time, _) in enumerate(recent) if held[_EXACT_AT] == time]
        calls = list(recent)[max(exact, default=0) :]
        carry = self._factored(*calls[0][:2])
        for _, _, given in calls:
            carry, fields = self._runner.advance(carry, given)
        if math.isnan(fields["marginal_loglik"]):
            return after, fields
        after = np.zeros_like(state)
        parts, carry = self.parts(after), carry | dense_form(carry)
        for name in parts.keys() & carry.keys():
            parts[name][tuple(map(slice, np.shape(carry[name])))] = carry[name]
        after[_EXACT_AT] = start + len(rows["emissions"])
        parts["diffuse_count"][...] = len(carry.get("diffuse_values", ()))
        return after, fields

    @cached_property
    def _runner(self) -> "Runner":
        from smcx.gaussian.scan.chunks import Runner

        return Runner(None, self._model | {"emissions": np.empty((0, 1))}, None)

    def _factored(self, state: Array, time: int) -> Fields:
        """A state as the scan's carry."""
        parts = self.parts(state)
        prior = {"initial_mean": parts["mean"], "initial_covariance": parts["covariance"]}
        carry = self._runner.prepared(prior | {"emissions": np.empty((0, 1))})[0]
        if state[_FACTORED]:
            carry |= {name: parts[name] for name in carry.keys() & parts.keys()}
        if count := int(parts.pop("diffuse_count")):
            for name in (name for name in parts if name.startswith("diffuse")):
                kept = 2 if name == "diffuse_slopes" else min(parts[name].ndim, 1)
                carry[name] = parts[name][(slice(count),) * kept]
        return carry | {"is_first": np.asarray(time == 0)}
