"""The catalogue of datasets, with the hyperparameters that each brings."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from domainbed_icrm import registry
from domainbed_icrm.hooks import DatasetEntry, Hparam, hookimpl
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
        _handwriting(envs_per_step=0, quick_steps=3000),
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
            small_images=True,
        ),
        _colored_mnist_shift,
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
