"""Against a real DomainBed checkout."""

import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

import domainbed_icrm as icrm
from domainbed_icrm.host.domainbed.classes import host_module
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.networks.backbone import build_backbone
from domainbed_icrm.storage import checkpoints
from tests.builders import data_of, same
from tests.helpers import cli, forget_host, python, records, sampled, tiny, train

COMMITS = ["b93c22a", "93ebb6b", "fef79d5"]
# Importing the host imports wilds, which would otherwise ask the network for its newest version.
OFFLINE = "import sys; sys.modules['outdated'] = None\n"


@pytest.fixture(params=sampled(COMMITS, 3))
def any_host(request, checkout, tmp_path, monkeypatch):
    """A copy of the checkout at one of the supported commits."""
    copy = tmp_path / "host"
    clone = ["git", "clone", "-q", "--shared", "--no-checkout", checkout, copy]
    steps = (clone, ["git", "-C", copy, "checkout", "-q", request.param])
    if any(subprocess.run(step, capture_output=True).returncode for step in steps):
        pytest.skip(f"the checkout's history lacks {request.param}")
    monkeypatch.syspath_prepend(copy)
    yield request.param
    forget_host()


@pytest.mark.slow
def test_routed_runs_keep_the_hosts_jobs_splits_and_draws(any_host, tmp_path):
    host_module("datasets")
    sweep, misc = host_module("scripts.sweep"), host_module("lib.misc")
    planned = sweep.make_args_list(
        2, ["Debug28"], ["ICRM"], 0, 2, 2, "d", "domain_generalization", 0.2, False, tiny()
    )
    flags = ["--datasets", "Debug28", "--algorithms", "ICRM", "--n_trials", 2, "--n_hparams", 2]
    flags += ["--steps", 2, "--data_dir", "d", "--output_dir", "out", "--hparams", tiny()]
    shown = cli("sweep", "launch", *flags, "--dry_run").ok().out
    assert re.findall(r"waiting: (\S+)", shown) == [sweep.Job(a, "out").output_dir for a in planned]

    args = JobArgs(dataset="Debug28", trial_seed=3, seed=5, test_envs=[1], hparams_seed=2)
    hparams, data = args.resolve_hparams(), data_of(args.experiment())
    drawn = host_module("hparams_registry").random_hparams("ERM", "Debug28", misc.seed_hash(2, 3))
    assert drawn.items() <= hparams.items()
    torch.manual_seed(5)
    for i, env in enumerate(host_module("datasets").Debug28(None, [1], hparams)):
        out, kept = misc.split_dataset(env, int(len(env) * 0.2), misc.seed_hash(3, i))
        if i == 1:
            _, kept = misc.split_dataset(kept, 0, misc.seed_hash(3, i))
        for theirs, ours in ((out, data.splits[i]["out"]), (kept, data.splits[i]["in"])):
            assert torch.equal(torch.stack([x for x, _ in theirs]), ours.env.load(ours.indices))

    for name in ("ICRM", "ERM", "IRM_MAP"):  # 16 examples: the host itself would hang.
        train(tmp_path / name, name, "Debug28", "--test_env", 1, steps=2, batch_size=20).ok()
        record = records(tmp_path / name)[-1]
        assert record["icrm"]["host"] == any_host
        assert all(f"env{i}_{part}_acc" in record for i in range(3) for part in ("in", "out"))


