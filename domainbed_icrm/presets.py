"""The hyperparameters of every job, and the building blocks of the presets."""

from collections.abc import Mapping

from domainbed_icrm.hooks import Hparam, Rule, hookimpl
from domainbed_icrm.hparams import BOOLEAN, PRESETS, TEXT, integer, number, one_of, optional

MAX_CONTEXT = 4096
MAX_CONTEXT_SIZES = 256

CONTEXT_SIZES = Rule(
    f"a list of 1 to {MAX_CONTEXT_SIZES} different whole numbers from 0 to {MAX_CONTEXT}",
    lambda sizes: (
        isinstance(sizes, list)
        and 0 < len(sizes) <= MAX_CONTEXT_SIZES
        and all(integer(0, MAX_CONTEXT).accepts(size) for size in sizes)
        and len(set(sizes)) == len(sizes)
    ),
)
_BELOW_ONE = Rule("a number from 0 to below 1", lambda rate: number(0).accepts(rate) and rate < 1)


@hookimpl
def domainbed_hparams(preset: str) -> Mapping[str, Hparam]:
    return {
        "preset": Hparam(preset, rule=one_of(*PRESETS)),
        "context_sizes": Hparam([0, 25, 50, 75, 100], rule=CONTEXT_SIZES),
        "envs_per_step": Hparam(0, rule=integer(0)),
        "examples_per_step": Hparam(None, rule=optional(integer(1, 10**7))),
        "backbone": Hparam("host", rule=TEXT),
        "weights": Hparam("pretrained", rule=TEXT),
        "feature_dropout": Hparam(0.0, rule=_BELOW_ONE),
        "precision": Hparam("fp32", rule=one_of("fp32", "bf16", "auto")),
        "lr_schedule": Hparam("constant", rule=one_of("constant", "one_cycle")),
        "steps": Hparam(None, rule=optional(integer(1, 10**9))),
        "checkpoint_freq": Hparam(None, rule=optional(integer(1))),
        "train_holdout": Hparam(True, rule=BOOLEAN),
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


def quick_training(steps: int, backbone: str, lr: float = 5e-3) -> dict[str, Hparam]:
    """A budget for 2 CPU cores, the same for every algorithm: steps of 4 x 32 examples."""
    return table6(small_images=True) | {
        "lr": Hparam(lr, lambda r: lr * 10 ** r.uniform(-0.5, 0.3)),
        **fixed(backbone=backbone, envs_per_step=4, batch_size=32, lr_schedule="one_cycle"),
        **fixed(steps=steps + 1, checkpoint_freq=max(1, steps // 2)),
    }
