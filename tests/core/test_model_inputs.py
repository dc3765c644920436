"""A model knows what its inputs were. New ones are converted or refused."""

import numpy as np
import pytest
import torch
from PIL import Image

import domainbed_icrm as icrm
from domainbed_icrm import Domains, UserError
from tests.noise import accuracy, fit, noise


def telling(seed=0):
    return noise(100, seed=seed).assign(f0=lambda f: f.f0 + 5 * f.label)


def test_columns_of_a_frame_that_was_given_as_x_are_found_by_name():
    frame, new, names = telling(), telling(1), ["f0", "f1", "f2", "f3"]
    model = fit(Domains.from_arrays(frame[names], frame.label, frame.domain))
    found = [
        accuracy(model, Domains.from_arrays(new[n], new.label, new.domain))
        for n in (names, names[::-1])
    ]
    assert found[0] == found[1] > 95
    with pytest.raises(UserError, match="lacks the columns f0"):
        model.predict(new[names].rename(columns={"f0": "g"}))


@pytest.mark.parametrize("shape", [(1,), (1, 4)])
def test_an_array_that_is_edited_afterwards_changes_nothing(shape):
    frame = telling()
    x = np.resize(frame.f0.to_numpy("f4").repeat(shape[-1]) + 3, (400, *shape))
    y = frame.label.to_numpy().copy()
    data = Domains.from_arrays(x, y, frame.domain, test="D")
    x -= x.mean(0)
    y[:] = 0
    model = fit(data)
    assert (
        accuracy(model, data)
        == pytest.approx(model.history["test@0"].max())
        == pytest.approx(99, abs=2)
    )


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """A folder; and the pixels [n, 3, 32, 32] and labels of each of its domains."""
    folder, rng, arrays = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0), {}
    for domain in "ABC":
        labels = ["dark"] * 20 + ["light"] * 20
        levels = np.repeat([70, 150], 20)[:, None, None, None]
        pixels = rng.normal(levels, 20, (40, 32, 32, 3)).clip(0, 255).astype("uint8")
        for number, (picture, label) in enumerate(zip(pixels, labels, strict=True)):
            (folder / domain / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(folder / domain / label / f"{number:02}.png")
        arrays[domain] = pixels.transpose(0, 3, 1, 2), labels
    return folder, arrays


def test_a_model_of_image_files_takes_pixels_of_any_scale_and_layout(pictures):
    folder, arrays = pictures
    model, (x, y) = fit(Domains.from_folder(folder, test="C"), steps=40), arrays["C"]
    ready = model.preprocess(*sorted(folder.glob("C/*/*")))
    expected = model.predict(ready)
    assert torch.equal(expected, model.algorithm.predict(ready))
    for given in (x, x / 255, x.astype("f4"), torch.tensor(x), x.transpose(0, 2, 3, 1)):
        assert torch.equal(model.predict(given), expected)
    torch.testing.assert_close(model.stream().predict(x[0]), expected[0])
    for given in (x, x / 255, ready):
        assert accuracy(model, Domains.from_arrays(given, y, ["C"] * 40)) > 95


@pytest.mark.parametrize("white", [1, 255])
@pytest.mark.parametrize("standardize", [True, False])
def test_a_model_of_pixel_arrays_takes_the_other_scale_and_files(pictures, white, standardize):
    (folder, arrays), domains = pictures, ["A"] * 40 + ["B"] * 40
    x, y = (np.concatenate(parts) for parts in zip(arrays["A"], arrays["B"], strict=True))
    model = fit(
        Domains.from_arrays(x / (255 / white), y, domains, standardize=standardize), steps=40
    )
    new = arrays["C"][0]
    assert torch.equal(model.predict(new), model.predict(new / 255))
    assert accuracy(model, Domains.from_folder(folder, test="C")) > 95
    with pytest.raises(UserError, match="without normalising"):
        model.predict((new / 255 - 0.45) / 0.22)


def test_context_labels_are_labels_also_where_they_are_numbers():
    frame = telling().assign(label=lambda f: f.index % 3 + 1)
    x, y = frame.iloc[:, :4].to_numpy(), frame.label.to_numpy()
    model = fit(Domains.from_arrays(x, y, frame.domain), "ICRM_Supervised", steps=3)
    expected = model.method.predict(
        *(model.inputs(r, "x") for r in (x[:3], x[:2])), torch.tensor([0, 1])
    )
    for labels in ([1, 2], ["1", "2"], [1.0, 2.0], torch.tensor([1, 2])):
        assert torch.equal(model.predict(x[:3], x[:2], labels), expected)
    stream = model.stream(5)
    stream.predict(x[:2], [1, 2])
    torch.testing.assert_close(stream.predict(x[2], 3), expected[2].detach())
    with pytest.raises(UserError, match="hold 0, which is none of the model's classes"):
        model.predict(x[:3], x[:2], [0, 1])


def test_a_new_file_without_roles_is_all_test_data(tmp_path):
    for seed in (0, 1):
        telling(seed).to_csv(tmp_path / f"{seed}.csv", index=False)
    model = fit(Domains.from_name("TableDomains", tmp_path / "0.csv"), steps=2)
    scores = icrm.evaluate(
        model, Domains.from_name("TableDomains", tmp_path / "1.csv"), [0], None, "accuracy"
    )
    assert scores.environment.tolist() == list("ABCD")
