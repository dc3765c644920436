"""Zero-shot CLIP (Radford et al. 2021): a cosine head, made from the classes' names."""

import re
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_icrm.core.predictor import Shape
from domainbed_icrm.data.batch import Batch, Minibatches
from domainbed_icrm.entries import AlgorithmEntry
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.methods.base import Losses, Method
from domainbed_icrm.networks.clip import towers
from domainbed_icrm.registry.backbones import CLIP, encoder_of
from domainbed_icrm.settings import TEXT, JobSettings, Rule, Setting, optional

USUAL_CLIP = "timm/vit_base_patch32_clip_224.openai"
USUAL_TEMPLATE = "a photo of a {}."


def _are_texts(values: object) -> bool:
    return isinstance(values, list) and bool(values) and all(map(TEXT.accepts, values))


def _are_templates(value: object) -> bool:
    templates = value if isinstance(value, list) else [value]
    return _are_texts(templates) and all("{}" in str(template) for template in templates)


_TEMPLATES = Rule("a text with {} in the place of the class, or a list of such", _are_templates)
_NAMES = optional(Rule("a list of texts", _are_texts))


class ZeroShotSettings(JobSettings):
    clip_template = Setting[str | list[str]](USUAL_TEMPLATE, _TEMPLATES)
    clip_class_names = Setting[list[str] | None](None, _NAMES)
    backbone = Setting(CLIP + USUAL_CLIP)
    freeze_backbone = Setting(True)
    steps = Setting[int | None](1)

    def check(self, algorithm: AlgorithmEntry) -> None:
        if not self.freeze_backbone:
            raise UserError(f"{algorithm.name}: zero-shot CLIP is frozen, and trains nothing.")


class CLIP_ZeroShot(Method, stateless=True):
    """Its inputs are the image tower's embeddings, which jobs compute once and cache."""

    settings = ZeroShotSettings()
    uses_context = trains = False

    def _build_for(self, input_shape: Shape, num_classes: int) -> None:
        self.classifier = nn.Linear(input_shape[0], num_classes, bias=False)

    def set_classes(self, class_names: Sequence[str]) -> None:
        settings = self.settings
        names = settings.clip_class_names or [name.replace("_", " ") for name in class_names]
        if len(names) != len(class_names) or any(re.fullmatch(r"n\d{8}", name) for name in names):
            raise UserError(
                f"CLIP needs the classes in words. Set clip_class_names to {len(class_names):,} "
                f"names, in the order of {listing(class_names)}."
            )
        name = str(encoder_of(self.hparams)).removeprefix(CLIP)
        template = settings.clip_template
        templates = [template] if isinstance(template, str) else template
        self.classifier.weight.data.copy_(towers(name).class_weights(names, templates))

    def update(self, minibatches: Minibatches | Batch, unlabeled: object = None) -> Losses:
        return {}

    def answer(self, queries: Tensor, context: Tensor, sizes: Sequence[int]) -> Tensor:
        return self.classifier(F.normalize(queries, dim=1)).expand(len(sizes), -1, -1)
