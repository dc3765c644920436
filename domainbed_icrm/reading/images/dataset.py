"""Datasets of image files, which are indexed once."""

import json
import os
import posixpath
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from domainbed_icrm import __version__, errors, notices
from domainbed_icrm.core.records import ROLES, Role
from domainbed_icrm.core.task import Regression
from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.data.cache import Arrays, cached_arrays
from domainbed_icrm.data.contents import sample_of_files
from domainbed_icrm.data.folders import Scan, found_near, stamp
from domainbed_icrm.data.pictures import FileEnvironment, Pipeline
from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.hashing import fingerprint

MAX_FILES = 10_000_000

#: (role, name) -> (path, label) of each example
Members = dict[tuple[Role | None, str], list[tuple[str, float]]]


@dataclass(frozen=True)
class Listing:
    environments: Members
    #: Empty for regression.
    classes: Sequence[str]
    ordered: bool = False
    #: path -> the official splits of its environment that hold it
    splits: Mapping[str, Collection[Role]] = field(default_factory=dict)
    layout: str = ""


class FileDataset(EnvironmentDataset):
    """`build` lists the files under `root`. It runs again only when something it saw has changed.

    `key` holds whatever else its answer depends on.
    """

    def __init__(
        self,
        root: Path,
        build: Callable[[Scan], Listing],
        pipeline: Pipeline,
        key: object = None,
        variant: str | None = None,
    ) -> None:
        root = root.resolve()
        index = cached_arrays(
            "listing",
            (type(self).__name__, str(root), key, __version__),
            lambda: _index(Scan(root), build),
            lambda arrays: _is_current(root, arrays),
        )
        about = json.loads(index["about"].tobytes())
        environments, start = [], 0
        for role, name, count in about["environments"]:
            labels, paths = (index[part][start : start + count] for part in ("labels", "paths"))
            environments.append(FileEnvironment(name, role, labels, pipeline, root, paths))
            environments[-1].ordered = about["ordered"]
            if "splits" in index:
                held = zip(ROLES, index["splits"][start : start + count].T, strict=True)
                environments[-1].official = {r: np.flatnonzero(own) for r, own in held if own.any()}
            start += count
        self.layout = about["layout"]
        for note in about["notes"]:
            notices.caveat(note)
        self.notes = [text for kind, text, _ in about["notices"] if kind == "caveat"]
        for notice in about["notices"]:
            notices.tell(notices.Notice(*notice))
        digest = fingerprint(about["digest"], variant, *sample_of_files(index["paths"], root))
        shape, preprocessing = pipeline.input_shape, pipeline.preprocessing
        task = about["classes"] or Regression()
        super().__init__(environments, shape, task, digest, preprocessing, variant)


def _index(scan: Scan, build: Callable[[Scan], Listing]) -> Arrays:
    with notices.held() as untold:  # Every job tells them.
        listing = build(scan)
    paths = [path for members in listing.environments.values() for path, _ in members]
    if len(paths) > MAX_FILES:
        raise UserError(f"{scan.root} has over {MAX_FILES:,} images, which is the limit.")
    if scan.not_images:
        skipped = errors.listing(sorted(scan.not_images))
        scan.notes.append(f"Left out, as they are not images: {skipped}.")
    kind = "<i8" if listing.classes else "<f4"
    labels = np.array([y for members in listing.environments.values() for _, y in members], kind)
    about = {
        "environments": [[*key, len(members)] for key, members in listing.environments.items()],
        "classes": list(listing.classes),
        "ordered": listing.ordered,
    }
    # Folder names stay out, so that the data may move.
    names = unicodedata.normalize("NFC", "/".join(map(posixpath.basename, paths)))
    splits = {}
    if listing.splits:
        splits["splits"] = np.array(
            [[r in listing.splits.get(p, ()) for r in ROLES] for p in paths]
        )
    sizes = _sizes(scan, paths)
    digest = fingerprint(about, labels, sizes, names, *splits.values())
    told = {"notes": scan.notes, "notices": untold, "layout": listing.layout}
    text = json.dumps(about | {"digest": digest} | told)
    return splits | {
        "about": np.frombuffer(text.encode(), np.uint8),
        "paths": np.array([os.fsencode(path) for path in paths], "S"),
        "labels": labels,
        "sizes": sizes,
        "watched": np.array([os.fsencode(path) for path in scan.stamps], "S"),
        "stamps": np.array(list(scan.stamps.values()), np.int64),
    }


def _sizes(scan: Scan, paths: list[str]) -> np.ndarray:
    for folder in {path.rpartition("/")[0] for path in paths}:
        scan.watch(folder)
    stamps = np.array([stamp(posixpath.join(scan.root, path)) for path in paths], "<i8")
    stamps = stamps.reshape(-1, 3)
    if len(missing := np.flatnonzero(~stamps.any(1))):
        first = scan.root / paths[missing[0]]
        raise UserError(
            f"{len(missing):,} of {len(paths):,} listed images are missing. The first: "
            f"expected {first}, found {found_near(first)}. Restore them, or correct the list."
        )
    if len(empty := np.flatnonzero(stamps[:, 1] == 0)):
        raise UserError(f"The image {scan.root / paths[empty[0]]} is empty. Replace or remove it.")
    return stamps[:, 1]


def _is_current(root: Path, index: Arrays) -> bool:
    watched = zip(index["watched"].tolist(), index["stamps"].tolist(), strict=True)
    if any(stamp(root / os.fsdecode(path)) != tuple(then) for path, then in watched):
        return False
    # An image that is overwritten in place leaves its folder as it was.
    start, files = os.fsencode(root), zip(index["paths"].tolist(), index["sizes"], strict=True)
    return all(stamp(posixpath.join(start, path))[1] == size for path, size in files)
