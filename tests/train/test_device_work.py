"""What a job asks of an accelerator: few operations, and no waiting."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from domainbed_icrm import get_algorithm_class
from domainbed_icrm.core.predictor import Blockwise
from domainbed_icrm.data import loading
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.evaluation import passes
from domainbed_icrm.evaluation.scenario import Stage, parse_scenario
from domainbed_icrm.evaluation.scenarios import Usual
from domainbed_icrm.evaluation.search import learn_from_source
from domainbed_icrm.methods.icrm import ICRM
from domainbed_icrm.train.scoring import score_job
from tests.builders import all_logits, build, inputs, labels, split_of, trained
from tests.data.layouts import leaf_file
from tests.devices import META, Operations, needs_gpu, training_on
from tests.helpers import cli, pairwise, records, sampled, train
from tests.pictures import write_pictures
from tests.plugins import ALGORITHMS

BLOCKWISE = [n for n in ALGORITHMS if (m := build(n).eval()).uses_context and m.blockwise()]


@pytest.fixture
def without_values(monkeypatch):
    monkeypatch.setattr("domainbed_icrm.methods.base.HAS_FUSED_ADAM", False)
    monkeypatch.setattr(loading, "room_on", lambda device: 2**30)
    if torch.__version__ < "2.4":
        pytest.skip("this torch cannot work out every shape without values")


@pytest.mark.release
def test_a_checkpoint_on_the_real_writers_takes_under_30000_operations(real_data, tmp_path):
    sample = np.load(real_data / "femnist.npz")
    images, y, writer = (sample[name] for name in ("images", "labels", "writers"))
    names, counts = np.unique(writer, return_counts=True)
    parts = np.split(np.random.default_rng(0).permutation(names[counts >= 100]), [35, 70])
    for role, members in zip(("test", "val", "train"), parts, strict=True):
        chosen = {str(n): writer == n for n in members}
        shard = {n: (images[at].reshape(-1, 784), y[at].tolist()) for n, at in chosen.items()}
        leaf_file(tmp_path / "femnist-data" / role / "shard.json", shard)
    job = ["--algorithm", "ICRM", "--dataset", "FEMNIST", "--data_dir", tmp_path, "--steps", 1]
    job += ["--hparams", '{"backbone": "small_convnet"}', "--eval_batch_size", 4096]
    with Operations() as seen:
        cli("train", *job, "--output_dir", tmp_path / "job").ok()
    print(seen.counts.total(), "operations")
    assert 1000 < seen.counts.total() < 30_000


@pytest.mark.slow
@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_step_reads_nothing_back(name, without_values):
    training = training_on(META, name, irm_penalty_anneal_iters=1, vrex_penalty_anneal_iters=1)
    for step in range(3):
        assert training.step(step)["loss"].is_meta
    with pytest.raises((RuntimeError, NotImplementedError)):
        float(training.step(3)["loss"])


def test_pictures_are_augmented_on_the_device_and_nothing_is_read_back(without_values, tmp_path):
    write_pictures(tmp_path)
    chosen = {"image_size": 16, "data_augmentation": True}
    training = training_on(META, "ICRM", "ImageDomains", str(tmp_path), **chosen)
    with Traffic() as seen:
        assert training.step(0)["loss"].is_meta
    assert torch.uint8 in [dtype for dtype, size in seen.sent if size >= 8 * 8 * 8 * 3]
    assert max(size for dtype, size in seen.sent if dtype != torch.uint8) < 16 * 16 * 3


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sent, self.events = [], ""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        target = (kwargs or {}).get("device") if func is torch.ops.aten._to_copy.default else None
        if target and args[0].is_cpu and target == META:
            self.sent.append((args[0].dtype, args[0].numel()))
        if target and args[0].is_meta and target.type == "cpu":
            self.events += "r"
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        self.events += "c" * (func is torch.ops.aten.convolution.default)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", sampled([*BLOCKWISE, "ERM", "ERM_Plus"], 2))
@pytest.mark.slow
def test_a_checkpoint_waits_once_and_sends_only_indices(name, without_values, monkeypatch):
    training = training_on(META, name, gaussian_trust=0.5)
    if name == "ICRM_Gaussian":  # It learns from values, which this device lacks.
        real = training_on("cpu", name, gaussian_trust=0.5)
        learn_from_source(Evaluator(real.method), real.data)
        training.method.learnt = {k: v.to(META) for k, v in real.method.learnt.items()}
    evaluator = Evaluator(training.method, 0, training.loader)
    for checkpoint in range(2):
        with Traffic() as seen:
            score_job(evaluator, training.data, training.hparams, 1)
        assert seen.events.lstrip("c") == "rr" != seen.events
        if not checkpoint:
            monkeypatch.setattr(Usual, "blocks", None)  # It is planned once.
    assert {dtype for dtype, _ in seen.sent} == {torch.int64}


@pytest.mark.parametrize("dataset", ["RotatedDigits", "GaussianShift"])
@pytest.mark.parametrize("name", ["ICRM", "ICRM_Mix"])
def test_data_on_the_device_gives_the_same_batches(name, dataset, monkeypatch):
    batches = []
    for room in (0, 100, 2**30):
        monkeypatch.setattr(loading, "room_on", lambda device, room=room: room)
        monkeypatch.setattr(loading, "ROOM_ON_A_CPU", 0)
        training = training_on("cpu", name, dataset)
        batches.append(training.feeds[0].batch(2).x)
        assert (vars(training.loader.resident).get("held") is not None) == (room > 100)
    assert torch.equal(batches[0], batches[1])
    assert torch.equal(batches[0], batches[2])


@pytest.mark.parametrize(("scenario", "name"), pairwise(["iid", "natural", "other"], BLOCKWISE))
@pytest.mark.slow
def test_packed_blocks_give_the_logits_of_one_block_at_a_time(name, scenario, monkeypatch):
    model, sizes = trained(name).eval(), [0, 3, 7]
    splits = [split_of(inputs(n, n) + n / 9, labels(n, n), str(n)) for n in (1, 5, 28, 33)]

    def logits(**options):
        found = []
        metric = {"kept": lambda logits, _: found.append(logits) or 0}
        scores = Evaluator(model, **options).score_all(
            splits, sizes, parse_scenario(scenario), (), metric
        )
        return sorted(found, key=len), [(s.short_context, s.repeated_context) for s in scores]

    packed, narrow = logits(batch_size=4096), logits(batch_size=9)
    monkeypatch.setattr(passes, "MAX_INDICES", 50)
    in_rounds = logits()
    monkeypatch.setattr(type(model), "blockwise", lambda self: None)
    expected = logits()
    for found in (packed, narrow, in_rounds):
        assert_close(found, expected, atol=2e-5, rtol=1e-4)


def test_an_answer_of_a_subclass_is_never_passed_over():
    class Negated(ICRM):
        def answer(self, queries, context, sizes, labels=None):
            assert queries.ndim == context.ndim == 2
            return -super().answer(queries, context, sizes)

    model, split = trained("ICRM"), split_of(inputs(30))
    usual = all_logits(model, split, [0, 4])
    model.__class__ = Negated
    assert_close(all_logits(model, split, [0, 4]), -usual)
    x = inputs(5)
    expected = model.eval().predict(x[4:], x[:4])
    assert_close(expected, -trained("ICRM").predict(x[4:], x[:4]))
    assert_close(model.stream().predict(x)[4:], expected)
    mixed = type("Mixed", (type("Mixin", (), {"answer": print}), ICRM), {})
    assert mixed.blockwise(model) is None
    assert {"ICRM", "ARM_Plus", "ARM_CML"} <= set(BLOCKWISE)
    for name in BLOCKWISE:
        model = trained(name, 0).eval()
        model.__class__ = type(
            "Mine", (get_algorithm_class(name),), {"answer": print}, stateless=True
        )
        assert model.blockwise() is None


@given(st.lists(st.integers(1, 600), min_size=1, max_size=6), st.integers(1, 2000))
def test_packing_keeps_every_block_within_the_room_and_the_padding(lengths, room):
    stage = Stage([split_of(torch.zeros(n, 1), name=str(i)) for i, n in enumerate(lengths)])
    blocks, costs = list(Usual().plan(stage, [0, 20])), Blockwise(abs, abs, 1, 1, 1 / 8)
    (packed,) = passes.rounds(blocks, stage, costs, room, torch.device("cpu"))
    assert sorted(id(b) for step in packed.passes for b in step.blocks) == sorted(map(id, blocks))
    for step in packed.passes:
        assert len(step.blocks) == 1 or step.queries.numel() + step.context.numel() / 8 <= room
        assert sum(len(block.queries) for block in step.blocks) > 0.7 * step.queries.numel()
        for block, queries, context in zip(step.blocks, step.queries, step.context, strict=True):
            assert set(packed.rows[queries.numpy()]) == set(block.queries)
            assert packed.rows[context.numpy()].tolist() == block.context.tolist()


@needs_gpu
@pytest.mark.parametrize("name", ["ICRM", "ICRM_Supervised", "TENT", "ARM_CML", "VREx_MAP"])
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_cuda_agrees_with_the_cpu(name, precision, tmp_path):
    # At a rate of 0, since Adam turns the rounding of a tiny gradient into a whole step.
    for device, asked in (("cpu", "fp32"), ("cuda", precision)):
        flags = ("--device", device)
        train(tmp_path / device, name, "RotatedDigits", *flags, precision=asked, lr=0).ok()
    on_cpu, on_gpu = (records(tmp_path / device)[-1] for device in ("cpu", "cuda"))
    assert on_gpu["mem_gb"] > 0
    assert on_gpu["loss"] == pytest.approx(on_cpu["loss"], rel=0.01)


@needs_gpu
@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_step_on_cuda_never_waits_for_the_device(name):
    training = training_on("cuda", name, steps=100)
    training.step(0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert training.step(50)["loss"].is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")
