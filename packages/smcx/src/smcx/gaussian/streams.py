"""The Gaussian filters as streams. A step costs microseconds, so what can be is done once."""

import math
from functools import partial
from typing import Any

import numpy as np

from sequince.arrays.conversion import dates_of
from sequince.errors import ArgumentError
from smcx.data import Array, ArrayLike, Timeline, as_array
from smcx.gaussian import arguments, engine, failures, gating, on_host, resuming
from smcx.gaussian.arguments import Fields, Terms
from smcx.gaussian.posterior import GaussianFilterPosterior
from smcx.gaussian.tasks import with_diffuse
from smcx.streaming import Stream


class _GaussianStream(Stream):
    """What the linear and nonlinear streams share. Each defines `_first` and `_filter`."""

    def __init__(self, name: str, given: dict[str, Any]) -> None:
        # Copies, so that the model stays what it was when the stream was made.
        self._given: dict[str, Any] = given | {
            name: np.array(array) if hasattr(given[name], "dtype") else array.tolist()
            for name, array in arguments.model_arrays(given).items()
        }
        self._functions = arguments.model_functions(given)
        self._has_narrow_terms = bool(failures.narrow_terms(given))
        noise = self._given["observation_covariance"]
        row_shape = None if callable(noise) else np.shape(noise)[1:][-1:] or (1,)
        super().__init__(name, self._prepare, self._step, timeline=self._times, row_shape=row_shape)

    def _times(self, emissions: ArrayLike, inputs: ArrayLike, after: Array) -> Timeline:
        is_fixed = dates_of(emissions) is None or not arguments.varying_terms(
            self._given, emissions, inputs
        )
        return arguments.timeline(self._given, emissions, inputs, is_fixed=is_fixed, after=after)

    def _prepare(self, emissions: Array, inputs: Array) -> Any:
        terms = arguments.gather(self._given, emissions, inputs, "any")
        self._terms, self._mask = with_diffuse(self._given, terms)
        self._dtype = terms["emissions"].dtype
        self._limits = gating.limits_of(self._given["gate"], terms["emissions"].shape[1])
        self._varying = {
            name: term
            for name, term in terms.items()
            if "_" in name and name not in self._functions and arguments.is_varying(name, term)
        }
        return self._first()

    def _feed(self, emissions: Array, inputs: Array, dates: Array, terms: Fields) -> Any:
        result, past = super()._feed(emissions, inputs, dates, terms), self._past
        if result.rejected is not None and (past.rejections_in_a_row or result.rejected.any()):
            result._earlier_rejections = past.rejections_in_a_row
            past.rejections_in_a_row = int(result._rejections_in_a_row()[-1])
        return result

    def _step(
        self, carry: Any, time: int, emissions: Array, inputs: Array, **changes: ArrayLike
    ) -> tuple[Any, GaussianFilterPosterior]:
        rows = {"emissions": np.asarray(emissions, self._dtype)}
        if inputs is not None or changes or self._varying:
            rows |= self._rows(time, len(emissions), inputs, changes)
        after, fields = self._filter(carry, time, rows)
        if self._has_narrow_terms or not math.isfinite(fields["marginal_loglik"]):

            def again(terms: Terms, unchecked: str = "") -> Fields:
                return self._filter(carry, time, terms, unchecked)[1]

            failures.require_sound(fields, again, self._given, self._terms | rows, time)
        return after, GaussianFilterPosterior(**fields)

    def _rows(self, time: int, length: int, inputs: Array, changes: Fields) -> Terms:
        """The terms of some steps that are not those of every step."""
        rows = on_host.window(self._varying, time, length)
        for name, term in self._varying.items():
            end = len(term) + name.startswith("transition")
            if time + length > end and name not in changes:
                raise ArgumentError(
                    f"{name} varies in time and ends at step {end - 1}, but these emissions reach "
                    f"step {time + length - 1}. Pass it to update, or save the stream and restore "
                    "it into one with longer terms."
                )
        if inputs is not None:
            rows["inputs"] = np.asarray(inputs, self._dtype)
        for name, function in self._functions.items():
            if name not in changes:
                skipped = time == 0 and name.startswith("transition")
                values = arguments.at_inputs(name, function, inputs, skipped)
                shape = len(values), *self._terms[name].shape[1:]
                rows[name] = arguments.with_shape(name, np.asarray(values, self._dtype), [shape])
        for name, value in changes.items():
            if (
                not name.startswith(("transition", "observation"))
                or name.endswith("fn")
                or name not in self._given
            ):
                raise ArgumentError(f"{name} is not a term of this filter that update can replace.")
            like = self._terms.get(name)
            if like is None and name.endswith("bias"):
                shape = self._terms[name.replace("bias", "covariance")].shape[-1:]
            elif like is None:
                raise ArgumentError(f"To replace {name}, make the stream with one.")
            else:
                shape = like.shape[-1 if name.endswith("bias") else -2 :]
            value = np.asarray(as_array(name, value), self._dtype)
            rows[name] = arguments.with_shape(name, value, [shape])
        return rows

    def _first(self) -> Any:
        """The carry before any data."""
        raise NotImplementedError

    def _filter(
        self, carry: Any, time: int, rows: Terms, unchecked: str = ""
    ) -> tuple[Any, Fields]:
        raise NotImplementedError


