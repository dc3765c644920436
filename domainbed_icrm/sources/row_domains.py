"""A user's own table, arrays or texts, in one file."""

import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from domainbed_icrm import notices
from domainbed_icrm.catalogue.encoders import encoder_of
from domainbed_icrm.data.arrays import inputs_of
from domainbed_icrm.data.base import data_folder
from domainbed_icrm.data.layout import is_stray, some
from domainbed_icrm.data.rows import ArrayRows, Groups, TableRows, TextRows
from domainbed_icrm.data.texts import Tokens, as_texts
from domainbed_icrm.errors import UserError, nearest
from domainbed_icrm.settings import Hparams
from domainbed_icrm.sources.frames import PARQUET, read_frame, with_numbers
from domainbed_icrm.sources.headings import COMMON, Wanted, folded
from domainbed_icrm.sources.row_groups import groups_in

TABLES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", *PARQUET)
TEXT_HEADINGS = ("text", "sentence", "review", "comment", "content", "x")
ARRAY_NAMES = ("x", "inputs", "features", "signals", "images", "data")
MAX_ARRAY_BYTES = 2**33


class TableDomains(TableRows):
    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        path = _file(root, "TableDomains", hparams, TABLES)
        frame, found = read_frame(path, Wanted(COMMON, hparams), hparams)
        groups, self.layout = _groups(path, frame, found, hparams)
        others = frame.iloc[:, [i for i in range(frame.shape[1]) if i not in found.values()]]
        features = _features(path, others, hparams)
        categorical = _named(path, features, hparams, "categorical_columns")
        features = with_numbers(features, categorical, hparams["decimal"], str(path))
        super().__init__(groups, features, categorical, str(path), test_envs)


class TextDomains(TextRows):
    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        path = _file(root, "TextDomains", hparams, TABLES)
        frame, found = read_frame(path, Wanted({"text": TEXT_HEADINGS, **COMMON}, hparams), hparams)
        groups, self.layout = _groups(path, frame, found, hparams)
        column = frame.iloc[:, found["text"]].astype(object)
        if (empty := column.isna()).any():
            notices.note(f"{empty.sum():,} texts are empty, the first in row {empty.idxmax()}.")
        texts = as_texts(column.where(~empty, ""), f"{path}: the column {column.name!r}")
        super().__init__(groups, texts, Tokens.of(hparams, column.name))


class ArrayDomains(ArrayRows):
    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        path = _file(root, "ArrayDomains", hparams, (".npz",))
        arrays, class_names = _read_npz(path, Wanted({"x": ARRAY_NAMES, **COMMON}, hparams))
        try:
            x = inputs_of(arrays["x"][1])
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        if x.ndim == 3 and x.shape[2] <= 16 < x.shape[1]:
            notices.warn(
                f"{path}: x is read as {x.shape[1]} channels of length {x.shape[2]}. If it is the "
                "other way round, save x.transpose(0, 2, 1)."
            )
        keys = {m: _column(path, *named, len(x)) for m, named in arrays.items() if m != "x"}
        groups = _with_names(path, groups_in(path, keys, hparams), class_names)
        self.layout = _layout(path, {meaning: name for meaning, (name, _) in arrays.items()})
        scaled = not encoder_of(hparams) and hparams["standardize"]  # An encoder has its own scale.
        super().__init__(groups, x, groups.training(test_envs) if scaled else None)


def _file(root: str | None, dataset: str, hparams: Hparams, endings: tuple[str, ...]) -> Path:
    path = data_folder(root, dataset) / (hparams["file"] or "")
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(f"{dataset}: there is no {path}.")
    found = sorted(p.name for p in path.iterdir() if p.name.lower().endswith(endings))
    found = [name for name in found if not is_stray(name)]
    if len(found) != 1:
        raise UserError(
            f"{dataset} reads one file ({', '.join(endings)}), and {path} has "
            f'{some(found) or "none"}. Name it in --data_dir, or with "file": "NAME".'
        )
    return path / found[0]


def _groups(
    path: Path, frame: pd.DataFrame, found: Mapping[str, int], hparams: Hparams
) -> tuple[Groups, str]:
    keys = {meaning: frame.iloc[:, position] for meaning, position in found.items()}
    layout = _layout(path, {meaning: column.name for meaning, column in keys.items()})
    return groups_in(path, keys, hparams), layout


def _layout(path: Path, headings: Mapping[str, str]) -> str:
    return f"{path.name}, with " + ", ".join(f"{k} from {name!r}" for k, name in headings.items())


def _features(path: Path, others: pd.DataFrame, hparams: Hparams) -> pd.DataFrame:
    if chosen := _named(path, others, hparams, "feature_columns"):
        frame = others[chosen]
    else:
        unnamed = np.array([bool(re.fullmatch(r"|Unnamed: \d+", name)) for name in others], bool)
        if others.loc[:, unnamed].notna().to_numpy().any():
            notices.note(f"{path}: a column with no name, such as pandas' index, is not read.")
        frame = others.loc[:, ~unnamed]
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise UserError(f"{path} has two columns {twice!r}. Remove or rename one.")
    if not len(frame.columns):
        raise UserError(f"{path} has no column of features.")
    return frame


def _named(path: Path, frame: pd.DataFrame, hparams: Hparams, option: str) -> list[str]:
    given = hparams[option] or []
    headings = {folded(name): name for name in frame} | {name: name for name in frame}
    found = []
    for name in map(str, given if isinstance(given, list) else [given]):
        if (heading := headings.get(name, headings.get(folded(name)))) is None:
            raise UserError(
                f"{option} names {name!r}, which is none of the features of {path}: "
                f"{some(list(frame.columns), 12)}.{nearest(name, frame.columns)}"
            )
        found.append(heading)
    return list(dict.fromkeys(found))


def _read_npz(path: Path, wanted: Wanted) -> tuple[dict[str, tuple[str, np.ndarray]], Any]:
    """meaning -> its array's name and values; and `class_names`, if it is there."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_ARRAY_BYTES:
                raise UserError(f"{path} holds over {MAX_ARRAY_BYTES >> 30} GiB, the limit.")
        with np.load(path, allow_pickle=False) as file:
            names = {m: file.files[i] for m, i in wanted.locate(path, file.files).items()}
            return {m: (name, file[name]) for m, name in names.items()}, file.get("class_names")
    except UserError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"Cannot read {path}: {error}. Write it with numpy.savez, and turn any array of "
            "objects into one of numbers or texts with astype."
        ) from error


def _column(path: Path, name: str, values: np.ndarray, length: int) -> pd.Series:
    if values.shape not in ((length,), (length, 1)):
        raise UserError(
            f"{path}: {name} must have one value for each of the {length:,} examples, "
            f"not the shape {values.shape}."
        )
    return pd.Series(_plain(values), name=name)


def _plain(values: np.ndarray) -> np.ndarray:
    values = values.ravel()
    if values.dtype.kind == "S":
        return np.char.decode(values, "utf-8", "replace")
    return values.astype(float) if values.dtype.kind == "f" else values  # pandas lacks float16.


def _with_names(path: Path, groups: Groups, class_names: np.ndarray | None) -> Groups:
    if class_names is None or not all(name.lstrip("-").isdigit() for name in groups.classes):
        return groups
    named = dict(enumerate(map(str, _plain(class_names))))
    if not {int(name) for name in groups.classes} <= named.keys():
        raise UserError(
            f"{path} has {len(named)} class_names, so its labels must be from 0 to "
            f"{len(named) - 1}, not {some(groups.classes)}."
        )
    return replace(groups, classes=[named[int(name)] for name in groups.classes])
