"""The catalogue of methods. Each one's hyperparameters and checks are beside its class."""

from typing import Any

from domainbed_icrm.entries import AdapterEntry, AlgorithmEntry, WrapperEntry
from domainbed_icrm.hooks import hookimpl

#: What tables compare with, and what test-time methods adapt unless another is named.
BASELINE = "ERM"
#: What the demo and a sweep with no names set against it.
FLAGSHIP = "ICRM"
#: The methods that take labels for some of a context's rows: ours, and the obvious one.
WITH_LABELS, FINE_TUNE = "ICRM_Gaussian", "FineTune"
#: What `compare` tries: the simplest first, and those that read context last.
CONSTANT, LINEAR, CENTRED = "Constant", "LinearModel", "CentredLinear"
TREES = "BoostedTrees"
WITHOUT_CONTEXT = (CONSTANT, LINEAR, TREES, BASELINE)
WITH_CONTEXT = (CENTRED, "ContextNorm", FLAGSHIP, WITH_LABELS)
#: Those that take no steps, from the quickest.
AT_ONCE = (CONSTANT, LINEAR, CENTRED, TREES)


def _method(name: str, summary: str, distributed: bool = True, **more: Any) -> AlgorithmEntry:
    target = f"domainbed_icrm.methods.{more.pop('module', name.lower())}:{name}"
    more = {"has_settings": True, "any_envs": True, "distributed": distributed} | more
    return AlgorithmEntry(name, target, summary, **more)


@hookimpl
def domainbed_algorithms() -> list[AlgorithmEntry]:
    penalised: Any = {"module": "penalised", "distributed": False, "stand_in": True}
    classical: Any = {"module": "classical", "distributed": False}
    classical["not_wrappable"] = "it takes no gradient steps"
    linear = classical | {"module": "linear"}
    return [
        _method("ICRM", "a GPT-2 that predicts from unlabeled context", attends=True),
        _method(
            "ICRM_Mix",
            "ICRM trained on pooled environments",
            aliases=("ICRM-Mix",),
            sampling="pooled",
            attends=True,
        ),
        _method("ICRM_Supervised", "ICRM with labelled context", sampling="distinct"),
        _method("ERM_Plus", "ICRM's architecture without context", aliases=("ERM+",)),
        _method("ARM_Plus", "a GPT-2 over the context's mean and the query", aliases=("ARM+",)),
        _method("ARM_CML", "adaptive risk minimisation with a context network", distributed=False),
        _method(
            "ContextNorm",
            "ERM on inputs standardised by the context",
            distributed=False,
            module="context_norm",
        ),
        _method(
            "CLIP_ZeroShot",
            "CLIP's similarity to each class's name, with no training",
            distributed=False,
            not_wrappable="it trains nothing",
        ),
        _method(CONSTANT, "the training mean, or the commonest class", **classical),
        _method(LINEAR, "logistic or ridge regression", **linear),
        _method(CENTRED, "a linear model on inputs standardised by the context", **linear),
        _method(TREES, "gradient-boosted trees", **classical),
        _method("ERM", "empirical risk minimisation", stand_in=True, has_settings=False),
        _method("IRM", "invariant risk minimisation", **penalised),
        _method("VREx", "variance risk extrapolation", **penalised),
    ]


def _adapter(name: str, module: str, summary: str) -> AdapterEntry:
    return AdapterEntry(name, f"domainbed_icrm.adapt.{module}:{name}", summary)


@hookimpl
def domainbed_adapters() -> list[AdapterEntry]:
    return [
        _adapter(WITH_LABELS, "icrm_gaussian", "class Gaussians that follow the context"),
        _adapter("TENT", "tent", "minimises the context's entropy"),
        _adapter("BN_Adapt", "bn_adapt", "BatchNorm statistics from the context"),
        _adapter("Bayesian_BN_Adapt", "bn_adapt", "training and context statistics, blended"),
        _adapter("T3A", "t3a", "class templates from the context's most certain features"),
        _adapter("LAME", "lame", "makes the predictions of similar examples agree"),
        _adapter("EATA", "eata", "entropy of confident, novel examples, with a Fisher penalty"),
        _adapter("SAR", "sar", "sharpness-aware entropy of confident examples"),
        _adapter("CoTTA", "cotta", "a mean teacher with augmentation and random restoring"),
        _adapter("ROID", "roid", "weighted self-training, weight ensembling and a class prior"),
        _adapter(FINE_TUNE, "fine_tune", "the last layer, moved by the context's labels"),
    ]


@hookimpl
def domainbed_wrappers() -> list[WrapperEntry]:
    target, summary = "domainbed_icrm.methods.map:MAP", "model-agnostic adapters"
    return [WrapperEntry("MAP", target, summary, trainer="bilevel", n_batches=2, dial="map_lr")]
