"""Moves saved files to and from paths and file objects. csrc/engine/file.h knows their layout."""

import contextlib
import io
import os
import secrets
import shutil
from collections.abc import Iterator
from typing import IO, Any

from dilconv._runtime.host import ArgumentError
from dilconv._runtime.library import native

Place = str | os.PathLike[str] | IO[bytes]

_PIECE_BYTES = 1 << 24


def is_path(place: Any, method: str) -> bool:
    """Raises unless it is a path, or else a binary file with this method."""
    if isinstance(place, str | os.PathLike):
        return True
    if isinstance(place, io.TextIOBase) or not hasattr(place, method):
        raise TypeError(
            f"path must be a string, a Path or a file in binary mode, got {type(place).__name__}"
        )
    return False


def write(place: Any, data: bytes) -> None:
    if is_path(place, "write"):
        with _replacing(os.fsdecode(place)) as file:
            file.write(data)
        return
    done = place.write(data)
    while isinstance(place, io.RawIOBase) and done < len(data):  # it may take only a part
        done += place.write(memoryview(data)[done:])


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[IO[bytes]]:
    """A new file that takes the path's place once it is whole."""
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device must stay one
        with open(path, "wb") as file:
            yield file
        return
    target = os.path.realpath(path)  # a link keeps pointing at it
    draft = os.path.join(os.path.dirname(target), f".dilconv-{secrets.token_hex(8)}")
    try:
        with open(draft, "xb") as file:
            if os.path.exists(target):
                open(target, "ab").close()  # a read-only file is not to be replaced
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None  # the draft's name would puzzle
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def read(place: Any) -> bytes:
    """Stops one byte past the size that the header states, and at once if it is no header."""
    with open(place, "rb") if is_path(place, "read") else contextlib.nullcontext(place) as file:
        header = _read_up_to(file, native.FILE_HEADER_BYTES)
        return header + _read_up_to(file, native.stated_file_size(header) + 1 - len(header))


def _read_up_to(file: IO[bytes], count: int) -> bytes:
    """In pieces, since a file object sets aside all the memory that it is asked for."""
    pieces = []
    while count > 0 and (piece := file.read(min(count, _PIECE_BYTES))):
        pieces.append(piece)
        count -= len(piece)
    return b"".join(pieces)


def damaged(why: str) -> ArgumentError:
    return ArgumentError(f"the file is damaged: {why}")
