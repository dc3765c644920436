"""Every comparison is fair, or says that it is not."""

import json

import pytest

from tests.forks import ALGORITHMS, HPARAMS
from tests.helpers import cli, records, sweep, tiny, train
from tests.pictures import train_on, write_pictures
from tests.report.sweeps import arguments, host_record, means, record, routed, text, tidy, write_job

COPIES = """
class Copy(ERM):
    def update(self, minibatches, unlabeled=None):
        return super().update(minibatches) | {"seen": sum(len(y) for _, y in minibatches)}

class Sampled(Copy):
    any_envs = True

class OwnNetwork(ERM):
    def __init__(self, shape, classes, domains, hparams):
        super().__init__(shape, classes, domains, {"lr": 0.1})
"""


def budget(folder):
    return records(folder)[-1]["icrm"]["budget"]


@pytest.mark.slow
def test_a_copy_of_erm_says_what_it_consumed_and_one_line_makes_it_equal(fork, tmp_path):
    fork({"algorithms.py": ALGORITHMS + COPIES})
    out = tmp_path / "out"
    train(out / "ERM", "ERM").ok()
    train(out / "Sampled", "Sampled").ok()
    assert "examples per step" not in text(out)
    shown = train(out / "Copy", "Copy").ok().out
    assert all(words in shown for words in ("264 examples per step", "any_envs = True"))
    for name, count in (("Copy", 33 * 8), ("Sampled", 8 * 8)):
        assert budget(out / name)["examples_per_step"] == records(out / name)[-1]["seen"] == count
    said = "examples per step, by a factor of 4.12: 64 (ERM, Sampled), 264 (Copy)"
    for form in ("text", "markdown", "latex", "csv"):
        result = cli("collect", "--input_dir", out, "--format", form).ok()
        assert said in " ".join((result.out + result.err).split())


@pytest.mark.slow
def test_one_hyperparameter_equalises_a_sweep(fork, tmp_path, in_process):
    fork({"algorithms.py": ALGORITHMS + COPIES})
    names = ("--algorithms", "ERM", "Copy", "ICRM", "ERM_MAP")
    assert "differ in examples per step" in sweep(tmp_path / "uneven", *names).ok().err
    chosen = {"preset": "quick", "context_sizes": [0], "examples_per_step": 528}
    shown = sweep(tmp_path / "even", *names, "--hparams", json.dumps(chosen)).ok()
    assert "examples per step" not in shown.err + text(tmp_path / "even")
    jobs = [records(done.parent)[-1] for done in tmp_path.glob("even/*/done")]
    assert sorted(job["hparams"]["batch_size"] for job in jobs) == [16, 33, 66, 66]
    assert [job["icrm"]["budget"]["examples_per_step"] for job in jobs] == [528] * 4
    few = json.dumps(chosen | {"examples_per_step": 8})
    sweep(tmp_path / "few", *names, "--hparams", few).refused("multiple of 33")
    train(tmp_path / "both", examples_per_step=64).refused("only one")


@pytest.mark.slow
def test_a_half_finished_sweep_does_not_compare_one_draws_batch_with_anothers(
    fork, tmp_path, in_process
):
    search = "def random_hparams(algorithm, dataset, seed): return {'lr': 0.1, 'batch_size': 16}"
    fork({"hparams_registry.py": HPARAMS.format(more="") + search})
    flags = ("--datasets", "Debug2", "--single_test_envs", "--hparams", '{"context_sizes": [0]}')
    sweep(tmp_path / "out", *flags, "--algorithms", "ERM", "--steps", 1).ok()
    more = ("--algorithms", "ERM", "VREx", "--n_hparams", 2, "--steps", 1)
    assert "examples per step" not in sweep(tmp_path / "out", *flags, *more).ok().err


@pytest.mark.slow
def test_the_budget_is_measured_rather_than_copied(fork, tmp_path):
    fork({"algorithms.py": ALGORITHMS + COPIES})
    write_pictures(tmp_path / "data")
    data, out = tmp_path / "data", tmp_path / "out"
    train_on(data, out / "a").ok()
    train_on(data, out / "b", "ICRM", freeze_bn=True, data_augmentation=True, steps=2).ok()
    train_on(data, out / "c", "ICRM_Supervised", freeze_backbone=True, batch_size=20).ok()
    usual = {"examples_per_step": 8, "steps": 3, "backbone": "small_convnet", "frozen_bn": False}
    usual |= {"frozen_backbone": False, "augmentation": False}
    assert budget(out / "a") == usual
    assert budget(out / "b") == usual | {"steps": 2, "frozen_bn": True, "augmentation": True}
    assert budget(out / "c") == usual | {"frozen_backbone": True, "frozen_bn": True}
    for what in ("steps", "frozen BatchNorm", "augmentation", "frozen backbone"):
        assert text(out).count(f"The rows differ in {what}:") == 2  # Also under the averages.
    train(tmp_path / "own", "OwnNetwork").ok()
    assert budget(tmp_path / "own")["backbone"] == "its own"


@pytest.mark.parametrize(("batch_size", "words"), [(40, "slightly"), (41, "in examples per step")])
def test_older_records_imply_a_budget_and_a_quarter_is_the_line(tmp_path, batch_size, words):
    for name, size in (("ERM", 32), ("Mine", batch_size)):
        line = host_record(arguments(name, test_envs=[0]), [1, 1, 1], [1, 1, 1])
        write_job(tmp_path, routed(line) | {"hparams": {"batch_size": size}})
    assert f"The rows differ {words}" in text(tmp_path)
    assert ("examples per step" in text(tmp_path)) == (batch_size == 41)


@pytest.mark.slow
def test_a_study_of_context_length_names_the_batch_or_holds_it_fixed(tmp_path):
    for length in (100, 5, 10):
        for study, more in (("free", {}), ("fixed", {"examples_per_step": 808})):
            chosen = json.loads(tiny(context_length=length, **more))
            del chosen["batch_size"]
            flags = ("--hparams", json.dumps(chosen))
            train(tmp_path / study / str(length), "ICRM", "GaussianShift", *flags, steps=1).ok()
    labels = [f"ICRM [context_length={length}]" for length in (5, 10, 100)]
    assert list(means(tmp_path / "free", metric="avg", context=0)) == labels
    assert "differ in batch_size: 6 (" in text(tmp_path / "free")
    assert "differ in context_length" in text(tmp_path / "fixed")
    assert not any(words in text(tmp_path / "fixed") for words in ("batch_size", "per step"))


def test_numbers_in_labels_sort_as_numbers(tmp_path):
    rates = [-1, 1e-05, 0.0003, 0.001, 2, 10]
    for rate in rates:
        write_job(tmp_path, record(arguments(chosen={"lr": rate})))
    assert list(means(tmp_path, metric="avg", context=0)) == [f"ICRM [lr={r}]" for r in rates]


def test_colored_mnist_shift_has_a_harmonic_mean_for_each_shift(tmp_path):
    job = arguments("ERM", "ColoredMNISTShift")
    write_job(tmp_path, record(job, iid=0.9, test=((0.1, 0.1), (0.9, 0.9)), uses_context=False))
    assert means(tmp_path, by="test_env", metric="hm") == {"s": 18, "t": 90, "": 64.285714}
    assert [row["mean"] for row in tidy(tmp_path, metric="ood", test_env="")] == ["50.0"]
    assert "IID HM s HM t ERM 90.0 +/- 0.0 18.0 +/- 0.0 90.0 +/- 0.0" in text(tmp_path)
    assert "64.3" not in text(tmp_path)
