"""Reading CSV files as people and spreadsheets save them, and which column means what."""

import csv
import gzip
import io
import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from domainbed_icrm.core.records import ROLE_SPELLINGS, Role
from domainbed_icrm.errors import UserError, listing, nearest

MAX_BYTES = 2**30
OTHER_ENCODING = 'Save it as CSV in UTF-8, or name its encoding, as in "encoding": "cp1251".'
#: In the order in which they are tried. UTF-16 needs its byte order mark.
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
#: How files begin that people take for tables, with the way on.
_OTHER_FORMATS = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a spreadsheet or an archive, not text. Save it as CSV",
    rb"MATLAB": "a MATLAB file. Read it with scipy.io.loadmat",
    rb"\$FL[23]": "an SPSS file. Read it with pandas.read_spss",
    rb"<stata_dta>": "a Stata file. Read it with pandas.read_stata",
    rb"(?im)(.*\n)*?@(relation|attribute)\s": "an ARFF file. Read it with scipy.io.arff.loadarff",
    rb"\S+( +\d+:\S+)+ *\r?\n": "in libsvm's format. Read it with sklearn's load_svmlight_file",
    rb'\s*\[?\s*\{\s*"': "JSON. Read it with pandas.read_json (lines=True for .jsonl)",
}
_IN_PYTHON = "Domains.from_frame and Domains.from_arrays take what Python has read."


