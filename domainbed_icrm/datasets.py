"""The catalogue of datasets."""

from functools import partial
from typing import Any

from domainbed_icrm.entries import DatasetEntry
from domainbed_icrm.registry import presets
from domainbed_icrm.registry.presets import OFFICIAL_SELECTION, domainbed_pictures, paper_pictures


def _dataset(target: str, summary: str, defaults: presets.Defaults, **more: Any) -> DatasetEntry:
    name = target.partition(":")[2]
    return DatasetEntry(name, f"domainbed_icrm.{target}", summary, defaults=defaults, **more)


_published = partial(_dataset, fixed_split=True)
_small = partial(_published, small_images=True, input_shape=(1, 28, 28))
_users = partial(_dataset, fixed_split=None, preset=None)
_users_vectors = partial(_users, preset="tuned", small_images=True)

CATALOGUE = [
    _small(
        "sources.femnist:FEMNIST",
        "handwritten characters; an environment is a writer",
        presets.handwriting(envs_per_step=10, quick_steps=3000),
        n_train_envs=262,
    ),
    _small(
        "sources.mnist:RareGroupRotatedMNIST",
        "MNIST at 14 angles, the larger ones rare in training",
        presets.rare_groups,
        n_train_envs=14,
    ),
    _small(
        "sources.mnist:RotatedDigits",
        "5,000 real digits at 12 angles; no download",
        presets.handwriting(envs_per_step=0, quick_steps=2000, train_holdout=True),
        needs_data_dir=False,
        n_train_envs=12,
    ),
    _small(
        "sources.gaussian_shift:GaussianShift",
        "two shifted Gaussians with a known Bayes accuracy; no download",
        presets.vectors,
        needs_data_dir=False,
        input_shape=(2,),
        n_train_envs=33,
    ),
    _small(
        "sources.colored_mnist_shift:ColoredMNISTShift",
        "ColoredMNIST with five test shifts in one run",
        presets.colored_mnist_shift,
        separate_tests=True,
        input_shape=(2, 28, 28),
        n_train_envs=2,
    ),
    _published(
        "sources.cifar10c:CIFAR10C",
        "CIFAR-10; an environment is a corruption at one severity",
        presets.corruptions(image_size=32, steps=5000, lr=6e-3, precision="auto"),
        n_train_envs=56,
    ),
    _published(
        "sources.tiny_imagenet_c:TinyImageNetC",
        "Tiny ImageNet; an environment is a corruption at one severity",
        presets.corruptions(image_size=64, steps=1200, lr=1e-3),
        n_train_envs=51,
    ),
    _published(
        "sources.imagenet_r:ImageNetR",
        "200 ImageNet classes; an environment is a rendition",
        presets.renditions,
        n_train_envs=9,
    ),
    _published(
        "host.wilds.datasets:Camelyon17",
        "WILDS tissue patches; an environment is a hospital",
        paper_pictures(image_size=224, envs_per_step=0),
        n_train_envs=3,
    ),
    _published(
        "host.wilds.datasets:IWildCam",
        "WILDS camera traps; an environment is a camera",
        paper_pictures(image_size=224, envs_per_step=4, select_by="macro_f1"),
        n_train_envs=243,
    ),
    _published(
        "host.wilds.datasets:FMoW",
        "WILDS satellite images; an environment is a year",
        paper_pictures(image_size=224, envs_per_step=4, select_by=OFFICIAL_SELECTION["FMoW"]),
        n_train_envs=11,
    ),
    _published(
        "host.wilds.datasets:RxRx1",
        "WILDS cell images; an environment is an experiment",
        paper_pictures(image_size=256, envs_per_step=4),
        n_train_envs=33,
    ),
    _published(
        "host.wilds.datasets:PovertyMap",
        "WILDS satellite images, with wealth as a number; an environment is a country",
        presets.poverty_map,
    ),
    _published(
        "host.wilds.datasets:Amazon",
        "WILDS product reviews; an environment is a reviewer",
        presets.texts(max_tokens=512, train_holdout=False, select_by=OFFICIAL_SELECTION["Amazon"]),
        n_train_envs=1252,
    ),
    _published(
        "host.wilds.datasets:CivilComments",
        "WILDS online comments; an environment is an identity that they mention",
        presets.texts(
            max_tokens=300, train_holdout=False, select_by=OFFICIAL_SELECTION["CivilComments"]
        ),
        n_train_envs=9,
    ),
    _published(
        "sources.coco:ColoredCOCO",
        "COCO objects on colours that give the class away in training",
        domainbed_pictures(image_size=64, backbone="resnet8", weights="none"),
        n_train_envs=2,
    ),
    _published(
        "sources.coco:COCOPlaces",
        "COCO objects in places that give the class away in training",
        domainbed_pictures(image_size=64, backbone="resnet8", weights="none"),
        n_train_envs=2,
    ),
    _published(
        "sources.ood_bench:NICO",
        "animals and vehicles, whose surroundings are swapped at test time",
        domainbed_pictures(image_size=224, backbone="resnet18", weights="none"),
        n_train_envs=2,
    ),
    _published(
        "sources.ood_bench:CelebABlond",
        "blond hair, which goes with sex in training only",
        domainbed_pictures(image_size=224, backbone="resnet18"),
        n_train_envs=2,
    ),
    _users(
        "reading.images.domains:ImageDomains",
        "your own images: folders, list files or a CSV manifest",
        presets.images,
    ),
    _users_vectors("reading.files:TableDomains", "your own CSV or Parquet table", presets.tables),
    _users_vectors(
        "reading.files:ArrayDomains",
        "your own .npz of signals, features or images",
        presets.array_files,
    ),
    _users(
        "reading.files:TextDomains",
        "your own texts, in a CSV or Parquet table",
        presets.text_files,
    ),
]
