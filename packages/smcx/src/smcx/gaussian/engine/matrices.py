"""Products of small matrices, eight columns at a time.

A matrix here is a view into a workspace whose rows and columns are padded to a multiple of eight,
so no loop has a remainder. The padding holds arbitrary numbers, which never reach an entry. Only a
`left` factor, and either side of `copy`, may be any other array.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped, unused-ignore]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_jitable, register_model

from smcx.gaussian.engine import layout as at
from smcx.gaussian.engine.layout import Floats

Function = TypeVar("Function", bound=Callable[..., object])

LANES = 8
# Nothing is allocated, so there are no references to count.
OPTIONS = {"_nrt": False, "error_model": "numpy"}


def kernel(function: Function) -> Function:
    """Let compiled code call `function`."""
    return register_jitable(**OPTIONS)(function)


def inlined(function: Function) -> Function:
    """A `kernel` that is too short to be worth a call."""
    return register_jitable(**OPTIONS, forceinline=True)(function)


_VECTOR, _INDEX = ir.VectorType(ir.DoubleType(), LANES), ir.IntType(32)
_lanes = type("Lanes", (types.Type,), {})("lanes")
register_model(type(_lanes))(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _instruction(result: Any = None) -> Callable[[Callable[..., object]], Any]:
    """A function of compiled code, from one that emits its LLVM instructions.

    Without a type of `result`, it returns its first argument less an axis.
    """

    def define(emit: Callable[..., object]) -> Any:
        def typed(typing: object, *kinds: Any) -> object:
            packed = types.StarArgTuple.from_types([types.unliteral(kind) for kind in kinds])
            returned = kinds[0].copy(ndim=kinds[0].ndim - 1) if result is None else result
            return returned(packed), generate

        def generate(context: object, builder: Any, signature: object, given: Any) -> object:
            # Unrolling and inlining loops this short would slow them, and double the compile time.
            builder.function.attributes.add("optsize")
            return emit(builder, *cgutils.unpack_tuple(builder, given[0]))

        return intrinsic(typed)

    return define


def _address(builder: Any, matrix: Any, row: Any, column: Any) -> Any:
    data, _, strides = cgutils.unpack_tuple(builder, matrix, 7)[4:]
    offset = builder.mul(row, builder.extract_value(strides, 0))
    offset = builder.add(offset, builder.mul(column, column.type(8)))
    return cgutils.pointer_add(builder, data, offset, _VECTOR.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INDEX, LANES)(order))


@_instruction(_lanes)
def load(builder: Any, matrix: Any, row: Any, column: Any) -> Any:
    return builder.load(_address(builder, matrix, row, column), align=8)


@_instruction(types.void)
def store(builder: Any, matrix: Any, row: Any, column: Any, values: Any) -> None:
    builder.store(values, _address(builder, matrix, row, column), align=8)


@_instruction(_lanes)
def repeated(builder: Any, number: Any) -> Any:
    single = builder.insert_element(_VECTOR(None), number, _INDEX(0))
    return _shuffle(builder, single, single, [0] * LANES)


@_instruction(_lanes)
def fused(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.fmuladd.v8f64")
    return builder.call(function, [first, second, addend])


@_instruction(types.void)
def _transpose_block(builder: Any, out: Any, source: Any, row: Any, column: Any) -> None:
    def at(matrix: Any, top: Any, left: Any) -> list[Any]:
        return [_address(builder, matrix, builder.add(top, top.type(i)), left) for i in range(8)]

    rows = [builder.load(address, align=8) for address in at(source, row, column)]
    # Three perfect shuffles of 64 entries exchange their row and column numbers.
    halves = [[half + i // 2 + 8 * (i % 2) for i in range(8)] for half in (0, 4)]
    for _ in range(3):
        rows = [_shuffle(builder, rows[i], rows[i + 4], h) for i in range(4) for h in halves]
    for values, address in zip(rows, at(out, column, row), strict=True):
        builder.store(values, address, align=8)


@_instruction()
def take(builder: Any, array: Any, index: Any, *shape: Any) -> Any:
    """array[index], or its last entry if it has fewer, cut to any `shape` that is given."""
    *head, data, lengths, strides = cgutils.unpack_tuple(builder, array, 7)
    (length, *lengths), (step, *strides) = (
        cgutils.unpack_tuple(builder, x) for x in (lengths, strides)
    )
    if not shape:
        last = builder.sub(length, length.type(1))
        index = builder.select(builder.icmp_signed("<", index, last), index, last)
    data = cgutils.pointer_add(builder, data, builder.mul(index, step))
    axes = [cgutils.pack_array(builder, part) for part in (shape or lengths, strides)]
    return cgutils.make_anonymous_struct(builder, [*head, data, *axes])


@inlined
def _put(out: Floats, row: int, column: int, keep: float, scale: float, values: object) -> object:
    """The entries that `out` is to have, without reading any that are not kept."""
    zero = repeated(0.0)
    kept = fused(repeated(keep), load(out, row, column), zero) if keep else zero
    return fused(repeated(scale), values, kept)


@kernel
def multiply(out: Floats, keep: float, scale: float, left: Floats, right: Floats) -> None:
    """out = keep × out + scale × left @ right."""
    rows, inner = left.shape
    if rows * inner > 3 * (rows + inner):
        _multiply_blocks(out, keep, scale, left, right)
        return
    for i in range(rows):
        for j in range(0, out.shape[1], LANES):
            total = repeated(0.0)
            for n in range(inner):
                total = fused(repeated(left[i, n]), load(right, n, j), total)
            store(out, i, j, _put(out, i, j, keep, scale, total))


@kernel
def _multiply_blocks(out: Floats, keep: float, scale: float, left: Floats, right: Floats) -> None:
    """By blocks of 4 × 16, which stay in registers."""
    rows, inner = left.shape
    last = (out.shape[1] - 1) & -LANES
    for i in range(0, rows, 4):
        j, k, m = min(i + 1, rows - 1), min(i + 2, rows - 1), min(i + 3, rows - 1)
        for near in range(0, last + 1, 2 * LANES):
            far = min(near + LANES, last)
            a = b = c = d = e = f = g = h = repeated(0.0)
            for n in range(inner):
                x, y = load(right, n, near), load(right, n, far)
                p, q = repeated(left[i, n]), repeated(left[j, n])
                r, s = repeated(left[k, n]), repeated(left[m, n])
                a, b, c, d = fused(p, x, a), fused(p, y, b), fused(q, x, c), fused(q, y, d)
                e, f, g, h = fused(r, x, e), fused(r, y, f), fused(s, x, g), fused(s, y, h)
            _put_pair(out, i, near, far, keep, scale, a, b)
            if j > i:
                _put_pair(out, j, near, far, keep, scale, c, d)
            if k > j:
                _put_pair(out, k, near, far, keep, scale, e, f)
            if m > k:
                _put_pair(out, m, near, far, keep, scale, g, h)


@inlined
def _put_pair(
    out: Floats, row: int, near: int, far: int, keep: float, scale: float, a: object, b: object
) -> None:
    store(out, row, near, _put(out, row, near, keep, scale, a))
    if far > near:
        store(out, row, far, _put(out, row, far, keep, scale, b))


@kernel
def list_nonzeros(pattern: Floats, matrix: Floats) -> None:
    """Each row gets a count of its nonzeros, and their columns. The next says if they are many."""
    rows, columns = matrix.shape
    total = 0
    for i in range(rows):
        count = 0
        for j in range(columns):
            pattern[i, count + 1] = j
            count += matrix[i, j] != 0
        pattern[i, 0] = count
        total += count
    pattern[rows, 0] = total > 64 + rows * columns // 3


@kernel
def apply(out: Floats, left: Floats, pattern: Floats, right: Floats) -> None:
    """out = left @ right, skipping the zeros that `list_nonzeros` found."""
    if pattern[len(left), 0]:
        _multiply_blocks(out, 0.0, 1.0, left, right)
        return
    last = (out.shape[1] - 1) & -LANES
    for i in range(len(left)):
        for near in range(0, last + 1, 2 * LANES):
            far = min(near + LANES, last)
            a = b = repeated(0.0)
            for listed in range(1, int(pattern[i, 0]) + 1):
                n = int(pattern[i, listed])
                entry = repeated(left[i, n])
                a, b = fused(entry, load(right, n, near), a), fused(entry, load(right, n, far), b)
            _put_pair(out, i, near, far, 0.0, 1.0, a, b)


@kernel
def combine(out: Floats, keep: float, scale: float, source: Floats) -> None:
    """out = keep × out + scale × source."""
    for i in range(len(source)):
        for j in range(0, source.shape[1], LANES):
            store(out, i, j, _put(out, i, j, keep, scale, load(source, i, j)))


@inlined
def add_row(matrix: Floats, target: int, source: int, scale: float, start: int, stop: int) -> None:
    """Add a multiple of one row to another, in at least the columns from `start` to `stop`."""
    for j in range(start & -LANES, stop, LANES):
        total = fused(repeated(scale), load(matrix, source, j), load(matrix, target, j))
        store(matrix, target, j, total)


@kernel
def transpose(out: Floats, source: Floats) -> None:
    for i in range(0, len(source), LANES):
        for j in range(0, source.shape[1], LANES):
            _transpose_block(out, source, i, j)


@kernel
def symmetrize(out: Floats, source: Floats, addend: Floats) -> None:
    """out = (source + source.T) / 2 + addend."""
    half, one = repeated(0.5), repeated(1.0)
    for i in range(0, len(out), LANES):
        for j in range(0, i + 1, LANES):
            _transpose_block(out, source, j, i)
            for n in range(i, min(i + LANES, len(out))):
                both = fused(one, load(source, n, j), load(out, n, j))
                store(out, n, j, fused(half, both, load(addend, n, j)))
            if j < i:
                _transpose_block(out, out, i, j)


@kernel
def congruence(out: Floats, left: Floats, middle: Floats, addend: Floats, work: Floats) -> None:
    """out = left @ middle @ left.T + addend, where `left` is listed in MOVES."""
    spare, pattern = take(work, at.A, len(out), len(out)), work[at.MOVES]
    apply(spare, left, pattern, middle)
    transpose(out, spare)
    apply(spare, left, pattern, out)
    # Nothing else would stop the rounding from growing an antisymmetric part.
    symmetrize(out, spare, addend)


@kernel
def copy(out: Floats, source: Floats) -> None:
    rows, columns = source.shape
    for i in range(rows):
        for j in range(0, columns & -LANES, LANES):
            store(out, i, j, load(source, i, j))
        for j in range(columns & -LANES, columns):
            out[i, j] = source[i, j]


@kernel
def fill(out: Floats, diagonal: float) -> None:
    """Make `out` a multiple of the identity."""
    for i in range(len(out)):
        for j in range(0, out.shape[1], LANES):
            store(out, i, j, repeated(0.0))
        if i < out.shape[1]:
            out[i, i] = diagonal


@kernel
def bound(out: Floats, left: Floats, right: Floats) -> None:
    """out = |left| @ |right|, which sets the scale of the rounding in left @ right."""
    fill(out, 0.0)
    for i in range(len(left)):
        for n in range(len(right)):
            if left[i, n]:
                for j in range(right.shape[1]):
                    out[i, j] += abs(left[i, n] * right[n, j])


@kernel
def is_near(first: Floats, second: Floats, scales: Floats) -> bool:
    """Whether two covariances differ by only the rounding of variances like `scales`."""
    for i in range(len(first) - 1, -1, -1):
        for j in range(i, -1, -1):
            slack = 2e-14 * np.sqrt(abs(scales[i] * scales[j]))
            if not abs(first[i, j] - second[i, j]) <= slack:
                return False
    return True


@inlined
def push(tape: Floats, top: int, matrix: Floats) -> int:
    """Put a matrix on a stack that is one long row, and return the new top."""
    for i in range(len(matrix)):
        for j in range(0, matrix.shape[1], LANES):
            store(tape, 0, top + j, load(matrix, i, j))
        top += matrix.shape[1]
    return top


@inlined
def pop(tape: Floats, top: int, matrix: Floats) -> int:
    for i in range(len(matrix) - 1, -1, -1):
        top -= matrix.shape[1]
        for j in range(0, matrix.shape[1], LANES):
            store(matrix, i, j, load(tape, 0, top + j))
    return top
