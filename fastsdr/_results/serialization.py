"""Write and read versioned state, as a checkpoint file or inside a pickle.

A checkpoint is an `.npz` archive of plain arrays and a JSON header, with no pickle inside.
"""

import io
import json
import os
import stat
import sys
import uuid
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from . import migrations
from .state import State

type PathOrFile = str | os.PathLike[str] | IO[bytes]

FORMAT_NAME = "fastsdr"
FORMAT_VERSION = 3  # The version that is written, and the highest that can be read.
NEW_FILE_MODE = 0o666  # The permissions of a new checkpoint before the umask applies, as for `open`.


class Codec(NamedTuple):
    """The conversion between the instances of one class and their stored state."""

    type_tag: str  # Identifies the class in a checkpoint and in the migrations.
    serialize: Callable[[Any], State]
    restore: Callable[[Any, State], None]  # Initializes an empty instance in place.


_codecs: dict[type, Codec] = {}


def register_codec(cls: type, codec: Codec) -> None:
    """Use `codec` to store the instances of `cls` and of its subclasses."""
    _codecs[cls] = codec


def _get_codec(instance: object) -> Codec:
    """Return the codec of the nearest class of `instance` that has one."""
    for cls in type(instance).__mro__:
        if cls in _codecs:
            return _codecs[cls]
    raise TypeError(f"{type(instance).__name__} has no registered codec, so it cannot be stored")


def _make_header() -> State:
    """Return the name and version of the format, and the version of the library."""
    return {"format": FORMAT_NAME, "version": FORMAT_VERSION, "library_version": sys.modules["fastsdr"].__version__}


def _check_version(header: State, source_name: str) -> None:
    """Raise ValueError, naming `source_name`, if `header` has a format version above `FORMAT_VERSION`."""
    if header["version"] > FORMAT_VERSION:
        writer = f" (written by fastsdr {header['library_version']})" if "library_version" in header else ""
        raise ValueError(
            f"{source_name} has format version {header['version']}, newer than {FORMAT_VERSION}{writer};"
            " upgrade fastsdr to read it"
        )


def wrap_pickle_state(state: State) -> State:
    """Return `state` under a version header, as the value of `__getstate__`."""
    return _make_header() | {"fields": state}


def unwrap_pickle_state(type_tag: str, pickled: State) -> State:
    """Return the state in `pickled`, the argument of `__setstate__`, migrated to the current format."""
    if pickled.get("format") != FORMAT_NAME:
        return migrations.migrate_unversioned_pickle(type_tag, pickled)
    _check_version(pickled, "the pickle")
    return migrations.migrate_state(type_tag, pickled["version"], pickled["fields"])


class Serializable:
    """Base class whose instances pickle as the versioned state that their registered codec defines."""

    def __getstate__(self) -> State:
        return wrap_pickle_state(_get_codec(self).serialize(self))

    def __setstate__(self, pickled: State) -> None:
        codec = _get_codec(self)
        codec.restore(self, unwrap_pickle_state(codec.type_tag, pickled))


def describe_file(path: PathOrFile) -> str:
    """Return the name of `path` for an error message."""
    return str(path if isinstance(path, str | os.PathLike) else getattr(path, "name", "the file object"))


def _check_binary_file(file: object, method_name: str) -> None:
    """Raise TypeError unless `file` is a binary file object with the method `method_name`."""
    if isinstance(file, io.TextIOBase) or not hasattr(file, method_name):
        raise TypeError(f"path must be a str, a path-like or a binary file object, not {type(file).__name__}")


def _write_archive(file: IO[bytes], type_tag: str, state: State) -> None:
    """Write the arrays of `state` to `file` as archive members, and its other values in the JSON header."""
    arrays: State = {key: value for key, value in state.items() if isinstance(value, np.ndarray)}
    plain_values = {key: value for key, value in state.items() if key not in arrays}
    header = json.dumps(_make_header() | {"type": type_tag, "arrays": list(arrays), "fields": plain_values})
    np.savez(file, allow_pickle=False, header=np.array(header), **arrays)


def _replace_file(target: Path, type_tag: str, state: State) -> None:
    """Write a checkpoint to a temporary file and rename it to `target`, so that a crash leaves the old file intact."""
    try:
        existing_mode = stat.S_IMODE(target.stat().st_mode)
    except FileNotFoundError:
        existing_mode = None
    # Permissions are checked only when a file is opened, so they must be restricted from its creation.
    creation_mode = NEW_FILE_MODE if existing_mode is None else existing_mode
    temporary_path = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, creation_mode)) as file:
            _write_archive(file, type_tag, state)
            file.flush()
            os.fsync(file.fileno())
        if existing_mode is not None:
            temporary_path.chmod(existing_mode)  # Restore any bits that the umask removed.
        temporary_path.replace(target)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_checkpoint(path: PathOrFile, instance: Serializable) -> None:
    """Write `instance` to `path`. An existing file is replaced atomically and keeps its permissions."""
    codec = _get_codec(instance)
    state = codec.serialize(instance)
    if not isinstance(path, str | os.PathLike):
        _check_binary_file(path, "write")
        _write_archive(path, codec.type_tag, state)
        return
    try:
        _replace_file(Path(path).resolve(), codec.type_tag, state)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None  # `error` names the temporary file.


def _read_archive(file: IO[bytes], file_name: str) -> tuple[str, State]:
    """Return the type tag and the migrated state in the seekable `file`. Errors name `file_name`."""
    try:
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            header = json.loads(archive["header"].item())
            if header["format"] != FORMAT_NAME:
                raise KeyError("format")
            if header["version"] <= FORMAT_VERSION:
                type_tag = migrations.get_type_tag(header)
                state = header["fields"] | {key: archive[key] for key in header["arrays"]}
                state = migrations.migrate_state(type_tag, header["version"], state)
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, OSError, EOFError, RuntimeError) as error:
        raise ValueError(f"{file_name} is not a fastsdr checkpoint, or is truncated or damaged ({error})") from error
    _check_version(header, file_name)
    return type_tag, state


def read_checkpoint(path: PathOrFile) -> tuple[str, State]:
    """Return the type tag and the state in the checkpoint `path`, migrated to the current format."""
    if isinstance(path, str | os.PathLike):
        with open(path, "rb") as file:
            return _read_archive(file, describe_file(path))
    _check_binary_file(path, "read")
    is_seekable = hasattr(path, "seekable") and path.seekable()  # A zip archive is read from its end.
    return _read_archive(path if is_seekable else io.BytesIO(path.read()), describe_file(path))
