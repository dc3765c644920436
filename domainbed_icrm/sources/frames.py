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
#: decimal sign -> a number with it, and maybe with the other sign between thousands
_NUMBERS = {
    sign: re.compile(rf"[-+]?(\d+|[1-9]\d{{0,2}}(\{other}\d{{3}})+)(\{sign}\d+)?([eE][-+]?\d+)?")
    for sign, other in (".,", ",.")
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
    del text
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)
            frame = pd.read_csv(
                body,
                sep=header.delimiter,
                names=range(width + 1),  # One more catches a row that is too long.
                index_col=False,
                dtype=dict.fromkeys(header.columns.values(), object),
                decimal=dict.get(hparams, "decimal") or ".",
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


def with_decimal_commas(
    frame: pd.DataFrame, categorical: Collection[str], hparams: Hparams, source: str
) -> pd.DataFrame:
    """Columns such as 0,5 or 1,234.5 as numbers. 1,234 alone has two readings."""
    decimal, changed = hparams["decimal"], {}
    for name, column in frame.items():
        if name in categorical or pd.api.types.is_numeric_dtype(column):
            continue
        values, misfits = cells.numbers_and_misfits(column)
        filled = column[misfits | pd.notna(values)].astype(str).str.strip()
        distinct = filled.unique()
        signs = [
            sign
            for sign in (decimal or ".,")
            if (misfits.any() or decimal == ",") and all(map(_NUMBERS[sign].fullmatch, distinct))
        ]
        if len(signs) > 1:
            raise UserError(
                f"{cells.cell(column, int(misfits.argmax()), source)}, which may be a fraction or "
                'thousands. Name the decimal sign, as in "decimal": ",".'
            )
        for sign in signs:
            plain = {
                text: text.replace(".,".replace(sign, ""), "").replace(sign, ".")
                for text in distinct
            }
            changed[name] = filled.map(plain).astype(float).reindex(frame.index)
    return pd.DataFrame({name: changed.get(name, column) for name, column in frame.items()})
