"""Pretrained encoders as backbones: fine-tuned, or frozen below a few layers that train."""

import copy
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from importlib import metadata
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from domainbed_icrm import notices
from domainbed_icrm.core.predictor import Shape
from domainbed_icrm.errors import UserError, listing
from domainbed_icrm.foreign.hub import from_hub, hub_file, quietly, revision_of
from domainbed_icrm.networks.clip import towers
from domainbed_icrm.networks.layers import Backbone, InputNoise
from domainbed_icrm.registry.backbones import CLIP, encoder_of, is_frozen_encoder, is_timms
from domainbed_icrm.settings import Hparams, JobSettings, StoredRules

#: Tokens times layers times width, of one pass. In training it takes about 4 GB.
PASS_SIZE = 2**25
POOLINGS = ("mean_tokens", "cls_token", "lasttoken")


class Encoder(nn.Module):
    features: Callable[..., Tensor]

    def __init__(self, model: Any, faithful: bool) -> None:
        super().__init__()
        self.model, self.faithful = model, faithful
        #: The names of the weights that some inputs do not reach, such as experts'.
        self.seldom_used: list[str] = []

    def forward(self, x: Tensor) -> Tensor:
        features = self.features(x)
        if not (self.seldom_used and features.requires_grad):
            return features
        # Several algorithms differentiate by every weight, so each must be in the graph.
        return features + 0 * sum(self.get_parameter(n).flatten()[0] for n in self.seldom_used)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """transformers renames layers between its versions, and knows the old names itself."""
        prefix, own = f"{prefix}model.", self.model.state_dict().keys()
        saved = {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}
        if saved.keys() != own:
            with suppress(Exception), quietly(), torch.random.fork_rng(devices=[]):
                given = {"config": self.model.config, "state_dict": dict(saved)}
                model, report = self.model.from_pretrained(None, output_loading_info=True, **given)
                if not own & set(report["missing_keys"]):
                    renamed = {prefix + key: model.state_dict()[key] for key in own}
                    for key in saved:
                        del state[prefix + key]
                    state |= renamed
            is_renamed = len(saved) == len(own) and any(prefix + key not in state for key in own)
            if is_renamed and hasattr(self.model, "from_pretrained"):
                raise UserError(
                    f"transformers {metadata.version('transformers')} does not know the saved "
                    f"encoder's names, such as {min(saved.keys() - own)}. If the model was saved "
                    "under a later transformers, upgrade to that."
                )
        super()._load_from_state_dict(state, prefix.removesuffix("model."), *rest)


