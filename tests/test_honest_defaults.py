"""Trials are independent, budgets are equal, and no baseline is a straw man."""

import json
import shutil

import numpy as np
import pytest
import torch

import domainbed_icrm as icrm
from domainbed_icrm import Domains
from domainbed_icrm.adapt import views
from domainbed_icrm.evaluation import search as validation
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.jobs.provenance import budget_of
from domainbed_icrm.train.training import Training
from tests import encoders
from tests.builders import experiment_of
from tests.data.layouts import open_dataset
from tests.forks import ALGORITHMS
from tests.helpers import TINY, cli, records, sampled, sweep, train
from tests.noise import fit, noise, of_frame, train_on_csv
from tests.pictures import train_on, write_pictures
from tests.report.sweeps import arguments, means, record, text, write_job


@pytest.mark.parametrize("seed", [0, 1, 42])
def test_each_trial_has_its_own_weights_and_batches(seed):
    data = of_frame(noise(20), val="C")
    jobs = [
        Training(experiment_of(data, "ERM", TINY, seed=seed, trial_seed=t), torch.device("cpu"))
        for t in range(3)
    ]
    assert len({job.algorithm.classifier.weight.sum().item() for job in jobs}) == 3
    assert len({job.feeds[0].batch(0).x.sum().item() for job in jobs}) == 3


def test_a_sweep_keeps_domainbeds_seeds(tmp_path, in_process):
    sweep(tmp_path, "--algorithms", "ERM", "--n_trials", 2).ok()
    for done in tmp_path.glob("*/done"):
        args = JobArgs.from_mapping(json.loads((done.parent / "job.json").read_text())["args"])
        assert args.experiment().training_seed == args.seed


def test_one_model_under_three_trials_numbers_makes_no_interval(tmp_path):
    for name in ("ERM", "VREx"):
        fit(of_frame(noise(20), val="C"), name, steps=3, output_dir=tmp_path / f"{name}0")
        for trial in (1, 2):
            copy = (
                shutil.copytree(tmp_path / f"{name}0", tmp_path / f"{name}{trial}")
                / "results.jsonl"
            )
            copy.write_text(copy.read_text().replace('"trial_seed": 0', f'"trial_seed": {trial}'))
    shown = cli("collect", "--input_dir", tmp_path, "--paired", "VREx", "ERM").ok()
    assert "Too few trials to tell: 1" in shown.out
    assert "is the very model of" in shown.err


def test_trials_with_one_and_the_same_difference_make_no_interval(tmp_path):
    for trial in range(3):
        for name, score in (("ERM", 0.5), ("VREx", 0.6)):
            write_job(tmp_path, record(arguments(name, trial=trial), test=((score, score),) * 2))
    shown = cli("collect", "--input_dir", tmp_path, "--paired", "VREx", "ERM").ok().out
    assert "interval" not in shown
    assert "Cannot tell" in shown


def budget(name, dataset="GaussianShift", data_dir=None, **chosen):
    args = JobArgs(data_dir, dataset, name, hparams=json.dumps(chosen))
    return budget_of(Training(args.experiment(), torch.device("cpu")))


@pytest.mark.parametrize("preset", ["quick", "paper"])
def test_default_budgets_are_equal_and_a_chosen_one_is_kept(fork, preset):
    fork({"algorithms.py": ALGORITHMS + "class Mine(ERM):\n    pass\n"})
    names = ("ERM", "Mine", "ICRM", "ARM_CML", "VREx_MAP", "ICRM_MAP", "Mine_MAP")
    usual, *others = (budget(name, preset=preset)["examples_per_step"] for name in names)
    assert others == pytest.approx([usual] * len(others), rel=0.04)
    assert budget("Mine", preset=preset, batch_size=32)["examples_per_step"] == 33 * 32


def test_in_context_methods_get_erms_budget_on_a_users_images(tmp_path):
    write_pictures(tmp_path, 70, "abcd")
    small = {"backbone": "small_convnet", "image_size": 16, "n_layer": 1}
    found = [
        budget(n, "ImageDomains", tmp_path, **small)["examples_per_step"]
        for n in ("ERM", "ICRM", "ARM_CML")
    ]
    assert found == [96, 101, 100]


