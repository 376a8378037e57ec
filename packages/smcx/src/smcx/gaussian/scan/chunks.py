"""A stream's compiled step by the scan. XLA charges by the array, so it has one each way."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sequince.arrays.xla.normals import kept_apart
from smcx.data import Array
from smcx.gaussian.arguments import Fields, Terms, is_varying
from smcx.gaussian.scan import linearization, recursion
from smcx.gaussian.scan.diffuse import Regression
from smcx.gaussian.scan.factors import Factor
from smcx.gaussian.scan.loops import packed, unpacked
from smcx.gaussian.scan.recursion import Carry
from smcx.gaussian.scan.terms import Model, prepare
from smcx.gaussian.tasks import FILTERED
from smcx.tracing import precision
from smcx.tracing.staging import compiled

Shapes = tuple[tuple[str, tuple[int, ...]], ...]
_CARRIED = "mean", "covariance_loadings", "covariance_variances"
_REGRESSION = [f"diffuse_{name}" for name in Regression._fields]


class Runner:
    """Filters chunks with callbacks that were traced once, or if none are `given`, a linear model.

    Its carry has the names of a file's. The fixed `terms` must be valid.
    """

    def __init__(
        self, given: Mapping[str, Any] | None, terms: Terms, limits: Array, unchecked: str = ""
    ) -> None:
        self._dtype, self._is_checked = terms["emissions"].dtype, unchecked != "rounding"
        self._is_wide = bool(self._dtype == np.float64 or jax.enable_x64.value)
        self._programs: dict[Shapes, Any] = {}
        method = precision.in_precision(
            lambda: given and linearization.staged(given, terms, unchecked), terms["emissions"]
        )
        fixed = {name: x for name, x in terms.items() if "_" in name and not is_varying(name, x)}
        self.start, model = self.prepared(fixed | {"emissions": terms["emissions"]})
        leaves, self._structure = jax.tree.flatten((method, limits, model.fixed))
        with jax.enable_x64(self._is_wide):
            # Copies, so that the model stays what it was.
            self._constants = [jnp.array(leaf) for leaf in leaves]

    @staticmethod
    def prepared(terms: Terms) -> tuple[Fields, Model]:
        """The carry of a prior, and the other terms."""
        mean, factor, model = precision.in_precision(lambda: _prepare(terms), terms["emissions"])
        carry = dict(zip(_CARRIED, map(np.asarray, (mean, *factor[:2])), strict=True))
        return carry | {"is_first": np.asarray(True)}, model

    def advance(self, carry: Fields, rows: Terms) -> tuple[Fields, Fields]:
        """`rows` has the emissions, and each term that is not fixed."""
        length = len(rows["emissions"])
        parts = {"count": _count(length)} | carry
        for name, term in rows.items():
            if name == "inputs" or is_varying(name, term):
                # No transition leads into the start of a series.
                steps = _steps(length, len(term) < length)
                term = term.take(steps, 0) if len(term) else np.zeros(term.shape[1:])
            parts[name] = term
        shapes = tuple([(name, part.shape) for name, part in parts.items()])
        flat = np.concatenate(list(parts.values()), axis=None, dtype=self._dtype)
        with jax.enable_x64(self._is_wide):
            program, places = self._programs.get(shapes) or self._compile(shapes, flat)
            flat = np.asarray(program(flat, *self._constants))
        found = {name: flat[place].reshape(shape) for name, place, shape in places}
        carry = {name: found.pop(name, _NOT_FIRST) for name in carry}
        fields = {name: field[:length] for name, field in found.items()}
        if "rejected" in fields:
            fields["rejected"] = fields["rejected"] != 0
        fields["marginal_loglik"] = np.add.reduce(fields["log_evidence_increments"])
        return carry, fields

    def _compile(self, shapes: Shapes, flat: Array) -> Any:
        given = shapes, self._structure, flat, *self._constants
        with precision.is_checked(self._is_checked), jax.numpy_dtype_promotion("standard"):
            outputs = _advance.eval_shape(*given)
            program = _advance_packed.lower(*given).compile()
        places, start = [], 0
        for name, output in outputs.items():
            places.append((name, slice(start, start := start + output.size), output.shape))
        self._programs[shapes] = program, places
        return program, places


_NOT_FIRST, _count, _prepare = (
    np.asarray(False),
    functools.lru_cache(64)(np.array),
    compiled()(prepare),
)


@functools.lru_cache(64)
def _steps(length: int, lag: int) -> Array:
    # Powers of two spare compiles. XLA would lift a single row's arithmetic out of the loop, and
    # round it otherwise.
    return (np.arange(max(2, 1 << (length - 1).bit_length())).clip(max=length - 1) - lag).clip(0)


@functools.partial(jax.jit, static_argnums=0)
def _read(shapes: Shapes, flat: Array) -> tuple[Carry, Model]:
    """The carry and the rows, which follow their count."""
    parts = unpacked(flat[1:], [jax.ShapeDtypeStruct(shape, flat.dtype) for _, shape in shapes])
    terms = dict(zip(dict(shapes), parts, strict=True))
    mean, *factor = (terms.pop(name) for name in _CARRIED)
    is_first = terms.pop("is_first") != 0
    known = [terms.pop(name) for name in _REGRESSION if name in terms]
    mean, start, model = prepare(terms, (mean, Factor(*factor)))
    return Carry(is_first, mean, start, Regression(*known) if known else None), model


@functools.partial(jax.jit, static_argnums=(0, 1))
def _advance(shapes: Shapes, structure: Any, flat: Array, *constants: Array) -> Fields:
    # With over eight tasks ready at once XLA wakes more threads, which takes longer than a step.
    # Kept apart, all the unpacking counts as one.
    carry, model = kept_apart(functools.partial(_read, shapes[1:]), flat)
    count = flat[0].astype(jnp.int32)
    method, limits, fixed = jax.tree.unflatten(structure, constants)
    given = carry, model._replace(fixed=fixed | model.fixed), FILTERED | {"carry"}, count
    fields = (
        linearization.recur(method, *given, True, limits) if method else recursion.recur(*given)
    )
    carry = fields.pop("carry")
    fields.update(zip(_REGRESSION, carry.regression or (), strict=False))
    return fields | dict(zip(_CARRIED, (carry.mean, *carry.factor[:2]), strict=True))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _advance_packed(shapes: Shapes, structure: Any, flat: Array, *constants: Array) -> Array:
    return packed(_advance(shapes, structure, flat, *constants), flat.dtype)
