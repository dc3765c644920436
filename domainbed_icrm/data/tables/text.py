"""Reading CSV files as people and spreadsheets save them."""

import csv
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from domainbed_icrm.errors import UserError

MAX_BYTES = 2**30
OTHER_ENCODING = 'Save it as CSV in UTF-8, or name its encoding, as in "encoding": "cp1251".'
#: The first bytes of files that people take for tables, with the way on.
_OTHER_FORMATS = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet or an archive, not text. Save it as CSV",
    (b"MATLAB",): "a MATLAB file. Read it with scipy.io.loadmat, and use Domains.from_arrays",
}


def read_text(path: Path, encoding: str | None = None) -> str:
    """Unless `encoding` says otherwise: UTF-8, UTF-16, or the Western code page of Windows."""
    from bs4 import UnicodeDammit

    raw = _read_bytes(path)
    refuse_other_formats(path, raw)
    try:
        if encoding:
            text = raw.decode(encoding)
        else:
            text = UnicodeDammit(raw, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    except (LookupError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. {OTHER_ENCODING}") from error
    if "\0" in text:
        raise UserError(f"{path} is not text in a known encoding. {OTHER_ENCODING}")
    return text.removeprefix("\ufeff").removesuffix("\x1a")


def refuse_other_formats(path: Path, start: bytes) -> None:
    for marks, what in _OTHER_FORMATS.items():
        if start.startswith(marks):
            raise UserError(f"{path} is {what}.")


def _read_bytes(path: Path) -> bytes:
    content = io.BytesIO()
    try:
        check_size(path, path.stat().st_size)
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            while part := file.read(2**22):
                content.write(part)
                check_size(path, content.tell())
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {path}: {cause}.") from error
    return content.getvalue()


def check_size(path: Path, n_bytes: int) -> None:
    if n_bytes > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES >> 30} GiB, the limit for a table.")


def rows(path: Path, text: str, delimiter: str = ",") -> Iterator[tuple[int, list[str]]]:
    """The line number and trimmed cells of each row that is not blank."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip().strip("\ufeff\u200b") for cell in row]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Is a quote left open?") from error
