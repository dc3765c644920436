"""A user's CSV, Parquet or .npz file, as a dataset. A frame's index has the rows' numbers."""

import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from domainbed_icrm.core.task import as_name
from domainbed_icrm.data.base import UsersFile, data_folder
from domainbed_icrm.data.folders import is_stray
from domainbed_icrm.data.readers import Reader
from domainbed_icrm.errors import NoDataError, UserError, import_extra, listing
from domainbed_icrm.reading.columns import Columns
from domainbed_icrm.reading.csv_files import (
    COMMON,
    ColumnFinder,
    check_size,
    find_header,
    folded,
    read_text,
    refuse_other_formats,
)
from domainbed_icrm.reading.frames import as_frame, column_of, inputs_of, with_one_domain
from domainbed_icrm.reading.groups import RawData, as_names
from domainbed_icrm.reading.reader import read
from domainbed_icrm.reading.routes import of_columns
from domainbed_icrm.reading.rows import RowDataset
from domainbed_icrm.settings import Hparams, ReaderSettings

PARQUET = (".parquet", ".pq")
TABLES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", *PARQUET)
MAX_ROWS, MAX_ARRAY_BYTES = 20_000_000, 2**33
TEXT_HEADINGS = ("text", "sentence", "review", "comment", "content", "x")
ARRAY_NAMES = ("x", "inputs", "features", "signals", "images", "data")
#: The header is looked for in this many characters.
HEAD = 2**21

#: The frame; meaning -> position of its column; and the columns that were a saved frame's index.
Located = tuple[pd.DataFrame, dict[str, int], list[str]]


class TableDomains(UsersFile):
    @staticmethod
    def open(
        root: str | None, test_envs: Sequence[int], hparams: Hparams, stored: Sequence[Reader]
    ) -> RowDataset:
        path = the_file(root, "TableDomains", hparams, TABLES)
        as_text = as_names(ReaderSettings(hparams).categorical_columns)
        if stored and isinstance(stored[0], Columns):
            as_text += stored[0].categorical
        raw = read_table(path, ColumnFinder(COMMON, hparams), hparams, as_text)
        return _read_file(raw, hparams, test_envs, stored)


class TextDomains(UsersFile):
    @staticmethod
    def open(
        root: str | None, test_envs: Sequence[int], hparams: Hparams, stored: Sequence[Reader]
    ) -> RowDataset:
        path = the_file(root, "TextDomains", hparams, TABLES)
        finder = ColumnFinder({"text": TEXT_HEADINGS, **COMMON}, hparams)
        raw = read_table(path, finder, hparams)
        return _read_file(replace(raw, x=raw.keys["text"]), hparams, test_envs, stored)


class ArrayDomains(UsersFile):
    @staticmethod
    def open(
        root: str | None, test_envs: Sequence[int], hparams: Hparams, stored: Sequence[Reader]
    ) -> RowDataset:
        path = the_file(root, "ArrayDomains", hparams, (".npz",))
        arrays, class_names = read_npz(path, ColumnFinder({"x": ARRAY_NAMES, **COMMON}, hparams))
        try:
            x = inputs_of(arrays.pop("x")[1], "x")
            keys = {
                meaning: column_of(values, name, x) for meaning, (name, values) in arrays.items()
            }
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        raw = RawData(path, with_one_domain(keys), x, named=False, is_array=True)
        if class_names is not None:
            raw = replace(raw, class_names=list(map(as_name, class_names.ravel())))
            hparams = hparams | {"task": "classification"}
        return _read_file(raw, hparams, test_envs, stored)


def _read_file(
    raw: RawData, hparams: Hparams, test_envs: Sequence[int], stored: Sequence[Reader]
) -> RowDataset:
    dataset = read(raw, hparams, test_envs, stored)
    columns = ", ".join(f"{meaning} from {key.name!r}" for meaning, key in raw.keys.items())
    dataset.layout = f"{Path(raw.source).name}, with {columns}"
    return dataset


def the_file(root: str | None, dataset: str, hparams: Hparams, endings: tuple[str, ...]) -> Path:
    path = data_folder(root, dataset) / (ReaderSettings(hparams).file or "")
    if path.is_file():
        return path
    if not path.is_dir():
        raise NoDataError(f"{dataset}: there is no {path}.")
    found = sorted(p.name for p in path.iterdir() if p.name.lower().endswith(endings))
    found = [name for name in found if not is_stray(name)]
    if len(found) != 1:
        raise NoDataError(
            f"{dataset} reads one file ({', '.join(endings)}), and {path} has "
            f'{listing(found) or "none"}. Name it in --data_dir, or with "file": "NAME".'
        )
    return path / found[0]


