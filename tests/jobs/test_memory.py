"""Gradient accumulation, running out of memory, and the estimates."""

import copy
import json
import os
import pickle
import re
from dataclasses import replace

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import domainbed_icrm as icrm
from domainbed_icrm import registry
from domainbed_icrm.entries import BackboneEntry, DatasetEntry
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.jobs.cost import PeakMemory
from domainbed_icrm.jobs.memory import footprint
from domainbed_icrm.methods.erm import ERM
from domainbed_icrm.settings import Hparam
from tests.builders import all_logits, build, inputs, minibatches, split_of, trained
from tests.helpers import cold_python, sampled, sweep, tiny, train
from tests.plugins import ALGORITHMS, WRAPPED, offering

CPU = torch.device("cpu")


def check_the_steps_are_the_same(name, **chosen):
    found = []
    for count in (0, 5):
        algorithm, seen = (
            build(name, freeze_bn=True, examples_per_pass=count, **chosen).double(),
            [],
        )
        first = next(m for m in algorithm.modules() if "backbone_name" in vars(m)).layers[0]
        first.register_forward_pre_hook(lambda _, x, seen=seen: seen.append(len(x[0])))
        losses = [algorithm.update(minibatches(step, dtype=torch.float64)) for step in range(2)]
        found.append((losses, algorithm.state_dict()))
        assert not count or max(seen, default=0) <= count
    assert_close(*found, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", [*ALGORITHMS, *WRAPPED])
def test_accumulation_changes_no_step(name):
    check_the_steps_are_the_same(name)


@pytest.mark.parametrize(
    "name", ["ERM", "IRM", "CORAL", "Mixup", "IB_IRM", "MLDG", "IGA", "GroupDRO"]
)
def test_accumulation_changes_no_step_of_domainbeds(name, host):
    check_the_steps_are_the_same(name)


def test_accumulation_bounds_the_memory():
    peaks = []
    for count in (0, 8):
        algorithm = build("VREx", backbone="convnet", freeze_bn=True, examples_per_pass=count)
        batch = minibatches(size=80)
        with PeakMemory(CPU) as memory:
            algorithm.update(batch)
        peaks.append(memory.peak)
    assert peaks[1] < peaks[0] / 5


def test_a_model_with_passes_copies_and_adapts_to_whole_contexts():
    plain, split = trained("TENT", freeze_bn=True), split_of(inputs(12))
    cut = build("TENT", freeze_bn=True, examples_per_pass=2)
    cut.load_state_dict(plain.state_dict())
    assert torch.equal(all_logits(cut, split, [6]), all_logits(plain, split, [6]))
    for twin in (copy.deepcopy(cut.featurizer), pickle.loads(pickle.dumps(cut.featurizer))):
        assert twin.forward.backbone is twin


class Centring(nn.Flatten):
    n_outputs = 2

    def forward(self, x):
        return x - x.mean(0) if torch.rand(()) < 0.5 else x


@pytest.mark.slow
def test_inexact_accumulation_is_refused_with_its_reason(tmp_path):
    job = tmp_path / "job"
    train(job, "ERM", "RotatedDigits", examples_per_pass=4).refused("BatchNorm", "freeze_bn")
    with offering(backbones=[BackboneEntry("centring", lambda *_: Centring())]):
        train(job, "ERM", examples_per_pass=4, backbone="centring").refused("mixes the examples")
    assert not job.exists()
    assert "a step has no more examples" in train(job, "ERM", examples_per_pass=64).ok().err


@pytest.mark.parametrize(
    ("where", "words"),
    [("loss", ['"examples_per_pass": 8', '"freeze_bn": true']), ("answer", ["--eval_batch_size"])],
)
def test_running_out_of_memory_names_the_setting(where, words, tmp_path, monkeypatch):
    def too_much(*_):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0")

    monkeypatch.setattr(ERM, where, too_much)
    train(tmp_path, "icrm:ERM", "RotatedDigits").refused("ran out of memory", "2.00 GiB", *words)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.4", reason="this torch lacks some shapes' rules")
@pytest.mark.parametrize(
    ("name", "more"),
    sampled(
        [
            ("ERM", {}),
            ("ICRM", {}),
            ("ARM_CML", {}),
            ("VREx_MAP", {}),
            ("ERM", {"examples_per_pass": 64, "freeze_bn": True}),
        ],
        4,
    ),
)
def test_the_estimate_is_what_a_real_step_takes(name, more):
    chosen = {"preset": "quick", "batch_size": 64, "backbone": "convnet", "context_sizes": [0]}
    hparams = icrm.default_hparams(name, "FEMNIST", **chosen | more)
    estimate = footprint(registry.algorithm(name), (1, 28, 28), 9, hparams)
    with PeakMemory(CPU) as memory:
        algorithm = icrm.get_algorithm_class(name)((1, 28, 28), 10, 9, hparams)
        for step in range(2):
            algorithm.update(minibatches(step, 4, 64, (1, 28, 28)))
    assert estimate.whole
    assert estimate.n_bytes == pytest.approx(memory.peak, rel=0.15)


def gigabytes(shown):
    return [float(n) for n in re.findall(r"trial \d+, about ([\d.]+) GB", shown.ok().out)]


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.4", reason="this torch lacks some shapes' rules")
def test_a_dry_run_estimates_each_job_without_data_or_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    flags = ["--dry_run", "--data_dir", tmp_path, "--algorithms", "ERM", "--datasets", "ImageNetR"]
    shown = sweep(tmp_path / "out", *flags, "--hparams", "{}")
    # ResNet-50 keeps about 86 MB for the backward pass of a 224-pixel image, and a step has 900.
    assert gigabytes(shown) == [pytest.approx(900 * 86e6 / 2**30, rel=0.05)]
    assert "The largest job, ERM on ImageNetR, needs about 7" in shown.out
    cut = '{"examples_per_pass": 100, "freeze_bn": true}'
    assert 8 < gigabytes(sweep(tmp_path / "out", *flags, "--hparams", cut))[0] < 11
    assert os.listdir(tmp_path) == []


def test_the_largest_draw_of_the_batch_size_and_unknown_shapes(tmp_path):
    unknown = DatasetEntry("Unknown", "nowhere:Unknown", fixed_split=True)
    defaults = {
        "batch_size": Hparam(9000, lambda r: int(r.uniform(9000, 90_000))),
        "backbone": Hparam("convnet"),
    }
    wide = replace(
        unknown, name="Wide", input_shape=(1, 28, 28), n_train_envs=1, defaults=lambda _: defaults
    )
    flags = ["--dry_run", "--data_dir", tmp_path, "--algorithms", "ERM", "--hparams", "{}"]
    with offering(datasets=[unknown, wide]):
        assert "memory unknown" in sweep(tmp_path, *flags, "--datasets", "Unknown").ok().out
        found = gigabytes(sweep(tmp_path, *flags, "--datasets", "Wide", "--n_hparams", 4))
        sizes = [
            JobArgs(dataset="Wide", hparams_seed=n).resolve_hparams()["batch_size"]
            for n in range(4)
        ]
        [default] = gigabytes(sweep(tmp_path, *flags, "--datasets", "Wide"))
    assert found == pytest.approx([default * max(sizes) / 9000] * 4, rel=0.02)


@pytest.mark.release
def test_compiled_code_goes_to_the_shared_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    flags = ["train", "--algorithm", "ICRM", "--dataset", "GaussianShift", "--steps", "1"]
    flags += ["--hparams", tiny(compile=True)]
    code = f"""
import os
from domainbed_icrm.cli.main import main
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # The compiler would take a minute.
main({flags})
from torch._inductor.codecache import cache_dir
print(cache_dir())
"""
    shown = cold_python("-c", code, cwd=tmp_path, env={"DOMAINBED_ICRM_CACHE": "shared"}).ok()
    assert shown.out.splitlines()[-1] == str(tmp_path / "shared" / "compiled")


@pytest.mark.release
@pytest.mark.skipif(torch.__version__ < "2.4", reason="this torch lacks some shapes' rules")
def test_default_jobs_of_long_texts_fit_a_small_card(tmp_path):
    transformers.DistilBertConfig().save_pretrained(tmp_path / "bert")
    flags = ["--dry_run", "--data_dir", tmp_path, "--algorithms", "ERM", "--datasets", "Amazon"]
    chosen = json.dumps({"backbone": str(tmp_path / "bert")})
    assert 2 < gigabytes(sweep(tmp_path / "out", *flags, "--hparams", chosen))[0] < 16
