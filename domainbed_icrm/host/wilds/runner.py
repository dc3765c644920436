"""The plugins' methods, datasets and backbones in WILDS's `run_expt.py`.

With none of their names in a command, each function here only calls WILDS's own.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import nn

from domainbed_icrm import registry
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.data.features import own_preprocessing
from domainbed_icrm.entries import DatasetEntry
from domainbed_icrm.errors import UserError, nearest
from domainbed_icrm.host.wilds.patch import added_dataset, as_a_command
from domainbed_icrm.methods.base import Method, steps_by_its_loss
from domainbed_icrm.registry import hparams as hyperparameters
from domainbed_icrm.registry.backbones import encoder_of, timm_of
from domainbed_icrm.registry.hparams import declared, plugin_specs
from domainbed_icrm.registry.presets import regresses
from domainbed_icrm.runtime.devices import HAS_SAFE_GLOBALS
from domainbed_icrm.settings import MAX_CONTEXT, PRESETS, Hparam, Hparams, integer
from domainbed_icrm.storage.checkpoints import numpy_scalars

#: What every job has, and still means something where WILDS does the training.
OF_THE_NETWORK = {"preset", "weights", "feature_dropout", "resnet_dropout", "freeze_bn"}
OF_THE_NETWORK |= {"freeze_backbone"}
#: Ours -> the flag that takes its place
FLAGS = {
    "lr": "--lr",
    "weight_decay": "--weight_decay",
    "batch_size": "--batch_size",
    "envs_per_step": "--n_groups_per_batch",
    "steps": "--n_epochs",
    "lr_schedule": "--scheduler",
    "backbone": "--model " + registry.built_in("NAME"),
    "sequences_per_pass": "--gradient_accumulation_steps",
    "context_sizes": "--model_kwargs context_size=N",
}
USUAL_CONTEXT, USUAL_GROUPS, USUAL_EPOCHS = 100, 2, 10
#: Flags that came with WILDS 2, which forks leave out, with the values that turn them off.
_IF_A_FORK_LACKS_THEM: dict[str, Any] = {"unlabeled_split": None, "pretrained_model_path": None}
_IF_A_FORK_LACKS_THEM |= {"load_featurizer_only": False, "gradient_accumulation_steps": 1}
_OF_REGRESSION: dict[str, Any] = {
    "loss_function": "mse",
    "algo_log_metric": "mse",
    "val_metric": "mse_avg",
    "val_metric_decreasing": True,
    "process_outputs_function": None,
}
_OF_OUR_METHODS = {"train_loader": "group", "eval_loader": "standard", "uniform_over_groups": True}
_OF_WILDS = DatasetEntry("WILDS", "", needs_data_dir=False)
_added: set[str] = set()


class Models(list[str]):
    """`--model icrm:NAME` is a backbone of ours."""

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or registry.is_marked(str(name))


def add_names(module: ModuleType) -> None:
    names = (e.name for _, e in registry.owned_entries("algorithm") if not e.stand_in)
    _added.update(name for name in names if name not in module.algorithms)
    _added.difference_update(entry.name for _, entry in registry.owned_entries("adapter"))
    module.algorithms.extend(sorted(_added))
    vars(module)["models"] = Models(module.models)


def _replacing(ours: Callable[..., Any]) -> Callable[[ModuleType], None]:
    """A patch that replaces the module's function of this name, and passes it as `original`."""

    def patch(module: ModuleType) -> None:
        original = getattr(module, ours.__name__)
        setattr(module, ours.__name__, as_a_command()(functools.partial(ours, original)))

    return patch


