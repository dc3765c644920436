import os
import pickle
import shutil

import numpy as np
import pytest
import torch

from domainbed_icrm import UserError
from domainbed_icrm.data.pictures import PictureEnvironment
from tests.data import layouts
from tests.data.layouts import open_dataset, put, reds, role_counts
from tests.helpers import cli

NEED_DATA = "FEMNIST ColoredMNISTShift CIFAR10C TinyImageNetC ImageNetR Camelyon17 FMoW NICO"


@pytest.mark.parametrize("name", [*NEED_DATA.split(), "CelebABlond", "ColoredCOCO"])
def test_missing_data_gives_expected_found_and_the_prepare_command(tmp_path, name):
    put(tmp_path / "my data" / "something_else.txt", "")
    with pytest.raises(UserError, match=r"expected .* found .* with something_else.txt") as error:
        open_dataset(name, tmp_path / "my data")
    assert f"domainbed-icrm prepare {name} --data_dir '{tmp_path}/my data'" in str(error.value)


def test_cifar_environments_are_the_severity_blocks(tmp_path):
    dataset = open_dataset("CIFAR10C", layouts.cifar_c(tmp_path))
    assert role_counts(dataset) == [56, 17, 22]
    assert len(set(dataset.ENVIRONMENTS)) == 95
    roles = {env.name: env.role for env in dataset}
    divided = ["frost-5", "spatter-3", "spatter-4", "spatter-5", "jpeg_compression-4"]
    assert [roles[name] for name in divided] == ["train", "train", "val", "test", "test"]
    for env in dataset:
        assert reds(env) == env.labels.tolist()
        assert env.picture(1).getpixel((0, 0))[1] == int(env.name[-1])


def test_mapped_arrays_load_alike_in_bulk_and_pickle_without_their_pixels(tmp_path):
    env = open_dataset("CIFAR10C", layouts.cifar_c(tmp_path))[7]
    assert env.in_memory
    rows = np.array([1, 0])
    assert torch.equal(env.load(rows), PictureEnvironment.load(env, rows))
    resized = open_dataset("CIFAR10C", tmp_path, image_size=16)[7]
    assert len(pickle.dumps(resized)) < 32 * 32 * 3
    assert pickle.loads(pickle.dumps(resized))[0][0].shape == (3, 16, 16)


def test_cifar_fingerprint_follows_the_pixels_not_the_place(tmp_path):
    first, second = (layouts.cifar_c(tmp_path / name) for name in "ab")
    digest = open_dataset("CIFAR10C", first).fingerprint
    assert open_dataset("CIFAR10C", second).fingerprint == digest
    np.save(second / "CIFAR-10-C/fog.npy", np.ones((10, 32, 32, 3), np.uint8))
    assert open_dataset("CIFAR10C", second).fingerprint != digest


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        ("fog.npy", lambda path: os.truncate(path, 5000), "truncated"),
        ("fog.npy", lambda path: os.truncate(path, 0), "truncated"),
        ("fog.npy", lambda path: np.save(path, np.zeros((10, 3, 32, 32), np.uint8)), "found uint8"),
        ("labels.npy", lambda path: np.save(path, np.arange(1, 11)), "from 0 to 9"),
    ],
)
def test_a_damaged_array_is_named(tmp_path, file, damage, words):
    damage(layouts.cifar_c(tmp_path) / "CIFAR-10-C" / file)
    with pytest.raises(UserError, match=f"{file}.*{words}"):
        open_dataset("CIFAR10C", tmp_path)


def test_tiny_imagenet_reads_both_places_of_the_test_set(tmp_path):
    arm = open_dataset("TinyImageNetC", layouts.tiny_c(tmp_path / "a"))
    icrm = open_dataset("TinyImageNetC", layouts.tiny_c(tmp_path / "b", "Tiny-ImageNet-C-new/test"))
    assert role_counts(arm) == [51, 17, 22]
    assert arm.fingerprint == icrm.fingerprint


def test_extra_and_missing_class_folders_shift_no_label(tmp_path, printed):
    layouts.tiny_c(tmp_path)
    put(tmp_path / "Tiny-ImageNet-C/frost/5/n01/0.JPEG", (99, 0, 0))
    shutil.rmtree(tmp_path / "Tiny-ImageNet-C-new/train/gaussian_noise/1/n02")
    dataset = open_dataset("TinyImageNetC", tmp_path)
    assert dataset.class_names == ["n02", "n04", "n06"]
    assert all(reds(env) == env.labels.tolist() for env in dataset)
    assert dataset[0].labels.tolist() == [1, 2]
    assert "frost/5, as other classes: n01" in printed.readouterr().err


def link_all(folder, names, image):
    """Hard links stand in for thousands of images."""
    for parent in {name.rpartition("/")[0] for name in names}:
        (folder / parent).mkdir(parents=True, exist_ok=True)
    for name in names:
        os.link(image, f"{folder}/{name}")


