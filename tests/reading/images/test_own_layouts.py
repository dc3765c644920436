"""The same images give the same labels and domains in every published layout."""

import json

import numpy as np
import pytest
from PIL import Image

import domainbed_icrm as icrm
from domainbed_icrm import UserError
from domainbed_icrm.data.pictures import open_image
from domainbed_icrm.jobs.args import JobArgs
from tests.builders import data_of
from tests.data.layouts import domains, manifest_rows, open_dataset, put, write_csv
from tests.helpers import cli

DOMAINS, CLASSES = ("north", "south"), ("egret", "heron")
SPLITS = ("train", "train", "train", "val", "test", "test")
#: The colour says which class, domain and example it is.
IMAGES = [(c, d, n) for d in range(2) for c in range(2) for n in range(6)]


def folders(pattern):
    def write(root):
        paths = [
            pattern.format(domain=DOMAINS[d], label=CLASSES[c], split=SPLITS[n]) + f"/{c}{d}{n}.png"
            for c, d, n in IMAGES
        ]
        for path, colour in zip(paths, IMAGES, strict=True):
            put(root / path, colour)
        return paths

    return write


def lists(pattern):
    def write(root):
        lines = {}
        for path, (c, d, n) in zip(folders("{domain}/{label}")(root), IMAGES, strict=True):
            name = pattern.format(domain=DOMAINS[d], split=SPLITS[n].replace("val", "crossval"))
            lines.setdefault(name, []).append(f"{path} {c}\r\n")
        for name, own in lines.items():
            put(root / name, "".join(own))

    return write


def table(root):
    rows = zip(folders("{label}")(root), IMAGES, strict=True)
    body = [[i, path, CLASSES[c], DOMAINS[d]] for i, (path, (c, d, _)) in enumerate(rows)]
    write_csv(root / "metadata.csv", [["img_id", "img_filename", "y", "place"], *body])


LAYOUTS = {
    "plain": (folders("{domain}/{label}"), {}),
    "Office-31": (folders("{domain}/images/{label}"), {}),
    "Dassl": (folders("{domain}/{split}/{label}"), {}),
    "one list each": (lists("{domain}.txt"), {"layout": "lists"}),
    "PACS's lists": (lists("{domain}_{split}_kfold.txt"), {"layout": "lists"}),
    "Waterbirds": (table, {}),
}


def colours(env, indices=None):
    return sorted(
        env.picture(i).getpixel((0, 0)) for i in (range(len(env)) if indices is None else indices)
    )


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_examples(tmp_path, name):
    write, options = LAYOUTS[name]
    write(tmp_path)
    dataset = open_dataset("ImageDomains", tmp_path, **options)
    assert (dataset.ENVIRONMENTS, dataset.class_names) == (list(DOMAINS), list(CLASSES))
    for d, env in enumerate(dataset):
        assert colours(env) == sorted(image for image in IMAGES if image[1] == d)
        assert [env.picture(i).getpixel((0, 0))[0] for i in range(12)] == env.labels.tolist()
    flags = ("--data_dir", tmp_path, "--hparams", json.dumps(options))
    shown = cli("prepare", "ImageDomains", *flags).ok().out
    assert "2 domains, 2 classes" in shown
    assert "classes: egret, heron" in shown


@pytest.mark.parametrize("name", ["Dassl", "PACS's lists"])
def test_a_job_keeps_to_the_splits_that_came_with_the_data(tmp_path, name):
    write, options = LAYOUTS[name]
    write(tmp_path)
    args = JobArgs(str(tmp_path), "ImageDomains", "ERM", hparams=json.dumps(options), test_envs=[1])
    trained, tested = data_of(args.experiment()).splits
    for split, role in ((trained["in"], "train"), (trained["out"], "val"), (tested["in"], "test")):
        found = [SPLITS[n] for _, _, n in colours(split.env, split.indices)]
        assert found == [role] * 2 * SPLITS.count(role)


def test_numbered_splits_and_columns_of_any_name(tmp_path):
    rows = zip(folders("{label}")(tmp_path), IMAGES, strict=True)
    body = [[path, c, d, n % 3] for path, (c, d, n) in rows]
    write_csv(tmp_path / "meta.csv", [["photo", "bird", "site", "split"], *body])
    with pytest.raises(UserError, match="input_column"):
        open_dataset("ImageDomains", tmp_path / "meta.csv")
    named = {"input_column": "photo", "label_column": "bird", "domain_column": "site"}
    for env in open_dataset("ImageDomains", tmp_path, **named):
        assert {("train", "val", "test")[n % 3] for _, _, n in colours(env)} == {env.role}


def test_two_readings_are_both_named_with_their_option(tmp_path):
    LAYOUTS["Office-31"][0](tmp_path)
    for domain in DOMAINS:
        put(
            tmp_path / f"{domain}.txt",
            "".join(
                f"{domain}/images/{name}/{c}{DOMAINS.index(domain)}0.png {c}\n"
                for c, name in enumerate(CLASSES)
            ),
        )
    cli("prepare", "ImageDomains", "--data_dir", tmp_path).refused(
        '"layout": "folders"', '"layout": "lists"'
    )
    sizes = [
        len(icrm.Domains.from_name("ImageDomains", tmp_path, layout=k).dataset[0])
        for k in ("folders", "lists")
    ]
    assert sizes == [12, 2]


def test_dates_as_spreadsheets_write_them(tmp_path):
    times = ["2024/3/10 6:10", "2024/3/2 6:10 PM", "2024/3/2 6:10", "2024/3/2 12:05 AM"]
    write_csv(
        tmp_path / "m.csv",
        [
            ["path", "label", "domain", "order"],
            *([f"{i}", "a", "b", t] for i, t in enumerate(times)),
        ],
    )
    assert [row[0] for row in manifest_rows(tmp_path / "m.csv")] == list("3210")


@pytest.mark.parametrize("most", [65535, 4095])
def test_a_deep_pgm_keeps_its_grey(tmp_path, most):
    pixels = np.full(4, (most + 1) // 2, ">u2").tobytes()
    path = put(tmp_path / "deep.pgm", b"P5 2 2 %d\n" % most + pixels)
    assert open_image(path).tobytes() == Image.new("RGB", (2, 2), (128,) * 3).tobytes()


def test_a_folder_keeps_its_name_though_a_table_would_respell_it(tmp_path):
    dataset = open_dataset("ImageDomains", domains(tmp_path, ("0.9", "1.0"), ("8.00", "9")))
    assert (dataset.ENVIRONMENTS, dataset.class_names) == (["0.9", "1.0"], ["8.00", "9"])


@pytest.mark.parametrize(
    ("first", "second", "label"),
    [("a_train", "a_val", 0), ("a_train", "a_test", 1), ("a_train", "b_test", 0), ("a", "b", 0)],
)
def test_lists_share_an_image_only_with_their_own_domains_test(tmp_path, first, second, label):
    put(tmp_path / "c/0.png")
    put(tmp_path / f"{first}.txt", "c/0.png 0")
    put(tmp_path / f"{second}.txt", f"c/0.png {label}")
    with pytest.raises(UserError, match=r"line 1\. List it once"):
        open_dataset("ImageDomains", tmp_path)
    (tmp_path / f"{second}.txt").unlink()
    put(tmp_path / "a_test.txt", "c/0.png 0")
    assert len(open_dataset("ImageDomains", tmp_path)[0]) == 1
