"""What earlier releases stored still opens. Add a folder for each new format; change none."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import domainbed_icrm as icrm
from domainbed_icrm.errors import UserError
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.jobs.folder import JobFolder
from domainbed_icrm.jobs.launchers.on_slurm import submitted
from domainbed_icrm.jobs.rescoring import reload_data
from domainbed_icrm.settings import StoredRules
from domainbed_icrm.storage import checkpoints
from domainbed_icrm.train.experiment import Experiment
from tests.encoders import reviews
from tests.helpers import ROOT, cli, records, tiny, train
from tests.jobs.test_job_identity import stopped_at

STORED = ROOT / "tests" / "stored"
VERSIONS = sorted(STORED.glob("v*"))


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request, tmp_path):
    """`finished` and `stopped` are one job, which the second left at its first checkpoint."""
    return shutil.copytree(request.param, tmp_path / "copy")


def test_a_stored_model_scores_what_it_logged(stored):
    model = icrm.load(stored / "finished")
    split = reload_data(model.args, model.hparams).splits[-1]["in"]
    accuracy = Evaluator(model.method).score(split, model.hparams["context_sizes"]).values
    assert accuracy == pytest.approx(model.record["icrm"]["context_acc"]["46"], abs=0.002)


def test_stored_records_and_evaluations_are_collected(stored):
    table = cli("collect", "--input_dir", stored / "finished", "--format", "csv").ok().out
    assert all(f"GaussianShift,ICRM,validation,,avg,{size}," in table for size in (0, 2, 4))


def test_a_stored_resume_point_continues(stored):
    args = JobFolder(stored / "stopped").stored_args()
    flags = [f"--{name}={args[name]}" for name in ("algorithm", "dataset", "steps", "hparams")]
    assert "Resuming" in cli("train", *flags, "--output_dir", stored / "stopped").ok().out
    resumed, finished = (records(stored / name) for name in ("stopped", "finished"))
    assert [r["loss"] for r in resumed] == pytest.approx([r["loss"] for r in finished], rel=1e-3)


@pytest.mark.parametrize("path", sorted(STORED.glob("model-v*.safetensors")), ids=lambda p: p.name)
def test_a_saved_model_file_scores_what_it_logged(path):
    model = icrm.load(path)
    scores = icrm.evaluate(model, icrm.Domains.from_name("GaussianShift"), metrics="accuracy")
    logged = [a for by_size in model.record["icrm"]["context_acc"].values() for a in by_size]
    assert sorted(scores.value / 100) == pytest.approx(sorted(logged), abs=0.002)
    assert len(model.history) == 2


def test_a_stored_model_of_a_table_reads_raw_rows_as_it_did():
    folder = ROOT / "tests" / "stored" / "readers_v1"
    stored = json.loads((folder / "table.json").read_text())
    rows = pd.DataFrame(stored["rows"])
    logits = icrm.load(folder / "table.safetensors").predict(rows, context=rows)
    torch.testing.assert_close(logits, torch.tensor(stored["logits"]))


@pytest.fixture
def own_data(tmp_path, monkeypatch):
    """Jobs of version 0.2 on data with row numbers, an order, codes, copies and odd names."""
    monkeypatch.chdir(shutil.copytree(STORED / "own_data_v1", tmp_path / "copy"))


def stored_domains(job):
    if job == "named":
        return icrm.Domains.from_name("ArrayDomains", "arrays.npz", test="2")
    file = np.load("arrays.npz")
    return icrm.Domains.from_arrays(file["x"], file["y"], file["domain"], test="11")


def run_again(job, folder):
    args = JobFolder(Path(job, folder)).stored_args()
    if job in ("table", "npz"):
        names = (
            "algorithm",
            "dataset",
            "data_dir",
            "steps",
            "checkpoint_freq",
            "trial_seed",
            "hparams",
        )
        flags = [f"--{name}={args[name]}" for name in names]
        cli("train", *flags, "--test_envs", 1, "--output_dir", Path(job, folder)).ok()
    else:
        seeds = {"trial_seed": args["trial_seed"], "output_dir": Path(job, folder)}
        icrm.fit("ERM", stored_domains(job), **seeds, **json.loads(args["hparams"]))


def figures(record):
    found = {key: value for key, value in record.items() if key.endswith(("_acc", "loss"))}
    [by_size] = record["icrm"]["context_acc"].values()
    return found | dict(enumerate(by_size))


@pytest.mark.parametrize("job", ["table", "npz", "arrays", "named"])
def test_a_job_of_format_1_on_a_users_data_ends_and_stays_as_it_did(own_data, job):
    finished = records(Path(job, "finished"))
    for folder in ("stopped", "finished"):
        run_again(job, folder)
        for found, expected in zip(records(Path(job, folder)), finished, strict=True):
            assert figures(found) == pytest.approx(figures(expected), rel=1e-4)
    model = icrm.load(Path(job, "finished"))
    [logged] = model.record["icrm"]["context_acc"].values()
    if job in ("table", "npz"):
        cli("evaluate", "--input_dir", Path(job, "finished")).ok()
        [again] = records(Path(job, "finished"), "evaluations.jsonl")
        assert list(again["icrm"]["context_acc"].values()) == [logged]
    else:
        scores = icrm.evaluate(model, stored_domains(job), metrics="accuracy")
        assert list(scores.value[scores.metric == "accuracy"] / 100) == pytest.approx(logged)


def test_models_of_format_1_read_their_inputs_as_they_did(own_data):
    logits, x = json.loads(Path("logits.json").read_text()), np.load("arrays.npz")["x"]
    rows = pd.read_csv("table.csv", dtype={"code": str}, keep_default_na=False)
    icrm.load("table/finished").save("again.safetensors")
    for path in ("table/finished", "again.safetensors"):
        found = icrm.load(path).predict(rows[:8], context=rows[8:12])
        torch.testing.assert_close(found, torch.tensor(logits["table"]))
    found = icrm.load("arrays.safetensors").predict(x[:8])
    torch.testing.assert_close(found, torch.tensor(logits["arrays"]))


def test_a_model_of_format_1_knows_its_data_under_other_roles(own_data):
    file = np.load("arrays.npz")
    data = icrm.Domains.from_arrays(file["x"], file["y"], file["domain"], test="2")
    with pytest.raises(icrm.UserError, match="trained or chosen on 2"):
        icrm.evaluate(icrm.load("arrays.safetensors"), data)


@pytest.mark.parametrize(
    ("encoder", "library"), [("bert", ""), ("vit", ""), ("vit", "-transformers4")]
)
@pytest.mark.parametrize("use", ["frozen", "tuned"])
def test_a_model_of_format_1_on_an_encoder_gives_its_logits(encoder, library, use, monkeypatch):
    monkeypatch.chdir(STORED / "encoders_v1")
    pixels = np.arange(4 * 3 * 16 * 16).reshape(4, 3, 16, 16) * 7919 % 251 / 250
    x = reviews(48)[0][:4] if encoder == "bert" else pixels
    name = f"{encoder}-{use}{library}.safetensors"
    expected = torch.tensor(json.loads(Path(f"logits{library}.json").read_text())[name])
    if name == "vit-tuned.safetensors" and version("transformers").startswith("4."):
        # It was saved under transformers 5, which renamed ViT's layers.
        with pytest.raises(UserError, match="saved under a later transformers"):
            icrm.load(name)
    else:
        torch.testing.assert_close(icrm.load(name).predict(x), expected)


def test_a_stored_end_point_continues_as_the_longer_job_did(tmp_path):
    stored, flags = (
        shutil.copytree(STORED / "ended_v1", tmp_path / "copy"),
        ["--checkpoint_freq", 2],
    )
    flags += ["--continue_from", stored / "short"]
    train(tmp_path / "new", "ERM", "GaussianShift", *flags, steps=5, lr_schedule="constant").ok()
    found, expected = ([r["loss"] for r in records(f)] for f in (tmp_path / "new", stored / "long"))
    assert found == pytest.approx(expected, rel=1e-4)


def test_slurms_stored_ids_are_read():
    assert submitted(STORED / "ended_v1" / "slurm_logs") == {"short": "17_0", "long": "17_1"}


@pytest.mark.parametrize("name", ["job_format", "eval_form", *StoredRules.specs()])
def test_no_new_job_can_ask_for_old_rules(name, tmp_path):
    train(tmp_path / "job", **{name: 1}).refused(f"Unknown hyperparameter '{name}'")


def as_release_3_stopped_it(folder, job, chosen, **details):
    """Its resume point had no seed, and its hyperparameters had two that are gone."""
    stopped_at(2, job)
    point, args = checkpoints.load(folder / "resume.pt"), JobFolder(folder).stored_args()
    del point["seed"]
    point["setting"] |= {"job_format": 2, "eval_form": "protocol"} | chosen
    point["progress"]["record"]["icrm"] |= details
    checkpoints.save(folder / "resume.pt", point)
    JobFolder(folder).write_status(args | {"hparams": tiny(**chosen)})


@pytest.mark.parametrize(("seed", "chosen"), [(42, {}), (3, {"job_format": 1})])
def test_a_job_that_took_its_seed_as_given_resumes_with_it(seed, chosen, tmp_path, monkeypatch):
    def job(name, **more):
        return train(tmp_path / name, "ERM", "GaussianShift", "--seed", seed, steps=5, **more)

    with monkeypatch.context() as patch:
        patch.setattr(Experiment, "training_seed", seed)
        job("calm").ok()
        as_release_3_stopped_it(tmp_path / "stopped", lambda: job("stopped"), chosen)
    assert "Resuming" in job("stopped", **chosen).ok().out
    job("new").ok()
    calm, stopped, new = (records(tmp_path / n)[-1]["loss"] for n in ("calm", "stopped", "new"))
    assert stopped == calm != new


def test_a_job_whose_test_examples_see_each_other_opens_but_says_why_it_cannot_go_on(tmp_path):
    chosen = {"eval_form": "batch"}
    as_release_3_stopped_it(tmp_path, lambda: train(tmp_path, "LAME"), chosen, form="batch")
    train(tmp_path, "LAME", **chosen).refused("see each other", "icrm.load")
    assert icrm.load(tmp_path).predict(np.zeros((3, 2))).shape == (3, 2)


@pytest.fixture(params=sorted(STORED.glob("table_v*")), ids=lambda path: path.name)
def of_a_table(request, tmp_path, monkeypatch):
    """A table with a year, dates, a code and an identifier, which each version reads in its way."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))


