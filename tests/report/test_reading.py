"""Damaged, mixed and unfinished folders."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import domainbed_icrm as icrm
from domainbed_icrm import UserError
from domainbed_icrm.core import records
from domainbed_icrm.core.records import Details
from domainbed_icrm.jobs.folder import State, add_to_plan
from domainbed_icrm.report.formats import as_csv, as_text
from domainbed_icrm.report.results import load_results
from domainbed_icrm.report.tables import sections
from tests.builders import of_patients, patients
from tests.helpers import cold_python
from tests.report.sweeps import (
    arguments,
    collect,
    host_record,
    means,
    record,
    text,
    tidy,
    write_job,
)

HEADLINE = {"metric": "avg", "context": 10}
HIGH = ((0.7, 0.8), (0.7, 0.8))


def test_a_truncated_line_is_skipped_and_its_file_named(tmp_path):
    job = write_job(tmp_path, record(n_steps=2), record(step=1, val=1, test=HIGH), done=False)
    job.results.write_bytes(job.results.read_bytes()[:-9])
    assert f"{job.results}: skipped line 2" in collect(tmp_path).ok().err
    assert "30.0 +/- 0.0*" in text(tmp_path)
    assert "1 of 1 jobs unfinished" in text(tmp_path)


def test_a_job_that_scores_only_its_end_lacks_nothing_and_tests_no_shortcut(tmp_path):
    data = icrm.Domains.from_name("GaussianShift")
    icrm.fit("ERM", data, preset="quick", steps=3, select_last=True, output_dir=tmp_path)
    assert icrm.load(tmp_path).history.step.tolist() == [2]
    assert load_results(tmp_path).warnings == []
    assert "shortcut" not in text(tmp_path)


def test_a_job_with_a_pilot_lacks_only_the_records_that_it_wrote(tmp_path):
    icrm.fit("ERM", of_patients(patients(), test="h0"), output_dir=tmp_path / "default")
    assert load_results(tmp_path / "default").warnings == []
    pilot = {"planned": 9, "steps": 7, "temperature": 1.0, "losses": []}
    lines = [
        record(step=step, pilot=pilot) | {"hparams": {"checkpoint_freq": 2}} for step in (4, 6)
    ]
    (warning,) = load_results(write_job(tmp_path, *lines).path).warnings
    assert "lacks the records of 1 checkpoint(s)" in warning


def test_duplicates_count_once(tmp_path):
    write_job(tmp_path, record(), record())
    copy = write_job(tmp_path, record())
    (row,) = tidy(tmp_path, **HEADLINE)
    assert (float(row["mean"]), row["n_trials"]) == (30, "1")
    warnings = collect(tmp_path).err
    assert "repeats 1 record" in warnings
    assert f"{copy.path} repeats the trial and draw" in warnings


def test_one_file_may_hold_several_runs(tmp_path):
    lines = [
        host_record(arguments(name, test_envs=[0]), [accuracy, 1], [1, 1])
        for name, accuracy in [("ERM", 0.1), ("IRM", 0.2)]
    ]
    job = write_job(tmp_path, *lines)
    assert means(job.path, metric="env", selection="oracle") == {"ERM": 10, "IRM": 20}


def test_strangers_are_ignored(tmp_path):
    write_job(tmp_path, record())
    before = tidy(tmp_path)
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    (tmp_path / "folder" / "results.jsonl").mkdir(parents=True)
    write_job(tmp_path).results.write_bytes(b'\xff\xfe\n[1]\n{"accuracy": 1}\n3\n"icrm"\n')
    write_job(tmp_path, done=False).status_file.write_text('{"format": 1, "state": "queued"}')
    assert tidy(tmp_path) == before


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.text(max_size=2),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)
PLACES = [(part, key) for part in ("args", "icrm") for key in record()[part]]
PLACES += [("icrm", key) for key in Details.__annotations__ if key != "evaluation"]
PLACES += [(None, key) for key in record()]


@given(st.lists(st.tuples(st.sampled_from(PLACES), JSON), min_size=5, max_size=5))
def test_no_damaged_value_stops_the_other_jobs(tmp_path_factory, damages):
    folder = tmp_path_factory.mktemp("sweep")
    write_job(folder, record(arguments("ERM", "Sound")))
    for trial, ((part, key), value) in enumerate(damages):
        line = record(arguments(trial=trial))
        (line[part] if part else line)[key] = value
        write_job(folder, line)
    try:
        results = load_results(folder)
    except UserError:
        assert any(key == "format" for (_, key), _ in damages)
        return
    assert "Sound,ERM,validation,,avg,10,30.0" in as_csv(results)
    assert "nan" not in as_text(sections(results), 0).lower().split()


@pytest.mark.parametrize(("state", "mark"), [(State.FAILED, "X*"), (State.DIVERGED, "X!")])
@pytest.mark.parametrize("alone", [True, False])
def test_a_job_without_records_is_shown_with_its_cause(tmp_path, state, mark, alone):
    if not alone:
        write_job(tmp_path, record(arguments("ERM")))
    job = write_job(tmp_path, done=False)
    job.write_status(arguments(), state, "the cause")
    shown = text(tmp_path)
    assert f"ICRM {mark}" in shown
    assert f"X: its jobs {state} and have no record" in shown
    assert f"1 of 1 jobs {state}: {job.path} (the cause)" in shown
    assert "the cause" in collect(tmp_path, "--format", "csv").err


def test_a_running_draw_marks_its_row(tmp_path):
    write_job(tmp_path, record())
    job = write_job(tmp_path, done=False)
    job.write_status(arguments(draw=1))
    with job.claim():
        shown = text(tmp_path)
    assert "30.0 +/- 0.0*" in shown
    assert "1 of 2 jobs running" in shown


def test_jobs_that_have_not_started_are_missed(tmp_path):
    seeds = [(0, 0), (0, 1), (1, 0)]
    jobs = [write_job(tmp_path, record(arguments(trial=t, draw=d))) for t, d in seeds]
    add_to_plan(tmp_path, [*(job.path.name for job in jobs), "waiting"])
    assert "1 of the sweep's 4 jobs have not started" in collect(tmp_path).err
    assert "chosen among 1 to 2 hyperparameter draws" in text(tmp_path)


def test_the_hosts_non_finite_loss_is_divergence(tmp_path):
    line = host_record(arguments("ERM", test_envs=[0]), [0.1, 1], [1, 1])
    write_job(tmp_path, line | {"loss": float("nan")})
    assert "10.0 +/- 0.0!" in text(tmp_path)


def test_bad_input_is_refused(tmp_path):
    collect(tmp_path / "absent").refused("absent", "--input_dir")
    collect(tmp_path).refused("No results")
    job = write_job(tmp_path, record())
    collect(tmp_path, "--auto").refused("--auto_lr", "DOMAINBED_ICRM=0")
    collect(tmp_path, "--latex", "--format", "csv").refused("disagree")
    job.results.write_text(json.dumps({"icrm": {"format": records.FORMAT + 1}}))
    collect(tmp_path).refused(str(job.results), "newer", "Upgrade")


def test_collect_imports_nothing_heavy(tmp_path):
    write_job(tmp_path, record())
    code = (
        "import sys; from domainbed_icrm.cli.main import main;"
        "assert main(['collect', '--input_dir', '.']) == 0;"
        "assert not {'torch', 'transformers', 'domainbed', 'matplotlib'} & set(sys.modules)"
    )
    cold_python("-c", code, cwd=tmp_path).ok()
