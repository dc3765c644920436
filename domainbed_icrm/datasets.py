"""The catalogue of datasets, with the hyperparameters that each brings."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from domainbed_icrm import registry
from domainbed_icrm.backbones import is_from_scratch
from domainbed_icrm.hooks import DatasetEntry, Hparam, hookimpl
from domainbed_icrm.hparams import TEXT, integer, optional
from domainbed_icrm.presets import fixed, quick_training, table6

Defaults = Callable[[str], dict[str, Hparam]]


def _handwriting(envs_per_step: int, quick_steps: int, train_holdout: bool = False) -> Defaults:
    def defaults(preset: str) -> dict[str, Hparam]:
        if preset == "quick":
            chosen = quick_training(quick_steps, "small_convnet")
        else:
            chosen = table6(small_images=True)
            chosen |= fixed(backbone="convnet", envs_per_step=envs_per_step, batch_size=100)
        return chosen | fixed(train_holdout=train_holdout)

    return defaults


def _rare_groups(preset: str) -> dict[str, Hparam]:
    defaults = _handwriting(envs_per_step=0, quick_steps=3000)(preset)
    if preset != "quick":
        return defaults
    # Without dropout the rare angles, which have as few as 108 digits, are learnt by heart.
    dropout = Hparam(lambda hparams: 0.2 if is_from_scratch(hparams["backbone"]) else 0.0)
    return defaults | {"feature_dropout": dropout}


def _gaussian(preset: str) -> dict[str, Hparam]:
    # The host's featurizer for vectors reads the mlp_ values.
    common = fixed(mlp_width=64, mlp_depth=3, mlp_dropout=0.0)
    if preset == "quick":
        return common | quick_training(600, "mlp") | fixed(envs_per_step=8)
    return common | table6(True) | fixed(backbone="mlp", envs_per_step=10, batch_size=100)


def _colored_mnist(preset: str) -> dict[str, Hparam]:
    """The host's ColoredMNIST keeps the host's values, except under the quick preset."""
    if preset != "quick":
        return {}
    return fixed(backbone="half_size_mlp", batch_size=4096, steps=701, checkpoint_freq=100)


def _colored_mnist_shift(preset: str) -> dict[str, Hparam]:
    backbone = Hparam(lambda hp: "host" if registry.host() else "convnet")
    return _domainbed_search(small_images=True) | {"backbone": backbone} | _colored_mnist(preset)


def _domainbed_search(small_images: bool) -> dict[str, Hparam]:
    """DomainBed's defaults and ranges, for when there is no checkout to give them."""
    if registry.host():
        return {}
    search = table6(small_images)
    if small_images:
        batch_size = Hparam(64, lambda r: int(2 ** r.uniform(3, 9)))
        return {"lr": replace(search["lr"], default=1e-3), "batch_size": batch_size}
    batch_size = Hparam(32, lambda r: int(2 ** r.uniform(3, 5.5)))
    return search | {"lr": replace(search["lr"], default=5e-5), "batch_size": batch_size}


def _pictures(preset: str, image_size: int, full: dict[str, Hparam]) -> dict[str, Hparam]:
    """The `full` values, or the quick ones that all sets of colour pictures share."""
    if preset == "quick":
        image_size = 32
        full = quick_training(1000, "small_convnet") | fixed(data_augmentation=False)
    return full | {"image_size": Hparam(image_size, rule=integer(8, 2048))}


def _icrm_pictures(image_size: int, envs_per_step: int) -> Defaults:
    def defaults(preset: str) -> dict[str, Hparam]:
        full = table6(small_images=False) | fixed(backbone="resnet50", data_augmentation=False)
        full |= fixed(envs_per_step=envs_per_step, batch_size=100)
        return _pictures(preset, image_size, full) | fixed(train_holdout=False)

    return defaults


def _domainbed_pictures(image_size: int, **values: object) -> Defaults:
    return lambda preset: _pictures(
        preset, image_size, _domainbed_search(small_images=False) | fixed(**values)
    )


def _image_domains(preset: str) -> dict[str, Hparam]:
    defaults = _domainbed_pictures(image_size=224, backbone="resnet50")(preset)
    return defaults | {"images": Hparam(None, rule=optional(TEXT))}


