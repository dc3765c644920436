"""A user's CSV or Parquet file as a DataFrame, whose index has the rows' numbers."""

import io
import re
import warnings
from collections.abc import Collection
from itertools import islice
from pathlib import Path

import pandas as pd

from domainbed_icrm.data import cells
from domainbed_icrm.errors import UserError, import_extra
from domainbed_icrm.settings import Hparams
from domainbed_icrm.sources.headings import Wanted, find_header
from domainbed_icrm.sources.tables import check_size, read_text

PARQUET = (".parquet", ".pq")
MAX_ROWS = 20_000_000
#: The header is looked for in this many characters.
HEAD = 2**21
#: decimal sign -> what may stand between thousands, and a number that is written so
_GAPS = {".": r"[,'\s]", ",": r"[.'\s]"}
_NUMBERS = {
    sign: re.compile(
        rf"[-+]?(?=[.,]?\d)(\d+|[1-9]\d{{0,2}}({gap}\d{{3}})+)?([{sign}]\d+)?([eE][-+]?\d+)?"
    )
    for sign, gap in _GAPS.items()
}

#: The frame, and meaning -> position of its column.
Located = tuple[pd.DataFrame, dict[str, int]]


def read_frame(path: Path, wanted: Wanted, hparams: Hparams) -> Located:
    is_parquet = path.suffix.lower() in PARQUET
    frame, found = _parquet(path, wanted) if is_parquet else _csv(path, wanted, hparams)
    if frame.empty:
        raise UserError(f"{path} has a header but no rows.")
    return frame, found


def _parquet(path: Path, wanted: Wanted) -> Located:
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
    frame = frame.reset_index(drop=not any(frame.index.names))
    frame.columns = [str(heading).strip() for heading in frame.columns]
    return frame, wanted.locate(path, list(frame.columns))


def _csv(path: Path, wanted: Wanted, hparams: Hparams) -> Located:
    text = read_text(path, hparams["encoding"])
    header = find_header(path, text[:HEAD], wanted)
    first_line, _ = next(header.body, (0, None))
    if not first_line:
        return pd.DataFrame(), header.columns
    start = sum(map(len, islice(io.StringIO(text[:HEAD], newline=""), first_line - 1)))
    body, width = io.BytesIO(text[start:].encode()), len(header.cells)
    # Where a comma may be the decimal sign, pandas must not take 1.200 for a fraction.
    comma = r'"[-+\d.]+,\d+"' if header.delimiter == "," else r"\d,\d"
    as_text = header.delimiter == ";" or dict.get(hparams, "decimal") or re.search(comma, text)
    del text
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)
            frame = pd.read_csv(
                body,
                sep=header.delimiter,
                names=range(width + 1),  # One more catches a row that is too long.
                index_col=False,
                dtype=object if as_text else dict.fromkeys(header.columns.values(), object),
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
    return frame, header.columns


def with_numbers(
    frame: pd.DataFrame, categorical: Collection[str], decimal: str | None, source: str
) -> pd.DataFrame:
    """Columns such as 0,5 or 1,234.5 as numbers. 1,234 is read as the file's other numbers are."""
    filled, fitting = {}, {}
    for name, column in frame.items():
        if name not in categorical and not pd.api.types.is_numeric_dtype(column):
            values, misfits = cells.numbers_and_misfits(column)
            filled[name] = column[misfits | pd.notna(values)].astype(str).str.strip()
            distinct = filled[name].unique()
            if not all(text.lstrip("-").isdecimal() for text in distinct):
                tried = decimal or ".,"
                fitting[name] = [s for s in tried if all(map(_NUMBERS[s].fullmatch, distinct))]
            if decimal == "," and not fitting.get(name, True) and cells.holds_numbers(column):
                odd = next(text for text in distinct if not _NUMBERS[","].fullmatch(text))
                raise UserError(f"{source}: {odd!r} in {name!r} is no number with a decimal comma.")
    seen = {signs[0] for signs in fitting.values() if len(signs) == 1}
    changed = {}
    for name, signs in fitting.items():
        marked = filled[name].str.contains("[.,]")
        if len(signs) > 1 and len(seen) != 1 and marked.any():
            position = frame.index.get_loc(marked.idxmax())
            raise UserError(
                f"{cells.cell(frame[name], position, source)}, which may be a fraction or "
                'thousands. Name the decimal sign, as in "decimal": ",".'
            )
        if signs:
            sign = min(seen) if len(signs) > 1 and len(seen) == 1 else signs[0]
            plain = {
                t: re.sub(_GAPS[sign], "", t).replace(sign, ".") for t in filled[name].unique()
            }
            changed[name] = filled[name].map(plain).astype(float).reindex(frame.index)
    return pd.DataFrame({name: changed.get(name, column) for name, column in frame.items()})
