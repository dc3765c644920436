"""Unpacking an archive that may be damaged, or not what it claims to be."""

import gzip
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO

from tqdm import tqdm
from typing_extensions import Self

from domainbed_icrm.errors import UserError

MAX_MEMBERS = 5_000_000
CHUNK = 2**20

#: A name in the archive, its size once unpacked, and its content.
Member = tuple[str, int, IO[bytes]]


def unpack(archive: Path, folder: Path, limit: int, source: str) -> None:
    """Write the files of a zip or tar under `folder`. Messages call the archive `source`."""
    total = 0
    with _reading(source):
        members = _zip_members(archive) if _is_zip(archive) else _tar_members(archive, source)
        for count, (name, size, content) in enumerate(
            tqdm(members, "Unpacking", unit=" files", disable=None), start=1
        ):
            # This class reads both kinds of separator, and drive letters.
            inside = PureWindowsPath(name)
            if inside.anchor or ".." in inside.parts or not inside.parts:
                raise UserError(f"{source} holds {name!r}, which lies outside its folder.")
            total += size
            if total > limit or count > MAX_MEMBERS:
                raise _too_large(source, limit)
            path = folder.joinpath(*inside.parts)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                shutil.copyfileobj(content, file, CHUNK)


def gunzip(archive: Path, path: Path, limit: int, source: str) -> None:
    with _reading(source), gzip.open(archive) as content, path.open("wb") as file:
        while chunk := content.read(CHUNK):
            if file.tell() + len(chunk) > limit:
                raise _too_large(source, limit)
            file.write(chunk)


def _too_large(source: str, limit: int) -> UserError:
    return UserError(
        f"{source} expands past the limit of {limit:,} bytes or {MAX_MEMBERS:,} files."
    )


@contextmanager
def _reading(source: str) -> Iterator[None]:
    damage = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError)
    try:
        yield
    except (*damage, RuntimeError, OSError) as error:  # RuntimeError: an encrypted zip.
        if getattr(error, "errno", None):  # The disk's fault, not the archive's.
            raise
        cause = str(error).partition("\n")[0].rstrip(":")
        raise UserError(f"{source} is cut short, damaged, or not an archive ({cause}).") from error


def _is_zip(archive: Path) -> bool:
    with archive.open("rb") as file:
        return file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")


def _zip_members(archive: Path) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as opened:
        for info in opened.infolist():
            if not info.is_dir():
                with opened.open(info) as content:
                    yield info.filename, info.file_size, content


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or broken header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, opened: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(opened)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(error) from error


def _tar_members(archive: Path, source: str) -> Iterator[Member]:
    with tarfile.open(archive, tarinfo=_StrictHeader) as opened:
        for info in opened:
            if info.isfile() and (content := opened.extractfile(info)):
                yield info.name, info.size, content
            elif not info.isdir():
                raise UserError(f"{source} holds {info.name!r}, which is a link or a device.")
        if opened.fileobj:  # gzip checks its CRC only on reaching the end.
            opened.fileobj.read(CHUNK)