def read_text(path: Path, encoding: str | None = None) -> str:
    raw = _read_bytes(path)
    refuse_other_formats(path, raw[:100_000])
    try:
        text = raw.decode(encoding or _encoding_of(raw))
    except (LookupError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. {OTHER_ENCODING}") from error
    if "\0" in text:
        raise UserError(f"{path} is not text in a known encoding. {OTHER_ENCODING} {_IN_PYTHON}")
    return text.removeprefix("\ufeff").removesuffix("\x1a")


def _encoding_of(raw: bytes) -> str:
    """The first that fits. A guess by how natural the text looks could misspell a name."""
    fitting = from_bytes(
        raw, threshold=math.inf, cp_isolation=ENCODINGS, preemptive_behaviour=False
    )
    return min((match.encoding for match in fitting), key=ENCODINGS.index, default=ENCODINGS[0])


def refuse_other_formats(path: Path, start: bytes) -> None:
    for mark, what in _OTHER_FORMATS.items():
        if re.match(mark, start):
            raise UserError(f"{path} is {what}. {_IN_PYTHON}")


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


TARGET = "target"
#: meaning -> its usual headings, the preferred one first
COMMON = {
    "label": ("label", "class", "labels", "y", TARGET),
    "domain": ("domain", "environment", "env", "domains", "place"),
    "split": ("split",),
    "order": ("order",),
}
OPTIONAL = ("split", "order")
#: Beside a column that only its heading makes the label, one of these may be the real one.
RIVALS = {"label": ("target",), "class": ("target",), "y": ("target", "outcome", "response")}
DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 50
#: As in Waterbirds and CelebA.
NUMBERED_SPLITS: dict[str, Role] = {"0": "train", "1": "val", "2": "test"}


def option_of(meaning: str) -> str:
    kind = meaning.partition(" ")[0]
    return f"{kind if kind in COMMON else 'input'}_column"


def switched_off(meaning: str, source: Path | str) -> str:
    return f'"{option_of(meaning)}": false' if isinstance(source, Path) else f"{meaning}=False"


def folded(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold()) or heading


@dataclass(frozen=True)
class ColumnFinder:
    """Finds the column of each meaning. Further parts of the domain are "domain 2", and so on."""

    headings: Mapping[str, Sequence[str]]
    #: The hyperparameters, which may name a column, or say with `false` that there is none.
    options: Mapping[str, Any] = field(default_factory=dict)

    def named(self, meaning: str) -> str | bool | None:
        name = self.options.get(option_of(meaning))
        return str(name[int(meaning.partition(" ")[2] or 1) - 1]) if type(name) is list else name

    @property
    def usual(self) -> dict[str, Sequence[str]]:
        parts = self.options.get("domain_column") if "domain" in self.headings else None
        count = len(parts) if isinstance(parts, list) else 1
        return {**self.headings, **{f"domain {n}": () for n in range(2, count + 1)}}

    @property
    def required(self) -> list[str]:
        return [m for m in self.usual if m not in OPTIONAL or self.named(m)]

    def among(self, headings: Sequence[str]) -> dict[str, int]:
        """meaning -> position. A column that is named for one meaning has no other."""
        plain, found = list(map(folded, headings)), {}
        for meaning in self.usual:
            if isinstance(name := self.named(meaning), str) and folded(name) in plain:
                found[meaning] = (
                    headings.index(name) if name in headings else plain.index(folded(name))
                )
        for meaning, names in self.usual.items():
            free = [n for n in names if n in plain and plain.index(n) not in found.values()]
            if self.named(meaning) is None and free:
                found[meaning] = plain.index(free[0])
        return found

    def locate(self, source: Path | str, headings: Sequence[str]) -> dict[str, int]:
        found = self.among(headings)
        if missing := [meaning for meaning in self.required if meaning not in found]:
            raise self._lacking(source, headings, missing)
        for meaning, position in found.items():
            same = [h for h in headings if folded(h) == folded(headings[position])]
            if len(same) > 1 and same.count(self.named(meaning)) != 1:  # type: ignore[arg-type]
                raise UserError(f"{source} has two {meaning} columns. Remove or rename one.")
            if others := [m for m, at in found.items() if at == position and m != meaning]:
                raise UserError(f"{option_of(meaning)} and {option_of(others[0])} name one column.")
        if "label" in found and not self.named("label") and self.options.get("screens_data", True):
            label = headings[found["label"]]
            for other in (h for h in headings if folded(h) in RIVALS.get(folded(label), ())):
                raise UserError(
                    f"{source} has the columns {label!r} and {other!r}, and either may be the "
                    'label. Name it, as in "label_column": "NAME".'
                )
        return found

    def _lacking(
        self, source: Path | str, headings: Sequence[str], missing: list[str]
    ) -> UserError:
        seen = listing([repr(heading[:40]) for heading in headings], 12) or "an empty file"
        if isinstance(name := self.named(missing[0]), str):
            option = option_of(missing[0]) if isinstance(source, Path) else missing[0]
            return UserError(
                f"{option} names {name!r:.60}, but {source} has {seen}.{nearest(name, headings)}"
            )
        *most, last = self.required
        numbers = [h for h in headings if re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?|\?", h)]
        if len(numbers) > len(headings) / 2 and numbers != list(map(str, range(len(numbers)))):
            return UserError(
                f"{source} seems to have no header: it begins with {seen}. Add a first line that "
                f"names the columns, among them {', '.join(most)} and {last}."
            )
        example = ", ".join(f'"{option_of(meaning)}": "NAME"' for meaning in missing)
        return UserError(
            f"{source}: expected the columns {', '.join(most)} and {last}, found {seen}. "
            f"Add or rename: {', '.join(missing)}. Or give the hyperparameters {{{example}}}."
        )


@dataclass(frozen=True)
class Header:
    cells: list[str]
    columns: dict[str, int]
    delimiter: str
    #: The line number and cells of each later row.
    body: Iterator[tuple[int, list[str]]]


def find_header(path: Path, text: str, finder: ColumnFinder) -> Header:
    closest: tuple[tuple[int, int], list[str]] = ((0, 0), [])
    for delimiter in sorted(DELIMITERS, key=text[:10_000].count, reverse=True):
        body = rows(path, text, delimiter)
        for _, cells in islice(body, MAX_TITLE_ROWS + 1):
            found = finder.among(cells)
            if all(meaning in found for meaning in finder.required):
                return Header(cells, finder.locate(path, cells), delimiter, body)
            if (likeness := (len(found), len(cells) > 1)) > closest[0] or not closest[1]:
                closest = (likeness, cells)
    finder.locate(path, closest[1])
    raise AssertionError("`locate` refuses a header that lacks a column.")


def roles_of(
    source: Path | str, values: Sequence[str], place: Callable[[str], str]
) -> dict[str, Role]:
    """The role of each of a split column's distinct values."""
    numbers = {value: value.removesuffix(".0") for value in values}
    if set(numbers.values()) == NUMBERED_SPLITS.keys():
        return {value: NUMBERED_SPLITS[number] for value, number in numbers.items()}
    remedy = f"Or ignore the column, with {switched_off('split', source)}."
    if set(numbers.values()) == {"0", "1"}:
        raise UserError(
            f"{source}: the splits 0 and 1 may be train and val, or train and test. "
            f"Write them as words. {remedy}"
        )
    for value in values:
        if value.casefold() not in ROLE_SPELLINGS:
            raise UserError(
                f"{source}, {place(value)}: the split must be train, val or test, not "
                f"{value!r}. {remedy}"
            )
    return {value: ROLE_SPELLINGS[value.casefold()] for value in values}
