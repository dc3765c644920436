"""How a dataset gets into a data folder, and the steps that `prepare` takes."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from domainbed_icrm.core.records import Role
from domainbed_icrm.data.cache import cached_arrays, file_stamps
from domainbed_icrm.data.folders import found_near
from domainbed_icrm.data.pictures import MappedRows
from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.files import read_versioned
from domainbed_icrm.runtime.hashing import fingerprint
from domainbed_icrm.sources.archives import (
    Archive,
    check_free,
    file_digest,
    holds_all,
    install,
    publish,
    staging_area,
)
from domainbed_icrm.storage import migrate

FORMAT = 2
GENERATED = "generated"
ABOUT, IMAGES, LABELS = "generated.json", "images.uint8", "labels.npy"


class Made(NamedTuple):
    role: Role
    name: str
    #: uint8 [n, ...]
    images: np.ndarray
    labels: np.ndarray


class Stored(NamedTuple):
    role: Role
    name: str
    rows: MappedRows
    labels: np.ndarray


@dataclass(frozen=True)
class Generated:
    environments: list[Stored]
    classes: list[str]
    fingerprint: str
    variant: str


def write_about(folder: Path, about: Mapping[str, Any]) -> None:
    (folder / ABOUT).write_text(
        json.dumps({"format": FORMAT, "variant": GENERATED, **about}, indent=1)
    )


def read_about(folder: Path) -> dict[str, Any]:
    if not (about := read_versioned(folder / ABOUT, FORMAT)):
        raise _damaged(folder / ABOUT, "it is missing, or not JSON with a format")
    return migrate.generated(about)


def write_generated(
    folder: Path, environments: Iterable[Made], classes: Sequence[str], **how: Any
) -> None:
    """Holds one environment in memory at a time. `how` is kept for the record."""
    pixels, listed, labels = hashlib.sha256(), [], []
    with (folder / IMAGES).open("wb") as file:
        for made in environments:
            raw = made.images.tobytes()
            file.write(raw)
            pixels.update(raw)
            listed.append([made.role, made.name, list(made.images.shape)])
            labels.append(made.labels)
    all_labels = np.concatenate(labels).astype("<i8")
    np.save(folder / LABELS, all_labels)
    about = {"classes": list(classes), "environments": listed, "sha256": pixels.hexdigest()}
    write_about(folder, how | about)


def read_generated(folder: Path) -> Generated:
    about, path = read_about(folder), folder.resolve() / IMAGES
    labels = load_array(folder / LABELS)
    environments, row, offset = [], 0, 0
    try:
        for role, name, shape in about["environments"]:
            rows = MappedRows(path, offset, tuple(shape))
            environments.append(Stored(role, name, rows, labels[row : row + shape[0]]))
            row, offset = row + shape[0], offset + math.prod(shape)
        digest = fingerprint(about["environments"], about["classes"], about["sha256"], labels)
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise _damaged(folder / ABOUT, error) from error
    if labels.shape != (row,):
        raise _damaged(folder / LABELS, f"expected {row:,} labels, found {labels.shape}")
    if (size := path.stat().st_size if path.is_file() else 0) != offset:
        raise _damaged(path, f"expected {offset:,} bytes, found {size:,}")
    found = cached_arrays("sha256", file_stamps([path]), lambda: {"digest": _sha256(path)})
    if found["digest"].tobytes().hex() != about["sha256"]:
        raise _damaged(path, "its SHA-256 has changed")
    return Generated(environments, about["classes"], digest, about["variant"])


def _sha256(path: Path) -> np.ndarray:
    return np.frombuffer(file_digest(path, "sha256"), np.uint8)


def load_array(path: Path) -> np.memmap:
    """A `.npy` file, memory-mapped."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(
            f"{path} is truncated or not a .npy array ({error}). Restore it, or move its folder "
            "away and run `domainbed-icrm prepare` again."
        ) from error


def _damaged(path: Path, cause: object) -> UserError:
    return UserError(
        f"{path} is damaged ({cause}). Move its folder away and run "
        "`domainbed-icrm prepare` with --generate again."
    )


