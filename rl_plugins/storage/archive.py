"""The container of our files: a zip of one JSON document and the .npy arrays that it refers to."""

import contextlib
import json
import math
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from rl_plugins.errors import ModelFileError
from rl_plugins.storage.atomic import open_atomic
from rl_plugins.storage.values import decode_value, encode_value
from rl_plugins.storage.zips import (
    get_file_size,
    read_array,
    validate_expansion,
    wrap_file_errors,
    write_array,
)

type PathOrFile = str | os.PathLike | IO[bytes]

DOCUMENT_NAME = "contents.json"
MODEL_FORMAT, REPLAY_FORMAT, UNKNOWN_FORMAT = "rl_plugins model", "rl_plugins replay", "foreign"
# Parsed JSON can take thirty times its size in memory, so a larger document must be stored uncompressed.
MAX_DOCUMENT_BYTES = 2**24


def write_archive(destination: PathOrFile, file_format: str, version: int, fields: dict[str, Any]) -> None:
    """Write `fields` to `destination`, atomically if it is a path.

    Raise FileExistsError instead of replacing a file of another format.
    """
    if isinstance(destination, str | os.PathLike):
        destination = add_default_suffix(destination, file_format)
        if (existing_format := detect_format(destination)) not in (None, file_format):
            raise FileExistsError(
                f"{destination} holds {_describe_format(existing_format)}, not "
                f"{_describe_format(file_format)}: choose another path"
            )
    arrays: dict[str, np.ndarray] = {}
    document = {"format": file_format, "version": version}
    document |= {name: encode_value(value, arrays) for name, value in fields.items()}
    opener = (
        open_atomic(destination) if isinstance(destination, Path) else contextlib.nullcontext(destination)
    )
    with opener as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(DOCUMENT_NAME, json.dumps(document))
        for name, array in arrays.items():
            write_array(archive, name, array)


class ArchiveReader(contextlib.AbstractContextManager):
    """A reader of one `file_format`, up to `max_version`. It reads a field's arrays only on request."""

    def __init__(self, source: PathOrFile, file_format: str, max_version: int) -> None:
        if isinstance(source, str | os.PathLike):
            source = find_file(source, file_format)
        self.path = source if isinstance(source, Path) else None
        self.keep_open = False  # If set, `__exit__` does not close the file, and the caller must.
        self.name = str(source) if isinstance(source, Path) else "the file"
        try:
            self._archive = zipfile.ZipFile(source)
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise ModelFileError(
                f"{self.name} is not a complete {file_format} file ({error}). Pickles are never loaded, "
                "since they can run code"
            ) from None
        try:
            self._document = self._read_document(file_format, max_version, get_file_size(source))
        except BaseException:
            self._archive.close()
            raise

    def __exit__(self, *_: object) -> None:
        if not self.keep_open:
            self.close()

    @property
    def version(self) -> int:
        return self._document["version"]

    def __contains__(self, name: str) -> bool:
        return name in self._document

    def close(self) -> None:
        self._archive.close()

    @contextlib.contextmanager
    def read_field(self, name: str, *default: Any) -> Iterator[Any]:
        """Yield the value of field `name`, or `default` if one is given and the file lacks the field.

        An error inside the `with` block is raised as a ModelFileError that names the field.
        """
        unread_members = set(self._archive.namelist())

        def read_array_once(member: str) -> np.ndarray:
            unread_members.remove(member)  # A short document could otherwise request unlimited copies.
            return read_array(self._archive, member)

        with wrap_file_errors(f'field "{name}" of {self.name}'):
            yield (
                default[0]
                if default and name not in self
                else decode_value(self._document[name], read_array_once)
            )

    def _read_document(self, file_format: str, max_version: int, file_size: int) -> dict[str, Any]:
        """Return the JSON document, after validating the zip's members, the format and the version."""
        members = self._archive.infolist()
        if is_sb3_archive(self._archive):
            raise ModelFileError(f"{self.name} is a model of Stable-Baselines3, not a {file_format} file")
        for member in members:
            if member.filename != DOCUMENT_NAME and not member.filename.endswith(".npy"):
                raise ModelFileError(f"{self.name} is not a {file_format} file: it holds {member.filename!r}")
        with wrap_file_errors(self.name):
            validate_expansion(self._archive, file_size)
        with wrap_file_errors(f"{DOCUMENT_NAME} of {self.name}"):
            if self._archive.getinfo(DOCUMENT_NAME).file_size > max(file_size, MAX_DOCUMENT_BYTES):
                raise ValueError(f"it unpacks to more than the limit of {MAX_DOCUMENT_BYTES:,} bytes")
            document = json.loads(self._archive.read(DOCUMENT_NAME))
            if document["format"] != file_format:
                raise ValueError(f"its format is {document['format']!r}, not {file_format!r}")
            if (version := document["version"]) not in range(1, max_version + 1):
                raise ValueError(
                    f"its version is {version!r} and this release reads up to {max_version}: "
                    "a newer rl_plugins may open it"
                )
        return document