_CATALOGUE: list[tuple[DatasetEntry, Defaults]] = [
    (
        DatasetEntry(
            "FEMNIST",
            "domainbed_icrm.data.femnist:FEMNIST",
            "handwritten characters; an environment is a writer",
            fixed_split=True,
            small_images=True,
        ),
        _handwriting(envs_per_step=10, quick_steps=3000),
    ),
    (
        DatasetEntry(
            "RareGroupRotatedMNIST",
            "domainbed_icrm.data.rare_group_rotated_mnist:RareGroupRotatedMNIST",
            "MNIST at 14 angles, the larger ones rare in training",
            fixed_split=True,
            small_images=True,
        ),
        _rare_groups,
    ),
    (
        DatasetEntry(
            "RotatedDigits",
            "domainbed_icrm.data.rotated_digits:RotatedDigits",
            "5,000 real digits at 12 angles; no download",
            fixed_split=True,
            needs_data_dir=False,
            small_images=True,
        ),
        _handwriting(envs_per_step=0, quick_steps=2000, train_holdout=True),
    ),
    (
        DatasetEntry(
            "GaussianShift",
            "domainbed_icrm.data.gaussian_shift:GaussianShift",
            "two shifted Gaussians with a known Bayes accuracy; no download",
            fixed_split=True,
            needs_data_dir=False,
            small_images=True,
        ),
        _gaussian,
    ),
    (
        DatasetEntry(
            "ColoredMNISTShift",
            "domainbed_icrm.data.colored_mnist_shift:ColoredMNISTShift",
            "ColoredMNIST with five test shifts in one run",
            fixed_split=True,
            separate_tests=True,
            small_images=True,
        ),
        _colored_mnist_shift,
    ),
    (
        DatasetEntry(
            "CIFAR10C",
            "domainbed_icrm.data.cifar10c:CIFAR10C",
            "CIFAR-10; an environment is a corruption at one severity",
            fixed_split=True,
        ),
        _icrm_pictures(image_size=32, envs_per_step=10),
    ),
    (
        DatasetEntry(
            "TinyImageNetC",
            "domainbed_icrm.data.tiny_imagenet_c:TinyImageNetC",
            "Tiny ImageNet; an environment is a corruption at one severity",
            fixed_split=True,
        ),
        _icrm_pictures(image_size=64, envs_per_step=10),
    ),
    (
        DatasetEntry(
            "ImageNetR",
            "domainbed_icrm.data.imagenet_r:ImageNetR",
            "200 ImageNet classes; an environment is a rendition",
            fixed_split=True,
        ),
        _icrm_pictures(image_size=224, envs_per_step=0),
    ),
    (
        DatasetEntry(
            "Camelyon17",
            "domainbed_icrm.host.wilds_datasets:Camelyon17",
            "WILDS tissue patches; an environment is a hospital",
            fixed_split=True,
        ),
        _icrm_pictures(image_size=224, envs_per_step=0),
    ),
    (
        DatasetEntry(
            "IWildCam",
            "domainbed_icrm.host.wilds_datasets:IWildCam",
            "WILDS camera traps; an environment is a camera",
            fixed_split=True,
        ),
        _icrm_pictures(image_size=224, envs_per_step=4),
    ),
    (
        DatasetEntry(
            "FMoW",
            "domainbed_icrm.host.wilds_datasets:FMoW",
            "WILDS satellite images; an environment is a year",
            fixed_split=True,
        ),
        _icrm_pictures(image_size=224, envs_per_step=4),
    ),
    (
        DatasetEntry(
            "RxRx1",
            "domainbed_icrm.host.wilds_datasets:RxRx1",
            "WILDS cell images; an environment is an experiment",
            fixed_split=True,
        ),
        _icrm_pictures(image_size=256, envs_per_step=4),
    ),
    (
        DatasetEntry(
            "ColoredCOCO",
            "domainbed_icrm.data.coco_backgrounds:ColoredCOCO",
            "COCO objects on colours that give the class away in training",
            fixed_split=True,
        ),
        _domainbed_pictures(image_size=64, backbone="resnet8", weights="none"),
    ),
    (
        DatasetEntry(
            "COCOPlaces",
            "domainbed_icrm.data.coco_backgrounds:COCOPlaces",
            "COCO objects in places that give the class away in training",
            fixed_split=True,
        ),
        _domainbed_pictures(image_size=64, backbone="resnet8", weights="none"),
    ),
    (
        DatasetEntry(
            "NICO",
            "domainbed_icrm.data.ood_bench:NICO",
            "animals and vehicles, whose surroundings are swapped at test time",
            fixed_split=True,
        ),
        _domainbed_pictures(image_size=224, backbone="resnet18", weights="none"),
    ),
    (
        DatasetEntry(
            "CelebABlond",
            "domainbed_icrm.data.ood_bench:CelebABlond",
            "blond hair, which goes with sex in training only",
            fixed_split=True,
        ),
        _domainbed_pictures(image_size=224, backbone="resnet18"),
    ),
    (
        DatasetEntry(
            "ImageDomains",
            "domainbed_icrm.data.image_domains:ImageDomains",
            "your own domain/class/image folders, or a CSV manifest",
            fixed_split=None,
        ),
        _image_domains,
    ),
]
_DEFAULTS = {entry.name: defaults for entry, defaults in _CATALOGUE}
_DEFAULTS["ColoredMNIST"] = _colored_mnist


@hookimpl
def domainbed_datasets() -> list[DatasetEntry]:
    return [entry for entry, _ in _CATALOGUE]


@hookimpl
def domainbed_hparams(dataset: str, preset: str) -> Mapping[str, Hparam]:
    return _DEFAULTS[dataset](preset) if dataset in _DEFAULTS else {}
