"""COCO objects on backgrounds that give the class away in training (Ahmed et al. 2021)."""

import contextlib
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image
from tqdm import tqdm

from domainbed_icrm.core.records import Role
from domainbed_icrm.data.base import data_folder
from domainbed_icrm.data.folders import Scan, missing_data
from domainbed_icrm.data.pictures import Pipeline, open_image
from domainbed_icrm.errors import UserError, import_extra, listing
from domainbed_icrm.reading.images.dataset import FileDataset, Listing, Members
from domainbed_icrm.settings import Hparams
from domainbed_icrm.sources.recipe import (
    ABOUT,
    Ingredient,
    PrepareOptions,
    Recipe,
    Variant,
    read_about,
    write_about,
)

SEED = 0
SIZE = (64, 64)
MIN_AREA = 10_000
ANNOTATIONS, IMAGES = "annotations/instances_train2017.json", "train2017"
#: name -> images of each class, and the share of them on the class's own background
ENVIRONMENTS = {"train1": (400, 0.9), "train2": (400, 0.8), "test": (200, 0.1)}
#: class -> its colour and its place
BACKGROUNDS = {
    "airplane": ((0, 100, 0), "b/beach"),
    "bird": ((188, 143, 143), "c/canyon"),
    "boat": ((255, 0, 0), "b/building_facade"),
    "bus": ((255, 215, 0), "s/staircase"),
    "dog": ((0, 255, 0), "d/desert/sand"),
    "horse": ((65, 105, 225), "c/crevasse"),
    "motorcycle": ((0, 225, 225), "b/bamboo_forest"),
    "train": ((0, 0, 255), "f/forest/broadleaf"),
    "truck": ((255, 20, 147), "b/ball_pit"),
    "zebra": ((160, 160, 160), "o/oast_house"),
}
OTHER_PLACES = (
    *("k/kasbah", "l/lighthouse", "p/pagoda", "r/rock_arch"),
    *("w/water_tower", "w/waterfall", "z/zen_garden"),
)
BRIGHTNESS = 0.75
#: A random colour lies further than this from every class's colour.
MIN_COLOUR_DISTANCE = 50

#: A generator, and the class whose background is wanted or None for another -> a picture.
Background = Callable[[np.random.RandomState, str | None], Image.Image]


def make_colored(folder: Path, options: PrepareOptions, coco: Path) -> None:
    taken = np.array([colour for colour, _ in BACKGROUNDS.values()])

    def background(rng: np.random.RandomState, name: str | None) -> Image.Image:
        colour = np.array(BACKGROUNDS[name][0]) if name else taken[0]
        while not name and np.linalg.norm(taken - colour, axis=1).min() <= MIN_COLOUR_DISTANCE:
            colour = rng.randint(256, size=3)
        return Image.new("RGB", SIZE, tuple(round(BRIGHTNESS * v) for v in colour.tolist()))

    _make(folder, options.examples, coco, background)


def make_places(folder: Path, options: PrepareOptions, coco: Path, places: Path) -> None:
    names = [*(place for _, place in BACKGROUNDS.values()), *OTHER_PLACES]
    photos = {place: Scan(places).entries(place)[1] for place in names}
    if empty := [place for place in names if not photos[place]]:
        raise UserError(f"Expected photographs in {places / empty[0]}, found none. Restore them.")
    unused: dict[str, list[str]] = {place: [] for place in names}

    def background(rng: np.random.RandomState, name: str | None) -> Image.Image:
        """No photograph comes twice before all of its place have come once."""
        place = BACKGROUNDS[name][1] if name else OTHER_PLACES[rng.randint(len(OTHER_PLACES))]
        unused[place] = unused[place] or rng.permutation(photos[place]).tolist()
        return _shrink(open_image(places / unused[place].pop()))

    _make(folder, options.examples, coco, background)


