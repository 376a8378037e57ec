"""A stream's compiled step by the scan. XLA charges by the array, so it has one each way."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from smcx.data import Array
from smcx.gaussian.arguments import Fields, Terms, is_varying
from smcx.gaussian.scan import linearization, recursion
from smcx.gaussian.scan.diffuse import Regression
from smcx.gaussian.scan.factors import Factor
from smcx.gaussian.scan.recursion import Carry
from smcx.gaussian.scan.terms import prepare
from smcx.gaussian.tasks import FILTERED
from smcx.tracing import precision
from smcx.tracing.staging import compiled

Shapes = tuple[tuple[str, tuple[int, ...]], ...]
_CARRIED = "mean", "covariance_loadings", "covariance_variances"
_REGRESSION = [f"diffuse_{name}" for name in Regression._fields]


class Runner:
    """Filters chunks with callbacks that were traced once, or if none are `given`, a linear model.

    Its carry has the names of a file's.
    """

    def __init__(
        self, given: Mapping[str, Any] | None, terms: Terms, limits: Array, unchecked: str = ""
    ) -> None:
        self._dtype, self._is_checked = terms["emissions"].dtype, unchecked != "rounding"
        self._is_wide = bool(self._dtype == np.float64 or jax.enable_x64.value)
        self._programs: dict[Shapes, tuple[Any, list[tuple[str, slice, tuple[int, ...]]]]] = {}
        method = precision.in_precision(
            lambda: given and linearization.staged(given, terms, unchecked), terms["emissions"]
        )
        leaves, self._structure = jax.tree.flatten((method, limits))
        with jax.enable_x64(self._is_wide):
            # Copies, so that the model stays what it was.
            self._constants = [jnp.array(leaf) for leaf in leaves]

    def begin(self, terms: Terms) -> Fields:
        mean, factor = precision.in_precision(lambda: _prior(terms), terms["emissions"])
        parts = map(np.asarray, (mean, *factor[:2]))
        return dict(zip(_CARRIED, parts, strict=True)) | {"is_first": np.asarray(True)}

    def advance(self, carry: Fields, terms: Terms) -> tuple[Fields, Fields]:
        length = len(terms["emissions"])
        # Powers of two spare compiles. XLA would lift a single row's arithmetic out of the loop,
        # and round it otherwise.
        rows = _rows(length, 0)
        parts = carry | {"count": np.array(length)}
        for name, term in terms.items():
            if name == "inputs" or is_varying(name, term):
                # No transition leads into the start of a series.
                steps = rows if len(term) == length else _rows(length, 1)
                term = term.take(steps, 0) if len(term) else np.zeros(term.shape[1:])
            if not name.startswith("initial"):
                parts[name] = term
        shapes = tuple([(name, part.shape) for name, part in parts.items()])
        packed = np.concatenate(list(parts.values()), axis=None, dtype=self._dtype)
        with jax.enable_x64(self._is_wide):
            program, places = self._programs.get(shapes) or self._compile(shapes, packed)
            packed = np.asarray(program(packed, *self._constants))
        found = {name: packed[place].reshape(shape) for name, place, shape in places}
        carry = {name: found.pop(name, np.asarray(False)) for name in carry}
        fields = {name: field[:length] for name, field in found.items()}
        if "rejected" in fields:
            fields["rejected"] = fields["rejected"] != 0
        return carry, fields | {"marginal_loglik": fields["log_evidence_increments"].sum()}

    def _compile(self, shapes: Shapes, packed: Array) -> Any:
        given = shapes, self._structure, packed, *self._constants
        with precision.is_checked(self._is_checked), jax.numpy_dtype_promotion("standard"):
            outputs = _advance.eval_shape(*given)
            program = _advance_packed.lower(*given).compile()
        self._programs[shapes] = program, _places([(n, x.shape) for n, x in outputs.items()])
        return self._programs[shapes]


@functools.lru_cache(64)
def _rows(length: int, lag: int) -> Array:
    return (np.arange(max(2, 1 << (length - 1).bit_length())).clip(max=length - 1) - lag).clip(0)


def _places(shapes: Any) -> list[tuple[str, slice, tuple[int, ...]]]:
    places, start = [], 0
    for name, shape in shapes:
        places.append((name, slice(start, start := start + math.prod(shape)), shape))
    return places


@compiled()
def _prior(terms: Terms) -> tuple[Array, Factor]:
    return prepare({name: terms[name] for name in terms if name.startswith(("initial", "emis"))})[
        :2
    ]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _advance(shapes: Shapes, structure: Any, packed: Array, *constants: Array) -> Fields:
    terms = {name: packed[place].reshape(shape) for name, place, shape in _places(shapes)}
    mean, *factor = (terms.pop(name) for name in _CARRIED)
    is_first, count = terms.pop("is_first") != 0, terms.pop("count").astype(jnp.int32)
    known = [terms.pop(name) for name in _REGRESSION if name in terms]
    mean, start, model = prepare(terms, (mean, Factor(*factor)))
    method, limits = jax.tree.unflatten(structure, constants)
    carry = Carry(is_first, mean, start, Regression(*known) if known else None)
    given = carry, model, FILTERED | {"carry"}, count
    fields = (
        linearization.recur(method, *given, True, limits) if method else recursion.recur(*given)
    )
    carry = fields.pop("carry")
    fields.update(zip(_REGRESSION, carry.regression or (), strict=False))
    return fields | dict(zip(_CARRIED, (carry.mean, *carry.factor[:2]), strict=True))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _advance_packed(shapes: Shapes, structure: Any, packed: Array, *constants: Array) -> Array:
    fields = _advance(shapes, structure, packed, *constants)
    return jnp.concatenate([field.ravel().astype(packed.dtype) for field in fields.values()])