def test_the_real_imagenet_r_names_split_as_published(tmp_path, real_data):
    names = (real_data / "imagenet_r_files.txt").read_text().split()
    link_all(tmp_path / "imagenet-r", names, put(tmp_path / "image"))
    wnids = sorted({name.split("/")[0] for name in names})
    put(tmp_path / "imagenet-r/n00000001/art_0.jpg")
    put(tmp_path / "imagenet-r/README.txt", "text")
    dataset = open_dataset("ImageNetR", tmp_path)
    assert role_counts(dataset, len) == [18_423, 7_336, 4_241]
    assert dataset.class_names == wnids
    for env in dataset:
        folders = [path.decode().split("/")[0] for path in env.paths]
        assert folders == [wnids[label] for label in env.labels]


def test_the_real_nico_split(tmp_path, real_data):
    shutil.copytree(real_data / "ood_bench/NICO", tmp_path / "NICO", copy_function=shutil.copyfile)
    os.chmod(tmp_path / "NICO", 0o755)  # noqa: PTH101
    lines = [line for f in tmp_path.glob("NICO/*/*.csv") for line in f.read_text().splitlines()]
    for path, _, _, kind in (line.replace("\\", "/").split(",") for line in lines):
        put(tmp_path / "NICO" / kind / "images" / path, (int(kind == "vehicle"), 0, 0))
    dataset = open_dataset("NICO", tmp_path)
    assert [(env.role, np.bincount(env.labels).tolist()) for env in dataset] == [
        ("train", [820, 820]),
        ("train", [820, 820]),
        ("val", [200, 200]),
        ("test", [200, 200]),
    ]
    assert reds(dataset[3]) == dataset[3].labels.tolist()


@pytest.mark.slow
def test_the_real_celeba_split(tmp_path, real_data):
    names = set()
    for file in (real_data / "ood_bench/celeba/blond_split").iterdir():
        text = put(tmp_path / "celeba/blond_split" / f"{file.stem}_df.csv", file.read_text())
        names |= {line.partition(",")[0] for line in text.read_text().splitlines()[1:]}
    link_all(tmp_path / "celeba/img_align_celeba", names, put(tmp_path / "image"))
    dataset = open_dataset("CelebABlond", tmp_path)
    counts = [np.bincount(env.labels).tolist() for env in dataset]
    assert counts == [[12_133, 12_133], [12_133, 12_133], [724, 724]]


def celeba(root, blond):
    for name in ("tr_env1", "tr_env2", "te_env"):
        rows = [["", *range(40)], [f"{name}.jpg", *[0] * 9, blond, *[0] * 30]]
        layouts.write_csv(root / "celeba/blond_split" / f"{name}.csv", rows)
        put(root / "celeba/img_align_celeba" / f"{name}.jpg")
    return root


def test_celeba_reads_attribute_9_and_names_a_bad_row_or_missing_image(tmp_path):
    assert open_dataset("CelebABlond", celeba(tmp_path, 1))[2].labels.tolist() == [1]
    (tmp_path / "celeba/img_align_celeba/te_env.jpg").unlink()
    with pytest.raises(UserError, match=r"1 of 3 listed images are missing.*te_env.jpg"):
        open_dataset("CelebABlond", tmp_path)
    with pytest.raises(UserError, match=r"tr_env1.csv, line 2: expected a file name"):
        open_dataset("CelebABlond", celeba(tmp_path, "yes"))


def test_coco_folders_from_other_code_are_read_as_they_are(tmp_path):
    layouts.domains(tmp_path / "COCOPlaces", ("env_train1", "env_train2", "env_test"))
    put(tmp_path / "COCOPlaces/data_256/b/beach/1.jpg")
    shutil.rmtree(tmp_path / "COCOPlaces/env_test/cat")
    cli("prepare", "COCOPlaces", "--data_dir", tmp_path).ok()
    dataset = open_dataset("COCOPlaces", tmp_path)
    assert (dataset.variant, role_counts(dataset)) == (None, [2, 0, 1])
    assert dataset[2].labels.tolist() == reds(dataset[2]) == [1, 1, 1]


def test_colored_mnist_shift_has_the_stated_noise_and_shifts(tmp_path):
    dataset = open_dataset("ColoredMNISTShift", layouts.mnist(tmp_path, 4500))
    assert role_counts(dataset) == [2, 0, 5]
    for env, agreement in zip(dataset, (0.9, 0.8, 0.1, 0.3, 0.5, 0.7, 0.9), strict=True):
        pixels = (env.load(np.arange(len(env)))[:, :, 0, 0] * 255).round().numpy()
        assert (pixels.min(axis=1) == 0).all()
        assert np.mean(pixels.argmax(axis=1) == env.labels) == pytest.approx(agreement, abs=0.03)
        assert np.mean((pixels.max(axis=1) - 1 < 5) == env.labels) == pytest.approx(0.75, abs=0.03)
    assert np.array_equal(dataset[2].labels, dataset[6].labels)
