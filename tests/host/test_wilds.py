import pickle
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import domainbed_icrm as icrm
from domainbed_icrm import UserError
from domainbed_icrm.host.wilds.compat import import_wilds, skip_version_check
from tests import encoders
from tests.data import layouts, wilds_layouts
from tests.data.layouts import open_dataset, put, reds
from tests.helpers import cli, cold_python, train

SPLITS = {
    "Camelyon17": "0:11 3:11 4:11 | 1:12 | 2:12",
    "IWildCam": "0:6 | 2:6 | 3:6 4:6",
    "FMoW": "2002:6 | 2014:6 | 2016:6 2017:6",
    "RxRx1": "RPE-01:4 | RPE-02:8 | RPE-03:8 U2OS-01:8",
}


@pytest.fixture
def wilds():
    skip_version_check()
    return sys.modules["wilds"]


def written(name, root):
    return open_dataset(name, getattr(wilds_layouts, name.lower())(root))


@pytest.mark.parametrize("name", SPLITS)
def test_official_splits_become_environments(tmp_path, name):
    limit = Image.MAX_IMAGE_PIXELS
    dataset = written(name, tmp_path)
    found = [
        " ".join(f"{e.name.partition('_')[2]}:{len(e)}" for e in dataset if e.role == role)
        for role in ("train", "val", "test")
    ]
    assert " | ".join(found) == SPLITS[name]
    for env in dataset:
        assert reds(env) == env.labels.tolist()
        assert len({env.picture(i).getpixel((0, 0))[1] for i in range(len(env))}) == 1
    assert b"wilds_d" not in pickle.dumps(dataset[0])
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Camelyon17", {"acc_avg": 11 / 12, "acc_wg": 2 / 3}),
        ("IWildCam", {"acc_avg": 11 / 12, "recall-macro_all": 11 / 12}),
        ("FMoW", {"acc_avg": 11 / 12, "acc_worst_year": 5 / 6, "acc_worst_region": 5 / 6}),
        ("RxRx1", {"acc_avg": 15 / 16, "acc_wg": 7 / 8}),
    ],
)
def test_wilds_scores_one_mistake_without_torch_scatter(tmp_path, monkeypatch, name, expected):
    monkeypatch.setitem(sys.modules, "torch_scatter", None)
    dataset = written(name, tmp_path)
    predictions = {i: env.labels.copy() for i, env in enumerate(dataset) if env.role == "test"}
    assert set(dataset.official_metrics(predictions).values()) == {1.0}
    predictions[max(predictions)][0] ^= 1
    scores = dataset.official_metrics(predictions)
    assert {key: scores[key] for key in expected} == pytest.approx(expected)


def test_predictions_export_in_the_order_of_wilds_subsets(tmp_path, wilds):
    dataset = written("IWildCam", tmp_path)
    predictions = {i: env.labels for i, env in enumerate(dataset) if env.role != "train"}
    paths = dataset.export_predictions(tmp_path / "out", 2, predictions)
    theirs = wilds.get_dataset("iwildcam", root_dir=tmp_path)
    for path, split in zip(paths, ("val", "test"), strict=True):
        assert path == tmp_path / f"out/iwildcam/iwildcam_split:{split}_seed:2_epoch:best_pred.csv"
        assert np.loadtxt(path).tolist() == theirs.get_subset(split).y_array.tolist()


@pytest.mark.parametrize(
    ("name", "tested", "expected"),
    [
        ("Amazon", ["user_3-0", "user_3-1"], {"acc_avg": 0.9, "10th_percentile_acc": 0.82}),
        (
            "CivilComments",
            ["identity_male", "identity_female", "identity_none"],
            {"acc_avg": 23 / 24, "acc_wg": 0.75},
        ),
    ],
)
def test_texts_keep_wilds_splits_and_scores(tmp_path, name, tested, expected):
    dataset = written(name, tmp_path)
    predictions = {i: env.labels.copy() for i, env in enumerate(dataset) if env.role == "test"}
    assert [dataset[i].name for i in predictions] == tested
    for env in dataset:
        is_good = env.labels > 1 if name == "Amazon" else env.labels == 0
        assert ["good" in text for text in env.texts] == is_good.tolist()
    predictions[min(predictions)][0] ^= 1
    assert dataset.official_metrics(predictions) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["IWildCam", "Amazon"])
def test_the_in_distribution_splits_are_exported_too(tmp_path, wilds, name):
    dataset = written(name, tmp_path)
    environments = enumerate([*dataset, *dataset.only_exported()])
    predictions = {i: env.labels for i, env in environments if env.role != "train"}
    found = {
        p.name.split(":")[1]: np.loadtxt(p).tolist()
        for p in dataset.export_predictions(tmp_path, 0, predictions)
    }
    theirs = wilds.get_dataset(name.lower(), root_dir=tmp_path)
    labels = {
        f"{s}_seed": theirs.get_subset(s).y_array.tolist()
        for s in theirs.split_dict
        if s != "train"
    }
    assert found == {split: own for split, own in labels.items() if own}
    assert "id_val_seed" in found


def test_prepare_installs_a_wilds_archive_and_names_a_bad_table(tmp_path):
    source = wilds_layouts.camelyon17(tmp_path / "source") / "camelyon17_v1.0"
    shutil.make_archive(tmp_path / "camelyon17_v1.0", "gztar", source)
    flags = ("prepare", "Camelyon17", "--data_dir", tmp_path / "data", "--mirror", tmp_path)
    assert "train: 3 environments, 33 examples" in cli(*flags).ok().out
    put(tmp_path / "data/camelyon17_v1.0/metadata.csv", "a,b\n1,2\n")
    cli(*flags).refused("metadata.csv", "tumor")


