"""The 19 corruptions, against the figures of the published scripts."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from domainbed_icrm.sources.corrupted_sets import CIFAR_SPLIT, TINY_SPLIT
from domainbed_icrm.sources.corruptions import CONSTANTS, corrupt

NAMES = [function.__name__ for function in CONSTANTS[32]]


def statistics(images):
    x = images.astype(np.float32)
    return np.array([x.mean(), x.std((1, 2)).mean(), abs(np.diff(x, axis=2)).mean()])


@pytest.mark.parametrize("name", ["cifar10c", "tinyimagenetc"])
def test_real_images_come_out_as_under_the_published_scripts(real_data, name):
    """Each figure is relative to the mildest brightness's, as these are not the same images."""
    expected = json.loads((real_data / f"{name}_statistics.json").read_text())
    if name == "cifar10c":
        images, split = np.load(real_data / "cifar10_subset.npz")["test_images"][::5], CIFAR_SPLIT
    else:
        files = sorted((real_data / "tiny-imagenet-200").rglob("*.JPEG"))[::12]
        images = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])
        split = TINY_SPLIT
    rng = np.random.default_rng(0)
    found = {env.name: statistics(corrupt(images, *env[1:], rng)) for env in split}
    if name == "cifar10c":  # These images have been through JPEG, whose steps then add up.
        found = {key: own for key, own in found.items() if not key.startswith("jpeg")}
    unit = np.array(expected["brightness-1"]) / found["brightness-1"]
    for environment, figures in found.items():
        assert figures * unit == pytest.approx(expected[environment], rel=0.25), environment


@settings(max_examples=60)
@given(st.sampled_from(NAMES), st.integers(1, 5), st.sampled_from([32, 64]), st.integers(0, 99))
def test_a_corruption_changes_an_image_and_leaves_it_recognisable(name, severity, side, seed):
    image = np.full((side, side, 3), (20, 30, 60), np.uint8)
    image[:, side // 2 + 1 :] = 190, 170, 120
    with np.errstate(all="raise", under="ignore"):
        found = corrupt(np.stack([image] * 4), name, severity, np.random.default_rng(seed))
    assert (found.shape, found.dtype) == ((4, side, side, 3), np.uint8)
    assert found[:, :, side // 2 :].mean() > found[:, :, : side // 2].mean() + 2
    assert (found != image).any() or name == "pixelate"


def test_spatter_without_a_drop_leaves_the_image():
    class Dry:
        def normal(self, mean, std, shape):
            return np.zeros(shape)

    images = np.full((1, 32, 32, 3), 90, np.uint8)
    assert (corrupt(images, "spatter", 1, Dry()) == images).all()
