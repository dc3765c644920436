"""No leak through the data goes unsaid."""

import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from domainbed_icrm.data.contents import content_keys
from domainbed_icrm.data.feed import Feed
from domainbed_icrm.data.leaks import find_overlap
from tests.builders import inputs, split_of
from tests.data.layouts import manifest_rows
from tests.helpers import cli, records, train
from tests.pictures import train_on, write_list, write_pictures
from tests.report.sweeps import text


def prepare(data, *flags):
    return cli("prepare", "ImageDomains", "--data_dir", data, *flags)


def test_shared_files_are_counted_for_each_pair_in_prepare_the_job_and_the_tables(tmp_path):
    data = tmp_path / "data"
    write_pictures(data, domains="abc")
    assert "warning" not in prepare(data).ok().err
    for number, source in enumerate(["b/dark/0.png", "b/dark/1.png", "c/light/4.png"]):
        shutil.copy(data / source, data / "a" / "dark" / f"other name {number}.png")
    assert "(2 of b in a; 1 of c in a)" in prepare(data).ok().err
    said = "3 of 13 test examples are identical to one in the training or validation data "
    said += "(2 of test a in train b; 1 of test a in train c)"
    shown = train_on(data, tmp_path / "job", drop_copies=False).ok().err
    assert said in shown
    assert "other name" in shown
    assert said in text(tmp_path / "job")


def test_read_all_also_finds_a_picture_that_was_saved_in_another_format(tmp_path):
    write_pictures(tmp_path)
    Image.open(tmp_path / "a/dark/0.png").save(tmp_path / "b/dark/copy.bmp")
    assert "1 of b in a" in prepare(tmp_path, "--read_all").ok().err


def test_the_hosts_folders_are_compared_too_and_other_files_there_are_not_done(host, tmp_path):
    write_pictures(tmp_path / "PACS", 2, "abcd")
    shutil.copy(tmp_path / "PACS/a/dark/0.png", tmp_path / "PACS/d/dark/0.png")
    job = (tmp_path / "job", "ERM", "PACS", "--data_dir", tmp_path)
    assert "1 of test A in train S" in train(*job, steps=1, backbone="small_convnet").ok().err
    write_pictures(tmp_path / "PACS", 2, "abcd", seed=1)
    train(*job, steps=1, backbone="small_convnet").refused("was trained on data with content")


def test_large_files_that_differ_only_at_their_end_are_told_apart(tmp_path):
    write_pictures(tmp_path)
    picture = (tmp_path / "a/dark/0.png").read_bytes() + bytes(20_000)
    for name, end in (("a/dark/0.png", b"x"), ("b/dark/0.png", b"y"), ("b/dark/1.png", b"x")):
        (tmp_path / name).write_bytes(picture + end)
    assert "(1 of b in a)" in prepare(tmp_path).ok().err


def test_arrays_are_compared_by_value():
    x = inputs(6)
    first, second = content_keys([split_of(x[:4]).env, split_of(x[[3, 5]]).env])
    assert [key in first for key in second] == [True, False]


ENVIRONMENTS = st.tuples(
    st.sampled_from(["train", "val", "test"]), st.lists(st.integers(0, 9), min_size=1, max_size=6)
)


@given(st.lists(ENVIRONMENTS, min_size=1, max_size=5))
def test_overlap_is_what_plain_loops_count(environments):
    roles, keys = zip(*environments, strict=True)
    found = find_overlap([np.array(part) for part in keys], roles)
    tests = [(env, key) for env, role in enumerate(roles) if role == "test" for key in keys[env]]
    sources = [env for env, role in enumerate(roles) if role != "test"]
    pairs = Counter((s, env) for env, key in tests for s in sources if key in keys[s])
    assert {(source, test): count for source, test, count in found["pairs"]} == pairs
    assert found["examples"] == sum(any(key in keys[s] for s in sources) for _, key in tests)
    assert found["of"] == len(tests)


@pytest.mark.parametrize("spelling", ["absolute", "link", "linked folder"])
def test_one_file_under_two_names_is_refused_with_both_lines(tmp_path, spelling):
    rows = write_pictures(tmp_path)
    (tmp_path / "link.png").symlink_to(rows[0][0])
    (tmp_path / "view").symlink_to("a")
    names = {"absolute": tmp_path / rows[0][0], "link": "link.png"}
    again = (names.get(spelling, "view/dark/0.png"), "dark", "b")
    prepare(write_list(tmp_path / "list.csv", [*rows, again])).refused("row 22", "row 2.")


@pytest.mark.slow
def test_a_tied_order_gives_no_label_away(tmp_path):
    rows = [(*row, "2024-03-01") for row in write_pictures(tmp_path, 200)]
    tied = write_list(tmp_path / "tied.csv", rows, "order")
    settings = {"backbone": "mlp", "image_size": 8, "context_sizes": [0, 25], "batch_size": 32}
    shown = train_on(tied, tmp_path / "job", "ICRM", steps=200, n_embd=64, **settings).ok()
    assert "800 rows have a tied order" in shown.err
    ((alone, informed),) = records(tmp_path / "job")[-1]["icrm"]["context_acc"].values()
    assert 0.6 < alone < 0.78 > informed > 0.6
    assert "first queries have shorter contexts" in text(tmp_path / "job")
    assert "repeats" not in text(tmp_path / "job")
    backwards = write_list(tmp_path / "backwards.csv", rows[::-1], "order")
    assert manifest_rows(backwards) == manifest_rows(tied)


def test_ordered_data_is_drawn_evenly_and_in_order():
    split = split_of(inputs(100))
    split.env.ordered = True
    draws = np.array([Feed([split], 0, 20).draw(step)[0].rows for step in range(3000)])
    assert np.bincount(draws.ravel()) == pytest.approx([600] * 100, rel=0.2)
    assert set(np.diff(draws).ravel()) == {1, -99}


def test_a_class_that_only_the_test_split_has_is_named(tmp_path):
    *rows, (path, _, domain) = write_pictures(tmp_path)
    listed = write_list(tmp_path / "list.csv", [*rows, (path, "stork", domain)])
    said = "Training never sees the classes stork"
    assert f"warning: {said}" in prepare(listed).ok().err
    assert f"warning: {said}" in train_on(listed, tmp_path / "job").ok().err
    assert said in text(tmp_path / "job")
    (tmp_path / "job").rename(tmp_path / ".job")
    shutil.copytree(tmp_path / "b/dark", tmp_path / "b/stork")
    assert f"With b as the test environment: {said}" in prepare(tmp_path).ok().err


def test_labels_that_look_missing_are_named_with_their_lines(tmp_path):
    rows = write_pictures(tmp_path)
    for number, label in enumerate(["NA", "None", "?", "?"]):
        rows[number] = (rows[number][0], label, "a")
    listed = write_list(tmp_path / "list.csv", rows)
    prepare(listed).refused("row 4", "really called '?'", "missing_labels")
    assert "5 classes" in prepare(listed, "--hparams", '{"missing_labels": "keep"}').ok().out
    dropped = prepare(listed, "--hparams", '{"missing_labels": "drop"}').ok()
    assert all(words in dropped.out for words in ("2 classes", "1 environments, 6 examples"))


def test_a_row_that_all_domains_share_is_counted_in_each_but_traced_to_a_few():
    from domainbed_icrm.data.leaks import MAX_SOURCES, find_overlap

    keys = [np.array([-1, number]) for number in range(3000)]
    overlap = find_overlap(keys, ["train", "test"] * 1500)
    assert (overlap["examples"], overlap["of"]) == (1500, 3000)
    assert overlap["n_pairs"] == MAX_SOURCES * 1500
