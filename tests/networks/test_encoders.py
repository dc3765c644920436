import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

import domainbed_icrm as icrm
from domainbed_icrm import Domains, UserError
from domainbed_icrm.data import texts as text_module
from domainbed_icrm.data.features import Frozen, own_preprocessing
from domainbed_icrm.foreign.hub import from_hub
from domainbed_icrm.networks import encoders
from tests import encoders as tiny_models
from tests.data import layouts
from tests.helpers import TINY, cli, pairwise, records, sweep, tiny, train

pytestmark = pytest.mark.slow
TEXTS, LABELS, SOURCES = tiny_models.reviews()
PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 13, 3), dtype=np.uint8))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_models.bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return tiny_models.vit(tmp_path_factory.mktemp("vit"))


@pytest.fixture
def reviews(tmp_path):
    frame = pd.DataFrame({"Review": TEXTS, "label": LABELS, "domain": SOURCES})
    frame.to_csv(tmp_path / "reviews.csv.gz", index=False)
    return tmp_path / "reviews.csv.gz"


def fitted(name, backbone, frozen=True, steps=2, **more):
    data = Domains.from_texts(TEXTS, LABELS, SOURCES, test="toy")
    more |= {"backbone": backbone, "freeze_backbone": frozen, "max_tokens": 12, "lr": 0.01}
    return icrm.fit(name, data, steps=steps, checkpoint="last", **TINY | more)


def test_frozen_text_features_are_the_mean_hidden_state_of_each_text_alone(bert):
    tokenizer, model = from_hub("AutoTokenizer", bert), from_hub("AutoModel", bert)
    alone = [
        model(**tokenizer(t, return_tensors="pt")).last_hidden_state.mean(1) for t in TEXTS[:40]
    ]
    torch.testing.assert_close(fitted("ERM", bert).inputs(TEXTS[:40], "x"), torch.cat(alone))


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("name", ["ERM", "ICRM"])
def test_a_model_of_texts_learns_and_is_saved(bert, tmp_path, name, frozen):
    model = fitted(name, bert, frozen, steps=80)
    model.save(tmp_path / "m.safetensors")
    loaded = icrm.load(tmp_path / "m.safetensors")
    logits = loaded.predict(TEXTS[:8], context=TEXTS[8:12])
    assert torch.equal(logits, model.predict(pd.Series(TEXTS[:8]), context=TEXTS[8:12]))
    assert [loaded.class_names[c] for c in logits.argmax(1)] == LABELS[:8]
    assert any(hasattr(layer, "over_frozen_encoder") for layer in model.modules()) == frozen
    torch.testing.assert_close(loaded.stream().predict(TEXTS[0]), loaded.predict(TEXTS[:1])[0])
    with pytest.raises(UserError, match="row 1 holds None"):
        loaded.predict(["a", None])


@pytest.mark.parametrize(
    ("frozen", "name"),
    pairwise([False, True], ["ARM_CML", "VREx_MAP", "TENT", "Fish", "DANN", "IGA", "Mixup"]),
)
def test_every_kind_of_algorithm_takes_an_encoder(host, bert, vit, tmp_path, name, frozen):
    layouts.domains(tmp_path, each=6)
    more = {"backbone": vit, "freeze_backbone": frozen}
    pictures = icrm.fit(name, Domains.from_folder(tmp_path), steps=2, **TINY | more)
    assert pictures.predict(pictures.preprocess(PHOTO)).isfinite().all()
    if not frozen and name in ("ARM_CML", "Mixup"):
        with pytest.raises(UserError, match="freeze_backbone"):
            fitted(name, bert, frozen)
    else:
        assert fitted(name, bert, frozen).predict(TEXTS[:2]).isfinite().all()


def same_as_its_processor(name, picture, tolerance):
    theirs = from_hub("AutoImageProcessor", name)(picture, return_tensors="pt")["pixel_values"][0]
    torch.testing.assert_close(own_preprocessing(name)(picture), theirs, atol=tolerance, rtol=0)


