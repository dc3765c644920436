"""Encoders give what their own libraries give, over tiny random models of many families."""

import socket

import numpy as np
import pytest
import timm
import torch
import transformers as T
from PIL import Image
from safetensors.torch import load_file, save_file

import domainbed_icrm as icrm
from domainbed_icrm import Domains, UserError
from domainbed_icrm.data.features import Frozen
from domainbed_icrm.data.preprocessing import applied, imitating
from domainbed_icrm.networks.encoders import PASS_SIZE, build_encoder
from tests import encoders
from tests.data.layouts import put
from tests.helpers import TINY, cold_python, sampled
from tests.pictures import write_pictures

SMALL = encoders.SMALL
SEQUENCES = {"vocab_size": 99, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 0}
SEQUENCES |= {
    f"{side}coder_{what}": 2
    for side in ("en", "de")
    for what in ("layers", "attention_heads", "ffn_dim")
}
T5 = {"vocab_size": 99, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
TEXT = {"vocab_size": 99, **SMALL}
VISION = {"image_size": 32, "patch_size": 8, **SMALL}
TWO_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
OF_TEXTS = {
    "bert": TEXT,
    "roformer": TEXT | {"initializer_range": 0.3},
    "marian": SEQUENCES,
    "distilbert": {
        "vocab_size": 99,
        "dim": 16,
        "n_layers": 1,
        "n_heads": 2,
        "hidden_dim": 16,
        "sinusoidal_pos_embds": True,
    },
    "switch_transformers": T5
    | {"num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "t5": T5,
    "gpt2": {"vocab_size": 99, "n_embd": 16, "n_layer": 1, "n_head": 2},
}
OF_IMAGES = {
    "vit": VISION,
    "vit_mae": VISION,
    "dinov2": VISION,
    "beit": VISION,
    "clip": {"text_config": TEXT, "vision_config": VISION},
    "siglip": {"text_config": TEXT, "vision_config": VISION},
    "swin": {
        "image_size": 32,
        "patch_size": 2,
        "embed_dim": 8,
        "depths": [1, 1],
        "num_heads": [2, 2],
        "window_size": 4,
    },
    "convnext": TWO_STAGES | {"num_stages": 2},
    "resnet": TWO_STAGES | {"embedding_size": 8},
}
PHOTO = Image.fromarray(np.random.default_rng(1).integers(256, size=(9, 9, 3), dtype="uint8"))
PHOTO = PHOTO.resize((301, 200), Image.Resampling.BICUBIC)


def saved(family, folder):
    torch.manual_seed(0)
    config = T.AutoConfig.for_model(family, **(OF_TEXTS | OF_IMAGES)[family])
    model = T.AutoModel.from_config(config).eval()
    for weight in model.parameters():  # Or a final norm would do next to nothing.
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", OF_TEXTS)
def test_text_features_are_the_librarys_and_every_weight_has_a_gradient(family, tmp_path):
    model, x = saved(family, tmp_path), torch.randint(4, 99, (3, 20))
    expected = (model.get_encoder() if model.config.is_encoder_decoder else model)(input_ids=x)
    encoder, _ = build_encoder(str(tmp_path), (20,), "pretrained", True)
    torch.testing.assert_close(encoder(x), expected.last_hidden_state.mean(1))
    if family != "switch_transformers":
        torch.autograd.grad(encoder(x).sum(), list(encoder.parameters()))


@pytest.mark.parametrize("family", OF_IMAGES)
def test_image_features_are_the_librarys(family, tmp_path):
    model, x = saved(family, tmp_path), torch.randn(3, 3, 32, 32)
    model.config.mask_ratio = 0.0
    output = getattr(model, "vision_model", model)(pixel_values=x)
    is_token = family in ("vit", "vit_mae")
    expected = output.last_hidden_state[:, 0] if is_token else output.pooler_output.flatten(1)
    encoder, _ = build_encoder(str(tmp_path), (3, 32, 32), "pretrained", False)
    torch.testing.assert_close(encoder(x), expected, atol=1e-4, rtol=1e-4)
    assert encoder(x).equal(encoder(x))


def test_a_reader_of_format_1_keeps_its_pooling(tmp_path):
    model, x = saved("convnext", tmp_path), torch.randn(3, 3, 32, 32)
    found = Frozen((3, 32, 32), str(tmp_path), "pretrained", faithful=False)(x, "x")
    torch.testing.assert_close(found, model(x).last_hidden_state.mean((2, 3)))


def test_a_sentence_encoder_pools_as_it_says(tmp_path):
    model, x = saved("bert", tmp_path), torch.randint(4, 99, (3, 20))
    put(tmp_path / "1_Pooling/config.json", '{"pooling_mode_cls_token": true}')
    found = Frozen((20,), str(tmp_path), "pretrained")(x, "x")
    torch.testing.assert_close(found, model(x).last_hidden_state[:, 0])


@pytest.mark.parametrize(
    ("family", "options"),
    sampled(
        [
            ("EfficientNet", {"size": {"height": 64, "width": 64}}),
            ("Levit", {}),
            ("PoolFormer", {}),
            ("ConvNext", {"size": {"shortest_edge": 384}}),
            ("ConvNext", {"size": {"shortest_edge": 64}}),
            (
                "MobileViT",
                {"size": {"shortest_edge": 72}, "crop_size": {"height": 64, "width": 64}},
            ),
            ("CLIP", {}),
        ],
        2,
    ),
)
@pytest.mark.slow
def test_pixels_are_the_processors(family, options):
    processor = getattr(T, f"{family}ImageProcessor")(**options)
    steps, theirs = imitating(processor, family), applied(processor, PHOTO)
    assert (steps(PHOTO) - theirs).abs().max() < 3 / 255 / min(steps.std)


def test_a_transform_that_cannot_be_followed_is_refused():
    with pytest.raises(UserError, match="cannot follow"):
        imitating(lambda p: np.moveaxis(np.array(p.resize((16, 16)).rotate(90)), 2, 0), "turning")


VIT = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled([VIT, "resnet18.a1_in1k"], 2))
def test_a_frozen_model_of_timms_gives_its_own_features_under_either_spelling(name, tmp_path):
    model = timm.create_model(name).eval()
    save_file(model.state_dict(), tmp_path / "w.safetensors")
    model.reset_classifier(0)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    write_pictures(tmp_path / "data", 2)
    more = {"weights": str(tmp_path / "w.safetensors"), "freeze_backbone": True, "steps": 1}
    for spelling in (name, f"timm/{name}"):
        fitted = icrm.fit(
            "ERM", Domains.from_folder(tmp_path / "data"), backbone=spelling, **more | TINY
        )
        expected = model(transform(PHOTO)[None])
        torch.testing.assert_close(fitted.inputs([PHOTO], "x"), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_a_fine_tuned_one_has_its_own_normalisation_at_the_datasets_size(tmp_path):
    save_file(timm.create_model(VIT).state_dict(), tmp_path / "w.safetensors")
    write_pictures(tmp_path / "data", 2)
    more = {"weights": str(tmp_path / "w.safetensors"), "image_size": 32, "steps": 1}
    model = icrm.fit(
        "ERM", Domains.from_folder(tmp_path / "data"), backbone=f"timm/{VIT}", **more | TINY
    )
    steps = model.preprocessing
    assert (steps.size, steps.mean, steps.std) == (32, (0.5,) * 3, (0.5,) * 3)


@pytest.mark.parametrize("family", ["vit", "dinov2"])
def test_weights_under_the_names_of_an_older_transformers_load(family, tmp_path):
    model, x = saved(family, tmp_path), torch.randn(3, 3, 32, 32)
    encoder, _ = build_encoder(str(tmp_path), (3, 32, 32), "none", True)
    old = {
        f"model.{key}": value for key, value in load_file(tmp_path / "model.safetensors").items()
    }
    assert any("attention.attention.query" in key for key in old)
    encoder.load_state_dict(old | {"is_pooled": encoder.is_pooled})
    torch.testing.assert_close(encoder(x), model(x).last_hidden_state[:, 0])


def test_encoders_that_differ_only_in_their_statistics_are_told_apart(tmp_path):
    model = saved("resnet", tmp_path / "a")
    model.embedder.embedder.normalization.running_mean += 1
    model.save_pretrained(tmp_path / "b")
    a, b = (Frozen((3, 32, 32), str(tmp_path / name), "pretrained").to_store() for name in "ab")
    assert a.digest != b.digest
    assert a.contents != b.contents


@pytest.mark.parametrize("frozen", [True, False])
def test_a_model_of_texts_loads_and_predicts_in_inference_mode(frozen, tmp_path):
    texts, labels, domains = encoders.reviews(24)
    more = {"backbone": encoders.bert(tmp_path / "bert"), "freeze_backbone": frozen, "steps": 1}
    model = icrm.fit("ERM", Domains.from_texts(texts, labels, domains), **more | TINY)
    model.save(tmp_path / "m")
    build_encoder(encoders.bert(tmp_path / "other"), (4,), "pretrained", False)  # No longer cached.
    with torch.inference_mode():
        assert icrm.load(tmp_path / "m").predict(texts).equal(model.predict(texts))


def test_texts_pass_in_parts_with_the_same_features_and_gradients(tmp_path):
    saved("bert", tmp_path)
    encoder, _ = build_encoder(str(tmp_path), (20,), "none", True)
    x = torch.randint(4, 99, (6, 20)).masked_fill(
        torch.arange(20) > 3 * torch.arange(1, 7)[:, None], -1
    )
    passes, found = [], []
    encoder.model.register_forward_pre_hook(
        lambda _, __, given: passes.append(given["input_ids"].numel()), with_kwargs=True
    )
    for encoder.tokens_per_pass in (PASS_SIZE, 40):
        passes.clear()
        features = encoder(x)
        found.append(
            [features, *torch.autograd.grad(features[:, 0].sum(), list(encoder.parameters()))]
        )
    assert max(passes) <= 40
    torch.testing.assert_close(*found)
    usual = T.AutoModel.from_pretrained(tmp_path).config._attn_implementation
    assert encoder.model.config._attn_implementation == usual


def test_frozen_features_are_standardised_by_the_training_domains(tmp_path):
    texts, labels, domains = encoders.reviews(96)
    data = Domains.from_texts(texts, labels, domains, test="toy", val="book")
    model = icrm.fit("ERM", data, backbone=encoders.bert(tmp_path), steps=1, **TINY)
    expected = model.inputs(texts[:32], "x").mean(0)
    torch.testing.assert_close(model.algorithm.featurizer.mean, expected)


@pytest.mark.release
def test_a_warm_cache_serves_without_a_word_to_the_hub_and_gives_the_revision(tmp_path):
    commit, repository = "a" * 40, tmp_path / "hub/models--made--up"
    encoders.bert(repository / "snapshots" / commit)
    put(repository / "refs/main", commit)
    put(repository / ".no_exist" / commit / "1_Pooling/config.json", "")
    code = """
import sys, domainbed_icrm as icrm
data = icrm.Domains.from_texts(["good", "bad"] * 9, [0, 1] * 9, [0] * 18)
for name in ("made/up", "made/up@" + sys.argv[1]):
    model = icrm.fit("ERM", data, preset="quick", steps=1, backbone=name)
    print(model.record["icrm"]["backbone_revision"])
"""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }
        env["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Its own, which gives up after a few seconds.
        env["HF_ENDPOINT"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert (
            cold_python("-c", code, commit, cwd=tmp_path, env=env, timeout=200).ok().out.split()
            == [commit] * 2
        )
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent.accept()
