"""Records that a fork's own train script wrote."""

import csv
import json

import pytest

from tests.helpers import cli


def write_job(folder, steps, parts=("out",), **args):
    args = {"dataset": "PACS", "algorithm": "ERM", "trial_seed": 0, "hparams_seed": 0} | args
    lines = [
        {"step": step, "args": {"test_envs": [2]} | args, "hparams": {}}
        | {f"env{i}_{part}_acc": a for i, a in enumerate(accuracies) for part in parts}
        for step, accuracies in enumerate(steps)
    ]
    folder.mkdir()
    (folder / "results.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "done").write_text("done")


def collected(folder):
    shown = cli("collect", "--input_dir", folder, "--format", "csv").ok()
    return list(csv.reader(shown.out.splitlines()))[1:], shown.err


@pytest.mark.slow
@pytest.mark.parametrize("parts", [("out",), ("in", "out")])
def test_val_envs_choose_the_checkpoint_and_the_draw(tmp_path, parts):
    write_job(tmp_path / "a", [(0.9, 0.5, 0.3), (0.6, 0.7, 0.75)], parts, val_envs=[1])
    write_job(tmp_path / "b", [(1.0, 0.6, 0.99)], parts, val_envs=[1], hparams_seed=1)
    rows, err = collected(tmp_path)
    assert {(row[2], row[6]) for row in rows} == {("validation", "75.0")}
    assert "iid" not in {row[4] for row in rows}
    assert "warning" not in err
    cli("report", "--input_dir", tmp_path).ok()


def test_other_validation_environments_make_another_table(tmp_path):
    write_job(tmp_path / "a", [(0.9, 0.5, 0.25)], val_envs=[1])
    write_job(tmp_path / "b", [(0.9, 0.5, 0.75)], val_envs=[0], trial_seed=1)
    write_job(tmp_path / "c", [(0.9, 0.5, 0.5)], ("in", "out"), val_envs=[], trial_seed=2)
    rows, _ = collected(tmp_path)
    assert len({(row[0], row[6]) for row in rows if row[4] == "env"}) == 3
    assert {row[8] for row in rows} == {"1"}


def test_unknown_arguments_are_named_and_never_hide_a_job(tmp_path):
    for number, (mix, trial) in enumerate([(0, 0), (0, 1), (1, 0), (1, 1)]):
        steps = [(0.5, 0.5, 0.25 + mix / 2)]
        write_job(
            tmp_path / str(number), steps, ("in", "out"), mix=mix, trial_seed=trial, gpu=trial
        )
    rows, err = collected(tmp_path)
    found = {(row[1], row[6], row[8]) for row in rows if row[4] == "env"}
    assert found == {("ERM [--mix=0]", "25.0", "2"), ("ERM [--mix=1]", "75.0", "2")}
    assert "does not understand: --gpu, --mix" in err
    assert "differ in --gpu are pooled" in err
