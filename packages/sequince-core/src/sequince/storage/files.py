"""Data-only HDF5 files, and the checkpoint folders made of them.

A file holds one tree of dicts, lists, tuples, strings, numbers, None and arrays. Its attributes
are `format`, `format_version`, `kind` and `checksum`. The dataset `tree` is JSON, and each array
of one or more dimensions is a dataset of its own. Nothing is pickled, so reading runs no code.
"""

import io
import json
import os
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from sequince.arrays import backend
from sequince.errors import CheckpointError

PathLike: TypeAlias = str | os.PathLike[str]

FORMAT = "sequince"
FORMAT_VERSION = 1
_PARTIAL = ".partial"


def write_tree(path: PathLike, kind: str, tree: Any) -> None:
    """Write a file atomically: after a kill or a power cut it is the old file or the new one."""
    import h5py

    arrays: dict[str, Any] = {}
    text = json.dumps(_encode(tree, "", arrays)).encode()
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        file.attrs.update(
            format=FORMAT,
            format_version=FORMAT_VERSION,
            kind=kind,
            checksum=_checksum(text, arrays),
        )
        for name, array in {"tree": np.frombuffer(text, np.uint8), **arrays}.items():
            file[name] = array
    path = Path(path).expanduser()
    partial = path.with_name(path.name + _PARTIAL)
    if not path.parent.is_dir():
        raise CheckpointError(f"Cannot write {path}: there is no folder {path.parent}.")
    try:
        with partial.open("wb") as stream:
            stream.write(image.getbuffer())
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_tree(path: PathLike, kind: str) -> Any:
    """Read a file that `write_tree` wrote. Arrays come back as NumPy arrays."""
    import h5py

    try:
        # Files are replaced and never changed, so a lock could only get in a writer's way.
        with h5py.File(Path(path).expanduser(), "r", locking=False) as file:
            _check_header(path, dict(file.attrs), kind)
            arrays = {name: dataset[()] for name, dataset in file.items()}
            text = arrays.pop("tree").tobytes()
            if _checksum(text, arrays) != file.attrs["checksum"]:
                raise ValueError("its checksum does not match")
            return _decode(json.loads(text), arrays)
    except CheckpointError:
        raise
    except FileNotFoundError as error:
        raise CheckpointError(f"{path} does not exist.") from error
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, AttributeError) as error:
        raise CheckpointError(
            f"{path} is truncated, damaged or not a Sequince file: {error}"
        ) from error


def _check_header(path: PathLike, header: dict[str, Any], kind: str) -> None:
    if header.get("format") != FORMAT:
        raise CheckpointError(f"{path} is an HDF5 file, but Sequince did not write it.")
    if header["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {header['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade sequince-core to open it."
        )
    if header["kind"] != kind:
        raise CheckpointError(f"{path} holds {header['kind']!r} data; expected {kind!r}.")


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


class CheckpointFolder:
    """Immutable segments of history, and a head that says how many of them are complete.

    A segment is written before the head that counts it. So a kill at any moment leaves the last
    head valid, a write costs only what is new, and a reader always sees a prefix of the history.
    """

    def __init__(self, path: PathLike, kind: str) -> None:
        self.path = Path(path).expanduser().absolute()
        self._kind = kind
        self._head_path = self.path / "head.h5"
        self._run = uuid.uuid4().hex
        self._num_segments = 0
        self._head_seen: tuple[int, ...] | None = None

    def exists(self) -> bool:
        """Whether there is a checkpoint here. Anything else at the path is an error."""
        if self._head_path.exists():
            return True
        if self.path.is_file() or (self.path.exists() and any(self._foreign_entries())):
            raise CheckpointError(
                f"{self.path} exists but is not a Sequince checkpoint folder, as it has no "
                "head.h5. Give a path that is new, or an empty folder."
            )
        return False

    def _foreign_entries(self) -> Iterator[Path]:
        # A kill during the very first write leaves these behind, and they are safe to replace.
        first = self._segment_path(0).name
        leftovers = {first, first + _PARTIAL, self._head_path.name + _PARTIAL}
        return (entry for entry in self.path.iterdir() if entry.name not in leftovers)

    def create(self) -> None:
        """Make the folder if need be, so that a bad path fails before any work is done."""
        try:
            if not self.exists():
                self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CheckpointError(f"Cannot make the folder {self.path}: {error}") from error

    def read_head(self) -> Any:
        """The latest head. Later calls of `segments` and `write` carry on from it."""
        if not self.exists():
            raise CheckpointError(f"There is no checkpoint at {self.path}.")
        self._head_seen = self._head_version()
        head = read_tree(self._head_path, self._kind)
        self._run, self._num_segments = head["run"], head["num_segments"]
        return head["data"]

    def segments(self) -> Iterator[Any]:
        """The segments that the head counts, oldest first."""
        for index in range(self._num_segments):
            segment = read_tree(self._segment_path(index), f"{self._kind} segment")
            if (segment["run"], segment["index"]) != (self._run, index):
                raise CheckpointError(f"{self._segment_path(index)} belongs to another run.")
            yield segment["data"]

    def write(self, head: Any, segment: Any = None) -> None:
        """Replace the head, after appending `segment` if there is one."""
        if self._head_seen is None and not self.exists():
            self.create()
        elif self._head_seen != self._head_version():
            raise CheckpointError(
                f"Another run has written to {self.path}. Give each run a path of its own."
            )
        num_segments = self._num_segments + (segment is not None)
        if segment is not None:
            record = {"run": self._run, "index": self._num_segments, "data": segment}
            write_tree(self._segment_path(self._num_segments), f"{self._kind} segment", record)
        record = {"run": self._run, "num_segments": num_segments, "data": head}
        write_tree(self._head_path, self._kind, record)
        self._num_segments, self._head_seen = num_segments, self._head_version()

    def _head_version(self) -> tuple[int, ...]:
        status = self._head_path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size

    def _segment_path(self, index: int) -> Path:
        return self.path / f"segment-{index:06d}.h5"
