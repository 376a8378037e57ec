"""The few array operations that the array API lacks.

This is the only numerical module that asks which library an array belongs to.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any, TypeVar

import array_api_compat
import numpy as np

from sequince.arrays import host
from sequince.arrays.fused import fusable
from sequince.arrays.records import register_with_jax
from sequince.arrays.types import AnyArray, Array, HostArray

Carry = TypeVar("Carry")

_libraries: dict[type, tuple[str, Any]] = {}


def _identify(array: Array) -> tuple[str, Any]:
    # The library's own look-up costs several microseconds, as much as an operation on 1,000 values.
    xp = array_api_compat.array_namespace(array)
    name = xp.__name__.removeprefix("array_api_compat.").partition(".")[0]
    if name == "jax":
        register_with_jax()
    return _libraries.setdefault(type(array), (name, host.NAMESPACE if name == "numpy" else xp))


def library(array: Array) -> str:
    """One of "numpy", "jax", "torch", "cupy" and "array_api_strict"."""
    return (_libraries.get(type(array)) or _identify(array))[0]


def namespace(array: Array) -> Any:
    """The array API namespace of `array`."""
    return (_libraries.get(type(array)) or _identify(array))[1]


def is_array(value: Any) -> bool:
    return type(value) in _libraries or bool(array_api_compat.is_array_api_obj(value))


def is_traced(value: Any) -> bool:
    """Whether `value` is a placeholder inside a JAX transformation, with no value to read."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.core.Tracer)


def device(array: Array) -> Any:
    """The `device=` argument for arrays that will meet `array`. JAX places them by itself."""
    return None if library(array) in ("numpy", "jax") else array.device


def on_device(array: Any) -> AbstractContextManager[Any]:
    """A context in which to compute on `array`. CuPy uses the current GPU, not the array's."""
    return array.device if is_array(array) and library(array) == "cupy" else nullcontext()


def asarray(values: Any, like: AnyArray, dtype: Any = None) -> AnyArray:
    """`values` in the library and on the device of `like`, and by default in its dtype."""
    dtype = like.dtype if dtype is None else dtype
    return namespace(like).asarray(values, dtype=dtype, device=device(like))


def integer(value: Any, like: AnyArray) -> AnyArray:
    """A 32-bit integer array beside `like`."""
    return asarray(value, like, namespace(like).int32)


def flag(value: Any, like: AnyArray) -> AnyArray:
    """A Boolean array beside `like`."""
    return asarray(value, like, namespace(like).bool)


def full(shape: int | tuple[int, ...], value: float, like: AnyArray) -> AnyArray:
    shape = (shape,) if isinstance(shape, int) else shape
    return namespace(like).full(shape, value, dtype=like.dtype, device=device(like))


def arange(size: int, like: AnyArray) -> AnyArray:
    return namespace(like).arange(size, device=device(like))


def identity(size: int, like: AnyArray) -> AnyArray:
    return namespace(like).eye(size, dtype=like.dtype, device=device(like))


def count(mask: AnyArray) -> AnyArray:
    """The number of true entries, as a 32-bit integer."""
    xp = namespace(mask)
    return integer(xp.count_nonzero(mask), mask)


def widen(array: AnyArray) -> AnyArray:
    """`array` in float64, unless JAX has that type turned off."""
    xp = namespace(array)
    return xp.astype(array, xp.result_type(float) if library(array) == "jax" else xp.float64)


def contiguous(array: AnyArray) -> AnyArray:
    """`array` laid out row by row, where the library has such a notion."""
    xp = namespace(array)
    return xp.reshape(xp.reshape(array, (-1,)), array.shape)


def to_numpy(array: Any) -> HostArray:
    """`array` on the host. It may share memory with the original."""
    match library(array):
        case "torch":
            return array.detach().cpu().numpy()
        case "cupy":
            return array.get()
        case "array_api_strict":
            return np.from_dlpack(array.to_device(namespace(array).Device("CPU_DEVICE")))
    return np.asarray(array)


