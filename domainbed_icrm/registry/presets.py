"""What each preset gives a kind of dataset, and the options for reading a user's files."""

from collections.abc import Callable
from dataclasses import replace

from domainbed_icrm import registry
from domainbed_icrm.registry.backbones import is_from_scratch, is_frozen_encoder
from domainbed_icrm.settings import (
    BOOLEAN,
    FOR_A_CPU,
    Hparam,
    Hparams,
    ReaderSettings,
    number,
    one_of,
    optional,
    override,
)

Defaults = Callable[[str], dict[str, Hparam]]
#: The scores by which WILDS chooses a model, which only it can compute.
OFFICIAL_SELECTION = {
    "FMoW": "acc_worst_region",
    "Amazon": "10th_percentile_acc",
    "CivilComments": "acc_wg",
    "PovertyMap": "r_wg",
}


def table6(small_images: bool) -> dict[str, Hparam]:
    """The search of the ICRM paper's Table 6."""
    low, high = (-4.5, -2.5) if small_images else (-5, -3.5)
    return {
        "lr": Hparam(1e-4, lambda r: 10 ** r.uniform(low, high), number(0)),
        "weight_decay": Hparam(0.0, lambda r: 10 ** r.uniform(-6, -2), number(0)),
        "resnet_dropout": Hparam(0.0),  # The host would search it.
    }


def fixed(**values: object) -> dict[str, Hparam]:
    """Defaults that a random search leaves alone."""
    return {name: Hparam(value) for name, value in values.items()}


def mirror(keeps_label: bool) -> dict[str, Hparam]:
    return override(ReaderSettings.named("mirror"), {"mirror": Hparam(keeps_label, firm=True)})


