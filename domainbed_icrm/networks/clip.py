"""CLIP's two towers, from open_clip or from Hugging Face."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_icrm.errors import UserError, import_extra
from domainbed_icrm.foreign.hub import cached, from_hub, hub_file

OPEN_CLIP_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")


class Towers(nn.Module):
    """Its forward gives an image's embedding, in the space that it shares with texts."""

    model: Any
    #: From a picture to the image tower's input.
    transform: Callable[[Any], Any]

    def of_texts(self, texts: list[str]) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def class_weights(self, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        """[classes, width]. Times an embedding of unit length, they give CLIP's logits."""
        prompts = ([template.replace("{}", name) for template in templates] for name in names)
        means = [F.normalize(self.of_texts(own), dim=1).mean(0) for own in prompts]
        return self.model.logit_scale.exp() * F.normalize(torch.stack(means), dim=1)


class OpenClip(Towers):
    def __init__(self, name: str) -> None:
        super().__init__()
        open_clip = import_extra("open_clip", "clip")
        if not (weights := hub_file(name, *OPEN_CLIP_WEIGHTS)):
            raise UserError(f"{name} has no {OPEN_CLIP_WEIGHTS[0]}.")
        if "hf_tokenizer_name" in (weights.parent / "open_clip_config.json").read_text():
            for file in ("tokenizer_config.json", "tokenizer.json"):
                hub_file(name, file)
        self.folder = f"local-dir:{weights.parent}"
        self.model, _, self.transform = open_clip.create_model_and_transforms(self.folder)

    def forward(self, x: Tensor) -> Tensor:
        return self.model.encode_image(x)

    def of_texts(self, texts: list[str]) -> Tensor:
        ids = import_extra("open_clip", "clip").get_tokenizer(self.folder)(texts)
        return self.model.encode_text(ids.to(self.model.logit_scale.device))


class HuggingFaceClip(Towers):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.model = name, from_hub("AutoModel", name).float()
        if not hasattr(self.model, "get_text_features"):
            raise UserError(f"{name} is no CLIP: it lacks a tower for texts or for images.")
        self.transform = from_hub("AutoImageProcessor", name)

    def forward(self, x: Tensor) -> Tensor:
        return _embedding(self.model.get_image_features(pixel_values=x))

    def of_texts(self, texts: list[str]) -> Tensor:
        # SigLIP was trained on texts that are padded to the end, and CLIP ignores the padding.
        length = self.model.config.text_config.max_position_embeddings
        options = {"padding": "max_length", "max_length": length, "truncation": True}
        ids = from_hub("AutoTokenizer", self.name)(texts, return_tensors="pt", **options)
        ids = ids["input_ids"].to(self.model.logit_scale.device)
        return _embedding(self.model.get_text_features(input_ids=ids))


def _embedding(output: Any) -> Tensor:
    """transformers 5 gives it among others."""
    return getattr(output, "pooler_output", output)


@lru_cache(maxsize=1)
def towers(name: str) -> Towers:
    """They are shared, so leave them as they are."""
    has_processor = cached(name, "preprocessor_config.json")
    only_hugging_faces = has_processor and not cached(name, *OPEN_CLIP_WEIGHTS)
    is_open_clip = not only_hugging_faces and hub_file(name, "open_clip_config.json")
    kind = OpenClip if is_open_clip else HuggingFaceClip
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.device("cpu"):
        return kind(name).eval().requires_grad_(False)