@_replacing
def populate_defaults(original: Any, config: Any) -> Any:
    """What the user gave always stays."""
    utils, our_method = import_module("configs.utils"), config.algorithm in _added
    dataset = None if config.dataset in utils.dataset_defaults else added_dataset(config.dataset)
    if not (dataset or our_method or registry.is_marked(config.model or "")):
        return original(config)
    vars(config).update(_IF_A_FORK_LACKS_THEM | vars(config))
    entry = registry.dataset(dataset) if dataset else _OF_WILDS
    algorithm = config.algorithm if our_method else BASELINE
    our_model = registry.is_marked(config.model) if config.model else bool(dataset)
    if our_method:
        _check_method(config)
        utils.algorithm_defaults[algorithm] = dict(_OF_OUR_METHODS)
    size = config.model_kwargs.pop("context_size", None) if our_method else None
    options = {k: v for k, v in config.dataset_kwargs.items() if dataset and k != "test_envs"}
    chosen = _chosen(config, algorithm, our_model)
    if entry.preset != PRESETS[0] and "preset" not in options:
        chosen.setdefault("preset", PRESETS[0])  # `tuned` needs this package's own training.
    usual = hyperparameters.values(algorithm, entry, options | chosen)
    n_groups = config.n_groups_per_batch or usual["envs_per_step"] or USUAL_GROUPS
    if our_method:
        chosen |= _sequences(config, usual["batch_size"], n_groups, size)
    hparams = config.icrm_hparams = _resolved(algorithm, entry, options | chosen)
    if our_model:
        _use_our_model(config, utils, hparams, bool(dataset))
    if dataset:
        defaults = _dataset_defaults(hparams, n_groups) | _inputs(config, entry, hparams, our_model)
        utils.dataset_defaults[config.dataset] = defaults
        config.dataset_kwargs = config.dataset_kwargs | _for_the_view(config, chosen, our_model)
    config = original(config)
    if our_method and config.loss_function not in ("cross_entropy", "mse"):
        raise UserError(
            f"{config.algorithm} takes the loss cross_entropy or mse, not {config.loss_function}."
        )
    if our_model and config.transform:
        _normalise_for_timm(hparams)
    return config


def _resolved(algorithm: str, entry: DatasetEntry, chosen: Hparams) -> Hparams:
    hparams = hyperparameters.resolve(algorithm, entry, chosen)
    if hparams["env_augmentation"] or hparams["context_variety"]:
        raise UserError(
            f"The preset {hparams['preset']} makes new environments in training, which "
            "run_expt.py does not. Use preset=quick, or `domainbed-icrm train`."
        )
    return hparams


def _use_our_model(config: Any, utils: ModuleType, hparams: Hparams, our_data: bool) -> None:
    config.model = registry.built_in(hparams["backbone"])
    utils.model_defaults[config.model] = {}
    if config.pretrained_model_path or config.load_featurizer_only:
        raise UserError(f"{config.model} takes its weights from --model_kwargs weights=FILE.")
    if encoder_of(hparams) and (config.transform or not our_data):
        raise UserError(
            f"{config.model} has its own preprocessing, which only this package's datasets "
            "give it, and only without --transform."
        )


def _for_the_view(config: Any, chosen: Hparams, our_model: bool) -> dict[str, Any]:
    """Keywords of `WildsView`, whose inputs must suit the model."""
    names = OF_THE_NETWORK & chosen.keys() | ({"backbone"} if our_model else set())
    inputs = "tensors" if our_model and not config.transform else "rgb"
    return {"hparams": {name: config.icrm_hparams[name] for name in names}, "inputs": inputs}


def _normalise_for_timm(hparams: Hparams) -> None:
    """WILDS's transforms end in ImageNet's mean and deviation, which many of timm's never saw."""
    name = timm_of(hparams)
    if name and hparams["weights"] != "none":
        own = own_preprocessing(name)
        transforms = vars(import_module("transforms"))
        transforms["_DEFAULT_IMAGE_TENSOR_NORMALIZATION_MEAN"] = list(own.mean)
        transforms["_DEFAULT_IMAGE_TENSOR_NORMALIZATION_STD"] = list(own.std)


def _check_method(config: Any) -> None:
    name, kind = config.algorithm, registry.algorithm(config.algorithm).load()
    if getattr(kind, "uses_labels", False):
        raise UserError(f"{name} reads its context's labels, which WILDS's scores must not use.")
    if not (steps_by_its_loss(kind) and kind.encode is not Method.encode):
        raise UserError(
            f"run_expt.py takes methods that have a `loss` and encode each input alone, which "
            f"{name} does not. It runs on WILDS's datasets with `domainbed-icrm train`."
        )
    if config.unlabeled_split or (isinstance(config.device, list) and len(config.device) > 1):
        raise UserError(f"Here {name} takes neither --unlabeled_split nor several devices.")
    if config.train_loader == "standard":
        raise UserError(f"{name} draws its own batches by group. Leave out --train_loader.")


def _chosen(config: Any, algorithm: str, our_model: bool) -> Hparams:
    """Our hyperparameters, taken out of `--model_kwargs`. The rest is for WILDS's model."""
    own = declared(algorithm, "", "paper") - declared(BASELINE, "", "paper")
    allowed = (own | OF_THE_NETWORK) - FLAGS.keys()
    if not our_model:
        allowed -= {"weights", "feature_dropout", "resnet_dropout"}
    for key in config.model_kwargs.keys() - allowed:
        if key in FLAGS:
            raise UserError(f"In run_expt.py, give {key} as {FLAGS[key]}.")
        if our_model or key in plugin_specs():
            hint = nearest(key, [*allowed, "context_size"])
            raise UserError(f"--model_kwargs has {key!r}, which nothing here reads.{hint}")
    given = sorted(allowed & config.model_kwargs.keys())
    chosen = {key: config.model_kwargs.pop(key) for key in given}
    if not our_model:  # WILDS trains its models' BatchNorm.
        chosen.setdefault("freeze_bn", False)
    elif config.model:
        chosen["backbone"] = registry.unmarked(config.model)
    return chosen


