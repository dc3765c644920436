"""What earlier releases stored still opens. Add a folder for each new format; change none."""

import json
import shutil

import pandas as pd
import pytest
import torch

import domainbed_icrm as icrm
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.jobs.folder import JobFolder
from domainbed_icrm.train.job_data import reload_data
from tests.helpers import ROOT, cli, records

STORED = ROOT / "tests" / "stored"
VERSIONS = sorted(STORED.glob("v*"))


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request, tmp_path):
    """`finished` and `stopped` are one job, which the second left at its first checkpoint."""
    return shutil.copytree(request.param, tmp_path / "copy")


def test_a_stored_model_scores_what_it_logged(stored):
    model = icrm.load(stored / "finished")
    split = reload_data(model.args, model.hparams).splits[-1]["in"]
    accuracy = Evaluator(model.method).score(split, model.hparams["context_sizes"]).accuracy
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