@pytest.mark.parametrize("size", [(64, 48), (31, 77)])
def test_pictures_are_prepared_as_the_encoder_prepares_them(vit, size):
    same_as_its_processor(vit, PHOTO.resize(size), 0.05)


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "width"),
    [("facebook/dinov2-small", 384), ("microsoft/resnet-50", 2048)],
)
def test_published_vision_encoders(name, width):
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip("the model hub cannot be reached")
    same_as_its_processor(name, PHOTO.resize((400, 300)), 0.05)
    x = own_preprocessing(name)(PHOTO)[None]
    expected = from_hub("AutoModel", name)(x).pooler_output.view(1, width)
    found = Frozen((3, 224, 224), name, "pretrained")(x, "x")
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_tensors_of_images_are_resized_for_the_encoder(vit):
    grey = np.random.default_rng(0).integers(256, size=(24, 1, 1, 1)).repeat(20, 2).repeat(20, 3)
    data = Domains.from_arrays(grey, [0, 1] * 12, np.arange(24) // 8, test=2)
    model = icrm.fit("ERM", data, steps=1, backbone=vit, **TINY)
    expected = (grey[0, 0, 0, 0] / 255 - np.array([0.5, 0.4, 0.3])) / [0.2, 0.3, 0.4]
    found = model.inputs(grey[:1], "x")
    assert found.shape == (1, 3, 16, 16)
    np.testing.assert_allclose(found[0, :, 5, 5], expected, atol=1e-5)
    assert len(icrm.evaluate(model, data, [0], metrics="accuracy")) == 1
    with pytest.raises(UserError, match="from 0 to 255"):
        icrm.fit("ERM", Domains.from_arrays(grey - 200, [0, 1] * 12, [0] * 24), backbone=vit)


@pytest.mark.release
def test_a_sweep_encodes_each_text_once(tmp_path, reviews, in_process, monkeypatch):
    backbone, seen, encode = tiny_models.bert(tmp_path / "own", seed=1), [], Frozen.__call__
    monkeypatch.setattr(Frozen, "__call__", lambda s, x, n: seen.append(len(x)) or encode(s, x, n))
    flags = ("--datasets", "TextDomains", "--data_dir", reviews, "--single_test_envs")
    flags += ("--hparams", tiny(backbone=backbone))
    assert "GB" in sweep(tmp_path / "out", *flags, "--dry_run").ok().out
    assert "no effect" not in sweep(tmp_path / "out", *flags).ok().err
    cli("evaluate", "--input_dir", tmp_path / "out", "--algorithms", "T3A").ok()
    cli("report", "--input_dir", tmp_path / "out").ok()
    assert (len(in_process), sum(seen)) == (6, len(TEXTS))


def test_an_encoder_that_has_changed_is_refused(tmp_path):
    model = fitted("ERM", tiny_models.bert(tmp_path / "own"))
    model.save(tmp_path / "m.safetensors")
    for change, words in (
        (lambda: tiny_models.bert(tmp_path / "own", seed=1), "other weights"),
        (
            lambda: (tmp_path / "own/vocab.txt").write_text("\n".join(tiny_models.WORDS[::-1])),
            "vocabulary",
        ),
    ):
        change()
        encoders._pretrained.cache_clear()
        text_module._tokenizer.cache_clear()
        with pytest.raises(UserError, match=words):
            icrm.load(tmp_path / "m.safetensors").predict(TEXTS)


def test_what_cannot_work_says_why(tmp_path, reviews, bert, vit):
    def job(dataset, source, **hparams):
        return train(tmp_path / "job", "ERM", dataset, "--data_dir", source, **hparams)

    job("TextDomains", reviews, backbone="mlp").refused("Hugging Face encoder")
    job("TextDomains", reviews, backbone=str(tmp_path / "no")).refused("Cannot load", "folder")
    job("GaussianShift", tmp_path, backbone=bert).refused("texts, or images")
    job("RotatedDigits", tmp_path, backbone=bert).refused("ImageProcessor")
    layouts.domains(tmp_path / "pictures")
    frozen = {"backbone": vit, "freeze_backbone": True, "data_augmentation": True}
    job("ImageDomains", tmp_path / "pictures", **frozen).refused("data_augmentation")
    partial = tiny_models.bert(tmp_path / "partial")
    weights = safetensors.torch.load_file(f"{partial}/model.safetensors")
    kept = {name: w.clone() for name, w in weights.items() if "word_embeddings" not in name}
    safetensors.torch.save_file(kept, f"{partial}/model.safetensors", {"format": "pt"})
    job("TextDomains", reviews, backbone=partial).refused("without the weights", "word_embeddings")


def test_long_texts_are_cut_to_what_the_encoder_takes(tmp_path, bert):
    rows = "".join(f'"{"a film " * 50_000 * (i == 0)}",{i % 2},{i // 10}\n' for i in range(20))
    path = layouts.put(tmp_path / "t.csv", "text,label,domain\nbad,0,0\n" + rows)
    shown = train(tmp_path / "job", "ERM", "TextDomains", "--data_dir", path, backbone=bert).ok()
    assert "cut after 16 tokens" in shown.err
    assert "19 texts are empty" in shown.err
    assert records(tmp_path / "job")[-1]["step"] == 2
