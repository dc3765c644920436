"""Zero-shot CLIP gives its library's own logits."""

import json

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import domainbed_icrm as icrm
from domainbed_icrm import Domains, UserError
from domainbed_icrm.networks.clip import HuggingFaceClip
from tests import encoders
from tests.data.layouts import put
from tests.helpers import cli, records
from tests.pictures import write_pictures

pytestmark = pytest.mark.slow
NAMES = ["good", "bad", "a_film"]
PROMPTS = ["a good", "a bad", "a a film"]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    rows = write_pictures(folder, domains="abc")
    return folder, [folder / row[0] for row in rows], [row[1] for row in rows]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder, towers = tmp_path_factory.mktemp("clip"), encoders.SMALL
    torch.manual_seed(0)
    text = towers | {"vocab_size": 11, "max_position_embeddings": 12, "eos_token_id": 3}
    config = transformers.CLIPConfig(
        text_config=text,
        vision_config=towers | {"image_size": 16, "patch_size": 8},
        projection_dim=8,
    )
    transformers.CLIPModel(config).save_pretrained(folder)
    transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16).save_pretrained(
        folder
    )
    words = encoders.bert(tmp_path_factory.mktemp("words"))
    transformers.AutoTokenizer.from_pretrained(words).save_pretrained(folder)
    return str(folder)


def test_logits_are_hugging_faces(clip, pictures, tmp_path):
    images = [Image.open(path).convert("RGB") for path in pictures[1]]
    ids = transformers.AutoTokenizer.from_pretrained(clip)(
        PROMPTS, padding=True, return_tensors="pt"
    )
    pixels = transformers.AutoImageProcessor.from_pretrained(clip)(images, return_tensors="pt")
    expected = transformers.CLIPModel.from_pretrained(clip)(
        ids["input_ids"], **pixels
    ).logits_per_image
    model = icrm.zero_shot(clip, NAMES, "a {}")
    torch.testing.assert_close(model.predict(images), expected, atol=0.05, rtol=0)
    model.save(tmp_path / "m")
    assert icrm.load(tmp_path / "m").predict(pictures[1]).equal(model.predict(images))


def test_logits_are_open_clips(pictures, tmp_path):
    open_clip = pytest.importorskip("open_clip")
    sizes = {"embed_dim": 8, "quick_gelu": True}
    sizes["vision_cfg"] = {"image_size": 16, "layers": 1, "width": 64, "patch_size": 8}
    sizes["text_cfg"] = {"width": 8, "heads": 2, "layers": 1}
    put(tmp_path / "open_clip_config.json", json.dumps({"model_cfg": sizes}))
    save_file(open_clip.CLIP(**sizes).state_dict(), tmp_path / "open_clip_model.safetensors")
    theirs, _, transform = open_clip.create_model_and_transforms(f"local-dir:{tmp_path}")
    images = [Image.open(path).convert("RGB").resize((37, 20)) for path in pictures[1]]
    expected = theirs.eval().get_logits(
        torch.stack([*map(transform, images)]), open_clip.tokenize(PROMPTS)
    )[0]
    found = icrm.zero_shot(tmp_path, NAMES, "a {}").predict(images)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_a_job_and_python_agree_and_encode_each_picture_once(clip, pictures, tmp_path, monkeypatch):
    folder, paths, labels = pictures
    words, seen, encode = (
        dict(zip(sorted(set(labels)), NAMES, strict=False)),
        [],
        HuggingFaceClip.forward,
    )
    monkeypatch.setattr(
        HuggingFaceClip, "forward", lambda self, x: seen.append(len(x)) or encode(self, x)
    )
    job = ("train", "--dataset", "ImageDomains", "--data_dir", folder, "--algorithm")
    chosen = {"backbone": clip, "clip_class_names": list(words.values())}
    shown = cli(
        *job, "CLIP_ZeroShot", "--hparams", json.dumps(chosen), "--output_dir", tmp_path / "z"
    ).ok()
    assert "changed no weight" not in shown.err
    chosen = {"backbone": f"clip:{clip}", "freeze_backbone": True, "steps": 2}
    cli(*job, "ERM", "--hparams", json.dumps(chosen), "--output_dir", tmp_path / "erm").ok()
    assert sum(count for count in seen if count > 1) == len(paths)
    assert len(records(tmp_path / "z")) == 1
    expected = icrm.zero_shot(clip, list(words.values())).predict(paths)
    torch.testing.assert_close(icrm.load(tmp_path / "z").predict(paths), expected)
    cli(
        "evaluate",
        "--input_dir",
        tmp_path / "z",
        "--algorithms",
        "T3A",
        "LAME",
        "--context_sizes",
        0,
        4,
    ).ok()


def test_evaluate_finds_the_classes_by_name_and_adapters_take_the_cosine_head(clip, pictures):
    folder, paths, labels = pictures
    names, data = ["good", *sorted(set(labels), reverse=True)], Domains.from_folder(folder)
    model = icrm.zero_shot(clip, names, ["a {}", "{} good"])
    y = torch.tensor([names.index(label) for label in labels])
    expected = torch.nn.functional.cross_entropy(model.predict(paths), y).item()
    assert icrm.evaluate(model, data, [0], None, "nll").value.mean() == pytest.approx(
        expected, 1e-4
    )
    for name in ("T3A", "LAME"):
        assert not icrm.adapt(model, name).predict(paths, paths[:8]).equal(model.predict(paths))


@pytest.mark.parametrize(
    ("names", "template", "words"),
    [
        (["n01443537", "n01484850"], "a {}", "classes in words"),
        (["good", "good"], "a {}", "each once"),
        (NAMES, "a photo", "in the place of the class"),
    ],
)
def test_names_and_templates_that_say_nothing_are_refused(clip, names, template, words):
    with pytest.raises(UserError, match=words):
        icrm.zero_shot(clip, names, template)
