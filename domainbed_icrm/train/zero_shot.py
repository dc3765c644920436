"""A model that needs no data: CLIP, with a head made from names."""

from collections.abc import Sequence
from dataclasses import asdict

import torch

from domainbed_icrm import records
from domainbed_icrm.catalogue import hparams as hyperparameters
from domainbed_icrm.catalogue.encoders import encoder_of
from domainbed_icrm.catalogue.hparam_owners import for_checkout
from domainbed_icrm.catalogue.registry import PREFIX
from domainbed_icrm.data.texts import as_texts
from domainbed_icrm.errors import UserError
from domainbed_icrm.methods.clip_zeroshot import CLIP_ZeroShot
from domainbed_icrm.train import stored_readers
from domainbed_icrm.train.encoded_data import own_preprocessing
from domainbed_icrm.train.job_args import JobArgs
from domainbed_icrm.train.trained_model import TrainedModel


def zero_shot_model(
    name: str, class_names: Sequence[str], template: str | list[str]
) -> TrainedModel:
    names = as_texts(class_names, "class_names")
    if len(set(names)) < max(2, len(names)):
        raise UserError("class_names must hold two or more names, each once.")
    args = JobArgs(None, "ImageDomains", CLIP_ZeroShot.__name__)
    chosen = {PREFIX + "backbone": name, PREFIX + "clip_template": template}
    hparams = hyperparameters.resolve(PREFIX + args.algorithm, PREFIX + args.dataset, chosen)
    steps = own_preprocessing(encoder := str(encoder_of(hparams)))
    frozen = stored_readers.Frozen((3, steps.size, steps.size), encoder, "pretrained")
    method = CLIP_ZeroShot((frozen.width,), len(names), 0, hparams)
    method.meet_data(names, lambda: torch.empty(0))
    about = {"class_names": names, "preprocessing": asdict(steps)}
    return TrainedModel(
        {
            "args": args.to_dict(),
            "model_input_shape": method.input_shape,
            "model_num_classes": len(names),
            "model_num_domains": 0,
            "model_hparams": for_checkout(hparams),
            "model_dict": method.state_dict(),
            records.KEY: about | {"readers": stored_readers.described([frozen])},
        }
    )