HOSTS = ("CORAL", "DANN", "MLDG", "ANDMask", "SANDMask", "IGA")


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(["ERM", "ICRM", "ARM_CML", "VREx", "TENT", *HOSTS], 5))
def test_freeze_backbone_freezes_every_methods(name, tmp_path, request):
    if name in HOSTS:
        request.getfixturevalue("host")
    write_pictures(tmp_path / "data", domains="abc")
    frozen = {"backbone": "resnet18", "weights": "none", "freeze_backbone": True}
    frozen["context_sizes"] = [0]
    flags = ("--save_model_every_checkpoint",)
    train_on(tmp_path / "data", tmp_path / "job", name, *flags, weight_decay=0.1, **frozen).ok()
    first, last = (torch.load(tmp_path / f"job/model_step{n}.pkl")["model_dict"] for n in (0, 2))
    moved = {key for key in first if not first[key].equal(last[key])}
    assert moved
    assert not any("featurizer" in key for key in moved)
    assert records(tmp_path / "job")[-1]["icrm"]["budget"]["frozen_backbone"]


@pytest.mark.slow
def test_a_frozen_encoder_runs_on_image_files_with_no_other_setting(tmp_path):
    write_pictures(tmp_path / "data")
    chosen = json.dumps({"backbone": encoders.vit(tmp_path / "vit"), "freeze_backbone": True})
    train_on(tmp_path / "data", tmp_path / "job", "ERM", "--hparams", chosen).ok()


def test_colored_mnist_shift_reports_its_last_checkpoint(tmp_path):
    job = arguments("VREx", "ColoredMNISTShift")
    steps = [
        record(job, step, iid=iid, test=((ood, ood),) * 2)
        for step, iid, ood in ((0, 0.9, 0.1), (1, 0.7, 0.65))
    ]
    roles = ["train" if role == "val" else role for role in steps[0]["icrm"]["roles"]]
    for line in steps:
        line["icrm"]["roles"], line["hparams"] = roles, {"preset": "tuned"}
    write_job(tmp_path, *steps)
    assert means(tmp_path, metric="worst", context=0) == {"VREx": 65}
    assert "Report the numbers under --selection last" in text(tmp_path)


def test_a_job_that_selects_the_last_gives_that_model_and_scores_it_again(tmp_path):
    train(tmp_path, "ERM", select_last=True, lr=30, checkpoint_freq=1).ok()
    assert icrm.load(tmp_path).record["step"] == 2
    cli("evaluate", "--input_dir", tmp_path, "--algorithms", "LAME").ok()
    assert list(means(tmp_path, metric="avg", context=4)) == ["ERM", "LAME"]


@pytest.mark.parametrize("name", ["CoTTA", "ROID"])
def test_nothing_is_mirrored_unless_the_dataset_says_that_this_keeps_the_label(name):
    x = torch.zeros(2, 1, 16, 16)
    x[..., :4] = 1
    network = torch.nn.Sequential(
        torch.nn.BatchNorm2d(1), torch.nn.Flatten(), torch.nn.Linear(256, 2)
    )

    def sides(**settings):
        view = icrm.adapt(network, name, **settings).adapter.view
        return {bool(seen[..., :8].sum() > seen[..., 8:].sum()) for seen in map(view, [x] * 20)}

    assert (sides(), sides(mirror=True)) == ({True}, {True, False})
    assert views.has_views(x, name)
    said = {
        d: icrm.default_hparams(name, d)["mirror"] for d in ("FEMNIST", "ImageDomains", "CIFAR10C")
    }
    assert said == {"FEMNIST": False, "ImageDomains": False, "CIFAR10C": True}


def test_a_users_pictures_are_not_mirrored_in_training_unless_asked(tmp_path):
    write_pictures(tmp_path)
    flips = [
        open_dataset("ImageDomains", tmp_path, data_augmentation=True, **more)[
            0
        ].pipeline.augmentation.flip
        for more in ({}, {"mirror": True})
    ]
    assert flips == [0, 0.5]


@pytest.mark.release
def test_lame_does_not_collapse_on_real_digits():
    data = Domains.from_name("RotatedDigits")
    model = fit(data, steps=400)
    base, adapted = (
        icrm.evaluate(m, data, [100], metrics="accuracy", search=False).value.mean()
        for m in (model, icrm.adapt(model, "LAME"))
    )
    assert adapted > base - 1 > 80


@pytest.fixture
def searches(monkeypatch):
    """The size of each search that runs."""
    sizes, search = [], validation._grid_search
    monkeypatch.setattr(
        validation, "_grid_search", lambda *args: sizes.append(args[4]) or search(*args)
    )
    return sizes


