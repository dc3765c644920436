import collections
import itertools
import json
import pickle
import shutil

import numpy as np
import pytest
from torch import nn

import domainbed_icrm as icrm
from domainbed_icrm import Domains, UserError
from domainbed_icrm.sources import coco, corrupted_sets
from domainbed_icrm.sources.recipe import read_generated
from tests.data import layouts
from tests.data.layouts import open_dataset, put, role_counts
from tests.helpers import cli


def generate(name, data_dir, *sources, examples=1):
    flags = [word for source in sources for word in ("--source", source)]
    return cli(
        "prepare", name, "--data_dir", data_dir, "--generate", "--examples", examples, *flags
    )


def published_tests(name, data_dir):
    tests = [env for env in icrm.get_dataset_class(name).SPLIT if env.role == "test"]
    if name == "TinyImageNetC":
        for env, wnid in itertools.product(tests, ("n01", "n02")):
            put(
                data_dir / f"Tiny-ImageNet-C/{env.corruption}/{env.severity}/{wnid}/0.JPEG",
                (9, 0, 0),
            )
        return data_dir / "Tiny-ImageNet-C"
    (folder := data_dir / "CIFAR-10-C").mkdir(parents=True)
    for env in tests:
        np.save(folder / env.corruption, np.full((10, 32, 32, 3), 7, np.uint8))
    np.save(folder / "labels", np.arange(10) % 2)
    return folder


@pytest.fixture
def clean(tmp_path):
    images = np.random.RandomState(0).randint(256, size=(12, 32, 32, 3), dtype=np.uint8)
    images[:, 0, 0, 0] = np.arange(12)
    train, test = (images[:10], range(10)), (images[10:], (0, 1))
    return layouts.clean_cifar(tmp_path / "clean", train, test)


def test_every_corruption_is_seeded_whatever_the_number_of_cores(clean, tmp_path, monkeypatch):
    monkeypatch.setattr(corrupted_sets, "IMAGES_PER_TASK", 1)
    for name, cores in (("a", "1"), ("b", "2")):
        monkeypatch.setenv("LOKY_MAX_CPU_COUNT", cores)
        assert (
            "variant: remade" in generate("CIFAR10C", tmp_path / name, clean, examples=2).ok().out
        )
    assert layouts.snapshot(tmp_path / "a") == layouts.snapshot(tmp_path / "b")
    dataset = open_dataset("CIFAR10C", tmp_path / "a")
    assert role_counts(dataset) == [56, 17, 22]
    assert len({env.picture(0).tobytes() for env in dataset}) == 95
    generate("CIFAR10C", tmp_path / "a", clean).refused("with --examples 2")


@pytest.mark.parametrize("name", ["CIFAR10C", "TinyImageNetC"])
def test_the_published_test_set_is_enough_to_score_but_not_to_train(name, tmp_path):
    published_tests(name, tmp_path)
    data = Domains.from_name(name, tmp_path, image_size=8)
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, data.task.n_outputs))
    scores = icrm.evaluate(network, data, [0], metrics="accuracy")
    assert (scores.metric == "accuracy").sum() == 22
    with pytest.raises(UserError, match=r"only the test set.*--generate"):
        icrm.fit("ERM", data)


def test_beside_the_published_test_set_only_the_rest_is_made(clean, tmp_path):
    published = published_tests("CIFAR10C", tmp_path / "both")
    assert "variant: remade_training" in generate("CIFAR10C", tmp_path / "both", clean).ok().out
    made = read_generated(tmp_path / "both/CIFAR-10-C-generated")
    assert {env.role for env in made.environments} == {"train", "val"}
    dataset = open_dataset("CIFAR10C", tmp_path / "both")
    assert role_counts(dataset) == [56, 17, 22]
    assert dataset[-1].rows.path.parent == published
    shutil.rmtree(published)
    with pytest.raises(UserError, match="CIFAR-10-C/"):
        open_dataset("CIFAR10C", tmp_path / "both")