def _make(folder: Path, examples: int | None, root: Path, background: Background) -> None:
    coco = _read_annotations(root / ANNOTATIONS)
    rng = np.random.RandomState(SEED)
    counts = {name: min(count, examples or count) for name, (count, _) in ENVIRONMENTS.items()}
    objects = {name: _largest_objects(coco, name, sum(counts.values())) for name in BACKGROUNDS}
    for name, found in tqdm(objects.items(), "Pasting", unit=" classes", disable=None):
        shuffled = (found[i] for i in rng.permutation(len(found)))
        for env, (_, share) in ENVIRONMENTS.items():
            target = folder / f"env_{env}" / name
            target.mkdir(parents=True)
            for number, rank in enumerate(rng.permutation(counts[env])):
                annotation = next(shuffled)
                photo = open_image(root / IMAGES / coco.imgs[annotation["image_id"]]["file_name"])
                mask = Image.fromarray(255 * coco.annToMask(annotation))
                behind = background(rng, name if rank < round(share * counts[env]) else None)
                pasted = Image.composite(_shrink(photo), behind, _shrink(mask))
                pasted.save(target / f"{number}.png")
    write_about(folder, {"seed": SEED, "examples": examples})


def _read_annotations(path: Path) -> Any:
    reader = import_extra("pycocotools.coco", "coco")
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return reader.COCO(path)
    except (OSError, ValueError, KeyError, TypeError, AssertionError) as error:
        raise UserError(f"{path} is truncated or not COCO's annotations: {error!r}.") from error


def _largest_objects(coco: Any, name: str, needed: int) -> list[dict[str, Any]]:
    """Each image's largest object of the class, if it is large enough."""
    categories = [key for key, category in coco.cats.items() if category["name"] == name]
    found = []
    for image in sorted({image for key in categories for image in coco.catToImgs[key]}):
        candidates = (a for a in coco.imgToAnns[image] if a["category_id"] in categories)
        largest = max(candidates, key=lambda annotation: annotation["area"])
        if largest["area"] >= MIN_AREA:
            found.append(largest)
    if len(found) < needed:
        raise UserError(
            f"COCO: {needed:,} images with a large {name} are needed, and {len(found):,} were "
            "found. Use the whole of train2017, or ask for fewer with --examples."
        )
    return found


def _shrink(image: Image.Image) -> Image.Image:
    return image.resize(SIZE, Image.Resampling.BILINEAR)


ROLE_OF: dict[str, Role] = {"train1": "train", "train2": "train", "test": "test"}

_COCO = Ingredient("COCO 2017", (ANNOTATIONS, IMAGES), ("coco", "COCO"))
_PLACES = Ingredient(
    "Places365",
    ("b/beach", "z/zen_garden"),
    ("data_256", "data_256_standard", "places/data_256", "places365/data_256"),
)


class CocoBackgrounds(FileDataset):
    FOLDER: ClassVar[str]
    ENVIRONMENTS = tuple(ROLE_OF)

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        data_dir = data_folder(root, self.FOLDER)
        folder = data_dir / self.FOLDER
        for name in ROLE_OF:
            if not (folder / f"env_{name}").is_dir():
                expected = f"{self.FOLDER}/env_{name}/<class>/<n>.png"
                raise missing_data(self.FOLDER, data_dir, expected)
        variant = "generated" if (folder / ABOUT).exists() and read_about(folder) else None
        super().__init__(folder, _list, Pipeline.of(hparams), variant=variant)


class ColoredCOCO(CocoBackgrounds):
    FOLDER = "ColoredCOCO"
    RECIPE = Recipe(variant=Variant(FOLDER, (_COCO,), make_colored))


class COCOPlaces(CocoBackgrounds):
    FOLDER = "COCOPlaces"
    RECIPE = Recipe(variant=Variant(FOLDER, (_COCO, _PLACES), make_places))


def _list(scan: Scan) -> Listing:
    found = {name: scan.classes(f"env_{name}") for name in ROLE_OF}
    classes = sorted({name for images in found.values() for name in images})
    members: Members = {}
    for name, images in found.items():
        members[ROLE_OF[name], name] = [
            (path, label) for label, kind in enumerate(classes) for path in images.get(kind, ())
        ]
        if absent := [kind for kind in classes if kind not in images]:
            scan.notes.append(f"env_{name} lacks the classes {listing(absent)}.")
    return Listing(members, classes)