@dataclass(frozen=True)
class PrepareOptions:
    """The flags of `prepare`."""

    data_dir: Path
    archives: Sequence[str] = ()
    mirror: str | None = None
    generate: bool = False
    sources: Sequence[Path] = ()
    examples: int | None = None


@dataclass(frozen=True)
class Ingredient:
    """Data that a variant is made from."""

    title: str
    #: Patterns that all match in its folder.
    holds: tuple[str, ...]
    #: Where that folder may be, under a --source.
    places: tuple[str, ...]
    #: Installed when it is found nowhere, if no --source was given.
    archive: Archive | None = None

    @staticmethod
    def of(title: str, archive: Archive) -> "Ingredient":
        return Ingredient(title, archive.holds, archive.places, archive)


@dataclass(frozen=True)
class Variant:
    folder: str
    ingredients: tuple[Ingredient, ...]
    #: Called with the empty folder, the options, and the folder of each ingredient.
    make: Callable[..., None]
    #: What the folder's record says once `make` has run.
    name: str = GENERATED


@dataclass(frozen=True)
class Recipe:
    archives: tuple[Archive, ...] = ()
    variant: Variant | None = None


def recipe_of(dataset_class: object) -> Recipe:
    """Its `RECIPE`, or what its `recipe()` gives where the addresses must be asked for."""
    ask = getattr(dataset_class, "recipe", None)
    return ask() if ask else getattr(dataset_class, "RECIPE", Recipe())


def prepare(name: str, recipe: Recipe, options: PrepareOptions) -> None:
    variant, data_dir = recipe.variant, options.data_dir
    asked = options.generate or options.sources or options.examples
    published = all(archive.is_in(data_dir) for archive in recipe.archives)
    if variant is None:
        if asked:
            raise UserError(f"{name} cannot be generated. Leave out --generate and its options.")
        install(recipe.archives, data_dir, options.archives, options.mirror)
    elif not recipe.archives:
        # The folder may come from other code; the check that follows names what it lacks.
        if asked or not any((data_dir / variant.folder).glob("env_*")):
            _generate(variant, options)
    elif asked and published:
        raise UserError(
            f"{data_dir} holds the published {name}, which jobs would read instead of the variant. "
            "Generate it in another --data_dir."
        )
    elif asked:
        _generate(variant, options)
    elif options.archives or options.mirror or not (data_dir / variant.folder).is_dir():
        other_way = " --generate builds a variant from other data."
        install(recipe.archives, data_dir, options.archives, options.mirror, other_way)


def _generate(variant: Variant, options: PrepareOptions) -> None:
    target = options.data_dir / variant.folder
    if _is_made(variant, options):
        return
    folders = [_find(ingredient, options) for ingredient in variant.ingredients]
    with staging_area(options.data_dir) as staging:
        if not _is_made(variant, options):
            made = staging / "made"
            made.mkdir()
            variant.make(made, options, *folders)
            publish(made, target)


def _is_made(variant: Variant, options: PrepareOptions) -> bool:
    target = options.data_dir / variant.folder
    if not (target / ABOUT).exists():
        check_free(target, ABOUT)
        return False
    about = read_about(target)
    if about["variant"] != variant.name:
        how = "by an earlier recipe"
    elif (examples := about.get("examples")) != options.examples:
        how = f"with --examples {examples}" if examples else "without --examples"
    else:
        return True
    raise UserError(f"{target} was generated {how}. Move it away, or use another --data_dir.")


def _find(ingredient: Ingredient, options: PrepareOptions) -> Path:
    sources = options.sources or [options.data_dir]
    for source in sources:
        for place in (*ingredient.places, ""):
            if holds_all(source / place, ingredient.holds):
                return source / place
    if ingredient.archive and not options.sources:
        install([ingredient.archive], options.data_dir, options.archives, options.mirror)
        return options.data_dir / ingredient.archive.places[0]
    raise UserError(
        f"Expected {ingredient.title} ({', '.join(ingredient.holds)}), found "
        f"{'; '.join(found_near(source) for source in sources)}. Give its folder with --source."
    )
