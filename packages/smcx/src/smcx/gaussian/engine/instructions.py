"""What the engine adds to Numba: views without checks, and arithmetic on eight numbers at once."""

from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_jitable, register_model

Function = TypeVar("Function", bound=Callable[..., object])

NUMBER, LANES, FINER = types.float64, 8, 1.0
"""The type of an entry, how many are taken at once, and its rounding error over float64's."""
# Nothing is allocated, so there are no references to count.
OPTIONS = {"_nrt": False, "error_model": "numpy"}
_VECTOR, _INDEX = ir.VectorType(ir.DoubleType(), LANES), ir.IntType(32)


def kernel(function: Function) -> Function:
    """Let compiled code call `function`."""
    return register_jitable(**OPTIONS)(function)


def instruction(result: Any = None) -> Callable[[Callable[..., object]], Any]:
    """A function of compiled code, from one that emits its LLVM instructions.

    Without a type of `result`, it returns its first argument less an axis.
    """

    def define(emit: Callable[..., object]) -> Any:
        def typed(typing: object, *kinds: Any) -> object:
            packed = types.StarArgTuple.from_types([types.unliteral(kind) for kind in kinds])
            returned = kinds[0].copy(ndim=kinds[0].ndim - 1) if result is None else result
            return returned(packed), generate

        def generate(context: object, builder: Any, signature: object, given: Any) -> object:
            return emit(builder, *cgutils.unpack_tuple(builder, given[0]))

        return intrinsic(typed)

    return define


def new_type(name: str, held: Any, **methods: Any) -> Any:
    """A Numba type, whose values are `held` as this LLVM type."""
    kind = type(name, (types.Type,), methods)
    register_model(kind)(lambda manager, own: models.PrimitiveModel(manager, own, held))
    return kind(name)


_lanes = new_type("Lanes", _VECTOR)


@instruction()
def take(builder: Any, array: Any, index: Any, *shape: Any) -> Any:
    """array[index], or its last entry if it has fewer, cut to any `shape` that is given."""
    *head, data, lengths, strides = cgutils.unpack_tuple(builder, array, 7)
    length, *lengths = cgutils.unpack_tuple(builder, lengths)
    step, *strides = cgutils.unpack_tuple(builder, strides)
    if not shape:
        last = builder.sub(length, length.type(1))
        index = builder.select(builder.icmp_signed("<", index, last), index, last)
    data = cgutils.pointer_add(builder, data, builder.mul(index, step))
    axes = [cgutils.pack_array(builder, part) for part in (shape or lengths, strides)]
    return cgutils.make_anonymous_struct(builder, [*head, data, *axes])


def _address(builder: Any, matrix: Any, row: Any, column: Any) -> Any:
    data, _, strides = cgutils.unpack_tuple(builder, matrix, 7)[4:]
    offset = builder.mul(row, builder.extract_value(strides, 0))
    start = builder.gep(data, [column])
    return cgutils.pointer_add(builder, start, offset, _VECTOR.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INDEX, LANES)(order))


@instruction(_lanes)
def load(builder: Any, matrix: Any, row: Any, column: Any) -> Any:
    return builder.load(_address(builder, matrix, row, column), align=8)


@instruction(types.void)
def store(builder: Any, matrix: Any, row: Any, column: Any, values: Any) -> None:
    builder.store(values, _address(builder, matrix, row, column), align=8)


@instruction(_lanes)
def repeated(builder: Any, number: Any) -> Any:
    single = builder.insert_element(_VECTOR(None), number, _INDEX(0))
    return _shuffle(builder, single, single, [0] * LANES)


@instruction(_lanes)
def fused(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.fmuladd.v8f64")
    return builder.call(function, [first, second, addend])


@instruction(types.void)
def transpose_block(builder: Any, out: Any, source: Any, row: Any, column: Any) -> None:
    def at(matrix: Any, top: Any, left: Any) -> list[Any]:
        return [_address(builder, matrix, builder.add(top, top.type(i)), left) for i in range(8)]

    rows = [builder.load(address, align=8) for address in at(source, row, column)]
    # Each pass exchanges one bit of the row's number with that bit of the column's.
    for bit in (1, 2, 4):
        orders = [[(j & ~bit | i & bit) + 8 * bool(j & bit) for j in range(8)] for i in range(8)]
        rows = [_shuffle(builder, rows[i & ~bit], rows[i | bit], orders[i]) for i in range(8)]
    for values, address in zip(rows, at(out, column, row), strict=True):
        builder.store(values, address, align=8)
