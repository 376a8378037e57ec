"""Data-only HDF5 files.

A file holds one tree of dicts, lists, tuples, strings, numbers, None and arrays. Its attributes
are `format`, `format_version`, `kind` and `checksum`. The dataset `tree` is JSON, and each array
of one or more dimensions is a dataset of its own. Nothing is pickled, so reading runs no code.
"""

import io
import json
import os
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from sequince.arrays import backend
from sequince.errors import CheckpointError

PathLike: TypeAlias = str | os.PathLike[str]
Migration: TypeAlias = Callable[[Any], Any]
"""From a tree of an earlier format to the same data as this release writes it."""

FORMAT = "sequince"
FORMAT_VERSION = 2
PARTIAL = ".partial"
"""The suffix of a file that is still being written."""
_SECONDS_BEFORE_RETRIES = (0.01, 0.03, 0.1, 0.3, 1, 3, 10)


def write_tree(path: PathLike, kind: str, tree: Any) -> int:
    """Write a file atomically: after a kill or a power cut it is the old file or the new one.

    Args:
        path: The file, in a folder that exists.
        kind: What the file holds, such as "SMC result". A reader must ask for the same.
        tree: Numeric arrays, numbers, strings and None, in plain dicts, lists and tuples.

    Returns:
        The checksum of the tree.
    """
    import h5py

    arrays: dict[str, Any] = {}
    text = json.dumps(_encode(tree, "", arrays)).encode()
    checksum, image = _checksum(text, arrays), io.BytesIO()
    with h5py.File(image, "w") as file:
        file.attrs.update(
            format=FORMAT, format_version=FORMAT_VERSION, kind=kind, checksum=checksum
        )
        for name, array in {"tree": np.frombuffer(text, np.uint8), **arrays}.items():
            file[name] = array
    path = Path(path).expanduser()
    if not path.parent.is_dir():
        raise CheckpointError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.is_dir():
        raise CheckpointError(f"Cannot write {path}: it is a folder. Give the name of a file.")
    # Two jobs that save to one path must not write into each other's unfinished file.
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        with partial.open("wb") as stream:
            stream.write(image.getbuffer())
            stream.flush()
            os.fsync(stream.fileno())
        _replace(partial, path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise
    _sync_folder(path.parent)
    return checksum


def _replace(source: Path, target: Path) -> None:
    # Windows refuses to replace a file for as long as a reader has it open.
    for seconds in _SECONDS_BEFORE_RETRIES:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(seconds)
    source.replace(target)


def _sync_folder(folder: Path) -> None:
    # A rename survives a power cut only once its folder is synced, which not every system offers.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_tree(path: PathLike, kind: str, from_format_1: Migration | None = None) -> Any:
    """Read a file that `write_tree` wrote. Arrays come back as NumPy arrays.

    Args:
        path: The file.
        kind: What it must hold.
        from_format_1: Applied to the tree if the file has format version 1.
    """
    return read_with_checksum(path, kind, from_format_1)[0]


def read_with_checksum(
    path: PathLike, kind: str, from_format_1: Migration | None = None
) -> tuple[Any, int]:
    """What `read_tree` returns, and what `write_tree` did."""
    from h5py import h5d, h5s

    with _opened(path, kind) as (file, header):
        arrays = {}
        for name in file:
            # On a small array, `file[name][()]` takes several times as long.
            dataset = h5d.open(file.id, name.encode())
            arrays[name] = np.empty(dataset.shape, dataset.dtype)
            dataset.read(h5s.ALL, h5s.ALL, arrays[name])
        text = arrays.pop("tree").tobytes()
        if _checksum(text, arrays) != header["checksum"]:
            raise ValueError("its checksum does not match")
        tree = _decode(json.loads(text), arrays)
    tree = from_format_1(tree) if from_format_1 and header["format_version"] == 1 else tree
    return tree, header["checksum"]


def read_header(path: PathLike) -> dict[str, Any]:
    """A file's attributes, such as "kind" and "checksum", without reading its data."""
    with _opened(path, None) as (_, header):
        return header


@contextmanager
def _opened(path: PathLike, kind: str | None) -> Iterator[tuple[Any, dict[str, Any]]]:
    import h5py

    try:
        # Given a stream, HDF5 takes no lock and ignores other handles that are open on the file.
        with Path(path).expanduser().open("rb") as stream, h5py.File(stream, "r") as file:
            _check_header(path, header := dict(file.attrs), kind)
            yield file, header
    except CheckpointError:
        raise
    except FileNotFoundError as error:
        raise CheckpointError(f"{path} does not exist.") from error
    except (PermissionError, IsADirectoryError) as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, AttributeError) as error:
        raise CheckpointError(
            f"{path} is truncated, damaged or not a Sequince file: {error}"
        ) from error


def _check_header(path: PathLike, header: dict[str, Any], kind: str | None) -> None:
    if header.get("format") != FORMAT:
        raise CheckpointError(f"{path} is an HDF5 file, but Sequince did not write it.")
    if header["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {header['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade sequince-core to open it."
        )
    if kind not in (header["kind"], None):
        raise CheckpointError(
            f"{path} holds {header['kind']!r} data; expected {kind!r}. Try sequince.load."
        )


def _checksum(text: bytes, arrays: dict[str, Any]) -> int:
    checksum = zlib.crc32(text)
    for name in sorted(arrays):
        array = np.ascontiguousarray(arrays[name])
        checksum = zlib.crc32(f"{array.dtype.str}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return checksum


def _encode(node: Any, where: str, arrays: dict[str, Any]) -> Any:
    if isinstance(node, str) or node is None or type(node) in (bool, int, float):
        return node
    if type(node) is dict and all(isinstance(key, str | int) for key in node):
        return {"dict": [[k, _encode(part, f"{where}.{k}", arrays)] for k, part in node.items()]}
    if type(node) in (list, tuple):
        parts = [_encode(part, f"{where}.{index}", arrays) for index, part in enumerate(node)]
        return {type(node).__name__: parts}
    if backend.is_array(node) and (array := backend.to_numpy(node)).dtype.kind in "biuf":
        if array.ndim == 0:
            return {"scalar": [array.dtype.name, array.item()]}
        name = f"{len(arrays)}{where}".replace("/", "_")
        arrays[name] = array
        # The layout decides the order of sums, so it is part of resuming to the same bits.
        return {"array": [name, "F" if array.flags.fnc else "C"]}
    raise CheckpointError(
        f"Cannot save {where.lstrip('.')}, a {type(node).__name__}. Only numeric arrays, numbers, "
        "strings and None can be saved, in plain dicts, lists and tuples."
    )


def _decode(node: Any, arrays: dict[str, Any]) -> Any:
    match node:
        case {"dict": items}:
            return {key: _decode(part, arrays) for key, part in items}
        case {"list": parts}:
            return [_decode(part, arrays) for part in parts]
        case {"tuple": parts}:
            return tuple(_decode(part, arrays) for part in parts)
        case {"scalar": [dtype, value]}:
            return np.dtype(dtype).type(value)
        case {"array": [name, order]}:
            return np.asarray(arrays[name], order=order)
    return node