@pytest.mark.slow
def test_host_only_commands_give_what_they_give_without_the_plugin(checkout, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(OFFLINE)
    results = []
    for switch in ("1", "0"):
        cwd = tmp_path / switch
        cwd.mkdir()
        env = {"DOMAINBED_ICRM": switch, "PYTHONPATH": f"{checkout}:{tmp_path}"}

        def script(name, *flags, cwd=cwd, env=env):
            return python("-m", f"domainbed.scripts.{name}", *flags, cwd=cwd, env=env).ok().out

        job = ("--dataset", "Debug28", "--steps", 2, "--hparams", '{"batch_size": 4}')
        script("train", *job, "--output_dir", "out/job", "--hparams_seed", 1)
        plan = ("--data_dir", "d", "--output_dir", "o", "--command_launcher", "dummy")
        small = ("--n_hparams", 1, "--n_trials", 1, "--single_test_envs", "--skip_confirmation")
        jobs = script("sweep", "delete_incomplete", *plan, *small)
        saved = checkpoints.load(cwd / "out/job/model.pkl")
        assert "icrm" not in saved
        results.append((saved, jobs, script("collect_results", "--input_dir", "out")))
    assert same(*results)
    assert "Not launched" in results[0][1]


@pytest.mark.slow
def test_the_main_job_through_the_hosts_commands(checkout, tmp_path):
    env = {"PYTHONPATH": str(checkout)}
    flags = ["--algorithms", "ICRM", "ERM", "--datasets", "RotatedDigits", "--data_dir", "data"]
    flags += ["--output_dir", "out", "--command_launcher", "local", "--n_hparams", 1]
    flags += ["--n_trials", 1, "--steps", 1, "--hparams", tiny()]
    python("-m", "domainbed.scripts.sweep", "launch", *flags, cwd=tmp_path, env=env, stdin="y").ok()
    collect = ("-m", "domainbed.scripts.collect_results", "--input_dir", "out")
    assert all(name in python(*collect, cwd=tmp_path, env=env).ok().out for name in ("ICRM", "ERM"))


@pytest.mark.slow
def test_a_job_that_the_host_finished_is_reused_and_can_be_evaluated(host, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(OFFLINE)
    flags = ["--datasets", "Debug28", "--algorithms", "ERM", "--n_trials", 1, "--n_hparams", 1]
    flags += ["--steps", 1, "--data_dir", "d", "--output_dir", tmp_path / "out"]
    flags += ["--single_test_envs", "--hparams", '{"batch_size": 4}', "--skip_confirmation"]
    folder = re.findall(r"waiting: (\S+)", cli("sweep", "launch", *flags, "--dry_run").out)[0]
    job = ("--dataset", "Debug28", "--steps", 1, "--hparams", '{"batch_size": 4}')
    env = {"PYTHONPATH": f"{host}:{tmp_path}"}
    python(
        "-m", "domainbed.scripts.train", *job, "--output_dir", folder, cwd=tmp_path, env=env
    ).ok()
    assert "Would launch 2 jobs" in cli("sweep", "launch", *flags, "--dry_run").out
    cli("evaluate", "--input_dir", folder, "--context_sizes", 0).ok()
    ours, theirs = records(folder, "evaluations.jsonl")[0], records(folder)[0]
    assert all(ours[key] == pytest.approx(theirs[key]) for key in theirs if key.endswith("_acc"))


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(["TRM", "RDM", "GroupDRO", "ARM", "MTL"], 2))
def test_awkward_algorithms_run_in_routed_jobs(host, name, tmp_path):
    train(tmp_path, name, "Debug28", iters=1, backbone="small_convnet").ok()
    assert np.isfinite(icrm.load(tmp_path).predict(torch.zeros(2, 3, 28, 28)).numpy()).all()


def test_a_step_that_changes_no_weight_is_pointed_out(host, tmp_path):
    assert "changed no weight" in train(tmp_path, "MLDG", "Debug28").ok().err


@pytest.mark.release
@pytest.mark.parametrize("name", ["ICRM", "ERM"])
def test_pacs_with_a_pretrained_resnet18(host, real_data, name, tmp_path):
    backbone = "resnet18.a1_in1k"
    try:
        build_backbone((3, 224, 224), {"backbone": backbone})
    except icrm.UserError as error:
        pytest.skip(f"the model hub cannot be reached: {error}")
    for image in (real_data / "PACS").glob("*/*/*"):  # Two of each class keep it quick.
        target = tmp_path / "PACS" / image.relative_to(real_data / "PACS")
        target.parent.mkdir(parents=True, exist_ok=True)
        if len(list(target.parent.iterdir())) < 2:
            shutil.copy(image, target)
    flags = ("--data_dir", tmp_path, "--test_envs", 2)
    train(tmp_path / "job", name, "PACS", *flags, steps=1, batch_size=2, backbone=backbone).ok()
    model = icrm.load(tmp_path / "job")
    assert model.class_names[0] == "dog"
    assert model.predict(model.preprocess(image)).shape == (1, 7)


@pytest.mark.slow
def test_the_hosts_own_tests_are_the_same_tests_with_the_plugin_on(checkout, tmp_path):
    """They draw their cases from its lists, and most need a GPU, so they are only listed."""
    code = f"""{OFFLINE}
import unittest
found = unittest.TestLoader().discover({str(checkout)!r})
def names(suite):
    return [suite.id()] if hasattr(suite, "id") else [n for part in suite for n in names(part)]
print(*names(found), sep="\\n")
"""
    on, off = (python("-c", code, cwd=tmp_path, env={"DOMAINBED_ICRM": s}).ok().out for s in "10")
    assert on == off
    assert "test_init_update_predict" in on


@pytest.mark.parametrize("name", ["BN_Adapt", "Bayesian_BN_Adapt"])
def test_batch_norm_methods_on_the_hosts_group_norm_refuse_only_a_context(host, name, tmp_path):
    hparams = host_module("hparams_registry").default_hparams(name, "Debug28")
    algorithm = host_module("algorithms").get_algorithm_class(name)((3, 28, 28), 2, 3, hparams)
    x = torch.randn(2, 3, 28, 28)
    assert algorithm.update([(x, torch.arange(2))])["loss"] > 0
    assert algorithm.predict(x).shape == (2, 2)
    with pytest.raises(icrm.UserError, match="BatchNorm"):
        algorithm.predict(x, x)
    train(tmp_path, name, "Debug28").refused("BatchNorm")
