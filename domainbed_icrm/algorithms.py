"""The catalogue of methods: names, aliases and hyperparameters."""

from collections.abc import Mapping
from typing import Any

from domainbed_icrm import registry
from domainbed_icrm.backbones import is_pretrained
from domainbed_icrm.errors import UserError
from domainbed_icrm.hooks import AlgorithmEntry, Hparam, Hparams, Rule, hookimpl
from domainbed_icrm.hparams import BOOLEAN, integer, number, one_of, optional
from domainbed_icrm.presets import MAX_CONTEXT, fixed, table6

MAP_SUFFIX = "_MAP"


def _method(name: str, module: str, summary: str, **traits: Any) -> AlgorithmEntry:
    target = f"domainbed_icrm.methods.{module}:{name}"
    return AlgorithmEntry(name, target, summary, any_envs=True, **traits)


def _in_context(name: str, summary: str, **traits: Any) -> AlgorithmEntry:
    return _method(name, name.lower(), summary, distributed=True, **traits)


_FAMILY = [
    _in_context("ICRM", "a GPT-2 that predicts from unlabeled context"),
    _in_context(
        "ICRM_Mix", "ICRM trained on pooled environments", aliases=("ICRM-Mix",), sampling="pooled"
    ),
    _in_context("ICRM_Supervised", "ICRM with labelled context", sampling="distinct"),
    _in_context("ERM_Plus", "ICRM's architecture without context", aliases=("ERM+",)),
    _in_context("ARM_Plus", "a GPT-2 over the context's mean and the query", aliases=("ARM+",)),
]
_BASELINES = [
    _method("ARM_CML", "arm_cml", "adaptive risk minimisation with a context network"),
    _method("TENT", "tent", "ERM; minimises the context's entropy at test time"),
    _method("BN_Adapt", "bn_adapt", "ERM; BatchNorm statistics from the context"),
    _method("Bayesian_BN_Adapt", "bn_adapt", "ERM; training and context statistics, blended"),
]
_STAND_INS = [
    _method("ERM", "erm", "empirical risk minimisation", stand_in=True, distributed=True),
    _method("IRM", "irm", "invariant risk minimisation", stand_in=True),
    _method("VREx", "vrex", "variance risk extrapolation", stand_in=True),
]
FAMILY = frozenset(entry.name for entry in _FAMILY)
#: They train as ERM does, so `evaluate` can apply them to ERM's weights.
TEST_TIME = ("TENT", "BN_Adapt", "Bayesian_BN_Adapt")
#: The hyperparameters that act only at test time.
TEST_TIME_HPARAMS = ("eval_form", "tent_steps", "tent_lr", "tent_optimizer", "bn_prior_strength")

_MASKED = "it masks gradients, so its step is not the gradient of any objective"
_CLONED = "it steps a clone of the network, so no single objective gives its update"
_PHASED = "it steps the backbone more than once per update, on different objectives"
#: Equation 3 of MAP needs the base's step to be one gradient step on one objective.
NOT_WRAPPABLE = {
    "ANDMask": _MASKED,
    "SANDMask": _MASKED,
    "Fish": _CLONED,
    "MLDG": _CLONED,
    "SagNet": _PHASED,
    "Transfer": _PHASED,
    "ERMPlusPlus": "it predicts with a moving average of its weights, not with those it trains",
    "Fishr": "its penalty comes from backpack's hooks, which do not see the adapters",
}


@hookimpl
def domainbed_algorithms() -> list[AlgorithmEntry]:
    return [*_FAMILY, *_BASELINES, *_STAND_INS]


@hookimpl
def domainbed_derived_algorithm(name: str) -> AlgorithmEntry | None:
    if not name.endswith(MAP_SUFFIX):
        return None
    base = registry.algorithm(base_of(name))
    reason = "it has adapters already" if base.base else NOT_WRAPPABLE.get(base.name)
    if reason:
        raise UserError(f"MAP cannot wrap {base.name} faithfully: {reason}.")
    wrapped = base.name + MAP_SUFFIX
    if wrapped in registry.names("algorithm"):
        wrapped = registry.PREFIX + wrapped
    return AlgorithmEntry(
        wrapped,
        f"domainbed_icrm.methods.map:{wrapped}",
        f"{base.name} with model-agnostic adapters",
        any_envs=base.any_envs,
        sampling=base.sampling,
        base=base.name,
    )


