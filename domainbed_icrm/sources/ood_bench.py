"""NICO and CelebA under the split files of OoD-Bench (Ye et al. 2022)."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from domainbed_icrm.core.records import Role
from domainbed_icrm.data.base import data_folder
from domainbed_icrm.data.folders import Scan, missing_data
from domainbed_icrm.data.pictures import Augmentation, Pipeline
from domainbed_icrm.errors import UserError
from domainbed_icrm.reading.csv_files import read_text, rows
from domainbed_icrm.reading.images.dataset import FileDataset, Listing, Members
from domainbed_icrm.settings import Hparams
from domainbed_icrm.sources.archives import DRIVE, Archive
from domainbed_icrm.sources.recipe import Recipe

NICO_SPLITS = "NICO/mixed_split_corrected"
NICO_CLASSES = ("animal", "vehicle")
NICO_ROLES: dict[str, Role] = {"train1": "train", "train2": "train", "val": "val", "test": "test"}

CELEBA_SPLITS, CELEBA_IMAGES = "celeba/blond_split", "celeba/img_align_celeba"
CELEBA_ROLES: dict[str, Role] = {"tr_env1": "train", "tr_env2": "train", "te_env": "test"}
N_ATTRIBUTES, BLOND_HAIR = 40, 9

_OOD_BENCH = (
    "https://github.com/m-Just/OoD-Bench/archive/2140093fee982b19f122de2f198ec5831442daad.zip"
)
_CELEBA = (
    Archive(
        "OoD-Bench.zip",
        _OOD_BENCH,
        (CELEBA_SPLITS,),
        ("tr_env1*.csv", "tr_env2*.csv", "te_env*.csv"),
    ),
    Archive(
        "img_align_celeba.zip",
        f"{DRIVE}0B7EVK8r0v71pZjFTYXZWM3FlRnM",
        (CELEBA_IMAGES,),
        ("[0-9]*.jpg",),
        "md5:00d2c5bc6d35e252742224ab0c1e8fcb",
    ),
)
_NICO = (
    Archive(
        "mixed_split_corrected.zip",
        _OOD_BENCH,
        (NICO_SPLITS,),
        ("env_train1.csv", "env_test.csv"),
        aliases=("OoD-Bench.zip",),
    ),
    *(
        Archive(
            f"{kind}.zip",
            None,
            (f"NICO/{kind}/images",),
            (f"{member}/*/",),
            origin="the authors of NICO (He et al. 2021)",
        )
        for kind, member in (("animal", "bear"), ("vehicle", "car"))
    ),
)


#: A row's cells -> its image and label, or None for a header. ValueError says what it expected.
RowReader = Callable[[list[str]], tuple[str, int] | None]
SplitFiles = Mapping[tuple[Role, str], str]


class NICO(FileDataset):
    """Animal against vehicle; the surroundings that go with each are swapped at test time."""

    RECIPE = Recipe(_NICO)
    CHECKPOINT_FREQ = 200
    ENVIRONMENTS = tuple(NICO_ROLES)

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        data_dir = data_folder(root, "NICO")
        files = {
            (role, name): _first_present("NICO", data_dir, f"{NICO_SPLITS}/env_{name}.csv")
            for name, role in NICO_ROLES.items()
        }
        for name in NICO_CLASSES:
            _first_present("NICO", data_dir, f"NICO/{name}/images")
        super().__init__(
            data_dir,
            lambda scan: Listing(_read_splits(scan, files, _nico_row), NICO_CLASSES),
            Pipeline.of(hparams),
        )


class CelebABlond(FileDataset):
    """Blond hair or not; sex gives it away in training only."""

    RECIPE = Recipe(_CELEBA)
    CHECKPOINT_FREQ = 200
    ENVIRONMENTS = tuple(CELEBA_ROLES)

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        data_dir = data_folder(root, "CelebABlond")
        files = {}
        for name, role in CELEBA_ROLES.items():
            spellings = (f"{CELEBA_SPLITS}/{name}{end}.csv" for end in ("", "_df"))
            files[role, name] = _first_present("CelebABlond", data_dir, *spellings)
        _first_present("CelebABlond", data_dir, CELEBA_IMAGES)
        # A change of hue, or grey, would change the label.
        augmentation = Augmentation(ratio=(1.0, 4 / 3), hue=0.0, grey=0.0)
        super().__init__(
            data_dir,
            lambda scan: Listing(_read_splits(scan, files, _celeba_row), ("not blond", "blond")),
            Pipeline.of(hparams, augmentation, crop=True),
            key=files,
        )


def _first_present(dataset: str, data_dir: Path, *paths: str) -> str:
    for path in paths:
        if (data_dir / path).exists():
            return path
    raise missing_data(dataset, data_dir, paths[0])


def _read_splits(scan: Scan, files: SplitFiles, read_row: RowReader) -> Members:
    members: Members = {}
    for key, file in files.items():
        scan.watch(file)
        path = scan.root / file
        members[key] = []
        for line, cells in rows(path, read_text(path)):
            try:
                if example := read_row(cells):
                    members[key].append(example)
            except ValueError as expected:
                found = ",".join(cells)[:120]
                raise UserError(
                    f"{path}, line {line}: expected {expected}, found {found!r}. Restore the file."
                ) from None
    return members


def _nico_row(cells: list[str]) -> tuple[str, int]:
    if len(cells) != 4 or cells[3] not in NICO_CLASSES:
        raise ValueError("a path, a class, a context, and animal or vehicle")
    path = cells[0].replace("\\", "/")
    return f"NICO/{cells[3]}/images/{path}", NICO_CLASSES.index(cells[3])


def _celeba_row(cells: list[str]) -> tuple[str, int] | None:
    name, *attributes = cells
    if len(attributes) == N_ATTRIBUTES:
        if "." not in name and attributes[BLOND_HAIR] in (str(BLOND_HAIR), "Blond_Hair"):
            return None
        if attributes[BLOND_HAIR] in ("-1", "0", "1"):
            return f"{CELEBA_IMAGES}/{name}", int(attributes[BLOND_HAIR] == "1")
    raise ValueError(f"a file name and {N_ATTRIBUTES} attributes of 0 or 1")
