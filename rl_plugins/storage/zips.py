"""Reading and writing arrays in zips that may be corrupt. Sizes are validated before any allocation."""

import contextlib
import functools
import io
import math
import os
import pickle
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from rl_plugins.errors import ModelFileError

# Our files are uncompressed. This allows for one that a user has recompressed.
MAX_EXPANSION = 2**30
# An empty array takes no space in the file, however long its other axes are.
MAX_EMPTY_CELLS = 2**26
MAGIC = np.lib.format.magic(1, 0)
# Small enough that a chunk is still in the CPU cache when its checksum is computed.
CHUNK_BYTES = 2**18

_CORRUPTION_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    AssertionError,
    RuntimeError,
    SyntaxError,
    EOFError,
    OSError,
    pickle.UnpicklingError,
    struct.error,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


@contextlib.contextmanager
def wrap_file_errors(subject: str) -> Iterator[None]:
    """Raise any error that corrupt data causes in the block as a ModelFileError that names `subject`."""
    try:
        yield
    except ModelFileError:
        raise
    except MemoryError as error:  # The file may be valid, so it must not be reported as corrupt.
        raise MemoryError(f"there is not enough memory to load {subject}: {error}") from error
    except _CORRUPTION_ERRORS as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error) or type(error).__name__
        raise ModelFileError(f"cannot load {subject}: {cause}") from error


def get_file_size(file: Path | IO[bytes]) -> int:
    return file.stat().st_size if isinstance(file, Path) else file.seek(0, os.SEEK_END)


def validate_expansion(
    archive: zipfile.ZipFile, file_size: int, max_expansion: float = MAX_EXPANSION
) -> None:
    """Raise ValueError if the members exceed `file_size` by more than `max_expansion` bytes when unpacked.

    The comparison is with the file's actual size, since members can overlap or understate their packed size.
    """
    members = archive.infolist()
    if sum(member.file_size for member in members) - file_size > max_expansion:
        raise ValueError(f"it would grow by more than {max_expansion:,} bytes if unpacked")
    # zipfile decompresses the other methods with no limit on the output.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise ValueError("it is compressed by a method other than deflate")


def write_array(archive: zipfile.ZipFile, name: str, array: np.ndarray) -> None:
    """Write `array` as the .npy member `name`, without the copy that NumPy makes for a zip member."""
    array = np.asarray(array, order="C")
    with archive.open(name, "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, np.lib.format.header_data_from_array_1_0(array))
        for chunk in _iterate_chunks(array):
            member.write(chunk)


def read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Read the .npy member `name`, after validating its header against its size."""
    with archive.open(name) as member:
        prefix = member.read(len(MAGIC) + 2)
        if not prefix.startswith(MAGIC):
            raise ValueError(f"{name} is not an array in version 1.0 of NumPy's format")
        shape, fortran_order, dtype = _parse_header(
            prefix[-2:] + member.read(int.from_bytes(prefix[-2:], "little"))
        )
        data_size = archive.getinfo(name).file_size - member.tell()
        if dtype.hasobject:
            raise ValueError(f"{name} holds a pickle, which could run code")
        cell_count = math.prod(filter(None, shape))
        if math.prod(shape) * dtype.itemsize != data_size or cell_count > data_size + MAX_EMPTY_CELLS:
            raise ValueError(f"{name} claims the shape {shape}, and holds {data_size:,} bytes")
        array = np.empty(shape[::-1] if fortran_order else shape, dtype)
        # This reads to the member's end, which is where zipfile compares the checksum.
        for chunk in _iterate_chunks(array):
            chunk[:] = member.read(len(chunk))
        return array.T if fortran_order else array


@functools.lru_cache(maxsize=256)
def _parse_header(text: bytes) -> tuple:
    """Return the shape, order and dtype. It is cached, since parsing is slower than reading a small array."""
    return np.lib.format.read_array_header_1_0(io.BytesIO(text))


def _iterate_chunks(array: np.ndarray) -> Iterator[memoryview]:
    """Return writable views of the bytes of a contiguous `array`, of up to CHUNK_BYTES each."""
    data = array.reshape(-1).view(np.uint8).data
    return (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))
