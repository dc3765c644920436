"""COCO objects on backgrounds that give the class away in training (Ahmed et al. 2021)."""

from collections.abc import Sequence
from typing import ClassVar

from domainbed_icrm.data.base import data_folder
from domainbed_icrm.data.file_dataset import FileDataset, Listing, Members
from domainbed_icrm.data.generated import ABOUT, read_about
from domainbed_icrm.data.layout import missing_data, some
from domainbed_icrm.data.pictures import Pipeline
from domainbed_icrm.data.scan import Scan
from domainbed_icrm.hooks import Hparams
from domainbed_icrm.records import Role

ROLE_OF: dict[str, Role] = {"train1": "train", "train2": "train", "test": "test"}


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


class COCOPlaces(CocoBackgrounds):
    FOLDER = "COCOPlaces"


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