def test_what_the_first_recipe_made_opens_as_it_was(clean, tmp_path):
    generate("CIFAR10C", tmp_path, clean).ok()
    before, about = (
        open_dataset("CIFAR10C", tmp_path),
        tmp_path / "CIFAR-10-C-generated/generated.json",
    )
    stored = json.loads(about.read_text()) | {"format": 1}
    del stored["variant"]
    put(about, json.dumps(stored))
    published_tests("CIFAR10C", tmp_path)
    dataset = open_dataset("CIFAR10C", tmp_path)
    assert (dataset.variant, dataset.fingerprint) == ("generated", before.fingerprint)
    assert "224 pixels" in dataset.notes[0]
    generate("CIFAR10C", tmp_path, clean).refused("earlier recipe")


def test_the_roles_share_no_clean_image(clean, tmp_path, monkeypatch):
    monkeypatch.setattr(corrupted_sets, "corrupt", lambda images, *_: images)
    generate("CIFAR10C", tmp_path, clean, examples=3).ok()
    seen = collections.defaultdict(set)
    for env in open_dataset("CIFAR10C", tmp_path):
        assert [red % 10 for red in layouts.reds(env)] == env.labels.tolist()
        seen[env.role] |= set(layouts.reds(env))
    assert seen["test"] == {10, 11}
    assert sorted([*seen["train"], *seen["val"]]) == list(range(10))
    about = tmp_path / "CIFAR-10-C-generated/generated.json"
    put(about, json.dumps(json.loads(about.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="format 99"):
        open_dataset("CIFAR10C", tmp_path)


def test_a_batch_may_hold_only_arrays(clean, tmp_path):
    put(clean / "cifar-10-batches-py/test_batch", pickle.dumps(collections.Counter()))
    generate("CIFAR10C", tmp_path / "data", clean).refused("test_batch", "collections.Counter")
    assert layouts.snapshot(tmp_path / "data") == {}
    generate("CIFAR10C", tmp_path / "data", tmp_path).refused("Expected CIFAR-10", "--source")


@pytest.fixture
def sources(tmp_path):
    """White photographs whose large object covers the left half; a place's red is its number."""
    pytest.importorskip("pycocotools")
    from PIL import Image

    (tmp_path / "coco/train2017").mkdir(parents=True)
    Image.new("L", (200, 200), 255).save(tmp_path / "coco/train2017/white.png")
    categories = [{"id": 100 - i, "name": name} for i, name in enumerate(coco.BACKGROUNDS)]
    images, annotations = [], []
    for category in categories:
        for area in [20_000] * 30 + [9_999] * 5:
            images.append(
                {"id": len(images), "file_name": "white.png", "width": 200, "height": 200}
            )
            for size, x in ((50, 100), (area, 0)):
                outline = [[x, 0, x + 100, 0, x + 100, 200, x, 200]]
                annotations.append(
                    {"id": len(annotations), "image_id": len(images) - 1, "area": size}
                    | {"category_id": category["id"], "segmentation": outline}
                )
    listing = {"categories": categories, "images": images, "annotations": annotations}
    put(tmp_path / "coco" / coco.ANNOTATIONS, json.dumps(listing))
    for red, place in enumerate([*(p for _, p in coco.BACKGROUNDS.values()), *coco.OTHER_PLACES]):
        put(tmp_path / "places/data_256" / place / "1.jpg", (red, 0, 0))
    return tmp_path / "coco", tmp_path / "places"


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
@pytest.mark.parametrize("name", ["ColoredCOCO", "COCOPlaces"])
def test_coco_objects_meet_their_background_at_the_stated_rates(sources, tmp_path, name):
    generate(name, tmp_path / "data", *sources, examples=11).refused("33 images", "30 were found")
    generate(name, tmp_path / "data", *sources, examples=10).ok()
    dataset = open_dataset(name, tmp_path / "data")
    assert (dataset.variant, dataset.class_names) == ("generated", list(coco.BACKGROUNDS))
    colours = [tuple(round(0.75 * v) for v in colour) for colour, _ in coco.BACKGROUNDS.values()]
    own = colours if name == "ColoredCOCO" else [(red, 0, 0) for red in range(10)]
    for env, expected in zip(dataset, (90, 80, 10), strict=True):
        pictures = [env.picture(i) for i in range(len(env))]
        assert {(p.size, p.getpixel((10, 30))) for p in pictures} == {((64, 64), (255, 255, 255))}
        matches = (
            p.getpixel((50, 30)) == own[y] for p, y in zip(pictures, env.labels, strict=True)
        )
        assert sum(matches) == expected
