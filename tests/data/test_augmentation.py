"""The batched augmentation, against torchvision's on Pillow."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from torch.testing import assert_close
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional as F

from domainbed_icrm.data.augmentation import Augmentation, apply, choose
from domainbed_icrm.data.pictures import Pictures, Pipeline
from domainbed_icrm.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from domainbed_icrm.data.torch_dataset import as_pictures
from tests.devices import needs_gpu
from tests.pictures import write_pictures

SIDE = 24
PIPELINE = Pipeline(Preprocessing(SIDE, mean=(0, 0, 0), std=(1, 1, 1)), Augmentation())
ADJUST = (F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue)


def random_steps(side):
    crop, jitter = T.RandomResizedCrop(side, scale=(0.7, 1.0)), T.ColorJitter(0.3, 0.3, 0.3, 0.3)
    return [crop, T.RandomHorizontalFlip(), jitter, T.RandomGrayscale()]


def picture(height, width, seed=0):
    rng = np.random.default_rng(seed)
    patches = Image.fromarray(rng.integers(256, size=(5, 5, 3), dtype=np.uint8))
    smooth = np.asarray(patches.resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray((smooth + rng.normal(0, 12, smooth.shape)).clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@given(
    st.lists(st.tuples(st.integers(1, SIDE), st.integers(1, SIDE)), min_size=1, max_size=4),
    st.integers(0, 999),
)
def test_the_same_choices_give_torchvisions_pixels(device, sizes, seed):
    pictures = [picture(*size, seed) for size in sizes]
    batch = Pictures.of([PIPELINE.reduce(p, True) for p in pictures])
    choices = choose(Augmentation(grey=0.3), batch.sizes, seed + np.arange(len(sizes)))
    found = apply(batch.pixels.to(device), *batch[1:], choices, SIDE).cpu()
    for image, x, (box, flip, colour, turn, grey) in zip(
        pictures, found, zip(*choices, strict=True), strict=True
    ):
        assert (box[:2] >= 0).all()
        assert (box[:2] + box[2:] <= image.size[::-1]).all()
        expected = F.to_tensor(F.resized_crop(image, *box.astype(int).tolist(), [SIDE, SIDE]))
        expected = F.hflip(expected) if flip else expected
        for kind in turn.argsort():
            expected = ADJUST[kind](expected, float(colour[kind]))
        # Pillow rounds to 8 bits after each axis, and the colour changes magnify that.
        assert_close(x, F.rgb_to_grayscale(expected, 3) if grey else expected, atol=0.02, rtol=0)


def features(x):
    sharpness = (x[..., 1:] - x[..., :-1]).abs().mean((1, 2, 3))
    lopsided = (x[..., :4] - x[..., -4:]).mean((1, 2, 3))
    return [*x.mean((2, 3)).T, x.std((1, 2, 3)), x.std(1).mean((1, 2)), sharpness, lopsided]


@pytest.mark.slow
@pytest.mark.parametrize("size", [(25, 25), (90, 120), (20, 70), (200, 60)])
def test_the_distribution_is_torchvisions(size):
    image, count = picture(*size), 1000
    torch.manual_seed(0)
    theirs = torch.stack([F.to_tensor(T.Compose(random_steps(SIDE))(image)) for _ in range(count)])
    ours = PIPELINE.finish(Pictures.of([PIPELINE.reduce(image, True)] * count), np.arange(count))
    for first, second in zip(features(theirs), features(ours), strict=True):
        assert ks_2samp(first.round(decimals=5), second.round(decimals=5)).statistic < 0.1


def test_an_example_depends_on_its_seed_and_not_on_its_neighbours():
    decoded = [PIPELINE.reduce(picture(*size), True) for size in ((9, 30), (80, 20))]
    both = PIPELINE.finish(Pictures.of(decoded), np.array([7, 8]))
    assert_close(both[:1], PIPELINE.finish(Pictures.of(decoded[:1]), np.array([7])))
    assert not torch.allclose(both[:1], PIPELINE.finish(Pictures.of(decoded[:1]), np.array([8])))


def test_only_domainbeds_own_transforms_are_taken_over(tmp_path):
    write_pictures(tmp_path)
    ending = [T.ToTensor(), T.Normalize(mean=list(IMAGENET_MEAN), std=list(IMAGENET_STD))]

    def folder(steps):
        return ImageFolder(tmp_path / "a", T.Compose([*steps, *ending]))

    plain, rows = folder([T.Resize((224, 224))]), np.array([0, 7])
    assert torch.equal(as_pictures("a", plain).load(rows), torch.stack([plain[i][0] for i in rows]))
    augmented = as_pictures("a", folder(random_steps(224)))
    assert torch.equal(augmented.load(rows), augmented.load(rows, rows))  # Even when it is scored.
    assert not torch.equal(augmented.load(rows), augmented.load(rows, rows + 1))
    for number, other in enumerate(
        [
            T.RandomResizedCrop(224),
            T.RandomHorizontalFlip(0.2),
            T.ColorJitter(0.4),
            T.RandomGrayscale(0),
        ]
    ):
        steps = random_steps(224)
        steps[number] = other
        assert as_pictures("a", folder(steps)) is None
    assert as_pictures("a", folder([T.Resize((224, 224), T.InterpolationMode.BICUBIC)])) is None


def test_domainbeds_pacs_is_taken_over(host, real_data):
    from domainbed_icrm.data.torch_dataset import adopt
    from tests.data.layouts import open_dataset

    source = open_dataset("PACS", real_data)
    assert all(env.pipeline.always for env in adopt(source, True))