def largest(array: Array) -> float:
    """The maximum, on the host. It is NaN if any entry is."""
    # Launching a JAX operation takes longer than reading the array, and its maximum may skip NaN.
    array = to_numpy(array) if library(array) == "jax" else array
    return float(namespace(array).max(array))


def from_numpy(array: Any, like: AnyArray) -> AnyArray:
    """A host array moved beside `like`, keeping its own dtype."""
    return namespace(like).asarray(array, device=device(like))


def placement(array: Array) -> dict[str, str]:
    """Where `array` lives, in a form that can be saved and given to `example_array`."""
    name = library(array)
    return {"library": name, "device": str(array.device) if name == "torch" else ""}


def example_array(library: str, device: str) -> Array:
    """An array in a saved `placement`, for use as `like`."""
    module = import_module("jax.numpy" if library == "jax" else library)
    return module.zeros(1, device=device) if device else module.zeros(1)


def special(name: str, array: AnyArray) -> AnyArray:
    """Apply a function of `scipy.special`, such as "ndtr" or "ndtri"."""
    modules = {"jax": "jax.scipy.special", "torch": "torch.special", "cupy": "cupyx.scipy.special"}
    if (module := modules.get(library(array))) is not None:
        return getattr(import_module(module), name)(array)
    return asarray(getattr(import_module("scipy.special"), name)(to_numpy(array)), array)


@fusable
def take_rows(array: AnyArray, indices: Array) -> AnyArray:
    return namespace(array).take(array, indices, axis=0)


@fusable
def where_rows(mask: Array, new: Any, old: Any) -> Array:
    """The rows of `new` where `mask` holds, and of `old` elsewhere."""
    if new.ndim == 1:
        return namespace(new).where(mask, new, old)
    if library(new) == "numpy" and new.flags.c_contiguous and old.flags.c_contiguous:
        # NumPy would start its inner loop anew for each short row, which takes twice as long.
        chosen = old.copy()
        rows = np.flatnonzero(to_numpy(mask))
        whole_row = np.dtype((np.void, new[0].nbytes))
        chosen.view(whole_row)[rows, 0] = new.view(whole_row)[rows, 0]
        return chosen
    return namespace(new).where(mask[:, None], new, old)


def sum_rows(array: Array) -> Array:
    """The sum over the last axis but one, as a product, which NumPy and XLA do faster."""
    return full(array.shape[-2], 1.0, array) @ array


def choose_columns(stacked: Array, labels: Array) -> Array:
    """From shape (K, d, n), column j of `stacked[labels[j]]` for each j."""
    xp = namespace(stacked)
    size, ndim, num_columns = stacked.shape
    if is_traced(stacked):
        # XLA vectorises selections on a CPU, and does not vectorise a gather.
        chosen = stacked[0]
        for label in range(1, size):
            chosen = xp.where(labels == label, stacked[label], chosen)
        return chosen
    within = xp.reshape(arange(ndim * num_columns, stacked), (ndim, num_columns))
    flat = xp.reshape(labels * (ndim * num_columns) + within, (-1,))
    return xp.reshape(xp.take(xp.reshape(stacked, (-1,)), flat), (ndim, num_columns))


def sum_by_label(labels: Array, values: Array, num_labels: int) -> Array:
    """Entry k is the sum of the values whose label is k."""
    xp = namespace(values)
    match library(values):
        case "jax":
            return xp.zeros(num_labels, values.dtype).at[labels].add(values)
        case "array_api_strict":
            return asarray(sum_by_label(to_numpy(labels), to_numpy(values), num_labels), values)
    return xp.astype(xp.bincount(labels, values, minlength=num_labels), values.dtype, copy=False)


