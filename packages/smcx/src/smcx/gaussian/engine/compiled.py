"""The engine's one entry point. Run as a script, this file writes it out as machine code."""

import math
import sys
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from smcx.gaussian.engine import backward, forward, loading, regression
from smcx.gaussian.engine import layout as at
from smcx.gaussian.engine.instructions import OPTIONS, kernel
from smcx.gaussian.engine.layout import Results, Terms
from smcx.gaussian.engine.matrices import NUMBER


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _array(typing: Any, given: Any, index: Any, ndim: Any, is_whole: Any) -> Any:
    """The NumPy array at an `index` of the tuple at address `given`. Its rows must be unbroken."""
    kind = types.Array(types.intp if is_whole.literal_value else NUMBER, ndim.literal_value, "A")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def word(address: Any, offset: int) -> Any:
            moved = builder.add(address, address.type(offset))
            return builder.load(builder.inttoptr(moved, ir.IntType(64).as_pointer()))

        item = builder.add(values[0], builder.mul(values[1], values[1].type(8)))
        # The fields of PyArrayObject, whose places NumPy's binary interface fixes.
        array, view = word(item, tuple.__basicsize__), context.make_array(kind)(context, builder)
        data, shape, strides = (word(array, object.__basicsize__ + n) for n in (0, 16, 24))
        size = cgutils.intp_t(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
        shape = [word(shape, 8 * axis) for axis in range(kind.ndim)]
        strides = [*(word(strides, 8 * axis) for axis in range(kind.ndim - 1)), size]
        populate_array(view, builder.inttoptr(data, view.data.type), shape, strides, size, None)
        return view._getvalue()

    return kind(given, types.intp, ndim, is_whole), generate


@kernel
def _terms(given: int, first: int) -> Terms:
    return Terms(
        _array(given, first, 4, False), _array(given, first + 1, 4, False),
        _array(given, first + 2, 4, False), _array(given, first + 3, 4, False),
        _array(given, first + 4, 4, False), _array(given, first + 5, 4, False),
        _array(given, first + 6, 4, False), _array(given, first + 7, 4, False),
        _array(given, first + 8, 4, False),
    )  # fmt: skip


def _run(
    given: int, first: int, last: int, width: int, start: int, is_new: int, resolution: float
) -> int:
    """See `loading.entry`."""
    terms, slopes, emissions = _terms(given, 0), _terms(given, 9), _array(given, 27, 3, False)
    columns, state = _array(given, 28, 1, True), _array(given, 29, 3, False)
    work, tape = _array(given, 30, 3, False), _array(given, 31, 2, False)
    for index in range(first, last):
        rows, own = slice(index * width, (index + 1) * width), slice(index, index + 1)
        series = emissions[rows if len(emissions) > 1 else slice(0, 1)]
        out = Results(
            _array(given, 18, 1, False)[rows],
            _array(given, 19, 3, False)[rows],
            _array(given, 20, 4, False)[own],
            _array(given, 21, 3, False)[rows],
            _array(given, 22, 4, False)[own],
            _array(given, 23, 2, False)[rows],
            _array(given, 24, 3, False)[rows],
            _array(given, 25, 3, False)[rows],
            _array(given, 26, 4, False)[own],
        )
        for n in range(len(series)):
            out.marginal_loglik[n] = math.nan
        work[at.LISTS, at.IS_UNRESOLVED, 0] = 0.0
        if is_new and not regression.begin(terms, index, len(series), state, work):
            continue
        effects = int(state[at.VECTORS, at.COUNTS, 0])
        top, regressed = forward.run(
            terms, index, series, out, start, resolution, columns, state, work, tape
        )
        if top == forward.TAPE_FULL:
            return 0
        if top > 0:
            rest = regressed, effects, columns, state, work, tape, top
            backward.run(terms, index, series.shape, out, slopes, *rest)
        for n in range(len(series) if work[at.LISTS, at.IS_UNRESOLVED, 0] else 0):
            out.marginal_loglik[n] = math.inf
    return 1


def machine_code(source: str, entry: str) -> bytes:
    """An object file, optimised as one program so that calls pass only what they use."""
    module, machine = llvm.parse_assembly(source), loading.target_machine()
    # Nothing raises. Saying so drops the code that would report it, which needs Numba's library.
    module.link_in(llvm.parse_assembly("define void @numba_gil_ensure(ptr %s) { unreachable }"))
    for function in module.functions:
        if function.name == entry:
            function.name = loading.SYMBOL
        elif not function.is_declaration:
            function.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # The loops are short, and the long ones are vectorised by hand.
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


if __name__ == "__main__":
    built = numba.cfunc(types.int64(*[types.int64] * 6, types.float64), **OPTIONS)(_run)
    Path(sys.argv[1]).write_bytes(machine_code(built.inspect_llvm(), built.native_name))
