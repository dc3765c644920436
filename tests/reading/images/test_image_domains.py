import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from domainbed_icrm import UserError
from domainbed_icrm.data.loading import Loader
from domainbed_icrm.data.pictures import open_image
from tests.data import layouts
from tests.data.layouts import open_dataset, put, reds, write_csv
from tests.helpers import cli


def listed(root, **columns):
    """A manifest of the folders under `root`; each column is a function of an image's path."""
    paths = sorted((path.relative_to(root) for path in root.glob("*/*/*")), reverse=True)
    rows = [[p, p.parts[1], p.parts[0], *(value(p) for value in columns.values())] for p in paths]
    return write_csv(root / "list.csv", [["path", "label", "domain", *columns], *rows])


def test_folders_a_manifest_and_a_copy_are_the_same_data(tmp_path):
    folders = open_dataset("ImageDomains", layouts.domains(tmp_path / "a"))
    assert (folders.ENVIRONMENTS, folders.class_names) == (["art", "photo"], ["cat", "dog"])
    assert not folders.fixed_split
    listed(layouts.domains(tmp_path / "b"))
    manifest = open_dataset("ImageDomains", tmp_path, images="b/list.csv")
    assert manifest.fingerprint == folders.fingerprint
    put(tmp_path / "b/art/cat/0.png", (0, 0, 9))
    assert open_dataset("ImageDomains", tmp_path / "b").fingerprint != folders.fingerprint


def test_one_label_map_whatever_classes_a_domain_has(tmp_path, printed):
    layouts.domains(tmp_path, classes=[str(label) for label in range(11)], each=1)
    shutil.rmtree(tmp_path / "photo/0")
    (tmp_path / "art/-1").mkdir()
    dataset = open_dataset("ImageDomains", tmp_path)
    assert all(env.labels.tolist() == reds(env) for env in dataset)
    assert "some domains lack: 0" in printed.readouterr().err


def test_stray_files_and_a_read_only_folder(tmp_path, printed):
    layouts.domains(tmp_path)
    for stray in (".DS_Store", "._0.png", "Thumbs.db", "@eaDir/0.png", ".ipynb_checkpoints/0.png"):
        put(tmp_path / "art/cat" / stray, "junk")
    put(tmp_path / "__MACOSX/art/cat/0.png", "junk")
    put(tmp_path / "art/cat/LOUD.PNG")
    put(tmp_path / "art/cat/phone.heic", "junk")
    before = layouts.snapshot(tmp_path)
    tmp_path.chmod(0o555)
    result = cli("prepare", "ImageDomains", "--data_dir", tmp_path, "--read_all").ok()
    tmp_path.chmod(0o755)
    assert "2 environments, 13 examples" in result.out
    assert "not images: art/cat/phone.heic." in result.err
    assert layouts.snapshot(tmp_path) == before
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("P", "gif"), ("RGBA", "png"), ("CMYK", "jpg"), ("LA", "png")],
)
def test_every_colour_mode_becomes_rgb(tmp_path, mode, suffix):
    Image.new("RGB", (8, 8), (102,) * 3).convert(mode).save(tmp_path / f"a.{suffix}")
    assert open_image(tmp_path / f"a.{suffix}").getpixel((0, 0)) == pytest.approx((102,) * 3, abs=2)


def test_deep_pixels_are_scaled_or_refused_but_never_clipped(tmp_path):
    Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)).save(tmp_path / "a.png")
    assert open_image(tmp_path / "a.png").getpixel((0, 0)) == (100,) * 3
    Image.new("F", (8, 8), 0.5).save(tmp_path / "a.tif")
    with pytest.raises(UserError, match=r"a.tif: 32-bit"):
        open_image(tmp_path / "a.tif")


def test_read_all_names_every_unreadable_image(tmp_path):
    put(layouts.domains(tmp_path) / "art/cat/1.png", "not a picture")
    put(tmp_path / "photo/dog/1.png", layouts.png((1, 2, 3))[:45])
    result = cli("prepare", "ImageDomains", "--data_dir", tmp_path, "--read_all")
    result.refused("art/cat/1.png", "photo/dog/1.png")


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ("", "<class>/<image>, found the folder set/art/cat"),
        ("set/art", "found the image cat/0.png in no class folder"),
        ("set/art/cat", "<domain>/<class>/<image>, found .* with 0.png"),
        ("sets", "found .* with set"),
    ],
)
def test_the_wrong_level_shows_expected_and_found(tmp_path, place, words):
    layouts.domains(tmp_path / "set")
    with pytest.raises(UserError, match=words):
        open_dataset("ImageDomains", tmp_path / place)


@pytest.mark.parametrize("other", ["Dog", "dog.", "\uff44og"])
def test_two_spellings_of_a_class_are_refused_unless_domains_have_both(tmp_path, other):
    (layouts.domains(tmp_path / "a") / "art/dog").rename(tmp_path / "a/art" / other)
    with pytest.raises(UserError, match=f"classes.*'{other}'.*one spelling"):
        open_dataset("ImageDomains", tmp_path / "a")
    letters = layouts.domains(tmp_path / "b", classes=("A", "a"))
    assert open_dataset("ImageDomains", letters).num_classes == 2


def test_split_and_order_columns(tmp_path):
    def split(path):
        return {"art": "Train", "photo": "test", "sketch": "validation"}[path.parts[0]]

    layouts.domains(tmp_path, ("art", "photo", "sketch"))
    manifest = listed(tmp_path, split=split, order=lambda path: -int(path.stem))
    dataset = open_dataset("ImageDomains", manifest)
    assert [(e.role, e.name, e.ordered) for e in dataset] == [
        ("train", "art", True),
        ("val", "sketch", True),
        ("test", "photo", True),
    ]
    assert [Path(dataset[0].file(i)).stem for i in range(6)] == list("221100")
    all_train = listed(tmp_path, split=lambda path: "train")
    cli("prepare", "ImageDomains", "--data_dir", all_train).refused("no row has the split test")


def test_accents_match_however_the_disk_stores_them(tmp_path):
    manifest = listed(layouts.domains(tmp_path, ("été", "hiver")))
    (tmp_path / "été").rename(tmp_path / unicodedata.normalize("NFD", "été"))
    assert reds(open_dataset("ImageDomains", manifest)[1]) == [0, 0, 0, 1, 1, 1]


@pytest.mark.slow
def test_spawned_workers_load_the_same_and_name_a_bad_image(tmp_path):
    layouts.domains(tmp_path)
    Image.radial_gradient("L").save(tmp_path / "art/cat/0.png")
    put(tmp_path / "photo/cat/1.png", "not a picture")
    art, photo = open_dataset("ImageDomains", tmp_path, data_augmentation=True)
    indices, seeds = np.zeros(2, int), np.array([1, 2])
    with Loader([art, photo], workers=1) as loader:
        augmented = loader.request(art, indices, seeds)()
        with pytest.raises(UserError, match=r"photo/cat/1.png"):
            loader.request(photo, np.array([1]))()
    assert torch.equal(augmented, art.load(indices, seeds))
    assert not torch.equal(*augmented)
    assert torch.equal(*art.load(indices))