def offspring_indices(first_slots: Array, fertile: Array, size: int) -> Array:
    """The parent of each of `size` slots, in linear time.

    Parent i fills the slots from `first_slots[i]` (the running sum of the offspring counts before
    it) up to the next parent's. Only `fertile` parents appear, whatever rounding did to the sum.
    """
    xp = namespace(first_slots)
    match library(first_slots):
        case "jax":
            parents = xp.where(fertile, xp.arange(fertile.shape[0], dtype=xp.int32), 0)
            claimed = xp.zeros(size, xp.int32).at[first_slots].max(parents, mode="drop")
            return import_module("jax.lax").cummax(claimed)
        case "array_api_strict":
            indices = offspring_indices(to_numpy(first_slots), to_numpy(fertile), size)
            return from_numpy(indices, first_slots)
    (parents,) = xp.nonzero(fertile)
    slots = first_slots[parents]
    if library(slots) == "cupy":
        # Without weights CuPy keeps a whole histogram for each block of threads: gigabytes, here.
        counts = sum_by_label(slots, xp.ones_like(slots, dtype=xp.float64), size)
        counts = xp.astype(counts, xp.int64)
    else:
        counts = xp.bincount(slots, minlength=size)
    return parents[xp.cumulative_sum(counts[:size]) - 1]


def evaluate_where(
    function: Callable[[Array], Array], points: Array, mask: Array
) -> tuple[Array, Array]:
    """`function` on the rows of `points` where `mask` holds, -inf elsewhere; and the rows used.

    `function` gets an array of its own, never an empty one, and no row outside the mask (except
    when traced with an empty mask).
    """
    xp = namespace(points)
    size = points.shape[0]
    if library(points) == "jax":
        if not is_traced(mask) and not xp.any(mask):
            return full(size, -np.inf, points), integer(0, points)
        # JAX compiles anew for each shape, so the batch is padded with a row that is allowed.
        padded = xp.where(mask[:, None], points, points[xp.argmax(mask)])
        return xp.where(mask, function(padded), -np.inf), integer(size, points)
    (rows,) = xp.nonzero(mask)
    values: Any = full(size, -np.inf, points)
    if rows.shape[0]:
        values[mask] = function(xp.take(points, rows, axis=0))
    return values, integer(rows.shape[0], points)


def private_copy(array: Any) -> Any:
    """A row-major array that a user's function can write to without harm."""
    match library(array):
        case "jax":
            return array
        case "numpy":
            return np.array(array, order="C")
        case "torch":
            # Nothing here is differentiated, and a graph would grow with every iteration.
            array = array.detach()
    return contiguous(namespace(array).asarray(array, copy=True))


def while_loop(
    condition: Callable[[Carry], Array | bool],
    body: Callable[[Carry], Carry],
    carry: Carry,
    like: Array | None,
) -> Carry:
    """A loop that is staged if `like` is traced.

    `acai.while_loop` stages concrete JAX arrays too, which compiles the body again at each call
    and rules out likelihoods that cannot be traced.
    """
    if is_traced(like):
        return import_module("jax.lax").while_loop(condition, body, carry)
    while condition(carry):
        carry = body(carry)
    return carry


def scan(
    body: Callable[[Carry], tuple[Carry, Any]], carry: Carry, length: int, like: Array
) -> tuple[Carry, Any]:
    """Apply `body` `length` times and stack its outputs. It is staged if `like` is traced."""
    if is_traced(like):
        return import_module("jax.lax").scan(lambda held, _: body(held), carry, length=length)
    outputs = []
    for _ in range(length):
        carry, output = body(carry)
        outputs.append(output)
    stack = namespace(like).stack
    return carry, map_arrays(lambda *parts: stack(parts), *outputs)


def map_arrays(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to the arrays in nested dicts, lists and tuples. Other leaves are kept."""
    if isinstance(tree, dict):
        return {
            name: map_arrays(function, part, *(other[name] for other in others))
            for name, part in tree.items()
        }
    if isinstance(tree, list | tuple):
        parts = [map_arrays(function, *group) for group in zip(tree, *others, strict=True)]
        return getattr(tree, "_make", type(tree))(parts)
    return function(tree, *others) if is_array(tree) else tree