def is_sb3_archive(archive: zipfile.ZipFile) -> bool:
    return "_stable_baselines3_version" in archive.namelist()


def detect_format(path: Path) -> str | None:
    """Return the format of the file at `path`, or None if it is missing, empty or a corrupt zip."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        header = file.read(256)
        if not header.startswith(b"PK"):
            # SB3 pickles its replay buffers, and a pickle begins with the name of its class.
            return (
                None
                if not header
                else REPLAY_FORMAT
                if header[0] == 0x80 and b"Buffer" in header
                else UNKNOWN_FORMAT
            )
        with (
            contextlib.suppress(ModelFileError),
            wrap_file_errors(str(path)),
            zipfile.ZipFile(file) as archive,
        ):
            if DOCUMENT_NAME not in archive.namelist():
                return MODEL_FORMAT if is_sb3_archive(archive) else UNKNOWN_FORMAT
            validate_expansion(archive, get_file_size(path), math.inf)
            with archive.open(DOCUMENT_NAME) as document:
                match = re.search(rb'"format":\s*"([\w ]+)"', document.read(256))
            return match[1].decode() if match else UNKNOWN_FORMAT
    return None


def find_file(path: str | os.PathLike, file_format: str = MODEL_FORMAT) -> Path:
    """Return the existing file that was saved as `path`, trying the default suffixes.

    Earlier releases gave replay buffers the suffix ".zip" too.
    """
    default_path = add_default_suffix(path, file_format)
    suffixed_paths = [Path(f"{os.fspath(path)}{suffix}") for suffix in (".zip", default_path.suffix)]
    existing_paths = list(filter(Path.is_file, dict.fromkeys([default_path, Path(path), *suffixed_paths])))
    if not existing_paths:
        raise FileNotFoundError(f"there is no file {default_path}")
    if len(existing_paths) == 1:
        return existing_paths[0]
    matching_paths = (each for each in existing_paths if _is_archive_of_format(each, file_format))
    return next(matching_paths, existing_paths[0])


def _is_archive_of_format(path: Path, file_format: str) -> bool:
    return zipfile.is_zipfile(path) and detect_format(path) == file_format


def add_default_suffix(path: str | os.PathLike, file_format: str) -> Path:
    """Give a `path` without a suffix SB3's default: ".pkl" for a replay buffer, and otherwise ".zip"."""
    return (
        Path(path)
        if Path(path).suffix
        else Path(f"{Path(path)}{'.pkl' if file_format == REPLAY_FORMAT else '.zip'}")
    )


def _describe_format(file_format: str) -> str:
    """Return the format as a noun phrase for error messages."""
    name = file_format.removeprefix("rl_plugins ")
    return "something else" if file_format == UNKNOWN_FORMAT else name if name.endswith("s") else f"a {name}"