def test_a_stopped_job_on_a_table_goes_on_with_the_columns_that_it_began_with(of_a_table):
    finished, args = records(Path("finished")), JobFolder(Path("finished")).stored_args()
    names = ("algorithm", "dataset", "data_dir", "steps", "checkpoint_freq", "hparams")
    for folder in ("stopped", "finished"):
        cli("train", *(f"--{name}={args[name]}" for name in names), "--output_dir", folder).ok()
        for found, expected in zip(records(Path(folder)), finished, strict=True):
            assert figures(found) == pytest.approx(figures(expected), rel=1e-4)
    cli("evaluate", "--input_dir", "finished").ok()
    [again] = records(Path("finished"), "evaluations.jsonl")
    assert again["icrm"]["context_acc"] == icrm.load("finished").record["icrm"]["context_acc"]


def test_saved_models_of_a_table_predict_what_they_did_and_guess_no_code(of_a_table):
    expected, frame = json.loads(Path("logits.json").read_text()), pd.read_csv("table.csv")
    names = ("model", "adapted", "linear")
    model, adapted, linear = (icrm.load(f"{name}.safetensors") for name in names)
    new = frame[frame.site == "D"]
    found = {
        "model": model.predict(new[:8], new[8:]),
        "by_domain": model.predict(frame, domain="site")[::30],
        "adapted": adapted.predict(new[:8]),
        "linear": linear.predict(new[:8]),
    }
    for name, logits in found.items():
        torch.testing.assert_close(logits, torch.tensor(expected[name]), atol=1e-4, rtol=1e-4)
    assert model.feature_names == expected["features"]
    low, coded, high = (linear.predict(new[:1].assign(price=price)) for price in (998, 999, 1000))
    torch.testing.assert_close(coded, (low + high) / 2)
    data = icrm.Domains.from_frame(frame, "label", "site", test="D")
    assert set(icrm.evaluate(model, data).environment) == {"D"}