def base_of(wrapped: str) -> str:
    """`icrm:X_MAP` is our MAP on our X, unless it only sets ours apart from another X_MAP."""
    plain, base = wrapped.removeprefix(registry.PREFIX), wrapped.removesuffix(MAP_SUFFIX)
    ours = base.startswith(registry.PREFIX) and registry.plugin_entry("algorithm", base)
    if ours and plain not in registry.names("algorithm"):
        return base
    return plain.removesuffix(MAP_SUFFIX)


@hookimpl
def domainbed_hparams(algorithm: str, dataset: str, preset: str) -> Mapping[str, Hparam]:
    specs = dict(_hparams_of(algorithm, dataset, preset))
    if _is_quick_colored_mnist(dataset, preset):  # Its large batch is every algorithm's budget.
        specs.pop("batch_size", None)
    return specs


def _is_quick_colored_mnist(dataset: str, preset: str) -> bool:
    return preset == "quick" and dataset in ("ColoredMNIST", "ColoredMNISTShift")


def _hparams_of(algorithm: str, dataset: str, preset: str) -> Mapping[str, Hparam]:
    if algorithm in FAMILY:
        return _transformer(preset) | _family_on(dataset, preset)
    if algorithm.endswith(MAP_SUFFIX):
        return _MAP
    if algorithm in ("IRM", "VREx"):
        return _penalty(algorithm, dataset, preset)
    form = {"eval_form": Hparam("protocol", rule=one_of("protocol", "batch"))}
    if algorithm == "ARM_CML":
        quick = preset == "quick"
        return form | {
            "support_size": Hparam(32 if quick else 100, rule=integer(1, MAX_CONTEXT)),
            "batch_size": Hparam(lambda hparams: hparams["support_size"]),
            "context_width": Hparam(8 if quick else 128, rule=integer(1, 4096)),
            "context_channels": Hparam(None, rule=optional(integer(1, 64))),
        }
    if algorithm == "TENT":
        optimizer = "adam" if preset == "release" else "sgd"
        return form | {
            "tent_steps": Hparam(10, rule=integer(1, 1000)),
            "tent_lr": Hparam(lambda hparams: hparams["lr"], rule=number(0)),
            "tent_optimizer": Hparam(optimizer, rule=one_of("sgd", "adam")),
        }
    if algorithm == "Bayesian_BN_Adapt":
        return form | {"bn_prior_strength": Hparam(16, rule=number(0))}
    return form if algorithm == "BN_Adapt" else {}


def _transformer(preset: str) -> dict[str, Hparam]:
    quick = preset == "quick"
    return {
        "context_length": Hparam(31 if quick else 100, rule=integer(1, MAX_CONTEXT)),
        "batch_size": Hparam(lambda hparams: hparams["context_length"] + 1),
        "n_layer": Hparam(2 if quick else 12, rule=integer(1, 256)),
        "n_head": Hparam(4, rule=integer(1, 256)),
        "n_embd": Hparam(64 if quick else 128, rule=integer(1, 16384)),
        "positions": Hparam("none" if quick else "learned", rule=one_of("learned", "none")),
        "head_init": Hparam("gpt2" if quick else "xavier", rule=one_of("xavier", "gpt2")),
        "sequences_per_pass": Hparam(0, rule=integer(0)),
        "freeze_bn": Hparam(is_pretrained),
        "freeze_backbone": Hparam(False, rule=BOOLEAN),
        "compile": Hparam(False, rule=BOOLEAN),
    }


def _family_on(dataset: str, preset: str) -> dict[str, Hparam]:
    if preset == "release" and dataset in ("FEMNIST", "RareGroupRotatedMNIST", "RotatedDigits"):
        return fixed(backbone="release_convnet")
    if dataset in registry.host_entries("dataset"):
        small = registry.dataset(dataset).small_images
        return {} if preset == "quick" and small else table6(small)
    return {}


