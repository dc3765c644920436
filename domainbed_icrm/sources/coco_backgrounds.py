"""COCO objects on backgrounds that give the class away in training (Ahmed et al. 2021)."""

from collections.abc import Sequence
from typing import ClassVar

from domainbed_icrm.data.base import data_folder
from domainbed_icrm.data.file_dataset import FileDataset, Listing, Members
from domainbed_icrm.data.layout import missing_data, some
from domainbed_icrm.data.pictures import Pipeline
from domainbed_icrm.data.scan import Scan
from domainbed_icrm.records import Role
from domainbed_icrm.settings import Hparams
from domainbed_icrm.sources.generated import ABOUT, read_about
from domainbed_icrm.sources.prepare import coco
from domainbed_icrm.sources.prepare.recipe import Ingredient, Recipe, Variant

ROLE_OF: dict[str, Role] = {"train1": "train", "train2": "train", "test": "test"}

_COCO = Ingredient("COCO 2017", (coco.ANNOTATIONS, coco.IMAGES), ("coco", "COCO"))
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
    RECIPE = Recipe(variant=Variant(FOLDER, (_COCO,), coco.make_colored))


class COCOPlaces(CocoBackgrounds):
    FOLDER = "COCOPlaces"
    RECIPE = Recipe(variant=Variant(FOLDER, (_COCO, _PLACES), coco.make_places))


def _list(scan: Scan) -> Listing:
    found = {name: scan.classes(f"env_{name}") for name in ROLE_OF}
    classes = sorted({name for images in found.values() for name in images})
    members: Members = {}
    for name, images in found.items():
        members[ROLE_OF[name], name] = [
            (path, label) for label, kind in enumerate(classes) for path in images.get(kind, ())
        ]
        if absent := [kind for kind in classes if kind not in images]:
            scan.notes.append(f"env_{name} lacks the classes {some(absent)}.")
    return Listing(members, classes)
