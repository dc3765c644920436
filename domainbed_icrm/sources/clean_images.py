"""Reading CIFAR-10 and Tiny ImageNet as they are published."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from domainbed_icrm.data.folders import Scan
from domainbed_icrm.data.pictures import open_image
from domainbed_icrm.errors import UserError
from domainbed_icrm.reading.csv_files import read_text, rows

CIFAR_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
TINY_SIZE = (64, 64)


@dataclass(frozen=True)
class Pool:
    labels: np.ndarray
    #: An index -> uint8 [height, width, 3]
    image: Callable[[int], np.ndarray]


@dataclass(frozen=True)
class Clean:
    train: Pool
    test: Pool
    classes: Sequence[str]


class _ArraysOnly(pickle.Unpickler):
    """CIFAR-10 is published as pickles, which could otherwise run any code."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if f"{module}.{name}" not in (
            "_codecs.encode",
            "numpy._core.multiarray._reconstruct",
            "numpy._core.numeric._frombuffer",
            "numpy.dtype",
            "numpy.ndarray",
        ):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        core = np.ndarray(0).__reduce__()[0].__module__.rpartition(".")[0]  # This numpy's name.
        return super().find_class(module.replace("numpy._core", core), name)


def read_cifar(folder: Path) -> Clean:
    def pool(paths: list[Path]) -> Pool:
        images, labels = (np.concatenate(p) for p in zip(*map(_cifar_batch, paths), strict=True))
        return Pool(labels, images.__getitem__)

    train = pool(sorted(folder.glob("data_batch_[1-5]")))
    return Clean(train, pool([folder / "test_batch"]), CIFAR_CLASSES)


def _cifar_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        with path.open("rb") as file:
            loaded = _ArraysOnly(file, encoding="latin1").load()
        batch = {k.decode() if isinstance(k, bytes) else k: v for k, v in loaded.items()}
        labels = np.array(batch["labels"], np.int64)
        images = batch["data"].reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1)
        if images.dtype != np.uint8 or not 0 <= labels.min() <= labels.max() <= 9:
            raise ValueError("it needs uint8 pixels and labels from 0 to 9")
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(f"{path} is truncated or not a CIFAR-10 batch: {error}.") from error
    return images, labels


def read_tiny(folder: Path) -> Clean:
    """Labels follow `wnids.txt`. The test set has no labels, so the validation set stands in."""
    classes = sorted(set(read_text(folder / "wnids.txt").split()))
    label_of = {wnid: label for label, wnid in enumerate(classes)}
    scan = Scan(folder)
    train = [
        (path, label)
        for wnid, label in label_of.items()
        for place in (f"train/{wnid}", f"train/{wnid}/images")
        if (folder / place).is_dir()
        for path in scan.entries(place)[1]
    ]
    annotations = folder / "val" / "val_annotations.txt"
    wnid_of = {c[0]: c[1] for _, c in rows(annotations, read_text(annotations), "\t") if c[1:]}
    test = []
    for path in scan.entries("val/images")[1]:
        if (label := label_of.get(wnid_of.get(Path(path).name, ""), -1)) < 0:
            raise UserError(f"{annotations} gives {path} no class of wnids.txt. Restore both.")
        test.append((path, label))

    def pool(files: list[tuple[str, int]]) -> Pool:
        def image(index: int) -> np.ndarray:
            return np.asarray(open_image(folder / files[index][0]).resize(TINY_SIZE))

        return Pool(np.array([label for _, label in files], np.int64), image)

    return Clean(pool(train), pool(test), classes)