def test_a_job_chooses_its_adapters_settings_once(tmp_path, searches):
    train(tmp_path, "T3A", steps=40, checkpoint_freq=10).ok()
    *earlier, last = records(tmp_path)
    assert searches == [4]
    assert not any("search" in line["icrm"] for line in earlier)
    search = last["icrm"]["search"]
    assert (
        last["hparams"]["t3a_supports"]
        == search["grid"]["t3a_supports"][np.argmax(search["scores"])]
    )
    assert icrm.load(tmp_path, "last").hparams["t3a_supports"] == search["chosen"]["t3a_supports"]
    cli("evaluate", "--input_dir", tmp_path, "--context_sizes", 2).ok()
    assert searches == [4]


@pytest.mark.parametrize(
    ("preset", "name", "settings", "expected"),
    sampled(
        [
            ("quick", "TENT", {}, [4]),
            ("quick", "TENT", {"adapter_search": False}, []),
            ("quick", "TENT", {"tent_steps": 1}, []),
            ("paper", "TENT", {}, []),
            ("release", "Bayesian_BN_Adapt", {}, []),
            ("paper", "TENT", {"adapter_search": True}, [4]),
            ("paper", "LAME", {}, [4]),
        ],
        2,
    ),
)
def test_evaluate_searches_at_the_jobs_size_unless_told_otherwise(
    tmp_path, searches, preset, name, settings, expected
):
    write_pictures(tmp_path / "data", 10)
    train_on(tmp_path / "data", tmp_path / "job", preset=preset, backbone="small_convnet").ok()
    flags = ("--algorithms", name, "--context_sizes", 2, "--hparams", json.dumps(settings))
    cli("evaluate", "--input_dir", tmp_path / "job", *flags).ok()
    adapted = icrm.adapt(icrm.load(tmp_path / "job"), name, **settings)
    scores = icrm.evaluate(adapted, Domains.from_folder(tmp_path / "data"), [2])
    assert searches == 2 * expected
    [line] = records(tmp_path / "job", "evaluations.jsonl")
    assert scores.attrs.get("search") == line["icrm"]["evaluation"].get("search")


def test_sites_with_one_class_do_not_count_towards_balanced_accuracy(tmp_path):
    frame = noise(100).assign(label=lambda f: (f.index % 20 == 0) & (f.index < 340))
    frame["domain"] = frame.domain.mask(frame.domain == "D", frame.index // 20)
    frame["split"] = np.where(frame.index < 300, "train", "test")
    train_on_csv(frame, tmp_path, steps=30, select_last=True).ok()  # It never finds the rare class.
    table = icrm.results(tmp_path / "job", metrics="balanced_accuracy").query("context == 0")
    found = table.groupby("metric")["mean"].agg(list)
    assert found["env_balanced_accuracy"] == [50, 50]
    assert found["avg_balanced_accuracy"] == found["pooled_balanced_accuracy"] == [50]
    scores = icrm.evaluate(
        icrm.load(tmp_path / "job"), of_frame(frame), [0], None, "balanced_accuracy"
    )
    assert scores.value.dropna().tolist() == [50, 50, 50]
    assert scores.metric.iloc[-1] == "pooled_balanced_accuracy"


def test_a_torn_last_line_is_gone_after_a_resume(tmp_path, monkeypatch):
    step = Training.step

    def interrupted(training, number):
        if number == 3:
            raise KeyboardInterrupt
        return step(training, number)

    job = {"steps": 5, "checkpoint_freq": 2, "output_dir": tmp_path}
    with monkeypatch.context() as patch:
        patch.setattr(Training, "step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            fit(of_frame(noise(20)), **job)
    (tmp_path / "results.jsonl").write_bytes((tmp_path / "results.jsonl").read_bytes()[:-200])
    fit(of_frame(noise(20)), **job)
    assert [line["step"] for line in records(tmp_path)] == [0, 2, 4]


def test_what_a_job_said_of_its_data_is_printed_with_the_table(tmp_path):
    frame = noise(30).assign(ward=lambda f: f.domain.str.lower(), order=0)
    train_on_csv(frame, tmp_path).ok()
    cli("evaluate", "--input_dir", tmp_path / "job", "--algorithms", "CoTTA").ok()
    assert "120 rows have a tied order" in text(tmp_path / "job")
    assert "Values of 'ward' that training lacks" in text(tmp_path / "job")