def test_femnist_works_with_wilds_subsets_grouper_and_loaders(tmp_path, wilds):
    dataset = wilds.get_dataset("femnist", root_dir=layouts.femnist(tmp_path))
    assert isinstance(dataset, import_wilds("datasets.wilds_dataset").WILDSDataset)
    grouper = import_wilds("common.grouper").CombinatorialGrouper(dataset, ["environment"])
    loaders = import_wilds("common.data_loaders")
    train, test = (dataset.get_subset(split, transform=np.array) for split in ("train", "test"))
    grouped = loaders.get_train_loader("group", train, 2, grouper=grouper, n_groups_per_batch=1)
    assert grouper.metadata_to_group(next(iter(grouped))[2]).tolist() == [0, 0]
    [(x, y, metadata)] = loaders.get_eval_loader("standard", test, 8)
    assert (x.shape, x.unique().tolist(), y.tolist()) == ((3, 28, 28), [2], [2, 2, 2])
    scores, text = test.eval(torch.tensor([2, 2, 0]), y, metadata)
    assert scores["acc_wg"] == scores["acc_environment:f7"] == pytest.approx(2 / 3)
    assert "environment = f7" in text
    assert pickle.loads(pickle.dumps(dataset))[8][1] == 2


def test_data_without_roles_takes_test_envs(tmp_path, wilds):
    layouts.domains(tmp_path, each=5)
    with pytest.raises(UserError, match="test_envs"):
        wilds.get_dataset("imagedomains", root_dir=tmp_path)
    dataset = wilds.get_dataset("ImageDomains", root_dir=tmp_path, test_envs=[0])
    subsets = [dataset.get_subset(split) for split in ("train", "val", "test")]
    assert [subset.metadata_array[:, 0].tolist() for subset in subsets] == [
        [1] * 8,
        [1] * 2,
        [0] * 10,
    ]
    assert all(x.getpixel((0, 0))[:2] == (y, metadata[0]) for x, y, metadata in dataset)


def test_wilds_own_names_are_unchanged(tmp_path, wilds):
    dataset = wilds.get_dataset("camelyon17", root_dir=wilds_layouts.camelyon17(tmp_path))
    assert type(dataset) is import_wilds("datasets.camelyon17_dataset").Camelyon17Dataset
    assert "femnist" in wilds.supported_datasets
    assert wilds.supported_datasets.count("camelyon17") == 1
    with pytest.raises(ValueError, match="not recognized"):
        wilds.get_dataset("nothing")


def test_importing_wilds_loads_no_plugin_and_starts_no_version_check(tmp_path):
    put(tmp_path / "outdated.py", "def check_outdated(*_): print('asked')")
    code = (
        "import sys; from domainbed_icrm.host.wilds import skip_version_check as skip; "
        "skip(); import outdated, wilds; print({'torch', 'pluggy'} & set(sys.modules))"
    )
    assert cold_python("-c", code, cwd=tmp_path).ok().out == "set()\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "metric"),
    [("Amazon", "10th_percentile_acc"), ("CivilComments", "acc_wg"), ("FMoW", "acc_worst_region")],
)
def test_checkpoints_are_chosen_by_wilds_own_score_of_its_validation_split(tmp_path, name, metric):
    root = getattr(wilds_layouts, name.lower())(tmp_path)
    small = {"image_size": 16} if name == "FMoW" else {"backbone": encoders.bert(tmp_path / "b")}
    train(tmp_path / "job", "ERM", name, "--data_dir", root, steps=20, **small).ok()
    model, dataset = icrm.load(tmp_path / "job"), open_dataset(name, root, **small)
    predicted = {
        i: model.predict(getattr(env, "texts", None) or env.files()).argmax(1).numpy()
        for i, env in enumerate(dataset)
        if env.role == "val"
    }
    chosen = model.record["icrm"]["selection"]
    assert chosen["metric"] == metric
    assert chosen["value"] == pytest.approx(dataset.official_metrics(predicted, "val")[metric])
    assert metric in cli("collect", "--input_dir", tmp_path / "job").ok().out


@pytest.mark.slow
def test_povertymap_is_regression_under_wilds_own_folds_and_scores(tmp_path):
    dataset = written("PovertyMap", tmp_path)
    roles = {env.name.removeprefix("country_"): env.role for env in dataset}
    trained = dict.fromkeys(["kenya", "togo", "ghana"], "train")
    assert roles == trained | {"benin": "val", "angola": "test", "mali": "test"}
    assert all(env[0][0][0].mean() == pytest.approx(env.labels[0]) for env in dataset)
    exact = {i: 2 * env.labels for i, env in enumerate(dataset) if env.role == "test"}
    assert dataset.official_metrics(exact) == pytest.approx({"r_wg": 1, "r_all": 1})
    other = icrm.get_dataset_class("PovertyMap")(tmp_path, [], {"fold": "B", "image_size": 8})
    assert [env.name for env in other if env.role == "test"] == ["country_benin"]

    job, flags = tmp_path / "job", ("--data_dir", tmp_path)
    train(job, "ICRM", "PovertyMap", *flags, steps=60, image_size=16, fold="A").ok()
    details = icrm.load(job).record["icrm"]
    assert details["selection"]["metric"] == "r_wg"
    assert details["official"]["r_all"][-1] > 0.8
    cli("evaluate", "--input_dir", job, "--export_predictions", tmp_path / "out").ok()
    name = "out/context_0/poverty/poverty_split:test_fold:A_epoch:best_pred.csv"
    wealth = dataset._wilds.get_subset("test").y_array[:, 0]
    assert np.corrcoef(np.loadtxt(tmp_path / name), wealth)[0, 1] > 0.8