def read_table(
    path: Path, finder: ColumnFinder, hparams: Hparams, as_text: Collection[str] = ()
) -> RawData:
    """In the columns `as_text`, 007 does not become 7."""
    is_parquet = path.suffix.lower() in PARQUET
    found = _parquet(path, finder) if is_parquet else _csv(path, finder, hparams, as_text)
    if found[0].empty:
        raise UserError(f"{path} has a header but no rows.")
    return replace(of_columns(path, *found), is_text=not is_parquet)


def _parquet(path: Path, finder: ColumnFinder) -> Located:
    parquet = import_extra("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(path) as file:
            about = file.metadata
            sizes = (about.row_group(i).total_byte_size for i in range(about.num_row_groups))
            check_size(path, sum(sizes))
            if about.num_rows > MAX_ROWS:
                raise UserError(f"{path} has over {MAX_ROWS:,} rows, which is the limit.")
            frame = file.read().to_pandas()
    except UserError:
        raise
    except (OSError, ValueError, NotImplementedError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from error
    index = [str(name) for name in frame.index.names if name]
    frame = as_frame(frame).reset_index(drop=True)
    return frame, finder.locate(path, list(frame.columns)), index


def _csv(
    path: Path, finder: ColumnFinder, hparams: Hparams, categorical: Collection[str]
) -> Located:
    text = read_text(path, ReaderSettings(hparams).encoding)
    header = find_header(path, text[:HEAD], finder)
    first_line, _ = next(header.body, (0, None))
    if not first_line:
        return pd.DataFrame(), header.columns, []
    start = sum(map(len, islice(io.StringIO(text[:HEAD], newline=""), first_line - 1)))
    width = len(header.cells)
    # pandas 1.5 refuses a single row that is shorter than its names, so that gets a blank one.
    is_one_line = len(text[start:HEAD].strip().splitlines()) == 1
    blank = "\n" + header.delimiter * width if is_one_line else ""
    body = io.BytesIO((text[start:] + blank).encode())
    # Where a comma may be the decimal sign, pandas must not take 1.200 for a fraction.
    comma = r'"[-+\d.]+,\d+"' if header.delimiter == "," else r"\d,\d"
    as_text = header.delimiter == ";" or dict.get(hparams, "decimal") or re.search(comma, text)
    del text
    declared = set(map(folded, categorical))
    exact = [i for i, heading in enumerate(header.cells) if folded(heading) in declared]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)
            frame = pd.read_csv(
                body,
                sep=header.delimiter,
                names=range(width + 1),  # One more catches a row that is too long.
                index_col=False,
                dtype=object
                if as_text
                else dict.fromkeys([*header.columns.values(), *exact], object),
                keep_default_na=False,
                na_values=[""],
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
            )
    except (ValueError, pd.errors.ParserWarning) as error:
        raise UserError(
            f"{path}, counting from line {first_line}: {str(error).strip()}. Is a quote left open, "
            "or does a value without quotes hold the separator?"
        ) from error
    frame.index += first_line
    if (extra := frame.pop(width).notna()).any():
        raise UserError(
            f"{path}, row {extra.idxmax()} has more cells than the header's {width}. "
            "Put quotes round a value that holds the separator."
        )
    keys = [header.columns[meaning] for meaning in ("label", "domain")]
    # Files that were joined repeat the header.
    repeats = (frame[keys] == [header.cells[key] for key in keys]).all(axis=1)
    frame = frame[~repeats & frame.notna().any(axis=1)]
    frame.columns = header.cells
    return frame, header.columns, []


def read_npz(
    path: Path, finder: ColumnFinder
) -> tuple[dict[str, tuple[str, np.ndarray]], np.ndarray | None]:
    """meaning -> its array's name and values; and `class_names`, if it is there."""
    try:
        if not zipfile.is_zipfile(path):
            with path.open("rb") as start:
                refuse_other_formats(path, start.read(8))
            raise ValueError("it is no .npz file")
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_ARRAY_BYTES:
                raise UserError(f"{path} holds over {MAX_ARRAY_BYTES >> 30} GiB, the limit.")
        with np.load(path, allow_pickle=False) as file:
            names = {m: file.files[i] for m, i in finder.locate(path, file.files).items()}
            return {m: (name, file[name]) for m, name in names.items()}, file.get("class_names")
    except UserError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"Cannot read {path}: {error}. Write it with numpy.savez, and turn any array of "
            "objects into one of numbers or texts with astype."
        ) from error