class LinearStream(_GaussianStream):
    """Its carry is the engine's state."""

    def _first(self) -> Array:
        require_used_inputs(self._given, self._terms)
        self._running = resuming.Filter(on_host.as_model(self._terms, self._mask))
        return self._running.begin()

    def _filter(
        self, carry: Array, time: int, rows: Terms, unchecked: str = ""
    ) -> tuple[Array, Fields]:
        emissions, rejected = rows["emissions"], None
        if "inputs" in rows:
            fixed = {n: x for n, x in self._terms.items() if n.endswith(("bias", "input_matrix"))}
            rows = arguments.with_inputs_folded(fixed | rows, time == 0)
        if self._mask is not None and (move := rows.get("transition_matrix")) is not None:
            rows = rows | {
                "transition_matrix": np.where(arguments.is_half_turn_residue(move), 0, move)
            }
        if self._limits is not None:
            rejected = (
                on_host.find_outliers(self._running.resume, carry, rows, time, self._limits) > 0
            )
            rows = rows | {"emissions": np.where(rejected[:, None], np.nan, emissions)}
        carry, fields = self._running.resume(
            carry, time, rows, on_host.resolution(emissions, unchecked)
        )
        fields = fields if self._dtype == np.float64 else on_host.narrowed(fields)
        if rejected is not None:
            fields["rejected"] = rejected
        return carry, fields

    def _named(self, carry: Array) -> Fields:
        return self._running.parts(carry)

    def _rebuilt(self, blank: Array, state: Fields) -> Array:
        if state["diffuse_count"] < 0:
            prior = {"initial_mean": state["mean"], "initial_covariance": state["covariance"]}
            return engine.Filter(on_host.as_model(self._terms | prior, None)).begin()
        for name, part in self._named(blank).items():
            part[...] = state[name]
        return blank


class NonlinearStream(_GaussianStream):
    def _first(self) -> Fields:
        from smcx.gaussian.scan.chunks import Runner

        fixed = self._terms.keys() - self._varying.keys() - self._functions.keys()
        failures.require_valid({name: self._terms[name] for name in sorted(fixed) if "_" in name})
        self._make_runner = partial(Runner, self._given, self._terms, self._limits)
        self._runner = self._make_runner()
        return self._runner.start

    def _filter(
        self, carry: Fields, time: int, rows: Terms, unchecked: str = ""
    ) -> tuple[Fields, Fields]:
        runner = self._make_runner(unchecked) if unchecked else self._runner
        return runner.advance(carry, rows)

    def _named(self, carry: Fields) -> Fields:
        return carry

    def _rebuilt(self, blank: Fields, state: Fields) -> Fields:
        return {name: state[name] for name in blank}


def require_used_inputs(given: dict[str, Any], terms: Terms) -> None:
    is_used = any(name.endswith("input_matrix") for name in terms) or arguments.model_functions(
        given
    )
    if "inputs" in terms and not is_used:
        raise ArgumentError(
            "inputs would have no effect. Pass transition_input_matrix or observation_input_matrix."
        )