def quick_training(steps: int, backbone: str, lr: float = 5e-3) -> dict[str, Hparam]:
    """A budget for 2 CPU cores, the same for every algorithm: steps of 4 x 32 examples."""
    return table6(small_images=True) | {
        "lr": Hparam(lr, lambda r: lr * 10 ** r.uniform(-0.5, 0.3)),
        **fixed(backbone=backbone, envs_per_step=4, batch_size=32, lr_schedule="one_cycle"),
        **fixed(steps=steps + 1, checkpoint_freq=max(1, steps // 2)),
    }


def handwriting(envs_per_step: int, quick_steps: int, train_holdout: bool = False) -> Defaults:
    def defaults(preset: str) -> dict[str, Hparam]:
        if preset == "tuned":
            chosen = quick_training(20_000, "tuned_convnet") | fixed(env_augmentation=1.0)
        elif preset == "quick":
            chosen = quick_training(quick_steps, "small_convnet")
        else:
            chosen = table6(small_images=True)
            chosen |= fixed(backbone="convnet", envs_per_step=envs_per_step, batch_size=100)
        return chosen | fixed(train_holdout=train_holdout)

    return defaults


def rare_groups(preset: str) -> dict[str, Hparam]:
    defaults = handwriting(envs_per_step=0, quick_steps=3000)(preset)
    if preset not in FOR_A_CPU:
        return defaults
    # Without dropout the rare angles, which have as few as 108 digits, are learnt by heart.
    dropout = Hparam(lambda hparams: 0.2 if is_from_scratch(hparams["backbone"]) else 0.0)
    return defaults | {"feature_dropout": dropout}


def vectors(preset: str) -> dict[str, Hparam]:
    # The host's featurizer for vectors reads the mlp_ values.
    common = fixed(mlp_width=64, mlp_depth=3, mlp_dropout=0.0)
    if preset in FOR_A_CPU:
        tuned = fixed(backbone="tuned_mlp", vector_inputs=True) if preset == "tuned" else {}
        return common | quick_training(600, "mlp") | fixed(envs_per_step=8) | tuned
    return common | table6(True) | fixed(backbone="mlp", envs_per_step=10, batch_size=100)


def for_vectors(classes: int, amounts: int, otherwise: int) -> Callable[[Hparams], int]:
    """The length of a minibatch or a context under `tuned`."""
    return lambda hp: (amounts if regresses(hp) else classes) if hp["vector_inputs"] else otherwise


def regresses(hparams: Hparams) -> bool:
    return bool(hparams["task"] == "regression")


def _is_extended(hparams: Hparams) -> bool:
    return "extended_inputs" in hparams and bool(hparams["extended_inputs"])


def _rate_for_vectors(hparams: Hparams) -> float:
    return 1e-3 if is_frozen_encoder(hparams) else 3e-3 if _is_extended(hparams) else 5e-3


def _decay_for_vectors(hparams: Hparams) -> float:
    return 1e-5 if regresses(hparams) else 1e-4 if _is_extended(hparams) else 1e-3


def for_classes(default: Callable[[Hparams], float]) -> Hparam:
    """Noise leaves an example's class as it is, but blurs its amount, so regression has none."""
    return Hparam(lambda hparams: 0.0 if regresses(hparams) else default(hparams))


#: What `tuned` adds for tables, vectors and frozen features. `early_stopping` takes fewer steps.
TUNED_VECTORS = {
    **fixed(vector_inputs=True, early_stopping=True, select_last=True),
    **fixed(steps=20_000, checkpoint_freq=2000, lr_schedule="one_cycle"),
    "envs_per_step": Hparam(lambda hparams: 8 if regresses(hparams) else 4),
    "batch_size": Hparam(for_vectors(48, 101, 48)),
    "lr": Hparam(_rate_for_vectors, lambda r: 10 ** r.uniform(-3.3, -2), number(0)),
    "weight_decay": Hparam(_decay_for_vectors, lambda r: 10 ** r.uniform(-5, -2), number(0)),
    "input_noise": for_classes(lambda hparams: 0.4),
    "feature_dropout": for_classes(lambda hparams: 0.2 * is_from_scratch(hparams["backbone"])),
    # Only a method that sees the context's statistics can undo a new domain's shift.
    "env_augmentation": for_classes(lambda hparams: float(_is_extended(hparams))),
    "env_transforms": Hparam("domains"),
}


def unless_vectors(name: str, usual: Hparam) -> Hparam:
    """For a method's own default, which must not replace what `tuned` gives frozen features."""

    def default(hparams: Hparams) -> object:
        return TUNED_VECTORS[name].default(hparams) if hparams["vector_inputs"] else usual.default

    return replace(usual, default=default) if name in TUNED_VECTORS else usual


def is_quick_colored_mnist(dataset: str, preset: str) -> bool:
    return preset in FOR_A_CPU and dataset in ("ColoredMNIST", "ColoredMNISTShift")


#: Held-out training data prefers a checkpoint from before any penalty, which reads only colour.
_LAST = fixed(select_last=True)


def colored_mnist(preset: str) -> dict[str, Hparam]:
    """The host's ColoredMNIST keeps the host's values, except under the presets for a CPU."""
    if preset not in FOR_A_CPU:
        return {}
    steps = 501 if preset == "tuned" else 701
    budget = {"batch_size": Hparam(4096, firm=True)}  # The same for every algorithm.
    return budget | _LAST | fixed(backbone="half_size_mlp", steps=steps, checkpoint_freq=100)


def colored_mnist_shift(preset: str) -> dict[str, Hparam]:
    backbone = Hparam(lambda hp: "host" if registry.host() else "convnet")
    usual = _domainbed_search(small_images=True) | {"backbone": backbone}
    return usual | _LAST | colored_mnist(preset)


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
    if preset in FOR_A_CPU:
        image_size = 32
        full = quick_training(1000, "small_convnet") | fixed(data_augmentation=False)
    return full | mirror(True) | override(_reader("image_size"), fixed(image_size=image_size))


def paper_pictures(image_size: int, envs_per_step: int, **values: object) -> Defaults:
    def defaults(preset: str) -> dict[str, Hparam]:
        full = table6(small_images=False) | fixed(backbone="resnet50", data_augmentation=False)
        full |= fixed(envs_per_step=envs_per_step, batch_size=100)
        return _pictures(preset, image_size, full) | fixed(train_holdout=False, **values)

    return defaults


#: By the images' size. The second has seen ImageNet, from which Tiny ImageNet is cut.
CORRUPTION_BACKBONES = {32: "colour_convnet", 64: "timm/resnet18.a1_in1k"}


def corruptions(image_size: int, steps: int, lr: float, **values: object) -> Defaults:
    def defaults(preset: str) -> dict[str, Hparam]:
        usual = paper_pictures(image_size, envs_per_step=10)(preset)
        if preset != "tuned":
            return usual
        usual |= override(_reader("image_size"), fixed(image_size=image_size))
        usual |= quick_training(steps, CORRUPTION_BACKBONES[image_size], lr)
        usual["freeze_bn"] = Hparam(False, rule=BOOLEAN, firm=True)
        # Scoring these test sets takes minutes, so only the end is scored.
        usual |= fixed(select_last=True, checkpoint_freq=steps)
        return usual | fixed(env_augmentation=1.0, env_transforms="flip+translate", **values)

    return defaults


def renditions(preset: str) -> dict[str, Hparam]:
    usual = paper_pictures(image_size=224, envs_per_step=0)
    if preset != "tuned":
        return usual(preset)
    # Only an encoder gives vectors, so a backbone that starts untrained is not frozen.
    frozen = Hparam(lambda hparams: hparams["vector_inputs"], rule=BOOLEAN, firm=True)
    return usual("paper") | fixed(backbone="facebook/dinov2-small") | {"freeze_backbone": frozen}


def poverty_map(preset: str) -> dict[str, Hparam]:
    """No pretrained network has seen its 8 bands."""
    chosen = paper_pictures(224, 4, task="regression", select_by=OFFICIAL_SELECTION["PovertyMap"])(
        preset
    )
    chosen |= {} if preset in FOR_A_CPU else fixed(backbone="resnet18", weights="none")
    return chosen | {"fold": Hparam("A", rule=one_of(*"ABCDE"))}


def domainbed_pictures(image_size: int, **values: object) -> Defaults:
    return lambda preset: _pictures(
        preset, image_size, _domainbed_search(small_images=False) | fixed(**values)
    )


def signals(preset: str) -> dict[str, Hparam]:
    if preset == "tuned":
        return quick_training(2000, "tuned_conv1d") | fixed(env_augmentation=1.0)
    if preset == "quick":
        return quick_training(1000, "conv1d")
    return vectors(preset) | fixed(backbone="conv1d")


def arrays(input_shape: tuple[int, ...]) -> Defaults:
    """For data that is given in Python: by whether it is images, signals or vectors."""
    if len(input_shape) == 3 and min(input_shape[1:]) >= 16:
        return handwriting(envs_per_step=10, quick_steps=1000)
    return signals if len(input_shape) == 2 else vectors


_reader = ReaderSettings.named
COLUMNS = _reader("input_column", "label_column", "domain_column", "split_column", "order_column")
LABELS = _reader("missing_labels", "task")
FEATURES = _reader("feature_columns", "categorical_columns", "drop_columns", "keep_columns")
FEATURES |= _reader("decimal", "date_order", "missing_values")
CHANNELS, STANDARDIZE = _reader("channels_last"), _reader("standardize")
_ENCODING, _IMAGES = _reader("encoding"), _reader("images", "layout")
_ROWS = COLUMNS | LABELS | _reader("test_domains", "val_domains", "file")
#: These options describe a file, so they do not follow a model to other data.
OF_A_FILE = (*_IMAGES, *_ENCODING, *_ROWS, *FEATURES, *CHANNELS)
#: All of a user's data has these. By default only data with no validation domain holds a part out.
SPLITTING = override(_reader("drop_copies"), fixed(drop_copies=True)) | {
    "train_holdout": Hparam(None, rule=optional(BOOLEAN))
}


def images(preset: str) -> dict[str, Hparam]:
    usual = domainbed_pictures(image_size=224, backbone="resnet50")(preset)
    return usual | mirror(False) | _IMAGES | _ENCODING | COLUMNS | LABELS | SPLITTING


def tables(preset: str) -> dict[str, Hparam]:
    columns = {name: spec for name, spec in _ROWS.items() if name != "input_column"}
    return vectors(preset) | columns | _ENCODING | FEATURES | STANDARDIZE | SPLITTING


def array_files(preset: str) -> dict[str, Hparam]:
    reading = _ROWS | FEATURES | CHANNELS | STANDARDIZE | SPLITTING
    return signals(preset) | fixed(backbone="by_shape") | reading


def texts(max_tokens: int = 256, **values: object) -> Defaults:
    def defaults(preset: str) -> dict[str, Hparam]:
        if preset in FOR_A_CPU:
            chosen = quick_training(600, "sentence-transformers/all-MiniLM-L6-v2", lr=1e-3)
            chosen["freeze_backbone"] = Hparam(True, rule=BOOLEAN, firm=True)
        else:
            chosen = table6(small_images=False)
            chosen["lr"] = Hparam(1e-5, lambda r: 10 ** r.uniform(-5.5, -4.3))
            chosen |= fixed(backbone="distilbert/distilbert-base-uncased")
            chosen |= fixed(envs_per_step=2, batch_size=100)
        return chosen | override(_reader("max_tokens"), fixed(max_tokens=max_tokens, **values))

    return defaults


def text_files(preset: str) -> dict[str, Hparam]:
    return texts()(preset) | _ROWS | _ENCODING | SPLITTING
