"""ImageNet-R (Hendrycks et al. 2021): an environment is a rendition, such as cartoon or origami."""

import posixpath
from collections.abc import Sequence
from importlib.metadata import distribution

from domainbed_icrm.core.records import Role
from domainbed_icrm.data.base import data_folder
from domainbed_icrm.data.folders import Scan, missing_data
from domainbed_icrm.data.pictures import Pipeline
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.reading.images.dataset import FileDataset, Listing, Members
from domainbed_icrm.settings import Hparams
from domainbed_icrm.sources.archives import Archive
from domainbed_icrm.sources.recipe import Recipe

FOLDER = "imagenet-r"
#: timm ships the 200 classes, so labels do not depend on which folders are there.
CLASS_LIST = "timm/data/_info/imagenet_r_synsets.txt"
ROLE_OF: dict[str, Role] = {
    **dict.fromkeys(("cartoon", "painting", "sticker", "graphic", "sculpture"), "train"),
    **dict.fromkeys(("sketch", "tattoo", "toy", "videogame"), "train"),
    **dict.fromkeys(("embroidery", "misc", "graffiti"), "val"),
    **dict.fromkeys(("art", "deviantart", "origami"), "test"),
}

_PUBLISHED = Archive(
    "imagenet-r.tar",
    "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar",
    (FOLDER,),
    ("n[0-9]*/*_*.*",),
    "sha256:18c6bf493b39a0d975d48e587437f562caab9c52ae6327dcfa9dd8eb54aa1b52",
)


class ImageNetR(FileDataset):
    RECIPE = Recipe((_PUBLISHED,))
    ENVIRONMENTS = tuple(ROLE_OF)

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        data_dir = data_folder(root, "ImageNetR")
        if not any((data_dir / FOLDER).glob("n[0-9]*/")):
            raise missing_data("ImageNetR", data_dir, f"{FOLDER}/<wnid>/<rendition>_<n>.jpg")
        super().__init__(data_dir / FOLDER, _list, Pipeline.of(hparams))


def _list(scan: Scan) -> Listing:
    classes = sorted(distribution("timm").locate_file(CLASS_LIST).read_text().split())
    folders = set(scan.entries("")[0])
    if extra := sorted(folders - set(classes)):
        scan.notes.append(f"Left out, as they are not ImageNet-R classes: {listing(extra)}.")
    if absent := sorted(set(classes) - folders):
        scan.notes.append(f"Classes with no folder: {listing(absent)}.")
    members: Members = {(role, rendition): [] for rendition, role in ROLE_OF.items()}
    for label, wnid in enumerate(classes):
        for path in scan.entries(wnid)[1] if wnid in folders else ():
            rendition = posixpath.basename(path).rpartition("_")[0]
            if rendition not in ROLE_OF:
                raise UserError(
                    f"ImageNetR: expected a name such as cartoon_0.jpg, found {scan.root / path}. "
                    "Move it out of the folder."
                )
            members[ROLE_OF[rendition], rendition].append((path, label))
    return Listing(members, classes)
