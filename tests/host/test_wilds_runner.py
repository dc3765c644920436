"""WILDS's own scripts, unedited. They skip without a checkout of p-lambda/wilds."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch

from tests import encoders
from tests.data import layouts, wilds_layouts
from tests.data.layouts import put
from tests.helpers import ROOT, cli, cold_python, python, train

pytestmark = pytest.mark.slow
SMALL = ("--model_kwargs", "preset=quick", "n_layer=1", "n_embd=16")
SCATTER = """
def scatter(src, index, dim_size, reduce):
    count = index.bincount(minlength=dim_size).clamp(min=1)
    return src.new_zeros(dim_size).index_add(0, index, src) / count
"""


@pytest.fixture
def checkout():
    places = [os.environ.get("WILDS_DIR"), ROOT.parent / "wilds", Path.home() / "wilds"]
    found = [Path(p) for p in filter(None, places) if (Path(p) / "examples/run_expt.py").exists()]
    if not found:
        pytest.skip("no WILDS checkout in WILDS_DIR, ../wilds or ~/wilds")
    return found[0]


@pytest.fixture
def script(checkout, tmp_path):
    put(tmp_path / "offline/outdated.py", "def check_outdated(*_): return False, ''")

    def run(name, *flags, **env):
        env |= {"PYTHONPATH": str(tmp_path / "offline"), "PYTHONDONTWRITEBYTECODE": "1"}
        # Only a new interpreter can import a stand-in for transformers.
        start = cold_python if (tmp_path / "offline/transformers.py").exists() else python
        return start(checkout / "examples" / name, *flags, cwd=tmp_path, env=env)

    return run


@pytest.fixture
def run_expt(script, tmp_path):
    def run(dataset, algorithm, *flags, **env):
        named = ("--dataset", dataset, "--algorithm", algorithm, "--root_dir", tmp_path)
        quiet = ("--loader_kwargs", "num_workers=0", "pin_memory=False", "--n_epochs", 1)
        return script("run_expt.py", *named, *quiet, *flags, **env)

    return run


def last(path, column):
    return pd.read_csv(path)[column].iloc[-1]


@pytest.mark.release
def test_context_helps_and_a_checkpoint_is_scored_again_without(run_expt, tmp_path):
    rng = np.random.default_rng(0)
    site, y = np.arange(7200) % 60, rng.integers(2, size=7200)
    x = 2 * y + 3 * rng.normal(size=60)[site] + 0.3 * rng.normal(size=7200)
    split = np.array(["train", "val", "test"])[np.digitize(site, [45, 50])]
    pd.DataFrame({"domain": site, "label": y, "x": x, "split": split}).to_csv(
        tmp_path / "t.csv", index=False
    )
    shown = run_expt(
        "tabledomains", "ICRM", "--model_kwargs", "preset=quick", "--n_epochs", 25
    ).ok()
    assert "Context size 31: unlabeled examples" in (tmp_path / "logs/log.txt").read_text(), (
        shown.out
    )
    best = tmp_path / "logs/tabledomains_split:test_seed:0_epoch:best_pred.csv"
    labels = np.concatenate([y[site == number] for number in range(50, 60)])
    with_context = np.mean(np.loadtxt(best) == labels)
    run_expt(
        "tabledomains", "ICRM", "--model_kwargs", "preset=quick", "context_size=0", "--eval_only"
    ).ok()
    assert last(tmp_path / "logs/test_eval.csv", "context_size") == 0
    assert last(tmp_path / "logs/test_eval.csv", "acc_avg") == pytest.approx(
        np.mean(np.loadtxt(best) == labels)
    )
    assert with_context > np.mean(np.loadtxt(best) == labels) + 0.15


@pytest.mark.parametrize(
    ("algorithm", "flags"),
    [
        ("groupDRO", ()),
        ("deepCORAL", ("--model", "resnet18", "--model_kwargs", "pretrained=False")),
        ("ICRM_Mix", SMALL),
    ],
)
def test_either_sides_algorithms_train_on_our_data(run_expt, tmp_path, algorithm, flags):
    layouts.domains(tmp_path / "own", "abc", each=5)
    data = ("--dataset_kwargs", "images=own", "test_envs=0", "preset=quick", "image_size=16")
    groups = ("--n_groups_per_batch", 2) * (algorithm != "groupDRO")
    run_expt("imagedomains", algorithm, "--batch_size", 8, *data, *groups, *flags).ok()
    logs = tmp_path / "logs"
    assert len(np.loadtxt(logs / "imagedomains_split:test_seed:0_epoch:best_pred.csv")) == 10
    assert torch.load(logs / "imagedomains_seed:0_epoch:last_model.pth")["epoch"] == 0


def test_a_preset_whose_new_environments_would_be_ignored_is_refused(run_expt):
    run_expt("rotateddigits", "ICRM", "--model_kwargs", "preset=tuned").refused("preset=quick")


def test_a_query_has_context_from_its_group_and_no_labels(run_expt, tmp_path):
    folder = wilds_layouts.camelyon17(tmp_path) / "camelyon17_v1.0"
    flags = (*SMALL, "--batch_size", 8, "--model", "resnet18", "--target_resolution", 16, 16)
    flags += ("--groupby_fields", "hospital", "y")
    shown = run_expt("camelyon17", "ICRM", *flags).ok()
    assert (
        "Context size 3: unlabeled examples of this split with the query's hospital." in shown.out
    )

    def predictions():
        more = ("--eval_only", "--evaluate_all_splits", "false", "--eval_splits", "test", "id_val")
        run_expt("camelyon17", "ICRM", *flags, *more).ok()
        name = "logs/camelyon17_split:{}_seed:0_epoch:best_pred.csv"
        return [(tmp_path / name.format(split)).read_text() for split in ("test", "id_val")]

    before, table = predictions(), pd.read_csv(folder / "metadata.csv", dtype={"patient": str})
    table.loc[table.center == 2, "tumor"] = [0] * 6 + [1] * 6
    table.to_csv(folder / "metadata.csv", index=False)
    assert predictions() == before
    assert [len(text.split()) for text in before] == [12, 3]


def test_wilds_own_command_gives_what_it_gave(run_expt, tmp_path):
    """Without the plugin it needs an old transformers and torch_scatter, which these stand for."""
    wilds_layouts.camelyon17(tmp_path)
    flags = ("--model", "resnet18", "--target_resolution", 16, 16, "--batch_size", 11)
    on = run_expt("camelyon17", "groupDRO", *flags).ok().out
    put(tmp_path / "offline/torch_scatter.py", SCATTER)
    put(
        tmp_path / "offline/transformers.py",
        "AdamW = BertTokenizerFast = DistilBertTokenizerFast = None",
    )
    assert run_expt("camelyon17", "groupDRO", *flags, DOMAINBED_ICRM="0").ok().out == on


@pytest.mark.parametrize(
    ("algorithm", "flags", "words"),
    [
        ("ICRM_Supervised", (), "labels"),
        ("ICRM", ("--model_kwargs", "lr=0.1"), "--lr"),
        ("ICRM", ("--batch_size", 8, "--groupby_fields", "y"), "give the label away"),
    ],
)
def test_what_would_be_unfair_or_ignored_is_refused(run_expt, tmp_path, algorithm, flags, words):
    wilds_layouts.camelyon17(tmp_path)
    run_expt("camelyon17", algorithm, *flags).refused(words)


@pytest.mark.parametrize("name", ["Camelyon17", "Amazon"])
def test_evaluate_py_scores_our_export(script, tmp_path, name):
    own = name.lower()
    getattr(wilds_layouts, own)(tmp_path)
    more = {"backbone": encoders.bert(tmp_path / "bert")} if name == "Amazon" else {}
    train(tmp_path / "job", "ICRM", name, "--data_dir", tmp_path, **more).ok()
    cli("evaluate", "--input_dir", tmp_path / "job", "--export_predictions", tmp_path / "out").ok()
    folder = tmp_path / "out/context_4" / own
    for path in list(folder.iterdir()):
        for seed in range(1, 10):
            shutil.copy(path, folder / path.name.replace("seed:0", f"seed:{seed}"))
    script("evaluate.py", folder, tmp_path, "--dataset", own, "--root_dir", tmp_path).ok()
    theirs = json.loads((tmp_path / f"{own}_results.json").read_text())
    ours = json.loads((tmp_path / "job/evaluations.jsonl").read_text())["icrm"]["official"]
    assert theirs["test"]["acc_avg"] == pytest.approx(ours["acc_avg"][1])
    assert "id_val" in theirs


def test_another_projects_modules_are_left_alone(tmp_path):
    put(tmp_path / "configs/supported.py", "algorithms = ['mine']")
    put(tmp_path / "outdated.py", "def check_outdated(*_): return False, ''")
    put(tmp_path / "run_expt.py", "import wilds, configs.supported as s; print(s.algorithms)")
    assert python("run_expt.py", cwd=tmp_path).ok().out == "['mine']\n"


def test_a_fork_without_some_flags_runs_and_doctor_knows_it(
    checkout, run_expt, tmp_path, monkeypatch
):
    fork = shutil.copytree(checkout / "examples", tmp_path / "fork/examples")
    for file in fork.rglob("*.py"):
        text = file.read_text()
        for flag, value in (("unlabeled_split", "None"), ("load_featurizer_only", "False")):
            text = re.sub(rf"(?m)^ *parser\.add_argument\('--{flag}'.*\)\n", "", text)
            text = re.sub(rf"config\.{flag}\b", f"(lambda: {value})()", text)
        file.write_text(text)
    flags = ("--dataset", "gaussianshift", "--root_dir", "d", "--algorithm", "ICRM", *SMALL)
    env = {"PYTHONPATH": str(tmp_path / "offline")}
    python(fork / "run_expt.py", *flags, "--n_epochs", 1, "--frac", 0.1, cwd=tmp_path, env=env).ok()
    assert 0 <= last(tmp_path / "logs/test_eval.csv", "acc_avg") <= 1
    monkeypatch.chdir(fork.parent)
    assert "run_expt.py: recognised" in cli("doctor").out
    (fork / "configs/utils.py").write_text("")
    assert "left alone, because of configs/utils.py" in cli("doctor").out


def test_a_checkpoint_with_a_score_of_numpys_loads_again(run_expt, tmp_path):
    flags = ("--model_kwargs", "preset=quick", "--frac", 0.1)
    run_expt("gaussianshift", "ERM", *flags).ok()
    [path] = (tmp_path / "logs").glob("*best_model.pth")
    torch.save(torch.load(path) | {"best_val_metric": np.percentile([0.5, 1], 10)}, path)
    run_expt("gaussianshift", "ERM", *flags, "--eval_only").ok()


@pytest.mark.parametrize("algorithm", ["ICRM", "ERM"])
def test_a_table_of_amounts_is_regressed_in_its_own_units(run_expt, tmp_path, algorithm):
    x = np.random.default_rng(0).normal(size=1600)
    centre = 500 if algorithm == "ICRM" else 0  # WILDS's own algorithms do not scale targets.
    table = {"domain": np.arange(1600) % 4, "target": centre + 2 * x, "x": x}
    pd.DataFrame(table).to_csv(tmp_path / "t.csv", index=False)
    flags = ("--model_kwargs", "preset=quick", "--n_epochs", 8)
    flags += ("--n_groups_per_batch", 2) if algorithm == "ICRM" else ()
    data = ("--dataset_kwargs", "test_envs=0")
    run_expt("tabledomains", algorithm, *flags, *data).refused("task=regression")
    run_expt("tabledomains", algorithm, *flags, *data, "task=regression").ok()
    assert last(tmp_path / "logs/test_eval.csv", "mse_avg") < 0.4


@pytest.mark.release
def test_icrm_regresses_on_wilds_own_poverty(run_expt, tmp_path):
    wilds_layouts.povertymap(tmp_path)
    groups = ("--n_groups_per_batch", 2, "--batch_size", 8, "--eval_splits", "test")
    run_expt("poverty", "ICRM", *SMALL, *groups, "--evaluate_all_splits", "false").ok()
    assert np.isfinite(last(tmp_path / "logs/test_eval.csv", "r_all"))


@pytest.mark.release
def test_a_timm_model_gets_its_own_normalisation_on_wilds_data(checkout, tmp_path):
    name, weights = "vit_tiny_patch16_224", tmp_path / "weights.pt"
    torch.save(timm.create_model(name).state_dict(), weights)
    wilds_layouts.camelyon17(tmp_path)
    examples = shutil.copytree(checkout / "examples", tmp_path / "examples")
    with (examples / "train.py").open("a") as file:
        file.write("\ndef train(datasets, **_):\n")
        file.write("    exit(print(datasets['test']['dataset'].transform))\n")
    flags = ("--dataset", "camelyon17", "--algorithm", "ERM", "--root_dir", tmp_path)
    flags += ("--model", f"icrm:{name}", "--model_kwargs", f"weights={weights}")
    put(tmp_path / "examples/outdated.py", "def check_outdated(*_): return False, ''")
    shown = python(examples / "run_expt.py", *flags, cwd=tmp_path).ok()
    assert "Normalize(mean=[0.5, 0.5, 0.5], std=[0.5, 0.5, 0.5])" in shown.out