def _penalty(algorithm: str, dataset: str, preset: str) -> dict[str, Hparam]:
    weight, start = f"{algorithm.lower()}_lambda", f"{algorithm.lower()}_penalty_anneal_iters"
    if _is_quick_colored_mnist(dataset, preset):
        return {
            weight: Hparam(1e4, lambda r: 10 ** r.uniform(2, 5), number(0)),
            start: Hparam(200, rule=number(0)),
        }
    if algorithm in registry.host_entries("algorithm"):
        return {}
    default = 1e2 if algorithm == "IRM" else 1e1
    return {  # The host's values and draws.
        weight: Hparam(default, lambda r: 10 ** r.uniform(-1, 5), number(0)),
        start: Hparam(500, lambda r: int(10 ** r.uniform(0, 4)), number(0)),
    }


_POSITIVE = Rule("a number above 0", lambda value: number(0).accepts(value) and value > 0)
_MAP = {
    "map_lr": Hparam(1e-4, lambda r: 10 ** r.uniform(-5, -3.5), number(0)),
    "map_connection": Hparam("residual", rule=one_of("residual", "serial")),
    "map_form": Hparam("matrix", rule=one_of("matrix", "channel")),
    "map_init": Hparam("random", rule=one_of("random", "identity")),
    "map_init_scale": Hparam(1e-4, rule=number(0)),
    "map_epsilon": Hparam(1e-2, rule=_POSITIVE),
    "map_second_order": Hparam(False, rule=BOOLEAN),
    "map_implicit_only": Hparam(False, rule=BOOLEAN),
    "map_extra_steps": Hparam(0, rule=integer(0, 1000)),
}


@hookimpl
def domainbed_check_hparams(algorithm: str, hparams: Hparams) -> None:
    if algorithm in FAMILY:
        _check_transformer(algorithm, hparams)
    if not algorithm.endswith(MAP_SUFFIX):
        return
    if hparams["precision"] == "bf16":
        raise UserError(f"{algorithm} takes a finite difference, which needs precision fp32.")
    if algorithm.removesuffix(MAP_SUFFIX) in FAMILY and hparams.get("freeze_backbone"):
        raise UserError(f"{algorithm} adapts the backbone, so it cannot have freeze_backbone.")


@hookimpl
def domainbed_unused_hparams(algorithm: str, hparams: Hparams) -> dict[str, str]:
    unused: dict[str, str] = {}
    if not max(hparams["context_sizes"]):
        unused |= dict.fromkeys(TEST_TIME_HPARAMS, "context_sizes has no size above 0")
    if algorithm in FAMILY and hparams["batch_size"] <= hparams["context_length"]:
        unused["context_length"] = f"a sequence cannot outgrow batch_size ({hparams['batch_size']})"
    if algorithm.endswith(MAP_SUFFIX):
        if hparams["map_second_order"]:
            unused["map_epsilon"] = "map_second_order takes no finite difference"
        if (hparams["map_connection"], hparams["map_init"]) == ("serial", "identity"):
            unused["map_init_scale"] = "a serial adapter starts as the identity from zero"
    for start in [name for name in hparams if name.endswith("penalty_anneal_iters")]:
        if hparams["steps"] and hparams[start] >= hparams["steps"]:
            weight = start.replace("penalty_anneal_iters", "lambda")
            unused[weight] = f"it applies from step {hparams[start]} ({start}), after the last"
    return unused


def _check_transformer(algorithm: str, hparams: Hparams) -> None:
    if hparams["n_embd"] % hparams["n_head"]:
        raise UserError(
            f"n_embd ({hparams['n_embd']}) must be a multiple of n_head ({hparams['n_head']})."
        )
    if algorithm in ("ERM_Plus", "ARM_Plus") or hparams["positions"] == "none":
        return
    longest = max(hparams["context_sizes"])
    trained = min(hparams["context_length"], hparams["batch_size"] - 1)
    if longest > trained:
        raise UserError(
            f"context_sizes goes up to {longest}, but {algorithm} learns positions for a context "
            f"of only {trained} (context_length {hparams['context_length']}, batch_size "
            f"{hparams['batch_size']}). Lower context_sizes, raise those, or set positions to none."
        )
