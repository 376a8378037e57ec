"""Running ordinary loops inside `jax.shard_map`, or a `vmap` over explicitly sharded arrays.

There, each array's type says how it lies on the mesh, and a loop must carry the same type out as
in. A function that never talks to other devices needs none of that, so it runs on arrays that have
been stripped of those types, and its results get them back.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def call_unvarying(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, which must not communicate, however its arguments vary."""
    if jax.device_count() == 1 and not jax.sharding.get_abstract_mesh().manual_axes:
        return function(*arguments)
    for leaf in jax.tree.leaves(arguments):
        if explicit := (mesh := jax.typeof(leaf).sharding.mesh).explicit_axes:
            with jax.sharding.use_abstract_mesh(mesh):
                automatic = jax.sharding.auto_axes(function, axes=explicit, out_sharding=jax.P())
                return automatic(*arguments)
    axes = frozenset().union(*map(_axes_of, jax.tree.leaves(arguments)))

    def stripped(leaf: Any) -> Any:
        # This cast is what sums the derivative of a shared argument over the devices.
        leaf = lax.pcast(leaf, tuple(axes - _axes_of(leaf)), to="varying")
        return _retype.bind(leaf, before=axes, after=frozenset())

    def run(*given: Any) -> Any:
        results = function(*jax.tree.map(stripped, given))
        return jax.tree.map(lambda x: _retype.bind(x, before=frozenset(), after=axes), results)

    return jax.jit(run)(*arguments) if axes else function(*arguments)


def untyped_tracing() -> contextlib.AbstractContextManager[Any]:
    """For tracing a function that `call_unvarying` will run, and that closes over such arrays."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes:
        return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    if not mesh.manual_axes:
        return contextlib.nullcontext()
    from jax._src.config import _check_vma

    return _check_vma(False)


def _axes_of(leaf: Any) -> frozenset[Any]:
    return jax.typeof(leaf).manual_axis_type.varying


def _retyped(aval: Any, before: frozenset[Any], after: frozenset[Any]) -> Any:
    if aval.sharding.mesh.empty:
        mesh = jax.sharding.get_abstract_mesh()
        aval = aval.update(sharding=jax.NamedSharding(mesh, aval.sharding.spec))
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=after))


_retype = Primitive("retype")
_retype.def_abstract_eval(_retyped)
mlir.register_lowering(_retype, lambda context, array, **axes: [array])
ad.deflinear2(_retype, lambda ct, _, before, after: [_retype.bind(ct, before=after, after=before)])
batching.defvectorized(_retype)
