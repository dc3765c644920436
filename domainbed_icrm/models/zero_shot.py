"""A CLIP and the names of some classes, as a trained model."""

from collections.abc import Sequence

from domainbed_icrm import registry
from domainbed_icrm.core.task import Classification
from domainbed_icrm.data.features import Frozen, own_preprocessing
from domainbed_icrm.data.texts import as_texts
from domainbed_icrm.errors import UserError
from domainbed_icrm.methods.clip_zeroshot import CLIP_ZeroShot
from domainbed_icrm.models.trained import TrainedModel
from domainbed_icrm.registry import hparams as hyperparameters
from domainbed_icrm.registry.backbones import encoder_of
from domainbed_icrm.storage.info import ModelInfo


def zero_shot_model(
    name: str, class_names: Sequence[str], template: str | list[str]
) -> TrainedModel:
    names = as_texts(class_names, "class_names")
    if len(set(names)) < max(2, len(names)):
        raise UserError("class_names must hold two or more names, each once.")
    algorithm, dataset = CLIP_ZeroShot.__name__, "ImageDomains"
    chosen = {registry.built_in("backbone"): name, registry.built_in("clip_template"): template}
    hparams = hyperparameters.resolve(
        registry.built_in(algorithm), registry.built_in(dataset), chosen
    )
    steps = own_preprocessing(encoder := str(encoder_of(hparams)))
    frozen = Frozen((3, steps.size, steps.size), encoder, "pretrained")
    method = CLIP_ZeroShot((frozen.width,), len(names), 0, hparams)
    method.set_classes(names)
    args = {"algorithm": algorithm, "dataset": dataset, "trial_seed": 0, "hparams": None}
    info = ModelInfo(args, hparams, method.input_shape, 0, Classification.of(names, ()), names)
    info.readers, info.preprocessing = [frozen.to_store()], steps
    return TrainedModel(method, info)
