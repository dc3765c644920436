"""The catalogue of datasets."""

from typing import Any

from domainbed_icrm.core import presets
from domainbed_icrm.core.presets import (
    OFFICIAL_SELECTION,
    Defaults,
    colored_mnist_shift,
    domainbed_pictures,
    handwriting,
    paper_pictures,
    rare_groups,
    vectors,
)
from domainbed_icrm.entries import DatasetEntry
from domainbed_icrm.hooks import hookimpl


def _dataset(name: str, module: str, summary: str, defaults: Defaults, **more: Any) -> DatasetEntry:
    more.setdefault("fixed_split", True)
    return DatasetEntry(name, f"domainbed_icrm.{module}:{name}", summary, defaults=defaults, **more)


DIGIT = (1, 28, 28)
_CATALOGUE = [
    _dataset(
        "FEMNIST",
        "sources.femnist",
        "handwritten characters; an environment is a writer",
        handwriting(envs_per_step=10, quick_steps=3000),
        small_images=True,
        input_shape=DIGIT,
        n_train_envs=262,
    ),
    _dataset(
        "RareGroupRotatedMNIST",
        "sources.mnist",
        "MNIST at 14 angles, the larger ones rare in training",
        rare_groups,
        small_images=True,
        input_shape=DIGIT,
        n_train_envs=14,
    ),
    _dataset(
        "RotatedDigits",
        "sources.mnist",
        "5,000 real digits at 12 angles; no download",
        handwriting(envs_per_step=0, quick_steps=2000, train_holdout=True),
        small_images=True,
        needs_data_dir=False,
        input_shape=DIGIT,
        n_train_envs=12,
    ),
    _dataset(
        "GaussianShift",
        "sources.gaussian_shift",
        "two shifted Gaussians with a known Bayes accuracy; no download",
        vectors,
        small_images=True,
        needs_data_dir=False,
        input_shape=(2,),
        n_train_envs=33,
    ),
    _dataset(
        "ColoredMNISTShift",
        "sources.colored_mnist_shift",
        "ColoredMNIST with five test shifts in one run",
        colored_mnist_shift,
        separate_tests=True,
        small_images=True,
        input_shape=(2, 28, 28),
        n_train_envs=2,
    ),
    _dataset(
        "CIFAR10C",
        "sources.cifar10c",
        "CIFAR-10; an environment is a corruption at one severity",
        paper_pictures(image_size=32, envs_per_step=10),
        n_train_envs=56,
    ),
    _dataset(
        "TinyImageNetC",
        "sources.tiny_imagenet_c",
        "Tiny ImageNet; an environment is a corruption at one severity",
        paper_pictures(image_size=64, envs_per_step=10),
        n_train_envs=51,
    ),
    _dataset(
        "ImageNetR",
        "sources.imagenet_r",
        "200 ImageNet classes; an environment is a rendition",
        paper_pictures(image_size=224, envs_per_step=0),
        n_train_envs=9,
    ),
    _dataset(
        "Camelyon17",
        "host.wilds.datasets",
        "WILDS tissue patches; an environment is a hospital",
        paper_pictures(image_size=224, envs_per_step=0),
        n_train_envs=3,
    ),
    _dataset(
        "IWildCam",
        "host.wilds.datasets",
        "WILDS camera traps; an environment is a camera",
        paper_pictures(image_size=224, envs_per_step=4, select_by="macro_f1"),
        n_train_envs=243,
    ),
    _dataset(
        "FMoW",
        "host.wilds.datasets",
        "WILDS satellite images; an environment is a year",
        paper_pictures(image_size=224, envs_per_step=4, select_by=OFFICIAL_SELECTION["FMoW"]),
        n_train_envs=11,
    ),
    _dataset(
        "RxRx1",
        "host.wilds.datasets",
        "WILDS cell images; an environment is an experiment",
        paper_pictures(image_size=256, envs_per_step=4),
        n_train_envs=33,
    ),
    _dataset(
        "PovertyMap",
        "host.wilds.datasets",
        "WILDS satellite images, with wealth as a number; an environment is a country",
        presets.poverty_map,
    ),
    _dataset(
        "Amazon",
        "host.wilds.datasets",
        "WILDS product reviews; an environment is a reviewer",
        presets.texts(max_tokens=512, train_holdout=False, select_by=OFFICIAL_SELECTION["Amazon"]),
        n_train_envs=1252,
    ),
    _dataset(
        "CivilComments",
        "host.wilds.datasets",
        "WILDS online comments; an environment is an identity that they mention",
        presets.texts(
            max_tokens=300, train_holdout=False, select_by=OFFICIAL_SELECTION["CivilComments"]
        ),
        n_train_envs=9,
    ),
    _dataset(
        "ColoredCOCO",
        "sources.coco",
        "COCO objects on colours that give the class away in training",
        domainbed_pictures(image_size=64, backbone="resnet8", weights="none"),
        n_train_envs=2,
    ),
    _dataset(
        "COCOPlaces",
        "sources.coco",
        "COCO objects in places that give the class away in training",
        domainbed_pictures(image_size=64, backbone="resnet8", weights="none"),
        n_train_envs=2,
    ),
    _dataset(
        "NICO",
        "sources.ood_bench",
        "animals and vehicles, whose surroundings are swapped at test time",
        domainbed_pictures(image_size=224, backbone="resnet18", weights="none"),
        n_train_envs=2,
    ),
    _dataset(
        "CelebABlond",
        "sources.ood_bench",
        "blond hair, which goes with sex in training only",
        domainbed_pictures(image_size=224, backbone="resnet18"),
        n_train_envs=2,
    ),
    _dataset(
        "ImageDomains",
        "data.images.domains",
        "your own images: folders, list files or a CSV manifest",
        presets.images,
        preset=None,
        fixed_split=None,
    ),
    _dataset(
        "TableDomains",
        "data.tables.routes",
        "your own CSV or Parquet table",
        presets.tables,
        preset="tuned",
        fixed_split=None,
        small_images=True,
    ),
    _dataset(
        "ArrayDomains",
        "data.tables.routes",
        "your own .npz of signals, features or images",
        presets.array_files,
        preset="tuned",
        fixed_split=None,
        small_images=True,
    ),
    _dataset(
        "TextDomains",
        "data.tables.routes",
        "your own texts, in a CSV or Parquet table",
        presets.text_files,
        preset=None,
        fixed_split=None,
    ),
]


@hookimpl
def domainbed_datasets() -> list[DatasetEntry]:
    return _CATALOGUE
