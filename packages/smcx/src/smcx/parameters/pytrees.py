"""A caller's PyTree of parameters as a flat vector, as names, and as plain data for a file."""

import itertools
from collections import OrderedDict, namedtuple
from collections.abc import Mapping

import jax
import numpy as np

from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from smcx.data import as_array
from smcx.display import brief
from smcx.tracing.staging import PyTree


def as_start(initial_params: PyTree) -> tuple[PyTree, HostArray]:
    """The parameters with float64 arrays for leaves, and as a vector."""
    params = jax.tree.map(
        lambda leaf: np.asarray(as_array("initial_params", leaf), float), initial_params
    )
    if not jax.tree.leaves(params) or not (start := flatten(params)).size:
        raise ArgumentError(f"initial_params must hold numbers; got {brief(initial_params)}.")
    if not np.isfinite(start).all():
        raise ArgumentError(f"initial_params must hold finite numbers; got {brief(params)}.")
    return params, start


def flatten(params: PyTree, num_axes: int = 0) -> HostArray:
    """The leaves side by side in float64, after their first `num_axes` axes."""
    leaves = [np.asarray(leaf, float) for leaf in jax.tree.leaves(params)]
    return np.concatenate([leaf.reshape(*leaf.shape[:num_axes], -1) for leaf in leaves], axis=-1)


def unflatten(example: PyTree, vectors: HostArray) -> PyTree:
    """Vectors along the last axis as a PyTree like `example`, with the other axes in front."""
    leaves = jax.tree.leaves(example)
    ends = np.cumsum([leaf.size for leaf in leaves])
    parts = [
        vectors[..., end - leaf.size : end].reshape(vectors.shape[:-1] + leaf.shape)[()]
        for leaf, end in zip(leaves, ends, strict=True)
    ]
    return with_leaves(example, parts)


def with_leaves(example: PyTree, leaves: list[PyTree]) -> PyTree:
    """A PyTree with the structure of `example`."""
    return jax.tree.unflatten(jax.tree.structure(example), leaves)


def names(params: PyTree) -> tuple[str, ...]:
    """A name for each entry of the vector, from its leaf's path and its index or pandas label."""
    found = []
    for path, leaf in jax.tree.leaves_with_path(params):
        stem = jax.tree_util.keystr(path, simple=True, separator=".")
        is_named = not isinstance(path[0], jax.tree_util.SequenceKey) if path else _has_labels(leaf)
        axes = leaf.axes if _has_labels(leaf) else [range(size) for size in np.shape(leaf)]
        for entry in itertools.product(*axes):
            index = ",".join(map(str, entry))
            found.append(
                ("" if is_named else "x") + stem + (f"[{index}]" if path and entry else index)
            )
    return tuple(found)


def _has_labels(leaf: PyTree) -> bool:
    return hasattr(leaf, "axes") and all(axis.is_unique for axis in leaf.axes)


def to_plain(node: PyTree) -> PyTree:
    """Any PyTree as arrays in lists and dictionaries, which open without the caller's classes."""
    if _has_labels(node):
        node = OrderedDict(node.items())
    if node is None or isinstance(node, str | int | float):
        return node
    if jax.tree_util.all_leaves([node]):
        return np.asarray(node)
    parts = jax.tree.leaves_with_path(node, is_leaf=lambda part: part is not node)
    keys: list[str | int] = [jax.tree_util.keystr(path, simple=True) for path, _ in parts]
    kind = type(node).__name__ if type(node) in (list, tuple) else "record"
    if type(node) is dict and all(type(key) in (str, int) for key in node):
        kind, keys = "dict", sorted(node)
    elif isinstance(node, Mapping):
        kind = "mapping"
    return {"kind": kind, "keys": keys, "children": [to_plain(child) for _, child in parts]}


def from_plain(data: PyTree) -> PyTree:
    """The inverse of `to_plain`, but that a class of the caller's becomes a named tuple."""
    if not isinstance(data, dict):
        return data
    kind, keys, children = data["kind"], data["keys"], map(from_plain, data["children"])
    if kind == "record":
        return namedtuple("Record", keys, rename=True)(*children)
    if kind in ("list", "tuple"):
        return list(children) if kind == "list" else tuple(children)
    return (dict if kind == "dict" else OrderedDict)(zip(keys, children, strict=True))