def _sequences(config: Any, usual_length: int, n_groups: int, size: int | None) -> Hparams:
    """A batch is one sequence from each of its groups."""
    config.n_groups_per_batch = n_groups
    config.batch_size = config.batch_size or n_groups * usual_length
    length, rest = divmod(config.batch_size, n_groups)
    if rest or length < 2:
        raise UserError(
            f"--batch_size {config.batch_size} must be --n_groups_per_batch ({n_groups}) times the "
            "length of a sequence, which is at least 2."
        )
    config.context_size = min(USUAL_CONTEXT, length - 1, usual_length - 1) if size is None else size
    Hparam(0, rule=integer(0, MAX_CONTEXT)).check("context_size", config.context_size)
    return {"batch_size": length, "context_sizes": [config.context_size]}


def _dataset_defaults(hparams: Hparams, n_groups: int) -> dict[str, Any]:
    rates = [f"dann_{part}_lr" for part in ("classifier", "featurizer", "discriminator")]
    usual = dict.fromkeys(["lr", *rates], hparams["lr"]) | {
        "split_scheme": "official",
        "groupby_fields": ["environment"],
        "no_group_logging": True,
        "loss_function": "cross_entropy",
        "algo_log_metric": "accuracy",
        "process_outputs_function": "multiclass_logits_to_pred",
        "val_metric": "acc_avg",
        "val_metric_decreasing": False,
        "optimizer": "Adam",
        "weight_decay": hparams["weight_decay"],
        "scheduler": {"one_cycle": "cosine_schedule_with_warmup"}.get(hparams["lr_schedule"]),
        "n_epochs": USUAL_EPOCHS,
        "n_groups_per_batch": n_groups,
        "batch_size": n_groups * int(hparams["batch_size"]),
        "irm_lambda": 1.0,
        "dann_penalty_weight": 0.1,
    }
    return usual | _OF_REGRESSION if regresses(hparams) else usual


def _inputs(config: Any, entry: DatasetEntry, hparams: Hparams, our_model: bool) -> dict[str, Any]:
    """WILDS's models take what its own transforms give."""
    if "max_tokens" in hparams:
        return {} if our_model else {"transform": "bert", "max_token_length": hparams["max_tokens"]}
    side = hparams.get("image_size") or (entry.input_shape or (0,))[-1]
    resolution = {"target_resolution": (side, side)} if side else {}
    return resolution if our_model else resolution | {"transform": "image_base"}


@_replacing
def initialize_algorithm(
    original: Any, config: Any, datasets: Any, train_grouper: Any, *more: Any, **named: Any
) -> Any:
    if HAS_SAFE_GLOBALS:  # A checkpoint holds its score, which on Amazon is NumPy's.
        torch.serialization.add_safe_globals(numpy_scalars())
    if hasattr(config, "icrm_hparams"):
        train = datasets["train"]["dataset"]
        config.icrm_example = train[0][0]
        if train.is_classification == (config.loss_function == "mse"):
            raise UserError(
                f"The loss {config.loss_function} does not fit this data's targets. For a file "
                "of amounts, give --dataset_kwargs task=regression."
            )
    if config.algorithm not in _added:
        return original(config, datasets, train_grouper, *more, **named)
    from domainbed_icrm.host.wilds.in_context import InContext

    return InContext(config, datasets, train_grouper)


@_replacing
def initialize_model(original: Any, config: Any, d_out: int, is_featurizer: bool = False) -> Any:
    if not registry.is_marked(config.model or ""):
        return original(config, d_out, is_featurizer)
    from domainbed_icrm.networks.backbone import build_backbone

    featurizer = build_backbone(tuple(config.icrm_example.shape), config.icrm_hparams)
    parts = (featurizer, nn.Linear(featurizer.n_outputs, d_out))
    whole = nn.Sequential(*parts)
    for network in (*parts, whole):
        vars(network)["needs_y"] = False
    vars(featurizer)["d_out"], vars(whole)["d_out"] = featurizer.n_outputs, d_out
    return parts if is_featurizer else whole