class TextEncoder(Encoder):
    """Gives the features of token ids, with -1 after the end."""

    def __init__(self, model: Any, faithful: bool, pooling: str) -> None:
        config = model.config
        super().__init__(model.get_encoder() if config.is_encoder_decoder else model, faithful)
        self.padding = getattr(config, "pad_token_id", None) or 0
        size = getattr(config, "hidden_size", 768) * getattr(config, "num_hidden_layers", 12)
        self.tokens_per_pass = PASS_SIZE // size
        # A buffer, so that a saved model does not depend on what the hub says later.
        self.pooling: Tensor
        self.register_buffer("pooling", torch.tensor(POOLINGS.index(pooling)), faithful)

    def features(self, ids: Tensor) -> Tensor:
        if ids.is_floating_point():
            raise UserError(
                "A text encoder takes token ids, which cannot be blended, as some algorithms do "
                'with their inputs. With "freeze_backbone": true they work on its features.'
            )
        longest = ids.shape[1] if ids.is_meta else int((ids >= 0).sum(1).max())
        parts = ids.split(max(1, self.tokens_per_pass // longest))
        if len(parts) == 1 or not torch.is_grad_enabled():
            return torch.cat([self._of_one_pass(part) for part in parts])
        # Each part runs again in the backward pass, so only one's activations are ever held.
        return torch.cat([checkpoint(self._of_one_pass, p, use_reentrant=False) for p in parts])

    def _of_one_pass(self, ids: Tensor) -> Tensor:
        if not ids.is_meta:
            ids = ids[:, : int((ids >= 0).sum(1).max())]
        mask = ids >= 0
        output = self.model(input_ids=ids.where(mask, self.padding), attention_mask=mask.long())
        place = mask.cumsum(1)
        chosen = torch.stack([mask, place == 1, place == place[:, -1:]])
        mask = mask & chosen.index_select(0, self.pooling[None])[0]
        return (output.last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class VisionEncoder(Encoder):
    """The model's own pooled output if it is trained; or the class token's, or else the mean."""

    def __init__(self, model: Any, faithful: bool, missing: Collection[str]) -> None:
        super().__init__(model, faithful)
        names = " ".join(name for name, _ in model.named_parameters())
        self.has_class_token = "cls_token" in names or "class_embedding" in names
        # A dense layer with tanh, as ViT has, is left out by the model's own classifier too.
        is_dense = "pooler.dense" in names
        is_untrained = any(key.startswith(("pooler.", "layernorm.")) for key in missing)
        self.is_pooled: Tensor
        is_pooled = int(faithful and not (is_dense or is_untrained))  # Fish cannot subtract bools.
        self.register_buffer("is_pooled", torch.tensor(is_pooled), faithful)
        self.masks = faithful and model.config.model_type == "vit_mae"
        if self.masks:
            model.config.mask_ratio = 0.0

    def features(self, x: Tensor) -> Tensor:
        more = {}
        if self.masks:  # It would shuffle the patches at random.
            count = self.model.embeddings.patch_embeddings.num_patches
            more["noise"] = torch.arange(count, device=x.device).expand(len(x), -1)
        output = self.model(pixel_values=x.contiguous(), **more)
        hidden, pooled = output.last_hidden_state, getattr(output, "pooler_output", None)
        if hidden.ndim == 4:
            plain = hidden.mean((2, 3))
        else:
            plain = hidden[:, 0] if self.has_class_token else hidden.mean(1)
        if pooled is None or not self.faithful or pooled.numel() != plain.numel():
            return plain
        return torch.where(self.is_pooled > 0, pooled.flatten(1), plain)


@torch.inference_mode(False)
def hugging_face_encoder(
    name: str, shape: Shape, pretrained: bool, faithful: bool
) -> tuple[nn.Module, int]:
    from transformers import AutoModel

    if pretrained:
        model, report = from_hub("AutoModel", name, output_loading_info=True)
    else:
        model = AutoModel.from_config(from_hub("AutoConfig", name))
    missing = report["missing_keys"] if pretrained else ()
    untrained = {id(p): key for key, p in model.float().named_parameters() if key in missing}
    if len(shape) == 1:
        pooling = _pooling(name, model) if faithful and pretrained else POOLINGS[0]
        encoder: Encoder = TextEncoder(getattr(model, "text_model", model), faithful, pooling)
        example = torch.full((1, min(shape[0], 4)), 3)
    else:
        encoder = VisionEncoder(getattr(model, "vision_model", model), faithful, missing)
        example = torch.zeros(1, *shape)
    try:
        with torch.enable_grad():
            features = encoder.eval()(example)
            if not features.is_meta:
                features.square().sum().backward()
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        kind = "texts" if len(shape) == 1 else f"images of shape {shape}"
        raise UserError(f"The backbone {name} cannot encode {kind}: {error}") from error
    lacking = []
    for key, weight in list(encoder.named_parameters()) if not features.is_meta else ():
        path, _, own_key = key.rpartition(".")
        owner = encoder.get_submodule(path)
        is_reached = weight.grad is not None
        if not faithful and not is_reached:
            delattr(owner, own_key)
            owner.register_buffer(own_key, torch.zeros_like(weight), persistent=False)
        elif not weight.requires_grad:  # Such as a table of sines.
            delattr(owner, own_key)
            owner.register_buffer(own_key, weight.data)
        elif not is_reached:
            encoder.seldom_used.append(key)
        if id(weight) in untrained:
            is_pooling = faithful and key.startswith(("model.pooler.", "model.layernorm."))
            if weight.grad is not None and (weight.grad.any() or not is_pooling):
                lacking.append(untrained[id(weight)])
            weight.data.zero_()  # Or it would differ from one loading to the next.
    if lacking:
        raise UserError(f"The backbone {name} comes without the weights {listing(lacking)}.")
    encoder.zero_grad()
    return encoder, features.shape[1]


def _pooling(name: str, model: Any) -> str:
    """A model of sentence-transformers says how its tokens are pooled."""
    if hasattr(model, "text_model"):  # CLIP's and its relatives' end token has seen the text.
        return "lasttoken"
    try:
        path = hub_file(name, "1_Pooling/config.json")
    except UserError:
        notices.caveat(
            f"The hub cannot be asked how {name} pools its tokens, so they are averaged."
        )
        return POOLINGS[0]
    stated = json.loads(path.read_bytes()) if path else {}
    return next((kind for kind in POOLINGS if stated.get(f"pooling_mode_{kind}")), POOLINGS[0])


class OverFeatures(Backbone):
    """What trains on a frozen encoder's features, so that every algorithm has layers to shape."""

    over_frozen_encoder = True

    def __init__(self, width: int, hparams: Hparams) -> None:
        linear, dropout = nn.Linear(width, width), nn.Dropout(JobSettings(hparams).resnet_dropout)
        nn.init.eye_(linear.weight)
        nn.init.zeros_(linear.bias)
        super().__init__(nn.Sequential(nn.LayerNorm(width), dropout, linear), width, hparams)
        self.noise = InputNoise(JobSettings(hparams).input_noise)
        self.standardizes = StoredRules(hparams).faithful_backbones
        self.mean: Tensor
        self.std: Tensor
        self.register_buffer("mean", torch.zeros(width), self.standardizes)
        self.register_buffer("std", torch.ones(width), self.standardizes)

    def fit_statistics(self, sample: Callable[[], Tensor]) -> None:
        """A few features are far larger than the rest, and would drown them."""
        if self.standardizes:
            std, mean = torch.std_mean(sample(), 0, correction=0)
            own = slice(len(mean))  # ARM_CML appends a map of the context.
            self.mean[own], self.std[own] = mean, std.where(std > 1e-6 * std.max(), 1)

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise _outside_a_job()
        return self.layers(self.noise((x - self.mean) / self.std))


def encoder_backbone(input_shape: Shape, hparams: Hparams) -> Backbone:
    if is_frozen_encoder(hparams):
        if len(input_shape) != 1:
            raise _outside_a_job()
        return OverFeatures(input_shape[0], hparams)
    of_text = len(input_shape) == 1
    shape = input_shape if of_text else (3, *input_shape[1:])
    weights, faithful = JobSettings(hparams).weights, StoredRules(hparams).faithful_backbones
    encoder, width = build_encoder(str(encoder_of(hparams)), shape, weights, True, faithful)
    layers = [copy.deepcopy(encoder), nn.Dropout(JobSettings(hparams).resnet_dropout)]
    if shape != input_shape:  # Such as an image stacked with a map of its context.
        mixer = nn.Conv2d(input_shape[0], 3, 1, bias=False)
        with torch.no_grad():
            mixer.weight.mul_(0.1).add_(torch.eye(3, input_shape[0])[..., None, None])
        layers.insert(0, mixer)
    return Backbone(nn.Sequential(*layers), width, hparams, takes_tokens=of_text)


def build_encoder(
    name: str, shape: Shape, weights: str, trains: bool, faithful: bool = True
) -> tuple[nn.Module, int]:
    """With the width of its features. It may be shared, so copy it before changing it."""
    if is_timms(name):
        from domainbed_icrm.networks.timm_models import timm_network

        return timm_network(name, shape, weights)
    if name.startswith(CLIP):
        if trains or len(shape) != 3:
            raise UserError(f'{name} encodes images, and only with "freeze_backbone": true.')
        with torch.no_grad():
            encoder = towers(name.removeprefix(CLIP))
            return encoder, encoder.cpu()(torch.zeros(1, *shape)).shape[1]
    if weights not in ("pretrained", "none"):
        raise UserError(
            f'With {name}, weights must be "pretrained" or "none". For other weights, give the '
            "folder that `save_pretrained` wrote as the backbone."
        )
    if weights == "pretrained":
        return _pretrained(name, shape, faithful)
    return hugging_face_encoder(name, shape, False, faithful)


@lru_cache(maxsize=1)  # Fish builds its backbone again at every step.
def _pretrained(name: str, shape: Shape, faithful: bool) -> tuple[nn.Module, int]:
    with torch.random.fork_rng(devices=[]):
        return hugging_face_encoder(name, shape, True, faithful)


@contextmanager
def attention_with_second_derivative() -> Iterator[None]:
    """The fused kernels have none, and several algorithms take it."""
    kernels = torch.backends.cuda  # These switches govern the CPU's kernel too.
    with ExitStack() as stack:
        for kind in ("flash", "mem_efficient", "cudnn"):
            if enable := getattr(kernels, f"enable_{kind}_sdp", None):
                stack.callback(enable, getattr(kernels, f"{kind}_sdp_enabled")())
                enable(False)
        yield


def _outside_a_job() -> UserError:
    return UserError(
        "A frozen encoder's features are computed by this package's jobs and by `fit`. "
        'In a loop of your own, set "freeze_backbone" to false.'
    )


def revision_in_use(name: str, weights: str) -> str | None:
    """The hub's commit of a backbone that has been loaded from there."""
    if weights != "pretrained":
        return None
    if is_timms(name):
        from domainbed_icrm.networks.timm_models import on_the_hub

        return (repository := on_the_hub(name)) and revision_of(repository)
    return revision_of(name.removeprefix(CLIP))
